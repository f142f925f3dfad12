"""Telling when two images are one photo, under another name, size or compression. A crop is not found.

Shapes: m and k images; a thumbnail is 16 x 16 x 3 bytes.
"""

import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from common.errors import UserError

SIDE = 16
GREY = np.array([0.299, 0.587, 0.114], np.float32)  # the weights of red, green and blue
ALIKE = 0.97  # the correlation of two grey thumbnails from which they look alike
SAME_COLOUR = 60  # of 255. Look-alikes that differ by more in some pixel are two pictures, such as two drawn scenes


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX))


def stack(thumbnails: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(list(thumbnails), np.uint8).reshape(-1, SIDE, SIDE, 3)


def signatures(thumbnails: np.ndarray) -> np.ndarray:
    """(m, 256) unit vectors, so that the dot product of two is their correlation."""
    grey = np.einsum("mhwc,c->mhw", thumbnails, GREY).reshape(-1, SIDE * SIDE)
    grey -= grey.mean(1, keepdims=True)
    return grey / np.maximum(np.linalg.norm(grey, axis=1, keepdims=True), 1)  # a flat image is like no other


def look_alikes(these: np.ndarray, those: np.ndarray) -> Iterator[tuple[int, int]]:
    """The pairs, from signatures (m, 256) and (k, 256)."""
    for first in range(0, len(these), 512):
        for i, j in np.argwhere(these[first : first + 512] @ those.T >= ALIKE):
            yield first + i, j


class Album:
    """Thumbnails to search for copies in."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        self.thumbnails, self.signatures = thumbnails, signatures(thumbnails)

    def copies_of(self, thumbnails: np.ndarray) -> list[int]:
        pairs = look_alikes(signatures(thumbnails), self.signatures)
        return [j for i, j in pairs if np.abs(thumbnails[i].astype(int) - self.thumbnails[j]).max() <= SAME_COLOUR]


class Group(NamedTuple):
    """Examples that are known to share a photo, by a file's bytes or by an id."""

    examples: list[int]
    images: list[int]  # into an Album


def hold_out(groups: Sequence[Group], album: Album, room: int, barred: Iterable[int] = ()) -> set[int]:
    """Up to `room` examples, a group at a time in the order given, each with all groups that hold a copy of its images.

    A group that is linked in that way to a barred one stays with it.
    """
    owners = defaultdict(set)
    for number, group in enumerate(groups):
        for image in group.images:
            owners[image].add(number)
    held, staying = set[int](), set(barred)

    def fits(linked: Sequence[int]) -> bool:
        return staying.isdisjoint(linked) and len(held) + sum(len(groups[n].examples) for n in linked) <= room

    for first, group in enumerate(groups):
        if group.examples[0] in held:
            continue
        linked = [first]
        for number in linked:  # which grows as copies are found
            if not fits(linked):
                staying.update(linked)
                break
            copies = album.copies_of(album.thumbnails[groups[number].images])
            linked += sorted({owner for image in copies for owner in owners[image]} - set(linked))
        else:
            held.update(example for number in linked for example in groups[number].examples)
    return held


class Seen(NamedTuple):
    """The photos that a model was trained on, in its own run and in those that it went on from."""

    names: frozenset[str] = frozenset()  # digests of files, and ids
    thumbnails: np.ndarray = stack([])
    complete: bool = True  # False if some earlier run left no record

    def union(self, other: "Seen") -> "Seen":
        distinct = {image.tobytes(): image for image in (*self.thumbnails, *other.thumbnails)}
        return Seen(self.names | other.names, stack(distinct.values()), self.complete and other.complete)

    def write(self, file: IO[bytes]) -> None:
        names = np.frombuffer("\n".join(sorted(self.names)).encode(), np.uint8)
        np.savez(file, names=names, thumbnails=self.thumbnails, complete=self.complete)

    @classmethod
    def read(cls, path: Path) -> "Seen":
        try:
            with np.load(path) as stored:
                names = frozenset(stored["names"].tobytes().decode().splitlines())
                return cls(names, stored["thumbnails"], bool(stored["complete"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path}: damaged ({error})") from None
