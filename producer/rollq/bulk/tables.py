"""CSV and TSV, as spreadsheets and people write them."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from rollq.bulk import FileError
from rollq.bulk.columns import column_key
from rollq.bulk.records import DECORATION, BadRecord, Record, clean_line
from rollq.bulk.sources import MAX_LINE_CHARS, UNDECODED, has_undecoded, lines_of
from rollq_schemas.limits import MAX_JOB_BYTES, MAX_JSON_VALUES

_DELIMITERS = ",\t;|"
# One column has no delimiter, and people do not quote its commas.
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 50
_LONGEST_HEADER = 1 << 16
_MAX_ROW_LINES = 500_000
# The lines after an unclosed quote are read twice. Only quotes that swallow one another make it more often than this.
_MAX_READINGS = 10
_UNCLOSED = 'a quote is not closed; quote the whole cell, and write "" for a quote in it'


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter."""


def headers(text: IO[str]) -> list[Header]:
    """Each of the first lines that is not blank, read as a header."""
    csv.field_size_limit(MAX_JOB_BYTES)
    found = []
    for number in range(1, _TITLE_LINES + 1):
        line = clean_line(text.readline(_LONGEST_HEADER))
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS}
        delimiter = max(splits, key=lambda d: len(splits[d]))
        if any(names := [name.strip() for name in splits[delimiter]]):
            padded = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
            found.append(Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names, padded))
    text.seek(0)
    return found


def names_a_prompt(header: Header, prompt_keys: Sequence[str]) -> bool:
    return any(column_key(name) in prompt_keys for name in header.names)


def read_table(text: IO[str], header: Header) -> Iterator[Record | BadRecord]:
    names = header.names
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise FileError(f"line {header.line} has two columns called {twice!r}; rename one")
    for number, cells in _rows(text, header):
        where = f"line {number}"
        if cells is None:
            yield BadRecord(where, _UNCLOSED)
        elif not any(bare := [cell.strip() for cell in cells]) or bare == names or _is_decoration(bare, names):
            continue
        elif any(map(has_undecoded, cells)):
            yield BadRecord(where, UNDECODED)
        elif any(bare[len(names) :]) or (len(cells) > len(names) and names[-1]):
            extra = f"it has {len(cells)} cells and the header {len(names)}"
            yield BadRecord(where, f"{extra}; put quotes around a cell that contains {header.delimiter!r}")
        else:
            columns = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            fields: dict[str, Any] = {name or f"column {at}": cell for at, (name, cell) in columns if name or cell}
            yield Record(where, fields)


def _is_decoration(cells: list[str], names: list[str]) -> bool:
    """In a table of one column, such a line may be a prompt."""
    return len(cells) == 1 < len(names) and DECORATION.fullmatch(cells[0]) is not None


def _rows(text: IO[str], header: Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and cells. After a broken row, reading goes on at the very next line."""
    fresh = enumerate(itertools.islice(lines_of(text), header.line, None), header.line + 1)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    reread = 0

    def lines() -> Iterator[str]:
        chars = delimiters = 0
        while line := again.popleft() if again else next(fresh, None):
            chars = len(line[1]) + (chars if taken else 0)
            delimiters = line[1].count(header.delimiter) + (delimiters if taken else 0)
            taken.append(line)
            if chars > MAX_LINE_CHARS or delimiters > MAX_JSON_VALUES or len(taken) > _MAX_ROW_LINES:
                if len(taken) > 1:
                    raise csv.Error("a quote that is not closed has swallowed the rows after it")
                raise FileError(f"line {line[0]} has over {MAX_JSON_VALUES:,} delimiters; give one prompt a row")
            yield line[1] if len(taken) > 1 else clean_line(line[1]) + "\n"

    while True:
        try:
            for cells in csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True):
                yield taken[0][0], cells
                taken.clear()
        except csv.Error:
            (number, line), *rest = taken
            if (reread := reread + len(rest)) > _MAX_ROW_LINES + _MAX_READINGS * (number + len(rest)):
                raise FileError(f"line {number} is one of many on which {_UNCLOSED}") from None
            # Much TSV is written with no quoting at all, so a quote may simply be text.
            yield number, clean_line(line).split("\t") if header.delimiter == "\t" else None
            again.extendleft(reversed(rest))
            taken.clear()
        else:
            return
