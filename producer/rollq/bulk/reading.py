"""Telling what kind of input holds the prompts, and reading it."""

import os
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from rollq.bulk import FileError, arrow, parquet, tables
from rollq.bulk.json_input import read_json
from rollq.bulk.objects import read_objects
from rollq.bulk.paths import JSON_SUFFIXES, TABLE_SUFFIXES, find_files, suffix_of
from rollq.bulk.prompts import no_prompt_column, prompt_keys
from rollq.bulk.records import BadRecord, Record, clean_line
from rollq.bulk.sources import UNDECODED, Source, has_undecoded, lines_of, open_bytes, open_text, peek
from rollq_schemas.text import listing, redact

_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"]|\[\s*\d+\s*,)')
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class Input(NamedTuple):
    name: str
    location: str
    """The first that was given, after which the jobs are tagged."""
    records: Iterator[Record | BadRecord]
    """It raises `FileError` if a file as a whole cannot be read."""


def open_input(prompts: Any, prompt_field: str | None, encoding: str | None = None, output: str | None = None) -> Input:
    """`prompts` is a location, a list of `PathLike` ones, or the rows themselves."""
    if isinstance(prompts, str | os.PathLike):
        locations = [os.fspath(prompts)]
    elif isinstance(prompts, list | tuple) and prompts and all(isinstance(one, os.PathLike) for one in prompts):
        locations = [os.fspath(one) for one in prompts]
    elif encoding is not None:
        raise FileError("an encoding is for files, and these rows are text already; leave it out")
    else:
        return Input("the input", "rows", read_objects(prompts, prompt_field or "prompt"))
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise FileError(f"there is no encoding {encoding!r}; give a name such as utf-8, cp1251 or gbk") from None
    name = listing(("standard input" if one == "-" else redact(one) for one in locations), 3)
    return Input(name, locations[0], _read_files(find_files(locations, output), prompt_field, encoding))


def _read_files(files: list[Source], prompt_field: str | None, encoding: str | None) -> Iterator[Record | BadRecord]:
    for source in files:
        records = _read_file(source, prompt_field, encoding)
        if shared := source.columns:
            records = (r._replace(fields=dict(shared) | r.fields) if isinstance(r, Record) else r for r in records)
        try:
            yield from records if len(files) == 1 else (r._replace(where=f"{r.where} of {source}") for r in records)
        except UnicodeError as error:
            raise FileError(f"cannot read {source}: {error}; save it as UTF-8, or give --encoding") from None
        except FileError as error:
            raise FileError(f"cannot read {source}: {error}") from None


def _read_file(source: Source, prompt_field: str | None, encoding: str | None) -> Iterator[Record | BadRecord]:
    suffix = suffix_of(source.name)
    with open_bytes(source) as file:
        head = peek(file, 8)
        if head.startswith(b"PAR1") or suffix == ".parquet":
            yield from arrow.read_batches(parquet.batches(file))
        elif head.startswith((_ARROW_FILE, _ARROW_STREAM)) or suffix == ".arrow":
            yield from arrow.read_batches(arrow.ipc_batches(file, is_stream=head != _ARROW_FILE))
        else:
            yield from _read_text(open_text(file, source, encoding, suffix in JSON_SUFFIXES), suffix, prompt_field)


def _read_text(text: IO[str], suffix: str, prompt_field: str | None) -> Iterator[Record | BadRecord]:
    keys, head = prompt_keys(prompt_field), clean_line(text.read(4096))
    text.seek(0)
    if head.count("\0") > len(head) / 100 + 1:
        raise FileError("it is not text; rollq reads JSON Lines, JSON, CSV, TSV, Parquet, Arrow and plain text")
    if suffix in JSON_SUFFIXES or _JSON_START.match(head):
        return read_json(text, prompt_field or "prompt")
    candidates = tables.headers(text)
    header = next((header for header in candidates if tables.names_a_prompt(header, keys)), None)
    if suffix in TABLE_SUFFIXES or prompt_field is not None:
        if header is None and candidates:
            raise FileError(no_prompt_column(max(candidates[:5], key=lambda h: len(h.names)).names, prompt_field))
    elif header is not None and not _is_surely_a_header(header, header is candidates[0], suffix):
        header = None
    return _plain_lines(text) if header is None else tables.read_table(text, header)


def _is_surely_a_header(header: tables.Header, is_first: bool, suffix: str) -> bool:
    """The file may be plain text, where a sentence can have the word "prompt" between two commas."""
    if header.delimiter == "\t" or "id" in map(str.lower, header.names):
        return True
    return is_first and not header.padded and (len(header.names) > 1 or suffix != ".txt")


def _plain_lines(text: IO[str]) -> Iterator[Record | BadRecord]:
    for number, line in enumerate(map(clean_line, lines_of(text)), 1):
        if has_undecoded(line):
            yield BadRecord(f"line {number}", UNDECODED)
        elif line.strip():
            yield Record(f"line {number}", {"prompt": line})
