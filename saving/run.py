"""What a run's folder records about its model and its training. docs/usage.md lists the folder's files."""

import json
import re
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from common.console import UserError, blaming
from common.files import write_json
from common.records import read_record
from config import INHERITED, MODEL_SETTINGS, Config, flag
from saving.identity import KEPT, find, local_folder
from saving.model_files import saved_settings

FORMAT = 4  # of runs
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
    feedback: list[float] | str = ""  # its rule's fingerprint; in format 3, a digest of the rule's code
    time: float = 0  # when run.json was written
    export_of: str = ""  # "run" or "starter", if `prepare.py export` wrote it
    own_loop: bool = False  # it was not trained by train.py, so only the model's own settings are known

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
            optional = ("identities", "held_out", "feedback", "time", "export_of", "own_loop")
            known |= {key: record[key] for key in optional if key in record}
        return cls(path.parent, config, relations=read_relations(path.parent), **known)

    def write(self) -> None:
        write_json(self.folder / "relations.json", self.relations)
        record = {"format": self.format, "finished": self.finished, "base": self.base, "data": self.data}
        if self.export_of:  # it is no newer than its source
            record |= {"export_of": self.export_of, "time": self.time}
        else:
            name = re.sub(r"^\.(.+)\.\w+\.partial$", r"\1", self.folder.resolve().name)  # the name that it will take
            record |= {"name": name, "time": time.time()}
        if self.own_loop:
            record |= {"own_loop": True, "settings": {name: getattr(self.config, name) for name in MODEL_SETTINGS}}
        else:
            record |= {"settings": asdict(self.config)}
        record |= {"identities": self.identities, "feedback": self.feedback, "held_out": self.held_out}
        write_json(self.folder / "run.json", record)

    def carried(self) -> dict[str, Any]:
        """What is saved with the weights, so that they load as they were trained even without run.json."""
        settings = {name: getattr(self.config, name) for name in ("preset", *INHERITED, "lambda_rel", "lambda_attn")}
        of_the_base = {"base": self.base, "identities": self.identities} if self.config.lora else {}
        return {"settings": settings, "feedback": self.feedback} | of_the_base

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
