"""A result as a row of an output, and files of such rows as JSON Lines or Parquet.

Each field has one type, which is what table libraries need. The results of an OpenAI Batch file have OpenAI's layout.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from rollq.bulk import FileError
from rollq.bulk.arrow import parquet_batches
from rollq.bulk.weights import Weights, weights_of
from rollq.training.archive_rows import spans_type, write_parquet
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.jobs import Job
from rollq_schemas.limits import FORMAT, MAX_VERSION
from rollq_schemas.results import NO_TOKENS, Failure, Result, Rollout, TerminalState, Timing

Row = dict[str, Any]

# A job from a Batch file has this as its meta, which tells whoever collects the result what layout the row takes.
BATCH_MARK = "openai-batch"
BATCH_NEEDS_JSON = "the results of a Batch file are JSON Lines; write to a .jsonl file"
# polars takes a file's types from this many rows, and fails on a later value where they had only null.
_ROWS_THAT_SET_TYPES = 100
# This reaches every field of a result, and bounds the work on a deeply nested meta.
_MAX_DEPTH = 6
# In Parquet these are JSON text, because their type may differ from row to row.
_JSON_COLUMNS = ("meta", "response")
# A file's prompts make no turns, and are sampled as their rows and the run say. The input has their images.
_NO_COLUMNS = (
    *("join", "sampling", "constrained", "model_type", "tokenizer"),
    *("images", "mm_processor_kwargs", "other_media"),
)
# A row group is held in memory while it is written.
_GROUP_BYTES = 16 * 1024 * 1024


def _json_form(value: object) -> object:
    # A job's meta may have these as keys, which JSON lacks, and its row must still be written.
    if isinstance(value, bool | tuple | None):
        return json.dumps(value, default=repr)
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"{type(value).__name__} has no JSON form")
    if value.dtype.kind == "f":
        # JSON has no infinity, and null would not sort as the least likely.
        return np.maximum(value, np.finfo(np.float32).min).tolist()
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_json_form).encode
# JSON allows these unescaped and models write them, but `str.splitlines` would cut a row there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def encode_row(row: object) -> bytes:
    line = _encode(row)
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            line = line.replace(raw, escaped)
    return line


def as_row(result: Result, id: str, digest: str = "") -> Row:
    if _is_from_batch(result):
        return _batch_row(result, id, digest)
    fields = {name: value for name, value in asdict(result).items() if name not in _NO_COLUMNS}
    fields["response"] = result.response and _body(result.response.body)
    return {**fields, "id": id, "rollouts": [*map(_rollout, result.rollouts)], "digest": digest, "format": FORMAT}


def _rollout(rollout: Rollout) -> Row:
    reason, fields = rollout.stop_reason, asdict(rollout)
    # Only API requests, KV transfers and trainers need these.
    for name in ("prompt_ids", "kv_transfer_params", "scores", "reward", "constrained", "forced"):
        del fields[name]
    return {
        **fields,
        "stop_reason": reason if isinstance(reason, str) else None,
        "stop_token_id": reason if isinstance(reason, int) else None,
        "versions": [asdict(span) for span in rollout.versions],
        "timing": asdict(rollout.timing),
    }


def _batch_row(result: Result, id: str, digest: str) -> Row:
    response = result.response
    answer = response and {"status_code": response.status, "request_id": result.id, "body": _body(response.body)}
    return {
        "id": f"batch_req_{hashlib.sha256(result.id.encode()).hexdigest()[:24]}",
        "custom_id": id,
        "response": answer,
        "error": result.error,
        "rollq": {
            "status": result.status,
            "model": result.model,
            "versions": [version for version, _ in response.versions] if response else [],
            "weights": weights_of(result),
            "digest": digest,
            "format": FORMAT,
        },
    }


def _body(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return data.decode(errors="replace")


def refused_request(id: str, problem: str, tag: str) -> Result:
    """The result of a line of a Batch file that cannot become a job."""
    error = Failure("invalid_request", problem)
    return Result(id=id, status="failed", error=error, prompt_ids=NO_TOKENS, meta=[BATCH_MARK], tag=tag)


def refusal_digest(id: str, problem: str, **fields: Any) -> str:
    """Stored outputs and queues of format 1 know such a line by the digest of this stand-in job."""
    job = Job(id=id, prompt=[0], deadline=1e-9, min_version=MAX_VERSION, meta=[BATCH_MARK, problem], **fields)
    return encode_job(job).digest


def _is_from_batch(result: Result) -> bool:
    return isinstance(result.meta, list) and result.meta[:1] == [BATCH_MARK]


def explained(result: Result) -> Result:
    """A queue may still hold a stand-in job of format 1, which has expired with its line's problem in its meta."""
    if _is_from_batch(result) and len(result.meta) > 1:
        return replace(result, status="failed", error=Failure("invalid_request", str(result.meta[1])))
    return result


class _WrittenSpan(msgspec.Struct):
    """Unlike `Span`, it takes a null `stale_cache`, which the first release's rows get in a new Parquet file."""

    version: int
    weights_id: str


class _WrittenRollout(msgspec.Struct):
    versions: list[_WrittenSpan] = []


class WrittenRow(msgspec.Struct):
    """The fields by which a later command recognises a row."""

    id: str
    status: TerminalState
    error: Failure | None
    model: str | None
    digest: str
    rollouts: list[_WrittenRollout] = []
    adapter: str | None = None
    adapter_version: int | None = None
    adapter_weights_id: str | None = None
    # Only the rows of a Batch file have these two.
    weights: Weights | None = None
    versions: list[int] = []

    @classmethod
    def of(cls, row: Row) -> "WrittenRow":
        if isinstance(row, dict) and isinstance(row.get("rollq"), dict):
            row = {**row["rollq"], "id": row.get("custom_id"), "error": row.get("error")}
        return msgspec.convert(row, cls)

    def made_by(self) -> Weights | None:
        if spans := [(span.version, span.weights_id) for rollout in self.rollouts for span in rollout.versions]:
            return Weights(*max(spans), self.adapter, self.adapter_version, self.adapter_weights_id)
        return self.weights or (Weights(max(self.versions), None) if self.versions else None)


def read_rows(file: IO[bytes], is_parquet: bool) -> Iterator[Row]:
    if not is_parquet:
        return map(msgspec.json.decode, file)
    rows = (row for batch in parquet_batches(file, math.inf) for row in batch.to_pylist())
    return (
        row | {name: msgspec.json.decode(row[name] or "null") for name in _JSON_COLUMNS if name in row} for row in rows
    )


def spool_to_jsonl(spool: Path, finished: Path) -> None:
    """Copy the rows, beginning with those that first show the type of some field."""
    seen: set[tuple[str, type]] = set()
    leading: set[int] = set()
    with spool.open("rb") as lines:
        for index, line in enumerate(lines):
            before = len(seen)
            _note_types(msgspec.json.decode(line), "", seen, _MAX_DEPTH)
            if len(seen) > before:
                leading.add(index)
                if len(leading) == _ROWS_THAT_SET_TYPES:
                    break
    if max(leading, default=0) < _ROWS_THAT_SET_TYPES:
        shutil.copyfile(spool, finished)
        return
    with finished.open("wb") as target:
        for wanted in (True, False):
            with spool.open("rb") as lines:
                target.writelines(line for index, line in enumerate(lines) if (index in leading) is wanted)


def _note_types(value: Any, path: str, seen: set[tuple[str, type]], depth: int) -> None:
    seen.add((path, type(value)))
    if isinstance(value, dict) and depth:
        for name, item in value.items():
            if item is not None:
                _note_types(item, f"{path}.{name}", seen, depth - 1)
    elif isinstance(value, list) and value and depth:
        for item in value if isinstance(value[0], dict) else value[:1]:
            _note_types(item, f"{path}[]", seen, depth - 1)


def spool_to_parquet(spool: Path, finished: Path) -> None:
    import pyarrow

    with spool.open("rb") as file:
        groups = iter(lambda: file.readlines(_GROUP_BYTES), [])
        write_parquet(finished, _schema(pyarrow), (map(_parquet_row, lines) for lines in groups))


def _parquet_row(line: bytes) -> Row:
    row: Row = msgspec.json.decode(line)
    if "custom_id" in row:
        raise FileError(BATCH_NEEDS_JSON)
    return row | {name: msgspec.json.encode(row[name]).decode() for name in _JSON_COLUMNS if row.get(name) is not None}


def _schema(arrow: Any) -> Any:
    text, whole, many = arrow.string(), arrow.int64(), arrow.list_
    tokens, logprobs = many(arrow.int32()), many(arrow.float32())
    top = arrow.struct({"token_ids": many(tokens), "logprobs": many(logprobs)})
    rollout = {
        "token_ids": tokens,
        "logprobs": logprobs,
        "experts": many(many(many(arrow.uint16()))),
        "text": text,
        "finish_reason": text,
        "stop_reason": text,
        "stop_token_id": arrow.int32(),
        "versions": spans_type(arrow),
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
