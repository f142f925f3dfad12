"""Questions from boxes alone, with no relations. Each must be true of the photo, and not only of its boxes.

Not everything in a photo has a box. So a question names every object that it is about, and counts and absence are
asked only of the categories that were labelled. A target's subject is the object that the question names first.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice, permutations, zip_longest
from typing import Any, NamedTuple

from corpus.examples import LOOK_HERE, Object, Triplet
from sources.scene import SAME_BOX, Scene, area, overlap
from sources.templates import UNCOUNTED, alike, fits, indefinite, plural, refer, verb

MOST_OBJECTS = 12  # of one photo to compare; the questions grow with the cube of this
MOST_COUNTED = 4  # labellers miss some of a larger number
CLEARLY = 1.5  # times the area, from which one object looks larger than another
LARGER = 3  # likewise for their boxes, which an object may fill only in part


class Photo(NamedTuple):
    scene: Scene
    size: tuple[int, int]
    small: set[str]  # the ids of objects that are too small to see
    vague: set[str]  # of crowds and rotated boxes, which do not say where one object is
    areas: dict[str, float]  # of each object's mask, or else of its box


class Written(NamedTuple):
    kind: str
    text: str
    answer: str
    targets: list[Triplet]
    choices: Sequence[str] = ()


Group = list[Written]  # asked together: a pair in both orders, or a yes and a no


def is_left(a: Object, b: Object) -> bool:
    return a.box[2] <= b.box[0]


def is_above(a: Object, b: Object) -> bool:
    """Wholly higher, and not off to one side."""
    return a.box[3] <= b.box[1] and not is_left(a, b) and not is_left(b, a)


def is_larger(a: Object, b: Object) -> bool:
    """Much larger, and neither narrower nor lower."""
    sides = (a.box[i + 2] - a.box[i] >= b.box[i + 2] - b.box[i] for i in (0, 1))
    return all(sides) and area(a.box) >= LARGER * area(b.box)


class Comparison(NamedTuple):
    """Of each pair of words, the first applies if `holds(a, b)`, and the second if `holds(b, a)`."""

    kind: str
    holds: Callable[[Object, Object], bool]
    words: tuple[str, str]
    comparatives: tuple[str, str]
    relations: tuple[str, str]
    either_or: tuple[str, ...]  # wordings whose answer is one of the words
    yes_no: tuple[str, ...]
    hints: tuple[str, ...] = ()  # words that would give the answer away


LEFT_RIGHT = Comparison(
    "left-right",
    is_left,
    words=("left", "right"),
    comparatives=("further left", "further right"),
    relations=("left of", "right of"),
    either_or=(
        "{be} {a} to the {word} or to the {opposite} of {b}?",
        "{be} {a} {word} or {opposite} of {b}?",
        "where {be} {a} compared with {b}: {word} or {opposite}?",
        "as you look at the photo, {be} {a} on the {word} or the {opposite} of {b}?",
    ),
    yes_no=("{be} {a} to the {word} of {b}?", "in this picture, {be} {a} {more} than {b}?"),
    hints=("leftmost", "rightmost"),
)
ABOVE_BELOW = Comparison(
    "above-below",
    is_above,
    words=("above", "below"),
    comparatives=("higher", "lower"),
    relations=("above", "below"),
    either_or=(
        "{be} {a} {word} or {opposite} {b} in the picture?",
        "where in the image {be} {a} compared with {b}: {word} or {opposite}?",
        "as you look at the photo, {be} {a} {word} or {opposite} {b}?",
    ),
    yes_no=("{be} {a} {word} {b} in the image?", "in this picture, {be} {a} {more} than {b}?"),
)
SIZE = Comparison(  # always of the picture, where a near cup is larger than a far bus
    "size",
    is_larger,
    words=("larger", "smaller"),
    comparatives=("bigger", "smaller"),
    relations=("larger than", "smaller than"),
    either_or=(
        "{do} {a} look {word} or {opposite} than {b} in the picture?",
        "{do} {a} take up a {word} or {opposite} part of the image than {b}?",
    ),
    yes_no=("{do} {a} appear {more} than {b} in the photo?", "{do} {a} cover a {word} part of the picture than {b}?"),
    hints=("largest",),
)
WHICH = (
    "which appears {more} in the picture, {a} or {b}?",
    "of {a} and {b}, which looks {more} in this photo?",
    "look at {a} and {b}. Which one is {more} in the image?",
)
ORDER = (
    "which is {place}: {a}, {b} or {c}?",
    "of {a}, {b} and {c}, which is {place}?",
    "going across the picture, which of {a}, {b} and {c} is {place}?",
)
PLACES = (("leftmost", "furthest left"), ("in the middle", "between the other two"), ("rightmost", "furthest right"))
POSITION = (
    "{be} {a} in the {word} or the {opposite} half of the picture?",
    "which half of the image {be} {a} in, {word} or {opposite}?",
    "where in the photo {be} {a}: the {word} or the {opposite}?",
)
COUNT = (
    "how many {many} are there?",
    "how many {many} are in the picture?",
    "how many {many} can you see?",
    "count the {many} in this photo.",
    "what is the number of {many} in the image?",
)
PRESENCE = (
    "{be} there {one} in the picture?",
    "can you see {one}?",
    "does this photo show {one}?",
    "does the image contain {one}?",
)


def fill(wording: str, name: str, **words: str) -> str:
    """The verbs agree with `name`."""
    be, do = verb(name), "do" if verb(name) == "are" else "does"
    text = wording.format(be=be, do=do, one=indefinite(name), many=plural(name), **words)
    return text[0].upper() + text[1:]


def could_be_one(name: str, other: str) -> bool:
    return fits(name, other) or fits(other, name)


class Questioner:
    """Each method that yields groups gives the questions of one kind."""

    def __init__(self, photo: Photo, odds: Mapping[str, float], rng: random.Random) -> None:
        """`odds` has all the categories, each with the odds that a photo shows it."""
        self.photo, self.objects, self.odds, self.rng = photo, photo.scene.objects, odds, rng
        self.clear = self.objects.keys() - photo.small - photo.vague
        self.by_name: dict[str, list[str]] = defaultdict(list)  # ids, from left to right
        for id in sorted(self.objects, key=lambda id: self.objects[id].box):
            self.by_name[self.objects[id].name].append(id)

        self.phrases = self.pick_out()[:MOST_OBJECTS]
        self.alone = {id: phrase for id, phrase in self.phrases if phrase == f"the {self.objects[id].name}"}

        # A common name is drawn more often here, and less often for a yes, so that the name does not give the answer.
        others = [name for name in odds if name not in self.by_name]
        drawn = rng.choices(others, [odds[name] for name in others], k=5) if others else []
        self.absent = [
            name
            for name in dict.fromkeys(drawn)
            if not any(alike(name, shown) or could_be_one(name, shown) for shown in self.by_name)
        ]

    def pick_out(self) -> list[tuple[str, str]]:
        """Ids, each with words that mean that object and no other. The largest objects come first."""
        areas, phrases = self.photo.areas, []
        vague = {self.objects[id].name for id in self.photo.vague}
        for name, ids in self.by_name.items():
            if any(fits(name, other) for other in vague):
                continue
            rivals = [id for other, theirs in self.by_name.items() if fits(name, other) for id in theirs]
            # Of many, the true leftmost may have no box, so they are a last resort.
            if len(rivals) <= MOST_COUNTED or len(self.by_name) == 1:
                phrases += [(id, phrase) for id in sorted({ids[0], ids[-1]}) if (phrase := refer(self.photo.scene, id))]
            largest, *rest = sorted(rivals, key=lambda id: -areas[id])
            if rest and largest in ids and areas[largest] >= CLEARLY * areas[rest[0]]:
                phrases.append((largest, f"the largest {name}"))
        return sorted((pair for pair in phrases if pair[0] in self.clear), key=lambda pair: -areas[pair[0]])

    def named_without(self, *hints: str) -> dict[str, str]:
        """By id, a phrase with none of these words. "The leftmost dog" gives away that it is on the left."""
        return {id: phrase for id, phrase in self.phrases if phrase.split()[1] not in hints}

    def compare(self, how: Comparison, i: str, j: str, phrases: dict[str, str]) -> Written:
        a, b = self.objects[i], self.objects[j]
        true, asked = 0 if how.holds(a, b) else 1, self.rng.randrange(2)
        which = WHICH if i in self.alone and j in self.alone else ()
        wording = self.rng.choice([*how.either_or, *how.yes_no, *which])
        words = {"word": how.words[asked], "opposite": how.words[1 - asked], "more": how.comparatives[asked]}
        text = fill(wording, a.name, a=phrases[i], b=phrases[j], **words)
        targets = [(i, how.relations[true], j)]
        if wording in which:
            return Written(how.kind, text, a.name if asked == true else b.name, targets, (a.name, b.name))
        if wording in how.yes_no:
            return Written(how.kind, text, "yes" if asked == true else "no", targets)
        return Written(how.kind, text, how.words[true], targets, how.words)

    def pairs(self, how: Comparison) -> Iterator[Group]:
        phrases = self.named_without(*how.hints)
        for i, j in permutations(phrases, 2):
            masks_agree = how is not SIZE or self.photo.areas[i] >= CLEARLY * self.photo.areas[j]
            if how.holds(self.objects[i], self.objects[j]) and masks_agree:
                yield [self.compare(how, i, j, phrases), self.compare(how, j, i, phrases)]

    def order(self) -> Iterator[Group]:
        for row in permutations(self.alone, 3):
            left, middle, right = (self.objects[id] for id in row)
            if is_left(left, middle) and is_left(middle, right):
                place, named = self.rng.randrange(3), self.rng.sample(row, 3)
                a, b, c = (self.alone[id] for id in named)
                answer = self.objects[row[place]].name
                text = fill(self.rng.choice(ORDER), answer, a=a, b=b, c=c, place=self.rng.choice(PLACES[place]))
                pairs = [pair for pair in combinations(named, 2) if row[place] in pair]
                targets = [(i, "left of" if row.index(i) < row.index(j) else "right of", j) for i, j in pairs]
                yield [Written("order", text, answer, targets, (left.name, middle.name, right.name))]

    def position(self) -> Iterator[Group]:
        """Three quarters of the box must be in one half of the picture."""
        for axis, halves, hints in ((0, ("left", "right"), LEFT_RIGHT.hints), (1, ("top", "bottom"), ())):
            for id, phrase in self.named_without(*hints).items():
                start, end = self.objects[id].box[axis::2]
                in_first = (self.photo.size[axis] / 2 - start) / (end - start)
                if not 1 / 4 < in_first < 3 / 4:
                    name, (word, opposite) = self.objects[id].name, self.rng.sample(halves, 2)
                    text = fill(self.rng.choice(POSITION), name, a=phrase, word=word, opposite=opposite)
                    answer = halves[0] if in_first > 1 / 2 else halves[1]
                    yield [Written("position", text, answer, look_at([id]), halves)]

    def can_count(self, name: str, ids: list[str]) -> bool:
        """A crowd of any name may hide some."""
        if len(ids) > MOST_COUNTED or name in UNCOUNTED or self.photo.vague or not self.clear.issuperset(ids):
            return False
        boxed_twice = any(
            overlap(self.objects[i].box, self.objects[j].box) >= SAME_BOX for i, j in combinations(ids, 2)
        )
        return not boxed_twice and not any(could_be_one(name, other) for other in self.by_name.keys() - {name})

    def count(self) -> Iterator[Group]:
        """Most names occur once, so 0 and 1 are asked only of a photo that has no larger count."""
        counted = {name: ids for name, ids in self.by_name.items() if self.can_count(name, ids)}
        several = {name: ids for name, ids in counted.items() if len(ids) > 1}
        none = {name: list[str]() for name in self.absent[-1:] if counted and self.can_count(name, [])}
        for name, ids in (several or counted | none).items():
            yield [Written("count", fill(self.rng.choice(COUNT), name), str(len(ids)), look_at(ids))]

    def presence(self) -> Iterator[Group]:
        shown = {name: clear for name, ids in self.by_name.items() if (clear := [id for id in ids if id in self.clear])}
        if shown and self.absent:
            (name,) = self.rng.choices(list(shown), [1 / (1 + self.odds[name]) for name in shown])
            largest = sorted(shown[name], key=lambda id: -area(self.objects[id].box))[:MOST_COUNTED]
            yes = Written("presence", fill(self.rng.choice(PRESENCE), name), "yes", look_at(largest))
            yield [yes, Written("presence", fill(self.rng.choice(PRESENCE), self.absent[0]), "no", [])]


def look_at(ids: list[str]) -> list[Triplet]:
    return [(id, LOOK_HERE, id) for id in ids]


def write_questions(photo: Photo, odds: Mapping[str, float], rng: random.Random, most: int) -> list[Written]:
    """The kinds take turns. Those that name one object get one turn, since pairs teach the steps more."""

    def shuffled(items: Iterable[Any]) -> list[Any]:
        listed = list(items)
        return rng.sample(listed, len(listed))

    questioner = Questioner(photo, odds, rng)
    kinds = [shuffled(questioner.pairs(how)) for how in (LEFT_RIGHT, ABOVE_BELOW, SIZE)] + [
        shuffled(questioner.order())
    ]
    kinds += [shuffled(groups)[:1] for groups in (questioner.position(), questioner.count(), questioner.presence())]
    groups = chain.from_iterable(zip_longest(*shuffled(kinds), fillvalue=[]))
    return list(islice((question for group in groups for question in shuffled(group)), most))
