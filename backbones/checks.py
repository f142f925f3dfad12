"""A model that could not learn would still give plausible losses. So model.py refuses to build or run one."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch

from backbones.backbone import Backbone
from backbones.prompt import Batch
from common.console import UserError
from regformer import ReGFormer

if TYPE_CHECKING:
    from model import ReGuLaR

WAY_OUT = "use ReGuLaR.from_pretrained(NAME, relations_of(examples))"
NO_MARKERS = "latent steps need their markers, which a stock model or a baseline lacks"
FROZEN = "there is nothing to train: the language model is frozen, as runs.load leaves it"


def check_markers(backbone: Backbone, T: int) -> None:
    if T and not backbone.prompter.has_latent_markers:
        raise UserError(f'{NO_MARKERS}; {WAY_OUT}, with mode="regular"')


def check_parts(backbone: Backbone, T: int, regformer: ReGFormer | None, relations: Sequence[str]) -> None:
    check_markers(backbone, T)
    if not any(p.requires_grad for p in backbone.decoder.parameters()):
        raise UserError(f"{FROZEN}; {WAY_OUT}")
    if regformer and not 0 < len(relations) == regformer.f_rel[-1].out_features:
        raise UserError(f"ReGFormer needs the name of each relation; {WAY_OUT}, or give it regformer=False")


def check_tower(model: "ReGuLaR") -> None:
    if names := [name for name, p in model.tower.named_parameters("tower") if p.requires_grad]:
        raise UserError(f"{names[0]} is set to be trained, but the vision tower runs without gradients; freeze it")


def check_pass(model: "ReGuLaR", batch: Batch, T: int) -> None:
    check_markers(model.backbone, T)
    if batch.mode != model.prompter.mode:
        raise UserError("the batch has the markers of another model; give collate this one's model.prompter")
    if not torch.is_grad_enabled():
        return
    check_tower(model)
    weights = chain(model.loop.parameters(), model.parameters())  # the likeliest first, since this runs at every pass
    if not any(p.requires_grad for p in weights):
        raise UserError(f"{FROZEN}. To train, {WAY_OUT}; to look at its outputs, use torch.no_grad()")
