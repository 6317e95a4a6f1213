"""A worker's life: joining a queue, serving it through engine restarts, and leaving it in good order."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.queue import fleet, leases
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.server import check_server
from rollq_schemas.runtime.tasks import cancel_all
from rollq_schemas.status import WorkerState, WorkerStatus
from rollq_schemas.text import describe
from rollq_worker.control.commands import Commands
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.view import Wanted
from rollq_worker.engines.base import Engine
from rollq_worker.host.engine_host import Shift
from rollq_worker.host.model import StartingModel, fetch_model, start_engine
from rollq_worker.host.uniformity import find_mismatch
from rollq_worker.jobs.claims import Claims
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

# Isolating one job that kills engines takes about seven restarts among 512 others.
_MAX_RESTARTS_WITHOUT_A_RESULT = 10
_GOODBYE_SECONDS = 8.0


class Service:
    def __init__(
        self,
        settings: Settings,
        make_engine: Callable[[Settings, StartingModel], Awaitable[Engine]] = start_engine,
    ) -> None:
        self.id = f"{settings.worker_name}-{os.urandom(3).hex()}"
        self.settings = settings
        self.connection = Connection(settings.redis, settings.queue, patience=float("inf"))
        self.shift: Shift | None = None
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Set, with the reason, when the worker cannot go on."""
        self._make_engine = make_engine
        self._phase: WorkerState | None = "starting"
        self._scratch = Path(tempfile.mkdtemp(prefix="rollq-worker-"))
        self._wanted = Wanted(self.id)
        self._files = FileStore(settings)
        self._outbox = Outbox(self.connection, self._files, self._outbox_moved)
        self._claims = Claims(self.connection, self.id, settings, self._outbox, self.status, self._on_pulse)
        self._commands = Commands(self.connection, self.id, settings)
        self._fetcher = Fetcher(self.connection, self._wanted, self._scratch, settings.load_timeout)
        self._model: StartingModel | None = None
        self._seen: object = None
        self._background: list[asyncio.Task[None]] = []
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the engine is up and the worker has joined. Call `stop` even if this raises."""
        for finding in await check_server(self.connection):
            log.log(logging.WARNING if finding.risky else logging.INFO, "%s", finding.message)
        await self._files.check()
        loops = (
            self._claims.run(),
            self._claims.listen(),
            self._outbox.run(),
            self._files.empty_trash(self.connection),
        )
        self._background = [self._spawn(loop) for loop in loops]
        try:
            async with asyncio.timeout(self.settings.load_timeout):
                self._model = await fetch_model(self.settings, self._scratch)
                self._model.check_may_join(await fleet.read_control(self.connection), self.settings.queue)
                await self._begin_shift()
        except TimeoutError:
            raise StartupError(f"starting took longer than --load-timeout ({self.settings.load_timeout:g} s)") from None
        self._serving = self._spawn(self._serve())

    async def stop(self) -> None:
        """Let jobs finish for the grace period, hand the rest over, and sign off."""
        self._phase = "stopping"
        self._claims.beat_now()
        await cancel_all([self._serving] if self._serving else [])
        if (shift := self.shift) is not None:
            await shift.wind_down(0 if self.failed.done() else self.settings.grace)
        if self._background:
            try:
                await self._sign_off()
            except (RollqError, TimeoutError):
                log.warning("could not sign off in Redis; this worker's jobs move on after one lease")
        await cancel_all(self._background)
        self._fetcher.keep_only(())
        if shift is not None:
            await shift.engine.close()
        await self.connection.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def status(self) -> WorkerStatus:
        if self.shift is None:
            return WorkerStatus(id=self.id, state=self._phase or "starting", refused=self._wanted.refused)
        unwritten = 0 if self._outbox.redis_is_full else len(self._outbox.held_ids())
        detail = "Redis is at its maxmemory, so finished rollouts are held" if self._outbox.redis_is_full else None
        return self.shift.status(self._phase, detail, unwritten)

    async def _sign_off(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self._outbox.flushed()
        await cancel_all(self._background)
        async with asyncio.timeout(2):
            await leases.leave(self.connection, self.id)

    async def _begin_shift(self) -> None:
        assert self._model is not None
        engine = await self._make_engine(self.settings, self._model)
        self.shift = Shift(
            *(self.settings, engine, self._model, self.connection, self._wanted),
            *(self._fetcher, self._files, self._outbox, self._claims, self._commands),
        )
        await self._read_control(has_model=False)
        self._phase, self._claims.runner = None, self.shift.runner
        info = engine.info
        log.info("%s serves %s on the queue %s with %d slots", self.id, info.model, self.settings.queue, info.slots)

    async def _serve(self) -> None:
        restarts = 0
        while True:
            assert self.shift is not None
            shift = self.shift
            reason = await shift.run()
            restarts = 1 if shift.runner.completed else restarts + 1
            if restarts > _MAX_RESTARTS_WITHOUT_A_RESULT:
                raise RollqError(f"the engine died {restarts} times without finishing a job; last: {reason}")
            log.error("restarting the engine: %s", reason)
            self._phase = "restarting"
            self._claims.beat_now()
            await shift.engine.close()
            self.shift = self._claims.runner = None
            async with asyncio.timeout(self.settings.load_timeout):
                await self._begin_shift()

    async def _on_pulse(self, pulse: leases.Pulse) -> None:
        if pulse.commands:
            self._commands.waiting.set()
        if pulse.trash:
            self._files.trash_waiting.set()
        # A pause set by hand changes no epoch, and a record that is being repaired must be read again.
        seen = (pulse.epoch, pulse.has_model, pulse.pause, pulse.traits)
        if self._phase is None and (seen != self._seen or self._wanted.halted or self._wanted.mismatch):
            self._seen = seen
            await self._read_control(pulse.has_model)

    async def _read_control(self, has_model: bool) -> None:
        shift, model = self.shift, self._model
        assert shift is not None and model is not None
        shift.runner.suspend()
        mode = shift.engine.info.logprobs_mode
        if not has_model:
            await model.join(self.connection, mode)
        try:
            control = await fleet.read_control(self.connection)
            model.check_may_join(control, self.settings.queue, mode)
            mismatch = await find_mismatch(self.connection, self.id, shift.traits, control.traits)
        except CorruptRecord as error:
            if self._phase == "starting":
                raise
            self._wanted.halt(str(error))
        else:
            if mismatch and mismatch != self._wanted.mismatch:
                log.error("taking no jobs: %s", mismatch)
            self._wanted.mismatch = mismatch
            shift.runner.suspend()
            self._wanted.observe(control)

    def _outbox_moved(self) -> None:
        self._claims.room_changed()
        # Whoever waits for a pause learns at once that the last result is in.
        if self.shift is not None and self.shift.runner.offer is None and not self._outbox.redis_is_full:
            self._claims.beat_now()

    def _spawn(self, loop: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(loop)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failed.done():
            log.error("giving up: %s", describe(error), exc_info=None if isinstance(error, RollqError) else error)
            self.failed.set_result(describe(error))
