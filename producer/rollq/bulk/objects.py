"""Rows that a Python program holds: a `datasets.Dataset`, a table of pandas, polars or pyarrow, or any iterable."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollq.bulk import FileError, arrow, optional
from rollq.bulk.paths import SUFFIXES
from rollq.bulk.records import BadRecord, Record
from rollq.bulk.sources import suffix_of
from rollq_schemas.codec.containers import is_missing, plain
from rollq_schemas.jobs import Job
from rollq_schemas.text import listing


def read_objects(rows: Any, prompt_column: str) -> Iterator[Record | BadRecord]:
    """An item that is no mapping is itself the prompt."""
    if hasattr(rows, "collect_schema") and not hasattr(rows, "iter_rows"):
        raise FileError("the prompts are a lazy frame; give its collect(), or the files that it reads")
    is_table = hasattr(rows, "columns") or hasattr(rows, "schema")
    if is_table and hasattr(rows, "__arrow_c_stream__") and not hasattr(rows, "itertuples"):
        reader = optional("pyarrow", "A table", "parquet").RecordBatchReader.from_stream(rows)
        return arrow.read_batches(arrow.in_pieces(reader))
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
    is_padded = hasattr(rows, "with_format")
    return (_record(f"row {at}", row, prompt_column, is_padded) for at, row in enumerate(_items(rows), 1))


def _items(rows: Any) -> Any:
    if hasattr(rows, "itertuples"):
        # A named index, such as `id`, is a column in every other form of the same table.
        rows = rows.reset_index() if any(rows.index.names) and not {*rows.index.names} & {*rows.columns} else rows
        return (dict(zip(rows.columns, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    return rows


def _names_a_file(item: object) -> bool:
    if not isinstance(item, str) or suffix_of(item) not in (*SUFFIXES, ".txt"):
        return False
    return os.path.exists(item) or ("://" in item and " " not in item)


def _record(where: str, item: Any, prompt_column: str, is_padded: bool) -> Record | BadRecord:
    if isinstance(item, Job):
        raise FileError("a row is a dict or a prompt, and no Job; give jobs to Client.submit")
    if isinstance(item, os.PathLike):
        raise FileError("give several files as a list that holds only Paths, or as one glob")
    try:
        columns = item.items() if isinstance(item, Mapping) else [(prompt_column, item)]
        # pandas holds the lists that it has from Arrow as arrays of objects.
        is_padded = is_padded or any(isinstance(one, np.ndarray) and one.dtype == object for _, one in columns)
        return Record(where, {str(name): None if is_missing(one) else plain(one) for name, one in columns}, is_padded)
    except RecursionError:
        return BadRecord(where, "it nests too deeply, or contains itself")
