"""What comes before the first optimiser step: reading the flags, checking the inputs, and loading the model."""

import argparse
import itertools
import os
import random
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backbones.backbone import holds, identify, load_stock, local_folder
from backbones.edits import feedback_digest
from backbones.families import load_config
from common import format1
from common.console import UserError
from common.examples import Corpus, parse_example
from common.files import lock, replacing, save_picture
from common.machine import all_gather, choose_machine, is_first_rank, on_first_rank, wait_for_all
from common.photos import Seen, held_out_examples, photos_of
from common.sheet import COLUMNS, ROWS, draw_examples
from config import FREE_ON_RESUME, TOY, Config, check, flag, given_settings, make_config
from data import HAS_ATTRIBUTE
from model import ReGuLaR
from runs import RUNS, Run, assemble, finished_run, latest_unfinished, make_prompter
from toy import pretrain, scenes
from training.launch import Launch, gathered, loading_in_shards
from training.loader import Loader

# From the command line to the run that it asks for. Nothing is written yet.


class Plan(NamedTuple):
    config: Config
    device: torch.device
    out: Path | None  # None: a new folder under out/
    earlier: Run | None  # the finished run that --model names
    resumed: Run | None  # the unfinished run that --resume goes on with


def read_flags(args: argparse.Namespace) -> Plan:
    given = given_settings(args)
    for name in ("model", "data"):  # absolute, so that the run can be resumed and loaded from any folder
        if given.get(name, TOY) != TOY and os.path.exists(given[name]):
            given[name] = os.path.abspath(given[name])
    device, dtype = choose_machine(args.device, given.get("dtype", "auto"))
    if "dtype" in given:
        given["dtype"] = dtype
    if args.resume:
        run = run_to_resume(args.out, given)
        # Going on from a checkpoint needs no earlier run: all that was trained is in the checkpoint.
        is_needed = run.config.model != TOY and not any(run.folder.glob("checkpoints/step-*"))
        return Plan(run.config, device, run.folder, finished_run(run.find("model")) if is_needed else None, run)
    model = given.get("model", TOY)
    earlier = None if model == TOY else finished_run(local_folder(model, weights=False))
    config = make_config({"dtype": dtype} | given, earlier.config if earlier else None)
    return Plan(config, device, Path(args.out) if args.out else None, earlier, None)


def run_to_resume(out: str | None, given: dict[str, Any]) -> Run:
    folder = out or latest_unfinished()
    run = Run.read(folder) if folder else None
    if run is None:
        raise UserError(f"{out or RUNS}: no run to resume; leave out --resume to start one")
    if run.identities and not run.finished:
        run = with_models_found(run, given.pop("model", None))
    changed = [
        f"{flag(name)} was {getattr(run.config, name)} and is now {value}"
        for name, value in given.items()
        if name not in (*FREE_ON_RESUME, "data") and value != getattr(run.config, name)  # data goes by its contents
    ]
    if changed:
        raise UserError(f"cannot resume {run.folder} with other settings: {'; '.join(changed)}")
    if run.finished:
        print(f"{run.folder} has already finished", file=sys.stderr)
        sys.exit(0)
    config = replace(run.config, **given)
    check(config)
    return replace(run, config=config)


def with_models_found(run: Run, moved_to: str | None) -> Run:
    """--model may give the new place of the model that the run started from, or of that adapter's base."""
    if moved_to and moved_to != run.config.model:
        roles = [role for role, identity in run.identities.items() if holds(local_folder(moved_to), identity)]
        if not roles:
            raise UserError(
                f"cannot resume {run.folder} with --model {moved_to}: it is not the model that it began with"
            )
        if "model" in roles:
            run = replace(run, config=replace(run.config, model=moved_to))
        if "base" in roles:
            run = replace(run, base=moved_to)
    return run


# Opening the run

TOY_INPUTS = Path("toy-inputs")  # inside the run's folder
TOY_EXAMPLES, TOY_MODEL = TOY_INPUTS / "examples.jsonl", TOY_INPUTS / "model"


@contextmanager
def open_run(plan: Plan) -> Iterator[tuple[Run, Loader]]:
    """The user's files are checked before a folder is made, and everything is checked before any weights load."""
    config = plan.config
    parse = format1.parser_for(plan.resumed.folder) if plan.resumed else parse_example
    corpus = None if config.data == TOY else Corpus(config.data, parse)
    if config.model != TOY and not plan.resumed:
        load_config(str(local_folder(base_of(plan))))

    with claimed_folder(plan) as folder:
        if not plan.resumed:
            on_first_rank(lambda: make_toy_inputs(folder, config), patient=True)
        examples = corpus or Corpus(folder / TOY_EXAMPLES, parse)
        if plan.resumed:
            run = resumed_run(plan.resumed, examples)
        else:
            run = on_first_rank(lambda: new_run(plan, folder, examples), patient=True)
        base = run.find("base")
        loader = Loader(examples, make_prompter(base, base, config), run.relations, run.held_out or [], config)
        loader.check_lengths()
        check_visual_layer(config, base)
        wait_for_all(patient=True)  # so that nothing is recorded unless every rank passed its checks
        on_first_rank(lambda: record(run, loader), patient=True)
        yield run, loader


def base_of(plan: Plan) -> str:
    """The pretrained model that a new run starts from. An earlier LoRA run is an adapter on a base of its own."""
    if plan.earlier and plan.earlier.config.lora:
        found = plan.earlier.find("base")
        return plan.earlier.base if found.parent.name == "snapshots" else str(found.absolute())  # a hub name stays one
    return str(TOY_MODEL) if plan.config.model == TOY else plan.config.model


def make_toy_inputs(folder: Path, config: Config) -> None:
    if config.data == TOY:
        scenes.write_examples(folder / TOY_EXAMPLES, config.seed)
    if config.model == TOY:
        pretrain.write_model(folder / TOY_MODEL, config.seed)


def new_run(plan: Plan, folder: Path, corpus: Corpus) -> Run:
    config, earlier, base = plan.config, plan.earlier, base_of(plan)
    if earlier and earlier.config.lora and "base" in earlier.identities:
        identities = {"base": earlier.identities["base"]}
    else:
        identities = {"base": identify(str(folder / base) if config.model == TOY else base)}
    if config.model != TOY:
        identities["model"] = identify(config.model)
    relations = list(dict.fromkeys([HAS_ATTRIBUTE, *(earlier.relations if earlier else []), *corpus.relations]))

    seen = trained_photos(earlier) if earlier else Seen()
    held_out = held_out_examples(corpus, config.held_out, seen)
    if config.held_out and not seen.complete:
        print(f"nothing is held out, since it is not known which photos {config.model} was trained on", file=sys.stderr)
    train = sorted(set(range(len(corpus))) - set(held_out))
    check_supervised(config, corpus, train)
    run = Run(folder, config, base, corpus.digests, relations, identities=identities, held_out=held_out)
    run = replace(run, feedback=feedback_digest())
    with replacing(run.photos_file, binary=True) as file:
        seen.union(photos_of(corpus, train)).write(file)
    return run


def trained_photos(run: Run) -> Seen:
    """So that a run that goes on from this one holds none of them out."""
    return Seen.read(run.photos_file) if run.photos_file.exists() else format1.trained_photos(run.folder)


def resumed_run(run: Run, corpus: Corpus) -> Run:
    if changed := [part for part in run.data if run.data[part] != corpus.digests[part]]:
        raise UserError(f"cannot resume {run.folder}: the {' and '.join(changed)} of {corpus.path} have changed")
    run.note_other_feedback()
    return run if run.held_out is not None else replace(run, held_out=format1.held_out(run.folder, corpus))


def check_supervised(config: Config, corpus: Corpus, train: list[int]) -> None:
    needs_targets = config.mode == "text" or (config.mode == "regular" and (config.lambda_rel or config.lambda_attn))
    if needs_targets and not any(corpus.entries[index].targets for index in train):
        raise UserError(
            f"{corpus.path}: no example to train on has a target; docs/data.md says how to give them. To train on "
            "answers alone give --mode sft, or for latent steps without ReGFormer, --lambda-rel 0 --lambda-attn 0"
        )


def check_visual_layer(config: Config, base: Path) -> None:
    layers = load_config(str(base)).text_config.num_hidden_layers
    if config.visual_layer > layers:
        raise UserError(f"--visual-layer is {config.visual_layer}, but {config.model} has only {layers} layers")


def record(run: Run, loader: Loader) -> None:
    """Write the run's first files, and say what it is about to train on."""
    config, corpus, sheet = run.config, loader.corpus, run.folder / "examples.png"
    run.write()
    corpus.copy(loader.held_out, run.folder / "held_out.jsonl")
    supervised = [index for index in loader.train if corpus.entries[index].targets]
    if not sheet.exists():
        pool = supervised or loader.train
        shown = [corpus[index] for index in random.Random(0).sample(pool, min(COLUMNS * ROWS, len(pool)))]
        save_picture(draw_examples(shown, corpus.folder), sheet, "examples")

    passes = loader.steps * config.batch_size / len(loader.train)
    lines = [
        f"{run.folder}: {loader.steps:,} steps of {config.batch_size} examples make {passes:.3g} "
        f"passes over {len(loader.train):,} examples; {len(loader.held_out):,} more are held out",
        f"{len(supervised):,} of them have targets ({len(supervised) / len(loader.train):.1%}); "
        f"see in {sheet} that their boxes are right",
    ]
    too_many = sum(corpus.entries[index].targets > config.most_latent_steps for index in supervised)
    if config.mode == "regular" and config.assign in ("ordered", "chain") and too_many:
        lines.append(f"{too_many:,} have more targets than latent steps, so their last ones are never taught")
    if shrunk := loader.count_shrunk():
        lines.append(f"{shrunk:,} have their images scaled down to {config.total_visual_tokens:,} tokens in all")
    print(*lines, sep="\n", file=sys.stderr)


def load_model(plan: Plan, run: Run, loader: Loader, launch: Launch) -> ReGuLaR:
    config = run.config
    with loading_in_shards(launch.ds_config):
        stock = load_stock(str(run.find("base")), getattr(torch, config.dtype))
    torch.manual_seed(config.seed)  # after loading, which draws random numbers differently when it shards
    model = assemble(stock, config, len(run.relations), plan.earlier, training=True).train()
    if names := [name for name, p in model.tower.named_parameters("tower") if p.requires_grad]:
        raise UserError(f"{names[0]} is set to be trained, but the vision tower runs without gradients")
    if config.cache_images:
        with gathered(model.tower.to(launch.device).parameters()):
            loader.cache = model.tower.open_cache(loader.prompter.preprocessing())
    describe(model, config, launch)
    return model


def describe(model: ReGuLaR, config: Config, launch: Launch) -> None:
    devices = all_gather(torch.cuda.get_device_name(launch.device) if launch.device.type == "cuda" else "CPU")
    sizes = {p: getattr(p, "ds_numel", p.numel()) for p in model.parameters()}  # a sharded one's own size is 0
    trainable = sum(size for p, size in sizes.items() if p.requires_grad)
    if is_first_rank():
        where = ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())
        how = f"ZeRO-3 over {len(devices)} ranks" if launch.ds_config else "one process"
        weights = f"training {trainable:,} of {sum(sizes.values()):,} weights"
        print(where, how, config.dtype, weights, sep="; ", file=sys.stderr)


# Taking a folder, so that no run overwrites anything and no two processes train in one.


@contextmanager
def claimed_folder(plan: Plan) -> Iterator[Path]:
    """Rank 0 holds the folder's lock until this ends."""
    with ExitStack() as locks:
        yield on_first_rank(lambda: claim(plan, locks), patient=True)


def claim(plan: Plan, locks: ExitStack) -> Path:
    if plan.resumed:
        if not lock(plan.resumed.folder / ".lock", locks):
            raise UserError(f"{plan.resumed.folder}: another process is training in it")
        return plan.resumed.folder
    numbered = (f"{plan.config.preset}-{number}" for number in itertools.count(2))
    choices = [plan.out] if plan.out else (RUNS / name for name in itertools.chain([plan.config.preset], numbered))
    for folder in choices:
        if is_unused(folder) and lock(folder / ".lock", locks):
            shutil.rmtree(folder / TOY_INPUTS, ignore_errors=True)
            return folder
    raise UserError(f"{plan.out}: it is in use; choose another --out, or --resume")


def is_unused(folder: Path) -> bool:
    """Absent, empty, or holding only what a start that failed its checks leaves behind."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    return not names or (
        ".lock" in names and names <= {".lock", TOY_INPUTS.name, "relations.json", "trained_photos.npz"}
    )
