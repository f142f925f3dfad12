"""Train ReGuLaR or one of its baselines (§3.4, Appendix A.1). One loop serves both commands:

    deepspeed train.py --config ds_zero3.json
    python train.py --preset toy

The settings are in config.py. "Step" here is an optimiser step: one batch, taken in micro-batches that fit a GPU.

Shapes: B examples of a micro-batch.
"""

import math
import sys
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from common.console import run_command
from common.machine import rank_count
from common.variants import Candidates, match
from config import Config, make_parser
from losses import example_losses, total_loss
from model import ReGuLaR
from runs import Run
from training import checkpoint, start
from training.export import export, keep
from training.launch import Launch, OneProcess, Stop, start_process
from training.loader import Loader, MicroBatch
from training.log import (
    Log,
    Speed,
    by_example,
    mean_losses,
    stop_if_a_loss_is_not_finite,
    stop_if_the_gradient_is_not_finite,
)


def train(plan: start.Plan, run: Run, loader: Loader, launch: Launch) -> None:
    config = run.config
    saved = checkpoint.rewind(run.folder, launch)  # where a resumed run goes on from
    model = start.load_model(plan, run, loader, launch)
    optimizer = torch.optim.AdamW(parameter_groups(model, config), betas=(0.9, 0.999), eps=1e-8, fused=True)

    if launch.ds_config:
        import deepspeed

        ds_config = checkpoint.settings_to_load(saved, launch.ds_config)
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    else:
        engine = OneProcess(model, optimizer, config.clip, launch.device)  # the same few methods, without DeepSpeed
    checkpoint.load(engine, saved)

    stop, speed = Stop(launch), Speed(launch.device)
    with Log(run, saved.step, loader.steps) as log, closing(loader.training(saved.step)) as batches:
        for step, micro_batches in enumerate(batches, saved.step + 1):
            lr_scale = schedule(step, loader.steps, config.warmup, config.min_warmup)
            for group in optimizer.param_groups:
                group["lr"] = lr_scale * group["peak_lr"]

            scored = []  # each example's losses, for the log
            for micro in micro_batches:
                losses = forward(engine, micro, config)  # Eq. 7, 9 and 10, each (B,)
                loss = total_loss(losses, config.lambdas)  # Eq. 11: (B,)
                # The micro-batch's share of the mean over the whole batch. Its weight is 1, or 0 if it is there
                # only to keep this GPU in step with the others.
                share = loss.sum() * micro.weight / config.batch_size
                # The shares must add up, but DeepSpeed averages over the GPUs, so we multiply by their number.
                engine.backward(share * rank_count(), scale_wrt_gas=False)
                scored += by_example(micro, losses)
            stop_if_a_loss_is_not_finite(scored, loader)

            engine.step()  # clip the gradient, then AdamW
            stop_if_the_gradient_is_not_finite(engine, loader, step)

            figures = {"lr": lr_scale * config.lr, "grad_norm": float(engine.get_global_grad_norm())}
            figures |= mean_losses(scored) | speed.measure(micro_batches)

            if is_due(step, config.eval_every) or step == loader.steps:
                log.write(step, figures | validate(engine, loader, config))
                log.draw_curves()
            else:
                log.write(step, figures)

            if is_due(step, config.keep_every):
                keep(engine, run, loader, step)
            stopping = stop.requested()
            if is_due(step, config.save_every) or stopping:
                checkpoint.save(engine, run.folder, step, launch)
            if stopping:
                sys.exit(f"stopped and saved at step {step}; go on with --resume --out {run.folder}")
            speed.restart()

    export(engine, run, loader.prompter)


def forward(engine: Any, micro: MicroBatch, config: Config) -> dict[str, Tensor]:
    """The model's pass over a micro-batch, and each loss of each example."""
    batch, targets = micro.to(engine.device)
    logits, _, facts = engine(batch, micro.T)
    if isinstance(targets, Candidates):  # --assign matched, which is not in the paper
        targets = match(facts, targets, config.lambdas)
    return example_losses(logits, batch.reply, batch.is_answer, facts, targets)


@torch.no_grad()
def validate(engine: Any, loader: Loader, config: Config) -> dict[str, float]:
    """The mean losses of the held-out examples."""
    scored = []
    with closing(loader.validation()) as batches:
        for micro_batches in batches:
            for micro in micro_batches:
                scored += by_example(micro, forward(engine, micro, config))
    stop_if_a_loss_is_not_finite(scored, loader)
    return {f"val_{name}": mean for name, mean in mean_losses(scored).items()}


def parameter_groups(model: ReGuLaR, config: Config) -> list[dict[str, Any]]:
    """ReGFormer may have a learning rate of its own. Weight decay is for matrices: not norms, biases or the gate."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, p in model.named_parameters():
        if p.requires_grad:
            lr = (config.regformer_lr or config.lr) if name.startswith("regformer.") else config.lr
            shape = getattr(p, "ds_shape", p.shape)  # a sharded parameter's own shape is (0,)
            decay = config.weight_decay if len(shape) > 1 else 0.0
            groups.setdefault((lr, decay), []).append(p)
    return [{"params": params, "peak_lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]


def schedule(step: int, steps: int, warmup: float, min_warmup: int = 0) -> float:
    """The share of the peak learning rate at a step, counted from 1: a linear rise, then a cosine down to nearly 0."""
    rise = max(math.ceil(warmup * steps), min_warmup)
    if step <= rise:
        return step / rise
    return (1 + math.cos(math.pi * (step - rise) / (steps + 1 - rise))) / 2


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def main() -> None:
    args = make_parser().parse_args()
    plan = start.read_flags(args)
    launch = start_process(plan.config, plan.device, args.config, args.allow_cpu or args.device == "cpu")
    with start.open_run(plan) as (run, loader):
        train(plan, run, loader, launch)


if __name__ == "__main__":
    run_command(main)
