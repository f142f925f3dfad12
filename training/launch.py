"""How this process was started, by `python` or by `deepspeed`, and how it is told to stop."""

import os
import signal
import subprocess
from typing import Any, NamedTuple

import psutil
import torch

from common import ranks
from common.errors import UserError
from common.machine import why_no_gpu
from config import Config
from training import zero
from training.ds_config import read_settings


class Launch(NamedTuple):
    device: torch.device
    ds_config: dict[str, Any] | None  # DeepSpeed's settings; None under `python`
    launchers: list[psutil.Process]  # DeepSpeed's own processes above this one

    @property
    def command(self) -> str:
        return "deepspeed" if self.ds_config else "python"


def start_process(config: Config, device: torch.device, ds_json: str | None, allow_cpu: bool) -> Launch:
    if config.threads:
        torch.set_num_threads(config.threads)
    if ds_json and "LOCAL_RANK" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        os.environ.update(ranks_from_slurm())
    if bool(ds_json) != ("LOCAL_RANK" in os.environ):
        raise UserError("use either `python train.py` or `deepspeed train.py --config ds_zero3.json`")
    allow_cpu |= os.environ.get("DS_ACCELERATOR") == "cpu"
    if config.preset == "paper" and device.type == "cpu" and not allow_cpu:
        raise UserError(f"--preset paper needs a GPU, and {why_no_gpu()}. On a CPU give --preset small or --allow-cpu")
    if ds_json and device.index is not None:
        raise UserError(f"--device {device}: under deepspeed, choose the GPUs with CUDA_VISIBLE_DEVICES")
    if not ds_json:
        return Launch(device, None, [])
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    ds_config = read_settings(ds_json, config, int(os.environ["WORLD_SIZE"]))
    launchers = [parent for parent in psutil.Process().parents()[:2] if "deepspeed" in " ".join(parent.cmdline()[:4])]
    return Launch(zero.join_ranks(), ds_config, launchers)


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
    """Notes SIGTERM and Ctrl-C instead of dying of them, so that the loop can finish its step and save."""

    def __init__(self, launch: Launch) -> None:
        self.launchers, self.signalled = launch.launchers, False
        signal.signal(signal.SIGTERM, self.note)
        signal.signal(signal.SIGINT, self.note)

    def note(self, *_: object) -> None:
        self.signalled = True

    def requested(self) -> bool:
        """Of any rank, so that all stop after the same step."""
        # The `deepspeed` command dies of SIGTERM without passing it on, so its going is a request too.
        orphaned = bool(self.launchers) and psutil.Process().parents()[: len(self.launchers)] != self.launchers
        return any(ranks.gather(self.signalled or orphaned))
