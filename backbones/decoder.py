"""The language model's layers, called one by one, with a past that gradients flow through.

Shapes: B examples, L prompt positions, S new positions, K positions so far, n visual tokens, d the model's width.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones.batch import Batch
from backbones.caches import Positions
from backbones.families import Family


class Past:
    """What the decoder has read so far. Prompts are padded on the right, and the padding stays as a masked hole."""

    def __init__(self, batch: Batch, visual: Tensor, deepstack: Sequence[Tensor]) -> None:
        self.is_image, self.is_visual, self.deepstack = batch.is_image, batch.is_visual, deepstack
        self.visual = visual  # (tokens, d): the tower's output, every example's end to end
        self.visual_states: Tensor | None = None  # (tokens, d): under --visual-layer, their states after that layer
        self.is_real, self.padded = batch.is_prompt, not batch.is_prompt.all()  # (B, K)
        self.positions = batch.positions  # (3, B, K): time, row and column, all equal for text; 0 on padding
        self.layers: dict[int, tuple] = {}  # each layer's own past, such as its keys and values

    @property
    def v(self) -> Tensor:
        """The visual tokens (B, n, d), 0 on padding: the tower's, or their states after the decoder's visual_layer."""
        tokens = self.visual if self.visual_states is None else self.visual_states
        zeros = tokens.new_zeros(*self.is_visual.shape, tokens.shape[-1])
        return zeros.masked_scatter(self.is_visual[..., None], tokens)

    def branch(self) -> "Past":
        """A copy to go on reading from, which leaves this one as it is."""
        other = copy.copy(self)
        other.layers = dict(self.layers)
        return other


class Decoder(nn.Module):
    """The stock decoder layers and final norm, with a past that gradients flow through."""

    def __init__(self, text_model: Any, family: Family, checkpointing: bool, visual_layer: int) -> None:
        super().__init__()
        self.layers, self.norm, self.rotary = text_model.layers, text_model.norm, text_model.rotary_emb
        self.family, self.checkpointing, self.visual_layer = family, checkpointing, visual_layer

    def read_prompt(self, prompt: Tensor, past: Past) -> Tensor:
        """(B, L, d) -> (B, 1, d), the state at each row's last real token."""
        h = self.run_layers(prompt, past.positions, None, past)  # no mask means causal, and padding comes last
        return self.norm(h[torch.arange(len(h)), past.is_real.sum(-1) - 1, None])

    def forward(self, h: Tensor, past: Past) -> Tensor:
        """(B, S, d) -> (B, S, d): read S more positions after `past`, and add them to it."""
        B, S, K = len(h), h.shape[1], past.is_real.shape[1]
        positions = (past.positions.amax((0, 2))[:, None] + 1 + torch.arange(S, device=h.device)).expand(3, B, S)
        past.positions = torch.cat([past.positions, positions], dim=2)
        past.is_real = torch.cat([past.is_real, past.is_real.new_ones(B, S)], dim=1)
        mask = past.is_real[:, None, None, :] & past.is_real.new_ones(S, K + S).tril(K)  # (B, 1, S, K + S)
        needed = S > 1 or past.padded  # given a mask, attention copies the keys and values for every query head
        return self.norm(self.run_layers(h, positions, mask if needed else None, past))

    def run_layers(self, h: Tensor, positions: Tensor, mask: Tensor | None, past: Past) -> Tensor:
        first_pass = not past.layers  # the prompt's, which alone has images and padding
        rotary = self.rotary(h, self.family.rotary_input(positions))
        where = Positions(rotary, mask, past.is_real if first_pass else None)
        for i, layer in enumerate(self.layers):
            arguments = layer, h, where, past.layers.get(i, ())
            if self.checkpointing and torch.is_grad_enabled():
                h, past.layers[i] = checkpoint(self.family.call_layer, *arguments, use_reentrant=False)
            else:
                h, past.layers[i] = self.family.call_layer(*arguments)
            if first_pass and i < len(past.deepstack):
                h = h.index_put((past.is_image,), h[past.is_image] + past.deepstack[i])
            if first_pass and i + 1 == self.visual_layer:
                past.visual_states = h[past.is_image]
        return h
