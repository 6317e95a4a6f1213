"""The routes under /episodes/ID. They are all that an untrusted agent needs, and reach nothing but its own episode."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollq.episodes.calls import Call, CallRefused, episode_over
from rollq.episodes.episode import as_reward, check_episode_id, finish_episode
from rollq.episodes.log import EpisodeLog
from rollq.episodes.outcome import POLICY
from rollq.gateway.errors import ApiError, from_exception
from rollq.gateway.events import Events
from rollq.gateway.information import model_cards
from rollq.gateway.jobs import versions_header
from rollq.gateway.queues import Gateway
from rollq.gateway.requests import Json, check_access, is_resent, read_json
from rollq_schemas.episodes import MESSAGES_FIELD, EpisodeSettings
from rollq_schemas.errors import RollqError
from rollq_schemas.results import ApiResponse, Failure

# Once a stream has begun, an error can have no status, and SDKs try no broken call again. So a stream begins late if
# its client says that it can wait. A keep-alive then follows every second.
_LATEST_START_SECONDS, _KEEP_ALIVE_SECONDS = 5.0, 1.0


async def call(gateway: Gateway, request: Request) -> Response:
    queue, log = gateway.first.queue, _log_of(gateway, request)
    call = Call(queue, log, request.state.route)
    try:
        exists = await _admit(gateway, request, log)
        if exists and log.settings.is_session:
            raise ApiError(409, "id_in_use", "this id is a session's, from X-Session-ID; give the episode another")
    except (ApiError, CallRefused):
        call.withdraw()
        raise
    if exists:
        call.accept()
    else:
        call.withdraw()
    try:
        body, size = await read_json(request)
    except ApiError as error:
        if exists:
            await call.fail(Failure(error.code, str(error)))
        raise
    except ClientDisconnect:
        await call.given_up()
        raise
    if not exists:
        # A first call begins an episode.
        if not await log.open(queue, EpisodeSettings()) or log.settings.is_session:
            raise episode_over(log.id)
        call.accept()
    if request.state.route not in MESSAGES_FIELD:
        return _Answer(call, call.count_tokens(body, gateway.timeout), None, request)
    events = Events.of(request.state.route, body) if body.get("stream") is True else None
    # A stream has signs of life, and so needs no deadline.
    stall_timeout = math.inf if events else gateway.timeout
    options: Any = {"is_resent": is_resent(request), "response_id": events and events.response_id}
    return _Answer(call, call.answer(body, size, stall_timeout=stall_timeout, **options), events, request)


class _Answer(Response):
    """It waits for a call's answer, sends it, and only then notes it as delivered."""

    def __init__(self, call: Call, work: Coroutine[Any, Any, ApiResponse], events: Events | None, request: Request):
        self._call, self._work, self._events, self._path = call, work, events, request.state.route
        self._has_begun, self._pause = False, _KEEP_ALIVE_SECONDS
        with contextlib.suppress(ValueError):
            timeout = request.headers.get("x-stainless-read-timeout") or request.headers.get("x-stainless-timeout", "")
            self._pause = max(0.05, min(_LATEST_START_SECONDS, float(timeout) / 4))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events, answering = self._events, asyncio.create_task(self._work)
        if not await self._wait_for(answering, receive, send):
            with contextlib.suppress(RollqError):
                await self._call.given_up()
            return
        try:
            answer = answering.result()
        except RollqError as error:
            refusal = from_exception(error)
            response = Response(events.error(refusal)) if events and self._has_begun else refusal.response(self._path)
        else:
            body = events.answer(answer.json()) if events else answer.body
            versions = versions_header(version for version, _ in answer.versions)
            response = Response(body, answer.status, versions, "text/event-stream" if events else answer.content_type)
        if self._has_begun:
            await send({"type": "http.response.body", "body": response.body})
        else:
            await response(scope, receive, send)
        if answering.exception() is None:
            # If this fails, the answer counts as lost, which is the safe side.
            with contextlib.suppress(RollqError):
                await self._call.delivered()

    async def _wait_for(self, answering: asyncio.Task[ApiResponse], receive: Receive, send: Send) -> bool:
        """Returns whether the client is still there."""
        gone = asyncio.ensure_future(receive())
        try:
            while self._events and not await _first_of(answering, gone, self._pause):
                if not self._has_begun:
                    headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._has_begun, self._pause = True, min(self._pause, _KEEP_ALIVE_SECONDS)
                await send({"type": "http.response.body", "body": self._events.keep_alive(), "more_body": True})
            return gone not in await _first_of(answering, gone, None)
        finally:
            gone.cancel()
            if not answering.cancel() and not answering.cancelled():
                answering.exception()  # asyncio would log an error that nobody has asked for.


async def _first_of(one: asyncio.Future[Any], other: asyncio.Future[Any], seconds: float | None) -> set[Any]:
    return (await asyncio.wait([one, other], timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]


async def models(gateway: Gateway, request: Request) -> Json:
    """Harnesses read the length of the context from the card of the model that they call."""
    exists = await _admit(gateway, request, log := _log_of(gateway, request))
    cards = {card["id"]: card for card in (await model_cards([gateway.first]))["data"]}
    card = next(iter(cards.values()), {"object": "model", "created": 0, "owned_by": "vllm"})
    cards.setdefault(POLICY, card | {"id": POLICY})
    for name in log.settings.models if exists else ():
        cards[name] = card | {"id": name, "root": None, "max_model_len": None}
    return {"object": "list", "data": list(cards.values())}


async def probe(gateway: Gateway, request: Request) -> Json:
    """A stream asks this all the time. If the answer changes, some call may have failed and left no note."""
    await gateway.first.queue.ping()
    return {"process": gateway.id, "faults": gateway.first.queue.outages}


class _Finish(msgspec.Struct, forbid_unknown_fields=True):
    reward: float


async def finish(gateway: Gateway, request: Request) -> Json:
    if not await _admit(gateway, request, log := _log_of(gateway, request), needs_run=False):
        raise ApiError(404, "unknown_episode", "there is no such episode; it begins with its first call")
    try:
        reward = as_reward(msgspec.convert((await read_json(request))[0], _Finish).reward)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f'the body must be like {{"reward": 1.0}}: {error}') from None
    await finish_episode(gateway.first.queue, log, reward)
    state = log.state
    return {"id": log.id, "status": state.state, "reward": state.reward, "error": msgspec.to_builtins(state.failure)}


def _log_of(gateway: Gateway, request: Request) -> EpisodeLog:
    try:
        check_episode_id(id := request.path_params["id"])
    except ValueError as error:
        raise ApiError(400, "invalid_request", str(error)) from None
    if gateway.own_episodes is None:
        return gateway.first.episode_log(id)
    # A stranger must be turned away before anything can be held against the episode.
    if (log := gateway.own_episodes.get(id)) is None or request.path_params.get("run") not in (None, log.state.token):
        raise episode_over(id)
    return log


async def _admit(gateway: Gateway, request: Request, log: EpisodeLog, *, needs_run: bool = True) -> bool:
    """Returns whether the episode exists, and raises unless the caller may make its calls.

    A URL that nobody can guess stands in for the key. That of a stream's episode holds the token of its present run.
    """
    queue, run = await gateway.first.queue.ready(), request.path_params.get("run")
    exists = await log.refresh(queue)
    if not (exists and log.settings.is_secret):
        check_access(request, gateway.api_key)
    if not exists and (run is not None or gateway.own_episodes is not None):
        message = f"the queue {queue.name!r} has no such episode; the gateway must serve its stream's queue"
        raise ApiError(410, "episode_over", message)
    if exists and run is None and needs_run and log.settings.task:
        raise ApiError(403, "forbidden", "a stream's episode is served only at its base_url")
    if exists and run not in (None, log.state.token):
        raise episode_over(log.id)
    return exists
