"""A model's replies to a list of questions: in batches, on one process or many, and saved as they come."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock
from tqdm import tqdm

import predictions
import runs
from ask import Reply, ask, read_steps
from benchmarks import Question
from engine import from_all
from errors import UserError
from grounding import Truth, grounding, triplets_found, truth_of
from images import MAX_IMAGES, ImageFile, inspect_image, open_image
from interventions import Condition, Latents, find_donors
from model import ReGuLaR
from predictions import Record
from prompt import Picture

TOKEN_BUDGET = 10_000  # a batch's, with padding
KEPT_BYTES = 1e9  # of visual tokens, so that a second pass need not encode the images again
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def join_ranks() -> None:
    """Under torchrun or deepspeed: a GPU and a whole model for each process. They exchange only replies and steps."""
    if RANKS > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo", timeout=timedelta(hours=2))


class Answerer:
    """A checkpoint and its settings. The weights load only if some reply is not saved yet."""

    def __init__(self, name: str, batch_size: int, max_new_tokens: int) -> None:
        self.name, self.batch_size, self.max_new_tokens = name, batch_size, max_new_tokens
        self.run, self.prompter = runs.Run.read_finished(name), runs.load_prompter(name)

    @cached_property
    def model(self) -> ReGuLaR:
        return runs.load(self.name, probe=True)[0]

    @cached_property
    def digest(self) -> str:
        return runs.fingerprint(self.name)

    @cached_property
    def can_probe(self) -> bool:
        return bool(self.run and (self.run.folder / "regformer.safetensors").exists())


class Exam:
    """One list of questions, checked against an Answerer's limits."""

    def __init__(self, answerer: Answerer, questions: Sequence[Question], conditions: Sequence[Condition]) -> None:
        self.answerer, self.questions, self.conditions = answerer, questions, conditions
        self.T = max(condition.latent_steps for condition in conditions)
        self.files = inspect_images(questions)
        self.rows = [answerer.prompter.encode(q.text, self.sizes(i)) for i, q in enumerate(questions)]
        for question, row in zip(questions, self.rows, strict=True):
            answerer.prompter.check_length(row, self.T, question.where)
        self.kept: dict[str, Picture] = {}
        self.recent: dict[str, Picture] = {}

    def sizes(self, i: int) -> list[tuple[int, int]]:
        return [(file.width, file.height) for file in self.files[i]]

    def digests(self, i: int) -> list[str]:
        return [file.digest for file in self.files[i]]

    def grounds(self, i: int, condition: Condition) -> bool:
        example, (T, how) = self.questions[i].example, condition
        return bool(self.answerer.can_probe and example and example.targets and T and how == "none")

    def path(self, folder: Path, title: str, condition: Condition) -> Path:
        """The file's name holds a digest of all that decides a reply, so nothing else can take it for its own."""
        asked = [(q.key, q.text, q.answer, q.unit, q.example, self.digests(i)) for i, q in enumerate(self.questions)]
        settings = self.answerer.digest, self.answerer.max_new_tokens, runs.default_dtype(), condition, asked
        digest = hashlib.sha256(json.dumps(settings, default=vars).encode()).hexdigest()[:12]
        name = Path(os.path.abspath(self.answerer.name)).name
        return folder / f"{name}-{title}-T{condition.latent_steps}-{condition.intervene}-{digest}.jsonl"

    def rounds(self, chosen: Sequence[int], doing: str) -> Iterator[list[int]]:
        """This rank's batches, an empty one last if another rank has one more. Like images come together."""
        batches: list[list[int]] = [[]]
        for i in sorted(chosen, key=self.digests):
            longest = max(len(self.rows[j].prompt) for j in [*batches[-1], i])
            if batches[-1] and len(batches[-1]) >= min(self.answerer.batch_size, TOKEN_BUDGET // longest):
                batches.append([])
            batches[-1].append(i)
        done = len(self.questions) - len(chosen)
        with tqdm(None, doing, len(self.questions), False, initial=done, disable=RANK > 0 or None) as bar:
            for first in range(0, len(batches), RANKS):
                yield batches[first + RANK] if first + RANK < len(batches) else []
                bar.update(sum(map(len, batches[first : first + RANKS])))

    def pictures(self, batch: Sequence[int]) -> list[list[Picture]]:
        known, paths = self.kept | self.recent, {f.digest: Path(f.name) for i in batch for f in self.files[i]}
        raw = {d: self.answerer.prompter.picture(open_image(path)) for d, path in paths.items() if d not in known}
        known |= self.answerer.model.tower.to_keep(raw)
        self.recent = {d: known[d] for d in paths}
        if sum(picture.values.nbytes for picture in self.kept.values()) < KEPT_BYTES:
            self.kept |= self.recent
        return [[known[d] for d in self.digests(i)] for i in batch]

    def ask(self, batch: Sequence[int], T: int, new_tokens: int, fed: torch.Tensor | None = None) -> list[Reply]:
        if not batch:
            return []
        model = self.answerer.model
        model.T = T
        return ask(model, self.answerer.prompter, [self.rows[i] for i in batch], self.pictures(batch), new_tokens, fed)

    def latents(self) -> Latents:
        """Take every question's steps, if any condition needs more of them than a question's own as they come."""
        everyone = range(len(self.questions))
        marks = [{*(self.digests(i) or ["no image"]), f"unit {self.questions[i].unit}"} for i in everyone]
        z = torch.zeros(len(everyone), self.T, self.answerer.model.backbone.width)
        if any(
            c.intervene in ("mean", "noise", "swap") or any(self.grounds(i, c) for i in everyone)
            for c in self.conditions
        ):
            for batch in self.rounds(everyone, "taking latent steps"):
                mine = [(i, r.z.cpu().clone()) for i, r in zip(batch, self.ask(batch, self.T, 0), strict=True)]
                for i, steps in (pair for part in from_all(mine) for pair in part):
                    z[i] = steps
        return Latents(z, find_donors(marks))

    def answer(self, batch: Sequence[int], condition: Condition, latents: Latents) -> Iterator[tuple[str, Record]]:
        own = condition.intervene == "none" or not batch
        fed = None if own else torch.stack([latents.instead(i, condition) for i in batch])
        replies = self.ask(batch, condition.latent_steps, self.answerer.max_new_tokens, fed)
        for i, reply in zip(batch, replies, strict=True):
            record = predictions.judge(self.questions[i], reply.text) | {"cut_short": reply.cut_short}
            yield self.questions[i].key, record | (self.probe(i, reply, latents) if self.grounds(i, condition) else {})

    def truth(self, i: int) -> Truth:
        example, sizes = self.questions[i].example, self.sizes(i)
        assert example
        return truth_of(example, sizes, [self.answerer.prompter.grid(size) for size in sizes])

    def probe(self, i: int, reply: Reply, latents: Latents) -> Record:
        model, truth, donor = self.answerer.model, self.truth(i), latents.donors[i]
        assert self.answerer.run
        steps = read_steps(model, self.answerer.run.relations, reply.z, reply.v)
        peaks = steps.alpha.argmax(-1)
        found = triplets_found(peaks, steps.relations, truth)
        record = {"grounding": grounding(peaks, truth), "triplets_found": found}
        if donor is not None:
            swapped = read_steps(
                model, self.answerer.run.relations, latents.z[donor, : len(reply.z)].to(reply.z), reply.v
            )
            record["grounding_swapped"] = grounding(swapped.alpha.argmax(-1), truth)
        return record

    def sit(self, folder: Path, title: str) -> dict[Condition, tuple[Path, dict[str, Record]]]:
        """For each condition, its file and a record for every question. Only the first rank touches the files."""
        paths = {c: self.path(folder, title, c) for c in self.conditions} if RANK == 0 else {}
        with ExitStack() as locks:
            for path in sorted(paths.values()):  # the same command, started twice, waits and then has nothing to do
                locks.enter_context(FileLock(folder / f".{path.stem}.lock"))
            done = from_all({c: predictions.resume(path) for c, path in paths.items()})[0]
            left = [i for i, q in enumerate(self.questions) if any(q.key not in done[c] for c in self.conditions)]
            if RANK == 0 and len(left) < len(self.questions):
                print(f"{len(self.questions) - len(left):,} questions were already answered", file=sys.stderr)
            if left:
                latents = self.latents()
                for batch in self.rounds(left, f"answering {title}"):
                    for c in self.conditions:
                        mine = dict(self.answer([i for i in batch if self.questions[i].key not in done[c]], c, latents))
                        for records in from_all(mine):
                            done[c] |= records
                            if RANK == 0:
                                predictions.append(paths[c], records.values())
                for c, path in paths.items():  # in the questions' order, however they were batched
                    predictions.rewrite(path, (done[c][q.key] for q in self.questions))
        self.kept = self.recent = {}
        return {c: (path, done[c]) for c, path in paths.items()}


def inspect_images(questions: Sequence[Question]) -> list[list[ImageFile]]:
    """Decode every image now, so that a bad one is named before hours are spent."""
    owners = {path: question for question in reversed(questions) for path in question.images}
    paths = list(dict.fromkeys(path for question in questions for path in question.images))

    def inspect(path: Path) -> ImageFile:
        try:
            return inspect_image(path, str(path))
        except UserError as error:
            raise UserError(f"{owners[path].where}: {error}") from None

    for question in questions:
        if len(question.images) > MAX_IMAGES:
            raise UserError(f"{question.where}: {len(question.images)} images; the limit is {MAX_IMAGES}")
    with ThreadPoolExecutor(4) as pool:
        found = tqdm(pool.map(inspect, paths), "checking images", len(paths), False, disable=RANK > 0 or None)
        files = dict(zip(paths, found, strict=True))
    return [[files[path] for path in question.images] for question in questions]
