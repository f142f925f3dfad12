"""The families of models that can be the backbone."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from common.errors import UserError

QWENS = ("qwen2_5_vl", "qwen3_vl")
SMOLVLM = "idefics3"


def load_config(name: str) -> Any:
    """A supported model's configuration."""
    try:
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    except OSError as error:
        raise UserError(f"{name}: not a folder, and not a model that the Hugging Face hub could supply") from error
    if model_type is None:
        raise UserError(f"{name}: holds no model (config.json is missing or names no model_type)")
    if model_type not in (*QWENS, SMOLVLM):
        raise UserError(f"{name}: a {model_type} model; the backbones are Qwen2.5-VL, Qwen3-VL and SmolVLM (idefics3)")
    return AutoConfig.from_pretrained(name)


def is_qwen(config: Any) -> bool:
    return config.model_type in QWENS
