"""Speed and memory of our training step, beside plain fine-tuning and the oracle, on one batch in one process.

A step here is forward, backward and AdamW. Memory is the peak of live tensors, with weights and AdamW's moments.
"""

import argparse
import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from backbones.batch import Batch
from common.progress import progress
from experiments.workload import Oracle, Ours, Plain, T, random_batch, random_model, random_regformer
from losses import Targets
from runs import default_dtype

NEW_TOKENS = 16
GPU = torch.cuda.is_available()


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def extra_bytes(job: Callable[[], Any]) -> int:
    """The most that a job allocates at one time, beyond what was there before it."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def training(ways: dict[str, nn.Module], batch: Batch, targets: Targets, repeats: int) -> dict[str, dict[str, Any]]:
    # The ways share their weights, and so one optimiser. It skips the parameters that a way leaves without a gradient.
    optimizer = torch.optim.AdamW(nn.ModuleDict(ways).parameters(), lr=1e-5, fused=True)

    def step(way: nn.Module) -> None:
        way(batch, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(ways["step"])  # warms up, and allocates the moments
    results: dict[str, dict[str, Any]] = {}
    for name, way in progress(ways.items(), "memory"):
        held = sum(p.nbytes * (3 if p.requires_grad else 1) for p in way.parameters())
        results[name] = {"peak_mb": round((held + extra_bytes(partial(step, way))) / 1e6), "runs": []}
    for name in progress([*ways] * repeats, "time"):  # in turn, so that a slow spell hits all alike
        results[name]["runs"].append(round(seconds(partial(step, ways[name])) / len(batch.prompt), 4))
    return {name: result | {"seconds": statistics.median(result["runs"])} for name, result in results.items()}


@torch.no_grad()
def answering(stock: Any, ours: Ours, batch: Batch, repeats: int) -> dict[str, dict[str, Any]]:
    """T latent steps and NEW_TOKENS words, against as many positions of stock `generate`."""
    ours.eval()
    batch, positions = replace(batch, reply=batch.reply[:, :0]), T + NEW_TOKENS

    def generate() -> None:
        x, mask = Plain(stock).embed(batch, batch.reply), batch.is_prompt.long()
        assert stock.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=positions).shape[1] == positions

    jobs: dict[str, Callable[[], Any]] = {
        "generate": generate,
        "answer": lambda: ours.model.generate(batch, NEW_TOKENS),
    }
    runs: dict[str, list[float]] = {name: [] for name in jobs}
    for name in progress([*jobs] * (1 + repeats), "answering"):
        runs[name].append(round(seconds(jobs[name]) / len(batch.prompt), 4))
    return {name: {"runs": timed, "seconds": statistics.median(timed)} for name, (_, *timed) in runs.items()}


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    dtype = getattr(torch, default_dtype())
    with torch.device("cuda" if GPU else "cpu"):
        stock, regformer = random_model(args.shape, dtype), random_regformer(args.shape, dtype)
        batch, targets = random_batch(args.shape, args.batch_size, args.tokens)
    ours = Ours(stock, regformer)
    ways = {"sft": Plain(stock), "step": ours, "step_16": Ours(stock, regformer, latent_steps=16)}
    if not args.no_oracle:
        ways["oracle"] = Oracle(stock, regformer)
    results = training(ways, batch, targets, args.repeats) | answering(stock, ours, batch, args.repeats)

    ratios = {
        name: round(results[above][unit] / results[below][unit], 3)
        for name, above, below, unit in (
            ("step_vs_sft", "step", "sft", "seconds"),
            ("oracle_vs_step", "oracle", "step", "seconds"),
            ("memory_vs_sft", "step", "sft", "peak_mb"),
            ("memory_vs_sft_16", "step_16", "sft", "peak_mb"),
            ("answer_vs_generate", "answer", "generate", "seconds"),
        )
        if above in results
    }
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    hardware = f"{torch.cuda.get_device_name() if GPU else cpu}, {default_dtype()}, {versions}"
    if args.json:
        settings = {name: value for name, value in vars(args).items() if name not in ("mode", "local_rank")}
        print(json.dumps({"hardware": hardware, "settings": settings, "results": results, "ratios": ratios}))
        return
    print(f"{hardware}\n{args.shape} shape, {args.batch_size} x {args.tokens} prompt tokens, T = {T}\n")
    print(f"{'':<10}{'s/example':>10}{'peak MB':>10}")
    for name, result in results.items():
        print(f"{name:<10}{result['seconds']:>10.3f}{result.get('peak_mb', ''):>10}")
    print("\nratios", *(f"{name:<20}{ratio:>6.2f}" for name, ratio in ratios.items()), sep="\n")
