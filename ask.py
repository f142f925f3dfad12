"""Putting a question to a model, and reading its latent steps back with ReGFormer (the probe of §4.2).

Shapes: T latent steps, n visual tokens, d the model's width.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from backbones.prompt import Batch, Prompter
from common.console import UserError
from config import MAX_NEW_TOKENS
from corpus.images import MAX_IMAGES, as_shown, open_image
from model import Generation, ReGuLaR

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
    batch = prompter.join([tokens], [prompter.pixels(image) for image in opened]).to(model.embed.weight.device)
    return replies_of(model.generate(batch, max_new_tokens), batch, prompter, max_new_tokens)[0]


@torch.no_grad()
def read_steps(model: ReGuLaR, relations: Sequence[str], z: Tensor, v: Tensor) -> LatentSteps:
    """ReGFormer's reading of a reply's z and v. `relations` names its labels; with none, only the maps are given."""
    if not model.regformer:
        raise UserError("this model has no ReGFormer; load a run that trained one, with runs.load(NAME, probe=True)")
    log_alpha_s, log_alpha_o, log_p = model.regformer(z[None], v[None], v.new_ones(1, len(v), dtype=torch.bool))
    p, labels = log_p[0].exp().max(-1)
    alpha = torch.cat([log_alpha_s, log_alpha_o]).exp().cpu().numpy()
    if not relations:
        return LatentSteps(alpha, [], [])
    return LatentSteps(alpha, [relations[label] for label in labels.tolist()], p.tolist())
