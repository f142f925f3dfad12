"""A run's folder, and loading a model from one. docs/usage.md lists its files.

    model, prompter, run = runs.load("out/small")

`assemble` is the one place where a model is put together, for training and for answering.
"""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import cached_file

from backbones.backbone import Backbone
from backbones.prompt import Prompter
from common.errors import UserError
from common.files import digest, write_json
from config import TOY, Config
from model import ReGuLaR, load_qwen
from regformer import ReGFormer
from variants.similarity import SimilarityReGFormer

FORMAT = 1
RUNS = Path("out")


@dataclass(frozen=True)
class Run:
    """What run.json and relations.json record."""

    folder: Path
    config: Config
    base: str  # the pretrained model: a name on the hub, an absolute path, or a path inside the folder
    data: dict[str, str]  # digests of the examples and of their images
    relations: list[str]  # in the order of ReGFormer's labels
    finished: bool = False

    @classmethod
    def read(cls, folder: str | Path) -> "Run | None":
        """The run in a folder, or None if this is no run's folder."""
        path = Path(folder) / "run.json"
        if not path.is_file():
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != FORMAT:
                raise UserError(f"{path}: format {record['format']}, but this release reads format {FORMAT}; update it")
            path = path.with_name("relations.json")
            relations = json.loads(path.read_bytes())
            config = Config(**record["settings"])
            return cls(path.parent, config, record["base"], record["data"], relations, record["finished"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path}: damaged ({error!r})") from None

    @classmethod
    def read_finished(cls, folder: str | Path) -> "Run | None":
        run = cls.read(folder)
        if run and not run.finished:
            raise UserError(f"{folder}: this run has not finished; go on with `train.py --resume --out {folder}`")
        return run

    def write(self) -> None:
        write_json(self.folder / "relations.json", self.relations)
        record = {"finished": self.finished, "base": self.base, "data": self.data, "settings": asdict(self.config)}
        write_json(self.folder / "run.json", {"format": FORMAT} | record)

    @property
    def base_model(self) -> str:
        return str((self.folder / self.base).resolve()) if (self.folder / self.base).is_dir() else self.base

    @property
    def regformer_file(self) -> Path:
        return self.folder / "regformer.safetensors"


def recent_runs() -> list[Run]:
    """The runs under out/, the one that was last written to first."""
    paths = sorted(RUNS.glob("*/run.json"), key=lambda path: -path.stat().st_mtime_ns)
    return [run for path in paths if (run := Run.read(path.parent))]


def latest() -> str:
    """The folder of the most recent finished run that is not a toy."""
    for run in recent_runs():
        if run.finished and not (run.config.preset == "toy" or run.config.model == TOY):
            print(f"using {run.folder}", file=sys.stderr)
            return str(run.folder)
    raise UserError(
        f"no finished run under {RUNS}/, toys apart. Train one with `python train.py --preset small --data FILE`, "
        "or name a run or a stock model with --checkpoint"
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_dtype() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"


def make_prompter(backbone: str, config: Config) -> Prompter:
    return Prompter(backbone, config.mode, config.min_visual_tokens, config.max_visual_tokens)


def assemble(qwen: PreTrainedModel, config: Config, relations: int, trained: Run | None) -> ReGuLaR:
    """Wrap a pretrained model with the latent loop, and add LoRA and ReGFormer: a trained run's, or else new ones.

    With no relations to tell apart there is no ReGFormer.
    """
    backbone = Backbone(qwen, config.checkpointing, config.visual_layer)
    if trained and trained.config.lora:
        backbone.load_lora(trained.folder)
    elif config.lora:
        backbone.add_lora(config.lora)

    regformer = None
    if config.mode == "regular" and relations:
        head = SimilarityReGFormer if config.head == "similarity" else ReGFormer
        regformer = head(backbone.width, relations, config.regformer_width)
        if trained and trained.regformer_file.exists():
            load_regformer(regformer, trained.regformer_file)
        regformer.to(qwen.dtype)
    return ReGuLaR(backbone, config.latent_steps, regformer)


def load_regformer(regformer: ReGFormer, path: Path) -> None:
    """Relations that the file does not know, which come last, keep their new weights."""
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path}: damaged ({error})") from None
    for name, new in regformer.state_dict().items():
        weights[name] = torch.cat([weights[name].float(), new[len(weights[name]) :]])
    regformer.load_state_dict(weights)


class SavedModel:
    """What --checkpoint names: a finished run, or a stock model. No weights are read before `load`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.run = Run.read_finished(name)
        self.config = self.run.config if self.run else Config(mode="sft", latent_steps=0)
        self.backbone = self.run.base_model if self.run and self.config.lora else name
        self.relations = self.run.relations if self.run and self.run.regformer_file.exists() else []

    def prompter(self) -> Prompter:
        return make_prompter(self.backbone, self.config)

    def load(self, latent_steps: int | None = None, probe: bool = False) -> ReGuLaR:
        if latent_steps and self.config.mode != "regular":
            raise UserError(f"{self.name} was not trained with latent steps; leave out --latent-steps")
        config = self.config if latent_steps is None else replace(self.config, latent_steps=latent_steps)
        qwen = load_qwen(self.backbone, getattr(torch, default_dtype()))
        model = assemble(qwen, config, len(self.relations) if probe else 0, self.run)
        return model.requires_grad_(False).to(default_device()).eval()

    def fingerprint(self) -> str:
        """Changes with any of its files that its replies depend on: weights, tokenizer, template and settings."""
        on_hub = not Path(self.backbone).is_dir()
        commit = Path(cached_file(self.backbone, "config.json")).parent.name if on_hub else ""
        # Not every JSON file: one that the user adds, such as saved scores, must not restart a killed evaluation.
        parts = ["*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "chat_template*", "run.json"]
        paths = {path for place in (self.backbone, self.name) for part in parts for path in Path(place).glob(part)}
        return commit + "".join(sorted(map(digest, paths)))


def load(name: str, latent_steps: int | None = None, probe: bool = False) -> tuple[ReGuLaR, Prompter, Run | None]:
    """A finished run, or a stock model, ready to answer. With `probe`, its ReGFormer too if it has one."""
    saved = SavedModel(name)
    return saved.load(latent_steps, probe), saved.prompter(), saved.run
