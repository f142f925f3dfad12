"""What comes before the first optimiser step: reading the flags, taking a folder, and checking the inputs."""

import argparse
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from backbones.checks import check_tower
from backbones.prompt import Prompter
from common.console import UserError
from common.files import PARTIALS, lock, numbered, remove, replacing, save_picture
from common.machine import all_gather, choose_machine, is_first_rank, on_first_rank, wait_for_all
from config import FREE_ON_RESUME, TOY, Config, check, flag, given_settings, make_config
from corpus.corpus import Corpus
from corpus.photos import Seen, held_out_examples, photos_of
from corpus.sheet import COLUMNS, ROWS, draw_examples
from model import ReGuLaR
from runs import RUNS, latest_unfinished
from saving import older_formats
from saving.feedback import fingerprint
from saving.identity import holds, identify, local_folder, name_of
from saving.pretrained import Pretrained
from saving.run import Run, finished_run
from training.checkpoint import check_room, remove_leftovers, try_saving, weight_counts
from training.loader import Loader

# From the command line to the run that it asks for. Nothing is written yet.


def read_flags(args: argparse.Namespace) -> tuple[Config, torch.device, Run | None]:
    """The settings, the kind of device, and the unfinished run that --resume goes on with."""
    given = given_settings(args)
    for name in ("model", "data"):  # absolute, so that the run can be resumed and loaded from any folder
        if given.get(name, TOY) != TOY and os.path.exists(given[name]):
            given[name] = os.path.abspath(given[name])
    device, dtype = choose_machine(args.device, given.get("dtype", "auto"))
    if "dtype" in given:
        given["dtype"] = dtype
    if args.resume_or_start and not args.out:
        raise UserError("--resume-or-start needs --out, so that every start finds the same run")
    if args.resume or (args.resume_or_start and Run.read(args.out)):
        run = run_to_resume(args.out, given, keep_settings=args.resume)
        return run.config, device, run
    earlier = earlier_run(given.get("model", TOY))
    return make_config({"dtype": dtype} | given, earlier.config if earlier else None), device, None


def earlier_run(model: str) -> Run | None:
    """The finished run that --model names, if it names one."""
    return None if model == TOY else finished_run(local_folder(model, weights=False))


def run_to_resume(out: str | None, given: dict[str, Any], keep_settings: bool) -> Run:
    """With `keep_settings`, a flag that is left out means the run's own value. Without, it means the default."""
    folder = out or latest_unfinished()
    run = Run.read(folder) if folder else None
    if run is None:
        raise UserError(f"{out or RUNS}: no run to resume; leave out --resume to start one")
    if run.identities and "model" in given:
        run = with_models_found(run, given["model"])
        given = given | {"model": run.config.model}
    if not keep_settings:
        given = with_defaults(given, run)
    changed = [
        f"{flag(name)} was {getattr(run.config, name)} and is now {value}"
        for name, value in given.items()
        if name not in (*FREE_ON_RESUME, "data") and value != getattr(run.config, name)  # data goes by its contents
    ]
    if changed:
        advice = "give the same flags as before, or another --out"
        raise UserError(f"cannot resume {run.folder} with other settings: {'; '.join(changed)}; {advice}")
    run = replace(run, config=replace(run.config, **given))
    check(run.config)
    if run.finished:  # a job goes on to score it, so it must be what these flags would train today
        if "data" in given:
            check_same_data(run, read_data(run.config, run.folder))
        if "model" in given:
            check_same_model(run)
        print(f"{run.folder} has already finished", file=sys.stderr)
        sys.exit(0)
    return run


def with_defaults(given: dict[str, Any], run: Run) -> dict[str, Any]:
    """The settings that these flags would start a run with. The run keeps those that suit a machine."""
    try:
        earlier = earlier_run(run.config.model)
    except UserError:  # it may be removed once there is a checkpoint, and then only this run knows what it handed down
        earlier = run
    config = make_config({"dtype": run.config.dtype} | given, earlier.config if earlier else None)
    return {name: value for name, value in asdict(config).items() if name not in FREE_ON_RESUME} | given


def check_same_data(run: Run, corpus: Corpus) -> None:
    if changed := [part for part in run.data if run.data[part] != corpus.digests[part]]:
        raise UserError(f"cannot resume {run.folder}: the {' and '.join(changed)} of {corpus.path} have changed")


def check_same_model(run: Run) -> None:
    folder = Path(run.config.model)
    if "model" in run.identities and folder.is_dir() and not holds(folder, run.identities["model"]):
        raise UserError(f"cannot resume {run.folder}: the model in {folder} has changed")


def with_models_found(run: Run, moved_to: str) -> Run:
    """--model may give the new place of the model that the run started from, or of that adapter's base."""
    if run.config.model not in (moved_to, os.path.abspath(moved_to)):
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


# The run's record, and the checks of its inputs. All of this comes before any weights load.

TOY_INPUTS = Path("toy-inputs")  # inside the run's folder
TOY_EXAMPLES, TOY_MODEL = TOY_INPUTS / "examples.jsonl", TOY_INPUTS / "model"
TEMPLATE_TOKENS = 512  # more than any chat template and our markers take


def read_data(config: Config, folder: Path) -> Corpus:
    """As `data.read_examples`, except that a run which an earlier release began keeps that release's targets."""
    return Corpus(folder / TOY_EXAMPLES if config.data == TOY else config.data, older_formats.parser_for(folder))


def make_toy_inputs(folder: Path, config: Config) -> None:
    if TOY in (config.data, config.model):
        from toy import pretrain, scenes

        if config.data == TOY:
            scenes.write_examples(folder / TOY_EXAMPLES, config.seed)
        if config.model == TOY:
            pretrain.write_model(folder / TOY_MODEL, config.seed)


def new_run(config: Config, folder: Path, corpus: Corpus, relations: list[str]) -> Run:
    """The first rank makes the record, and hands it to the others."""

    def make() -> Run:
        earlier = earlier_run(config.model)
        base, identities = base_of(config, folder)
        seen = trained_photos(earlier) if earlier else Seen()
        held_out = held_out_examples(corpus, config.held_out, seen)
        if config.held_out and not seen.complete:
            cause = f"it is not known which photos {config.model} was trained on"
            print(f"nothing is held out, since {cause}", file=sys.stderr)
        train = sorted(set(range(len(corpus))) - set(held_out))
        check_supervised(config, corpus, train)
        run = Run(folder, config, base, corpus.digests, relations, identities=identities, held_out=held_out)
        with replacing(run.photos_file, binary=True) as file:
            seen.union(photos_of(corpus, train)).write(file)
        return run

    return on_first_rank(make, patient=True)


def base_of(config: Config, folder: Path) -> tuple[str, dict[str, dict[str, str]]]:
    """The pretrained model that a new run starts from, and the identities of that and of --model."""
    if config.model == TOY:
        return str(TOY_MODEL), {"base": identify(folder / TOY_MODEL)}
    found = Pretrained.find(config.model)
    base = config.model if found.base == found.folder else name_of(found.base)
    return base, {"base": identify(found.base), "model": identify(found.folder)}


def trained_photos(run: Run) -> Seen:
    """So that a run that goes on from this one holds none of them out."""
    return Seen.read(run.photos_file) if run.photos_file.exists() else older_formats.trained_photos(run.folder)


def resumed_run(run: Run, corpus: Corpus) -> Run:
    check_same_data(run, corpus)
    return run if run.held_out is not None else replace(run, held_out=older_formats.held_out(run.folder, corpus))


def check_supervised(config: Config, corpus: Corpus, train: list[int]) -> None:
    needs_targets = config.mode == "text" or (config.mode == "regular" and (config.lambda_rel or config.lambda_attn))
    if needs_targets and not any(corpus.entries[index].targets for index in train):
        raise UserError(
            f"{corpus.path}: no example to train on has a target; docs/data.md says how to give them. To train on "
            "answers alone give --mode sft, or for latent steps without ReGFormer, --lambda-rel 0 --lambda-attn 0"
        )


def checked_pretrained(run: Run, corpus: Corpus) -> Pretrained:
    """What the run's model is built from, once every example is known to fit it."""
    config, base = run.config, run.find("base")
    # Going on from a checkpoint needs no earlier run: all that was trained is in the checkpoint.
    is_needed = config.model != TOY and not any(run.folder.glob("checkpoints/step-*"))
    earlier = finished_run(run.find("model")) if is_needed else None
    pretrained = Pretrained(base, earlier, base, config, as_trained=False)
    check_lengths(corpus, pretrained.prompter, config.most_latent_steps)
    wait_for_all(patient=True)
    return pretrained


def visual_tokens(corpus: Corpus, prompter: Prompter) -> list[int]:
    """Each example's, before its images are scaled down to --total-visual-tokens."""
    counts = [math.prod(prompter.grid(image.size)) for image in corpus.images]
    return [sum(counts[image] for image in entry.images) for entry in corpus.entries]


def check_lengths(corpus: Corpus, prompter: Prompter, T: int) -> None:
    """Refuse an example past the limit on tokens. Only those that could be past it are tokenized."""
    for index, visual in enumerate(visual_tokens(corpus, prompter)):
        # A text has at most one token a byte, and the tokenizer's Unicode normalisation can triple its bytes.
        if 3 * corpus.entries[index].text_bytes + visual + T + TEMPLATE_TOKENS > prompter.max_tokens:
            prompter.tokenize(corpus[index], T, corpus.where(index))


# Once the model has loaded


def begin(run: Run, model: ReGuLaR, loader: Loader, device: torch.device) -> Run:
    """Check the model, write the run's first files, and say what is about to be trained. Returns the full record."""
    check_tower(model)
    if not (run.folder / "run.json").exists():
        run = replace(run, relations=model.relations, feedback=fingerprint(model))
    on_first_rank(lambda: check_room(model, run, loader.steps), patient=True)
    wait_for_all(patient=True)  # so that nothing is recorded unless every rank passed its checks
    on_first_rank(lambda: record(run, loader), patient=True)
    describe(model, run.config, device)
    return run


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
    if shrunk := count_shrunk(corpus, loader.prompter):
        lines.append(f"{shrunk:,} have their images scaled down to {config.total_visual_tokens:,} tokens in all")
    print(*lines, sep="\n", file=sys.stderr)


def count_shrunk(corpus: Corpus, prompter: Prompter) -> int:
    """The examples whose images are scaled down to --total-visual-tokens."""
    limit = prompter.total_visual_tokens
    past = (index for index, visual in enumerate(visual_tokens(corpus, prompter)) if 0 < limit < visual)
    sizes = ([image.size for image in corpus.images_of(index)] for index in past)
    return sum(prompter.grids(some, limit) != prompter.grids(some) for some in sizes)


def describe(model: ReGuLaR, config: Config, device: torch.device) -> None:
    devices = all_gather(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    sizes = weight_counts(model)
    trainable = sum(size for p, size in sizes.items() if p.requires_grad)
    if is_first_rank():
        where = ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())
        how = f"ZeRO-3 over {len(devices)} ranks" if torch.distributed.is_initialized() else "one process"
        weights = f"training {trainable:,} of {sum(sizes.values()):,} weights"
        print(where, how, config.dtype, weights, sep="; ", file=sys.stderr)


# Taking a folder, so that no run overwrites anything and no two processes train in one.


FIRST_FILES = (TOY_INPUTS.name, "relations.json", "trained_photos.npz")  # a new run writes these before its run.json
HALF_WRITTEN = (PARTIALS, ".tmp??????", ".lock.*")  # what a kill leaves of ours, of safetensors' and of filelock's
LOGS = ("*.out", "*.err", "*.log")  # a scheduler opens the job's log before the job starts
# A file system, git or a file browser puts these into a folder that its user takes for empty.
SYSTEM_FILES = ("lost+found", ".snapshot*", ".zfs", ".nfs*", ".Trash*", ".git*", ".DS_Store", ".ipynb_checkpoints")


@contextmanager
def claimed_folder(out: str | None, config: Config, resumed: Run | None) -> Iterator[Path]:
    """Rank 0 holds the folder's lock until this ends. A new run that fails its checks leaves nothing behind."""
    with ExitStack() as afterwards:
        folder = on_first_rank(lambda: claim(out, config, resumed, afterwards), patient=True)
        on_first_rank(lambda: try_saving(folder), patient=True)
        if not resumed:
            on_first_rank(lambda: make_toy_inputs(folder, config), patient=True)
        yield folder


def claim(out: str | None, config: Config, resumed: Run | None, afterwards: ExitStack) -> Path:
    if resumed:
        if not lock(resumed.folder / ".lock", afterwards):
            raise UserError(f"{resumed.folder}: another process is training in it")
        if (latest := Run.read(resumed.folder)) and latest.finished:
            raise UserError(f"{resumed.folder}: another process has just finished this run")
        remove(resumed.folder, HALF_WRITTEN)
        remove_leftovers(resumed.folder)
        return resumed.folder
    for folder in [Path(out)] if out else numbered(RUNS / config.preset):
        afterwards.callback(remove_if_empty, [path for path in (folder, *folder.parents) if not path.exists()])
        if not in_the_way(folder) and lock(folder / ".lock", afterwards) and not in_the_way(folder):
            remove_unless_begun(folder)  # what a killed start has left
            afterwards.callback(remove_unless_begun, folder)
            return folder
    cause = f"it holds {min(names)}" if (names := in_the_way(folder)) else "another process is starting a run in it"
    way_on = ", or --resume" if "run.json" in names else ""
    raise UserError(f"{out}: it is in use ({cause}); choose another --out{way_on}")


def in_the_way(folder: Path) -> set[str]:
    """All that the folder holds, apart from logs, the system's files and what a start that was killed leaves behind."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    ours = (".lock", *FIRST_FILES, *HALF_WRITTEN) if ".lock" in names else ()
    harmless = (*LOGS, *SYSTEM_FILES, *ours)
    return {name for name in names if not any(fnmatch(name, pattern) for pattern in harmless)}


def remove_unless_begun(folder: Path) -> None:
    if not (folder / "run.json").exists():
        remove(folder, (*FIRST_FILES, *HALF_WRITTEN))


def remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
