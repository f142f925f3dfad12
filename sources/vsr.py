"""Visual Spatial Reasoning (Liu, Emerson and Collier, 2023): true and false captions, with COCO's boxes.

BLINK's spatial task is VSR's test split. So no photo of a test split is converted, and all are noted for `mix`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.console import UserError, progress
from common.records import json_lines, json_list, lines
from corpus.examples import Object
from sources.scene import Asked, Drop, Job, Scene, clip, size_of, tidy_relation

DOWNLOAD = "https://github.com/cambridgeltl/visual-spatial-reasoning and https://cocodataset.org"


def locate(job: Job, name: str) -> Path | None:
    paths = (job.root / folder / name for folder in ("images", "train2017", "val2017"))
    return next((path for path in paths if path.exists()), None)


def coco_boxes(job: Job, wanted: set[str]) -> dict[tuple[int, str], list[list[float]]]:
    """By image and class name."""
    boxes = defaultdict(list)
    for split in ("train", "val"):
        (path,) = job.find(f"annotations/instances_{split}2017.json")
        names = {category["id"]: category["name"] for category in json_list(path, "categories")}
        for number, thing in enumerate(progress(json_list(path, "annotations"), f"reading {path.name}"), 1):
            with job.record(f"{path}, annotation {number}"):
                if f"{thing['image_id']:012}" in wanted:
                    x, y, width, height = thing["bbox"]
                    boxes[thing["image_id"], names[thing["category_id"]]].append([x, y, x + width, y + height])
    return boxes


def convert_caption(job: Job, id: str, row: dict[str, Any], boxes: dict[tuple[int, str], list[list[float]]]) -> Asked:
    number, answer = int(Path(row["image"]).stem), {0: "no", 1: "yes"}[row["label"]]
    if f"coco:{number}" in job.evaluation:
        raise Drop("its photo is in a test split")
    if not (image := locate(job, row["image"])):
        raise Drop("no image", f"{row['image']} is not in images/, train2017/ or val2017/ under {job.root}")
    if not (parts := re.fullmatch(rf"The (.+?) (?:is )?{re.escape(row['relation'])} the (.+?)\.?", row["caption"])):
        raise Drop("a caption of another form")
    size, objects = size_of(str(image)), {}
    for role, name in zip("so", parts.groups(), strict=True):
        if len(found := boxes.get((number, name), [])) == 1 and (box := clip(found[0], size)):  # else, which is meant?
            objects[role] = Object(name, box)
    # A false caption is no fact, and neither is its opposite. Such an example trains the answer alone.
    known = answer == "yes" and len(objects) == 2 and parts[1] != parts[2]
    relations = [("s", tidy_relation(row["relation"]), "o")] if known else []
    scene = Scene(str(number), [str(image)], objects, relations, [f"coco:{number}"])
    return Asked(id, scene, f"Is this true of the image? {row['caption']}", answer, set(objects), relations)


def questions(job: Job) -> Iterator[Asked]:
    splits = job.find("splits/random/train.jsonl", "data/splits/random/train.jsonl")[0].parents[1]
    job.find(f"{splits.relative_to(job.root)}/random/test.jsonl")
    # Strictly: a test row that could not be read would let its photo into training.
    for path in sorted(splits.glob("*/test.jsonl")):
        if not (names := [row.text("image") for row in json_lines(path)]):
            raise UserError(f"{path}: empty, so the test photos cannot be kept out; fetch it again")
        for name in names:
            file = locate(job, name)
            job.evaluation[f"coco:{Path(name).stem.lstrip('0')}"] = str(file) if file else None
    rows = {}
    for path in (path for split in ("train", "dev") for path in splits.glob(f"random/{split}.jsonl")):
        for number, line in enumerate(lines(path), 1):
            with job.record(f"{path}, line {number}"):
                if line.strip():
                    row = json.loads(line)
                    rows[f"{path.stem}-{number}"] = Path(row["image"]).stem, row
    boxes = coco_boxes(job, {stem for stem, _ in rows.values()})
    for id, (_, row) in rows.items():
        with job.record(f"the caption {id}"):
            yield convert_caption(job, id, row, boxes)
