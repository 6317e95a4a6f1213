"""Telling what kind of file holds the prompts, and reading it."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO

from rollq.bulk import FileError, parquet, tables
from rollq.bulk.json_input import read_json
from rollq.bulk.prompts import no_prompt_column, prompt_keys
from rollq.bulk.records import BadRecord, Record, clean_line
from rollq.bulk.sources import NOT_UTF8, has_undecoded, lines_of, open_bytes, open_text, peek
from rollq_schemas.text import redact

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"]|\[\s*\d+\s*,)')


def source_name(source: str) -> str:
    return "standard input" if source == "-" else redact(source)


def read_records(source: str, prompt_field: str | None) -> Iterator[Record | BadRecord]:
    """Raises `FileError` if the file as a whole cannot be read."""
    suffix = PurePath(source.lower().removesuffix(".gz")).suffix
    try:
        with open_bytes(source) as file:
            if peek(file, 4) == b"PAR1" or suffix == ".parquet":
                yield from (Record(f"row {at}", row) for at, row in enumerate(parquet.read_input(file), 1))
            else:
                yield from _read_text(open_text(file, suffix not in _JSON_SUFFIXES), suffix, prompt_field)
    except UnicodeError as error:
        raise FileError(f"cannot read {source_name(source)}: {error}; save it as UTF-8") from None
    except FileError as error:
        raise FileError(f"cannot read {source_name(source)}: {error}") from None


def _read_text(text: IO[str], suffix: str, prompt_field: str | None) -> Iterator[Record | BadRecord]:
    keys = prompt_keys(prompt_field)
    looks_like_json = _JSON_START.match(text.read(4096))
    text.seek(0)
    if suffix in _JSON_SUFFIXES or looks_like_json:
        return read_json(text, prompt_field or "prompt")
    candidates = tables.headers(text)
    header = next((header for header in candidates if tables.names_a_prompt(header, keys)), None)
    if suffix in _TABLE_SUFFIXES or prompt_field is not None:
        if header is None and candidates:
            raise FileError(no_prompt_column(max(candidates[:5], key=lambda h: len(h.names)).names, prompt_field))
    elif header is not None and not _is_surely_a_header(header, header is candidates[0], suffix):
        header = None
    return _plain_lines(text) if header is None else tables.read_table(text, header, keys)


def _is_surely_a_header(header: tables.Header, is_first: bool, suffix: str) -> bool:
    """The file may be plain text, where a sentence can have the word "prompt" between two commas."""
    if header.delimiter == "\t" or "id" in map(str.lower, header.names):
        return True
    return is_first and not header.padded and (len(header.names) > 1 or suffix != ".txt")


def _plain_lines(text: IO[str]) -> Iterator[Record | BadRecord]:
    for number, line in enumerate(map(clean_line, lines_of(text)), 1):
        if has_undecoded(line):
            yield BadRecord(f"line {number}", NOT_UTF8)
        elif line.strip():
            yield Record(f"line {number}", {"prompt": line})
