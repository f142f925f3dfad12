"""Runs of older formats, upgraded as they are read. Their files are left as they are.

Up to format 3, fewer plurals were known, so an example could get other targets. Format 1 also had another idea of a
word, and recorded neither its split nor the photos that it was trained on.
"""

import json
from functools import partial
from pathlib import Path

from common import hub
from common.console import UserError
from common.records import json_lines, read_record
from corpus.corpus import Corpus
from corpus.examples import FIELDS, Example, Object, Parser, Triplet, example_of, record_of
from corpus.photos import UNKNOWN, Seen, photos_of
from corpus.words import Spelling, named
from data import NOT_THINGS, parse_example, touching
from variants import narrow_targets

FEW_PLURALS = frozenset({"person", "man", "woman", "child", "foot"})


def targets_as_spelled(
    spelling: Spelling, objects: dict[str, Object], relations: list[Triplet], question: str, answer: str
) -> list[Triplet]:
    """`data.find_targets`, with an earlier release's idea of a word."""
    names = {thing.name for thing in objects.values()} - NOT_THINGS
    mentioned = named(names, question, spelling) | named(names, answer, spelling)
    anchors = {id for id, thing in objects.items() if thing.name in mentioned}
    return narrow_targets(touching(relations, anchors), objects, relations, anchors, question, answer, spelling)


def parse_format_1(line: bytes) -> Example:
    """It ignored every other field, and took a word to be any run of letters, digits and underscores."""
    known = {key: value for key, value in record_of(line).items() if key in (*FIELDS, "kind", "photos")}
    known["relations"] = known.get("relations") or []
    return example_of(known, partial(targets_as_spelled, Spelling(r"\w+", FEW_PLURALS)))


def parse_format_2_or_3(line: bytes) -> Example:
    return example_of(record_of(line), partial(targets_as_spelled, Spelling(irregular=FEW_PLURALS)))


def parser_for(folder: Path) -> Parser:
    """How the run in a folder reads examples. A folder that holds no run yet gets today's parser."""
    format = (read_record(folder / "run.json") or {}).get("format")
    if format == 1:
        return parse_format_1
    return parse_format_2_or_3 if format in (2, 3) else parse_example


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
        corpus = Corpus(folder / "toy-inputs" / "examples.jsonl" if data == "toy" else data, parse_format_1)
        own = photos_of(corpus, set(range(len(corpus))) - set(held_out(folder, corpus)))
    except (UserError, OSError):
        return UNKNOWN
    copies = [folder / "toy-inputs" / "model"] if model == "toy" else hub.local_copies(model)
    earlier = next(filter(Path.is_dir, copies), None)
    if corpus.digests != record["data"] or not earlier or earlier.samefile(folder):
        return UNKNOWN
    return own.union(trained_photos(earlier)) if (earlier / "relations.json").exists() else own
