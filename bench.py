"""The speed and memory of our training step, beside plain fine-tuning and the oracle, on one batch in one process.

A step here is forward, backward and AdamW. Memory is the peak of live tensors, with weights and AdamW's moments.

A shared machine's speed drifts by tens of percent. So two things are compared by timing them back to back, in
alternating order, until the 95% interval of their ratio is narrow.
"""

import argparse
import itertools
import json
import math
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from scipy.stats import t as student
from torch import nn

from backbones.prompt import Batch
from common.console import progress, run_command
from common.machine import choose_machine
from config import add_machine_flags, whole_number
from experiments.workload import QUESTION, SHAPES, Oracle, Ours, Plain, T, random_batch, random_model, random_regformer
from losses import Targets

NEW_TOKENS = 16
WANTED_SPREAD, FEWEST_PAIRS = 0.05, 6


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def extra_bytes(job: Callable[[], Any], on_gpu: bool = False) -> int:
    """The most that a job allocates at one time, beyond what was there before it."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


class Comparison(NamedTuple):
    runs: tuple[list[float], list[float]]  # seconds of the first job, and of the second
    ratio: float  # the geometric mean of first ÷ second
    spread: float | None  # its 95% interval is from ratio ÷ (1 + spread) to ratio x (1 + spread)


def half_width(samples: list[float]) -> float:
    """Of the 95% interval of their mean."""
    return student.ppf(0.975, len(samples) - 1) * statistics.stdev(samples) / math.sqrt(len(samples))


def summarize(first: list[float], second: list[float]) -> Comparison:
    logs = [math.log(a / b) for a, b in zip(first, second, strict=True)]
    spread = math.exp(half_width(logs)) - 1 if len(logs) > 1 else None
    return Comparison((first, second), math.exp(statistics.fmean(logs)), spread)


def compare(first: Callable[[], Any], second: Callable[[], Any], most_pairs: int) -> Comparison:
    runs: dict[Callable[[], Any], list[float]] = {first: [], second: []}
    for pair in progress(range(most_pairs), "timing"):
        for job in (second, first) if pair % 2 else (first, second):
            runs[job].append(seconds(job))
        result = summarize(runs[first], runs[second])
        if pair + 1 >= FEWEST_PAIRS and result.spread is not None and result.spread <= WANTED_SPREAD:
            break
    return result


def training_steps(ways: dict[str, nn.Module], batch: Batch, targets: Targets) -> dict[str, Callable[[], None]]:
    # The ways share their weights, and so one optimiser. It skips the parameters that a way leaves without a gradient.
    optimizer = torch.optim.AdamW(nn.ModuleDict(ways).parameters(), lr=1e-5, fused=True)

    def step(way: nn.Module) -> None:
        way(batch, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(ways["step"])  # warms up, and allocates the moments
    return {name: partial(step, way) for name, way in ways.items()}


def answering(stock: Any, ours: Ours, batch: Batch) -> dict[str, Callable[[], Any]]:
    """T latent steps and NEW_TOKENS words, against as many positions of stock `generate`."""
    batch, positions = replace(batch, reply=batch.reply[:, :0]), T + NEW_TOKENS

    @torch.no_grad()
    def generate() -> None:
        x, mask = Plain(stock.eval()).embed(batch, batch.reply), batch.is_prompt.long()
        assert stock.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=positions).shape[1] == positions

    return {"generate": generate, "answer": lambda: ours.eval().model.generate(batch, NEW_TOKENS)}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="256M", help="the backbone's shape (default: %(default)s)")
    add("--batch-size", type=whole_number(1), default=8, help="examples (default: %(default)s)")
    add("--tokens", type=whole_number(QUESTION + 1), default=500, help="of each prompt (default: %(default)s)")
    add("--repeats", type=whole_number(1), default=30, help="the most timed pairs of runs (default: %(default)s)")
    add("--no-oracle", action="store_true", help="leave out the oracle, which takes most of the time")
    add_machine_flags(parser)
    add("--json", action="store_true", help="print one JSON object")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    torch.manual_seed(0)
    machine = choose_machine(args.device, args.dtype)
    dtype, on_gpu = getattr(torch, machine.dtype), machine.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(machine.device.index or 0)
    with machine.device:
        stock, regformer = random_model(args.shape, dtype), random_regformer(args.shape, dtype)
        batch, targets = random_batch(args.shape, args.batch_size, args.tokens)
    ours = Ours(stock, regformer)
    ways = {"sft": Plain(stock), "step": ours, "step_16": Ours(stock, regformer, latent_steps=16)}
    if not args.no_oracle:
        ways["oracle"] = Oracle(stock, regformer)
    jobs = training_steps(ways, batch, targets) | answering(stock, ours, batch)

    results: dict[str, dict[str, Any]] = {name: {} for name in jobs}
    for name, way in progress(ways.items(), "memory"):
        held = sum(p.nbytes * (3 if p.requires_grad else 1) for p in way.parameters())
        results[name]["peak_mb"] = round((held + extra_bytes(jobs[name], on_gpu)) / 1e6)
    memory = {"memory_vs_sft": "step", "memory_vs_sft_16": "step_16"}
    ratios = {label: round(results[name]["peak_mb"] / results["sft"]["peak_mb"], 3) for label, name in memory.items()}
    spreads: dict[str, float | None] = dict.fromkeys(memory, 0.0)  # bytes are counted, and do not vary

    runs = {"step_16": [seconds(jobs["step_16"])]}
    for first, second in (("oracle", "step"), ("step", "sft"), ("answer", "generate")):
        if first in jobs:
            (runs[first], runs[second]), ratio, spread = compare(jobs[first], jobs[second], args.repeats)
            ratios[f"{first}_vs_{second}"], spreads[f"{first}_vs_{second}"] = round(ratio, 3), spread
    for name, timed in runs.items():
        each = [round(run / args.batch_size, 4) for run in timed]
        results[name] |= {"runs": each, "seconds": statistics.median(each)}

    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    hardware = f"{torch.cuda.get_device_name() if on_gpu else cpu}, {machine.dtype}, {versions}"
    if args.json:
        figures = {"results": results, "ratios": ratios, "spreads": spreads}
        print(json.dumps({"hardware": hardware, "settings": vars(args)} | figures))
        return
    print(f"{hardware}\n{args.shape} shape, {args.batch_size} x {args.tokens} prompt tokens, T = {T}\n")
    print(f"{'':<10}{'s/example':>10}{'peak MB':>10}")
    for name, result in results.items():
        print(f"{name:<10}{result['seconds']:>10.3f}{result.get('peak_mb', ''):>10}")
    print("\nratios")
    for name, ratio in ratios.items():
        print(f"{name:<20}{ratio:>6.2f}  " + ("one pair" if spreads[name] is None else f"± {spreads[name]:.1%}"))


if __name__ == "__main__":
    run_command(main)
