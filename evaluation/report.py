"""Scores as text for people and as JSON for programs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.benchmarks import BENCHMARKS, PAPER
from evaluation.scores import GROUNDING, Figure, Score, compare, mean_figure

TRAINED_ON = "examples are NOT HELD OUT, since the model was trained on their photos"


class Case(NamedTuple):
    """What one row of a table is about."""

    checkpoint: str
    latent_steps: int
    intervene: str


Results = Mapping[Case | None, Mapping[str, Score]]  # by case (None for saved replies), then by benchmark


def mean_of(scores: Mapping[str, Score]) -> Figure | None:
    if any(score.partial for score in scores.values()):
        return None
    return mean_figure([score.figures["accuracy"] for score in scores.values()])


def flat(figures: Mapping[str, Figure]) -> dict[str, Any]:
    return {name: round(f.value, 4) for name, f in figures.items()} | {
        "counts": {name: f.n for name, f in figures.items()},
        "intervals": {name: [round(f.low, 4), round(f.high, 4)] for name, f in figures.items()},
    }


def figures_of(score: Score, first: Score) -> dict[str, Figure]:
    """With several cases, each later one is also set against the first."""
    return score.figures | ({} if score is first else {"difference": compare(first.records, score.records)})


def as_json(results: Results) -> dict[str, Any]:
    def one(name: str, score: Score) -> dict[str, Any]:
        absent = dict.fromkeys(GROUNDING if name == "examples" else ())
        counts = {"partial": score.partial, "unreadable": score.unreadable, "cut_short": score.cut_short}
        counts["units"] = score.units
        figures = {"benchmark": name, "accuracy": None} | absent | flat(figures_of(score, first[name]))
        return figures | counts | {"subsets": flat(score.subsets)} | score.notes

    first, rows = next(iter(results.values())), []
    for case, scores in results.items():
        each = {name: one(name, score) for name, score in scores.items()}
        mean = mean_of(scores)
        together = {"benchmarks": each} | (flat({"mean": mean}) if mean else {"mean": None})
        rows.append((case._asdict() if case else {}) | (together if len(each) > 1 else each.popitem()[1]))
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
        elif value is None:
            lines.append("it is not known which photos the model was trained on, so some may not be held out")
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


def labels(results: Results) -> list[list[str]]:
    """A header and a label for each row. The models are named only if there are several."""
    cases = [case for case in results if case]
    rows = [["model", "T", "intervene"], *([str(part) for part in case] for case in cases)]
    return rows if len({case.checkpoint for case in cases}) > 1 else [row[1:] for row in rows]


def table(results: Results, header: Sequence[str], cells: Iterable[Sequence[str]]) -> str:
    return aligned([[*label, *row] for label, row in zip(labels(results), [header, *cells], strict=True) if row])


def side_by_side(name: str, results: Results) -> str:
    """Accuracy and its paired difference from the first row, then each kind's accuracy, then the steps' grounding."""
    scores = [by_benchmark[name] for by_benchmark in results.values()]
    first, cases = scores[0], [case for case in results if case]
    changes = [None, *(compare(first.records, score.records) for score in scores[1:])]
    cells = (
        [show(score.figures["accuracy"]), show(change, "+") if change else "", str(score.unreadable)]
        for score, change in zip(scores, changes, strict=True)
    )
    parts = [f"{heading(name, first)}\n{table(results, ['accuracy', 'against the first row', 'unreadable'], cells)}"]
    if len(kinds := [subset for subset in first.subsets if not subset.endswith(GROUNDING)]) > 1:
        parts.append(table(results, kinds, ([f"{s.subsets[kind].value:3.0f}" for kind in kinds] for s in scores)))
    if probed := [figure for figure in GROUNDING if any(figure in score.figures for score in scores)]:
        cells = ([f"{s.figures[f].value:3.0f}" if f in s.figures else "" for f in probed] for s in scores)
        parts.append(table(results, probed, (row if any(row) else [] for row in cells)))

    lines, models = [], {case.checkpoint: i for i, case in reversed(list(enumerate(cases)))}  # each one's first row
    for model, i in sorted(models.items(), key=lambda item: item[1]):
        if change := changes[i]:
            lines.append(verdict(model, cases[0].checkpoint, change, first.units, name == "examples"))
        notes = note_lines({key: note for key, note in scores[i].notes.items() if key != "predictions"})
        lines += [f"{model}: {note}" if len(models) > 1 else note for note in notes]
    lines.append(f"predictions: a file for each row, in {Path(first.notes['predictions']).parent}")
    return "\n\n".join([*parts, "\n".join(lines)])


def verdict(model: str, first: str, change: Figure, units: int, are_photos: bool) -> str:
    evidence = f"{units:,} {'photo' if are_photos else 'independent question'}{'s' * (units != 1)}"
    points = f"{abs(change.value):.1f} points {'below' if change.value < 0 else 'above'} {first}, on {evidence}"
    if change.low <= 0 <= change.high:
        return f"{model} is {points}. The interval includes zero, so this shows no difference."
    return f"{model} is {points}. The interval excludes zero."


def papers_row(results: Results) -> str:
    def cell(name: str, score: Score) -> str:
        text = f"{score.figures['accuracy'].value:.2f}"
        if name in ("vstar", "hrbench"):  # the paper gives their two parts as well
            first_two = list(score.subsets.values())[:2]
            text += f" ({', '.join(f'{figure.value:.2f}' for figure in first_two)})"
        return f"{text} partial" if score.partial else text

    def row(scores: Mapping[str, Score]) -> list[str]:
        mean = mean_of(scores)
        return [*map(cell, scores, scores.values()), show(mean) if mean else "none: partial"]

    first = next(iter(results.values()))
    mean = "Mean" if set(first) == set(PAPER) else f"Mean of these {len(first)}, not the paper's"
    return table(results, [*(BENCHMARKS[name].title for name in first), mean], map(row, results.values()))


def as_text(results: Results) -> str:
    first = next(iter(results.values()))
    parts = [side_by_side(name, results) if len(results) > 1 else in_full(name, first[name]) for name in first]
    return "\n\n".join([*parts, papers_row(results)] if len(first) > 1 else parts)
