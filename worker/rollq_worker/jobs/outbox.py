"""What a worker has yet to write: checkpoints, results and releases. The engine never waits for any of it.

The outbox puts a job's records in order, and moves large ones to the store, and hands them to a `Writer`.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rollq_schemas.codec.envelope import Payload
from rollq_schemas.codec.results import PackedResult
from rollq_schemas.control import stale_failure
from rollq_schemas.jobs import Job
from rollq_schemas.limits import MAX_RECORD_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.queue.leases import NO_PAYLOAD, NOT_OWNER, STORED, UNDONE, Checkpoint, Claim, Finish, Release
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import printable
from rollq_worker.jobs.store import FileStore
from rollq_worker.jobs.writer import Writer

log = logging.getLogger("rollq")

_TOO_LARGE = Failure("result_too_large", "the result is over the 512 MiB that Redis takes; give workers a --store")
# On a slow link, a record of this size holds up those behind it noticeably.
_LARGE_BYTES = 1024 * 1024
# Claims wait past this many, which bounds the work that is lost if the worker dies now.
_MOST_UNWRITTEN_JOBS = 128
# Claims wait past the larger size, and past the smaller one if the results come from more samples than there are slots.
_SOME_UNWRITTEN_BYTES, _MOST_UNWRITTEN_BYTES = 16 * 1024**2, 2 * 1024**3
# Status names results that have waited for this long, which is more than any of them lingers.
_SLOW_SECONDS = 2.0
# This is the outcome of a checkpoint that was never sent.
_WITHDRAWN = 0
# A worker that is stopping looks this often whether all is written.
_FLUSH_SECONDS = 0.01


class Unstored(NamedTuple):
    """A checkpoint that has yet to be encoded, which may be much work."""

    encode: Callable[[], Payload]
    size: int
    tokens: int
    on_lost: Callable[[], None]


@dataclass(eq=False, slots=True)
class _Result:
    claim: Claim
    finish: Finish
    max_staleness: int | None = None
    packed: PackedResult | None = None
    """This is kept if the job has a max_staleness, because Redis may still find the result too old."""
    linger: float = 0.0
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False, slots=True)
class _Checkpoints:
    """Those of one job are written in order, and before its release."""

    last: asyncio.Task[None] | None = None
    outcome: asyncio.Future[int] | None = None
    linger: float = 0.0
    are_superseded: bool = False


class Outbox:
    def __init__(self, queue: Queue, store: FileStore, tasks: Supervisor, on_progress: Callable[[], None]) -> None:
        self._store, self._spawn = store, tasks.spawn
        # Large records have a writer of their own, so that on a slow link small ones do not wait behind them.
        self._small, self._large = Writer(queue, on_progress), Writer(queue, on_progress)
        self._checkpoints: dict[str, _Checkpoints] = {}
        self._results: dict[_Result, int] = {}
        """Each unwritten result has its size here."""
        self._releases: list[str] = []
        self._withheld: set[str] = set()

    def start(self) -> None:
        self._spawn(self._small.run())
        self._spawn(self._large.run())

    def held_ids(self) -> list[str]:
        return [*(item.claim.id for item in self._results), *self._releases, *self._withheld]

    @property
    def redis_is_full(self) -> bool:
        return self._small.redis_is_full or self._large.redis_is_full

    @property
    def _unwritten_bytes(self) -> int:
        return sum(self._results.values())

    def is_congested(self, slots: int) -> bool:
        """Whether claiming should wait, so that unwritten results cannot pile up."""
        size, jobs = self._unwritten_bytes, len(self._results) + len(self._withheld)
        if self.redis_is_full or jobs > _MOST_UNWRITTEN_JOBS or size > _MOST_UNWRITTEN_BYTES:
            return True
        return size > _SOME_UNWRITTEN_BYTES and sum(item.claim.n for item in self._results) > slots

    def blocked_reason(self, slots: int) -> str | None:
        if self.redis_is_full:
            return "Redis is at its maxmemory, so finished rollouts are held; read or purge results, or raise it"
        oldest = next(iter(self._results), None)
        if oldest is None or time.monotonic() - oldest.since < _SLOW_SECONDS or not self.is_congested(slots):
            return None
        remedy = (
            "check its link to the store" if self._store.folder else "check its link to Redis, or give it a --store"
        )
        return f"{len(self._results)} results ({self._unwritten_bytes:,} bytes) wait to be written; {remedy}"

    def takes_a_checkpoint(self, id: str) -> bool:
        return id not in self._checkpoints and not self.redis_is_full

    def hurry(self) -> None:
        self._small.write_within(0)
        self._large.write_within(0)

    async def flush(self, seconds: float) -> None:
        """Write all that there is within `seconds`, and log what is lost."""
        self.hurry()
        try:
            async with asyncio.timeout(seconds):
                while self._results or self._releases or self._checkpoints:
                    await asyncio.sleep(_FLUSH_SECONDS)
        except TimeoutError:
            log.warning(
                "the time to stop is up, so %d results (%s bytes) and the last checkpoints of %d jobs are lost. Those "
                "jobs go on from what was stored before; raise --grace, or give workers a faster link or a --store",
                *(len(self._results), f"{self._unwritten_bytes:,}", len(self._checkpoints)),
            )

    def checkpoint(self, claim: Claim, unstored: Unstored, *, announce: bool, linger: float) -> None:
        """For `linger` seconds it may wait for other records, since a call costs Redis more than a record does."""
        chain = self._checkpoints.setdefault(claim.id, _Checkpoints())
        chain.linger = 0 if announce else linger
        if not chain.linger:
            self.hurry()
        chain.last = self._spawn(self._store_checkpoint(claim, unstored, announce, chain, chain.last))

    def deliver(self, claim: Claim, job: Job, result: Result, packed: PackedResult, linger: float) -> None:
        finish = _finish(claim.lease, job, result, packed.payload)
        self._add(_Result(claim, finish, job.max_staleness, None if job.max_staleness is None else packed, linger))

    def fail(self, claim: Claim, failure: Failure) -> None:
        self._add(_Result(claim, _failure(claim, failure)))

    def withhold(self, claim: Claim) -> None:
        """Keep the lease of a job that has left the engine, until `release` says what becomes of it."""
        self._withheld.add(claim.id)

    def release(self, release: Release) -> None:
        self._withheld.discard(release.id)
        self._releases.append(release.id)
        send = partial(self._small.release, release, partial(self._releases.remove, release.id))
        if (chain := self._checkpoints.get(release.id)) and chain.last:
            chain.linger = 0
            chain.last.add_done_callback(lambda _: send())
            self.hurry()
        else:
            send()

    async def _store_checkpoint(
        self, claim: Claim, unstored: Unstored, announce: bool, chain: _Checkpoints, before: asyncio.Task[None] | None
    ) -> None:
        if before is not None:
            await asyncio.wait([before])
        file, outcome, is_sent = None, _WITHDRAWN, False
        if not chain.are_superseded:
            payload = await off_loop(unstored.size, unstored.encode)
            sent, file = (payload, None) if chain.are_superseded else await self._store.offload(payload)
            if not chain.are_superseded and len(sent) <= MAX_RECORD_BYTES:
                record = Checkpoint(
                    id=claim.id,
                    lease=claim.lease,
                    payload=sent,
                    size=len(payload),
                    tokens=unstored.tokens,
                    file=file,
                    announce=announce,
                )
                chain.outcome, is_sent = asyncio.get_running_loop().create_future(), True
                self._writer_for(sent).checkpoint(record, chain.outcome, chain.linger)
                outcome = await chain.outcome
        if outcome != STORED:
            unstored.on_lost()
        # One that went to the writer may be in Redis whatever the outcome, so its file is left to the janitor.
        self._settle(file, may_be_recorded=is_sent)
        if chain.last is asyncio.current_task() and self._checkpoints.get(claim.id) is chain:
            del self._checkpoints[claim.id]

    def _add(self, item: _Result) -> None:
        if chain := self._checkpoints.pop(item.claim.id, None):
            chain.are_superseded = True
            if chain.outcome is not None and not chain.outcome.done():
                chain.outcome.set_result(_WITHDRAWN)
        self._results[item] = item.finish.size
        self._send(item)

    def _send(self, item: _Result) -> None:
        if item.finish.payload is not None and self._store.takes(item.finish.size):
            self._spawn(self._upload(item, item.finish.payload))
        else:
            self._write(item)

    async def _upload(self, item: _Result, payload: Payload) -> None:
        item.finish.payload, item.finish.file = await self._store.offload(payload)
        # Redis cannot stand in for the store here, so the result waits until the store is back.
        while item.finish.file is None and len(payload) > MAX_RECORD_BYTES:
            await asyncio.sleep(_SLOW_SECONDS)
            item.finish.payload, item.finish.file = await self._store.offload(payload)
        self._write(item)

    def _write(self, item: _Result) -> None:
        if len(item.finish.payload or b"") > MAX_RECORD_BYTES:
            item.finish = _failure(item.claim, _TOO_LARGE)
        linger = item.since + item.linger - time.monotonic()
        self._writer_for(item.finish.payload or b"").finish(item.finish, partial(self._written, item), linger)

    def _written(self, item: _Result, outcome: int) -> None:
        if outcome == NO_PAYLOAD:
            self._write(item)
            return
        self._settle(item.finish.file, may_be_recorded=outcome == STORED)
        if outcome in (STORED, NOT_OWNER):
            del self._results[item]
        else:
            item.finish = _expired(item, outcome)
            self._send(item)

    def _settle(self, file: str | None, *, may_be_recorded: bool) -> None:
        if file is not None and not may_be_recorded:
            self._spawn(self._store.delete(file))
        self._store.settle(file)

    def _writer_for(self, payload: Payload) -> Writer:
        return self._large if len(payload) > _LARGE_BYTES else self._small


def _failure(claim: Claim, failure: Failure) -> Finish:
    message = printable(failure.message)
    log.warning("job %s failed (%s): %s", printable(claim.id), failure.code, message, extra={"job": claim.id})
    return Finish(id=claim.id, lease=claim.lease, state="failed", code=failure.code, message=message)


def _finish(lease: str, job: Job, result: Result, payload: Payload) -> Finish:
    weights = {(span.version, span.weights_id) for rollout in result.rollouts for span in rollout.versions}
    weights = weights or set(result.response.versions if result.response else ())
    so_far = weights.union(job.turn.made_by) if job.turn else weights
    return Finish(
        id=result.id,
        lease=lease,
        state=result.status,
        payload=payload,
        size=len(payload),
        tokens=sum(len(rollout.token_ids) for rollout in result.rollouts),
        versions=sorted({version for version, _ in weights}),
        made_by=None if job.max_staleness is None else sorted(so_far),
        code=result.error.code if result.error else None,
        message=result.error.message if result.error else None,
        is_turn=bool(job.request and job.turn and not job.turn.whole),
    )


def _expired(item: _Result, outcome: int) -> Finish:
    """`outcome` is `UNDONE`, or the staleness that Redis has found."""
    behind = math.inf if outcome == UNDONE else outcome
    failure = stale_failure(item.finish.made_by or [], behind, item.max_staleness)
    if item.packed is None or failure is None:
        # Redis and the job disagree about the job's bound, which happens only if its hash was edited by hand.
        message = "the max_staleness in the job's hash is not the job's own"
        return _failure(item.claim, Failure("corrupt_job", message))
    payload = item.packed.as_expired(failure)
    changes = {"state": "expired", "code": failure.code, "message": failure.message, "file": None}
    return replace(item.finish, payload=payload, size=len(payload), **changes)
