"""One example: its format, and the targets that its question is about (§3.3).

{"id": "1", "images": ["cup.jpg"], "question": "What is the cup on?", "answer": "table",
 "objects": [{"id": "a", "name": "cup", "box": [40, 10, 90, 70], "image": 0, "attributes": ["red"]},
             {"id": "b", "name": "table", "box": [0, 60, 200, 150]}],
 "relations": [["a", "on", "b"]], "targets": [["a", "on", "b"]]}
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from errors import UserError
from images import MAX_IMAGES

HAS_ATTRIBUTE = "has attribute"
BY_LETTER = "Answer with the option's letter from the given choices directly."
FIELDS = ("id", "images", "question", "answer", "objects", "relations", "targets")
OBJECT_FIELDS = ("id", "name", "box", "image", "attributes")
FILLERS = {"a", "an", "the", "to", "of"}
NOT_THINGS = {"color", "image", "photo", "side"}  # graphs have such objects, but questions mean something else
IRREGULAR = {"men": "man", "women": "woman", "people": "person", "children": "child", "feet": "foot"}

Triplet = tuple[str, str, str]  # subject's id, relation, object's id; or id, HAS_ATTRIBUTE, the attribute


class Object(NamedTuple):
    name: str
    box: tuple[float, ...]  # x1, y1, x2, y2, in pixels of the upright image
    image: int = 0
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
        """The targets written out, for the text baseline: `cup-on-table; cup-has_attribute-red`."""
        return "; ".join(
            f"{self.objects[s].name}-{r.replace(' ', '_')}-{o if r == HAS_ATTRIBUTE else self.objects[o].name}"
            for s, r, o in self.targets
        )


def objects_in(targets: Iterable[Triplet]) -> list[str]:
    return list(dict.fromkeys(id for s, r, o in targets for id in ((s,) if r == HAS_ATTRIBUTE else (s, o))))


def with_options(question: str, options: Mapping[str, str]) -> str:
    """A multiple-choice question, in one form for training and for the benchmarks."""
    return "\n".join([question, *(f"({letter}) {text}" for letter, text in options.items()), BY_LETTER])


# Anchors and targets


@lru_cache(maxsize=65_536)
def stems(text: str) -> str:
    """Words as they are compared, so that "Buses" matches "bus", and "left of" matches "to the left of"."""
    words = (IRREGULAR.get(word, word) for word in re.findall(r"\w+", text.casefold()) if word not in FILLERS)
    singular = re.sub(r"(?<=\w\w[^s\W])s\b", "", " ".join(words))
    return re.sub(r"(?<=\w[sxzh])e\b", "", re.sub(r"ie\b", "y", singular))  # what "-es" and "-ies" leave behind


@lru_cache(maxsize=65_536)
def verb_stems(text: str) -> str:
    return re.sub(r"(?<=\w{3})(ing|e)\b", "", stems(text))


def phrases_in(text: str, phrases: dict[str, str]) -> set[str]:
    """The keys of the phrases that stand as whole words. A longer one hides its parts: "coffee table" is no "table"."""
    rest, found = f" {text} ", set()
    for words in sorted({words for words in phrases.values() if words and words in text}, key=lambda w: (-len(w), w)):
        while f" {words} " in rest:
            rest = rest.replace(f" {words} ", " | ")
            found.add(words)
    return {key for key, words in phrases.items() if words in found}


def named(phrases: Iterable[str], text: str, verbs: bool = False) -> set[str]:
    """The phrases that the text holds, in the singular or the plural."""
    key = verb_stems if verbs else stems
    return phrases_in(key(text), {phrase: key(phrase) for phrase in phrases})


def find_anchors(objects: dict[str, Object], question: str, answer: str) -> set[str]:
    """The objects that the question or the answer mentions by name."""
    names = {thing.name for thing in objects.values()} - NOT_THINGS
    mentioned = named(names, question) | named(names, answer)
    return {id for id, thing in objects.items() if thing.name in mentioned}


def touching(relations: Sequence[Triplet], anchors: Collection[str]) -> list[Triplet]:
    """The paper's targets: every relation whose subject or object is an anchor."""
    return [(s, r, o) for s, r, o in relations if (s in anchors or o in anchors) and r != HAS_ATTRIBUTE]


def find_targets(
    objects: dict[str, Object], relations: Sequence[Triplet], anchors: Collection[str], question: str, answer: str
) -> list[Triplet]:
    """The anchors' relations and attributes that the text names; if it names none, the anchors' relations.

    Of several edges, those between two anchors are the ones meant: "Is the cup left of the jug?" is not about
    everything that is left of either.
    """

    def closest(edges: list[Triplet]) -> list[Triplet]:
        return [(s, r, o) for s, r, o in edges if s in anchors and o in anchors] or edges

    edges = touching(relations, anchors)
    asked = sorted(named({r for _, r, _ in edges}, question, verbs=True))
    attributes = [(id, HAS_ATTRIBUTE, a) for id, thing in objects.items() for a in thing.attributes if id in anchors]
    attributes += [(s, r, a) for s, r, a in relations if r == HAS_ATTRIBUTE and s in anchors]
    values = {a for _, _, a in attributes}
    said = named(values, question) | named(values, answer)
    targets = [t for relation in asked for t in closest([t for t in edges if t[1] == relation])]
    return list(dict.fromkeys(targets + [t for t in attributes if t[2] in said] or closest(edges)))


# Reading


def parse_example(line: bytes) -> Example:
    """One line of a file. The caller adds the file's name and the line's number to any error."""
    try:
        record = json.loads(line.decode("utf-8-sig"), object_pairs_hook=without_repeats)
    except UnicodeDecodeError:
        raise UserError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise UserError(f"broken JSON at column {error.pos + 1}: {error.msg} (one whole example a line)") from None
    except (ValueError, RecursionError) as error:  # a number too long, or brackets too deep
        raise UserError(f"broken JSON: {error}") from None
    check_fields(record, "the example", FIELDS, required=FIELDS[:4])

    images = [text_of(name, "an image's path") for name in list_of(record["images"], '"images"')]
    if len(images) > MAX_IMAGES:
        raise UserError(f"{len(images)} images; the limit is {MAX_IMAGES} an example")
    question, answer = text_of(record["question"], '"question"'), text_of(record["answer"], '"answer"')

    objects: dict[str, Object] = {}
    for entry in list_of(record.get("objects"), '"objects"'):
        check_fields(entry, "an object", OBJECT_FIELDS, required=OBJECT_FIELDS[:3])
        id = text_of(entry["id"], "an object's id")
        if id in objects:
            raise UserError(f"two objects have the id {id!r}")
        objects[id] = parse_object(entry, f"object {id!r}", len(images))

    relations = [parse_triplet(entry, objects) for entry in list_of(record.get("relations"), '"relations"')]
    if record.get("targets") is None:
        targets = find_targets(objects, relations, find_anchors(objects, question, answer), question, answer)
    else:
        targets = list(
            dict.fromkeys(parse_triplet(entry, objects) for entry in list_of(record["targets"], '"targets"'))
        )
    kind, source = (record[key] if isinstance(record.get(key), str) else "" for key in ("kind", "source"))
    photos = tuple(text_of(photo, "a photo's id") for photo in list_of(record.get("photos"), '"photos"'))
    return Example(text_of(record["id"], '"id"'), images, question, answer, objects, targets, kind, source, photos)


def parse_object(entry: dict[str, Any], what: str, images: int) -> Object:
    box, image = entry["box"], 0 if entry.get("image") is None else entry["image"]
    if not (isinstance(box, list) and len(box) == 4 and all(type(n) in (int, float) and math.isfinite(n) for n in box)):
        raise UserError(f"{what}: a box is four numbers [x1, y1, x2, y2], not {box!r:.60}")
    if box[0] >= box[2] or box[1] >= box[3]:
        raise UserError(f"{what}: box {box} is empty; a box is [x1, y1, x2, y2], not [x, y, width, height]")
    if max(box) <= 1 and any(0 < n < 1 for n in box):
        raise UserError(f"{what}: box {box} is smaller than a pixel; boxes are in pixels, not fractions of the image")
    if type(image) not in (int, float) or image not in range(images):
        raise UserError(f"{what}: it is in image {image!r}, but the example has {images}, counted from 0")
    attributes = tuple(text_of(a, "an attribute") for a in list_of(entry.get("attributes"), '"attributes"'))
    return Object(text_of(entry["name"], "an object's name"), tuple(box), int(image), attributes)


def parse_triplet(entry: Any, objects: dict[str, Object]) -> Triplet:
    if not isinstance(entry, list) or len(entry) != 3:
        raise UserError(f"a relation or target is [subject, relation, object], not {entry!r:.60}")
    subject, relation, other = (text_of(part, "part of a relation") for part in entry)
    relation = " ".join(relation.lower().split())  # "On" and "on" are one label
    for id in (subject,) if relation == HAS_ATTRIBUTE else (subject, other):
        if id not in objects:
            raise UserError(f"{entry} names the unknown id {id!r}")
    return subject, relation, other


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f'"{max(keys, key=keys.count)}" is given twice')
    return record


def check_fields(record: Any, what: str, known: tuple[str, ...], required: Sequence[str]) -> None:
    """Other fields are the user's own and are ignored, unless one looks like a slip for a field that is absent."""
    if not isinstance(record, dict):
        raise UserError(f"{what} must be a JSON object {{...}}, not {record!r:.60}")
    for key in record.keys() - known:
        if (meant := resembles(key, known)) and meant not in record:
            raise UserError(f'{what} has the field "{key}"; did you mean "{meant}"?')
    for key in required:
        if record.get(key) is None:
            raise UserError(f'{what} has no "{key}"')


@lru_cache(maxsize=1024)
def resembles(key: str, known: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.85)), None)


def list_of(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise UserError(f"{what} must be a list, not {value!r:.60}")
    return value or []


def text_of(value: Any, what: str) -> str:
    """Whole numbers pass as text, since ids and counts are often written so."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{what} must be text that is not empty, not {value!r:.60}")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{what} holds half of a Unicode character: {text!a:.60}")
    return text.strip()
