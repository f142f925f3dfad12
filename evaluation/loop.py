"""Answering a list of questions on one rank or many, with the replies saved as they come."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from filelock import FileLock

from common import ranks
from common.files import code_digest
from common.progress import progress
from evaluation import predictions
from evaluation.answering import Answerer
from evaluation.interventions import NEED_OWN_STEPS, Condition, Latents, find_donors
from evaluation.predictions import Record
from evaluation.prompts import Prompt, make_batches

ANSWERING_CODE = ("*.py", "backbones/*.py", "common/*.py", "evaluation/*.py", "variants/*.py")
Records = dict[str, Record]  # by the question's key


def join_ranks(device: torch.device) -> None:
    """Under torchrun or deepspeed, each rank has a GPU and all of the model. They exchange only replies and steps."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo", timeout=ranks.TIMEOUT)


def answer_all(
    answerer: Answerer, asked: Mapping[str, Sequence[Prompt]], conditions: Sequence[Condition], folder: Path
) -> dict[tuple[str, Condition], tuple[Path, Records]]:
    """For each benchmark and condition, its file and a record for every question. Only rank 0 has files.

    Replies are kept in files named *.unfinished until the last benchmark is done. Only those are ever taken up again.
    """
    cases = [(title, condition) for title in asked for condition in conditions] if ranks.is_first() else []
    paths = {(title, c): folder / file_name(answerer, asked[title], title, c) for title, c in cases}
    unfinished = {case: path.with_suffix(".unfinished") for case, path in paths.items()}
    results = {}
    with ExitStack() as locks:
        for path in sorted(paths.values()):  # the same command, started twice, takes turns
            locks.enter_context(FileLock(folder / f".{path.stem}.lock"))
        for title, prompts in asked.items():
            saved = {condition: path for (name, condition), path in unfinished.items() if name == title}
            done = answer_benchmark(answerer, prompts, conditions, saved, title)
            for condition in saved:
                in_order = (done[condition][prompt.question.key] for prompt in prompts)
                results[title, condition] = predictions.finish(paths[title, condition], in_order), done[condition]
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
    done = ranks.on_first(lambda: {condition: predictions.resume(path) for condition, path in saved.items()})
    left = [prompt for prompt in prompts if any(prompt.question.key not in done[c] for c in conditions)]
    if ranks.is_first() and len(left) < len(prompts):
        print(f"{len(prompts) - len(left):,} questions were answered before an interruption", file=sys.stderr)
    if left:
        latents = take_steps(answerer, prompts, conditions)
        for batch in my_batches(left, answerer.batch_size, f"answering {title}"):
            for part in ranks.gather(answer_batch(answerer, batch, done, latents)):
                for condition, records in part.items():
                    done[condition] |= records
                    if ranks.is_first():
                        predictions.append(saved[condition], records.values())
    return done


def file_name(answerer: Answerer, prompts: Sequence[Prompt], title: str, condition: Condition) -> str:
    """It holds a digest of all that decides a reply, so that no other evaluation takes the file for its own."""
    asked = [(q.key, q.text, q.answer, q.unit, q.example, digests) for _, q, _, digests, *_ in prompts]
    code = code_digest(*ANSWERING_CODE), torch.__version__, transformers.__version__
    settings = code, answerer.fingerprint, answerer.max_new_tokens, answerer.saved.machine.dtype, condition, asked
    digest = hashlib.sha256(json.dumps(settings, default=vars).encode()).hexdigest()[:12]
    model = Path(os.path.abspath(answerer.saved.name)).name
    return f"{model}-{title}-T{condition.latent_steps}-{condition.intervene}-{digest}.jsonl"


def my_batches(prompts: Sequence[Prompt], batch_size: int, doing: str) -> Iterator[list[Prompt]]:
    """This rank's batches. All ranks get equally many, so the last may be empty."""
    by_image = sorted(prompts, key=lambda prompt: prompt.digests)  # so that each image is encoded once
    batches = make_batches(by_image, batch_size)
    with progress(None, doing, total=len(prompts)) as bar:
        for first in range(0, len(batches), ranks.count()):
            everyones = batches[first : first + ranks.count()]
            yield everyones[ranks.rank()] if ranks.rank() < len(everyones) else []
            bar.update(sum(map(len, everyones)))


def take_steps(answerer: Answerer, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> Latents:
    """A first pass for every question's latent steps, if an intervention or `grounding_swapped` will need them."""
    T = max(condition.latent_steps for condition in conditions)
    z = torch.zeros(len(prompts), T, answerer.model.backbone.width)
    intervenes = any(condition.intervene in NEED_OWN_STEPS for condition in conditions)
    if intervenes or any(answerer.scores_grounding(prompt, c) for prompt in prompts for c in conditions):
        for batch in my_batches(prompts, answerer.batch_size, "taking latent steps"):
            mine = answerer.read(batch).generate(T, max_new_tokens=0).z.cpu() if batch else z[:0]
            for numbers, steps in ranks.gather(([prompt.number for prompt in batch], mine)):
                z[numbers] = steps.to(z)
    marks = [{*(prompt.digests or ["no image"]), f"unit {prompt.question.unit}"} for prompt in prompts]
    return Latents(z, find_donors(marks))


def answer_batch(
    answerer: Answerer, batch: Sequence[Prompt], done: dict[Condition, Records], latents: Latents
) -> dict[Condition, Records]:
    """The records that `done` still lacks for this batch."""
    if not batch:
        return {}
    read, new = answerer.read(batch), {}
    for condition, saved in done.items():
        if any(prompt.question.key not in saved for prompt in batch):
            records = answerer.answer(batch, read, condition, latents)
            new[condition] = {key: record for key, record in records.items() if key not in saved}
    return new
