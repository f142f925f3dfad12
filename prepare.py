"""Make examples: convert each public source, mix them into the training set, and look at the result.

python prepare.py fetch               the model and the benchmarks, for nodes with no network
python prepare.py gqa --root DIR      and likewise the other six, into data/SOURCE.jsonl
python prepare.py mix                 data/train.jsonl, where train.py looks
python prepare.py coco --root DIR     your own data; likewise visualcot and llava
python prepare.py show data/train.jsonl
python prepare.py export RUN --out DIR   a run to share: one model, with nothing of its data or your machine
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from common.console import UserError, progress, run_command
from common.files import check_text, save_picture, writing
from config import Config, Once, whole_number
from corpus.examples import objects_in
from data import parse_example, touching
from sources import clevr, coco, gqa, llava, mgrounding, mix, openimages, psg, templates, visualcot, visualgenome, vsr
from sources.mix import evaluation_file
from sources.scene import BRIEFLY, MAX_TEXT_BYTES, PER_SCENE, TOO_LONG, Asked, Drop, Job, Scene
from toy import scenes

# Each has `questions(job)`, `scenes(job)` for writing new questions, or both.
SOURCES: dict[str, ModuleType] = {
    "gqa": gqa,
    "openimages": openimages,
    "clevr": clevr,
    "visualgenome": visualgenome,
    "psg": psg,
    "mgrounding": mgrounding,
    "vsr": vsr,
    # Not among the paper's seven
    "coco": coco,
    "visualcot": visualcot,
    "llava": llava,
}


def from_templates(scenes: Iterator[Scene], job: Job) -> Iterator[Asked]:
    for scene in scenes:
        with job.record(f"the scene {scene.id}"):
            for edge in scene.relations:
                if not templates.in_words(edge):
                    job.drop(f"the scene {scene.id}", Drop("a relation that no template asks about", edge[1]))
            if not (asked := templates.write_questions(scene, job.seed, job.per_scene)):
                raise templates.why_no_question(scene)
            yield from asked


@lru_cache(maxsize=1024)
def relative(folder: str, home: Path) -> str:
    return os.path.relpath(folder, home)


def to_record(source: str, asked: Asked, home: Path, all_targets: bool) -> dict[str, Any]:
    """Of the scene graph, only the targets and their objects are written: the rest would take gigabytes."""
    scene = asked.scene
    targets = asked.targets
    if all_targets:
        targets = touching(scene.relations, asked.anchors) or targets
    objects = {id: scene.objects[id] for id in objects_in(targets)}
    record = {
        "id": f"{source}-{asked.id}",
        "images": [f"{relative(folder, home)}/{name}" for folder, name in map(os.path.split, scene.images)],
        "question": f"{asked.question.strip()}\n{BRIEFLY}" if asked.brief else asked.question,
        "answer": asked.answer,
        "objects": [{"id": id} | thing._asdict() for id, thing in objects.items()],
        "targets": targets,
    }
    marks = {"kind": asked.kind, "photos": scene.photos, "writer": asked.writer, "choices": asked.choices}
    return record | {"source": source} | {key: mark for key, mark in marks.items() if mark}


def check_trainable(line: str, most_bytes: int) -> None:
    """Training refuses a whole file for one bad example, so its own reader sees each line before it is written."""
    example = parse_example(line.encode())
    if (length := len((example.question + example.answer).encode())) > most_bytes:
        detail = f"{length:,} bytes; for a backbone with a long context, raise --max-text-bytes from {most_bytes:,}"
        raise Drop(TOO_LONG, detail)


def convert(source: str, job: Job, asked: Iterator[Asked], out: Path, all_targets: bool, limit: int | None) -> str:
    """Write `out`, completely or not at all. Returns the count of what was kept and dropped."""
    home, seen = out.parent.resolve(), set[str]()
    paths = [out, evaluation_file(out)] if source == "vsr" else [out]
    with writing(paths, source) as (file, *notes):
        for one in progress(asked, "converting", unit=" examples"):
            with job.record(f"the example {one.id}"):
                record = to_record(source, one, home, all_targets)
                if one.id in seen:
                    raise Drop("a repeated id")
                check_trainable(line := json.dumps(record), job.max_text_bytes)
                file.write(line + "\n")
                seen.add(one.id)
                job.counts["kept, with targets" if record["targets"] else "kept, without targets"] += 1
            if len(seen) == limit:
                break
        for note in notes:
            noted = {photo: os.path.relpath(name, home) if name else None for photo, name in job.evaluation.items()}
            json.dump(noted, note, indent=2)
        if not seen:
            raise UserError(f"{job.questions or job.root}: no usable question: {job.summary()}")
    return f"{out}: {job.summary()}"


def check_out(out: Path, command: str) -> None:
    """Before the work, so that hours of it do not end in a refusal."""
    if out.suffix != ".jsonl":
        raise UserError(f"--out {out}: must be a .jsonl file")
    check_text(out.resolve(), command)
    out.parent.mkdir(parents=True, exist_ok=True)


def convert_source(args: argparse.Namespace) -> None:
    source = SOURCES[args.source]
    file = args.questions or args.annotations
    job = Job(args.root.resolve(), source.DOWNLOAD, file and file.resolve(), args.seed)
    job.per_scene, job.max_text_bytes = args.per_scene or PER_SCENE, args.max_text_bytes
    job.ignored = [field.lower() for field in args.ignore or ()]
    if bool(args.writer) != bool(args.writer_model):
        raise UserError("--writer and --writer-model go together")
    if args.questions and (args.generate or args.writer):
        raise UserError("--questions is for the source's own questions, not with --generate or --writer")
    by_template = not args.writer and (args.generate or not hasattr(source, "questions"))
    if args.per_scene and not by_template and args.source != "coco":
        raise UserError("--per-scene is for questions from templates: give --generate, and no --writer")
    if args.generate and args.writer:
        raise UserError("give --generate or --writer, not both")
    if args.writer and not args.limit:
        raise UserError("--writer needs --limit: the most scenes that may be sent, and paid for")
    check_out(args.out, args.source)
    asked: Any
    if args.writer:
        from sources.writer import Writer  # the only code that sends anything anywhere

        saved = args.out.with_suffix(".replies")
        writer = Writer(args.writer, args.writer_model, saved, args.writer_jobs)
        asked = writer.write_questions(source.scenes(job), job, args.limit)
    elif by_template:
        asked = from_templates(source.scenes(job), job)
    else:
        asked = source.questions(job)
    with closing(asked):
        print(convert(args.source, job, asked, args.out, args.targets == "all", args.limit))


def list_open_images(args: argparse.Namespace) -> None:
    job = Job(args.root.resolve(), openimages.DOWNLOAD, seed=args.seed)
    split, ids, examples = openimages.photos_to_fetch(job, args.limit)
    print(*(f"{split}/{id}" for id in ids), sep="\n")
    print(f"{len(ids):,} photos, for {examples:,} examples; they belong in {args.root / split}", file=sys.stderr)
    if job.counts:
        print(job.summary(), file=sys.stderr)


def benchmark_folders() -> dict[str, Path]:
    """The paper's six by name, in the hub's cache. What that lacks is downloaded."""
    from evaluation import benchmarks  # it imports transformers

    try:
        return {name: benchmarks.download(name) for name in benchmarks.PAPER}
    except UserError as error:
        raise UserError(str(error).replace("; give a copy as --data", "")) from None  # a flag of eval.py's


def benchmark_images() -> list[Path]:
    """Every image that eval.py shows a model. With no network, the hub's cache may hold only a part of a benchmark."""
    from evaluation import benchmarks

    images = []
    for name, folder in benchmark_folders().items():
        benchmark, questions = benchmarks.BENCHMARKS[name], benchmarks.read(name, folder, images=True)
        if benchmark.size and len(questions) < benchmark.size:
            raise UserError(
                f"{folder}: has only {len(questions):,} of {benchmark.title}'s {benchmark.size:,} questions"
            )
        images += [image for question in questions for image in question.images]
    if missing := [image for image in images if not image.is_file()]:
        raise UserError(f"{missing[0]}: a benchmark's image is missing")
    return list(dict.fromkeys(images))


def fetch(args: argparse.Namespace) -> None:
    from saving.identity import local_folder  # it imports transformers

    print(local_folder(args.model), flush=True)
    print(*benchmark_folders().values(), sep="\n")


def mix_sources(args: argparse.Namespace) -> None:
    files = args.files or [path for source in mix.SHARES if (path := Path("data") / f"{source}.jsonl").exists()]
    if not files:
        raise UserError("data/ holds no converted source; start with `python prepare.py gqa --root DIR`")
    if not 0 <= args.multiple_choice <= 1:
        raise UserError("--multiple-choice is a share, from 0 to 1")
    for out in (args.out, mix.held_out_file(args.out)):
        if out.resolve() in map(Path.resolve, files):
            raise UserError(f"{out}: is one of the files to mix; give another --out")
        check_out(out, "mix")
    pool, benchmarks = mix.Pool(files), []
    if pool.has_images and not args.keep_evaluation_images:
        try:
            benchmarks = benchmark_images()
        except UserError as error:
            raise UserError(
                f"{error}\nAny photo could be one of BLINK's or another benchmark's, so mix needs all of those to keep "
                "them out. Run `python prepare.py fetch` where there is a network, or give --keep-evaluation-images"
            ) from None
    mixer = mix.Mixer(pool, benchmarks, args.exclude, args.keep_evaluation_images)
    print(*mix.mix(mixer, args.out, args.size, args.multiple_choice, args.held_out, args.seed), sep="\n")


def show_examples(args: argparse.Namespace) -> None:
    from corpus.sheet import show

    print(show(args.file, parse_example, args.out or args.file.with_suffix(".sheet.png"), args.seed))


def draw_scene(args: argparse.Namespace) -> None:
    rng = random.Random(f"new scene {args.seed}")
    scene = scenes.make_scene(rng, [args.hops])
    save_picture(scenes.draw_scene(scene), args.out, "scene")
    asked = scenes.question(scene, start=next(iter(scene.colors)))
    print(asked["question"])
    print(f"{args.out}: {asked['question']} The right answer is {asked['answer']}.", file=sys.stderr)


def export_run(args: argparse.Namespace) -> None:
    from model import ReGuLaR  # these import torch
    from saving.export import run_to_export, write_export

    pretrained = run_to_export(args.checkpoint, args.out)
    write_export(ReGuLaR.from_pretrained(pretrained, regformer=pretrained.has_trained_head), pretrained, args.out)
    print(args.out)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, help: str, **defaults: Any) -> Any:
        added = commands.add_parser(name, help=help, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        added.set_defaults(**defaults)
        added.add_argument("--seed", type=whole_number(0), default=0, help="for all that is chosen at random")
        return added.add_argument

    for name, source in SOURCES.items():
        unset = dict.fromkeys(("questions", "annotations", "generate", "per_scene", "writer", "writer_model", "ignore"))
        add = command(name, str(source.__doc__).split(" (")[0], run=convert_source, source=name, **unset)
        add("--root", type=Path, action=Once, required=True, help="the folder that the data set was unpacked into")
        add("--out", type=Path, default=f"data/{name}.jsonl", help="the file to write")
        add("--targets", choices=("asked", "all"), default="asked", help="all: every relation that touches an anchor")
        add("--limit", type=whole_number(1), help="stop after this many examples; with --writer, scenes sent")
        add("--max-text-bytes", type=whole_number(1), default=MAX_TEXT_BYTES, help="drop an example with more text")
        one_file = {"type": Path, "action": Once, "metavar": "FILE"}
        if name == "coco":
            add("--annotations", **one_file, help="one file; else all but a test split")
        if name in ("coco", "llava"):
            add("--ignore", action="extend", nargs="+", metavar="FIELD", help="fields that do not change the meaning")
        if name in ("visualcot", "llava"):
            add("--questions", **one_file, required=name == "llava", help="the file to convert")
        if hasattr(source, "questions") and hasattr(source, "scenes"):
            add("--questions", **one_file, help="another of the source's question files")
            add("--generate", action="store_true", help="write new questions from the scene graphs, by template")
        if hasattr(source, "scenes") or name == "coco":
            add("--per-scene", type=whole_number(1), help=f"template questions a scene, at most; else {PER_SCENE}")
        if hasattr(source, "scenes"):
            add("--writer", metavar="URL", help="send images and graphs to this OpenAI-compatible server for questions")
            add("--writer-model", metavar="NAME", help="the model there; its key is read from WRITER_API_KEY")
            add("--writer-jobs", type=whole_number(1), default=8, help="requests at a time")

    add = command("openimages-ids", "list the photos to fetch, for Open Images' own downloader", run=list_open_images)
    add("--root", type=Path, action=Once, required=True, help="the folder that holds its CSV files")
    add("--limit", type=whole_number(1), default=55_000, help="list enough for this many examples; mix takes 50,000")

    add = command("fetch", "download a model and the six benchmarks into the hub's cache", run=fetch)
    add("--model", default=Config.model, metavar="NAME", help="a backbone's name on the hub")

    add = command("mix", "join converted sources in the paper's proportions", run=mix_sources)
    add("files", type=Path, nargs="*", help="files of examples; with none, the paper's seven sources under data/")
    add("--out", type=Path, default=Config.data, help="the file to write")
    add("--size", type=whole_number(1), default=mix.PAPER_SIZE, help="examples from the seven sources together")
    add("--multiple-choice", type=float, default=0.3, help="the share of questions to give lettered options")
    add("--held-out", type=whole_number(0), default=1000, help="examples for a second file; a tenth at most")
    add("--exclude", type=Path, action="extend", nargs="+", default=[], metavar="DIR", help="more images to keep out")
    add("--keep-evaluation-images", action="store_true", help="fetch no benchmark, and risk training on its photos")

    add = command("show", "draw a sheet of examples, and count them", run=show_examples)
    add("file", type=Path, help="a file of examples")
    add("--out", type=Path, help="the PNG file to write; with none, FILE's name with .sheet.png")

    add = command("scene", "draw a new toy scene, and print a question about it", run=draw_scene)
    add("--out", type=Path, required=True, help="the PNG file to write")
    add("--hops", type=whole_number(1, scenes.LONGEST_DRAWN), default=8, help="the length of the question's trail")

    add = command("export", "write a run as one model to share, merging any LoRA adapter", run=export_run)
    add("checkpoint", help="a finished run's folder, or its name on the hub")
    add("--out", type=Path, required=True, help="a new folder")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    args.run(args)


if __name__ == "__main__":
    run_command(main)
