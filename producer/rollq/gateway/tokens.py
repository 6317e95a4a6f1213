"""Tokens in and tokens out: vLLM's token route, and SkyRL's form of it.

A request becomes an ordinary job. One that a job cannot express, or that is wrong, goes to vLLM's own serving code.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from rollq.gateway import token_choices
from rollq.gateway.errors import ApiError, VllmError, from_result, no_such_model
from rollq.gateway.forwarding import Forwarding, as_written, id_header
from rollq.gateway.handling import unless_it_leaves
from rollq.gateway.queues import Queues, Served, Target
from rollq.gateway.requests import Received, checked, receive
from rollq.gateway.running import EventStream, Items, Runs, versions_header
from rollq.gateway.token_choices import Dialect, Json
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.errors import InvalidJob, JobConflict
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.results import Delta, Result
from rollq_schemas.routes import TOKEN_ROUTE
from rollq_schemas.runtime.tasks import off_loop

SKYRL_ROUTE = "/skyrl/v1/generate"

# These settings concern only the text, or the form in which vLLM's engine hands its output to its own server.
_OF_NO_CONSEQUENCE = ("output_kind", "flat_logprobs", "skip_clone", "detokenize", "spaces_between_special_tokens")
_REQUESTS_FAULTS = ("context_length", "vocabulary", "invalid_job", "unsupported")
_SUPPORT, _SUPPORT_LOGPROBS = "return_sample_support", "return_sample_support_logprobs"


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    token_ids: list[int]
    sampling_params: Json
    model: str = ""
    request_id: str = ""
    session_id: str = ""
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)


class _Asked(NamedTuple):
    """What shapes the answer."""

    body: _Body
    id: str
    model: str | None
    with_logprobs: bool
    dialect: Dialect


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _as_job(fields: Json, template: Job) -> tuple[Job, _Body]:
    """Raises `ValueError` for a request that is no plain job."""
    body = msgspec.convert(_given(fields), _Body)
    params = {name: value for name, value in _given(body.sampling_params).items() if name not in _OF_NO_CONSEQUENCE}
    n, start = params.pop("n", 1), params.pop("routed_experts_prompt_start", 0)
    sampling = msgspec.convert(params, Sampling, str_keys=True)
    if sampling.prompt_logprobs is not None or (body.stream and sampling.logprobs):
        raise ValueError("a job does not keep the ranks of a prompt's tokens, and does not stream the likeliest")
    if sampling.stop and body.sampling_params.get("detokenize") is False:
        raise ValueError("stop strings need detokenize")
    if n != 1 and sampling.temperature == 0:
        raise ValueError("n must be 1 when using greedy sampling")
    what: Json = {"n": n, "experts_start": start, "cache_salt": body.cache_salt, "stream": body.stream}
    return replace(template, prompt=body.token_ids, sampling=sampling, **what), body


def _dialect_of(request: Request, params: Json) -> Dialect:
    if request.scope["route"].path == SKYRL_ROUTE:
        return "skyrl"
    # verifiers shares vLLM's path and cannot read its experts. It comes through OpenAI's SDK, with these settings.
    has_its_settings = params.get("logprobs") == 1 and {"stop_token_ids", "skip_special_tokens"} <= params.keys()
    return "verifiers" if has_its_settings and "OpenAI/Python" in request.headers.get("user-agent", "") else "vllm"


class TokenRoutes:
    def __init__(self, queues: Queues, runs: Runs, forwarding: Forwarding, timeout: float) -> None:
        self._queues, self._runs, self._forwarding, self._timeout = queues, runs, forwarding, timeout

    async def handle(self, request: Request) -> Response:
        received = await receive(request, self._timeout)
        if not isinstance(fields := received.body, dict):
            raise VllmError(400, "the body must be JSON")
        params = fields["sampling_params"] if isinstance(fields.get("sampling_params"), dict) else {}
        dialect = _dialect_of(request, params)
        support = _take_support(fields, params) if dialect == "skyrl" else None
        target = await unless_it_leaves(request, self._queues.choose(received.model))
        try:
            if received.headers:
                raise ValueError("a job cannot choose its data-parallel rank")
            job, body = await off_loop(received.size, _as_job, fields, replace(received.job, adapter=target.adapter))
        except ValueError as error:
            return await self._by_vllm(request, received, target, str(error), dialect, support)
        await target.served.look()
        id, model = (
            f"generate-tokens-{body.request_id or job.id}",
            target.model or next(iter(target.served.names), None),
        )
        asked = _Asked(body, id, model, params.get("logprobs") is not None, dialect)
        try:
            return await self._as_a_job(request, received, target.served, job, asked, support)
        except JobConflict:
            raise
        except InvalidJob as error:
            return await self._by_vllm(request, received, target, str(error), dialect, support)

    async def _as_a_job(
        self, request: Request, received: Received, served: Served, job: Job, asked: _Asked, support: bool | None
    ) -> Response:
        items = self._runs.run(served.client, job, received.size, received.wished_id)
        if isinstance(item := await unless_it_leaves(request, anext(items)), Delta):
            return EventStream(_events(item, items, served, asked), {} if received.wished_id else id_header(job.id))
        await items.aclose()
        if item.error is not None:
            if item.error.code in _REQUESTS_FAULTS:
                raise InvalidJob(item.error.message)
            raise no_such_model(job.adapter or "") if item.error.code == "unknown_adapter" else from_result(item)
        size = sum(size_of(rollout) + 100 * rollout.token_count for rollout in item.rollouts)
        body = await off_loop(size, _whole, item, asked, await _labels(served, item), support)
        versions = sorted({span.version for rollout in item.rollouts for span in rollout.versions})
        return Response(body, 200, id_header(item.id) | versions_header(versions), "application/json")

    async def _by_vllm(
        self, request: Request, received: Received, target: Target, problem: str, dialect: Dialect, support: bool | None
    ) -> Response:
        assert isinstance(received.body, dict)
        if "x-request-id" in request.headers:
            # The job that was refused may have this id.
            fields = received.body | {"request_id": received.job.id}
            received = received._replace(job=replace(received.job, id=new_id()), body=fields, wished_id=received.job.id)
        result = await self._forwarding.forward(request, TOKEN_ROUTE, received, target)
        if not isinstance(result, Result):
            return result
        if result.response is None and result.error and result.error.code == "unsupported":
            raise VllmError(400, problem)
        if result.response is None or result.status != "done":
            return as_written(result)
        labels, size = await _labels(target.served, result), len(result.response.body)
        return as_written(result, await off_loop(size, _completed, result, dialect, labels, support))


def _take_support(fields: Json, params: Json) -> bool | None:
    """Whether SkyRL wants the logprobs of each position's candidates too, or None if it wants no candidates."""
    wanted, with_logprobs = (checked(fields.pop(name, False), bool) for name in (_SUPPORT, _SUPPORT_LOGPROBS))
    if with_logprobs and not wanted:
        raise VllmError(400, f"{_SUPPORT_LOGPROBS} requires {_SUPPORT}")
    if not wanted:
        return None
    if not isinstance(top_k := params.get("top_k"), int) or top_k <= 1:
        raise VllmError(400, f"{_SUPPORT} needs a top_k above 1")
    params["logprobs"] = top_k
    return with_logprobs


async def _labels(served: Served, result: Result) -> Mapping[str, str]:
    return await served.labels_for({one.versions[-1].weights_id for one in result.rollouts if one.versions})


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _whole(result: Result, asked: _Asked, labels: Mapping[str, str], support: bool | None) -> bytes:
    form: Json = {"with_logprobs": asked.with_logprobs, "dialect": asked.dialect, "labels": labels}
    choices = [
        token_choices.choice(index, rollout, result.experts_start, **form)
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


def _completed(result: Result, dialect: Dialect, labels: Mapping[str, str], support: bool | None) -> bytes:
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


async def _events(first: Delta, items: Items, served: Served, asked: _Asked) -> AsyncGenerator[bytes, None]:
    """A sample's last token is held back, so that it goes out with the reason for its end, as in vLLM."""
    prompt, options = asked.body.token_ids, asked.body.stream_options
    frame: Json = {"request_id": asked.id} | ({"prompt_token_ids": prompt} if asked.body.return_token_ids else {})
    held: dict[int, Delta] = {}
    counts: dict[int, int] = {}

    def event(delta: Delta, ending: Json) -> bytes:
        counts[delta.sample] = counts.get(delta.sample, 0) + len(delta.token_ids)
        logprobs = token_choices.logprobs(delta, None) if asked.with_logprobs else None
        choice = {"index": delta.sample, "token_ids": delta.token_ids.tolist(), "logprobs": logprobs} | ending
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
    labels = await _labels(served, item)
    for index, rollout in enumerate(item.rollouts):
        whole = token_choices.choice(
            index, rollout, item.experts_start, with_logprobs=False, dialect=asked.dialect, labels=labels
        )
        yield event(
            held[index], {name: value for name, value in whole.items() if name not in ("token_ids", "logprobs")}
        )
    if options.include_usage:
        usage = _usage(len(prompt), sum(counts.values()))
        yield b"data: %b\n\n" % msgspec.json.encode(frame | {"choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def _all_but_the_last(held: Delta | None, new: Delta) -> tuple[Delta, Delta]:
    ids, logprobs = (
        np.concatenate([getattr(part, name) for part in (held, new) if part]) for name in ("token_ids", "logprobs")
    )
    return replace(new, token_ids=ids[:-1], logprobs=logprobs[:-1]), replace(
        new, token_ids=ids[-1:], logprobs=logprobs[-1:]
    )
