"""Which examples show the same photo, so that none that is held out shares one with what is, or was, trained on.

Two images are one photo if they share a name (their file's digest, or an id), or if one is a copy of the other at
another size or compression. A crop is not found.

Shapes: m and k images; a thumbnail is 16 x 16 x 3 bytes.
"""

import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from common.console import UserError
from corpus.corpus import Corpus
from corpus.images import SIDE, stack

GREY = np.array([0.299, 0.587, 0.114], np.float32)  # the weights of red, green and blue
ALIKE = 0.97  # the correlation of two grey thumbnails from which they look alike
SAME_COLOUR = 60  # of 255. Look-alikes that differ by more in some pixel are two pictures, such as two drawn scenes


def signatures(thumbnails: np.ndarray) -> np.ndarray:
    """(m, 256) unit vectors, so that the dot product of two is their correlation."""
    grey = np.einsum("mhwc,c->mhw", thumbnails, GREY).reshape(-1, SIDE * SIDE)
    grey -= grey.mean(1, keepdims=True)
    return grey / np.maximum(np.linalg.norm(grey, axis=1, keepdims=True), 1)  # a flat image is like no other


def look_alikes(these: np.ndarray, those: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each of these that looks like some of those, with their indices. Both are signatures, (m, 256) and (k, 256)."""
    for first in range(0, len(these), 512):
        alike = these[first : first + 512] @ those.T >= ALIKE
        for i in np.flatnonzero(alike.any(1)).tolist():
            yield first + i, np.flatnonzero(alike[i])


class Album:
    """Thumbnails to search for copies in."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        self.thumbnails, self.signatures = thumbnails, signatures(thumbnails)

    def copies_of(self, thumbnails: np.ndarray, before: int | None = None) -> Iterator[tuple[int, int]]:
        """Pairs of one of these thumbnails and a copy of it in the album, or in its part before some index.

        A fixed camera's frames all look alike, so each test is used to settle many pairs. A pair is left out if
        earlier pairs link its two images already.
        """
        album = self.thumbnails.reshape(-1, SIDE * SIDE * 3)
        linked_to = np.full(len(album), -1)  # for each of the album's, the latest of these that it is linked to
        for i, untested in look_alikes(signatures(thumbnails), self.signatures[:before]):
            values = thumbnails[i].ravel().astype(int)
            while len(untested):
                j, untested = untested[0], untested[1:]
                worst = np.abs(album[j] - values).argmax()
                if abs(album[j, worst] - values[worst]) > SAME_COLOUR:  # then that pixel may rule out others too
                    untested = untested[np.abs(album[untested, worst].astype(int) - values[worst]) <= SAME_COLOUR]
                    continue
                yield i, j
                if linked_to[j] >= 0:
                    linked_to[linked_to == linked_to[j]] = i
                    untested = untested[linked_to[untested] != i]
                linked_to[j] = i


def photo_of_each(names_of_each: Sequence[Sequence[str]]) -> list[str]:
    """One name for all the lists that share a name, directly or through others: the first of theirs in sorted order."""
    linked = DisjointSet(name for names in names_of_each for name in names)
    for names in names_of_each:
        for name in names[1:]:
            linked.merge(names[0], name)
    firsts = {linked[first]: first for first in map(min, linked.subsets())}
    return [firsts[linked[names[0]]] if names else "" for names in names_of_each]


class Group(NamedTuple):
    """Examples that are known to share a photo, by a file's bytes or by an id."""

    examples: list[int]
    images: list[int]  # into an Album


def groups_of(photos: Sequence[str], images: Sequence[Sequence[int]]) -> dict[str, Group]:
    """By photo, given each example's photo and images."""
    members = defaultdict(list)
    for i, photo in enumerate(photos):
        members[photo].append(i)
    return {photo: Group(some, sorted({image for i in some for image in images[i]})) for photo, some in members.items()}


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
            linked += sorted({owner for _, image in copies for owner in owners[image]} - set(linked))
        else:
            held.update(example for number in linked for example in groups[number].examples)
    return held


class Seen(NamedTuple):
    """The photos that a model was trained on, in its own run and in those that it went on from."""

    names: frozenset[str] = frozenset()  # digests of files, and ids
    thumbnails: np.ndarray = stack([])
    complete: bool = True  # False if some earlier run left no record
    has_thumbnails: bool = True  # False if some were left out, as the starter's are: copies of those cannot be found

    def union(self, other: "Seen") -> "Seen":
        distinct = {image.tobytes(): image for image in (*self.thumbnails, *other.thumbnails)}
        complete, has_thumbnails = self.complete and other.complete, self.has_thumbnails and other.has_thumbnails
        return Seen(self.names | other.names, stack(distinct.values()), complete, has_thumbnails)

    def write(self, file: IO[bytes]) -> None:
        names = np.frombuffer("\n".join(sorted(self.names)).encode(), np.uint8)
        arrays: dict = self._asdict() | {"names": names}
        np.savez(file, **arrays)

    @classmethod
    def read(cls, path: Path) -> "Seen":
        try:
            with np.load(path) as stored:
                names = frozenset(stored["names"].tobytes().decode().splitlines())
                return cls(
                    names, stored["thumbnails"], bool(stored["complete"]), bool(stored.get("has_thumbnails", True))
                )
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path}: damaged ({error})") from None


UNKNOWN = Seen(complete=False)


def names_of(corpus: Corpus, i: int) -> list[str]:
    """What an example shares with others of its photo: its files' digests (or else its question's), and its ids."""
    digests = [image.digest for image in corpus.images_of(i)] or [corpus.entries[i].question_digest]
    return [*digests, *(f"photo {photo}" for photo in corpus.entries[i].photos)]


def photos_of(corpus: Corpus, indices: Iterable[int]) -> Seen:
    indices = list(indices)
    names = (name for index in indices for name in names_of(corpus, index))
    images = sorted({image for index in indices for image in corpus.entries[index].images})
    # `mix` numbers the photos of each of its outputs anew, so those ids mean nothing in another file.
    return Seen(frozenset(name for name in names if not name.startswith("photo mix:")), corpus.thumbnails[images])


def seen_examples(corpus: Corpus, seen: Seen) -> set[int]:
    """Those that have a photo among the seen."""
    by_name = {index for index in range(len(corpus)) if not seen.names.isdisjoint(names_of(corpus, index))}
    others = [index for index in range(len(corpus)) if index not in by_name]
    images = sorted({image for index in others for image in corpus.entries[index].images})
    copies = {images[j] for _, j in Album(corpus.thumbnails[images]).copies_of(seen.thumbnails)}
    return by_name | {index for index in others if not copies.isdisjoint(corpus.entries[index].images)}


def held_out_examples(corpus: Corpus, most: int, seen: Seen) -> list[int]:
    """Never more than a fifth. Photos are taken in the order of their digests, so the choice depends on no seed."""
    if not (most and seen.complete):
        return []
    photos = photo_of_each([names_of(corpus, i) for i in range(len(corpus))])
    groups = [group for _, group in sorted(groups_of(photos, [entry.images for entry in corpus.entries]).items())]
    trained_on = seen_examples(corpus, seen) if seen.names else set()
    barred = [number for number, group in enumerate(groups) if not trained_on.isdisjoint(group.examples)]
    return sorted(hold_out(groups, Album(corpus.thumbnails), min(most, len(corpus) // 5), barred))
