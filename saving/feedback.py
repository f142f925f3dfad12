"""The rule of a latent step, which researchers edit: telling one rule from another, and copying it into an export.

A rule is known by what it computes, and not by its text. So a comment, a new name or a stopped gradient changes
nothing. Its fingerprint says how far z and the next input lie from some fixed states, along a fixed direction.
"""

import ast
import copy
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from common.console import UserError
from common.files import ROOT
from common.machine import is_sharded
from saving.run import Run

if TYPE_CHECKING:
    from model import ReGuLaR

MODEL_PY = (ROOT / "model.py").read_text(encoding="utf-8")  # read now, since it may be edited while a run trains
FEEDBACK = "loop.feedback."  # how the names of model.Feedback's weights begin

STEPS, SCALES = 16, (0.01, 1, 100)  # the states are of three sizes, since a rule may touch only small or large ones
PAPERS_RULE = [0.0] * 2 * len(SCALES)
PAPERS_DIGEST = "90d28010831142606059c35869491c38"  # what format 3 recorded for it


def fixed(name: str, *shape: int) -> Tensor:
    """Random numbers that are the same on every machine."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


class StandInDecoder:
    """It returns fixed states, whatever it reads, and notes what it read."""

    def __init__(self, states: Tensor) -> None:
        self.states, self.inputs = states, list[Tensor]()

    def read_prompt(self, *_: Any) -> tuple[Tensor, Tensor]:
        return self.states[:, :1].clone(), self.states.clone()

    def __call__(self, x: Tensor, *_: Any) -> Tensor:
        self.inputs.append(x)
        return self.states[:, len(self.inputs), None].clone()


@torch.no_grad()
def fingerprint_of(make_feedback: Callable[[], Any], d: int, loop_class: Any = None) -> list[float]:
    """Of a Feedback in this class of loop, or else called as an exported model calls it.

    It is empty for an edit that needs more than the stand-in decoder has.
    """
    scales = torch.tensor(SCALES)[:, None, None]
    states = scales * fixed("states", STEPS + 1, d)
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), suppress(Exception):
        torch.default_generator.manual_seed(0)
        decoder, feedback = StandInDecoder(states), make_feedback()
        loop = loop_class(decoder, feedback) if loop_class else nn.ModuleDict({"feedback": feedback})
        loop.to("cpu", torch.float32).eval()
        for name, weight in loop.named_parameters():  # a rule is the same however it was trained
            weight.copy_(fixed(name, *weight.shape) / d**0.5)
        if loop_class:
            z = loop(states.clone(), states[:, :0], None, STEPS)[0]
        else:
            h, steps = states[:, :1].clone(), []
            for _ in range(STEPS):
                steps.append(feedback(h))
                h = decoder(feedback.as_input(steps[-1]))
            z = torch.cat(steps, dim=1)
        changes = (torch.stack([z, torch.cat(decoder.inputs, dim=1)]) - states[:, :STEPS]) / scales
        along = (changes * fixed("direction", STEPS, d)).sum((2, 3)) / (STEPS * d) ** 0.5
        return along.nan_to_num().flatten().tolist()
    return []


def fingerprint(model: "ReGuLaR") -> list[float]:
    """Of the Feedback that the model has now, in the model's own loop. A baseline's is empty."""
    if not model.prompter.has_latent_markers:
        return []
    live, d = model.loop.feedback, model.backbone.width

    def twin() -> Any:
        # A copy would bring along ZeRO-3's hooks, or buffers that training has changed.
        is_copyable = not (any(map(is_sharded, model.parameters())) or list(live.buffers()))
        return copy.deepcopy(live) if is_copyable else type(live)(d)

    # A loop that the stand-in cannot run has been edited. One more number tells it from any that has not.
    return fingerprint_of(twin, d, type(model.loop)) or [1.0, *fingerprint_of(twin, d)]


def same_rule(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-4, atol=1e-4)


def recorded_rule(run: Run) -> list[float] | None:
    """None if the run is of an older format, and its rule cannot be told."""
    if run.feedback in ("", PAPERS_DIGEST):
        return PAPERS_RULE
    return run.feedback if run.feedback and isinstance(run.feedback, list) else None


def has_own_rule(run: Run) -> bool:
    return not same_rule(recorded_rule(run) or PAPERS_RULE, PAPERS_RULE)


def check_rule(model: "ReGuLaR", run: Run, may_change: bool = False) -> None:
    """A run answers and resumes with the rule that it was trained with. Only a new run may take another."""
    if run.config.mode != "regular" or not model.prompter.has_latent_markers:
        return
    theirs = recorded_rule(run)
    if theirs and same_rule(fingerprint(model), theirs):
        return
    if not (theirs and run.feedback):
        note = "is of an older format, and may have been trained with another Feedback than the one in model.py"
    elif may_change:
        note = "was trained with another Feedback; the new run takes the one in model.py"
    else:
        raise UserError(
            f"{run.folder} was trained with another Feedback or LatentLoop than model.py has; put the one that trained "
            "it there. To try this rule on purpose, train on with `train.py --model`"
        )
    print(run.folder, note, file=sys.stderr)


# Feedback's source, for an exported model


def feedback_statements() -> list[ast.stmt]:
    """The class Feedback, with every import, constant and function of model.py that it uses."""

    def names_defined(statement: Any) -> set[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.split(".")[0] for alias in statement.names}
        return {statement.name} if hasattr(statement, "name") else names_in(statement, ast.Store)

    def names_in(statement: ast.stmt, use: type) -> set[str]:
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}

    statements, needed = ast.parse(MODEL_PY).body, {"Feedback"}
    while True:
        found = [statement for statement in statements if names_defined(statement) & needed]
        used = {name for statement in found for name in names_in(statement, ast.Load)}
        if used <= needed:
            return found
        needed |= used


def feedback_source() -> str | None:
    """To be copied into an exported model. None if it imports another of our files, and so cannot stand alone."""
    source = "\n\n".join(map(ast.unparse, feedback_statements()))
    ours = {ROOT.name, *(path.stem for path in ROOT.iterdir())}
    return source if ours.isdisjoint(re.findall(r"(?m)^\s*(?:from|import) (\w+)", source)) else None


def can_be_exported(model: "ReGuLaR") -> bool:
    """Whether that source, with no more of our code, has the rule that the model has now."""

    def from_source() -> Any:
        exec(feedback_source() or "", names := dict[str, Any]())
        return names["Feedback"](model.backbone.width)

    return same_rule(fingerprint(model), fingerprint_of(from_source, model.backbone.width))
