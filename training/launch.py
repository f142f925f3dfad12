"""How this process was started, by `python` or by `deepspeed`, and how it is told to stop."""

import os
import signal
from typing import Any, NamedTuple

import psutil
import torch

from common import ranks
from common.errors import UserError
from config import Config
from runs import default_device
from training import zero


class Launch(NamedTuple):
    device: torch.device
    ds_config: dict[str, Any] | None  # DeepSpeed's settings; None under `python`
    launchers: list[psutil.Process]  # DeepSpeed's own processes above this one

    @property
    def command(self) -> str:
        return "deepspeed" if self.ds_config else "python"


def start_process(config: Config, ds_json: str | None) -> Launch:
    if config.threads:
        torch.set_num_threads(config.threads)
    if bool(ds_json) != ("LOCAL_RANK" in os.environ):
        raise UserError("use either `python train.py` or `deepspeed train.py --config ds_zero3.json`")
    if not ds_json:
        return Launch(default_device(), None, [])
    ds_config = zero.read_settings(ds_json, config)
    launchers = [parent for parent in psutil.Process().parents()[:2] if "deepspeed" in " ".join(parent.cmdline()[:4])]
    return Launch(zero.join_ranks(), ds_config, launchers)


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
