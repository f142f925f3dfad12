"""Writing a model into a folder, as `ReGuLaR.from_pretrained` and transformers load it."""

import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import load_file

from backbones.backbone import Backbone
from backbones.weights import save_weights
from common.console import UserError
from common.files import ROOT, lock, numbered, sync
from common.machine import is_sharded, on_first_rank
from config import IMAGE_SETTINGS, Config
from saving.card import card
from saving.feedback import FEEDBACK, can_be_exported, feedback_source, fingerprint
from saving.identity import name_of
from saving.model_files import (
    ADDED,
    NEEDS_MERGING,
    NEEDS_OUR_CLASS,
    NEEDS_OUR_CODE,
    saved_settings,
    write_adapter,
    write_whole,
)
from saving.run import Run, read_relations
from saving.snapshot import Snapshot, take_snapshot
from variants import OTHER_HEADS

if TYPE_CHECKING:
    from model import ReGuLaR

MODELING = "modeling_regular.py"
MODELING_PY = (ROOT / "saving" / MODELING).read_text(encoding="utf-8")


def save_model(model: "ReGuLaR", folder: Path, run: Run | None) -> None:
    """With a run's record, into the run's own folder. Without one, into a new folder."""
    snapshot = take_snapshot(model)

    def write() -> None:
        if run:
            write_model(model, snapshot, replace(run, folder=folder))
        else:
            write_to_new_folder(model, snapshot, folder.resolve())

    if any(map(is_sharded, model.parameters())):
        on_first_rank(write)
    else:  # this process has all of the model, so it waits for no other
        write()


def write_to_new_folder(model: "ReGuLaR", snapshot: Snapshot, folder: Path) -> None:
    """The files are written inside the folder and then moved up, since it may be a mount or the working directory.

    Under DDP, any ranks may call. They take turns, and all but the first find that the model is there already.
    """
    with ExitStack() as stack:
        lock(folder / ".saving", stack, wait=True)
        partial = Path(stack.enter_context(TemporaryDirectory(prefix=".", dir=folder)))
        run = write_model(model, snapshot, record_of(model, partial))
        if hold_the_same_model(partial, folder):
            return
        free = next(path for path in numbered(folder) if not (path.is_file() or names_in(path)))
        free.mkdir(exist_ok=True)
        (partial / "run.json").unlink()  # it comes last, and says that the model is complete
        for file in list(partial.iterdir()):
            shutil.move(file, free)
        mark_as_finished(replace(run, folder=free))
    if free != folder:  # an error, or the old model would pass for this one; but the training is not lost
        raise UserError(f"{folder}: is in use and was left as it is, so the model was saved to {free}")


def names_in(folder: Path) -> set[str]:
    """Without what a fresh volume or a new repository holds."""
    return {path.name for path in folder.glob("[!.]*")} - {"lost+found"}


def hold_the_same_model(new: Path, folder: Path) -> bool:
    def same_weights(name: str) -> bool:
        ours, theirs = load_file(new / name), load_file(folder / name)
        return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)

    return (
        names_in(new) == names_in(folder)
        and (saved_settings(new), read_relations(new)) == (saved_settings(folder), read_relations(folder))
        and all(same_weights(path.name) for path in new.glob("*.safetensors"))
    )


def record_of(model: "ReGuLaR", folder: Path) -> Run:
    """What can be told from the model itself, when it was trained by a loop of the user's own."""
    backbone, head = model.backbone, model.regformer
    config = Config(
        mode=model.prompter.mode,
        latent_steps=model.T,
        head=next((name for name, head_class in OTHER_HEADS.items() if isinstance(head, head_class)), "paper"),
        visual_layer=backbone.decoder.visual_layer,
        regformer_width=head.d_r if head else Config.regformer_width,
        lora=backbone.lora_rank,
        dtype=str(backbone.stock.dtype).removeprefix("torch."),
        checkpointing=backbone.decoder.checkpointing,
        **{name: getattr(model.prompter, name) for name in IMAGE_SETTINGS},
    )
    identities = {"base": backbone.identity} if config.lora else {}
    run = Run(folder, config, name_of(backbone.folder), data={}, relations=model.relations, identities=identities)
    return replace(run, feedback=fingerprint(model), own_loop=True)


def guard_of(model: "ReGuLaR", snapshot: Snapshot) -> str:
    """What stock code is told when it would not run the model as it was trained. Empty if it would."""
    is_plain = model.prompter.mode == "sft"
    if snapshot.is_adapter:
        return NEEDS_MERGING if snapshot.added or not is_plain else ""
    stands_alone = can_be_exported(model) if model.prompter.has_latent_markers else feedback_source()
    if any(not name.startswith(FEEDBACK) for name in snapshot.added) or not (is_plain or stands_alone):
        return NEEDS_OUR_CODE
    return "" if is_plain else NEEDS_OUR_CLASS


def modeling_source(backbone: Backbone) -> str:
    """The class that transformers loads, on this backbone and with the Feedback of model.py."""
    source = MODELING_PY.replace("Qwen2_5_VLForConditionalGeneration", type(backbone.stock).__name__)
    before, after = re.split(r"(?m)^from [\w.]*model import Feedback$", source)
    return f"{before}{feedback_source()}\n{after}"


def write_model(model: "ReGuLaR", snapshot: Snapshot, run: Run, step: int | None = None) -> Run:
    """Into the run's folder. Returns the record that was written."""
    backbone, prompter = model.backbone, model.prompter
    if not snapshot.is_adapter:
        run = replace(run, config=replace(run.config, lora=0))
    carried = run.carried() | {"markers": [prompter.opening, prompter.closing], "added": list(snapshot.added)}
    guard = guard_of(model, snapshot)
    try:
        if snapshot.is_adapter:
            write_adapter(backbone, run.folder, snapshot.backbone, carried, guard)
            if snapshot.added:
                save_weights(snapshot.added, run.folder / ADDED)
        else:
            write_whole(backbone, run.folder, snapshot.backbone | snapshot.added, carried, guard)
        prompter.save(run.folder)
        if snapshot.regformer:
            save_weights(snapshot.regformer, run.regformer_file)
    except SafetensorError as error:
        advice = "make room and --resume" if (run.folder / "checkpoints").exists() else "make room and try again"
        raise UserError(f"{run.folder}: could not write the model ({error}); {advice}") from error
    if guard == NEEDS_OUR_CLASS:
        (run.folder / MODELING).write_text(modeling_source(backbone), encoding="utf-8")
    if not (run.folder / "README.md").exists():
        (run.folder / "README.md").write_text(card(run, step, guard), encoding="utf-8")
    mark_as_finished(run)
    return run


def mark_as_finished(run: Run) -> None:
    """Only once all is on the disk."""
    for path in [*filter(Path.is_file, run.folder.glob("[!.]*")), run.folder]:
        sync(path)
    replace(run, finished=True).write()
    sync(run.folder)
