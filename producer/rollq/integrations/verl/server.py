"""What verl's agent loops call in place of an inference server, and how its ranks publish. Neither needs Ray.

verl pads or drops a rollout whose call raises, and a failed update ends its run. So both outwait a fleet or a Redis
that is slow or gone, and log why they wait. A fault that would drop a whole kind of rollout ends the run instead.
"""

import asyncio
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from rollq.client import Client
from rollq.integrations import PortableClient
from rollq.integrations.verl import ServerClient
from rollq.integrations.verl.settings import Settings, check_fleet
from rollq.weights.publishing import Update, await_loading
from rollq_schemas.control import WEIGHTS_SLOT, WeightVersion, adapter_slot, sequence_of
from rollq_schemas.errors import ControlError, RollqError
from rollq_schemas.jobs import Job
from rollq_schemas.results import Result


class Run(NamedTuple):
    url: str | None
    settings: Settings
    publisher: str
    """The id under which its ranks publish."""

    def connect(self) -> Client:
        client = Client(self.url, self.settings.queue, outage_timeout=math.inf)
        client._publisher = self.publisher
        return client


class Server(ServerClient):
    def __init__(self, run: Run, end_run: Callable[[str], None]) -> None:
        self._run, self._end_run, rollout = run, end_run, run.settings.rollout
        super().__init__(config=rollout, experts=rollout.enable_rollout_routing_replay)
        self._client = PortableClient(run.url, run.settings.queue, math.inf, outage_timeout=math.inf)
        self._checked: tuple[str, int | None] | None = None
        """The weights of the last rollout, which are known to be the right ones."""
        self._turn = asyncio.Lock()

    async def check_fleet(self) -> None:
        worker, *_ = await self._client.here.wait_for_workers(timeout=math.inf)
        check_fleet(self._run.settings, await self._client.here._queue.control.snapshot(), worker)
        await self._check_weights()

    async def before_update(self) -> Run:
        await self._check_weights()
        return self._run

    async def until_served(self, step: int) -> None:
        """Wait for the newest weights as `publish_model` would."""
        # Every rank asks, and one of them polls at a time.
        async with self._turn:
            queue = await self._client.here._queue.ready()
            newest = next(iter((seen := await queue.control.snapshot()).status.publications), None)
            if newest is None or newest.version != step:
                raise ControlError(f"the weights of step {step} were replaced, or lost by Redis; resume the run")
            update = Update(version=step, slot=adapter_slot(newest.adapter) if newest.adapter else WEIGHTS_SLOT)
            weights = WeightVersion(version=step, weights_id=newest.weights_id, lineage="")
            try:
                await await_loading(queue, update, seen, weights, math.inf)
            except ControlError as error:
                remedy = "set engine_kwargs.rollq.folder to another folder or a URL"
                raise ControlError(f"{error}. If workers cannot reach {newest.source}, {remedy}") from None

    async def generate(self, request_id: str, **call: Any) -> Any:
        if call.get("video_data") or call.get("audio_data"):
            self._stop("its data has video or audio, and rollq takes only text and images; use verl's own server")
        return await super().generate(request_id, **call)

    async def _result_of(self, job: Job) -> Result:
        # verl gives each turn a new id, so jobs find their prefix without a session.
        result = await super()._result_of(replace(job, session=None, adapter=self._run.settings.adapter))
        if result.error and result.error.code in ("unsupported", "no_experts", "unknown_adapter"):
            self._stop(f"a job failed: {result.error.message}")
        spans = [span for rollout in result.rollouts for span in rollout.versions]
        if spans and (weights := (spans[-1].weights_id, result.adapter_version)) != self._checked:
            await self._check_weights()
            self._checked = weights
        return result

    async def _check_weights(self) -> None:
        """verl trusts that it alone decides a server's weights. Of two runs, the newer keeps the queue."""
        control, queue = await (await self._client.here._queue.ready()).control.read(), self._run.settings.queue
        if self._run.settings.teacher and control.weights and sequence_of(control.weights.weights_id):
            self._stop(f"weights were published to the queue {queue!r}; give the teacher a queue of its own")
        if self._run.publisher in control.publishers[1:]:
            self._stop(
                f"another client has published weights to the queue {queue!r} since this run began; give each run a "
                "queue of its own, with engine_kwargs.rollq.queue"
            )

    def _stop(self, reason: str) -> NoReturn:
        self._end_run(message := f"rollq ends this run, because {reason}")
        raise RollqError(message)


class Publisher:
    """One on each rank, since all ranks gather the weights together."""

    def __init__(self, model_config: Any, *, is_first_rank: bool) -> None:
        self._model_config, self._is_first_rank = model_config, is_first_rank
        self._client: Client | None = None
        """It keeps the copy of the weights that the next delta is made from."""

    async def publish(self, server: Any, weights: Iterable[tuple[str, Any]], step: int, peft_config: Any) -> None:
        """`server` is the handle of a `Server`. With `peft_config` the weights are an adapter's."""
        run: Run = await server.before_update.remote()
        is_first, adapter = self._client is None, run.settings.adapter
        client = self._client = self._client or run.connect()
        # A restarted run goes back to its checkpoint's step, and verl may hand over one step's weights twice.
        options: dict[str, Any] = {"rollback": True, "wait": False}
        if peft_config is None:
            # Under LoRA, verl names the base weights as peft's layers do.
            weights = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
            options |= {"config": self._model_config.hf_config, "delta": True, "mode": "interrupt"}
        else:
            if is_first and self._is_first_rank:
                # verl expects the engines to have loaded its model, and these may hold another run's weights.
                path = self._model_config.path
                await client.update_weights(step, os.path.abspath(path) if os.path.isdir(path) else path, **options)
                await server.until_served.remote(step)
            options |= {"config": peft_config, "adapter": adapter}
        await client.publish_model(weights, run.settings.folder, version=step, **options)
        if adapter and peft_config is None:
            # An adapter's base never changes, so its copy can go.
            await client.close()
            self._client = run.connect()
        await server.until_served.remote(step)
