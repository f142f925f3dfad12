"""ZeRO-3's all-gather volume in one micro-batch: ours beside plain fine-tuning's. It needs two ranks or more.

    deepspeed bench.py gather --config ds_zero3.json

The model is the 7B with 1/1024 of its parameters. DeepSpeed's limits, which count parameters, shrink with it: at their
real sizes it would keep either tiny model gathered whole, and show nothing.
"""

import argparse
import json
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from torch.utils._python_dispatch import TorchDispatchMode

from common import ranks
from config import Config
from experiments.workload import Ours, Plain, random_batch, random_model, random_regformer
from training import zero
from training.ds_config import read_settings

LIMITS = ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size", "param_persistence_threshold")


class Gathered(TorchDispatchMode):
    """Counts the numbers that all-gathers deliver to this rank."""

    count = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "allgather" in str(operator):
            self.count += sum(output.numel() for output in torch.utils._pytree.tree_leaves(args[0]))
        return operator(*args, **kwargs or {})


def volume(way: str, path: str) -> float:
    """In sizes of the language model."""
    device = zero.join_ranks()
    ds_config = read_settings(path, Config(dtype="float32"), ranks.count())
    real = DeepSpeedZeroConfig(**ds_config["zero_optimization"])
    ds_config["zero_optimization"] |= {f"stage3_{limit}": getattr(real, limit) // 1024 for limit in LIMITS}

    stock = random_model("tiny", torch.float32)
    size = sum(p.numel() for p in Plain(stock).parameters())
    model = Plain(stock) if way == "sft" else Ours(stock, random_regformer("tiny", torch.float32))
    with device:
        batch, targets = random_batch("tiny", 1, 64)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    for _ in range(3):  # DeepSpeed first has to learn the order of the modules
        with Gathered() as gathered:
            engine.backward(engine(batch, targets))
        engine.step()
    return round(gathered.count / size, 3)


def main(args: argparse.Namespace) -> None:
    sft, step = volume("sft", args.config), volume("step", args.config)
    if ranks.is_first():
        print(json.dumps({"sft": sft, "step": step, "gather_vs_sft": round(step / sft, 3)}))
