"""All in which our method departs from the paper's. Only the narrower targets are on by default.

Shapes: B examples, T latent steps, K targets of an example, n visual tokens, d the backbone's width, d_r the head's.
"""

import random
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import DRAWN_LATENT_STEPS, Config
from corpus.examples import HAS_ATTRIBUTE, Object, Triplet
from corpus.words import SPELLING, Spelling, named
from losses import NO_TARGET, Targets, kl
from regformer import Facts, ReGFormer

# Narrower targets. The paper teaches every relation that touches an anchor, but most of those have nothing to do with
# the question. `prepare.py SOURCE --targets all` keeps them.


def narrow_targets(
    edges: list[Triplet],
    objects: dict[str, Object],
    relations: Sequence[Triplet],
    anchors: Collection[str],
    question: str,
    answer: str,
    spelling: Spelling = SPELLING,
) -> list[Triplet]:
    """Of the edges that touch an anchor, and the anchors' attributes, those that the text names; or else the edges."""
    targets = []
    for relation in sorted(named({r for _, r, _ in edges}, question, spelling, verbs=True)):
        targets += between_anchors([(s, r, o) for s, r, o in edges if r == relation], anchors)

    attributes = [(id, HAS_ATTRIBUTE, a) for id, thing in objects.items() for a in thing.attributes if id in anchors]
    attributes += [(s, r, a) for s, r, a in relations if r == HAS_ATTRIBUTE and s in anchors]
    values = {a for _, _, a in attributes}
    mentioned = named(values, question, spelling) | named(values, answer, spelling)
    targets += [(s, r, a) for s, r, a in attributes if a in mentioned]

    return list(dict.fromkeys(targets or between_anchors(edges, anchors)))  # each once, in order


def between_anchors(edges: list[Triplet], anchors: Collection[str]) -> list[Triplet]:
    """Those that join two anchors, if any do. "Is the cup left of the jug?" is not about all that is left of either."""
    return [(s, r, o) for s, r, o in edges if s in anchors and o in anchors] or edges


# --vary-latent-steps and --extra-latent-steps: a model that is trained at one T may answer badly at another.


def draw_latent_steps(config: Config, step: int) -> int:
    """An optimiser step's T, which is the same on every GPU."""
    rng = random.Random(f"latent steps {config.seed} {step}")
    if config.vary_latent_steps:
        return rng.choice(DRAWN_LATENT_STEPS)
    if config.extra_latent_steps and rng.random() < 0.5:
        return config.latent_steps + rng.randint(1, config.extra_latent_steps)
    return config.latent_steps


# --assign: the paper samples a target for each step, so no step can know which fact is its own, and all learn the same
# blend. Each of these takes the place of data.sample_targets.


def in_order(targets: Sequence[Triplet], T: int, _: random.Random) -> list[Triplet]:
    """As they are listed, starting over when they run out."""
    return [targets[t % len(targets)] for t in range(T)] if targets else []


def as_a_chain(targets: Sequence[Triplet], T: int, _: random.Random) -> list[Triplet]:
    """As they are listed, but the steps past the last target stay on it."""
    return [targets[min(t, len(targets) - 1)] for t in range(T)] if targets else []


def all_of_them(targets: Sequence[Triplet], T: int, _: random.Random) -> list[Triplet]:
    """After the forward pass, `match_targets` gives each step the one that it fits best, as in set prediction."""
    return list(targets)


OTHER_ASSIGNMENTS = {"ordered": in_order, "chain": as_a_chain, "matched": all_of_them}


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
def match_targets(facts: Facts, candidates: Targets, lambdas: Mapping[str, float]) -> Targets:
    """Of all K targets, the T under which Eq. 7 and 9 come to the least."""
    beta_s, beta_o, y = candidates.beta_s, candidates.beta_o, candidates.y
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


OTHER_HEADS = {"similarity": SimilarityReGFormer}
