"""The routes under /episodes/ID. They are all that an untrusted agent needs, and reach nothing but its own episode.

A turn is sent only once it is whole and recorded, even if the call asks for a stream. So no crash can cut an agent off
in mid-answer, which is the one failure that SDKs do not retry.
"""

import asyncio
from collections.abc import Iterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from rollq.episodes.calls import Call, episode_over
from rollq.episodes.episode import as_reward, check_episode_id, finish_episode
from rollq.episodes.log import EpisodeLog
from rollq.gateway.errors import ApiError
from rollq.gateway.information import model_cards
from rollq.gateway.jobs import LAST_EVENT, as_event, versions_header
from rollq.gateway.queues import Gateway
from rollq.gateway.requests import Json, check_access, read_json, unless_it_leaves
from rollq_schemas.episodes import EpisodeSettings
from rollq_schemas.results import Failure


async def call(gateway: Gateway, request: Request) -> Response:
    queue, log = gateway.first.queue, await _find(gateway, request)
    try:
        body, size = await read_json(request)
    except ApiError as error:
        if log is not None and not log.settings.is_session:
            await queue.episodes.refuse(log.id, log.state.run, Failure(error.code, str(error)))
        raise
    if log is None:
        # A first call begins an episode, except on a stream's own gateway.
        log = gateway.first.episode_log(request.path_params["id"])
        if gateway.own_episodes is not None or not await log.open(queue, EpisodeSettings()):
            raise episode_over(log.id)
    if log.settings.is_session:
        raise ApiError(409, "id_in_use", "this id is a session's, from X-Session-ID; give the episode another")
    # The OpenAI and Anthropic SDKs, and the frameworks on them, count their own retries in this header.
    is_resent = request.headers.get("x-stainless-retry-count", "0") != "0"
    try:
        async with asyncio.timeout(gateway.timeout) as limit:
            answering = Call(queue, log, request.state.route, size).answer(body, is_resent=is_resent)
            answer = await unless_it_leaves(request, answering)
    except TimeoutError:
        if not limit.expired():
            raise
        raise ApiError(504, "deadline", f"the gateway's --timeout of {gateway.timeout:g} s has passed") from None
    headers = versions_header(version for version, _ in answer.versions)
    if body.get("stream") is not True:
        return Response(answer.body, answer.status, headers, answer.content_type)
    with_usage = isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage"))
    return Response(as_events(answer.json(), with_usage=with_usage), 200, headers, "text/event-stream")


async def models(gateway: Gateway, request: Request) -> Json:
    await _find(gateway, request)
    return await model_cards([gateway.first])


class _Finish(msgspec.Struct, forbid_unknown_fields=True):
    reward: float


async def finish(gateway: Gateway, request: Request) -> Json:
    if (log := await _find(gateway, request)) is None:
        raise ApiError(404, "unknown_episode", "there is no such episode; it begins with its first call")
    try:
        reward = as_reward(msgspec.convert((await read_json(request))[0], _Finish).reward)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f'the body must be like {{"reward": 1.0}}: {error}') from None
    await finish_episode(gateway.first.queue, log, reward)
    state = log.state
    return {"id": log.id, "status": state.state, "reward": state.reward, "error": msgspec.to_builtins(state.failure)}


async def _find(gateway: Gateway, request: Request) -> EpisodeLog | None:
    """Raises unless the caller may make this episode's calls. An id that nobody can guess stands in for the key."""
    queue, id, run = gateway.first.queue, request.path_params["id"], request.path_params.get("run")
    try:
        check_episode_id(id)
    except ValueError as error:
        raise ApiError(400, "invalid_request", str(error)) from None
    log = gateway.first.episode_log(id) if gateway.own_episodes is None else gateway.own_episodes.get(id)
    if log is not None and not await log.refresh(await queue.ready()):
        log = None
    if log is None or not log.settings.is_secret:
        check_access(request, gateway.api_key)
    if run is not None and log is None:
        message = f"the queue {queue.name!r} has no such episode; the gateway must serve its stream's queue"
        raise ApiError(410, "episode_over", message)
    if log is not None and run not in (None, log.state.token):
        raise episode_over(id)
    return log


def as_events(answer: Json, *, with_usage: bool) -> bytes:
    """A finished chat completion or response, as the server-sent events of a streamed one."""
    if "choices" in answer:
        return b"".join([*map(as_event, _chunks(answer, with_usage)), LAST_EVENT])
    events = enumerate(_response_events(answer))
    return b"".join(as_event({"type": kind, "sequence_number": at} | event, kind) for at, (kind, event) in events)


def _chunks(completion: Json, with_usage: bool) -> Iterator[Json]:
    (choice,) = completion["choices"]
    frame = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    delta = {name: value for name, value in choice["message"].items() if value or name == "content"}
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    rest = {name: value for name, value in choice.items() if name not in ("message", "logprobs")}
    yield frame | {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]}
    yield frame | {"choices": [rest | {"delta": {}}]}
    if with_usage:
        yield frame | {"choices": [], "usage": completion["usage"]}


def _response_events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {
        "response": response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    }
    yield "response.created", begun
    yield "response.in_progress", begun
    for index, item in enumerate(response["output"]):
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "response.output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, event in _item_events(item):
            yield f"response.{kind}", {"item_id": item.get("id"), "output_index": index} | event
        yield "response.output_item.done", {"output_index": index, "item": item}
    # vLLM ends with this event whatever the status, and some clients wait for no other.
    yield "response.completed", {"response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    for index, part in enumerate(item.get("content") or ()):
        where = {"content_index": index}
        scores = {"logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else {}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | scores | {"delta": part["text"]}
        yield f"{part['type']}.done", where | scores | {"text": part["text"]}
        yield "content_part.done", where | {"part": part}
