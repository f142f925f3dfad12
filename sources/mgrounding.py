"""MGrounding-630k (Li et al., 2025). It has boxes for phrases across several images, and no relations.

A turn that finds one phrase in one image becomes "Which image shows ...?", with one attribute target: that box, whose
attribute is the phrase. Turns of any other form are counted and dropped.
"""

import glob
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from common.records import json_list
from corpus.examples import HAS_ATTRIBUTE, Object
from sources.scene import Asked, Drop, Job, Scene, clip, size_of

DOWNLOAD = "https://huggingface.co/datasets/Michael4933/MGrounding-630k"
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
PHRASE = re.compile(r"<\|object_ref_start\|>(.*?)<\|object_ref_end\|>", re.DOTALL)
BOX = re.compile(r"<\|box_start\|>(.*?)<\|box_end\|>", re.DOTALL)
IMAGE_NAME = re.compile(
    rf"""\b(?P<word>{"|".join(ORDINALS)})[ ](?:image|picture|photo)  # the third image
       | \bimage[- ]?(?P<after>\d+)                                  # Image-2
       | \b(?P<before>\d+)(?:st|nd|rd|th)[ ]image                    # the 1th image
    """,
    re.VERBOSE,
)


def images_named(text: str) -> set[int]:
    """Counted from 0."""
    found = IMAGE_NAME.findall(PHRASE.sub("", text).lower())
    return {ORDINALS.index(word) if word else int(after or before) - 1 for word, after, before in found}


def convert_turn(id: str, images: list[str], asked: str, said: str) -> Asked:
    phrases, boxes, named = set(PHRASE.findall(asked + said)), BOX.findall(said), images_named(said)
    if len(phrases) != 1 or len(boxes) != 1 or BOX.search(asked):
        raise Drop("not one phrase and one box")
    if len(named) != 1 or not 0 <= min(named) < len(images) <= len(ORDINALS):
        raise Drop("the box's image is not named")
    if len(images) == 1 or images_named(asked):
        raise Drop("the question gives the image away")
    phrase, image = phrases.pop().strip(" ."), named.pop()
    width, height = [size_of(path) for path in images][image]
    x1, y1, x2, y2 = (float(n) / 1000 for n in re.findall(r"-?[\d.]+", boxes[0]))  # thousandths of that image
    if not (box := clip((x1 * width, y1 * height, x2 * width, y2 * height), (width, height))):
        raise Drop("empty box")
    scene = Scene(id, images, {"0": Object(phrase, box, image, (phrase,))}, [])
    question, targets = f"Which image shows this: {phrase}?", [("0", HAS_ATTRIBUTE, phrase)]
    choices = [f"the {ordinal} image" for ordinal in ORDINALS[: len(images)]]
    return Asked(id, scene, question, choices[image], {"0"}, targets, "template", choices)


@cache
def task_folder(root: Path, task: str) -> Path:
    """The archives unpack under a deep prefix, as home/.../MGrounding-630k/<task>. That may be left as it is."""
    nested = (path for depth in range(10) for path in root.glob("*/" * depth + f"MGrounding-630k/{glob.escape(task)}"))
    return root / task if (root / task).exists() else next(nested, root / task)


def image_path(root: Path, name: str) -> str:
    task, *rest = name.removeprefix("./").removeprefix("MGrounding-630k/").split("/")
    return str(task_folder(root, task).joinpath(*rest))


def questions(job: Job) -> Iterator[Asked]:
    path = job.questions or job.find("MGrounding-630k.json")[0]
    for number, record in enumerate(json_list(path)):
        with job.record(where := f"{path}, record {number + 1}"):
            images = [image_path(job.root, name) for name in record["images"]]
            turns = record["conversations"]
            for turn, (asked, said) in enumerate(zip(turns[::2], turns[1::2], strict=False)):
                with job.record(f"{where}, reply {turn + 1}"):
                    yield convert_turn(f"{number}-{turn}", images, asked["value"], said["value"])
