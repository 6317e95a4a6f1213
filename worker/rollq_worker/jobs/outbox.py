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
from rollq_schemas.queue import leases, submission
from rollq_schemas.queue.connection import Connection, RedisFull
from rollq_schemas.queue.leases import Checkpoint, Claim, Fault, Finish, Release
from rollq_schemas.queue.scripts import BATCH_JOBS, INLINE_BYTES, batches
from rollq_schemas.results import Failure, Result
from rollq_schemas.text import printable
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.held_job import too_stale

log = logging.getLogger("rollq")

_TOO_LARGE = Failure("result_too_large", "the result is over the 512 MiB that Redis takes; give workers a --store")
_SECONDS_BETWEEN_TRIES_WHEN_FULL = 0.2
_STAGED_BYTES_AT_ONCE = 32 * 1024 * 1024


@dataclass(eq=False, slots=True)
class _Ending:
    finish: Finish
    job: Job | None = None
    result: Result | None = None
    """Kept while staleness may still turn it from done to expired."""


def _cost(payload: bytes | None) -> int:
    """Of a batch's byte limit. Large payloads go around the script, so they count for less."""
    size = len(payload or b"")
    return size if size <= INLINE_BYTES else max(1, size * 1024 * 1024 // _STAGED_BYTES_AT_ONCE)


class Outbox:
    def __init__(self, connection: Connection, files: FileStore, on_progress: Callable[[], None]) -> None:
        self.redis_is_full = False
        self._connection = connection
        self._files = files
        self._on_progress = on_progress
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
        return self.redis_is_full or len(self._endings) + len(self._withheld) > 2 * BATCH_JOBS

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
            for batch in batches(releases):
                await leases.release(self._connection, batch)
            del self._releases[: len(releases)]
            await self._write_endings()
            if self._endings:
                self._filled.set()
            elif not self._filled.is_set():
                self._emptied.set()
            self._on_progress()

    async def _write_checkpoints(self) -> None:
        pending = self._checkpoints[:]
        for batch in batches(pending, lambda item: _cost(item[0].payload)):
            outcomes = [leases.NO_PAYLOAD] * len(batch)
            for checkpoint, _ in batch:
                await self._files.offload(checkpoint)
            # A checkpoint that does not fit only means more tokens to redo after a crash.
            with contextlib.suppress(RedisFull):
                if not any(_is_too_large(checkpoint.payload) for checkpoint, _ in batch):
                    outcomes = await leases.checkpoint(self._connection, [checkpoint for checkpoint, _ in batch])
            for (checkpoint, on_lost), outcome in zip(batch, outcomes, strict=True):
                if outcome != leases.STORED:
                    on_lost()
                    await self._files.delete(checkpoint.file)
        del self._checkpoints[: len(pending)]

    async def _write_endings(self) -> None:
        batch = next(batches(self._endings[:BATCH_JOBS], lambda ending: _cost(ending.finish.payload)), ())
        # At the limit, a few results may fit where a batch does not.
        batch = (
            next(batches(batch, lambda ending: len(ending.finish.payload or b"")), ()) if self.redis_is_full else batch
        )
        if not batch:
            return
        for ending in batch:
            await self._files.offload(ending.finish)
            if _is_too_large(ending.finish.payload):
                ending.finish = _failure(ending.finish.id, ending.finish.lease, _TOO_LARGE)
        finishes = [ending.finish for ending in batch]
        try:
            outcomes = await leases.finish(self._connection, finishes)
        except RedisFull:
            if (past_the_limit := await self._at_the_limit(finishes)) is None:
                return
            outcomes = past_the_limit
        unsettled = await self._settle(batch, outcomes)
        self._endings[: len(batch)] = unsettled
        if self.redis_is_full and not self._endings:
            log.warning("Redis has room again")
            self.redis_is_full = False

    async def _settle(self, batch: Sequence[_Ending], outcomes: list[int]) -> list[_Ending]:
        unsettled = []
        for ending, outcome in zip(batch, outcomes, strict=True):
            if outcome == leases.NO_PAYLOAD:
                unsettled.append(ending)
            elif outcome != leases.STORED:
                await self._files.delete(ending.finish.file)
                if outcome != leases.NOT_OWNER:
                    unsettled.append(_expired(ending, outcome))
        return unsettled

    async def _at_the_limit(self, finishes: list[Finish]) -> list[int] | None:
        if not self.redis_is_full:
            log.warning("Redis is at its maxmemory; holding finished rollouts until they fit")
        self.redis_is_full = True
        self._on_progress()
        if await submission.sweep(self._connection, starved=True):
            return None
        # If waiting jobs alone fill the memory, no reader can ever make room.
        if (outcomes := await leases.finish_if_nothing_is_unread(self._connection, finishes)) is None:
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
        # Only a hand-edited hash disagrees with the job about its bound.
        message = "the max_staleness in the job's hash is not the job's own"
        return _Ending(_failure(finish.id, finish.lease, Failure("corrupt_job", message)))
    return _Ending(_finish(finish.lease, replace(result, status="expired", error=failure)))
