"""What a worker has yet to write: checkpoints, results and releases. The engine never waits for any of it.

The outbox puts a job's records in order, and moves large ones to the store. Its writers send them to Redis in batches,
and hold results back while Redis is at its maxmemory.
"""

import asyncio
import contextlib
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
from rollq_schemas.queue import Queue, RedisFull
from rollq_schemas.queue.leases import NO_PAYLOAD, NOT_OWNER, STORED, UNDONE, Checkpoint, Claim, Fault, Finish, Release
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop, wait_for_event
from rollq_schemas.text import printable
from rollq_worker.jobs.store import FileStore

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
# While Redis is full, a writer asks for its free memory this often. The pause between its tries doubles up to a limit.
_LOOK_SECONDS, _LONGEST_PAUSE = 0.2, 60.0
# What Redis refuses has crossed the network all the same, so on average no more than this is sent in vain.
_REFUSED_BYTES_PER_SECOND = 1_000_000
# This is the outcome of a checkpoint that was never sent.
_WITHDRAWN = 0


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


class Writer:
    """Each record comes with a way to report the outcome of its script, and the seconds that it may wait for others."""

    def __init__(self, queue: Queue, on_progress: Callable[[], None]) -> None:
        self.redis_is_full = False
        self._queue, self._leases, self._on_progress = queue, queue.leases, on_progress
        self._checkpoints: list[tuple[Checkpoint, asyncio.Future[int]]] = []
        self._releases: list[tuple[Release, Callable[[], None]]] = []
        self._results: list[tuple[Finish, Callable[[int], None]]] = []
        self._filled = asyncio.Event()
        self._due = math.inf
        self._tries_at = self._pause = 0.0
        self._saw_no_room = False

    def checkpoint(self, record: Checkpoint, outcome: asyncio.Future[int], linger: float) -> None:
        """Whoever settles `outcome` before the record is sent withdraws it."""
        self._checkpoints.append((record, outcome))
        self.write_within(linger)

    def release(self, record: Release, done: Callable[[], None]) -> None:
        self._releases.append((record, done))
        self.write_within(0)

    def finish(self, record: Finish, done: Callable[[int], None], linger: float) -> None:
        self._results.append((record, done))
        self.write_within(linger)

    def write_within(self, seconds: float) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._filled.set()

    async def run(self) -> None:
        while True:
            while (left := self._due - time.monotonic()) > 0:
                self._filled.clear()
                await (self._filled.wait() if left == math.inf else wait_for_event(self._filled, left))
            self._due = math.inf
            await self._write_releases()
            await self._write_results()
            await self._write_checkpoints()
            if self._results or self._checkpoints:
                self.write_within(_LOOK_SECONDS if self.redis_is_full else 0)
            self._on_progress()

    async def _write_releases(self) -> None:
        pending, self._releases = self._releases, []
        await self._leases.release(record for record, _ in pending)
        for _, done in pending:
            done()

    async def _write_checkpoints(self) -> None:
        self._checkpoints = [(record, outcome) for record, outcome in self._checkpoints if not outcome.done()]
        if not (batch := self._leases.first_batch(record for record, _ in self._checkpoints)):
            return
        outcomes = [NO_PAYLOAD] * len(batch)
        # A checkpoint that does not fit only means more tokens to redo after a crash.
        with contextlib.suppress(RedisFull):
            if not self.redis_is_full:
                outcomes = await self._leases.checkpoint(batch)
        for (_, future), outcome in zip(self._checkpoints, outcomes, strict=False):
            if not future.done():
                future.set_result(outcome)
        del self._checkpoints[: len(batch)]

    async def _write_results(self) -> None:
        if self.redis_is_full:
            self._results.sort(key=lambda item: not item[0].is_turn)
        batch = self._leases.first_batch((record for record, _ in self._results), redis_is_full=self.redis_is_full)
        batch = [record for record in batch if record.is_turn] or batch if self.redis_is_full else batch
        if not batch or (outcomes := await self._send(batch)) is None:
            return
        written, self._results[: len(batch)] = self._results[: len(batch)], []
        for (_, done), outcome in zip(written, outcomes, strict=True):
            done(outcome)
        self._tries_at = self._pause = 0.0
        if self._results:
            self.write_within(0)
        elif self.redis_is_full:
            log.warning("Redis has room again")
            self.redis_is_full = False

    async def _send(self, batch: list[Finish]) -> list[int] | None:
        size = sum(len(record.payload or b"") for record in batch)
        if not self.redis_is_full or await self._may_fit(size):
            try:
                return await self._leases.finish(batch)
            except RedisFull:
                if all(record.is_turn for record in batch):
                    await self._queue.jobs.sweep(starved=True)
                    return await self._leases.finish(batch, past_the_limit=True)
                if not self.redis_is_full:
                    log.warning("Redis is at its maxmemory; holding finished rollouts until they fit")
                self.redis_is_full, self._saw_no_room = True, False
                self._pause = min(max(size / _REFUSED_BYTES_PER_SECOND, 2 * self._pause), _LONGEST_PAUSE)
                self._tries_at = time.monotonic() + self._pause
                self._on_progress()
        if await self._queue.jobs.sweep(starved=True):
            self.write_within(0)
            return None
        # If waiting jobs alone fill the memory, no reader can ever make room.
        return await self._leases.finish_if_reading_cannot_help(batch)

    async def _may_fit(self, size: int) -> bool:
        """The pause is cut short only when room has appeared, since Redis may need more than it seems to."""
        free = await self._queue.free_memory()
        if free is not None and free < size:
            self._saw_no_room = True
            return False
        return self._saw_no_room or time.monotonic() >= self._tries_at


class Outbox:
    def __init__(self, queue: Queue, store: FileStore, tasks: Supervisor, on_progress: Callable[[], None]) -> None:
        self._store, self._spawn = store, tasks.spawn
        # Large records have a writer of their own, so that on a slow link small ones do not wait behind them.
        self._small, self._large = Writer(queue, on_progress), Writer(queue, on_progress)
        self._checkpoints: dict[str, _Checkpoints] = {}
        self._results: dict[_Result, int] = {}
        self._unwritten_bytes = self._unwritten_samples = 0
        self._releases: list[str] = []
        self._withheld: set[str] = set()
        self._emptied = asyncio.Event()

    def start(self) -> None:
        self._spawn(self._small.run())
        self._spawn(self._large.run())

    def held_ids(self) -> list[str]:
        return [*(item.claim.id for item in self._results), *self._releases, *self._withheld]

    @property
    def redis_is_full(self) -> bool:
        return self._small.redis_is_full or self._large.redis_is_full

    def is_congested(self, slots: int) -> bool:
        """Whether claiming should wait, so that unwritten results cannot pile up."""
        limit = _SOME_UNWRITTEN_BYTES if self._unwritten_samples > slots else _MOST_UNWRITTEN_BYTES
        too_many = len(self._results) + len(self._withheld) > _MOST_UNWRITTEN_JOBS
        return self.redis_is_full or too_many or self._unwritten_bytes > limit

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
                    self._emptied.clear()
                    await self._emptied.wait()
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

    def release(
        self,
        claim: Claim,
        fault: Fault | None = None,
        delay_ms: int = 0,
        *,
        to_anyone: bool = False,
        to_another: bool = False,
    ) -> None:
        self._withheld.discard(claim.id)
        self._releases.append(claim.id)
        release = Release(claim.id, claim.lease, fault, delay_ms, to_anyone, to_another)
        send = partial(self._small.release, release, partial(self._released, claim))
        if (chain := self._checkpoints.get(claim.id)) and chain.last:
            chain.linger = 0
            chain.last.add_done_callback(lambda _: send())
            self.hurry()
        else:
            send()

    def _released(self, claim: Claim) -> None:
        self._releases.remove(claim.id)
        self._emptied.set()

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
            self._emptied.set()

    def _add(self, item: _Result) -> None:
        if chain := self._checkpoints.pop(item.claim.id, None):
            chain.are_superseded = True
            if chain.outcome is not None and not chain.outcome.done():
                chain.outcome.set_result(_WITHDRAWN)
        self._results[item] = item.finish.size
        self._unwritten_bytes += item.finish.size
        self._unwritten_samples += item.claim.n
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
            return self._write(item)
        self._settle(item.finish.file, may_be_recorded=outcome == STORED)
        if outcome not in (STORED, NOT_OWNER):
            item.finish = _expired(item, outcome)
            return self._send(item)
        self._unwritten_bytes -= self._results.pop(item)
        self._unwritten_samples -= item.claim.n
        return self._emptied.set()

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
