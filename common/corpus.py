"""A JSON Lines file of examples: checked once, split by image, and then read a line at a time.

The check decodes every image, which is slow for a large file, so its result is kept in the user's cache folder until
the file or one of its images changes. Only that index is held in memory.
"""

import codecs
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from common.errors import UserError
from common.examples import parse_example
from common.files import cache_folder, digest, replacing, stamp
from common.images import ImageFile, inspect_image
from common.links import Links
from common.progress import progress
from data import Example

CHECK_VERSION = 2  # raise it when the check or the index changes, so that cached results are not used
MAX_LINE_BYTES = 4_000_000
MAX_REPORTED = 10  # bad lines


class Entry(NamedTuple):
    line: int
    offset: int
    images: list[int]  # into Index.images
    text_bytes: int  # of the question, the rationale and the answer
    photos: list[str]


@dataclass
class Index:
    entries: list[Entry] = field(default_factory=list)
    images: list[ImageFile] = field(default_factory=list)
    relations: list[str] = field(default_factory=list)  # those that occur in targets


class Corpus:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise UserError(
                f"{path}: no such file of examples; `python prepare.py --help` shows how to convert and mix the sources"
            )
        self.folder = self.path.absolute().parent
        self.stamp, text_digest = stamp(path), digest(self.path)

        cached = cache_folder() / f"{hashlib.sha256(os.fsencode(self.path.absolute())).hexdigest()[:32]}.json"
        with FileLock(cached.with_suffix(".lock")):  # one rank checks; the others wait, and read its result
            index = self.cached_index(cached, [CHECK_VERSION, text_digest])
            if index is None:
                index = check(self.path)
                with replacing(cached) as file:
                    file.write(json.dumps({"of": [CHECK_VERSION, text_digest], **vars(index)}))
        self.entries, self.images, self.relations = index.entries, index.images, index.relations
        image_digest = hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()[:32]
        self.digests = {"examples": text_digest, "images": image_digest}

    def cached_index(self, cached: Path, key: list[int | str]) -> Index | None:
        saved = json.loads(cached.read_bytes()) if cached.exists() else {}
        if saved.get("of") != key:
            return None
        images = [ImageFile(*image) for image in saved["images"]]
        if any(stamp(os.path.join(self.folder, image.name)) != image.stamp for image in images):
            return None
        return Index([Entry(*entry) for entry in saved["entries"]], images, saved["relations"])

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, i: int) -> Example:
        return parse_example(self.line(i))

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

    def split(self, held_out: int) -> tuple[list[int], list[int]]:
        """Examples to train on, and up to `held_out` others (a fifth at most) that share no image with them.

        Images are told apart by their bytes and by `photos`, and taken in the order of their digests, so a copy under
        another name cannot leak, and the split depends on no seed.
        """
        links, firsts = Links(), []
        for i, entry in enumerate(self.entries):
            keys = [image.digest for image in self.images_of(i)] or [hashlib.sha256(b"%d" % i).hexdigest()]
            links.join([*keys, *(f"photo {photo}" for photo in entry.photos)])
            firsts.append(keys[0])
        groups = defaultdict(list)
        for i, first in enumerate(firsts):
            groups[links.root(first)].append(i)

        held: set[int] = set()
        for key in sorted(groups):
            if len(held) + len(groups[key]) <= min(held_out, len(self) // 5):
                held.update(groups[key])
        return [i for i in range(len(self)) if i not in held], sorted(held)

    def copy(self, chosen: Iterable[int], path: Path) -> None:
        """Write some of the examples to another file. Images outside its folder get absolute paths."""
        with replacing(path) as file:
            for i in chosen:
                record, home = json.loads(self.line(i)), path.parent.resolve()
                images = [self.path_of(image).resolve() for image in self.images_of(i)]
                record["images"] = [str(p.relative_to(home) if p.is_relative_to(home) else p) for p in images]
                file.write(json.dumps(record) + "\n")


def check(path: Path) -> Index:
    """Read every line and decode every image. The first bad lines are reported together."""
    index, problems = Index(), dict[int, str]()
    numbers: dict[str, int] = {}  # of the images, by name
    ids: dict[str, int] = {}
    relations: set[str] = set()

    def inspect(name: str) -> ImageFile | str:
        try:
            return inspect_image(path.parent / name, name)
        except UserError as error:
            return str(error)

    examples = iter(progress(read_lines(path, problems), f"checking {path.name}", unit=" lines"))
    with ThreadPoolExecutor() as pool:
        while len(problems) < MAX_REPORTED and (chunk := list(islice(examples, 512))):
            names = list(dict.fromkeys(name for *_, example in chunk for name in example.images if name not in numbers))
            found = dict(zip(names, pool.map(inspect, names), strict=True))
            for name, image in found.items():
                if isinstance(image, ImageFile):
                    numbers[name] = len(index.images)
                    index.images.append(image)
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
                text = example.question + example.rationale() + example.answer
                index.entries.append(Entry(line, offset, images, len(text.encode()), list(example.photos)))
                relations.update(relation for _, relation, _ in example.targets)

    report(path, problems)
    if not index.entries:
        raise UserError(f"{path}: the file holds no example")
    index.relations = sorted(relations)
    return index


def report(path: Path, problems: dict[int, str]) -> None:
    if problems:
        raise UserError("\n".join(f"{path}, line {n}: {problems[n]}" for n in sorted(problems)[:MAX_REPORTED]))


def read_examples(path: Path) -> Iterator[tuple[int, Example]]:
    """Each example with its line's number. No image is opened."""
    problems: dict[int, str] = {}
    yield from ((line, example) for line, _, example in read_lines(path, problems))
    report(path, problems)


def read_lines(path: Path, problems: dict[int, str]) -> Iterator[tuple[int, int, Example]]:
    """Each good line's number, offset and example. What is wrong with the others goes into `problems`."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                problems[number] = f"longer than the limit of {MAX_LINE_BYTES:,} bytes"
                return
            if line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield number, file.tell() - len(line), parse_example(line)
                except UserError as error:
                    problems[number] = str(error)
            if len(problems) >= MAX_REPORTED:
                return
