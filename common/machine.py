"""What a command runs on: its device, its precision, and the other processes of its job."""

import atexit
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from common.console import UserError, blaming, first_line


class Machine(NamedTuple):
    device: torch.device
    dtype: str  # its name in torch


def choose_machine(device: str = "auto", dtype: str = "auto") -> Machine:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and has_kernels() else "cpu"
        if device == "cpu" and (torch.cuda.is_available() or shutil.which("nvidia-smi")):  # there is a GPU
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
        advice = "; docs/reproduce.md says which torch suits it" if "too old" in str(error) else ""
        return f"torch, built for CUDA {torch.version.cuda}, says: {first_line(error).split('. ')[0]}{advice}"
    return "torch finds none"


# The processes of one job are called ranks, and each has one GPU. A job of one process is rank 0 of 1.

Value = TypeVar("Value")

# A rank gives up on the others after TIMEOUT, which is long enough for a save. Within a step it gives up sooner:
# ZeRO-3 exchanges weights and gradients in a group of its own, with torch's default of 10 minutes on GPUs and 30 on
# CPUs. Before training begins, the first rank may check the data or convert a checkpoint for hours. Those waits are
# "patient", and have their own group too.
TIMEOUT, PATIENT_TIMEOUT = timedelta(minutes=50), timedelta(hours=12)

# The groups that carry our commands' messages, by whether they are patient. A user's own script uses torch's default.
message_groups: dict[bool, Any] = {}


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first_rank() -> bool:
    return this_rank() == 0


def open_message_groups() -> None:
    """All ranks must call this together."""
    for patient, timeout in ((False, TIMEOUT), (True, PATIENT_TIMEOUT)):
        message_groups[patient] = dist.new_group(backend="gloo", timeout=timeout)
    atexit.register(close_message_groups)


def close_message_groups() -> None:
    """A thread of gloo's frees each message after it has arrived, and aborts the process if Python is exiting by then.

    A group waits for its threads when it is deleted. The default group would never be, since DeepSpeed holds on to it.
    """
    while message_groups:
        _, group = message_groups.popitem()
        dist.destroy_process_group(group)


def all_gather(value: Value, patient: bool = False) -> list[Value]:
    """Every rank's value. No rank returns before all have called."""
    values = [value] * rank_count()
    if rank_count() > 1:
        dist.all_gather_object(values, value, message_groups.get(patient))
    return values


def wait_for_all(patient: bool = False) -> None:
    all_gather(None, patient)


@contextmanager
def first_rank_first() -> Iterator[None]:
    """The other ranks enter once rank 0 has left, however long it takes and whether or not it fails."""
    if not is_first_rank():
        wait_for_all(patient=True)
    try:
        yield
    finally:
        if is_first_rank():
            wait_for_all(patient=True)


def on_first_rank(job: Callable[[], Value], patient: bool = False) -> Value:
    """Run a job on rank 0 while the others wait, and give all of them its result, or its error."""
    result: Any = None
    try:
        result = job() if is_first_rank() else None
    except (UserError, OSError) as error:
        result = error
    result = all_gather(result, patient)[0]
    if isinstance(result, UserError | OSError):
        raise result
    return result


def is_sharded(weight: torch.Tensor) -> bool:
    """By ZeRO-3."""
    return hasattr(weight, "ds_id")


def whole_shape(weight: torch.Tensor) -> torch.Size:
    """A sharded weight's own shape is (0,)."""
    return getattr(weight, "ds_shape", weight.shape)


def gathered(parameters: Iterable[torch.Tensor]) -> AbstractContextManager:
    """Inside this, every rank holds these parameters in full, even if ZeRO-3 shards them. All ranks must enter."""
    sharded = list(filter(is_sharded, parameters))
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded)
