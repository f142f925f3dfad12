"""Taking a folder to train in, so that no run overwrites anything and no two processes train in one."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from common import ranks
from common.errors import UserError
from common.latest import RUNS
from training.flags import Plan

TOY_INPUTS = Path("toy-inputs")  # inside the run's folder


@contextmanager
def claimed_folder(plan: Plan) -> Iterator[Path]:
    """Rank 0 holds the folder's lock until this ends."""
    with ExitStack() as locks:
        yield ranks.on_first(lambda: claim(plan, locks), patient=True)


def claim(plan: Plan, locks: ExitStack) -> Path:
    if plan.resumed:
        if not lock(plan.resumed.folder, locks):
            raise UserError(f"{plan.resumed.folder}: another process is training in it")
        return plan.resumed.folder
    numbered = (f"{plan.config.preset}-{number}" for number in itertools.count(2))
    choices = [plan.out] if plan.out else (RUNS / name for name in itertools.chain([plan.config.preset], numbered))
    for folder in choices:
        if is_unused(folder) and lock(folder, locks):
            shutil.rmtree(folder / TOY_INPUTS, ignore_errors=True)
            return folder
    raise UserError(f"{plan.out}: it is in use; choose another --out, or --resume")


def is_unused(folder: Path) -> bool:
    """Absent, empty, or holding only what a start that failed its checks leaves behind."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    return not names or (
        ".lock" in names and names <= {".lock", TOY_INPUTS.name, "relations.json", "trained_photos.npz"}
    )


def lock(folder: Path, locks: ExitStack) -> bool:
    try:
        locks.enter_context(FileLock(folder / ".lock", blocking=False))
    except Timeout:
        return False
    return True
