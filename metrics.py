"""Scoring: whether an answer is right, and whether the latent steps looked at what the question is about.

Shapes: T latent steps, n visual tokens, K targets of one example; an axis of 2 is subject, object.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prompt import Picture

LATTICE = 128  # points a side at which `grounding_fixed` compares images whose grids differ


def normalize(answer: str) -> list[str]:
    """An answer's words without case, articles and punctuation. "A" alone is an option's letter, and 3.5 is not 35."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", answer).casefold())
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    words = re.findall(r"(?:(?<!\w)-)?\d*\.?\d+(?:\.\d+)?\w*|\w+", text)
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def same_answer(reply: str, answer: str) -> bool:
    return normalize(reply) == normalize(answer)


class Truth(NamedTuple):
    """One example's targets."""

    inside: np.ndarray  # (K, 2, n) whether a token's patch overlaps the role's box
    relations: list[str]  # (K,)


def grounding(peaks: np.ndarray, truth: Truth) -> float:
    """The share of steps and roles whose attention peaks (2, T) in that role's box of any target."""
    return float(np.take_along_axis(truth.inside.any(0), peaks, axis=1).mean())


def triplets_found(peaks: np.ndarray, relations: Sequence[str], truth: Truth) -> int:
    """How many targets some one step gets whole: both boxes and the relation."""
    steps = list(zip(*peaks, relations, strict=True))
    return sum(
        any(subject[s] and other[o] and said == relation for s, o, said in steps)
        for (subject, other), relation in zip(truth.inside, truth.relations, strict=True)
    )


def fixed_grounding(truth: Truth, first: Picture) -> np.ndarray:
    """What `grounding` would be if every peak lay at one point of the first image, for each point of the lattice."""
    score = truth.inside.any(0).mean(0)[: first.rows * first.columns].reshape(first.rows, first.columns)
    centres = (np.arange(LATTICE) + 0.5) / LATTICE
    return score[np.ix_((centres * first.rows).astype(int), (centres * first.columns).astype(int))]


def percent(total: float, count: int) -> float | None:
    return round(100 * total / count, 2) if count else None
