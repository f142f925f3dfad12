"""A run's folder, and loading a model from one. docs/usage.md lists its files.

    model, prompter, run = runs.load("out/small")

`assemble` is the one place where a model is put together, for training and for answering.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from backbones.backbone import Backbone, load_stock, saved_settings
from backbones.edits import FEEDBACK, added_weights, feedback_digest, load_added
from backbones.folders import digest_of, find, local_folder
from backbones.prompt import Prompter
from common.errors import UserError, blaming
from common.examples import FORMAT
from common.files import write_json
from common.latest import KEPT, read_record
from common.machine import Machine, choose_machine
from config import INHERITED, Config, flag
from model import ReGuLaR
from regformer import ReGFormer
from variants.similarity import SimilarityReGFormer

OF_A_RUN = ("relations.json", "regformer.safetensors", "adapter_config.json")  # no stock model has these


@dataclass(frozen=True)
class Run:
    """What run.json and relations.json record. Format 1 has none of the fields after `finished`."""

    folder: Path
    config: Config
    base: str  # the pretrained model: a name on the hub, an absolute path, or a path inside the folder
    data: dict[str, str]  # digests of the examples and of their images
    relations: list[str]  # in the order of ReGFormer's labels
    finished: bool = False
    format: int = FORMAT
    identities: dict[str, dict[str, str]] = field(default_factory=dict)  # the contents of "base" and of "model"
    held_out: list[int] | None = None  # the examples' places in their file
    feedback: str = ""  # a digest of the code of model.Feedback; formats 1 and 2 have none
    time: float = 0  # when run.json was written
    export_of: str = ""  # "run" or "starter", if `prepare.py export` wrote it

    @classmethod
    def read(cls, folder: str | Path) -> "Run | None":
        """The run in a folder, or None if this is no run's folder."""
        path = Path(folder) / "run.json"
        record = read_record(path)
        if record is None:
            return None
        if record["format"] > FORMAT:
            raise UserError(f"{path}: format {record['format']}, but this release reads up to {FORMAT}; update it")
        with blaming(f"{path}: damaged"):
            config = config_of(record["settings"], path)
            known = {key: record[key] for key in ("base", "data", "finished", "format")}
            known |= {
                key: record[key] for key in ("identities", "held_out", "feedback", "time", "export_of") if key in record
            }
        return cls(path.parent, config, relations=read_relations(path.parent), **known)

    def write(self) -> None:
        write_json(self.folder / "relations.json", self.relations)
        record = {"format": self.format, "finished": self.finished, "base": self.base, "data": self.data}
        if self.export_of:  # it is no newer than its source
            record |= {"export_of": self.export_of, "time": self.time}
        else:
            record |= {"name": self.folder.resolve().name, "time": time.time()}
        record |= {"settings": asdict(self.config)}
        record |= {"identities": self.identities, "feedback": self.feedback, "held_out": self.held_out}
        write_json(self.folder / "run.json", record)

    def carried(self) -> dict[str, Any]:
        """What is saved with the weights, so that they load as they were trained even without run.json."""
        settings = {name: getattr(self.config, name) for name in ("preset", *INHERITED, "lambda_rel", "lambda_attn")}
        of_the_base = {"base": self.base, "identities": self.identities} if self.config.lora else {}
        return {"settings": settings, "feedback": self.feedback} | of_the_base

    def note_other_feedback(self) -> None:
        """An edit that adds no weights leaves no other trace."""
        if self.config.mode == "regular" and self.feedback not in ("", feedback_digest()):
            print(f"{self.folder} was trained with another Feedback than the one in model.py", file=sys.stderr)

    def find(self, role: str) -> Path:
        """The folder of the run's "base" or its "model". If that has moved, it is looked for nearby by its contents."""
        name = self.base if role == "base" else self.config.model
        name = str(self.folder / name) if (self.folder / name).is_dir() else name
        if role not in self.identities:
            return local_folder(name)
        around = (Path(name).parent, self.folder.resolve().parent, Path.cwd())
        nearby = (path for parent in around for path in sorted(parent.glob("*/")))
        if found := find(name, self.identities[role], nearby):
            return found.absolute()
        what = "has changed since training" if Path(name).is_dir() else "is gone"
        where = f'as "base" in {self.folder / "run.json"}' if self.finished else "with --model"
        raise UserError(f"{self.folder}: its {role}, {name}, {what}; give the original's new place {where}")

    @property
    def regformer_file(self) -> Path:
        return self.folder / "regformer.safetensors"

    @property
    def photos_file(self) -> Path:
        return self.folder / "trained_photos.npz"


def config_of(settings: dict[str, Any], where: Path) -> Config:
    if unknown := sorted(settings.keys() - vars(Config()).keys()):
        raise UserError(f'{where}: has the setting "{unknown[0]}", which this code lacks; use the code that trained it')
    return replace(Config(total_visual_tokens=0, min_warmup=0), **settings)  # runs that do not record these had neither


def read_relations(folder: Path) -> list[str]:
    path = folder / "relations.json"
    with blaming(f"{path}: damaged"):
        return list(map(str, json.loads(path.read_bytes()))) if path.exists() else []


def finished_run(folder: Path) -> Run | None:
    """The run whose model is in a folder; None for a stock model."""
    run, carried = Run.read(folder), saved_settings(folder)
    if run and not run.finished:
        kept = f", or name one of the models in {folder / KEPT}" if (folder / KEPT).exists() else ""
        raise UserError(f"{folder}: this run has not finished; go on with `train.py --resume --out {folder}`{kept}")
    if carried is None:
        if not run and (found := [name for name in OF_A_RUN if (folder / name).exists()]):
            raise UserError(f"{folder}: has {found[0]} but no run.json to say how it was trained; copy that in too")
        return run
    config = config_of(carried["settings"], folder)
    if not run:
        known = {key: carried[key] for key in ("identities", "feedback") if key in carried}
        return Run(folder, config, carried.get("base", ""), {}, read_relations(folder), finished=True, **known)
    if differing := [name for name in INHERITED if getattr(config, name) != getattr(run.config, name)]:
        raise UserError(
            f"{folder}: its run.json and its weights disagree on {flag(differing[0])}; one is another run's"
        )
    return run


def make_prompter(folder: Path, base: Path, config: Config) -> Prompter:
    return Prompter(str(folder), config.mode, config.min_visual_tokens, config.max_visual_tokens, str(base))


def assemble(
    stock: PreTrainedModel, config: Config, relations: int, trained: Run | None, training: bool = False
) -> ReGuLaR:
    """Wrap a pretrained model with the latent loop, and add LoRA and ReGFormer: a trained run's, or else new ones.

    With no relations to tell apart there is no ReGFormer.
    """
    backbone = Backbone(stock, config.checkpointing, config.visual_layer)
    if trained and trained.config.lora:
        backbone.load_lora(trained.folder)
    elif config.lora:
        backbone.add_lora(config.lora)

    regformer = None
    if config.mode == "regular" and relations:
        head = SimilarityReGFormer if config.head == "similarity" else ReGFormer
        regformer = head(backbone.width, relations, config.regformer_width)
        if trained and trained.regformer_file.exists():
            load_regformer(regformer, trained)
        regformer.to(stock.dtype)
    model = ReGuLaR(backbone, config.latent_steps, regformer)

    # The rest is for code that has been edited to hold more weights.
    carried = saved_settings(trained.folder) if trained else None
    added = carried.get("added", []) if carried else []
    if config.mode != "regular":  # a baseline takes no steps
        del model.loop.feedback
        added = [name for name in added if not name.startswith(FEEDBACK)]
    for weight in added_weights(model).values():
        if weight.is_floating_point():
            weight.data = weight.data.to(stock.dtype)
    if trained or not training:
        load_added(model, trained.folder if trained else Path(stock.name_or_path), added, may_be_new=training)
    if trained:
        trained.note_other_feedback()
    return model


def load_regformer(regformer: ReGFormer, run: Run) -> None:
    """Relations that the run does not know, which come last, keep their new weights."""
    with blaming(f"{run.regformer_file}: damaged, or another run's"):
        weights = load_file(run.regformer_file)
        if len(weights["f_rel.3.bias"]) != len(run.relations):
            raise UserError(f"{run.folder}: relations.json is missing, or does not list the labels of its ReGFormer")
        for name in ("f_rel.3.weight", "f_rel.3.bias"):
            weights[name] = torch.cat([weights[name].float(), regformer.get_parameter(name)[len(run.relations) :]])
        regformer.load_state_dict(weights)


class SavedModel:
    """What --checkpoint names: a finished run or a stock model, by its folder or its name on the hub."""

    def __init__(self, name: str, machine: Machine | None = None) -> None:
        self.name, self.folder, self.machine = name, local_folder(name), machine or choose_machine()
        self.run = finished_run(self.folder)
        self.config = self.run.config if self.run else Config(mode="sft", latent_steps=0)
        self.backbone = self.run.find("base") if self.run and self.config.lora else self.folder
        head_was_trained = self.config.lambda_rel or self.config.lambda_attn
        self.relations = (
            self.run.relations if self.run and head_was_trained and self.run.regformer_file.exists() else []
        )
        self.relation_names = self.relations if self.config.lambda_rel else []  # without Eq. 9, its labels are random

    def note_untrained(self, T: int) -> None:
        if T not in (trained := self.config.trained_latent_steps):
            span = f"{trained[0]} to {trained[-1]}" if len(trained) > 1 else trained[0]
            print(f"{self.name} was trained at T = {span}, so its answers at T = {T} may be worse", file=sys.stderr)

    def prompter(self) -> Prompter:
        has_processor = (self.folder / "tokenizer.json").exists()
        return make_prompter(self.folder if has_processor else self.backbone, self.backbone, self.config)

    def load(self, latent_steps: int | None = None, probe: bool = False) -> ReGuLaR:
        if latent_steps and self.config.mode != "regular":
            raise UserError(f"{self.name} was not trained with latent steps; leave out --latent-steps")
        config = self.config if latent_steps is None else replace(self.config, latent_steps=latent_steps)
        self.note_untrained(config.latent_steps)
        stock = load_stock(str(self.backbone), getattr(torch, self.machine.dtype))
        model = assemble(stock, config, len(self.relations) if probe else 0, self.run)
        return model.requires_grad_(False).to(self.machine.device).eval()

    def fingerprint(self) -> str:
        """Changes with any of its files that its replies and scores depend on."""
        # Not every JSON file: one that the user adds, such as saved scores, must not restart a killed evaluation.
        parts = ["*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "chat_template*"]
        parts += ["run.json", "relations.json"]
        return digest_of(
            {path for place in (self.backbone, self.folder) for part in parts for path in place.glob(part)}
        )


def load(
    name: str, latent_steps: int | None = None, probe: bool = False, device: str = "auto", dtype: str = "auto"
) -> tuple[ReGuLaR, Prompter, Run | None]:
    """A finished run, or a stock model, ready to answer. With `probe`, its ReGFormer too if it has one."""
    saved = SavedModel(name, choose_machine(device, dtype))
    prompter = saved.prompter()  # first, since it is the quicker to fail
    run = saved.run if saved.config.lambda_rel or not saved.run else replace(saved.run, relations=[])
    return saved.load(latent_steps, probe), prompter, run
