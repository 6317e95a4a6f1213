"""What verl's agent loops call in place of an inference server, and how its ranks publish. Neither needs Ray.

verl pads or drops a rollout whose call raises, and a failed update ends its run. So both outwait a fleet that is slow
or gone, and log why they wait.
"""

import asyncio
import math
import os
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from rollq import convergence
from rollq.client import Client
from rollq.integrations.verl import ServerClient
from rollq.integrations.verl.settings import Settings, check_fleet
from rollq_schemas.errors import ControlError
from rollq_schemas.jobs import Job
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.results import Result


class Server(ServerClient):
    def __init__(self, url: str | None, settings: Settings, publisher: str) -> None:
        """`publisher` is the id under which this run's ranks publish."""
        experts = settings.rollout.enable_rollout_routing_replay
        super().__init__(url, settings.queue, config=settings.rollout, experts=experts, timeout=math.inf)
        self._url, self._settings, self._publisher = url, settings, publisher
        self._checked: tuple[str, int | None] | None = None
        """The weights of the last rollout, which are known to be this run's."""
        self._is_replaced = False
        self._turn = asyncio.Lock()

    async def check_fleet(self) -> None:
        worker, *_ = await self._client.here.wait_for_workers(timeout=math.inf)
        check_fleet(self._settings, await self._client.here._queue.control.snapshot(), worker)

    async def destination(self) -> tuple[str | None, Settings, str]:
        await self._check_publisher()
        return self._url, self._settings, self._publisher

    async def until_served(self) -> None:
        """Wait until one worker has the newest weights. The others take none of the next jobs before they do too."""

        def judge(seen: Snapshot) -> convergence.FleetProgress:
            newest = next(iter(seen.status.publications), None)
            if newest and newest.fate == "refused":
                raise convergence.refusal(
                    f"no worker could load the weights of step {newest.version}. They must be able to read "
                    f"{newest.source}; engine_kwargs.rollq.folder chooses another folder or URL",
                    newest.reasons,
                )
            lacking = seen.status.obstacle or "no worker has loaded them"
            return convergence.FleetProgress([], [], lacking if newest and newest.fate == "pending" else None)

        # Every rank asks, and one of them polls at a time.
        async with self._turn:
            queue = await self._client.here._queue.ready()
            await convergence.wait_for(queue, "verl's weights", await queue.control.snapshot(), judge, math.inf)

    async def _run(self, job: Job) -> Result:
        if self._is_replaced:
            await self._check_publisher()
        # verl gives each turn a new id, so jobs find their prefix without a session.
        result = await super()._run(replace(job, session=None, adapter=self._settings.adapter))
        spans = [span for rollout in result.rollouts for span in rollout.versions]
        if spans and (weights := (spans[-1].weights_id, result.adapter_version)) != self._checked:
            await self._check_publisher()
            self._checked = weights
        return result

    async def _check_publisher(self) -> None:
        """verl takes every rollout for one of its own policy. Of two runs, the newer keeps the queue."""
        queue = await self._client.here._queue.ready()
        self._is_replaced = self._publisher in (await queue.control.read()).publishers[1:]
        if self._is_replaced:
            raise ControlError(
                f"another client has published weights to the queue {self._client.here.queue!r} since this run began; "
                "give each run a queue of its own, with engine_kwargs.rollq.queue"
            )


class Publisher:
    """One on each rank, since all ranks gather the weights together."""

    def __init__(self, model_config: Any, *, is_first_rank: bool) -> None:
        self._model_config, self._is_first_rank = model_config, is_first_rank
        self._client: Client | None = None
        self._has_base = False

    async def publish(self, server: Any, weights: Iterable[tuple[str, Any]], step: int, peft_config: Any) -> None:
        """`server` is the handle of a `Server`. With `peft_config` the weights are an adapter's."""
        url, settings, publisher = await server.destination.remote()
        client = self._client = self._client or Client(url, settings.queue)
        client._publisher = publisher
        # A restarted run goes back to its checkpoint's step, and verl may hand over one step's weights twice.
        options: dict[str, Any] = {"rollback": True, "wait": False}
        if peft_config is None:
            # Under LoRA, verl names the base weights as peft's layers do.
            weights = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
            options |= {"config": self._model_config.hf_config, "delta": not settings.adapter, "mode": "interrupt"}
        else:
            if not self._has_base and self._is_first_rank:
                # verl expects the engines to have loaded its model, and these may hold another run's weights.
                path = self._model_config.path
                await client.update_weights(step, os.path.abspath(path) if os.path.isdir(path) else path, **options)
                await server.until_served.remote()
            options |= {"config": peft_config, "adapter": settings.adapter}
        await client.publish_model(weights, settings.folder, version=step, **options)
        await server.until_served.remote()
        self._has_base = True
