"""Putting questions to a loaded model, and reading its latent steps back with ReGFormer (the probe of §4.2).

Shapes: T latent steps, n visual tokens, d the model's width.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from backbones.batch import Batch, make_batch
from backbones.prompt import Prompter
from common.images import open_image
from config import Once, whole_number
from model import Generation, ReGuLaR

MAX_NEW_TOKENS = 1024


class Reply(NamedTuple):
    text: str  # all that was said
    answer: str
    rationale: str | None  # in text mode
    cut_short: bool  # it reached the limit on new tokens
    z: Tensor  # (T, d)
    v: Tensor  # (n, d)


class LatentSteps(NamedTuple):
    """What ReGFormer reads out of one reply's latent steps."""

    alpha: np.ndarray  # (2, T, n): subject, object
    relations: list[str]  # each step's likeliest
    confidence: list[float]  # and its probability


def replies_of(generation: Generation, batch: Batch, prompter: Prompter, max_new_tokens: int) -> list[Reply]:
    replies = []
    for b, tokens in enumerate(generation.tokens):
        answer, rationale = prompter.decode(tokens)
        z, v = generation.z[b], generation.v[b, batch.is_visual[b]]
        replies.append(Reply(prompter.text(tokens), answer, rationale, len(tokens) == max_new_tokens, z, v))
    return replies


def ask(model: ReGuLaR, prompter: Prompter, question: str, images: Sequence[Image.Image], max_new_tokens: int) -> Reply:
    tokens = prompter.encode(question, prompter.grids([image.size for image in images]))
    prompter.check_length(tokens, model.T, "the question")
    batch = make_batch([tokens], [prompter.pixels(image) for image in images], prompter).to(model.embed.weight.device)
    return replies_of(model.generate(batch, max_new_tokens), batch, prompter, max_new_tokens)[0]


def ask_one(
    model: ReGuLaR, prompter: Prompter, question: str, paths: Sequence[str | Path], max_new_tokens: int = MAX_NEW_TOKENS
) -> Reply:
    """A question about some image files."""
    return ask(model, prompter, question, [open_image(Path(path)) for path in paths], max_new_tokens)


@torch.no_grad()
def read_steps(model: ReGuLaR, relations: Sequence[str], z: Tensor, v: Tensor) -> LatentSteps:
    assert model.regformer
    log_alpha_s, log_alpha_o, log_p = model.regformer(z[None], v[None], v.new_ones(1, len(v), dtype=torch.bool))
    p, labels = log_p[0].exp().max(-1)
    alpha = torch.cat([log_alpha_s, log_alpha_o]).exp().cpu().numpy()
    return LatentSteps(alpha, [relations[label] for label in labels.tolist()], p.tolist())


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that infer.py and eval.py share."""
    parser.add_argument(
        "--checkpoint",
        action=Once,
        help="a run's folder or a stock model (default: the latest run under out/ that is not a toy)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=whole_number(1),
        default=MAX_NEW_TOKENS,
        help="the longest reply (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
