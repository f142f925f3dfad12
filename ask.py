"""Putting questions to a model, one or many, and reading its latent steps back with ReGFormer (the probe of §4.2).

Shapes: T latent steps, n visual tokens, d the model's width.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from backbones.prompt import Batch, Prompter, Tokens, make_batch
from common.console import UserError, progress
from common.images import MAX_IMAGES, ImageFile, as_shown, inspect_images, open_image
from config import Once, add_machine_flags, whole_number
from data import Example, Grid, Size
from model import Generation, ReGuLaR
from runs import SavedModel

MAX_NEW_TOKENS = 1024
Images = Image.Image | str | Path | Sequence[Image.Image | str | Path]  # one or several


class Reply(NamedTuple):
    text: str  # all that was said
    answer: str
    rationale: str | None  # in text mode
    cut_short: bool  # it reached the limit on new tokens
    z: Tensor  # (T, d)
    v: Tensor  # (n, d)
    new_tokens: int  # how many it generated, without the end of its turn


class LatentSteps(NamedTuple):
    """What ReGFormer reads out of one reply's latent steps."""

    alpha: np.ndarray  # (2, T, n): subject, object
    relations: list[str]  # each step's likeliest; empty if the model was not taught relations
    confidence: list[float]  # and its probability


def replies_of(generation: Generation, batch: Batch, prompter: Prompter, max_new_tokens: int) -> list[Reply]:
    replies = []
    for b, tokens in enumerate(generation.tokens):
        answer, rationale = prompter.decode(tokens)
        z, v = generation.z[b], generation.v[b, batch.is_visual[b]]
        cut_short = len(tokens) == max_new_tokens
        replies.append(Reply(prompter.text(tokens), answer, rationale, cut_short, z, v, len(tokens)))
    return replies


def open_images(images: Images) -> list[Image.Image]:
    given = [images] if isinstance(images, Image.Image | str | Path) else list(images)
    if len(given) > MAX_IMAGES:
        raise UserError(f"{len(given)} images; the limit is {MAX_IMAGES}")
    return [as_shown(one, "the image") if isinstance(one, Image.Image) else open_image(Path(one)) for one in given]


def ask_one(
    model: ReGuLaR, prompter: Prompter, question: str, images: Images, max_new_tokens: int = MAX_NEW_TOKENS
) -> Reply:
    """A question about some PIL images or image files, as a batch of one."""
    opened = open_images(images)
    tokens = prompter.encode(question, prompter.grids([image.size for image in opened]))
    prompter.check_length(tokens, model.T, "the question")
    batch = make_batch([tokens], [prompter.pixels(image) for image in opened], prompter).to(model.embed.weight.device)
    return replies_of(model.generate(batch, max_new_tokens), batch, prompter, max_new_tokens)[0]


@torch.no_grad()
def read_steps(model: ReGuLaR, relations: Sequence[str], z: Tensor, v: Tensor) -> LatentSteps:
    assert model.regformer
    log_alpha_s, log_alpha_o, log_p = model.regformer(z[None], v[None], v.new_ones(1, len(v), dtype=torch.bool))
    p, labels = log_p[0].exp().max(-1)
    alpha = torch.cat([log_alpha_s, log_alpha_o]).exp().cpu().numpy()
    if not relations:
        return LatentSteps(alpha, [], [])
    return LatentSteps(alpha, [relations[label] for label in labels.tolist()], p.tolist())


# Many questions: their images are checked and their text is tokenized before the weights load.

TOKEN_BUDGET = 10_000  # a batch's, with padding


@dataclass
class Question:
    id: str | int
    where: str  # its file and line, for errors
    text: str
    answer: str
    images: list[Path]
    # The rest is for scoring its reply.
    options: dict[str, str] = field(default_factory=dict)  # by capital letter
    yes_no: bool = False
    part: str = ""  # HR-Bench's two files use the same ids
    unit: str = ""  # shared by questions that are not independent; by default, each has its own
    subsets: tuple[str, ...] = ()  # that get a figure each; the first is the task, for a mean over tasks
    groups: dict[str, str] = field(default_factory=dict)  # for each figure that needs a whole group right, its group
    example: Example | None = None  # for grounding
    checked: list[ImageFile] | None = None  # its images, if its reader has already decoded them

    def __post_init__(self) -> None:
        self.unit = self.unit or self.key

    @property
    def key(self) -> str:
        return f"{self.part}/{self.id}" if self.part else str(self.id)


class Prompt(NamedTuple):
    number: int  # its index in the list of questions
    question: Question
    tokens: Tokens
    digests: list[str]  # of each image, as are the next two
    sizes: list[Size]
    grids: list[Grid]


def make_prompts(questions: Sequence[Question], prompter: Prompter, latent_steps: int) -> list[Prompt]:
    """A bad image or an overlong question is named here, before hours are spent."""
    for question in questions:
        if len(question.images) > MAX_IMAGES:
            raise UserError(f"{question.where}: {len(question.images)} images; the limit is {MAX_IMAGES}")
    inspected = check_images([question for question in questions if question.checked is None])
    prompts = []
    for number, question in enumerate(questions):
        files = question.checked or [inspected[path] for path in question.images]
        sizes = [(file.width, file.height) for file in files]
        grids = prompter.grids(sizes)
        tokens = prompter.encode(question.text, grids)
        prompter.check_length(tokens, latent_steps, question.where)
        prompts.append(Prompt(number, question, tokens, [file.digest for file in files], sizes, grids))
    return prompts


def check_images(questions: Sequence[Question]) -> dict[Path, ImageFile]:
    first_use: dict[Path, str] = {}
    for question in questions:
        for path in question.images:
            first_use.setdefault(path, question.where)
    files, results = {}, inspect_images(list(map(str, first_use)))
    for path, result in zip(progress(first_use, "checking images"), results, strict=True):
        if isinstance(result, UserError):
            raise UserError(f"{first_use[path]}: {result}")
        files[path] = result[0]
    return files


def make_batches(prompts: Sequence[Prompt], batch_size: int) -> list[list[Prompt]]:
    batches: list[list[Prompt]] = [[]]
    for prompt in prompts:
        longest = max(len(member.tokens.prompt) for member in [*batches[-1], prompt])
        if batches[-1] and len(batches[-1]) >= min(batch_size, TOKEN_BUDGET // longest):
            batches.append([])
        batches[-1].append(prompt)
    return batches


class Answerer:
    """A saved model and how to ask it. Its weights load only when a reply is needed."""

    def __init__(
        self, saved: SavedModel, batch_size: int, max_new_tokens: int, T: int | None = None, probe: bool = True
    ) -> None:
        self.probe = probe  # whether to load ReGFormer, which replies alone do not need
        self.saved, self.batch_size, self.max_new_tokens = saved, batch_size, max_new_tokens
        self.T = saved.config.latent_steps if T is None else T
        self.prompter = saved.prompter()

    @cached_property
    def model(self) -> ReGuLaR:
        model = self.saved.load(self.T, self.probe)
        model.tower.open_cache(self.prompter.preprocessing())
        return model

    def batch_of(self, prompts: Sequence[Prompt]) -> Batch:
        cache, image = self.model.tower.cache, lru_cache(None)(self.prompter.image)  # a batch may show an image twice
        files = (file for p in prompts for file in zip(p.question.images, p.digests, p.grids, strict=True))
        images = [image(path, digest, grid, cache) for path, digest, grid in files]
        batch = make_batch([prompt.tokens for prompt in prompts], images, self.prompter)
        return batch.to(self.model.embed.weight.device)

    def replies(self, questions: Sequence[Question]) -> Iterator[Reply]:
        """In the questions' order. All are checked before the first is answered."""
        for prompts in make_batches(make_prompts(questions, self.prompter, self.T), self.batch_size):
            batch = self.batch_of(prompts)
            generation = self.model.generate(batch, self.max_new_tokens)
            yield from replies_of(generation, batch, self.prompter, self.max_new_tokens)


def add_flags(parser: argparse.ArgumentParser, several_models: bool = False) -> None:
    """The flags that infer.py and eval.py share."""
    parser.add_argument(
        "--checkpoint",
        action=Once,
        nargs="+" if several_models else None,
        help="a run's folder, a stock model, or `starter` (default: the latest run under out/ that is not a toy)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=whole_number(1),
        default=MAX_NEW_TOKENS,
        help="the longest reply (default: %(default)s)",
    )
    parser.add_argument("--batch-size", type=whole_number(1), default=16, help="questions at a time (default: 16)")
    add_machine_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
