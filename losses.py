"""The three objectives (§3.4, Eq. 7 and 9-11).

Each returns one number an example, so that an example weighs the same however it is batched and however long its
answer is. An example without targets has β = 0 and y = NO_TARGET, which make Eq. 7 and 9 zero.

To add a loss, give it a name in `example_losses` and a weight `lambda_<name>` in config.py. It is then trained on,
logged and drawn with the others.

Shapes: B examples, T latent steps, n visual tokens, R relations, A reply positions, N answer tokens in the whole
batch, V words.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from regformer import Facts

NO_TARGET = -1  # y, where an example has no targets


@dataclass
class Targets:
    """What each latent step should hold."""

    beta_s: Tensor  # (B, T, n) uniform over the subject's box
    beta_o: Tensor  # (B, T, n) uniform over the object's box
    y: Tensor  # (B, T) the relation's label

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        return Targets(*(x.to(device, non_blocking=non_blocking) for x in (self.beta_s, self.beta_o, self.y)))


def kl(beta: Tensor, log_alpha: Tensor) -> Tensor:
    """KL(β ‖ α) over the last axis. Tokens where β is 0 add nothing, even padding, where log α is -inf."""
    return (torch.xlogy(beta, beta) - beta * log_alpha.masked_fill(beta == 0, 0)).sum(-1)


def attention_loss(log_alpha_s: Tensor, log_alpha_o: Tensor, beta_s: Tensor, beta_o: Tensor) -> Tensor:
    """Eq. 7: each step looks at its subject's box and its object's box. Four times (B, T, n) -> (B,)."""
    return (kl(beta_s, log_alpha_s) + kl(beta_o, log_alpha_o)).mean(-1)


def relation_loss(log_p: Tensor, y: Tensor) -> Tensor:
    """Eq. 9: each step names its relation. (B, T, R), (B, T) -> (B,)."""
    return F.nll_loss(log_p.mT, y, ignore_index=NO_TARGET, reduction="none").mean(-1)


def answer_loss(logits: Tensor, reply: Tensor, is_answer: Tensor) -> Tensor:
    """Eq. 10: logits (N, V) predict the tokens of reply (B, A) at which is_answer (B, A) holds. -> (B,)."""
    nll = torch.zeros(reply.shape, device=reply.device)  # (B, A), and 0 wherever there is no answer token
    nll[is_answer] = F.cross_entropy(logits.float(), reply[is_answer], reduction="none")
    return nll.sum(-1) / is_answer.sum(-1)


def example_losses(
    logits: Tensor, reply: Tensor, is_answer: Tensor, facts: Facts | None, targets: Targets
) -> dict[str, Tensor]:
    """L_ans, L_rel and L_attn by name, each (B,). The baselines have no ReGFormer, and so no facts."""
    ans = answer_loss(logits, reply, is_answer)
    if facts is None:
        return {"ans": ans, "rel": torch.zeros_like(ans), "attn": torch.zeros_like(ans)}
    return {
        "ans": ans,
        "rel": relation_loss(facts.log_p, targets.y),
        "attn": attention_loss(facts.log_alpha_s, facts.log_alpha_o, targets.beta_s, targets.beta_o),
    }


def total_loss(losses: Mapping[str, Tensor], lambdas: Mapping[str, float]) -> Tensor:
    """Eq. 11: L = λ_ans L_ans + λ_rel L_rel + λ_attn L_attn. -> (B,)."""
    return torch.stack([lambdas[name] * loss for name, loss in losses.items()]).sum(0)
