"""Four copies of each photo in a COCO file, with their boxes: as it is, mirrored, cropped, and cropped and mirrored.

    python -m experiments.mirror_and_crop COCO/annotations/instances_train.json COCO/images --out data/copies
    python prepare.py coco --root data/copies

A dog that is left of a cat in one copy is right of it in another, so a model cannot learn the answer from the scene.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from common.console import UserError, blaming, progress, run_command
from common.files import new_folder, write_json
from common.records import json_rows
from corpus.images import open_image

SIDES = 168 / 256, 240 / 256  # the least and the most of a photo's width, and of its height, that a crop keeps
VISIBLE = 0.4  # a box that keeps less of its area is marked as a crowd, so that nothing is asked about it

Annotation = dict[str, Any]  # COCO's, whose "bbox" is x, y, width and height
Labelled = tuple[Image.Image, list[Annotation]]


def mirrored(photo: Image.Image, annotations: list[Annotation]) -> Labelled:
    moved = []
    for annotation in annotations:
        x, y, width, height = annotation["bbox"]
        moved.append(annotation | {"bbox": [photo.width - x - width, y, width, height]})
    return ImageOps.mirror(photo), moved


def cropped(photo: Image.Image, annotations: list[Annotation], rng: random.Random) -> Labelled:
    """An object that lies wholly outside the crop loses its annotation."""
    crop_width, crop_height = (round(side * rng.uniform(*SIDES)) for side in photo.size)
    left, top = rng.randint(0, photo.width - crop_width), rng.randint(0, photo.height - crop_height)
    kept = []
    for annotation in annotations:
        x, y, width, height = annotation["bbox"]
        x1, x2 = max(x - left, 0), min(x + width - left, crop_width)
        y1, y2 = max(y - top, 0), min(y + height - top, crop_height)
        if x1 < x2 and y1 < y2:
            share = (x2 - x1) * (y2 - y1) / (width * height)
            cut = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": share * annotation["area"]}
            kept.append(annotation | cut | ({"iscrowd": 1} if share < VISIBLE else {}))
    return photo.crop((left, top, left + crop_width, top + crop_height)), kept


def copies(file: Path, folder: Path, rng: random.Random) -> Iterator[tuple[str, Labelled]]:
    """Each copy, with the name of its original."""
    by_image = defaultdict(list)
    for row in json_rows(file, "annotations"):
        with blaming(f'{row.where}: "bbox" must be four numbers'):
            x, y, width, height = map(float, row["bbox"])
        fields = {key: row[key] for key in row if key not in ("segmentation", "keypoints")}  # only boxes are moved
        by_image[str(row["image_id"])].append(fields | {"bbox": [x, y, width, height], "area": row.number("area")})
    for image in progress(list(json_rows(file, "images")), "copying"):
        path = folder / image.text("file_name")
        photo, annotations = open_image(path), by_image[str(image["id"])]
        if photo.size != (image.number("width"), image.number("height")):
            raise UserError(f"{image.where}: {path} is {photo.width} × {photo.height}, so its boxes would not fit it")
        yield path.stem, (photo, annotations)
        yield path.stem, mirrored(photo, annotations)
        yield path.stem, cropped(photo, annotations, rng)
        yield path.stem, mirrored(*cropped(photo, annotations, rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="boxes, in COCO's instances format")
    parser.add_argument("images", type=Path, help="the folder of its photos")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    if args.out.exists():
        raise UserError(f"{args.out}: exists already; give a new folder as --out")

    images, boxes = [], list[Annotation]()
    with new_folder(args.out) as folder:
        (folder / "images").mkdir()
        (folder / "annotations").mkdir()
        for id, (original, (photo, annotations)) in enumerate(copies(args.file, args.images, random.Random(0))):
            name = f"{original}_jpg.rf.{id}.jpg"  # as Roboflow names its copies, which prepare.py holds out together
            photo.save(folder / "images" / name, quality=95)
            images.append({"id": id, "file_name": name, "width": photo.width, "height": photo.height})
            for annotation in annotations:
                boxes.append(annotation | {"id": len(boxes), "image_id": id})
        coco = {"images": images, "annotations": boxes, "categories": list(json_rows(args.file, "categories"))}
        write_json(folder / "annotations/instances_copies.json", coco)
    print(f"{args.out}: {len(images):,} photos, with {len(boxes):,} boxes")


if __name__ == "__main__":
    run_command(main)
