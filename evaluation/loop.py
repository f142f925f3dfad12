"""Answering a list of questions under each condition, on one rank or many, with the replies saved as they come.

Shapes: Q questions, B those of a batch, T latent steps, n visual tokens, d the model's width.
"""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from ask import Reply, read_steps, replies_of
from backbones.prompt import Batch
from common.console import progress
from common.files import code_digest, drop_torn_line, lock, numbered, replacing
from common.machine import (
    TIMEOUT,
    Value,
    all_gather,
    is_first_rank,
    on_first_rank,
    open_message_groups,
    rank_count,
    this_rank,
)
from common.records import json_lines
from evaluation.answerer import Answerer, Prompt, make_batches
from evaluation.interventions import NEED_OWN_STEPS, Condition, Latents, find_donors, generate_with_steps
from evaluation.scores import Record, grounding, judge, key_of, triplets_found, truth_of
from model import ReGuLaR

ANSWERING_CODE = ["model.py", "regformer.py", "data.py", "variants.py", "runs.py", "ask.py", "eval.py"]
ANSWERING_CODE += ["backbones/*.py", "common/*.py", "corpus/*.py", "saving/*.py", "evaluation/*.py"]
Records = dict[str, Record]  # by the question's key


def join_ranks(device: torch.device) -> None:
    """Under torchrun or deepspeed, each rank has a GPU and all of the model. They exchange only replies and steps."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo", timeout=TIMEOUT)
        open_message_groups()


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
    def take(_: Sequence[Prompt], batch: Batch) -> tuple[Tensor, Tensor]:
        generation, steps = generate_with_steps(answerer.model, batch, max_new_tokens=0, T=latents.z.shape[1])
        return generation.z.cpu(), torch.cat(steps, dim=1).cpu()

    for some, (z, steps) in on_all_ranks(take, answerer, prompts, "taking latent steps"):
        latents.add(some, z, steps)


def answer_batch(
    answerer: Answerer, prompts: Sequence[Prompt], batch: Batch, conditions: Sequence[Condition], latents: Latents
) -> tuple[dict[Condition, Records], Tensor]:
    """The batch's records under each condition, and the longest run of its own steps that it took, (B, any, d)."""
    model, answers = answerer.model, {condition: Records() for condition in conditions}
    if len(conditions) > 1:
        batch = model.backbone.to_read_once(batch)
    own = torch.zeros(len(prompts), 0, model.backbone.width)
    for condition in sorted(conditions):
        if condition.intervene == "none":
            generation = model.generate(batch, answerer.max_new_tokens, condition.latent_steps)
            own = generation.z
        else:
            fed = torch.stack([latents.instead(prompt.number, condition) for prompt in prompts])
            generation, _ = generate_with_steps(model, batch, answerer.max_new_tokens, fed.shape[1], fed)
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
    """`grounding_swapped`, if this question's donor has taken its steps by now. If not, it waits for them."""
    if (donor := latents.donors[prompt.number]) not in latents.known:
        latents.keep_v(prompt.number, v)
        return {}
    steps = read_steps(answerer.model, [], latents.z[donor, : condition.latent_steps].to(v), v)
    truth = truth_of(prompt.question.example, prompt.sizes, prompt.grids)
    return {"grounding_swapped": grounding(steps.alpha.argmax(-1), truth)}


@torch.no_grad()
def visual_tokens(model: ReGuLaR, batch: Batch) -> Sequence[Tensor]:
    """Each question's v (n, d). Only under --visual-layer does that take a pass over the prompt."""
    if model.loop.decoder.visual_layer:
        end_to_end = model.generate(batch, max_new_tokens=0, T=0).v[batch.is_visual]
    else:
        end_to_end, _ = model.tower(batch.images)
    return end_to_end.split(batch.is_visual.sum(-1).tolist())


def add_late_donors(
    answerer: Answerer, prompts: Sequence[Prompt], done: Mapping[Condition, Records], latents: Latents
) -> None:
    """`grounding_swapped` for the questions that were answered before their donors.

    Those whose visual tokens were not kept get them from the model again.
    """

    def lacking(prompt: Prompt) -> list[Condition]:
        scored = (condition for condition in done if scores_grounding(answerer, prompt, condition))
        return [condition for condition in scored if "grounding_swapped" not in done[condition][prompt.question.key]]

    def score(prompt: Prompt, v: Tensor) -> dict[tuple[Condition, str], Record]:
        v = v.to(answerer.model.embed.weight.device)
        return {(c, prompt.question.key): with_donors_steps(answerer, prompt, v, c, latents) for c in lacking(prompt)}

    def score_batch(some: Sequence[Prompt], batch: Batch) -> list[dict[tuple[Condition, str], Record]]:
        return list(map(score, some, visual_tokens(answerer.model, batch)))

    def note(scores: Iterable[dict[tuple[Condition, str], Record]]) -> None:
        for figures in scores:
            for (condition, key), figure in figures.items():
                done[condition][key] |= figure

    for scores in all_gather([score(prompts[i], v) for i, v in latents.kept_v.items()]):
        note(scores)
    waiting = [prompt for prompt in prompts if latents.donors[prompt.number] is not None and lacking(prompt)]
    for _, scores in on_all_ranks(score_batch, answerer, waiting, "scoring grounding_swapped"):
        note(scores)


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
