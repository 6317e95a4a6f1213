"""Tokens in and tokens out: vLLM's token route, and SkyRL's form of it.

A request becomes an ordinary job, and the gateway writes the answer from its rollouts. A request that a job cannot
express, or that is wrong, goes to vLLM's own serving code instead, so that the client gets vLLM's answer or error.
Either way, each choice gets its weight versions, and its experts in the form that the path or a header names.
"""

import base64
import contextlib
import functools
import io
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response

from rollq.gateway.errors import ApiError, VllmError, from_result, no_such_model
from rollq.gateway.jobs import LAST_EVENT, as_event, as_written, headers_of, is_answered, job_route, run, run_in_vllm
from rollq.gateway.queues import Gateway, Served, Target
from rollq.gateway.requests import Json, Received, checked
from rollq_schemas.codec.results import size_of
from rollq_schemas.errors import InvalidJob, JobConflict
from rollq_schemas.jobs import TOKEN_ROUTE, Job, Sampling, new_id
from rollq_schemas.results import Delta, Experts, Result, Rollout, TopLogprobs
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import listing, printable

log = logging.getLogger("rollq")

SKYRL_ROUTE = "/skyrl/v1/generate"

# These settings concern only the text, or the form in which vLLM's engine hands its output to its own server.
_IGNORED_SETTINGS = ("output_kind", "flat_logprobs", "skip_clone", "detokenize", "spaces_between_special_tokens")
_JOBS_SETTINGS = {*Sampling.__struct_fields__, "n", "routed_experts_prompt_start"}
# A job that fails with one of these codes came from a wrong request.
_WRONG_REQUEST = ("context_length", "vocabulary", "invalid_job", "unsupported")
# JSON has no infinity, and this is what vLLM writes for it.
_LOWEST_LOGPROB = -9999.0
# This is about the size of a token's logprob entry in JSON.
_BYTES_PER_ENTRY = 100


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    """The fields that a job can express."""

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


@job_route
async def generate(gateway: Gateway, request: Request, received: Received) -> Response:
    call, target = _TokenRequest(request, received), await gateway.choose(received.model)
    try:
        return await call.as_a_job(target)
    except JobConflict:
        raise
    except (InvalidJob, msgspec.ValidationError) as error:
        await _refuse_unknown_settings(target.served, call.settings, gateway.timeout)
        return await call.by_vllm(target, str(error))


class _TokenRequest:
    _body: _Body
    """It is set once the request has turned out to be a job."""

    def __init__(self, request: Request, received: Received) -> None:
        if not isinstance(fields := received.body, dict):
            raise VllmError(400, "the body must be JSON")
        params = fields["sampling_params"] if isinstance(fields.get("sampling_params"), dict) else {}
        self._request, self._received, self._fields, self._params = request, received, fields, params
        self._is_skyrl = request.state.route == SKYRL_ROUTE
        self._support = _take_support(fields, params) if self._is_skyrl else None
        # verifiers calls vLLM's path and cannot read vLLM's form of the experts, so its users set this header.
        if (form := request.headers.get("x-rollq-experts")) not in (None, "packed"):
            raise VllmError(400, "X-Rollq-Experts must be `packed`; leave the header out to get vLLM's form")
        self._packs_experts = form is not None
        self.settings = {name: value for name, value in _given(params).items() if name not in _IGNORED_SETTINGS}
        self._last_tokens: dict[int, Delta] = {}
        self._streamed: Counter[int] = Counter()

    async def as_a_job(self, target: Target) -> Response:
        """Raises `InvalidJob` or `ValidationError` for a request that is not an ordinary job."""
        served, job = target.served, await off_loop(self._received.size, self._job, target.adapter)
        result = await run(served, job, self._received, functools.partial(self._events, served))
        if not isinstance(result, Result):
            return result
        if result.error is not None and not is_answered(result):
            if result.error.code in _WRONG_REQUEST:
                raise InvalidJob(result.error.message)
            raise no_such_model(job.adapter) if result.error.code == "unknown_adapter" else from_result(result)
        size = sum(size_of(rollout) + _BYTES_PER_ENTRY * rollout.token_count for rollout in result.rollouts)
        labels, model = await served.labels_for(result), target.model or next(iter(served.names), None)
        body = await off_loop(size, self._whole, result, model, labels)
        return Response(body, 200, headers_of(result), "application/json")

    async def by_vllm(self, target: Target, problem: str) -> Response:
        received = self._received
        if "x-request-id" in self._request.headers:
            received = received._replace(body=self._fields | {"request_id": received.job.id}, wished_id=received.job.id)
        # A job that a worker has refused keeps its id, so this one may need another.
        result = await run_in_vllm(TOKEN_ROUTE, received._replace(job=replace(received.job, id=new_id())), target)
        if not isinstance(result, Result):
            return result
        if (response := result.response) is None and result.error and result.error.code == "unsupported":
            raise VllmError(400, problem)
        if response is None or not is_answered(result):
            return as_written(result)
        _warn_once(problem)
        labels = await target.served.labels_for(result)
        body = await off_loop(len(response.body), self._completed, response.body, result.rollouts, labels)
        return Response(body, 200, headers_of(result), "application/json")

    def _job(self, adapter: str | None) -> Job:
        self._body = body = msgspec.convert(_given(self._fields), _Body)
        settings = dict(self.settings)
        n, start = settings.pop("n", 1), settings.pop("routed_experts_prompt_start", 0)
        sampling = msgspec.convert(settings, Sampling, str_keys=True)
        if self._received.headers:
            raise InvalidJob("a job cannot choose its data-parallel rank")
        if sampling.prompt_logprobs is not None or (body.stream and sampling.logprobs):
            raise InvalidJob("a job does not keep the ranks of a prompt's tokens, and does not stream the likeliest")
        if sampling.stop and self._params.get("detokenize") is False:
            raise InvalidJob("stop strings need detokenize")
        if n != 1 and sampling.temperature == 0:
            raise InvalidJob("n must be 1 when using greedy sampling")
        job = replace(self._received.job, prompt=body.token_ids, sampling=sampling, n=n, adapter=adapter)
        return replace(job, experts_start=start, cache_salt=body.cache_salt, stream=body.stream)

    def _whole(self, result: Result, model: str | None, labels: Mapping[str, str]) -> bytes:
        choices = [
            self._choice(index, rollout, rollout.top_logprobs) | self._ending(rollout, result.experts_start, labels)
            for index, rollout in enumerate(result.rollouts)
        ]
        usage = self._usage(sum(rollout.token_count for rollout in result.rollouts))
        answer = {
            "request_id": self._id,
            "model": model,
            "created": int(time.time()),
            "choices": choices,
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": result.rollouts[0].cached_tokens}},
            "prompt_token_ids": self._body.token_ids if self._body.return_token_ids else None,
        }
        return msgspec.json.encode(answer | dict.fromkeys(("prompt_logprobs", "mm_placeholders", "kv_transfer_params")))

    def _completed(self, body: bytes, rollouts: list[Rollout], labels: Mapping[str, str]) -> bytes:
        """vLLM's own answer, with what the answers to jobs have."""
        answer: Json = msgspec.json.decode(body)
        for choice, rollout in zip(answer["choices"], rollouts, strict=True):
            for position in (choice.get("logprobs") or {}).get("content") or ():
                for entry in (position, *position.get("top_logprobs", ())):
                    entry.setdefault("token", f"token_id:{entry.get('token_id')}")
                    entry.setdefault("token_id", int(entry["token"].removeprefix("token_id:")))
            if rollout.experts is not None and (self._is_skyrl or self._packs_experts):
                # vLLM shows the rows from the position that was asked for, and the rollout has them all.
                shown = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
                choice["routed_experts"] = self._experts(shown, len(rollout.experts) - len(shown))
            choice |= self._additions(rollout, labels)
        return msgspec.json.encode(answer)

    async def _events(self, served: Served, item: Delta | Result) -> bytes:
        """A sample's last token is held back, so that it goes out with the reason for its end, as in vLLM."""
        if isinstance(item, Result):
            labels, start = await served.labels_for(item), item.experts_start
            events = [
                self._event(self._last_tokens.get(index, Delta(sample=index)), self._ending(rollout, start, labels))
                for index, rollout in enumerate(item.rollouts)
            ]
            if self._body.stream_options.include_usage:
                usage = self._usage(self._streamed.total())
                events.append(as_event({"request_id": self._id, "choices": [], "usage": usage}))
            return b"".join([*events, LAST_EVENT])
        if item.restarted:
            raise ApiError(500, "stream_broken", "a sample had to start again after a part was sent; send it again")
        ids, logprobs = item.token_ids, item.logprobs
        if (held := self._last_tokens.get(item.sample)) is not None:
            ids, logprobs = np.concatenate([held.token_ids, ids]), np.concatenate([held.logprobs, logprobs])
        self._last_tokens[item.sample] = replace(item, token_ids=ids[-1:], logprobs=logprobs[-1:])
        ready = replace(item, token_ids=ids[:-1], logprobs=logprobs[:-1])
        return self._event(ready, {"finish_reason": None}) if len(ids) > 1 else b""

    def _event(self, delta: Delta, ending: Json) -> bytes:
        body, options = self._body, self._body.stream_options
        prompt = {"prompt_token_ids": body.token_ids} if body.return_token_ids and not self._streamed else {}
        self._streamed[delta.sample] += len(delta.token_ids)
        is_counted = options.include_usage and options.continuous_usage_stats
        usage = self._usage(self._streamed[delta.sample]) if is_counted else None
        choice = self._choice(delta.sample, delta, None) | ending
        return as_event({"request_id": self._id, **prompt, "choices": [choice], "usage": usage})

    @property
    def _id(self) -> str:
        return f"generate-tokens-{self._body.request_id or self._received.job.id}"

    def _usage(self, output: int) -> Json:
        prompt = len(self._body.token_ids)
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}

    def _choice(self, index: int, sampled: Rollout | Delta, top: TopLogprobs | None) -> Json:
        ids, logprobs = sampled.token_ids.tolist(), None
        if "logprobs" in self.settings:
            values = np.maximum(sampled.logprobs, _LOWEST_LOGPROB).tolist()
            top_ids = top.token_ids.tolist() if top else [[]] * len(ids)
            top_values = np.maximum(top.logprobs, _LOWEST_LOGPROB).tolist() if top else top_ids
            logprobs = {"content": list(map(_position, ids, values, top_ids, top_values))}
        return {"index": index, "token_ids": ids, "logprobs": logprobs}

    def _ending(self, rollout: Rollout, experts_start: int, labels: Mapping[str, str]) -> Json:
        """What a choice has once its sample has ended."""
        mask = rollout.sampling_mask
        return {
            "finish_reason": rollout.finish_reason,
            "stop_reason": rollout.stop_reason,
            "routed_experts": None if rollout.experts is None else self._experts(rollout.experts, experts_start),
            "sampling_mask": mask and [row.tolist() for row in np.split(mask.token_ids, mask.offsets[1:-1])],
        } | self._additions(rollout, labels)

    def _additions(self, rollout: Rollout, labels: Mapping[str, str]) -> Json:
        """What a choice has beyond vLLM's."""
        spans = [
            {"version": labels.get(span.weights_id, str(span.version)), "start": span.start, "end": span.end}
            | ({"stale_cache": True} if span.stale_cache else {})
            for span in rollout.versions
        ]
        support = {} if self._support is None else _sample_support(rollout, with_logprobs=self._support)
        return {"weight_versions": spans} | support

    def _experts(self, rows: Experts, start: int) -> str | Json:
        """`start` is the position of the first row."""
        if self._is_skyrl:
            # It refuses any type but the narrowest that holds these very rows.
            return _packed(rows.astype(np.uint8 if rows.max(initial=0) < 256 else np.int16))
        if self._packs_experts:
            return _packed(rows) | {"start": start}
        np.save(file := io.BytesIO(), rows, allow_pickle=False)
        return base64.b64encode(file.getbuffer()).decode()


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


@functools.lru_cache(256)
def _warn_once(problem: str) -> None:
    log.warning("vLLM's own code answered a token request, and it ignores unknown fields: %s", printable(problem))


async def _refuse_unknown_settings(served: Served, settings: Json, timeout: float) -> None:
    """vLLM would drop them without a word, and sample in another way than the trainer believes."""
    if not (unusual := settings.keys() - _JOBS_SETTINGS):
        return
    document = await served.vllms_description(timeout)

    def properties(schema: Json) -> Any:
        name = schema.get("$ref", "").rpartition("/")[2]
        return (document["components"]["schemas"][name] if name else schema)["properties"]

    # The document may be turned off, or may not say which settings there are.
    with contextlib.suppress(KeyError):
        body = document["paths"][TOKEN_ROUTE]["post"]["requestBody"]["content"]["application/json"]["schema"]
        if unknown := unusual.difference(properties(properties(body)["sampling_params"])):
            names = printable(listing(sorted(unknown)))
            raise VllmError(400, f"the workers' vLLM has no sampling setting {names}; correct that or leave it out")


class _Candidate(msgspec.Struct, gc=False):
    """vLLM names a token by `token` up to 0.31 and by `token_id` after it, and clients read one or the other."""

    token: str
    token_id: int
    logprob: float
    rank: int | None = None
    bytes: None = None


class _Position(_Candidate, gc=False):
    top_logprobs: list[_Candidate] = []


def _position(token: int, logprob: float, top_ids: list[int], top_values: list[float]) -> _Position:
    """As in vLLM, the sampled token leads the list. Its rank is known only if it is among the likeliest."""
    name, rank = f"token_id:{token}", top_ids.index(token) + 1 if token in top_ids else None
    listed = [_Candidate(name, token, logprob, rank)]
    for place, (id, value) in enumerate(zip(top_ids, top_values, strict=True), 1):
        if id != token:
            listed.append(_Candidate(f"token_id:{id}", id, value, place))
    return _Position(name, token, logprob, rank, None, listed)


def _take_support(fields: Json, params: Json) -> bool | None:
    """Whether SkyRL wants the logprobs of each position's candidates too, or None if it wants no candidates."""
    wanted = checked(fields.pop("return_sample_support", False), bool)
    with_logprobs = checked(fields.pop("return_sample_support_logprobs", False), bool)
    if fields.get("stream"):
        raise VllmError(400, f"{SKYRL_ROUTE} does not stream; leave `stream` out")
    if with_logprobs and not wanted:
        raise VllmError(400, "return_sample_support_logprobs requires return_sample_support")
    if not wanted:
        return None
    if not isinstance(top_k := params.get("top_k"), int) or top_k <= 1:
        raise VllmError(400, "return_sample_support needs a top_k above 1")
    params["logprobs"] = top_k
    return with_logprobs


def _sample_support(rollout: Rollout, *, with_logprobs: bool) -> Json:
    """SkyRL's form of the tokens that each position could sample: the lengths of the rows, and then the rows."""
    if rollout.top_logprobs is None:
        # The request was aborted before its first token.
        return dict.fromkeys(("rollout_sample_support", "rollout_sample_support_logprobs"))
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
