"""A progress bar that shows only on a terminal, only on rank 0, and goes away when it is done."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, doing: str, **options: Any) -> tqdm:
    on_first_rank = os.environ.get("RANK", "0") == "0"
    return tqdm(items, desc=doing, leave=False, disable=None if on_first_rank else True, **options)
