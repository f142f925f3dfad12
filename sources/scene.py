"""What the readers share: a scene graph on real images, a question about it, and tidy names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from common.errors import UserError
from common.images import check_size, turn_of
from data import Object, Triplet

BRIEFLY = "Answer with a single word or phrase."
TURNED = "image stored turned"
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
    "in back of": "behind",
    "have": "has",
    "contain": "contains",
    **dict.fromkeys(("hold", "holds"), "holding"),
    **dict.fromkeys(("wear", "wears"), "wearing"),
    **dict.fromkeys(("play", "plays"), "playing"),
    **dict.fromkeys(("hit", "hits"), "hitting"),
    **dict.fromkeys(("ride", "rides"), "riding"),
    **dict.fromkeys(("eat", "eats"), "eating"),
    "interacts with": "interacting with",
}


class Drop(Exception):
    """A record is left out. The message is the reason that it is counted under."""


class Scene(NamedTuple):
    id: str
    images: list[str]
    objects: dict[str, Object]
    relations: list[Triplet]
    photos: Sequence[str] = ()  # the image's ids in collections that several sources draw on: "coco:7", "vg:12"


class Asked(NamedTuple):
    id: str
    scene: Scene
    question: str
    answer: str
    anchors: set[str]
    targets: list[Triplet]
    writer: str = ""  # what wrote the question, unless the source did
    family: str = ""  # questions of one family have answers of one sort
    brief: bool = True  # the question gains BRIEFLY


@dataclass
class Job:
    """One conversion: where to read, and the count of what was dropped."""

    root: Path
    download: str
    questions: Path | None = None
    seed: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    evaluation: dict[str, str | None] = field(default_factory=dict)  # photos that a benchmark uses, with their files

    def find(self, *patterns: str) -> list[Path]:
        for pattern in patterns:
            if found := sorted(self.root.glob(pattern)):
                return found
        raise UserError(f"{self.root / patterns[0]}: not found; the data set is at {self.download}")

    @contextmanager
    def record(self) -> Iterator[None]:
        """Around the work on one record, so that an odd one is counted and never ends the conversion."""
        try:
            yield
        except Drop as reason:
            self.counts[f"dropped: {reason}"] += 1
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UserError):
            self.counts["dropped: malformed record"] += 1


@lru_cache(maxsize=200_000)
def measure(path: str) -> tuple[int, int] | str:
    try:
        with Image.open(path) as image:
            check_size(path, image.size)
            # The sources' boxes are on the stored pixels, and ours on the image as a viewer turns it.
            turned = "exif" in image.info and turn_of(image) is not None
            return TURNED if turned else image.size
    except FileNotFoundError:
        return "no image"
    except UserError:
        return "image past a limit"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return "unreadable image"


def size_of(path: str, stated: tuple[int, int] | None = None) -> tuple[int, int]:
    """An image's width and height, from its header."""
    if isinstance(size := measure(path), str):
        raise Drop(size)
    if stated and size != stated:
        raise Drop("image of another size than its annotation")
    return size


def photo_ids(path: Path) -> list[str]:
    """What a file's name says about which photo it shows, so that all its copies are held out together."""
    original, augmented, _ = path.name.partition(".rf.")  # Roboflow's flipped and cropped copies: cat_jpg.rf.1f3a.jpg
    ids = [f"roboflow:{original}"] if augmented else []
    if coco := re.fullmatch(r"(?:COCO_\w+_)?(000000\d{6})[._]jpg", original):
        ids.append(f"coco:{int(coco[1])}")
    elif genome := re.search(r"/(?:gqa|gqa/images|VG_100K(?:_2)?)/(\d+)\.jpg$|/v7w_(\d+)\.jpg$", path.as_posix()):
        ids.append(f"vg:{genome[1] or genome[2]}")
    return ids


def clip(box: Sequence[float], size: tuple[int, int]) -> tuple[float, ...] | None:
    """The part of x1, y1, x2, y2 that is inside the image; None if that is under a pixel."""
    x1, y1, x2, y2 = (round(min(max(0, n), limit), 2) for n, limit in zip(box, (*size, *size), strict=True))
    return (x1, y1, x2, y2) if x2 - x1 >= 1 and y2 - y1 >= 1 else None


def edges(relations: Iterable[Triplet], objects: dict[str, Object]) -> list[Triplet]:
    """Without repeats, self-loops, and edges that have no name or lead to no object."""
    return [(s, r, o) for s, r, o in dict.fromkeys(relations) if r and s != o and s in objects and o in objects]


@lru_cache(maxsize=200_000)
def tidy_name(name: str) -> str:
    """ "(made of)Leather" is "leather", and "Bat (Animal)" is "bat"."""
    return " ".join(re.sub(r"\(.*?\)|_", " ", name).lower().split())


@lru_cache(maxsize=200_000)
def tidy_relation(name: str) -> str:
    """One label for all spellings: "ON", "is on a" and "on top of" are "on"."""
    words = [word for word in tidy_name(name).strip(" .,").split() if word not in ("a", "an", "the")]
    text = re.sub(r"^(is|are) ", "", " ".join(words))
    text = re.sub(r"^(?:(?:to|on|at) )?(left|right)(?: side)? of$", r"\1 of", text)
    return SAME_RELATION.get(text, text) or name.lower().strip()
