"""The other families that can be the backbone, and telling from a model's files which family it is of.

To add one, write its class and list it in FAMILIES; docs/method.md has an example.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig

from backbones.attention import DECODERS
from backbones.family import AS_BYTES, Family, Parts
from backbones.qwen import Qwen25VL
from common.console import UserError, blaming
from corpus.images import Grid, Size


class Qwen3VL(Qwen25VL):
    """Its tower has no windows. It also gives "deepstack" features, which are added after the first decoder layers."""

    name, model_type = "Qwen3-VL", "qwen3_vl"

    def take_apart(self, stock: Any) -> Parts:
        return Parts(stock.model.language_model, stock.model.visual, None)


class Qwen35(Qwen3VL):
    """Its template may open a passage of reasoning. linear_attention.py carries the past of its layers."""

    name, model_type = "Qwen3.5", "qwen3_5"
    lora_targets = r"model\.language_model\.layers\..*_proj(_qkv|_z)?"

    def set_up(self, processor: Any, least: int, most: int) -> None:
        super().set_up(processor, least, most)
        no_thinking = "{%- set enable_thinking = false -%}"  # in the template, so that it is saved with the model
        processor.chat_template = no_thinking + (processor.chat_template or "").removeprefix(no_thinking)


class SmolVLM(Family):
    """Every image is stretched to one square, and gets the same number of tokens."""

    name, model_type = "SmolVLM", "idefics3"

    def take_apart(self, stock: Any) -> Parts:
        return Parts(stock.model.text_model, stock.model.vision_model, stock.model.connector)

    def set_up(self, processor: Any, least: int, most: int) -> None:
        processor.image_processor.do_image_splitting = False  # so that a box is one patch of tokens

    def grid(self, processor: Any, size: Size, least: int, most: int) -> Grid:
        side = math.isqrt(processor.image_seq_len)
        return side, side

    def pixels(self, processor: Any, image: Image.Image, grid: Grid) -> Tensor:
        return processor.image_processor([image], **AS_BYTES).pixel_values[0].byte()  # (1, colours, height, width)

    def encode(self, encoder: Any, projector: Any, pixels: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
        return [projector(encoder(image).last_hidden_state)[0] for image in pixels]

    def mark_images(self, chat: str) -> str:
        return chat.replace("<image>", "<fake_token_around_image><global-img><image><fake_token_around_image>")


class SmolVLM2(SmolVLM):
    name, model_type = "SmolVLM2", "smolvlm"


FAMILIES = Qwen25VL(), Qwen3VL(), Qwen35(), SmolVLM(), SmolVLM2()


def family_of(model_type: str, name: str = "the model") -> Family:
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    raise UserError(f"{name}: a {model_type} model; the backbones are {', '.join(f.name for f in FAMILIES)}")


def load_config(name: str) -> Any:
    """A supported model's configuration, as that of a stock model. It can ask for no code and no kernel."""
    with blaming(f"{name}: its config.json cannot be read"):
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
        if model_type is None:
            raise UserError(f"{name}: holds no model (config.json is missing or names no model_type)")
        family_of(model_type, name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, attn_implementation="sdpa")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name}: its weights are quantized, which this code cannot run; use the unquantized model")
    text = config.text_config
    if text.model_type not in DECODERS or "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        raise UserError(f"{name}: backbones/attention.py is not written for its kind of {text.model_type} layers")
    for other_code in ("auto_map", "fusion_config"):
        vars(config).pop(other_code, None)
    if "hidden_act" in getattr(config, "regular", {}):  # saving/model_files.py put a guard in its place
        config.text_config.hidden_act = config.regular["hidden_act"]
    return config


def load_processor(folder: str, config: Any) -> Any:
    """The tokenizer, the image processor and the chat template."""
    if not any((Path(folder) / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"{folder}: holds no tokenizer; copy the original model's tokenizer files into it")
    with blaming(f"{folder}: its processor cannot be loaded; copy the original model's processor files into it"):
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        image_token = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if image_token != config.image_token_id:
        raise UserError(f"{folder}: its tokenizer is another model's; its image token is not the one in config.json")
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor
