"""Parquet, in and out."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from rollq.bulk import FileError, optional
from rollq.bulk.rows import Row
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.results import Timing
from rollq_schemas.text import describe

# These are stored as JSON text, because their type may differ from row to row.
_JSON_COLUMNS = ("meta", "response")
_GROUP_BYTES = 16 * 1024 * 1024
_READ_ROWS, _READ_BYTES = 256, 512 * 1024 * 1024


def library() -> tuple[Any, Any]:
    return optional("pyarrow", "Parquet", "parquet"), optional("pyarrow.parquet", "Parquet", "parquet")


def batches(file: IO[bytes], row_limit: float = MAX_JOB_BYTES) -> Iterator[Any]:
    arrow, parquet = library()
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            values = max((group.column(at).num_values for at in range(group.num_columns)), default=0)
            # A run of equal values takes no room in the file, and each becomes an object of 8 bytes or more.
            size = max(group.total_byte_size, 8 * values, 1)
            if size > row_limit * max(group.num_rows, 1):
                raise FileError(f"the rows of its row group {index + 1} unpack to over the limit of 64 MiB each")
            # One value can be as large as its whole group, and a dictionary can give it to every row.
            for batch in table.iter_batches(max(1, min(_READ_ROWS, _READ_BYTES // size)), row_groups=[index]):
                if batch.nbytes > row_limit * batch.num_rows:
                    raise FileError(f"a row of its row group {index + 1} unpacks to over the limit of 64 MiB")
                yield batch
    except arrow.ArrowException as error:
        raise FileError(f"the Parquet file is damaged or cut short ({describe(error)})") from None


def read_rows(file: IO[bytes]) -> Iterator[Row]:
    for batch in batches(file, math.inf):
        for row in batch.to_pylist():
            yield row | {name: msgspec.json.decode(row[name] or "null") for name in _JSON_COLUMNS if name in row}


def convert(spool: Path, finished: Path) -> None:
    arrow, parquet = library()
    schema = _schema(arrow)
    with spool.open("rb") as file, parquet.ParquetWriter(finished, schema, compression="zstd") as writer:
        while lines := file.readlines(_GROUP_BYTES):
            # Python objects are many times the size of their text, so they are made a few at a time.
            pages = (lines[start : start + _READ_ROWS] for start in range(0, len(lines), _READ_ROWS))
            tables = [arrow.Table.from_pylist([_row(line) for line in page], schema) for page in pages]
            writer.write_table(arrow.concat_tables(tables))


def _row(line: bytes) -> Row:
    row: Row = msgspec.json.decode(line)
    if "custom_id" in row:
        raise FileError("the results of a Batch file are JSON Lines; write to a .jsonl file")
    return row | {name: msgspec.json.encode(row[name]).decode() for name in _JSON_COLUMNS if row.get(name) is not None}


def _schema(arrow: Any) -> Any:
    text, whole, many = arrow.string(), arrow.int64(), arrow.list_
    tokens, logprobs = many(arrow.int32()), many(arrow.float32())
    top = arrow.struct({"token_ids": many(tokens), "logprobs": many(logprobs)})
    span = {"version": whole, "weights_id": text, "start": whole, "end": whole, "stale_cache": arrow.bool_()}
    rollout = {
        "token_ids": tokens,
        "logprobs": logprobs,
        "experts": many(many(many(arrow.uint16()))),
        "text": text,
        "finish_reason": text,
        "stop_reason": text,
        "stop_token_id": arrow.int32(),
        "versions": many(arrow.struct(span)),
        "timing": arrow.struct(dict.fromkeys(Timing.__struct_fields__, arrow.float64())),
        "cached_tokens": whole,
        "continued": whole,
        "restarted": whole,
        "top_logprobs": top,
        "sampling_mask": arrow.struct({"token_ids": tokens, "offsets": tokens}),
        "prompt_logprobs": logprobs,
        "prompt_top_logprobs": top,
        "speculation": arrow.struct({"drafted": whole, "accepted": whole}),
    }
    return arrow.schema(
        {
            "id": text,
            "status": text,
            "error": arrow.struct({"code": text, "message": text}),
            "prompt_ids": tokens,
            "rollouts": many(arrow.struct(rollout)),
            "meta": text,
            "worker": text,
            "attempts": whole,
            "run": whole,
            "model": text,
            "logprobs_mode": text,
            "moe_layers": many(whole),
            "experts_start": whole,
            "adapter": text,
            "adapter_version": whole,
            "adapter_weights_id": text,
            "session": text,
            "tag": text,
            "fingerprint": text,
            "prompt_text": text,
            "response": text,
            "digest": text,
            "format": whole,
        }
    )
