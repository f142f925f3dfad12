"""A model's replies to a batch of prompts. It reads them once, and answers from there under each condition.

Shapes: B questions, T latent steps, d the model's width.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from ask import Reply, read_steps, replies_of
from backbones.batch import Batch, make_batch
from evaluation.grounding import grounding, triplets_found
from evaluation.interventions import Condition, Latents
from evaluation.predictions import Record, judge
from evaluation.prompts import Prompt, make_batches
from model import Generation, ReGuLaR
from runs import SavedModel


class PromptPass:
    """The model's pass over a batch of prompts, from which it can go on any number of times."""

    @torch.no_grad()
    def __init__(self, model: ReGuLaR, batch: Batch) -> None:
        self.model, self.batch = model, batch
        prompt, self.marker, self.past = model.inputs(batch, batch.reply)
        self.h = model.loop.decoder.read_prompt(prompt, self.past)

    @torch.no_grad()
    def generate(self, T: int, max_new_tokens: int, z: Tensor | None = None) -> Generation:
        """As ReGuLaR.generate. Given z (B, any number, d), the model reads those in place of its own T steps."""
        past = self.past.branch()
        if z is None:
            z, states = self.model.loop.after_prompt(self.h, self.marker, past, T)
        else:
            fed = torch.cat([z.to(self.marker), self.marker], dim=1)
            _, states = self.model.loop.after_prompt(self.h, fed, past, 0)
        return Generation(self.model.decode_greedily(states, past, self.batch.end_of_turn, max_new_tokens), z, past.v)


class Answerer:
    """A saved model and how to ask it. Its weights load only when a reply is needed."""

    def __init__(
        self, saved: SavedModel, batch_size: int, max_new_tokens: int, T: int | None = None, probe: bool = True
    ) -> None:
        self.probe = probe  # whether to load ReGFormer, which replies alone do not need
        self.saved, self.batch_size, self.max_new_tokens = saved, batch_size, max_new_tokens
        self.T = saved.config.latent_steps if T is None else T
        self.prompter = saved.prompter()

    @cached_property
    def model(self) -> ReGuLaR:
        model = self.saved.load(self.T, self.probe)
        model.tower.open_cache(self.prompter.preprocessing())
        return model

    @cached_property
    def fingerprint(self) -> str:
        return self.saved.fingerprint()

    def read(self, prompts: Sequence[Prompt]) -> PromptPass:
        cache, image = self.model.tower.cache, lru_cache(None)(self.prompter.image)  # a batch may show an image twice
        files = (file for p in prompts for file in zip(p.question.images, p.digests, p.grids, strict=True))
        images = [image(path, digest, grid, cache) for path, digest, grid in files]
        batch = make_batch([prompt.tokens for prompt in prompts], images, self.prompter)
        return PromptPass(self.model, batch.to(self.model.embed.weight.device))

    def replies(self, prompts: Sequence[Prompt]) -> Iterator[Reply]:
        """In the prompts' order, with the model's own steps."""
        for batch in make_batches(prompts, self.batch_size):
            read = self.read(batch)
            generation = read.generate(self.T, self.max_new_tokens)
            yield from replies_of(generation, read.batch, self.prompter, self.max_new_tokens)

    def answer(
        self, prompts: Sequence[Prompt], read: PromptPass, condition: Condition, latents: Latents
    ) -> dict[str, Record]:
        """Each question's line of the predictions file, by its key."""
        fed = None
        if condition.intervene != "none":
            fed = torch.stack([latents.instead(prompt.number, condition) for prompt in prompts])
        generation = read.generate(condition.latent_steps, self.max_new_tokens, fed)
        replies, records = replies_of(generation, read.batch, self.prompter, self.max_new_tokens), {}
        for prompt, reply in zip(prompts, replies, strict=True):
            record = judge(prompt.question, reply.text) | {"cut_short": reply.cut_short}
            if self.scores_grounding(prompt, condition):
                record |= self.grounding_of(prompt, reply, latents)
            records[prompt.question.key] = record
        return records

    def can_probe(self, condition: Condition) -> bool:
        return bool(self.saved.relations and condition.latent_steps) and condition.intervene == "none"

    def scores_grounding(self, prompt: Prompt, condition: Condition) -> bool:
        example = prompt.question.example
        return bool(example and example.targets) and self.can_probe(condition)

    def grounding_of(self, prompt: Prompt, reply: Reply, latents: Latents) -> Record:
        truth, donor = prompt.truth(), latents.donors[prompt.number]
        steps = read_steps(self.model, self.saved.relation_names, reply.z, reply.v)
        peaks = steps.alpha.argmax(-1)
        record = {"grounding": grounding(peaks, truth), "grounding_exchanged": grounding(peaks[::-1], truth)}
        if steps.relations:
            record["triplets_found"] = triplets_found(peaks, steps.relations, truth)
        if donor is not None:
            z = latents.z[donor, : len(reply.z)].to(reply.z)
            swapped = read_steps(self.model, self.saved.relation_names, z, reply.v)
            record["grounding_swapped"] = grounding(swapped.alpha.argmax(-1), truth)
        return record
