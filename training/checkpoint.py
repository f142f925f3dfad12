"""Checkpoints of a run in progress, from which --resume goes on. A finished run has none; export.py writes that.

    checkpoints/step-250/    the weights and the optimiser's state, state.json, and metrics.jsonl up to that step

A checkpoint is written as checkpoints/partial, flushed to the disk and then renamed. Only then does the one before
it go, so a crash at any moment leaves a complete one.
"""

import json
import shutil
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import nn

from common import ranks
from common.errors import UserError
from common.files import sync, write_json
from training.launch import Launch

SHARDS, UNIVERSAL = "zero", "universal"  # DeepSpeed's tags: as saved, and converted for any number of ranks


class Checkpoint(NamedTuple):
    step: int = 0  # 0: there is none, and training starts afresh
    folder: Path = Path()
    tag: str = SHARDS


def trained_names(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad]


def save(engine: Any, run_folder: Path, step: int, launch: Launch) -> None:
    partial = run_folder / "checkpoints" / "partial"

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def commit() -> None:
        shutil.copyfile(run_folder / "metrics.jsonl", partial / "metrics.jsonl")
        write_json(partial / "state.json", {"launcher": launch.command, "trained": trained_names(engine.module)})
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        older = list(partial.parent.glob("step-*"))
        partial.rename(partial.with_name(f"step-{step}"))
        sync(partial.parent)
        for folder in older:
            shutil.rmtree(folder)

    try:
        ranks.on_first(begin)
        engine.save_checkpoint(str(partial), tag=SHARDS, save_latest=False, exclude_frozen_parameters=True)
        ranks.wait_for_all()
        ranks.on_first(commit)
    except (OSError, RuntimeError, SafetensorError) as error:  # how torch and safetensors report a full disk
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"{partial}: could not save step {step} ({error}). If the disk is full, make room and --resume: "
            "any earlier checkpoint is intact"
        ) from error


def settings_to_load(saved: Checkpoint, ds_config: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed must be told of a converted checkpoint before its engine is made."""
    if saved.tag != UNIVERSAL:
        return ds_config
    return ds_config | {"checkpoint": ds_config.get("checkpoint", {}) | {"load_universal": True}}


def load(engine: Any, saved: Checkpoint) -> None:
    if saved.step:
        ours = trained_names(engine.module)
        theirs = json.loads((saved.folder / "state.json").read_bytes()).get("trained", ours)
        if differing := [a or b for a, b in zip_longest(theirs, ours) if a != b]:
            name = min(set(theirs) ^ set(ours), default=differing[0])
            raise UserError(f"{saved.folder} and this code differ in the weight {name}; use the code that trained it")
        engine.load_checkpoint(str(saved.folder), tag=saved.tag, load_module_strict=False)  # it has no frozen weights
    ranks.wait_for_all(patient=True)  # here, where a slow disk cannot run into a timeout


def rewind(run_folder: Path, launch: Launch) -> Checkpoint:
    """The latest checkpoint, ready for these ranks to load, with metrics.jsonl put back as it was then."""

    def find() -> Checkpoint:
        folders = {int(folder.name.removeprefix("step-")): folder for folder in run_folder.glob("checkpoints/step-*")}
        if not folders:
            (run_folder / "metrics.jsonl").write_bytes(b"")
            return Checkpoint()
        step, folder = max(folders.items())
        if (command := json.loads((folder / "state.json").read_bytes())["launcher"]) != launch.command:
            raise UserError(f"{run_folder} was saved by `{command} train.py`; resume it with that command")
        shutil.copyfile(folder / "metrics.jsonl", run_folder / "metrics.jsonl")
        if launch.ds_config and len(list(folder.glob(f"{SHARDS}/*_optim_states.pt"))) != ranks.count():
            make_universal(folder)
            return Checkpoint(step, folder, UNIVERSAL)
        return Checkpoint(step, folder)

    return ranks.on_first(find, patient=True)


def make_universal(folder: Path) -> None:
    """Convert a checkpoint to the form that any number of ranks can load."""
    partial = folder / f"{UNIVERSAL}.partial"
    if (folder / UNIVERSAL).exists():
        return
    print(f"converting {folder} for another number of GPUs", file=sys.stderr)
    shutil.rmtree(partial, ignore_errors=True)
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    command += ["--input_folder", str(folder / SHARDS), "--output_folder", str(partial)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{folder}: DeepSpeed's converter failed; the checkpoint is as it was\n{done.stderr[-2000:]}")
    partial.rename(folder / UNIVERSAL)
