"""The language model's layers, called one by one, with a past that gradients flow through.

Shapes: B examples, L prompt positions, S new positions, K positions so far, n visual tokens, d the model's width.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from backbones.family import Family
from backbones.linear_attention import call_linear_attention_layer
from backbones.prompt import Batch

# Checkpointing saves memory on the prompt. On the few positions after it, it only keeps the GPU waiting for Python.
# So the activations of this many of them, over all the examples, are kept: about 3 GB for the 7B.
KEPT_POSITIONS = 400


class Positions(NamedTuple):
    """Where the positions of one pass stand."""

    rotary: tuple[Tensor, Tensor]  # their cosines and sines
    mask: Tensor | None  # what each may attend to; None means all that came before it
    is_real: Tensor | None  # (B, S), False on padding; None after the prompt, which alone has any
    is_short: bool = False  # its activations are too small to be worth recomputing


class Past:
    """What the decoder has read so far. Prompts are padded on the right, and the padding stays as a masked hole."""

    def __init__(self, batch: Batch, deepstack: Sequence[Tensor]) -> None:
        self.is_image, self.is_visual, self.deepstack = batch.is_image, batch.is_visual, deepstack
        self.is_real, self.padded = batch.is_prompt, not batch.is_prompt.all()  # (B, K)
        self.positions = batch.positions  # (3, B, K): time, row and column, all equal for text; 0 on padding
        self.layers: dict[int, tuple] = {}  # each layer's own past, such as its keys and values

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
        self.kept_positions = KEPT_POSITIONS

    def read_prompt(self, prompt: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """From the prompt (B, L, d), the state (B, 1, d) at each row's last real token, and v (B, n, d), 0 on padding.

        v is the visual tokens as the tower made them, or under --visual-layer their states after that many layers.
        """
        rotary = self.rotary(prompt, self.family.rotary_input(past.positions))
        where = Positions(rotary, None, past.is_real)  # no mask means causal, and padding comes last
        h, visual = prompt, prompt[past.is_image].detach()
        for i in range(len(self.layers)):
            h = self.call_layer(i, h, where, past)
            if i < len(past.deepstack):
                h = h.index_put((past.is_image,), h[past.is_image] + past.deepstack[i])
            if i + 1 == self.visual_layer:
                visual = h[past.is_image]
        v = visual.new_zeros(*past.is_visual.shape, h.shape[-1]).masked_scatter(past.is_visual[..., None], visual)
        return self.norm(h[torch.arange(len(h)), past.is_real.sum(-1) - 1, None]), v

    def forward(self, h: Tensor, past: Past) -> Tensor:
        """(B, S, d) -> (B, S, d): read S more positions after `past`, and add them to it."""
        B, S, K = len(h), h.shape[1], past.is_real.shape[1]
        positions = (past.positions.amax((0, 2))[:, None] + 1 + torch.arange(S, device=h.device)).expand(3, B, S)
        past.positions = torch.cat([past.positions, positions], dim=2)
        past.is_real = torch.cat([past.is_real, past.is_real.new_ones(B, S)], dim=1)
        mask = past.is_real[:, None, None, :] & past.is_real.new_ones(S, K + S).tril(K)  # (B, 1, S, K + S)
        needed = S > 1 or past.padded  # given a mask, attention copies the keys and values for every query head
        is_short = B * (K + S - past.is_image.shape[1]) <= self.kept_positions
        rotary = self.rotary(h, self.family.rotary_input(positions))
        where = Positions(rotary, mask if needed else None, None, is_short)
        for i in range(len(self.layers)):
            h = self.call_layer(i, h, where, past)
        return self.norm(h)

    def call_layer(self, i: int, h: Tensor, where: Positions, past: Past) -> Tensor:
        arguments = self.layers[i], h, where, past.layers.get(i, ())
        is_linear = getattr(self.layers[i], "block_type", None) == "linear_attention"  # most layers of Qwen3.5
        call: Callable[..., tuple] = call_linear_attention_layer if is_linear else call_attention_layer
        if not (self.checkpointing and torch.is_grad_enabled()):
            h, past.layers[i] = call(*arguments)
        elif where.is_short and not is_linear:
            h, past.layers[i] = call(*arguments, lean=True)
        else:
            h, past.layers[i] = checkpoint(call, *arguments, use_reentrant=False, determinism_check="none")
        return h


# One call of one layer. Hugging Face's cache is changed in place, so it cannot be checkpointed, and a gradient through
# it can be wrong with no sign. The small cache below stands in for it during one call, and changes nothing in place.

KV = tuple[Tensor, Tensor]  # one pass's keys and values in one layer, each (B, heads, S, head width)


class AttentionCache:
    """The keys and values of each pass so far. They are joined only for as long as attention needs them."""

    def __init__(self, chunks: tuple[KV, ...]) -> None:
        self.chunks = chunks
        self.joined: tuple[Tensor, ...] = ()

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        self.chunks += ((key, value),)
        self.joined = (self.join(0), self.join(1)) if len(self.chunks) > 1 else (key, value)
        return self.joined

    def join(self, part: int) -> Tensor:
        return torch.cat([chunk[part] for chunk in self.chunks], dim=2)

    def how_to_rebuild(self, saved: Tensor) -> Callable[[], Tensor]:
        """Given a tensor that autograd would keep for the backward pass, a function that makes it again.

        Autograd keeps the function instead. Two kinds of tensor are too large to keep for every step. The joined keys
        and values are joined again from the chunks. A linear layer's transposed weight is transposed again from its
        parameter, or it would keep the gathered copy alive after ZeRO-3 has released it. All others are kept as usual.
        """
        for part, joined in enumerate(self.joined):
            if saved is joined:
                return partial(self.join, part)
        if self.joined and saved.shape[2:] == self.joined[0].shape[2:]:  # either of them, copied for each query head
            copies = saved.shape[1] // self.joined[0].shape[1]
            return partial(saved.detach()[:, ::copies].clone().repeat_interleave, copies, dim=1)
        if isinstance(saved._base, nn.Parameter) and saved.stride() == saved._base.stride()[::-1]:  # weight.t()
            return saved._base.t
        kept = saved if saved.is_leaf else saved.detach()  # an output that its own node held could never be freed
        return lambda: kept


SHORT_PROMPT = 256  # tokens; plain attention keeps L x L scores in memory, which is too much for a long prompt


def attention_kernel(h: Tensor, is_prompt: bool) -> AbstractContextManager:
    """Torch's own choice, except in one case: on a CPU, its fused kernel has a slow backward pass in bfloat16."""
    fused_is_slow = h.is_cpu and h.dtype == torch.bfloat16 and torch.is_grad_enabled()
    if fused_is_slow and is_prompt and h.shape[1] <= SHORT_PROMPT:
        return sdpa_kernel(SDPBackend.MATH)  # plain attention, as the formula is written
    return nullcontext()


def call_attention_layer(
    layer: nn.Module, h: Tensor, where: Positions, chunks: tuple[KV, ...], lean: bool = False
) -> tuple[Tensor, tuple]:
    """Its past is what each pass added. With `lean`, it keeps no large tensor for the backward pass."""
    cache = AttentionCache(chunks)
    keeping = saved_tensors_hooks(cache.how_to_rebuild, operator.call) if lean else nullcontext()
    with attention_kernel(h, is_prompt=not chunks), keeping:
        h = layer(h, attention_mask=where.mask, position_embeddings=where.rotary, cache=cache)
    joined, cache.joined = cache.joined, ()
    return h, cache.chunks if torch.is_grad_enabled() else (joined,)  # with no backward pass, one chunk is the cheaper
