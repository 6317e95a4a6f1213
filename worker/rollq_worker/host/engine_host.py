"""One engine's time in a worker, from its start until it dies or the worker stops."""

import asyncio
import contextlib
import logging

from rollq_schemas.queue.connection import Connection
from rollq_schemas.runtime.tasks import cancel_all, first_of
from rollq_schemas.status import WorkerState, WorkerStatus
from rollq_schemas.text import describe, redact
from rollq_worker.control.commands import Commands
from rollq_worker.control.executor import Follower
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.view import Wanted
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.host.model import StartingModel
from rollq_worker.host.uniformity import traits_of
from rollq_worker.host.watchdog import Watchdog
from rollq_worker.jobs.claims import Claims
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.preparation import Preparer
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

_HANDOVER_SECONDS = 5.0


class Shift:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        model: StartingModel,
        connection: Connection,
        wanted: Wanted,
        fetcher: Fetcher,
        files: FileStore,
        outbox: Outbox,
        claims: Claims,
        commands: Commands,
    ) -> None:
        self.engine = engine
        self._wanted = wanted
        self._claims = claims
        self._commands = commands
        preparer = Preparer(connection, files, engine)
        self.traits = traits_of(engine.info)
        faults = self._faults = Faults(wanted.worker, settings, engine, connection, outbox, wanted.changed.set)
        self.runner = Runner(
            wanted.worker, settings, engine, preparer, outbox, faults, claims.room_changed, self._drained
        )
        first = (model.publication, model.local)
        self._follower = Follower(
            engine, self.runner, faults, wanted, fetcher, first, settings.load_timeout, claims.beat_now
        )
        self._watchdog = Watchdog(engine, self.runner, settings)

    async def run(self) -> str:
        """Serve until the engine dies, then pass its jobs on and say why it died."""
        follower = self._follower
        commands = self._commands.run(self.engine, follower.stepping, lambda: follower.unfit)
        loops = (follower.run(), self._watchdog.run(), self._faults.review(), commands)
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await first_of(*tasks, self.runner.engine_died)
            for task in tasks:
                if task.done() and (error := task.exception()):
                    if not isinstance(error, EngineDead):
                        log.error("a control step failed", exc_info=error)
                    self.runner.report_death(describe(error))
        finally:
            await cancel_all(tasks)
        reason = self.runner.engine_died.result()
        follower.weights.blame_for_death(reason)
        # Jobs are no suspects if the engine died under a change of weights.
        self.runner.abandon(None if follower.weights.held is None else reason)
        return reason

    async def wind_down(self, grace: float) -> None:
        """After `run` was cancelled, perhaps in the middle of a change of weights."""
        runner = self.runner
        watchdog = asyncio.create_task(self._watchdog.run())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace + _HANDOVER_SECONDS):
                await runner.close()
                tasks = [held.task for held in runner.in_engine() if held.task is not None]
                if tasks and self._follower.weights.held and not runner.frozen:
                    log.info("stopping: %d running jobs have %g s to finish", len(tasks), grace)
                    finished = asyncio.create_task(asyncio.wait(tasks))
                    await first_of(finished, runner.engine_died, timeout=grace)
                    finished.cancel()
                if not runner.engine_died.done():
                    await runner.hand_back()
        await cancel_all([watchdog])
        runner.abandon(None)

    def status(self, phase: WorkerState | None, detail: str | None, unwritten: int) -> WorkerStatus:
        runner, follower, wanted, info = self.runner, self._follower, self._wanted, self.engine.info
        held, target = follower.weights.held, wanted.control.weights
        return WorkerStatus(
            id=wanted.worker,
            state=phase or follower.state,
            detail=wanted.halted or follower.unfit or (target and wanted.refused.get(target.weights_id)) or detail,
            epoch=follower.epoch,
            version=held.version if held else None,
            weights_id=held.weights_id if held else None,
            adapters={name: adapter.weights_id for name, adapter in follower.adapters.current().items()},
            busy_adapters=sorted({job.job.adapter for job in runner.in_engine() if job.job.adapter}),
            refused=wanted.refused,
            sources=sorted({redact(weights.source) for weights in (held, target) if weights and weights.source}),
            slots=info.slots,
            running=runner.running,
            jobs=len(runner.jobs) + unwritten,
            frozen=runner.frozen,
            tokens_per_second=round(self._watchdog.tokens_per_second, 1),
            kv_usage=self.engine.kv_usage(),
            model_names=info.model_names,
            parallel=info.parallel,
            no_experts=info.no_experts,
            traits=self.traits,
            unfit=follower.unfit,
        )

    def _drained(self) -> None:
        """The worker or one of its adapters may have run empty."""
        control, adapters = self._wanted.control, self._follower.adapters
        if self.runner.offer is None or len(adapters.loaded) > len(adapters.current()):
            self._wanted.changed.set()
        if control.paused_adapters:
            self._claims.beat_now()
