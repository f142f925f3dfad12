"""The three objectives (§3.4, Eq. 7 and 9-11).

Each returns one number an example, so that an example weighs the same however it is batched and however long its
answer is. An example without targets has β = 0 and y = NO_TARGET, which make Eq. 7 and 9 zero.

Shapes: B examples, T latent steps, n visual tokens, R relations, A reply positions, N answer tokens in the whole
batch, V words.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TARGET = -1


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
    nll = F.cross_entropy(logits.float(), reply[is_answer], reduction="none")  # (N,)
    return nll.new_zeros(reply.shape).masked_scatter(is_answer, nll).sum(-1) / is_answer.sum(-1)


def total_loss(ans: Tensor, rel: Tensor, attn: Tensor, lambdas: tuple[float, float, float]) -> Tensor:
    """Eq. 11. The paper's lambdas are 1, 1 and 0.1."""
    lambda_ans, lambda_rel, lambda_attn = lambdas
    return lambda_ans * ans + lambda_rel * rel + lambda_attn * attn
