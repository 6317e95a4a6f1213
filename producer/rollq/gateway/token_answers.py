"""A job's output as the token route's answer, whole or streamed."""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from rollq.gateway import token_choices
from rollq.gateway.errors import ApiError, from_result
from rollq.gateway.queues import Served
from rollq.gateway.running import Items
from rollq.gateway.token_choices import Dialect, Json
from rollq.gateway.token_requests import Body
from rollq_schemas.results import Delta, Result


class Asked(NamedTuple):
    """What shapes the answer."""

    body: Body
    id: str
    model: str | None
    with_logprobs: bool
    dialect: Dialect


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def whole(result: Result, asked: Asked, labels: Mapping[str, str], support: bool | None) -> bytes:
    choices = [
        token_choices.tokens(index, rollout, rollout.top_logprobs, with_logprobs=asked.with_logprobs)
        | token_choices.ending(rollout, result.experts_start, asked.dialect, labels)
        | ({} if support is None else token_choices.sample_support(rollout, with_logprobs=support))
        for index, rollout in enumerate(result.rollouts)
    ]
    usage = _usage(len(result.prompt_ids), sum(rollout.token_count for rollout in result.rollouts))
    answer = {
        "request_id": asked.id,
        "model": asked.model,
        "created": int(time.time()),
        "choices": choices,
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": result.rollouts[0].cached_tokens}},
        "prompt_token_ids": asked.body.token_ids if asked.body.return_token_ids else None,
    }
    return msgspec.json.encode(answer | dict.fromkeys(("prompt_logprobs", "mm_placeholders", "kv_transfer_params")))


def completed(result: Result, dialect: Dialect, labels: Mapping[str, str], support: bool | None) -> bytes:
    """vLLM's own answer, with what the answers to jobs have."""
    assert result.response is not None
    answer: Json = result.response.json()
    for choice, rollout in zip(answer["choices"], result.rollouts, strict=True):
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            token_choices.with_both_names(entry)
        if dialect != "vllm" and rollout.experts is not None:
            shown = token_choices.rows_in(choice["routed_experts"])
            choice["routed_experts"] = token_choices.experts(shown, len(rollout.experts) - len(shown), dialect)
        choice["weight_versions"] = token_choices.weight_versions(rollout, labels)
        if support is not None:
            choice |= token_choices.sample_support(rollout, with_logprobs=support)
    return msgspec.json.encode(answer)


async def events(first: Delta, items: Items, served: Served, asked: Asked) -> AsyncGenerator[bytes, None]:
    """A sample's last token is held back, so that it goes out with the reason for its end, as in vLLM."""
    prompt, options = asked.body.token_ids, asked.body.stream_options
    frame: Json = {"request_id": asked.id} | ({"prompt_token_ids": prompt} if asked.body.return_token_ids else {})
    held: dict[int, Delta] = {}
    counts: dict[int, int] = {}

    def event(delta: Delta, ending: Json) -> bytes:
        counts[delta.sample] = counts.get(delta.sample, 0) + len(delta.token_ids)
        choice = token_choices.tokens(delta.sample, delta, None, with_logprobs=asked.with_logprobs) | ending
        is_counted = options.include_usage and options.continuous_usage_stats
        chunk = frame | {
            "choices": [choice],
            "usage": _usage(len(prompt), counts[delta.sample]) if is_counted else None,
        }
        frame.pop("prompt_token_ids", None)
        return b"data: %b\n\n" % msgspec.json.encode(chunk)

    item: Delta | Result = first
    async with contextlib.aclosing(items):
        while isinstance(item, Delta):
            if item.restarted:
                raise ApiError(500, "stream_broken", "a sample had to start again after a part was sent; send it again")
            ready, held[item.sample] = _all_but_the_last(held.get(item.sample), item)
            if len(ready.token_ids):
                yield event(ready, {"finish_reason": None})
            item = await anext(items)
    if item.status != "done":
        raise from_result(item)
    labels = await served.labels_for(item)
    for index, rollout in enumerate(item.rollouts):
        yield event(held[index], token_choices.ending(rollout, item.experts_start, asked.dialect, labels))
    if options.include_usage:
        usage = _usage(len(prompt), sum(counts.values()))
        yield b"data: %b\n\n" % msgspec.json.encode(frame | {"choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def _all_but_the_last(held: Delta | None, new: Delta) -> tuple[Delta, Delta]:
    parts = [new] if held is None else [held, new]
    ids, logprobs = np.concatenate([one.token_ids for one in parts]), np.concatenate([one.logprobs for one in parts])
    ready = replace(new, token_ids=ids[:-1], logprobs=logprobs[:-1])
    return ready, replace(new, token_ids=ids[-1:], logprobs=logprobs[-1:])
