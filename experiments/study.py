"""The runs of ablate.py, and their table and chart.

Each run is scored as it trains, and is stopped once it has learned the task or has had all its steps.
"""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from common.console import UserError
from common.files import ROOT, replacing, write_json
from common.machine import Machine
from common.records import json_lines
from config import PRESETS
from evaluation import benchmarks
from evaluation.answerer import Answerer
from evaluation.scores import judge
from runs import SavedModel
from saving.identity import KEPT
from toy import scenes
from toy.scenes import HOPS, kind_of


class Recipe(NamedTuple):
    flags: str  # for train.py, on top of the toy preset
    rates: tuple[float, ...]  # learning rates; if there are several, the one that is best on seed 0 is used
    short_share: float = 0  # of its steps, the first ones, in which it sees only the SHORT questions


# The toy preset varies T, orders the targets and reweights the losses. These flags undo each. Every run here also gives
# the answer loss the paper's weight of 1.
FIXED_T, SAMPLED, PAPERS_WEIGHTS = "--latent-steps 10", "--assign sample", "--lambda-rel 1 --lambda-attn 0.1"
RECIPES = {
    "ReGuLaR": Recipe(f"{FIXED_T} {SAMPLED} {PAPERS_WEIGHTS}", rates=(2.5e-4, 5e-4)),
    "ReGuLaR without ReGFormer": Recipe(f"{FIXED_T} {SAMPLED} --lambda-rel 0 --lambda-attn 0", rates=(2.5e-4, 5e-4)),
    "ordered targets alone": Recipe(f"{FIXED_T} {PAPERS_WEIGHTS}", rates=(5e-4,)),
    "ordered targets, reweighted losses": Recipe(FIXED_T, rates=(5e-4,)),
    "text rationale": Recipe("--mode text", rates=(4e-3,)),
    # Among long trails, plain fine-tuning often fails to learn even the short ones.
    "plain fine-tuning": Recipe("--mode sft", rates=(5e-4, 1e-3), short_share=0.25),
}
SHORT = kind_of(0), kind_of(1)
NEW_SCENES = {"validation": 100, "test": 400}  # for scoring a run as it trains, and at its end
WARMUP = 70  # optimiser steps in which the learning rate rises, however long the run is
EVERY = 100  # optimiser steps between scores
GOAL, LEARNED = 95, 98  # validation accuracy: the one that runs race to, and the one at which they stop
NEW_TOKENS = 100  # the text rationale takes about 65 for the longest trail

Curve = dict[int, float]  # validation accuracy by optimiser step


class Trial(NamedTuple):
    name: str  # of its recipe
    rate: float
    seed: int


class Stage(NamedTuple):
    """One call of train.py."""

    folder: Path
    data: Path
    before: int  # the trial's steps in earlier stages
    steps: int

    def kept(self, step: int) -> Path:
        """The model after this many of the trial's steps."""
        return self.folder / KEPT / f"step-{step - self.before}"


def steps_to_goal(curve: Curve) -> float:
    return next((step for step, accuracy in curve.items() if accuracy >= GOAL), math.inf)


def is_over(curve: Curve, steps: int) -> bool:
    last_two = list(curve.values())[-2:]
    has_learned = len(last_two) == 2 and min(last_two) >= LEARNED
    return has_learned or max(curve, default=0) + EVERY > steps


def rank(curve: Curve) -> tuple[float, float]:
    """Sooner at the goal is better. Of two that are level, the better is the one whose last scores are higher."""
    return steps_to_goal(curve), -statistics.fmean(list(curve.values())[-3:])


def best_rates(curves: dict[Trial, Curve]) -> list[Trial]:
    """Each recipe's best trial."""
    ranked = sorted(curves, key=lambda trial: rank(curves[trial]))
    return [next(trial for trial in ranked if trial.name == name) for name in RECIPES]


@contextmanager
def started(log: Path, script: str, *flags: object) -> Iterator[subprocess.Popen[str]]:
    """One of our scripts on one core. On the way out it gets SIGTERM, at which train.py saves."""
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True, env=one_core) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def failure(log: Path) -> UserError:
    return UserError(f"{log}: this command failed:\n{log.read_text()[-1500:]}")


def output_of(log: Path, script: str, *flags: object) -> str:
    with started(log, script, *flags) as process:
        output = process.communicate()[0]
    if process.returncode:
        raise failure(log)
    return output


class Study:
    def __init__(self, folder: Path, steps: int, machine: Machine) -> None:
        self.folder, self.steps, self.machine = folder, steps, machine
        self.machine_flags = ["--device", machine.device, "--dtype", machine.dtype]
        self.scoring = threading.Lock()  # transformers cannot load two models at once

    def train_flags(self, folder: Path, seed: int, steps: int) -> list[object]:
        flags = ["--preset", "toy", "--seed", seed, "--out", folder, *self.machine_flags]
        flags += ["--workers", 0, "--cache-images", "--held-out", 0, "--eval-every", 0]
        flags += ["--steps", steps, "--warmup", min(1, WARMUP / steps), "--lambda-ans", 1]
        return [*flags, "--resume"] if (folder / "run.json").exists() else flags

    def inputs(self, seed: int) -> Path:
        return self.folder / f"inputs-{seed}" / "toy-inputs"

    def prepare(self, seed: int) -> None:
        """A seed's scenes and pretrained backbone, which all its runs share. A run of one step makes them."""
        inputs = self.inputs(seed)
        if (inputs / "short.jsonl").exists():
            return
        output_of(Path(f"{inputs.parent}.log"), "train.py", *self.train_flags(inputs.parent, seed, steps=1))
        for use, count in NEW_SCENES.items():
            scenes.write_examples(inputs / use / "examples.jsonl", f"{use} {seed}", count)
        short = [record for record in json_lines(inputs / "examples.jsonl") if record["kind"] in SHORT]
        with replacing(inputs / "short.jsonl") as file:
            file.writelines(json.dumps(record) + "\n" for record in short)

    def folder_of(self, trial: Trial) -> Path:
        name = re.sub(r"\W+", "-", trial.name.lower())
        return self.folder / f"{name}-lr-{trial.rate:g}-seed-{trial.seed}"

    def stages(self, trial: Trial) -> list[Stage]:
        folder, inputs = self.folder_of(trial), self.inputs(trial.seed)
        short = int(RECIPES[trial.name].short_share * self.steps) // EVERY * EVERY
        first = Stage(folder / "short-trails", inputs / "short.jsonl", before=0, steps=short)
        second = Stage(folder / "all-trails", inputs / "examples.jsonl", before=short, steps=self.steps - short)
        return [first, second] if short else [second]

    def answer(self, model: Path, examples: Path) -> list[tuple[str, bool, int]]:
        """Each question's kind, verdict and generated tokens. It is eval.py's path, without its seconds of start-up."""
        with self.scoring:
            saved = SavedModel(str(model), self.machine)
            longest = NEW_TOKENS if saved.config.mode == "text" else 3
            answerer = Answerer(saved, batch_size=256, max_new_tokens=longest, probe=False)
            questions = benchmarks.read("examples", examples, images=False)
            pairs = zip(questions, answerer.replies(questions), strict=True)
            return [(q.subsets[0], judge(q, reply.text)["right"], reply.new_tokens) for q, reply in pairs]

    def learn(self, trial: Trial) -> Curve:
        """Train, or go on training, and score the model every EVERY steps."""
        folder, inputs = self.folder_of(trial), self.inputs(trial.seed)
        folder.mkdir(exist_ok=True)
        saved, log, model = folder / "curve.json", folder / "train.log", inputs / "model"
        curve: Curve = dict(json.loads(saved.read_bytes())) if saved.exists() else {}
        for stage in self.stages(trial):
            end = stage.before + stage.steps
            flags = [*self.train_flags(stage.folder, trial.seed, stage.steps), *RECIPES[trial.name].flags.split()]
            flags += ["--lr", trial.rate, "--model", model, "--data", stage.data, "--keep-every", EVERY]
            model = stage.kept(end)  # the next stage starts from it
            if is_over(curve, end):
                continue
            with started(log, "train.py", *flags) as process:
                while not is_over(curve, end):
                    step = max(curve, default=0) + EVERY
                    while process.poll() is None and not stage.kept(step).exists():
                        time.sleep(0.2)
                    if not stage.kept(step).exists():
                        raise failure(log)
                    answers = self.answer(stage.kept(step), inputs / "validation" / "examples.jsonl")
                    curve[step] = 100 * statistics.fmean(right for _, right, _ in answers)
                    write_json(saved, list(curve.items()))
                    shutil.rmtree(stage.kept(step - EVERY), ignore_errors=True)
        return curve

    def score(self, trial: Trial) -> dict[str, Any]:
        """A run's curve, and its last model's figures on the test scenes."""
        curve, folder = self.learn(trial), self.folder_of(trial)
        model, test = self.stages(trial)[-1].kept(max(curve)), self.inputs(trial.seed) / "test" / "examples.jsonl"
        if not (folder / "scores.json").exists():
            answers = self.answer(model, test)
            by_hops = [[answer for answer in answers if answer[0] == kind_of(hops)] for hops in HOPS]
            scores: dict[str, Any] = {
                "accuracy": 100 * statistics.fmean(right for _, right, _ in answers),
                "by_hops": [100 * statistics.fmean(right for _, right, _ in some) for some in by_hops],
                "tokens": statistics.fmean(tokens for _, _, tokens in by_hops[-1]),
            }
            if SavedModel(str(model)).config.latent_steps:
                flags = ["--checkpoint", model, "--data", test, "--intervene", "swap", "--out", folder / "predictions"]
                flags += ["--batch-size", 256, "--max-new-tokens", 3, "--json", *self.machine_flags]
                scores["swap"] = json.loads(output_of(folder / "eval.log", "eval.py", *flags))["accuracy"]
            write_json(folder / "scores.json", scores)
        return {"trial": trial, "curve": curve} | json.loads((folder / "scores.json").read_bytes())


# The report. A few seeds make too wide an interval to be of use, so the table shows each one.

Seed = dict[str, Any]  # Study.score of one run
Results = dict[str, list[Seed]]  # by recipe
TABLED_HOPS = 1, 4, 8
# The recipes in the chart. Each is labelled where it first reaches this accuracy, so many points to the right and up.
LABELS = {
    "ReGuLaR": (60, (12, 0)),
    "ReGuLaR without ReGFormer": (70, (14, 0)),
    "ordered targets, reweighted losses": (95, (8, 22)),
    "text rationale": (95, (1, 32)),
    "plain fine-tuning": (63, (16, -6)),
}


def each(values: Iterable[float]) -> str:
    return ", ".join("never" if value == math.inf else f"{value:.0f}" for value in values)


def thousands(steps: float) -> float:
    """Of examples."""
    return steps * PRESETS["toy"]["batch_size"] / 1000


def markdown(header: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def tables(results: Results, on_seed_0: dict[Trial, Curve]) -> str:
    def result(name: str, seeds: list[Seed]) -> list[str]:
        return [
            name,
            f"{seeds[0]['trial'].rate:g}",
            each(thousands(steps_to_goal(seed["curve"])) for seed in seeds),
            each(seed["accuracy"] for seed in seeds),
            *(each(seed["by_hops"][hops] for seed in seeds) for hops in TABLED_HOPS),
            each(seed["swap"] for seed in seeds if "swap" in seed),
            each(seed["tokens"] for seed in seeds),
        ]

    def one_run(trial: Trial, curve: Curve) -> list[str]:
        return [trial.name, f"{trial.rate:g}", each([thousands(steps_to_goal(curve))]), each([curve[max(curve)]])]

    learning = "Rate", f"Thousands of examples to {GOAL}%"
    testing = "Accuracy", *map(kind_of, TABLED_HOPS), "Under `swap`", f"Tokens for {kind_of(max(HOPS))}"
    first = markdown(["", *learning, *testing], (result(name, seeds) for name, seeds in results.items()))
    second = markdown(["Every run on seed 0", *learning, "Last score"], (one_run(*run) for run in on_seed_0.items()))
    return f"{first}\n\n{second}\n"


def best_shortcut(seeds: Iterable[int]) -> list[float]:
    """For each length of trail, the accuracy of the best shortcut on these seeds' test scenes."""
    chances = defaultdict(list)
    for seed in seeds:
        for scene in scenes.fair_scenes(f"test {seed}", NEW_SCENES["test"]):
            for start in scene.colors:
                for name, chance in scenes.shortcuts(scene, start).items():
                    chances[len(scene.trail(start)) - 1, name].append(chance)
    return [100 * max(statistics.fmean(chances[hops, name]) for name in scenes.LIMITS) for hops in HOPS]


def mean_curve(seeds: list[Seed]) -> Curve:
    """A run that stopped early, because it had learned, keeps its last score."""
    curves = [seed["curve"] for seed in seeds]
    steps = max(curves, key=len)
    return {step: statistics.fmean(curve[min(step, max(curve))] for curve in curves) for step in steps}


def draw_chart(results: Results, path: Path) -> None:
    """Accuracy against examples seen, and by the trail's length. Each line is the mean of the seeds."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    learning, by_hops = figure.subplots(1, 2, sharey=True, width_ratios=[6, 5])
    have_learned = []  # their lines by hops lie on top of each other, so their labels are stacked

    for number, (name, (height, offset)) in enumerate(LABELS.items()):
        color, seeds = f"C{number}", results[name]
        curve = mean_curve(seeds)
        examples = [thousands(step) for step in curve]
        learning.plot(examples, list(curve.values()), color=color, linewidth=2)
        step = next((step for step in curve if curve[step] >= height), max(curve))
        label(learning, name, (thousands(step), curve[step]), offset, color)

        accuracy = [statistics.fmean(seed["by_hops"][hops] for seed in seeds) for hops in HOPS]
        by_hops.plot(HOPS, accuracy, color=color, linewidth=2)
        if accuracy[-1] >= 90:
            have_learned.append(name)
            label(by_hops, name, (max(HOPS), 95), (-4, -12 * len(have_learned)), color)
        else:
            label(by_hops, name, (max(HOPS), accuracy[-1]), (-4, 34), color)

    by_hops.fill_between(HOPS, best_shortcut(seed["trial"].seed for seed in results["ReGuLaR"]), color="0.9")
    by_hops.text(0.2, 33, "within reach of the best shortcut", color="0.35")
    by_hops.set(title="Accuracy at the end", xlabel="hops in the trail", xlim=(0, max(HOPS)), ylim=(30, 109))
    learning.set(title="Accuracy while learning", xlabel="thousands of examples seen", ylabel="% right", xlim=0)
    for axes in (learning, by_hops):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def label(axes: Any, name: str, point: tuple[float, float], offset: tuple[int, int], color: str) -> None:
    """A line's name, this many points away from it."""
    side = "left" if offset[0] > 0 else "right"
    axes.annotate(name, point, offset, textcoords="offset points", color=color, weight="bold", ha=side, va="center")
