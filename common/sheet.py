"""A sheet of examples with their boxes and targets. A look at it is the only way to know that the boxes are right."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from common.examples import objects_in
from common.images import open_image
from data import HAS_ATTRIBUTE, Example

COLUMNS, ROWS, CELL = 4, 3, 432  # examples, and the pixels a side of each
IMAGE_HEIGHT, MARGIN = 260, 10
LISTED = 5  # the most targets under an example
COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
FONT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"


def caption(example: Example, ids: list[str]) -> str:
    def label(id: str) -> str:
        return f"{example.objects[id].name} #{ids.index(id) + 1}"

    facts = [f"{label(s)} - {r} - {o if r == HAS_ATTRIBUTE else label(o)}" for s, r, o in example.targets[:LISTED]]
    if len(example.targets) > LISTED:
        facts.append(f"and {len(example.targets) - LISTED} more")
    texts = f"Q: {example.question}", f"A: {example.answer}", *(facts or ["no targets"])
    return "\n".join(textwrap.fill(text, 62, max_lines=4) for text in texts)


def draw_example(example: Example, folder: Path) -> Image.Image:
    cell, ids = Image.new("RGB", (CELL, CELL), "white"), objects_in(example.targets)
    pen, font = ImageDraw.Draw(cell), ImageFont.truetype(FONT, 12)
    for i, name in enumerate(example.images):
        image, width = open_image(folder / name), (CELL - 2 * MARGIN) // len(example.images)
        scale = min(width / image.width, IMAGE_HEIGHT / image.height)
        left, top = MARGIN + i * width, MARGIN
        size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
        cell.paste(image.resize(size), (left, top))
        for number, id in enumerate(ids):
            if example.objects[id].image == i:
                x1, y1, x2, y2 = (scale * n for n in example.objects[id].box)
                corner, color, text = (left + x1, top + y1), COLORS[number % len(COLORS)], str(number + 1)
                pen.rectangle([corner, (left + x2, top + y2)], outline=color, width=2)
                pen.rectangle(pen.textbbox(corner, f" {text} ", font, anchor="lt"), fill=color)
                pen.text(corner, f" {text} ", "white", font, anchor="lt")
    pen.multiline_text((MARGIN, IMAGE_HEIGHT + 2 * MARGIN), caption(example, ids), "black", font, spacing=2)
    return cell


def draw_examples(examples: Sequence[Example], folder: Path) -> Image.Image:
    """The first twelve. Their images' paths start from the folder."""
    sheet = Image.new("RGB", (COLUMNS * CELL, ROWS * CELL), "white")
    for place, example in enumerate(examples[: COLUMNS * ROWS]):
        row, column = divmod(place, COLUMNS)
        sheet.paste(draw_example(example, folder), (column * CELL, row * CELL))
    return sheet
