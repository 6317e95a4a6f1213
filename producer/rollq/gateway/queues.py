"""The queues behind a gateway, and which of them serves a request's `model`.

A gateway holds only caches. What several gateways must agree on is in the control record, as its `GatewayState`.
"""

import asyncio
import copy
import logging
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rollq import convergence
from rollq.client import Client
from rollq.episodes.log import EpisodeLog
from rollq.gateway.errors import VllmError, no_such_model
from rollq_schemas.control import Command, GatewayState
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.control import Change, Snapshot, as_json
from rollq_schemas.results import Result
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

# Requests share a snapshot of this age, so that each does not cost Redis one of its own.
_FRESH_SECONDS = 1.0
_RETRY_SECONDS = 0.25
# A worker builds vLLM's application when it is first asked for anything.
_ANSWER_SECONDS = 120.0
# Every worker reads the control record, so it holds only the labels that running requests may still need.
_KEPT_LABELS = 32
# An episode whose log has dropped out of this cache is read from Redis again. The cache is weighed once a second.
_KEPT_LOG_BYTES, _WEIGHING_SECONDS = 32 * 1024 * 1024, 1.0


def with_an_engine(seen: Snapshot) -> list[WorkerStatus]:
    """The workers that serve, or will once the trainer has resumed them or sent its weights."""
    return [worker for worker in convergence.following(seen) if worker.state not in ("stopping", "halted")]


def live_adapters(seen: Snapshot) -> list[str]:
    """The adapters that new requests may name."""
    retired = seen.control.gateway.retired
    return sorted(name for name, one in seen.control.adapters.items() if retired.get(name) != one.weights_id)


def as_field(state: GatewayState) -> dict[str, str]:
    return {"gateway": "" if state == GatewayState() else as_json(state)}


class _Logs:
    """Calls of one episode must share its log, so one that is in use is found even after the cache has let it go."""

    def __init__(self) -> None:
        self._in_use, self._kept = weakref.WeakValueDictionary[str, EpisodeLog](), OrderedDict[str, EpisodeLog]()
        self._weighed_at = 0.0

    def of(self, id: str) -> EpisodeLog:
        self._kept.pop(id, None)
        self._kept[id] = self._in_use[id] = found = self._in_use.get(id) or EpisodeLog(id, keeps_results=False)
        if time.monotonic() - self._weighed_at > _WEIGHING_SECONDS:
            self._weighed_at, excess = time.monotonic(), sum(one.size for one in self._kept.values()) - _KEPT_LOG_BYTES
            while excess > 0:
                excess -= self._kept.popitem(last=False)[1].size
        return found


class Served:
    """One queue, and what the gateway last saw of it."""

    def __init__(self, client: Client) -> None:
        self.client, self.queue = client, client._queue
        self.names: list[str] = []
        """What its workers call the base model. They are remembered while no worker is there."""
        self.episode_log = _Logs().of
        self.unloading = Supervisor(lambda error: log.warning("cannot remove an adapter: %s", describe(error)))
        self._seen: tuple[float, Snapshot] | None = None
        self._description: tuple[list[str], dict[str, Any]] | None = None
        self._looking, self._describing = asyncio.Lock(), asyncio.Lock()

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

    async def workers(self, max_age: float = 0) -> list[WorkerStatus]:
        """Those with an engine. It raises if there is none."""
        if not (workers := with_an_engine(await self.look(max_age))):
            raise self.no_worker()
        return workers

    def no_worker(self) -> VllmError:
        remedy = "start one with `rollq worker`"
        return VllmError(503, f"no worker of the queue {self.queue.name!r} has an engine; {remedy}")

    async def remember(self, changes: Callable[[Snapshot], Mapping[str, Any]]) -> None:
        """Change fields of the state that gateways share."""

        def plan(seen: Snapshot) -> Change | None:
            state = replace(seen.control.gateway, **changes(seen))
            return None if state == seen.control.gateway else Change(as_field(state))

        await convergence.change(self.queue, plan)

    async def label(self, weights_id: str, label: str) -> None:
        await self.remember(
            lambda seen: {"labels": dict([*seen.control.gateway.labels.items(), (weights_id, label)][-_KEPT_LABELS:])}
        )

    async def labels_for(self, result: Result) -> Mapping[str, str]:
        """By weights id. A trainer may have labelled the result's weights a moment ago, through another gateway."""
        newest = {rollout.versions[-1].weights_id for rollout in result.rollouts if rollout.versions}
        labels = (seen := await self.look()).control.gateway.labels
        in_force = {one.weights_id for one in seen.status.publications if one.fate == "in_force"}
        is_known = newest <= (labels.keys() or in_force)
        return labels if is_known else (await self.look(0)).control.gateway.labels

    async def ask_a_worker(self, path: str, query: str = "", body: dict[str, Any] | None = None) -> tuple[str, int]:
        """vLLM's answer and its status, on a route that needs no weights. Unlike a job, this gets through a pause."""
        # One that is loading weights may be in the middle of an earlier command.
        worker = min(await self.workers(), key=lambda worker: worker.state in ("loading", "receiving")).id
        replies, _ = await self.client._ask(Command(new_id(), "answer", path, [query, body]), worker, _ANSWER_SECONDS)
        if (reply := replies.get(worker)) is None:
            raise VllmError(503, f"the worker {worker} did not answer; try again")
        if reply.error is not None:
            raise VllmError(501, reply.error)
        status, text = reply.value
        return text, status

    async def vllms_description(self, wait: float = 0) -> dict[str, Any]:
        """vLLM's OpenAPI document, unless the workers have turned it off. It waits `wait` seconds for a worker."""
        deadline = time.monotonic() + wait
        while not (workers := [one.id for one in with_an_engine(await self.look())]) and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)
        # Every request for an unknown path comes here, so the workers are asked only when they have changed.
        async with self._describing:
            if self._description is None or self._description[0] != workers:
                text, status = await self.ask_a_worker("/openapi.json")
                self._description = workers, msgspec.json.decode(text) if status == 200 else {"paths": {}}
            return self._description[1]


class Target(NamedTuple):
    served: Served
    model: str | None
    """The name under which the workers know it."""
    adapter: str | None = None


class Gateway:
    """What every route's handler works with. Episodes, control calls and requests without a model use `first`."""

    def __init__(
        self,
        clients: Sequence[Client],
        api_key: str | None,
        timeout: float,
        own_episodes: Mapping[str, EpisodeLog] | None = None,
        *,
        control_key: str | None = None,
    ) -> None:
        self.queues = [Served(client) for client in clients]
        self.first, self.api_key, self.timeout = self.queues[0], api_key, timeout
        self.id, self.control_key = new_id(), control_key
        self.own_episodes = own_episodes
        """On a stream's own gateway, that stream's open episodes. It serves no others."""

    def with_only(self, served: Served) -> "Gateway":
        alone = copy.copy(self)
        alone.queues, alone.first = [served], served
        return alone

    async def choose(self, model: str | None, *, vllm_checks: bool = False) -> Target:
        """Find a model's queue. An unknown name waits while some queue has never had a worker, which may bring it.

        If `vllm_checks` the name and there is only one queue, the request goes there at once instead.
        """
        if not model:
            return Target(self.first, None)
        deadline = time.monotonic() + self.timeout
        while (target := await self._find(model, _FRESH_SECONDS) or await self._find(model, 0)) is None:
            unnamed = [served for served in self.queues if not served.names]
            if not unnamed and (target := await self._by_name(model)):
                return target
            if vllm_checks and len(self.queues) == 1:
                # The workers would still accept an adapter that is being unloaded.
                if model not in (await self.first.look()).control.adapters:
                    return Target(self.first, model)
                unnamed = []
            if not unnamed:
                raise no_such_model(model)
            if time.monotonic() > deadline:
                raise unnamed[0].no_worker()
            await asyncio.sleep(_RETRY_SECONDS)
        return target

    async def _by_name(self, model: str) -> Target | None:
        """Only a worker can see whether its `--adapters` has a folder of this name."""
        able = []
        for served in self.queues:
            if model in (seen := await served.look()).control.adapters:
                return None
            # A first worker may be listed a moment before its config is the queue's.
            configs = (seen.control.engine_config, *(worker.engine_config for worker in with_an_engine(seen)))
            able += [served] if any(config and config.adapters for config in configs) else []
        if len(able) > 1:
            why = "several of this gateway's queues load adapters by name, and each needs a gateway of its own for that"
            raise VllmError(404, f"The model `{model}` is not known: {why}.", "model")
        return Target(able[0], model, model) if able else None

    async def _find(self, model: str, max_age: float) -> Target | None:
        unnamed: list[str | None] = []
        for served in self.queues:
            if model in live_adapters(seen := await served.look(max_age)):
                return Target(served, model, model)
            # The workers of an earlier queue may be about to start under this very name.
            is_contested = any(other in (None, seen.status.model) for other in unnamed)
            if (model in served.names if served.names else model == seen.status.model) and not is_contested:
                return Target(served, model)
            unnamed += [] if served.names else [seen.status.model]
        # A queue's own name tells two queues of the same model apart.
        named = (served for served in self.queues if served.queue.name == model and len(self.queues) > 1)
        return next((Target(served, served.names[0] if served.names else None) for served in named), None)
