"""Scores as text for people and as JSON for programs."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.benchmarks import BENCHMARKS, PAPER
from evaluation.scores import GROUNDING, Figure, Record, Score, compare, count_cut_short, count_units, mean_figure

TRAINED_ON = "questions are NOT HELD OUT, since the model was trained on their photos"

# The paper's main table. Each benchmark has its accuracy, and two of them also have that of their two parts.
PARTS = {"vstar": ("direct_attributes", "relative_position"), "hrbench": ("4k", "8k")}
REPORTED = {
    "Qwen2.5-VL-7B": [(76.44, 79.13, 72.37), (64.88, 68.00, 61.75), (70.33,), (57.02,), (65.31,), (57.04,)],
    "ReGuLaR": [(83.25, 85.22, 80.26), (66.19, 70.50, 61.88), (73.67,), (61.81,), (70.22,), (66.08,)],
}  # in the order of PAPER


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


def image_sizes(first: Score, score: Score) -> dict[str, Any]:
    """Whether a later case saw its images as the first did, which its `difference` depends on."""
    return {
        "other_limits": score.notes["visual_token_limits"] != first.notes["visual_token_limits"],
        "other_resolution": doubts(first.records, score.records)["other_resolution"],
    }


def as_json(results: Results) -> dict[str, Any]:
    def one(name: str, score: Score) -> dict[str, Any]:
        absent = dict.fromkeys(GROUNDING if name == "examples" else ())
        counts = {"partial": score.partial, "unreadable": score.unreadable}
        counts |= {"cut_short": count_cut_short(score.records), "units": count_units(score.records)}
        figures = {"benchmark": name, "accuracy": None} | absent | flat(figures_of(score, first[name]))
        sizes = {} if score is first[name] else image_sizes(first[name], score)
        return figures | counts | {"subsets": flat(score.subsets)} | score.notes | sizes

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


def trained_photos_line(found: int, of: int, complete: bool) -> str:
    count = f"{found:,}" if complete else f"at least {found:,}" if found else "an unknown number"
    return f"the run was trained on {count} of these {of:,} photos"


def note_lines(notes: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, value in notes.items():
        if isinstance(value, str):
            lines.append(f"{key}: {value}")
        elif value is None:
            lines.append("the model's record of its training photos has gaps, so some of these may not be held out")
        elif key == "trained_photos":
            lines.append(trained_photos_line(**value))
        elif key == "visual_token_limits":
            lines.append(f"visual tokens an image: {' to '.join(f'{limit:,}' for limit in dict.fromkeys(value))}")
        elif value:
            shown = [*value[:5], "..."] if len(value) > 5 else value
            what = TRAINED_ON if key == "trained_on" else f"{key} ids"
            lines.append(f"{len(value):,} {what}: {', '.join(shown)}")
    return lines


def in_full(name: str, score: Score) -> str:
    figures = [*score.figures.items(), *((f"  {subset}", f) for subset, f in score.subsets.items())]
    lines = [heading(name, score), aligned([(label, show(f), f"n = {f.n:,}") for label, f in figures])]
    cut_short = count_cut_short(score.records)
    lines.append(f"on {evidence(score.records)}; {score.unreadable:,} unreadable, {cut_short:,} cut short")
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
    header = ["accuracy", "against the first row", "unreadable", "cut short"]
    cells = (
        [show(s.figures["accuracy"]), show(c, "+") if c else "", str(s.unreadable), str(count_cut_short(s.records))]
        for s, c in zip(scores, changes, strict=True)
    )
    parts = [f"{heading(name, first)}\n{table(results, header, cells)}"]
    if len(kinds := [subset for subset in first.subsets if not subset.endswith(GROUNDING)]) > 1:
        parts.append(table(results, kinds, ([f"{s.subsets[kind].value:3.0f}" for kind in kinds] for s in scores)))
    if probed := [figure for figure in GROUNDING if any(figure in score.figures for score in scores)]:
        cells = ([f"{s.figures[f].value:3.0f}" if f in s.figures else "" for f in probed] for s in scores)
        parts.append(table(results, probed, (row if any(row) else [] for row in cells)))

    lines, models = [], {case.checkpoint: i for i, case in reversed(list(enumerate(cases)))}  # each one's first row
    for model, i in sorted(models.items(), key=lambda item: item[1]):
        if i:
            lines.append(verdict(cases[0].checkpoint, first.records, model, scores[i].records))
        notes = note_lines({key: note for key, note in scores[i].notes.items() if key != "predictions"})
        lines += [f"{model}: {note}" if len(models) > 1 else note for note in notes]
    lines.append(f"predictions: a file for each row, in {Path(first.notes['predictions']).parent}")
    return "\n\n".join([*parts, "\n".join(lines)])


def evidence(records: Mapping[str, Record]) -> str:
    """What an interval rests on, such as "3 photos"."""
    units = count_units(records)
    plural = "s" * (units != 1)
    if all(record.get("unit_is_photo") for record in records.values()):
        return f"{units:,} photo{plural}"
    if units == len(records):
        return f"{units:,} independent question{plural}"
    return f"{units:,} independent group{plural} of questions"


def doubts(a: Mapping[str, Record], b: Mapping[str, Record]) -> dict[str, Any]:
    """What may explain a difference between two sets of replies to the same questions, other than the models."""
    seen = [(a[key].get("visual_tokens"), b[key].get("visual_tokens")) for key in a]
    other_resolution = sum(None not in pair and pair[0] != pair[1] for pair in seen)
    return {"cut_short": [count_cut_short(a), count_cut_short(b)], "other_resolution": other_resolution}


def verdict(name_a: str, a: Mapping[str, Record], name_b: str, b: Mapping[str, Record]) -> str:
    """On two sets of replies to the same questions."""
    change, found = compare(a, b), doubts(a, b)
    points = f"{abs(change.value):.1f} points {'below' if change.value < 0 else 'above'} {name_a}"
    interval = "includes zero, so this shows no difference" if change.low <= 0 <= change.high else "excludes zero"
    lines = [f"{name_b} is {points}, on {evidence(a)}. The interval {interval}."]
    for name, count in zip((name_a, name_b), found["cut_short"], strict=True):
        if count:
            lines.append(f"  But {count:,} of the replies of {name} were CUT SHORT; raise --max-new-tokens.")
    if count := found["other_resolution"]:
        lines.append(f"  But for {count:,} of the questions, the two got DIFFERENT NUMBERS of visual tokens.")
    return "\n".join(lines)


def papers_table(results: Results) -> str:
    """Our rows in the form of the paper's main table, and under them two of its own."""

    def cell(accuracy: float, *parts: float | None) -> str:
        shown = ", ".join("none" if part is None else f"{part:.2f}" for part in parts)
        return f"{accuracy:.2f} ({shown})" if parts else f"{accuracy:.2f}"

    def our_cell(name: str, score: Score) -> str:
        parts = [score.subsets[part].value if part in score.subsets else None for part in PARTS.get(name, ())]
        return cell(score.figures["accuracy"].value, *parts) + " partial" * score.partial

    names = list(next(iter(results.values())))
    of_what = "Mean" if set(names) == set(PAPER) else f"Mean of these {len(names)}, not the paper's"
    rows = [["model", "T", "intervene", *(BENCHMARKS[name].title for name in names), of_what]]
    for case, scores in results.items():
        mean = mean_of(scores)
        cells = [our_cell(name, scores[name]) for name in names]
        rows.append([*map(str, case or ()), *cells, show(mean) if mean else "none: partial"])
    for model, row in REPORTED.items():
        theirs = [row[PAPER.index(name)] for name in names]
        their_mean = statistics.fmean(figures[0] for figures in theirs)
        rows.append([f"{model}, as reported", "", "", *(cell(*figures) for figures in theirs), cell(their_mean)])
    return f"{aligned(rows)}\nThe last two rows are what the paper reports. They were not measured here."


def as_text(results: Results) -> str:
    first = next(iter(results.values()))
    parts = [side_by_side(name, results) if len(results) > 1 else in_full(name, first[name]) for name in first]
    return "\n\n".join([*parts, papers_table(results)] if len(first) > 1 else parts)
