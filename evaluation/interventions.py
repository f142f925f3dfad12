"""Are the latent steps used at all? Feed the model other ones, and see whether its answers change.

An intervention is a forward hook on `model.Feedback`, so the model still runs its own loop, with any edits of it.

Shapes: Q questions, B those of a batch, T latent steps, d the model's width.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backbones.prompt import Batch
from common.console import UserError
from evaluation.answerer import Prompt
from model import Generation, ReGuLaR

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
KEPT_V_BYTES = 10**9


def generate_with_steps(
    model: ReGuLaR, batch: Batch, max_new_tokens: int, T: int, fed: Tensor | None = None
) -> tuple[Generation, list[Tensor]]:
    """The model's answers, and each step (B, 1, d) as Feedback gave it. Any that are fed, (B, T, d), replace them."""
    steps: list[Tensor] = []

    def at_each_step(_: Any, __: Any, own: Tensor) -> Tensor:
        step = own if fed is None or len(steps) >= T else fed[:, len(steps), None].to(own)
        steps.append(step.clone())
        return step

    with model.loop.feedback.register_forward_hook(at_each_step):
        generation = model.generate(batch, max_new_tokens, T)
    if len(steps) != T:
        raise UserError(f"--intervene replaces what Feedback returns, but {T} steps called it {len(steps)} times")
    return generation, steps


def find_donors(marks: Sequence[set[str]]) -> list[int | None]:
    """For each question, a random other that shares none of its marks. It gets that one's steps under `swap`."""
    Q, counts = len(marks), Counter(mark for own in marks for mark in own)
    # Drawing from all the questions would take long to find one without a mark that nearly all of them have.
    common = [mark for mark, count in counts.items() if count > 0.99 * Q]
    without = {mark: [j for j in range(Q) if mark not in marks[j]] for mark in common}

    def candidates(i: int) -> Iterator[int]:
        rng = random.Random(i)
        if shared := marks[i] & without.keys():
            few = without[min(shared)]
            return (few[j] for j in shuffled(len(few), rng))
        return itertools.chain(rng.sample(range(Q), min(16, Q)), shuffled(Q, rng))

    return [next((j for j in candidates(i) if not marks[i] & marks[j]), None) for i in range(Q)]


def shuffled(n: int, rng: random.Random) -> Iterator[int]:
    """The numbers below n by Fisher and Yates's shuffle, drawn one at a time, since the first few are mostly enough."""
    moved: dict[int, int] = {}
    for last in reversed(range(n)):
        i = rng.randrange(last + 1)
        yield moved.get(i, i)
        moved[i] = moved.get(last, last)


class Latents:
    """The questions' own steps. z_t does not depend on how many steps follow, so the largest T serves every other."""

    def __init__(self, steps: Tensor, donors: Sequence[int | None]) -> None:
        self.steps, self.donors = steps, donors  # (Q, T, d) as Feedback gave them, and (Q,)
        self.z = torch.zeros_like(steps)  # as the loop gave them to ReGFormer, which an edit of it may tell apart
        self.known: set[int] = set()  # the questions whose rows of z have been filled in
        self.kept_v: dict[int, Tensor] = {}  # of this rank's questions that were answered before their donors
        self.room = KEPT_V_BYTES

    def keep_v(self, i: int, v: Tensor) -> None:
        """For as long as there is room, since all the questions' visual tokens could fill the memory."""
        if i not in self.kept_v and self.donors[i] is not None and v.nbytes <= self.room:
            self.kept_v[i], self.room = v.cpu(), self.room - v.nbytes

    def add(self, prompts: Sequence[Prompt], z: Tensor, steps: Tensor | None = None) -> None:
        numbers = [prompt.number for prompt in prompts]
        self.z[numbers, : z.shape[1]] = z.to(self.z)
        self.known.update(numbers)
        if steps is not None:
            self.steps[numbers] = steps.to(self.steps)

    @cached_property
    def mean(self) -> Tensor:
        return self.steps.float().mean(0)

    def instead(self, i: int, condition: Condition) -> Tensor:
        """What question i is fed in place of its own steps. (T, d), or (0, d) for `drop`."""
        T, how = condition
        own = self.steps[i, :T].float()
        if how == "mean":
            if len(self.steps) == 1:
                raise UserError("--intervene mean needs more than one question")
            return self.mean[:T]
        if how == "noise":
            noise = torch.stack([self.direction(i, t) for t in range(T)])
            return noise * own.norm(dim=-1, keepdim=True)
        if how == "swap":
            if (donor := self.donors[i]) is None:
                raise UserError("--intervene swap needs questions about different images")
            return self.steps[donor, :T].float()
        return torch.zeros_like(own) if how == "zero" else own[:0]

    def direction(self, i: int, t: int) -> Tensor:
        noise = torch.randn(self.steps.shape[-1], generator=torch.Generator().manual_seed(i * 1009 + t))
        return noise / noise.norm()
