"""Arrow's rows as the objects that they were made from."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from rollq.bulk import FileError, optional
from rollq.bulk.records import BadRecord, Record, parse_cell
from rollq_schemas.text import describe

ROWS_AT_ONCE = 256

_Decoder = Callable[[Any], Any]


def read_batches(batches: Iterable[Any]) -> Iterator[Record | BadRecord]:
    """Takes record batches or tables, each small enough to become Python objects at once."""
    number = 0
    for batch in batches:
        decode = _struct_decoder(batch.schema)
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError):
            # One value that Python has no form for, such as a date after the year 9999, must cost only its own row.
            rows = [None] * len(batch)
        for index, row in enumerate(rows):
            number += 1
            try:
                row = row or batch.slice(index, 1).to_pylist()[0]
                yield Record(f"row {number}", decode(row) if decode else row, is_padded=True)
            except (ValueError, OverflowError) as error:
                yield BadRecord(
                    f"row {number}", f"one of its values cannot be read ({error}); mend or drop that column"
                )


def in_pieces(batches: Iterable[Any]) -> Iterator[Any]:
    return (batch.slice(start, ROWS_AT_ONCE) for batch in batches for start in range(0, len(batch), ROWS_AT_ONCE))


def ipc_batches(file: IO[bytes], is_stream: bool) -> Iterator[Any]:
    """The `datasets` library saves a stream, and the other libraries a file."""
    arrow = optional("pyarrow", "Arrow", "parquet")
    try:
        reader = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(file)
        yield from in_pieces(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)))
    except (arrow.ArrowException, OSError) as error:
        raise FileError(f"the Arrow file is damaged or cut short ({describe(error)})") from None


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
