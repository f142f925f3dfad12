"""Writing a model into a folder, as transformers and runs.py load it: at a run's end, on its way, or afterwards."""

import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from backbones.backbone import Backbone
from backbones.folders import save_weights
from backbones.prompt import Prompter
from common import ranks
from common.errors import UserError
from common.files import ROOT, new_folder, sync
from common.latest import KEPT
from model import ReGuLaR, load_qwen
from runs import Run, SavedModel, assemble
from training import zero
from training.card import card
from training.loader import Loader

GENERATE = Path("custom_generate", "generate.py")


class Weights(NamedTuple):
    backbone: dict[str, Tensor]
    regformer: dict[str, Tensor]


def collect(model: ReGuLaR) -> Weights:
    """The weights on rank 0's CPU. They are gathered one at a time, and every rank takes part."""

    def gather(parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
        weights = {}
        for name, parameter in parameters.items():
            with zero.gathered([parameter]):
                if ranks.is_first():
                    weights[name] = parameter.detach().to("cpu", copy=True)
        return weights

    head = dict(model.regformer.named_parameters()) if model.regformer else {}
    return Weights(gather(model.backbone.trained_parameters()), gather(head))


def write_model(run: Run, backbone: Backbone, weights: Weights, prompter: Prompter, step: int | None = None) -> None:
    """The run counts as finished only once all is on the disk."""
    try:
        carried = run.carried() | {"markers": [prompter.opening, prompter.closing]}
        backbone.save(run.folder, weights.backbone, carried, prompter.end_of_turn)
        prompter.save(run.folder)
        if weights.regformer:
            save_weights(weights.regformer, run.regformer_file)
    except SafetensorError as error:
        raise UserError(f"{run.folder}: could not write the model ({error}); make room and --resume") from error
    if prompter.opening and not run.config.lora:
        (run.folder / GENERATE).parent.mkdir(exist_ok=True)
        shutil.copyfile(ROOT / GENERATE, run.folder / GENERATE)
    if not (run.folder / "README.md").exists():
        (run.folder / "README.md").write_text(card(run, step), encoding="utf-8")
    for path in [*run.folder.iterdir(), *run.folder.glob(str(GENERATE)), run.folder]:
        sync(path)
    replace(run, finished=True).write()
    sync(run.folder)


def export(engine: Any, run: Run, prompter: Prompter) -> None:
    engine.empty_partition_cache()  # after validation, weights prefetched for a backward pass are still in flight
    weights = collect(engine.module)

    def write() -> None:
        write_model(run, engine.module.backbone, weights, prompter)
        shutil.rmtree(run.folder / "checkpoints", ignore_errors=True)
        print(f"finished: {run.folder}", file=sys.stderr)

    ranks.on_first(write)


def keep(engine: Any, run: Run, loader: Loader, step: int) -> None:
    """--keep-every: the model of this step, in a folder of its own that reads like a finished run."""
    engine.empty_partition_cache()
    weights, folder = collect(engine.module), run.folder / KEPT / f"step-{step}"
    base = str((run.folder / run.base).absolute()) if (run.folder / run.base).is_dir() else run.base

    def write() -> None:
        for left_by_a_kill in folder.parent.glob(".step-*.partial"):
            shutil.rmtree(left_by_a_kill)
        if not folder.exists():  # a resumed run may pass this step a second time
            with new_folder(folder) as partial:
                kept = replace(run, folder=partial, base=base)
                loader.corpus.copy(loader.held_out, partial / "held_out.jsonl")
                copy_photos(run, kept)
                write_model(kept, engine.module.backbone, weights, loader.prompter, step)

    ranks.on_first(write)


def export_saved(name: str, folder: Path) -> None:
    """Any finished run as a whole model that takes its steps under transformers alone. An adapter is merged in."""
    if folder.exists():
        raise UserError(f"{folder}: exists already; give a new folder as --out")
    saved = SavedModel(name)
    if not saved.run:
        raise UserError(f"{name}: a stock model, and not a run of train.py")
    dtype = torch.bfloat16 if saved.config.dtype == "bfloat16" else torch.float32
    model = assemble(load_qwen(str(saved.backbone), dtype), saved.config, len(saved.relations), saved.run)
    model.backbone.merge_lora()
    with new_folder(folder) as partial:
        whole = replace(saved.run, folder=partial, config=replace(saved.config, lora=0))
        copy_photos(saved.run, whole)
        write_model(whole, model.backbone, collect(model), saved.prompter())


def copy_photos(run: Run, to: Run) -> None:
    """So that the copy also knows which photos it was trained on, unless that record was left out."""
    with suppress(FileNotFoundError):
        shutil.copyfile(run.photos_file, to.photos_file)
