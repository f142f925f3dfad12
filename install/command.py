"""The installed `regular` command: `regular train ...` is `python train.py ...`, and so on."""

import importlib
import sys

from common.console import run_command

COMMANDS = ("train", "infer", "eval", "prepare", "ablate", "bench")


def main() -> None:
    words = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]  # deepspeed puts it first
    if not words or words[0] not in COMMANDS:
        print(f"usage: regular {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if words[:1] in (["-h"], ["--help"]) else 2)
    sys.argv = [f"regular {words[0]}", *words[1:]]
    run_command(importlib.import_module(f"regular.{words[0]}").main)
