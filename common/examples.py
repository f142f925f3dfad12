"""Reading one line of a file of examples, and saying what is wrong with a bad one.

{"id": "1", "images": ["cup.jpg"], "question": "What is the cup on?", "answer": "table",
 "objects": [{"id": "a", "name": "cup", "box": [40, 10, 90, 70], "image": 0, "attributes": ["red"]},
             {"id": "b", "name": "table", "box": [0, 60, 200, 150]}],
 "relations": [["a", "on", "b"]], "targets": [["a", "on", "b"]]}
"""

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from common.errors import UserError
from common.images import MAX_IMAGES
from common.records import without_repeats
from data import HAS_ATTRIBUTE, WORD, Example, Object, Triplet, find_anchors, find_targets

FORMAT = 3  # of runs. One of format 1 goes on reading its examples as it did
BY_LETTER = "Answer with the option's letter from the given choices directly."
FIELDS = ("id", "images", "question", "answer", "objects", "relations", "targets")
OTHER_WORDS_FOR_RELATIONS = ("relationships", "relationship", "triplets", "triples", "edges", "scene_graph")
OBJECT_FIELDS = ("id", "name", "box", "image", "attributes")


def objects_in(targets: Iterable[Triplet]) -> list[str]:
    """Their ids, in the order of first mention."""
    ids = []
    for subject, relation, other in targets:
        ids += [subject] if relation == HAS_ATTRIBUTE else [subject, other]
    return list(dict.fromkeys(ids))


def with_options(question: str, options: Mapping[str, str]) -> str:
    """A multiple-choice question, in one form for training and for the benchmarks."""
    return "\n".join([question, *(f"({letter}) {text}" for letter, text in options.items()), BY_LETTER])


def parse_example(line: bytes, format: int = FORMAT) -> Example:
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
    if format > 1:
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
        word = WORD if format > 1 else r"\w+"
        anchors = find_anchors(objects, question, answer, word)
        targets = find_targets(objects, relations, anchors, question, answer, word)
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
