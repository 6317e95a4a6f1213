"""Keeps the engine's slots full of claimed jobs, and sees each of them through the states of states.py."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from rollq_schemas.codec.results import PackedResult
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.control import Publication
from rollq_schemas.jobs import is_streamed
from rollq_schemas.queue.leases import Claim, ClaimFilter
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, EngineDead, Rejected, RejectedHere
from rollq_worker.jobs.api_call import ApiCall
from rollq_worker.jobs.checkpoints import Checkpointer
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import HeldJob, ServingConfig
from rollq_worker.jobs.job_log import log_prompt
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.preparation import Preparer
from rollq_worker.jobs.sample import Sample
from rollq_worker.jobs.slots import Slots
from rollq_worker.jobs.states import Gone
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

_PAUSED_ADAPTER_MS = 1000
_LINGER_SHARE, _LONGEST_LINGER = 0.05, 1.0


def _live_tokens(held: HeldJob) -> int:
    return sum(generation.count() for generation in held.generations()) + (held.call.steps if held.call else 0)


class Runner:
    def __init__(
        self,
        worker: str,
        settings: Settings,
        engine: Engine,
        preparer: Preparer,
        outbox: Outbox,
        faults: Faults,
        on_room: Callable[[], None],
        on_drained: Callable[[], None],
    ) -> None:
        self.config: ServingConfig | None = None
        """No job starts while this is None."""
        self.slots = Slots(engine.info.slots, engine.info.cache)
        self.trusted = asyncio.Event()
        """This is clear while the weights are unproven, and then no token leaves the worker."""
        self.trusted.set()
        self.checkpoints = Checkpointer(self.slots, outbox, self.trusted, settings.checkpoint_interval)
        self.frozen = False
        self.completed = self._absorbed_tokens = 0
        self.engine_died: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._worker, self._settings, self._engine = worker, settings, engine
        self._preparer, self._outbox, self._faults = preparer, outbox, faults
        self._on_room, self._on_drained = on_room, on_drained
        self._job_tasks = Supervisor(self.report_death)
        self._chores = Supervisor(lambda error: log.warning("could not clean up after a job: %s", describe(error)))

    # These methods are the life of a job, in order.

    def add(self, claims: Sequence[Claim], claimed_under: ClaimFilter) -> None:
        self.drop(claim.id for claim in claims)
        jobs = [HeldJob(claim, self._engine.info) for claim in claims]
        for held in jobs:
            self.slots.add(held)
            held.task = self._job_tasks.spawn(self._see_through(held))
        is_current = self.config is not None and self.config.claim_filter == claimed_under
        self._give_back(self.slots.crowded_out() if is_current else jobs)

    async def _see_through(self, held: HeldJob) -> None:
        try:
            await self._preparer.prepare(held)
            self.slots.move(held, "waiting")
            if self.slots.admission:
                self.slots.admission.arrive(held, self.config.weights.weights_id if self.config else "")
                self._on_room()
            self._admit()
            config = await held.admitted
            if held.is_gone:
                return
            if not held.take_on(config):
                # Redis does not know of an adapter that a request names as its model, and would offer it again at once.
                is_unknown_to_redis = held.call is not None and held.call.job.adapter != held.job.adapter
                self._give_back([held], _PAUSED_ADAPTER_MS if is_unknown_to_redis else 0)
            elif (held.call or held.unfinished()) and (expired := held.expiry(config.weights.version, config.wanted)):
                await self._deliver(held, expired)
            else:
                held.started_at = held.checkpointed_at = time.monotonic()
                if is_streamed(held.job):
                    self.checkpoints.streaming.set()
                weights = config.weights
                await (self._generate(held, weights) if held.call is None else self._answer(held, held.call, weights))
                await self.trusted.wait()
                await self._finish(held)
        except Exception as error:
            await self._end_in_error(held, error)

    def _admit(self) -> None:
        if self.slots.admission:
            self.slots.admission.review()
        while self.config is not None and (held := self.slots.next_to_start()) is not None:
            self.slots.move(held, "starting")
            self.slots.occupy(held, held.claim.n if held.call else len(held.unfinished()))
            held.admitted.set_result(self.config)

    async def _generate(self, held: HeldJob, weights: Publication) -> None:
        samples = held.unfinished()
        self.slots.occupy(held, len(samples))
        if self._settings.log_prompts and samples:
            log_prompt(held, self._settings.log_prompts)
        for count, sample in enumerate(samples, 1):
            sample.begin(await self._engine.start(held.request(sample, weights)), weights, held.adapter)
            if count % 16 == 0:
                await asyncio.sleep(0)  # Heartbeats must go on while a large group starts.
            if held.is_gone:
                return await self._abort(held)
        self.slots.move(held, "running")
        if len(samples) == 1:
            return await self._collect(held, samples[0])
        collectors = [asyncio.create_task(self._collect(held, sample)) for sample in samples]
        try:
            await asyncio.gather(*collectors)
        finally:
            for collector in collectors:
                collector.cancel()

    async def _collect(self, held: HeldJob, sample: Sample) -> None:
        assert sample.generation is not None
        outcome = await sample.generation.outcome()
        await held.absorb(sample, outcome)
        self._absorbed_tokens += len(outcome.token_ids)
        if not held.is_gone:
            self.slots.occupy(held, held.slots - 1)
            self._admit()
            self._on_room()

    async def _answer(self, held: HeldJob, call: ApiCall, weights: Publication) -> None:
        call.begin(weights, held.adapter, held.job.adapter)
        self.slots.move(held, "running")
        await call.answer(self._engine, held.waited)

    async def _finish(self, held: HeldJob) -> None:
        if held.is_gone:
            return
        if not held.unfinished():
            await self._deliver(held)
            self.completed += 1
            self._faults.note_success()
        elif held.state == "stopping":
            self.checkpoints.save([held])
            self._give_back([held])
        else:
            raise RuntimeError("the engine aborted a sample unasked")

    async def _end_in_error(self, held: HeldJob, error: Exception) -> None:
        if isinstance(error, EngineDead) or self._engine.failure() is not None:
            # The job stays for `abandon`, which knows how many others the death has hit.
            if held.state == "starting":
                self.slots.move(held, "stopping")
            self.report_death(error)
            return
        if not held.is_gone:
            self.slots.move(held, "failing")
        await self._abort(held)
        # If the weights fail their probe, the error was not the job's, and `discard` returns the job.
        await self.trusted.wait()
        if held.is_gone:
            log.warning("an error came after its job had left: %s", describe(error))
        elif isinstance(error, Rejected) and not isinstance(error, RejectedHere):
            self._outbox.fail(held.claim, Failure(error.code, str(error)))
            self._leave(held, "failed")
        else:
            self._faults.report(held.claim, error)
            self._leave(held, "faulted")

    async def _deliver(self, held: HeldJob, expired: Failure | None = None) -> None:
        result = held.result(self._worker, expired)
        packed = await off_loop(sum(map(size_of, result.rollouts)), PackedResult, result)
        if not held.is_gone:
            # With every slot busy there is more work than workers, so a result may wait a little to share a call.
            is_busy = (
                self.config is not None and self.slots.running >= self.slots.capacity and not is_streamed(held.job)
            )
            patience = min(_LONGEST_LINGER, _LINGER_SHARE * (time.monotonic() - held.started_at)) if is_busy else 0
            self._outbox.deliver(held.claim, held.job, result, packed, patience)
            self._leave(held, "finished")

    def _give_back(self, jobs: list[HeldJob], delay_ms: int = 0) -> None:
        for held in jobs:
            self._outbox.release(held.claim, delay_ms=delay_ms, to_anyone=self.slots.waits_for_cache(held))
            self._leave(held, "returned")

    def _leave(self, held: HeldJob, state: Gone) -> None:
        if held.task is not asyncio.current_task():
            if held.state == "starting":
                # Its task lives on to abort a sample that the engine is just accepting, and `close` waits for that.
                self._chores.spawn(asyncio.wait([held.task]))
            else:
                held.task.cancel()
        self._absorbed_tokens += _live_tokens(held)
        self.slots.move(held, state)
        self._admit()
        self._on_room()
        if not self.slots.jobs or held.adapter:
            self._on_drained()

    async def _abort(self, *jobs: HeldJob) -> None:
        try:
            if not self.engine_died.done():
                await self._engine.abort([generation for held in jobs for generation in held.generations()])
        except Exception as error:
            self.report_death(error)

    # The heartbeat, the watchdog and the host call the methods below.

    def tokens(self) -> int:
        """The tokens that the engine core has generated. Nothing else changes this, not even a job's leaving."""
        return self._absorbed_tokens + sum(map(_live_tokens, self.slots.jobs.values()))

    async def watch_cache(self) -> None:
        """Room comes free with time too, as the worker stops waiting for conversations that stay away."""
        while admission := self.slots.admission:
            await admission.is_tight.wait()
            await asyncio.sleep(admission.tick_seconds)
            blocked = len(admission.blocked)
            self._admit()
            if len(admission.blocked) < blocked or ((room := self.slots.cache_room()) and room.newcomers):
                self._on_room()

    def clear_suspects(self) -> None:
        if self.slots.clear_suspects(time.monotonic()):
            self._admit()
            self._on_room()

    def drop(self, ids: Iterable[str]) -> None:
        """These jobs were cancelled or have gone to another worker."""
        if jobs := [self.slots.jobs[id] for id in ids if id in self.slots.jobs]:
            for held in jobs:
                self._leave(held, "lost")
            self._chores.spawn(self._abort(*jobs))

    def return_prefetch(self, unstarted: list[HeldJob]) -> None:
        """Return these jobs, and those that wait for a slot inside the engine."""
        self._give_back(unstarted)
        if surplus := self.slots.surplus():
            self._give_back(surplus)
            self._chores.spawn(self._abort(*surplus))

    def report_death(self, error: BaseException) -> None:
        self.config = None
        if not self.engine_died.done():
            self.engine_died.set_result(describe(error))

    async def abandon(self, reason: str | None) -> None:
        """Pass on all jobs of an engine that is of no more use. Given a `reason`, its running jobs are suspects."""
        self.config = None
        self.return_prefetch(self.slots.unstarted())
        await self._faults.stop_testing()
        jobs = self.slots.in_engine()
        self.checkpoints.save(jobs)
        for held in jobs:
            fault = None if reason is None else self._faults.fault(held.claim, "engine_died", reason, len(jobs))
            self._outbox.release(held.claim, fault and replace(fault, cleared=self.slots.is_cleared(held)))
            self._leave(held, "returned" if fault is None else "faulted")

    # The control steps call the methods below.

    def open(self, config: ServingConfig) -> None:
        if config != self.config and not self.engine_died.done():
            self.config = config
            self._admit()
            self._on_room()

    def suspend(self) -> None:
        self.config = None

    @property
    def is_closed(self) -> bool:
        is_quiet = self.slots.none_starting.is_set() and not self._chores.is_busy and not self._faults.is_testing
        return self.config is None and is_quiet and not self.slots.unstarted()

    async def close(self) -> None:
        """Start nothing more and return the prefetch. Afterwards no sample is on its way into the engine."""
        self.config = None
        self._outbox.hurry()
        self.return_prefetch(self.slots.unstarted())
        await self.slots.none_starting.wait()
        await self._chores.join()
        await self._faults.stop_testing()

    async def freeze(self, *, clear_cache: bool) -> None:
        await self._engine.freeze(clear_cache=clear_cache)
        self.frozen = True

    async def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            await self._engine.thaw()

    async def hand_back(self, jobs: list[HeldJob]) -> None:
        """Cut running jobs at a token and return them with all that they have. It costs them no attempt."""
        if not self.trusted.is_set():
            return await self.discard()
        # The tokens go first and alone, so that they are saved even if there is no time for the far larger experts.
        self.checkpoints.save([held for held in jobs if (held.wants_experts or held.call) and held.slots])
        for held in jobs:
            if held.state == "running":
                self.slots.move(held, "stopping")
        # vLLM's serving code would pass a cut-off answer for a whole one, so an API request leaves without one.
        self._give_back([held for held in jobs if held.call is not None])
        await self._abort(*jobs)
        if jobs:
            await asyncio.wait([held.task for held in jobs])
        return None

    async def discard(self) -> None:
        """Return all jobs without what they have generated since their last checkpoint."""
        jobs = self.slots.in_engine()
        self._give_back(jobs)
        self.trusted.set()
        await self._abort(*jobs)
