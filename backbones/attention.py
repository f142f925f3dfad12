"""One layer of the language model, written out over the stock layer's own weights.

Hugging Face's layer changes its cache in place, so it cannot be checkpointed, and a gradient through it can be wrong
with no sign. This one is given the keys and values of the earlier passes, and returns them with its own.

Shapes: B examples, S new positions, K positions so far, H query heads, G key heads, w a head's width, d the model's.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

# The language models whose layers the tests hold this one to, by the model_type of their text_config.
DECODERS = ("llama", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text")

KV = tuple[Tensor, Tensor]  # one pass's keys and values in one layer, each (B, G, S, w)


class Positions(NamedTuple):
    """Where the positions of one pass stand. It is worked out once, for all the layers."""

    cos: Tensor  # (B, S, 1, w), of their rotary angles
    sin: Tensor  # likewise, with its first half negated
    mask: Tensor | None  # (B, 1, H / G * S, K), added to the scores: its S rows, repeated. None means causal
    is_real: Tensor | None = None  # (B, S), False on padding; None after the prompt, which alone has any
    rejoin: bool = False  # to save memory, the backward pass joins the keys and values again


class AttentionLayer(nn.Module):
    """Llama's layer, with the two things that later Qwens add to it."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = stock.self_attn, stock.mlp  # the stock names and order, which checkpoints go by
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self.attend = Attend(stock.self_attn.attention_dropout)
        self.heads = stock.self_attn.config.num_attention_heads
        self.has_head_norms = hasattr(stock.self_attn, "q_norm")

    def forward(self, h: Tensor, where: Positions, earlier: tuple[KV, ...]) -> tuple[Tensor, tuple[KV, ...]]:
        """h is (B, S, d). Returns the next layer's h, and the keys and values of every pass up to this one."""
        maps, x = self.self_attn, self.input_layernorm(h)
        by_head = *h.shape[:2], -1, maps.head_dim
        q, k, v = maps.q_proj(x).view(by_head), maps.k_proj(x).view(by_head), maps.v_proj(x).view(by_head)
        gate = None
        if q.shape[2] > self.heads:  # Qwen3.5 follows each head's query with a gate for that head's output
            q, gate = q[:, :, ::2], q[:, :, 1::2]
        if self.has_head_norms:  # Qwen3-VL and Qwen3.5
            q, k = maps.q_norm(q), maps.k_norm(k)
        q, k, v = rotate(q, where).transpose(1, 2), rotate(k, where).transpose(1, 2), v.transpose(1, 2)

        passes = (*earlier, (k, v))
        if not torch.is_grad_enabled():  # with no backward pass, one joined copy is all that has to be kept
            passes = (join(passes),)

        def attend(q: Tensor) -> Tensor:
            return self.attend(q, *join(passes), where.mask).transpose(1, 2)  # (B, S, H, w)

        read = checkpoint(attend, q, use_reentrant=False) if where.rejoin else attend(q)
        if gate is not None:
            read = read * gate.sigmoid()
        h = h + maps.o_proj(read.flatten(2))
        return h + self.mlp(self.post_attention_layernorm(h)), passes


class Attend(nn.Module):
    """softmax(q kᵀ / √w + mask) v. It is a module so that a hook can see the queries and the keys."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """q and the result are (B, H, S, w). k and v are (B, G, K, w): H / G query heads share each key head."""
        dropout = self.dropout if self.training else 0.0
        if mask is None:
            with prompt_kernel(q):
                return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True)
        # Given a mask, torch would copy the keys for each query head. So the heads of a group go in as more queries.
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])  # (B, G, H / G * S, w)
        return F.scaled_dot_product_attention(grouped, k, v, mask, dropout).reshape(q.shape)


def join(passes: tuple[KV, ...]) -> KV:
    if len(passes) == 1:
        return passes[0]
    keys, values = zip(*passes, strict=True)
    return torch.cat(keys, dim=2), torch.cat(values, dim=2)


def rotate(x: Tensor, where: Positions) -> Tensor:
    """The rotary embedding of x (B, S, heads, w). Qwen3.5 rotates only the first part of each head."""
    rotated = where.cos.shape[-1]
    if rotated < x.shape[-1]:
        return torch.cat([rotate(x[..., :rotated], where), x[..., rotated:]], dim=-1)
    return torch.addcmul(x * where.cos, x.roll(rotated // 2, dims=-1), where.sin)


SHORT_PROMPT = 256  # tokens; plain attention keeps all S x S scores in memory, which is too much for a long prompt


def prompt_kernel(q: Tensor) -> AbstractContextManager:
    """Torch's own choice, except in one case: on a CPU, its fused kernel has a slow backward pass in bfloat16."""
    fused_is_slow = q.is_cpu and q.dtype == torch.bfloat16 and torch.is_grad_enabled()
    return sdpa_kernel(SDPBackend.MATH) if fused_is_slow and q.shape[2] <= SHORT_PROMPT else nullcontext()
