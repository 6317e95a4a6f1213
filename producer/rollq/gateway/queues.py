"""The queues behind a gateway, and which of them serves a request's `model`."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rollq import convergence
from rollq.client import Client
from rollq.gateway.errors import ApiError, VllmError, no_such_model
from rollq_schemas.control import Command, GatewayState
from rollq_schemas.jobs import new_id
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot, as_json
from rollq_schemas.results import Result
from rollq_schemas.status import WorkerStatus

_FRESH_SECONDS, _RETRY_SECONDS = 1.0, 0.25
# A worker builds vLLM's application when it is first asked for anything.
_ANSWER_SECONDS = 120.0
_KEPT_LABELS = 32
_CONTEXT_TRAIT = "the context (--max-model-len)"


def with_an_engine(seen: Snapshot) -> list[WorkerStatus]:
    """The workers that serve, or will once the trainer has resumed them or sent its weights."""
    return [worker for worker in convergence.engaged(seen) if worker.state not in ("stopping", "halted")]


def live_adapters(seen: Snapshot) -> list[str]:
    retired = seen.control.gateway.retired
    return sorted(name for name, one in seen.control.adapters.items() if retired.get(name) != one.weights_id)


def as_field(state: GatewayState) -> dict[str, str]:
    return {"gateway": "" if state == GatewayState() else as_json(state)}


def context_of(seen: Snapshot) -> int | None:
    context = seen.control.traits.get(_CONTEXT_TRAIT, "")
    return int(context) if context.isdecimal() else None


class Watched:
    """One queue, and what was last seen of it."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.names: list[str] = []
        """What its workers call the base model. They are remembered while no worker is there."""
        self._seen: tuple[float, Snapshot] | None = None
        self._looking = asyncio.Lock()

    async def look(self, max_age: float = _FRESH_SECONDS) -> Snapshot:
        """Callers that wait together share one reading."""
        since = time.monotonic() - max_age
        async with self._looking:
            if self._seen is None or self._seen[0] < since:
                began, seen = time.monotonic(), await (await self.queue.ready()).control.snapshot()
                names = [name for worker in seen.status.workers for name in worker.model_names]
                self._seen, self.names = (began, seen), [*dict.fromkeys(names)] or self.names
            return self._seen[1]

    def forget(self) -> None:
        self._seen = None


class Served(Watched):
    def __init__(self, client: Client) -> None:
        super().__init__(client._queue)
        self.client = client
        self._description: tuple[list[str], dict[str, Any]] | None = None
        self._describing = asyncio.Lock()

    async def remember(self, changes: Callable[[Snapshot], Mapping[str, Any]]) -> None:
        """Change the state that gateways share."""

        def plan(seen: Snapshot) -> Change | None:
            state = replace(seen.control.gateway, **changes(seen))
            return None if state == seen.control.gateway else Change(as_field(state))

        await convergence.change(self.queue, plan)

    async def label(self, weights_id: str, label: str) -> None:
        await self.remember(
            lambda seen: {"labels": dict([*seen.control.gateway.labels.items(), (weights_id, label)][-_KEPT_LABELS:])}
        )

    async def labels_for(self, result: Result) -> Mapping[str, str]:
        """A trainer may have named the result's weights a moment ago, through another gateway."""
        newest = {rollout.versions[-1].weights_id for rollout in result.rollouts if rollout.versions}
        labels = (seen := await self.look()).control.gateway.labels
        in_force = {one.weights_id for one in seen.status.publications if one.fate == "in_force"}
        is_known = newest <= (labels.keys() or in_force)
        return labels if is_known else (await self.look(0)).control.gateway.labels

    async def ask_a_worker(self, path: str, query: str = "", body: dict[str, Any] | None = None) -> tuple[int, str]:
        """vLLM's answer on a route that needs no weights. Unlike a job, this gets through a pause."""
        if not (workers := with_an_engine(await self.look(0))):
            raise self.no_worker()
        # Only workers of earlier releases report no traits.
        if not (workers := [worker for worker in workers if worker.traits]):
            raise VllmError(501, f"the workers are too old to answer {path} outside a job; upgrade rollq there")
        # One that is loading weights may be in the middle of an earlier command.
        worker = min(workers, key=lambda worker: worker.state in ("loading", "receiving")).id
        replies, _ = await self.client._ask(Command(new_id(), "answer", path, [query, body]), worker, _ANSWER_SECONDS)
        if (reply := replies.get(worker)) is None:
            raise VllmError(503, f"the worker {worker} did not answer; try again")
        if reply.error is not None:
            raise VllmError(501, reply.error)
        status, text = reply.value
        return status, text

    async def vllms_description(self, patience: float = 0) -> dict[str, Any]:
        """vLLM's OpenAPI document, unless the workers have turned it off. It waits `patience` seconds for a worker."""
        deadline = time.monotonic() + patience
        while not (workers := [one.id for one in with_an_engine(await self.look())]) and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)
        # Every request for an unknown path comes here, so the workers are asked only when they have changed.
        async with self._describing:
            if self._description is None or self._description[0] != workers:
                status, text = await self.ask_a_worker("/openapi.json")
                self._description = workers, msgspec.json.decode(text) if status == 200 else {"paths": {}}
            return self._description[1]

    def no_worker(self) -> ApiError:
        return VllmError(
            503, f"no worker of the queue {self.queue.name!r} has an engine; start one with `rollq worker`"
        )


class Target(NamedTuple):
    served: Served
    model: str | None
    """The name under which the workers know it."""
    adapter: str | None = None


class Queues:
    """A request without a model goes to the first."""

    def __init__(self, clients: Sequence[Client], timeout: float) -> None:
        self.all = [Served(client) for client in clients]
        self.first = self.all[0]
        self._timeout = timeout

    async def for_request(self, model: object) -> Target:
        """With one queue, it is for vLLM to say that a model is unknown, so that requests may come before workers."""
        if not isinstance(model, str) or not model or len(self.all) > 1:
            return await self.choose(model)
        if (target := await self._find(model, _FRESH_SECONDS) or await self._find(model, 0)) is not None:
            return target
        if model in (await self.first.look()).control.adapters:
            raise no_such_model(model)
        return Target(self.first, model)

    async def choose(self, model: object) -> Target:
        if not isinstance(model, str) or not model:
            return Target(self.first, None)
        deadline = time.monotonic() + self._timeout
        while (target := await self._find(model, _FRESH_SECONDS) or await self._find(model, 0)) is None:
            if not (unknown := [served for served in self.all if not served.names]):
                raise no_such_model(model)
            # It may be the name that a worker which is still starting will report.
            if time.monotonic() > deadline:
                raise unknown[0].no_worker()
            await asyncio.sleep(_RETRY_SECONDS)
        return target

    async def _find(self, model: str, max_age: float) -> Target | None:
        unnamed: list[str | None] = []
        for served in self.all:
            if model in live_adapters(seen := await served.look(max_age)):
                return Target(served, model, model)
            # The workers of an earlier queue may be about to start under this very name.
            is_contested = any(other in (None, seen.status.model) for other in unnamed)
            if (model in served.names if served.names else model == seen.status.model) and not is_contested:
                return Target(served, model)
            unnamed += [] if served.names else [seen.status.model]
        # A queue's own name tells two queues of the same model apart.
        named = (served for served in self.all if served.queue.name == model and len(self.all) > 1)
        return next((Target(served, served.names[0] if served.names else None) for served in named), None)
