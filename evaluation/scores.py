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
    """Over the examples that have targets."""

    def recall(some: Sequence[int]) -> Figure:
        targets = [len(truths[i].relations) for i in some]
        found = [records[i]["triplets_found"] / count for i, count in zip(some, targets, strict=True)]
        return share(found, [units[i] for i in some], targets)._replace(n=sum(targets))

    records, units = [result.records[q.key] for q in questions], [q.unit for q in questions]
    for name in ("grounding", "grounding_swapped"):
        if scored := [record for record in records if name in record]:
            result.figures[name] = share([record[name] for record in scored], [record["unit"] for record in scored])
    result.figures["grounding_fixed"] = share(fixed_grounding(truths), units)
    result.figures["triplet_recall"] = recall(range(len(questions)))
    for kind in sorted({kind for q in questions for kind in q.subsets}):
        result.subsets[f"{kind} triplet_recall"] = recall([i for i, q in enumerate(questions) if kind in q.subsets])
