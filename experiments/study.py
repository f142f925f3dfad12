"""The runs of ablate.py: each is scored as it trains, and stopped once it has learned or has had all its steps."""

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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.files import ROOT, replacing, write_json
from common.latest import KEPT
from common.machine import Machine
from common.records import json_lines
from config import PRESETS
from evaluation import benchmarks
from evaluation.answering import Answerer
from evaluation.predictions import judge
from evaluation.prompts import make_prompts
from runs import SavedModel
from toy import scenes

# Each mode has its learning rate tuned. A variant gives one of ReGuLaR's loss weights the paper's value.
REGULAR, PLAIN, SHORT_FIRST = "ReGuLaR", "plain fine-tuning", "plain fine-tuning, short trails first"
MODES = {
    REGULAR: "",
    "the paper's recipe": "--assign sample --lambda-rel 1 --lambda-attn 0.1",
    "no ReGFormer": "--lambda-rel 0 --lambda-attn 0",
    "text rationale": "--mode text",
    PLAIN: "--mode sft",
    SHORT_FIRST: "--mode sft",  # on seed 0, at the same rate; its first third has only the SHORT questions
}
VARIANTS = {"λ_rel = 1": "--lambda-rel 1", "λ_attn = 0.1": "--lambda-attn 0.1"}
SHORT = [scenes.kind_of(hops) for hops in (0, 1)]
TOY = PRESETS["toy"]
ALLOWANCE = 10, 3  # times the steps that ReGuLaR needs: for a baseline on seed 0, and on the other seeds
TUNING_SHARE = 0.3  # a baseline with latent steps is costly, so its rates are compared this far into their runs
EVERY = 100  # optimiser steps between scores
GOAL, LEARNED = 95, 99  # held-out accuracy: the one that runs race to, and the one at which they stop
TRIED_T = (1, 2, 4, 6, 8, 10, 13, 16)
NEW_TOKENS = 160  # the text baseline takes about 100 for the longest trail

Curve = dict[int, float]  # held-out accuracy by optimiser step


class Trial(NamedTuple):
    name: str  # of a mode or a variant
    rate: float
    seed: int
    steps: int  # the length of its schedule


def steps_to_goal(curve: Curve) -> float:
    return next((step for step, accuracy in curve.items() if accuracy >= GOAL), math.inf)


def is_over(curve: Curve, steps: int, to_beat: float) -> bool:
    """A run ends when it has learned, has had its steps, or can no longer reach the goal before step `to_beat`."""
    last_two, next_step = list(curve.values())[-2:], max(curve, default=0) + EVERY
    has_learned = len(last_two) == 2 and min(last_two) >= LEARNED
    return has_learned or next_step > steps or to_beat < next_step <= steps_to_goal(curve)


def rank(curve: Curve) -> tuple[float, float]:
    """Sooner at the goal is better. Of two that are level, the better is the one whose last scores are higher."""
    return steps_to_goal(curve), -statistics.fmean(list(curve.values())[-3:])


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


def train_flags(folder: Path, seed: int, steps: int) -> list[object]:
    """However long a run is, its learning rate rises for as many steps as in the toy preset."""
    flags = ["--preset", "toy", "--workers", 0, "--cache-images", "--eval-every", 0, "--seed", seed, "--out", folder]
    flags += ["--steps", steps, "--warmup", min(1, TOY["warmup"] * TOY["steps"] / steps)]
    return [*flags, "--resume"] if (folder / "run.json").exists() else flags


class Study:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self.folder, self.machine = folder, machine
        self.machine_flags = ["--device", machine.device, "--dtype", machine.dtype]
        self.scoring = threading.Lock()  # transformers cannot load two models at once

    def inputs(self, seed: int) -> Path:
        return self.folder / f"inputs-{seed}" / "toy-inputs"

    def prepare(self, seed: int) -> None:
        """A seed's scenes and pretrained backbone, which all its runs share."""
        inputs = self.inputs(seed)
        output_of(Path(f"{inputs.parent}.log"), "train.py", *train_flags(inputs.parent, seed, 1), *self.machine_flags)
        if not (inputs / "short.jsonl").exists():
            scenes.write_test(inputs / "test" / "examples.jsonl", seed)
            short = [record for record in json_lines(inputs / "examples.jsonl") if record["kind"] in SHORT]
            with replacing(inputs / "short.jsonl") as file:
                file.writelines(json.dumps(record) + "\n" for record in short)

    def folder_of(self, trial: Trial) -> Path:
        name = re.sub(r"[^a-z0-9.]+", "-", trial.name.lower().replace("λ", "lambda"))
        return self.folder / f"{name}-lr-{trial.rate:g}-seed-{trial.seed}"

    def answer(self, model: Path, examples: Path, T: int | None = None) -> list[tuple[str, bool, int]]:
        """Each question's kind, verdict and generated tokens. It is eval.py's path, without its seconds of start-up."""
        with self.scoring:
            saved = SavedModel(str(model), self.machine)
            longest = NEW_TOKENS if saved.config.mode == "text" else 3
            answerer = Answerer(saved, batch_size=256, max_new_tokens=longest, T=T, probe=False)
            questions = benchmarks.read("examples", examples, images=False)
            replies = answerer.replies(make_prompts(questions, answerer.prompter, answerer.T))
            pairs = zip(questions, replies, strict=True)
            return [(q.subsets[0], judge(q, reply.text)["right"], reply.new_tokens) for q, reply in pairs]

    def learn(self, trial: Trial, to_beat: float = math.inf) -> Curve:
        """Train, or go on training, and score the model every EVERY steps."""
        folder, inputs = self.folder_of(trial), self.inputs(trial.seed)
        saved, log = folder / "curve.json", Path(f"{folder}.log")
        curve: Curve = dict(json.loads(saved.read_bytes())) if saved.exists() else {}
        if is_over(curve, trial.steps, to_beat):
            return curve

        model, before = inputs / "model", steps_on_short_trails(trial)
        flags = ["--lr", trial.rate, *self.machine_flags, *(MODES | VARIANTS)[trial.name].split()]
        if before:
            first = Path(f"{folder}-short")
            data = "--model", model, "--data", inputs / "short.jsonl"
            output_of(log, "train.py", *train_flags(first, trial.seed, before), *data, *flags)
            model = first
        flags += ["--model", model, "--data", inputs / "examples.jsonl", "--keep-every", EVERY]
        with started(log, "train.py", *train_flags(folder, trial.seed, trial.steps - before), *flags) as process:
            while not is_over(curve, trial.steps, to_beat):
                step = max(curve, default=before) + EVERY
                kept = self.kept(trial, step)
                while process.poll() is None and not kept.exists():
                    time.sleep(0.2)
                if not kept.exists():
                    raise failure(log)
                curve[step] = 100 * statistics.fmean(
                    right for _, right, _ in self.answer(kept, kept / "held_out.jsonl")
                )
                write_json(saved, list(curve.items()))
                shutil.rmtree(self.kept(trial, step - EVERY), ignore_errors=True)
        return curve

    def kept(self, trial: Trial, step: int) -> Path:
        return self.folder_of(trial) / KEPT / f"step-{step - steps_on_short_trails(trial)}"

    def allowance(self, regular: Trial) -> int:
        """A baseline's steps, on the seed of this run of ReGuLaR."""
        needed = min(steps_to_goal(self.learn(regular)), regular.steps)
        return int(needed) * ALLOWANCE[regular.seed > 0]

    def tune(self, name: str, steps: int) -> dict[float, Curve]:
        """On seed 0, double or halve the learning rate until the best has a worse one on each side. Best first."""
        tried: dict[float, Curve] = {}
        rate, is_costly = TOY["lr"], name != REGULAR and "--mode" not in MODES[name]
        last_step = round(TUNING_SHARE * steps) if is_costly else steps
        while True:
            to_beat = min([last_step, *map(steps_to_goal, tried.values())])
            curve = self.learn(Trial(name, rate, 0, steps), to_beat)
            tried[rate] = {step: accuracy for step, accuracy in curve.items() if step <= last_step}
            ranked = sorted(tried, key=lambda rate: rank(tried[rate]))
            untried = [rate for rate in (ranked[0] / 2, 2 * ranked[0]) if rate not in tried]
            if not untried:
                return {rate: tried[rate] for rate in ranked}
            rate = untried[0]

    def score(self, trial: Trial) -> dict[str, Any]:
        """A run's curve, and its last model's figures on new scenes: by T and kind, and under each intervention."""
        curve, folder = self.learn(trial), self.folder_of(trial)
        model, test = self.kept(trial, max(curve)), self.inputs(trial.seed) / "test" / "examples.jsonl"
        if not (folder / "scores.json").exists():
            config = SavedModel(str(model)).config
            by_T = {T: by_kind(self.answer(model, test, T)) for T in (TRIED_T if config.latent_steps else [0])}
            scores = {"by_T": by_T, "T": config.latent_steps}
            if config.latent_steps:
                flags = ["--checkpoint", model, "--intervene", "all", "--out", folder / "predictions", "--json"]
                flags += self.machine_flags
                printed = output_of(folder / "eval.log", "eval.py", *flags, "--batch-size", 256, "--max-new-tokens", 3)
                scores["interventions"] = {row["intervene"]: row for row in json.loads(printed)["conditions"]}
            write_json(folder / "scores.json", scores)
        return {"trial": trial, "curve": curve} | json.loads((folder / "scores.json").read_bytes())


def steps_on_short_trails(trial: Trial) -> int:
    return trial.steps // (3 * EVERY) * EVERY if trial.name == SHORT_FIRST else 0


def by_kind(answers: list[tuple[str, bool, int]]) -> dict[str, dict[str, float]]:
    """For each kind of question, the accuracy and the mean number of generated tokens."""
    figures = {}
    for kind in {kind for kind, *_ in answers}:
        right, tokens = zip(*(answer[1:] for answer in answers if answer[0] == kind), strict=True)
        figures[kind] = {"accuracy": 100 * statistics.fmean(right), "tokens": statistics.fmean(tokens)}
    return figures
