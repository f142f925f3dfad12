"""From a line of a file to a batch, with what the latent steps are taught (§3.3, §3.4).

    {"id": "1", "images": ["cup.jpg"], "question": "What is the cup on?", "answer": "table",
     "objects": [{"id": "a", "name": "cup", "box": [40, 10, 90, 70], "attributes": ["red"]},
                 {"id": "b", "name": "table", "box": [0, 60, 200, 150]}],
     "relations": [["a", "on", "b"]]}

    anchors   the objects that the question or the answer mentions
    targets   the facts about them, as triplets: ("a", "on", "b"), or ("a", "has attribute", "red")

Each latent step is taught one target: where its subject is (β^s), where its object is (β^o), and its relation (y).

Shapes: B examples, T latent steps, n visual tokens of one example.
"""

import math
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

import variants
from common.console import UserError
from corpus.corpus import Corpus
from corpus.examples import HAS_ATTRIBUTE, Example, Object, Triplet, example_of, record_of
from corpus.images import Grid, Size
from corpus.words import named
from losses import NO_TARGET, Targets

if TYPE_CHECKING:  # converting data needs this file too, and should not wait for transformers to load
    from backbones.prompt import Batch, Prompter

# An example's targets (§3.3)

NOT_THINGS = {"color", "image", "photo", "side"}  # scene graphs have such objects, but questions mean something else


def find_anchors(objects: dict[str, Object], question: str, answer: str) -> set[str]:
    """The ids of the objects that the question or the answer mentions by name, in the singular or the plural."""
    names = {thing.name for thing in objects.values()} - NOT_THINGS
    mentioned = named(names, question) | named(names, answer)
    return {id for id, thing in objects.items() if thing.name in mentioned}


def touching(relations: Sequence[Triplet], anchors: Collection[str]) -> list[Triplet]:
    """The paper's rule: the targets are all the relations whose subject or object is an anchor."""
    return [(s, r, o) for s, r, o in relations if (s in anchors or o in anchors) and r != HAS_ATTRIBUTE]


def find_targets(
    objects: dict[str, Object],
    relations: Sequence[Triplet],
    question: str,
    answer: str,
    anchors: Collection[str] | None = None,
) -> list[Triplet]:
    """The paper's targets, narrowed to those that the question is about. Return `targets` itself to keep them all."""
    if anchors is None:  # some data sets list their own
        anchors = find_anchors(objects, question, answer)
    targets = touching(relations, anchors)
    return variants.narrow_targets(targets, objects, relations, anchors, question, answer)


# A file becomes examples


def parse_example(line: bytes) -> Example:
    """A line may list its own "targets". Otherwise they are found among its "relations"."""
    return example_of(record_of(line), find_targets)


def read_examples(path: str | Path) -> Corpus:
    """The examples of a JSON Lines file, as a sequence. Every line and every image is checked first."""
    return Corpus(path, parse_example)


def relations_of(examples: Iterable[Example]) -> list[str]:
    """The relations that ReGFormer has to tell apart. A relation's place in this list is its label y."""
    if isinstance(examples, Corpus):
        found = set(examples.relations)  # its check has noted them
    else:
        found = {relation for example in examples for _, relation, _ in example.targets}
    return [HAS_ATTRIBUTE, *sorted(found - {HAS_ATTRIBUTE})]


# A target for each latent step, and its boxes as distributions (§3.4)


def sample_targets(targets: Sequence[Triplet], T: int, rng: random.Random) -> list[Triplet]:
    """T targets at random, without replacement, starting over when they run out. None if the example has none."""
    chosen: list[Triplet] = []
    while targets and len(chosen) < T:
        chosen += rng.sample(targets, min(len(targets), T - len(chosen)))
    return chosen


def box_tokens(thing: Object, sizes: Sequence[Size], grids: Sequence[Grid]) -> np.ndarray:
    """Which of an example's visual tokens have a patch that overlaps the object's box. (n,), boolean."""
    inside = [np.zeros(grid, dtype=bool) for grid in grids]
    (rows, columns), (width, height) = grids[thing.image], sizes[thing.image]
    x1, y1, x2, y2 = thing.box
    # The backbones stretch the whole image over their grid, without cropping or padding.
    top, bottom = math.floor(y1 * rows / height), math.ceil(y2 * rows / height)
    left, right = math.floor(x1 * columns / width), math.ceil(x2 * columns / width)
    inside[thing.image][top:bottom, left:right] = True
    return np.concatenate([grid.ravel() for grid in inside])


def box_distribution(thing: Object, example: Example, grids: Sequence[Grid]) -> torch.Tensor:
    """β (n,): uniform over the tokens that the object's box overlaps, and zero elsewhere."""
    inside = box_tokens(thing, [file.size for file in example.files], grids)
    return torch.from_numpy(inside / inside.sum())


# Examples become one batch


def collate(
    examples: Sequence[Example],
    prompter: "Prompter",
    relations: Sequence[str],
    T: int,
    seeds: Sequence[int | str] | None = None,
    choose: Callable[[Sequence[Triplet], int, random.Random], list[Triplet]] = sample_targets,
) -> tuple["Batch", Targets]:
    """What the model reads, and what its T latent steps should hold. The prompter and the relations are the model's.

    Each example's targets are sampled with its own seed. Without seeds, torch's random numbers decide.
    """
    # What the model reads: the images, the question and <latent> as a prompt; </latent> and the answer as a reply.
    rows = [prompter.tokenize(example, T) for example in examples]
    batch = prompter.make_batch(rows, [example.files for example in examples])

    # What the steps should hold. An example without targets keeps β = 0 and NO_TARGET, and trains its answer alone.
    seeds = seeds or torch.randint(2**31, (len(examples),)).tolist()
    chosen = [choose(example.targets, T, random.Random(seed)) for example, seed in zip(examples, seeds, strict=True)]
    B, n = batch.is_visual.shape
    steps = max(T, *map(len, chosen))  # T, unless `choose` offers more, to pick from after the forward pass
    beta_s, beta_o, y = torch.zeros(B, steps, n), torch.zeros(B, steps, n), torch.full((B, steps), NO_TARGET)
    for b, (example, row) in enumerate(zip(examples, rows, strict=True)):
        for t, target in enumerate(chosen[b]):
            for beta, thing in zip((beta_s, beta_o), example.roles(target), strict=True):
                beta[b, t, : row.visual_tokens] = box_distribution(thing, example, row.grids)
            y[b, t] = label_of(target[1], relations)
    return batch, Targets(beta_s, beta_o, y)


def label_of(relation: str, relations: Sequence[str]) -> int:
    if relation not in relations:
        raise UserError(f"the model has no relation {relation!r}; give from_pretrained relations_of(all the examples)")
    return relations.index(relation)
