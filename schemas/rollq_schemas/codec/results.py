"""Encoding and decoding results."""

from typing import Any

import msgspec
import numpy as np
import zstandard
from msgspec.structs import asdict, replace

from rollq_schemas.codec.envelope import seal_in_parts, unseal
from rollq_schemas.codec.parts import Buffer, Payload
from rollq_schemas.codec.rollouts import StoredRollout, detached, pack_rollouts, packed, unpack_rollouts
from rollq_schemas.jobs import Sampling, StructuredOutputs
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.results import ApiResponse, Ending, Failure, Join, Result, Rollout


class _StoredResult(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    status: Ending
    prompt_ids: memoryview | None = None
    rollouts: list[StoredRollout]
    error: Failure | None = None
    meta: Any = None
    worker: str | None = None
    attempts: int = 0
    run: int = 1
    model: str | None = None
    logprobs_mode: str | None = None
    moe_layers: list[int] = []
    experts_start: int = 0
    adapter: str | None = None
    adapter_version: int | None = None
    session: str | None = None
    tag: str | None = None
    fingerprint: str | None = None
    response: ApiResponse | None = None
    adapter_weights_id: str | None = None
    sampling: Any = None
    """vLLM's API takes values that a job may not have, such as a negative seed, so these are not checked."""
    constrained: bool = False
    join: Join | None = None
    prompt_text: str | None = None
    new_ids: bytes | None = None
    """A turn has these, compressed, in place of `prompt_ids`. So an earlier release refuses it, and takes no part of a
    prompt for the whole."""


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
        self._stored = _StoredResult(**fields)
        self.payload = seal_in_parts("result", self._stored)

    def as_expired(self, error: Failure) -> Payload:
        return seal_in_parts("result", replace(self._stored, status="expired", error=error))


def encode_result(result: Result) -> bytes:
    return bytes(PackedResult(result).payload)


def decode_result(payload: Buffer) -> Result:
    return unseal("result", payload, _unpack)


def _unpack(body: msgspec.Raw) -> Result:
    stored = _decode(body)
    stored = detached(stored, stored.rollouts)
    fields = asdict(stored)
    new_ids = fields.pop("new_ids")
    fields["prompt_ids"] = np.frombuffer(_inflated(new_ids) if stored.prompt_ids is None else stored.prompt_ids, "<i4")
    fields["rollouts"] = unpack_rollouts(stored.rollouts)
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
