"""CSV and TSV, as spreadsheets, people and Spark write them. The `csv` module does the parsing.

The header is the first row that names a prompt column, under any delimiter. Quotes are read in the way that gives every
row the header's width. If another header or another way of quoting would fit too, the file is refused.
"""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, Literal, NamedTuple

from rollq.bulk import FileError
from rollq.bulk.records import FENCE, BadRecord, ReadOptions, Record, column_key
from rollq.bulk.sources import MAX_LINE_CHARS, clean_line, lines_of, peek
from rollq_schemas.limits import MAX_JSON_VALUES
from rollq_schemas.text import listing

Quoting = Literal["standard", "spark", "none"]

_DELIMITERS = ",\t;|"
# One column has no delimiter, and people do not quote its commas.
_NO_DELIMITER = "\x1f"
# Only the head is searched for a header, because each delimiter costs one parse of it.
_TITLE_LINES, _HEAD_CHARS = 50, 1 << 20
# Spark gives its files such names, and escapes a quote with a backslash.
_SPARK_FILE = re.compile(r"part-\d{5}-.*[0-9a-f-]{36}.*-c\d{3}\.")
_SPARK_CELL = re.compile(r'"((?:[^"\\]|\\.)*+)("?)', re.DOTALL)
_SPARK_ESCAPE = re.compile(r'\\(["\\])')
# A writer that adds quotes only where it must leaves a doubled quote, a comma or a semicolon between them.
_QUOTED_FOR_A_REASON = re.compile(r'""|"(?=.*(?:""|[,;]).*")(?:[^"]|"")*+"')
_MARKDOWN_RULE = re.compile(r"[-:]{3,}")
_TSV_REMEDY = "give --format unquoted-tsv if its quotes are text, or --format csv if they enclose cells"


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter."""
    above: list[list[str]]
    is_set_apart: bool
    """Whether an empty row is above it and none below, as after a title."""


def find_header(text: IO[str], options: ReadOptions, is_required: bool) -> Header | None:
    """Returns None for an empty file, and for any without a header unless one `is_required`."""
    candidates = _candidates(text)
    found = [h for h in candidates if any(column_key(name) in options.prompt_keys for name in h.names)]
    if is_required and candidates and not found:
        raise FileError(options.no_prompt_column(max(candidates[:20], key=lambda h: len(h.names)).names))
    if found and sum(map(bool, found[0].names)) == 1:
        # A title may be the very word "prompt". The header is then the next row, or the one after an empty row.
        for below in found:
            if 0 < below.line - found[0].line <= 2 and sum(map(bool, below.names)) > 1:
                remedy = "delete the title, or put quotes around that row if it is a prompt"
                raise FileError(f"its header may be line {found[0].line} or line {below.line}; {remedy}")
    return found[0] if found else None


def _candidates(text: IO[str]) -> list[Header]:
    """Each of the first rows under each delimiter, read as a header. Of a line's readings, the widest is first."""
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = [clean_line(line) + "\n" for line in peek(text, _HEAD_CHARS).split("\n")[:_TITLE_LINES]]
    found = []
    for delimiter in _DELIMITERS:
        reader, above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), list[list[str]]()
        for cells in reader:
            names = [name.strip() for name in cells]
            padded = len(names) > 1 and lines[reader.line_num - 1].count(f"{delimiter} ") >= len(names) - 1
            line, between = reader.line_num, delimiter if len(names) > 1 else _NO_DELIMITER
            is_set_apart = not (above and any(above[-1])) and lines[line : line + 1] != ["\n"]
            found.append(Header(line, between, names, padded, above, is_set_apart))
            above = [*above, names]
    return sorted((header for header in found if any(header.names)), key=lambda h: (h.line, -len(h.names)))


def read_table(text: IO[str], header: Header, format: str, file_name: str) -> Iterator[Record | BadRecord]:
    names = header.names
    _check_title(header)
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise FileError(f"line {header.line} has two columns called {twice!r}; rename one")
    is_fenced = any(FENCE.fullmatch(row[0]) for row in header.above if row)
    for number, cells in _rows(text, header, _quoting(text, header, format, file_name)):
        where, bare = f"line {number}", [cell.strip() for cell in cells]
        if not any(bare) or _repeats(bare, names, where) or (is_fenced and FENCE.fullmatch("".join(bare))):
            continue
        if number == header.line + 1 and header.delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(bare)):
            raise FileError("it is a Markdown table; save it as CSV")
        if any(bare[len(names) :]) or (len(cells) > len(names) and names[-1]):
            extra = f"it has {len(cells)} cells and the header {len(names)}"
            remedy = f"put quotes around a cell that contains {header.delimiter!r}, or name every column"
            yield BadRecord(where, f"{extra}; {remedy}")
        else:
            columns = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            fields: dict[str, Any] = {name or f"column {at}": cell for at, (name, cell) in columns if name or cell}
            yield Record(where, fields)


def _repeats(cells: list[str], names: list[str], where: str) -> bool:
    """Whether the row is the header again, as where files were joined."""
    if len(names) == 1 or len(cells) != len(names) or max(map(len, cells)) > max(map(len, names)):
        return cells == names
    keys, own = [*map(column_key, cells)], [*map(column_key, names)]
    if keys != own and sorted(keys) == sorted(own):
        raise FileError(f"{where} has the header again, in another order; give each part as a file of its own")
    return keys == own


def _check_title(header: Header) -> None:
    """A row of data may hold the word "prompt". The real header is then above it, and is as wide as it is."""
    names = header.names
    width = max(at for at, name in enumerate(names, 1) if name)
    # The first name may be empty, as that of pandas' index is.
    rivals = [row for row in header.above if len(row) >= width and row[width - 1] and all(row[1:width])]
    if len(rivals) <= (1 if width == 1 else 0) or "id" in map(column_key, names):
        return
    if not header.is_set_apart or any(name.endswith((".", "?", "!")) for name in names):
        raise FileError(
            f"its header may be line {header.line} ({listing(names, 8)}) or a line above ({listing(rivals[0], 8)}); "
            "name the prompts' column with --prompt-field, or delete the lines above the header"
        )


def _quoting(text: IO[str], header: Header, format: str, file_name: str) -> Quoting:
    """No suffix says how a table treats quotes. Trying a way parses the file, so only those that differ are tried."""

    @functools.cache
    def fits(quoting: Quoting) -> bool:
        try:
            return all(len(cells) == len(header.names) for _, cells in _rows(text, header, quoting) if any(cells))
        except FileError:
            return False

    def has(mark: str) -> bool:
        return any(mark in line for line in lines_of(text))

    if format == "unquoted-tsv":
        return "none"
    if _SPARK_FILE.match(file_name) and fits("spark"):
        return "spark"
    may_be_unquoted = format == "tsv" and header.delimiter in ("\t", _NO_DELIMITER) and has('"')
    is_unquoted = may_be_unquoted and fits("none")
    if is_unquoted and not fits("standard"):
        return "none"
    if has('\\"') and not fits("standard") and fits("spark"):
        return "spark"
    # Either both readings fit, or neither does.
    if is_unquoted or (may_be_unquoted and not fits("standard")):
        _check_quotes_enclose(text, header)
    return "standard"


def _check_quotes_enclose(text: IO[str], header: Header) -> None:
    """Both readings of this TSV fit equally, so a quote that begins a cell must be one that only a writer would add."""
    rows = _rows(text, header._replace(line=header.line - 1), "none")
    if not any(name.startswith('"') for name in next(rows)[1]):
        for number, cells in rows:
            if any(cell.startswith('"') and not _QUOTED_FOR_A_REASON.fullmatch(cell) for cell in cells):
                raise FileError(f"a cell on line {number} begins with a quote; {_TSV_REMEDY}")


def _rows(text: IO[str], header: Header, quoting: Quoting) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells."""
    number, delimiters = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal delimiters
        for line in itertools.islice(lines_of(text), header.line, None):
            if (delimiters := delimiters + line.count(header.delimiter)) > MAX_JSON_VALUES:
                raise FileError(f"line {number} has over {MAX_JSON_VALUES:,} delimiters; give one prompt a row")
            yield line + "\n"

    reader = csv.reader(
        _from_spark(lines()) if quoting == "spark" else lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=header.padded,
        strict=True,
    )
    try:
        for cells in reader:
            yield number, cells
            number, delimiters = header.line + reader.line_num + 1, 0
    except csv.Error:
        remedy = _TSV_REMEDY if header.delimiter == "\t" else 'quote the whole cell, and write "" for a quote in it'
        raise FileError(f"a quote on line {number} is not closed at the end of its cell; {remedy}") from None


def _from_spark(lines: Iterable[str]) -> Iterator[str]:
    """Spark escapes with a backslash, but only within quotes. The `escapechar` of `csv` would eat the others too."""
    is_open = False

    def rewrite(cell: re.Match[str]) -> str:
        nonlocal is_open
        is_open = not cell[2]
        return '"' + _SPARK_ESCAPE.sub(lambda escape: escape[1].replace('"', '""'), cell[1]) + cell[2]

    for line in lines:
        yield _SPARK_CELL.sub(rewrite, f'"{line}')[1:] if is_open else _SPARK_CELL.sub(rewrite, line)
