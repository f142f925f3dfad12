"""From train.py's command line to the run that it asks for. Nothing is written here."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from config import FREE_ON_RESUME, TOY, Config, check, flag, given_settings, make_config
from runs import RUNS, Run, default_dtype, recent_runs


class Plan(NamedTuple):
    config: Config
    out: Path | None  # None: a new folder under out/
    earlier: Run | None  # the finished run that --model names
    resumed: Run | None  # the unfinished run that --resume goes on with


def read_flags(args: argparse.Namespace) -> Plan:
    given = given_settings(args)
    for name in ("model", "data"):  # absolute, so that the run can be resumed and loaded from any folder
        if given.get(name, TOY) != TOY and os.path.exists(given[name]):
            given[name] = os.path.abspath(given[name])
    if given.get("dtype") == "auto":
        given["dtype"] = default_dtype()
    if args.resume:
        run = run_to_resume(args.out, given)
        return Plan(run.config, run.folder, earlier_run(run.config.model), run)
    earlier = earlier_run(given.get("model", TOY))
    config = make_config({"dtype": default_dtype()} | given, earlier.config if earlier else None)
    return Plan(config, Path(args.out) if args.out else None, earlier, None)


def earlier_run(model: str) -> Run | None:
    return None if model == TOY else Run.read_finished(model)


def run_to_resume(out: str | None, given: dict[str, Any]) -> Run:
    run = Run.read(out) if out else next((run for run in recent_runs() if not run.finished), None)
    if run is None:
        raise UserError(f"{out or RUNS}: no run to resume; leave out --resume to start one")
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
