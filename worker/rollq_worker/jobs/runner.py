"""The batching loop: keeps the engine's slots full of claimed jobs, and sees each of them out."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollq_schemas.control import Publication
from rollq_schemas.jobs import is_streamed
from rollq_schemas.queue.leases import Claim, Terms
from rollq_schemas.results import Failure
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, EngineDead, Rejected, RejectedHere
from rollq_worker.jobs.api_call import ApiCall
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.preparation import Preparer
from rollq_worker.jobs.sample import Sample
from rollq_worker.jobs.slots import Holdings
from rollq_worker.settings import Settings

_PAUSED_ADAPTER_MS = 1000


class Offer(NamedTuple):
    """The conditions under which jobs may start."""

    terms: Terms
    weights: Publication
    wanted_version: int
    adapters: dict[str, Publication | None]
    """Every adapter of the queue. None stands for one that is paused or not loaded yet."""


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
        self.offer: Offer | None = None
        self._held = Holdings(engine.info.slots)
        self.jobs = self._held.jobs
        self.in_engine = self._held.in_engine
        self.frozen = False
        self.completed = 0
        self.streams_started = asyncio.Event()
        self.engine_died: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._worker = worker
        self._settings = settings
        self._engine = engine
        self._preparer = preparer
        self._outbox = outbox
        self._faults = faults
        self._on_room = on_room
        self._on_drained = on_drained
        self._entering: set[HeldJob] = set()
        self._all_entered = asyncio.Event()
        self._side_tasks: set[asyncio.Task[None]] = set()
        self._absorbed_tokens = 0
        self._trusted = asyncio.Event()
        self._trusted.set()

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs)

    @property
    def running(self) -> int:
        return self._held.running

    def adapters_in_use(self) -> set[str]:
        return {held.adapter.weights_id for held in self.jobs.values() if held.adapter}

    def tokens(self) -> int:
        """All that this engine has generated."""
        live = (generation.count() for held in self.jobs.values() for generation in held.generations())
        return self._absorbed_tokens + sum(live) + sum(held.call.steps for held in self.jobs.values() if held.call)

    def room(self) -> tuple[int, int]:
        return (0, 0) if self.offer is None else self._held.room()

    # Taking jobs in

    def open(self, offer: Offer) -> None:
        if offer != self.offer and not self.engine_died.done():
            self.offer = offer
            self._admit()
            self._on_room()

    def suspend(self) -> None:
        """Start nothing until `open` or `close`."""
        self.offer = None

    async def close(self) -> None:
        """Start nothing more and return the prefetch. Afterwards no sample is on its way into the engine."""
        self.offer = None
        self.return_prefetch()
        self._faults.settle()
        while self._entering:
            self._all_entered.clear()
            await self._all_entered.wait()
        if self._side_tasks:
            await asyncio.wait(self._side_tasks)

    def add(self, claims: Sequence[Claim], terms: Terms) -> None:
        self.drop(claim.id for claim in claims)
        if self.offer is None or self.offer.terms != terms:
            for claim in claims:
                self._outbox.release(claim)
            return
        jobs = [HeldJob(claim, self._engine.info) for claim in claims]
        for held in jobs:
            self._held.add(held)
        self._give_back(self._held.crowded_out())
        for held in jobs:
            if held in self._held:
                self._begin_preparing(held)

    def _begin_preparing(self, held: HeldJob) -> None:
        try:
            is_ready = self._preparer.prepare_at_once(held)
        except Exception as error:
            return self._end_in_error(held, error)
        if is_ready:
            self._held.mark_prepared(held)
            return self._admit()
        held.task = asyncio.create_task(self._prepare(held))
        return None

    async def _prepare(self, held: HeldJob) -> None:
        try:
            await self._preparer.prepare(held)
        except EngineDead as error:
            self.report_death(describe(error))
        except Exception as error:
            self._end_in_error(held, error)
        else:
            held.task = None
            self._held.mark_prepared(held)
            self._admit()

    def _admit(self) -> None:
        while self.offer is not None and (held := self._held.take_next()) is not None:
            self._launch(held, self.offer)

    def _launch(self, held: HeldJob, offer: Offer) -> None:
        if held.call is not None and held.job.adapter is None and held.call.model in offer.adapters:
            if offer.adapters[held.call.model] is None:
                # Redis does not know that this job waits for that adapter, and would offer it again at once.
                self._outbox.release(held.claim, delay_ms=_PAUSED_ADAPTER_MS)
                return self._remove(held)
            held.job = replace(held.job, adapter=held.call.model)
        job, weights = held.job, offer.weights
        if job.adapter is not None and job.adapter not in offer.adapters:
            message = f"the queue has no adapter {job.adapter!r}; load it first with load_adapter"
            return self._end_in_error(held, Rejected("unknown_adapter", message))
        held.adapter = adapter = offer.adapters[job.adapter] if job.adapter is not None else None
        if (job.adapter is not None and adapter is None) or (job.min_version or 0) > weights.version:
            return self._give_back([held])
        if job.max_version is None or weights.version <= job.max_version:
            held.restart_inexact_samples(weights, adapter)
        unfinished = [sample for sample in held.samples if not sample.is_finished]
        if (unfinished or held.call) and (expired := held.expiry(weights.version, offer.wanted_version)):
            self._decline(held)
            self._remove(held)
            return self._outbox.deliver(held.claim, job, held.result(self._worker, expired))
        self._held.mark_running(held, held.claim.n if held.call else len(unfinished))
        held.started_at = held.checkpointed_at = time.monotonic()
        if is_streamed(job):
            self.streams_started.set()
        if held.call is not None:
            held.call.begin(weights, adapter, job.adapter)
            held.task = asyncio.create_task(self._answer(held, held.call))
            return None
        self._entering.add(held)
        held.task = asyncio.create_task(self._run(held, unfinished, weights))
        return None

    # Running them

    async def _run(self, held: HeldJob, samples: list[Sample], weights: Publication) -> None:
        await self._enter(held, samples, weights)
        if held.leaving:
            await self._abort(held)
        if held not in self._held:
            return
        started = [sample for sample in samples if sample.generation is not None]
        if len(started) == 1:
            await self._collect(held, started[0])
        else:
            await asyncio.gather(*(self._collect(held, sample) for sample in started))
        await self._trusted.wait()
        self._conclude(held, all(sample.is_finished for sample in held.samples))

    def _conclude(self, held: HeldJob, is_complete: bool) -> None:
        if isinstance(held.error, EngineDead):
            return  # `abandon` knows how many jobs the death hit.
        if held.error is not None:
            self._end_in_error(held, held.error)
        elif is_complete:
            self.completed += 1
            self._faults.note_success()
            self._outbox.deliver(held.claim, held.job, held.result(self._worker))
            self._remove(held)
        elif held.leaving:
            self._checkpoint(held)
            self._give_back([held])
        else:
            self._end_in_error(held, RuntimeError("the engine aborted a sample unasked"))
        self._admit()

    async def _answer(self, held: HeldJob, call: ApiCall) -> None:
        try:
            await self._engine.serve(call)
            self._absorbed_tokens += await call.collect(held.waited)
        except Exception as error:
            self._note_error(held, error)
        await self._trusted.wait()
        self._conclude(held, is_complete=True)

    async def _enter(self, held: HeldJob, samples: list[Sample], weights: Publication) -> None:
        try:
            for count, sample in enumerate(samples, 1):
                if held.leaving:
                    return
                request = held.request(sample, weights)
                sample.begin(await self._engine.start(request), weights, held.adapter)
                if count % 16 == 0:
                    await asyncio.sleep(0)  # Heartbeats must go on during a large group.
        except Exception as error:
            self._note_error(held, error)
        finally:
            self._entering.remove(held)
            if not self._entering:
                self._all_entered.set()

    async def _collect(self, held: HeldJob, sample: Sample) -> None:
        assert sample.generation is not None
        try:
            outcome = await sample.generation.outcome()
            held.absorb(sample, outcome)
            self._absorbed_tokens += len(outcome.token_ids)
        except Exception as error:
            self._note_error(held, error)
            await self._abort(held)
        if held in self._held:
            self._held.free_slot(held)
            self._admit()
            self._on_room()

    def _note_error(self, held: HeldJob, error: Exception) -> None:
        if self._engine.failure() is not None and not isinstance(error, EngineDead):
            error = EngineDead(describe(error))
        if isinstance(error, EngineDead):
            self.report_death(describe(error))
        held.error, held.leaving = held.error or error, True

    async def _abort(self, *jobs: HeldJob) -> None:
        try:
            if not self.engine_died.done():
                await self._engine.abort([generation for held in jobs for generation in held.generations()])
        except Exception as error:
            self.report_death(describe(error))

    def checkpoint_due_jobs(self) -> None:
        """A streamed job is always due."""
        if self._trusted.is_set() and self._outbox.wants_checkpoints:
            before = time.monotonic() - self._settings.checkpoint_interval
            for held in self.in_engine():
                if (held.checkpointed_at <= before or is_streamed(held.job)) and held.error is None:
                    self._checkpoint(held)

    def _checkpoint(self, held: HeldJob) -> None:
        if payload := held.checkpoint():
            tokens = sum(sample.count() for sample in held.samples)
            self._outbox.checkpoint(held.claim, payload, tokens, held.forget_stored, announce=is_streamed(held.job))

    # Changing weights under them

    async def freeze(self, *, clear_cache: bool) -> None:
        if clear_cache or not self.frozen:
            await self._engine.freeze(clear_cache=clear_cache)
            self.frozen = True

    async def thaw(self) -> None:
        if self.frozen:
            self.frozen = False
            await self._engine.thaw()

    async def prepare_switch(self, weights: Publication) -> None:
        """While frozen: hand back the jobs that cannot go on under `weights`, and store the others."""
        await self.hand_back([held for held in self.in_engine() if not held.can_switch_to(weights)])
        if weights.probe is not None:
            for held in self.in_engine():
                self._checkpoint(held)

    def switched(self, weights: Publication) -> None:
        """Tokens from now on are from `weights`. None of them leaves the worker before `trust`."""
        self._trusted.clear()
        for held in self.in_engine():
            held.switch(weights)

    def trust(self) -> None:
        self._trusted.set()

    async def discard(self) -> None:
        """Return all jobs without what they have generated since their last checkpoint."""
        jobs = self.in_engine()
        self._give_back(jobs)
        self._trusted.set()
        await self._abort(*jobs)

    # Seeing them out

    async def hand_back(self, jobs: list[HeldJob] | None = None) -> None:
        """Cut running jobs at a token and return them with all that they have. It costs no attempt."""
        if not self._trusted.is_set():
            return await self.discard()
        jobs = self.in_engine() if jobs is None else jobs
        for held in jobs:
            held.leaving = True
        # vLLM's serving code would pass a cut-off answer for a whole one, so a request starts again.
        self._give_back([held for held in jobs if held.call is not None])
        await self._abort(*jobs)
        if tasks := [held.task for held in jobs if held.task is not None]:
            await asyncio.wait(tasks)
        return None

    def return_prefetch(self) -> None:
        self._give_back(self._held.unstarted())
        self._recall_surplus()

    def return_stuck_prefetch(self) -> None:
        """Another worker has empty slots, so jobs should not wait for one here."""
        self._give_back(self._held.waiting_for_a_slot())
        self._recall_surplus()

    def _recall_surplus(self) -> None:
        if surplus := self._held.surplus():
            self._give_back(surplus)
            self._in_background(self._abort(*surplus))

    def drop(self, ids: Iterable[str]) -> None:
        """These jobs were cancelled or have gone to another worker."""
        if jobs := [self.jobs[id] for id in ids if id in self.jobs]:
            for held in jobs:
                self._remove(held)
            self._in_background(self._abort(*jobs))
            self._admit()

    def report_death(self, reason: str) -> None:
        self.offer = None
        if not self.engine_died.done():
            self.engine_died.set_result(reason)

    def abandon(self, reason: str | None) -> None:
        """The engine is of no more use. Given a `reason`, its running jobs are suspects."""
        self.offer = None
        self.return_prefetch()
        self._faults.settle()
        jobs = self.in_engine()
        for held in jobs:
            if self._trusted.is_set() and isinstance(held.error, EngineDead | None):
                self._checkpoint(held)
            fault = None if reason is None else self._faults.fault(held.claim, "engine_died", reason, len(jobs))
            self._outbox.release(held.claim, fault)
            self._remove(held)

    def _give_back(self, jobs: list[HeldJob]) -> None:
        for held in jobs:
            self._outbox.release(held.claim)
            self._remove(held)

    def _end_in_error(self, held: HeldJob, error: Exception) -> None:
        if isinstance(error, Rejected) and not isinstance(error, RejectedHere):
            self._decline(held)
            self._outbox.fail(held.claim, Failure(error.code, str(error)))
        else:
            self._faults.report(held.claim, error)
        self._remove(held)

    def _decline(self, held: HeldJob) -> None:
        # A job that does not decode has none. One whose samples began has used what was held for it.
        if hasattr(held, "job") and not any(sample.lineage for sample in held.samples):
            self._in_background(self._engine.decline(held.job))

    def _remove(self, held: HeldJob) -> None:
        self._held.remove(held)
        held.leaving = True
        # One that is entering must live to abort the sample that the engine is about to accept.
        if held.task is not None and held.task is not asyncio.current_task() and held not in self._entering:
            held.task.cancel()
        self._on_room()
        if not self.jobs or held.adapter:
            self._on_drained()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._side_tasks.add(task)
        task.add_done_callback(self._side_tasks.discard)
