"""ZeRO-3, which shards the weights, gradients and optimiser over the ranks: joining them, and getting at weights.

DeepSpeed is imported only where it is used, so that `python train.py` never needs it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.errors import UserError


def join_ranks() -> torch.device:
    """Connect this process to the others. Returns its device."""
    if not find_spec("deepspeed"):
        raise UserError("DeepSpeed is not installed, and cannot be built on Windows; use `python train.py`, or WSL")
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    device = torch.device(accelerator.device_name(int(os.environ["LOCAL_RANK"])))
    if device.type == "cpu":
        # Or DeepSpeed spends minutes compiling a shared-memory collective that training does not need.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    else:
        accelerator.set_device(device)
    deepspeed.init_distributed(timeout=ranks.TIMEOUT)
    ranks.patient_group()
    return device


@contextmanager
def loading_in_shards(ds_config: dict[str, Any] | None) -> Iterator[None]:
    """Inside this, `from_pretrained` gives each rank only its shard of the weights."""
    from transformers.integrations import HfDeepSpeedConfig

    sharding = HfDeepSpeedConfig(ds_config) if ds_config else None  # transformers heeds it for as long as it lives
    yield
    del sharding


def gathered(parameters: Iterable[Tensor]) -> AbstractContextManager:
    """Inside this, every rank holds these parameters in full. All ranks must enter."""
    sharded = [p for p in parameters if hasattr(p, "ds_id")]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded)
