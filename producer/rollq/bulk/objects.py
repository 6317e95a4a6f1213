"""Rows that a Python program holds: a `datasets.Dataset`, a table of pandas, polars or pyarrow, or any iterable."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from rollq.bulk import FileError, arrow
from rollq.bulk.paths import DATA_SUFFIXES, suffix_of
from rollq.bulk.records import BadRecord, Record
from rollq_schemas.codec.containers import is_missing, plain
from rollq_schemas.jobs import Job
from rollq_schemas.text import listing


def read_objects(rows: Any, prompt_column: str) -> Iterator[Record | BadRecord]:
    """An item that is no mapping is itself the prompt."""
    if hasattr(rows, "to_batches"):
        return arrow.read_batches(arrow.in_pieces(rows.to_batches()))
    # A Dataset that has a transform gives other rows than its table holds, so it is iterated like any list.
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type", "custom") != "custom":
        shown = rows.column_names if rows.format["output_all_columns"] else rows.format["columns"]
        return arrow.read_batches(rows.select_columns(shown).with_format("arrow").iter(arrow.ROWS_AT_ONCE))
    if isinstance(rows, Mapping):
        raise FileError(f"the prompts are a mapping, with the keys {listing(map(str, rows), 5)}; give one split's rows")
    if isinstance(rows, bytes) or (not hasattr(rows, "__iter__") and not hasattr(rows, "__getitem__")):
        raise FileError(f"the prompts must be a path, a table or an iterable of rows, not {type(rows).__name__}")
    if isinstance(rows, list | tuple) and rows and all(map(_names_a_file, rows)):
        raise FileError('these prompts are the names of files; give each as a Path, or as {"prompt": name}')
    is_padded = hasattr(rows, "iter_rows") or hasattr(rows, "with_format")
    return (_record(f"row {at}", row, prompt_column, is_padded) for at, row in enumerate(_items(rows), 1))


def _items(rows: Any) -> Any:
    if hasattr(rows, "iter_rows"):
        return rows.iter_rows(named=True)
    if hasattr(rows, "itertuples"):
        return (dict(zip(rows.columns, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    return rows


def _names_a_file(item: object) -> bool:
    if not isinstance(item, str) or suffix_of(item) not in (*DATA_SUFFIXES, ".txt"):
        return False
    return os.path.exists(item) or ("://" in item and " " not in item)


def _record(where: str, item: Any, prompt_column: str, is_padded: bool) -> Record | BadRecord:
    if isinstance(item, Job):
        raise FileError("a row is a dict or a prompt, and no Job; give jobs to Client.submit")
    try:
        columns = item.items() if isinstance(item, Mapping) else [(prompt_column, item)]
        return Record(where, {str(name): None if is_missing(one) else plain(one) for name, one in columns}, is_padded)
    except RecursionError:
        return BadRecord(where, "it nests too deeply, or contains itself")
