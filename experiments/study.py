"""The runs of ablate.py: each is scored as it trains, and stopped once it has learned or has stopped improving."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import ROOT, write_json
from common.latest import KEPT
from common.records import json_lines
from evaluation import benchmarks
from evaluation.answering import Answerer
from evaluation.predictions import judge
from evaluation.prompts import make_prompts
from runs import SavedModel
from toy import scenes

# Each mode has its learning rate tuned. A variant changes one setting of ReGuLaR, and takes its rate.
MODES = {
    "no ReGFormer": "--lambda-rel 0 --lambda-attn 0",
    "text rationale": "--mode text",
    "plain fine-tuning": "--mode sft",
    "the paper's recipe": "--assign sample --no-vary-latent-steps",
    "ReGuLaR": "",
}
VARIANTS = {"λ_rel = 1": "--lambda-rel 1", "λ_attn = 1": "--lambda-attn 1"}
INTERVENED = ("ReGuLaR", "the paper's recipe", "no ReGFormer")
OTHER_T = (1, 2, 8, 16)
FIRST_RATE = 7.5e-4
EVERY = 100  # optimiser steps between scores
GOAL, LEARNED = 95, 99  # held-out accuracy: the one that runs race to, and the one at which they stop
PATIENCE = 2000  # optimiser steps without gaining a point
NEW_TOKENS = 48  # enough for the text baseline's three facts

Curve = list[float]  # held-out accuracy after EVERY, 2 EVERY, ... optimiser steps


def steps_to_goal(curve: Curve) -> float:
    return next((EVERY * (i + 1) for i, accuracy in enumerate(curve) if accuracy >= GOAL), math.inf)


def ending(curve: Curve, limit: float) -> str | None:
    """Why a run with this curve is over, if it is."""
    earlier, recent = curve[: -PATIENCE // EVERY], curve[-PATIENCE // EVERY :]
    if len(curve) > 1 and min(curve[-2:]) >= LEARNED:
        return "learned"
    if earlier and max(recent) < max(earlier) + 1:
        return "stopped improving"
    return "out of steps" if EVERY * (len(curve) + 1) > limit else None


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


def train_flags(folder: Path) -> list[object]:
    resume = ["--resume"] if (folder / "run.json").exists() else []
    return ["--preset", "toy", "--workers", 0, "--out", folder, *resume]


class Study:
    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = folder, steps
        self.scoring = threading.Lock()  # transformers cannot load two models at once

    def prepare(self, seed: int) -> None:
        """A seed's scenes and pretrained backbone, which all its runs share."""
        folder = self.folder / f"inputs-{seed}"
        output_of(Path(f"{folder}.log"), "train.py", *train_flags(folder), "--seed", seed, "--steps", 1)
        scenes.write_test(self.folder / f"test-{seed}" / "examples.jsonl", seed)

    def folder_of(self, name: str, rate: float, seed: int) -> Path:
        words = [flag.lstrip("-") for flag in (MODES | VARIANTS)[name].split()]
        return self.folder / "-".join([*words, f"lr-{rate:g}-seed-{seed}"])

    def accuracy(self, model: Path) -> float:
        """On the run's held-out examples, as eval.py would give it, but without its seconds of starting up."""
        with self.scoring:
            answerer = Answerer(SavedModel(str(model)), batch_size=256, max_new_tokens=NEW_TOKENS)
            questions = benchmarks.read("examples", model / "held_out.jsonl", images=False)
            replies = answerer.replies(make_prompts(questions, answerer.prompter, answerer.T))
            right = [judge(question, reply.text)["right"] for question, reply in zip(questions, replies, strict=True)]
        return 100 * sum(right) / len(right)

    def learn(self, name: str, rate: float, seed: int, to_beat: float = math.inf) -> Curve:
        """Train, or go on training. A run that has not reached the goal in `to_beat` steps is given up."""
        folder, inputs = self.folder_of(name, rate, seed), self.folder / f"inputs-{seed}" / "toy-inputs"
        saved, log = folder / "curve.json", Path(f"{folder}.log")
        curve: Curve = json.loads(saved.read_bytes()) if saved.exists() else []

        def is_over() -> bool:
            is_ahead = steps_to_goal(curve) < to_beat
            return ending(curve, self.steps if is_ahead else min(self.steps, to_beat)) is not None

        if is_over():
            return curve
        flags = [*train_flags(folder), "--model", inputs / "model", "--data", inputs / "examples.jsonl", "--seed", seed]
        flags += ["--lr", rate, "--steps", self.steps, "--keep-every", EVERY, "--eval-every", 0]
        with started(log, "train.py", *flags, *(MODES | VARIANTS)[name].split()) as process:
            while not is_over():
                model = folder / KEPT / f"step-{EVERY * (len(curve) + 1)}"
                while process.poll() is None and not model.exists():
                    time.sleep(0.2)
                if not model.exists():
                    raise failure(log)
                curve.append(self.accuracy(model))
                write_json(saved, curve)
                shutil.rmtree(folder / KEPT / f"step-{EVERY * (len(curve) - 1)}", ignore_errors=True)
        return curve

    def tune(self, name: str) -> dict[float, Curve]:
        """On seed 0, double or halve the learning rate until the best has a worse one on each side. Best first."""
        tried: dict[float, Curve] = {}
        rate = FIRST_RATE
        while True:
            tried[rate] = self.learn(name, rate, 0, min(map(steps_to_goal, tried.values()), default=math.inf))
            ranked = sorted(tried, key=lambda rate: rank(tried[rate]))
            untried = [rate for rate in (2 * ranked[0], ranked[0] / 2) if rate not in tried]
            if not untried:
                return {rate: tried[rate] for rate in ranked}
            rate = untried[0]

    def score(self, name: str, rate: float, seed: int) -> dict[str, Any]:
        """A run's curve, and eval.py's figures on new scenes for its last model, by condition such as "4 swap"."""
        curve, folder = self.learn(name, rate, seed), self.folder_of(name, rate, seed)
        if not (folder / "scores.json").exists():
            calls: list[list[object]] = [[]]
            if name in INTERVENED:
                calls = [["--intervene", "all"], ["--latent-steps", *OTHER_T]]
            flags: list[object] = ["--checkpoint", folder / KEPT / f"step-{EVERY * len(curve)}", "--json"]
            flags += ["--data", self.folder / f"test-{seed}" / "examples.jsonl", "--out", folder / "predictions"]
            flags += ["--batch-size", 200, "--max-new-tokens", NEW_TOKENS]
            printed = [json.loads(output_of(folder / "eval.log", "eval.py", *flags, *call)) for call in calls]
            rows = [row for result in printed for row in result.get("conditions", [result])]
            write_json(folder / "scores.json", {f"{row['latent_steps']} {row['intervene']}": row for row in rows})
        spent = list(itertools.accumulate(record["cpu_seconds"] for record in json_lines(folder / "metrics.jsonl")))
        return {
            "rate": rate,
            "curve": curve,
            "cpu_seconds": spent[EVERY - 1 :: EVERY][: len(curve)],
            "ending": ending(curve, self.steps),
            "conditions": json.loads((folder / "scores.json").read_bytes()),
        }


def rank(curve: Curve) -> tuple[float, float]:
    """Sooner at the goal is better; of runs that never reach it, the one that came nearer."""
    return steps_to_goal(curve), -min(GOAL, max(curve))
