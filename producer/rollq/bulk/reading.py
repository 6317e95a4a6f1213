"""Reading the prompts, in the format that a suffix or `--format` names."""

import os
import re
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple, get_args

from rollq.bulk import FileError, arrow, parquet, tables
from rollq.bulk.json_input import read_json
from rollq.bulk.objects import read_objects
from rollq.bulk.paths import SUFFIXES, find_files
from rollq.bulk.prompts import no_prompt_column, prompt_keys
from rollq.bulk.records import BadRecord, Record, clean_line
from rollq.bulk.sources import NAME_THE_ENCODING, Source, file_name, lines_of, open_bytes, open_text, peek, suffix_of
from rollq_schemas.text import listing, redact

Format = Literal["jsonl", "json", "csv", "tsv", "unquoted-tsv", "parquet", "arrow", "txt"]

_FORMATS = ", ".join(get_args(Format))
_ARROW_FILE = b"ARROW1\0\0"
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"]|\[\s*\d+\s*,)')
# These begin a web page, a document, YAML, and a table: by a row of names, or by two rows with a tab.
_NO_PROMPT_START = re.compile(
    r"\s*(<!doctype|<html|<\?xml|\{\\rtf|%PDF-\d|---\n|```|- \w+: |\w+:\n\s*- "
    r'|"?[a-z_]\w*"?([,;|]"?[a-z_]\w*"?)+\n|(\S[^\t\n]*\t.*\n){2})',
    re.IGNORECASE,
)


class Input(NamedTuple):
    name: str
    location: str
    """The first that was given, after which the jobs are tagged."""
    records: Iterator[Record | BadRecord]
    """It raises `FileError` if a file as a whole cannot be read."""


def open_input(
    prompts: Any,
    prompt_field: str | None,
    encoding: str | None = None,
    output: str | None = None,
    format: Format | None = None,
) -> Input:
    """`prompts` is a location, a list of `PathLike` ones, or the rows themselves."""
    if isinstance(prompts, str | os.PathLike):
        locations = [os.fspath(prompts)]
    elif isinstance(prompts, list | tuple) and prompts and all(isinstance(one, os.PathLike) for one in prompts):
        locations = [os.fspath(one) for one in prompts]
    elif encoding is not None or format is not None:
        raise FileError("an encoding or a format is for files, and these are rows already; leave it out")
    else:
        return Input("the input", "rows", read_objects(prompts, prompt_field or "prompt"))
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise FileError(f"there is no encoding {encoding!r}; give a name such as utf-8, cp1251 or gbk") from None
    if format not in (None, *get_args(Format)):
        raise FileError(f"there is no format {format!r}; give one of {_FORMATS}")
    name = listing(("standard input" if one == "-" else redact(one) for one in locations), 3)
    return Input(name, locations[0], _read_files(find_files(locations, output), prompt_field, encoding, format))


def _read_files(
    files: list[Source], prompt_field: str | None, encoding: str | None, format: str | None
) -> Iterator[Record | BadRecord]:
    for source in files:
        records = _read_file(source, prompt_field, encoding, format)
        if shared := source.columns:
            records = (r._replace(fields=dict(shared) | r.fields) if isinstance(r, Record) else r for r in records)
        try:
            yield from records if len(files) == 1 else (r._replace(where=f"{r.where} of {source}") for r in records)
        except UnicodeError as error:
            raise FileError(f"cannot read {source}: {error}; {NAME_THE_ENCODING}") from None
        except FileError as error:
            raise FileError(f"cannot read {source}: {error}") from None


def _read_file(
    source: Source, prompt_field: str | None, encoding: str | None, format: str | None
) -> Iterator[Record | BadRecord]:
    suffix, keys = suffix_of(source.name), prompt_keys(prompt_field)
    with open_bytes(source) as file:
        format = format or SUFFIXES.get(suffix)
        if format is None and suffix not in ("", ".txt"):
            remedy = "unpack it" if suffix in (".zip", ".tar", ".tgz", ".7z") else f"give --format ({_FORMATS})"
            raise FileError(f"rollq reads no {suffix} files; save it as CSV or JSON Lines, or {remedy}")
        if format == "parquet":
            yield from arrow.read_batches(parquet.batches(file))
            return
        if format == "arrow":
            yield from arrow.read_batches(arrow.ipc_batches(file, is_stream=peek(file, 8) != _ARROW_FILE))
            return
        if (head := peek(file, 4096)).count(bytes(16)) or head.startswith((b"\x1f\x8b", b"PAR1", b"PK\3\4")):
            raise FileError("it is not text; unpack it, or give it the suffix of its format and compression")
        text = open_text(file, encoding)
        format = format or _format_of_text(text, prompt_field)
        if format in ("json", "jsonl"):
            yield from read_json(text, prompt_field or "prompt", keys)
        elif format == "txt":
            lines = enumerate(map(clean_line, lines_of(text)), 1)
            yield from (Record(f"line {number}", {"prompt": line}) for number, line in lines if line.strip())
        elif header := tables.find_header(candidates := tables.headers(text), keys):
            yield from tables.read_table(text, header, format, file_name(source.name).name)
        elif candidates:
            raise FileError(no_prompt_column(max(candidates[:20], key=lambda h: len(h.names)).names, prompt_field))


def _format_of_text(text: IO[str], prompt_field: str | None) -> str:
    """A pipe names no format, and .txt is also what a spreadsheet calls its TSV. What is in doubt is refused."""
    head = text.read(4096).removeprefix("\ufeff")
    text.seek(0)
    if _JSON_START.match(head):
        return "json"
    header = tables.find_header(tables.headers(text), prompt_keys(prompt_field))
    if prompt_field is not None or (header and header.delimiter == "\t"):
        return "tsv"
    # A sentence may have the word "prompt" between commas too, so a header with spaces needs a row below it.
    is_table = header and (not header.padded or header.delimiter in "".join(head.split("\n")[header.line :][:1]))
    if _NO_PROMPT_START.match(head) or is_table:
        raise FileError(f"it may not be a prompt on each line; give --format txt if it is, or else one of {_FORMATS}")
    return "txt"
