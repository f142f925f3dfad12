"""From train.py's command line to the run that it asks for. Nothing is written here."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backbones.folders import holds, local_folder
from common.errors import UserError
from common.latest import RUNS, latest_unfinished
from common.machine import choose_machine
from config import FREE_ON_RESUME, TOY, Config, check, flag, given_settings, make_config
from runs import Run, finished_run


class Plan(NamedTuple):
    config: Config
    device: torch.device
    out: Path | None  # None: a new folder under out/
    earlier: Run | None  # the finished run that --model names
    resumed: Run | None  # the unfinished run that --resume goes on with


def read_flags(args: argparse.Namespace) -> Plan:
    given = given_settings(args)
    for name in ("model", "data"):  # absolute, so that the run can be resumed and loaded from any folder
        if given.get(name, TOY) != TOY and os.path.exists(given[name]):
            given[name] = os.path.abspath(given[name])
    device, dtype = choose_machine(args.device, given.get("dtype", "auto"))
    if "dtype" in given:
        given["dtype"] = dtype
    if args.resume:
        run = run_to_resume(args.out, given)
        # Going on from a checkpoint needs no earlier run: all that was trained is in the checkpoint.
        is_needed = run.config.model != TOY and not any(run.folder.glob("checkpoints/step-*"))
        return Plan(run.config, device, run.folder, finished_run(run.find("model")) if is_needed else None, run)
    model = given.get("model", TOY)
    earlier = None if model == TOY else finished_run(local_folder(model, weights=False))
    config = make_config({"dtype": dtype} | given, earlier.config if earlier else None)
    return Plan(config, device, Path(args.out) if args.out else None, earlier, None)


def run_to_resume(out: str | None, given: dict[str, Any]) -> Run:
    folder = out or latest_unfinished()
    run = Run.read(folder) if folder else None
    if run is None:
        raise UserError(f"{out or RUNS}: no run to resume; leave out --resume to start one")
    if run.identities and not run.finished:
        run = with_models_found(run, given.pop("model", None))
    changed = [
        f"{flag(name)} was {getattr(run.config, name)} and is now {value}"
        for name, value in given.items()
        if name not in (*FREE_ON_RESUME, "data") and value != getattr(run.config, name)  # data goes by its contents
    ]
    if changed:
        raise UserError(f"cannot resume {run.folder} with other settings: {'; '.join(changed)}")
    if run.finished:
        print(f"{run.folder} has already finished", file=sys.stderr)
        sys.exit(0)
    config = replace(run.config, **given)
    check(config)
    return replace(run, config=config)


def with_models_found(run: Run, moved_to: str | None) -> Run:
    """--model may give the new place of the model that the run started from, or of that adapter's base."""
    if moved_to and moved_to != run.config.model:
        roles = [role for role, identity in run.identities.items() if holds(local_folder(moved_to), identity)]
        if not roles:
            raise UserError(
                f"cannot resume {run.folder} with --model {moved_to}: it is not the model that it began with"
            )
        if "model" in roles:
            run = replace(run, config=replace(run.config, model=moved_to))
        if "base" in roles:
            run = replace(run, base=moved_to)
    return run
