"""Which examples of a file are held out: none that shares a photo with an example that is, or was, trained on."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from common.corpus import Corpus
from common.links import Links
from common.photos import Album, Group, Seen, hold_out, stack


def names_of(corpus: Corpus, place: int) -> list[str]:
    """What an example shares with others of its photo: its files' digests, and its ids."""
    entry = corpus.entries[place]
    digests = [image.digest for image in corpus.images_of(place)]
    if not digests:  # its question stands in for the photo; in format 1, it shared nothing
        digests = [entry.question_digest if corpus.format > 1 else hashlib.sha256(b"%d" % place).hexdigest()]
    return [*digests, *(f"photo {photo}" for photo in entry.photos)]


def photos_of(corpus: Corpus, places: Iterable[int]) -> Seen:
    places = list(places)
    names = (name for place in places for name in names_of(corpus, place))
    images = sorted({image for place in places for image in corpus.entries[place].images})
    # `mix` numbers the photos of each of its outputs anew, so those ids mean nothing in another file.
    return Seen(frozenset(name for name in names if not name.startswith("photo mix:")), corpus.thumbnails[images])


def seen_examples(corpus: Corpus, seen: Seen) -> set[int]:
    """Those that have a photo among the seen."""
    by_name = {place for place in range(len(corpus)) if not seen.names.isdisjoint(names_of(corpus, place))}
    others = [place for place in range(len(corpus)) if place not in by_name]
    images = sorted({image for place in others for image in corpus.entries[place].images})
    copies = {images[i] for i in Album(corpus.thumbnails[images]).copies_of(seen.thumbnails)}
    return by_name | {place for place in others if not copies.isdisjoint(corpus.entries[place].images)}


def held_out_examples(corpus: Corpus, most: int, seen: Seen) -> list[int]:
    """Never more than a fifth. Photos are taken in the order of their digests, so the choice depends on no seed."""
    if not (most and seen.complete):
        return []
    links, members = Links(), defaultdict(list)
    for place in range(len(corpus)):
        links.join(names_of(corpus, place))
    for place in range(len(corpus)):
        members[links.root(names_of(corpus, place)[0])].append(place)

    groups = []
    for _, places in sorted(members.items()):
        images = sorted({image for place in places for image in corpus.entries[place].images})
        groups.append(Group(places, images if corpus.format > 1 else []))  # format 1 did not look for copies
    trained_on = seen_examples(corpus, seen) if seen.names else set()
    barred = [number for number, group in enumerate(groups) if not trained_on.isdisjoint(group.examples)]
    album = Album(corpus.thumbnails if corpus.format > 1 else stack([]))
    return sorted(hold_out(groups, album, min(most, len(corpus) // 5), barred))
