"""One engine's time in a worker, from its start until it dies or the worker stops."""

import asyncio
import contextlib
import logging
import time

from msgspec.structs import replace

from rollq_schemas.jobs import TOKENIZER_ROUTES
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.status import WorkerState, WorkerStatus
from rollq_schemas.text import printable, redact_url
from rollq_worker.control.commands import Commands
from rollq_worker.control.executor import Executor
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.host.claims import Claims
from rollq_worker.host.model import StartingModel, engine_config
from rollq_worker.jobs import WorkerContext
from rollq_worker.jobs.events import Requeue
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

# After the grace period, cutting the running jobs short and packing their checkpoints may take this long.
_REQUEUE_SECONDS = 8.0


class EngineHost:
    def __init__(
        self,
        worker: WorkerContext,
        engine: Engine,
        model: StartingModel,
        view: ControlView,
        fetcher: Fetcher,
        claims: Claims,
    ) -> None:
        self.engine, self.config = engine, engine_config(engine.info, worker.settings)
        self._worker, self._view, self._claims, self._start = worker, view, claims, model.weights
        self._faults = faults = Faults(worker, engine, self._supervisor(), view.changed.set)
        self.runner = runner = Runner(worker, engine, faults, claims.room_changed, self._drained, claims.beat_now)
        # The loops of control end with `run`. Those that see to the jobs go on until the last one has left.
        self._control_loops, self._job_loops = self._supervisor(), self._supervisor()
        first, control, settings = (model.weights, model.local), worker.queue.control, worker.settings
        self._executor = Executor(
            engine, runner, faults, view, fetcher, first, control, settings, self._job_loops, claims.beat_now
        )
        self._watchdog = Watchdog(engine, runner, settings)
        for loop in (runner.run(), runner.keep_time(), self._watchdog.run()):
            self._job_loops.spawn(loop)

    def _supervisor(self) -> Supervisor:
        """After any failure of a task the engine's state is unknown, so the engine counts as dead."""
        return Supervisor(lambda error: self.runner.report_death(error))

    async def run(self, commands: Commands) -> str:
        """Serve until the engine dies, then pass its jobs on and say why it died."""
        runner, executor = self.runner, self._executor
        for loop in (
            executor.run(),
            self._faults.review(),
            commands.run(self.engine, executor.stepping, self._health_problem),
        ):
            self._control_loops.spawn(loop)
        reason = await asyncio.shield(runner.engine_died)
        await self._control_loops.cancel()
        executor.weights.blame_for_death(reason)
        # Jobs are no suspects if the engine died under a change of weights.
        await runner.abandon(None if executor.weights.held is None else reason)
        await self._job_loops.cancel()
        return reason

    async def wind_down(self, grace: float) -> None:
        """Call this after cancelling `run`, which may have been in the middle of a change of weights."""
        runner = self.runner
        await self._control_loops.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace + _REQUEUE_SECONDS):
                await runner.close()
                tasks = [held.task for held in runner.slots.in_engine()]
                if tasks and self._executor.weights.held and not runner.frozen:
                    log.info("stopping: %d running jobs have %g s to finish", len(tasks), grace)
                    ends = asyncio.gather(*tasks, return_exceptions=True), runner.engine_died
                    await asyncio.wait(ends, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
                if not runner.engine_died.done():
                    await runner.requeue(runner.slots.in_engine())
        await runner.abandon(None)
        await self._job_loops.cancel()

    def pass_on_stalled_jobs(self) -> None:
        """Other workers have long had the weights, so the jobs that stand still for this load go on there."""
        if self._executor.state == "loading":
            self.runner.post(Requeue(self.runner.slots.in_engine()))

    def status(self, known: WorkerStatus, phase: WorkerState | None) -> WorkerStatus:
        """`known` is what the worker reports even without an engine."""
        runner, executor, view, info = self.runner, self._executor, self._view, self.engine.info
        held, target, outbox = executor.weights.held, view.control.weights, self._worker.outbox
        needed, admission = (self._start, held, executor.weights.attempt, target), runner.slots.admission
        refusal = target and view.refused.get(target.weights_id)
        blocked = view.blocked_reason or executor.unhealthy or refusal or outbox.blocked_reason(info.slots)
        degraded = self._worker.store.problem or runner.slots.isolation or next(iter(view.retrying.values()), None)
        degraded = degraded or self._slow_notice()
        return replace(
            known,
            state=phase or executor.state,
            detail="; ".join(filter(None, [blocked, degraded])) or None,
            hampered=bool(degraded and not blocked),
            epoch=executor.epoch,
            version=held.version if held else None,
            weights_id=held.weights_id if held else None,
            adapters={name: adapter.weights_id for name, adapter in executor.adapters.current().items()},
            busy_adapters=sorted({job.job.adapter for job in runner.slots.in_engine() if job.job.adapter}),
            sources=sorted({redact_url(weights.source) for weights in needed if weights and weights.source}),
            slots=info.slots,
            running=runner.slots.running,
            jobs=len(runner.slots.jobs) + (0 if outbox.redis_is_full else len(outbox.held_ids())),
            frozen=runner.frozen,
            tokens_per_second=round(self._watchdog.tokens_per_second, 1),
            slowness=runner.speed.slowness and round(runner.speed.slowness, 1),
            kv_usage=self.engine.kv_usage(),
            cache=admission.status(self.engine.preempted_tokens()) if admission else None,
            model_names=info.model_names,
            parallel=info.parallel,
            no_experts=info.no_experts,
            can_sleep=info.can_sleep,
            has_lora=info.has_lora,
            traits=self.config.as_traits(),
            unfit=executor.unhealthy,
            last_update=view.last_update,
        )

    def _health_problem(self) -> str | None:
        executor, target = self._executor, self._view.control.weights
        refusal = self._view.refused.get(target.weights_id) if target and executor.state == "needs_weights" else None
        problem = self._view.blocked_reason or executor.unhealthy or refusal or self._worker.store.problem
        return problem or self._slow_notice()

    def _slow_notice(self) -> str | None:
        if (slowness := self.runner.speed.slowness) is None:
            return None
        return f"it is {slowness:.0f} times slower than the others, and takes only jobs that would wait; check its GPU"

    def _drained(self) -> None:
        """The worker or one of its adapters may have run empty, and a step or a pause may be waiting for that."""
        control, adapters = self._view.control, self._executor.adapters
        if self.runner.config is None or len(adapters.loaded) > len(adapters.current()):
            self._view.changed.set()
        if control.paused_adapters:
            self._claims.beat_now()


class Watchdog:
    """Judges an engine by its progress, because a hung one still passes vLLM's health check."""

    def __init__(self, engine: Engine, runner: Runner, settings: Settings) -> None:
        self.tokens_per_second = 0.0
        self._engine, self._runner, self._limit = engine, runner, settings.stall_timeout
        self._slow_after = settings.slow_job
        self._slow: set[HeldJob] = set()

    async def run(self) -> None:
        """Raises `EngineDead` once the engine has died or stalled."""
        runner, tick, quiet, tokens = self._runner, min(1.0, self._limit / 4), 0.0, self._runner.tokens()
        waits: dict[HeldJob, float] = {}
        while max([quiet, *waits.values()]) < self._limit:
            began = time.monotonic()
            await asyncio.sleep(tick)
            if failure := self._engine.failure():
                raise EngineDead(failure)
            self._log_slow_jobs()
            before, tokens = tokens, runner.tokens()
            rate = max(0, tokens - before) / (time.monotonic() - began)
            self.tokens_per_second += (rate - self.tokens_per_second) * tick / 3
            # It counts ticks and not seconds, so that a halt of this very process is not taken for a stall.
            if tokens > before or runner.frozen:
                quiet, waits = 0.0, {}
                continue
            # Jobs that give up one after another add up to a stall. One that needs no engine core counts only if it
            # waits for the whole time itself.
            waits = {held: waits.get(held, 0.0) + tick for held in runner.slots.in_engine()}
            quiet += tick if any(_waits_for_the_core(held, wait > tick) for held, wait in waits.items()) else 0.0
        raise EngineDead(f"the engine made no token for {self._limit:g} s (--stall-timeout)")

    def _log_slow_jobs(self) -> None:
        now = time.monotonic()
        slow = {held for held in self._runner.slots.in_engine() if now - held.started_at > self._slow_after}
        for held in slow - self._slow:
            id, tokens = held.claim.id, sum(sample.count() for sample in held.samples.values())
            message = "job %s has run for %.0f s and has %d tokens so far"
            log.warning(message, printable(id), now - held.started_at, tokens, extra={"job": id})
        self._slow = slow


def _waits_for_the_core(held: HeldJob, has_lingered: bool) -> bool:
    """An embedding has no sample, and neither has a request that is about to be refused, but that one leaves soon."""
    is_tokenizing = held.job.request is not None and held.job.request.path in TOKENIZER_ROUTES
    return any(held.generations()) or (has_lingered and not is_tokenizing)
