"""Checkpoints of a run in progress, from which --resume goes on. A finished run has none; see runs.py for that.

    checkpoints/step-250/    the engine's weights and optimiser state, state.json, and metrics.jsonl up to that step

A checkpoint is written as checkpoints/partial, flushed to the disk and then renamed. Only then does the one before
it go, so a crash at any moment leaves a whole one.
"""

import json
import shutil
import signal
from pathlib import Path

from safetensors import SafetensorError

from engine import Engine, from_all
from errors import UserError
from files import sync, write_json


def step_of(saved: Path | None) -> int:
    return int(saved.name.removeprefix("step-")) if saved else 0


def save(folder: Path, step: int, engine: Engine) -> None:
    partial = folder / "checkpoints" / "partial"

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def commit() -> None:
        shutil.copyfile(folder / "metrics.jsonl", partial / "metrics.jsonl")
        write_json(partial / "state.json", {"launcher": engine.name})
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        older = list(partial.parent.glob("step-*"))
        partial.rename(partial.with_name(f"step-{step}"))
        sync(partial.parent)
        for saved in older:
            shutil.rmtree(saved)

    try:
        engine.on_first(begin)
        engine.save(partial)
        from_all(None)
        engine.on_first(commit)
    except (OSError, RuntimeError, SafetensorError) as error:  # how torch and safetensors report a full disk
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"{partial}: could not save step {step} ({error}). If the disk is full, make room and --resume: "
            "any earlier checkpoint is intact"
        ) from error


def rewind(folder: Path, engine: Engine) -> Path | None:
    """The latest checkpoint, if there is one, with metrics.jsonl put back as it was then."""
    saved = max(folder.glob("checkpoints/step-*"), key=step_of, default=None)
    if saved and (launcher := json.loads((saved / "state.json").read_bytes())["launcher"]) != engine.name:
        raise UserError(f"{folder} was saved by `{launcher} train.py`; resume it with that command")
    (folder / "metrics.jsonl").write_bytes((saved / "metrics.jsonl").read_bytes() if saved else b"")
    return saved


class StopSignal:
    """Notes SIGTERM and Ctrl-C instead of dying of them, so that the loop can finish its step and save."""

    def __init__(self) -> None:
        self.received = False
        signal.signal(signal.SIGTERM, self.note)
        signal.signal(signal.SIGINT, self.note)

    def note(self, *_: object) -> None:
        self.received = True
