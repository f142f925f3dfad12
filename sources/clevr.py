"""CLEVR (Johnson et al., 2017). Boxes are estimated from the 3D scene; targets come from running each program."""

import operator
import pickle
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from common.console import progress
from common.records import json_list
from corpus.examples import HAS_ATTRIBUTE, Object, Triplet, objects_in
from sources.scene import Asked, Drop, Job, Scene, clip, size_of

DOWNLOAD = "https://cs.stanford.edu/people/jcjohns/clevr/"
SIZE = 480, 320
RELATIONS = {"left": "left of", "right": "right of", "front": "in front of", "behind": "behind"}
ATTRIBUTES = ("size", "color", "material")
VALUES = (  # an object has just one of each
    ("large", "small"),
    ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    ("rubber", "metal"),
    ("cube", "sphere", "cylinder"),
)
COMPARISONS = {"greater_than": operator.gt, "less_than": operator.lt}


def estimate_box(thing: dict[str, Any], right: list[float]) -> tuple[float, float, float, float]:
    """The estimate in common use, whose constants are those of larchen/clevr-vqa."""
    (x, y, _), (X, Y, Z), (c, s, _) = thing["pixel_coords"], thing["3d_coords"], right
    v = Y * c - (X * c + Y * s) * s  # not quite a rotation, but the constants were fitted to it
    radius, d = 3.45 * Z * (15 - v), 9.4 + v
    width = above = below = radius
    if thing["shape"] == "cube":
        width = above = below = 13 * radius / (10 + v)
    elif thing["shape"] == "cylinder":
        width, below = 11 * radius / (10 + v), radius * (6.4 + d) / (d + Z)
        above = below * (6.4 + d - Z) / (6.4 + d + Z)
    return x - width, y - above, x + width, y + below


def read_scene(job: Job, scene: dict[str, Any]) -> Scene:
    image, objects = f"{job.root}/images/{scene['split']}/{scene['image_filename']}", {}
    for i, thing in enumerate(scene["objects"]):
        if not (box := clip(estimate_box(thing, scene["directions"]["right"]), SIZE)):
            raise Drop("an object outside the image")
        objects[str(i)] = Object(thing["shape"], box, attributes=tuple(thing[name] for name in ATTRIBUTES))
    # relationships["left"][i] lists the objects that are left of i.
    listed = scene["relationships"].items()
    relations = [(str(j), RELATIONS[name], str(i)) for name, each in listed for i, js in enumerate(each) for j in js]
    return Scene(scene["image_filename"].removesuffix(".png"), [image], objects, relations, complete=True)


def graphs(job: Job) -> Iterator[Scene]:
    for path in job.find("scenes/CLEVR_*_scenes.json"):
        for number, scene in enumerate(json_list(path, "scenes"), 1):
            with job.record(f"{path}, scene {number}"):
                yield read_scene(job, scene)


def scenes(job: Job) -> Iterator[Scene]:
    for scene in graphs(job):
        with job.record(f"the scene {scene.id}"):
            size_of(scene.images[0], SIZE)
            yield scene


class Fact(NamedTuple):
    triplet: Triplet
    asked: bool = True  # False for an attribute that only picks its object out


class Result(NamedTuple):
    """What one function of a question's program gives, with the facts that led to it."""

    value: Any  # a set of objects is a dict: for each member, the facts that put it there
    facts: list[Fact]  # those that hold whichever members remain

    def all_facts(self) -> list[Fact]:
        members = self.value.values() if isinstance(self.value, dict) else ()
        return self.facts + [fact for facts in members for fact in facts]


def run_function(function: str, inputs: list[Result], word: str, scene: Scene) -> Result:
    def look(id: str) -> str:
        thing = scene.objects[id]
        return thing.name if name == "shape" else thing.attributes[ATTRIBUTES.index(name)]

    def has(id: str, asked: bool = True) -> Fact:
        return Fact((id, HAS_ATTRIBUTE, look(id)), asked)

    if function == "scene":
        return Result({id: [] for id in scene.objects}, [])
    verb, _, name = function.partition("_")  # as in filter_color
    a, b, facts = inputs[0].value, inputs[-1].value, inputs[0].facts
    if verb == "filter":
        return Result({id: [*why, has(id, False)] for id, why in a.items() if look(id) == word}, facts)
    if verb == "unique":
        (id,) = a
        return Result(id, inputs[0].all_facts())
    if verb == "relate":
        return Result({s: [Fact((s, r, o))] for s, r, o in scene.relations if o == a and r == RELATIONS[word]}, facts)
    if verb == "same":
        return Result({id: [has(id)] for id in scene.objects if id != a and look(id) == look(a)}, [*facts, has(a)])
    if verb == "query":
        return Result(look(a), [*facts, has(a)])
    if verb in ("count", "exist"):
        return Result(len(a) if verb == "count" else bool(a), inputs[0].all_facts())
    facts = facts + inputs[1].facts
    if verb in ("union", "intersect"):
        members = [id for id in a | b if verb == "union" or (id in a and id in b)]
        return Result({id: a.get(id, []) + b.get(id, []) for id in members}, facts)
    return Result(a == b if verb == "equal" else COMPARISONS[function](a, b), facts)


def run_program(program: list[dict[str, Any]], scene: Scene) -> tuple[str, list[Triplet]]:
    """The answer, and the facts that it rests on in the order of reasoning."""
    results: list[Result] = []
    for call in program:
        inputs = [results[i] for i in call["inputs"]]
        word = "".join(call.get("value_inputs") or call.get("side_inputs", ()))
        results.append(run_function(call.get("function") or call["type"], inputs, word, scene))
    value, facts = results[-1]
    # An attribute that only picks an object out is worth a latent step just when no other fact shows that object.
    shown = set(objects_in(triplet for triplet, asked in facts if asked))
    targets = []
    for triplet, asked in facts:
        if asked or triplet[0] not in shown:
            targets.append(triplet)
            shown.add(triplet[0])
    return spoken(value), list(dict.fromkeys(targets))


def spoken(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)


def questions(job: Job) -> Iterator[Asked]:
    found = [job.questions] if job.questions else job.find("questions/CLEVR_*_questions.json")
    read = progress(graphs(Job(job.root, job.download, firsts=job.firsts)), "reading scenes")
    packed = {scene.id: pickle.dumps(scene) for scene in read}
    unpack = lru_cache(maxsize=1)(pickle.loads)  # a scene's questions come together
    for path in (path for path in found if "_test_" not in path.name):  # the test split has no answers
        for number, question in enumerate(json_list(path, "questions"), 1):
            with job.record(f"{path}, question {number}"):
                if (name := question["image_filename"].removesuffix(".png")) not in packed:
                    raise Drop("no usable scene", name)
                scene = unpack(packed[name])
                size_of(scene.images[0], SIZE)
                answer, targets = run_program(question["program"], scene)
                if answer != spoken(question["answer"]):
                    raise Drop("the program gives another answer")
                anchors = set(objects_in(targets))
                id = f"{question['split']}-{question['question_index']}"
                choices = next((values for values in VALUES if answer in values), ())
                yield Asked(id, scene, question["question"], answer, anchors, targets, choices=choices)
