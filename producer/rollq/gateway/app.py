"""The gateway's routes. Each request becomes a job, and the job's response is passed on as vLLM wrote it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, get_args

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route as HttpRoute

from rollq.client import Client
from rollq.client.batch import submit_batch
from rollq.client.deltas import follow_batch
from rollq.gateway.access import check_access
from rollq.gateway.errors import ApiError, from_exception, from_result
from rollq.gateway.requests import read_job
from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Route, is_streamed
from rollq_schemas.results import Delta, Result
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Items = AsyncGenerator[Delta | Result, None]


class Gateway:
    def __init__(self, client: Client, api_key: str | None, timeout: float) -> None:
        self._client = client
        self._api_key = api_key
        self._timeout = timeout
        self._cancellations = Supervisor(lambda error: log.warning("cannot cancel a job: %s", describe(error)))
        routes = [HttpRoute(path, self._guarded(self._forward), methods=["POST"]) for path in get_args(Route)]
        routes.append(HttpRoute("/v1/models", self._guarded(self._models)))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _unknown_route})

    def _guarded(self, handler: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            try:
                check_access(request, self._api_key)
                return await handler(request)
            except ApiError as error:
                return error.response()
            except RollqError as error:
                return from_exception(error).response()
            except ClientDisconnect:
                return Response(status_code=499)

        return guarded

    async def _models(self, _request: Request) -> Response:
        status = await self._client.status()
        names = [name for worker in status.workers for name in worker.model_names] or [*filter(None, [status.model])]
        listed = [*dict.fromkeys(names), *sorted(status.adapters)]
        return JSONResponse(
            {
                "object": "list",
                "data": [{"id": name, "object": "model", "created": 0, "owned_by": "rollq"} for name in listed],
            }
        )

    async def _forward(self, request: Request) -> Response:
        encoded = await read_job(request, self._timeout)
        job, items = encoded.job, self._run(encoded)
        first, gone = asyncio.ensure_future(anext(items)), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([first, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answered = not first.cancel()
        if not answered:
            raise ClientDisconnect
        headers = {"x-request-id": job.id}
        if isinstance(item := first.result(), Delta):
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
        self._cancellations.spawn(self._client.cancel([job.id]))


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


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(error.status_code, "unknown_url", f"the gateway serves no {request.method} on this path").response()
