"""`prepare.py export`: a finished run as one model to share, with no trace of its data or its machine."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from common.console import UserError
from common.files import new_folder
from common.machine import choose_machine
from config import TOY
from saving.identity import STARTER
from saving.pretrained import Pretrained
from saving.run import Run
from saving.snapshot import take_snapshot
from saving.write import write_model

if TYPE_CHECKING:
    from model import ReGuLaR


def run_to_export(name: str, folder: Path) -> Pretrained:
    """It is to be loaded in the precision that it was trained in."""
    if folder.exists():
        raise UserError(f"{folder}: exists already; give a new folder as --out")
    found = Pretrained.find(name)
    if not found.run:
        raise UserError(f"{name}: a stock model, and not a run of train.py")
    return replace(found, config=replace(found.config, dtype=choose_machine("cpu", found.config.dtype).dtype))


def write_export(model: "ReGuLaR", pretrained: Pretrained, folder: Path) -> None:
    """An adapter is merged into its base."""

    def public(name: str) -> str:
        return "a local model" if Path(name).is_absolute() else name

    run = pretrained.run
    assert run
    config = replace(run.config, model=public(run.config.model), data=TOY if run.config.data == TOY else "")
    origin = run.export_of or (STARTER.name if run.folder.resolve() == STARTER.resolve() else "run")
    with new_folder(folder) as partial:
        shared = Run(partial, config, public(run.base), data={}, relations=run.relations if model.regformer else [])
        shared = replace(shared, feedback=run.feedback, time=run.time, export_of=origin, own_loop=run.own_loop)
        write_model(model, take_snapshot(model, merge=True), shared)
