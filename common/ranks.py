"""The processes of one job, which are called ranks: one for each GPU. A job of one process is rank 0 of 1."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from common.errors import UserError

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return rank() == 0


def gather(value: Value) -> list[Value]:
    """Every rank's value. No rank returns before all have called."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def wait_for_all() -> None:
    gather(None)


def on_first(job: Callable[[], Value]) -> Value:
    """Run a job on rank 0 while the others wait, and give all of them its result, or its error."""
    result: Any = None
    try:
        result = job() if is_first() else None
    except (UserError, OSError) as error:
        result = error
    result = gather(result)[0]
    if isinstance(result, UserError | OSError):
        raise result
    return result
