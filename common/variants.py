"""Our two variants of the method. Neither is in the paper, and neither is on by default.

Shapes: B examples, T latent steps, K targets of an example, n visual tokens, d the backbone's width, d_r the head's.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import NO_TARGET
from losses import Targets, kl
from regformer import Facts, ReGFormer

# --assign matched: each latent step is taught the target that it already fits best, as in set prediction. The paper
# samples a target for each step, so no step can know which fact is its own, and all learn the same blend.


class Candidates(NamedTuple):
    """All of each example's targets, before any is given to a step."""

    beta_s: Tensor  # (B, K, n)
    beta_o: Tensor  # (B, K, n)
    y: Tensor  # (B, K)


def cheapest(cost: np.ndarray) -> np.ndarray:
    """A target for each step, from costs (T, K). No target gets two steps more than another."""
    from scipy.optimize import linear_sum_assignment

    T, K = cost.shape
    cost = np.nan_to_num(cost, nan=0, posinf=0)  # a loss that is not finite is reported by the loop
    # Each target must get T // K steps and may get one more. So it has that many slots, and the required ones are
    # made so cheap that all of them are taken.
    required = cost - np.ptp(cost) * T - 1
    slots = np.concatenate([required] * (T // K) + [cost], axis=1)
    _, taken = linear_sum_assignment(slots)
    return taken % K


@torch.no_grad()
def match(facts: Facts, candidates: Candidates, lambdas: Mapping[str, float]) -> Targets:
    """The assignment under which Eq. 7 and 9 come to the least."""
    beta_s, beta_o, y = candidates
    attn = kl(beta_s[:, None], facts.log_alpha_s[:, :, None]) + kl(beta_o[:, None], facts.log_alpha_o[:, :, None])
    rel = -facts.log_p.take_along_dim(y.clamp(min=0)[:, None], dim=2)
    costs = (lambdas["rel"] * rel + lambdas["attn"] * attn).double().cpu().numpy()  # (B, T, K)
    counts = (y != NO_TARGET).sum(-1).clamp(min=1).tolist()
    picks = torch.from_numpy(np.stack([cheapest(cost[:, :K]) for cost, K in zip(costs, counts, strict=True)]))
    rows = torch.arange(len(y))[:, None]
    return Targets(beta_s[rows, picks], beta_o[rows, picks], y[rows, picks])


# --head similarity: the paper's head starts at random, and must learn from the boxes alone which words go with which
# pixels. The language model's own states already pair them up, so this head starts from those.


class SimilarityReGFormer(ReGFormer):
    @torch.no_grad()
    def __init__(self, d: int, relations: int, d_r: int) -> None:
        """Eq. 4's score starts as z · v / √d_r, or as much of it as d_r dimensions hold. Training unties the maps."""
        super().__init__(d, relations, d_r)
        self.W_v.weight.copy_(nn.init.orthogonal_(self.W_z.weight))
        for W in (self.W_qs, self.W_qo, self.W_K):
            nn.init.eye_(W.weight)

    def forward(self, z: Tensor, v: Tensor, mask: Tensor) -> Facts:
        """Both sides go in at unit size, and v without what all of an example's tokens share. v is 0 on padding."""
        mean = v.float().sum(1, keepdim=True) / mask.sum(1).clamp(min=1)[:, None, None]  # (B, 1, d)
        z, v = (F.rms_norm(h, h.shape[-1:], eps=1e-6).to(z) for h in (z.float(), v - mean))
        return super().forward(z, v, mask)
