"""Tells a bad job from a broken worker, so that a worker's own faults cost no job."""

import asyncio
import contextlib
import logging
import random
import time
from collections import deque
from collections.abc import Callable

from rollq_schemas.errors import CorruptRecord
from rollq_schemas.queue.leases import Claim, Fault, Release
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.text import describe, printable
from rollq_worker.engines.base import Engine, EngineDead, Rejected
from rollq_worker.engines.checks import self_test
from rollq_worker.jobs import WorkerContext

log = logging.getLogger("rollq")

# The delay doubles with each attempt, and would otherwise outlast any run.
_MAX_RETRY_DELAY = 300.0
# A worker rests if others completed this many of the jobs that it failed among its latest ones.
_STRIKES, _LATEST_JOBS = 5, 100
# After this long it tries again, since the fault may have passed.
_REST_SECONDS = 60.0
# A review asks Redis only after several faults, so it can be frequent.
_REVIEW_SECONDS = 0.5
# A cancelled self-test has this long to abort its request, before it is cancelled again.
_ABORT_SECONDS = 3.0


class Faults:
    """A job that meets a fault is kept until a self-test has shown whether the engine is to blame."""

    def __init__(self, worker: WorkerContext, engine: Engine, tests: Supervisor, on_change: Callable[[], None]) -> None:
        self._worker, self._settings, self._outbox = worker, worker.settings, worker.outbox
        self._engine, self._tests, self._on_change = engine, tests, on_change
        self._failed_test: str | None = None
        self._rests_until: float | None = None
        self._last_fault = ""
        self._pending: list[tuple[Claim, Fault]] = []
        self._latest: deque[str | None] = deque(maxlen=_LATEST_JOBS)
        """The id of each job that met a fault, and None for each that did not."""

    @property
    def unhealthy(self) -> str | None:
        """Why this worker should take no jobs."""
        if self._failed_test is not None:
            return f"its engine fails a self-test ({self._failed_test}); restart it, and check its hardware and log"
        if self._rests_until is not None:
            return f"other workers completed jobs that failed here ({self._last_fault}); check its flags and its log"
        return None

    def crash(self, claim: Claim, reason: str, company: int, cleared: bool) -> Fault:
        """The fault of a job that was among `company` jobs in an engine that died."""
        attempts, delay_ms = self._settings.max_attempts, self._retry_delay_ms(claim)
        return Fault("engine_died", reason, attempts, delay_ms, company, is_crash=True, cleared=cleared)

    def _retry_delay_ms(self, claim: Claim) -> int:
        delay = min(self._settings.retry_delay * 2 ** min(claim.attempt - 1, 20), _MAX_RETRY_DELAY)
        return int(1000 * delay * (1 - self._settings.retry_jitter * random.random()))

    def note_success(self) -> None:
        self._latest.append(None)

    def report(self, claim: Claim, error: Exception) -> None:
        log.warning("job %s hit a fault: %s", printable(claim.id), describe(error), extra={"job": claim.id})
        if self._failed_test is not None:
            self._outbox.release(Release(claim.id, claim.lease))
            return
        if isinstance(error, Rejected):
            fault = Fault(error.code, printable(str(error)), 1, 0, repeatable=True)
        else:
            fault = Fault("engine_error", describe(error), self._settings.max_attempts, self._retry_delay_ms(claim))
        # An adapter's folder may have come a moment late, which says nothing against this worker.
        if fault.code not in ("unknown_adapter", "bad_adapter"):
            self._latest.append(claim.id)
        self._last_fault = fault.message
        self._outbox.withhold(claim)
        self._pending.append((claim, fault))
        if not self._tests.is_busy:
            self._tests.spawn(self._test())

    @property
    def is_testing(self) -> bool:
        return bool(self._pending)

    async def stop_testing(self) -> None:
        await self._tests.cancel(again_after=_ABORT_SECONDS)
        self._release_pending()

    def _release_pending(self) -> None:
        """Unless a test has failed, each job is charged with its fault."""
        for claim, fault in self._pending:
            self._outbox.release(Release(claim.id, claim.lease, None if self._failed_test else fault))
        self._pending.clear()

    async def test_again(self) -> None:
        """New weights, or time alone, may have cured the engine. It must be awake and thawed."""
        if self._failed_test is not None:
            self._failed_test = await self_test(self._engine)

    async def review(self) -> None:
        """Make the worker rest if it passes the self-test, and yet fails jobs that others complete."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            ids = list(set(filter(None, self._latest)))
            if self._rests_until is not None:
                if time.monotonic() > self._rests_until or not await self._another_serves():
                    self._rests_until = None
                    self._on_change()
            elif len(ids) >= _STRIKES:
                strikes = await self._worker.queue.leases.done_elsewhere(self._worker.id, ids)
                if strikes >= _STRIKES and await self._another_serves():
                    self._latest.clear()
                    self._rests_until = time.monotonic() + _REST_SECONDS
                    log.error("taking no jobs for %g s: %s", _REST_SECONDS, self.unhealthy)
                    self._on_change()

    async def _another_serves(self) -> bool:
        with contextlib.suppress(CorruptRecord):
            workers = (await self._worker.queue.control.snapshot()).status.workers
            pin = next((worker.pin for worker in workers if worker.id == self._worker.id), None)
            return any(w.id != self._worker.id and w.pin == pin and not w.unfit and w.slots for w in workers)
        return False

    async def _test(self) -> None:
        # A full engine may have no slot for the test, and a dead one is the watchdog's to find.
        with contextlib.suppress(TimeoutError, EngineDead):
            async with asyncio.timeout(self._settings.stall_timeout):
                self._failed_test = await self_test(self._engine)
        if self._failed_test is not None:
            log.error("taking no jobs: %s", self.unhealthy)
            self._on_change()
        self._release_pending()
