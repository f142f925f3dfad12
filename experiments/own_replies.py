"""The pretrained model's own replies about the photos of a file of examples, as more examples.

    python -m experiments.own_replies data/written.jsonl --model MODEL --out data/replies.jsonl

A model that is trained on single words alone forgets how to write a sentence. So each photo gets an open prompt, and
one of its questions without the instruction to be brief. The answers are model-labelled, and some are wrong.
"""

import argparse
import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.console import progress, run_command
from common.files import writing
from common.machine import choose_machine
from config import add_machine_flags
from corpus.corpus import Corpus
from data import read_examples
from evaluation.answerer import Answerer, Question
from runs import SavedModel
from sources.scene import BRIEFLY

OPEN_PROMPTS = (
    "Describe this image.",
    "Describe the image briefly.",
    "Describe the photo in one sentence.",
    "Write a caption for this photo.",
    "What is in this picture?",
    "What is happening here?",
    "What do you see?",
    "Tell me about this picture.",
    "Describe this image in detail.",
    "Give a detailed description of the photo.",
    "Explain everything that you can see here.",
)
NEW_TOKENS, BATCH_SIZE = 64, 32


def unanswered(corpus: Corpus, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Two examples for each photo. The one with its question keeps that question's targets."""
    by_photo = defaultdict(list)
    for index in range(len(corpus)):
        by_photo[tuple(corpus[index].images)].append(index)
    for images, indices in by_photo.items():
        example = corpus[rng.choice(indices)]
        photo = {"images": [corpus.folder / name for name in images], "photos": example.photos}
        yield photo | {"id": f"open-{example.id}", "question": rng.choice(OPEN_PROMPTS)}
        yield photo | {
            "id": f"bare-{example.id}",
            "question": example.question.removesuffix(BRIEFLY).strip(),
            "objects": [{"id": id} | thing._asdict() for id, thing in example.objects.items()],
            "targets": example.targets,
        }


def whole_sentences(text: str) -> str:
    """Up to the last full stop, since a cut reply would teach the model to stop in mid-sentence."""
    return text[: text.rfind(".") + 1]


def before_repeating(text: str) -> str:
    """Up to the first sentence that was said before, since a reply that loops would teach the model to loop."""
    said = set()
    for sentence in re.finditer(r"[^.\s][^.]*\.", text):
        if sentence[0] in said:
            return text[: sentence.start()].rstrip()
        said.add(sentence[0])
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a file of examples")
    parser.add_argument("--model", required=True, help="the pretrained model")
    parser.add_argument("--out", type=Path, required=True, help="the file to write")
    add_machine_flags(parser)
    args = parser.parse_args()

    args.out.parent.mkdir(parents=True, exist_ok=True)
    records = list(unanswered(read_examples(args.file), random.Random(0)))
    # Like prompts get replies of like length, and a batch takes as long as its longest reply.
    records.sort(key=lambda record: (record["id"].startswith("open-"), record["question"]))
    questions = [Question(r["id"], str(args.file), r["question"], "", r["images"]) for r in records]
    answerer = Answerer(SavedModel(args.model, choose_machine(args.device, args.dtype)), BATCH_SIZE, NEW_TOKENS)
    replies = answerer.replies(questions)
    kept = 0
    with writing([args.out], "replies") as (file,):
        for record, reply in zip(progress(records, "answering"), replies, strict=True):
            answer = before_repeating(whole_sentences(reply.answer) if reply.cut_short else reply.answer)
            if answer:
                images = [os.path.relpath(path, args.out.parent.resolve()) for path in record["images"]]
                labelled = {"images": images, "answer": answer, "kind": "model-labelled"}
                print(json.dumps(record | labelled), file=file)
                kept += 1
    print(f"{args.out}: {kept:,} of {len(records):,} replies; the others finished no sentence")


if __name__ == "__main__":
    run_command(main)
