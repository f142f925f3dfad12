"""Putting questions to a loaded model, and reading its latent steps back with ReGFormer (the probe of §4.2).

Shapes: T latent steps, n visual tokens, d the model's width.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import whole_number
from data import make_batch
from images import open_image
from model import ReGuLaR
from prompt import Picture, Prompter, Tokens

MAX_NEW_TOKENS = 1024


class Reply(NamedTuple):
    text: str  # all that was said
    answer: str
    rationale: str | None  # in text mode
    cut_short: bool  # it reached the limit on new tokens
    z: Tensor  # (T, d)
    v: Tensor  # (n, d)


class Steps(NamedTuple):
    alpha: np.ndarray  # (2, T, n): subject, object
    relations: list[str]  # each step's likeliest
    confidence: list[float]  # and its probability


def ask(
    model: ReGuLaR,
    prompter: Prompter,
    rows: Sequence[Tokens],
    pictures: Sequence[Sequence[Picture]],
    max_new_tokens: int,
    z: Tensor | None = None,
) -> list[Reply]:
    batch = make_batch(rows, pictures, prompter).to(model.embed.weight.device)
    tokens, z, v = model.generate(batch, max_new_tokens, z)
    return [
        Reply(prompter.text(said), *prompter.decode(said), len(said) == max_new_tokens, z[b], v[b, batch.is_visual[b]])
        for b, said in enumerate(tokens)
    ]


def ask_one(
    model: ReGuLaR, prompter: Prompter, question: str, paths: Sequence[str | Path], max_new_tokens: int = MAX_NEW_TOKENS
) -> Reply:
    images = [open_image(Path(path)) for path in paths]
    tokens = prompter.encode(question, [image.size for image in images])
    prompter.check_length(tokens, model.T, "the question")
    return ask(model, prompter, [tokens], [[prompter.picture(image) for image in images]], max_new_tokens)[0]


@torch.no_grad()
def read_steps(model: ReGuLaR, relations: Sequence[str], z: Tensor, v: Tensor) -> Steps:
    assert model.regformer
    log_alpha_s, log_alpha_o, log_p = model.regformer(z[None], v[None], v.new_ones(1, len(v), dtype=torch.bool))
    p, labels = log_p[0].exp().max(-1)
    alpha = torch.cat([log_alpha_s, log_alpha_o]).exp().cpu().numpy()
    return Steps(alpha, [relations[label] for label in labels.tolist()], p.tolist())


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that infer.py and eval.py share."""
    parser.add_argument(
        "--checkpoint", help="a run's folder or a stock model (default: the latest run under out/ that is not a toy)"
    )
    parser.add_argument(
        "--max-new-tokens",
        type=whole_number(1),
        default=MAX_NEW_TOKENS,
        help="the longest reply (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
