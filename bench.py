"""What training and preparing data cost.

python bench.py                                    a training step's time and memory, beside plain fine-tuning's
deepspeed bench.py gather --config ds_zero3.json   what ZeRO-3 sends between GPUs, likewise
python bench.py host                               the work on the CPU that would leave a GPU waiting
python bench.py data --model out/toy               each converter's time and memory, at the real sources' sizes
"""

import argparse
from pathlib import Path

from common.errors import run_command
from config import add_machine_flags, whole_number
from experiments.shapes import QUESTION, SHAPES


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="256M", help="the backbone's shape (default: %(default)s)")
    add("--batch-size", type=whole_number(1), default=8, help="examples (default: %(default)s)")
    add("--tokens", type=whole_number(QUESTION + 1), default=500, help="of each prompt (default: %(default)s)")
    add("--repeats", type=whole_number(1), default=30, help="the most timed pairs of runs (default: %(default)s)")
    add("--no-oracle", action="store_true", help="leave out the oracle, which takes most of the time")
    add_machine_flags(parser)
    add("--json", action="store_true", help="print one JSON object")
    add("--local_rank", help="added by the deepspeed command")

    modes = parser.add_subparsers(dest="mode")
    modes.add_parser("host", help="receiving a batch, the tower's calls, and the balance between ranks")
    gather = modes.add_parser("gather", help="ZeRO-3's all-gather volume; needs two ranks or more")
    gather.add_argument("--config", required=True, help="DeepSpeed's JSON")
    data = modes.add_parser("data", help="the converters, on about 12 GB of made-up files")
    data.add_argument("--model", type=Path, required=True, help="a finished toy run, to start training from")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    # Only the chosen mode is imported: torch in this process would count towards the converters' peak memory.
    if args.mode == "gather":
        from experiments.gather import main as measure
    elif args.mode == "host":
        from experiments.host import main as measure
    elif args.mode == "data":
        from experiments.data_cost import main as measure
    else:
        from experiments.speed import main as measure
    measure(args)


if __name__ == "__main__":
    run_command(main)
