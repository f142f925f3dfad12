"""Files of replies, one JSON object a line: written as they come, taken up again after a kill, and read back."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.files import drop_torn_line, replacing
from common.records import Row, json_lines
from evaluation.benchmarks import Question
from evaluation.intervals import Figure, difference
from evaluation.replies import read_choice, read_phrase, read_yes_no, same_answer

Record = dict[str, Any]


def judge(question: Question, prediction: str) -> Record:
    """The line for one reply. `read` is what it was taken to say, and None if it is unreadable."""
    if question.options:
        read = read_choice(prediction, question.options)
    elif question.yes_no:
        read = read_yes_no(prediction)
    else:
        read = read_phrase(prediction)
    right = read is not None and same_answer(read, question.answer)
    names = {"id": question.id} | ({"part": question.part} if question.part else {})
    verdict = {"prediction": prediction, "read": read, "answer": question.answer, "right": right}
    return names | verdict | {"unit": question.unit}


def key_of(row: Row) -> str:
    return f"{row.text('part')}/{row.text('id')}" if row.get("part") else row.text("id")


def resume(path: Path) -> dict[str, Record]:
    """What an earlier run left in this file."""
    drop_torn_line(path)
    return {key_of(row): dict(row) for row in json_lines(path)}


def append(path: Path, records: Iterable[Record]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def finish(path: Path, records: Iterable[Record]) -> Path:
    """Write a complete file, and return where. One of that name that differs is the user's, and is left alone."""
    text = "".join(json.dumps(record) + "\n" for record in records)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    free = next(p for p in itertools.chain([path], numbered) if not p.exists() or p.read_bytes() == text.encode())
    with replacing(free) as file:
        file.write(text)
    return free


class Saved(NamedTuple):
    records: dict[str, Record]  # by key, judged afresh
    ids: dict[str, list[str]]  # those that are missing, repeated and unknown


def read_saved(path: Path, questions: Sequence[Question]) -> Saved:
    """Anyone's replies; a line needs `id` and `prediction`. An id with two different replies is unreadable."""
    known, parts = {q.key: q for q in questions}, {q.part for q in questions}
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in json_lines(path):
        if not isinstance(row["prediction"], str | None):
            raise UserError(f'{row.where}: "prediction" must be the reply as text, not {row["prediction"]!r:.60}')
        if "part" not in row and len(parts) > 1:
            raise UserError(f'{row.where}: needs "part", one of {sorted(parts)}, since they use the same ids')
        row.setdefault("part", min(parts))
        rows[key_of(row)].append(row)
    records = {}
    for key in known.keys() & rows.keys():
        replies = {row["prediction"] or "" for row in rows[key]}
        records[key] = judge(known[key], replies.pop() if len(replies) == 1 else "")
        records[key]["cut_short"] = rows[key][0].get("cut_short") is True
    if not records:
        raise UserError(f"{path}: holds no reply to any of these questions, whose ids are like {questions[0].id!r}")
    ids = {
        "missing": [key for key in known if key not in rows],
        "repeated": [key for key in rows if len(rows[key]) > 1],
        "unknown": [key for key in rows if key not in known],
    }
    return Saved(records, ids)


def read_judged(path: Path) -> dict[str, Record]:
    """A file that eval.py wrote, with its verdicts as they stand."""
    records: dict[str, Record] = {}
    for row in json_lines(path):
        if not isinstance(row.get("right"), bool):
            raise UserError(f'{row.where}: "right" is not true or false; give --benchmark or --data to judge it')
        if records.setdefault(key_of(row), row) is not row:
            raise UserError(f"{row.where}: the id {row['id']!r} is repeated")
    return records


def compare(a: Mapping[str, Record], b: Mapping[str, Record]) -> Figure:
    """The points by which b is above a, on the questions that both answered."""
    shared = [key for key in a if key in b]
    if not shared:
        raise UserError("the two files have no id in common")
    for key in shared:
        if a[key].get("answer") != b[key].get("answer"):
            raise UserError(f"the two files are of different questions: they disagree on the right answer to {key!r}")
    units = [str(a[key].get("unit", key)) for key in shared]
    return difference([a[key]["right"] for key in shared], [b[key]["right"] for key in shared], units)
