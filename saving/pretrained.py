"""Finding what a model is built from: a stock model, and the weights of an earlier run on top of it.

Every command finds its model here, and `ReGuLaR.from_pretrained` then builds it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from backbones.families import load_config
from backbones.prompt import Prompter
from common.console import UserError, blaming
from config import MODEL_SETTINGS, Config, make_config
from regformer import ReGFormer
from saving.feedback import FEEDBACK, check_rule, has_own_rule
from saving.identity import identify, local_folder
from saving.model_files import adapter_options, load_adapter, saved_settings
from saving.run import Run, finished_run
from saving.snapshot import added_weights, stock_weights

if TYPE_CHECKING:
    from model import ReGuLaR


@dataclass
class Pretrained:
    folder: Path  # with the processor
    run: Run | None  # whose adapter and ReGFormer go on top; None for a stock model
    base: Path  # with the whole model: a LoRA run's base, or else the folder itself
    config: Config
    as_trained: bool = True  # refuse the run if this code would run it in another way

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """By a folder or a name on the hub, with its own settings. A stock model takes no latent steps."""
        folder = local_folder(name)
        run = finished_run(folder)
        base = run.find("base") if run and run.config.lora else folder
        return cls(folder, run, base, run.config if run else Config(mode="sft", latent_steps=0))

    @cached_property
    def prompter(self) -> Prompter:
        """With the folder's processor, or else the base's."""
        config, layers = self.config, load_config(str(self.base)).text_config.num_hidden_layers
        if config.visual_layer > layers:
            raise UserError(f"--visual-layer is {config.visual_layer}, but {config.model} has only {layers} layers")
        folder = self.folder if (self.folder / "tokenizer.json").exists() else self.base
        limits = config.min_visual_tokens, config.max_visual_tokens, config.total_visual_tokens
        return Prompter(str(folder), config.mode, *limits, base=str(self.base))

    @property
    def lora_options(self) -> dict[str, Any]:
        return adapter_options(self.run.folder) if self.run and self.run.config.lora else {}

    @property
    def has_trained_head(self) -> bool:
        was_taught = self.config.lambda_rel or self.config.lambda_attn
        return bool(self.run and self.run.relations and self.run.regformer_file.exists() and was_taught)

    def relations_with(self, new: Sequence[str]) -> list[str]:
        """The run's relations keep their labels, and new ones come last."""
        return list(dict.fromkeys([*(self.run.relations if self.run else []), *new]))


def find_pretrained(name: str | Path | Pretrained, settings: dict[str, Any]) -> Pretrained:
    """A model to train with these settings. Our commands, which have looked already, hand over what they found."""
    if isinstance(name, Pretrained):
        return name
    if unknown := settings.keys() - MODEL_SETTINGS:
        raise UserError(f"{min(unknown)} is not a setting of the model; those are {', '.join(MODEL_SETTINGS)}")
    found = Pretrained.find(str(name))
    dtype = str(settings.get("dtype", "auto")).removeprefix("torch.").replace("auto", "float32")
    try:
        config = make_config(settings | {"model": str(name), "dtype": dtype}, found.run.config if found.run else None)
    except UserError as error:  # it names train.py's flags
        raise UserError(re.sub(r"--([\w-]+)", lambda flag: flag[1].replace("-", "_"), str(error))) from None
    # A run under the paper's rule may take an edited one. One that has a rule of its own must not lose it.
    return replace(found, config=config, as_trained=bool(found.run and has_own_rule(found.run)))


def load_trained(model: "ReGuLaR", pretrained: Pretrained) -> None:
    """All that an earlier run holds beside a whole backbone: its adapter, its ReGFormer, and what an edit added."""
    run, backbone = pretrained.run, model.backbone
    if backbone.adapter:  # now, since the folder may hold another model by the time that this one is saved
        backbone.identity = identify(pretrained.base)
    added = added_weights(model)
    for weight in added.values():
        if weight.is_floating_point():
            weight.data = weight.data.to(backbone.stock.dtype)
    names = (saved_settings(run.folder) or {}).get("added", []) if run else []
    if run:
        if run.config.lora:
            load_adapter(backbone, run.folder)
        if model.regformer and run.regformer_file.exists():
            load_regformer(model.regformer, run)
        load_added(model, run.folder, names)
    if pretrained.as_trained and (new := sorted(added.keys() - names)):  # only training may start a weight afresh
        raise UserError(
            f"{pretrained.folder}: lacks the weight {new[0]}, which this code adds; use the code that trained it"
        )
    if run:
        check_rule(model, run, may_change=not pretrained.as_trained)


def load_regformer(regformer: ReGFormer, run: Run) -> None:
    """Relations that the run does not know, which come last, keep their new weights."""
    with blaming(f"{run.regformer_file}: damaged, or another run's"):
        weights = load_file(run.regformer_file)
        if len(weights["f_rel.3.bias"]) != len(run.relations):
            raise UserError(f"{run.folder}: relations.json is missing, or does not list the labels of its ReGFormer")
        for name in ("f_rel.3.weight", "f_rel.3.bias"):
            weights[name] = torch.cat([weights[name].float(), regformer.get_parameter(name)[len(run.relations) :]])
        regformer.load_state_dict(weights)


@torch.no_grad()
def load_added(model: "ReGuLaR", folder: Path, names: Sequence[str]) -> None:
    names = [name for name in names if model.prompter.has_latent_markers or not name.startswith(FEEDBACK)]
    if not names:
        return
    ours, stock, stored = model.state_dict(keep_vars=True), set(stock_weights(model).values()), dict[str, Tensor]()
    if unknown := sorted(set(names) - ours.keys()):
        raise UserError(f"{folder}: has the weight {unknown[0]}, which this code lacks; use the code that trained it")
    for path in folder.glob("*.safetensors"):
        with blaming(f"{path}: damaged"), safe_open(path, "pt") as file:
            stored |= {name: file.get_tensor(name) for name in set(names).intersection(file.keys())}
    for name in names:
        if name not in stored or stored[name].shape != ours[name].shape:
            raise UserError(f"{folder}: its weight {name} is missing, or has another shape in this code")
        ours[name].copy_(stored[name])
        if ours[name] in stock and not name.startswith("tower."):
            ours[name].requires_grad_()  # it was trained beside an adapter, and a checkpoint holds no frozen weight
