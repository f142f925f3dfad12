"""One call of one decoder layer, with its past as an argument and its longer past as a result.

Hugging Face's cache is changed in place, so it cannot be checkpointed, and a gradient through it can be wrong with no
sign. The two small classes here stand in for it during a single call, and change nothing in place.

Shapes: B examples, S new positions, d the model's width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

KV = tuple[Tensor, Tensor]  # one pass's keys and values in one layer, each (B, heads, S, head width)


class Positions(NamedTuple):
    """Where the positions of one pass stand."""

    rotary: tuple[Tensor, Tensor]  # their cosines and sines
    mask: Tensor | None  # what each may attend to; None means all that came before it
    is_real: Tensor | None  # (B, S), False on padding; None after the prompt, which alone has any


class AttentionCache:
    """The passes' keys and values are joined inside the checkpoint, so memory does not grow with the steps."""

    def __init__(self, chunks: tuple[KV, ...]) -> None:
        self.chunks = chunks

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> KV:
        self.new = self.joined = key, value
        if self.chunks:
            keys, values = zip(*self.chunks, self.new, strict=True)
            self.joined = torch.cat(keys, dim=2), torch.cat(values, dim=2)
        return self.joined


def call_attention_layer(layer: nn.Module, h: Tensor, where: Positions, chunks: tuple[KV, ...]) -> tuple[Tensor, tuple]:
    """Its past is what each pass added."""
    cache = AttentionCache(chunks)
    h = layer(h, attention_mask=where.mask, position_embeddings=where.rotary, cache=cache)
    if torch.is_grad_enabled():
        return h, (*chunks, cache.new)
    return h, (cache.joined,)  # with no backward pass to come, one joined chunk is the cheaper


class LinearAttentionCache:
    """The last inputs of a linear-attention layer's convolution, and its recurrent state."""

    def __init__(self, recent: Tensor | None, state: Tensor | None) -> None:
        self.recent, self.state = recent, state

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Given one, the layer would take a one-token kernel that works in place and has no gradient on CUDA."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        inputs = inputs if self.recent is None else torch.cat([self.recent, inputs], dim=-1)
        self.recent = inputs[..., -conv_kernel_size:].clone()  # a view would keep the whole prompt's alive
        return inputs

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.state

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, *_: Any) -> None:
        self.state = state


def call_linear_attention_layer(layer: nn.Module, h: Tensor, where: Positions, past: tuple) -> tuple[Tensor, tuple]:
    """Its past is the two states of its cache, and any input that they do not hold yet."""
    recent, state, waiting = past or (None, None, h[:, :0])
    cache, S = LinearAttentionCache(recent, state), h.shape[1]

    def call(inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return layer(inputs, attention_mask=mask, position_embeddings=where.rotary, cache=cache)

    if where.is_real is not None:
        # Padding after a prompt would change the states. Before it, the padding's zeros leave them at zero.
        # A batch with no padding goes this way too, since ZeRO-3 hangs unless every rank recomputes the same calls.
        order = where.is_real.int().argsort(dim=1, stable=True)  # (B, S), with the padding first
        output = call(h.take_along_dim(order[..., None], dim=1), where.is_real.gather(1, order))
        return output.take_along_dim(order.argsort()[..., None], dim=1), (cache.recent, cache.state, h[:, :0])

    inputs = torch.cat([waiting, h], dim=1)
    if inputs.shape[1] == 1 and torch.is_grad_enabled():
        # The CUDA kernel for a single position has no backward pass. So the position is followed by a copy whose output
        # is dropped. That spoils the new states, so the old ones are kept, and the position waits for the next call.
        return call(inputs.repeat(1, 2, 1))[:, :1], (recent, state, inputs)
    return call(inputs)[:, -S:], (cache.recent, cache.state, h[:, :0])
