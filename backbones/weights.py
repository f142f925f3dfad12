"""A pretrained model's weights. Each one in its files is used as it was saved, or the model is refused.

transformers would go on with random weights in place of missing ones, and without those that it does not know. Under
ZeRO-3 it does not even report them all. So the files are compared with the model here, before anything is loaded.
"""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, PreTrainedModel, logging
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.modeling_utils import load_state_dict, set_zero3_state

from backbones.families import load_config
from common.console import UserError, blaming

FULL_PRECISION = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Tables that a model computes for itself, and Qwen3.5's head for speculative decoding, which changes no reply.
NEVER_NEEDED = re.compile(r"rotary_emb\.inv_freq$|position_ids$|^mtp\.")


def load_stock(folder: str | Path, dtype: torch.dtype) -> PreTrainedModel:
    """The pretrained model, as transformers has it. The paper's is Qwen/Qwen2.5-VL-7B-Instruct."""
    config, _ = read_model(Path(folder))
    with blaming(f"{folder}: transformers could not load it"), ExitStack() as afterwards:
        afterwards.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # its report would call the weights that an edit of our code adds unexpected
        with torch.random.fork_rng(devices=[]):  # so that new weights are the same whether or not it loads in shards
            return AutoModelForImageTextToText.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                trust_remote_code=False,
                use_kernels=False,  # or on CUDA it would fetch code from the hub, and run that in place of its own
            )


def weight_files(folder: Path) -> Iterator[Path]:
    """Those that transformers reads."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            yield folder / name
            return
        if (index := folder / f"{name}.index.json").exists():
            yield from (folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values()))
            return
    raise FileNotFoundError("no model.safetensors")


def read_model(folder: Path) -> tuple[Any, dict[str, tuple[Path, str]]]:
    """The configuration to load a model with, once its files are found to hold that model's weights and no others.

    With it comes each weight's file and its name there, by its name in the model.
    """
    config = load_config(str(folder))
    with torch.device("meta"), set_zero3_state():  # with no values, and so nothing to shard
        empty = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)](copy.deepcopy(config))
    wanted, renamings = empty.state_dict(), get_model_conversion_mapping(empty)
    added = getattr(config, "regular", {}).get("added", [])  # by an edit of our code; saving/pretrained.py loads them

    stored: dict[str, tuple[Path, str]] = {}
    with blaming(f"{folder}: its weights are damaged or absent"):
        for path in weight_files(folder):
            for key, weight in sorted(load_state_dict(path, map_location="meta").items()):
                name = rename_source_key(key, renamings, [], empty.base_model_prefix, wanted)[0]
                if key in added or NEVER_NEEDED.search(key):
                    continue
                if weight.dtype not in FULL_PRECISION:
                    raise UserError(f"{folder}: its weight {key} is quantized ({weight.dtype}); use the original model")
                if name not in wanted or name in stored:
                    raise UserError(f"{folder}: has the weight {key}, which its config.json has no place for")
                if weight.shape != wanted[name].shape:
                    shapes = f"{list(weight.shape)} for {list(wanted[name].shape)}"
                    raise UserError(f"{folder}: weights have the wrong shape, such as {key}: {shapes}")
                stored[name] = path, key

    for head, embedding in empty.all_tied_weights_keys.items():  # the LM head may be the table of embeddings
        copies = [stored[name] for name in (head, embedding) if name in stored]
        if len(copies) == 1:
            stored[head] = stored[embedding] = copies[0]
        elif copies and not torch.equal(*(load_state_dict(path)[key] for path, key in copies)):
            config.tie_word_embeddings = config.text_config.tie_word_embeddings = False  # as after merging an adapter
    if missing := wanted.keys() - stored.keys():
        raise UserError(f"{folder}: weights are missing, such as {min(missing)}")
    return config, stored


def stored_weights(folder: Path) -> dict[str, Tensor]:
    """A model's weights as its files have them, by their names in the model."""
    _, stored = read_model(folder)
    files = {path: load_state_dict(path) for path in weight_files(folder)}
    return {name: files[path][key] for name, (path, key) in stored.items()}


def save_weights(weights: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """With the permissions of any other new file; safetensors would leave it to its owner alone."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    save_file(weights, path, {"format": "pt", **metadata})
    with suppress(OSError):  # some mounts have no permissions to set
        path.chmod(mode)
