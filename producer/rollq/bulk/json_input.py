"""JSON Lines and JSON arrays, read one value at a time."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from rollq.bulk import FileError
from rollq.bulk.columns import column_key
from rollq.bulk.records import DECORATION, BadRecord, Record, clean_line
from rollq.bulk.sources import MAX_LINE_CHARS, TOO_LONG, lines_of
from rollq_schemas.codec.json_limits import check_json
from rollq_schemas.limits import MAX_JSON_PARTS

_CHUNK = 1 << 16
_HEAD = 1 << 22
# A string ends with its line at the latest, so that one lost quote does not turn the rest inside out.
_STRING = r'"(?:[^"\\\n]++|\\.?)*+(?:"|\n|\Z)'
_BETWEEN_VALUES = re.compile(_STRING + r"|[\[\]{},]")
_WITHIN_A_VALUE = re.compile(_STRING + r"|[\[\]{}]")

# Python and pandas write NaN for a missing value.
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def read_json(text: IO[str], prompt_column: str, prompt_keys: Sequence[str]) -> Iterator[Record | BadRecord]:
    """A value that is no object is itself the prompt."""
    records = _records(text, prompt_column)
    match list(itertools.islice(records, 2)):
        case [Record(fields=columns)] if _is_by_columns(columns, prompt_keys):
            yield from _transposed(columns)
        case [Record(fields=fields)] if _is_another_layout(fields):
            raise FileError('rollq does not read this layout of pandas; save it with to_json(orient="records")')
        case first:
            yield from itertools.chain(first, records)


def _is_by_columns(fields: dict[str, Any], prompt_keys: Sequence[str]) -> bool:
    """By default pandas writes one object, which maps each column to its cells by their index."""
    index = next((cells for name, cells in fields.items() if column_key(name) in prompt_keys), None)
    if not isinstance(index, dict) or index.keys() & {"role", "content", "from", "type", "text"}:
        return False
    return all(isinstance(cells, dict) and cells.keys() == index.keys() for cells in fields.values())


def _is_another_layout(fields: dict[str, Any]) -> bool:
    """These are the orients "split" and "table", and "index" or a Series."""
    has_data = fields.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"})
    return has_data or (len(fields) > 1 and all(map(str.isdecimal, fields)))


def _transposed(columns: dict[str, Any]) -> Iterator[Record]:
    index = list(next(iter(columns.values())))
    if "id" not in map(column_key, columns) and index != [*map(str, range(len(index)))]:
        columns = columns | {"id": {key: key for key in index}}
    for number, key in enumerate(index, 1):
        yield Record(f"row {number}", {name: cells[key] for name, cells in columns.items()})


def _records(text: IO[str], prompt_column: str) -> Iterator[Record | BadRecord]:
    values = _lines(text) if _is_one_value_a_line(text) else _items(text)
    for where, source in values:
        if DECORATION.fullmatch(source):
            continue
        try:
            check_json(source.encode(errors="replace"))
        except ValueError as error:
            yield BadRecord(where, str(error))
            continue
        try:
            value = _decode(source)
        except json.JSONDecodeError as error:
            yield BadRecord(where, f"it is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})")
        except (ValueError, RecursionError):
            yield BadRecord(where, "it nests too deeply, or has a number that is too long")
        else:
            yield Record(where, value if isinstance(value, dict) else {prompt_column: value})


def _is_one_value_a_line(text: IO[str]) -> bool:
    lines = (clean_line(line).strip() for line in text.read(_HEAD).split("\n"))
    head = [line for line in lines if line.startswith(("[", "{", '"'))][:2]
    text.seek(0)
    if not head or not head[0].startswith("["):
        return head[:1] != ["{"]
    return len(head) == 2 and head[0].endswith("]")


def _lines(text: IO[str]) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines_of(text), 1):
        if line := clean_line(line).strip():
            yield f"line {number}", line.removesuffix(",")


def _items(text: IO[str]) -> Iterator[tuple[str, str]]:
    """The items of an array, or objects that follow each other, cut apart by their brackets alone."""
    buffer, start, at = "", 0, 0
    depth, opened, in_array, line, count = 0, 0, False, 1, 0

    def cut(end: int, skip: int) -> Iterator[tuple[str, str]]:
        nonlocal start, line, count
        piece = buffer[start:end]
        if item := clean_line(piece.strip()).strip():
            count += 1
            first_line = line + piece.count("\n", 0, piece.index(item[0]))
            yield f"item {count} (line {first_line})", item
        start, line = end + skip, line + piece.count("\n")

    while True:
        token = (_WITHIN_A_VALUE if depth else _BETWEEN_VALUES).search(buffer, at)
        if token is None or token.end() == len(buffer):
            if len(buffer) - start > MAX_LINE_CHARS:
                raise FileError(f"item {count + 1} (line {line}) {TOO_LONG}")
            if more := text.read(max(_CHUNK, min(len(buffer) - start, MAX_LINE_CHARS + 1 - len(buffer) + start))):
                buffer, start, at = buffer[start:] + more, 0, at - start
                continue
            if token is None:
                break
        at, mark = token.end(), token[0][0]
        if mark == "[" and not (depth or in_array):
            in_array = True
            yield from cut(token.start(), 1)
        elif mark in "[{":
            depth, opened = depth + 1, opened + 1 if depth else 1
            if opened > MAX_JSON_PARTS:
                raise FileError(
                    f"item {count + 1} (line {line}) has over {MAX_JSON_PARTS:,} lists and objects; split it"
                )
        elif mark in "]}" and depth:
            depth -= 1
            if not depth:
                yield from cut(at, 0)
        elif mark in ",]":
            in_array = in_array and mark == ","
            yield from cut(token.start(), 1)
    yield from cut(len(buffer), 0)
    if in_array:
        yield f"the end (line {line}), where the array should close", ""
