"""Answering a list of questions under each condition, on one rank or many, with the replies saved as they come.

Shapes: Q questions, B those of a batch, T latent steps, n visual tokens, d the model's width.
"""

import hashlib
import itertools
import json
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from ask import Reply, read_steps, replies_of
from backbones.prompt import Batch
from common.console import UserError, progress
from common.files import code_digest, drop_torn_line, lock, numbered, replacing
from common.machine import TIMEOUT, Value, all_gather, is_first_rank, on_first_rank, rank_count, this_rank
from common.records import json_lines
from evaluation.answerer import Answerer, Prompt, make_batches
from evaluation.scores import Record, grounding, judge, key_of, triplets_found, truth_of
from model import Generation, ReGuLaR

# Are the latent steps used at all? Feed the model other ones, and see whether its answers change.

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
    """For each question, a random other that shares none of its marks. It gets that one's steps under `swap`."""
    on_every_question = set.intersection(*marks)

    def donor(i: int) -> int | None:
        rng, Q = random.Random(i), len(marks)
        candidates = itertools.chain(rng.sample(range(Q), min(16, Q)), shuffled(Q, rng))
        return next((j for j in candidates if not marks[i] & marks[j]), None)

    return [None if on_every_question else donor(i) for i in range(len(marks))]


def shuffled(n: int, rng: random.Random) -> Iterator[int]:
    """The numbers below n by Fisher and Yates's shuffle, drawn one at a time, since the first few are mostly enough."""
    moved: dict[int, int] = {}
    for last in reversed(range(n)):
        i = rng.randrange(last + 1)
        yield moved.get(i, i)
        moved[i] = moved.get(last, last)


class Latents:
    """The questions' own steps. z_t does not depend on how many steps follow, so the largest T serves every other."""

    def __init__(self, z: Tensor, donors: Sequence[int | None]) -> None:
        self.z, self.donors = z, donors  # (Q, T, d), (Q,)
        self.known: set[int] = set()  # the questions whose rows of z have been filled in

    def add(self, prompts: Sequence[Prompt], z: Tensor) -> None:
        numbers = [prompt.number for prompt in prompts]
        self.z[numbers, : z.shape[1]] = z.to(self.z)
        self.known.update(numbers)

    @cached_property
    def mean(self) -> Tensor:
        return self.z.float().mean(0)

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


class PromptPass:
    """The model's pass over a batch of prompts, from which it answers under each condition."""

    @torch.no_grad()
    def __init__(self, model: ReGuLaR, batch: Batch) -> None:
        self.model, self.batch = model, batch
        prompt, self.marker, self.past = model.inputs(batch, batch.reply)
        self.h, self.v = model.loop.decoder.read_prompt(prompt, self.past)

    @torch.no_grad()
    def generate(self, T: int, max_new_tokens: int, fed: Tensor | None = None) -> Generation:
        """As ReGuLaR.generate. If steps (B, any number, d) are fed, the model reads them instead of taking its own."""
        loop, past = self.model.loop, self.past.branch()
        if fed is None:
            z, states = loop.take_steps(self.h, self.marker, past, T)
        else:
            z = fed.to(self.h)
            inputs = [loop.feedback.as_input(z[:, t, None]) for t in range(z.shape[1])]
            states = loop.decoder(torch.cat([*inputs, self.marker], dim=1), past)
        tokens = self.model.backbone.decode_greedily(states, past, self.batch.end_of_turn, max_new_tokens)
        return Generation(tokens, z, self.v)


@torch.no_grad()
def visual_tokens(model: ReGuLaR, batch: Batch) -> Sequence[Tensor]:
    """Each question's v (n, d). Only under --visual-layer does that take a pass over the prompt."""
    if model.loop.decoder.visual_layer:
        end_to_end = PromptPass(model, batch).v[batch.is_visual]
    else:
        end_to_end, _ = model.tower(batch.images)
    return end_to_end.split(batch.is_visual.sum(-1).tolist())


# The loop

ANSWERING_CODE = ["model.py", "regformer.py", "data.py", "runs.py", "ask.py", "eval.py"]
ANSWERING_CODE += ["backbones/*.py", "common/*.py", "saving/*.py", "evaluation/*.py"]
Records = dict[str, Record]  # by the question's key


def join_ranks(device: torch.device) -> None:
    """Under torchrun or deepspeed, each rank has a GPU and all of the model. They exchange only replies and steps."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo", timeout=TIMEOUT)


def answer_all(
    answerer: Answerer, asked: Mapping[str, Sequence[Prompt]], conditions: Sequence[Condition], folder: Path
) -> dict[tuple[str, Condition], tuple[Path, Records]]:
    """For each benchmark and condition, its file and a record for every question. Only rank 0 has files.

    Replies are kept in files named *.unfinished until the last benchmark is done. Only those are ever taken up again.
    """
    cases = [(title, condition) for title in asked for condition in conditions] if is_first_rank() else []
    paths = {(title, c): folder / file_name(answerer, asked[title], title, c) for title, c in cases}
    unfinished = {case: path.with_suffix(".unfinished") for case, path in paths.items()}
    results = {}
    with ExitStack() as locks:
        for path in sorted(paths.values()):  # the same command, started twice, takes turns
            lock(folder / f".{path.stem}.lock", locks, wait=True)
        for title, prompts in asked.items():
            saved = {condition: path for (name, condition), path in unfinished.items() if name == title}
            done = answer_benchmark(answerer, prompts, conditions, saved, title)
            for condition in saved:
                in_order = (done[condition][prompt.question.key] for prompt in prompts)
                results[title, condition] = finish_file(paths[title, condition], in_order), done[condition]
        for path in unfinished.values():
            path.unlink()
    return results


def answer_benchmark(
    answerer: Answerer,
    prompts: Sequence[Prompt],
    conditions: Sequence[Condition],
    saved: Mapping[Condition, Path],
    title: str,
) -> dict[Condition, Records]:
    """The model reads each prompt once, unless an intervention needs all the questions' steps before any answer."""
    done = on_first_rank(lambda: {condition: resume_file(path) for condition, path in saved.items()})
    answered = [prompt for prompt in prompts if all(prompt.question.key in done[c] for c in conditions)]
    left = [prompt for prompt in prompts if any(prompt.question.key not in done[c] for c in conditions)]
    if is_first_rank() and answered:
        print(f"{len(answered):,} questions were answered before an interruption", file=sys.stderr)

    T = max(condition.latent_steps for condition in conditions)
    intervenes = any(condition.intervene in NEED_OWN_STEPS for condition in conditions)
    grounded = any(scores_grounding(answerer, prompt, c) for prompt in prompts for c in conditions)
    donors = find_donors([prompt.marks for prompt in prompts]) if intervenes or grounded else []
    latents = Latents(torch.zeros(len(prompts), T, answerer.model.backbone.width), donors)
    if intervenes or grounded:  # steps are not saved, so those from before an interruption are taken again
        take_steps(answerer, prompts if intervenes else answered, latents)

    def answer(some: Sequence[Prompt], batch: Batch) -> tuple[dict[Condition, Records], Tensor]:
        return answer_batch(answerer, some, batch, conditions, latents)

    for some, (answers, z) in on_all_ranks(answer, answerer, left, f"answering {title}"):
        if not intervenes:
            latents.add(some, z)
        for condition, records in answers.items():
            new = {key: record for key, record in records.items() if key not in done[condition]}
            done[condition] |= new
            if is_first_rank():
                append_file(saved[condition], new.values())
    if grounded:
        add_late_donors(answerer, prompts, done, latents)
    return done


def file_name(answerer: Answerer, prompts: Sequence[Prompt], title: str, condition: Condition) -> str:
    """It holds a digest of all that decides a reply, so that no other evaluation takes the file for its own."""
    asked = [
        (q.key, q.text, q.answer, q.unit, q.named_unit, q.example, p.digests) for p in prompts for q in [p.question]
    ]
    code = code_digest(*ANSWERING_CODE), torch.__version__, transformers.__version__
    limits = answerer.max_new_tokens, answerer.saved.visual_token_limits
    settings = code, answerer.saved.fingerprint, limits, answerer.saved.machine.dtype, condition, asked
    digest = hashlib.sha256(json.dumps(settings, default=vars).encode()).hexdigest()[:12]
    model = Path(os.path.abspath(answerer.saved.name)).name
    return f"{model}-{title}-T{condition.latent_steps}-{condition.intervene}-{digest}.jsonl"


def on_all_ranks(
    job: Callable[[Sequence[Prompt], Batch], Value], answerer: Answerer, prompts: Sequence[Prompt], doing: str
) -> Iterator[tuple[Sequence[Prompt], Value]]:
    """The ranks share out the batches, and every rank gets each batch's prompts and the job's result for them."""
    by_image = sorted(prompts, key=lambda prompt: prompt.digests)  # so that each image is encoded once
    batches = make_batches(by_image, answerer.batch_size)
    mine = batches[this_rank() :: rank_count()]
    results = map(job, mine, answerer.as_tensors(mine))
    with progress(None, doing, total=len(prompts)) as bar:
        for first in range(0, len(batches), rank_count()):
            everyones = all_gather(list(itertools.islice(results, 1)))  # in the last round, some ranks have none
            for some, result in zip(batches[first : first + rank_count()], itertools.chain(*everyones), strict=True):
                yield some, result
                bar.update(len(some))


def take_steps(answerer: Answerer, prompts: Sequence[Prompt], latents: Latents) -> None:
    def steps(_: Sequence[Prompt], batch: Batch) -> Tensor:
        return PromptPass(answerer.model, batch).generate(latents.z.shape[1], max_new_tokens=0).z.cpu()

    for some, z in on_all_ranks(steps, answerer, prompts, "taking latent steps"):
        latents.add(some, z)


def answer_batch(
    answerer: Answerer, prompts: Sequence[Prompt], batch: Batch, conditions: Sequence[Condition], latents: Latents
) -> tuple[dict[Condition, Records], Tensor]:
    """The batch's records under each condition, and the longest run of its own steps that it took, (B, any, d)."""
    read, answers = PromptPass(answerer.model, batch), {condition: Records() for condition in conditions}
    own = read.h[:, :0]
    for condition in sorted(conditions):
        fed = None
        if condition.intervene != "none":
            fed = torch.stack([latents.instead(prompt.number, condition) for prompt in prompts])
        generation = read.generate(condition.latent_steps, answerer.max_new_tokens, fed)
        if fed is None:
            own = generation.z
        replies = replies_of(generation, batch, answerer.prompter, answerer.max_new_tokens)
        for prompt, reply in zip(prompts, replies, strict=True):
            record = judge(prompt.question, reply.text) | {"cut_short": reply.cut_short, "visual_tokens": len(reply.v)}
            if scores_grounding(answerer, prompt, condition):
                record |= grounding_of(answerer, prompt, reply)
                record |= with_donors_steps(answerer, prompt, reply.v, condition, latents)
            answers[condition][prompt.question.key] = record
    return answers, own.cpu()


# Grounding


def can_probe(answerer: Answerer, condition: Condition) -> bool:
    return bool(answerer.saved.relations and condition.latent_steps) and condition.intervene == "none"


def scores_grounding(answerer: Answerer, prompt: Prompt, condition: Condition) -> bool:
    example = prompt.question.example
    return bool(example and example.targets) and can_probe(answerer, condition)


def grounding_of(answerer: Answerer, prompt: Prompt, reply: Reply) -> Record:
    steps = read_steps(answerer.model, answerer.saved.relation_names, reply.z, reply.v)
    peaks, truth = steps.alpha.argmax(-1), truth_of(prompt.question.example, prompt.sizes, prompt.grids)
    record = {"grounding": grounding(peaks, truth), "grounding_exchanged": grounding(peaks[::-1], truth)}
    if steps.relations:
        record["triplets_found"] = triplets_found(peaks, steps.relations, truth)
    return record


def with_donors_steps(answerer: Answerer, prompt: Prompt, v: Tensor, condition: Condition, latents: Latents) -> Record:
    """`grounding_swapped`, if this question's donor has taken its steps by now."""
    if (donor := latents.donors[prompt.number]) not in latents.known:
        return {}
    steps = read_steps(answerer.model, [], latents.z[donor, : condition.latent_steps].to(v), v)
    truth = truth_of(prompt.question.example, prompt.sizes, prompt.grids)
    return {"grounding_swapped": grounding(steps.alpha.argmax(-1), truth)}


def add_late_donors(
    answerer: Answerer, prompts: Sequence[Prompt], done: Mapping[Condition, Records], latents: Latents
) -> None:
    """`grounding_swapped` for the questions that were answered before their donors.

    Their visual tokens could fill the memory, so they were not kept, and come from the tower's cache again.
    """

    def lacking(prompt: Prompt) -> list[Condition]:
        scored = (condition for condition in done if scores_grounding(answerer, prompt, condition))
        return [condition for condition in scored if "grounding_swapped" not in done[condition][prompt.question.key]]

    def score(some: Sequence[Prompt], batch: Batch) -> list[dict[Condition, Record]]:
        pairs = zip(some, visual_tokens(answerer.model, batch), strict=True)
        return [{c: with_donors_steps(answerer, prompt, v, c, latents) for c in lacking(prompt)} for prompt, v in pairs]

    waiting = [prompt for prompt in prompts if latents.donors[prompt.number] is not None and lacking(prompt)]
    for some, scores in on_all_ranks(score, answerer, waiting, "scoring grounding_swapped"):
        for prompt, by_condition in zip(some, scores, strict=True):
            for condition, figure in by_condition.items():
                done[condition][prompt.question.key] |= figure


# The files of replies, with one JSON object a line


def resume_file(path: Path) -> dict[str, Record]:
    """What an earlier run left in this file."""
    drop_torn_line(path)
    return {key_of(row): dict(row) for row in json_lines(path)}


def append_file(path: Path, records: Iterable[Record]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def finish_file(path: Path, records: Iterable[Record]) -> Path:
    """Write a complete file, and return where. One of that name that differs is the user's, and is left alone."""
    text = "".join(json.dumps(record) + "\n" for record in records)
    free = next(p for p in numbered(path, path.suffix) if not p.exists() or p.read_bytes() == text.encode())
    with replacing(free) as file:
        file.write(text)
    return free
