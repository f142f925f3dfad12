"""Which of an example's targets each latent step is taught. The paper samples them; the other two ways are ours.

    sample    at random, so no step can know which fact is its own, and all learn the same blend
    ordered   in the order that the example lists them
    matched   whichever assignment the steps already fit best, as in set prediction

Shapes: B examples, T latent steps, K targets of an example, n visual tokens, R relations.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from example import Triplet
from losses import NO_TARGET, kl
from regformer import Facts


class Targets(NamedTuple):
    """One for each step; or, before `match`, all K of each example."""

    beta_s: Tensor  # (B, T, n)
    beta_o: Tensor  # (B, T, n)
    y: Tensor  # (B, T)


def choose(targets: Sequence[Triplet], T: int, how: str, rng: random.Random) -> list[Triplet]:
    """Both `sample` and `ordered` start over when the targets run out. `matched` cannot choose yet, and keeps all."""
    if how == "matched":
        return list(targets)
    chosen: list[Triplet] = []
    while targets and len(chosen) < T:
        count = min(len(targets), T - len(chosen))
        chosen += rng.sample(targets, count) if how == "sample" else targets[:count]
    return chosen


def cheapest(cost: np.ndarray) -> np.ndarray:
    """A target for each step, from costs (T, K). No target gets two steps more than another."""
    from scipy.optimize import linear_sum_assignment

    T, K = cost.shape
    cost = np.nan_to_num(cost, nan=0, posinf=0)  # a loss that is not finite is reported by the loop
    # Each target has T // K places that must be filled, and so cost less than any other, and one that may be.
    places = np.concatenate([*[cost - np.ptp(cost) * T - 1] * (T // K), cost], axis=1)
    return linear_sum_assignment(places)[1] % K


@torch.no_grad()
def match(facts: Facts, targets: Targets, lambda_rel: float, lambda_attn: float) -> Targets:
    """The assignment under which Eq. 7 and 9 come to the least."""
    beta_s, beta_o, y = targets
    attn = kl(beta_s[:, None], facts.log_alpha_s[:, :, None]) + kl(beta_o[:, None], facts.log_alpha_o[:, :, None])
    rel = -facts.log_p.take_along_dim(y.clamp(min=0)[:, None], dim=2)
    costs = (lambda_rel * rel + lambda_attn * attn).double().cpu().numpy()  # (B, T, K)
    counts = (y != NO_TARGET).sum(-1).clamp(min=1).tolist()
    picks = torch.from_numpy(np.stack([cheapest(cost[:, :K]) for cost, K in zip(costs, counts, strict=True)]))
    rows = torch.arange(len(y))[:, None]
    return Targets(beta_s[rows, picks], beta_o[rows, picks], y[rows, picks])
