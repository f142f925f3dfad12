"""Where a model runs, and in which precision."""

import os
import sys
from typing import NamedTuple

import torch

from common.errors import UserError, blaming, first_line


class Machine(NamedTuple):
    device: torch.device
    dtype: str  # its name in torch


def choose_machine(device: str = "auto", dtype: str = "auto") -> Machine:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and has_kernels() else "cpu"
        if device == "cpu" and torch.cuda.is_available():
            print(f"using the CPU, since {why_no_gpu()}", file=sys.stderr)
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"--device {device}: {why_no_gpu()}")
    with blaming(f"--device {device}: torch cannot use it"):
        chosen = torch.device(device)
        # Older cards have no fast attention in bfloat16, and the plain kernel needs gigabytes for one large photo.
        is_recent = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen)[0] >= 8
        if chosen.type != "cuda":
            torch.zeros(1, device=chosen).item()
    return Machine(chosen, ("bfloat16" if is_recent else "float32") if dtype == "auto" else dtype)


def has_kernels() -> bool:
    """Whether this torch was built for a card as old as the first one. Recent wheels leave out the V100."""
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list() if "_" in name]
    return 10 * major + minor >= min(built_for, default=0)


def why_no_gpu() -> str:
    if torch.cuda.is_available():
        return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}; install an older one"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch, built for CUDA {torch.version.cuda}, says: {first_line(error).split('. ')[0]}"
    return "torch finds none"
