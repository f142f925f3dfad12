"""The families of models that can be the backbone, and reading what describes one."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, PreTrainedConfig

from common.errors import UserError, blaming

QWENS = ("qwen2_5_vl", "qwen3_vl")
SMOLVLM = "idefics3"


def load_config(name: str) -> Any:
    """A supported model's configuration."""
    with blaming(f"{name}: its config.json cannot be read"):
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    if model_type is None:
        raise UserError(f"{name}: holds no model (config.json is missing or names no model_type)")
    if model_type not in (*QWENS, SMOLVLM):
        raise UserError(f"{name}: a {model_type} model; the backbones are Qwen2.5-VL, Qwen3-VL and SmolVLM (idefics3)")
    with blaming(f"{name}: its config.json cannot be read"):
        return AutoConfig.from_pretrained(name)


def is_qwen(config: Any) -> bool:
    return config.model_type in QWENS


def load_processor(folder: str, config: Any) -> Any:
    """The tokenizer, the image processor and the chat template."""
    if not any((Path(folder) / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"{folder}: holds no tokenizer; copy the original model's tokenizer files into it")
    with blaming(f"{folder}: its processor cannot be loaded; copy the original model's processor files into it"):
        processor = AutoProcessor.from_pretrained(folder)
        image_token = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if image_token != config.image_token_id:
        raise UserError(f"{folder}: its tokenizer is another model's; its image token is not the one in config.json")
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor
