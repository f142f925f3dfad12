"""The toy task: drawn scenes, and questions about them. pretrain.py makes the backbone that learns it.

A scene is four shapes, each of its own kind and colour, that touch on a 3 x 3 grid. A cell is one visual token.
"""

import json
import random
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import Image, ImageDraw

from common.files import replacing
from common.progress import progress
from data import HAS_ATTRIBUTE

GRID, CELL = 3, 28  # cells a side, and pixels a cell
OBJECTS, SCENES, QUESTIONS_A_KIND = 4, 4000, 3
KINDS = ("attribute", "relation", "two-hop", "three-hop")
CROWD, TEST_SCENES = 8, 200
SHAPES = ("circle", "square", "triangle", "cross", "ring")
COLORS = {"red": "#d22", "green": "#193", "blue": "#24e", "yellow": "#fd0", "purple": "#92b", "black": "#111"}
DIRECTIONS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}  # to the next cell


class Shape(NamedTuple):
    name: str
    color: str
    row: int
    column: int

    @property
    def id(self) -> str:
        return str(1 + self.row * GRID + self.column)  # its cell's number

    @property
    def box(self) -> list[int]:
        return [self.column * CELL + 3, self.row * CELL + 3, (self.column + 1) * CELL - 3, (self.row + 1) * CELL - 3]


def make_scene(rng: random.Random, count: int = OBJECTS) -> list[Shape]:
    """In a crowded scene, the shapes past the fourth are all of the fifth kind, and of any colour."""
    cells = [(rng.randrange(GRID), rng.randrange(GRID))]
    while len(cells) < count:
        (row, column), (down, right) = rng.choice(cells), rng.choice(list(DIRECTIONS.values()))
        if 0 <= row + down < GRID and 0 <= column + right < GRID and (row + down, column + right) not in cells:
            cells.append((row + down, column + right))
    names, colors = rng.sample(SHAPES, OBJECTS), rng.sample(list(COLORS), OBJECTS)
    names += [name for name in SHAPES if name not in names] * (count - OBJECTS)
    colors += rng.choices(list(COLORS), k=count - OBJECTS)
    return [Shape(name, color, *cell) for name, color, cell in zip(names, colors, cells, strict=True)]


def draw_scene(scene: list[Shape]) -> Image.Image:
    image = Image.new("RGB", (GRID * CELL, GRID * CELL))
    pen = ImageDraw.Draw(image)
    # Each cell has its own tint. Qwen's tower knows only relative positions, and ReGFormer has none of its own, so on
    # a blank ground a visual token could not say where it is.
    for row in range(GRID):
        for column in range(GRID):
            corners = column * CELL, row * CELL, (column + 1) * CELL, (row + 1) * CELL
            pen.rectangle(corners, (250 - 25 * column, 230, 250 - 25 * row))
    for shape in scene:
        (x1, y1, x2, y2), color = shape.box, COLORS[shape.color]
        x2, y2, x, y = x2 - 1, y2 - 1, (x1 + x2) // 2, (y1 + y2) // 2
        if shape.name == "circle":
            pen.ellipse((x1, y1, x2, y2), color)
        elif shape.name == "ring":
            pen.ellipse((x1, y1, x2, y2), outline=color, width=4)
        elif shape.name == "square":
            pen.rectangle((x1, y1, x2, y2), color)
        elif shape.name == "triangle":
            pen.polygon([(x, y1), (x2, y2), (x1, y2)], color)
        else:
            pen.rectangle((x - 3, y1, x + 2, y2), color)
            pen.rectangle((x1, y - 3, x2, y + 2), color)
    return image


def neighbours(scene: list[Shape]) -> list[tuple[Shape, str, Shape]]:
    return [
        (a, relation, b)
        for a in scene
        for b in scene
        for relation, step in DIRECTIONS.items()
        if (a.row - b.row, a.column - b.column) == step
    ]


def questions(scene: list[Shape]) -> dict[str, list[dict[str, Any]]]:
    """Every question about a scene, by kind, with its targets in the order of reasoning."""
    asked: dict[str, list[dict[str, Any]]] = {kind: [] for kind in KINDS}

    def ask(kind: str, question: str, answer: str, *targets: tuple[str, str, str]) -> None:
        asked[kind].append({"kind": kind, "question": question, "answer": answer, "targets": targets})

    def color(a: Shape) -> tuple[str, str, str]:
        return a.id, HAS_ATTRIBUTE, a.color

    nameable, pairs = scene[:OBJECTS], neighbours(scene)
    for a in nameable:
        ask("attribute", f"What color is the {a.name}?", a.color, color(a))
    for a, relation, b in pairs:
        if b in nameable:
            place, hop = f"just {relation} the {b.name}", (a.id, relation, b.id)
            ask("relation", f"What is {place}?", a.name, hop)
            ask("two-hop", f"What color is the shape {place}?", a.color, hop, color(a))
            for c, further in ((c, further) for c, further, start in pairs if start == a and c != b):
                question = f"What color is the shape just {further} the shape {place}?"
                ask("three-hop", question, c.color, hop, (c.id, further, a.id), color(c))
    return asked


def write_scene(file: IO[str], folder: Path, name: str, scene: list[Shape], chosen: list[dict[str, Any]]) -> None:
    image = f"images/{name}.png"
    draw_scene(scene).save(folder / image)
    objects = [{"id": s.id, "name": s.name, "box": s.box, "attributes": [s.color]} for s in scene]
    for i, asked in enumerate(chosen):
        print(json.dumps({"id": f"{name}-{i}", "images": [image], **asked, "objects": objects}), file=file)


def write_examples(path: Path, seed: int) -> None:
    rng = random.Random(f"scenes {seed}")
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for number in progress(range(SCENES), "drawing scenes"):
            scene = make_scene(rng)
            asked = questions(scene)
            chosen = [one for kind in KINDS for one in rng.sample(asked[kind], QUESTIONS_A_KIND)]
            write_scene(file, path.parent, str(number), scene, chosen)


def write_test(path: Path, seed: int) -> None:
    """New scenes, with one kind of question that training never shows: three hops among eight shapes."""
    rng = random.Random(f"test {seed}")
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for number in range(TEST_SCENES):
            scene, crowd = make_scene(rng), make_scene(rng, CROWD)
            write_scene(file, path.parent, str(number), scene, [rng.choice(kind) for kind in questions(scene).values()])
            crowded = rng.choice(questions(crowd)["three-hop"]) | {"kind": "crowded"}
            write_scene(file, path.parent, f"crowd-{number}", crowd, [crowded])
