"""The gateway's routes. Each request becomes a job, and the job's response is passed on as vLLM wrote it."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from rollq.client import Client
from rollq.client.batch import submit_batch
from rollq.client.deltas import follow_batch
from rollq.client.episodes.ledger import Ledger
from rollq.gateway.access import check_access
from rollq.gateway.episodes import EpisodeRoutes
from rollq.gateway.errors import ApiError, from_exception, from_result
from rollq.gateway.handling import application, models, route, unless_it_leaves
from rollq.gateway.requests import read_job
from rollq.gateway.sessions import SessionTurn
from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Route, is_streamed
from rollq_schemas.results import Delta, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Items = AsyncGenerator[Delta | Result, None]

_KEPT_LEDGERS = 8192


class Gateway:
    def __init__(self, client: Client, api_key: str | None, timeout: float) -> None:
        self._client, self._queue = client, client._queue
        self._api_key = api_key
        self._timeout = timeout
        self._cancellations = Supervisor(lambda error: log.warning("cannot cancel a job: %s", describe(error)))
        self._ledger_of = functools.lru_cache(_KEPT_LEDGERS)(lambda id: Ledger(id, keeps_results=False))
        episodes = EpisodeRoutes(self._queue, self._ledger_of, api_key, timeout, opens=True)
        routes = [route(path, self._forward) for path in get_args(Route)]
        self.app = application([*episodes.routes, *routes, route("/v1/models", self._models, "GET")])

    async def _models(self, request: Request) -> Response:
        check_access(request, self._api_key)
        return await models(await self._queue.ready())

    async def _forward(self, request: Request) -> Response:
        check_access(request, self._api_key)
        job, size = await read_job(request, self._timeout)
        turn = await SessionTurn.of(job, size, await self._queue.ready(), self._ledger_of)
        items = self._run(await off_loop(size, encode_job, turn.job if turn else job))
        items = turn.recording(items) if turn else items
        headers = {"x-request-id": job.id}
        if isinstance(item := await unless_it_leaves(request, anext(items)), Delta):
            return _EventStream(_events(item, items), headers=headers, media_type="text/event-stream")
        await items.aclose()
        if item.response is None or item.status == "expired":
            raise from_result(item)
        headers["x-rollq-versions"] = ",".join(str(version) for version, _ in item.response.versions)
        return Response(item.response.body, item.response.status, headers, item.response.content_type)

    async def _run(self, encoded: EncodedJob) -> Items:
        """A job that nobody listens to any more is cancelled."""
        client, job, ended = self._client, encoded.job, False
        try:
            batch = await submit_batch(client._queue, [encoded], timeout=0, awaited=True)
        except RollqError:
            raise
        except BaseException:
            self._cancel(job)
            raise
        try:
            # A client that repeats its request id has given up on the earlier try, which that cancelled.
            await client.retry(batch.already_there)
            if not is_streamed(job):
                (result,) = await batch.results()
                ended = True
                yield result
                return
            async with contextlib.aclosing(follow_batch(job, batch, None)) as items:
                async for item in items:
                    ended = isinstance(item, Result)
                    yield item
        finally:
            if not ended:
                self._cancel(job)

    def _cancel(self, job: Job) -> None:
        self._cancellations.spawn(self._withdraw(job))

    async def _withdraw(self, job: Job) -> None:
        # A session is read for training, and a call that its agent gave up is no part of it.
        if await self._client.cancel([job.id]) and job.session is not None:
            await self._client.purge([job.id])


class _EventStream(StreamingResponse):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # Starlette would notice a client's leaving only at the next chunk, and would leave the generator open.
        tasks = [
            asyncio.create_task(self.stream_response(send)),
            asyncio.create_task(self.listen_for_disconnect(receive)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.body_iterator.aclose()  # type: ignore[attr-defined]


async def _events(first: Delta, items: Items) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(items):
        yield first.data
        try:
            async for item in items:
                if isinstance(item, Delta):
                    yield item.data
                elif item.status != "done":
                    raise from_result(item)
        except (ApiError, RollqError) as error:
            failure = error if isinstance(error, ApiError) else from_exception(error)
            yield b"data: " + msgspec.json.encode(failure.body()) + b"\n\n"
