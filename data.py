"""Examples to batches: each latent step's target, and boxes as distributions over visual tokens (§3.3, §3.4).

The example format and its targets are in example.py, whole files in corpus.py, which step gets which in assign.py.

Shapes: B examples, L prompt positions, A reply positions, T latent steps, n visual tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from assign import Targets
from example import Example, Object, Triplet
from losses import NO_TARGET
from prompt import Picture, Prompter, Tokens

Size = tuple[int, int]  # an image's width and height
Grid = tuple[int, int]  # the rows and columns of its visual tokens


@dataclass
class Batch:
    """All padding is on the right."""

    prompt: Tensor  # (B, L) token ids
    positions: Tensor  # (3, B, L)
    is_prompt: Tensor  # (B, L) False on padding
    is_image: Tensor  # (B, L) where the visual tokens go
    images: list[Picture]  # every example's, in order
    is_visual: Tensor  # (B, n) False on padding
    reply: Tensor  # (B, A) token ids
    is_answer: Tensor  # (B, A) False on the closing marker and on padding
    end_of_turn: int  # the token that ends an answer

    def to(self, device: torch.device) -> "Batch":
        tensors: dict[str, Any] = {k: value.to(device) for k, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)


def tokenize(example: Example, sizes: Sequence[Size], prompter: Prompter) -> Tokens:
    """An example as it is trained on. The text baseline says its targets before its answer."""
    rationale = example.rationale() if prompter.mode == "text" else None
    return prompter.encode(example.question, sizes, example.answer, rationale)


def make_batch(rows: Sequence[Tokens], pictures: Sequence[Sequence[Picture]], prompter: Prompter) -> Batch:
    prompt, is_prompt = pad([row.prompt for row in rows])
    reply, is_reply = pad([row.reply for row in rows])
    positions = torch.stack([pad([row.positions[axis] for row in rows])[0] for axis in range(3)])
    is_image = (prompt == prompter.image_token) & is_prompt
    counts = is_image.sum(-1)
    is_visual = torch.arange(max(1, int(counts.max()))) < counts[:, None]
    is_answer = is_reply & (torch.arange(reply.shape[1]) >= len(prompter.closing))
    images = [picture for row in pictures for picture in row]
    return Batch(prompt, positions, is_prompt, is_image, images, is_visual, reply, is_answer, prompter.end_of_turn)


def pad(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(is_real.shape, dtype=np.int64)
    padded[is_real] = np.concatenate(rows)
    return torch.from_numpy(padded), torch.from_numpy(is_real)


def box_tokens(thing: Object, sizes: Sequence[Size], grids: Sequence[Grid]) -> np.ndarray:
    """Which of an example's visual tokens have a patch that overlaps the object's box. (n,), boolean."""
    inside = [np.zeros(grid, dtype=bool) for grid in grids]
    (rows, columns), (width, height) = grids[thing.image], sizes[thing.image]
    x1, y1, x2, y2 = thing.box
    # Both backbones stretch the whole image over their grid, without cropping or padding.
    top, bottom = math.floor(y1 * rows / height), math.ceil(y2 * rows / height)
    left, right = math.floor(x1 * columns / width), math.ceil(x2 * columns / width)
    inside[thing.image][top:bottom, left:right] = True
    return np.concatenate([grid.ravel() for grid in inside])


def make_targets(
    examples: Sequence[Example],
    sizes: Sequence[Sequence[Size]],
    pictures: Sequence[Sequence[Picture]],
    chosen: Sequence[Sequence[Triplet]],
    labels: Mapping[str, int],
    T: int,
) -> Targets:
    """β is uniform over the tokens that a box overlaps, and y is the relation's label."""
    n = max(1, *(sum(picture.rows * picture.columns for picture in row) for row in pictures))
    y = np.full((len(examples), max(T, *map(len, chosen))), NO_TARGET)
    beta = np.zeros((2, *y.shape, n), dtype=np.float32)
    for b, example in enumerate(examples):
        for t, target in enumerate(chosen[b]):
            y[b, t] = labels[target[1]]
            for role, thing in enumerate(example.roles(target)):
                inside = box_tokens(thing, sizes[b], [picture.grid for picture in pictures[b]])
                beta[role, b, t, : len(inside)] = inside / inside.sum()
    return Targets(torch.from_numpy(beta[0]), torch.from_numpy(beta[1]), torch.from_numpy(y))
