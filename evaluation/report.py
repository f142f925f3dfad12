"""Scores as text for people and as JSON for programs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluation import intervals
from evaluation.benchmarks import BENCHMARKS
from evaluation.intervals import Figure
from evaluation.interventions import Condition
from evaluation.predictions import compare
from evaluation.scores import Score

Results = Mapping[Condition | None, Mapping[str, Score]]  # by condition (None for saved replies), then by benchmark
TRAINED_ON = "examples are NOT HELD OUT, since the model was trained on their photos"
GROUNDING = ("grounding", "grounding_swapped", "grounding_fixed", "triplet_recall")


def mean_of(scores: Mapping[str, Score]) -> Figure | None:
    if any(score.partial for score in scores.values()):
        return None
    return intervals.mean([score.figures["accuracy"] for score in scores.values()])


def flat(figures: Mapping[str, Figure]) -> dict[str, Any]:
    return {name: round(f.value, 4) for name, f in figures.items()} | {
        "counts": {name: f.n for name, f in figures.items()},
        "intervals": {name: [round(f.low, 4), round(f.high, 4)] for name, f in figures.items()},
    }


def figures_of(score: Score, first: Score) -> dict[str, Figure]:
    """With several conditions, each later one is also set against the first."""
    return score.figures | ({} if score is first else {"difference": compare(first.records, score.records)})


def as_json(results: Results) -> dict[str, Any]:
    def one(name: str, score: Score) -> dict[str, Any]:
        absent = dict.fromkeys(GROUNDING if name == "examples" else ())
        counts = {"partial": score.partial, "unreadable": score.unreadable, "cut_short": score.cut_short}
        figures = {"benchmark": name, "accuracy": None} | absent | flat(figures_of(score, first[name]))
        return figures | counts | {"subsets": flat(score.subsets)} | score.notes

    first, rows = next(iter(results.values())), []
    for condition, scores in results.items():
        each = {name: one(name, score) for name, score in scores.items()}
        mean = mean_of(scores)
        together = {"benchmarks": each} | (flat({"mean": mean}) if mean else {"mean": None})
        rows.append((condition._asdict() if condition else {}) | (together if len(each) > 1 else each.popitem()[1]))
    return rows[0] if len(rows) == 1 else {"conditions": rows}


def show(figure: Figure, sign: str = "") -> str:
    return f"{figure.value:{sign}.2f} [{figure.low:{sign}.1f}, {figure.high:{sign}.1f}]"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def heading(name: str, score: Score) -> str:
    n = score.figures["accuracy"].n
    count = f"PARTIAL, {n:,} of {score.full_size:,}" if score.partial else f"{n:,}"
    return f"{BENCHMARKS[name].title}: {count} questions"


def note_lines(notes: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, value in notes.items():
        if isinstance(value, str):
            lines.append(f"{key}: {value}")
        elif value:
            shown = [*value[:5], "..."] if len(value) > 5 else value
            what = TRAINED_ON if key == "trained_on" else f"{key} ids"
            lines.append(f"{len(value):,} {what}: {', '.join(shown)}")
    return lines


def in_full(name: str, score: Score) -> str:
    figures = [*score.figures.items(), *((f"  {subset}", f) for subset, f in score.subsets.items())]
    lines = [heading(name, score), aligned([(label, show(f), f"n = {f.n:,}") for label, f in figures])]
    lines.append(f"{score.unreadable:,} unreadable, {score.cut_short:,} cut short")
    return "\n".join([*lines, *note_lines(score.notes)])


def by_condition(name: str, results: Results) -> str:
    first = next(iter(results.values()))[name]
    probed = ["triplet_recall"] if "triplet_recall" in first.figures else []
    rows = [["T", "intervene", "accuracy", "against the first row", "unreadable", *probed]]
    for condition, scores in results.items():
        assert condition
        score = scores[name]
        change = "" if score is first else show(compare(first.records, score.records), "+")
        recall = [show(score.figures[label]) if label in score.figures else "" for label in probed]
        cells = *condition, show(score.figures["accuracy"]), change, score.unreadable, *recall
        rows.append(list(map(str, cells)))
    notes = first.notes | {"predictions": f"a file for each row, in {Path(first.notes['predictions']).parent}"}
    return "\n".join([heading(name, first), aligned(rows), *by_subset(name, results), *note_lines(notes)])


def by_subset(name: str, results: Results) -> list[str]:
    """Accuracy alone, with a row for each condition and a column for each kind of question."""
    subsets = [subset for subset in next(iter(results.values()))[name].subsets if not subset.endswith("triplet_recall")]
    rows = [["T", "intervene", *subsets]]
    for condition, scores in results.items():
        assert condition
        rows.append([*map(str, condition), *(f"{scores[name].subsets[subset].value:3.0f}" for subset in subsets)])
    return ["", aligned(rows), ""] if len(subsets) > 1 else []


def papers_row(results: Results) -> str:
    def cell(name: str, score: Score) -> str:
        text = f"{score.figures['accuracy'].value:.2f}"
        if name in ("vstar", "hrbench"):  # the paper gives their two parts as well
            first_two = list(score.subsets.values())[:2]
            text += f" ({', '.join(f'{figure.value:.2f}' for figure in first_two)})"
        return f"{text} partial" if score.partial else text

    rows = [["T", "intervene", *(BENCHMARKS[name].title for name in next(iter(results.values()))), "Mean"]]
    for condition, scores in results.items():
        assert condition
        mean = mean_of(scores)
        rows.append(
            [*map(str, condition), *map(cell, scores, scores.values()), show(mean) if mean else "none: partial"]
        )
    return aligned(rows)


def as_text(results: Results) -> str:
    first = next(iter(results.values()))
    parts = [by_condition(name, results) if len(results) > 1 else in_full(name, first[name]) for name in first]
    return "\n\n".join([*parts, papers_row(results)] if len(first) > 1 else parts)
