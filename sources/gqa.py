"""GQA (Hudson and Manning, 2019), as its three zip files unpack into one folder."""

import pickle
import re
from collections.abc import Iterator
from typing import Any

from common.console import progress
from common.records import json_dict
from corpus.examples import HAS_ATTRIBUTE, Object, Triplet
from data import find_anchors, find_targets
from sources.scene import Asked, Drop, Job, Scene, clip, edges, size_of

DOWNLOAD = "https://cs.stanford.edu/people/dorarad/gqa/download.html"


def scenes(job: Job) -> Iterator[Scene]:
    files, (folder,) = job.find("*_sceneGraphs.json"), job.find("images")
    for id, scene in (item for path in files for item in json_dict(path)):
        with job.record(f"the scene graph {id}"):
            image = f"{folder}/{id}.jpg"
            size, objects = size_of(image, (scene["width"], scene["height"])), {}
            for key, o in scene["objects"].items():
                if box := clip((o["x"], o["y"], o["x"] + o["w"], o["y"] + o["h"]), size):
                    objects[key] = Object(o["name"], box, attributes=tuple(o["attributes"]))
            listed = ((s, edge["name"], edge["object"]) for s in objects for edge in scene["objects"][s]["relations"])
            yield Scene(id, [image], objects, edges(listed, objects), [f"vg:{id}"])


def ids_given(line: dict[str, Any]) -> list[str]:
    """The objects that one line of a program gives: `man (823320)`, `cup (1,3,4)`, or none for `dog (-)`."""
    match = re.search(r"\(([\d,]+)\)\s*$", line["argument"])
    return match[1].split(",") if match else []


def program_edges(program: list[dict[str, Any]], relations: list[Triplet]) -> list[Triplet]:
    """The scene's edges that a question's program follows, in its order."""
    reached: list[list[str]] = []  # the objects in hand after each line
    followed = []
    for line in program:
        before = [id for i in line["dependencies"] for id in reached[i]]
        if line["operation"] in ("relate", "verify rel", "choose rel"):
            _, names, role = line["argument"].split("(")[0].rsplit(",", 2)  # `table,on,o (12)`
            subjects, others = (ids_given(line), before) if role.startswith("s") else (before, ids_given(line))
            followed += [(s, r, o) for s, r, o in relations if s in subjects and o in others and r in names.split("|")]
        reached.append(ids_given(line) if line["operation"] in ("select", "relate") else before)
    return followed


def linked(question: dict[str, Any]) -> set[str]:
    """The objects that GQA itself says a question is about."""
    anchors = {id for line in question.get("semantic", []) for id in ids_given(line)}
    for part in ("question", "answer"):
        anchors.update(id for ids in question.get("annotations", {}).get(part, {}).values() for id in ids.split(","))
    return anchors


def offered(question: dict[str, Any]) -> list[str]:
    """The two answers that the program chooses between, as in `white|red` or `car,in front of|behind,s (8)`."""
    last = (question.get("semantic") or [{"operation": "", "argument": ""}])[-1]
    pair = last["argument"]
    if last["argument"] == "hposition":  # "On which side of the photo is the cup?"
        pair = "left|right"
    elif last["operation"] == "choose rel":  # GQA's answer for "to the left of" is "left"
        pair = re.sub(r"(?:to the|in) (left|right|front) of", r"\1", pair.split("(")[0].rsplit(",", 2)[1])
    return pair.split("|") if "|" in pair and question["answer"] in pair.split("|") else []


def convert_question(id: str, question: dict[str, Any], scene: Scene) -> Asked:
    text, answer = question["question"], question["answer"]
    anchors = linked(question)
    if not anchors and not question.get("semantic"):  # a program with no id has found nothing, as in "Is there a dog?"
        anchors = find_anchors(scene.objects, text, answer)
    targets = find_targets(scene.objects, scene.relations, text, answer, anchors)
    if followed := program_edges(question.get("semantic", []), scene.relations):
        targets = list(dict.fromkeys(followed + [target for target in targets if target[1] == HAS_ATTRIBUTE]))
    return Asked(id, scene, text, answer, anchors, targets, choices=offered(question))


def questions(job: Job) -> Iterator[Asked]:
    path = job.questions or job.find("train_balanced_questions.json", "val_balanced_questions.json")[0]
    graphs = progress(scenes(Job(job.root, job.download, firsts=job.firsts)), "reading scene graphs")
    packed = {scene.id: pickle.dumps(scene) for scene in graphs}  # a fifth of the memory
    for id, question in json_dict(path):
        with job.record(f"{path}, question {id}"):
            if question["imageId"] not in packed:
                size_of(f"{job.root}/images/{question['imageId']}.jpg")  # if the image is the cause, this says so
                raise Drop("no usable scene graph", f"of the image {question['imageId']}")
            yield convert_question(id, question, pickle.loads(packed[question["imageId"]]))
