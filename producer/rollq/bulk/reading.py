"""Reading the input as records, in the format that a suffix or `--format` names. What is in doubt is refused.

JSON is read here, one value at a time, so that a bad value costs only its own row and no file has to fit in memory.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from rollq.bulk import FileError, arrow, sources, tables
from rollq.bulk.records import FENCE, FORMATS, BadRecord, ReadOptions, Record, column_key
from rollq.bulk.sources import MAX_LINE_CHARS, TOO_LONG, Source, clean_line, lines_of, peek
from rollq_schemas.limits import MAX_JSON_PARTS, check_json

_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"]|\[\s*\d+\s*,)')
# These begin a web page, a document, YAML, and a table: by a row of names, or by two rows with a tab.
_NO_PROMPT_START = re.compile(
    r"\s*(<!doctype|<html|<\?xml|\{\\rtf|%PDF-\d|---\n|```|- \w+: |\w+:\n\s*- "
    r'|"?[a-z_]\w*"?([,;|]"?[a-z_]\w*"?)+\n|(\S[^\t\n]*\t.*\n){2})',
    re.IGNORECASE,
)
# A file that was typed by hand may have comments.
_DECORATION = re.compile(f"{FENCE.pattern}|// .*")
# An array is read in chunks. The head, which tells it from JSON Lines, has room for two long lists of token ids.
_CHUNK, _HEAD = 1 << 16, 1 << 22
# A string ends with its line at the latest, so that one lost quote does not turn the rest inside out.
_STRING = r'"(?:[^"\\\n]++|\\.?)*+(?:"|\n|\Z)'
_BETWEEN_VALUES = re.compile(_STRING + r"|[\[\]{},]")
_WITHIN_A_VALUE = re.compile(_STRING + r"|[\[\]{}]")

# Python and pandas write NaN for a missing value.
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def locations_of(prompts: Any) -> list[str]:
    """The paths or URLs that `prompts` names. There are none if it holds the rows themselves."""
    if isinstance(prompts, str | os.PathLike):
        return [os.fspath(prompts)]
    is_list = isinstance(prompts, list | tuple) and all(isinstance(one, os.PathLike) for one in prompts)
    return [*map(os.fspath, prompts)] if is_list else []


def read_records(prompts: Any, options: ReadOptions, output: str | None = None) -> Iterator[Record | BadRecord]:
    """Raises `FileError` if a file as a whole cannot be read. `output` is never read as input."""
    if not (locations := locations_of(prompts)):
        if options.encoding is not None or options.format is not None:
            raise FileError("an encoding or a format is for files, and these are rows already; leave it out")
        yield from arrow.read_objects(prompts, options.prompt_field or "prompt")
        return
    files = sources.find_files(locations, output)
    for source in files:
        try:
            for record in _read_file(source, options):
                if source.columns and isinstance(record, Record):
                    record = record._replace(fields=dict(source.columns) | record.fields)
                yield record if len(files) == 1 else record._replace(where=f"{record.where} of {source}")
        except UnicodeError as error:
            raise FileError(f"cannot read {source}: {error}; {sources.NAME_THE_ENCODING}") from None
        except FileError as error:
            raise FileError(f"cannot read {source}: {error}") from None


def _read_file(source: Source, options: ReadOptions) -> Iterator[Record | BadRecord]:
    suffix = sources.suffix_of(source.name)
    format = options.format or sources.SUFFIXES.get(suffix)
    with sources.open_bytes(source) as file:
        if format is None and suffix not in ("", ".txt"):
            remedy = "unpack it" if suffix in (".zip", ".tar", ".tgz", ".7z") else f"give --format ({FORMATS})"
            raise FileError(f"rollq reads no {suffix} files; save it as CSV or JSON Lines, or {remedy}")
        if format in ("parquet", "arrow"):
            yield from arrow.read_batches((arrow.parquet_batches if format == "parquet" else arrow.ipc_batches)(file))
        elif (head := peek(file, 4096)).count(bytes(16)) or head.startswith((b"\x1f\x8b", b"PAR1", b"PK\3\4")):
            raise FileError("it is not text; unpack it, or give it the suffix of its format and compression")
        else:
            name = sources.file_name(source.name).name
            yield from _read_text(sources.open_text(file, options.encoding), format, name, options)


def _read_text(text: IO[str], format: str | None, name: str, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """`format` is None for a pipe, and for .txt, which is also what a spreadsheet calls its TSV."""
    head = peek(text, 4096).removeprefix("\ufeff")
    if format in ("json", "jsonl") or (format is None and _JSON_START.match(head)):
        return _read_json(text, options)
    if format != "txt":
        is_table = format is not None or options.prompt_field is not None
        header = tables.find_header(text, options, is_required=is_table)
        if header and (is_table or header.delimiter == "\t"):
            return tables.read_table(text, header, format or "tsv", name)
        # A sentence may have the word "prompt" between commas too, so a header with spaces needs a row below it.
        is_doubtful = header and (not header.padded or header.delimiter in "".join(head.split("\n")[header.line :][:1]))
        if is_table:
            return iter(())
        if is_doubtful or _NO_PROMPT_START.match(head):
            remedy = f"give --format txt if it is, or else one of {FORMATS}"
            raise FileError(f"it may not be a prompt on each line; {remedy}")
    return (Record(f"line {at}", {"prompt": line}) for at, line in enumerate(lines_of(text), 1) if line.strip())


def _read_json(text: IO[str], options: ReadOptions) -> Iterator[Record | BadRecord]:
    values = _lines(text) if _is_one_value_a_line(text) else _items(text)
    column = options.prompt_field or "prompt"
    records = (_record(where, source, column) for where, source in values if not _DECORATION.fullmatch(source))
    match list(itertools.islice(records, 2)):
        case [Record(fields=columns)] if _is_by_columns(columns, options.prompt_keys):
            return _transposed(columns)
        case [Record(fields=fields)] if _is_another_layout(fields):
            raise FileError('rollq does not read this layout of pandas; save it with to_json(orient="records")')
        case first:
            return itertools.chain(first, records)


def _record(where: str, source: str, prompt_column: str) -> Record | BadRecord:
    """A value that is no object is itself the prompt."""
    try:
        check_json(source.encode(errors="replace"))
    except ValueError as error:
        return BadRecord(where, str(error))
    try:
        value = _decode(source)
    except json.JSONDecodeError as error:
        return BadRecord(where, f"it is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})")
    except (ValueError, RecursionError):
        return BadRecord(where, "it nests too deeply, or has a number that is too long")
    return Record(where, value if isinstance(value, dict) else {prompt_column: value})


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


def _is_one_value_a_line(text: IO[str]) -> bool:
    lines = (clean_line(line).strip() for line in peek(text, _HEAD).split("\n"))
    head = [line for line in lines if line.startswith(("[", "{", '"'))][:2]
    if not head or not head[0].startswith("["):
        return head[:1] != ["{"]
    return len(head) == 2 and head[0].endswith("]")


def _lines(text: IO[str]) -> Iterator[tuple[str, str]]:
    lines = enumerate(map(str.strip, lines_of(text)), 1)
    return ((f"line {number}", line.removesuffix(",")) for number, line in lines if line)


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
