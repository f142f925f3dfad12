"""The pictures: a run's loss curves, and the probe of the paper's Figure 5."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from ask import Steps
from prompt import Picture

RED, BLUE = (255, 0, 0), (0, 70, 255)
TITLES = {"ans": "answer loss (Eq. 10)", "rel": "relation loss (Eq. 9)", "attn": "attention loss (Eq. 7)"}


def draw_curves(metrics: Path, path: Path) -> None:
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    names = [name for name in TITLES if name == "ans" or any(record[name] for record in records)]
    figure = Figure(figsize=(4 * len(names), 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        axes.plot([r["step"] for r in records], [r[name] for r in records], linewidth=0.8, label="training")
        if held := [r for r in records if f"val_{name}" in r]:
            axes.plot([r["step"] for r in held], [r[f"val_{name}"] for r in held], "o-", label="held out")
        axes.set(title=TITLES[name], xlabel="step", ylim=(0, None))
        axes.legend()
    figure.savefig(path)


def tint(image: Image.Image, strength: np.ndarray, color: tuple[int, int, int]) -> Image.Image:
    """The image coloured by a grid of strengths from 0 to 1, with one flat patch for each visual token."""
    small = image.copy()
    small.thumbnail((640, 640))
    mask = Image.fromarray((strength * 110).astype(np.uint8)).resize(small.size, Image.Resampling.NEAREST)
    return Image.composite(Image.new("RGB", small.size, color), small, mask)


def draw_probe(
    question: str, answer: str, images: Sequence[Image.Image], pictures: Sequence[Picture], steps: Steps, path: Path
) -> None:
    """A row for each step: α^s in red, the relation, α^o in blue. Each map is scaled to its framed peak."""
    T, count = len(steps.relations), len(images)
    width, height = 6 * count + 2, 3 * min(1.0, max(image.height / image.width for image in images)) + 0.1
    lines = (textwrap.fill(text, 9 * width, max_lines=4) for text in (f"Q: {question}", f"A: {answer}"))
    figure = Figure(figsize=(width, T * height + 1.2), layout="constrained")
    figure.suptitle("\n".join(lines), parse_math=False)
    grid = figure.subplots(T, 2 * count + 1, squeeze=False, width_ratios=[3] * count + [2] + [3] * count)
    ends = np.cumsum([picture.rows * picture.columns for picture in pictures])
    for t, panels in enumerate(grid):
        label = f"step {t + 1}\n\n{textwrap.fill(steps.relations[t], 16)}\n{steps.confidence[t]:.0%}"
        panels[count].text(0.5, 0.5, label, ha="center", va="center", fontsize=13, parse_math=False)
        for alpha, side, color, role in zip(
            steps.alpha[:, t], (panels[:count], panels[-count:]), (RED, BLUE), ("subject", "object"), strict=True
        ):
            parts = np.split(alpha / alpha.max(), ends[:-1])
            for axes, image, picture, part in zip(side, images, pictures, parts, strict=True):
                tinted = tint(image, part.reshape(picture.rows, picture.columns), color)
                aspect = image.height / image.width * picture.columns / picture.rows  # the axes count tokens
                axes.imshow(tinted, extent=(0, picture.columns, picture.rows, 0), aspect=aspect)
                if part.max() == 1:
                    row, column = divmod(int(part.argmax()), picture.columns)
                    corner, frame = (column, row), np.divide(color, 255)
                    axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=frame, linewidth=2.5, clip_on=False))
                axes.set_title(role if t == 0 else "")
        for axes in panels:
            axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
