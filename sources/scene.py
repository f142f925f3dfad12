"""What the readers share: a scene graph on real images, a question about it, and tidy names."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from common.console import UserError
from common.records import Row
from corpus.examples import Object, Triplet
from corpus.images import QUARTER_TURNS, as_shown, open_image, stored_image, turn_of

BRIEFLY = "Answer with a single word or phrase."
OUTSIDE = "a box that is empty or mostly outside its image"
TOO_LONG = "a text that may be too long to train on"
PER_SCENE = 6
# A text has at most one token a byte. With 16 images, this many fit the shortest context, SmolVLM's 8,192 tokens.
MAX_TEXT_BYTES = 6000
SAME_BOX = 0.85  # the intersection over union from which two boxes are of one object
SAME_RELATION = {
    "on top of": "on",
    "atop": "on",
    "inside": "in",
    "inside of": "in",
    "within": "in",
    "beneath": "under",
    "underneath": "under",
    "beside": "next to",
    "front of": "in front of",
    "infront of": "in front of",
    "have": "has",
    "contain": "contains",
    **dict.fromkeys(("hold", "holds"), "holding"),
    **dict.fromkeys(("wear", "wears"), "wearing"),
    **dict.fromkeys(("play", "plays"), "playing"),
    **dict.fromkeys(("hit", "hits"), "hitting"),
    **dict.fromkeys(("ride", "rides"), "riding"),
    **dict.fromkeys(("eat", "eats"), "eating"),
    **dict.fromkeys(("carry", "carries"), "carrying"),
    "interacts with": "interacting with",
}


class Drop(Exception):
    """A record is left out. The message is the reason that it is counted under; the detail is about this record."""

    def __init__(self, reason: str, detail: object = "") -> None:
        super().__init__(reason)
        self.detail = str(detail)


def doubt(reason: str, key: str, value: Any) -> Drop:
    return Drop(reason, f"it is {value!r:.60}; if it does not change the record's meaning, give --ignore {key:.40}")


class Scene(NamedTuple):
    id: str
    images: list[str]
    objects: dict[str, Object]
    relations: list[Triplet]
    photos: Sequence[str] = ()  # the image's ids in collections that several sources draw on: "coco:7", "vg:12"
    complete: bool = False  # every object of its categories has a box


class Asked(NamedTuple):
    id: str
    scene: Scene
    question: str
    answer: str
    anchors: set[str]
    targets: list[Triplet]
    writer: str = ""  # what wrote the question, unless the source did
    choices: Sequence[str] = ()  # the answer, among others that are known to be false
    brief: bool = True  # the question gains BRIEFLY
    kind: str = ""  # eval.py gives each kind's accuracy


@dataclass
class Job:
    """One conversion: where to read, and the count of what was dropped."""

    root: Path
    download: str
    questions: Path | None = None
    seed: int = 0
    per_scene: int = PER_SCENE
    max_text_bytes: int = MAX_TEXT_BYTES
    ignored: Sequence[str] = ()  # fields that the user says do not change a record's meaning, in lower case
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)  # for each reason to drop, the first record and its detail
    evaluation: dict[str, str | None] = field(default_factory=dict)  # photos that a benchmark uses, with their files

    def find(self, *patterns: str) -> list[Path]:
        for pattern in patterns:
            if found := sorted(self.root.glob(pattern)):
                return found
        raise UserError(f"{self.root / patterns[0]}: not found; the data set is at {self.download}")

    def drop(self, where: str, reason: Drop) -> None:
        self.counts[f"dropped: {reason}"] += 1
        detail = reason.detail.removeprefix(f"{where}: ")
        self.firsts.setdefault(str(reason), f"{where}: {detail}" if detail else where)

    @contextmanager
    def record(self, where: str) -> Iterator[None]:
        """Around the work on one record, so that an odd one is counted and never ends the conversion."""
        try:
            yield
        except Drop as reason:
            self.drop(where, reason)
        except KeyError as error:
            self.drop(where, Drop("malformed record", f"{error} is missing"))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UserError) as error:
            self.drop(where, Drop("malformed record", error))

    def fields_of(self, where: str, given: Any, known: Collection[str], harmless: Collection[str]) -> Row:
        """A record's known fields, in lower case and without the empty ones.

        Every tool adds fields of its own, and some change the meaning. So any other drops the record, under its name.
        """
        row = Row(where, {})
        for key, value in Row(where, given).items():
            if value not in (None, "", [], {}) and key.lower() not in self.ignored and key.lower() not in harmless:
                if key.lower() not in known or key.lower() in row:
                    raise doubt(f'the unknown field "{key:.40}"', key, value)
                row[key.lower()] = value
        return row

    def summary(self) -> str:
        ordered = sorted(self.counts.items(), key=lambda item: (not item[0].startswith("kept"), -item[1]))
        counts = "; ".join(f"{count:,} {what}" for what, count in ordered) or "none found"
        return "\n".join([counts, *(f"  {reason}: first at {first}" for reason, first in self.firsts.items())])


@lru_cache(maxsize=200_000)
def measure(path: str) -> tuple[tuple[int, int], Image.Transpose | None]:
    """An image's size, and how a viewer turns it. It is decoded too, since training refuses a damaged one."""
    try:
        with stored_image(Path(path)) as image:
            size, turn = image.size, turn_of(image)
            if image.format == "JPEG":
                image.draft(None, (1, 1))  # decode it at an eighth of its size, which is quicker
            as_shown(image, path)
            return size, turn
    except UserError as error:
        raise Drop("unreadable image" if os.path.exists(path) else "no image", error) from None


def size_of(path: str, stated: tuple[int, int] | None = None) -> tuple[int, int]:
    """The width and height of an image that has boxes. Ours are on the image as a viewer turns it."""
    size, turn = measure(path)
    if turn is not None:
        # The source's boxes may be on the stored pixels. Only a stated size that is the upright one shows otherwise.
        if turn in QUARTER_TURNS and size[0] != size[1] and open_image(Path(path)).size == stated:
            return stated
        raise Drop("image stored turned", f"{path} has a rotation tag, so its boxes could be meant either way")
    if stated and size != stated:
        raise Drop("image of another size than its annotation", f"{path} is {size}, not {stated}")
    return size


def stated_size(row: Row) -> tuple[int, int] | None:
    width, height = round(row.number("width")), round(row.number("height"))
    return (width, height) if width and height else None


def path_in(folder: Path, name: str) -> str:
    """The name may have been written on Windows."""
    return os.path.join(folder, name.replace("\\", "/"))


def photo_ids(path: Path) -> list[str]:
    """What a file's name says about which photo it shows, so that all its copies are held out together."""
    original, augmented, _ = path.name.partition(".rf.")  # Roboflow's flipped and cropped copies: cat_jpg.rf.1f3a.jpg
    ids = [f"roboflow:{original}"] if augmented else []
    if coco := re.fullmatch(r"(?:COCO_\w+_)?(000000\d{6})[._]jpg", original):
        ids.append(f"coco:{int(coco[1])}")
    elif genome := re.search(r"(?i)/(?:gqa|gqa/images|VG_100K(?:_2)?)/(\d+)\.jpg$|/v7w_(\d+)\.jpg$", path.as_posix()):
        ids.append(f"vg:{genome[1] or genome[2]}")
    return ids


def in_pixels(listed: Any, field: str) -> list[float]:
    """The four numbers of a box in a user's file."""
    try:
        numbers = [float(number) for number in listed] if isinstance(listed, list) else []
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise UserError(f'a box in "{field}" must be four numbers, not {listed!r:.60}')
    if max(numbers) <= 1 and any(0 < number < 1 for number in numbers):
        raise Drop("a box in fractions of the image", f'"{field}" must be in pixels, not {numbers}')
    return numbers


def area(box: Sequence[float]) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def overlap(a: Sequence[float], b: Sequence[float]) -> float:
    """Intersection over union."""
    both = area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))
    return both / (area(a) + area(b) - both)


def clip(box: Sequence[float], size: tuple[int, int]) -> tuple[float, ...] | None:
    """The part of x1, y1, x2, y2 that is inside the image; None if that is under a pixel, or under half of the box."""
    inside = tuple(round(min(max(0, n), limit), 2) for n, limit in zip(box, (*size, *size), strict=True))
    x1, y1, x2, y2 = inside
    return inside if x2 - x1 >= 1 and y2 - y1 >= 1 and area(inside) >= area(box) / 2 else None


def edges(relations: Iterable[Triplet], objects: dict[str, Object]) -> list[Triplet]:
    """Without repeats, self-loops, and edges that have no name or lead to no object."""
    return [(s, r, o) for s, r, o in dict.fromkeys(relations) if r and s != o and s in objects and o in objects]


@lru_cache(maxsize=200_000)
def tidy_name(name: str) -> str:
    """ "(made of)Leather" is "leather", and "Bat (Animal)" is "bat"."""
    return " ".join(re.sub(r"\(.*?\)|_", " ", unicodedata.normalize("NFC", name)).lower().split())


@lru_cache(maxsize=200_000)
def tidy_relation(name: str) -> str:
    """One label for all spellings: "ON", "is on a" and "on top of" are "on"."""
    words = [word for word in tidy_name(name).strip(" .,").split() if word not in ("a", "an", "the")]
    text = re.sub(r"^(is|are) ", "", " ".join(words))
    # A door "on the left side of" a house is a part of it, so that stays.
    text = re.sub(r"^(?:to|at|on(?! \w+ side)) (left|right)(?: side)? of$", r"\1 of", text)
    return SAME_RELATION.get(text, text) or name.lower().strip()
