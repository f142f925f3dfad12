"""The loop's engine under DeepSpeed: the same steps as engine.py, with weights and optimiser sharded over ranks."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.integrations import HfDeepSpeedConfig

from config import Config
from engine import Engine, Groups
from errors import UserError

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
    shipped = Path(__file__).parent / path  # so that the installed command finds ds_zero3.json from any folder
    try:
        settings = json.loads((shipped if shipped.exists() and not Path(path).exists() else Path(path)).read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: broken JSON: {error}") from None
    if not isinstance(settings, dict) or settings.get("zero_optimization", {}).get("stage") != 3:
        raise UserError(f'{path}: needs "zero_optimization" with "stage": 3')
    for key in sorted(settings.keys() & FLAGS):
        raise UserError(f'{path}: remove "{key}"; it is set by {FLAGS[key]}')
    return settings | {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: the loop decides when a step is complete
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip,
        "bf16": {"enabled": config.dtype == "bfloat16"},
    }


class ZeroEngine(Engine):
    name = "deepspeed"

    def __init__(self, config: Config, path: str) -> None:
        self.settings = read_settings(path, config)
        accelerator = deepspeed.get_accelerator()
        self.device = torch.device(accelerator.device_name(int(os.environ["LOCAL_RANK"])))
        if self.device.type == "cpu":
            # Or DeepSpeed spends minutes compiling a shared-memory collective that training does not need.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        else:
            accelerator.set_device(self.device)
        deepspeed.init_distributed()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.commands = [p for p in psutil.Process().parents()[:2] if "deepspeed" in " ".join(p.cmdline()[:4])]

    @contextmanager
    def loading(self) -> Iterator[None]:
        sharding = HfDeepSpeedConfig(self.settings)  # transformers loads into shards for as long as this object lives
        yield
        del sharding

    def prepare(
        self, model: nn.Module, make_optimizer: Callable[[Groups], Any], groups: Groups, saved: Path | None
    ) -> None:
        tag = "zero"
        if saved and len(list(saved.glob("zero/*_optim_states.pt"))) != self.ranks:
            tag = self.on_first(lambda: make_universal(saved))
            self.settings["checkpoint"] = self.settings.get("checkpoint", {}) | {"load_universal": True}
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=model, optimizer=make_optimizer(groups), config=self.settings
        )
        if saved:
            self.model.load_checkpoint(str(saved), tag, load_module_strict=False)  # frozen weights are not in it

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss * self.ranks, scale_wrt_gas=False)  # DeepSpeed averages over ranks; we want the sum

    def step(self) -> float:
        self.model.step()
        return math.nan if self.optimizer.overflow else float(self.model.get_global_grad_norm())

    def whole(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager:
        if hasattr(self, "optimizer"):  # after validation, weights prefetched for a backward pass are still in flight
            self.optimizer.empty_partition_cache()
        return deepspeed.zero.GatheredParameters(list(parameters))

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(str(folder), "zero", save_latest=False, exclude_frozen_parameters=True)

    def stop_requested(self) -> bool:
        """The `deepspeed` command dies of SIGTERM without passing it on, and its ranks would train on unseen."""
        return psutil.Process().parents()[: len(self.commands)] != self.commands


def make_universal(saved: Path) -> str:
    """Convert a checkpoint to the form that any number of ranks can load. Returns its tag."""
    partial, universal = saved / "universal.partial", saved / "universal"
    if not universal.exists():
        print(f"converting {saved} for another number of GPUs", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        converter = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        done = subprocess.run(
            [*converter, "--input_folder", saved / "zero", "--output_folder", partial], capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(
                f"{saved}: DeepSpeed's converter failed; the checkpoint is as it was\n{done.stderr[-2000:]}"
            )
        partial.rename(universal)
    return universal.name
