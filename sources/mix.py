"""Converted sources to one training set: the paper's proportions, one vocabulary, and no evaluation image."""

import base64
import hashlib
import json
import os
import random
import re
import string
import zipfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.console import UserError, progress
from common.files import writing
from common.records import items, json_dict, parquet, table
from corpus.corpus import read_lines, report
from corpus.examples import with_options
from corpus.images import inspect_images, open_image, stack, thumbnail
from corpus.photos import Album, groups_of, hold_out, look_alikes, photo_of_each, signatures
from corpus.words import NUMBER_WORDS
from data import parse_example
from sources.scene import BRIEFLY, tidy_relation

Record = dict[str, Any]
PAPER_SIZE = 351_139
SHARES = {"gqa": 245, "openimages": 50, "clevr": 25, "visualgenome": 15, "psg": 6, "mgrounding": 5, "vsr": 5}
COPY = "a copy of an evaluation image"
MOST_OPTIONS = 4
COUNTING = re.compile(r"(?i)\bhow many\b|\bnumber of\b|^count the\b")


def evaluation_file(converted: Path) -> Path:
    return converted.with_suffix(".evaluation.json")


def quotas(size: int) -> dict[str, int]:
    counts = {source: size * share // sum(SHARES.values()) for source, share in SHARES.items()}
    counts["gqa"] += size - sum(counts.values())
    return counts


class Pool:
    """Where each source's examples are in the files, and which ids name one photo."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.has_images = files, False
        self.ids: set[tuple[str, ...]] = set()  # each is some ids of one photo
        self.positions: dict[str, array[int]] = defaultdict(lambda: array("q"))  # offset * files + the file's number
        for number, path in enumerate(files):
            problems: dict[int, str] = {}
            for _, offset, example in progress(read_lines(path, problems, parse_example), path.name):
                source = example.source if example.source in SHARES else str(path)
                self.positions[source].append(offset * len(files) + number)
                self.ids.add(example.photos)
                self.has_images |= bool(example.images)
            report(path, problems)

    def shuffled(self, source: str, seed: int) -> Iterator[Record]:
        """A source's examples, with absolute image paths, and with their targets found before any name is tidied."""
        with ExitStack() as files:
            opened: dict[int, tuple[IO[bytes], Path]] = {}  # only the files that hold this source, with their folders
            for position in np.random.default_rng(seed).permutation(self.positions[source]).tolist():
                offset, number = divmod(position, len(self.files))
                if number not in opened:
                    path = self.files[number]
                    opened[number] = files.enter_context(path.open("rb")), path.parent.resolve()
                file, home = opened[number]
                file.seek(offset)
                line = file.readline()
                record, example = json.loads(line), parse_example(line)
                record |= {key: getattr(example, key) for key in ("id", "question", "answer", "targets")}
                record["images"] = [os.path.normpath(home / name) for name in example.images]
                record["photos"] = list(example.photos)
                yield record


class Mixer:
    def __init__(self, pool: Pool, benchmarks: Sequence[Path], exclude: Sequence[Path], keep_evaluation: bool) -> None:
        """`benchmarks` are image files. `exclude` may also name folders, tables and archives."""
        self.pool, self.counts = pool, Counter[str]()
        notes = [] if keep_evaluation else [path for path in map(evaluation_file, pool.files) if path.exists()]
        noted = [(photo, path.parent / name if name else None) for path in notes for photo, name in json_dict(path)]
        ids = [[photo for photo, _ in noted], *self.pool.ids]
        linked = photo_of_each(ids)  # so that a test photo is known under the ids of every source
        self.banned = {id for some, photo in zip(ids, linked, strict=True) if photo == linked[0] for id in some}
        others = thumbnails_in([*exclude, *(file for _, file in noted if file)])
        self.excluded = signatures(stack([*thumbnails_of_files(benchmarks), *others]))
        self.thumbnails: dict[str, np.ndarray] = {}
        self.unfit: dict[str, str] = {}  # why an image is not to be used
        self.taken: set[tuple[str, ...]] = set()  # each example's id, question, answer and images
        self.firsts: dict[str, str] = {}  # for each reason to drop, the first example

    def thumbnails_of(self, names: Sequence[str]) -> np.ndarray:
        return stack(self.thumbnails[name] for name in names)

    def look_at(self, names: Sequence[str]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self.thumbnails and name not in self.unfit]
        for name, result in zip(new, inspect_images(list(map(Path, new))), strict=True):
            if isinstance(result, UserError):
                self.unfit[name] = "a missing or unreadable image"
            else:
                self.thumbnails[name] = result[1]
        good = [name for name in new if name in self.thumbnails]
        # A benchmark's image is kept out even if its colours differ, so this is looser than Album.copies_of.
        for i, _ in look_alikes(signatures(self.thumbnails_of(good)), self.excluded):
            self.unfit[good[i]] = COPY

    def reason_to_drop(self, record: Record) -> str | None:
        if self.banned.intersection(record["photos"]):
            return "a photo of VSR's test split"
        return next((self.unfit[name] for name in record["images"] if name in self.unfit), None)

    def take(self, source: str, wanted: int, seed: int) -> list[Record]:
        taken, records = list[Record](), self.pool.shuffled(source, seed)
        with progress(None, source, total=min(wanted, len(self.pool.positions[source]))) as bar:
            while chunk := list(islice(records, min(1024, wanted - len(taken)))):
                self.look_at([name for record in chunk for name in record["images"]])
                for record in chunk:
                    key = record["id"], record["question"], record["answer"], *record["images"]
                    if reason := "a repeated example" if key in self.taken else self.reason_to_drop(record):
                        self.counts[f"dropped: {reason}"] += 1
                        self.firsts.setdefault(f"dropped: {reason}", ", ".join([record["id"], *record["images"]]))
                    else:
                        self.taken.add(key)
                        taken.append(record)
                bar.update(len(taken) - bar.n)
        return taken

    def group_by_photo(self, sources: Sequence[Sequence[Record]]) -> None:
        """Give each example one more id in "photos", which all examples of its photo share."""
        of_each = [list(dict.fromkeys(name for record in taken for name in record["images"])) for taken in sources]
        every = [name for images in of_each for name in images]
        album, copies, earlier = Album(self.thumbnails_of(every)), list[list[str]](), 0
        for images in of_each:
            copies += [[images[i], every[j]] for i, j in album.copies_of(self.thumbnails_of(images), before=earlier)]
            earlier += len(images)
        records = [record for taken in sources for record in taken]
        names = [[*(record["images"] or [record["question"]]), *record["photos"]] for record in records]
        numbers: dict[str, int] = {}
        for record, photo in zip(records, photo_of_each([*names, *copies, *self.pool.ids]), strict=False):
            record["photos"].append(f"mix:{numbers.setdefault(photo, len(numbers))}")

    def hold_out(self, records: Sequence[Record], room: int, rng: random.Random) -> set[int]:
        """The indices of the examples for the second file. Copies of a photo within one source are found here."""
        numbers = {name: i for i, name in enumerate(self.thumbnails)}
        images = [[numbers[name] for name in record["images"]] for record in records]
        groups = list(groups_of([record["photos"][-1] for record in records], images).values())
        rng.shuffle(groups)
        return hold_out(groups, Album(stack(self.thumbnails.values())), room)


def make_ids_unique(records: Sequence[Record]) -> None:
    """Two files may use one id for different examples, as any two exports of one tool do. The second gets "id#2"."""
    used, repeats = set[str](), Counter[str]()
    for record in records:
        id = record["id"]
        while record["id"] in used:
            repeats[id] += 1
            record["id"] = f"{id}#{repeats[id] + 1}"
        used.add(record["id"])


def tidy(record: Record) -> None:
    for key in ("relations", "targets"):
        if record.get(key):
            tidied = ((s, tidy_relation(str(r)), o) for s, r, o in record[key])
            record[key] = list(dict.fromkeys(tidied))


def wrong_options(record: Record, rng: random.Random) -> list[str]:
    """Only answers that must be false if the record's is true. For most questions, none is known.

    Another question's answer will not do: a skateboarder is also a man, and a white zebra is also black.
    """
    answer, choices = record["answer"], record.get("choices")
    is_number = answer in NUMBER_WORDS or (answer.isdecimal() and len(answer) < 5)
    if answer in ("yes", "no"):
        choices = ["yes", "no"]
    elif is_number and COUNTING.search(record["question"]):
        number = NUMBER_WORDS.index(answer) if answer in NUMBER_WORDS else int(answer)
        first = max(0, number - rng.randrange(MOST_OPTIONS))  # consecutive numbers, with the answer in any place
        others = [n for n in range(first, first + MOST_OPTIONS) if n != number]
        return [NUMBER_WORDS[n] if answer in NUMBER_WORDS and n < len(NUMBER_WORDS) else str(n) for n in others]
    if not isinstance(choices, list) or answer not in choices:
        return []
    wrong = [choice for choice in dict.fromkeys(map(str, choices)) if choice != answer]
    return rng.sample(wrong, min(len(wrong), MOST_OPTIONS - 1))


def make_multiple_choice(records: Sequence[Record], share: float, rng: random.Random) -> int:
    """Only questions that ask for a brief answer are changed. Returns how many were."""
    brief = [record for record in records if record["question"].endswith(BRIEFLY)]
    wanted, made = round(share * len(brief)), 0
    for record in rng.sample(brief, len(brief)):
        if made < wanted and (wrong := wrong_options(record, rng)):
            texts = rng.sample([record["answer"], *wrong], len(wrong) + 1)
            lettered = dict(zip(string.ascii_uppercase, texts, strict=False))
            record["question"] = with_options(record["question"].removesuffix(BRIEFLY).rstrip(), lettered)
            record["answer"] = string.ascii_uppercase[texts.index(record["answer"])]
            made += 1
    return made


def mix(mixer: Mixer, out: Path, size: int, multiple_choice: float, held_out: int, seed: int) -> list[str]:
    """Write `out`, and the held-out examples beside it. Returns the lines of a report."""
    sources, lines, rng = [], [], random.Random(seed)
    # A file that is none of the seven sources is taken in full.
    own = {name: len(found) for name, found in mixer.pool.positions.items() if name not in SHARES}
    for source, wanted in (quotas(size) | own).items():
        taken = mixer.take(source, wanted, seed)
        sources.append(taken)
        shortfall = f", {wanted - len(taken):,} short" if len(taken) < wanted else ""
        lines.append(f"{source}: {len(taken):,} of {wanted:,}{shortfall}")
    records = [record for taken in sources for record in taken]
    dropped = [f"{n:,} {what}; the first is {mixer.firsts[what]}" for what, n in mixer.counts.most_common()]
    if not records:
        raise UserError("\n".join(["no example is left", *dropped]))
    make_ids_unique(records)
    mixer.group_by_photo(sources)
    rng.shuffle(records)
    held = mixer.hold_out(records, min(held_out, len(records) // 10), rng)
    lettered = make_multiple_choice(records, multiple_choice, rng)

    home, kept = out.parent.resolve(), held_out_file(out)
    with writing([out, kept], "mix") as (training, testing):
        for i, record in enumerate(records):
            tidy(record)
            record["images"] = [os.path.relpath(name, home) for name in record["images"]]
            print(json.dumps(record), file=testing if i in held else training)
    relations = {target[1] for record in records for target in record.get("targets") or ()}
    lines += dropped
    if len(mixer.excluded):
        compared = f"compared {len(mixer.thumbnails):,} images with {len(mixer.excluded):,} evaluation images"
        lines.append(f"{compared}, and dropped {mixer.counts[f'dropped: {COPY}']:,} examples that show one")
    lines.append(f"{lettered:,} are multiple choice; {len(relations):,} relations")
    return [*lines, f"{out}: {len(records) - len(held):,} examples", f"{kept}: {len(held):,} on other photos"]


def held_out_file(out: Path) -> Path:
    return out.with_name(f"{out.stem}_held_out.jsonl")


# The images to keep out, from folders and from the tables and archives that benchmarks come in

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".heif", ".avif"}


def stored_images(path: Path) -> Iterator[Path | BytesIO]:
    """The file if it is an image; else those inside it, if it is one of the forms that benchmarks come in."""
    if path.suffix.lower() in SUFFIXES:
        yield path
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if is_picture(Path(name)))
            yield from (BytesIO(archive.read(name)) for name in names)
    elif path.suffix in (".tsv", ".parquet"):
        for row in table(path) if path.suffix == ".tsv" else parquet(path):
            yield from (BytesIO(cell["bytes"]) for cell in row.values() if isinstance(cell, dict) and cell.get("bytes"))
            if isinstance(row.get("image"), str) and len(row["image"]) > 64:
                yield from (BytesIO(base64.b64decode(text)) for text in items(row, "image"))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith("._")


def without_repeats(images: Iterable[Path | BytesIO]) -> Iterator[Path | BytesIO]:
    """A table holds an image once for each question about it, and an 8K photo is slow to decode."""
    seen = set()
    for image in images:
        if (key := hashlib.sha256(image.getvalue()).digest() if isinstance(image, BytesIO) else image) not in seen:
            seen.add(key)
            yield image


def thumbnails_of_files(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    for result in progress(inspect_images(paths), "reading the benchmarks' images", total=len(paths)):
        if isinstance(result, UserError):
            raise result
        yield result[1]


def thumbnails_in(folders: Sequence[Path]) -> np.ndarray:
    """Of every image in these files and under these folders. An unreadable one is an error: its copies would get in."""
    found: list[np.ndarray] = []
    with ThreadPoolExecutor(4) as pool, progress(None, "reading images to exclude") as bar:
        for folder in folders:
            before, paths = len(found), sorted(folder.rglob("*")) if folder.is_dir() else [folder]
            for path in (path for path in paths if path.is_file() and not path.name.startswith("._")):
                try:
                    images = without_repeats(stored_images(path))
                    while chunk := list(islice(images, 8)):
                        found += pool.map(lambda source: thumbnail(open_image(source)), chunk)
                        bar.update(len(chunk))
                except (UserError, ValueError, zipfile.BadZipFile) as error:
                    raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
            if len(found) == before:
                raise UserError(f"{folder}: holds no image to exclude")
    return stack(found)
