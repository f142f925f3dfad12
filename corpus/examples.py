"""An example, and how a line of a file becomes one. docs/data.md describes the file."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from common.console import UserError
from common.records import parse_json
from corpus.images import MAX_IMAGES, ImageFile, inspect_image

HAS_ATTRIBUTE = "has attribute"
LOOK_HERE = "look here"  # (id, LOOK_HERE, the same id): a box to look at, with no fact about it

Triplet = tuple[str, str, str]  # subject's id, relation, object's id; or id, HAS_ATTRIBUTE, the attribute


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

    @cached_property
    def files(self) -> list[ImageFile]:
        """Its images, with their sizes. Those of a file of examples are known already, from its check."""
        return [inspect_image(Path(name))[0] for name in self.images]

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


def objects_in(targets: Iterable[Triplet]) -> list[str]:
    """Their ids, in the order of first mention."""
    ids = []
    for subject, relation, other in targets:
        ids += [subject] if relation == HAS_ATTRIBUTE else [subject, other]
    return list(dict.fromkeys(ids))


BY_LETTER = "Answer with the option's letter from the given choices directly."


def with_options(question: str, options: Mapping[str, str]) -> str:
    """A multiple-choice question, in one form for training and for the benchmarks."""
    return "\n".join([question, *(f"({letter}) {text}" for letter, text in options.items()), BY_LETTER])


# Reading a line, and saying what is wrong with a bad one

FIELDS = ("id", "images", "question", "answer", "objects", "relations", "targets")
OTHER_WORDS_FOR_RELATIONS = ("relationships", "relationship", "triplets", "triples", "edges", "scene_graph")
OBJECT_FIELDS = ("id", "name", "box", "image", "attributes")

Rule = Callable[[dict[str, Object], list[Triplet], str, str], list[Triplet]]  # objects, relations, question, answer
Parser = Callable[[bytes], Example]


def record_of(line: bytes) -> dict[str, Any]:
    try:
        record = parse_json(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError("not UTF-8 text; save the file as UTF-8") from None
    check_fields(record, "the example", FIELDS, required=FIELDS[:4])
    return record


def example_of(record: dict[str, Any], find_targets: Rule) -> Example:
    """The rule finds its targets if it lists none. The caller adds the file's name and the line to any error."""
    check_nothing_is_lost(record)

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
        targets = find_targets(objects, relations, question, answer)
    else:
        listed = [parse_triplet(entry, objects) for entry in list_of(record["targets"], '"targets"')]
        targets = list(dict.fromkeys(listed))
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


def check_nothing_is_lost(record: dict[str, Any]) -> None:
    """Fields that would be ignored as the user's own, though they hold what training needs."""
    has_no_facts = record.get("relations") is None and record.get("targets") is None
    for key in record:
        if key.lower() in ("kind", "photos") and key.lower() not in record:
            raise UserError(f'the example has the field "{key}"; did you mean "{key.lower()}"?')
        if has_no_facts and key.lower() in OTHER_WORDS_FOR_RELATIONS and record[key]:
            raise UserError(f'the example has the field "{key}"; did you mean "relations"?')
    objects = list_of(record.get("objects"), '"objects"')
    if has_no_facts and any(isinstance(thing, dict) and thing.get("relations") for thing in objects):
        raise UserError('an object has "relations"; they belong beside "objects", as [subject id, relation, object id]')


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
