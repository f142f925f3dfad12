"""Every training setting: one dataclass that also yields the flags, and the presets. The defaults are the paper's."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from common.console import UserError

TOY = "toy"  # as --model or --data: build it, instead of loading it
LORA_LR = 2e-4
MAX_NEW_TOKENS = 1024  # of a reply, unless a flag says otherwise
MAX_LATENT_STEPS = 64  # four times the most that the paper tries
DRAWN_LATENT_STEPS = (1, 2, 3, 3, 4, 4, 4, 5, 6, 8, 12, 16)  # the paper's range; mostly few, since each costs a pass
DTYPES = ("auto", "bfloat16", "float32")
ABOUT_DTYPE = "auto is bfloat16 on a GPU of capability 8 or more, and otherwise float32"
ABOUT_DEVICE = "such as cpu, cuda or cuda:1; auto is a CUDA GPU if this torch can use one (default: auto)"


def setting(default: Any, help: str, least: float = 0, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "choices": choices})


@dataclass
class Config:
    preset: str = setting("paper", "the defaults to start from", choices=("paper", "small", "toy"))
    model: str = setting(
        "Qwen/Qwen2.5-VL-7B-Instruct", "a backbone by its name on the hub or its folder, an earlier run, or toy"
    )
    data: str = setting("data/train.jsonl", "a JSON Lines file of examples, or toy")
    held_out: int = setting(500, "examples kept for validation, by whole images; never more than a fifth")
    seed: int = setting(0, "seeds new weights, the order of examples and the sampling of targets")

    # The method
    mode: str = setting(
        "regular", "the method, or a baseline: answers alone, or targets as text", choices=("regular", "sft", "text")
    )
    latent_steps: int = setting(4, f"T, at most {MAX_LATENT_STEPS}; always 0 in the baselines")
    vary_latent_steps: bool = setting(
        False, "draw T from 1 to 16 for each optimiser step; validation and answering keep --latent-steps"
    )
    extra_latent_steps: int = setting(0, "add 1 to this many latent steps to T in half of the optimiser steps")
    assign: str = setting(
        "sample",
        "which target a latent step is taught; the paper samples",
        choices=("sample", "ordered", "chain", "matched"),
    )
    head: str = setting(
        "paper", "similarity: ReGFormer starts at the likeness of z and v", choices=("paper", "similarity")
    )
    visual_layer: int = setting(0, "v is the image's states after this many decoder layers; 0: the projector's output")
    regformer_width: int = setting(1024, "d_r; a multiple of 8", least=8)
    lambda_ans: float = setting(1.0, "weight of the answer loss")
    lambda_rel: float = setting(1.0, "weight of the relation loss")
    lambda_attn: float = setting(0.1, "weight of the attention loss")
    min_visual_tokens: int = setting(
        128, "Qwen enlarges an image to this many tokens; SmolVLM's count is fixed", least=1
    )
    max_visual_tokens: int = setting(8192, "Qwen shrinks an image to this many tokens", least=1)
    total_visual_tokens: int = setting(8192, "in training, Qwen shrinks an example's images to this sum; 0: no limit")

    # The optimiser
    steps: int = setting(3000, "optimiser steps")
    epochs: float = setting(0.0, "passes over the data, instead of --steps")
    batch_size: int = setting(64, "examples an optimiser step, over all GPUs together", least=1)
    lr: float = setting(1e-5, f"peak learning rate of the language model; with --lora, at least {LORA_LR} unless given")
    regformer_lr: float = setting(0.0, "ReGFormer's peak learning rate; 0 means the same as --lr")
    warmup: float = setting(0.03, "share of the steps in which the learning rate rises; it then falls along a cosine")
    min_warmup: int = setting(10, "the rise takes at least this many steps, or a short run's losses would spike")
    weight_decay: float = setting(0.1, "AdamW's, on matrices only")
    clip: float = setting(1.0, "largest gradient norm; 0 means no clipping")
    lora: int = setting(0, "train a LoRA adapter of this rank instead of the whole language model")

    # The machine
    dtype: str = setting("auto", ABOUT_DTYPE, choices=DTYPES)
    token_budget: int = setting(10_000, "tokens a micro-batch, with padding; a longer example runs alone", least=1)
    checkpointing: bool = setting(True, "recompute each layer in the backward pass, to save memory")
    cache_images: bool = setting(False, "keep the frozen tower's tokens on disk, so that an image is encoded once")
    workers: int = setting(4, "processes that decode images for each GPU; 0 does it in the trainer")
    threads: int = setting(0, "CPU threads for each process; 0 leaves it to PyTorch")
    eval_every: int = setting(250, "optimiser steps between validations; 0 validates only at the end")
    save_every: int = setting(250, "optimiser steps between checkpoints; 0 saves only when it is told to stop")
    keep_every: int = setting(0, "optimiser steps between models kept for infer.py and eval.py; 0 keeps only the last")
    tensorboard: bool = setting(False, "also write the figures of metrics.jsonl for TensorBoard")

    @property
    def trained_latent_steps(self) -> range:
        """The T that a model trained with these settings can be trusted at."""
        varied = range(1, max(DRAWN_LATENT_STEPS) + 1)
        return varied if self.vary_latent_steps else range(self.latent_steps, self.most_latent_steps + 1)

    @property
    def most_latent_steps(self) -> int:
        """The largest T that training can take."""
        if self.vary_latent_steps:
            return max(self.latent_steps, *DRAWN_LATENT_STEPS)
        return self.latent_steps + self.extra_latent_steps

    @property
    def lambdas(self) -> dict[str, float]:
        """Eq. 11's weights, by the name of their loss."""
        return {name.removeprefix("lambda_"): value for name, value in vars(self).items() if name.startswith("lambda_")}


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "regformer_width": 256,
        "lambda_attn": 1.0,
        "steps": 0,
        "epochs": 1.0,
        "batch_size": 16,
        "lr": 5e-5,
        "regformer_lr": 1e-3,
        "warmup": 0.1,
        "token_budget": 2048,
        "checkpointing": False,
        "cache_images": True,
        "workers": 0,
        "eval_every": 25,
        "save_every": 25,
    },
    "toy": {
        "model": TOY,
        "data": TOY,
        "latent_steps": 10,  # one to find the arrow, one for each of eight hops, and one to name the shape
        "vary_latent_steps": True,  # the gradient through ten steps is so noisy at first that some seeds never learn
        "assign": "chain",
        "regformer_width": 64,
        "lambda_ans": 0.1,  # this loss starts near 10, and at full weight it can undo the pretrained look-ups
        "lambda_rel": 0.3,
        "lambda_attn": 1.0,  # at 0.3, the steps of some seeds do not learn to follow a trail in time
        "min_visual_tokens": 25,
        "max_visual_tokens": 64,
        "steps": 900,
        "batch_size": 32,
        "lr": 1e-3,
        "regformer_lr": 4e-3,
        "warmup": 0.1,
        "checkpointing": False,
        "workers": 1,
        "threads": 1,
        "eval_every": 200,
        "save_every": 400,
    },
}

# A run that starts from an earlier one keeps these, unless a flag says otherwise.
HEAD_SETTINGS = ("head", "visual_layer", "regformer_width")  # a trained ReGFormer is of no use with other values
STEP_SETTINGS = ("latent_steps", "vary_latent_steps", "extra_latent_steps", "assign")
IMAGE_SETTINGS = ("min_visual_tokens", "max_visual_tokens", "total_visual_tokens")
INHERITED = ("mode", *STEP_SETTINGS, *HEAD_SETTINGS, "min_visual_tokens", "max_visual_tokens", "lora")
# What `ReGuLaR.from_pretrained` takes. The other settings are those of train.py's loop.
MODEL_SETTINGS = ("mode", "latent_steps", *HEAD_SETTINGS, *IMAGE_SETTINGS, "lora", "dtype", "checkpointing")
# These change nothing that the optimiser sees, apart from rounding, so they may differ when a run is resumed.
OUTPUT_SETTINGS = ("eval_every", "save_every", "keep_every", "tensorboard")
FREE_ON_RESUME = ("token_budget", "checkpointing", "cache_images", "workers", "threads", *OUTPUT_SETTINGS)


def make_parser() -> argparse.ArgumentParser:
    """Only the flags that were given end up in the namespace, so that they can be laid over a preset."""
    parser = argparse.ArgumentParser(description="Train ReGuLaR or one of its baselines.", allow_abbrev=False)
    parser.add_argument("--out", help="the run's folder (default: a new one under out/, named after the preset)")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or else the latest unfinished one"
    )
    parser.add_argument(
        "--resume-or-start", action="store_true", help="start a run in --out, or go on with the one these flags began"
    )
    parser.add_argument("--config", help="DeepSpeed's JSON; for use under the deepspeed command")
    parser.add_argument("--device", default="auto", help=ABOUT_DEVICE)
    parser.add_argument("--allow-cpu", action="store_true", help="run the paper's preset even if there is no GPU")
    parser.add_argument("--local_rank", help="added by the deepspeed command")
    for f in fields(Config):
        others = "".join(f", {name}: {values[f.name]}" for name, values in PRESETS.items() if f.name in values)
        kind: dict[str, Any] = {"type": f.type, "choices": f.metadata["choices"]}
        if f.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        help = f"{f.metadata['help']} (default: {f.default}{others})"
        parser.add_argument(flag(f.name), default=argparse.SUPPRESS, help=help, **kind)
    return parser


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help=ABOUT_DEVICE)
    parser.add_argument("--dtype", default="auto", choices=DTYPES, help=f"{ABOUT_DTYPE} (default: auto)")


def add_asking_flags(parser: argparse.ArgumentParser, several_models: bool = False) -> None:
    """The flags that infer.py and eval.py share."""
    parser.add_argument(
        "--checkpoint",
        action=Once,
        nargs="+" if several_models else None,
        help="a run's folder, a stock model, or `starter` (default: the latest run under out/ that is not a toy)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=whole_number(1),
        default=MAX_NEW_TOKENS,
        help="the longest reply (default: %(default)s)",
    )
    parser.add_argument("--batch-size", type=whole_number(1), default=16, help="questions at a time (default: 16)")
    as_trained = "(default: as in training; for a stock model, the paper's {})"
    parser.add_argument(
        "--min-visual-tokens",
        type=whole_number(1),
        help=f"Qwen enlarges an image to this many tokens {as_trained.format(Config.min_visual_tokens)}",
    )
    parser.add_argument(
        "--max-visual-tokens",
        type=whole_number(1),
        help=f"Qwen shrinks an image to this many tokens {as_trained.format(Config.max_visual_tokens)}",
    )
    add_machine_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"must be {most} or less")
        return int(text)

    return number


class Once(argparse.Action):
    """For a flag that would silently lose its first value if it were given twice."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, *_: Any) -> None:  # type: ignore[override]
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag(self.dest)} may be given only once")
        setattr(args, self.dest, value)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {f.name: getattr(args, f.name) for f in fields(Config) if hasattr(args, f.name)}
    if "steps" in given and "epochs" in given:
        raise UserError("give --steps or --epochs, not both")
    if "steps" in given or "epochs" in given:
        given = {"steps": 0, "epochs": 0.0} | given
    return given


def make_config(given: dict[str, Any], earlier: Config | None = None) -> Config:
    """The preset, then what an earlier run hands down, then the flags."""
    preset = given.get("preset", earlier.preset if earlier else "paper")
    inherited = {name: getattr(earlier, name) for name in INHERITED} if earlier else {}
    if earlier and earlier.mode != "regular":
        del inherited["latent_steps"], inherited["vary_latent_steps"]
    defaults = {"preset": preset} | PRESETS[preset]
    if "latent_steps" in given or "extra_latent_steps" in given:
        defaults["vary_latent_steps"] = False  # the flags say which T to train at
    config = Config(**defaults | inherited | given)
    config = replace(config, **implied_by(config, given) | given)
    if earlier:
        check_can_go_on(config, earlier)
    check_latent_steps(config)
    check(config)
    return config


def implied_by(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that depend on other settings."""
    implied: dict[str, Any] = {"total_visual_tokens": max(config.total_visual_tokens, config.max_visual_tokens)}
    if config.lora:
        implied["lr"] = max(config.lr, LORA_LR)
    if config.mode != "regular":
        implied |= {"latent_steps": 0, "vary_latent_steps": False}
    if config.mode != "regular" or config.vary_latent_steps or "latent_steps" in given:
        implied["extra_latent_steps"] = 0
    return implied


def check_can_go_on(config: Config, earlier: Config) -> None:
    if earlier.lora and config.lora != earlier.lora:
        raise UserError(f"{config.model} is a LoRA run, and can only go on with its own --lora {earlier.lora}")
    for name in HEAD_SETTINGS:
        if earlier.mode == config.mode == "regular" and getattr(config, name) != getattr(earlier, name):
            raise UserError(f"{config.model} can only go on with its own {flag(name)} {getattr(earlier, name)}")


def check_latent_steps(config: Config) -> None:
    if config.latent_steps > MAX_LATENT_STEPS:
        raise UserError(f"--latent-steps is {config.latent_steps}; the limit is {MAX_LATENT_STEPS}")
    if config.extra_latent_steps and (config.mode != "regular" or config.vary_latent_steps):
        raise UserError("--extra-latent-steps goes with --mode regular, and not with --vary-latent-steps")
    if config.most_latent_steps > MAX_LATENT_STEPS:
        raise UserError(f"--extra-latent-steps takes T to {config.most_latent_steps}; the limit is {MAX_LATENT_STEPS}")
    if config.vary_latent_steps and config.latent_steps > max(DRAWN_LATENT_STEPS):
        raise UserError(
            f"--vary-latent-steps trains at T = 1 to {max(DRAWN_LATENT_STEPS)}, so --latent-steps cannot be "
            f"{config.latent_steps}. To train at that T, give --no-vary-latent-steps"
        )


def check(config: Config) -> None:
    for f in fields(Config):
        value = getattr(config, f.name)
        if f.type in (int, float) and not f.metadata["least"] <= value < math.inf:
            raise UserError(f"{flag(f.name)} is {value}; it must be {f.metadata['least']} or more, and finite")
        if f.metadata["choices"] and value not in f.metadata["choices"]:
            raise UserError(f"{flag(f.name)} is {value!r}; it must be one of {', '.join(f.metadata['choices'])}")
    if not (config.steps or config.epochs):
        raise UserError("--steps or --epochs must be more than 0")
    if config.warmup > 1:
        raise UserError("--warmup is a share of the steps, from 0 to 1")
    if config.regformer_width % 8:
        raise UserError("--regformer-width must be a multiple of 8, the number of heads")
    if config.min_visual_tokens > config.max_visual_tokens:
        raise UserError("--min-visual-tokens is past --max-visual-tokens")
    if config.mode == "regular" and not config.latent_steps:
        raise UserError("for --latent-steps 0, use --mode sft")
    if config.mode != "regular" and (config.latent_steps or config.vary_latent_steps):
        raise UserError(f"--mode {config.mode} takes no --latent-steps and no --vary-latent-steps; --mode regular does")
