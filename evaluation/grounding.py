"""Whether the latent steps looked at what the question is about.

Shapes: T latent steps, n visual tokens, K targets of one example; an axis of 2 is subject, object.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data import Example, Grid, Size, box_tokens

LATTICE = 128  # points a side at which `fixed_grounding` compares images whose grids differ


class Truth(NamedTuple):
    """One example's targets."""

    inside: np.ndarray  # (K, 2, n) whether a token's patch overlaps the role's box
    relations: list[str]  # (K,)
    first_grid: Grid


def truth_of(example: Example, sizes: Sequence[Size], grids: Sequence[Grid]) -> Truth:
    inside = [[box_tokens(thing, sizes, grids) for thing in example.roles(target)] for target in example.targets]
    return Truth(np.array(inside), [relation for _, relation, _ in example.targets], grids[0])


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


def fixed_grounding(truths: Sequence[Truth]) -> list[float]:
    """Each example's `grounding` if every peak lay at the one point of the first image that suits them all best."""

    def at_every_point(truth: Truth) -> np.ndarray:
        (rows, columns), centres = truth.first_grid, (np.arange(LATTICE) + 0.5) / LATTICE
        score = truth.inside.any(0).mean(0)[: rows * columns].reshape(rows, columns)
        return score[np.ix_((centres * rows).astype(int), (centres * columns).astype(int))].ravel()

    best = np.argmax(sum(map(at_every_point, truths)))
    return [float(at_every_point(truth)[best]) for truth in truths]
