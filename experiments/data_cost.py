"""Time and peak memory of each converter, and of starting to train, on made-up files of the real sizes.

Their images are tiny, so the time that decoding real photos takes is not shown.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from experiments.made_up_sources import clevr, gqa, mgrounding, openimages, psg, visualgenome, vsr
from sources.mix import PAPER_SIZE


def measure(label: str, folder: Path, script: str, *flags: object) -> None:
    start, command = time.perf_counter(), [sys.executable, str(Path(__file__).parents[1] / script), *map(str, flags)]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(folder / "cache")})
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    seconds = f"{time.perf_counter() - start:.0f} s ({used.ru_utime + used.ru_stime:.0f} s of CPU)"
    print(f"== {label}: {seconds}, {used.ru_maxrss / 1e6:.2f} GB", flush=True)


def main(args: argparse.Namespace) -> None:
    model = args.model.resolve()
    with tempfile.TemporaryDirectory() as name:  # about 12 GB
        folder = Path(name)
        for make in (gqa, visualgenome, openimages, clevr, psg, mgrounding, vsr):
            root = folder / make.__name__
            make(root)
            megabytes = sum(path.stat().st_size for end in ("json", "csv") for path in root.rglob(f"*.{end}")) / 1e6
            measure(f"{root.name}, {megabytes:,.0f} MB", folder, "prepare.py", root.name, "--root", root)
        with (folder / "data/gqa.jsonl").open() as file, (folder / "data/large.jsonl").open("w") as large:
            large.writelines(islice(file, PAPER_SIZE))
        flags = "--model", model, "--steps", 1, "--no-cache-images", "--held-out", 32, "--workers", 0, "--data"
        measure("one step on the toy's held-out examples", folder, "train.py", *flags, model / "held_out.jsonl")
        for label in (f"one step on {PAPER_SIZE:,} examples, with the check", "the same, once checked"):
            measure(label, folder, "train.py", *flags, "data/large.jsonl")
