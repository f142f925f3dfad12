"""Checkpoints of a run in progress, from which --resume goes on. A finished run has none; export.py writes that.

    checkpoints/step-250/    the weights and the optimiser's state, state.json, and metrics.jsonl up to that step

The checkpoint before is removed only once the new one is on the disk, so a crash at any moment leaves a complete one.
"""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import nn

from common.console import UserError
from common.files import new_folder, remove_partials, write_json
from common.machine import on_first_rank, rank_count, wait_for_all
from training.launch import Launch

SHARDS, UNIVERSAL = "zero", "universal"  # DeepSpeed's tags: as saved, and converted for any number of ranks


class Checkpoint(NamedTuple):
    step: int = 0  # 0: there is none, and training starts afresh
    folder: Path = Path()
    tag: str = SHARDS


def trained_names(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad]


def save(engine: Any, run_folder: Path, step: int, launch: Launch) -> None:
    folder, writing = run_folder / "checkpoints" / f"step-{step}", ExitStack()

    def begin() -> Path:
        remove_partials(folder.parent)
        return writing.enter_context(new_folder(folder))

    def commit() -> None:
        shutil.copyfile(run_folder / "metrics.jsonl", partial / "metrics.jsonl")
        write_json(partial / "state.json", {"launcher": launch.command, "trained": trained_names(engine.module)})
        writing.close()
        for older in set(folder.parent.glob("step-*")) - {folder}:
            shutil.rmtree(older)

    try:
        with writing:
            partial = on_first_rank(begin)
            engine.save_checkpoint(str(partial), tag=SHARDS, save_latest=False, exclude_frozen_parameters=True)
            wait_for_all()
            on_first_rank(commit)
    except (OSError, RuntimeError, SafetensorError) as error:  # how torch and safetensors report a full disk
        raise UserError(
            f"{folder.parent}: could not save step {step} ({error}). If the disk is full, make room and --resume: "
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
    wait_for_all(patient=True)  # here, where a slow disk cannot run into a timeout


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
        if launch.ds_config and len(list(folder.glob(f"{SHARDS}/*_optim_states.pt"))) != rank_count():
            make_universal(folder)
            return Checkpoint(step, folder, UNIVERSAL)
        return Checkpoint(step, folder)

    return on_first_rank(find, patient=True)


def make_universal(folder: Path) -> None:
    """Convert a checkpoint to the form that any number of ranks can load."""
    if (folder / UNIVERSAL).exists():
        return
    print(f"converting {folder} for another number of GPUs", file=sys.stderr)
    remove_partials(folder)
    with new_folder(folder / UNIVERSAL) as partial:
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        command += ["--input_folder", str(folder / SHARDS), "--output_folder", str(partial)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise UserError(f"{folder}: DeepSpeed's converter failed, and changed nothing\n{done.stderr[-2000:]}")
