"""The processes of one job, which are called ranks: one for each GPU. A job of one process is rank 0 of 1."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from common.errors import UserError

Value = TypeVar("Value")

# A rank gives up on the others after TIMEOUT, so a hang ends within the hour. Before training begins, though, the first
# rank may check the data or convert a checkpoint for hours. Those waits are "patient", and have a group of their own.
TIMEOUT, PATIENT_TIMEOUT = timedelta(minutes=50), timedelta(hours=12)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return rank() == 0


@cache
def patient_group() -> Any:
    """It is made at the first call, which all ranks must make together."""
    return dist.new_group(backend="gloo", timeout=PATIENT_TIMEOUT)


def gather(value: Value, patient: bool = False) -> list[Value]:
    """Every rank's value. No rank returns before all have called."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, patient_group() if patient else None)
    return values


def wait_for_all(patient: bool = False) -> None:
    gather(None, patient)


def on_first(job: Callable[[], Value], patient: bool = False) -> Value:
    """Run a job on rank 0 while the others wait, and give all of them its result, or its error."""
    result: Any = None
    try:
        result = job() if is_first() else None
    except (UserError, OSError) as error:
        result = error
    result = gather(result, patient)[0]
    if isinstance(result, UserError | OSError):
        raise result
    return result
