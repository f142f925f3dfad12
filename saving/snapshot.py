"""The weights that a save has to hold, copied from the model as it is now.

A user may have replaced or frozen any weight since loading, so only their names and shapes are kept from then.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from backbones.weights import stored_weights
from common.console import UserError
from common.machine import gathered, is_first_rank, is_sharded, whole_shape
from saving.identity import holds

if TYPE_CHECKING:
    from model import ReGuLaR


class Snapshot(NamedTuple):
    backbone: dict[str, Tensor]  # all of the stock model's weights, or else the adapter's
    is_adapter: bool
    regformer: dict[str, Tensor]
    added: dict[str, Tensor]  # all others, by their names in ReGuLaR: an edit's, and changed ones beside an adapter


def take_snapshot(model: "ReGuLaR", merge: bool = False) -> Snapshot:
    """With `merge`, an adapter is added into the stock weights. Under ZeRO-3, all ranks call, and rank 0 gets them."""
    check_is_whole(model)
    head = dict(copies(model.regformer.state_dict(keep_vars=True))) if model.regformer else {}
    added = dict(copies(added_weights(model)))
    if model.backbone.adapter and not merge:
        if can_use_its_base(model):
            return Snapshot(dict(copies(model.backbone.lora_weights())), True, head, added | changed_weights(model))
        print(f"{model.backbone.folder} no longer fits the adapter, so the whole model is saved", file=sys.stderr)
    return Snapshot(merged_weights(model), False, head, added)


def copies(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """On the CPU. Sharded weights are gathered one at a time, and only rank 0 gets them."""
    for name, weight in weights.items():
        with gathered([weight]):
            if is_first_rank() or not is_sharded(weight):
                yield name, weight.detach().to("cpu", copy=True).contiguous()


def stock_weights(model: "ReGuLaR") -> dict[str, Tensor]:
    """By the stock model's names. Where ours are the same, as for the LM head, ours is the one that is used."""
    stock, ours = model.backbone.stock_weights(), model.state_dict(keep_vars=True)
    return {name: ours.get(name, weight) for name, weight in stock.items()}


def added_weights(model: "ReGuLaR") -> dict[str, Tensor]:
    """Those that are neither the stock model's, the adapter's nor ReGFormer's. Unedited, a model has none."""
    known = {*stock_weights(model).values(), *model.backbone.lora_weights().values()}
    weights = model.state_dict(keep_vars=True)
    return {name: weight for name, weight in weights.items() if not (weight in known or name.startswith("regformer."))}


def check_is_whole(model: "ReGuLaR") -> None:
    """The stock model's weights must be all there and in their shapes, or what is saved would not load."""
    weights = stock_weights(model)
    if any(hasattr(weight, "device_mesh") for weight in model.parameters()):
        raise UserError(
            "FSDP holds this model in shards, so nothing was saved. Gather its full state dict, load that into a new "
            "ReGuLaR.from_pretrained(...), and save that one"
        )
    for name, shape in model.backbone.shapes.items():
        if name not in weights or whole_shape(weights[name]) != shape:
            raise UserError(f"the weight {name} is gone or has another shape, so nothing was saved; use torch.save")


def can_use_its_base(model: "ReGuLaR") -> bool:
    """Whether the base's folder still holds what was loaded, and the model still ties what that ties."""
    backbone, weights = model.backbone, stock_weights(model)
    was_untied = backbone.stock.config.tie_word_embeddings and len(set(weights.values())) == len(weights)
    return bool(backbone.identity) and holds(backbone.folder, backbone.identity) and not was_untied


def changed_weights(model: "ReGuLaR") -> dict[str, Tensor]:
    """The stock weights that differ from those in the base's files, by their names in ReGuLaR."""
    stored = stored_weights(model.backbone.folder)
    in_files = {weight: stored[name] for name, weight in stock_weights(model).items()}
    ours = {name: weight for name, weight in model.state_dict(keep_vars=True).items() if weight in in_files}
    return {name: copy for name, copy in copies(ours) if not copy.equal(in_files[ours[name]].to(copy.dtype))}


def merged_weights(model: "ReGuLaR") -> dict[str, Tensor]:
    """The stock weights, with any adapter's updates added to the copies. Tied weights are there once."""
    first_names: dict[Tensor, str] = {}
    for name, weight in stock_weights(model).items():
        first_names.setdefault(weight, name)
    weights = dict(copies({name: weight for weight, name in first_names.items()}))
    for name, layer in model.backbone.stock.named_modules():
        if hasattr(layer, "get_delta_weight"):  # peft's
            with gathered(layer.parameters()):
                if f"{name}.weight" in weights:
                    weights[f"{name}.weight"] += layer.get_delta_weight("default").detach().cpu()
    return weights
