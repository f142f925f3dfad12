"""Writing the trained model into its run's folder, as transformers and runs.py load it."""

import shutil
import sys
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from backbones.folders import save_weights
from backbones.prompt import Prompter
from common import ranks
from common.errors import UserError
from common.files import sync
from runs import Run
from training import zero


def collect(parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """The weights on rank 0's CPU. They are gathered one at a time, and every rank takes part."""
    weights = {}
    for name, parameter in parameters.items():
        with zero.gathered([parameter]):
            if ranks.is_first():
                weights[name] = parameter.detach().to("cpu", copy=True)
    return weights


def export(engine: Any, run: Run, prompter: Prompter) -> None:
    """The run counts as finished, and loses its checkpoint, only once all is on the disk."""
    engine.empty_partition_cache()  # after validation, weights prefetched for a backward pass are still in flight
    model = engine.module
    backbone = collect(model.backbone.trained_parameters())
    regformer = collect(dict(model.regformer.named_parameters())) if model.regformer else None

    def write() -> None:
        try:
            model.backbone.save(run.folder, backbone, run.carried())
            prompter.save(run.folder)
            if regformer:
                save_weights(regformer, run.regformer_file)
        except SafetensorError as error:
            raise UserError(f"{run.folder}: could not write the model ({error}); make room and --resume") from error
        for path in [*run.folder.iterdir(), run.folder]:
            sync(path)
        replace(run, finished=True).write()
        sync(run.folder)
        shutil.rmtree(run.folder / "checkpoints", ignore_errors=True)
        print(f"finished: {run.folder}", file=sys.stderr)

    ranks.on_first(write)
