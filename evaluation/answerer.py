"""Putting many questions to a model. Their images are checked and their text is tokenized before the weights load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ask import Reply, replies_of
from backbones.prompt import Batch, Prompter, Tokens
from common.console import UserError, progress
from common.workers import prefetch
from corpus.examples import Example
from corpus.images import MAX_IMAGES, Grid, ImageFile, Inspected, Size, inspect_images
from model import ReGuLaR
from runs import SavedModel

TOKEN_BUDGET = 10_000  # a batch's, with padding


@dataclass
class Question:
    id: str | int
    where: str  # its file and line, for errors
    text: str
    answer: str
    images: list[Path]
    # The rest is for scoring its reply.
    options: dict[str, str] = field(default_factory=dict)  # by capital letter
    yes_no: bool = False
    part: str = ""  # HR-Bench's two files use the same ids
    unit: str = ""  # shared by questions that are not independent; by default, each has its own
    named_unit: str = ""  # its unit by the file's names alone, if shared photos have joined that with others since
    subsets: tuple[str, ...] = ()  # that get a figure each; the first is the task, for a mean over tasks
    groups: dict[str, str] = field(default_factory=dict)  # for each figure that needs a whole group right, its group
    example: Example | None = None  # for grounding
    full_size: int = 0  # the questions in its file, if its reader may have left some out
    checked: list[ImageFile] | None = None  # its images, if its reader has already decoded them

    def __post_init__(self) -> None:
        self.unit = self.unit or self.key

    @property
    def key(self) -> str:
        return f"{self.part}/{self.id}" if self.part else str(self.id)


class Prompt(NamedTuple):
    number: int  # its index in the list of questions
    question: Question
    tokens: Tokens
    files: list[ImageFile]

    @property
    def digests(self) -> list[str]:
        return [file.digest for file in self.files]

    @property
    def marks(self) -> set[str]:
        """What a question must not share with the donor of its steps: an image, the lack of one, or its unit."""
        return {*(self.digests or ["no image"]), f"unit {self.question.named_unit or self.question.unit}"}

    @property
    def sizes(self) -> list[Size]:
        return [file.size for file in self.files]

    @property
    def grids(self) -> Sequence[Grid]:
        return self.tokens.grids


def make_prompts(questions: Sequence[Question], prompter: Prompter, latent_steps: int) -> list[Prompt]:
    """A bad image or an overlong question is named here, before hours are spent."""
    for question in questions:
        if len(question.images) > MAX_IMAGES:
            raise UserError(f"{question.where}: {len(question.images)} images; the limit is {MAX_IMAGES}")
    inspected = check_images([question for question in questions if question.checked is None])
    prompts = []
    for number, question in enumerate(questions):
        files = question.checked or [inspected[path][0] for path in question.images]
        tokens = prompter.encode(question.text, prompter.grids([file.size for file in files]))
        prompter.check_length(tokens, latent_steps, question.where)
        prompts.append(Prompt(number, question, tokens, files))
    return prompts


def check_images(questions: Sequence[Question]) -> dict[Path, Inspected]:
    """Each image's file and thumbnail. A bad one is named by the first question that has it."""
    first_use: dict[Path, str] = {}
    for question in questions:
        for path in question.images:
            first_use.setdefault(path, question.where)
    files, results = {}, inspect_images(list(first_use))
    for path, result in zip(progress(first_use, "checking images"), results, strict=True):
        if isinstance(result, UserError):
            raise UserError(f"{first_use[path]}: {result}")
        files[path] = result
    return files


def make_batches(prompts: Sequence[Prompt], batch_size: int) -> list[list[Prompt]]:
    batches: list[list[Prompt]] = [[]]
    for prompt in prompts:
        longest = max(len(member.tokens.prompt) for member in [*batches[-1], prompt])
        if batches[-1] and len(batches[-1]) >= min(batch_size, TOKEN_BUDGET // longest):
            batches.append([])
        batches[-1].append(prompt)
    return batches if prompts else []


class Answerer:
    """A saved model and how to ask it. Its weights load only when a reply is needed."""

    def __init__(
        self, saved: SavedModel, batch_size: int, max_new_tokens: int, T: int | None = None, probe: bool = True
    ) -> None:
        self.probe = probe  # whether to load ReGFormer, which replies alone do not need
        self.saved, self.batch_size, self.max_new_tokens = saved, batch_size, max_new_tokens
        self.T = saved.config.latent_steps if T is None else T
        self.prompter = saved.prompter

    @cached_property
    def model(self) -> ReGuLaR:
        model = self.saved.load(self.T, self.probe).requires_grad_(False)
        model.backbone.cache_images(self.saved.machine.device)
        return model

    def as_tensors(self, batches: Sequence[Sequence[Prompt]]) -> Iterator[Batch]:
        """A worker process decodes the next batch's images while the model is busy with this one."""

        def prepare(i: int) -> Batch:
            return self.prompter.make_batch([p.tokens for p in batches[i]], [p.files for p in batches[i]])

        device = self.model.embed.weight.device  # the model loads first, so that the worker gets its cache of tokens
        workers = 1 if len(batches) > 1 else 0
        for batch in prefetch(prepare, range(len(batches)), workers, ignore_sigterm=False):
            yield batch.to(device)

    def replies(self, questions: Sequence[Question]) -> Iterator[Reply]:
        """In the questions' order. All are checked before the first is answered."""
        for batch in self.as_tensors(make_batches(make_prompts(questions, self.prompter, self.T), self.batch_size)):
            generation = self.model.generate(batch, self.max_new_tokens)
            yield from replies_of(generation, batch, self.prompter, self.max_new_tokens)
