"""Answer a question about images. Standard output gets the answer and nothing else.

python infer.py --image x.jpg --question "What is the cup on?" [--probe steps.png]
python infer.py --questions questions.jsonl > answers.jsonl

Until you have a run of your own under out/, the small starter model answers.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import runs
from ask import Reply, ask_one, open_images
from common.console import UserError, progress, run_command
from common.files import PROBES, check_picture
from common.machine import choose_machine
from config import MAX_LATENT_STEPS, Once, add_asking_flags, whole_number
from corpus.examples import text_of


def answer_one(args: argparse.Namespace) -> None:
    question, images = text_of(args.question, "--question"), open_images(args.image)

    # Load. ReGFormer is left out, unless it is to draw the probe.
    saved = find_model(args)
    if args.probe:
        check_probe(args, saved)
    model = saved.load(args.latent_steps, probe=bool(args.probe))

    # Ask: the prompt, T latent steps, and then the answer.
    reply = ask_one(model, model.prompter, question, images, args.max_new_tokens)
    if reply.cut_short:
        print(f"the reply was cut at --max-new-tokens {args.max_new_tokens}", file=sys.stderr)
    result = fields_of(reply) | {"checkpoint": saved.name, "latent_steps": model.T}
    result["visual_token_limits"] = saved.visual_token_limits

    # The probe (§4.2, Figure 5): where each step looked, and which relation it held.
    if args.probe:
        from evaluation.pictures import draw_sheet, probe_of

        probe = probe_of(model, saved.relation_names, question, images, reply)
        draw_sheet([[probe]], args.probe)
        result["relations"] = probe.steps and probe.steps.relations

    print(json.dumps(result) if args.json else reply.answer)


def answer_many(args: argparse.Namespace) -> None:
    """Every question is checked before the weights load. Each answer is printed as soon as its batch is done."""
    from evaluation.answerer import Answerer
    from evaluation.benchmarks import unlabelled

    if args.image or args.probe:
        raise UserError("--image and --probe go with --question; the lines of --questions name their own images")
    questions = unlabelled(args.questions)
    answerer = Answerer(find_model(args), args.batch_size, args.max_new_tokens, args.latent_steps, probe=False)
    for question, reply in zip(progress(questions, "answering"), answerer.replies(questions), strict=True):
        line = {"id": question.id, "question": question.text, **fields_of(reply), "cut_short": reply.cut_short}
        print(json.dumps(line), flush=True)


def find_model(args: argparse.Namespace) -> runs.SavedModel:
    name = args.checkpoint or runs.default_checkpoint(or_starter=True)
    machine = choose_machine(args.device, args.dtype)
    return runs.SavedModel(name, machine, (args.min_visual_tokens, args.max_visual_tokens))


def fields_of(reply: Reply) -> dict[str, Any]:
    return {"answer": reply.answer} | ({} if reply.rationale is None else {"rationale": reply.rationale})


def check_probe(args: argparse.Namespace, saved: runs.SavedModel) -> None:
    """Before the weights load."""
    if args.probe.resolve() in map(Path.resolve, args.image):
        raise UserError(f"--probe {args.probe}: must be a new picture, and not one of the images")
    check_picture(args.probe, PROBES)
    if saved.run and saved.config.mode != "regular":
        raise UserError(
            f"--probe: {saved.name} is a baseline (--mode {saved.config.mode}), and takes no latent steps; "
            f"try --checkpoint {runs.one_with_latent_steps()}"
        )
    if not (saved.relations and args.latent_steps != 0 and args.image):
        raise UserError(
            f"--probe needs an image, latent steps, and a trained ReGFormer in {saved.name}/regformer.safetensors"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", type=Path, action="append", default=[], help="an image; may be given several times")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--question", action=Once, help="the question, with any instruction on the answer's form")
    asked.add_argument("--questions", type=Path, action=Once, metavar="FILE", help='JSON Lines of "question", "images"')
    parser.add_argument("--probe", type=Path, metavar="PNG", help="draw where each latent step looked (Figure 5)")
    parser.add_argument("--latent-steps", type=whole_number(0, MAX_LATENT_STEPS), help="T (default: as in training)")
    add_asking_flags(parser)
    args = parser.parse_args()
    if args.questions:
        answer_many(args)
    else:
        answer_one(args)


if __name__ == "__main__":
    run_command(main)
