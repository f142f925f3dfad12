"""ReGFormer (§3.2, Eq. 1-6 and 8): reads a (subject, relation, object) fact out of each latent step.

It exists to send a gradient into the steps. Answering a question never calls it.

Shapes: B examples, T latent steps, n visual tokens, d the backbone's width, d_r this head's width, R relations.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Facts(NamedTuple):
    """What ReGFormer reads out of the steps. Logarithms, because that is what the losses take."""

    log_alpha_s: Tensor  # (B, T, n) where the subject is
    log_alpha_o: Tensor  # (B, T, n) where the object is
    log_p: Tensor  # (B, T, R) which relation


class CrossAttentionLayer(nn.Module):
    """One layer of CrossAttn (Appendix A.2). Steps attend to the image, never to each other."""

    def __init__(self, d_r: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm_steps = nn.LayerNorm(d_r)
        self.norm_image = nn.LayerNorm(d_r)
        self.norm_mlp = nn.LayerNorm(d_r)
        self.query = nn.Linear(d_r, d_r)
        self.key = nn.Linear(d_r, d_r)
        self.value = nn.Linear(d_r, d_r)
        self.out = nn.Linear(d_r, d_r)
        self.mlp = nn.Sequential(nn.Linear(d_r, 4 * d_r), nn.GELU(), nn.Linear(4 * d_r, d_r))

    def forward(self, h: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        x = self.norm_image(x)
        q = self.split_heads(self.query(self.norm_steps(h)))
        k, v = self.split_heads(self.key(x)), self.split_heads(self.value(x))
        read = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        h = h + self.out(read.transpose(1, 2).flatten(2))
        return h + self.mlp(self.norm_mlp(h))

    def split_heads(self, x: Tensor) -> Tensor:
        """(B, T or n, d_r) -> (B, heads, T or n, d_r / heads)."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class ReGFormer(nn.Module):
    def __init__(self, d: int, relations: int, d_r: int = 1024, layers: int = 2, heads: int = 8) -> None:
        super().__init__()
        self.d_r = d_r
        self.W_z = nn.Linear(d, d_r, bias=False)
        self.W_v = nn.Linear(d, d_r, bias=False)
        self.layers = nn.ModuleList(CrossAttentionLayer(d_r, heads) for _ in range(layers))
        self.gate = nn.Parameter(torch.tensor([1e-3]))
        self.W_qs = nn.Linear(d_r, d_r, bias=False)
        self.W_qo = nn.Linear(d_r, d_r, bias=False)
        self.W_K = nn.Linear(d_r, d_r, bias=False)
        self.f_rel = nn.Sequential(nn.LayerNorm(3 * d_r), nn.Linear(3 * d_r, d_r), nn.GELU(), nn.Linear(d_r, relations))

    def forward(self, z: Tensor, v: Tensor, mask: Tensor) -> Facts:
        """z (B, T, d) are the steps and v (B, n, d) the visual tokens; mask (B, n) is False on v's padding."""
        mask = mask | ~mask.any(-1, keepdim=True)  # with no image, attend to the padding: a softmax over nothing is NaN

        r, x = self.W_z(z), self.W_v(v)  # Eq. 1: (B, T, d_r), (B, n, d_r)
        u = self.cross_attention(r, x, mask)  # Eq. 2: (B, T, d_r)
        q_s, q_o, k = self.W_qs(u), self.W_qo(u), self.W_K(x)  # Eq. 3
        log_alpha_s, log_alpha_o = self.locate(q_s, k, mask), self.locate(q_o, k, mask)  # Eq. 4: (B, T, n)
        c_s, c_o = log_alpha_s.exp().to(x) @ x, log_alpha_o.exp().to(x) @ x  # Eq. 5: (B, T, d_r)
        m = torch.cat([c_s, c_o, u], dim=-1)  # Eq. 6: (B, T, 3 d_r)
        log_p = self.f_rel(m).float().log_softmax(-1)  # Eq. 8: (B, T, R)
        return Facts(log_alpha_s, log_alpha_o, log_p)

    def cross_attention(self, r: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        """Eq. 2. The gate starts almost shut, so at first u is r and the step itself must carry the fact."""
        h = r
        for layer in self.layers:
            h = layer(h, x, mask)
        return r + self.gate * h

    def locate(self, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        """Eq. 4, in float32: bfloat16 is too coarse for a softmax over thousands of tokens."""
        with torch.autocast(q.device.type, enabled=False):  # or a trainer's mixed precision would undo the .float()
            scores = q.float() @ k.float().mT / math.sqrt(self.d_r)
        return scores.masked_fill(~mask[:, None, :], -math.inf).log_softmax(-1)
