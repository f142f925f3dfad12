"""Which of the runs under out/ is meant when none is named: the latest, by the time that it recorded itself."""

import json
import sys
from pathlib import Path
from typing import Any

from common.errors import UserError, blaming

RUNS = Path("out")
KEPT = "kept"  # inside a run's folder: the models of --keep-every


def read_record(path: Path) -> dict[str, Any] | None:
    """What a run.json holds, unless it is absent or another tool's."""
    if not path.is_file():
        return None
    with blaming(f"{path}: damaged"):
        record = json.loads(path.read_bytes())
    return record if isinstance(record, dict) and type(record.get("format")) is int else None


def latest_run(finished: bool) -> Path | None:
    """Under out/, by the time that each run recorded. Finished toys are passed over, and so is a copy of a run."""
    found = []
    for path in sorted(RUNS.glob("*/run.json")):
        try:
            record = read_record(path) or {}
        except UserError as error:
            print(f"passing over {error}", file=sys.stderr)
            continue
        settings = record.get("settings")
        if isinstance(settings, dict) and record.get("finished") is finished:
            is_toy = "toy" in (settings.get("preset"), settings.get("model"))
            if not (finished and is_toy):
                found.append((record.get("time", 0), record.get("name") == path.parent.name, path.parent))
    if len(found) > 1 and not any(when for when, *_ in found):
        names = ", ".join(str(folder) for *_, folder in found)
        raise UserError(f"{names}: these runs did not record which is the latest; name one")
    return max(found)[-1] if found else None


def default_checkpoint() -> str:
    """The folder of the most recent finished run that is not a toy."""
    if folder := latest_run(finished=True):
        print(f"using {folder}", file=sys.stderr)
        return str(folder)
    raise UserError(
        f"no finished run under {RUNS}/, toys apart. Train one with `python train.py --preset small --data FILE`, "
        "or name a run or a stock model with --checkpoint"
    )
