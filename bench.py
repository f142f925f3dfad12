"""What latent steps cost: train.py itself is timed with and without them, on a Qwen2.5-VL with random weights.

python bench.py                                                              one process
python bench.py --shape 7B --batch-size 64 --config ds_zero3.json            the paper's run, on every GPU

A step is all that train.py does for one: the vision tower, both passes, AdamW and, with --config, DeepSpeed.
The host's part of it is Python's work, which no GPU speeds up. It is timed on a model that is as deep, but so narrow
that it has next to no arithmetic. Where the host's share is near 100%, the GPU is waiting for Python.

A shared machine's speed drifts. So two things are compared by timing them back to back, in alternating order.
"""

import argparse
import json
import math
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from scipy.stats import t as student

from ask import ask_one
from backbones.weights import load_stock
from common.console import UserError, progress, run_command
from common.files import ROOT
from common.machine import Machine, choose_machine
from common.records import json_lines
from config import add_machine_flags, whole_number
from experiments.workload import QUESTION, SHAPES, TEXT_TOKENS, Shape, write_examples, write_model
from model import ReGuLaR

WARM_UP, TIMED = 2, 3  # optimiser steps of each run. In the first, DeepSpeed only learns the order of the layers
NEW_TOKENS, T = 16, 4


class Trainer:
    """Runs train.py on one model and one batch of examples."""

    def __init__(self, folder: Path, shape: Shape, tokens: int, args: argparse.Namespace) -> None:
        self.model, self.out, examples = folder / "model", folder / "run", folder / "examples.jsonl"
        write_model(self.model, shape)
        write_examples(examples, args.batch_size, tokens)
        launcher = ["-m", "deepspeed.launcher.runner"] if args.config else []
        self.command = [sys.executable, *launcher, ROOT / "train.py", *(["--config", args.config] if launcher else [])]
        self.command += ["--model", self.model, "--data", examples, "--out", self.out, "--held-out", 0, "--workers", 1]
        self.command += ["--steps", WARM_UP + TIMED, "--batch-size", args.batch_size, "--min-visual-tokens", 1]
        self.command += ["--regformer-width", shape.regformer_width, "--device", args.device, "--dtype", args.dtype]
        self.peak_mb: dict[int, int] = {}  # by T

    def seconds(self, latent_steps: int) -> float:
        """Of one optimiser step. With no latent steps it is plain fine-tuning."""
        flags = ["--latent-steps", latent_steps] if latent_steps else ["--mode", "sft"]
        command = list(map(str, [*self.command, *flags, "--allow-cpu"]))
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            output = "".join(process.stdout or ())
            _, failed, usage = os.wait4(process.pid, 0)
        if failed:
            raise UserError(f"train.py failed:\n{output[-1500:]}")
        steps = list(json_lines(self.out / "metrics.jsonl"))[WARM_UP:]
        shutil.rmtree(self.out)
        # On a GPU, the most that its tensors took. On a CPU, the most that the whole process did.
        self.peak_mb[latent_steps] = round(1000 * steps[-1].get("peak_gb", usage.ru_maxrss / 1e6))
        return statistics.median(step["seconds"] for step in steps)


def answering(folder: Path, machine: Machine) -> tuple[Callable[[], float], Callable[[], float]]:
    """One question: T latent steps and NEW_TOKENS words, and as many positions of the stock `generate`."""
    model = ReGuLaR.from_pretrained(folder, regformer=False, latent_steps=T, min_visual_tokens=1, dtype=machine.dtype)
    model.to(machine.device).eval()
    stock = load_stock(folder, getattr(torch, machine.dtype)).to(machine.device)
    image = folder.with_name("0.jpg")

    def ours() -> None:
        ask_one(model, model.prompter, QUESTION, image, NEW_TOKENS)

    def theirs() -> None:
        content = [{"type": "image", "path": str(image)}, {"type": "text", "text": QUESTION}]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = model.prompter.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        stock.generate(**inputs.to(machine.device), min_new_tokens=T + NEW_TOKENS, max_new_tokens=T + NEW_TOKENS).cpu()

    def seconds(job: Callable[[], None]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    ours()  # to warm up
    theirs()
    return lambda: seconds(ours), lambda: seconds(theirs)


def compare(first: Callable[[], float], second: Callable[[], float], pairs: int) -> dict[str, Any]:
    runs: dict[Callable[[], float], list[float]] = {first: [], second: []}
    for pair in progress(range(pairs), "timing"):
        for job in (second, first) if pair % 2 else (first, second):
            runs[job].append(job())
    return summarize(runs[first], runs[second])


def summarize(first: list[float], second: list[float]) -> dict[str, Any]:
    """The ratio is a geometric mean. Its 95% interval runs from ratio ÷ (1 + spread) to ratio x (1 + spread)."""
    logs, spread = [math.log(a / b) for a, b in zip(first, second, strict=True)], None
    if len(logs) > 1:
        spread = math.exp(student.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))) - 1
    ours, plain = statistics.median(first), statistics.median(second)
    return {"ours": ours, "plain": plain, "ratio": math.exp(statistics.fmean(logs)), "spread": spread}


def measure(args: argparse.Namespace, machine: Machine, folder: Path) -> dict[str, dict[str, Any]]:
    shape = SHAPES[args.shape]
    real = Trainer(folder / "real", shape, args.tokens, args)
    narrow = Trainer(folder / "narrow", shape.narrowed(), TEXT_TOKENS + 4, args)
    step = compare(lambda: real.seconds(T), lambda: real.seconds(0), args.repeats)
    host = compare(lambda: narrow.seconds(T), lambda: narrow.seconds(0), args.repeats)
    return {
        "step_vs_sft": step,
        "step_vs_sft_16": summarize([real.seconds(16)], [step["plain"]]),
        "host_vs_sft": host,
        "host_share": summarize([100 * host["ours"] / step["ours"]], [100 * host["plain"] / step["plain"]]),
        "memory_vs_sft": summarize([real.peak_mb[T]], [real.peak_mb[0]]),
        "memory_vs_sft_16": summarize([real.peak_mb[16]], [real.peak_mb[0]]),
        "answer_vs_generate": compare(*answering(real.model, machine), 3 * args.repeats),
    }


LABELS = {
    "step_vs_sft": f"seconds a step, T = {T}",
    "step_vs_sft_16": "seconds a step, T = 16",
    "host_vs_sft": f"the host's seconds, T = {T}",
    "host_share": "the host's share, %",
    "memory_vs_sft": f"peak MB, T = {T}",
    "memory_vs_sft_16": "peak MB, T = 16",
    "answer_vs_generate": "seconds an answer",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="256M", help="the backbone's sizes (default: %(default)s)")
    add("--batch-size", type=whole_number(1), default=8, help="examples, over all GPUs (default: %(default)s)")
    add("--tokens", type=whole_number(TEXT_TOKENS + 1), default=500, help="of each prompt (default: %(default)s)")
    add("--repeats", type=whole_number(1), default=3, help="pairs of runs (default: %(default)s)")
    add("--config", help="DeepSpeed's JSON, to run train.py under the deepspeed command")
    add_machine_flags(parser)
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    machine = choose_machine(args.device, args.dtype)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        results = measure(args, machine, Path(folder))

    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    chip = torch.cuda.get_device_name(machine.device) if machine.device.type == "cuda" else cpu
    hardware = f"{chip}, {machine.dtype}, torch {torch.__version__}, transformers {transformers.__version__}"
    if args.json:
        print(json.dumps({"hardware": hardware, "settings": vars(args), "results": results}))
        return
    print(f"{hardware}\n{args.shape} shape, {args.batch_size} prompts of {args.tokens} tokens\n")
    print(f"{'':<28}{'ours':>10}{'plain':>10}{'ratio':>8}")
    for name, row in results.items():
        spread = "" if row["spread"] is None else f" ± {row['spread']:.0%}"
        print(f"{LABELS[name]:<28}{row['ours']:>10.2f}{row['plain']:>10.2f}{row['ratio']:>8.2f}{spread}")


if __name__ == "__main__":
    run_command(main)
