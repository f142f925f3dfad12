"""Tokenized examples, padded into the tensors that the model takes.

Shapes: B examples, L prompt positions, A reply positions, n visual tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backbones.prompt import Prompter, Tokens
from backbones.tower import Encoded, Pixels


@dataclass
class Batch:
    """All padding is on the right."""

    prompt: Tensor  # (B, L) token ids
    positions: Tensor  # (3, B, L)
    is_prompt: Tensor  # (B, L) False on padding
    is_image: Tensor  # (B, L) where the visual tokens go
    images: Sequence[Pixels | Encoded]  # every example's, in order
    is_visual: Tensor  # (B, n) False on padding
    reply: Tensor  # (B, A) token ids
    is_answer: Tensor  # (B, A) False on the closing marker and on padding
    end_of_turn: int  # the token that ends an answer

    def to(self, device: torch.device) -> "Batch":
        tensors: dict[str, Any] = {k: value.to(device) for k, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)


def make_batch(rows: Sequence[Tokens], images: Sequence[Pixels | Encoded], prompter: Prompter) -> Batch:
    prompt, is_prompt = pad([row.prompt for row in rows])
    reply, is_reply = pad([row.reply for row in rows])
    positions = torch.stack([pad([row.positions[axis] for row in rows])[0] for axis in range(3)])
    is_image = (prompt == prompter.image_token) & is_prompt
    counts = is_image.sum(-1)
    is_visual = torch.arange(max(1, int(counts.max()))) < counts[:, None]
    is_answer = is_reply & (torch.arange(reply.shape[1]) >= len(prompter.closing))
    return Batch(prompt, positions, is_prompt, is_image, images, is_visual, reply, is_answer, prompter.end_of_turn)


def pad(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    """The rows with zeros after them, and where they are not padding."""
    lengths = np.array([len(row) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(is_real.shape, dtype=np.int64)
    padded[is_real] = np.concatenate(rows)
    return torch.from_numpy(padded), torch.from_numpy(is_real)
