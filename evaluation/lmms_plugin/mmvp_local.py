"""What mmvp_local.yaml asks about a row of Questions.csv. It runs in lmms-eval's environment, without our code."""

from typing import Any

from PIL import Image


def images(row: dict[str, Any]) -> list[Image.Image]:
    return [Image.open(f"MMVP Images/{row['Index']}.jpg").convert("RGB")]


def prompt(row: dict[str, Any]) -> str:
    first, second = (option.strip() for option in row["Options"].strip().removeprefix("(a)").split("(b)"))
    instruction = "Answer with the option's letter from the given choices directly."
    return f"{row['Question'].strip()}\n(A) {first}\n(B) {second}\n{instruction}"
