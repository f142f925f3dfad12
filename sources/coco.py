"""COCO's instances format (Lin et al., 2014), as COCO ships it and as CVAT, Roboflow and Label Studio export it.

It has boxes but no relations, and not everything in a photo has a box. So a question names every object that it is
about, and asks only how their boxes lie.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from PIL import Image

from common.errors import UserError
from common.examples import objects_in, text_of
from common.foreign import COCO_FILES
from common.images import open_image
from common.progress import progress
from common.records import json_list
from data import Object, Triplet
from sources.options import WHICH_OBJECT
from sources.scene import TURNED, Asked, Drop, Job, Scene, clip, measure, photo_ids, size_of, tidy_name
from sources.templates import PER_SCENE, SMALLEST, fits, verb

DOWNLOAD = "https://cocodataset.org"
MOST_OBJECTS = 12  # of one photo to ask about; the questions grow with the cube of this


class Annotation(NamedTuple):
    name: str
    box: tuple[float, ...] | None  # None for a crowd or a rotated box, which only make their name ambiguous


def split_of(file: Path) -> str:
    """instances_val2017.json is "val2017", and Roboflow's valid/_annotations.coco.json is "valid"."""
    return file.parent.name if file.name == "_annotations.coco.json" else file.stem.removeprefix("instances_")


def locate(root: Path, file: Path, name: str) -> Path:
    folders = root / "images" / split_of(file), root / split_of(file), file.parent, root / "images"
    places = [folder / name.replace("\\", "/") for folder in folders]
    places.append(file.parent / "images" / PureWindowsPath(name).name)  # Label Studio may give its server's own path
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise Drop("no image")


def size_as_annotated(path: Path, stated: tuple[int, int]) -> tuple[int, int]:
    """A phone's photo may be stored on its side. If the file states the upright size, so are its boxes."""
    if measure(str(path)) == TURNED and (image := open_image(path)).size == stated:
        with Image.open(path) as stored:
            if stored.size != image.size:
                return stated
    return size_of(str(path), stated)


def read_annotations(job: Job, file: Path) -> dict[Any, list[Annotation | None]]:
    """By image. None stands for one that cannot be read, and so might be a second of any name."""
    names = {}
    found: dict[Any, list[Annotation | None]] = defaultdict(list)
    for category in json_list(file, "categories"):
        with job.record():
            names[category["id"]] = tidy_name(text_of(category["name"], "a name"))
    for thing in progress(json_list(file, "annotations"), f"reading {file.name}"):
        with job.record():
            of_image = found[thing["image_id"]]
            of_image.append(None)
            x, y, width, height = map(float, thing["bbox"])
            is_vague = thing.get("iscrowd") or dict(thing.get("attributes") or {}).get("rotation")
            of_image[-1] = Annotation(names[thing["category_id"]], None if is_vague else (x, y, x + width, y + height))
    return found


def certain_objects(annotations: list[Annotation], size: tuple[int, int]) -> dict[str, Object]:
    """Those that their name alone picks out, and that are large enough to see."""
    objects = {}
    for number, (name, whole) in enumerate(annotations):
        box = clip(whole, size) if whole else None
        is_unique = sum(fits(name, other.name) for other in annotations) == 1
        if box and is_unique and (box[2] - box[0]) * (box[3] - box[1]) >= SMALLEST * math.prod(size):
            objects[str(number)] = Object(name, box)
    return dict(list(objects.items())[:MOST_OBJECTS])


def is_left(a: Object, b: Object) -> bool:
    return a.box[2] <= b.box[0]


def is_above(a: Object, b: Object) -> bool:
    """Wholly higher, and not off to one side."""
    return a.box[3] <= b.box[1] and not is_left(a, b) and not is_left(b, a)


def candidates(objects: dict[str, Object], rng: random.Random) -> Iterator[tuple[str, str, str, list[Triplet]]]:
    """Family, question, answer, and the targets in the order of reasoning."""
    for (i, a), (j, b) in permutations(objects.items(), 2):
        first, second = rng.sample([a.name, b.name], 2)
        start = f"{verb(a.name).title()} the {a.name}"
        for side, holds in (("left", is_left(a, b)), ("right", is_left(b, a))):
            if holds:
                targets = [(i, f"{side} of", j)]
                yield "side", f"{start} to the left or to the right of the {b.name}?", side, targets
                yield WHICH_OBJECT, f"Which is further {side}, the {first} or the {second}?", a.name, targets
        for level, holds in (("above", is_above(a, b)), ("below", is_above(b, a))):
            if holds:
                yield "level", f"{start} above or below the {b.name} in the picture?", level, [(i, level, j)]
    for (i, a), (j, b), (k, c) in permutations(objects.items(), 3):
        if is_left(a, b) and is_left(b, c):
            listed = "the {}, the {} or the {}".format(*rng.sample([a.name, b.name, c.name], 3))
            targets = [(i, "left of", j), (j, "left of", k)]
            yield WHICH_OBJECT, f"From left to right, which is in the middle: {listed}?", b.name, targets


def ask(job: Job, id: str, path: Path, size: tuple[int, int], annotations: list[Annotation]) -> Iterator[Asked]:
    rng = random.Random(f"{job.seed} {id}")
    scene = Scene(id, [str(path)], certain_objects(annotations, size), [], photo_ids(path))
    if not (possible := list(candidates(scene.objects, rng))):
        raise Drop("a photo with no two objects that are each the only one of their name, and clearly apart")
    for i, (family, question, answer, targets) in enumerate(rng.sample(possible, min(PER_SCENE, len(possible)))):
        yield Asked(f"{id}-{i}", scene, question, answer, set(objects_in(targets)), targets, "template", family)


def questions(job: Job) -> Iterator[Asked]:
    for file in [job.questions] if job.questions else job.find(*COCO_FILES):
        if not job.questions and split_of(file).lower().startswith("test") and file.parent != job.root:
            job.counts[f"left out: the split {split_of(file)}"] += 1
            continue
        if next(json_list(file, "images"), None) is None:
            raise UserError(f'{file}: lists no "images"; export it in COCO\'s instances format')
        photos = {}
        for image in json_list(file, "images"):
            with job.record():
                stated = int(image["width"]), int(image["height"])
                photos[image["id"]] = locate(job.root, file, image["file_name"]), stated
        annotations = read_annotations(job, file) if photos else {}
        for number, (path, stated) in photos.items():
            with job.record():
                known = [annotation for annotation in annotations[number] if annotation]
                if len(known) < len(annotations[number]):
                    raise Drop("a photo with a malformed annotation")
                yield from ask(job, f"{split_of(file)}-{number}", path, size_as_annotated(path, stated), known)
