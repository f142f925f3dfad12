"""Score a run or a stock model, on examples or on the paper's benchmarks. Figures are in percent, with 95% intervals.

python eval.py --checkpoint out/small                        its held-out examples
python eval.py --checkpoint out/sft out/small                is the second better than the first?
python eval.py --checkpoint out/small --benchmark all        the paper's table
python eval.py --checkpoint out/small --intervene all        are the latent steps used?
python eval.py --benchmark mmvp --predictions replies.jsonl  saved replies, with no model
python eval.py --compare a.jsonl b.jsonl                     is b better than a?
"""

import argparse
import gc
import json
from collections import defaultdict
from pathlib import Path

import runs
from common.console import UserError, run_command
from common.files import PROBES, check_picture
from common.machine import Machine, choose_machine, is_first_rank
from config import MAX_LATENT_STEPS, add_asking_flags, flag, whole_number
from corpus.corpus import Corpus
from corpus.photos import seen_examples
from evaluation import benchmarks, report
from evaluation.answerer import Answerer, Question, make_prompts
from evaluation.benchmarks import BENCHMARKS, PAPER
from evaluation.interventions import INTERVENTIONS, Condition
from evaluation.leaks import BenchmarkPhotos, training_photos
from evaluation.loop import answer_all, join_ranks, scores_grounding
from evaluation.pictures import make_sheet
from evaluation.report import Case, Results
from evaluation.scores import Score, add_grounding, compare, count_units, read_judged, read_saved, score, truth_of
from saving.identity import local_folder
from saving.run import Run


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_asking_flags(parser, several_models=True)
    add, ways = parser.add_argument, "; ".join(f"{name}: {what}" for name, what in INTERVENTIONS.items())
    add(
        "--benchmark",
        action="extend",
        nargs="+",
        choices=[*(name for name in BENCHMARKS if name != "examples"), "all"],
        help="one or several (default: a file of examples)",
    )
    add("--data", type=Path, help="the examples or TSV file; a benchmark's folder; for several, a folder of those")
    add("--limit", type=whole_number(1), help="only the first N questions; the result is marked as partial")
    add(
        "--latent-steps",
        type=whole_number(0, MAX_LATENT_STEPS),
        action="extend",
        nargs="+",
        help="one T or several (default: as in training)",
    )
    add(
        "--intervene",
        action="extend",
        nargs="+",
        choices=[*INTERVENTIONS, "all"],
        help=f"what to feed as the steps. {ways}",
    )
    add("--out", type=Path, default=runs.RUNS / "predictions", help="the folder for replies (default: %(default)s)")
    add("--sheet", type=Path, metavar="PNG", help="draw some right and some wrong answers, with their probes")
    add("--predictions", type=Path, metavar="FILE", help="score these saved replies instead of a model")
    add("--compare", type=Path, nargs=2, metavar=("A", "B"), help="the paired difference of two prediction files")
    add("--local_rank", help="added by the deepspeed command")
    return parser


def data_paths(args: argparse.Namespace) -> dict[str, Path]:
    """Where each benchmark is read from."""
    asked = (name for word in args.benchmark or ["examples"] for name in (PAPER if word == "all" else [word]))
    names = list(dict.fromkeys(asked))
    if len(names) > 1:
        if "tsv" in names or args.predictions or args.compare or args.sheet:
            raise UserError("tsv, --predictions, --compare and --sheet go with one benchmark at a time")
        return {name: args.data / name if args.data else benchmarks.download(name) for name in names}
    if args.data or BENCHMARKS[names[0]].hub:
        return {names[0]: args.data or benchmarks.download(names[0])}
    files = (local_folder(name) / "held_out.jsonl" for name in args.checkpoint or ())
    held_out = next((file for file in files if file.is_file() and file.stat().st_size), None)
    if names == ["tsv"] or not held_out:
        raise UserError("there are no held-out examples to score; give --data")
    return {"examples": held_out}


def conditions_of(args: argparse.Namespace, saved: runs.SavedModel) -> list[Condition]:
    if not saved.config.latent_steps:
        return [Condition(0, "none")]
    ways = [*INTERVENTIONS] if "all" in (args.intervene or ()) else args.intervene or ["none"]
    each_T = dict.fromkeys(args.latent_steps or [saved.config.latent_steps])
    if 0 in each_T and set(ways) != {"none"}:
        raise UserError("with --latent-steps 0 there is nothing to --intervene on")
    for T in each_T.keys() - {saved.config.latent_steps}:
        saved.note_untrained(T)
    return [Condition(T, way) for T in each_T for way in dict.fromkeys(ways)]


def score_models(args: argparse.Namespace, machine: Machine) -> Results:
    """All are checked before any answers. Then they are loaded one at a time, and asked the same questions."""
    args.checkpoint = args.checkpoint or [runs.default_checkpoint(or_starter=False)]
    limits = args.min_visual_tokens, args.max_visual_tokens
    models = [runs.SavedModel(name, machine, limits) for name in args.checkpoint]
    if len({saved.folder.resolve() for saved in models}) < len(models):
        raise UserError("--checkpoint names one model twice")
    asks_for_steps = any(args.latent_steps or ()) or set(args.intervene or ()) - {"none"}
    if asks_for_steps and not any(saved.config.latent_steps for saved in models):
        raise UserError(f"{models[0].name} was not trained with latent steps; leave out --latent-steps and --intervene")
    if args.sheet:
        if len(models) > 1:
            raise UserError("--sheet goes with one model at a time")
        check_picture(args.sheet, PROBES)
    conditions, where = [conditions_of(args, saved) for saved in models], data_paths(args)
    read = {name: benchmarks.read(name, data, images=True, limit=args.limit) for name, data in where.items()}
    photos = {name: BenchmarkPhotos(read[name][: args.limit]) for name in read if name != "examples"}
    results: dict[Case | None, dict[str, Score]] = defaultdict(dict)
    for saved, its_conditions in zip(models, conditions, strict=True):
        for (name, condition), result in score_model(args, saved, its_conditions, read).items():
            result.notes |= revision_of(args, name, where[name])
            results[Case(saved.name, *condition)][name] = result
        gc.collect()  # so that this model has left the GPU before the next one loads
        if results and saved.run:
            for name, data in where.items():
                if name == "examples":
                    leaks = {"trained_on": trained_on(saved.run, data, args.limit)}
                else:
                    leaks = photos[name].notes(training_photos(saved.run))
                for condition in its_conditions:
                    results[Case(saved.name, *condition)][name].notes |= leaks
    return results


def score_model(
    args: argparse.Namespace, saved: runs.SavedModel, conditions: list[Condition], read: dict[str, list[Question]]
) -> dict[tuple[str, Condition], Score]:
    answerer, scores = Answerer(saved, args.batch_size, args.max_new_tokens), {}
    longest = max(condition.latent_steps for condition in conditions)
    asked = {name: make_prompts(read[name][: args.limit], answerer.prompter, longest) for name in read}
    for (name, condition), (path, records) in answer_all(answerer, asked, conditions, args.out).items():
        result = scores[name, condition] = score(BENCHMARKS[name], read[name], records)
        result.notes |= {"visual_token_limits": saved.visual_token_limits, "predictions": str(path)}
        if grounded := [prompt for prompt in asked[name] if scores_grounding(answerer, prompt, condition)]:
            truths = [truth_of(p.question.example, p.sizes, p.grids) for p in grounded]
            add_grounding(result, [p.question for p in grounded], truths)
        if args.sheet and condition == conditions[0]:
            make_sheet(answerer, asked[name], condition, records, args.sheet)
    return scores


def revision_of(args: argparse.Namespace, name: str, data: Path) -> dict[str, str]:
    """Labels on the hub get corrected, so a score from there says which it used."""
    return {"revision": f"{BENCHMARKS[name].hub}@{data.name}"} if BENCHMARKS[name].hub and not args.data else {}


def trained_on(run: Run, path: Path, limit: int | None) -> list[str] | None:
    """The examples whose photos the run was trained on. None if it knows of none, but its record has gaps."""
    corpus, seen = Corpus(path, benchmarks.parser_of(path)), training_photos(run)
    leaked = seen_examples(corpus, seen)
    ids = [corpus[i].id for i in range(len(corpus))[:limit] if i in leaked]
    return ids if ids or (seen.complete and seen.has_thumbnails) else None


def score_saved(args: argparse.Namespace, paths: list[Path]) -> list[tuple[str, Score]]:
    ((name, data),) = data_paths(args).items()
    notes, scores = revision_of(args, name, data), []
    try:  # in a file of the user's own, the images tell which questions share a photo
        questions = benchmarks.read(name, data, images=name not in PAPER)
    except UserError:
        questions = benchmarks.read(name, data, images=False)
        notes["photos"] = "the images could not be read, so copies of one photo count as independent"
    for path in paths:
        records, ids = read_saved(path, questions)
        records = {q.key: records[q.key] for q in questions[: args.limit] if q.key in records}
        if not records:
            raise UserError(f"{path}: holds no reply to the first {args.limit} questions")
        scores.append((name, score(BENCHMARKS[name], questions, records)))
        scores[-1][1].notes |= ids | notes
    return scores


def compare_files(args: argparse.Namespace) -> str:
    if args.benchmark or args.data:
        (_, first), (_, second) = score_saved(args, args.compare)
        a, b = first.records, second.records
        notes = {key: note for key, note in first.notes.items() if isinstance(note, str)}  # those on the questions
    else:
        a, b = map(read_judged, args.compare)
        notes = benchmarks.answer_key_note({key: record.get("answer") for key, record in a.items()})
    difference, alone = compare(a, b), len(a.keys() ^ b.keys())
    a, b = {key: a[key] for key in a if key in b}, {key: b[key] for key in a if key in b}
    if args.json:
        counts = {"unpaired": alone, "units": count_units(a)} | report.doubts(a, b)
        return json.dumps(report.flat({"difference": difference}) | counts | notes)
    summary = f"B - A: {report.show(difference, '+')} points on {len(a):,} questions; {alone:,} others are unpaired"
    verdict = report.verdict(str(args.compare[0]), a, str(args.compare[1]), b)
    return "\n".join([summary, verdict, *report.note_lines(notes)])


def main() -> None:
    args = make_parser().parse_args()
    for name in ("intervene", "latent_steps", "sheet", "min_visual_tokens", "max_visual_tokens"):
        if (args.predictions or args.compare) and getattr(args, name):
            raise UserError(f"{flag(name)} needs a model, not saved replies")
    if args.predictions and args.compare:
        raise UserError("give --predictions or --compare, not both")
    if args.compare:
        print(compare_files(args))
        return
    results: Results
    if args.predictions:
        results = {None: dict(score_saved(args, [args.predictions]))}
    else:
        machine = choose_machine(args.device, args.dtype)
        join_ranks(machine.device)
        results = score_models(args, machine)
    if is_first_rank():
        print(json.dumps(report.as_json(results)) if args.json else report.as_text(results))


if __name__ == "__main__":
    run_command(main)
