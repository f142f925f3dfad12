"""A look at a file of examples: a sheet of some, with their boxes and targets, and counts of all."""

import random
import textwrap
from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from PIL import ImageOps

from common.corpus import read_examples
from common.errors import UserError
from common.examples import objects_in
from common.images import open_image
from common.progress import progress
from data import HAS_ATTRIBUTE, Example

COLUMNS, ROWS = 4, 3
LISTED, COUNTED = 5, 40  # the most targets under an example, and the most relations in the counts


def draw_example(figure: SubFigure, example: Example, folder: Path) -> None:
    ids = objects_in(example.targets)
    number = {id: i for i, id in enumerate(ids)}

    def label(id: str) -> str:
        return f"{example.objects[id].name} #{number[id] + 1}"

    facts = [f"{label(s)} - {r} - {o if r == HAS_ATTRIBUTE else label(o)}" for s, r, o in example.targets[:LISTED]]
    more = [f"and {len(example.targets) - LISTED} more"] if len(example.targets) > LISTED else []
    texts = f"Q: {example.question}", f"A: {example.answer}", *(facts or ["no targets"]), *more
    lines = (textwrap.fill(text, 62, max_lines=4) for text in texts)
    figure.text(0.02, 0.36, "\n".join(lines), fontsize=9, va="top", parse_math=False)
    for i, name in enumerate(example.images):
        image, width = open_image(folder / name), 0.96 / len(example.images)
        axes = figure.add_axes((0.02 + i * width, 0.38, width, 0.6))
        axes.imshow(ImageOps.contain(image, (640, 640)), extent=(0, image.width, image.height, 0))
        axes.set_axis_off()
        for id in (id for id in ids if example.objects[id].image == i):
            (x1, y1, x2, y2), color = example.objects[id].box, f"C{number[id]}"
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color, linewidth=2))
            style = {"facecolor": color, "linewidth": 0, "pad": 1}
            axes.text(x1, y1, str(number[id] + 1), color="white", va="bottom", fontsize=9, bbox=style)


def show(path: Path, out: Path, seed: int) -> str:
    sources, relations, rng = Counter[str](), Counter[str](), random.Random(seed)
    drawn: list[tuple[float, Example]] = []
    for _, example in progress(read_examples(path), "counting"):
        sources[example.source or "no source"] += 1
        relations.update([relation for _, relation, _ in example.targets] or ["(examples with no target)"])
        drawn = sorted([*drawn, (rng.random(), example)], key=lambda pair: pair[0])[: COLUMNS * ROWS]
        if any(name.endswith(out.name) and (path.parent / name).resolve() == out.resolve() for name in example.images):
            raise UserError(f"--out {out}: is one of the examples' images")
    if not drawn:
        raise UserError(f"{path}: the file holds no example")
    figure = Figure(figsize=(4.8 * COLUMNS, 4.8 * ROWS))
    for place, (_, example) in zip(figure.subfigures(ROWS, COLUMNS, squeeze=False).flat, drawn, strict=False):
        draw_example(place, example, path.parent)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=90)
    lines = [f"{sources.total():,} examples", *(f"{n:>9,}  {name}" for name, n in sources.most_common())]
    lines += ["targets, by relation", *(f"{n:>9,}  {name}" for name, n in relations.most_common(COUNTED))]
    if len(relations) > COUNTED:
        lines.append(f"and {len(relations) - COUNTED:,} more")
    return "\n".join([*lines, f"the sheet: {out}"])
