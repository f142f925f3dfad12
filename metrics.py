"""Judged replies to figures, each with its count and interval."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks import Benchmark, Question
from grounding import Truth, fixed_grounding
from intervals import Figure, share
from predictions import Record


@dataclass
class Score:
    figures: dict[str, Figure]  # the paper's first, as `accuracy`
    subsets: dict[str, Figure]
    whole: int  # questions in a run that is not partial
    records: Mapping[str, Record]
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def partial(self) -> bool:
        return self.figures["accuracy"].n != self.whole

    @property
    def unreadable(self) -> int:
        return sum(record["read"] is None for record in self.records.values())

    @property
    def cut_short(self) -> int:
        return sum(record["cut_short"] for record in self.records.values())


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
        if whole := [group for group in groups[name].values() if all(q.key in records for q in group)]:
            right = [all(records[q.key]["right"] for q in group) for group in whole]
            figures[name] = share(right, [group[0].unit for group in whole])

    names = sorted({name for q in answered for name in q.subsets})
    subsets = {name: accuracy([q for q in answered if name in q.subsets]) for name in names}
    return Score(figures, subsets, benchmark.size or len(questions), records)


def score_grounding(truths: Sequence[Truth], records: Sequence[Record]) -> dict[str, Figure]:
    """Over the examples that have targets."""
    units, targets = [r["unit"] for r in records], [len(truth.relations) for truth in truths]
    figures = {"grounding": share([r["grounding"] for r in records], units)}
    if swapped := [r for r in records if "grounding_swapped" in r]:
        figures["grounding_swapped"] = share([r["grounding_swapped"] for r in swapped], [r["unit"] for r in swapped])
    figures["grounding_fixed"] = share(fixed_grounding(truths), units)
    found = [r["triplets_found"] / count for r, count in zip(records, targets, strict=True)]
    return figures | {"triplet_recall": share(found, units, targets)._replace(n=sum(targets))}
