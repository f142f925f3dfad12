"""COCO's instances format (Lin et al., 2014), as COCO ships it and as labelling tools export it.

This file reads the boxes, and leaves out any photo whose boxes may be another's. sources/boxes.py writes the questions.
"""

import math
import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from common.console import UserError, progress
from common.records import Row, json_rows
from corpus.examples import Object, objects_in
from sources.boxes import Photo, write_questions
from sources.scene import (
    OUTSIDE,
    Asked,
    Drop,
    Job,
    Scene,
    area,
    clip,
    doubt,
    in_pixels,
    path_in,
    photo_ids,
    size_of,
    stated_size,
    tidy_name,
)
from sources.templates import SMALLEST

DOWNLOAD = "https://cocodataset.org"
COCO_FILES = (
    "annotations/instances*.json",  # COCO and CVAT
    "*/_annotations.coco.json",  # Roboflow, with its splits or one of them
    "_annotations.coco.json",
    "result.json",  # Label Studio
    "labels.json",  # FiftyOne
    "*/labels.json",
)
# With another value, a box is a detector's guess, is marked as not to be used, or is of a drawing or an interior.
USUAL = {"score": 1, "confidence": 1, "ignore": 0, "isdepiction": 0, "isinside": 0}
KNOWN = {"image_id", "category_id", "bbox", "area", "iscrowd", "isgroupof", "rotation", "keyframe", "occluded", *USUAL}
# Those of an annotation, and of an image, that leave the boxes' meaning as it is
HARMLESS = {"id", "segmentation", "keypoints", "num_keypoints", "supercategory", "attributes", "track_id", "coco_id"}
HARMLESS |= {"truncated", "difficult", "pose", "isoccluded", "istruncated"}
HARMLESS_OF_IMAGE = {"license", "date_captured", "coco_url", "flickr_url", "url", "path", "extra"}


class Category(NamedTuple):
    name: str
    parent: str  # its "supercategory"


class Annotation(NamedTuple):
    category: Category
    box: tuple[float, ...]
    area: float  # of its mask, or 0 if the file does not say
    is_crowd: bool
    is_rotated: bool


def split_of(file: Path) -> str:
    """instances_val2017.json is "val2017", and Roboflow's valid/_annotations.coco.json is "valid"."""
    is_named_by_folder = file.name in ("_annotations.coco.json", "labels.json")
    return file.parent.name if is_named_by_folder else file.stem.removeprefix("instances_")


def id_of(row: Row, key: str) -> str:
    """7, 7.0 and "7" are one id."""
    return str(row[key]).strip().removesuffix(".0")


def locate(root: Path, file: Path) -> list[tuple[Row, str]]:
    """A file's images, with their paths in the one folder that holds the most of them.

    If each image were looked for by itself, a missing one could be taken from another split's folder.
    """
    images = list(json_rows(file, "images"))
    names, split = [image.text("file_name") for image in images], split_of(file)
    folders = root / "images" / split, root / split, root / "images", root, file.parent, file.parent / "data"
    layouts = [[path_in(folder, name) for name in names] for folder in folders]
    # Label Studio may give the paths on its own server.
    layouts.append([path_in(file.parent / "images", PureWindowsPath(name).name) for name in names])
    return list(zip(images, max(layouts, key=lambda paths: sum(map(os.path.isfile, set(paths)))), strict=True))


def spoken(label: str) -> str:
    """ "Helmet_(missing)" is "missing helmet". What is in brackets may be all that tells two categories apart."""
    return tidy_name(" ".join([*re.findall(r"\(([^()]*)\)", label), label])) or label


def read_categories(job: Job, file: Path) -> dict[str, Category]:
    found: dict[str, Category] = {}
    for row in json_rows(file, "categories"):
        parent = "" if "supercategory" in job.ignored else str(row.get("supercategory") or "")
        id, name = id_of(row, "id"), spoken(row.text("name"))
        if (first := found.setdefault(id, Category(name, spoken(parent))).name) != name:
            raise UserError(f'{row.where}: the "id" {id} is both {first!r} and {name!r}; give each its own')
    return found


def check_apart(file: Path, boxed: set[Category]) -> None:
    """If some boxes say "vehicle" and others "car", then no count of either, and no absence, can be trusted."""
    children = {parent: name for name, parent in sorted(boxed)}
    for name, parent in sorted(boxed):
        if name in children and name != parent:  # COCO files "person" under "person"
            cause = f'{name!r} has boxes, and is also the "supercategory" of {children[name]!r}'
            raise UserError(f"{file}: {cause}; if no object is of both, give --ignore supercategory")


def fields_of_box(job: Job, thing: Row) -> Row:
    """With the "attributes" that CVAT keeps apart, and that FiftyOne writes among the other fields."""
    attributes = thing["attributes"] if isinstance(thing.get("attributes"), dict) else {}
    # A labeller's own attribute, such as a colour, describes the object. But a ticked box may be "false positive".
    marks = {key: value for key, value in attributes.items() if key.lower() in KNOWN or value is True}
    row = job.fields_of(thing.where, marks | thing, KNOWN, HARMLESS)
    for key, usual in USUAL.items():
        if key in row and row.number(key) != usual:
            raise doubt(f'a box whose "{key}" is not {usual}', key, row[key])
    return row


def read_annotations(job: Job, file: Path, ids: Counter[str], could_be_video: bool) -> dict[str, list[Annotation]]:
    """By image. An image with an annotation that is unreadable or doubtful is left out: that might be of anything."""
    categories, found, spoiled = read_categories(job, file), {id: list[Annotation]() for id in ids}, set[str]()
    only_masks = True
    for given in progress(json_rows(file, "annotations"), f"reading {file.name}"):
        id = id_of(given, "image_id")
        if id in spoiled:
            continue
        with job.record(given.where):
            if id not in ids:
                raise Drop("an annotation of no image", f'no image has its "image_id", {id:.40}')
            spoiled.add(id)
            x, y, width, height = in_pixels(given["bbox"], "bbox")
            if min(width, height) < 0:
                raise UserError(f'"bbox" has a negative width or height: {given["bbox"]}')
            if not (category := categories.get(id_of(given, "category_id"))):
                raise UserError(f'no category has its "category_id", {given["category_id"]!r:.40}')
            thing, box = fields_of_box(job, given), (x, y, x + width, y + height)
            if thing.get("keyframe") is False and not could_be_video:
                raise Drop("a box that CVAT's track mode copied from another photo", 'its "keyframe" is false')
            is_crowd = bool(thing.number("iscrowd") or thing.number("isgroupof"))
            is_rotated = bool(thing.number("rotation") % 180)
            found[id].append(Annotation(category, box, thing.number("area"), is_crowd, is_rotated))
            only_masks &= is_crowd and "occluded" in thing
            spoiled.remove(id)
    if only_masks:  # CVAT, which writes "occluded", marks every mask as a crowd
        found = {id: [one._replace(is_crowd=False) for one in listed] for id, listed in found.items()}
    return {id: listed for id, listed in found.items() if id not in spoiled}


def read_photo(job: Job, image: Row, path: str, annotations: list[Annotation]) -> Photo:
    size = size_of(path, stated_size(image))
    if not annotations:
        raise Drop("a photo with no annotation", "it may not have been labelled yet")
    if "not_exhaustive_category_ids" in image:
        raise Drop("a photo in LVIS's format", 'with "not_exhaustive_category_ids", not every object has a box')
    job.fields_of(image.where, image, ("id", "file_name", "width", "height"), HARMLESS_OF_IMAGE)
    scene = Scene(id_of(image, "id"), [path], {}, [], photo_ids(Path(path)), complete=True)
    photo = Photo(scene, size, small=set(), vague=set(), areas={})
    for number, one in enumerate(annotations):
        id, name, box = str(number), one.category.name, clip(one.box, size)
        if area(box or one.box) < SMALLEST * math.prod(size):
            photo.small.add(id)
        elif not box and not one.is_rotated:
            raise Drop(OUTSIDE, f"the {name} runs from {one.box[:2]} to {one.box[2:]}, in an image of {size}")
        if one.is_crowd or one.is_rotated:
            photo.vague.add(id)
        scene.objects[id], photo.areas[id] = Object(name, box or one.box), one.area or area(one.box)
    return photo


def questions_of_photo(job: Job, name: str, photo: Photo, odds: dict[str, float]) -> Iterator[Asked]:
    written = write_questions(photo, odds, random.Random(f"{job.seed} {name}"), job.per_scene)
    if not written:
        raise Drop("a photo with nothing certain to ask", "its objects are crowds, too small, or too alike")
    for i, (kind, text, answer, targets, choices) in enumerate(written):
        anchors = set(objects_in(targets))
        yield Asked(f"{name}-{i}", photo.scene, text, answer, anchors, targets, "template", choices, kind=kind)


def questions_of_file(job: Job, file: Path, images: list[tuple[Row, str]], uses: Counter[str]) -> Iterator[Asked]:
    """`uses` says how many images, of all the files, have each path."""
    ids = Counter(id_of(image, "id") for image, _ in images)
    sizes = {(str(image.get("width")), str(image.get("height"))) for image, _ in images}
    annotations = read_annotations(job, file, ids, could_be_video=len(sizes) == 1)
    # Only a category that has a box somewhere was surely looked for. Roboflow, for one, lists a parent of them all.
    categories = [{one.category for one in listed} for listed in annotations.values()]
    check_apart(file, set().union(*categories))
    photos_with = Counter(name for shown in categories for name in sorted({category.name for category in shown}))
    odds = {name: count / (len(annotations) - count + 1) for name, count in photos_with.items()}
    # If two corners were given in place of a corner and a size, every width exceeds its x, and every height its y.
    boxes = (one.box for listed in annotations.values() for one in listed)
    could_be_corners = all(x2 - x1 > x1 and y2 - y1 > y1 for x1, y1, x2, y2 in boxes)
    outside_before = job.counts[f"dropped: {OUTSIDE}"]

    for image, path in images:
        id = id_of(image, "id")
        with job.record(image.where):
            if ids[id] > 1:
                raise Drop("an image id that is used twice", f'"id" is {id}, so its boxes may be another photo\'s')
            if uses[path] > 1 and os.path.exists(path):
                raise Drop("a photo that is listed twice", f"{path}, so its boxes may be another photo's")
            if id in annotations:  # otherwise its bad annotation has been counted
                photo = read_photo(job, image, path, annotations[id])
                yield from questions_of_photo(job, f"{split_of(file)}-{id}", photo, odds)
        if could_be_corners and job.counts[f"dropped: {OUTSIDE}"] > outside_before:
            cause = 'a box leaves the image, and every "bbox" looks like [x1, y1, x2, y2]'
            raise UserError(f"{image.where}: {cause}; COCO's format is [x, y, width, height]")


def questions(job: Job) -> Iterator[Asked]:
    files = {file: locate(job.root, file) for file in ([job.questions] if job.questions else job.find(*COCO_FILES))}
    uses = Counter(path for images in files.values() for _, path in images)
    if not uses:
        raise UserError(f'{next(iter(files))}: lists no "images"; export it in COCO\'s instances format')
    for file, images in files.items():
        if not job.questions and split_of(file).lower().startswith("test") and file.parent != job.root:
            job.counts[f"left out: the split {split_of(file)}"] += 1
        elif any(os.path.exists(path) for _, path in images):
            yield from questions_of_file(job, file, images, uses)
        else:
            for image, path in images:
                job.drop(image.where, Drop("no image", f"tried {path}, and the other usual folders under --root"))
