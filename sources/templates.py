"""Questions from a scene graph, with no model. Each asks only what has exactly one answer in the graph."""

import math
import random
from collections.abc import Iterator
from functools import cache

from common.examples import objects_in
from data import HAS_ATTRIBUTE, Triplet, named, stems
from sources.scene import PER_SCENE, Asked, Scene, area, measure, tidy_relation
from sources.words import COLORS, MATERIALS, PEOPLE, PREPOSITIONS, SPELLINGS, verb

SMALLEST = 1 / 400  # of the image's area; a smaller object is rarely the only one of its kind, or easy to see
LOOKS = (("color", COLORS, "What color {} {}?"), ("material", MATERIALS, "What {} {} made of?"))


def look(scene: Scene, id: str, words: set[str]) -> str | None:
    """The object's attribute among these words, if it has just one: "light blue" beside "white" makes two."""
    found = [a for a in scene.objects[id].attributes if words & {SPELLINGS.get(word, word) for word in a.split()}]
    return found[0] if len(found) == 1 and SPELLINGS.get(found[0], found[0]) in words else None


def fits(name: str, other: str) -> bool:
    """Whether "the <name>" could mean an object called `other`: "the table" may be a coffee table."""
    vague = {name, other} <= PEOPLE and not {name, other} <= {"man", "woman", "boy", "girl"}
    return vague or f" {stems(other)}".endswith(f" {stems(name)}")


def refer(scene: Scene, id: str, by_color: bool = True) -> str | None:
    """Words that pick out this object and no other, if there are any."""
    thing = scene.objects[id]
    rivals = {key: other for key, other in scene.objects.items() if key != id and fits(thing.name, other.name)}
    if not rivals:
        return f"the {thing.name}"
    color, others = look(scene, id, COLORS), [look(scene, key, COLORS) for key in rivals]
    if by_color and color and all(c and SPELLINGS.get(c, c) != SPELLINGS.get(color, color) for c in others):
        return f"the {color} {thing.name}"
    x1, _, x2, _ = thing.box
    spans = [(other.box[0], other.box[2]) for other in rivals.values() if other.image == thing.image]
    if all((x1 + x2) / 2 < left and x2 < (left + right) / 2 for left, right in spans):
        return f"the leftmost {thing.name}"
    if all((x1 + x2) / 2 > right and x1 > (left + right) / 2 for left, right in spans):
        return f"the rightmost {thing.name}"
    return None


@cache
def reads_well(relation: str) -> bool:
    """Whether it can follow "is". Not left and right: no graph lists all that is to the left of something."""
    return relation in PREPOSITIONS or relation.split()[0].endswith(("ing", "ed"))


@cache
def overlaps(a: str, b: str) -> bool:
    """What is "sitting on" a table is also "on" it."""
    first, second = (set(tidy_relation(relation).split()) for relation in (a, b))
    return first <= second or second <= first


def candidates(scene: Scene) -> Iterator[tuple[str, str, str, list[Triplet]]]:
    """Family, question, answer, and the targets in the order of reasoning."""

    def looks(id: str, phrase: str, be: str, hops: list[Triplet]) -> Iterator[tuple[str, str, str, list[Triplet]]]:
        for family, words, form in LOOKS:
            if attribute := look(scene, id, words):
                targets = [*hops, (id, HAS_ATTRIBUTE, attribute)]
                yield family, form.format(be, phrase), SPELLINGS.get(attribute, attribute), targets

    for id, thing in scene.objects.items():
        if thing.attributes and (phrase := refer(scene, id, by_color=False)):
            yield from looks(id, phrase, verb(thing.name), [])

    for hop in (hop for hop in scene.relations if reads_well(hop[1])):
        s, r, o = hop
        subject, other = scene.objects[s].name, scene.objects[o].name
        like = [edge for edge in scene.relations if overlaps(edge[1], r)]
        if {end for start, _, end in like if start == s} == {o} and (phrase := refer(scene, s)):
            what = "Who" if other in PEOPLE else "What"
            yield f"{r} {what}", f"{what} {verb(subject)} {phrase} {r}?", other, [hop]
            if other not in PEOPLE:
                yield from looks(o, f"the thing that {phrase} {verb(subject)} {r}", "is", [hop])
        if {start for start, _, end in like if end == o} == {s} and (phrase := refer(scene, o)):
            what = "Who" if subject in PEOPLE else "What"
            if subject != "person":  # "Who is ...?" says as much
                yield f"{what} {r}", f"{what} is {r} {phrase}?", subject, [hop]
            if subject not in PEOPLE:
                yield from looks(s, f"the thing that is {r} {phrase}", "is", [hop])


def write_questions(scene: Scene, seed: int, most: int = PER_SCENE) -> list[Asked]:
    least = SMALLEST * math.prod(measure(scene.images[0])[0])
    large = {id for id, o in scene.objects.items() if area(o.box) >= least}
    fair = {
        question: (family, question, answer, targets)
        for family, question, answer, targets in candidates(scene)
        if answer != "person" and not named([answer], question) and large.issuperset(objects_in(targets))
    }
    chosen = random.Random(f"{seed} {scene.id}").sample(list(fair.values()), min(most, len(fair)))
    asked = []
    for i, (family, question, answer, targets) in enumerate(chosen):
        anchors = set(objects_in(targets))
        asked.append(Asked(f"{scene.id}-t{i}", scene, question, answer, anchors, targets, "template", family))
    return asked
