"""Records from Parquet and Arrow files, and from the tables and iterables that a Python program holds.

Arrow's rows come back as the objects that they were made from, a few at a time.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from rollq.bulk import FileError, load_pyarrow
from rollq.bulk.records import BadRecord, Record, parse_cell
from rollq.bulk.sources import SUFFIXES, peek, suffix_of
from rollq_schemas.codec.jobs import is_missing, plain
from rollq_schemas.jobs import Job
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.text import describe, listing

# Python objects take many times the room of Arrow's arrays, so only this much is converted at once.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 512 * 1024 * 1024

_Decoder = Callable[[Any], Any]


def parquet_batches(file: IO[bytes], row_limit: float = MAX_JOB_BYTES) -> Iterator[Any]:
    arrow = load_pyarrow("Parquet")
    try:
        table = arrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            values = max((group.column(at).num_values for at in range(group.num_columns)), default=0)
            # A run of equal values takes no room in the file, and each becomes an object of 8 bytes or more.
            size = max(group.total_byte_size, 8 * values, 1)
            if size > row_limit * max(group.num_rows, 1):
                raise FileError(f"the rows of its row group {index + 1} unpack to over the limit of 64 MiB each")
            # One value can be as large as its whole group, and a dictionary can give it to every row.
            for batch in table.iter_batches(max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // size)), row_groups=[index]):
                if batch.nbytes > row_limit * batch.num_rows:
                    raise FileError(f"a row of its row group {index + 1} unpacks to over the limit of 64 MiB")
                yield batch
    except arrow.ArrowException as error:
        raise FileError(f"the Parquet file is damaged or cut short ({describe(error)})") from None


def ipc_batches(file: IO[bytes]) -> Iterator[Any]:
    """The `datasets` library saves Arrow's stream format, and the other libraries its file format."""
    arrow, is_stream = load_pyarrow("Arrow"), peek(file, 8) != b"ARROW1\0\0"
    try:
        reader = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(file)
        yield from _in_pieces(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)))
    except (arrow.ArrowException, OSError) as error:
        raise FileError(f"the Arrow file is damaged or cut short ({describe(error)})") from None


def _in_pieces(batches: Iterable[Any]) -> Iterator[Any]:
    return (batch.slice(start, _ROWS_AT_ONCE) for batch in batches for start in range(0, len(batch), _ROWS_AT_ONCE))


def read_batches(batches: Iterable[Any]) -> Iterator[Record | BadRecord]:
    """Takes record batches or tables, each small enough to become Python objects at once."""
    numbers = itertools.count(1)
    for batch in batches:
        decode = _struct_decoder(batch.schema)
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError):
            # One value that Python has no form for, such as a date after the year 9999, must cost only its own row.
            rows = [None] * len(batch)
        for index, row in enumerate(rows):
            where = f"row {next(numbers)}"
            try:
                row = row or batch.slice(index, 1).to_pylist()[0]
                yield Record(where, decode(row) if decode else row, is_padded=True)
            except (ValueError, OverflowError) as error:
                yield BadRecord(where, f"one of its values cannot be read ({error}); mend or drop that column")


def _decoder(field: Any) -> _Decoder | None:
    """`to_pylist` leaves JSON as text and a map as a list of pairs. Returns None for a type that has neither."""
    import pyarrow

    kind = field.type
    decode: _Decoder | None = None
    # A pyarrow that does not know the JSON type leaves its name in the metadata.
    extension = getattr(kind, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if extension == "arrow.json":
        decode = parse_cell
    elif pyarrow.types.is_struct(kind):
        decode = _struct_decoder(kind)
    elif pyarrow.types.is_map(kind):
        of_item = _decoder(kind.item_field) or (lambda item: item)
        return lambda pairs: None if pairs is None else {key: of_item(item) for key, item in pairs}
    elif hasattr(kind, "value_field") and (of_element := _decoder(kind.value_field)):
        return lambda items: items and [of_element(item) for item in items]
    return decode and (lambda value: None if value is None else decode(value))


def _struct_decoder(fields: Iterable[Any]) -> _Decoder | None:
    decoders = {field.name: decode for field in fields if (decode := _decoder(field))}
    return (lambda row: row | {name: decode(row[name]) for name, decode in decoders.items()}) if decoders else None


def read_objects(rows: Any, prompt_column: str) -> Iterator[Record | BadRecord]:
    """Takes a `datasets.Dataset`, a table or any iterable. An item that is no mapping is itself the prompt."""
    if hasattr(rows, "collect_schema") and not hasattr(rows, "iter_rows"):
        raise FileError("the prompts are a lazy frame; give its collect(), or the files that it reads")
    is_table = hasattr(rows, "columns") or hasattr(rows, "schema")
    if is_table and hasattr(rows, "__arrow_c_stream__") and not hasattr(rows, "itertuples"):
        return read_batches(_in_pieces(load_pyarrow("A table").RecordBatchReader.from_stream(rows)))
    # A Dataset that has a transform gives other rows than its table holds, so it is iterated like any list.
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type", "custom") != "custom":
        shown = rows.column_names if rows.format["output_all_columns"] else rows.format["columns"]
        return read_batches(rows.select_columns(shown).with_format("arrow").iter(_ROWS_AT_ONCE))
    if isinstance(rows, Mapping):
        raise FileError(f"the prompts are a mapping, with the keys {listing(map(str, rows), 5)}; give one split's rows")
    if isinstance(rows, bytes) or (not hasattr(rows, "__iter__") and not hasattr(rows, "__getitem__")):
        raise FileError(f"the prompts must be a path, a table or an iterable of rows, not {type(rows).__name__}")
    if isinstance(rows, list | tuple) and rows and all(map(_names_a_file, rows)):
        raise FileError('these prompts are the names of files; give each as a Path, or as {"prompt": name}')
    is_padded = hasattr(rows, "with_format")
    if hasattr(rows, "itertuples"):
        # A named index, such as `id`, is a column in every other form of the same table.
        frame = rows.reset_index() if any(rows.index.names) and not {*rows.index.names} & {*rows.columns} else rows
        rows = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    return (_record(f"row {at}", row, prompt_column, is_padded) for at, row in enumerate(rows, 1))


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
