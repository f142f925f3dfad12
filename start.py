"""Everything between the command line and the first training step: settings, the run's folder, data, the model."""

import argparse
import itertools
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout

import toy
import toy_model
from backbone import Backbone
from config import FREE, TOY, check, flag, given_settings, make_config
from corpus import Corpus
from engine import Engine, from_all
from errors import UserError
from example import HAS_ATTRIBUTE
from loader import Loader
from model import ReGuLaR
from prompt import Prompter, load_config
from runs import RUNS, Run, default_dtype, recent_runs

TOY_INPUTS = Path("toy-inputs")  # inside the run's folder
LOCKS: list[BaseFileLock] = []  # held until the process ends


def read_flags(args: argparse.Namespace) -> Run:
    """The run that the flags describe. Nothing is written yet."""
    given = given_settings(args)
    for name in ("model", "data"):  # absolute, so that the run can be resumed and loaded from any folder
        if given.get(name, TOY) != TOY and os.path.exists(given[name]):
            given[name] = os.path.abspath(given[name])
    if given.get("dtype") == "auto":
        given["dtype"] = default_dtype()
    if args.resume:
        return run_to_resume(args.out, given)
    earlier = Run.read_finished(given["model"]) if given.get("model", TOY) != TOY else None
    config = make_config({"dtype": default_dtype()} | given, earlier.config if earlier else None)
    base = earlier.base_model if earlier and earlier.config.lora else config.model
    return Run(Path(args.out) if args.out else RUNS, config, str(TOY_INPUTS / "model") if base == TOY else base)


def run_to_resume(out: str | None, given: dict[str, Any]) -> Run:
    run = Run.read(out) if out else next((run for run in recent_runs() if not run.finished), None)
    if run is None:
        raise UserError(f"{out or RUNS}: no run to resume; leave out --resume to start one")
    changed = [
        f"{flag(name)} was {getattr(run.config, name)} and is now {value}"
        for name, value in given.items()
        if name not in (*FREE, "data") and value != getattr(run.config, name)  # data is compared by its contents
    ]
    if changed:
        raise UserError(f"cannot resume {run.folder} with other settings: {'; '.join(changed)}")
    if run.finished:
        print(f"{run.folder} has already finished", file=sys.stderr)
        sys.exit(0)
    run.config = replace(run.config, **given)
    check(run.config)
    return run


def make_engine(run: Run, deepspeed_json: str | None) -> Engine:
    if run.config.threads:
        torch.set_num_threads(run.config.threads)
    if bool(deepspeed_json) != ("LOCAL_RANK" in os.environ):
        raise UserError("use either `python train.py` or `deepspeed train.py --config ds_zero3.json`")
    if not deepspeed_json:
        return Engine(run.config)
    from zero import ZeroEngine

    return ZeroEngine(run.config, deepspeed_json)


def claim(folder: Path, resume: bool) -> bool:
    """Take a folder, unless another process has it or a new run would overwrite something in it."""

    def is_free() -> bool:  # a start that failed its checks leaves no more than these
        ours = {".lock", TOY_INPUTS.name, "relations.json"} if (folder / ".lock").exists() else set()
        return resume or not folder.exists() or {path.name for path in folder.iterdir()} <= ours

    if not is_free():
        return False
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        return False
    LOCKS.append(lock)
    if not resume:
        shutil.rmtree(folder / TOY_INPUTS, ignore_errors=True)
    return True


def claim_folder(run: Run, args: argparse.Namespace) -> Path:
    if not args.out and not args.resume:
        names = (run.config.preset + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        return next(RUNS / name for name in names if claim(RUNS / name, resume=False))
    if not claim(run.folder, args.resume):
        cause = (
            "another process is training in it" if args.resume else "it is in use; choose another --out, or --resume"
        )
        raise UserError(f"{run.folder}: {cause}")
    return run.folder


def open_data(run: Run, args: argparse.Namespace, engine: Engine) -> Loader:
    """Check the data, take a folder, and record the run in it. No weights are loaded before this has passed."""
    config = run.config
    corpus = None if config.data == TOY else Corpus(config.data)
    if config.model != TOY:
        load_config(run.base_model)
    run.folder = engine.on_first(lambda: claim_folder(run, args))
    toy_examples = run.folder / TOY_INPUTS / "examples.jsonl"
    if config.data == TOY and not args.resume:
        engine.on_first(lambda: toy.write_examples(toy_examples, config.seed))
    if config.model == TOY and not args.resume:
        engine.on_first(lambda: toy_model.write_model(run.folder / run.base, config.seed))
    corpus = corpus or Corpus(toy_examples)

    if args.resume:
        if changed := [part for part in run.data if run.data[part] != corpus.digests[part]]:
            raise UserError(f"cannot resume {run.folder}: the {' and '.join(changed)} of {corpus.path} have changed")
    else:
        earlier = earlier_run(run)
        run.relations = list(dict.fromkeys([*(earlier.relations if earlier else [HAS_ATTRIBUTE]), *corpus.relations]))
        run.data = corpus.digests
    prompter = Prompter(run.base_model, config.mode, config.min_visual_tokens, config.max_visual_tokens)
    loader = Loader(corpus, prompter, run.relations, config, engine.rank, engine.ranks)
    loader.check_lengths()
    if config.visual_layer:
        layers = load_config(run.base_model).text_config.num_hidden_layers
        if config.visual_layer > layers:
            raise UserError(f"--visual-layer is {config.visual_layer}, but {config.model} has only {layers} layers")

    def record() -> None:
        run.write()
        loader.corpus.copy(loader.held_out, run.folder / "held_out.jsonl")
        seen = loader.steps * config.batch_size
        print(
            f"{run.folder}: {loader.steps:,} steps of {config.batch_size} examples make {seen / len(loader.train):.3g} "
            f"passes over {len(loader.train):,} examples; {len(loader.held_out):,} more are held out",
            file=sys.stderr,
        )

    from_all(None)  # every rank has passed its checks
    engine.on_first(record)
    return loader


def earlier_run(run: Run) -> Run | None:
    return None if run.config.model == TOY else Run.read_finished(run.config.model)


def build_model(run: Run, loader: Loader, engine: Engine) -> ReGuLaR:
    config, earlier, dtype = run.config, earlier_run(run), getattr(torch, run.config.dtype)
    with engine.loading():
        backbone = Backbone.load(run.base_model, dtype, config.checkpointing, config.visual_layer)
    torch.manual_seed(config.seed)  # after loading, which draws random numbers differently when it shards
    if earlier and earlier.config.lora:
        backbone.load_lora(earlier.folder)
    elif config.lora:
        backbone.add_lora(config.lora)
    regformer = None
    if config.mode == "regular":
        trained = earlier.regformer(backbone.width, len(run.relations)) if earlier else None
        regformer = (trained or run.new_regformer(backbone.width, len(run.relations))).to(dtype)
    if config.cache_images:
        with engine.whole(backbone.tower.to(engine.device).parameters()):
            share = loader.encode_share(backbone.tower)
        loader.encoded = {digest: picture for part in from_all(share) for digest, picture in part.items()}
    return ReGuLaR(backbone, config.latent_steps, regformer).train()
