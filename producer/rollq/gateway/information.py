"""The routes that tell about the fleet, as vLLM's tell about its one engine. None of them waits for a pause."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from rollq.gateway.errors import VllmError
from rollq.gateway.queues import Queues, Watched, context_of, live_adapters, with_an_engine
from rollq.gateway.requests import checked
from rollq.gateway.transfers import ranks_of

# Other calls wait out an outage of Redis, and a probe must report it. TRL's gives up after 5 s.
_PROBE_SECONDS = 3.0


async def models(queues: Sequence[Watched]) -> Response:
    cards: dict[str, dict[str, Any]] = {}
    for served in queues:
        seen = await served.look(0)
        names = served.names or [*filter(None, [seen.status.model])]
        base = {"root": seen.status.model, "parent": None, "max_model_len": context_of(seen)}
        adapter = {"root": None, "parent": names[0] if names else None, "max_model_len": None}
        own = dict.fromkeys([*names, *([served.queue.name] if len(queues) > 1 else [])], base)
        for name, card in (own | dict.fromkeys(live_adapters(seen), adapter)).items():
            cards.setdefault(
                name, {"id": name, "object": "model", "created": 0, "owned_by": "vllm", "permission": []} | card
            )
    return JSONResponse({"object": "list", "data": list(cards.values())})


class Information:
    """All but the health and the list of models is about the first queue."""

    def __init__(self, queues: Queues) -> None:
        self._queues, self._first = queues, queues.first

    async def health(self, request: Request) -> Response:
        for served in self._queues.all:
            try:
                seen = await asyncio.wait_for(served.look(0.1), _PROBE_SECONDS)
            except TimeoutError:
                raise VllmError(503, "Redis does not answer") from None
            if not with_an_engine(seen):
                raise served.no_worker()
        return Response()

    async def models(self, request: Request) -> Response:
        return await models(self._queues.all)

    async def from_a_worker(self, request: Request) -> Response:
        status, text = await self._first.ask_a_worker(request.url.path, request.url.query)
        return Response(text, status, media_type="application/json")

    async def world_size(self, request: Request) -> Response:
        """The trainer sizes its process group by this, so it counts the ranks of every worker."""
        if not (workers := with_an_engine(await self._first.look(0))):
            raise self._first.no_worker()
        if not checked(request.query_params.get("include_dp", True), bool):
            return JSONResponse({"world_size": ranks_of(workers[0]) // workers[0].parallel.get("data", 1)})
        return JSONResponse({"world_size": sum(map(ranks_of, workers))})

    async def is_held(self, request: Request) -> Response:
        """vLLM makes no difference here: a sleeping engine is paused, and a paused one counts as asleep."""
        status = (await self._first.look(0)).status
        return JSONResponse({request.url.path.removeprefix("/"): status.paused or status.asleep})

    async def weight_info(self, request: Request) -> Response:
        seen = await self._first.look(0)
        if (weights := seen.control.weights) is None:
            raise VllmError(503, "the queue has no weights until its first worker has started")
        return JSONResponse(
            {"weight_version": seen.control.gateway.labels.get(weights.weights_id, str(weights.version))}
        )

    async def load(self, request: Request) -> Response:
        status = (await self._first.look()).status
        return JSONResponse({"server_load": status.queued + status.running})

    async def metrics(self, request: Request) -> Response:
        """The gauges by which trainers and routers pace themselves. The workers export all others."""
        status = (await self._first.look()).status
        usages = [worker.kv_usage or 0.0 for worker in status.workers]
        gauges = {
            "num_requests_running": sum(worker.running for worker in status.workers),
            "num_requests_waiting": status.queued,
            "kv_cache_usage_perc": sum(usages) / max(1, len(usages)),
        }
        lines = (f'# TYPE vllm:{name} gauge\nvllm:{name}{{engine="0"}} {value}\n' for name, value in gauges.items())
        return PlainTextResponse("".join(lines))
