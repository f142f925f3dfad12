"""Loading a finished run or a stock model to answer with, and finding the latest run when none is named.

    model, prompter, run = runs.load("out/small")

To train on from a run, use `ReGuLaR.from_pretrained` instead.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from backbones.families import SmolVLM
from backbones.prompt import Prompter
from common.console import UserError
from common.machine import Machine, choose_machine
from common.records import read_record
from config import Config
from model import ReGuLaR
from saving.identity import STARTER, digest_of
from saving.pretrained import Pretrained
from saving.run import Run


class SavedModel:
    """What --checkpoint names: a finished run or a stock model, by its folder or its name on the hub."""

    def __init__(
        self, name: str, machine: Machine | None = None, visual_tokens: tuple[int | None, int | None] = (None, None)
    ) -> None:
        """`visual_tokens` are the least and the most that an image gets, where they are not to be the model's own."""
        self.name, self.machine = name, machine or choose_machine()
        found = Pretrained.find(name)
        self.folder, self.run, self.config = found.folder, found.run, with_visual_tokens(found.config, *visual_tokens)
        self.pretrained = replace(found, config=replace(self.config, dtype=self.machine.dtype))
        self.relations = self.run.relations if self.run and found.has_trained_head else []
        self.relation_names = self.relations if self.config.lambda_rel else []  # without Eq. 9, its labels are random
        if any(visual_tokens) and isinstance(self.prompter.family, SmolVLM):
            print(f"{name} gives every image {self.visual_token_limits[0]} tokens, whatever the flags", file=sys.stderr)

    @property
    def visual_token_limits(self) -> list[int]:
        """The least and the most that an image gets."""
        if isinstance(self.prompter.family, SmolVLM):
            return [self.prompter.processor.image_seq_len] * 2
        return [self.config.min_visual_tokens, self.config.max_visual_tokens]

    def note_untrained(self, T: int) -> None:
        if T not in (trained := self.config.trained_latent_steps):
            span = f"{trained[0]} to {trained[-1]}" if len(trained) > 1 else trained[0]
            print(f"{self.name} was trained at T = {span}, so its answers at T = {T} may be worse", file=sys.stderr)

    @property
    def prompter(self) -> Prompter:
        return self.pretrained.prompter

    def load(self, latent_steps: int | None = None, probe: bool = False) -> ReGuLaR:
        """The model as it was trained. It is refused if this code would run it in another way."""
        if latent_steps and self.config.mode != "regular":
            raise UserError(f"{self.name} was not trained with latent steps; leave out --latent-steps")
        T = self.config.latent_steps if latent_steps is None else latent_steps
        self.note_untrained(T)
        model = ReGuLaR.from_pretrained(self.pretrained, regformer=probe and bool(self.relations))
        model.T = T
        return model.to(self.machine.device).eval()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any of its files that its replies and scores depend on."""
        # Not every JSON file: one that the user adds, such as saved scores, must not restart a killed evaluation.
        parts = ["*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "chat_template*"]
        parts += ["run.json", "relations.json"]
        folders = self.pretrained.base, self.folder
        return digest_of({path for folder in folders for part in parts for path in folder.glob(part)})


def with_visual_tokens(config: Config, least: int | None, most: int | None) -> Config:
    """If only one limit is given, the other makes way for it."""
    least = least or min(config.min_visual_tokens, most or config.min_visual_tokens)
    most = most or max(config.max_visual_tokens, least)
    if least > most:
        raise UserError("--min-visual-tokens is past --max-visual-tokens")
    return replace(config, min_visual_tokens=least, max_visual_tokens=most)


def load(
    name: str, latent_steps: int | None = None, probe: bool = False, device: str = "auto", dtype: str = "auto"
) -> tuple[ReGuLaR, Prompter, Run | None]:
    """A finished run, or a stock model, frozen and ready to answer. With `probe`, its ReGFormer too if it has one."""
    saved = SavedModel(name, choose_machine(device, dtype))
    model = saved.load(latent_steps, probe).requires_grad_(False)
    return model, model.prompter, replace(saved.run, relations=saved.relation_names) if saved.run else None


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
            is_toy = "toy" in map(settings.get, ("preset", "model", "data")) or record.get("export_of") == STARTER.name
            found.append(Found(record.get("time", 0), is_original, folder, finished, is_toy, settings.get("mode", "")))
        elif (folder / "relations.json").exists():
            errors.append(UserError(f"{folder}: holds a run's weights, but not its run.json"))
    return found, errors


def run_folders(parent: Path, depth: int = 5) -> Iterator[Path]:
    """Those that hold a run.json or a run's weights. A run's own folders, such as kept/, are not searched."""
    for folder in sorted(parent.glob("[!.]*/")) if depth else ():
        if not os.access(folder, os.R_OK | os.X_OK):  # such as a volume's lost+found
            continue
        has_weights = (folder / "relations.json").exists() and any(folder.glob("*.safetensors"))
        if (folder / "run.json").exists() or has_weights:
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
