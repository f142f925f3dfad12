"""ablate.py's tables and its picture. A few seeds make too wide an interval to be of use, so each one is shown."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from evaluation.interventions import INTERVENTIONS
from experiments.study import GOAL, MODES, TOY, TRIED_T, Curve, steps_to_goal
from toy.scenes import LONGER_HOPS, SHAPES, TRAINED_HOPS, kind_of

Seed = dict[str, Any]  # Study.score of one run
Results = dict[str, list[Seed]]  # by mode or variant
HOPS = (*TRAINED_HOPS, *LONGER_HOPS)


def figure_of(seed: Seed, hops: Sequence[int], T: int | None = None, what: str = "accuracy") -> float:
    """The mean over trails of these lengths. Unless T is given, it is the one that the run trained at."""
    kinds = seed["by_T"][str(seed["T"] if T is None else T)]
    return statistics.fmean(kinds[kind_of(length)][what] for length in hops)


def each(values: Iterable[float]) -> str:
    return ", ".join("never" if value == math.inf else f"{value:.0f}" for value in values)


def thousands(steps: float) -> float:
    """Of examples."""
    return steps * TOY["batch_size"] / 1000


def markdown(header: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def write_tables(results: Results, tuned: Mapping[str, Mapping[float, Curve]], path: Path) -> None:
    def learning(name: str, seeds: list[Seed]) -> list[str]:
        needed = each(thousands(steps_to_goal(seed["curve"])) for seed in seeds)
        seen = each(thousands(max(seed["curve"])) for seed in seeds)
        tokens = each(figure_of(seed, TRAINED_HOPS[-1:], what="tokens") for seed in seeds)
        return [name, f"{seeds[0]['trial'].rate:g}", needed, seen, str(seeds[0]["T"]), tokens]

    def by_hops(name: str, seeds: list[Seed]) -> list[str]:
        return [name, *(each(figure_of(seed, [length]) for seed in seeds) for length in (0, 1, 2, 4, 8, *LONGER_HOPS))]

    def intervened(name: str, seeds: list[Seed]) -> list[str]:
        cells = [each(seed["interventions"][how]["accuracy"] for seed in seeds) for how in INTERVENTIONS]
        recalls = [seed["interventions"]["none"]["triplet_recall"] for seed in seeds]
        return [name, *cells, "" if None in recalls else each(recalls)]

    def trial(rate: float, curve: Curve) -> str:
        missed = f"{curve[max(curve)]:.0f}% after {thousands(max(curve)):.0f}"
        return f"{rate:g}: {each([thousands(steps_to_goal(curve))]) if max(curve.values()) >= GOAL else missed}"

    goal, runs = f"Thousands of examples to {GOAL}%", results.items()
    tables = [
        markdown(["", "Rate", goal, "Seen", "T", "Tokens for 8 hops"], (learning(*run) for run in runs)),
        markdown(["Accuracy", *map(kind_of, (0, 1, 2, 4, 8, *LONGER_HOPS))], (by_hops(*run) for run in runs)),
        markdown(["", *INTERVENTIONS, "triplet_recall"], (intervened(n, s) for n, s in runs if s[0]["T"])),
        markdown(
            ["Tuning", f"{goal}, by rate"],
            ([name, "; ".join(trial(*run) for run in sorted(tried.items()))] for name, tried in tuned.items()),
        ),
    ]
    path.write_text("\n\n".join(tables) + "\n", encoding="utf-8")


def draw_picture(results: Results, path: Path) -> None:
    """Accuracy by the trail's length, and by T. A line is the mean of the seeds, and its band is their range."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    by_hops, by_T = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])

    def draw(axes: Any, xs: Sequence[int], ys: list[list[float]], **style: Any) -> None:
        axes.plot(xs, list(map(statistics.fmean, ys)), marker="o", markersize=4, **style)
        axes.fill_between(xs, list(map(min, ys)), list(map(max, ys)), color=style["color"], alpha=0.12, linewidth=0)

    for number, name in enumerate(MODES):
        seeds, T = results[name], results[name][0]["T"]
        style = {"color": f"C{number}", "linestyle": "-" if T else "--", "zorder": 9 - number}
        label = f"{name} (T = {T})" if T else name
        draw(by_hops, HOPS, [[figure_of(seed, [length]) for seed in seeds] for length in HOPS], label=label, **style)
        if T:
            draw(by_T, TRIED_T, [[figure_of(seed, TRAINED_HOPS[1:], t) for seed in seeds] for t in TRIED_T], **style)
    by_hops.axvspan(max(TRAINED_HOPS) + 1, max(HOPS) + 1, color="0.93", zorder=0)
    by_hops.text(statistics.fmean(LONGER_HOPS), 4, "never trained on", ha="center")
    by_hops.set(
        xlabel="hops in the trail", ylabel="accuracy, %", xticks=HOPS, xlim=(-0.4, max(HOPS) + 1), ylim=(0, 103)
    )
    by_T.set(xlabel="latent steps T when answering, on trails of 1 to 8 hops", xticks=TRIED_T)
    for axes in (by_hops, by_T):
        axes.axhline(100 / len(SHAPES), color="black", linewidth=0.7, linestyle=":")
    by_T.text(max(TRIED_T), 100 / len(SHAPES) - 5, "guessing", ha="right")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
