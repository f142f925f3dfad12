"""Train ReGuLaR or one of its baselines (§3.4, Appendix A.1). One loop serves both commands:

    deepspeed train.py --config ds_zero3.json
    python train.py --preset toy

From top to bottom: the settings, the GPUs, the data, the model, the optimiser, ZeRO-3, the loop, and saving.
"Step" here is an optimiser step: one batch, taken in micro-batches that fit a GPU.

Shapes: B examples of a micro-batch.
"""

import math
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import variants
from common.console import run_command
from common.machine import first_rank_first, rank_count, whole_shape
from config import Config, make_parser
from data import collate, relations_of, sample_targets
from losses import example_losses, total_loss
from model import ReGuLaR
from saving.run import Run
from training import checkpoint, start
from training.launch import Stop, keep_ranks_in_step, loading_in_shards, start_process
from training.loader import Loader, MicroBatch
from training.log import (
    Log,
    Speed,
    by_example,
    mean_losses,
    stop_if_a_loss_is_not_finite,
    stop_if_the_gradient_is_not_finite,
)
from training.one_process import OneProcess


def main() -> None:
    # The settings: config.py's defaults, under a preset and the flags. A run that is resumed keeps its own.
    args = make_parser().parse_args()
    config, device, resumed = start.read_flags(args)

    # The GPUs. Under `deepspeed`, each of them runs this script in a process of its own, which is called a rank.
    device, ds_config = start_process(config, device, args)

    with start.claimed_folder(args.out, config, resumed) as folder:
        train(config, folder, resumed, device, ds_config)


def train(config: Config, folder: Path, resumed: Run | None, device: torch.device, ds_config: dict | None) -> None:
    # The data. The run's record says which examples are held out, and which relations ReGFormer has to tell apart.
    with first_rank_first():  # it checks every image, and the others then find its result
        examples = start.read_data(config, folder)
    if resumed:
        run = start.resumed_run(resumed, examples)
    else:
        run = start.new_run(config, folder, examples, relations_of(examples))

    # The model. Under ZeRO-3, each GPU loads only its shard of the weights.
    pretrained = start.checked_pretrained(run, examples)
    torch.manual_seed(config.seed)
    with loading_in_shards(ds_config):
        model = ReGuLaR.from_pretrained(pretrained, run.relations)
    if config.cache_images:
        model.backbone.cache_images(device)

    # The batches. The loader picks each step's examples, splits them into micro-batches, and collates this GPU's.
    choose = variants.OTHER_ASSIGNMENTS.get(config.assign, sample_targets)
    collate_fn = partial(collate, prompter=model.prompter, relations=model.relations, choose=choose)
    loader = Loader(examples, run.held_out or [], model.prompter, collate_fn, config)
    run = start.begin(run, model, loader, device)  # writes the run's first files, and says what it will train on

    # The optimiser
    optimizer = torch.optim.AdamW(parameter_groups(model, config), betas=(0.9, 0.999), eps=1e-8, fused=True)

    # ZeRO-3 shards the weights, the gradients and the optimiser's state over the GPUs. Its engine wraps the model.
    saved = checkpoint.rewind(folder, sharded=bool(ds_config))  # where a resumed run goes on from; else step 0
    if ds_config:
        import deepspeed

        ds_config = checkpoint.settings_to_load(saved, ds_config)
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
        keep_ranks_in_step(model)
    else:
        engine = OneProcess(model, optimizer, config.clip, device)  # the same few methods, without DeepSpeed
    checkpoint.load(engine, saved, run)

    # The loop
    stop, speed = Stop(), Speed(device)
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
                checkpoint.keep(engine, run, examples, step)
            stopping = stop.requested()  # by Ctrl-C or a scheduler
            if is_due(step, config.save_every) or stopping:
                checkpoint.save(engine, folder, step)
            if stopping:
                sys.exit(f"stopped and saved at step {step}; go on with --resume --out {folder}")
            speed.restart()

    # Saving
    engine.empty_partition_cache()  # after validation, ZeRO-3 is still fetching weights for a backward pass
    model.save_pretrained(folder, run)
    checkpoint.finish(folder)


def forward(engine: Any, micro: MicroBatch, config: Config) -> dict[str, Tensor]:
    """The model's pass over a micro-batch, and each loss of each example."""
    batch, targets = micro.batch.to(engine.device), micro.targets.to(engine.device)
    logits, z, facts = engine(batch, micro.T)
    if config.assign == "matched" and facts:
        targets = variants.match_targets(facts, targets, config.lambdas)
    return example_losses(logits, batch.reply, batch.is_answer, facts, targets)


@torch.no_grad()
def validate(engine: Any, loader: Loader, config: Config) -> dict[str, float]:
    """The mean losses of the held-out examples."""
    scored = []
    engine.module.eval()
    with closing(loader.validation()) as batches:
        for micro_batches in batches:
            for micro in micro_batches:
                scored += by_example(micro, forward(engine, micro, config))
    engine.module.train()
    stop_if_a_loss_is_not_finite(scored, loader)
    return {f"val_{name}": mean for name, mean in mean_losses(scored).items()}


def parameter_groups(model: ReGuLaR, config: Config) -> list[dict[str, Any]]:
    """ReGFormer may have a learning rate of its own. Weight decay is for matrices: not norms, biases or the gate."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, p in model.named_parameters():
        if p.requires_grad:
            lr = (config.regformer_lr or config.lr) if name.startswith("regformer.") else config.lr
            decay = config.weight_decay if len(whole_shape(p)) > 1 else 0.0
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


if __name__ == "__main__":
    run_command(main)
