"""Visual CoT (Shao et al., 2024): a question, its answer, and the boxes to look at. Each box is a target."""

from collections.abc import Iterator
from typing import Any

from common.examples import text_of
from common.records import json_lines
from data import LOOK_HERE, Object
from sources.scene import Asked, Drop, Job, Scene, clip, photo_ids, size_of

DOWNLOAD = "https://huggingface.co/datasets/deepcs233/Visual-CoT"
FILES = ("viscot_dataset/*_cot_train.jsonl", "metadata/*_cot_train.jsonl", "*_cot_train.jsonl")
BRIEF = 3  # words; a longer answer is not asked for as "a single word or phrase"


def ask(job: Job, id: str, row: dict[str, Any]) -> Asked:
    folders = f"cot/{row['dataset']}", f"cot_image_data/{row['dataset']}", f"{row['dataset']}/images", "."
    if not (image := next((path for f in folders if (path := job.root / f / row["image"]).is_file()), None)):
        raise Drop("no image")
    size = size_of(str(image), (int(row["width"]), int(row["height"])))
    clipped = (clip([float(edge) for edge in listed], size) for listed in row["bboxs"])  # x1, y1, x2, y2
    boxes = dict.fromkeys(box for box in clipped if box)  # some are listed twice
    if not boxes:
        raise Drop("no box inside the image")
    objects = {str(number): Object("region", box) for number, box in enumerate(boxes)}
    scene = Scene(id, [str(image)], objects, [], photo_ids(image))
    answer = row["answer"].lower() if row["answer"] in ("Yes", "No") else text_of(row["answer"], "the answer")
    targets = [(key, LOOK_HERE, key) for key in objects]
    return Asked(id, scene, row["question"], answer, set(objects), targets, brief=len(answer.split()) <= BRIEF)


def questions(job: Job) -> Iterator[Asked]:
    for file in [job.questions] if job.questions else job.find(*FILES):
        for number, row in enumerate(json_lines(file), 1):
            with job.record():
                yield ask(job, f"{file.stem}-{number}", row)
