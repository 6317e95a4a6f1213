"""Encoding and decoding results."""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from rollq_schemas.codec.envelope import seal, unseal
from rollq_schemas.codec.rollouts import StoredRollout, pack_rollouts, packed, unpack_rollouts
from rollq_schemas.results import ApiResponse, Ending, Failure, Result, Rollout


class _StoredResult(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    status: Ending
    prompt_ids: memoryview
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


_decode = msgspec.msgpack.Decoder(_StoredResult).decode


def encode_result(result: Result) -> bytes:
    fields = asdict(result)
    fields["prompt_ids"] = packed(result.prompt_ids, "<i4")
    fields["rollouts"] = pack_rollouts(result.rollouts, len(result.prompt_ids) - result.experts_start)
    return seal("result", _StoredResult(**fields))


def decode_result(payload: bytes) -> Result:
    return unseal("result", payload, _unpack)


def _unpack(body: msgspec.Raw) -> Result:
    stored = _decode(body)
    fields = asdict(stored)
    fields["prompt_ids"] = np.frombuffer(stored.prompt_ids, "<i4")
    fields["rollouts"] = unpack_rollouts(stored.rollouts)
    for rollout in fields["rollouts"]:
        check_spans(rollout)
    return Result(**fields)


def check_spans(rollout: Rollout) -> None:
    covered = 0
    for span in rollout.versions:
        covered = span.end if covered == span.start < span.end and covered >= 0 else -1
    if covered != len(rollout.token_ids):
        raise ValueError("a rollout's version spans do not cover its tokens")
