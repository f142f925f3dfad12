"""ZeRO-3, which shards the weights, gradients and optimiser over the ranks: its settings, and getting at the weights.

DeepSpeed is imported only where it is used, so that `python train.py` never needs it.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.errors import UserError
from config import Config

# A setting lives in one place. The JSON says how to shard; these keys of DeepSpeed's belong to our flags.
FLAGS = {
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "--token-budget",
    "gradient_accumulation_steps": "--batch-size and --token-budget",
    "managed_gradient_accumulation": "--batch-size and --token-budget",
    "gradient_clipping": "--clip",
    "optimizer": "--lr and --weight-decay",
    "scheduler": "--lr and --warmup",
    "activation_checkpointing": "--checkpointing",
    **dict.fromkeys(("bf16", "bfloat16", "fp16", "amp", "torch_autocast"), "--dtype"),
}


def read_settings(path: str, config: Config) -> dict[str, Any]:
    shipped = Path(__file__).parents[1] / path  # so that the installed command finds ds_zero3.json from any folder
    try:
        settings = json.loads((shipped if shipped.exists() and not Path(path).exists() else Path(path)).read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: broken JSON: {error}") from None
    if not isinstance(settings, dict) or settings.get("zero_optimization", {}).get("stage") != 3:
        raise UserError(f'{path}: needs "zero_optimization" with "stage": 3')
    if taken := sorted(settings.keys() & FLAGS):
        raise UserError(f'{path}: remove "{taken[0]}"; it is set by {FLAGS[taken[0]]}')
    return settings | {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: the loop decides when a step is complete
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip,
        "bf16": {"enabled": config.dtype == "bfloat16"},
    }


def join_ranks() -> torch.device:
    """Connect this process to the others. Returns its device."""
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    device = torch.device(accelerator.device_name(int(os.environ["LOCAL_RANK"])))
    if device.type == "cpu":
        # Or DeepSpeed spends minutes compiling a shared-memory collective that training does not need.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    else:
        accelerator.set_device(device)
    deepspeed.init_distributed()
    return device


@contextmanager
def loading_in_shards(ds_config: dict[str, Any] | None) -> Iterator[None]:
    """Inside this, `from_pretrained` gives each rank only its shard of the weights."""
    from transformers.integrations import HfDeepSpeedConfig

    sharding = HfDeepSpeedConfig(ds_config) if ds_config else None  # transformers heeds it for as long as it lives
    yield
    del sharding


def gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager:
    """Inside this, every rank holds these parameters in full. All ranks must enter."""
    sharded = [p for p in parameters if hasattr(p, "ds_id")]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded)
