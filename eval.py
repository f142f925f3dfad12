"""Score a run or a stock model, on examples or on the paper's benchmarks. Figures are in percent, with 95% intervals.

python eval.py --checkpoint out/small                        its held-out examples
python eval.py --checkpoint out/small --benchmark all        the paper's row
python eval.py --checkpoint out/small --intervene all        are the latent steps used?
python eval.py --benchmark mmvp --predictions replies.jsonl  saved replies, with no model
python eval.py --compare a.jsonl b.jsonl                     is b better than a?
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import runs
from ask import add_flags
from common import ranks
from common.errors import UserError, run_command
from config import whole_number
from evaluation import benchmarks, predictions, report
from evaluation.answering import Answerer
from evaluation.benchmarks import BENCHMARKS, PAPER
from evaluation.interventions import INTERVENTIONS, Condition
from evaluation.loop import answer_all, join_ranks
from evaluation.prompts import make_prompts
from evaluation.scores import Score, add_grounding, score
from evaluation.sheet import make_sheet


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser)
    add, ways = parser.add_argument, "; ".join(f"{name}: {what}" for name, what in INTERVENTIONS.items())
    add("--benchmark", nargs="+", choices=[*PAPER, "tsv", "all"], help="one or several (default: a file of examples)")
    add("--data", type=Path, help="the examples or TSV file; a benchmark's folder; for several, a folder of those")
    add("--limit", type=whole_number(1), help="only the first N questions; the result is marked as partial")
    add("--latent-steps", type=whole_number(0), nargs="+", help="one T or several (default: as in training)")
    add("--intervene", nargs="+", choices=[*INTERVENTIONS, "all"], help=f"what to feed as the steps. {ways}")
    add("--batch-size", type=whole_number(1), default=16, help="questions at a time, at most (default: 16)")
    add("--out", type=Path, default=runs.RUNS / "predictions", help="the folder for replies (default: %(default)s)")
    add("--sheet", type=Path, metavar="PNG", help="draw some right and some wrong answers, with their probes")
    add("--predictions", type=Path, metavar="FILE", help="score these saved replies instead of a model")
    add("--compare", type=Path, nargs=2, metavar=("A", "B"), help="the paired difference of two prediction files")
    add("--local_rank", help="added by the deepspeed command")
    return parser


def places(args: argparse.Namespace) -> dict[str, Path | None]:
    """Where each benchmark is read from; None means the hub."""
    names = [*PAPER] if "all" in (args.benchmark or ()) else list(dict.fromkeys(args.benchmark or ["examples"]))
    if len(names) > 1:
        if "tsv" in names or args.predictions or args.compare or args.sheet:
            raise UserError("tsv, --predictions, --compare and --sheet go with one benchmark at a time")
        return {name: args.data / name if args.data else None for name in names}
    if args.data or names[0] in PAPER:
        return {names[0]: args.data}
    held_out = Path(args.checkpoint or "") / "held_out.jsonl"
    if names == ["tsv"] or not (args.checkpoint and held_out.is_file() and held_out.stat().st_size):
        raise UserError("there are no held-out examples to score; give --data")
    return {"examples": held_out}


def conditions_of(args: argparse.Namespace, saved: runs.SavedModel) -> list[Condition]:
    trained = saved.config.latent_steps
    ways = [*INTERVENTIONS] if "all" in (args.intervene or ()) else args.intervene or ["none"]
    conditions = list(dict.fromkeys(Condition(T, way) for T in args.latent_steps or [trained] for way in ways))
    if not trained and conditions != [(0, "none")]:
        raise UserError(f"{saved.name} was not trained with latent steps; leave out --latent-steps and --intervene")
    if any(not T and way != "none" for T, way in conditions):
        raise UserError("with --latent-steps 0 there is nothing to --intervene on")
    return conditions


def score_model(args: argparse.Namespace) -> report.Results:
    args.checkpoint = args.checkpoint or runs.latest()
    saved = runs.SavedModel(args.checkpoint)
    read = {name: benchmarks.read(name, place, images=True) for name, place in places(args).items()}
    if args.sheet:
        shown = {path.resolve() for questions in read.values() for q in questions for path in q.images}
        if args.sheet.suffix.lower() != ".png" or args.sheet.resolve() in shown:
            raise UserError(f"--sheet {args.sheet}: must be a .png file, and not one of the images")
    answerer = Answerer(saved, args.batch_size, args.max_new_tokens)
    conditions = conditions_of(args, saved)
    longest = max(condition.latent_steps for condition in conditions)
    asked = {name: make_prompts(read[name][: args.limit], answerer.prompter, longest) for name in read}

    results: dict[Condition | None, dict[str, Score]] = defaultdict(dict)
    for name, prompts in asked.items():
        for condition, (path, records) in answer_all(answerer, prompts, conditions, args.out, name).items():
            result = results[condition][name] = score(BENCHMARKS[name], read[name], records)
            result.notes["predictions"] = str(path)
            if grounded := [prompt for prompt in prompts if answerer.scores_grounding(prompt, condition)]:
                add_grounding(result, [p.question for p in grounded], [p.truth() for p in grounded])
        if args.sheet and ranks.is_first():
            make_sheet(answerer, prompts, conditions[0], results[conditions[0]][name].records, args.sheet)
    return results


def score_saved(args: argparse.Namespace, paths: list[Path]) -> list[tuple[str, Score]]:
    ((name, place),) = places(args).items()
    questions, scores = benchmarks.read(name, place, images=False), []
    for path in paths:
        records, ids = predictions.read_saved(path, questions)
        records = {q.key: records[q.key] for q in questions[: args.limit] if q.key in records}
        if not records:
            raise UserError(f"{path}: holds no reply to the first {args.limit} questions")
        scores.append((name, score(BENCHMARKS[name], questions, records)))
        scores[-1][1].notes |= ids
    return scores


def compare(args: argparse.Namespace) -> str:
    if args.benchmark or args.data:
        a, b = (result.records for _, result in score_saved(args, args.compare))
    else:
        a, b = map(predictions.read_judged, args.compare)
    difference, alone = predictions.compare(a, b), len(a.keys() ^ b.keys())
    if args.json:
        return json.dumps(report.flat({"difference": difference}) | {"unpaired": alone})
    return f"B - A: {report.show(difference, '+')} points on {difference.n:,} questions; {alone:,} others are unpaired"


def main() -> None:
    args = make_parser().parse_args()
    if (args.predictions or args.compare) and (args.intervene or args.latent_steps or args.sheet):
        raise UserError("--intervene, --latent-steps and --sheet need a model, not saved replies")
    if args.compare:
        print(compare(args))
        return
    join_ranks()
    results: report.Results
    results = {None: dict(score_saved(args, [args.predictions]))} if args.predictions else score_model(args)
    if ranks.is_first():
        print(json.dumps(report.as_json(results)) if args.json else report.as_text(results))


if __name__ == "__main__":
    run_command(main)
