"""A rollout as a choice of the token route, in the forms that trainers' clients read."""

import base64
import io
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq_schemas.results import Delta, Experts, Rollout, TopLogprobs

Json = dict[str, Any]
Dialect = Literal["vllm", "verifiers", "skyrl"]

# JSON has no infinity, and this is what vLLM writes for it.
_LOWEST_LOGPROB = -9999.0


class _Candidate(msgspec.Struct, gc=False):
    """vLLM names a token by `token` up to 0.31 and by `token_id` after it, and clients read one or the other."""

    token: str
    token_id: int
    logprob: float
    rank: int | None = None
    bytes: None = None


class _Position(_Candidate, gc=False):
    top_logprobs: list[_Candidate] = []


def tokens(index: int, sampled: Rollout | Delta, top: TopLogprobs | None, *, with_logprobs: bool) -> Json:
    logprobs = _logprobs(sampled, top) if with_logprobs else None
    return {"index": index, "token_ids": sampled.token_ids.tolist(), "logprobs": logprobs}


def ending(rollout: Rollout, start: int, dialect: Dialect, labels: Mapping[str, str]) -> Json:
    """What a choice has once its sample has ended. `start` is the position of the first expert row."""
    mask = rollout.sampling_mask
    return {
        "finish_reason": rollout.finish_reason,
        "stop_reason": rollout.stop_reason,
        "routed_experts": None if rollout.experts is None else experts(rollout.experts, start, dialect),
        "sampling_mask": mask and [row.tolist() for row in np.split(mask.token_ids, mask.offsets[1:-1])],
        "weight_versions": weight_versions(rollout, labels),
    }


def weight_versions(rollout: Rollout, labels: Mapping[str, str]) -> list[Json]:
    return [
        {"version": labels.get(span.weights_id, str(span.version)), "start": span.start, "end": span.end}
        | ({"stale_cache": True} if span.stale_cache else {})
        for span in rollout.versions
    ]


def _logprobs(sampled: Rollout | Delta, top: TopLogprobs | None) -> Json:
    ids, values = sampled.token_ids.tolist(), np.maximum(sampled.logprobs, _LOWEST_LOGPROB).tolist()
    top_ids = top.token_ids.tolist() if top else [[]] * len(ids)
    top_values = np.maximum(top.logprobs, _LOWEST_LOGPROB).tolist() if top else top_ids
    return {"content": list(map(_position, ids, values, top_ids, top_values))}


def _position(token: int, logprob: float, top_ids: list[int], top_values: list[float]) -> _Position:
    """As in vLLM, the sampled token leads the list. Its rank is known only if it is among the likeliest."""
    name, rank = f"token_id:{token}", top_ids.index(token) + 1 if token in top_ids else None
    listed = [_Candidate(name, token, logprob, rank)]
    for place, (id, value) in enumerate(zip(top_ids, top_values, strict=True), 1):
        if id != token:
            listed.append(_Candidate(f"token_id:{id}", id, value, place))
    return _Position(name, token, logprob, rank, None, listed)


def with_both_names(entry: Json) -> None:
    """Complete a logprob entry that some release of vLLM has written."""
    entry.setdefault("token", f"token_id:{entry.get('token_id')}")
    entry.setdefault("token_id", int(entry["token"].removeprefix("token_id:")))
    for candidate in entry.get("top_logprobs", ()):
        with_both_names(candidate)


def experts(rows: Experts, start: int, dialect: Dialect) -> str | Json:
    if dialect == "verifiers":
        return _packed(rows) | {"start": start}
    if dialect == "skyrl":
        # It refuses any type but the narrowest that holds these very rows.
        return _packed(rows.astype(np.uint8 if rows.max(initial=0) < 256 else np.int16))
    np.save(file := io.BytesIO(), rows, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def rows_in(encoded: str) -> Experts:
    """Read vLLM's form of experts."""
    rows: Experts = np.load(io.BytesIO(base64.b64decode(encoded)))
    return rows


def sample_support(rollout: Rollout, *, with_logprobs: bool) -> Json:
    """SkyRL's form of the tokens that each position could sample: the lengths of the rows, and then the rows."""
    assert rollout.top_logprobs is not None
    ids, values = rollout.top_logprobs.token_ids.copy(), rollout.top_logprobs.logprobs.copy()
    is_possible = np.isfinite(values)
    lengths = is_possible.sum(1)
    # Among equally likely tokens the sampled one may have missed the list. It takes the place of the last.
    missed = np.flatnonzero(~((ids == rollout.token_ids[:, None]) & is_possible).any(1))
    last = missed, lengths[missed] - 1
    ids[last], values[last] = rollout.token_ids[missed], rollout.logprobs[missed]
    rows = _packed(np.concatenate([lengths, ids[is_possible]]).astype(np.int32))
    return {
        "rollout_sample_support": rows | {"num_rows": len(ids), "top_k": ids.shape[1]},
        "rollout_sample_support_logprobs": _packed(values[is_possible]) if with_logprobs else None,
    }


def _packed(array: NDArray[Any]) -> Json:
    # The clients cut the data out of the response before they parse it, and look for it in the first place.
    return {"data": base64.b64encode(array.tobytes()).decode(), "shape": array.shape, "dtype": array.dtype.name}
