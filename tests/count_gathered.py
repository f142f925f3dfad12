"""Run on two ranks: prints what ZeRO-3 gathers in a micro-batch of plain fine-tuning and of ours, in model sizes.

The model is the 7B with 1/1024 of its parameters. DeepSpeed's limits, which count parameters, shrink with it: at their
real sizes it would keep either tiny model gathered whole, and show nothing.
"""

import deepspeed
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from torch.utils._python_dispatch import TorchDispatchMode

from config import Config
from experiments.workload import Ours, Plain, random_batch, random_model, random_regformer
from training.launch import join_ranks, read_settings

LIMITS = ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size", "param_persistence_threshold")


class Gathered(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if "allgather" in str(operator):
            self.count += sum(output.numel() for output in torch.utils._pytree.tree_leaves(args[0]))
        return operator(*args, **kwargs or {})


def volume(wrap):
    ds_config = read_settings("ds_zero3.json", Config(dtype="float32"), 2)
    real = DeepSpeedZeroConfig(**ds_config["zero_optimization"])
    ds_config["zero_optimization"] |= {f"stage3_{limit}": getattr(real, limit) // 1024 for limit in LIMITS}
    stock = random_model("tiny", torch.float32)
    size, model = sum(p.numel() for p in Plain(stock).parameters()), wrap(stock)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    for _ in range(3):  # DeepSpeed first has to learn the order of the modules
        with Gathered() as gathered:
            engine.backward(engine(*random_batch("tiny", 1, 64)))
        engine.step()
    return round(gathered.count / size, 2)


join_ranks()
plain, ours = volume(Plain), volume(lambda stock: Ours(stock, random_regformer("tiny", torch.float32)))
print(f"gathered {ours} against {plain};")
