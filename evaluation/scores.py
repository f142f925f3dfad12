"""From replies to figures, each with its count and its 95% interval.

Shapes: T latent steps, n visual tokens, K targets of one example; an axis of 2 is subject, object.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import t as student

from common.console import UserError
from common.records import Row, json_records
from corpus.examples import Example
from corpus.images import Grid, Size
from data import box_tokens
from evaluation.answerer import Question
from evaluation.benchmarks import Benchmark, answer_key_note
from evaluation.matching import same_answer
from evaluation.replies import read_choice, read_phrase, read_yes_no

# Means with intervals, in percent. Questions are not all independent: HR-Bench asks each one in four orders, and our
# own examples share photos. Those that belong together carry the same `unit`, and the variance is taken between units.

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


def mean_figure(figures: Sequence[Figure]) -> Figure:
    """The plain mean of independent figures, whose errors add in squares."""
    value = sum(f.value for f in figures) / len(figures)
    below = math.hypot(*(f.value - f.low for f in figures)) / len(figures)
    above = math.hypot(*(f.high - f.value for f in figures)) / len(figures)
    return Figure(value, sum(f.n for f in figures), value - below, value + above)


# Judging replies, as they come or from a file

Record = dict[str, Any]


def judge(question: Question, prediction: str) -> Record:
    """The line for one reply. `read` is what it was taken to say, and None if it is unreadable."""
    answer = question.answer
    if question.options:
        read, answer = read_choice(prediction, question.options), read_choice(answer, question.options) or answer
    elif question.yes_no:
        read = read_yes_no(prediction)
    else:
        read = read_phrase(prediction, answer)
    right = read is not None and same_answer(read, answer)
    names = {"id": question.id} | ({"part": question.part} if question.part else {})
    verdict = {"prediction": prediction, "read": read, "answer": question.answer, "right": right}
    unit_is_photo = bool(question.named_unit and question.images)
    return names | verdict | {"unit": question.unit, "unit_is_photo": unit_is_photo}


def key_of(row: Row) -> str:
    return f"{row.text('part')}/{row.text('id')}" if row.get("part") else row.text("id")


class Saved(NamedTuple):
    records: dict[str, Record]  # by key, judged afresh
    ids: dict[str, list[str]]  # those that are missing, repeated and unknown


def read_saved(path: Path, questions: Sequence[Question]) -> Saved:
    """Anyone's replies; a line needs `id` and `prediction`. An id with two different replies is unreadable."""
    known, parts = {q.key: q for q in questions}, {q.part for q in questions}
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in json_records(path):
        if not isinstance(row["prediction"], str | None):
            raise UserError(f'{row.where}: "prediction" must be the reply as text, not {row["prediction"]!r:.60}')
        if "part" not in row and len(parts) > 1:
            raise UserError(f'{row.where}: needs "part", one of {sorted(parts)}, since they use the same ids')
        row.setdefault("part", min(parts))
        rows[key_of(row)].append(row)
    records = {}
    for key in known.keys() & rows.keys():
        replies = {row["prediction"] or "" for row in rows[key]}
        records[key] = judge(known[key], replies.pop() if len(replies) == 1 else "")
        records[key]["cut_short"] = rows[key][0].get("cut_short") is True
        records[key]["visual_tokens"] = rows[key][0].get("visual_tokens")
    if not records:
        raise UserError(f"{path}: holds no reply to any of these questions, whose ids are like {questions[0].id!r}")
    ids = {
        "missing": [key for key in known if key not in rows],
        "repeated": [key for key in rows if len(rows[key]) > 1],
        "unknown": [key for key in rows if key not in known],
    }
    return Saved(records, ids)


def read_judged(path: Path) -> dict[str, Record]:
    """A file that eval.py wrote, with its verdicts as they stand."""
    records: dict[str, Record] = {}
    for row in json_records(path):
        if not isinstance(row.get("right"), bool):
            raise UserError(f'{row.where}: "right" is not true or false; give --benchmark or --data to judge it')
        if records.setdefault(key_of(row), row) is not row:
            raise UserError(f"{row.where}: the id {row['id']!r} is repeated")
    return records


def compare(a: Mapping[str, Record], b: Mapping[str, Record]) -> Figure:
    """The points by which b is above a, on the questions that both answered."""
    shared = [key for key in a if key in b]
    if not shared:
        raise UserError("the two files have no id in common")
    for key in shared:
        if a[key].get("answer") != b[key].get("answer"):
            raise UserError(f"the two files are of different questions: they disagree on the right answer to {key!r}")
    units = [str(a[key].get("unit", key)) for key in shared]
    return difference([a[key]["right"] for key in shared], [b[key]["right"] for key in shared], units)


# Whether the latent steps looked at what the question is about

LATTICE = 128  # points a side at which `fixed_grounding` compares images whose grids differ


class Truth(NamedTuple):
    """One example's targets."""

    inside: np.ndarray  # (K, 2, n) whether a token's patch overlaps the role's box
    relations: list[str]  # (K,)
    first_grid: Grid


def truth_of(example: Example | None, sizes: Sequence[Size], grids: Sequence[Grid]) -> Truth:
    assert example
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


# A benchmark's figures

GROUNDING = ("grounding", "grounding_exchanged", "grounding_swapped", "grounding_fixed", "triplet_recall")


@dataclass
class Score:
    figures: dict[str, Figure]  # the paper's first, as `accuracy`
    subsets: dict[str, Figure]
    full_size: int  # questions in a run that is not partial
    records: Mapping[str, Record]
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def partial(self) -> bool:
        return self.figures["accuracy"].n != self.full_size

    @property
    def unreadable(self) -> int:
        return sum(record["read"] is None for record in self.records.values())


def count_units(records: Mapping[str, Record]) -> int:
    """The groups of questions that are independent of each other; for examples, the photos."""
    return len({str(record.get("unit", key)) for key, record in records.items()})


def count_cut_short(records: Mapping[str, Record]) -> int:
    return sum(record.get("cut_short") is True for record in records.values())


def numbers_in_order(name: str) -> str:
    """A key for sorting, under which "2 hops" comes before "10 hops"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def score(benchmark: Benchmark, questions: Sequence[Question], records: Mapping[str, Record]) -> Score:
    """Over those of the questions that have a record."""

    def accuracy(some: Sequence[Question], weights: Sequence[float] | None = None) -> Figure:
        return share([records[q.key]["right"] for q in some], [q.unit for q in some], weights)

    answered = [q for q in questions if q.key in records]
    figures = {"accuracy": accuracy(answered)}
    if benchmark.task_mean:
        sizes = Counter(q.subsets[0] for q in answered)
        figures[benchmark.task_mean] = accuracy(answered, [1 / sizes[q.subsets[0]] for q in answered])

    groups: dict[str, dict[str, list[Question]]] = defaultdict(lambda: defaultdict(list))
    for question in questions:
        for name, group in question.groups.items():
            groups[name][group].append(question)
    for name in sorted(groups):
        if complete := [group for group in groups[name].values() if all(q.key in records for q in group)]:
            right = [all(records[q.key]["right"] for q in group) for group in complete]
            figures[name] = share(right, [group[0].unit for group in complete])

    names = sorted({name for q in answered for name in q.subsets}, key=numbers_in_order)
    subsets = {name: accuracy([q for q in answered if name in q.subsets]) for name in names}
    notes = answer_key_note({question.key: question.answer for question in questions})
    return Score(figures, subsets, benchmark.size or questions[0].full_size or len(questions), records, notes)


def add_grounding(result: Score, questions: Sequence[Question], truths: Sequence[Truth]) -> None:
    """Over the examples that have targets, and over each kind of them."""

    def figures(some: Sequence[int]) -> dict[str, Figure]:
        found, names = {}, ["grounding", "grounding_swapped"]
        boxes = (truths[i].inside.max(0) for i in some)  # (2, n): all the subjects' boxes, and all the objects'
        if any((subjects != objects).any() for subjects, objects in boxes):  # or exchanging them would change nothing
            names.insert(1, "grounding_exchanged")
        for name in names:
            if scored := [i for i in some if name in records[i]]:
                found[name] = share([records[i][name] for i in scored], [units[i] for i in scored])
        if all("triplets_found" in records[i] for i in some):
            targets = [len(truths[i].relations) for i in some]
            recalled = [records[i]["triplets_found"] / count for i, count in zip(some, targets, strict=True)]
            found["triplet_recall"] = share(recalled, [units[i] for i in some], targets)._replace(n=sum(targets))
        return found

    records, units = [result.records[q.key] for q in questions], [q.unit for q in questions]
    found = figures(range(len(questions))) | {"grounding_fixed": share(fixed_grounding(truths), units)}
    result.figures |= {name: found[name] for name in GROUNDING if name in found}
    for kind in sorted({kind for q in questions for kind in q.subsets}, key=numbers_in_order):
        of_kind = figures([i for i, q in enumerate(questions) if kind in q.subsets])
        result.subsets |= {f"{kind} {name}": figure for name, figure in of_kind.items()}
