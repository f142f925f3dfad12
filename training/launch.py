"""The two ways to launch training: under `deepspeed` with ZeRO-3, or in one process under `python`.

DeepSpeed is imported only where it is used, so that `python train.py` never needs it.
"""

import argparse
import gc
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from backbones.decoder import KEPT_POSITIONS
from common.console import UserError
from common.files import ROOT
from common.machine import TIMEOUT, all_gather, open_message_groups, why_no_gpu
from config import Config


def start_process(config: Config, device: torch.device, args: argparse.Namespace) -> tuple[torch.device, dict | None]:
    """This process's device, and DeepSpeed's settings. Under `python` there are none."""
    ds_json = args.config
    if config.threads:
        torch.set_num_threads(config.threads)
    if ds_json and "LOCAL_RANK" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        if device.type == "cuda":
            check_gpus_of_task()
        os.environ.update(ranks_from_slurm())
    if bool(ds_json) != ("LOCAL_RANK" in os.environ):
        raise UserError("use either `python train.py` or `deepspeed train.py --config ds_zero3.json`")
    allow_cpu = args.allow_cpu or "cpu" in (args.device, os.environ.get("DS_ACCELERATOR"))
    if config.preset == "paper" and device.type == "cpu" and not allow_cpu:
        raise UserError(f"--preset paper needs a GPU, and {why_no_gpu()}. On a CPU give --preset small or --allow-cpu")
    if ds_json and device.index is not None:
        raise UserError(f"--device {device}: under deepspeed, choose the GPUs with CUDA_VISIBLE_DEVICES")
    if not ds_json:
        return device, None
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    ds_config = read_settings(ds_json, config, int(os.environ["WORLD_SIZE"]))
    launchers()  # noted now, in case they are stopped while the model loads
    return join_ranks(), ds_config


@cache
def launchers() -> list[psutil.Process]:
    """DeepSpeed's own processes above this one, as they were at the first call."""
    return [parent for parent in psutil.Process().parents()[:2] if "deepspeed" in " ".join(parent.cmdline()[:4])]


def check_gpus_of_task() -> None:
    """NCCL needs each task to see all of its node's GPUs. Every task finds this, so none waits for the others."""
    counts = os.environ["SLURM_STEP_TASKS_PER_NODE"].split(",")  # such as "4(x2),3"
    tasks, gpus = min(int(count.split("(")[0]) for count in counts), torch.cuda.device_count()
    if gpus < tasks:
        raise UserError(
            f"srun started {tasks} tasks on a node, but lets each see {gpus} of its GPUs; "
            f"ask for --gpus-per-node {tasks}, with no --gpus-per-task or --gpu-bind"
        )


def ranks_from_slurm() -> dict[str, str]:
    """`deepspeed --launcher slurm` only calls srun, which names each process in words of its own."""
    slurm = os.environ
    nodes = subprocess.check_output(["scontrol", "show", "hostnames", slurm["SLURM_STEP_NODELIST"]], text=True).split()
    return {
        "RANK": slurm["SLURM_PROCID"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        "WORLD_SIZE": slurm["SLURM_NTASKS"],
        "MASTER_ADDR": slurm.get("MASTER_ADDR", nodes[0]),
        "MASTER_PORT": slurm.get("MASTER_PORT", str(20_000 + int(slurm["SLURM_JOB_ID"]) % 10_000)),  # one for each job
    }


class Stop:
    """Notes a signal to stop instead of dying of it, so that the loop can finish its step and save."""

    def __init__(self) -> None:
        self.launchers, self.signalled = launchers() if "LOCAL_RANK" in os.environ else [], False
        for number in signal.Signals:  # by name, since Windows has no SIGUSR1
            if number.name in ("SIGINT", "SIGTERM", "SIGUSR1"):
                signal.signal(number, self.note)

    def note(self, *_: object) -> None:
        self.signalled = True

    def requested(self) -> bool:
        """Of any rank, so that all stop after the same step."""
        # The `deepspeed` command dies of SIGTERM without passing it on, so its going is a request too.
        orphaned = bool(self.launchers) and psutil.Process().parents()[: len(self.launchers)] != self.launchers
        return any(all_gather(self.signalled or orphaned))


# ZeRO-3 shards the weights, the gradients and the optimiser's state over the ranks.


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
    deepspeed.init_distributed(timeout=TIMEOUT)
    open_message_groups()
    return device


@contextmanager
def loading_in_shards(ds_config: dict[str, Any] | None) -> Iterator[None]:
    """Inside this, `from_pretrained` gives each rank only its shard of the weights."""
    from transformers.integrations import HfDeepSpeedConfig

    sharding = HfDeepSpeedConfig(ds_config) if ds_config else None  # transformers heeds it for as long as it lives
    yield
    del sharding


def keep_ranks_in_step(model: Any) -> None:
    """The ranks wait for each other at every gather, so none may make a call or a long pause on its own."""
    from deepspeed.utils import z3_leaf_module

    decoder, weights = model.loop.decoder, list(model.loop.parameters())

    def keep_activations_while_gathered(*_: Any) -> None:
        # Kept activations hold on to the weights that made them. If ZeRO-3 released those before the backward pass, as
        # it does in a process's first micro-batch or under a small reuse distance, the GPU would hold them twice.
        decoder.kept_positions = KEPT_POSITIONS if all(weight.numel() for weight in weights) else 0

    decoder.kept_positions = 0
    if z3_leaf_module(model.loop):  # or each recomputed layer is gathered again, so all must recompute the same ones
        model.register_forward_hook(keep_activations_while_gathered)
    gc.freeze()  # or every few steps, Python's collector would walk through all that was imported and loaded


# DeepSpeed's settings: how to shard comes from the user's JSON, and how to train from our flags. A JSON that was
# written for another trainer will do. It may leave a flag's setting as "auto", or state the same value.

# Each rank must gather these at every call, whatever its own examples hold, or ZeRO-3 hangs.
LEAF_MODULES = ["Tower", "ReGFormer"]
OF_FLAGS = {
    "train_batch_size",
    "gradient_accumulation_steps",
    "optimizer",
    "scheduler",
    "activation_checkpointing",
    "bfloat16",
    "fp16",
    "amp",
    "torch_autocast",
}


def without_auto(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def conflicts(settings: dict[str, Any], config: Config, ranks: int) -> Iterator[str]:
    def get(path: str) -> Any:
        value: Any = settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    is_bfloat16 = config.dtype == "bfloat16"
    for path, ours, flag in (
        ("train_batch_size", config.batch_size, "--batch-size"),
        ("gradient_clipping", config.clip, "--clip"),
        ("optimizer.params.lr", config.lr, "--lr"),
        ("optimizer.params.weight_decay", config.weight_decay, "--weight-decay"),
        ("optimizer.params.betas", [0.9, 0.999], "train.py"),
        ("optimizer.params.eps", 1e-8, "train.py"),
        *((f"{key}.enabled", is_bfloat16, "--dtype") for key in ("bf16", "bfloat16")),
        *((f"{key}.enabled", False, "--dtype") for key in ("fp16", "amp", "torch_autocast")),
    ):
        if get(path) not in (None, ours):
            yield f'"{path}" is {json.dumps(get(path))}, but {flag} makes it {json.dumps(ours)}'
    micro, accumulation = get("train_micro_batch_size_per_gpu"), get("gradient_accumulation_steps")
    if micro and accumulation and micro * accumulation * ranks != config.batch_size:
        yield f"its batch is {micro} x {accumulation} on each of {ranks} GPUs, but --batch-size is {config.batch_size}"
    if str(get("optimizer.type") or "adamw").lower() not in ("adam", "adamw"):
        yield f'"optimizer.type" is {get("optimizer.type")}, but train.py uses AdamW'
    if get("scheduler.params"):
        yield '"scheduler" has values of its own, but --lr and --warmup set the schedule'


def read_settings(path: str, config: Config, ranks: int) -> dict[str, Any]:
    shipped = ROOT / path  # so that the installed command finds ds_zero3.json from any folder
    try:
        settings = json.loads((shipped if shipped.exists() and not Path(path).exists() else Path(path)).read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: broken JSON: {error}") from None
    settings = without_auto(settings) if isinstance(settings, dict) else {}
    zero = settings.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") != 3:
        raise UserError(f'{path}: needs "zero_optimization" with "stage": 3')
    if found := list(conflicts(settings, config, ranks)):
        raise UserError(f'{path} conflicts with the flags; set these to "auto" or remove them: {"; ".join(found)}')

    if not config.checkpointing:  # torch's own linear would then keep weights alive that ZeRO-3 has released
        zero["memory_efficient_linear"] = True
    leaves = zero.setdefault("leaf_module", {})
    named = leaves.get("classes", [])
    leaves["classes"] = [*LEAF_MODULES, *([named] if isinstance(named, str) else named)]
    return {key: value for key, value in settings.items() if key not in OF_FLAGS} | {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: the loop decides when a step is complete
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip,
        "bf16": {"enabled": config.dtype == "bfloat16"},
        "zero_force_ds_cpu_optimizer": False,  # with offload, keep torch's AdamW
    }
