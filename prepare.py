"""Make examples from a public data set, or draw a new scene for the toy model."""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

from tqdm import tqdm

import gqa
from errors import UserError, run_command
from files import replacing


def convert_gqa(args: argparse.Namespace) -> None:
    counts: Counter[str] = Counter()
    if args.out.suffix != ".jsonl":
        raise UserError(f"--out {args.out}: must be a .jsonl file")  # so that it cannot replace one of GQA's own
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(args.out) as file:
        for record in tqdm(gqa.convert(args.root, args.questions, args.out.parent, counts), disable=None, leave=False):
            file.write(json.dumps(record) + "\n")
        summary = "; ".join(f"{count:,} {what}" for what, count in counts.most_common())
        if not file.tell():
            raise UserError(f"{args.questions or args.root}: no usable question ({summary or 'none found'})")
    print(f"{args.out}: {summary}")


def draw_scene(args: argparse.Namespace) -> None:
    import toy  # it brings in torch, which the converters do without

    rng = random.Random(f"new scene {args.seed}")
    scene = toy.make_scene(rng)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    toy.draw_scene(scene).save(args.out, "PNG")
    asked = rng.choice(toy.questions(scene)["two-hop"])
    print(asked["question"])
    print(f"{args.out}: {asked['question']} The right answer is {asked['answer']}.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("gqa", help="convert GQA's questions and scene graphs")
    command.add_argument("--root", type=Path, required=True, help="the folder with images/ and the JSON files")
    command.add_argument(
        "--questions", type=Path, help="a question file (default: the balanced train set, or else val)"
    )
    command.add_argument("--out", type=Path, required=True, help="the JSON Lines file to write")
    command.set_defaults(run=convert_gqa)

    command = commands.add_parser("scene", help="draw a new toy scene, and print a question about it")
    command.add_argument("--out", type=Path, required=True, help="the PNG file to write")
    command.add_argument("--seed", type=int, default=0, help="picks the scene and the question")
    command.set_defaults(run=draw_scene)

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    run_command(main)
