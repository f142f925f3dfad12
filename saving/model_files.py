"""The files that hold a model's weights: a whole Hugging Face model, or a peft adapter. Both carry our settings."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForImageTextToText, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from backbones.backbone import Backbone
from backbones.weights import save_weights
from common.console import blaming
from common.files import write_json

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADDED = "added.safetensors"  # beside an adapter, the weights that neither it nor its base holds
OUR_CLASS = {"AutoModelForImageTextToText": "modeling_regular.ReGuLaRForConditionalGeneration"}

# Stock code would load a run and then answer without its latent steps. So a run's files hold one of these sentences in
# place of a name that stock code must look up: the activation function, or the type of adapter. Stock code stops there
# and quotes the sentence, and our own code puts the name back.
NEEDS_OUR_CLASS = (
    "This model needs its own generate: load it with AutoModelForImageTextToText and trust_remote_code=True"
)
NEEDS_OUR_CODE = "This model was trained with edits to the ReGuLaR code, and only that code can run it"
NEEDS_MERGING = (
    "This adapter needs the ReGuLaR code. For transformers, merge it: python prepare.py export RUN --out NEW"
)


def write_whole(
    backbone: Backbone, folder: Path, weights: dict[str, Tensor], settings: dict[str, Any], guard: str = ""
) -> None:
    """The settings go into config.json."""
    # save_pretrained would import DeepSpeed, so its work is done here. The weights get the key names of the original
    # files, which a model loaded in shards has forgotten and a new, empty one knows.
    with torch.device("meta"):
        empty = AutoModelForImageTextToText.from_config(copy.deepcopy(backbone.stock.config))
    config = empty.config
    config.architectures = [type(empty).__name__]
    if settings:
        config.regular = settings
    if guard:
        config.regular = settings | {"hidden_act": config.text_config.hidden_act}
        config.text_config.hidden_act = guard
    if guard == NEEDS_OUR_CLASS:
        config.auto_map = OUR_CLASS
    config.save_pretrained(folder)
    # Greedy, as infer.py is. Qwen's own file asks for sampling and a repetition penalty.
    end_of_turn = backbone.prompter.end_of_turn
    stop_tokens = [end_of_turn, *sorted(backbone.stop_tokens - {end_of_turn, None})]
    GenerationConfig(eos_token_id=stop_tokens, pad_token_id=end_of_turn).save_pretrained(folder)
    save_weights(revert_weight_conversion(empty, weights), folder / "model.safetensors")


def write_adapter(
    backbone: Backbone, folder: Path, weights: dict[str, Tensor], settings: dict[str, Any], guard: str
) -> None:
    """The settings go into the weights' own file."""
    from peft import get_peft_model_state_dict

    config = backbone.adapter.active_peft_config.to_dict() | {"inference_mode": True, "peft_type": guard or "LORA"}
    config["base_model_name_or_path"] = settings["base"]  # peft would name this machine's cache of the hub
    write_json(folder / ADAPTER_CONFIG, config)
    weights = get_peft_model_state_dict(backbone.adapter, weights, save_embedding_layers=False)
    save_weights(weights, folder / ADAPTER, regular=json.dumps(settings))


def adapter_options(folder: Path) -> dict[str, Any]:
    """For `Backbone.add_lora`, so that it builds the adapter that was saved here."""
    with blaming(f"{folder / ADAPTER_CONFIG}: damaged or absent"):
        saved = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        return saved | {"peft_type": "LORA", "inference_mode": False, "base_model_name_or_path": None}


def load_adapter(backbone: Backbone, folder: Path) -> None:
    with blaming(f"{folder}: peft could not load its adapter on its base"):
        backbone.adapter.load_adapter(
            folder,
            "default",
            is_trainable=True,
            torch_device="cpu",  # or it would take the first GPU, whichever device was asked for
            autocast_adapter_dtype=False,
            strict_adapter_check="error",
        )


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """Those that the weights in this folder carry, if we wrote them."""
    with blaming(f"{folder}: its config.json or its adapter is damaged"):
        if (folder / ADAPTER).exists():
            with safe_open(folder / ADAPTER, "pt") as file:
                return json.loads((file.metadata() or {}).get("regular", "null"))
        config = folder / "config.json"
        return json.loads(config.read_bytes()).get("regular") if config.exists() else None
