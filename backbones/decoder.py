"""The language model's layers, called one by one, with a past that gradients flow through.

Shapes: B examples, L prompt positions, S new positions, K positions so far, n visual tokens, d the model's width.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones.attention import AttentionLayer, Positions
from backbones.family import Family
from backbones.linear_attention import call_linear_attention_layer
from backbones.prompt import Batch
from common.console import UserError

# Checkpointing saves memory on the prompt. On the few positions after it, it only keeps the GPU waiting for Python.
# So the activations of this many of them, over all the examples, are kept: about 3 GB for the 7B.
KEPT_POSITIONS = 400
# Each such pass would also keep a copy of all the keys and values before it, 0.7 GB for the 7B. Only this many do.
KEPT_COPIES = 4


class Past:
    """What the decoder has read so far. Prompts are padded on the right, and the padding stays as a masked hole."""

    def __init__(self, batch: Batch, deepstack: Sequence[Tensor]) -> None:
        self.is_image, self.is_visual, self.deepstack = batch.is_image, batch.is_visual, deepstack
        self.is_real = batch.is_prompt  # (B, K)
        self.positions = batch.positions  # (3, B, K): time, row and column, all equal for text; 0 on padding
        self.hidden: Tensor | None = None  # (B, L): while this is set, these positions are seen only by each other
        self.passes = 0  # after the prompt's
        self.layers: dict[int, tuple] = {}  # each layer's own past, such as its keys and values
        self.readings = batch.readings


class Reading(NamedTuple):
    """A pass over a batch's prompts, kept so that eval.py can answer them in several ways."""

    given: list[Tensor]  # all that decides it
    layers: dict[int, tuple]
    h: Tensor
    v: Tensor

    def is_of(self, given: list[Tensor]) -> bool:
        return len(given) == len(self.given) and all(map(torch.equal, given, self.given))


class Decoder(nn.Module):
    """The layers and the final norm. Most of Qwen3.5's layers have linear attention, and stay the stock ones."""

    def __init__(self, text_model: Any, family: Family, checkpointing: bool, visual_layer: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(AttentionLayer(x) if hasattr(x, "self_attn") else x for x in text_model.layers)
        self.norm, self.rotary = text_model.norm, text_model.rotary_emb
        self.heads_per_key = text_model.config.num_attention_heads // text_model.config.num_key_value_heads
        self.family, self.checkpointing, self.visual_layer = family, checkpointing, visual_layer
        self.kept_positions = KEPT_POSITIONS

    def read_prompt(self, prompt: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """From the prompt (B, L, d), the state (B, 1, d) at each row's last real token, and v (B, n, d), 0 on padding.

        v is the visual tokens as the tower made them, or under --visual-layer their states after that many layers.
        """
        if past.readings is None:
            return self.prompt_pass(prompt, past)
        given = [x.clone() for x in (prompt, past.positions, past.is_real, past.hidden) if x is not None]
        if not (reading := next((earlier for earlier in past.readings if earlier.is_of(given)), None)):
            h, v = self.prompt_pass(prompt, past)
            past.readings.append(reading := Reading(given, past.layers, h, v))
        past.layers = dict(reading.layers)
        return reading.h.clone(), reading.v.clone()

    def prompt_pass(self, prompt: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        mask = None if past.hidden is None else self.mask(prompt, past)  # causal is enough, as the padding comes last
        where = Positions(*self.angles(prompt, past.positions), mask, past.is_real)
        h, visual = prompt, prompt[past.is_image].detach()
        for i in range(len(self.layers)):
            h = self.call_layer(i, h, where, past, recompute=self.checkpointing)
            if i < len(past.deepstack):
                h = h.index_put((past.is_image,), h[past.is_image] + past.deepstack[i])
            if i + 1 == self.visual_layer:
                visual = h[past.is_image]
        v = visual.new_zeros(*past.is_visual.shape, h.shape[-1]).masked_scatter(past.is_visual[..., None], visual)
        return self.norm(h[torch.arange(len(h)), past.is_real.sum(-1) - 1, None]), v

    def forward(self, h: Tensor, past: Past) -> Tensor:
        """(B, S, d) -> (B, S, d): read S more positions after `past`, and add them to it."""
        B, S, _ = h.shape
        if S == 0:  # as when a baseline is asked, since it has no marker
            return h
        positions = (past.positions.amax((0, 2))[:, None] + 1 + torch.arange(S, device=h.device)).expand(3, B, S)
        past.positions = torch.cat([past.positions, positions], dim=2)
        past.is_real = F.pad(past.is_real, (0, S), value=True)
        past.passes += 1

        after_prompt = B * (past.is_real.shape[1] - past.is_image.shape[1])
        recompute = self.checkpointing and after_prompt > self.kept_positions
        rejoin = self.checkpointing and not recompute and past.passes > KEPT_COPIES and torch.is_grad_enabled()
        where = Positions(*self.angles(h, positions), self.mask(h, past), rejoin=rejoin)
        for i in range(len(self.layers)):
            h = self.call_layer(i, h, where, past, recompute)
        return self.norm(h)

    def mask(self, h: Tensor, past: Past) -> Tensor:
        """What the last S positions may attend to, in the form that every layer's attention takes."""
        S, K = h.shape[1], past.is_real.shape[1]
        may_attend = past.is_real[:, None, :] & past.is_real.new_ones(S, K).tril(K - S)  # (B, S, K)
        if past.hidden is not None:
            hidden = F.pad(past.hidden, (0, K - past.hidden.shape[1]))  # (B, K)
            may_attend &= ~hidden[:, None, :] | hidden[:, -S:, None]
        mask = torch.where(may_attend, 0.0, -torch.inf).to(h.dtype)[:, None].repeat(1, 1, self.heads_per_key, 1)
        return F.pad(mask, (0, -K % 16))[..., :K]  # CUDA wants its rows aligned, and would copy it in every layer

    def angles(self, h: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the rotary embedding, as `Positions` holds them."""
        cos, sin = self.rotary(h, self.family.rotary_input(positions))
        first, second = sin.chunk(2, dim=-1)
        return cos[:, :, None], torch.cat([-first, second], dim=-1)[:, :, None]

    def call_layer(self, i: int, h: Tensor, where: Positions, past: Past, recompute: bool) -> Tensor:
        call: Callable[..., tuple] = self.layers[i]
        if not isinstance(call, AttentionLayer):
            if past.hidden is not None:
                raise UserError("a mask can hide nothing from Qwen3.5's linear layers; use another backbone")
            call = partial(call_linear_attention_layer, self.layers[i])
            recompute = self.checkpointing  # it has large activations, even for one position
        if recompute and torch.is_grad_enabled():
            call = partial(checkpoint, call, use_reentrant=False, determinism_check="none")
        h, past.layers[i] = call(h, where, past.layers.get(i, ()))
        return h
