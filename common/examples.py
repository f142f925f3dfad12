"""A JSON Lines file of examples: reading it, and saying what is wrong with a bad line.

{"id": "1", "images": ["cup.jpg"], "question": "What is the cup on?", "answer": "table",
 "objects": [{"id": "a", "name": "cup", "box": [40, 10, 90, 70], "image": 0, "attributes": ["red"]},
             {"id": "b", "name": "table", "box": [0, 60, 200, 150]}],
 "relations": [["a", "on", "b"]], "targets": [["a", "on", "b"]]}
"""

import codecs
import difflib
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from common.console import UserError, progress
from common.files import cache_folder, code_digest, digest, replacing, stamp
from common.images import MAX_IMAGES, ImageFile, inspect_images, stack
from common.records import MAX_LINE_BYTES, parse_json
from data import HAS_ATTRIBUTE, Example, Object, Triplet, find_anchors, find_targets

BY_LETTER = "Answer with the option's letter from the given choices directly."
FIELDS = ("id", "images", "question", "answer", "objects", "relations", "targets")
OTHER_WORDS_FOR_RELATIONS = ("relationships", "relationship", "triplets", "triples", "edges", "scene_graph")
OBJECT_FIELDS = ("id", "name", "box", "image", "attributes")
CONVERT = "COCO boxes, Visual CoT and conversations have to be converted first: see `python prepare.py --help`"

Parser = Callable[[bytes], Example]


def objects_in(targets: Iterable[Triplet]) -> list[str]:
    """Their ids, in the order of first mention."""
    ids = []
    for subject, relation, other in targets:
        ids += [subject] if relation == HAS_ATTRIBUTE else [subject, other]
    return list(dict.fromkeys(ids))


def with_options(question: str, options: Mapping[str, str]) -> str:
    """A multiple-choice question, in one form for training and for the benchmarks."""
    return "\n".join([question, *(f"({letter}) {text}" for letter, text in options.items()), BY_LETTER])


def record_of(line: bytes) -> dict[str, Any]:
    try:
        record = parse_json(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError("not UTF-8 text; save the file as UTF-8") from None
    check_fields(record, "the example", FIELDS, required=FIELDS[:4])
    return record


def parse_example(line: bytes) -> Example:
    """One line of a file. The caller adds the file's name and the line's number to any error."""
    record = record_of(line)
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
        targets = find_targets(objects, relations, find_anchors(objects, question, answer), question, answer)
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


# A whole file is checked once, and then read a line at a time. The check decodes every image, which is slow for a large
# file, so its result is kept in the user's cache folder until the file or one of its images changes.

MAX_REPORTED = 10  # bad lines


class Entry(NamedTuple):
    line: int
    offset: int
    images: list[int]  # into Index.images
    text_bytes: int  # of the question, the rationale and the answer
    photos: list[str]
    targets: int
    question_digest: str  # only where there is no image


@dataclass
class Index:
    entries: list[Entry] = field(default_factory=list)
    images: list[ImageFile] = field(default_factory=list)
    relations: list[str] = field(default_factory=list)  # those that occur in targets


class Corpus:
    def __init__(self, path: str | Path, parse: Parser = parse_example) -> None:
        self.path, self.parse = Path(path), parse
        if self.path.is_dir():
            raise UserError(f"{path}: a folder, not a file of examples. {CONVERT}")
        if not self.path.is_file():
            raise UserError(
                f"{path}: no such file of examples; `python prepare.py --help` shows how to convert and mix the sources"
            )
        self.folder = self.path.absolute().parent
        self.stamp, text_digest = stamp(path), digest(self.path)

        cached = cache_folder() / f"{hashlib.sha256(os.fsencode(self.path.absolute())).hexdigest()[:32]}.json"
        key = [parse.__module__, code_digest("data.py", "common/*.py"), text_digest]
        self.thumbnail_file = cached.with_name(f"{cached.stem}.npy")
        with FileLock(cached.with_suffix(".lock")):  # one rank checks; the others wait, and read its result
            index = self.cached_index(cached, key)
            if index is None:
                index, thumbnails = check(self.path, parse)
                cached.unlink(missing_ok=True)
                with replacing(self.thumbnail_file, binary=True) as file:
                    np.save(file, thumbnails)
                with replacing(cached) as file:
                    file.write(json.dumps({"of": key, **vars(index)}))
            self.thumbnails: np.ndarray = np.load(self.thumbnail_file, mmap_mode="r")  # one for each image
        self.entries, self.images, self.relations = index.entries, index.images, index.relations
        image_digest = hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()[:32]
        self.digests = {"examples": text_digest, "images": image_digest}

    def cached_index(self, cached: Path, key: list[str]) -> Index | None:
        saved = json.loads(cached.read_bytes()) if cached.exists() else {}
        if saved.get("of") != key or not self.thumbnail_file.exists():
            return None
        images = [ImageFile(*image) for image in saved["images"]]
        if any(stamp(os.path.join(self.folder, image.name)) != image.stamp for image in images):
            return None
        return Index([Entry(*entry) for entry in saved["entries"]], images, saved["relations"])

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, i: int) -> Example:
        return self.parse(self.line(i))

    def line(self, i: int) -> bytes:
        if stamp(self.path) != self.stamp:
            raise UserError(f"{self.path}: the file changed while it was in use")
        with self.path.open("rb") as file:
            file.seek(self.entries[i].offset)
            return file.readline()

    def where(self, i: int) -> str:
        return f"{self.path}, line {self.entries[i].line}"

    def describe(self, chosen: Iterable[int]) -> str:
        return f"{self.path}, " + ", ".join(
            f"line {self.entries[i].line} (id {self[i].id!r})" for i in sorted(set(chosen))
        )

    def images_of(self, i: int) -> list[ImageFile]:
        return [self.images[image] for image in self.entries[i].images]

    def sizes(self, i: int) -> list[tuple[int, int]]:
        return [(image.width, image.height) for image in self.images_of(i)]

    def path_of(self, image: ImageFile) -> Path:
        path = self.folder / image.name
        if stamp(path) != image.stamp:
            raise UserError(f"{path}: the image changed or went missing after {self.path} was checked")
        return path

    def copy(self, chosen: Iterable[int], path: Path) -> None:
        """Write some of the examples to another file. Images outside its folder get absolute paths."""
        with replacing(path) as file:
            for i in chosen:
                record, home = json.loads(self.line(i)), path.parent.resolve()
                images = [self.path_of(image).resolve() for image in self.images_of(i)]
                record["images"] = [str(p.relative_to(home) if p.is_relative_to(home) else p) for p in images]
                file.write(json.dumps(record) + "\n")


def check(path: Path, parse: Parser) -> tuple[Index, np.ndarray]:
    """Read every line, and decode every image into a thumbnail. The first bad lines are reported together."""
    index, thumbnails, problems, parsed = Index(), [], dict[int, str](), 0
    numbers: dict[str, int] = {}  # of the images, by name
    unreadable: dict[str, UserError] = {}
    ids: dict[str, int] = {}
    relations: set[str] = set()

    examples = iter(progress(read_lines(path, problems, parse), f"checking {path.name}", unit=" lines"))
    while len(problems) < MAX_REPORTED and (chunk := list(islice(examples, 512))):
        parsed += len(chunk)
        names = list(dict.fromkeys(name for *_, example in chunk for name in example.images if name not in numbers))
        for name, result in zip(names, inspect_images(names, path.parent), strict=True):
            if isinstance(result, UserError):
                unreadable[name] = result
            else:
                numbers[name] = len(index.images)
                index.images.append(result[0])
                thumbnails.append(result[1])
        for line, offset, example in chunk:
            if errors := [unreadable[name] for name in example.images if name in unreadable]:
                problems[line] = str(errors[0])
                continue
            images = [numbers[name] for name in example.images]
            if ids.setdefault(example.id, line) != line:
                problems[line] = f"the id {example.id!r} is also on line {ids[example.id]}"
            for id, thing in example.objects.items():
                name, width, height, *_ = index.images[images[thing.image]]
                if min(thing.box) < 0 or thing.box[2] > width or thing.box[3] > height:
                    problems[line] = f"object {id!r}: box {list(thing.box)} leaves {name}, {width} x {height}"
            index.entries.append(make_entry(example, line, offset, images))
            relations.update(relation for _, relation, _ in example.targets)

    report(path, problems, advice=[] if parsed else [CONVERT])
    if not index.entries:
        raise UserError(f"{path}: the file holds no example")
    index.relations = sorted(relations)
    return index, stack(thumbnails)


def make_entry(example: Example, line: int, offset: int, images: list[int]) -> Entry:
    text = example.question + example.rationale() + example.answer
    question = "" if images else hashlib.sha256(example.question.encode()).hexdigest()[:32]
    return Entry(line, offset, images, len(text.encode()), list(example.photos), len(example.targets), question)


def report(path: Path, problems: dict[int, str], advice: Sequence[str] = ()) -> None:
    if problems:
        lines = [f"{path}, line {n}: {problems[n]}" for n in sorted(problems)[:MAX_REPORTED]]
        raise UserError("\n".join([*lines, *advice]))


def read_examples(path: Path, parse: Parser = parse_example) -> Iterator[tuple[int, Example]]:
    """Each example with its line's number. No image is opened."""
    problems: dict[int, str] = {}
    yield from ((line, example) for line, _, example in read_lines(path, problems, parse))
    report(path, problems)


def read_lines(
    path: Path, problems: dict[int, str], parse: Parser = parse_example
) -> Iterator[tuple[int, int, Example]]:
    """Each good line's number, offset and example. What is wrong with the others goes into `problems`."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                problems[number] = f"longer than the limit of {MAX_LINE_BYTES:,} bytes"
                return
            if line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield number, file.tell() - len(line), parse(line)
                except UserError as error:
                    problems[number] = str(error)
            if len(problems) >= MAX_REPORTED:
                return
