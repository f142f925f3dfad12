"""ablate.py's tables and learning curves. A few seeds make too wide an interval to be of use, so each one is shown."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from config import PRESETS
from evaluation.interventions import INTERVENTIONS
from experiments.study import EVERY, GOAL, INTERVENED, MODES, OTHER_T, Curve, steps_to_goal
from toy.scenes import KINDS

Seed = dict[str, Any]  # Study.score of one run
Results = dict[str, list[Seed]]  # by mode or variant
BATCH = PRESETS["toy"]["batch_size"]


def figure_of(seed: Seed, kinds: Sequence[str], condition: str = "", suffix: str = "") -> float:
    """Over the questions of these kinds. The first condition is the run's own T, with no intervention."""
    subsets = seed["conditions"][condition or next(iter(seed["conditions"]))]["subsets"]
    names = [kind + suffix for kind in kinds]
    return statistics.fmean([subsets[name] for name in names], [subsets["counts"][name] for name in names])


def each(values: Iterable[float]) -> str:
    return ", ".join("never" if value == math.inf else f"{value:.0f}" for value in values)


def examples_to_goal(curve: Curve) -> float:
    return steps_to_goal(curve) * BATCH / 1000


def seconds_to_goal(seed: Seed) -> float:
    steps = steps_to_goal(seed["curve"])
    return steps if steps == math.inf else seed["cpu_seconds"][int(steps) // EVERY - 1]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def write_tables(results: Results, tuned: Mapping[str, Mapping[float, Curve]], path: Path) -> None:
    def scores(name: str, kinds: Sequence[str] = KINDS, condition: str = "", suffix: str = "") -> str:
        return each(figure_of(seed, kinds, condition, suffix) for seed in results[name])

    def learning(name: str) -> list[str]:
        seeds = results[name]
        examples, seconds = each(examples_to_goal(s["curve"]) for s in seeds), each(map(seconds_to_goal, seeds))
        endings = ", ".join(seed["ending"] for seed in seeds)
        return [name, f"{seeds[0]['rate']:g}", examples, seconds, each(seed["curve"][-1] for seed in seeds), endings]

    def by_kind(name: str) -> list[str]:
        has_probe = "crowded triplet_recall" in next(iter(results[name][0]["conditions"].values()))["subsets"]
        recall = scores(name, suffix=" triplet_recall") if has_probe else ""
        return [name, *(scores(name, [kind]) for kind in (*KINDS, "crowded")), recall]

    def trial(rate: float, curve: Curve) -> str:
        missed = f"{max(curve):.0f}% by {len(curve) * EVERY * BATCH / 1000:.0f}"
        return f"{rate:g}: {each([examples_to_goal(curve)]) if max(curve) >= GOAL else missed}"

    names = [*reversed(MODES), *(name for name in results if name not in MODES)]
    conditions = [
        *(f"{T} none" for T in sorted((4, *OTHER_T))),
        *(f"4 {how}" for how in INTERVENTIONS if how != "none"),
    ]
    goal = f"Thousands of examples to {GOAL}%"
    tables = [
        markdown(["", "Rate", goal, "CPU seconds", "Last accuracy", "Ended"], map(learning, names)),
        markdown(["Accuracy", *KINDS, "crowded", "triplet_recall"], map(by_kind, names)),
        markdown(
            ["T, intervention", *INTERVENED], ([c, *(scores(n, KINDS, c) for n in INTERVENED)] for c in conditions)
        ),
        markdown(
            ["Tuning", f"{goal}, by rate"],
            ([name, "; ".join(trial(*run) for run in sorted(tuned[name].items()))] for name in reversed(MODES)),
        ),
    ]
    path.write_text("\n\n".join(tables) + "\n", encoding="utf-8")


def draw_curves(results: Results, path: Path) -> None:
    """A column for each mode and a line for each seed, with ReGuLaR's in grey behind the others."""
    figure = Figure(figsize=(3 * len(MODES), 6), layout="constrained")
    columns = figure.subplots(2, len(MODES), sharex="row", sharey=True).T
    for number, (name, (by_examples, by_time)) in enumerate(zip(reversed(MODES), columns, strict=True)):
        for seeds, color in ((results["ReGuLaR"], "0.8"), (results[name], f"C{number}")):
            for seed in seeds:
                examples = [(i + 1) * EVERY * BATCH / 1000 for i in range(len(seed["curve"]))]
                by_examples.plot(examples, seed["curve"], color=color, linewidth=1.2)
                by_time.plot(seed["cpu_seconds"], seed["curve"], color=color, linewidth=1.2)
        by_examples.set(title=name, xlabel="thousands of examples seen", ylim=(0, 102))
        by_time.set(xlabel="CPU seconds of training")
        for axes in (by_examples, by_time):
            axes.axhline(GOAL, color="black", linewidth=0.5, linestyle=":")
    figure.supylabel("held-out accuracy, %")
    figure.savefig(path, dpi=80)
