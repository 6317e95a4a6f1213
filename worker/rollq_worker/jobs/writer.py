"""Sends a worker's records to Redis in batches, and holds results back while Redis is at its maxmemory."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable

from rollq_schemas.queue import Queue, RedisFull
from rollq_schemas.queue.leases import NO_PAYLOAD, Checkpoint, Finish, Release
from rollq_schemas.runtime.tasks import wait_for_event

log = logging.getLogger("rollq")

# While Redis is full, a writer asks for its free memory this often. The pause between its tries doubles up to a limit.
_LOOK_SECONDS, _LONGEST_PAUSE = 0.2, 60.0
# What Redis refuses has crossed the network all the same, so on average no more than this is sent in vain.
_REFUSED_BYTES_PER_SECOND = 1_000_000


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
