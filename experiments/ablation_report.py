"""ablate.py's tables and picture. A figure is the mean over seeds, with the 95% interval of Student's t."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from scipy.stats import t as student

from evaluation.interventions import INTERVENTIONS
from toy.scenes import KINDS

Results = dict[str, list[dict[str, Any]]]  # for each variant, Study.score of each seed
Row = tuple[str, str, str]  # a label, the variant, and the condition ("" for the one it was trained with)
SETS = {"as in training": KINDS, "eight shapes": ("crowded",), "three hops": ("three-hop",)}
LEARNED = 0.02  # a held-out answer loss below this; the text baseline is at 0.1 while it still guesses


def weights(symbol: str, values: Sequence[float]) -> list[Row]:
    return [(f"{symbol} = {value}", f"{symbol} = {value}" if value != 1 else "ReGuLaR", "") for value in values]


ABLATIONS: dict[str, list[Row]] = {
    "Supervision": [(name, name, "") for name in ("plain fine-tuning", "text rationale", "no ReGFormer", "ReGuLaR")],
    "Steps at inference": [(f"T = {T}", "ReGuLaR", f"{T} none") for T in (1, 4, 8, 16)],
    "Relation loss": weights("λ_rel", (0.1, 0.5, 1, 2)),
    "Attention loss": weights("λ_attn", (0.01, 0.1, 0.5, 1)),
    "Assignment": [("sample", "ReGuLaR", ""), ("ordered", "ordered", ""), ("matched", "matched", "")],
}
INTERVENED = {"sample": "ReGuLaR", "ordered": "ordered", "matched": "matched", "no ReGFormer": "no ReGFormer"}


def finished(results: Results) -> dict[str, list[Row]]:
    return {title: rows for title, rows in ABLATIONS.items() if all(variant in results for _, variant, _ in rows)}


def values(results: Results, variant: str, condition: str, kinds: Sequence[str], suffix: str = "") -> list[float]:
    """For each seed, a figure over the questions of these kinds."""
    found = []
    for seed in results[variant]:
        subsets = seed["conditions"][condition or next(iter(seed["conditions"]))]["subsets"]
        names = [kind + suffix for kind in kinds]
        found.append(statistics.fmean([subsets[name] for name in names], [subsets["counts"][name] for name in names]))
    return found


def half_width(samples: Sequence[float]) -> float:
    return student.ppf(0.975, len(samples) - 1) * statistics.stdev(samples) / math.sqrt(len(samples))


def show(samples: Sequence[float]) -> str:
    return f"{statistics.fmean(samples):.1f} ± {half_width(samples):.1f}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def write_tables(results: Results, path: Path) -> None:
    def learned(variant: str) -> str:
        firsts = (
            next((str(n) for n, loss in s["losses"].items() if loss < LEARNED), "never") for s in results[variant]
        )
        return ", ".join(firsts)

    def figure(variant: str, name: str) -> str:
        return show([seed["conditions"]["4 none"][name] for seed in results[variant]])

    def recall(variant: str, kinds: Sequence[str]) -> str:
        return show(values(results, variant, "", kinds, " triplet_recall"))

    tables = []
    for title, rows in finished(results).items():
        cells = [
            [label, *(show(values(results, variant, condition, kinds)) for kinds in SETS.values())]
            + [f"{results[variant][0]['rate']:g}", learned(variant)]
            for label, variant, condition in rows
        ]
        tables.append(markdown([title, *SETS, "rate", f"step of a held-out loss under {LEARNED}"], cells))
    cells = [
        [how, *(show(values(results, v, f"4 {how}", KINDS)) for v in INTERVENED.values())] for how in INTERVENTIONS
    ]
    tables.append(markdown(["Intervention", *INTERVENED], cells))
    controls = ("grounding", "grounding_swapped", "grounding_fixed")
    cells = [
        [variant, recall(variant, KINDS), recall(variant, ["two-hop"]), *(figure(variant, name) for name in controls)]
        for variant in results
        if variant not in ("plain fine-tuning", "text rationale", "no ReGFormer")
    ]
    tables.append(markdown(["Probe", "triplet_recall", "on two hops", *(f"{name}, all" for name in controls)], cells))
    path.write_text("\n\n".join(tables) + "\n", encoding="utf-8")


def draw_ablations(results: Results, path: Path) -> None:
    panels = {
        title: (
            [label for label, *_ in rows],
            {name: [values(results, *row[1:], kinds) for row in rows] for name, kinds in SETS.items()},
        )
        for title, rows in finished(results).items()
    }
    panels["Interventions, on questions as in training"] = (
        list(INTERVENTIONS),
        {name: [values(results, v, f"4 {how}", KINDS) for how in INTERVENTIONS] for name, v in INTERVENED.items()},
    )
    figure = Figure(figsize=(2.4 * len(panels) + 1, 7.5), layout="constrained")
    figure.suptitle("Accuracy on the toy task: the mean over seeds with its 95% interval, and a cross for each seed")
    keys = {}
    for axes, (title, (labels, series)) in zip(figure.subplots(2, len(panels) // 2).flat, panels.items(), strict=True):
        for i, (name, points) in enumerate(series.items()):
            x = [place + 0.17 * (i - (len(series) - 1) / 2) for place in range(len(labels))]
            color = f"C{i}" if name in SETS else f"C{i + len(SETS)}"
            means, errors = list(map(statistics.fmean, points)), list(map(half_width, points))
            keys[name] = axes.errorbar(x, means, errors, fmt="o", color=color, elinewidth=0.7)
            axes.plot(x, points, "x", color=color, markersize=5)
        axes.set(title=title, ylim=(0, 104), ylabel="%", xticks=range(len(labels)), xticklabels=labels)
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys))
    figure.savefig(path, dpi=80)
