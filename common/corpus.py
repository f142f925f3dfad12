"""A JSON Lines file of examples: checked once, and then read a line at a time.

The check decodes every image, which is slow for a large file, so its result is kept in the user's cache folder until
the file or one of its images changes. Only that index is held in memory.
"""

import codecs
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from common.errors import UserError
from common.examples import FORMAT, parse_example
from common.files import cache_folder, code_digest, digest, replacing, stamp
from common.foreign import advice_on_file, advice_on_folder
from common.images import ImageFile, describe_image, open_image
from common.photos import stack, thumbnail
from common.progress import progress
from common.records import MAX_LINE_BYTES
from data import Example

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
    def __init__(self, path: str | Path, format: int = FORMAT) -> None:
        self.path, self.format = Path(path), format
        if self.path.is_dir():
            raise UserError(f"{path}: {advice_on_folder(self.path)}")
        if not self.path.is_file():
            raise UserError(
                f"{path}: no such file of examples; `python prepare.py --help` shows how to convert and mix the sources"
            )
        self.folder = self.path.absolute().parent
        self.stamp, text_digest = stamp(path), digest(self.path)

        cached = cache_folder() / f"{hashlib.sha256(os.fsencode(self.path.absolute())).hexdigest()[:32]}.json"
        key: list[int | str] = [format, code_digest("data.py", "common/*.py"), text_digest]
        self.thumbnail_file = cached.with_name(f"{cached.stem}.npy")
        with FileLock(cached.with_suffix(".lock")):  # one rank checks; the others wait, and read its result
            index = self.cached_index(cached, key)
            if index is None:
                index, thumbnails = check(self.path, format)
                cached.unlink(missing_ok=True)
                with replacing(self.thumbnail_file, binary=True) as file:
                    np.save(file, thumbnails)
                with replacing(cached) as file:
                    file.write(json.dumps({"of": key, **vars(index)}))
            self.thumbnails: np.ndarray = np.load(self.thumbnail_file, mmap_mode="r")  # one for each image
        self.entries, self.images, self.relations = index.entries, index.images, index.relations
        image_digest = hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()[:32]
        self.digests = {"examples": text_digest, "images": image_digest}

    def cached_index(self, cached: Path, key: list[int | str]) -> Index | None:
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
        return parse_example(self.line(i), self.format)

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


def check(path: Path, format: int) -> tuple[Index, np.ndarray]:
    """Read every line, and decode every image into a thumbnail. The first bad lines are reported together."""
    index, thumbnails, problems, parsed = Index(), [], dict[int, str](), 0
    numbers: dict[str, int] = {}  # of the images, by name
    ids: dict[str, int] = {}
    relations: set[str] = set()

    def inspect(name: str) -> tuple[ImageFile, np.ndarray] | str:
        try:
            image = open_image(path.parent / name)
            return describe_image(image, path.parent / name, name), thumbnail(image)
        except UserError as error:
            return str(error)

    examples = iter(progress(read_lines(path, problems, format), f"checking {path.name}", unit=" lines"))
    with ThreadPoolExecutor() as pool:
        while len(problems) < MAX_REPORTED and (chunk := list(islice(examples, 512))):
            parsed += len(chunk)
            names = list(dict.fromkeys(name for *_, example in chunk for name in example.images if name not in numbers))
            found = dict(zip(names, pool.map(inspect, names), strict=True))
            for name, result in found.items():
                if not isinstance(result, str):
                    numbers[name] = len(index.images)
                    index.images.append(result[0])
                    thumbnails.append(result[1])
            for line, offset, example in chunk:
                if unreadable := [name for name in example.images if name not in numbers]:
                    problems[line] = str(found[unreadable[0]])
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

    if not parsed and (advice := advice_on_file(path)):
        raise UserError(f"{path}: {advice}")
    report(path, problems)
    if not index.entries:
        raise UserError(f"{path}: the file holds no example")
    index.relations = sorted(relations)
    return index, stack(thumbnails)


def make_entry(example: Example, line: int, offset: int, images: list[int]) -> Entry:
    text = example.question + example.rationale() + example.answer
    question = "" if images else hashlib.sha256(example.question.encode()).hexdigest()[:32]
    return Entry(line, offset, images, len(text.encode()), list(example.photos), len(example.targets), question)


def report(path: Path, problems: dict[int, str]) -> None:
    if problems:
        raise UserError("\n".join(f"{path}, line {n}: {problems[n]}" for n in sorted(problems)[:MAX_REPORTED]))


def read_examples(path: Path, format: int = FORMAT) -> Iterator[tuple[int, Example]]:
    """Each example with its line's number. No image is opened."""
    problems: dict[int, str] = {}
    yield from ((line, example) for line, _, example in read_lines(path, problems, format))
    report(path, problems)


def read_lines(path: Path, problems: dict[int, str], format: int = FORMAT) -> Iterator[tuple[int, int, Example]]:
    """Each good line's number, offset and example. What is wrong with the others goes into `problems`."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                problems[number] = f"longer than the limit of {MAX_LINE_BYTES:,} bytes"
                return
            if line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield number, file.tell() - len(line), parse_example(line, format)
                except UserError as error:
                    problems[number] = str(error)
            if len(problems) >= MAX_REPORTED:
                return
