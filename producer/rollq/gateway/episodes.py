"""The two ways into an episode over HTTP.

The routes under /episodes/ID are all that an untrusted agent needs, and reach nothing but its own episode.
`X-Session-ID` on a request under /v1 opens the episode of that name. Such a request is sampled as it says and streams
as usual, and its job and result stay whole, because programs read them one by one.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Self, cast

import msgspec
from msgspec.structs import replace
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rollq.episodes.calls import Call, episode_over
from rollq.episodes.episode import as_reward, check_episode_id, finish_episode
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import MatchedCall, match_call
from rollq.gateway.access import check_access
from rollq.gateway.errors import ApiError
from rollq.gateway.events import as_events
from rollq.gateway.handling import route, unless_it_leaves
from rollq.gateway.information import models
from rollq.gateway.queues import Watched
from rollq.gateway.requests import read_json
from rollq.gateway.running import versions_header
from rollq_schemas import jobs
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.episodes import MESSAGES_FIELD, EpisodeSettings
from rollq_schemas.jobs import Job, sample_count
from rollq_schemas.queue import Queue
from rollq_schemas.results import Delta, Failure, Result
from rollq_schemas.runtime.tasks import off_loop

_LAST_EVENTS = (b"data: [DONE]\n", b"event: response.completed\n")


class _RunToken(StringConvertor):
    """An id may hold slashes, so only this form marks what follows it as a run."""

    regex = "[0-9a-f]{12}"


register_url_convertor("rollq_run", _RunToken())


class _Finish(msgspec.Struct, forbid_unknown_fields=True):
    reward: float


class EpisodeRoutes:
    """`log_of` gives None for an id that is not to be served. With `opens`, a first call begins an episode."""

    def __init__(
        self,
        queue: Queue,
        log_of: Callable[[str], EpisodeLog | None],
        api_key: str | None,
        timeout: float | None,
        *,
        opens: bool,
    ) -> None:
        self._queue, self._log_of = queue, log_of
        self._api_key, self._timeout, self._opens = api_key, timeout, opens
        self.routes: list[Route] = []
        for base in ("/episodes/{id:path}/runs/{run:rollq_run}", "/episodes/{id:path}"):
            self.routes += [route(base + path, partial(self._call, cast(jobs.Route, path))) for path in MESSAGES_FIELD]
            self.routes += [route(f"{base}/v1/models", self._models, "GET"), route(f"{base}/finish", self._finish)]

    async def _find(self, request: Request) -> EpisodeLog | None:
        """Raises unless the caller may make this episode's calls."""
        id, run = request.path_params["id"], request.path_params.get("run")
        try:
            check_episode_id(id)
        except ValueError as error:
            raise ApiError(400, "invalid_request", str(error)) from None
        log = self._log_of(id)
        if log is not None and not await log.refresh(await self._queue.ready()):
            log = None
        if log is None or not log.settings.is_secret:
            check_access(request, self._api_key)
        if run is not None and log is None:
            message = f"the queue {self._queue.name!r} has no such episode; the gateway must serve its stream's queue"
            raise ApiError(410, "episode_over", message)
        if log is not None and run not in (None, log.state.token):
            raise episode_over(id)
        return log

    async def _models(self, request: Request) -> Response:
        await self._find(request)
        return await models([Watched(self._queue)])

    async def _call(self, path: jobs.Route, request: Request) -> Response:
        log = await self._find(request)
        try:
            body, size = await read_json(request)
        except ApiError as error:
            if log is not None and not log.settings.is_session:
                await self._queue.episodes.refuse(log.id, log.state.run, Failure(error.code, str(error)))
            raise
        log = log or await self._open(request.path_params["id"])
        if log.settings.is_session:
            raise ApiError(409, "id_in_use", "this id is a session's, from X-Session-ID; give the episode another")
        # The OpenAI and Anthropic SDKs, and the frameworks on them, count their own retries in this header.
        is_resent = request.headers.get("x-stainless-retry-count", "0") != "0"
        try:
            async with asyncio.timeout(self._timeout) as limit:
                answering = Call(self._queue, log, path, size).answer(body, is_resent=is_resent)
                answer = await unless_it_leaves(request, answering)
        except TimeoutError:
            if not limit.expired():
                raise
            raise ApiError(504, "deadline", f"the gateway's --timeout of {self._timeout:g} s has passed") from None
        headers = versions_header(version for version, _ in answer.versions)
        if body.get("stream") is not True:
            return Response(answer.body, answer.status, headers, answer.content_type)
        with_usage = isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage"))
        return Response(as_events(answer.json(), with_usage=with_usage), 200, headers, "text/event-stream")

    async def _open(self, id: str) -> EpisodeLog:
        if (log := self._log_of(id)) is None or not self._opens or not await log.open(self._queue, EpisodeSettings()):
            raise episode_over(id)
        return log

    async def _finish(self, request: Request) -> Response:
        # An episode's id is all that its agent has, and must not be enough to set its reward.
        check_access(request, self._api_key)
        if (log := await self._find(request)) is None:
            raise ApiError(404, "unknown_episode", "there is no such episode; it begins with its first call")
        try:
            reward = as_reward(msgspec.convert((await read_json(request))[0], _Finish).reward)
        except ValueError as error:
            raise ApiError(400, "invalid_request", f'the body must be like {{"reward": 1.0}}: {error}') from None
        await finish_episode(self._queue, log, reward)
        state, cause = log.state, msgspec.to_builtins(log.state.failure)
        return JSONResponse({"id": log.id, "status": state.state, "reward": state.reward, "error": cause})


class SessionTurn:
    """A request with `X-Session-ID`. The gateway runs `job` like any other, and passes its output to `recording`."""

    def __init__(self, queue: Queue, log: EpisodeLog, found: MatchedCall, job: Job) -> None:
        self._queue, self._log, self._state, self._match = queue, log, log.state, found
        self.job = replace(job, turn=found.turn(whole=True))

    @classmethod
    async def of(cls, job: Job, size: int, queue: Queue, log_of: Callable[[str], EpisodeLog]) -> Self | None:
        """None stands for a request that is no turn: one with no session, no conversation or several answers."""
        request = job.request
        if job.session is None or request is None or request.path not in MESSAGES_FIELD:
            return None
        if not isinstance(request.body, dict) or sample_count(job) > 1 or request.body.get("use_beam_search"):
            return None
        try:
            check_name("session", job.session)
            log = log_of(job.session)
            if not await log.refresh(queue) and not await log.open(queue, EpisodeSettings(is_session=True)):
                return None
            if not log.settings.is_session:
                raise ApiError(409, "id_in_use", "this session's name is an episode's id; use /episodes/ID/v1")
            return cls(queue, log, await off_loop(size, match_call, request.path, request.body, log.turns), job)
        except ValueError:
            # The checks of any job, or vLLM's, will say what is wrong with it.
            return None

    async def recording(self, items: AsyncGenerator[Delta | Result, None]) -> AsyncGenerator[Delta | Result, None]:
        """The end of the answer waits until the turn is recorded, since the agent's next call may follow at once."""
        held: list[Delta | Result] = []
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Result):
                    await self._record(item)
                if held or isinstance(item, Result) or any(event in item.data for event in _LAST_EVENTS):
                    held.append(item)
                else:
                    yield item
        for item in held:
            yield item

    async def _record(self, result: Result) -> None:
        if result.status != "done" or len(result.rollouts) != 1:
            return
        assert result.response is not None
        entry = await off_loop(len(result.response.body), self._match.entry, self._state.run, result)
        if await self._log.add(self._queue, self._state.born, entry, result) == "max_turns":
            limit = Failure("max_turns", f"only its first {self._log.settings.max_turns:,} turns are recorded")
            await self._queue.episodes.end(self._log.id, limit, in_run=self._state.run)
