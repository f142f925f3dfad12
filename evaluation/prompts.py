"""Questions made ready for a model: their images checked, their text tokenized, and put into batches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from backbones.prompt import Prompter, Tokens
from common.errors import UserError
from common.images import MAX_IMAGES, ImageFile, describe_image, open_image
from common.progress import progress
from data import Grid, Size
from evaluation.benchmarks import Question
from evaluation.grounding import Truth, truth_of

TOKEN_BUDGET = 10_000  # a batch's, with padding


class Prompt(NamedTuple):
    number: int  # its place in the list of questions
    question: Question
    tokens: Tokens
    digests: list[str]  # of each image, as are the next two
    sizes: list[Size]
    grids: list[Grid]

    def truth(self) -> Truth:
        assert self.question.example
        return truth_of(self.question.example, self.sizes, self.grids)


def make_prompts(questions: Sequence[Question], prompter: Prompter, latent_steps: int) -> list[Prompt]:
    """A bad image or an overlong question is named here, before hours are spent."""
    for question in questions:
        if len(question.images) > MAX_IMAGES:
            raise UserError(f"{question.where}: {len(question.images)} images; the limit is {MAX_IMAGES}")
    inspected = inspect_images([question for question in questions if question.checked is None])
    prompts = []
    for number, question in enumerate(questions):
        files = question.checked or [inspected[path] for path in question.images]
        sizes = [(file.width, file.height) for file in files]
        grids = prompter.grids(sizes)
        tokens = prompter.encode(question.text, grids)
        prompter.check_length(tokens, latent_steps, question.where)
        prompts.append(Prompt(number, question, tokens, [file.digest for file in files], sizes, grids))
    return prompts


def inspect_images(questions: Sequence[Question]) -> dict[Path, ImageFile]:
    first_use: dict[Path, str] = {}
    for question in questions:
        for path in question.images:
            first_use.setdefault(path, question.where)

    def inspect(path: Path) -> ImageFile:
        try:
            return describe_image(open_image(path), path, str(path))
        except UserError as error:
            raise UserError(f"{first_use[path]}: {error}") from None

    with ThreadPoolExecutor(4) as pool:
        files = progress(pool.map(inspect, first_use), "checking images", total=len(first_use))
        return dict(zip(first_use, files, strict=True))


def make_batches(prompts: Sequence[Prompt], batch_size: int) -> list[list[Prompt]]:
    batches: list[list[Prompt]] = [[]]
    for prompt in prompts:
        longest = max(len(member.tokens.prompt) for member in [*batches[-1], prompt])
        if batches[-1] and len(batches[-1]) >= min(batch_size, TOKEN_BUDGET // longest):
            batches.append([])
        batches[-1].append(prompt)
    return batches
