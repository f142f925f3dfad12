"""The paper's ablations on the toy task: train, score, and write a table and a picture. Run it again to go on.

Each of the four modes first tries the same three learning rates on seed 0, and keeps the one with the lowest held-out
answer loss. The other variants change one setting of ReGuLaR. All are scored on new scenes, some harder than any in
training.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from common.errors import UserError, run_command
from common.files import code_digest, write_json
from common.records import json_lines
from config import PRESETS, whole_number
from experiments.ablation_report import INTERVENED, Results, draw_ablations, write_tables
from toy import scenes

STUDIED_CODE = [f"{name}.py" for name in ("config", "data", "losses", "model", "regformer", "runs", "train")]
STUDIED_CODE += [f"{folder}/*.py" for folder in ("backbones", "common", "evaluation", "toy", "training", "variants")]
RATES = [PRESETS["toy"]["lr"] * factor for factor in (1, 0.5, 2)]
MODES = {
    "ReGuLaR": "",
    "plain fine-tuning": "--mode sft",
    "text rationale": "--mode text",
    "no ReGFormer": "--lambda-rel 0 --lambda-attn 0",
}
VARIANTS = {
    **{how: f"--assign {how}" for how in ("ordered", "matched")},
    **{f"λ_rel = {weight}": f"--lambda-rel {weight}" for weight in (0.1, 0.5, 2)},
    **{f"λ_attn = {weight}": f"--lambda-attn {weight}" for weight in (0.01, 0.1, 0.5)},
}


def script(name: str, *flags: object) -> str:
    command = [sys.executable, str(Path(__file__).with_name(name)), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        raise UserError(f"{' '.join(command[1:])} failed:\n{done.stderr[-1500:]}")
    return done.stdout


def train(folder: Path, *flags: object) -> None:
    record = folder / "run.json"
    if not (record.exists() and json.loads(record.read_bytes())["finished"]):
        resume = ["--resume"] if record.exists() else []
        script("train.py", "--preset", "toy", "--workers", 0, "--out", folder, *flags, *resume)


class Study:
    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = folder, steps

    def prepare(self, seed: int) -> None:
        """A seed's scenes and pretrained backbone, which all its runs share."""
        train(self.folder / f"inputs-{seed}", "--seed", seed, "--steps", 1)
        scenes.write_test(self.folder / f"test-{seed}" / "examples.jsonl", seed)

    def run(self, name: str, rate: float, seed: int) -> Path:
        flags, inputs = (MODES | VARIANTS)[name].split(), self.folder / f"inputs-{seed}" / "toy-inputs"
        folder = self.folder / "-".join([*(flag.lstrip("-") for flag in flags), f"lr-{rate:g}-seed-{seed}"])
        data = "--model", inputs / "model", "--data", inputs / "examples.jsonl"
        train(folder, *data, "--seed", seed, "--lr", rate, "--steps", self.steps, *flags)
        return folder

    def held_out_losses(self, name: str, rate: float, seed: int) -> dict[int, float]:
        records = json_lines(self.run(name, rate, seed) / "metrics.jsonl")
        return {record["step"]: record["val_ans"] for record in records if "val_ans" in record}

    def score(self, name: str, rate: float, seed: int) -> dict[str, Any]:
        """eval.py's figures under each condition, such as "4 swap", with the rate and the held-out losses."""
        folder, test = self.run(name, rate, seed), self.folder / f"test-{seed}" / "examples.jsonl"
        if not (folder / "scores.json").exists():
            calls = [["--intervene", "all"] if name in INTERVENED.values() else []]
            if name == "ReGuLaR":
                calls.append(["--latent-steps", "1", "8", "16"])
            flags = "--checkpoint", folder, "--data", test, "--out", folder / "predictions", "--json"
            printed = [
                json.loads(script("eval.py", *flags, "--batch-size", 200, "--max-new-tokens", 48, *c)) for c in calls
            ]
            rows = [row for result in printed for row in result.get("conditions", [result])]
            write_json(folder / "scores.json", {f"{row['latent_steps']} {row['intervene']}": row for row in rows})
        scores = json.loads((folder / "scores.json").read_bytes())
        return {"rate": rate, "losses": self.held_out_losses(name, rate, seed), "conditions": scores}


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
    parser.add_argument("--seeds", type=whole_number(2), default=3, help="runs of each variant")
    parser.add_argument("--steps", type=whole_number(1), default=PRESETS["toy"]["steps"], help="of every run")
    parser.add_argument("--jobs", type=whole_number(1), default=2, help="runs at a time, on one core each")
    parser.add_argument("--no-weights", action="store_true", help="leave out the loss weights: 18 of the 44 runs")
    args = parser.parse_args()
    names = [name for name in MODES | VARIANTS if not (args.no_weights and name.startswith("λ"))]
    study, seeds = Study(args.out, args.steps), range(args.seeds)

    def each(doing: str, job: Callable[..., Any], cases: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], Any]:
        cases = list(cases)
        with ThreadPoolExecutor(args.jobs) as pool:
            results = tqdm(pool.map(lambda case: job(*case), cases), desc=doing, total=len(cases))
            return dict(zip(cases, results, strict=True))

    with FileLock(args.out / ".lock"):
        claim(args.out, args.steps)
        each("drawing scenes and pretraining", study.prepare, ((seed,) for seed in seeds))
        tried = each("tuning", study.held_out_losses, ((name, rate, 0) for name in MODES for rate in RATES))
        best = {name: min((tried[name, rate, 0][args.steps], rate) for rate in RATES)[1] for name in MODES}
        cases = ((name, best.get(name, best["ReGuLaR"]), seed) for name in names for seed in seeds)
        results: Results = {}
        for (name, *_), result in each("training and scoring", study.score, cases).items():
            results.setdefault(name, []).append(result)
        write_tables(results, args.out / "ablations.md")
        draw_ablations(results, args.out / "ablations.png")
    print(f"{(args.out / 'ablations.md').read_text(encoding='utf-8')}\nThe picture: {args.out / 'ablations.png'}")


if __name__ == "__main__":
    run_command(main)
