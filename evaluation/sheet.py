"""`eval.py --sheet`: a few right and a few wrong answers, each with its probe."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from ask import read_steps
from common.images import open_image
from evaluation.answering import Answerer
from evaluation.interventions import Condition
from evaluation.pictures import Probe, draw_sheet
from evaluation.predictions import Record
from evaluation.prompts import Prompt

COLUMNS = 3


def make_probe(answerer: Answerer, prompt: Prompt, condition: Condition, record: Record) -> Probe:
    question, steps = prompt.question, None
    if answerer.can_probe(condition):
        _, z, v = answerer.read([prompt]).generate(condition.latent_steps, max_new_tokens=0)
        steps = read_steps(answerer.model, answerer.saved.relation_names, z[0], v[0])
    verdict = "right" if record["right"] else f"WRONG, it is {question.answer}"
    images = [open_image(path) for path in question.images]
    return Probe(question.text, f"{record['prediction'].strip()}  ({verdict})", images, prompt.grids, steps)


def make_sheet(
    answerer: Answerer, prompts: Sequence[Prompt], condition: Condition, records: Mapping[str, Record], path: Path
) -> None:
    rows = []
    for right in (True, False):
        alike = [prompt for prompt in prompts if prompt.digests and records[prompt.question.key]["right"] == right]
        chosen = random.Random(0).sample(alike, min(COLUMNS, len(alike)))
        rows.append([make_probe(answerer, prompt, condition, records[prompt.question.key]) for prompt in chosen])
    draw_sheet(rows, path)
