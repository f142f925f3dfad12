"""The installed `regular` command: `regular train ...` is `python train.py ...`, and so on.

The wheel holds the checkout's scripts inside one package. Their plain imports work because this process alone puts
that package's folder on its path.
"""

import importlib
import sys
from pathlib import Path

COMMANDS = ("train", "infer", "eval", "prepare", "ablate", "bench")


def main() -> None:
    words = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]  # deepspeed puts it first
    if not words or words[0] not in COMMANDS:
        print(f"usage: regular {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if words[:1] in (["-h"], ["--help"]) else 2)
    sys.path.insert(0, str(Path(__file__).parent))
    sys.argv = [f"regular {words[0]}", *words[1:]]
    importlib.import_module("errors").run_command(importlib.import_module(words[0]).main)
