"""Answer a question about images. Standard output gets the answer and nothing else.

python infer.py --image x.jpg --question "What is the cup on?" [--probe steps.png]
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import runs
from ask import add_flags, ask, read_steps
from common.errors import UserError, run_command
from common.examples import text_of
from common.images import MAX_IMAGES, open_image
from common.latest import default_checkpoint
from common.outputs import check_picture
from config import MAX_LATENT_STEPS, Once, whole_number
from evaluation.pictures import PROBES, Probe, draw_sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", type=Path, action="append", default=[], help="an image; may be given several times")
    parser.add_argument(
        "--question", action=Once, required=True, help="the question, with any instruction on the answer's form"
    )
    parser.add_argument("--probe", type=Path, metavar="PNG", help="draw where each latent step looked (Figure 5)")
    parser.add_argument("--latent-steps", type=whole_number(0, MAX_LATENT_STEPS), help="T (default: as in training)")
    add_flags(parser)
    args = parser.parse_args()

    question = text_of(args.question, "--question")
    if len(args.image) > MAX_IMAGES:
        raise UserError(f"{len(args.image)} images; the limit is {MAX_IMAGES}")
    images = [open_image(path) for path in args.image]
    if args.probe:
        if args.probe.resolve() in map(Path.resolve, args.image):
            raise UserError(f"--probe {args.probe}: must be a new picture, and not one of the images")
        check_picture(args.probe, PROBES)

    name = args.checkpoint or default_checkpoint()
    model, prompter, run = runs.load(name, args.latent_steps, probe=bool(args.probe))
    if args.probe and not (model.regformer and model.T and images):
        raise UserError(
            f"--probe needs an image, latent steps, and a trained ReGFormer in {name}/regformer.safetensors"
        )
    reply = ask(model, prompter, question, images, args.max_new_tokens)
    if reply.cut_short:
        print(f"the reply was cut at --max-new-tokens {args.max_new_tokens}", file=sys.stderr)

    result: dict[str, Any] = {"answer": reply.answer, "checkpoint": name, "latent_steps": model.T}
    if reply.rationale is not None:
        result["rationale"] = reply.rationale
    if args.probe and run:
        steps = read_steps(model, run.relations, reply.z, reply.v)
        grids = prompter.grids([image.size for image in images])
        draw_sheet([[Probe(question, reply.answer, images, grids, steps)]], args.probe)
        result["relations"] = steps.relations
    print(json.dumps(result) if args.json else reply.answer)


if __name__ == "__main__":
    run_command(main)
