"""One call of one of Qwen3.5's linear-attention layers, for decoder.py. No other backbone has them.

Shapes: B examples, S new positions.
"""

from typing import Any

import torch
from torch import Tensor, nn

from backbones.attention import Positions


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
        return layer(inputs, attention_mask=mask, position_embeddings=None, cache=cache)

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
