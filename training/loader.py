"""Which examples make up each optimiser step, and this rank's micro-batches of them.

A step's examples, its T and its sampled targets depend on the seed and the step's number alone. So a resumed run needs
no saved random state, and the number of ranks changes nothing that the optimiser sees.
"""

import bisect
import math
import os
import pickle
import random
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import lru_cache, partial
from multiprocessing import get_all_start_methods
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from backbones.prompt import Batch, Prompter, Tokens, make_batch
from backbones.tower import Encoded, Pixels, TokenCache
from common.console import UserError
from common.examples import Corpus
from common.machine import rank_count, this_rank
from common.variants import Candidates
from config import DRAWN_LATENT_STEPS, Config
from data import Example, Grid, Triplet, choose, supervision
from losses import Targets

TEMPLATE_TOKENS = 512  # more than any chat template and our markers take


class MicroBatch(NamedTuple):
    examples: list[int]  # their indices in the corpus
    batch: Batch
    targets: Targets | Candidates
    T: int  # latent steps
    weight: float  # 1, or 0 for a filler: ZeRO-3 needs every rank to run equally many micro-batches

    def to(self, device: torch.device) -> tuple[Batch, Targets | Candidates]:
        return self.batch.to(device), type(self.targets)(*(tensor.to(device) for tensor in self.targets))


class Prepared(NamedTuple):
    """An example that is ready to be batched."""

    number: int  # its index in the corpus
    example: Example
    grids: list[Grid]
    tokens: Tokens
    taught: list[Triplet]  # a target for each latent step; under --assign matched, all that it has


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Loader:
    def __init__(
        self, corpus: Corpus, prompter: Prompter, relations: Sequence[str], held_out: Sequence[int], config: Config
    ) -> None:
        self.corpus, self.prompter, self.config = corpus, prompter, config
        self.rank, self.ranks = this_rank(), rank_count()  # noted here, because the workers are no ranks
        self.labels = {relation: label for label, relation in enumerate(relations)}
        self.train, self.held_out = sorted(set(range(len(corpus))) - set(held_out)), held_out
        self.steps = config.steps or math.ceil(config.epochs * len(self.train) / config.batch_size)
        self.cache: TokenCache | None = None  # under --cache-images, set once the tower has loaded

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

    def latent_steps_of(self, step: int) -> int:
        if not self.config.vary_latent_steps:
            return self.config.latent_steps
        return random.Random(f"latent steps {self.config.seed} {step}").choice(DRAWN_LATENT_STEPS)

    def training_batch(self, step: int) -> list[MicroBatch]:
        seed = f"{self.config.seed} {step - 1}"
        return self.micro_batches(self.examples_of(step), self.latent_steps_of(step), seed)

    def validation_batch(self, first: int) -> list[MicroBatch]:
        indices = self.held_out[first : first + self.config.batch_size]
        return self.micro_batches(indices, self.config.latent_steps, seed=f"held out {first}")

    def micro_batches(self, indices: Sequence[int], T: int, seed: str) -> list[MicroBatch]:
        """This rank's part of some examples. The seed is for sampling their targets."""
        rows = [self.prepare(index, T, random.Random(f"{seed} {j}")) for j, index in enumerate(indices)]
        lengths = [len(row.tokens.prompt) + T + len(row.tokens.reply) for row in rows]
        shortest = rows[lengths.index(min(lengths))]
        return [
            self.join([rows[j] for j in group], T, weight=1.0) if group else self.join([shortest], T, weight=0.0)
            for group in pack(lengths, self.config.token_budget, self.ranks)[self.rank :: self.ranks]
        ]

    def prepare(self, index: int, T: int, rng: random.Random) -> Prepared:
        example, how = self.corpus[index], self.config.assign
        taught = example.targets if how == "matched" else choose(example.targets, T, how, rng)
        grids, rationale = self.grids(index), example.rationale() if self.config.mode == "text" else None
        tokens = self.prompter.encode(example.question, grids, example.answer, rationale)
        return Prepared(index, example, grids, tokens, taught)

    def grids(self, index: int) -> list[Grid]:
        return self.prompter.grids(self.corpus.sizes(index), self.config.total_visual_tokens)

    def count_shrunk(self) -> int:
        """The examples whose images are past --total-visual-tokens."""
        counts = [math.prod(self.prompter.grid((image.width, image.height))) for image in self.corpus.images]
        totals = (sum(counts[image] for image in entry.images) for entry in self.corpus.entries)
        past = (index for index, total in enumerate(totals) if 0 < self.config.total_visual_tokens < total)
        return sum(self.grids(index) != self.prompter.grids(self.corpus.sizes(index)) for index in past)

    def join(self, rows: Sequence[Prepared], T: int, weight: float) -> MicroBatch:
        images = [image for row in rows for image in self.images(row.number)]
        batch = make_batch([row.tokens for row in rows], images, self.prompter)
        padded_to = max(T, *(len(row.taught) for row in rows)), batch.is_visual.shape[1]
        each = [
            supervision(row.example, row.taught, self.corpus.sizes(row.number), row.grids, self.labels, padded_to)
            for row in rows
        ]
        beta_s, beta_o, y = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*each, strict=True))
        is_matched = self.config.assign == "matched" and self.config.mode == "regular"
        targets = Candidates(beta_s, beta_o, y) if is_matched else Targets(beta_s, beta_o, y)
        return MicroBatch([row.number for row in rows], batch, targets, T, weight)

    def images(self, index: int) -> Iterator[Pixels | Encoded]:
        for file, grid in zip(self.corpus.images_of(index), self.grids(index), strict=True):
            yield self.prompter.image(self.corpus.path_of(file), file.digest, grid, self.cache)

    def check_lengths(self) -> None:
        """Refuse an example past the limit on tokens. Only those that could be past it are tokenized."""
        visual = [math.prod(self.prompter.grid((image.width, image.height))) for image in self.corpus.images]
        T = self.config.most_latent_steps
        room = self.prompter.max_tokens - T - TEMPLATE_TOKENS
        for index, entry in enumerate(self.corpus.entries):
            # A text has at most one token a byte, and the tokenizer's Unicode normalisation can triple its bytes.
            most = 3 * entry.text_bytes + sum(visual[image] for image in entry.images)
            if most > room:
                tokens = self.prepare(index, T, random.Random(0)).tokens
                self.prompter.check_length(tokens, T, self.corpus.where(index))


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


# Preparing batches ahead of the loop, in worker processes


class Jobs(Dataset):
    def __init__(self, job: Callable[[int], Any]) -> None:
        self.job = job

    def __getitem__(self, number: int) -> bytes:
        # As bytes: tensors would go through shared memory, an open file each, and containers allow little of either.
        try:
            return pickle.dumps(self.job(number))
        except (UserError, OSError) as error:  # sent as a result, or DataLoader would bury its message in a traceback
            return pickle.dumps(error)


def follow_trainer(trainer: int, _: int) -> None:
    """Ctrl-C and the launcher signal the workers too, but they must live exactly as long as the trainer does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def exit_when_orphaned() -> None:  # torch's own check misses a worker that is stuck sending a batch
        while os.getppid() == trainer:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def prefetch(job: Callable[[int], Any], numbers: range, workers: int) -> Generator[Any, None, None]:
    """job(n) for each n, in order."""
    if not workers or "fork" not in get_all_start_methods():  # Windows cannot fork
        yield from map(job, numbers)
        return
    results = DataLoader(
        Jobs(job),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        worker_init_fn=partial(follow_trainer, os.getpid()),
        multiprocessing_context="fork",
    )
    for sent in results:
        result = pickle.loads(sent)
        if isinstance(result, Exception):
            raise result
        yield result
