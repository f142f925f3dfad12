"""Are the latent steps used at all? Feed the model other ones, and see whether its answers change.

Shapes: Q questions, T latent steps, d the model's width.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from common.errors import UserError

INTERVENTIONS = {
    "none": "the model's own steps",
    "zero": "zeros",
    "mean": "each step's mean over all the questions",
    "noise": "a random direction, as long as the step that it replaces",
    "swap": "the steps of a question about other images",
    "drop": "no steps, only the markers",
}


class Condition(NamedTuple):
    latent_steps: int
    intervene: str


NEED_OWN_STEPS = ("mean", "noise", "swap")  # these are made from steps that the model took


def find_donors(marks: Sequence[set[str]]) -> list[int | None]:
    """For each question, a random other whose steps it gets under `swap`.

    A question's marks are its images' digests and its unit. The two questions share none.
    """

    def donor(i: int) -> int | None:
        rng = random.Random(i)
        for draws in (min(16, len(marks)), len(marks)):  # a short sample is quick, and nearly always enough
            for j in rng.sample(range(len(marks)), draws):
                if not marks[i] & marks[j]:
                    return j
        return None

    return [donor(i) for i in range(len(marks))]


class Latents:
    """Every question's own steps. z_t does not depend on how many steps follow, so one pass serves every T."""

    def __init__(self, z: Tensor, donors: Sequence[int | None]) -> None:
        self.z, self.donors = z, donors  # (Q, T, d), (Q,)
        self.mean = z.float().mean(0)

    def instead(self, i: int, condition: Condition) -> Tensor:
        """What question i is fed in place of its own steps. (T, d), or (0, d) for `drop`."""
        T, how = condition
        own = self.z[i, :T].float()
        if how == "mean":
            if len(self.z) == 1:
                raise UserError("--intervene mean needs more than one question")
            return self.mean[:T]
        if how == "noise":
            noise = torch.stack([self.direction(i, t) for t in range(T)])
            return noise * own.norm(dim=-1, keepdim=True)
        if how == "swap":
            if (donor := self.donors[i]) is None:
                raise UserError("--intervene swap needs questions about different images")
            return self.z[donor, :T].float()
        return torch.zeros_like(own) if how == "zero" else own[:0]

    def direction(self, i: int, t: int) -> Tensor:
        noise = torch.randn(self.z.shape[-1], generator=torch.Generator().manual_seed(i * 1009 + t))
        return noise / noise.norm()
