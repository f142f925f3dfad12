"""A sheet of examples with their boxes and targets. A look at it is the only way to know that the boxes are right."""

import heapq
import random
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from common.console import UserError, progress
from common.files import check_picture, save_picture
from corpus.corpus import numbered_examples
from corpus.examples import HAS_ATTRIBUTE, Example, Parser, objects_in
from corpus.images import open_image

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
    for index, example in enumerate(examples[: COLUMNS * ROWS]):
        row, column = divmod(index, COLUMNS)
        sheet.paste(draw_example(example, folder), (column * CELL, row * CELL))
    return sheet


COUNTED = 40  # the most relations that are listed


def show(path: Path, parse: Parser, out: Path, seed: int) -> str:
    check_picture(out, "examples")
    sources, kinds, relations, rng = Counter[str](), Counter[str](), Counter[str](), random.Random(seed)

    def counted() -> Iterator[Example]:
        for _, example in progress(numbered_examples(path, parse), "counting"):
            sources[example.source or "no source"] += 1
            kinds.update([example.kind] if example.kind else [])
            relations.update([relation for _, relation, _ in example.targets] or ["(examples with no target)"])
            yield example

    sample = heapq.nsmallest(COLUMNS * ROWS, counted(), key=lambda _: rng.random())
    if not sample:
        raise UserError(f"{path}: the file holds no example")
    save_picture(draw_examples(sample, path.parent), out, "examples")
    lines = [f"{sources.total():,} examples", *(f"{n:>9,}  {name}" for name, n in sources.most_common())]
    if kinds:
        lines += ["examples, by kind", *(f"{n:>9,}  {name}" for name, n in kinds.most_common())]
    lines += ["targets, by relation", *(f"{n:>9,}  {name}" for name, n in relations.most_common(COUNTED))]
    if len(relations) > COUNTED:
        lines.append(f"and {len(relations) - COUNTED:,} more")
    return "\n".join([*lines, f"the sheet: {out}"])
