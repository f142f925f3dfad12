"""The paper's ablation on the toy task: train, score, and write a table and a chart. Run it again to go on.

Six recipes share each seed's backbone and scenes, and get the same number of steps. A run stops sooner only if it
has learned the task. A recipe with several learning rates tries each on seed 0, and takes the best to the other seeds.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils.logging import disable_progress_bar

from common.console import UserError, run_command
from common.files import code_digest, lock, write_json
from common.machine import choose_machine
from config import add_machine_flags, whole_number
from experiments.study import EVERY, RECIPES, Study, Trial, best_rates, draw_chart, tables

STUDIED_CODE = [
    f"{name}.py" for name in ("config", "data", "losses", "model", "regformer", "runs", "train", "variants")
]
STUDIED_CODE += [f"{folder}/*.py" for folder in ("backbones", "common", "corpus", "evaluation", "saving", "toy")]
STUDIED_CODE += ["training/*.py", "experiments/study.py"]


def claim(folder: Path, steps: int) -> None:
    """Runs and scores are taken up again only by the study and the code that made them."""
    plan, code = folder / "plan.json", code_digest(*STUDIED_CODE)
    if any(path.name != ".lock" for path in folder.iterdir()):
        earlier = json.loads(plan.read_bytes()) if plan.exists() else {}
        if "steps" not in earlier:
            raise UserError(f"{folder} holds other files; give another --out")
        if earlier["steps"] != steps:
            raise UserError(f"{folder} holds runs of --steps {earlier['steps']}; give that, or another --out")
        if earlier.get("code") != code:
            raise UserError(f"{folder} holds runs of other code, which has been edited since; give another --out")
    write_json(plan, {"steps": steps, "code": code})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("out/ablations"), help="the folder for runs and results")
    parser.add_argument("--seeds", type=whole_number(1), default=3, help="runs of each recipe")
    parser.add_argument("--steps", type=whole_number(EVERY), default=4000, help="optimiser steps a run, at most")
    parser.add_argument("--jobs", type=whole_number(1), default=2, help="runs at a time, on one core each")
    add_machine_flags(parser)
    args = parser.parse_args()
    study, seeds = Study(args.out, args.steps, choose_machine(args.device, args.dtype)), range(args.seeds)
    torch.set_num_threads(1)
    disable_progress_bar()  # one for each model that is scored

    def each(doing: str, job: Callable[[Any], Any], cases: Sequence[Any]) -> dict[Any, Any]:
        with ThreadPoolExecutor(args.jobs) as pool:
            return dict(zip(cases, tqdm(pool.map(job, cases), desc=doing, total=len(cases)), strict=True))

    with ExitStack() as held:
        lock(args.out / ".lock", held, wait=True)
        claim(args.out, args.steps)
        each("drawing scenes and pretraining", study.prepare, seeds)
        on_seed_0 = [Trial(name, rate, seed=0) for name, recipe in RECIPES.items() for rate in recipe.rates]
        curves = each("training on seed 0", study.learn, on_seed_0)
        trials = [trial._replace(seed=seed) for seed in seeds for trial in best_rates(curves)]
        scores = each("training on the other seeds, and scoring", study.score, trials)
        results = {name: [scores[trial] for trial in trials if trial.name == name] for name in RECIPES}
        (args.out / "ablations.md").write_text(report := tables(results, curves), encoding="utf-8")
        draw_chart(results, args.out / "ablations.png")
    print(f"{report}\nThe chart: {args.out / 'ablations.png'}")


if __name__ == "__main__":
    run_command(main)
