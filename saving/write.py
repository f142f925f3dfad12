"""Writing a model into a folder, as `ReGuLaR.from_pretrained` and transformers load it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from backbones.backbone import NEEDS_MERGING, NEEDS_OUR_CLASS, NEEDS_OUR_CODE, Backbone
from backbones.weights import save_weights
from common.console import UserError
from common.files import ROOT, new_folder, numbered, sync
from common.machine import gathered, is_first_rank, on_first_rank
from common.variants import SimilarityReGFormer
from config import IMAGE_SETTINGS, Config
from saving.card import card
from saving.edits import FEEDBACK, added_weights, feedback_source, fingerprint, same_rule
from saving.identity import identify, name_of
from saving.run import Run

MODELING = "modeling_regular.py"
MODELING_PY = (ROOT / "saving" / MODELING).read_text(encoding="utf-8")


def save_model(model: Any, folder: Path, run: Run | None) -> None:
    """With a run's record, into the run's own folder. Without one, into a new folder."""
    weights = collect(model)

    def write_new() -> None:
        free = next(path for path in numbered(folder) if not (path.exists() and any(path.iterdir())))
        with new_folder(free) as partial:
            write_model(model, weights, record_of(model, partial))
        if free != folder:  # an error, or the old model would pass for this one; but the training is not lost
            raise UserError(f"{folder}: is in use and was left as it is, so the model was saved to {free}")

    on_first_rank(lambda: write_model(model, weights, replace(run, folder=folder)) if run else write_new())


def record_of(model: Any, folder: Path) -> Run:
    """What can be told from the model itself, when it was trained by a loop of the user's own."""
    backbone, head = model.backbone, model.regformer
    config = Config(
        mode=model.prompter.mode,
        latent_steps=model.T,
        head="similarity" if isinstance(head, SimilarityReGFormer) else "paper",
        visual_layer=backbone.decoder.visual_layer,
        regformer_width=head.d_r if head else Config.regformer_width,
        lora=backbone.lora_rank,
        dtype=str(backbone.stock.dtype).removeprefix("torch."),
        checkpointing=backbone.decoder.checkpointing,
        **{name: getattr(model.prompter, name) for name in IMAGE_SETTINGS},
    )
    identities = {"base": identify(backbone.folder)} if config.lora else {}
    run = Run(folder, config, name_of(backbone.folder), data={}, relations=model.relations, identities=identities)
    return replace(run, feedback=fingerprint(model), own_loop=True)


class Weights(NamedTuple):
    backbone: dict[str, Tensor]
    regformer: dict[str, Tensor]
    added: dict[str, Tensor]  # by an edit of the code


def collect(model: Any) -> Weights:
    """The weights on rank 0's CPU. They are gathered one at a time, and every rank takes part."""

    def gather(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in tensors.items():
            with gathered([tensor]):
                if is_first_rank():
                    weights[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return weights

    head = model.regformer.state_dict(keep_vars=True) if model.regformer else {}
    return Weights(gather(model.backbone.saved_parameters()), gather(head), gather(added_weights(model)))


def guard_of(model: Any, weights: Weights) -> str:
    """What stock code is told when it would not run the model as it was trained. Empty if it would."""
    is_plain = model.prompter.mode == "sft"
    if model.backbone.adapter:
        return NEEDS_MERGING if weights.added or not is_plain else ""
    stands_alone = feedback_source() and same_rule(fingerprint(model), fingerprint(model, feedback_alone=True))
    if any(not name.startswith(FEEDBACK) for name in weights.added) or not (is_plain or stands_alone):
        return NEEDS_OUR_CODE
    return "" if is_plain else NEEDS_OUR_CLASS


def modeling_source(backbone: Backbone) -> str:
    """The class that transformers loads, on this backbone and with the Feedback of model.py."""
    source = MODELING_PY.replace("Qwen2_5_VLForConditionalGeneration", type(backbone.stock).__name__)
    before, after = re.split(r"(?m)^from [\w.]*model import Feedback$", source)
    return f"{before}{feedback_source()}\n{after}"


def write_model(model: Any, weights: Weights, run: Run, step: int | None = None) -> None:
    """The run counts as finished only once all is on the disk."""
    backbone, prompter = model.backbone, model.prompter
    carried = run.carried() | {"markers": [prompter.opening, prompter.closing], "added": list(weights.added)}
    guard = guard_of(model, weights)
    try:
        if backbone.adapter:
            backbone.save_adapter(run.folder, weights.backbone, weights.added, carried, guard)
        else:
            backbone.save(run.folder, weights.backbone | weights.added, carried, guard)
        prompter.save(run.folder)
        if weights.regformer:
            save_weights(weights.regformer, run.regformer_file)
    except SafetensorError as error:
        advice = "make room and --resume" if (run.folder / "checkpoints").exists() else "make room and try again"
        raise UserError(f"{run.folder}: could not write the model ({error}); {advice}") from error
    if guard == NEEDS_OUR_CLASS:
        (run.folder / MODELING).write_text(modeling_source(backbone), encoding="utf-8")
    if not (run.folder / "README.md").exists():
        (run.folder / "README.md").write_text(card(run, step, guard), encoding="utf-8")
    for path in [*filter(Path.is_file, run.folder.iterdir()), run.folder]:
        sync(path)
    replace(run, finished=True).write()
    sync(run.folder)
