"""Which examples make up each optimiser step, and how they are dealt out to ranks in micro-batches.

A step's examples and their sampled targets depend on the seed and the step's number alone. So a resumed run needs no
saved random state, and the number of ranks changes nothing that the optimiser sees.
"""

import bisect
import math
import pickle
import random
import signal
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from assign import Targets, choose
from backbone import Tower
from config import Config
from corpus import Corpus
from data import Batch, make_batch, make_targets, tokenize
from errors import UserError
from images import ImageFile, open_image
from prompt import Picture, Prompter


class MicroBatch(NamedTuple):
    examples: list[int]  # into the corpus
    batch: Batch
    targets: Targets
    counts: bool  # False for a repeat that only keeps this rank in step with the others


def deal(lengths: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """Group examples of like length into micro-batches of at most `budget` tokens with their padding.

    An example past the budget runs alone. The groups come to a multiple of `ranks`, since ZeRO-3 hangs unless every
    rank runs equally many; if there are too few examples for that, the last groups are empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])

    def fill(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        for i in longest_first:
            if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= limit:
                groups[-1].append(i)
            else:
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


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Loader:
    def __init__(
        self, corpus: Corpus, prompter: Prompter, relations: Sequence[str], config: Config, rank: int, ranks: int
    ) -> None:
        self.corpus, self.prompter, self.config, self.rank, self.ranks = corpus, prompter, config, rank, ranks
        self.labels = {relation: label for label, relation in enumerate(relations)}
        self.train, self.held_out = corpus.split(config.held_out)
        self.steps = config.steps or math.ceil(config.epochs * len(self.train) / config.batch_size)
        self.encoded: dict[str, Picture] = {}  # by digest; filled under --cache-images

    def check_lengths(self) -> None:
        """Refuse an example past the limit. A token takes a byte at least, so few examples need tokenizing."""
        visual = [math.prod(self.prompter.grid((image.width, image.height))) for image in self.corpus.images]
        spare = self.prompter.max_tokens - self.config.latent_steps - 512  # more than any template and markers take
        for i, entry in enumerate(self.corpus.entries):
            if 3 * entry.text_bytes + sum(visual[image] for image in entry.images) > spare:  # NFC can triple a text
                tokens = tokenize(self.corpus[i], self.corpus.sizes(i), self.prompter)
                self.prompter.check_length(tokens, self.config.latent_steps, self.corpus.where(i))

    def picture(self, image: ImageFile) -> Picture:
        return self.encoded.get(image.digest) or self.prompter.picture(open_image(self.corpus.path_of(image)))

    def encode_share(self, tower: Tower) -> dict[str, Picture]:
        """The visual tokens of this rank's share of the images."""
        share = list({image.digest: image for image in self.corpus.images}.values())[self.rank :: self.ranks]
        encoded: dict[str, Picture] = {}
        with tqdm(desc="encoding images", total=len(share), disable=self.rank > 0 or None, leave=False) as bar:
            for first in range(0, len(share), 8):
                pictures = {image.digest: self.picture(image) for image in share[first : first + 8]}
                encoded |= tower.to_keep(pictures)
                bar.update(len(pictures))
        return encoded

    def micro_batches(self, chosen: Sequence[int], key: str) -> list[MicroBatch]:
        """This rank's part of some examples. `key` seeds the sampling of their targets."""
        T = self.config.latent_steps
        examples, sizes = [self.corpus[i] for i in chosen], [self.corpus.sizes(i) for i in chosen]
        rows = [tokenize(example, size, self.prompter) for example, size in zip(examples, sizes, strict=True)]
        lengths = [len(row.prompt) + T + len(row.reply) for row in rows]
        micro_batches = []
        for dealt in deal(lengths, self.config.token_budget, self.ranks)[self.rank :: self.ranks]:
            group = dealt or [lengths.index(min(lengths))]
            files = [self.corpus.images_of(chosen[j]) for j in group]
            opened = {image: self.picture(image) for image in set().union(*files)}
            pictures = [[opened[image] for image in row] for row in files]
            batch = make_batch([rows[j] for j in group], pictures, self.prompter)
            taught = [choose(examples[j].targets, T, self.config.assign, random.Random(f"{key} {j}")) for j in group]
            targets = make_targets(
                [examples[j] for j in group], [sizes[j] for j in group], pictures, taught, self.labels, T
            )
            micro_batches.append(MicroBatch([chosen[j] for j in group], batch, targets, counts=bool(dealt)))
        return micro_batches

    def chosen(self, step: int) -> list[int]:
        """Steps count from 0 along one stream of shuffled passes, so each is full however the data divides."""
        size, count = self.config.batch_size, len(self.train)
        places = (divmod(place, count) for place in range(step * size, (step + 1) * size))
        return [self.train[shuffled(count, self.config.seed, epoch)[i]] for epoch, i in places]

    def training_step(self, step: int) -> list[MicroBatch]:
        return self.micro_batches(self.chosen(step), f"{self.config.seed} {step}")

    def validation_step(self, first: int) -> list[MicroBatch]:
        return self.micro_batches(self.held_out[first : first + self.config.batch_size], f"held out {first}")

    def training(self, start: int) -> Generator[list[MicroBatch], None, None]:
        return prefetch(self.training_step, range(start, self.steps), self.config.workers)

    def validation(self) -> Generator[list[MicroBatch], None, None]:
        firsts = range(0, len(self.held_out), self.config.batch_size)
        return prefetch(self.validation_step, firsts, self.config.workers)


class Jobs(torch.utils.data.Dataset):
    def __init__(self, job: Callable[[int], Any]) -> None:
        self.job = job

    def __getitem__(self, number: int) -> bytes:
        # As bytes: tensors would go through shared memory, an open file each, and containers allow little of either.
        try:
            return pickle.dumps(self.job(number))
        except (UserError, OSError) as error:  # as a value: DataLoader would bury its message in a traceback
            return pickle.dumps(error)


def outlive_signals(_: int) -> None:
    """Ctrl-C and the launcher signal the workers too, but the trainer needs them until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def prefetch(job: Callable[[int], Any], numbers: range, workers: int) -> Generator[Any, None, None]:
    """job(n) for each n in order, computed ahead in worker processes."""
    if not workers:
        yield from map(job, numbers)
        return
    for sent in DataLoader(Jobs(job), None, sampler=numbers, num_workers=workers, worker_init_fn=outlive_signals):
        if isinstance(result := pickle.loads(sent), Exception):
            raise result
        yield result
