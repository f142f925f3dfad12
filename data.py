"""What the latent steps are taught (§3.3, §3.4): from an example to its targets, and from their boxes to β.

    anchors   the objects that the question or the answer mentions
    targets   the facts about them: (subject, relation, object), or (object, "has attribute", the attribute)

Each latent step is taught one target. docs/data.md describes the file that examples come from.

Shapes: T latent steps, n visual tokens of one example.
"""

import math
import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

HAS_ATTRIBUTE = "has attribute"
LOOK_HERE = "look here"  # (id, LOOK_HERE, the same id): a box to look at, with no fact about it
NO_TARGET = -1  # y, where an example has no targets

Triplet = tuple[str, str, str]  # subject's id, relation, object's id; or id, HAS_ATTRIBUTE, the attribute
Size = tuple[int, int]  # an image's width and height
Grid = tuple[int, int]  # the rows and columns of its visual tokens


class Object(NamedTuple):
    name: str
    box: tuple[float, ...]  # x1, y1, x2, y2, in pixels of the upright image
    image: int = 0  # which of the example's images it is in
    attributes: tuple[str, ...] = ()


@dataclass
class Example:
    id: str
    images: list[str]
    question: str
    answer: str
    objects: dict[str, Object]
    targets: list[Triplet]
    kind: str = ""  # eval.py gives each kind's accuracy
    source: str = ""  # the data set that it came from
    photos: tuple[str, ...] = ()  # examples that share one are held out together, even if their image files differ

    def roles(self, target: Triplet) -> tuple[Object, Object]:
        """A target's subject and object. In an attribute, one object plays both roles."""
        subject, relation, other = target
        return self.objects[subject], self.objects[subject if relation == HAS_ATTRIBUTE else other]

    def rationale(self) -> str:
        """The targets written out, for the text baseline (Appendix A.3): `cup-on-table; cup-has_attribute-red`."""
        return "; ".join(map(self.written, self.targets))

    def written(self, target: Triplet) -> str:
        """A target ends in its attribute, in the corners of a box to look at, or else in its object's name."""
        subject, relation, other = target
        if relation == HAS_ATTRIBUTE:
            end = other
        elif relation == LOOK_HERE and other == subject:
            end = ",".join(str(round(edge)) for edge in self.objects[subject].box)
        else:
            end = self.objects[other].name
        return f"{self.objects[subject].name}-{relation.replace(' ', '_')}-{end}"


# Anchors and targets (§3.3)

NOT_THINGS = {"color", "image", "photo", "side"}  # scene graphs have such objects, but questions mean something else


def find_anchors(objects: dict[str, Object], question: str, answer: str) -> set[str]:
    """The ids of the objects that the question or the answer mentions by name."""
    names = {thing.name for thing in objects.values()} - NOT_THINGS
    mentioned = named(names, question) | named(names, answer)
    return {id for id, thing in objects.items() if thing.name in mentioned}


def touching(relations: Sequence[Triplet], anchors: Collection[str]) -> list[Triplet]:
    """The paper's rule: the targets are all the relations whose subject or object is an anchor."""
    return [(s, r, o) for s, r, o in relations if (s in anchors or o in anchors) and r != HAS_ATTRIBUTE]


def find_targets(
    objects: dict[str, Object], relations: Sequence[Triplet], anchors: Collection[str], question: str, answer: str
) -> list[Triplet]:
    """Our narrower rule, since most relations that touch an anchor have nothing to do with the question.

    It keeps the anchors' relations and attributes that the text names. If it names none, it keeps their relations.
    """

    def closest(edges: list[Triplet]) -> list[Triplet]:
        """ "Is the cup left of the jug?" means the edge between the two, not all that is left of either."""
        return [(s, r, o) for s, r, o in edges if s in anchors and o in anchors] or edges

    edges, targets = touching(relations, anchors), []
    for relation in sorted(named({r for _, r, _ in edges}, question, verbs=True)):
        targets += closest([(s, r, o) for s, r, o in edges if r == relation])

    attributes = [(id, HAS_ATTRIBUTE, a) for id, thing in objects.items() for a in thing.attributes if id in anchors]
    attributes += [(s, r, a) for s, r, a in relations if r == HAS_ATTRIBUTE and s in anchors]
    values = {a for _, _, a in attributes}
    mentioned = named(values, question) | named(values, answer)
    targets += [(s, r, a) for s, r, a in attributes if a in mentioned]
    return list(dict.fromkeys(targets or closest(edges)))


# A target for each latent step, and its boxes as distributions (§3.4)


def choose(targets: Sequence[Triplet], T: int, how: str, rng: random.Random) -> list[Triplet]:
    """T targets. The paper's way is "sample", and "ordered" takes them as listed; both start over when they run out.

    "chain" also takes them as listed, but the steps past the last target stay on it.
    """
    if how == "chain":
        return [targets[min(t, len(targets) - 1)] for t in range(T)] if targets else []
    chosen: list[Triplet] = []
    while targets and len(chosen) < T:
        count = min(len(targets), T - len(chosen))
        chosen += rng.sample(targets, count) if how == "sample" else targets[:count]
    return chosen


def box_tokens(thing: Object, sizes: Sequence[Size], grids: Sequence[Grid]) -> np.ndarray:
    """Which of an example's visual tokens have a patch that overlaps the object's box. (n,), boolean."""
    inside = [np.zeros(grid, dtype=bool) for grid in grids]
    (rows, columns), (width, height) = grids[thing.image], sizes[thing.image]
    x1, y1, x2, y2 = thing.box
    # The backbones stretch the whole image over their grid, without cropping or padding.
    top, bottom = math.floor(y1 * rows / height), math.ceil(y2 * rows / height)
    left, right = math.floor(x1 * columns / width), math.ceil(x2 * columns / width)
    inside[thing.image][top:bottom, left:right] = True
    return np.concatenate([grid.ravel() for grid in inside])


def supervision(
    example: Example,
    chosen: Sequence[Triplet],
    sizes: Sequence[Size],
    grids: Sequence[Grid],
    labels: Mapping[str, int],
    padded_to: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """β^s (T, n), β^o (T, n) and y (T,). β is uniform over the tokens that a box overlaps; y labels the relation."""
    beta_s, beta_o = np.zeros(padded_to, np.float32), np.zeros(padded_to, np.float32)
    y = np.full(len(beta_s), NO_TARGET)
    for t, target in enumerate(chosen):
        subject, other = (box_tokens(thing, sizes, grids) for thing in example.roles(target))
        beta_s[t, : len(subject)] = subject / subject.sum()
        beta_o[t, : len(other)] = other / other.sum()
        y[t] = labels[target[1]]
    return beta_s, beta_o, y


# Finding a name in a text

# A word is letters and digits, with their accents and vowel marks. In scripts without spaces, each character is one.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, Japanese, Chinese, Korean
MARKS = "\u0300-\u036f\u0900-\u0963\u0980-\u0dff"  # accents, and the scripts of India
WORD = rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{MARKS}])+"
FILLERS = {"a", "an", "the", "to", "of"}
IRREGULAR = {"men": "man", "women": "woman", "people": "person", "children": "child", "feet": "foot"}


def named(phrases: Iterable[str], text: str, verbs: bool = False) -> set[str]:
    """The phrases that the text holds, in the singular or the plural; with `verbs`, with or without "-ing"."""
    reduce = verb_stems if verbs else stems
    return phrases_in(reduce(text), {phrase: reduce(phrase) for phrase in phrases})


@lru_cache(maxsize=65_536)
def stems(text: str) -> str:
    """Words as they are compared, so that "Buses" matches "bus", and "left of" matches "to the left of"."""
    text = " ".join(IRREGULAR.get(w, w) for w in re.findall(WORD, text.casefold()) if w not in FILLERS)
    text = re.sub(r"(?<=\w\w[^s\W])s\b", "", text)  # cups -> cup, but glass and bus stay
    text = re.sub(r"ie\b", "y", text)  # ponie(s) -> pony
    return re.sub(r"(?<=\w[sxzh])e\b", "", text)  # boxe(s) -> box


@lru_cache(maxsize=65_536)
def verb_stems(text: str) -> str:
    return re.sub(r"(?<=\w{3})(ing|e)\b", "", stems(text))  # riding, ride(s) -> rid


def phrases_in(text: str, phrases: dict[str, str]) -> set[str]:
    """The keys of the phrases that stand as whole words. A longer one hides its parts: "coffee table" is no "table"."""
    present = {words for words in phrases.values() if words and words in text}
    rest, found = f" {text} ", set()
    for words in sorted(present, key=lambda words: (-len(words), words)):
        while f" {words} " in rest:
            rest = rest.replace(f" {words} ", " | ")
            found.add(words)
    return {key for key, words in phrases.items() if words in found}
