"""Output as JSON Lines."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from rollq.bulk.rows import Row

# polars takes a file's types from this many rows, and fails on a later value where they had only null.
_ROWS_THAT_SET_TYPES = 100
_MAX_DEPTH = 6


def read_rows(file: IO[bytes]) -> Iterator[Row]:
    return (msgspec.json.decode(line) for line in file)


def convert(spool: Path, finished: Path) -> None:
    """Copy the rows, beginning with those that first show the type of some field."""
    leading = _first_of_each_type(spool)
    if max(leading, default=0) < _ROWS_THAT_SET_TYPES:
        shutil.copyfile(spool, finished)
        return
    with finished.open("wb") as target:
        for wanted in (True, False):
            with spool.open("rb") as lines:
                target.writelines(line for index, line in enumerate(lines) if (index in leading) is wanted)


def _first_of_each_type(spool: Path) -> set[int]:
    seen: set[tuple[str, type]] = set()
    leading: set[int] = set()
    with spool.open("rb") as file:
        for index, row in enumerate(read_rows(file)):
            before = len(seen)
            _note_types(row, "", seen, _MAX_DEPTH)
            if len(seen) > before:
                leading.add(index)
                if len(leading) == _ROWS_THAT_SET_TYPES:
                    break
    return leading


def _note_types(value: Any, path: str, seen: set[tuple[str, type]], depth: int) -> None:
    seen.add((path, type(value)))
    if isinstance(value, dict) and depth:
        for name, item in value.items():
            if item is not None:
                _note_types(item, f"{path}.{name}", seen, depth - 1)
    elif isinstance(value, list) and value and depth:
        for item in value if isinstance(value[0], dict) else itertools.islice(value, 1):
            _note_types(item, f"{path}[]", seen, depth - 1)
