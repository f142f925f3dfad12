"""The toy task: follow a trail of arrows to the shape at its end. pretrain.py makes the backbone that learns it.

A scene has 5 x 5 cells, and a cell is one visual token. Three cells hold a shape, and every other holds an arrow to a
neighbour. Each hop along a trail needs the result of the last, so a long trail outruns the depth of a small model.
"""

import json
import math
import random
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from common.console import progress
from common.files import replacing
from corpus.examples import HAS_ATTRIBUTE

GRID, CELL = 5, 28  # cells a side, and pixels a cell
CELLS = range(GRID * GRID)  # row by row
NAMES = string.ascii_uppercase[: len(CELLS)]  # of the cells; only pretraining and the text baseline spell them out
SHAPES = ("ring", "square", "cross")
COLORS = {"red": "#d22", "green": "#193", "blue": "#24e", "orange": "#f80", "purple": "#a2c"}
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # in rows and columns
RELATIONS = {"left": "left of", "right": "right of", "up": "above", "down": "below"}  # of the next cell to this one
HOPS = range(9)  # the lengths of the trails that are asked about
LONGEST_DRAWN = 12  # by `prepare.py scene`. Such a trail has most of the arrows, which gives its answer away.
SCENES = 8000

# A shortcut names a shape without following the trail. Each may be right this often, at each length in FAIR_HOPS.
# The second limit cannot be under a half, since a trail of eight hops never ends at the shape with the fewest arrows.
BY_DISTANCE = "nearest", "middle distance", "farthest"
BY_ARROWS = "fewest arrows", "middle number of arrows", "most arrows"
LIMITS = dict.fromkeys(BY_DISTANCE, 0.36) | dict.fromkeys(BY_ARROWS, 0.505)
FAIR_HOPS = range(4, 9)  # a shorter trail cannot help ending nearby

Question = dict[str, Any]  # the fields of an example, apart from its id and its image


class Scene(NamedTuple):
    shapes: dict[int, str]  # all three are by cell
    arrows: dict[int, str]  # the way that each points
    colors: dict[int, str]  # of five of the arrows and shapes

    def trail(self, start: int) -> list[int]:
        """The cells from this one to a shape."""
        cells = [start]
        while cells[-1] in self.arrows:
            cells.append(NEIGHBOURS[cells[-1]][self.arrows[cells[-1]]])
        return cells


def neighbours(cell: int) -> dict[str, int]:
    row, column = divmod(cell, GRID)
    around = {way: (row + down, column + right) for way, (down, right) in MOVES.items()}
    return {way: r * GRID + c for way, (r, c) in around.items() if 0 <= r < GRID and 0 <= c < GRID}


NEIGHBOURS = [neighbours(cell) for cell in CELLS]


def grow_trails(rng: random.Random) -> Scene:
    """The trails grow backwards from the shapes, in turn. So they wind, and the nearest shape is a poor guess."""
    shapes, arrows = dict(zip(rng.sample(CELLS, len(SHAPES)), SHAPES, strict=True)), {}
    trails, free = [[cell] for cell in shapes], set(CELLS) - set(shapes)
    while free:
        for trail in trails:
            while trail and free.isdisjoint(NEIGHBOURS[trail[-1]].values()):
                trail.pop()  # a dead end, so branch off nearer to the shape
            if trail:
                cell = rng.choice([cell for cell in NEIGHBOURS[trail[-1]].values() if cell in free])
                arrows[cell] = next(way for way, to in NEIGHBOURS[cell].items() if to == trail[-1])
                free.remove(cell)
                trail.append(cell)
    return Scene(shapes, arrows, {})


def cells_by_hops(scene: Scene) -> dict[int, list[int]]:
    cells = defaultdict(list)
    for cell in CELLS:
        cells[len(scene.trail(cell)) - 1].append(cell)
    return cells


def with_colors(scene: Scene, starts: Sequence[int], rng: random.Random) -> Scene:
    return scene._replace(colors=dict(zip(starts, rng.sample(list(COLORS), len(COLORS)), strict=True)))


def make_scene(rng: random.Random, hops: Sequence[int] = ()) -> Scene:
    """Five cells get a colour, each at another distance from its shape. The distances given here come first."""
    others = [length for length in HOPS if length not in hops]
    hops = [*hops, *rng.sample(others, len(COLORS) - len(hops))]
    while True:
        scene = grow_trails(rng)
        cells = cells_by_hops(scene)
        if max(cells) >= max(*HOPS, *hops):
            return with_colors(scene, [rng.choice(cells[length]) for length in hops], rng)


def shortcuts(scene: Scene, start: int) -> dict[str, float]:
    """Each shortcut's chance of naming the shape that this cell leads to. It breaks a tie at random."""
    end = scene.trail(start)[-1]
    distances = {shape: math.dist(divmod(shape, GRID), divmod(start, GRID)) for shape in scene.shapes}
    sizes = Counter(scene.trail(cell)[-1] for cell in CELLS)
    chances = {}
    for names, measure in ((BY_DISTANCE, distances), (BY_ARROWS, sizes)):
        ranked = sorted(measure.values())
        for name, value in zip(names, ranked, strict=True):
            chances[name] = (measure[end] == value) / ranked.count(value)
    return chances


def fair_scenes(seed: int | str, count: int) -> Iterator[Scene]:
    """We keep each shortcut's score, and ask no question that would take one past its limit."""
    rng = random.Random(f"scenes {seed}")
    # How many more right answers each shortcut may have. It starts with one to spare, or no question could come first.
    room = {length: dict.fromkeys(LIMITS, 1.0) for length in HOPS}

    def room_after(scene: Scene, start: int, length: int) -> dict[str, float]:
        return {name: room[length][name] + LIMITS[name] - right for name, right in shortcuts(scene, start).items()}

    def is_fair(scene: Scene, start: int, length: int) -> bool:
        return length not in FAIR_HOPS or min(room_after(scene, start, length).values()) >= 0

    for _ in range(count):
        hops = rng.sample(HOPS, len(COLORS))
        while True:
            scene = grow_trails(rng)
            cells = cells_by_hops(scene)
            if len({scene.trail(cell)[-1] for cell in cells[max(HOPS)]}) < 2:
                continue  # unless two shapes have a trail of full length, the one that does stands out
            fair = [[cell for cell in cells[length] if is_fair(scene, cell, length)] for length in hops]
            if all(fair):
                break
        starts = [rng.choice(candidates) for candidates in fair]
        for start, length in zip(starts, hops, strict=True):
            room[length] = room_after(scene, start, length)
        yield with_colors(scene, starts, rng)


def box(cell: int, margin: int = 3) -> tuple[int, int, int, int]:
    row, column = divmod(cell, GRID)
    return column * CELL + margin, row * CELL + margin, (column + 1) * CELL - margin, (row + 1) * CELL - margin


def draw_scene(scene: Scene) -> Image.Image:
    image = Image.new("RGB", (GRID * CELL, GRID * CELL))
    pen = ImageDraw.Draw(image)
    for cell in CELLS:
        # Each cell has its own tint. Qwen's tower knows only relative positions, and ReGFormer has none of its own, so
        # on a blank ground a visual token could not say where it is.
        row, column = divmod(cell, GRID)
        pen.rectangle(box(cell, margin=0), (255 - 15 * column, 235, 255 - 15 * row))
        x1, y1, x2, y2 = box(cell, margin=4)
        x, y = (x1 + x2) // 2, (y1 + y2) // 2
        ink = COLORS[scene.colors[cell]] if cell in scene.colors else "#888" if cell in scene.arrows else "black"
        if cell in scene.arrows:
            down, right = MOVES[scene.arrows[cell]]
            outline = (10, 0), (1, 8), (1, 2), (-10, 2), (-10, -2), (1, -2), (1, -8)  # along the arrow, and across it
            corners = [
                (x + along * right + across * down, y + along * down + across * right) for along, across in outline
            ]
            pen.polygon(corners, ink)
        elif scene.shapes[cell] == "ring":
            pen.ellipse((x1, y1, x2, y2), outline=ink, width=4)
        elif scene.shapes[cell] == "square":
            pen.rectangle((x1, y1, x2, y2), ink)
        else:
            pen.line((x1, y1, x2, y2), ink, width=5)
            pen.line((x1, y2, x2, y1), ink, width=5)
    return image


def kind_of(hops: int) -> str:
    return "easy" if hops == 0 else "1 hop" if hops == 1 else f"{hops} hops"


def question(scene: Scene, start: int) -> Question:
    """Its targets are in the order of reasoning: find the colour, take each hop, name the shape.

    A question about a coloured shape is an easy one. Its trail has no hops, so one look at the image answers it.
    """
    trail, color = scene.trail(start), scene.colors[start]
    hops = [(NAMES[b], RELATIONS[scene.arrows[a]], NAMES[a]) for a, b in zip(trail, trail[1:], strict=False)]
    shape = scene.shapes[trail[-1]]
    return {
        "kind": kind_of(len(hops)),
        "question": f"Where does the {color} arrow lead?" if hops else f"What is the {color} shape?",
        "answer": shape,
        "targets": [(NAMES[start], HAS_ATTRIBUTE, color), *hops, (NAMES[trail[-1]], HAS_ATTRIBUTE, shape)],
        "objects": [{"id": NAMES[cell], "name": NAMES[cell], "box": box(cell)} for cell in trail],
    }


def write_examples(path: Path, seed: int | str, count: int = SCENES) -> None:
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for number, scene in enumerate(progress(fair_scenes(seed, count), "drawing scenes", total=count)):
            image = f"images/{number}.png"
            draw_scene(scene).save(path.parent / image, compress_level=1)
            for i, asked in enumerate(question(scene, start) for start in scene.colors):
                print(json.dumps({"id": f"{number}-{i}", "images": [image], **asked}), file=file)
