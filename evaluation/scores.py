"""Judged replies to figures, each with its count and interval."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluation.benchmarks import Benchmark, Question
from evaluation.grounding import Truth, fixed_grounding
from evaluation.intervals import Figure, share
from evaluation.predictions import Record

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
    def units(self) -> int:
        """The groups of questions that are independent of each other; for examples, the photos."""
        return len({record["unit"] for record in self.records.values()})

    @property
    def unreadable(self) -> int:
        return sum(record["read"] is None for record in self.records.values())

    @property
    def cut_short(self) -> int:
        return sum(record["cut_short"] for record in self.records.values())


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
    return Score(figures, subsets, benchmark.size or len(questions), records)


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
