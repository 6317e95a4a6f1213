"""Writes checkpoints, results and releases to Redis in batches, so that the engine never waits for them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rollq_schemas.codec.results import encode_result
from rollq_schemas.jobs import Job
from rollq_schemas.limits import MAX_RECORD_BYTES
from rollq_schemas.queue import Queue, RedisFull
from rollq_schemas.queue.leases import NO_PAYLOAD, NOT_OWNER, STORED, Checkpoint, Claim, Fault, Finish, Release
from rollq_schemas.results import Failure, Result
from rollq_schemas.text import printable
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.held_job import too_stale

log = logging.getLogger("rollq")

_TOO_LARGE = Failure("result_too_large", "the result is over the 512 MiB that Redis takes; give workers a --store")
_SECONDS_BETWEEN_TRIES_WHEN_FULL = 0.2
_MOST_UNWRITTEN_JOBS = 128


@dataclass(eq=False, slots=True)
class _Ending:
    finish: Finish
    job: Job | None = None
    result: Result | None = None
    """This is kept if the job has a max_staleness, because Redis may still find the result too old."""


class Outbox:
    def __init__(self, queue: Queue, files: FileStore, on_progress: Callable[[], None]) -> None:
        self.redis_is_full = False
        self._queue, self._leases, self._files, self._on_progress = queue, queue.leases, files, on_progress
        self._checkpoints: list[tuple[Checkpoint, Callable[[], None]]] = []
        self._endings: list[_Ending] = []
        self._releases: list[Release] = []
        self._withheld: set[str] = set()
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()
        self._emptied.set()

    def held_ids(self) -> list[str]:
        unwritten = [*(ending.finish.id for ending in self._endings), *(release.id for release in self._releases)]
        return [*unwritten, *self._withheld]

    @property
    def is_congested(self) -> bool:
        """Whether claiming should wait, so that unwritten results cannot pile up."""
        return self.redis_is_full or len(self._endings) + len(self._withheld) > _MOST_UNWRITTEN_JOBS

    @property
    def wants_checkpoints(self) -> bool:
        return not self._checkpoints and not self.redis_is_full

    async def flushed(self) -> None:
        await self._emptied.wait()

    def checkpoint(
        self, claim: Claim, payload: bytes, tokens: int, on_lost: Callable[[], None], *, announce: bool
    ) -> None:
        self._checkpoints.append(
            (Checkpoint(id=claim.id, lease=claim.lease, payload=payload, tokens=tokens, announce=announce), on_lost)
        )
        self._fill()

    def deliver(self, claim: Claim, job: Job, result: Result) -> None:
        may_expire = job.max_staleness is not None
        self._endings.append(_Ending(_finish(claim.lease, result), job, result if may_expire else None))
        self._fill()

    def fail(self, claim: Claim, failure: Failure) -> None:
        self._endings.append(_Ending(_failure(claim.id, claim.lease, failure)))
        self._fill()

    def withhold(self, claim: Claim) -> None:
        """Keep the lease of a job that has left the engine, until `release` says what becomes of it."""
        self._withheld.add(claim.id)

    def release(self, claim: Claim, fault: Fault | None = None, delay_ms: int = 0) -> None:
        self._withheld.discard(claim.id)
        self._releases.append(Release(claim.id, claim.lease, fault, delay_ms))
        self._fill()

    def _fill(self) -> None:
        self._emptied.clear()
        self._filled.set()

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            self._filled.clear()
            # A job's checkpoint was added before its release, so it is written before it too.
            releases = self._releases[:]
            await self._write_checkpoints()
            await self._leases.release(releases)
            del self._releases[: len(releases)]
            await self._write_endings()
            if self._endings:
                self._filled.set()
            elif not self._filled.is_set():
                self._emptied.set()
            self._on_progress()

    async def _write_checkpoints(self) -> None:
        pending, written = self._checkpoints[:], 0
        while batch := self._leases.first_batch(checkpoint for checkpoint, _ in pending[written:]):
            outcomes = [NO_PAYLOAD] * len(batch)
            for checkpoint in batch:
                await self._files.offload(checkpoint)
            # A checkpoint that does not fit only means more tokens to redo after a crash.
            with contextlib.suppress(RedisFull):
                if not any(_is_too_large(checkpoint.payload) for checkpoint in batch):
                    outcomes = await self._leases.checkpoint(batch)
            for (checkpoint, on_lost), outcome in zip(pending[written:], outcomes, strict=False):
                if outcome != STORED:
                    on_lost()
                    await self._files.delete(checkpoint.file)
            written += len(batch)
        del self._checkpoints[:written]

    async def _write_endings(self) -> None:
        size = len(self._leases.first_batch((e.finish for e in self._endings), redis_is_full=self.redis_is_full))
        if not (batch := self._endings[:size]):
            return
        for ending in batch:
            await self._files.offload(ending.finish)
            if _is_too_large(ending.finish.payload):
                ending.finish = _failure(ending.finish.id, ending.finish.lease, _TOO_LARGE)
        finishes = [ending.finish for ending in batch]
        try:
            outcomes = await self._leases.finish(finishes)
        except RedisFull:
            if (past_the_limit := await self._at_the_limit(finishes)) is None:
                return
            outcomes = past_the_limit
        self._endings[:size] = await self._to_write_again(batch, outcomes)
        if self.redis_is_full and not self._endings:
            log.warning("Redis has room again")
            self.redis_is_full = False

    async def _to_write_again(self, batch: Sequence[_Ending], outcomes: list[int]) -> list[_Ending]:
        again = []
        for ending, outcome in zip(batch, outcomes, strict=True):
            if outcome == NO_PAYLOAD:
                again.append(ending)
            elif outcome != STORED:
                await self._files.delete(ending.finish.file)
                if outcome != NOT_OWNER:
                    again.append(_expired(ending, outcome))
        return again

    async def _at_the_limit(self, finishes: list[Finish]) -> list[int] | None:
        if not self.redis_is_full:
            log.warning("Redis is at its maxmemory; holding finished rollouts until they fit")
        self.redis_is_full = True
        self._on_progress()
        if await self._queue.jobs.sweep(starved=True):
            return None
        # If waiting jobs alone fill the memory, no reader can ever make room.
        if (outcomes := await self._leases.finish_if_nothing_is_unread(finishes)) is None:
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES_WHEN_FULL)
        return outcomes


def _is_too_large(payload: bytes | None) -> bool:
    return len(payload or b"") > MAX_RECORD_BYTES


def _failure(id: str, lease: str, failure: Failure) -> Finish:
    message = printable(failure.message)
    log.warning("job %s failed (%s): %s", printable(id), failure.code, message)
    return Finish(id=id, lease=lease, state="failed", code=failure.code, message=message)


def _finish(lease: str, result: Result) -> Finish:
    versions = [span.version for rollout in result.rollouts for span in rollout.versions]
    versions += [version for version, _ in result.response.versions] if result.response and not versions else []
    return Finish(
        id=result.id,
        lease=lease,
        state=result.status,
        payload=encode_result(result),
        tokens=sum(len(rollout.token_ids) for rollout in result.rollouts),
        version=max(versions, default=None),
        oldest=min(versions, default=None),
        code=result.error.code if result.error else None,
        message=result.error.message if result.error else None,
    )


def _expired(ending: _Ending, wanted_version: int) -> _Ending:
    finish, job, result = ending.finish, ending.job, ending.result
    failure = job and result and too_stale(job, finish.oldest, wanted_version)
    if result is None or failure is None:
        # Redis and the job disagree about the job's bound, which happens only if its hash was edited by hand.
        message = "the max_staleness in the job's hash is not the job's own"
        return _Ending(_failure(finish.id, finish.lease, Failure("corrupt_job", message)))
    return _Ending(_finish(finish.lease, replace(result, status="expired", error=failure)))
