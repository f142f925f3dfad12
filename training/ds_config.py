"""DeepSpeed's settings: how to shard comes from the user's JSON, and how to train from our flags.

A JSON written for another trainer will do. It may leave a flag's setting as "auto", or state the same value.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import UserError
from config import Config

# Each rank must gather these at every call, whatever its own examples hold, or ZeRO-3 hangs.
LEAF_MODULES = ["Tower", "ReGFormer"]
OF_FLAGS = {
    "train_batch_size",
    "gradient_accumulation_steps",
    "optimizer",
    "scheduler",
    "activation_checkpointing",
    "bfloat16",
    "fp16",
    "amp",
    "torch_autocast",
}


def without_auto(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def conflicts(settings: dict[str, Any], config: Config, ranks: int) -> Iterator[str]:
    def get(path: str) -> Any:
        value: Any = settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    is_bfloat16 = config.dtype == "bfloat16"
    for path, ours, flag in (
        ("train_batch_size", config.batch_size, "--batch-size"),
        ("gradient_clipping", config.clip, "--clip"),
        ("optimizer.params.lr", config.lr, "--lr"),
        ("optimizer.params.weight_decay", config.weight_decay, "--weight-decay"),
        ("optimizer.params.betas", [0.9, 0.999], "train.py"),
        ("optimizer.params.eps", 1e-8, "train.py"),
        *((f"{key}.enabled", is_bfloat16, "--dtype") for key in ("bf16", "bfloat16")),
        *((f"{key}.enabled", False, "--dtype") for key in ("fp16", "amp", "torch_autocast")),
    ):
        if get(path) not in (None, ours):
            yield f'"{path}" is {json.dumps(get(path))}, but {flag} makes it {json.dumps(ours)}'
    micro, accumulation = get("train_micro_batch_size_per_gpu"), get("gradient_accumulation_steps")
    if micro and accumulation and micro * accumulation * ranks != config.batch_size:
        yield f"its batch is {micro} x {accumulation} on each of {ranks} GPUs, but --batch-size is {config.batch_size}"
    if str(get("optimizer.type") or "adamw").lower() not in ("adam", "adamw"):
        yield f'"optimizer.type" is {get("optimizer.type")}, but train.py uses AdamW'
    if get("scheduler.params"):
        yield '"scheduler" has values of its own, but --lr and --warmup set the schedule'


def read_settings(path: str, config: Config, ranks: int) -> dict[str, Any]:
    shipped = Path(__file__).parents[1] / path  # so that the installed command finds ds_zero3.json from any folder
    try:
        settings = json.loads((shipped if shipped.exists() and not Path(path).exists() else Path(path)).read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: broken JSON: {error}") from None
    settings = without_auto(settings) if isinstance(settings, dict) else {}
    zero = settings.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") != 3:
        raise UserError(f'{path}: needs "zero_optimization" with "stage": 3')
    if found := list(conflicts(settings, config, ranks)):
        raise UserError(f'{path} conflicts with the flags; set these to "auto" or remove them: {"; ".join(found)}')

    leaves = zero.setdefault("leaf_module", {})
    named = leaves.get("classes", [])
    leaves["classes"] = [*LEAF_MODULES, *([named] if isinstance(named, str) else named)]
    return {key: value for key, value in settings.items() if key not in OF_FLAGS} | {
        "train_micro_batch_size_per_gpu": 1,  # required, but unused: the loop decides when a step is complete
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip,
        "bf16": {"enabled": config.dtype == "bfloat16"},
        "zero_force_ds_cpu_optimizer": False,  # with offload, keep torch's AdamW
    }
