"""One engine's time in a worker, from its start until it dies or the worker stops."""

import asyncio
import contextlib
import logging
from typing import Any

from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.status import RELEASE, WorkerState, WorkerStatus
from rollq_schemas.text import redact_url
from rollq_worker.control.commands import Commands
from rollq_worker.control.executor import Executor
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine
from rollq_worker.host.model import StartingModel, engine_config
from rollq_worker.host.watchdog import Watchdog
from rollq_worker.jobs.claims import Claims
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.job_log import log_slow_jobs
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.preparation import Preparer
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

_HANDOVER_SECONDS = 8.0


class EngineHost:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        model: StartingModel,
        queue: Queue,
        view: ControlView,
        fetcher: Fetcher,
        files: FileStore,
        outbox: Outbox,
        claims: Claims,
        commands: Commands,
    ) -> None:
        self.engine, self.config = engine, engine_config(engine.info)
        self._settings, self._view, self._claims, self._commands = settings, view, claims, commands
        self._files, self._start = files, model.publication
        preparer, worker, first = Preparer(queue, files, engine), view.worker, (model.publication, model.local)
        self._faults = faults = Faults(worker, settings, engine, queue, outbox, view.changed.set, self._supervisor())
        self.runner = runner = Runner(
            worker, settings, engine, preparer, outbox, faults, claims.room_changed, self._drained
        )
        self._executor = Executor(
            engine, runner, faults, view, fetcher, first, queue.control, settings.load_timeout, claims.beat_now
        )
        self._watchdog = Watchdog(engine, runner, settings.stall_timeout)
        # The loops of control end with `run`. Those that watch over jobs go on while the last ones finish.
        self._control_loops, self._job_loops = self._supervisor(), self._supervisor()

    def _supervisor(self) -> Supervisor:
        """After any failure of a task the engine's state is unknown, so the engine counts as dead."""
        return Supervisor(lambda error: self.runner.report_death(error))

    async def run(self) -> str:
        """Serve until the engine dies, then pass its jobs on and say why it died."""
        runner, executor = self.runner, self._executor
        commands = self._commands.run(self.engine, executor.stepping, self._ailment)
        for loop in (executor.run(), self._faults.review(), commands):
            self._control_loops.spawn(loop)
        for loop in (
            self._watchdog.run(),
            runner.checkpoints.run(),
            runner.watch_cache(),
            log_slow_jobs(runner.slots, self._settings.slow_job),
        ):
            self._job_loops.spawn(loop)
        reason = await asyncio.shield(runner.engine_died)
        await self._control_loops.cancel()
        await self._job_loops.cancel()
        executor.weights.blame_for_death(reason)
        # Jobs are no suspects if the engine died under a change of weights.
        await runner.abandon(None if executor.weights.held is None else reason)
        return reason

    async def wind_down(self, grace: float) -> None:
        """Call this after cancelling `run`, which may have been in the middle of a change of weights."""
        runner = self.runner
        await self._control_loops.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace + _HANDOVER_SECONDS):
                await runner.close()
                tasks = [held.task for held in runner.slots.in_engine()]
                if tasks and self._executor.weights.held and not runner.frozen:
                    log.info("stopping: %d running jobs have %g s to finish", len(tasks), grace)
                    endings: list[asyncio.Future[Any]] = [
                        self._job_loops.spawn(asyncio.wait(tasks)),
                        runner.engine_died,
                    ]
                    await asyncio.wait(endings, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
                if not runner.engine_died.done():
                    await runner.hand_back(runner.slots.in_engine())
        await self._job_loops.cancel()
        await runner.abandon(None)

    def status(self, phase: WorkerState | None, detail: str | None, unwritten: int) -> WorkerStatus:
        runner, executor, view, info = self.runner, self._executor, self._view, self.engine.info
        held, target = executor.weights.held, view.control.weights
        needed, admission = (self._start, held, executor.weights.attempt, target), runner.slots.admission
        return WorkerStatus(
            id=view.worker,
            state=phase or executor.state,
            detail=view.halted or executor.unfit or (target and view.refused.get(target.weights_id)) or detail,
            release=RELEASE,
            epoch=executor.epoch,
            version=held.version if held else None,
            weights_id=held.weights_id if held else None,
            adapters={name: adapter.weights_id for name, adapter in executor.adapters.current().items()},
            busy_adapters=sorted({job.job.adapter for job in runner.slots.in_engine() if job.job.adapter}),
            refused=view.refused,
            sources=sorted({redact_url(weights.source) for weights in needed if weights and weights.source}),
            slots=info.slots,
            running=runner.slots.running,
            jobs=len(runner.slots.jobs) + unwritten,
            frozen=runner.frozen,
            tokens_per_second=round(self._watchdog.tokens_per_second, 1),
            kv_usage=self.engine.kv_usage(),
            cache=admission.status(self.engine.preempted_tokens()) if admission else None,
            model_names=info.model_names,
            parallel=info.parallel,
            no_experts=info.no_experts,
            can_sleep=info.can_sleep,
            has_lora=info.has_lora,
            traits=self.config.as_traits(),
            unfit=executor.unfit,
            last_update=view.last_update,
        )

    def _ailment(self) -> str | None:
        executor, target = self._executor, self._view.control.weights
        refusal = self._view.refused.get(target.weights_id) if target and executor.state == "needs_weights" else None
        return self._view.halted or executor.unfit or refusal or self._files.problem

    def _drained(self) -> None:
        """The worker or one of its adapters may have run empty, and a step or a pause may be waiting for that."""
        control, adapters = self._view.control, self._executor.adapters
        if self.runner.config is None or len(adapters.loaded) > len(adapters.current()):
            self._view.changed.set()
        if control.paused_adapters:
            self._claims.beat_now()
