"""A run's folder: what it holds, how a trained model is written into it, and how one is loaded from it.

run.json                     the format's version, all settings, digests of the data, whether the run finished
config.json, *.safetensors   the backbone (or its LoRA adapter) and its processor, as transformers saves them
regformer.safetensors        ReGFormer; answering does not need it
relations.json               the relation vocabulary, in the order of ReGFormer's labels
held_out.jsonl               the examples that were not trained on
metrics.jsonl, curves.png    the losses
"""

import json
import shutil
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from backbone import Backbone
from config import TOY, Config
from draw import draw_curves
from engine import Engine
from errors import UserError
from files import digest, sync, write_json
from model import ReGuLaR
from prompt import Prompter
from regformer import ReGFormer
from similarity import SimilarityReGFormer

FORMAT = 1
RUNS = Path("out")


@dataclass
class Run:
    folder: Path
    config: Config
    base: str = ""  # the backbone that training starts from: a name, an absolute path, or a path inside the folder
    data: dict[str, str] = field(default_factory=dict)  # digests
    relations: list[str] = field(default_factory=list)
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

    def log(self, record: dict[str, float], draw: bool) -> None:
        """Add a step to metrics.jsonl, and with `draw` bring the curves up to date."""
        with (self.folder / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(record), file=metrics)
        if draw:
            draw_curves(self.folder / "metrics.jsonl", self.folder / "curves.png")

    @property
    def base_model(self) -> str:
        return str((self.folder / self.base).resolve()) if (self.folder / self.base).is_dir() else self.base

    def new_regformer(self, width: int, relations: int) -> ReGFormer:
        head = SimilarityReGFormer if self.config.head == "similarity" else ReGFormer
        return head(width, relations, self.config.regformer_width)

    def regformer(self, width: int, relations: int) -> ReGFormer | None:
        """The trained ReGFormer, if its file is there. Labels past the run's own get fresh weights."""
        path = self.folder / "regformer.safetensors"
        if not path.exists():
            return None
        regformer = self.new_regformer(width, relations)
        try:
            weights = load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path}: damaged ({error})") from None
        for name, fresh in regformer.state_dict().items():
            weights[name] = torch.cat([weights[name].float(), fresh[len(weights[name]) :]])
        regformer.load_state_dict(weights)
        return regformer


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


def default_dtype() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"


def load_prompter(name: str) -> Prompter:
    run = Run.read_finished(name)
    config = run.config if run else Config(mode="sft")
    return Prompter(backbone_of(name), config.mode, config.min_visual_tokens, config.max_visual_tokens)


def backbone_of(name: str) -> str:
    run = Run.read_finished(name)
    return run.base_model if run and run.config.lora else name


def fingerprint(name: str) -> str:
    """Changes with anything in a checkpoint that its replies depend on: weights, tokenizer, template and settings."""
    base = backbone_of(name)
    commit = "" if Path(base).is_dir() else Path(cached_file(base, "config.json")).parent.name  # of a model on the hub
    # Not every JSON file: one that the user adds, such as saved scores, must not make a killed evaluation start over.
    parts = ["*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "chat_template*", "run.json"]
    paths = {path for place in (base, name) for part in parts for path in Path(place).glob(part)}
    return commit + "".join(sorted(map(digest, paths)))


def load(name: str, latent_steps: int | None = None, probe: bool = False) -> tuple[ReGuLaR, Prompter, Run | None]:
    """A finished run, or a stock model, ready to answer. With `probe`, its ReGFormer too if it has one."""
    run, dtype = Run.read_finished(name), getattr(torch, default_dtype())
    config = run.config if run else Config(mode="sft", latent_steps=0)
    if latent_steps and config.mode != "regular":
        raise UserError(f"{name} was not trained with latent steps; leave out --latent-steps")
    prompter, backbone = load_prompter(name), Backbone.load(backbone_of(name), dtype, visual_layer=config.visual_layer)
    if run and config.lora:
        backbone.load_lora(run.folder)
    regformer = run.regformer(backbone.width, len(run.relations)) if run and probe else None
    T = config.latent_steps if latent_steps is None else latent_steps
    model = ReGuLaR(backbone, T, regformer.to(dtype) if regformer else None)
    return model.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu").eval(), prompter, run


def export(run: Run, model: ReGuLaR, prompter: Prompter, engine: Engine) -> None:
    """Write the trained model. The run counts as finished, and loses its checkpoint, only once all is on the disk."""

    def gather(parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
        weights = {}
        for name, parameter in parameters.items():
            with engine.whole([parameter]):  # every rank takes part, though only the first keeps the result
                if engine.rank == 0:
                    weights[name] = parameter.detach().to("cpu", copy=True)
        return weights

    backbone = gather(model.backbone.trained_parameters())
    regformer = gather(dict(model.regformer.named_parameters())) if model.regformer else None

    def write() -> None:
        try:
            model.backbone.save(run.folder, backbone)
            prompter.save(run.folder)
            if regformer:
                save_file(regformer, run.folder / "regformer.safetensors")
        except SafetensorError as error:
            raise UserError(f"{run.folder}: could not write the model ({error}); make room and --resume") from error
        for path in [*run.folder.iterdir(), run.folder]:
            sync(path)
        run.finished = True
        run.write()
        sync(run.folder)
        shutil.rmtree(run.folder / "checkpoints", ignore_errors=True)

    engine.on_first(write)
