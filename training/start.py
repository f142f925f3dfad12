"""What comes before the first optimiser step: checking the inputs, recording the run, and loading the model."""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from backbones.backbone import load_stock
from backbones.edits import feedback_digest
from backbones.families import load_config
from backbones.folders import identify, local_folder
from common import ranks
from common.corpus import Corpus
from common.errors import UserError
from common.examples import FORMAT
from common.files import replacing
from common.outputs import save_picture
from common.photos import Seen
from common.sheet import COLUMNS, ROWS, draw_examples
from common.split import held_out_examples, photos_of
from config import TOY, Config
from data import HAS_ATTRIBUTE
from model import ReGuLaR
from runs import Run, assemble, make_prompter
from toy import pretrain, scenes
from training import zero
from training.flags import Plan
from training.folder import TOY_INPUTS, claimed_folder
from training.history import trained_photos
from training.launch import Launch
from training.loader import Loader

TOY_EXAMPLES, TOY_MODEL = TOY_INPUTS / "examples.jsonl", TOY_INPUTS / "model"


@contextmanager
def open_run(plan: Plan) -> Iterator[tuple[Run, Loader]]:
    """The user's files are checked before a folder is made, and everything is checked before any weights load."""
    config = plan.config
    format = plan.resumed.format if plan.resumed else FORMAT
    corpus = None if config.data == TOY else Corpus(config.data, format)
    if config.model != TOY and not plan.resumed:
        load_config(str(local_folder(base_of(plan))))

    with claimed_folder(plan) as folder:
        if not plan.resumed:
            ranks.on_first(lambda: make_toy_inputs(folder, config), patient=True)
        examples = corpus or Corpus(folder / TOY_EXAMPLES, format)
        if plan.resumed:
            run = resumed_run(plan.resumed, examples)
        else:
            run = ranks.on_first(lambda: new_run(plan, folder, examples), patient=True)
        base = run.find("base")
        loader = Loader(examples, make_prompter(base, base, config), run.relations, run.held_out or [], config)
        loader.check_lengths()
        check_visual_layer(config, base)
        ranks.wait_for_all(patient=True)  # so that nothing is recorded unless every rank passed its checks
        ranks.on_first(lambda: record(run, loader), patient=True)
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


def resumed_run(run: Run, corpus: Corpus) -> Run:
    if changed := [part for part in run.data if run.data[part] != corpus.digests[part]]:
        raise UserError(f"cannot resume {run.folder}: the {' and '.join(changed)} of {corpus.path} have changed")
    run.note_other_feedback()
    if run.held_out is None:  # format 1 did not record them
        return replace(run, held_out=held_out_examples(corpus, run.config.held_out, Seen()))
    return run


def check_supervised(config: Config, corpus: Corpus, train: list[int]) -> None:
    needs_targets = config.mode == "text" or (config.mode == "regular" and (config.lambda_rel or config.lambda_attn))
    if needs_targets and not any(corpus.entries[place].targets for place in train):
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
    supervised = [place for place in loader.train if corpus.entries[place].targets]
    if not sheet.exists():
        pool = supervised or loader.train
        shown = [corpus[place] for place in random.Random(0).sample(pool, min(COLUMNS * ROWS, len(pool)))]
        save_picture(draw_examples(shown, corpus.folder), sheet, "examples")

    passes = loader.steps * config.batch_size / len(loader.train)
    lines = [
        f"{run.folder}: {loader.steps:,} steps of {config.batch_size} examples make {passes:.3g} "
        f"passes over {len(loader.train):,} examples; {len(loader.held_out):,} more are held out",
        f"{len(supervised):,} of them have targets ({len(supervised) / len(loader.train):.1%}); "
        f"see in {sheet} that their boxes are right",
    ]
    too_many = sum(corpus.entries[place].targets > config.most_latent_steps for place in supervised)
    if config.mode == "regular" and config.assign in ("ordered", "chain") and too_many:
        lines.append(f"{too_many:,} have more targets than latent steps, so their last ones are never taught")
    if shrunk := loader.count_shrunk():
        lines.append(f"{shrunk:,} have their images scaled down to {config.total_visual_tokens:,} tokens in all")
    print(*lines, sep="\n", file=sys.stderr)


def load_model(plan: Plan, run: Run, loader: Loader, launch: Launch) -> ReGuLaR:
    config = run.config
    with zero.loading_in_shards(launch.ds_config):
        stock = load_stock(str(run.find("base")), getattr(torch, config.dtype))
    torch.manual_seed(config.seed)  # after loading, which draws random numbers differently when it shards
    model = assemble(stock, config, len(run.relations), plan.earlier, training=True).train()
    if names := [name for name, p in model.tower.named_parameters("tower") if p.requires_grad]:
        raise UserError(f"{names[0]} is set to be trained, but the vision tower runs without gradients")
    if config.cache_images:
        with zero.gathered(model.tower.to(launch.device).parameters()):
            loader.cache = model.tower.open_cache(loader.prompter.preprocessing())
    describe(model, config, launch)
    return model


def describe(model: ReGuLaR, config: Config, launch: Launch) -> None:
    devices = ranks.gather(torch.cuda.get_device_name(launch.device) if launch.device.type == "cuda" else "CPU")
    sizes = {p: getattr(p, "ds_numel", p.numel()) for p in model.parameters()}  # a sharded one's own size is 0
    trainable = sum(size for p, size in sizes.items() if p.requires_grad)
    if ranks.is_first():
        where = ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())
        how = f"ZeRO-3 over {len(devices)} ranks" if launch.ds_config else "one process"
        weights = f"training {trainable:,} of {sum(sizes.values()):,} weights"
        print(where, how, config.dtype, weights, sep="; ", file=sys.stderr)
