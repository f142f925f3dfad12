"""GQA (Hudson and Manning, 2019) to examples. It reads the folder as its three zip files unpack."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from errors import UserError
from example import HAS_ATTRIBUTE, Object, Triplet, find_anchors, find_targets

DOWNLOAD = "https://cs.stanford.edu/people/dorarad/gqa/download.html"
BRIEFLY = "Answer with a single word or phrase."


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """The items of a JSON file that is one dict, without loading it whole."""
    with path.open("rb") as file:
        try:
            yield from ijson.kvitems(file, "", use_float=True)
        except ijson.JSONError as error:
            raise UserError(f"{path}: broken JSON ({str(error).splitlines()[0]})") from None


def read_graph(scene: dict[str, Any]) -> tuple[dict[str, Object], list[Triplet]]:
    """Boxes are clipped to the image. An object left with no area goes, and so do its edges and all self-loops."""
    objects = {}
    for id, o in scene["objects"].items():
        box = (
            max(0, o["x"]),
            max(0, o["y"]),
            min(scene["width"], o["x"] + o["w"]),
            min(scene["height"], o["y"] + o["h"]),
        )
        if box[0] < box[2] and box[1] < box[3]:
            objects[id] = Object(o["name"], box, attributes=tuple(o["attributes"]))
    edges = ((id, edge["name"], edge["object"]) for id in objects for edge in scene["objects"][id]["relations"])
    return objects, [(s, r, o) for s, r, o in dict.fromkeys(edges) if o in objects and o != s]


def step_ids(step: dict[str, Any]) -> list[str]:
    """The objects that a program step gives: `man (823320)`, `cup (1,3,4)`, or none for `dog (-)`."""
    match = re.search(r"\(([\d,]+)\)\s*$", step["argument"])
    return match[1].split(",") if match else []


def program_edges(program: list[dict[str, Any]], relations: list[Triplet]) -> list[Triplet]:
    """The scene's edges that a question's program follows, in its order."""
    reached: list[list[str]] = []  # the objects in hand after each step
    edges = []
    for step in program:
        before = [id for i in step["dependencies"] for id in reached[i]]
        if step["operation"] in ("relate", "verify rel", "choose rel"):
            _, names, role = step["argument"].split("(")[0].rsplit(",", 2)  # `table,on,o (12)`
            subjects, others = (step_ids(step), before) if role.startswith("s") else (before, step_ids(step))
            edges += [(s, r, o) for s, r, o in relations if s in subjects and o in others and r in names.split("|")]
        reached.append(step_ids(step) if step["operation"] in ("select", "relate") else before)
    return edges


def choose_targets(question: dict[str, Any], objects: dict[str, Object], relations: list[Triplet]) -> list[Triplet]:
    """By the question's own object ids and program where it has them, and otherwise by name."""
    text, program = (question["question"], question["answer"]), question.get("semantic", [])
    anchors = {id for step in program for id in step_ids(step)}
    for part in ("question", "answer"):
        anchors.update(id for ids in question.get("annotations", {}).get(part, {}).values() for id in ids.split(","))
    targets = find_targets(objects, relations, anchors or find_anchors(objects, *text), *text)
    if followed := program_edges(program, relations):
        return list(dict.fromkeys(followed + [target for target in targets if target[1] == HAS_ATTRIBUTE]))
    return targets


def convert(root: Path, questions: Path | None, home: Path, counts: Counter[str]) -> Iterator[dict[str, Any]]:
    """Examples whose image paths start from the folder `home`. `counts` gains what was kept and dropped, and why."""
    balanced = [root / f"{split}_balanced_questions.json" for split in ("train", "val")]
    questions = questions or next((path for path in balanced if path.exists()), balanced[0])
    graphs = sorted(root.glob("*_sceneGraphs.json")) or [root / "train_sceneGraphs.json"]
    for path in (*graphs, questions, root / "images"):
        if not path.exists():
            raise UserError(f"{path}: not found; GQA is at {DOWNLOAD}")
    scenes = {id: json.dumps(scene) for path in graphs for id, scene in entries(path)}  # text takes less memory
    images = os.path.relpath((root / "images").resolve(), home.resolve())

    for id, question in entries(questions):
        try:
            image = question["imageId"]
            if image not in scenes or not (root / "images" / f"{image}.jpg").exists():
                counts["dropped: no scene graph" if image not in scenes else "dropped: no image"] += 1
                continue
            objects, relations = read_graph(json.loads(scenes[image]))
            targets = choose_targets(question, objects, relations)
        except (KeyError, TypeError, ValueError, IndexError):
            counts["dropped: malformed record"] += 1
            continue
        counts["kept, with targets" if targets else "kept, without targets"] += 1
        yield {
            "id": f"gqa-{id}",
            "images": [f"{images}/{image}.jpg"],
            "question": f"{question['question']}\n{BRIEFLY}",
            "answer": question["answer"],
            "objects": [
                {"id": id, "name": o.name, "box": o.box, "attributes": o.attributes} for id, o in objects.items()
            ],
            "relations": relations,
            "targets": targets,
        }
