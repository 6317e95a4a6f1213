"""What a worker has yet to write: checkpoints, results and releases. The engine never waits for any of it."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from rollq_schemas.codec.parts import Payload
from rollq_schemas.codec.results import PackedResult
from rollq_schemas.control import place_of
from rollq_schemas.jobs import Job
from rollq_schemas.limits import MAX_RECORD_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.queue.leases import NO_PAYLOAD, NOT_OWNER, STORED, UNDONE, Checkpoint, Claim, Fault, Finish, Release
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import printable
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.held_job import UNDONE_WEIGHTS, Unstored, too_stale
from rollq_worker.jobs.writer import Writer

log = logging.getLogger("rollq")

_TOO_LARGE = Failure("result_too_large", "the result is over the 512 MiB that Redis takes; give workers a --store")
_LARGE_BYTES = 1024 * 1024
_MOST_UNWRITTEN_JOBS = 128
# Claims wait past the larger size, and past the smaller one if the results come from more samples than there are slots.
_SOME_UNWRITTEN_BYTES, _MOST_UNWRITTEN_BYTES = 16 * 1024**2, 2 * 1024**3
_SLOW_SECONDS = 2.0
_WITHDRAWN = 0


@dataclass(eq=False, slots=True)
class _Ending:
    claim: Claim
    finish: Finish
    job: Job | None = None
    packed: PackedResult | None = None
    """This is kept if the job has a max_staleness, because Redis may still find the result too old."""
    patience: float = 0.0
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False, slots=True)
class _Checkpoints:
    """Those of one job are written in order, and before its release."""

    last: asyncio.Task[None] | None = None
    outcome: asyncio.Future[int] | None = None
    patience: float = 0.0
    are_superseded: bool = False


class Outbox:
    def __init__(self, queue: Queue, files: FileStore, tasks: Supervisor, on_progress: Callable[[], None]) -> None:
        self._files, self._spawn = files, tasks.spawn
        # Large records have a writer of their own, so that on a slow link small ones do not wait behind them.
        self._small, self._large = Writer(queue, on_progress), Writer(queue, on_progress)
        self._checkpoints: dict[str, _Checkpoints] = {}
        self._endings: dict[_Ending, int] = {}
        self._unwritten_bytes = self._unwritten_samples = 0
        self._releases: list[str] = []
        self._withheld: set[str] = set()
        self._emptied = asyncio.Event()

    def start(self) -> None:
        self._spawn(self._small.run())
        self._spawn(self._large.run())

    def held_ids(self) -> list[str]:
        return [*(ending.claim.id for ending in self._endings), *self._releases, *self._withheld]

    @property
    def redis_is_full(self) -> bool:
        return self._small.redis_is_full or self._large.redis_is_full

    def is_congested(self, slots: int) -> bool:
        """Whether claiming should wait, so that unwritten results cannot pile up."""
        limit = _SOME_UNWRITTEN_BYTES if self._unwritten_samples > slots else _MOST_UNWRITTEN_BYTES
        too_many = len(self._endings) + len(self._withheld) > _MOST_UNWRITTEN_JOBS
        return self.redis_is_full or too_many or self._unwritten_bytes > limit

    def obstacle(self, slots: int) -> str | None:
        if self.redis_is_full:
            return "Redis is at its maxmemory, so finished rollouts are held; read or purge results, or raise it"
        oldest = next(iter(self._endings), None)
        if oldest is None or time.monotonic() - oldest.since < _SLOW_SECONDS or not self.is_congested(slots):
            return None
        remedy = (
            "check its link to the store" if self._files.folder else "check its link to Redis, or give it a --store"
        )
        return f"{len(self._endings)} results ({self._unwritten_bytes:,} bytes) wait to be written; {remedy}"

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
                while self._endings or self._releases or self._checkpoints:
                    self._emptied.clear()
                    await self._emptied.wait()
        except TimeoutError:
            log.warning(
                "the time to stop is up, so %d results (%s bytes) and the last checkpoints of %d jobs are lost. Those "
                "jobs go on from what was stored before; raise --grace, or give workers a faster link or a --store",
                *(len(self._endings), f"{self._unwritten_bytes:,}", len(self._checkpoints)),
            )

    def checkpoint(self, claim: Claim, unstored: Unstored, *, announce: bool, patience: float) -> None:
        """For `patience` seconds it may wait for other records, since a call costs Redis more than a record does."""
        chain = self._checkpoints.setdefault(claim.id, _Checkpoints())
        chain.patience = patience
        if not patience:
            self.hurry()
        chain.last = self._spawn(self._store_checkpoint(claim, unstored, announce, chain, chain.last))

    def deliver(self, claim: Claim, job: Job, result: Result, packed: PackedResult, patience: float) -> None:
        may_expire = job.max_staleness is not None
        finish = _finish(claim.lease, job, result, packed.payload)
        self._add(_Ending(claim, finish, job, packed if may_expire else None, patience))

    def fail(self, claim: Claim, failure: Failure) -> None:
        self._add(_Ending(claim, _failure(claim, failure)))

    def withhold(self, claim: Claim) -> None:
        """Keep the lease of a job that has left the engine, until `release` says what becomes of it."""
        self._withheld.add(claim.id)

    def release(self, claim: Claim, fault: Fault | None = None, delay_ms: int = 0, *, to_anyone: bool = False) -> None:
        self._withheld.discard(claim.id)
        self._releases.append(claim.id)
        release = Release(claim.id, claim.lease, fault, delay_ms, to_anyone)
        send = partial(self._small.release, release, partial(self._released, claim))
        if (chain := self._checkpoints.get(claim.id)) and chain.last:
            chain.patience = 0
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
        file, outcome, is_handed_over = None, _WITHDRAWN, False
        if not chain.are_superseded:
            payload = await off_loop(unstored.size, unstored.encode)
            sent, file = (payload, None) if chain.are_superseded else await self._files.offload(payload)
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
                chain.outcome, is_handed_over = asyncio.get_running_loop().create_future(), True
                self._writer_for(sent).checkpoint(record, chain.outcome, chain.patience)
                outcome = await chain.outcome
        if outcome != STORED:
            unstored.on_lost()
        # One that went to the writer may be in Redis whatever the outcome, so its file is left to the janitor.
        self._settle(file, may_be_recorded=is_handed_over)
        if chain.last is asyncio.current_task() and self._checkpoints.get(claim.id) is chain:
            del self._checkpoints[claim.id]
            self._emptied.set()

    def _add(self, ending: _Ending) -> None:
        if chain := self._checkpoints.pop(ending.claim.id, None):
            chain.are_superseded = True
            if chain.outcome is not None and not chain.outcome.done():
                chain.outcome.set_result(_WITHDRAWN)
        self._endings[ending] = ending.finish.size
        self._unwritten_bytes += ending.finish.size
        self._unwritten_samples += ending.claim.n
        self._send(ending)

    def _send(self, ending: _Ending) -> None:
        if ending.finish.payload is not None and self._files.takes(ending.finish.size):
            self._spawn(self._upload(ending, ending.finish.payload))
        else:
            self._write(ending)

    async def _upload(self, ending: _Ending, payload: Payload) -> None:
        ending.finish.payload, ending.finish.file = await self._files.offload(payload)
        # Redis cannot stand in for the store here, so the result waits until the store is back.
        while ending.finish.file is None and len(payload) > MAX_RECORD_BYTES:
            await asyncio.sleep(_SLOW_SECONDS)
            ending.finish.payload, ending.finish.file = await self._files.offload(payload)
        self._write(ending)

    def _write(self, ending: _Ending) -> None:
        if len(ending.finish.payload or b"") > MAX_RECORD_BYTES:
            ending.finish = _failure(ending.claim, _TOO_LARGE)
        patience = ending.since + ending.patience - time.monotonic()
        self._writer_for(ending.finish.payload or b"").finish(ending.finish, partial(self._written, ending), patience)

    def _written(self, ending: _Ending, outcome: int) -> None:
        if outcome == NO_PAYLOAD:
            return self._write(ending)
        self._settle(ending.finish.file, may_be_recorded=outcome == STORED)
        if outcome not in (STORED, NOT_OWNER):
            ending.finish = _expired(ending, outcome)
            return self._send(ending)
        self._unwritten_bytes -= self._endings.pop(ending)
        self._unwritten_samples -= ending.claim.n
        return self._emptied.set()

    def _settle(self, file: str | None, *, may_be_recorded: bool) -> None:
        if file is not None and not may_be_recorded:
            self._spawn(self._files.delete(file))
        self._files.settle(file)

    def _writer_for(self, payload: Payload) -> Writer:
        return self._large if len(payload) > _LARGE_BYTES else self._small


def _failure(claim: Claim, failure: Failure) -> Finish:
    message = printable(failure.message)
    log.warning("job %s failed (%s): %s", printable(claim.id), failure.code, message)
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
        made_by=None if job.max_staleness is None else sorted((version, place_of(id)) for version, id in so_far),
        code=result.error.code if result.error else None,
        message=result.error.message if result.error else None,
    )


def _expired(ending: _Ending, outcome: int) -> Finish:
    """`outcome` is `UNDONE`, or the wanted version."""
    failure = None
    if ending.job is not None and (made_by := ending.finish.made_by):
        failure = UNDONE_WEIGHTS if outcome == UNDONE else too_stale(ending.job, made_by[0][0], outcome)
    if ending.packed is None or failure is None:
        # Redis and the job disagree about the job's bound, which happens only if its hash was edited by hand.
        message = "the max_staleness in the job's hash is not the job's own"
        return _failure(ending.claim, Failure("corrupt_job", message))
    payload = ending.packed.as_expired(failure)
    changes = {"state": "expired", "code": failure.code, "message": failure.message, "file": None}
    return replace(ending.finish, payload=payload, size=len(payload), **changes)
