"""A Hugging Face model taken apart into the pieces that model.py calls, with its LoRA adapter, and saving it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from backbones.decoder import Decoder
from backbones.families import is_qwen
from backbones.folders import save_weights
from backbones.tower import Tower
from backbones.windows import batch_windows
from common.errors import blaming

ADAPTER = "adapter_model.safetensors"


class Backbone:
    """The pieces share the stock model's weights, so saving `stock` saves what they learned."""

    def __init__(self, stock: Any, checkpointing: bool = False, visual_layer: int = 0) -> None:
        self.stock = stock
        self.adapter: Any = None  # with LoRA, peft's wrapper around `stock`
        inner, qwen = stock.model, is_qwen(stock.config)
        text_model = inner.language_model if qwen else inner.text_model
        self.width: int = text_model.config.hidden_size
        if stock.config.model_type == "qwen2_5_vl":
            batch_windows(stock)
        # cuDNN's attention, torch's first choice on an H100, can give NaN gradients at some lengths (pytorch 196678).
        torch.backends.cuda.enable_cudnn_sdp(False)
        encoder, projector = (inner.visual, None) if qwen else (inner.vision_model, inner.connector)
        self.tower = Tower(encoder, projector, self.width)
        self.embed, self.lm_head = text_model.embed_tokens, stock.lm_head
        self.decoder = Decoder(text_model, three_axes=qwen, checkpointing=checkpointing, visual_layer=visual_layer)
        stop = stock.generation_config.eos_token_id
        self.stop_tokens = set(stop) if isinstance(stop, list) else {stop}

    def add_lora(self, rank: int) -> None:
        """Freeze the model, and give every linear map in the decoder a trainable update of this rank."""
        from peft import LoraConfig, get_peft_model

        targets = r"model\.(language|text)_model\.layers\..*_proj"
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
        self.adapter = get_peft_model(self.stock, config, autocast_adapter_dtype=False)

    def load_lora(self, folder: Path) -> None:
        from peft import PeftModel

        with blaming(f"{folder}: its adapter is damaged, or does not fit its base"):
            options = {"is_trainable": True, "autocast_adapter_dtype": False, "strict_adapter_check": "error"}
            self.adapter = PeftModel.from_pretrained(self.stock, folder, **options)

    def merge_lora(self) -> None:
        """Add any adapter's updates into the stock weights."""
        if self.adapter:
            self.stock, self.adapter = self.adapter.merge_and_unload(), None

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """What `save` needs, by name: the adapter's parameters, or else all."""
        if self.adapter:
            return {name: p for name, p in self.adapter.named_parameters() if p.requires_grad}
        return dict(self.stock.named_parameters())

    def save(self, folder: Path, weights: dict[str, Tensor], settings: dict[str, Any], end_of_turn: int) -> None:
        """The settings that the weights need go with them: into config.json, or into the adapter's file."""
        if self.adapter:
            from peft import get_peft_model_state_dict

            base = settings["base"]  # peft would name the folder in this machine's cache of the hub
            config = replace(self.adapter.active_peft_config, inference_mode=True, base_model_name_or_path=base)
            config.save_pretrained(folder)
            weights = get_peft_model_state_dict(self.adapter, weights, save_embedding_layers=False)
            save_weights(weights, folder / ADAPTER, regular=json.dumps(settings))
            return
        # save_pretrained would import DeepSpeed, so its work is done here. The weights get the key names of the
        # original files, which a model loaded in shards has forgotten and a new, empty one knows.
        with torch.device("meta"):
            empty = AutoModelForImageTextToText.from_config(self.stock.config)
        empty.config.architectures = [type(empty).__name__]
        if settings:
            empty.config.regular = settings
        empty.config.save_pretrained(folder)
        # Greedy, as infer.py is. Qwen's own file asks for sampling and a repetition penalty.
        stop_tokens = [end_of_turn, *sorted(self.stop_tokens - {end_of_turn, None})]
        GenerationConfig(eos_token_id=stop_tokens, pad_token_id=end_of_turn).save_pretrained(folder)
        save_weights(revert_weight_conversion(empty, weights), folder / "model.safetensors")


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """What `Backbone.save` was given, if it wrote this folder."""
    with blaming(f"{folder}: its config.json or its adapter is damaged"):
        if (folder / ADAPTER).exists():
            with safe_open(folder / ADAPTER, "pt") as file:
                return json.loads((file.metadata() or {}).get("regular", "null"))
        config = folder / "config.json"
        return json.loads(config.read_bytes()).get("regular") if config.exists() else None
