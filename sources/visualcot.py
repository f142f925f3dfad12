"""Visual CoT (Shao et al., 2024): a question, its answer, and the boxes to look at. Each box is a target."""

import os
from collections.abc import Iterator
from pathlib import Path

from common.records import Row, json_records
from corpus.examples import LOOK_HERE, Object, list_of
from sources.scene import OUTSIDE, Asked, Drop, Job, Scene, clip, in_pixels, path_in, photo_ids, size_of, stated_size

DOWNLOAD = "https://huggingface.co/datasets/deepcs233/Visual-CoT"
FILES = ("viscot_dataset/*_cot_train.jsonl", "metadata/*_cot_train.jsonl", "*_cot_train.jsonl")
BRIEF = 3  # words; a longer answer is not asked for as "a single word or phrase"


def convert_question(job: Job, id: str, row: Row) -> Asked:
    part = str(row.get("dataset")).strip().lower().replace("textcap", "textvqa")  # the two share their photos
    folders = [job.root / folder for folder in (f"cot/{part}", f"cot_image_data/{part}", f"{part}/images")]
    # If its part has a folder, a photo of that name directly under the root is some other photo.
    folders += [] if any(map(os.path.isdir, folders)) else [job.root]
    tried = [path_in(folder, row.text("image")) for folder in folders]
    if not (image := next(filter(os.path.isfile, tried), None)):
        raise Drop("no image", f"tried {', '.join(tried)}")
    size = size_of(image, stated_size(row))
    clipped = [clip(in_pixels(listed, "bboxs"), size) for listed in list_of(row["bboxs"], '"bboxs"')]  # x1, y1, x2, y2
    if not clipped or None in clipped:
        raise Drop(OUTSIDE, f'"bboxs" is {row["bboxs"]!r:.100}, as x1, y1, x2, y2 in an image of {size}')
    boxes = dict.fromkeys(box for box in clipped if box)  # some are listed twice
    objects = {str(number): Object("region", box) for number, box in enumerate(boxes)}
    scene = Scene(id, [image], objects, [], photo_ids(Path(image)))
    answer = row["answer"].lower() if row["answer"] in ("Yes", "No") else row.text("answer")
    targets = [(key, LOOK_HERE, key) for key in objects]
    return Asked(id, scene, row.text("question"), answer, set(objects), targets, brief=len(answer.split()) <= BRIEF)


def questions(job: Job) -> Iterator[Asked]:
    for file in [job.questions] if job.questions else job.find(*FILES):
        for number, row in enumerate(json_records(file), 1):
            with job.record(row.where):
                yield convert_question(job, f"{file.stem}-{number}", row)
