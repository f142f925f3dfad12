"""Reading JSON, CSV and Parquet files a record at a time, so that a file of gigabytes is never all in memory."""

import ast
import codecs
import csv
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from common.console import UserError, blaming

MAX_CELL = 200_000_000  # characters; a cell may hold an image
MAX_LINE_BYTES = 4_000_000  # of JSON Lines
IMAGE_FIELDS = ("image", "images", "image_path", "image_paths")


class Row(dict[str, Any]):
    """A record that knows where it came from, and says so when a field is missing."""

    def __init__(self, where: str, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise UserError(f"{where}: a record must be a JSON object {{...}}, not {fields!r:.60}")
        super().__init__(fields)
        self.where = where

    def __missing__(self, key: str) -> Any:
        raise UserError(f'{self.where}: no "{key}" among its fields {list(self)!r:.200}')

    def text(self, key: str) -> str:
        value = self[key]
        if type(value) not in (str, int) or not str(value).strip():
            raise UserError(f'{self.where}: "{key}" must be text that is not empty, not {value!r:.60}')
        return str(value).strip().replace("\r\n", "\n")

    def number(self, key: str) -> float:
        """It may be written as text. One that is absent or empty is 0."""
        try:
            return float(self.get(key) or 0)
        except (TypeError, ValueError):
            raise UserError(f'{self.where}: "{key}" must be a number, not {self[key]!r:.60}') from None


def image_names(row: Row) -> list[str]:
    """The paths of a record's images, under any of the usual names for that field."""
    names: list[str] = []
    for key in (key for key in row if key.lower() in IMAGE_FIELDS and row[key] not in (None, "", [])):
        listed = row[key] if isinstance(row[key], list) else [row[key]]
        if not all(isinstance(name, str) for name in listed):
            raise UserError(f'{row.where}: "{key}" must be a path or a list of paths, not {row[key]!r:.60}')
        if names and listed != names:
            raise UserError(f'{row.where}: "{key}" and another of its fields name different images; keep one')
        names = listed
    return names


def items(row: Row, column: str) -> list[str]:
    """A cell in brackets is a list."""
    cell = row.text(column)
    try:
        return [str(item) for item in ast.literal_eval(cell)] if cell[0] + cell[-1] == "[]" else [cell]
    except (SyntaxError, ValueError):
        raise UserError(f'{row.where}: "{column}" is in brackets, but is not a list of quoted texts') from None


def lines(path: Path, most_bytes: int = sys.maxsize - 1) -> Iterator[str]:
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:  # so that the line can be named
        for number, line in enumerate(iter(lambda: file.readline(most_bytes + 1), ""), 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UserError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8")
            if len(line.encode()) > most_bytes:
                raise UserError(f"{path}, line {number}: longer than the limit of {most_bytes:,} bytes")
            yield line.removeprefix("\ufeff")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f'"{max(keys, key=keys.count)}" is given twice')
    return record


def parse_json(line: str) -> Any:
    """One line of JSON Lines. The caller adds the file's name and the line's number to any error."""
    try:
        return json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"broken JSON at column {error.pos + 1}: {error.msg} (one whole record a line)") from None
    except (ValueError, RecursionError) as error:  # a number too long, or brackets too deep
        raise UserError(f"broken JSON: {error}") from None


def json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines(path, MAX_LINE_BYTES), 1):
        if line.strip():
            try:
                fields = parse_json(line)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            yield Row(f"{path}, line {number}", fields)


def cells(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Where each row of a CSV or TSV file is, and its cells. All are text: an option may be "None" or "NA"."""
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(lines(path), delimiter="\t" if path.suffix == ".tsv" else ",", strict=True)
    try:
        yield from ((f"{path}, line {reader.line_num}", row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not a readable table ({error})") from None


def table(path: Path) -> Iterator[Row]:
    rows = cells(path)
    where, header = next(rows, (str(path), []))
    header = [name.strip() for name in header]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f'{where}: two columns are named "{repeated[0]}"')
    for where, row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise UserError(f"{where}: {len(row)} cells, but the first line names {len(header)}: {header!r:.200}")
        yield Row(where, dict(zip(header, row, strict=False)))


def parquet(path: Path, leave_out: Collection[str] = ()) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = [name for name in file.schema_arrow.names if name not in leave_out]
            rows = (row for batch in file.iter_batches(4, columns=columns) for row in batch.to_pylist())
            yield from (Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({error})") from None


def streamed(path: Path, parse: Callable[..., Iterator[Any]], prefix: str) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield from parse(file, prefix, use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"{path}, line {broken_line(path)}: broken JSON ({cause:.80})") from None


def broken_line(path: Path) -> int:
    """ijson does not say where it failed, so it gets the file again, a line at a time."""
    parser, number = ijson.items_coro(ijson.sendable_list(), "a key that nothing has", use_float=True), 1
    with suppress(ijson.JSONError, StopIteration):
        for line in lines(path):
            parser.send(line.encode())
            number += line.endswith("\n")
    return number


def json_list(path: Path, key: str = "") -> Iterator[Any]:
    """The items of a JSON file that is one list, or of the list under one of its keys."""
    return streamed(path, ijson.items, f"{key}.item" if key else "item")


def json_dict(path: Path) -> Iterator[tuple[str, Any]]:
    return streamed(path, ijson.kvitems, "")


def json_rows(path: Path, key: str = "") -> Iterator[Row]:
    where = f'{path}, "{key}", record' if key else f"{path}, record"
    return (Row(f"{where} {number}", fields) for number, fields in enumerate(json_list(path, key), 1))


def json_records(path: Path) -> Iterator[Row]:
    """From one JSON list or from JSON Lines. People give both either name, so the first character decides."""
    with path.open("rb") as file:
        is_list = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    return json_rows(path) if is_list else json_lines(path)


def read_record(path: Path) -> dict[str, Any] | None:
    """What a run.json holds, unless it is absent or another tool's."""
    if not path.is_file():
        return None
    with blaming(f"{path}: damaged"):
        record = json.loads(path.read_bytes())
    return record if isinstance(record, dict) and type(record.get("format")) is int else None
