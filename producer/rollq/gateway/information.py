"""The routes that report on the fleet, as vLLM's report on its one engine. None of them waits for a pause."""

import asyncio
import contextlib
import math

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from rollq.gateway.errors import VllmError
from rollq.gateway.metrics import REGISTRY
from rollq.gateway.queues import Gateway, Served, live_adapters
from rollq.gateway.requests import Json, checked
from rollq_schemas.engine_config import EngineConfig
from rollq_schemas.errors import RollqError
from rollq_schemas.metrics import as_text, of_queue, single
from rollq_schemas.status import QueueStatus, WorkerStatus

# Other calls wait out an outage of Redis, and a probe must report it. TRL's gives up after 5 s.
_PROBE_SECONDS = 3.0


def ranks_of(worker: WorkerStatus) -> int:
    return math.prod(worker.parallel.get(kind, 1) for kind in ("tensor", "pipeline", "data"))


async def health(gateway: Gateway, request: Request) -> None:
    try:
        for served in gateway.queues:
            await asyncio.wait_for(served.workers(max_age=0.1), _PROBE_SECONDS)
    except TimeoutError:
        raise VllmError(503, "Redis does not answer") from None


async def liveness(gateway: Gateway, request: Request) -> None:
    """A restart would bring back neither Redis nor a worker, so they are no part of it."""


async def readiness(gateway: Gateway, request: Request) -> None:
    """Requests can wait in the queue for a worker, so the gateway needs only Redis."""
    if not all([await _status_if_up(served, max_age=0.1) for served in gateway.queues]):
        raise VllmError(503, "Redis does not answer")


async def _status_if_up(served: Served, max_age: float) -> QueueStatus | None:
    with contextlib.suppress(RollqError, TimeoutError):
        return (await asyncio.wait_for(served.look(max_age), _PROBE_SECONDS)).status
    return None


async def models(gateway: Gateway, request: Request) -> Json:
    """TRL waits for a teacher by retrying this route, and then calls the first model that is listed."""
    await gateway.first.look(0)
    if not gateway.first.names:
        raise gateway.first.no_worker()
    return await model_cards(gateway.queues)


async def model_cards(queues: list[Served]) -> Json:
    cards: dict[str, Json] = {}
    common = {"object": "model", "created": 0, "owned_by": "vllm", "permission": []}
    for served in queues:
        seen = await served.look(0)
        names = served.names or [*filter(None, [seen.status.model])]
        config = EngineConfig.from_traits(seen.control.traits)
        base = {"root": seen.status.model, "parent": None, "max_model_len": config and config.context}
        adapter = {"root": None, "parent": names[0] if names else None, "max_model_len": None}
        own = dict.fromkeys([*names, *([served.queue.name] if len(queues) > 1 else [])], base)
        for name, card in (own | dict.fromkeys(live_adapters(seen), adapter)).items():
            cards.setdefault(name, {"id": name} | common | card)
    return {"object": "list", "data": list(cards.values())}


async def from_a_worker(gateway: Gateway, request: Request) -> Response:
    answer = await gateway.first.ask_a_worker(request.state.route, request.url.query)
    return Response(*answer, media_type="application/json")


async def world_size(gateway: Gateway, request: Request) -> Json:
    """The trainer sizes its process group by this, so it counts the ranks of every worker."""
    workers = await gateway.first.workers()
    if not checked(request.query_params.get("include_dp", True), bool):
        return {"world_size": ranks_of(workers[0]) // workers[0].parallel.get("data", 1)}
    return {"world_size": sum(map(ranks_of, workers))}


async def is_paused(gateway: Gateway, request: Request) -> Json:
    """vLLM makes no difference here: a sleeping engine is paused, and a paused one counts as asleep."""
    status = (await gateway.first.look(0)).status
    return {request.state.route.removeprefix("/"): status.paused or status.asleep}


async def weight_info(gateway: Gateway, request: Request) -> Json:
    control = (await gateway.first.look(0)).control
    if (weights := control.weights) is None:
        raise VllmError(503, "the queue has no weights until its first worker has started")
    return {"weight_version": control.gateway.labels.get(weights.weights_id, str(weights.version))}


async def load(gateway: Gateway, request: Request) -> Json:
    status = (await gateway.first.look()).status
    return {"server_load": status.queued + status.running}


async def metrics(gateway: Gateway, request: Request) -> Response:
    """The gateway's own, its queues', and the gauges of vLLM's by which trainers and routers pace themselves."""
    found = await asyncio.gather(*(_status_if_up(served, max_age=1) for served in gateway.queues))
    families = [*REGISTRY.collect(), single("gateway_redis_up", "Whether Redis answers.", {}, all(found))]
    text = as_text([*families, *(metric for status in found if status for metric in of_queue(status))])
    return PlainTextResponse(text + (_vllms_gauges(found[0]) if found[0] else ""))


def _vllms_gauges(status: QueueStatus) -> str:
    usages = [worker.kv_usage or 0.0 for worker in status.workers]
    gauges = {
        "num_requests_running": sum(worker.running for worker in status.workers),
        "num_requests_waiting": status.queued,
        "kv_cache_usage_perc": sum(usages) / max(1, len(usages)),
    }
    lines = (f'# TYPE vllm:{name} gauge\nvllm:{name}{{engine="0"}} {value}\n' for name, value in gauges.items())
    return "".join(lines)


async def finish_session(gateway: Gateway, request: Request) -> Json:
    """SkyRL tells its router by this that a session no longer needs a worker. rollq finds that out by itself."""
    return {"status": "ok"}
