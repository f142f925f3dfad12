"""Writing questions about a scene graph with no model."""

import math
import random
import re
from collections.abc import Iterator
from functools import cache

from corpus.examples import HAS_ATTRIBUTE, Triplet, objects_in
from corpus.images import Size
from corpus.words import IRREGULAR_PLURALS, named, stems
from sources.scene import PER_SCENE, Asked, Drop, Scene, area, measure, tidy_relation

# The little English that this needs

COLORS = {"black", "blue", "brown", "cyan", "gray", "green", "orange", "pink", "purple", "red", "white", "yellow"}
MATERIALS = {"brick", "concrete", "glass", "leather", "metal", "paper", "plastic", "rubber", "stone", "textile", "wood"}
PEOPLE = {  # words that could be said of almost anyone
    *("person", "people", "man", "men", "woman", "women", "boy", "boys", "girl", "girls", "child", "children", "kid"),
    *("baby", "guy", "lady", "gentleman", "couple", "crowd", "player", "players"),
}
ROLES = {
    *("batter", "catcher", "umpire", "coach", "baseball player", "soccer player", "tennis player", "skateboarder"),
    *(
        "skater",
        "skier",
        "snowboarder",
        "surfer",
        "driver",
        "pilot",
        "passenger",
        "passengers",
        "spectator",
        "spectators",
    ),
}

# The relations that are asked about. Not left, right or near: no graph lists all that is near something.
PLACES = {"on", "in", "at", "under", "above", "below", "over", "behind", "next to", "in front of", "around"}
SPELT_OUT = {"on back of": "on the back of", "about to hit": "about to hit"}
PREPOSITIONS = PLACES | {
    *("to", "of", "by", "with", "from", "for", "off", "out", "up", "down", "into", "onto", "inside", "beside"),
    *("near", "against", "along", "across", "through", "toward", "towards"),
}
INTRANSITIVE = {  # they need a preposition: nobody is "standing the floor"
    *("standing", "sitting", "lying", "laying", "leaning", "hanging", "resting", "sleeping", "walking", "running"),
    *("looking", "smiling", "talking", "growing", "grazing", "floating", "swimming", "skiing"),
}
MUTUAL = {"next to", "holding hands with", "shaking hands with", "high-fiving", "dancing with"}

# Words that one picture could fairly be given, so that where one has a box, the other is never called absent.
ALIKE = (
    PEOPLE,
    {"gray", "grey", "silver"},
    {"brown", "tan", "beige"},
    {"yellow", "gold", "blond"},
    {"blue", "cyan"},
    {"sofa", "couch"},
    {"bike", "bicycle", "motorcycle"},
    {"table", "desk"},
    {"cup", "mug", "glass"},
    {"street", "road", "pavement", "sidewalk"},
    {"hat", "cap"},
    {"jacket", "coat"},
    {"sea", "ocean", "water"},
    {"grass", "field", "ground"},
    {"tv", "television"},
    {"plane", "airplane"},
    {"car", "truck", "van"},
    {"bag", "handbag", "backpack", "suitcase"},
)
SPELLINGS = {"grey": "gray", "wooden": "wood", "metallic": "metal"}
PLURALS = IRREGULAR_PLURALS | {word: word for word in ("sheep", "fish", "deer", *IRREGULAR_PLURALS.values())}
UNCOUNTED = {  # one box may hold a pair or a heap
    *("skis", "scissors", "glasses", "sunglasses", "goggles", "headphones", "chopsticks", "stairs"),
    *("pants", "trousers", "jeans", "shorts", "shoes", "gloves", "clothing", "footwear", "furniture"),
    *("broccoli", "food", "bread", "pasta", "milk", "grass", "sand", "snow", "water"),
}


def is_person(name: str) -> bool:
    return name in PEOPLE or name in ROLES


def verb(name: str) -> str:
    noun = name.partition(" of ")[0].split()[-1]  # a chest of drawers is one thing
    ends_as_plural = noun.endswith("s") and not noun.endswith(("ss", "us", "rhinoceros", "lens", "canvas"))
    return "are" if ends_as_plural or noun in (*IRREGULAR_PLURALS.values(), "cattle") else "is"


def plural(name: str) -> str:
    if " of " in name:
        noun, _, rest = name.partition(" of ")
        return f"{plural(noun)} of {rest}"
    *start, last = name.split()
    if last in PLURALS or verb(last) == "are":
        return " ".join([*start, PLURALS.get(last, last)])
    if re.search("[^aeiou]y$", name):
        return f"{name[:-1]}ies"
    return f"{name}es" if name.endswith(("s", "x", "ch", "sh")) else f"{name}s"


def indefinite(name: str) -> str:
    """ "a cup", "an apple" or "any skis"."""
    if verb(name) == "are" or name in UNCOUNTED:
        return f"any {name}"
    return f"an {name}" if re.match("[aeio]|u(?!ni|te|ku)", name) else f"a {name}"


def alike(a: str, b: str) -> bool:
    first, second = ({word.removesuffix("s") for word in text.lower().split()} - {"a", "an", "the"} for text in (a, b))
    groups = ({word.removesuffix("s") for word in group} for group in ALIKE)
    return bool(first & second) or any(first & group and second & group for group in groups)


# Questions. Each asks only what has exactly one answer in the graph.

SMALLEST = 1 / 400  # of the image's area; a smaller object is rarely the only one of its kind, or easy to see
LOOKS = ((COLORS, "What color {} {}?"), (MATERIALS, "What {} {} made of?"))


def look(scene: Scene, id: str, words: set[str]) -> str | None:
    """The object's attribute among these words, if it has just one: "light blue" beside "white" makes two."""
    found = [a for a in scene.objects[id].attributes if words & {SPELLINGS.get(word, word) for word in a.split()}]
    return found[0] if len(found) == 1 and SPELLINGS.get(found[0], found[0]) in words else None


def fits(name: str, other: str) -> bool:
    """Whether "the <name>" could mean an object called `other`: "the table" may be a coffee table."""
    told_apart = {name, other} <= {"man", "woman", "boy", "girl"} or {name, other} <= ROLES
    vague = is_person(name) and is_person(other) and not told_apart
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
    if not scene.complete:  # then the true leftmost may have no box
        return None
    x1, _, x2, _ = thing.box
    spans = [(other.box[0], other.box[2]) for other in rivals.values() if other.image == thing.image]
    if all((x1 + x2) / 2 < left and x2 < (left + right) / 2 for left, right in spans):
        return f"the leftmost {thing.name}"
    if all((x1 + x2) / 2 > right and x1 > (left + right) / 2 for left, right in spans):
        return f"the rightmost {thing.name}"
    return None


@cache
def wording(relation: str) -> str | None:
    """The relation as it stands in "the cup is ... the table", if it is one that is asked about."""
    label = tidy_relation(relation)
    if label in SPELT_OUT:
        return SPELT_OUT[label]
    first, *rest = label.split()
    if rest:  # "sitting on" and "parked next to", but not "wearing red"
        reads_well = first.endswith(("ing", "ed")) and rest[-1] in PREPOSITIONS
    else:
        reads_well = first.endswith("ing") and first not in INTRANSITIVE
    return label if reads_well or label in PLACES else None


def in_words(edge: Triplet) -> Triplet | None:
    s, r, o = edge
    if tidy_relation(r) == "contains":
        return o, "in", s
    return (s, words, o) if (words := wording(r)) else None


@cache
def overlaps(a: str, b: str) -> bool:
    """What is "sitting on" a table is also "on" it."""
    first, second = (set(tidy_relation(relation).split()) for relation in (a, b))
    return first <= second or second <= first


Candidate = tuple[str, str, list[Triplet]]  # a question, its answer, and the targets in the order of reasoning


def candidates(scene: Scene) -> Iterator[Candidate]:
    def looks(id: str, phrase: str, be: str, hops: list[Triplet]) -> Iterator[Candidate]:
        if is_person(scene.objects[id].name):  # a person is no thing, and is not asked about by colour
            return
        for words, form in LOOKS:
            if attribute := look(scene, id, words):
                targets = [*hops, (id, HAS_ATTRIBUTE, attribute)]
                yield form.format(be, phrase), SPELLINGS.get(attribute, attribute), targets

    for id, thing in scene.objects.items():
        if thing.attributes and (phrase := refer(scene, id, by_color=False)):
            yield from looks(id, phrase, verb(thing.name), [])

    known = [in_words(edge) or edge for edge in scene.relations]
    known += [(o, r, s) for s, r, o in known if r in MUTUAL]
    for hop in scene.relations:
        if not (said := in_words(hop)):
            continue
        s, r, o = said
        subject, other = scene.objects[s].name, scene.objects[o].name
        like = [edge for edge in known if overlaps(edge[1], r)]
        if {end for start, _, end in like if start == s} == {o} and (phrase := refer(scene, s)):
            yield f"{'Who' if is_person(other) else 'What'} {verb(subject)} {phrase} {r}?", other, [hop]
            yield from looks(o, f"the thing that {phrase} {verb(subject)} {r}", "is", [hop])
        if {start for start, _, end in like if end == o} == {s} and (phrase := refer(scene, o)):
            yield f"{'Who' if is_person(subject) else 'What'} is {r} {phrase}?", subject, [hop]
            yield from looks(s, f"the thing that is {r} {phrase}", "is", [hop])


def fair_questions(scene: Scene, size: Size) -> list[Candidate]:
    """The candidates whose objects are large enough to see, and that do not give their answer away, as "Who" does."""
    large = {id for id, o in scene.objects.items() if area(o.box) >= SMALLEST * math.prod(size)}
    fair = {
        question: (question, answer, targets)
        for question, answer, targets in candidates(scene)
        if answer not in ("person", "people")
        and not named([answer], question, verbs=True)
        and large.issuperset(objects_in(targets))
    }
    return list(fair.values())


def why_no_question(scene: Scene) -> Drop:
    if any(candidates(scene)):
        return Drop("a scene whose questions give their answer away, or are about something too small")
    has_looks = any(look(scene, id, words) for id in scene.objects for words, _ in LOOKS)
    if has_looks or any(map(in_words, scene.relations)):
        return Drop("a scene with no question that has one answer")
    return Drop("a scene with no fact that a template asks about")


def write_questions(scene: Scene, seed: int, most: int = PER_SCENE) -> list[Asked]:
    fair = fair_questions(scene, measure(scene.images[0])[0])
    chosen = random.Random(f"{seed} {scene.id}").sample(fair, min(most, len(fair)))
    return [
        Asked(f"{scene.id}-t{i}", scene, question, answer, set(objects_in(targets)), targets, "template")
        for i, (question, answer, targets) in enumerate(chosen)
    ]
