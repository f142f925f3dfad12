"""Runs of format 1 (release 0.1.0), upgraded as they are read.

Such a run found an example's targets by another rule, and recorded neither its split nor the photos that it was
trained on. Its files are left as they are.
"""

import json
import re
from pathlib import Path

from common import examples, hub
from common.console import UserError
from common.examples import FIELDS, Corpus, Parser
from common.photos import UNKNOWN, Seen, photos_of
from common.records import json_lines, read_record
from data import MARKS, UNSPACED, Example

SOME_LETTERS, SOME_SIGNS = 0x20000, 0xF0000  # where two long runs of Unicode begin that no rule of ours treats apart


def parse_example(line: bytes) -> Example:
    """Format 1 ignored every other field, and took a word to be any run of letters, digits and underscores.

    Today's rule finds the same words once each character on which the two disagree has a plain stand-in.
    """
    known = {key: value for key, value in examples.record_of(line).items() if key in (*FIELDS, "kind", "photos")}
    known["relations"] = known.get("relations") or []
    if known.get("targets") is None:
        text = json.dumps(known, ensure_ascii=False)
        special = sorted(set(re.findall(f"[_{UNSPACED}{MARKS}]", text)))
        stand_ins = {ord(c): i + (SOME_LETTERS if re.match(r"\w", c) else SOME_SIGNS) for i, c in enumerate(special)}
        targets = examples.parse_example(text.translate(stand_ins).encode(errors="backslashreplace")).targets
        originals = {stand_in: original for original, stand_in in stand_ins.items()}
        known["targets"] = [[part.translate(originals) for part in target] for target in targets]
    return examples.parse_example(json.dumps(known).encode())


def parser_for(folder: Path) -> Parser:
    """How the run in a folder reads examples. A folder that holds no run gets today's parser."""
    record = read_record(folder / "run.json")
    return parse_example if record and record["format"] == 1 else examples.parse_example


def held_out(folder: Path, corpus: Corpus) -> list[int]:
    """The indices of the examples that the run copied into its held_out.jsonl."""
    ids = {row["id"] for row in json_lines(folder / "held_out.jsonl")}
    return [i for i in range(len(corpus)) if json.loads(corpus.line(i))["id"] in ids]


def trained_photos(folder: Path) -> Seen:
    """Those of a run that kept no record. They can be worked out for as long as its inputs are where they were."""
    record = read_record(folder / "run.json")
    if not record or record["format"] != 1:
        return UNKNOWN
    data, model = record["settings"]["data"], record["settings"]["model"]
    try:
        corpus = Corpus(folder / "toy-inputs" / "examples.jsonl" if data == "toy" else data, parse_example)
        own = photos_of(corpus, set(range(len(corpus))) - set(held_out(folder, corpus)))
    except (UserError, OSError):
        return UNKNOWN
    copies = [folder / "toy-inputs" / "model"] if model == "toy" else hub.local_copies(model)
    earlier = next(filter(Path.is_dir, copies), None)
    if corpus.digests != record["data"] or not earlier or earlier.samefile(folder):
        return UNKNOWN
    return own.union(trained_photos(earlier)) if (earlier / "relations.json").exists() else own
