"""Which model is meant when none is named: the run under out/ that recorded the latest time, or else the starter."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError, blaming
from common.files import ROOT

RUNS = Path("out")
KEPT = "kept"  # inside a run's folder: the models of --keep-every
STARTER = ROOT / "starter"  # the small trained model that comes with the code
NAME_ONE = "give --checkpoint: a run, a stock model, or `starter`"


def read_record(path: Path) -> dict[str, Any] | None:
    """What a run.json holds, unless it is absent or another tool's."""
    if not path.is_file():
        return None
    with blaming(f"{path}: damaged"):
        record = json.loads(path.read_bytes())
    return record if isinstance(record, dict) and type(record.get("format")) is int else None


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
