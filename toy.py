"""The toy task: drawn scenes, and questions about them. toy_model.py makes the backbone that learns it.

A scene is four shapes, each of its own kind and colour, that touch on a 3 x 3 grid. A cell is one visual token.
"""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw
from tqdm import trange

from example import HAS_ATTRIBUTE

GRID, CELL = 3, 28  # cells a side, and pixels a cell
OBJECTS, SCENES, QUESTIONS_A_KIND = 4, 4000, 3
SHAPES = ("circle", "square", "triangle", "cross", "ring")
COLORS = {"red": "#d22", "green": "#193", "blue": "#24e", "yellow": "#fd0", "purple": "#92b", "black": "#111"}
DIRECTIONS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}  # to the next cell


class Shape(NamedTuple):
    name: str
    color: str
    row: int
    column: int

    @property
    def box(self) -> list[int]:
        return [self.column * CELL + 3, self.row * CELL + 3, (self.column + 1) * CELL - 3, (self.row + 1) * CELL - 3]


def make_scene(rng: random.Random) -> list[Shape]:
    cells = [(rng.randrange(GRID), rng.randrange(GRID))]
    while len(cells) < OBJECTS:
        (row, column), (down, right) = rng.choice(cells), rng.choice(list(DIRECTIONS.values()))
        if 0 <= row + down < GRID and 0 <= column + right < GRID and (row + down, column + right) not in cells:
            cells.append((row + down, column + right))
    looks = zip(rng.sample(SHAPES, OBJECTS), rng.sample(list(COLORS), OBJECTS), cells, strict=True)
    return [Shape(name, color, *cell) for name, color, cell in looks]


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
    """Every question about a scene, by kind. An object's id is its name."""
    asked: dict[str, list[dict[str, Any]]] = {"attribute": [], "relation": [], "two-hop": []}

    def ask(kind: str, question: str, answer: str, *targets: tuple[str, str, str]) -> None:
        asked[kind].append({"kind": kind, "question": question, "answer": answer, "targets": targets})

    for a in scene:
        ask("attribute", f"What color is the {a.name}?", a.color, (a.name, HAS_ATTRIBUTE, a.color))
    for a, relation, b in neighbours(scene):
        hop, color = (a.name, relation, b.name), (a.name, HAS_ATTRIBUTE, a.color)
        ask("relation", f"What is just {relation} the {b.name}?", a.name, hop)
        ask("two-hop", f"What color is the shape just {relation} the {b.name}?", a.color, hop, color)
    return asked


def write_examples(path: Path, seed: int) -> None:
    rng = random.Random(f"scenes {seed}")
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for number in trange(SCENES, desc="drawing scenes", disable=None, leave=False):
            scene, image = make_scene(rng), f"images/{number}.png"
            draw_scene(scene).save(path.parent / image)
            objects = [{"id": s.name, "name": s.name, "box": s.box, "attributes": [s.color]} for s in scene]
            chosen = [asked for kind in questions(scene).values() for asked in rng.sample(kind, QUESTIONS_A_KIND)]
            for i, asked in enumerate(chosen):
                print(json.dumps({"id": f"{number}-{i}", "images": [image], **asked, "objects": objects}), file=file)
