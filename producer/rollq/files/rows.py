"""A result as a row of an output file. Each name has one type, which is what table libraries need."""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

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


encode_row = msgspec.json.Encoder(enc_hook=_listed).encode


def as_row(result: Result, id: str, digest: str = "") -> Row:
    rollouts = [_rollout(rollout) for rollout in result.rollouts]
    return {**asdict(result), "id": id, "rollouts": rollouts, "digest": digest, "format": FORMAT}


def _rollout(rollout: Rollout) -> Row:
    reason = rollout.stop_reason
    return {
        **asdict(rollout),
        "stop_reason": reason if isinstance(reason, str) else None,
        "stop_token_id": reason if isinstance(reason, int) else None,
        "timing": asdict(rollout.timing),
    }
