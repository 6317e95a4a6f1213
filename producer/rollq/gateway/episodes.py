"""The routes under /episodes/ID. They are all that an untrusted agent needs, and reach nothing but its own episode."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import cast

import msgspec
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rollq.client.episodes import calls
from rollq.client.episodes.episode import as_reward, check_episode_id, finish
from rollq.client.episodes.ledger import Ledger
from rollq.gateway.access import check_access
from rollq.gateway.errors import ApiError
from rollq.gateway.events import as_events
from rollq.gateway.handling import route, unless_it_leaves
from rollq.gateway.information import models
from rollq.gateway.queues import Watched
from rollq.gateway.requests import read_json
from rollq.gateway.running import versions_header
from rollq_schemas import jobs
from rollq_schemas.episodes import MESSAGES_FIELD, EpisodeSettings
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure


class _RunToken(StringConvertor):
    """An id may hold slashes, so only this form marks what follows it as a run."""

    regex = "[0-9a-f]{12}"


register_url_convertor("rollq_run", _RunToken())


class _Finish(msgspec.Struct, forbid_unknown_fields=True):
    reward: float


class EpisodeRoutes:
    """`ledger_of` gives None for an id that is not to be served. With `opens`, a first call begins an episode."""

    def __init__(
        self,
        queue: Queue,
        ledger_of: Callable[[str], Ledger | None],
        api_key: str | None,
        timeout: float | None,
        *,
        opens: bool,
    ) -> None:
        self._queue, self._ledger_of = queue, ledger_of
        self._api_key, self._timeout, self._opens = api_key, timeout, opens
        self.routes: list[Route] = []
        for base in ("/episodes/{id:path}/runs/{run:rollq_run}", "/episodes/{id:path}"):
            self.routes += [route(base + path, partial(self._call, cast(jobs.Route, path))) for path in MESSAGES_FIELD]
            self.routes += [route(f"{base}/v1/models", self._models, "GET"), route(f"{base}/finish", self._finish)]

    async def _find(self, request: Request) -> Ledger | None:
        """Raises unless the caller may make this episode's calls."""
        id, run = request.path_params["id"], request.path_params.get("run")
        try:
            check_episode_id(id)
        except ValueError as error:
            raise ApiError(400, "invalid_request", str(error)) from None
        ledger = self._ledger_of(id)
        if ledger is not None and not await ledger.refresh(await self._queue.ready()):
            ledger = None
        if ledger is None or not ledger.settings.is_secret:
            check_access(request, self._api_key)
        if run is not None and ledger is None:
            message = f"the queue {self._queue.name!r} has no such episode; the gateway must serve its stream's queue"
            raise ApiError(410, "episode_over", message)
        if ledger is not None and run not in (None, ledger.state.token):
            raise calls.over(id)
        return ledger

    async def _models(self, request: Request) -> Response:
        await self._find(request)
        return await models([Watched(self._queue)])

    async def _call(self, path: jobs.Route, request: Request) -> Response:
        ledger = await self._find(request)
        try:
            body, size = await read_json(request)
        except ApiError as error:
            if ledger is not None and not ledger.settings.is_session:
                await self._queue.episodes.refuse(ledger.id, ledger.state.run, Failure(error.code, str(error)))
            raise
        ledger = ledger or await self._open(request.path_params["id"])
        if ledger.settings.is_session:
            raise ApiError(409, "id_in_use", "this id is a session's, from X-Session-ID; give the episode another")
        # The OpenAI and Anthropic SDKs, and the frameworks on them, count their own retries in this header.
        is_resent = request.headers.get("x-stainless-retry-count", "0") != "0"
        try:
            async with asyncio.timeout(self._timeout) as limit:
                answering = calls.answer(self._queue, ledger, path, body, size=size, is_resent=is_resent)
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

    async def _open(self, id: str) -> Ledger:
        if (ledger := self._ledger_of(id)) is not None and self._opens:
            await self._queue.episodes.open(id, EpisodeSettings())
            if await ledger.refresh(self._queue):
                return ledger
        raise calls.over(id)

    async def _finish(self, request: Request) -> Response:
        # An episode's id is all that its agent has, and must not be enough to set its reward.
        check_access(request, self._api_key)
        if (ledger := await self._find(request)) is None:
            raise ApiError(404, "unknown_episode", "there is no such episode; it begins with its first call")
        try:
            reward = as_reward(msgspec.convert((await read_json(request))[0], _Finish).reward)
        except ValueError as error:
            raise ApiError(400, "invalid_request", f'the body must be like {{"reward": 1.0}}: {error}') from None
        await finish(self._queue, ledger, reward)
        state, cause = ledger.state, msgspec.to_builtins(ledger.state.failure)
        return JSONResponse({"id": ledger.id, "status": state.state, "reward": state.reward, "error": cause})
