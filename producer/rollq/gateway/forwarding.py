"""Requests that vLLM's own serving code answers in a worker. The response is passed on as vLLM wrote it."""

import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import cast

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from rollq.client.episodes.ledger import Ledger
from rollq.gateway.errors import from_result
from rollq.gateway.handling import unless_it_leaves
from rollq.gateway.queues import Queues, Served, Target
from rollq.gateway.requests import Received, receive
from rollq.gateway.running import EventStream, Items, Runs, versions_header
from rollq.gateway.sessions import SessionTurn
from rollq_schemas.jobs import ApiRequest, Route
from rollq_schemas.results import Delta, Result
from rollq_schemas.routes import ANTHROPIC_ROUTE, TOKENIZER_ROUTES

_KEPT_LEDGERS = 8192


class Forwarding:
    def __init__(self, queues: Queues, runs: Runs, timeout: float) -> None:
        self._queues, self._runs, self._timeout = queues, runs, timeout
        self.ledger = functools.lru_cache(_KEPT_LEDGERS)(lambda _served, id: Ledger(id, keeps_results=False))

    async def handle(self, request: Request) -> Response:
        path, received = cast(Route, request.scope["route"].path), await receive(request, self._timeout)
        target = await unless_it_leaves(request, self._queues.for_request(received.model))
        if path in TOKENIZER_ROUTES and isinstance(received.body, dict) and await _takes_no_jobs(target.served):
            # An adapter has its base model's tokenizer.
            body = received.body | {"model": None if target.adapter else target.model}
            status, text = await target.served.ask_a_worker(path, body=body)
            return Response(text, status, media_type="application/json")
        answer = await self.forward(request, path, received, target)
        return as_written(answer) if isinstance(answer, Result) else answer

    async def forward(self, request: Request, path: Route, received: Received, target: Target) -> Result | Response:
        """The job's result, unless the answer is a stream."""
        served, body = target.served, received.body
        if isinstance(body, dict) and isinstance(received.model, str) and received.model != target.model:
            body = body | {"model": target.model}
        job = replace(received.job, request=ApiRequest(path, body, received.headers), adapter=target.adapter)
        turn = await SessionTurn.of(
            job, received.size, await served.queue.ready(), functools.partial(self.ledger, served)
        )
        items = self._runs.run(served.client, turn.job if turn else job, received.size, received.wished_id)
        items = turn.recording(items) if turn else items
        if isinstance(item := await unless_it_leaves(request, anext(items)), Delta):
            headers = {} if received.wished_id else id_header(job.id)
            return EventStream(_events(item, items), headers, names_events=path == ANTHROPIC_ROUTE)
        await items.aclose()
        return item


def id_header(id: str) -> dict[str, str]:
    """An id from a body may hold characters that a header cannot."""
    return {"x-request-id": id} if max(id) <= "\xff" and id == id.strip() else {}


def as_written(result: Result, body: bytes | None = None) -> Response:
    if (response := result.response) is None or result.status == "expired":
        raise from_result(result)
    headers = id_header(result.id) | versions_header(
        (version for version, _ in response.versions), result.adapter_version
    )
    return Response(response.body if body is None else body, response.status, headers, response.content_type)


async def _takes_no_jobs(served: Served) -> bool:
    status = (await served.look()).status
    return bool(status.workers) and all(
        worker.state in ("paused", "asleep", "needs_weights") for worker in status.workers
    )


async def _events(first: Delta, items: Items) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(items):
        yield first.data
        async for item in items:
            if isinstance(item, Delta):
                yield item.data
            elif item.status != "done":
                raise from_result(item)
