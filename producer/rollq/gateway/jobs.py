"""The one path from a request to a job and back, and the routes that need little more than that path.

`job_route` reads the request, and `run` submits its job and returns the result or a stream of events. A client that
leaves cancels the handler, and so the job, unless another request with its X-Request-Id waits for it.

These jobs are abortable, as a request to vLLM's server is. No other job is, since only these clients expect it.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from rollq.client.batch import Batch
from rollq.client.deltas import follow_batch
from rollq.client.ordering import encode_all
from rollq.episodes.session_turn import SessionTurn
from rollq.gateway.control_key import check_no_engine_fields
from rollq.gateway.errors import ApiError, VllmError, from_exception, from_result
from rollq.gateway.queues import Gateway, Served, Target
from rollq.gateway.requests import Handler, Json, Received, checked, is_name, receive, unless_it_leaves
from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import JobConflict, RollqError
from rollq_schemas.jobs import (
    ANTHROPIC_ROUTE,
    TOKEN_ROUTE,
    TOKENIZER_ROUTES,
    ApiRequest,
    Job,
    Route,
    Sampling,
    is_streamed,
    new_id,
)
from rollq_schemas.results import ABORTED, Delta, Result, Rollout
from rollq_schemas.runtime.tasks import off_loop

Items = AsyncGenerator[Delta | Result, None]
Encode = Callable[[Delta | Result], Awaitable[bytes]]
"""It turns a job's next output, and last its result, into server-sent events."""

LAST_EVENT = b"data: [DONE]\n\n"


def job_route(answer: Callable[[Gateway, Request, Received], Awaitable[Response]]) -> Handler:
    async def handle(gateway: Gateway, request: Request) -> Response:
        received = await receive(request, gateway.timeout)
        if (gateway.api_key or gateway.control_key) and not request.state.has_control_key:
            await off_loop(received.size, check_no_engine_fields, received.body)
        return await unless_it_leaves(request, answer(gateway, request, received))

    return handle


async def run(served: Served, job: Job, received: Received, encode: Encode) -> Result | Response:
    """The job's result, unless it begins to stream. So a job that fails at once still gets an HTTP status."""
    await _keep_out_of_episodes(served, received)
    queue = await served.queue.ready()
    turn = await SessionTurn.of(job, received.size, queue, served.episode_log, is_resent=received.is_resent)
    items = _output_of(served, turn.job if turn else job, received)
    items = turn.recording(items) if turn else items
    first = await anext(items)
    # A stream that is aborted before its first token is still a stream.
    if isinstance(first, Delta) or (job.stream and is_answered(first)):
        return _EventStream(job, first, items, encode, {} if received.wished_id else _id_header(job.id))
    await items.aclose()
    return first


def is_answered(result: Result) -> bool:
    """Whether its client gets the samples. Those of an aborted job say by their finish reason that they are cut."""
    return result.status == "done" or (result.status, result.error) == ("expired", ABORTED)


async def _keep_out_of_episodes(served: Served, received: Received) -> None:
    """An episode owns the session of its name, and the ids of its calls, which are that name, a colon and a hash."""
    ids = received.job.id, received.wished_id or ""
    for name in filter(is_name, (received.job.session, *(id.rpartition(":")[0] for id in ids))):
        log = served.episode_log(name)
        if await log.refresh(await served.queue.ready()) and not log.settings.is_session:
            why = "this session's name, or the start of this request's id, is an episode's id"
            raise ApiError(409, "id_in_use", f"{why}; choose another, or make the call at the episode's URL")


async def _output_of(served: Served, job: Job, received: Received) -> Items:
    # A session is read for training, and a call that its agent gave up for good is no part of it.
    purge = job.session is not None and not received.is_repeatable

    async def submit(id: str, salt: str) -> Batch:
        item = await off_loop(received.size, _encoded, replace(job, id=id), salt)
        batch = Batch(served.queue, [item], stall_timeout=received.timeout)
        await stack.enter_async_context(batch.cancelling(purge=purge))
        await batch.submit(0, retry=True)
        return batch

    async with contextlib.AsyncExitStack() as stack:
        batch = None
        # vLLM lets requests share a `request_id`, and samples anew for each. So one that is taken is no error.
        with contextlib.suppress(JobConflict):
            batch = await submit(received.wished_id, new_id()) if received.wished_id else None
        batch = batch or await submit(job.id, "gateway")
        if not is_streamed(job):
            yield (await batch.results())[0]
            return
        items = follow_batch(replace(job, id=batch.ids[0]), batch, None, is_retry=bool(batch.known))
        async with contextlib.aclosing(items):
            async for item in items:
                yield item


def _encoded(job: Job, salt: str) -> EncodedJob:
    """Only jobs with the same salt count as equal, so no request can read, retry or cancel a job of a Python client."""
    item = encode_job(job)
    # Each try of a request has a trace of its own.
    digest = encode_job(replace(job, trace=None)).digest if job.trace else item.digest
    return item._replace(digest=f"{salt}:{digest}", abortable=_is_abortable(job))


def _is_abortable(job: Job) -> bool:
    return job.request is None or job.request.path not in TOKENIZER_ROUTES


class _EventStream(StreamingResponse):
    """An error after the first event becomes the last event."""

    def __init__(self, job: Job, first: Delta | Result, items: Items, encode: Encode, headers: dict[str, str]) -> None:
        super().__init__(self._events(job, first, encode), headers=headers, media_type="text/event-stream")
        self._items = items

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stream() -> None:
            async with contextlib.aclosing(self._items):
                await self.stream_response(send)

        # Starlette would notice a client's leaving only at the next chunk, and would leave the job running.
        with contextlib.suppress(ClientDisconnect):
            await unless_it_leaves(Request(scope, receive), stream())

    async def _events(self, job: Job, item: Delta | Result, encode: Encode) -> AsyncIterator[bytes]:
        try:
            while isinstance(item, Delta):
                yield await encode(item)
                item = await anext(self._items)
            if not is_answered(item):
                raise from_result(item)
            yield await encode(item)
        except (ApiError, RollqError) as error:
            path = job.request.path if job.request else ""
            # Anthropic's SDK skips events that have no name.
            yield as_event(from_exception(error).body_for(path), "error" if path == ANTHROPIC_ROUTE else None)


def as_event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: %b\n\n" % msgspec.json.encode(data)


def headers_of(result: Result) -> dict[str, str]:
    versions = [version for version, _ in result.response.versions] if result.response else _versions_in([result])
    adapter = {} if result.adapter_version is None else {"x-rollq-adapter-version": str(result.adapter_version)}
    return _id_header(result.id) | versions_header(versions) | adapter


def versions_header(versions: Iterable[int]) -> dict[str, str]:
    return {"x-rollq-versions": ",".join(map(str, versions))}


def _id_header(id: str) -> dict[str, str]:
    """An id from a body may hold characters that a header cannot."""
    return {"x-request-id": id} if max(id) <= "\xff" and id == id.strip() else {}


def _versions_in(results: Iterable[Result]) -> list[int]:
    return sorted({span.version for result in results for rollout in result.rollouts for span in rollout.versions})


@job_route
async def api_request(gateway: Gateway, request: Request, received: Received) -> Response:
    """vLLM's own serving code answers it in a worker."""
    path, target = request.state.route, await gateway.choose(received.model, vllm_checks=True)
    if path in TOKENIZER_ROUTES and isinstance(received.body, dict):
        states = {worker.state for worker in (await target.served.look()).status.workers}
        if states and states <= {"paused", "asleep", "needs_weights"}:
            # No job would run. An adapter has its base model's tokenizer.
            body = received.body | {"model": None if target.adapter else target.model}
            return Response(*await target.served.ask_a_worker(path, body=body), media_type="application/json")
    answer = await run_in_vllm(path, received, target)
    return as_written(answer) if isinstance(answer, Result) else answer


async def run_in_vllm(path: Route, received: Received, target: Target) -> Result | Response:
    async def encode(item: Delta | Result) -> bytes:
        return item.data if isinstance(item, Delta) else b""

    if isinstance(body := received.body, dict):
        _refuse_a_temperature_for_scores(body.get("sampling_params") if path == TOKEN_ROUTE else body)
        if received.model not in (None, target.model):
            body = body | {"model": target.model}
    job = replace(received.job, request=ApiRequest(path, body, received.headers), adapter=target.adapter)
    return await run(target.served, job, received, encode)


def _refuse_a_temperature_for_scores(settings: object) -> None:
    """vLLM applies none to a prompt's logprobs. TRL believes that it does, and would distil towards a wrong target."""
    if not isinstance(settings, dict) or settings.get("prompt_logprobs") is None:
        return
    # A request for at most one token is there for its scores. Clients that want them raw send 0 as well as 1.
    only_scores = (settings.get("max_completion_tokens") or settings.get("max_tokens")) in (0, 1)
    if only_scores and settings.get("temperature") not in (None, 0, 1):
        remedy = "set the temperature to 1 (in TRL, `teacher_temperature` where the trainer has it)"
        raise VllmError(400, f"vLLM cannot apply a temperature to prompt_logprobs; {remedy}")


def as_written(result: Result) -> Response:
    """vLLM's response, even if that is an error."""
    if (response := result.response) is None or (result.status == "expired" and not is_answered(result)):
        raise from_result(result)
    return Response(response.body, response.status, headers_of(result), response.content_type)


class _Prompts(msgspec.Struct):
    """The body of `/generate`. Its other fields are sampling settings."""

    prompts: Annotated[list[str], msgspec.Meta(min_length=1, max_length=4096)]
    n: int = 1
    best_of: int | None = None
    stream: bool = False
    client_tag: str | None = None
    request_id: str | None = None
    model: str | None = None
    priority: int = 0
    # Every answer has the sampled tokens' logprobs, which is what these ask for.
    return_logprobs: bool = False
    logprobs: Annotated[int, msgspec.Meta(le=1)] = 0
    prompt_logprobs: None = None


@job_route
async def text_prompts(gateway: Gateway, request: Request, received: Received) -> Response:
    """A job for each of a list of text prompts, as maxent-grpo sends and reads them."""
    fields = checked(received.body, Json)
    nested = checked(fields.pop("sampling_params", None) or {}, Json)
    given = {name: value for part in (nested, fields) for name, value in part.items() if value is not None}
    if (body := checked(given, _Prompts)).stream and body.n > 1:
        raise VllmError(400, "a stream's lines cannot tell a prompt's samples apart; set n to 1, or leave stream off")
    settings = {name: value for name, value in given.items() if name not in _Prompts.__struct_fields__}
    if guided := {name: settings.pop(f"guided_{name}") for name in ("json", "regex") if f"guided_{name}" in settings}:
        settings["structured_outputs"] = guided
    sampling, target = checked(settings, Sampling), await gateway.choose(body.model)
    tag = request.headers.get("x-vllm-client-tag") or body.client_tag
    template = replace(
        received.job,
        sampling=sampling,
        n=body.n,
        best_of=body.best_of,
        adapter=target.adapter,
        experts=False,
        tag=tag or received.job.tag,
        priority=received.job.priority or body.priority,
        meta={
            "group_request_id": request.headers.get("x-vllm-group-request-id"),
            "request_id": request.headers.get("x-request-id") or body.request_id,
        },
    )
    jobs = [replace(template, id=new_id(), prompt=text) for text in body.prompts]
    await _keep_out_of_episodes(target.served, received)
    # One prompt that is refused refuses the request before anything runs.
    items = [item._replace(abortable=True) for item in await encode_all(jobs)]
    batch = Batch(target.served.queue, items, target.served.queue.results.readers.new(), stall_timeout=received.timeout)
    batch.keeps_progress = False
    async with batch.cancelling():
        results = await batch.results()
    if failed := next((result for result in results if not is_answered(result)), None):
        raise from_result(failed)
    headers = versions_header(_versions_in(results))
    if body.stream:
        lines = [{"prompt_index": index} | _output(result.rollouts[0]) for index, result in enumerate(results)]
        return Response(msgspec.json.Encoder().encode_lines(lines), 200, headers, "application/x-ndjson")
    groups = [{"outputs": list(map(_output, result.rollouts)), "metadata": {"client_tag": tag}} for result in results]
    return Response(msgspec.json.encode({"results": groups}), 200, headers, "application/json")


def _output(rollout: Rollout) -> Json:
    return {
        "text": rollout.text,
        "token_ids": rollout.token_ids.tolist(),
        "logprob_sum": rollout.logprob_sum,
        "token_logprobs": rollout.logprobs.tolist(),
        "finish_reason": rollout.finish_reason,
    }
