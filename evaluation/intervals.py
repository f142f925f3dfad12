"""Means with 95% intervals, in percent.

Questions are not all independent: HR-Bench asks each one in four orders, and our own examples share images. Those that
belong together carry the same `unit`, and the variance is taken between units.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import t as student

Z = 1.959964


class Figure(NamedTuple):
    value: float
    n: int
    low: float
    high: float


def between_units(residuals: Sequence[float], units: Sequence[str]) -> float:
    sums: dict[str, float] = defaultdict(float)
    for residual, unit in zip(residuals, units, strict=True):
        sums[unit] += residual
    return sum(total**2 for total in sums.values())


def share(values: Sequence[float], units: Sequence[str], weights: Sequence[float] | None = None) -> Figure:
    """The mean of values from 0 to 1. Its interval is Wilson's, for the independent trials that are as informative."""
    weights = weights or [1.0] * len(values)
    total = sum(weights)
    p = sum(w * x for w, x in zip(weights, values, strict=True)) / total
    variance = between_units([w * (x - p) / total for w, x in zip(weights, values, strict=True)], units)
    n = min(len(values), p * (1 - p) / variance) if variance > 1e-18 else len(set(units))
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(max(0, p * (1 - p)) / n + (Z / (2 * n)) ** 2)
    low, high = (100 * end / (1 + Z**2 / n) for end in (centre - half, centre + half))
    return Figure(100 * p, len(values), max(0.0, low), min(100.0, high))  # rounding can carry an end past its limit


def difference(a: Sequence[bool], b: Sequence[bool], units: Sequence[str]) -> Figure:
    """How many points b is above a on the same questions. The interval is Agresti and Min's."""
    gains, n = [y - x for x, y in zip(a, b, strict=True)], len(a)
    centre = sum(gains) / (n + 2)  # half a question is added to each of the four outcomes
    half = Z * math.sqrt(between_units([gain - centre for gain in gains], units) + 1 + 2 * centre**2) / (n + 2)
    if (count := len(set(units))) < n:  # the variance is estimated from this many units, which may be few
        half *= student.ppf(0.975, count - 1) / Z * math.sqrt(count / (count - 1)) if count > 1 else math.inf
    return Figure(100 * sum(gains) / n, n, 100 * max(-1, centre - half), 100 * min(1, centre + half))


def mean(figures: Sequence[Figure]) -> Figure:
    """The plain mean of independent figures, whose errors add in squares."""
    value = sum(f.value for f in figures) / len(figures)
    below = math.hypot(*(f.value - f.low for f in figures)) / len(figures)
    above = math.hypot(*(f.high - f.value for f in figures)) / len(figures)
    return Figure(value, sum(f.n for f in figures), value - below, value + above)
