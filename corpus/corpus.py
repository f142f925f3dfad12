"""A whole file of examples. It is checked once, and then read a line at a time.

The check decodes every image, which is slow for a large file. So its result is kept in the user's cache folder.
"""

import codecs
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL

from common.console import UserError, progress
from common.files import cache_folder, code_digest, digest, replacing, stamp
from common.records import MAX_LINE_BYTES
from corpus.examples import Example, Parser
from corpus.images import ImageFile, inspect_images, stack

CONVERT = "COCO boxes, Visual CoT and conversations have to be converted first: see `python prepare.py --help`"
PARSING_CODE = ["data.py", "variants.py", "saving/older_formats.py"]
PARSING_CODE += ["corpus/corpus.py", "corpus/examples.py", "common/records.py", "corpus/words.py"]
MAX_REPORTED = 10  # bad lines


class Entry(NamedTuple):
    line: int
    offset: int
    images: list[int]  # into Index.images
    text_bytes: int  # of the question, the rationale and the answer
    photos: list[str]
    targets: int
    question_digest: str  # only where there is no image


class Index(NamedTuple):
    """What the check of a file found."""

    entries: list[Entry]
    images: list[ImageFile]
    thumbnails: np.ndarray  # one for each image
    relations: list[str]  # those that occur in targets
    key: list[str]  # digests of the file, and of the code that parsed it


class Corpus(Sequence[Example]):
    """The examples of a file. Only their index is in memory: each is read when it is asked for."""

    def __init__(self, path: str | Path, parse: Parser) -> None:
        self.path, self.parse = Path(path), parse
        if self.path.is_dir():
            raise UserError(f"{path}: a folder, not a file of examples. {CONVERT}")
        if not self.path.is_file():
            raise UserError(
                f"{path}: no such file of examples; `python prepare.py --help` shows how to convert and mix the sources"
            )
        self.folder = self.path.absolute().parent
        self.stamp, self.digest = stamp(path), digest(self.path)

        cached = cache_folder() / f"{hashlib.sha256(os.fsencode(self.path.absolute())).hexdigest()[:32]}.json"
        key = [self.digest, parse.__qualname__, code_digest(*PARSING_CODE)]
        index = read_index(cached)
        if index.key != key or any(stamp(image.path) != image.stamp for image in index.images):
            index = check(self.path, parse, earlier=index)._replace(key=key)
            write_index(index, cached)
        self.entries, self.images, self.relations = index.entries, index.images, index.relations
        self.thumbnails = index.thumbnails
        image_digest = hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()[:32]
        self.digests = {"examples": self.digest, "images": image_digest}

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, i: Any) -> Any:
        """An example, or for a slice a list of them. Its images have whole paths."""
        if isinstance(i, slice):
            return [self[index] for index in range(len(self))[i]]
        example = self.parse(self.line(i))
        example.files = self.images_of(i)
        example.images = [file.path for file in example.files]
        return example

    def line(self, i: int) -> bytes:
        if (now := stamp(self.path)) != self.stamp:  # which a change of its permissions is enough for
            if now == "missing" or digest(self.path) != self.digest:
                raise UserError(f"{self.path}: the file changed while it was in use")
            self.stamp = now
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

    def copy(self, chosen: Iterable[int], path: Path) -> None:
        """Write some of the examples to another file. Images outside its folder get absolute paths."""
        with replacing(path) as file:
            for i in chosen:
                record, home = json.loads(self.line(i)), path.parent.resolve()
                images = [Path(image.path).resolve() for image in self.images_of(i)]
                record["images"] = [str(p.relative_to(home) if p.is_relative_to(home) else p) for p in images]
                file.write(json.dumps(record) + "\n")


def read_index(cached: Path) -> Index:
    """An empty one if the cache has none that can be used."""
    with suppress(OSError, ValueError, KeyError, TypeError, EOFError):
        saved = json.loads(cached.read_bytes())
        if saved["decoder"] == decoder():
            entries, images = [Entry(*e) for e in saved["entries"]], [ImageFile(*image) for image in saved["images"]]
            thumbnails = np.load(cached.with_name(saved["thumbnails"]), mmap_mode="r")
            return Index(entries, images, thumbnails, saved["relations"], saved["key"])
    return Index([], [], stack([]), [], [])


def write_index(index: Index, cached: Path) -> None:
    """The thumbnails' file is named by its contents, so two commands that write at once cannot mix theirs up."""
    thumbnails = cached.with_name(f"{cached.stem}-{hashlib.sha256(index.thumbnails.tobytes()).hexdigest()[:16]}.npy")
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        for older in cached.parent.glob(f"{cached.stem}*.npy"):
            older.unlink()
        with replacing(thumbnails, binary=True) as file:
            np.save(file, index.thumbnails)
        with replacing(cached) as file:
            file.write(json.dumps(index._asdict() | {"thumbnails": thumbnails.name, "decoder": decoder()}))


def decoder() -> str:
    return f"{code_digest('corpus/images.py')} {PIL.__version__}"


def check(path: Path, parse: Parser, earlier: Index) -> Index:
    """Read every line, and decode every image that is new or has changed. The first bad lines are reported together."""
    known = {file.path: (file, small) for file, small in zip(earlier.images, earlier.thumbnails, strict=True)}
    entries, files, thumbnails, problems, parsed = [], list[ImageFile](), [], dict[int, str](), 0
    numbers: dict[str, int] = {}  # of the images, by name
    unreadable: dict[str, UserError] = {}
    ids: dict[str, int] = {}
    relations: set[str] = set()

    examples = iter(progress(read_lines(path, problems, parse), f"checking {path.name}", unit=" lines"))
    while len(problems) < MAX_REPORTED and (chunk := list(islice(examples, 512))):
        parsed += len(chunk)
        names = list(dict.fromkeys(name for *_, example in chunk for name in example.images if name not in numbers))
        for name, result in zip(names, inspect_images([path.parent / name for name in names], known), strict=True):
            if isinstance(result, UserError):
                unreadable[name] = result
            else:
                numbers[name] = len(files)
                files.append(result[0])
                thumbnails.append(result[1])
        for line, offset, example in chunk:
            if errors := [unreadable[name] for name in example.images if name in unreadable]:
                problems[line] = str(errors[0])
                continue
            images = [numbers[name] for name in example.images]
            if ids.setdefault(example.id, line) != line:
                problems[line] = f"the id {example.id!r} is also on line {ids[example.id]}"
            for id, thing in example.objects.items():
                name, (width, height) = example.images[thing.image], files[images[thing.image]].size
                if min(thing.box) < 0 or thing.box[2] > width or thing.box[3] > height:
                    problems[line] = f"object {id!r}: box {list(thing.box)} leaves {name}, {width} x {height}"
            entries.append(make_entry(example, line, offset, images))
            relations.update(relation for _, relation, _ in example.targets)

    report(path, problems, advice=[] if parsed else [CONVERT])
    if not entries:
        raise UserError(f"{path}: the file holds no example")
    return Index(entries, files, stack(thumbnails), sorted(relations), key=[])


def make_entry(example: Example, line: int, offset: int, images: list[int]) -> Entry:
    text = example.question + example.rationale() + example.answer
    question = "" if images else hashlib.sha256(example.question.encode()).hexdigest()[:32]
    return Entry(line, offset, images, len(text.encode()), list(example.photos), len(example.targets), question)


def report(path: Path, problems: dict[int, str], advice: Sequence[str] = ()) -> None:
    if problems:
        lines = [f"{path}, line {n}: {problems[n]}" for n in sorted(problems)[:MAX_REPORTED]]
        raise UserError("\n".join([*lines, *advice]))


def numbered_examples(path: Path, parse: Parser) -> Iterator[tuple[int, Example]]:
    """Each example with its line's number. No image is opened."""
    problems: dict[int, str] = {}
    yield from ((line, example) for line, _, example in read_lines(path, problems, parse))
    report(path, problems)


def read_lines(path: Path, problems: dict[int, str], parse: Parser) -> Iterator[tuple[int, int, Example]]:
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
