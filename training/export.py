"""Writing a model into a folder, as transformers and runs.py load it: at a run's end, on its way, or afterwards."""

import re
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from backbones.backbone import (
    KEPT,
    NEEDS_MERGING,
    NEEDS_OUR_CLASS,
    NEEDS_OUR_CODE,
    STARTER,
    Backbone,
    load_stock,
    save_weights,
)
from backbones.edits import FEEDBACK, added_weights, feedback_digest, feedback_source
from backbones.prompt import Prompter
from common.console import UserError
from common.files import ROOT, new_folder, remove_partials, sync, without_folder
from common.machine import choose_machine, is_first_rank, on_first_rank
from config import Config
from model import ReGuLaR
from runs import Run, SavedModel, assemble
from training.launch import gathered
from training.loader import Loader

MODELING = "modeling_regular.py"
MODELING_PY = (ROOT / "training" / MODELING).read_text(encoding="utf-8")


class Weights(NamedTuple):
    backbone: dict[str, Tensor]
    regformer: dict[str, Tensor]
    added: dict[str, Tensor]  # by an edit of the code


def collect(model: ReGuLaR) -> Weights:
    """The weights on rank 0's CPU. They are gathered one at a time, and every rank takes part."""

    def gather(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in tensors.items():
            with gathered([tensor]):
                if is_first_rank():
                    weights[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return weights

    head = model.regformer.state_dict(keep_vars=True) if model.regformer else {}
    return Weights(gather(model.backbone.saved_parameters()), gather(head), gather(added_weights(model)))


def guard_of(config: Config, added: Collection[str]) -> str:
    """What stock code is told when it would not run the model as it was trained. Empty if it would."""
    if config.lora:
        return NEEDS_MERGING if config.mode != "sft" or added else ""
    if any(not name.startswith(FEEDBACK) for name in added) or (config.mode != "sft" and not feedback_source()):
        return NEEDS_OUR_CODE
    return NEEDS_OUR_CLASS if config.mode != "sft" else ""


def modeling_source(backbone: Backbone) -> str:
    """The class that transformers loads, on this backbone and with the Feedback of model.py."""
    source = MODELING_PY.replace("Qwen2_5_VLForConditionalGeneration", type(backbone.stock).__name__)
    before, after = re.split(r"(?m)^from [\w.]*model import Feedback$", source)
    return f"{before}{feedback_source()}\n{after}"


def write_model(run: Run, backbone: Backbone, weights: Weights, prompter: Prompter, step: int | None = None) -> None:
    """The run counts as finished only once all is on the disk."""
    carried = run.carried() | {"markers": [prompter.opening, prompter.closing], "added": list(weights.added)}
    guard = guard_of(run.config, weights.added)
    try:
        if backbone.adapter:
            backbone.save_adapter(run.folder, weights.backbone, weights.added, carried, guard)
        else:
            backbone.save(run.folder, weights.backbone | weights.added, carried, prompter.end_of_turn, guard)
        prompter.save(run.folder)
        if weights.regformer:
            save_weights(weights.regformer, run.regformer_file)
    except SafetensorError as error:
        raise UserError(f"{run.folder}: could not write the model ({error}); make room and --resume") from error
    if guard == NEEDS_OUR_CLASS:
        (run.folder / MODELING).write_text(modeling_source(backbone), encoding="utf-8")
    if not (run.folder / "README.md").exists():
        (run.folder / "README.md").write_text(card(run, step, guard), encoding="utf-8")
    for path in [*run.folder.iterdir(), run.folder]:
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

    on_first_rank(write)


def keep(engine: Any, run: Run, loader: Loader, step: int) -> None:
    """--keep-every: the model of this step, in a folder of its own that reads like a finished run."""
    engine.empty_partition_cache()
    weights, folder = collect(engine.module), run.folder / KEPT / f"step-{step}"
    base = str((run.folder / run.base).absolute()) if (run.folder / run.base).is_dir() else run.base

    def write() -> None:
        remove_partials(folder.parent, ".step-")
        if not folder.exists():  # a resumed run may pass this step a second time
            with new_folder(folder) as partial:
                kept = replace(run, folder=partial, base=base)
                loader.corpus.copy(loader.held_out, partial / "held_out.jsonl")
                with suppress(FileNotFoundError):  # an older run may have none
                    shutil.copyfile(run.photos_file, kept.photos_file)
                write_model(kept, engine.module.backbone, weights, loader.prompter, step)

    on_first_rank(write)


def export_saved(name: str, folder: Path) -> None:
    """Any finished run as a whole model to share, with no trace of its data or its machine. An adapter is merged in."""
    if folder.exists():
        raise UserError(f"{folder}: exists already; give a new folder as --out")
    saved = SavedModel(name, choose_machine("cpu"))
    if not (run := saved.run):
        raise UserError(f"{name}: a stock model, and not a run of train.py")
    dtype = torch.bfloat16 if saved.config.dtype == "bfloat16" else torch.float32
    model = assemble(load_stock(str(saved.backbone), dtype), saved.config, len(saved.relations), run)
    model.backbone.merge_lora()

    def public(model: str) -> str:
        return "a local model" if Path(model).is_absolute() else model

    config = replace(run.config, lora=0, model=public(run.config.model), data="")
    origin = run.export_of or (STARTER.name if saved.folder.resolve() == STARTER.resolve() else "run")
    with new_folder(folder) as partial:
        shared = Run(partial, config, public(run.base), data={}, relations=saved.relations)
        shared = replace(shared, feedback=feedback_digest(), time=run.time, export_of=origin)
        write_model(shared, model.backbone, collect(model), saved.prompter())


# The model card. It names no folder of the user's machine, and an export's says nothing of the data.

HEADER = """\
---
pipeline_tag: image-text-to-text
library_name: {library}
---

# {base}, trained with the ReGuLaR code

| | |
|---|---|
| Base | {base} |
| Data | {data} |
| Method | {method} |
| Training | {length} with {config.batch_size} examples a batch; `run.json` has every setting |

"""
METHODS = {
    "regular": "[ReGuLaR](https://arxiv.org/abs/2605.30587), with T = {T} latent steps before the answer",
    "sft": "Plain fine-tuning, with no latent steps (T = 0)",
    "text": "The text baseline: it writes its facts, then `</think>`, then the answer (T = 0)",
}
PRIVATE = """\
**This folder holds training photos, examples and paths.** To share the model, run
`python prepare.py export FOLDER --out NEW`, and share that folder.

"""
ADAPTER = """\
This is a LoRA adapter. With the ReGuLaR code, `python infer.py --checkpoint FOLDER` asks it. For transformers alone,
merge it with `python prepare.py export FOLDER --out NEW`.
"""
USAGE = """\
```python
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(folder)
content = [{"type": "image", "path": "x.jpg"}, {"type": "text", "text": "What is the cup on?"}]
chat = [{"role": "user", "content": content}]
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
tokens = model.generate(**inputs, max_new_tokens=32)
answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
```
"""
REMOTE_CODE = "\nThe flag lets transformers run `modeling_regular.py`. Without it, loading stops with an error.\n"


def card(run: Run, step: int | None, guard: str) -> str:
    config = run.config
    length = f"{config.steps:,} optimiser steps" if config.steps else f"{config.epochs:g} epochs"
    header = HEADER.format(
        library="peft" if config.lora else "transformers",
        base=without_folder(run.base),
        data=f"{Path(config.data).name}, whose SHA-256 begins {run.data['examples']}" if run.data else "not recorded",
        method=METHODS[config.mode].format(T=config.latent_steps),
        length=f"Up to optimiser step {step:,} of {length}" if step else length,
        config=config,
    )
    header += "" if run.export_of else PRIVATE
    if guard == NEEDS_OUR_CODE:
        return f"{header}{guard}.\n"
    return header + (ADAPTER if config.lora else USAGE + REMOTE_CODE if guard else USAGE)
