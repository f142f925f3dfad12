"""Checkpoints of a run in progress, from which --resume goes on. A finished run has none.

    checkpoints/step-250/    the weights and the optimiser's state, state.json, and metrics.jsonl up to that step

The checkpoint before is removed only once the new one is on the disk, so a crash at any moment leaves a complete one.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from tqdm import tqdm

from backbones.weights import save_weights
from common.console import UserError
from common.files import new_folder, partial_path, remove_partials, write_json
from common.machine import is_first_rank, on_first_rank, rank_count, wait_for_all, whole_shape
from corpus.corpus import Corpus
from saving.feedback import check_rule
from saving.identity import KEPT
from saving.run import Run
from saving.snapshot import take_snapshot
from saving.write import write_model
from training.one_process import OneProcess

SHARDS, UNIVERSAL = "zero", "universal"  # DeepSpeed's tags: as saved, and converted for any number of ranks


class Checkpoint(NamedTuple):
    step: int = 0  # 0: there is none, and training starts afresh
    folder: Path = Path()
    tag: str = SHARDS


def trained_names(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad]


def try_saving(folder: Path) -> None:
    """Do in small all that a save does, so that a mount which cannot hold a run is found before the first step."""
    trial = partial_path(folder / "trial")
    try:
        with new_folder(trial / "step") as partial:
            save_weights({"weight": torch.zeros(1)}, partial / "weights")
        load_file(trial / "step" / "weights")
        for _ in range(2):  # the second time, there is a file to replace and to append to
            write_json(trial / "record", {})
            with (trial / "record").open("a") as file:
                file.write("\n")
        os.utime(trial / "record")  # as a lock's holder does
        if torch.distributed.is_initialized():
            with suppress(PermissionError):  # DeepSpeed's save does this too, and forgives no other error
                (trial / "record").chmod(0o644)
        shutil.rmtree(trial)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(trial, ignore_errors=True)
        raise UserError(f"{folder}: a run cannot be saved there ({error}); choose another --out") from None


def check_room(model: nn.Module, run: Run, steps: int) -> None:
    """For two checkpoints, the finished model, and the models of --keep-every.

    Even a short run needs the two, since a signal can ask for one at any step. What the run has already written counts
    towards all this, so a disk that had room for its start has room for every restart.
    """
    config, sizes = run.config, weight_counts(model)
    trained = sum(size for p, size in sizes.items() if p.requires_grad)
    checkpoint = 12 * trained  # bytes: each weight and Adam's two moments, in float32
    finished = (2 if config.dtype == "bfloat16" else 4) * (trained if config.lora else sum(sizes.values()))
    to_keep = steps // config.keep_every if config.keep_every else 0
    models = finished * (1 + max(0, to_keep - len(list(run.folder.glob(f"{KEPT}/step-*")))))
    models -= sum(path.stat().st_size for path in run.folder.glob("*.safetensors"))  # of a final save that was killed
    needed = models + checkpoint * (1 if saved_steps(run.folder) else 2)

    disk = shutil.disk_usage(run.folder)
    if disk.total and disk.free < needed:  # some mounts report no size
        lack = f"{run.folder}: the run needs {needed / 1e9:.3g} GB, and its disk has {disk.free / 1e9:.3g} GB free"
        if config.save_every or disk.free < models:
            raise UserError(f"{lack}; make room, or choose another --out")
        print(f"{lack}; --save-every 0 lets it go on, but it may fail to save if it is stopped", file=sys.stderr)


def saved_steps(run_folder: Path) -> dict[int, Path]:
    return {int(folder.name.removeprefix("step-")): folder for folder in run_folder.glob("checkpoints/step-*")}


def remove_leftovers(run_folder: Path) -> None:
    """Leave only the latest checkpoint. A kill may have left an older one, or any save half written."""
    remove_partials(run_folder / KEPT, ".step-")
    for folder in (run_folder / "checkpoints", *saved_steps(run_folder).values()):
        remove_partials(folder)
    for _, older in sorted(saved_steps(run_folder).items())[:-1]:
        shutil.rmtree(older)


def weight_counts(model: nn.Module) -> dict[nn.Parameter, int]:
    return {p: whole_shape(p).numel() for p in model.parameters()}


def save(engine: Any, run_folder: Path, step: int) -> None:
    folder, writing = run_folder / "checkpoints" / f"step-{step}", ExitStack()
    began = time.monotonic()

    def begin() -> Path:
        tqdm.write(f"saving step {step}", file=sys.stderr)
        return writing.enter_context(new_folder(folder))

    def commit() -> None:
        shutil.copyfile(run_folder / "metrics.jsonl", partial / "metrics.jsonl")
        command = "python" if isinstance(engine, OneProcess) else "deepspeed"
        write_json(partial / "state.json", {"launcher": command, "trained": trained_names(engine.module)})
        writing.close()
        tqdm.write(f"saved {folder} in {time.monotonic() - began:.0f} s", file=sys.stderr)
        remove_leftovers(run_folder)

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


def keep(engine: Any, run: Run, examples: Corpus, step: int) -> None:
    """--keep-every: the model of this step, in a folder of its own that reads like a finished run."""
    engine.empty_partition_cache()
    snapshot, folder = take_snapshot(engine.module), run.folder / KEPT / f"step-{step}"
    base = str((run.folder / run.base).absolute()) if (run.folder / run.base).is_dir() else run.base

    def write() -> None:
        if not folder.exists():  # a resumed run may pass this step a second time
            with new_folder(folder) as partial:
                kept = replace(run, folder=partial, base=base)
                examples.copy(run.held_out or [], partial / "held_out.jsonl")
                with suppress(FileNotFoundError):  # an older run may have none
                    shutil.copyfile(run.photos_file, kept.photos_file)
                write_model(engine.module, snapshot, kept, step)

    on_first_rank(write)


def finish(run_folder: Path) -> None:
    """Once the model is saved, its checkpoints are of no more use."""
    if is_first_rank():
        shutil.rmtree(run_folder / "checkpoints", ignore_errors=True)
        print(f"finished: {run_folder}", file=sys.stderr)


def settings_to_load(saved: Checkpoint, ds_config: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed must be told of a converted checkpoint before its engine is made."""
    if saved.tag != UNIVERSAL:
        return ds_config
    return ds_config | {"checkpoint": ds_config.get("checkpoint", {}) | {"load_universal": True}}


def load(engine: Any, saved: Checkpoint, run: Run) -> None:
    """Refused if this code has other weights, or another feedback rule, than the code that began the run."""
    if saved.step:
        ours = trained_names(engine.module)
        theirs = json.loads((saved.folder / "state.json").read_bytes()).get("trained", ours)
        if differing := [a or b for a, b in zip_longest(theirs, ours) if a != b]:
            name = min(set(theirs) ^ set(ours), default=differing[0])
            raise UserError(f"{saved.folder} and this code differ in the weight {name}; use the code that trained it")
        engine.load_checkpoint(str(saved.folder), tag=saved.tag, load_module_strict=False)  # it has no frozen weights
    check_rule(engine.module, run)
    wait_for_all(patient=True)  # here, where a slow disk cannot run into a timeout
    if saved.tag == UNIVERSAL:  # the next checkpoint needs this copy's room
        on_first_rank(lambda: discard(saved.folder / UNIVERSAL), patient=True)


def discard(folder: Path) -> None:
    """It first loses its name, so that what a kill leaves of it cannot pass for complete."""
    shutil.rmtree(folder.rename(partial_path(folder)))


def rewind(run_folder: Path, sharded: bool) -> Checkpoint:
    """The latest checkpoint, ready for these ranks to load, with metrics.jsonl put back as it was then."""

    def find() -> Checkpoint:
        folders = saved_steps(run_folder)
        if not folders:
            if (run_folder / "metrics.jsonl").exists():
                print("no checkpoint was completed, so training starts again from step 0", file=sys.stderr)
            (run_folder / "metrics.jsonl").write_bytes(b"")
            return Checkpoint()
        step, folder = max(folders.items())
        command = json.loads((folder / "state.json").read_bytes())["launcher"]
        if sharded != (command == "deepspeed"):
            raise UserError(f"{run_folder} was saved by `{command} train.py`; resume it with that command")
        print(f"going on from step {step}", file=sys.stderr)
        shutil.copyfile(folder / "metrics.jsonl", run_folder / "metrics.jsonl")
        if sharded and len(list(folder.glob(f"{SHARDS}/*_optim_states.pt"))) != rank_count():
            make_universal(folder)
            return Checkpoint(step, folder, UNIVERSAL)
        return Checkpoint(step, folder)

    return on_first_rank(find, patient=True)


def make_universal(folder: Path) -> None:
    """Convert a checkpoint to the form that any number of ranks can load."""
    if (folder / UNIVERSAL).exists():
        return
    print(f"converting {folder} for another number of GPUs", file=sys.stderr)
    with new_folder(folder / UNIVERSAL) as partial:
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        command += ["--input_folder", str(folder / SHARDS), "--output_folder", str(partial)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise UserError(f"{folder}: DeepSpeed's converter failed, and changed nothing\n{done.stderr[-2000:]}")
