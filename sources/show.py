"""A look at a file of examples: a sheet of some, with their boxes and targets, and counts of all."""

import heapq
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common.corpus import read_examples
from common.errors import UserError
from common.outputs import check_picture, save_picture
from common.progress import progress
from common.sheet import COLUMNS, ROWS, draw_examples
from data import Example

COUNTED = 40  # the most relations that are listed


def show(path: Path, out: Path, seed: int) -> str:
    check_picture(out, "examples")
    sources, kinds, relations, rng = Counter[str](), Counter[str](), Counter[str](), random.Random(seed)

    def counted() -> Iterator[Example]:
        for _, example in progress(read_examples(path), "counting"):
            sources[example.source or "no source"] += 1
            kinds.update([example.kind] if example.kind else [])
            relations.update([relation for _, relation, _ in example.targets] or ["(examples with no target)"])
            yield example

    sample = heapq.nsmallest(COLUMNS * ROWS, counted(), key=lambda _: rng.random())
    if not sample:
        raise UserError(f"{path}: the file holds no example")
    save_picture(draw_examples(sample, path.parent), out, "examples")
    lines = [f"{sources.total():,} examples", *(f"{n:>9,}  {name}" for name, n in sources.most_common())]
    if kinds:
        lines += ["examples, by kind", *(f"{n:>9,}  {name}" for name, n in kinds.most_common())]
    lines += ["targets, by relation", *(f"{n:>9,}  {name}" for name, n in relations.most_common(COUNTED))]
    if len(relations) > COUNTED:
        lines.append(f"and {len(relations) - COUNTED:,} more")
    return "\n".join([*lines, f"the sheet: {out}"])
