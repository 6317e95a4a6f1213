"""A result as a row of an output file. Each name has one type, which is what table libraries need."""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from rollq.bulk import openai_batch
from rollq_schemas.limits import FORMAT
from rollq_schemas.results import Result, Rollout

Row = dict[str, Any]


def _listed(array: object) -> object:
    if not isinstance(array, np.ndarray):
        raise NotImplementedError(f"{type(array).__name__} has no JSON form")
    if array.dtype.kind == "f":
        # JSON has no infinity, and null would not sort as the least likely.
        return np.maximum(array, np.finfo(np.float32).min).tolist()
    return array.tolist()


_encode = msgspec.json.Encoder(enc_hook=_listed).encode
# JSON allows these unescaped and models write them, but `str.splitlines` would cut a row there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def encode_row(row: object) -> bytes:
    line = _encode(row)
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            line = line.replace(raw, escaped)
    return line


def as_row(result: Result, id: str, digest: str = "") -> Row:
    if openai_batch.is_marked(result):
        return openai_batch.as_row(result, id, digest)
    rollouts = [_rollout(rollout) for rollout in result.rollouts]
    fields = asdict(result)
    # A file's prompts make no turns, and are sampled as their rows and the run say.
    del fields["join"], fields["sampling"], fields["constrained"]
    fields["response"] = result.response and openai_batch.body_of(result.response.body)
    return {**fields, "id": id, "rollouts": rollouts, "digest": digest, "format": FORMAT}


def _rollout(rollout: Rollout) -> Row:
    reason, fields = rollout.stop_reason, asdict(rollout)
    # Only API requests and KV transfers fill these, and a file of prompts makes neither.
    del fields["prompt_ids"], fields["kv_transfer_params"]
    return {
        **fields,
        "stop_reason": reason if isinstance(reason, str) else None,
        "stop_token_id": reason if isinstance(reason, int) else None,
        "versions": [asdict(span) for span in rollout.versions],
        "timing": asdict(rollout.timing),
    }
