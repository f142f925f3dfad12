"""Train ReGuLaR or one of its baselines (§3.4, Appendix A.1). One loop serves both launchers:

    python train.py --preset toy
    deepspeed train.py --config ds_zero3.json

The settings are in config.py, what comes before the first step in start.py, the log and the saving in monitor.py.

Shapes: B examples of a micro-batch.
"""

import math
import sys
from contextlib import closing

import torch
from torch import Tensor

import checkpoint
import runs
import start
from assign import Targets, match
from config import Config, make_parser
from engine import Engine, Groups
from errors import run_command
from loader import Loader, MicroBatch
from losses import answer_loss, attention_loss, relation_loss, total_loss
from model import ReGuLaR
from monitor import Monitor, Rows


def example_losses(engine: Engine, micro: MicroBatch, config: Config) -> Tensor:
    """L_ans, L_rel and L_attn of each example, (3, B). The baselines have only the first."""
    batch = micro.batch.to(engine.device)
    logits, _, facts = engine.model(batch)
    ans = answer_loss(logits, batch.reply, batch.is_answer)  # Eq. 10
    rel = attn = torch.zeros_like(ans)
    if facts:
        beta_s, beta_o, y = targets = Targets(*(target.to(engine.device) for target in micro.targets))
        if config.assign == "matched":  # not in the paper
            beta_s, beta_o, y = match(facts, targets, config.lambda_rel, config.lambda_attn)
        rel = relation_loss(facts.log_p, y)  # Eq. 9
        attn = attention_loss(facts.log_alpha_s, facts.log_alpha_o, beta_s, beta_o)  # Eq. 7
    return torch.stack([ans, rel, attn])


def run_batch(engine: Engine, micro_batches: list[MicroBatch], config: Config) -> Rows:
    """This rank's part of a batch. With gradients on, it adds its share of the gradient of the batch's mean loss."""
    rows: Rows = []
    for micro in micro_batches:
        ans, rel, attn = losses = example_losses(engine, micro, config)
        if torch.is_grad_enabled():
            loss = total_loss(ans, rel, attn, config.lambdas)  # Eq. 11: (B,)
            engine.backward(loss.sum() * micro.counts / config.batch_size)  # every example weighs the same
        if micro.counts:
            rows += zip(micro.examples, losses.T.tolist(), strict=True)
    return rows


@torch.no_grad()
def validate(engine: Engine, loader: Loader, config: Config) -> Rows:
    with closing(loader.validation()) as batches:
        return [row for micro_batches in batches for row in run_batch(engine, micro_batches, config)]


def parameter_groups(model: ReGuLaR, config: Config) -> Groups:
    """ReGFormer has a rate of its own. Weight decay is for matrices: not for norms, biases or the gate."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, p in model.named_parameters():
        if p.requires_grad:
            lr = (config.regformer_lr or config.lr) if name.startswith("regformer.") else config.lr
            is_matrix = len(getattr(p, "ds_shape", p.shape)) > 1  # a sharded parameter's own shape is (0,)
            groups.setdefault((lr, config.weight_decay * is_matrix), []).append(p)
    return [{"params": params, "peak_lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]


def make_optimizer(groups: Groups) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)


def schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at a step, counted from 1: a linear rise, then a cosine that ends just above 0."""
    rise = math.ceil(warmup * steps)
    return step / rise if step <= rise else (1 + math.cos(math.pi * (step - rise) / (steps + 1 - rise))) / 2


def main() -> None:
    args = make_parser().parse_args()
    run = start.read_flags(args)
    config, engine = run.config, start.make_engine(run, args.config)
    loader = start.open_data(run, args, engine)
    saved = engine.on_first(lambda: checkpoint.rewind(run.folder, engine))
    model = start.build_model(run, loader, engine)
    engine.prepare(model, make_optimizer, parameter_groups(model, config), saved)

    done = checkpoint.step_of(saved)
    monitor = Monitor(run, loader, engine, done)
    with monitor.bar, closing(loader.training(done)) as batches:
        for step, micro_batches in enumerate(batches, done + 1):
            rate = schedule(step, loader.steps, config.warmup)
            for group in engine.optimizer.param_groups:
                group["lr"] = rate * group["peak_lr"]

            losses = monitor.means(run_batch(engine, micro_batches, config))  # forward and backward
            norm = engine.step()  # clip, then AdamW
            monitor.check_gradient(step, norm)

            if monitor.reports(step) and loader.held_out:
                losses |= monitor.means(validate(engine, loader, config), prefix="val_")
            monitor.log(step, {"lr": rate * config.lr, "grad_norm": norm, **losses})
            monitor.save_if_due(step)

    runs.export(run, model, loader.prompter, engine)
    if engine.rank == 0:
        print(f"finished: {run.folder}", file=sys.stderr)


if __name__ == "__main__":
    run_command(main)
