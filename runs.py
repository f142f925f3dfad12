"""A run's folder: its record, loading its model, and finding the latest one. docs/usage.md lists its files.

    model, prompter, run = runs.load("out/small")

`assemble` is the one place where a model is put together, for training and for answering.
"""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from backbones.backbone import KEPT, STARTER, Backbone, digest_of, find, load_stock, local_folder, saved_settings
from backbones.edits import feedback_digest, load_added
from backbones.prompt import Prompter
from common.console import UserError, blaming
from common.files import write_json
from common.machine import Machine, choose_machine
from common.records import read_record
from common.variants import SimilarityReGFormer
from config import INHERITED, Config, flag
from model import ReGuLaR
from regformer import ReGFormer

FORMAT = 3  # of runs
OF_A_RUN = ("relations.json", "regformer.safetensors", "adapter_config.json")  # no stock model has these


@dataclass(frozen=True)
class Run:
    """What run.json and relations.json record. An older run may lack the fields that have a default."""

    folder: Path
    config: Config
    base: str  # the pretrained model: a name on the hub, an absolute path, or a path inside the folder
    data: dict[str, str]  # digests of the examples and of their images
    relations: list[str]  # in the order of ReGFormer's labels
    finished: bool = False
    format: int = FORMAT
    identities: dict[str, dict[str, str]] = field(default_factory=dict)  # the contents of "base" and of "model"
    held_out: list[int] | None = None  # the examples' indices in their file
    feedback: str = ""  # a digest of the code of model.Feedback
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
    if config.mode != "regular":  # a baseline takes no steps
        del model.loop.feedback
    load_added(model, trained.folder if trained else None, may_be_new=training)  # what an edit of the code adds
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

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any of its files that its replies and scores depend on."""
        # Not every JSON file: one that the user adds, such as saved scores, must not restart a killed evaluation.
        parts = ["*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "chat_template*"]
        parts += ["run.json", "relations.json"]
        return digest_of(
            {path for folder in (self.backbone, self.folder) for part in parts for path in folder.glob(part)}
        )


def load(
    name: str, latent_steps: int | None = None, probe: bool = False, device: str = "auto", dtype: str = "auto"
) -> tuple[ReGuLaR, Prompter, Run | None]:
    """A finished run, or a stock model, ready to answer. With `probe`, its ReGFormer too if it has one."""
    saved = SavedModel(name, choose_machine(device, dtype))
    prompter = saved.prompter()  # first, since it is the quicker to fail
    run = replace(saved.run, relations=saved.relation_names) if saved.run else None
    return saved.load(latent_steps, probe), prompter, run


# Which model is meant when none is named: the run under out/ that recorded the latest time, or else the starter.

RUNS = Path("out")
NAME_ONE = "give --checkpoint: a run, a stock model, or `starter`"


class Found(NamedTuple):
    """A run under out/. Of two, the greater is the later, or else the original of a copy."""

    time: float
    is_original: bool
    folder: Path
    finished: bool
    is_toy: bool  # or an export of the starter: neither is the user's own model
    mode: str


def find_runs() -> tuple[list[Found], list[UserError]]:
    """The runs, and what is wrong with each whose run.json cannot be read."""
    found, errors = [], []
    for folder in run_folders(RUNS):
        try:
            record = read_record(folder / "run.json") or {}
        except UserError as error:
            errors.append(error)
            continue
        if isinstance(settings := record.get("settings"), dict):
            is_original, finished = record.get("name") == folder.name, bool(record.get("finished"))
            is_toy = "toy" in (settings.get("preset"), settings.get("model")) or record.get("export_of") == STARTER.name
            found.append(Found(record.get("time", 0), is_original, folder, finished, is_toy, settings.get("mode", "")))
        elif (folder / "relations.json").exists():
            errors.append(UserError(f"{folder}: holds a run's weights, but not its run.json"))
    return found, errors


def run_folders(parent: Path, depth: int = 5) -> Iterator[Path]:
    """Those that hold a run.json or a run's weights. A run's own folders, such as kept/, are not searched."""
    for folder in sorted(parent.glob("[!.]*/")) if depth else ():
        if (folder / "run.json").exists() or (
            (folder / "relations.json").exists() and any(folder.glob("*.safetensors"))
        ):
            yield folder
        else:
            yield from run_folders(folder, depth - 1)


def latest(found: list[Found], errors: list[UserError]) -> Path | None:
    for error in errors:
        print(f"passing over {error}", file=sys.stderr)
    if len(found) > 1 and not any(run.time for run in found):
        names = ", ".join(str(run.folder) for run in found)
        raise UserError(f"{names}: these runs did not record which is the latest; name one")
    return max(found).folder if found else None


def latest_unfinished() -> Path | None:
    found, errors = find_runs()
    return latest([run for run in found if not run.finished], errors)


def one_with_latent_steps() -> str:
    """A name to offer someone who wants the probe, and has a baseline."""
    runs = [run for run in find_runs()[0] if run.finished and not run.is_toy and run.mode == "regular"]
    return str(max(runs).folder) if runs else STARTER.name


def default_checkpoint(or_starter: bool) -> str:
    """The latest finished run that is not a toy. The starter never stands in for a run of the user's own."""
    found, errors = find_runs()
    finished = [run for run in found if run.finished and not run.is_toy]
    unfinished = ", ".join(str(run.folder) for run in found if not run.finished and not run.is_toy)
    if finished:
        note = f"; not yet finished: {unfinished}" if unfinished else ""
        folder = latest(finished, errors)
        baseline = "" if max(finished).mode == "regular" else f", a baseline (--mode {max(finished).mode})"
        print(f"using {folder}{baseline}{note}", file=sys.stderr)
        return str(folder)
    if unfinished:
        raise UserError(f"{unfinished}: not finished. Go on with `train.py --resume`, or {NAME_ONE}")
    if errors:
        raise UserError(f"{errors[0]}. Mend it, or {NAME_ONE}")
    if not or_starter:
        raise UserError(
            f"no finished run under {RUNS}/, toys apart. Train one with `python train.py --preset small --data FILE`, "
            f"or {NAME_ONE}"
        )
    print(
        f"using the starter: a small adapter for SmolVLM-256M, and not the paper's model; see {STARTER / 'README.md'}",
        file=sys.stderr,
    )
    return str(STARTER)
