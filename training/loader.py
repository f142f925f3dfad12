"""Which examples make up each optimiser step, and this rank's micro-batches of them.

A step's examples, its T and its sampled targets depend on the seed and the step's number alone. So a resumed run needs
no saved random state, and the number of ranks changes nothing that the optimiser sees.
"""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from backbones.batch import Batch, make_batch
from backbones.prompt import Prompter, Tokens
from backbones.token_cache import TokenCache
from backbones.tower import Encoded, Pixels
from common import ranks
from common.corpus import Corpus
from config import DRAWN_LATENT_STEPS, Config
from data import Example, Grid, Triplet, choose, supervision
from losses import Targets
from training.packing import pack
from training.workers import prefetch
from variants.matching import Candidates

TEMPLATE_TOKENS = 512  # more than any chat template and our markers take


class MicroBatch(NamedTuple):
    examples: list[int]  # their places in the corpus
    batch: Batch
    targets: Targets | Candidates
    T: int  # latent steps
    weight: float  # 1, or 0 for a filler: ZeRO-3 needs every rank to run equally many micro-batches

    def to(self, device: torch.device) -> tuple[Batch, Targets | Candidates]:
        return self.batch.to(device), type(self.targets)(*(tensor.to(device) for tensor in self.targets))


class Row(NamedTuple):
    """An example that is ready to be batched."""

    place: int  # in the corpus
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
        self.rank, self.ranks = ranks.rank(), ranks.count()  # noted here, because the workers are no ranks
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
        places = (divmod(place, count) for place in range((step - 1) * size, step * size))
        return [self.train[shuffled(count, self.config.seed, epoch)[i]] for epoch, i in places]

    def latent_steps_of(self, step: int) -> int:
        if not self.config.vary_latent_steps:
            return self.config.latent_steps
        return random.Random(f"latent steps {self.config.seed} {step}").choice(DRAWN_LATENT_STEPS)

    def training_batch(self, step: int) -> list[MicroBatch]:
        seed = f"{self.config.seed} {step - 1}"
        return self.micro_batches(self.examples_of(step), self.latent_steps_of(step), seed)

    def validation_batch(self, first: int) -> list[MicroBatch]:
        places = self.held_out[first : first + self.config.batch_size]
        return self.micro_batches(places, self.config.latent_steps, seed=f"held out {first}")

    def micro_batches(self, places: Sequence[int], T: int, seed: str) -> list[MicroBatch]:
        """This rank's part of some examples. The seed is for sampling their targets."""
        rows = [self.row(place, T, random.Random(f"{seed} {j}")) for j, place in enumerate(places)]
        lengths = [len(row.tokens.prompt) + T + len(row.tokens.reply) for row in rows]
        shortest = rows[lengths.index(min(lengths))]
        return [
            self.join([rows[j] for j in group], T, weight=1.0) if group else self.join([shortest], T, weight=0.0)
            for group in pack(lengths, self.config.token_budget, self.ranks)[self.rank :: self.ranks]
        ]

    def row(self, place: int, T: int, rng: random.Random) -> Row:
        example, how = self.corpus[place], self.config.assign
        taught = example.targets if how == "matched" else choose(example.targets, T, how, rng)
        grids, rationale = self.grids(place), example.rationale() if self.config.mode == "text" else None
        tokens = self.prompter.encode(example.question, grids, example.answer, rationale)
        return Row(place, example, grids, tokens, taught)

    def grids(self, place: int) -> list[Grid]:
        return self.prompter.grids(self.corpus.sizes(place), self.config.total_visual_tokens)

    def count_shrunk(self) -> int:
        """The examples whose images are past --total-visual-tokens."""
        counts = [math.prod(self.prompter.grid((image.width, image.height))) for image in self.corpus.images]
        totals = (sum(counts[image] for image in entry.images) for entry in self.corpus.entries)
        past = (place for place, total in enumerate(totals) if 0 < self.config.total_visual_tokens < total)
        return sum(self.grids(place) != self.prompter.grids(self.corpus.sizes(place)) for place in past)

    def join(self, rows: Sequence[Row], T: int, weight: float) -> MicroBatch:
        images = [image for row in rows for image in self.images(row.place)]
        batch = make_batch([row.tokens for row in rows], images, self.prompter)
        padded_to = max(T, *(len(row.taught) for row in rows)), batch.is_visual.shape[1]
        each = [
            supervision(row.example, row.taught, self.corpus.sizes(row.place), row.grids, self.labels, padded_to)
            for row in rows
        ]
        beta_s, beta_o, y = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*each, strict=True))
        is_matched = self.config.assign == "matched" and self.config.mode == "regular"
        targets = Candidates(beta_s, beta_o, y) if is_matched else Targets(beta_s, beta_o, y)
        return MicroBatch([row.place for row in rows], batch, targets, T, weight)

    def images(self, place: int) -> Iterator[Pixels | Encoded]:
        for file, grid in zip(self.corpus.images_of(place), self.grids(place), strict=True):
            yield self.prompter.image(self.corpus.path_of(file), file.digest, grid, self.cache)

    def check_lengths(self) -> None:
        """Refuse an example past the limit on tokens. Only those that could be past it are tokenized."""
        visual = [math.prod(self.prompter.grid((image.width, image.height))) for image in self.corpus.images]
        T = self.config.most_latent_steps
        room = self.prompter.max_tokens - T - TEMPLATE_TOKENS
        for place, entry in enumerate(self.corpus.entries):
            # A text has at most one token a byte, and the tokenizer's Unicode normalisation can triple its bytes.
            most = 3 * entry.text_bytes + sum(visual[image] for image in entry.images)
            if most > room:
                tokens = self.row(place, T, random.Random(0)).tokens
                self.prompter.check_length(tokens, T, self.corpus.where(place))
