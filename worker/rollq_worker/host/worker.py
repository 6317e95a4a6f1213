"""A worker's life: joining a queue, serving it through engine restarts, and leaving it in good order."""

import asyncio
import hashlib
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.leases import HeartbeatReply
from rollq_schemas.runtime.reaper import make_scratch, remove_scratch
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.status import RELEASE, WorkerState, WorkerStatus
from rollq_schemas.text import describe, redact_url
from rollq_worker.control.cache import WeightCache
from rollq_worker.control.commands import Commands
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.named_adapters import check_folder
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine
from rollq_worker.host.claims import Claims
from rollq_worker.host.engine_host import EngineHost
from rollq_worker.host.model import StartingModel, check_release, fetch_model, find_mismatch, start_engine
from rollq_worker.jobs import WorkerContext
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.store import FileStore
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

T = TypeVar("T")

# Isolating one job that kills engines takes about seven restarts among 512 others.
_MAX_RESTARTS_WITHOUT_A_RESULT = 10
# After the grace period there is this much time to requeue jobs and write what is left.
_GOODBYE_SECONDS, _LAST_TRY_SECONDS = 15.0, 5.0


class Worker:
    def __init__(
        self, settings: Settings, make_engine: Callable[[Settings, StartingModel], Awaitable[Engine]] = start_engine
    ) -> None:
        self.id = f"{settings.worker_name}-{os.urandom(3).hex()}"
        self.settings = settings
        self.queue = Queue(settings.redis, settings.queue, outage_timeout=float("inf"))
        self.host: EngineHost | None = None
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """This is set, with the reason, when the worker cannot go on."""
        self._make_engine = make_engine
        self._phase: WorkerState | None = "starting"
        self.scratch = Path(make_scratch("rollq-worker-"))
        self._background, self._serving = Supervisor(self._give_up), Supervisor(self._give_up)
        self._view = ControlView(self.id)
        self._store = FileStore(settings)
        self._outbox = Outbox(self.queue, self._store, self._background, self._outbox_moved)
        self._context = WorkerContext(self.id, settings, self.queue, self._store, self._outbox)
        self._claims = Claims(self._context, self._view, self.status, self._on_heartbeat)
        self._commands = Commands(self.queue, self.id, settings)
        # Each queue has a cache of its own, named so that no queue's name can lead out of the folder.
        name = hashlib.sha256(f"{self.queue.address} {self.queue.database} {settings.queue}".encode()).hexdigest()[:16]
        self._cache = WeightCache(Path(settings.weights_dir or self.scratch).expanduser().absolute(), name)
        self._fetcher = Fetcher(self.queue, self._view, self.scratch, self._cache, settings, self._background)
        self._model: StartingModel | None = None
        self._seen: object = None

    async def start(self) -> None:
        """Returns once the engine is up and the worker has joined. Call `stop` even if this raises."""
        await self.queue.ready()
        await check_release(self.queue.control)
        await self._store.check(self.queue)
        self._cache.check_writable()
        if self.settings.adapters:
            await check_folder(self.settings.adapter_folder)
        self._outbox.start()
        for loop in (self._claims.run(), self._claims.listen(), self._claims.janitor.run()):
            self._background.spawn(loop)
        self._model = await self._in_time(fetch_model(self.settings, self.scratch, self._cache))
        self._model.check_may_join(await self.queue.control.read(), self.settings.queue)
        await self._start_engine()
        self._serving.spawn(self._serve())

    async def stop(self) -> None:
        """Let jobs finish for the grace period, requeue the rest, and sign off."""
        grace = 0 if self.failed.done() else self.settings.grace
        self._phase, deadline = "stopping", time.monotonic() + grace + _GOODBYE_SECONDS
        self._claims.beat_now()
        await self._serving.cancel()
        if (host := self.host) is not None:
            await host.wind_down(grace)
        if self._background.is_busy:
            try:
                await self._sign_off(deadline)
            except (RollqError, TimeoutError):
                log.warning("could not sign off in Redis; this worker's jobs move on after one lease")
        await self._background.cancel()
        if host is not None:
            await host.engine.close()
        await self.queue.close()
        self._fetcher.keep_only(())
        remove_scratch(self.scratch)

    def status(self) -> WorkerStatus:
        status = WorkerStatus(
            id=self.id,
            state=self._phase or "starting",
            release=RELEASE,
            pin=self._view.control.pin or None,
            refused=self._view.refused,
            refusal_codes=self._view.refusal_codes,
        )
        if self.host is not None:
            return self.host.status(status, self._phase)
        # Nobody may prune the checkpoint that the engine is starting from.
        start = self._model.weights.source if self._model else self.settings.model
        return replace(status, sources=[redact_url(start)] if start else [])

    async def _sign_off(self, deadline: float) -> None:
        # A worker that has given up may have lost the very task that writes.
        await self._outbox.flush(
            min(deadline - time.monotonic(), _LAST_TRY_SECONDS if self.failed.done() else math.inf)
        )
        await self._background.cancel()
        async with asyncio.timeout(2):
            await self.queue.leases.leave(self.id)
        await self._claims.janitor.last_round(min(deadline - time.monotonic(), _LAST_TRY_SECONDS))

    async def _in_time(self, step: Awaitable[T]) -> T:
        """Calls to Redis must stay outside this, because a worker waits out an outage of any length."""
        try:
            async with asyncio.timeout(self.settings.load_timeout):
                return await step
        except TimeoutError:
            raise StartupError(f"starting took longer than --load-timeout ({self.settings.load_timeout:g} s)") from None

    async def _start_engine(self) -> None:
        assert self._model is not None
        engine = await self._in_time(self._make_engine(self.settings, self._model))
        self.host = EngineHost(self._context, engine, self._model, self._view, self._fetcher, self._claims)
        await self._read_control(has_model=False)
        self._phase, self._claims.runner = None, self.host.runner
        info = engine.info
        log.info("%s serves %s on the queue %s with %d slots", self.id, info.model, self.settings.queue, info.slots)

    async def _serve(self) -> None:
        restarts = 0
        while True:
            assert self.host is not None
            host = self.host
            reason = await host.run(self._commands)
            restarts = 1 if host.runner.completed else restarts + 1
            if restarts > _MAX_RESTARTS_WITHOUT_A_RESULT:
                raise RollqError(f"the engine died {restarts} times without finishing a job; last: {reason}")
            log.error("restarting the engine: %s", reason)
            self._phase = "restarting"
            self._claims.beat_now()
            await host.engine.close()
            self.host = self._claims.runner = None
            await self._start_engine()

    async def _on_heartbeat(self, reply: HeartbeatReply) -> None:
        if reply.commands:
            self._commands.waiting.set()
        if reply.is_left_behind and self.host is not None:
            self.host.pass_on_stalled_jobs()
        # A pause set by hand changes no epoch, and a record that is being repaired must be read again.
        seen = (reply.epoch, reply.has_model, reply.pause, reply.engine_config)
        if self._phase is None and (seen != self._seen or self._view.blocked_reason or self._view.mismatch):
            self._seen = seen
            await self._read_control(reply.has_model)

    async def _read_control(self, has_model: int) -> None:
        host, model = self.host, self._model
        assert host is not None and model is not None
        # No job may start under the old record once a new one is known to exist.
        host.runner.suspend()
        mode = host.engine.info.logprobs_mode
        if not has_model:
            await model.join(self.queue, mode)
        try:
            control = await self.queue.control.read()
            model.check_may_join(control, self.settings.queue, mode)
            mismatch = await find_mismatch(self.queue.control, self.id, host.config, control.traits)
        except CorruptRecord as error:
            if self._phase == "starting":
                raise
            self._view.halt(str(error))
        else:
            if mismatch and mismatch != self._view.mismatch:
                log.error("taking no jobs: %s", mismatch)
            self._view.mismatch = mismatch
            host.runner.suspend()
            self._view.observe(control.under(control.pinned_workers.get(self.id)))
            # The view halts this worker after a loss, and lets it go on once an operator has accepted that loss.
            self.queue.control.known.clear()

    def _outbox_moved(self) -> None:
        self._claims.room_changed()
        # Whoever waits for a pause learns at once that the last result is in.
        if self.host is not None and self.host.runner.config is None and not self._outbox.redis_is_full:
            self._claims.beat_now()

    def _give_up(self, error: BaseException) -> None:
        if not self.failed.done():
            log.error("giving up: %s", describe(error))
            self.failed.set_result(describe(error))
