"""What comes before the first optimiser step: checking the inputs, recording the run, and loading the model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from backbones.families import load_config
from common import ranks
from common.corpus import Corpus
from common.errors import UserError
from config import TOY, Config
from data import HAS_ATTRIBUTE
from model import ReGuLaR, load_qwen
from runs import Run, assemble, make_prompter
from toy import pretrain, scenes
from training import zero
from training.flags import Plan
from training.folder import TOY_INPUTS, claimed_folder
from training.launch import Launch
from training.loader import Loader

TOY_EXAMPLES, TOY_MODEL = TOY_INPUTS / "examples.jsonl", TOY_INPUTS / "model"


@contextmanager
def open_run(plan: Plan) -> Iterator[tuple[Run, Loader]]:
    """The user's files are checked before a folder is made, and everything is checked before any weights load."""
    config = plan.config
    corpus = None if config.data == TOY else Corpus(config.data)
    if config.model != TOY:
        load_config(base_of(plan))

    with claimed_folder(plan) as folder:
        if not plan.resumed:
            ranks.on_first(lambda: make_toy_inputs(folder, config))
        corpus = corpus or Corpus(folder / TOY_EXAMPLES)
        run = check_same_data(plan.resumed, corpus) if plan.resumed else new_run(plan, folder, corpus)
        loader = Loader(corpus, make_prompter(run.base_model, config), run.relations, config)
        loader.check_lengths()
        check_visual_layer(run)
        ranks.wait_for_all()  # so that nothing is recorded unless every rank passed its checks
        ranks.on_first(lambda: record(run, loader))
        yield run, loader


def base_of(plan: Plan) -> str:
    """The pretrained model that training starts from. An earlier LoRA run is an adapter on a base of its own."""
    if plan.resumed:
        return plan.resumed.base_model
    if plan.earlier and plan.earlier.config.lora:
        return plan.earlier.base_model
    return str(TOY_MODEL) if plan.config.model == TOY else plan.config.model


def make_toy_inputs(folder: Path, config: Config) -> None:
    if config.data == TOY:
        scenes.write_examples(folder / TOY_EXAMPLES, config.seed)
    if config.model == TOY:
        pretrain.write_model(folder / TOY_MODEL, config.seed)


def new_run(plan: Plan, folder: Path, corpus: Corpus) -> Run:
    known = plan.earlier.relations if plan.earlier else [HAS_ATTRIBUTE]
    relations = list(dict.fromkeys([*known, *corpus.relations]))
    return Run(folder, plan.config, base_of(plan), corpus.digests, relations)


def check_same_data(run: Run, corpus: Corpus) -> Run:
    if changed := [part for part in run.data if run.data[part] != corpus.digests[part]]:
        raise UserError(f"cannot resume {run.folder}: the {' and '.join(changed)} of {corpus.path} have changed")
    return run


def check_visual_layer(run: Run) -> None:
    config = run.config
    if config.visual_layer:
        layers = load_config(run.base_model).text_config.num_hidden_layers
        if config.visual_layer > layers:
            raise UserError(f"--visual-layer is {config.visual_layer}, but {config.model} has only {layers} layers")


def record(run: Run, loader: Loader) -> None:
    run.write()
    loader.corpus.copy(loader.held_out, run.folder / "held_out.jsonl")
    passes = loader.steps * run.config.batch_size / len(loader.train)
    print(
        f"{run.folder}: {loader.steps:,} steps of {run.config.batch_size} examples make {passes:.3g} "
        f"passes over {len(loader.train):,} examples; {len(loader.held_out):,} more are held out",
        file=sys.stderr,
    )


def load_model(plan: Plan, run: Run, loader: Loader, launch: Launch) -> ReGuLaR:
    """Under --cache-images, its tower also encodes the loader's images."""
    config = run.config
    with zero.loading_in_shards(launch.ds_config):
        qwen = load_qwen(run.base_model, getattr(torch, config.dtype))
    torch.manual_seed(config.seed)  # after loading, which draws random numbers differently when it shards
    model = assemble(qwen, config, len(run.relations), plan.earlier).train()
    if config.cache_images:
        with zero.gathered(model.tower.to(launch.device).parameters()):
            loader.cache_images(model.tower)
    return model
