"""The worker's main loop, which alone changes the state of a job.

Everything that happens to a job is an event: it was claimed, its task has come a step further, Redis has taken it
away, or a control step wants it out of the engine. `Runner.run` takes the events in order, and then starts the waiting
jobs that there is room for. It never awaits in between, so nobody sees a move half done.

A job's own task does whatever takes time, and reports back with events. When the task ends, for whatever reason, it
aborts the samples that the job still has in the engine.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from rollq_schemas.codec.results import PackedResult, size_of
from rollq_schemas.queue.leases import Claim, ClaimFilter, Release
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, EngineDead, Generation, Rejected, RejectedHere
from rollq_worker.jobs import WorkerContext, events
from rollq_worker.jobs.aborts import Aborts
from rollq_worker.jobs.drivers import prepare
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import HeldJob, ServingConfig
from rollq_worker.jobs.slots import Slots
from rollq_worker.jobs.speed import Speedometer

log = logging.getLogger("rollq")

# A streamed job's reader gets new tokens this often.
_TICK_SECONDS = 0.05
# Redis does not know of an adapter that a request names as its model, and would offer the job again at once.
_PAUSED_ADAPTER_MS = 1000
# From this slowness on, a job that cannot go on from its tokens still ends sooner if it starts again elsewhere.
_RESTART_SLOWNESS = 4


class Runner:
    find_adapter: Callable[[HeldJob], Awaitable[bool]]
    """It gives a job the adapter that it names, if nobody has published that. False means that it is still loading."""

    def __init__(
        self,
        worker: WorkerContext,
        engine: Engine,
        faults: Faults,
        on_room: Callable[[], None],
        on_drained: Callable[[], None],
        on_news: Callable[[], None],
    ) -> None:
        self.config: ServingConfig | None = None
        """Jobs start under this, and none starts without it."""
        self.slots = Slots(engine.info.slots, engine.info.cache)
        self.speed = Speedometer(self.slots)
        self.trusted = asyncio.Event()
        """This is clear while the weights are unproven, and then no token leaves the worker."""
        self.trusted.set()
        self.frozen = False
        self.completed = self._tokens_of_gone_jobs = 0
        self.engine_died: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._worker, self._outbox, self._engine, self._faults = worker, worker.outbox, engine, faults
        self._on_room, self._on_drained, self._on_news = on_room, on_drained, on_news
        # Each job makes three events, and an asyncio.Queue costs several times as much for each.
        self._events = deque[events.Event]()
        self._has_events, self._is_idle = asyncio.Event(), asyncio.Event()
        self._is_idle.set()
        self._is_over = False
        self._tasks = Supervisor(self.report_death)
        self.aborts = Aborts(worker, engine, self._tasks, on_room)
        self._leaving: dict[asyncio.Task[None], HeldJob] = {}
        """The tasks of gone jobs that may still have samples in the engine."""

    async def run(self) -> None:
        """Returns after `abandon`."""
        while not self._is_over:
            await self._has_events.wait()
            while self._events:
                try:
                    self._handle(self._events.popleft())
                    if not self._events:
                        self._start_waiting_jobs()
                except Exception as error:
                    # The loop must live on, to pass the jobs to other workers.
                    log.error("the worker's loop failed", exc_info=error)
                    self.report_death(error)
            self._has_events.clear()
            self._is_idle.set()

    def _handle(self, event: events.Event) -> None:
        match event:
            case _ if isinstance(event, events.JobEvent) and event.held.state == "gone":
                self._cancel(event.held)
            case events.Prepared(held):
                self.slots.wait(held, self.config.weights.weights_id if self.config else "")
                if self.slots.admission:
                    self._on_room()
            case events.Started(held):
                self.slots.move(held, "running")
            case events.SampleEnded(held):
                self.slots.recount(held)
                self._on_room()
            case events.Finished(held, result, packed):
                self._deliver(held, result, packed)
            case events.Failed(held, error):
                self._fail(held, error)
            case events.Claimed(claims, under):
                self._hold(claims, under)
            case events.Lost(ids):
                self._drop(ids)
            case events.Aborted(ids):
                self._cut([self.slots.jobs[id] for id in self.slots.jobs.keys() & ids])
            case events.Stop(jobs):
                self._stop(jobs)
            case events.Requeue(jobs, keep_tokens, delay_ms):
                self._requeue(jobs, keep_tokens=keep_tokens, delay_ms=delay_ms)
            case events.RequeuePrefetch(closing):
                self._requeue(self.slots.prefetched(with_all_unstarted=closing))
            case events.Abandon(death):
                self._abandon(death)
            case events.Tick():
                self._tick()

    # Only the loop calls the methods below.

    def _hold(self, claims: Sequence[Claim], under: ClaimFilter) -> None:
        self._drop([claim.id for claim in claims])
        jobs = [HeldJob(claim, self._engine.info) for claim in claims]
        for held in jobs:
            self.slots.add(held)
            held.task = self._tasks.spawn(self._drive(held))
        is_current = self.config is not None and self.config.claim_filter == under
        self._requeue(self.slots.too_many_for_suspects() if is_current else jobs)

    def _start_waiting_jobs(self) -> None:
        if self.slots.admission:
            self.slots.admission.review()
        while self.config is not None and (held := self.slots.next_to_start()) is not None:
            self.slots.move(held, "starting")
            held.admitted.set_result(self.config)

    def _deliver(self, held: HeldJob, result: Result, packed: PackedResult) -> None:
        self._outbox.deliver(held.claim, held.job, result, packed, self.slots.linger(held) if self.config else 0)
        if self.speed.note_ending(held, result.rollouts if result.status == "done" else ()):
            self._on_news()
        self._leave(held, is_done=result.status == "done")
        if result.status != "expired":
            self.completed += 1
            self._faults.note_success()

    def _fail(self, held: HeldJob, error: Exception) -> None:
        if self.engine_died.done():
            # The job stays for `_abandon`, which knows how many others the death has hit.
            if held.state == "starting":
                self.slots.move(held, "stopping")
            return
        if isinstance(error, Rejected) and not isinstance(error, RejectedHere):
            self._outbox.fail(held.claim, Failure(error.code, str(error)))
        else:
            self._faults.report(held.claim, error)
        self._leave(held)

    def _drop(self, ids: Sequence[str]) -> None:
        for id in self.slots.jobs.keys() & ids:
            self._leave(self.slots.jobs[id])

    def _cut(self, jobs: list[HeldJob]) -> None:
        """A job without samples goes back to the queue, for `Aborts`. One that is just starting is reported again."""
        for held in jobs:
            if held.state == "running" and held.open_samples():
                held.is_aborted = True
                self._tasks.spawn(self._abort(held.generations()))
            elif held.state in ("preparing", "waiting", "running"):
                self._requeue([held])

    def _stop(self, jobs: list[HeldJob]) -> None:
        running = [held for held in jobs if held.state == "running"]
        # The tokens go first and alone, so that they are saved even if there is no time for the far larger experts.
        self.checkpoint(running)
        for held in running:
            self.slots.move(held, "stopping")
        self._requeue([held for held in running if not held.can_be_cut])

    def _requeue(self, jobs: list[HeldJob], *, keep_tokens: bool = True, delay_ms: int = 0) -> None:
        jobs = [held for held in jobs if held.state != "gone"]
        self.checkpoint(jobs if keep_tokens else [])
        for held in jobs:
            to_anyone, to_another = self.slots.waits_for_cache(held), held.is_passed_on
            self._outbox.release(Release(held.claim.id, held.claim.lease, None, delay_ms, to_anyone, to_another))
            self._leave(held)

    def _abandon(self, death: str | None) -> None:
        self._is_over = True
        self._requeue(self.slots.prefetched(with_all_unstarted=True))
        self.checkpoint(jobs := self.slots.in_engine())
        for held in jobs:
            fault = self._faults.crash(held.claim, death, len(jobs), self.slots.is_cleared(held)) if death else None
            self._outbox.release(Release(held.claim.id, held.claim.lease, fault))
            self._leave(held)

    def _tick(self) -> None:
        now, interval = time.monotonic(), self._worker.settings.checkpoint_interval
        if self.slots.has_gained_room(now):
            self._on_room()
        if self.speed.look(now, is_frozen=self.frozen):
            self._on_news()
        due = (held for held in self.slots.in_engine() if held.is_streamed or now - held.checkpointed_at >= interval)
        jobs = [held for held in due if self._outbox.takes_a_checkpoint(held.claim.id)]
        self.checkpoint(jobs, linger=min(1.0, interval / 5))

    def _leave(self, held: HeldJob, *, is_done: bool = False) -> None:
        if not held.task.done():
            self._leaving[held.task] = held
            held.task.add_done_callback(self._has_left)
            # A sample that the engine is just accepting could not be aborted, so such a task first reports `Started`.
            if held.state != "starting":
                self._cancel(held)
        self._tokens_of_gone_jobs += held.tokens_made()
        self.slots.remove(held, is_done=is_done)
        self._on_room()
        if not self.slots.jobs or held.adapter:
            self._on_drained()

    def _has_left(self, task: asyncio.Task[None]) -> None:
        if self._leaving.pop(task).adapter:
            self._on_drained()

    def _cancel(self, held: HeldJob) -> None:
        # A second cancellation would interrupt the task while it aborts its samples.
        if not held.task.cancelling():
            held.task.cancel()

    # A job's task runs the methods below.

    async def _drive(self, held: HeldJob) -> None:
        try:
            event = await self._generate(held)
        except Exception as error:
            if isinstance(error, EngineDead) or self._engine.failure() is not None:
                self.report_death(error)
            # The traceback would tie this frame, and so the job's arrays, into a cycle.
            held.has_failed, event = not self.engine_died.done(), events.Failed(held, error.with_traceback(None))
        finally:
            await self._abort(held.generations())
        # If the weights fail their probe, neither a result nor an error counts, and `discard` requeues the job.
        await self.trusted.wait()
        self.post(event)

    async def _generate(self, held: HeldJob) -> events.Event:
        driver, own_adapter = await prepare(held, self._worker, self._engine), held.job.adapter
        if is_found := await self.find_adapter(held):
            self.post(events.Prepared(held))
        if not (is_found and held.take_on(await held.admitted)):
            if (config := self.config) and held.needs_newer(config):
                # Lanes do not tell such jobs apart, so the worker claims none until it opens again.
                self.config = config._replace(claim_filter=replace(config.claim_filter, last_job=0))
            # Unless the worker now passes over its lane, it would claim the job again at once.
            is_loading = self.config is not None and own_adapter in self.config.claim_filter.without
            is_passed_over = held.job.adapter == own_adapter and (is_found or is_loading)
            return events.Requeue([held], delay_ms=0 if is_passed_over else _PAUSED_ADAPTER_MS)
        started, sample_ended = events.Started(held), events.SampleEnded(held)
        result = await driver.run(partial(self.post, started), partial(self.post, sample_ended))
        if result is None:
            return events.Requeue([held])
        return events.Finished(held, result, await off_loop(sum(map(size_of, result.rollouts)), PackedResult, result))

    async def _abort(self, generations: list[Generation]) -> None:
        try:
            if generations and not self.engine_died.done():
                await self._engine.abort(generations)
        except Exception as error:
            self.report_death(error)

    # Anyone may call the methods below. They change a job's state only by way of an event.

    def post(self, event: events.Event) -> None:
        if not self._is_over:
            if not self._events:
                self._is_idle.clear()
                self._has_events.set()
            self._events.append(event)

    async def send(self, event: events.Event) -> None:
        """Post the event, and return once the loop has handled it."""
        self.post(event)
        await self._is_idle.wait()

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(min(_TICK_SECONDS, self._worker.settings.checkpoint_interval))
            self.post(events.Tick())

    def tokens(self) -> int:
        """The tokens that the engine core has generated. Nothing else changes this, not even a job's leaving."""
        return self._tokens_of_gone_jobs + sum(held.tokens_made() for held in self.slots.jobs.values())

    def adapters_in_use(self) -> set[str]:
        """Their weights ids. The engine may read an adapter's files again for as long as it has one of its samples."""
        jobs = (*self.slots.jobs.values(), *self._leaving.values())
        return {held.adapter.weights_id for held in jobs if held.adapter}

    def checkpoint(self, jobs: list[HeldJob], linger: float = 0.0) -> None:
        """Tokens of unproven weights, and of a job that has met an error, may be wrong. They are never stored."""
        for held in jobs:
            for unstored in held.checkpoints() if self.trusted.is_set() and not held.has_failed else ():
                self._outbox.checkpoint(held.claim, unstored, announce=held.is_streamed, linger=linger)

    def report_death(self, error: BaseException) -> None:
        self.config = None
        if not self.engine_died.done():
            self.engine_died.set_result(describe(error))

    def open(self, config: ServingConfig) -> None:
        if config != self.config and not self.engine_died.done():
            self.config = config
            self.post(events.Tick())
            self._on_room()

    def suspend(self) -> None:
        self.config = None

    @property
    def is_closed(self) -> bool:
        is_quiet = self.slots.none_starting.is_set() and not self._leaving and not self._faults.is_testing
        return self.config is None and is_quiet and not self.slots.unstarted

    async def close(self) -> None:
        """Start nothing more and requeue the prefetch. Afterwards no sample is on its way into or out of the engine."""
        self.config = None
        self._outbox.hurry()
        await self.send(events.RequeuePrefetch(closing=True))
        await self.slots.none_starting.wait()
        await self._until_ended()
        await self._faults.stop_testing()

    async def freeze(self, *, clear_cache: bool) -> None:
        await self._engine.freeze(clear_cache=clear_cache)
        self.frozen = True

    async def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            await self._engine.thaw()

    async def requeue(self, jobs: list[HeldJob]) -> None:
        """Cut running jobs at a token, and requeue them with all that they have."""
        if not self.trusted.is_set():
            return await self.discard()
        await self.send(events.Stop(jobs))
        await self._abort([one for held in jobs if held.state == "stopping" for one in held.generations()])
        return await self._until_ended(jobs)

    def pass_on(self) -> None:
        """This worker is slow and others have room, so its jobs go on there."""
        if self.config is None or not self.trusted.is_set():
            return
        may_restart = (self.speed.slowness or 0) >= _RESTART_SLOWNESS
        jobs = [held for held in self.slots.jobs.values() if held.state in ("waiting", "running")]
        jobs = [held for held in jobs if held.can_go_on or (may_restart and not held.is_streamed)]
        for held in jobs:
            held.is_passed_on = True
        self.post(events.Requeue([held for held in jobs if held.state == "waiting"]))
        if running := [held for held in jobs if held.state == "running"]:
            self._tasks.spawn(self.requeue(running))

    async def discard(self) -> None:
        """Requeue all jobs without what they have generated since their last checkpoint."""
        await self.send(events.Requeue(self.slots.in_engine(), keep_tokens=False))
        self.trusted.set()
        await self._until_ended()

    async def abandon(self, death: str | None) -> None:
        self.report_death(EngineDead(death or "the worker is stopping"))
        await self._faults.stop_testing()
        await self.send(events.Abandon(death))
        await self._tasks.cancel()

    async def _until_ended(self, jobs: Sequence[HeldJob] = ()) -> None:
        """Wait for the tasks of these jobs and of all gone ones, and until the loop has heard from them."""
        if tasks := {*self._leaving, *(held.task for held in jobs)}:
            await asyncio.wait(tasks)
        await self._is_idle.wait()
