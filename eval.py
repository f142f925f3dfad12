"""Score a run or a stock model on a file of examples, in percent.

accuracy            the answer matches, apart from case, articles and punctuation
grounding           a step's subject (or object) attention peaks in that role's box of one of the example's targets
grounding_swapped   the same, when ReGFormer is given the latents of an example with other images
grounding_fixed     the same, for always pointing at the one best place
triplet_recall      the share of targets that some step gets whole: both boxes and the relation
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

import runs
from ask import Reply, add_flags, ask, read_steps, whole_number
from corpus import Corpus
from data import box_tokens
from errors import UserError, run_command
from example import Example
from images import open_image
from metrics import Truth, fixed_grounding, grounding, percent, same_answer, triplets_found
from model import ReGuLaR
from prompt import Picture, Prompter, Tokens

TOKEN_BUDGET = 10_000  # a batch's, with padding


class Answered(NamedTuple):
    example: Example
    sizes: list[tuple[int, int]]
    pictures: list[Picture]
    digests: set[str]  # of its images
    reply: Reply


def batches(corpus: Corpus, rows: Sequence[Tokens], size: int) -> Iterator[list[int]]:
    """Examples on the same images come together, so that a batch encodes those images once."""
    batch: list[int] = []
    for i in sorted(range(len(corpus)), key=lambda i: corpus.entries[i].images):
        if batch and (
            len(batch) == size or max(len(rows[j].prompt) for j in [*batch, i]) * (len(batch) + 1) > TOKEN_BUDGET
        ):
            yield batch
            batch = []
        batch.append(i)
    yield batch


def answer_all(
    model: ReGuLaR, prompter: Prompter, corpus: Corpus, size: int, max_new_tokens: int
) -> Iterator[Answered]:
    rows = [prompter.encode(corpus[i].question, corpus.sizes(i)) for i in range(len(corpus))]
    for i, row in enumerate(rows):
        prompter.check_length(row, model.T, corpus.where(i))
    for batch in batches(corpus, rows, size):
        files = [corpus.images_of(i) for i in batch]
        opened = {file: prompter.picture(open_image(corpus.path_of(file))) for file in set().union(*files)}
        pictures = [[opened[file] for file in row] for row in files]
        for b, reply in enumerate(ask(model, prompter, [rows[i] for i in batch], pictures, max_new_tokens)):
            yield Answered(corpus[batch[b]], corpus.sizes(batch[b]), pictures[b], {f.digest for f in files[b]}, reply)


def score(model: ReGuLaR, relations: Sequence[str], answers: Iterable[Answered]) -> dict[str, float | None]:
    """The figures that do not apply, such as grounding without ReGFormer, are None."""
    count: Counter[str] = Counter()
    own, swapped, fixed, rng = 0.0, list[float](), np.zeros(()), random.Random(0)
    donors: list[tuple[set[str], Tensor]] = []  # each example's images and latents
    waiting: list[tuple[set[str], Tensor, Truth]] = []

    def swap(digests: set[str], v: Tensor, truth: Truth, draws: int) -> bool:
        """Score an example with a random donor's latents, if one of those drawn has other images."""
        for theirs, z in rng.sample(donors, min(draws, len(donors))):
            if theirs and not theirs & digests:
                swapped.append(grounding(read_steps(model, relations, z, v).alpha.argmax(-1), truth))
                return True
        return False

    for example, sizes, pictures, digests, reply in answers:
        count.update(examples=1, right=same_answer(reply.answer, example.answer), cut_short=reply.cut_short)
        donors.append((digests, reply.z))
        if model.regformer and model.T and example.targets:
            inside = [[box_tokens(thing, sizes, pictures) for thing in example.roles(t)] for t in example.targets]
            truth = Truth(np.array(inside), [relation for _, relation, _ in example.targets])
            steps = read_steps(model, relations, reply.z, reply.v)
            peaks = steps.alpha.argmax(-1)
            own, fixed = own + grounding(peaks, truth), fixed + fixed_grounding(truth, pictures[0])
            count.update(grounded=1, targets=len(example.targets), found=triplets_found(peaks, steps.relations, truth))
            if not swap(digests, reply.v, truth, draws=32):  # now if possible: visual tokens are too large to keep
                waiting.append((digests, reply.v, truth))
    for digests, v, truth in waiting:
        swap(digests, v, truth, draws=len(donors))

    return {
        "examples": count["examples"],
        "cut_short": int(count["cut_short"]),
        "accuracy": percent(count["right"], count["examples"]),
        "grounded_examples": count["grounded"],
        "grounding": percent(own, count["grounded"]),
        "grounding_swapped": percent(sum(swapped), len(swapped)),
        "grounding_fixed": percent(float(fixed.max()), count["grounded"]),
        "triplet_recall": percent(count["found"], count["targets"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser)
    parser.add_argument("--data", help="a JSON Lines file of examples (default: the run's held-out ones)")
    parser.add_argument("--batch-size", type=whole_number(1), default=16, help="examples at a time (default: 16)")
    args = parser.parse_args()

    name = args.checkpoint or runs.latest()
    if not args.data and not (runs.Run.read_finished(name) and (Path(name) / "held_out.jsonl").stat().st_size):
        raise UserError(f"{name} has no held-out examples; give --data")
    corpus = Corpus(args.data or Path(name) / "held_out.jsonl")
    model, prompter, run = runs.load(name, args.latent_steps, probe=True)
    answers = answer_all(model, prompter, corpus, args.batch_size, args.max_new_tokens)
    scores = score(
        model, run.relations if run else [], tqdm(answers, "answering", len(corpus), disable=None, leave=False)
    )
    lines = (f"{key:<18} {value}" for key, value in scores.items() if value is not None)
    print(json.dumps(scores) if args.json else "\n".join(lines))


if __name__ == "__main__":
    run_command(main)
