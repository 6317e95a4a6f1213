"""Encoding and decoding results, and the rollouts in results and checkpoints.

Arrays are stored as little-endian bytes, and come back as views of the record. The rollouts of a group have the same
expert indices for their prompt, so those rows are stored once, and only they are copied when a record is read.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
import zstandard
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from rollq_schemas.codec.envelope import Buffer, Bulk, Payload, seal_in_parts, unseal
from rollq_schemas.jobs import Sampling, StructuredOutputs
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.results import (
    Experts,
    Failure,
    Flags,
    Result,
    Rollout,
    SamplingMask,
    Scores,
    Span,
    Speculation,
    Timing,
    TopLogprobs,
)

Size = Annotated[int, Meta(ge=0)]
Width = Annotated[int, Meta(ge=1, le=65_536)]

# A group has one distinct prompt routing per weight version in it, so a few candidates are enough.
_MAX_ROW_SOURCES = 4
# A smaller array is quicker to copy than to write as a part of its own.
_BULK_BYTES = 64 * 1024
_LARGE_BYTES = 1024 * 1024
# Shared rows make the reader copy the whole array, which does not pay if it saves less than this share of a large one.
_LEAST_SAVING = 1 / 16
# Rows are compared a block at a time, so that an early difference ends the work.
_ROWS_AT_ONCE = 4096
_PLAIN_ARRAYS = {"token_ids": "<i4", "logprobs": "<f4", "prompt_ids": "<i4", "prompt_logprobs": "<f4"}


class _Top(Struct, omit_defaults=True):
    k: Width
    token_ids: memoryview
    logprobs: memoryview
    id_bytes: Literal[3, 4] = 4


class _Experts(Struct, omit_defaults=True):
    dtype: Literal["uint8", "uint16"]
    layers: Width
    top_k: Width
    rows: memoryview
    shared: tuple[Size, Size] | None = None
    """(rollout, count): `rows` follow the first `count` rows of that earlier rollout."""


class StoredRollout(Struct, kw_only=True, omit_defaults=True):
    token_ids: memoryview
    logprobs: memoryview
    finish_reason: str
    versions: list[Span]
    experts: _Experts | None = None
    text: str | None = None
    stop_reason: int | str | None = None
    timing: Timing = Timing()
    cached_tokens: Size = 0
    continued: Size = 0
    restarted: Size = 0
    top_logprobs: _Top | None = None
    sampling_mask: tuple[memoryview, memoryview] | None = None
    prompt_logprobs: memoryview | None = None
    prompt_top_logprobs: _Top | None = None
    speculation: Speculation | None = None
    kv_transfer_params: dict[str, Any] | None = None
    prompt_ids: memoryview | None = None
    constrained: bytes | None = None
    forced: bytes | None = None
    """These two have a bit for each token."""
    scores: dict[str, tuple[memoryview, _Top | None]] = {}
    reward: float | None = None


class _StoredResult(Result, frozen=True, kw_only=True, omit_defaults=True):
    """The fields that are not named here are stored as a `Result` has them."""

    prompt_ids: memoryview | None = None  # type: ignore[assignment]
    new_ids: bytes | None = None
    """A turn has these, compressed, in place of `prompt_ids`: the part of its prompt that earlier turns lack."""
    rollouts: list[StoredRollout]  # type: ignore[assignment]
    sampling: Any = None
    """vLLM's API takes values that a job may not have, such as a negative seed, so these are not checked."""
    images: list[memoryview] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    image_order: list[Size] = msgspec.field(default_factory=list)
    """Equal images are stored once, and this has the index of each of the result's."""


_decode = msgspec.msgpack.Decoder(_StoredResult).decode


class PackedResult:
    """A result that is ready to be written. It keeps only the arrays that the record needs."""

    def __init__(self, result: Result) -> None:
        fields = asdict(result)
        if result.join and result.join.omitted:
            fields["prompt_ids"], fields["new_ids"] = None, zstandard.compress(result.prompt_ids.astype("<i4").data, 1)
        else:
            fields["prompt_ids"] = packed(result.prompt_ids, "<i4")
        fields["rollouts"] = pack_rollouts(result.rollouts, len(result.prompt_ids) - result.experts_start)
        # Only a scoring job's result has no prompt of its own, and no earlier release reads one.
        if not len(result.prompt_ids) and result.join is None:
            for stored, rollout in zip(fields["rollouts"], result.rollouts, strict=True):
                stored.top_logprobs = _with_short_ids(rollout.top_logprobs)
        indices = {file: index for index, file in enumerate(dict.fromkeys(result.images))}
        fields["images"] = [packed(np.frombuffer(file, "u1"), "u1") for file in indices]
        self._stored = _StoredResult(**fields, image_order=[indices[file] for file in result.images])
        self.payload = seal_in_parts("result", self._stored)

    def as_expired(self, error: Failure) -> Payload:
        return seal_in_parts("result", replace(self._stored, status="expired", error=error))


def encode_result(result: Result) -> bytes:
    return bytes(PackedResult(result).payload)


def decode_result(payload: Buffer) -> Result:
    return unseal("result", payload, _unpack)


def _unpack(body: msgspec.Raw) -> Result:
    stored = _decode(body)
    experts = [rollout.experts for rollout in stored.rollouts if rollout.experts]
    if any(one.shared for one in experts) and sum(len(one.rows) for one in experts) > _LARGE_BYTES:
        # Shared rows will be copied out of this large record. So the rest is too, and nothing keeps the record alive.
        stored = _copied(stored)
    fields = asdict(stored)
    new_ids = fields.pop("new_ids")
    fields["prompt_ids"] = np.frombuffer(_inflated(new_ids) if stored.prompt_ids is None else stored.prompt_ids, "<i4")
    fields["rollouts"] = unpack_rollouts(stored.rollouts)
    if stored.constrained and all(rollout.constrained is None for rollout in stored.rollouts):
        # Earlier releases said it of the result as a whole.
        fields["rollouts"] = [replace(r, constrained=np.broadcast_to(True, r.token_count)) for r in fields["rollouts"]]
    files = list(map(bytes, stored.images))
    if max(stored.image_order, default=-1) >= len(files):
        raise ValueError("it names an image that it does not hold")
    fields["images"] = [files[index] for index in fields.pop("image_order")]
    if (settings := stored.sampling) is not None:
        if "structured_outputs" in settings:
            settings["structured_outputs"] = StructuredOutputs(**settings["structured_outputs"])
        fields["sampling"] = Sampling(**settings)
    for rollout in fields["rollouts"]:
        check_spans(rollout)
    return Result(**fields)


def _inflated(data: bytes) -> bytes:
    try:
        if zstandard.frame_content_size(data) > MAX_JOB_BYTES:
            raise ValueError("its prompt is larger than any job's")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def check_spans(rollout: Rollout) -> None:
    covered = 0
    for span in rollout.versions:
        covered = span.end if covered == span.start < span.end and covered >= 0 else -1
    if covered != len(rollout.token_ids):
        raise ValueError("a rollout's version spans do not cover its tokens")


def packed(array: NDArray[Any], dtype: str) -> memoryview:
    """The array as a field of a record that `seal_in_parts` will encode."""
    array = np.asarray(array, dtype)
    if array.nbytes < _BULK_BYTES:
        return memoryview(array.tobytes())
    return cast(memoryview, Bulk(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))


def size_of(rollout: Rollout) -> int:
    """The bytes of its arrays, which tell how much work it is to check or encode."""
    size = 2 * rollout.token_ids.nbytes + (0 if rollout.experts is None else rollout.experts.nbytes)
    for top in (rollout.top_logprobs, rollout.prompt_top_logprobs):
        size += 0 if top is None else 2 * top.logprobs.nbytes
    return size + sum(2 * scores.top_ids.nbytes for scores in rollout.scores.values() if scores.top_ids is not None)


def _copied(value: Any) -> Any:
    match value:
        case memoryview():
            return np.array(value).data.toreadonly()
        case _Experts(shared=(_, _)):
            return value
        case Struct():
            return type(value)(**{name: _copied(field) for name, field in asdict(value).items()})
        case list() | tuple():
            return type(value)(map(_copied, value))
    return value


def pack_rollouts(rollouts: Sequence[Rollout], prompt_rows: int) -> list[StoredRollout]:
    """Equal expert rows among the first `prompt_rows` are stored once."""
    stored, sources = [], dict[int, Experts]()
    for index, rollout in enumerate(rollouts):
        fields = asdict(rollout)
        for name, dtype in _PLAIN_ARRAYS.items():
            if fields[name] is not None:
                fields[name] = packed(fields[name], dtype)
        if rollout.experts is not None:
            fields["experts"] = _pack_experts(index, rollout.experts, prompt_rows, sources)
        if (mask := rollout.sampling_mask) is not None:
            fields["sampling_mask"] = packed(mask.token_ids, "<i4"), packed(mask.offsets, "<i4")
        fields["top_logprobs"] = _pack_top(rollout.top_logprobs)
        fields["prompt_top_logprobs"] = _pack_top(rollout.prompt_top_logprobs)
        fields["constrained"] = _pack_flags(rollout.constrained)
        fields["forced"] = _pack_flags(rollout.forced)
        fields["scores"] = {name: _pack_scores(scores) for name, scores in rollout.scores.items()}
        stored.append(StoredRollout(**fields))
    return stored


def unpack_rollouts(stored: Sequence[StoredRollout]) -> list[Rollout]:
    """Arrays are views of the record, except experts that share rows. Raises `ValueError`."""
    rollouts: list[Rollout] = []
    for item in stored:
        if len(item.token_ids) != len(item.logprobs):
            raise ValueError("a rollout does not have one logprob per token")
        fields = asdict(item)
        for name, dtype in _PLAIN_ARRAYS.items():
            if fields[name] is not None:
                fields[name] = np.frombuffer(fields[name], dtype)
        if item.experts is not None:
            fields["experts"] = _unpack_experts(item.experts, rollouts)
        if item.sampling_mask is not None:
            fields["sampling_mask"] = SamplingMask(*(np.frombuffer(data, "<i4") for data in item.sampling_mask))
        fields["top_logprobs"] = _unpack_top(item.top_logprobs)
        fields["prompt_top_logprobs"] = _unpack_top(item.prompt_top_logprobs)
        fields["constrained"] = _unpack_flags(item.constrained, len(fields["token_ids"]))
        fields["forced"] = _unpack_flags(item.forced, len(fields["token_ids"]))
        fields["scores"] = {name: _unpack_scores(*scores) for name, scores in item.scores.items()}
        rollouts.append(Rollout(**fields))
    return rollouts


def _pack_flags(flags: Flags | None) -> bytes | None:
    return None if flags is None else np.packbits(flags).tobytes()


def _unpack_flags(bits: bytes | None, count: int) -> Flags | None:
    if bits is None:
        return None
    if len(bits) != (count + 7) // 8:
        raise ValueError("a rollout does not have one flag per token")
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(np.bool_)
    flags.flags.writeable = False
    return flags


def _pack_scores(scores: Scores) -> tuple[memoryview, _Top | None]:
    ids, logprobs = scores.top_ids, scores.top_logprobs
    top = None if ids is None or logprobs is None else TopLogprobs(ids, logprobs)
    return packed(scores.logprobs, "<f4"), _pack_top(top)


def _unpack_scores(logprobs: memoryview, stored: _Top | None) -> Scores:
    top = _unpack_top(stored)
    return Scores(np.frombuffer(logprobs, "<f4"), top.token_ids if top else None, top.logprobs if top else None)


def _pack_top(top: TopLogprobs | None) -> _Top | None:
    if top is None:
        return None
    return _Top(top.token_ids.shape[1], packed(top.token_ids, "<i4"), packed(top.logprobs, "<f4"))


def _with_short_ids(top: TopLogprobs | None) -> _Top | None:
    """Redis rounds a value's size up by as much as a quarter, and three bytes an id make up for that."""
    if top is None or top.token_ids.max(initial=0) >> 24:
        return _pack_top(top)
    ids = np.ascontiguousarray(top.token_ids, "<i4").view("u1").reshape(-1, 4)[:, :3]
    return _Top(top.token_ids.shape[1], packed(ids, "u1"), packed(top.logprobs, "<f4"), id_bytes=3)


def _unpack_top(top: _Top | None) -> TopLogprobs | None:
    if top is None:
        return None
    data = np.frombuffer(top.token_ids, "u1").reshape(-1, top.id_bytes)
    if top.id_bytes == 3:
        data = np.pad(data, [(0, 0), (0, 1)])
        data.flags.writeable = False
    token_ids = data.view("<i4").reshape(-1, top.k)
    # A scoring job's result leaves out the ids that the job itself named.
    return TopLogprobs(token_ids, np.frombuffer(top.logprobs, "<f4").reshape(len(token_ids) or -1, top.k))


def _pack_experts(index: int, experts: Experts, prompt_rows: int, sources: dict[int, Experts]) -> _Experts:
    prompt = experts[:prompt_rows]
    count, source = max(((equal_rows(prompt, rows), at) for at, rows in sources.items()), default=(0, 0))
    if count < len(prompt) and len(sources) < _MAX_ROW_SOURCES:
        sources[index] = prompt
    total, layers, top_k = experts.shape
    if experts.nbytes > _LARGE_BYTES and count < _LEAST_SAVING * total:
        count = 0
    # A view of the last few rows would keep all the others in memory until the record is written.
    rows = experts[count:].copy() if count > total / 2 else experts[count:]
    shared = (source, count) if count else None
    if experts.dtype == np.uint8:
        return _Experts("uint8", layers, top_k, packed(rows, "u1"), shared)
    return _Experts("uint16", layers, top_k, packed(rows, "<u2"), shared)


def equal_rows(a: NDArray[Any], b: NDArray[Any]) -> int:
    """How many leading rows, or tokens, are the same in both."""
    length = min(len(a), len(b))
    for start in range(0, length, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, length)
        if (differs := a[start:end] != b[start:end]).any():
            return start + int(differs.reshape(end - start, -1).any(axis=1).argmax())
    return length


def _unpack_experts(stored: _Experts, earlier: Sequence[Rollout]) -> Experts:
    dtype = "u1" if stored.dtype == "uint8" else "<u2"
    rows: Experts = np.frombuffer(stored.rows, dtype).reshape(-1, stored.layers, stored.top_k)
    if stored.shared is None:
        return rows
    source, count = stored.shared
    head = earlier[source].experts if source < len(earlier) else None
    if head is None or count > len(head):
        raise ValueError("a rollout shares expert rows that are not there")
    rows = np.concatenate([head[:count], rows])
    rows.flags.writeable = False
    return rows
