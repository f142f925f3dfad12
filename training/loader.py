"""Which examples make up each optimiser step, and this rank's micro-batches of them.

A step's examples, its T and its sampled targets depend on the seed and the step's number alone. So a resumed run needs
no saved random state, and the number of ranks changes nothing that the optimiser sees.
"""

import bisect
import math
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from backbones.prompt import Batch, Prompter
from common.machine import rank_count, this_rank
from common.workers import prefetch
from config import Config
from corpus.corpus import Corpus
from losses import Targets
from variants import draw_latent_steps


class MicroBatch(NamedTuple):
    examples: list[int]  # their indices in the corpus
    batch: Batch
    targets: Targets
    T: int  # latent steps
    weight: float  # 1, or 0 for a filler: ZeRO-3 needs every rank to run equally many micro-batches


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Loader:
    def __init__(
        self,
        corpus: Corpus,
        held_out: Sequence[int],
        prompter: Prompter,
        collate: Callable[..., tuple[Batch, Targets]],
        config: Config,
    ) -> None:
        self.corpus, self.prompter, self.collate, self.config = corpus, prompter, collate, config
        self.rank, self.ranks = this_rank(), rank_count()  # noted here, because the workers are no ranks
        self.train, self.held_out = sorted(set(range(len(corpus))) - set(held_out)), held_out
        self.steps = config.steps or math.ceil(config.epochs * len(self.train) / config.batch_size)

    def training(self, done: int) -> Generator[list[MicroBatch], None, None]:
        return prefetch(self.training_batch, range(done + 1, self.steps + 1), self.config.workers)

    def validation(self) -> Generator[list[MicroBatch], None, None]:
        firsts = range(0, len(self.held_out), self.config.batch_size)
        return prefetch(self.validation_batch, firsts, self.config.workers)

    def examples_of(self, step: int) -> list[int]:
        """Steps, counted from 1, run along one stream of shuffled passes, so each is full however the data divides."""
        size, count = self.config.batch_size, len(self.train)
        drawn = (divmod(n, count) for n in range((step - 1) * size, step * size))
        return [self.train[shuffled(count, self.config.seed, epoch)[i]] for epoch, i in drawn]

    def training_batch(self, step: int) -> list[MicroBatch]:
        seed = f"{self.config.seed} {step - 1}"
        return self.micro_batches(self.examples_of(step), draw_latent_steps(self.config, step), seed)

    def validation_batch(self, first: int) -> list[MicroBatch]:
        indices = self.held_out[first : first + self.config.batch_size]
        return self.micro_batches(indices, self.config.latent_steps, seed=f"held out {first}")

    def micro_batches(self, indices: Sequence[int], T: int, seed: str) -> list[MicroBatch]:
        """This rank's part of some examples. The seed is for sampling their targets."""
        examples = [self.corpus[index] for index in indices]
        rows = [self.prompter.tokenize(example, T) for example in examples]
        lengths = [len(row.prompt) + T + len(row.reply) for row in rows]
        micro_batches = []
        for group in pack(lengths, self.config.token_budget, self.ranks)[self.rank :: self.ranks]:
            weight, group = float(bool(group)), group or [lengths.index(min(lengths))]  # the shortest is the filler
            batch, targets = self.collate([examples[j] for j in group], T=T, seeds=[f"{seed} {j}" for j in group])
            micro_batches.append(MicroBatch([indices[j] for j in group], batch, targets, T, weight))
        return micro_batches


def pack(lengths: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """Group examples of like length, with at most `budget` tokens a group, padding included.

    An example past the budget runs alone. The groups come to a multiple of `ranks`, since ZeRO-3 hangs unless every
    rank runs equally many; if there are too few examples for that, the last groups are empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])

    def fill(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        room = 0
        for i in longest_first:
            if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= room:
                groups[-1].append(i)
                continue
            if len(groups) % ranks == 0:  # the next groups run side by side, and take as long as this example anyway
                room = max(limit, min(budget, lengths[i]))
            groups.append([i])
        return groups

    count = math.ceil(len(fill(budget)) / ranks) * ranks
    # Ranks wait for the slowest, so use the smallest limit that needs no more groups.
    groups = fill(bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= count))
    while len(groups) < count:
        largest = max(groups, key=len)
        half = (len(largest) + 1) // 2
        groups.append(largest[half:])
        del largest[half:]
    return groups
