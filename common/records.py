"""Other people's tables and lists, a record at a time, so that a file of gigabytes is never all in memory."""

import ast
import codecs
import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import ijson

from common.errors import UserError

MAX_CELL = 200_000_000  # characters; a cell may hold an image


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


def items(row: Row, column: str) -> list[str]:
    """A cell in brackets is a list."""
    cell = row.text(column)
    try:
        return [str(item) for item in ast.literal_eval(cell)] if cell[0] + cell[-1] == "[]" else [cell]
    except (SyntaxError, ValueError):
        raise UserError(f'{row.where}: "{column}" is in brackets, but is not a list of quoted texts') from None


def lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:  # so that the line can be named
        for number, line in enumerate(file, 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UserError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8")
            yield line.removeprefix("\ufeff")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f'"{max(keys, key=keys.count)}" is given twice')
    return record


def json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            try:
                fields = json.loads(line, object_pairs_hook=without_repeats)
            except (ValueError, RecursionError, UserError) as error:
                cause = getattr(error, "msg", error)
                raise UserError(f"{path}, line {number}: broken JSON: {cause} (one whole record a line)") from None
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
            raise UserError(f"{path}: broken JSON ({str(error).splitlines()[0]:.80})") from None


def json_list(path: Path, key: str = "") -> Iterator[Any]:
    """The items of a JSON file that is one list, or of the list under one of its keys."""
    return streamed(path, ijson.items, f"{key}.item" if key else "item")


def json_dict(path: Path) -> Iterator[tuple[str, Any]]:
    return streamed(path, ijson.kvitems, "")


def json_rows(path: Path) -> Iterator[Row]:
    return (Row(f"{path}, record {number}", fields) for number, fields in enumerate(json_list(path), 1))
