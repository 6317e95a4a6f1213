"""Moving a ledger's jobs through the queue, a window at a time. In the queue a row's id is TAG:ID."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.output import START_OVER, Output
from rollq.bulk.rows import as_row
from rollq.cli.progress import Progress
from rollq.cli.summary import Summary
from rollq.link import Link
from rollq.local.fleet import LocalFleet
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.queue import fleet, reading, submission
from rollq_schemas.queue.connection import Connection, RedisFull
from rollq_schemas.queue.scripts import BATCH_JOBS, batches
from rollq_schemas.queue.watching import Watch
from rollq_schemas.results import Failure, Result

_MIN_WINDOW = 1024
_JOBS_PER_SLOT = 3
_LOOK_SECONDS = 1.0
_LOST = Failure("lost", "Redis no longer holds its result: it was purged, or read before and dropped")


@dataclass
class Sender:
    connection: Connection
    tag: str
    priority: int = 0
    obstacle: str | None = None
    """Why the last jobs found no room."""

    async def send(self, entries: Sequence[Entry]) -> list[submission.Acceptance]:
        jobs = [
            encode_job(replace(decode_job(e.payload), id=f"{self.tag}:{e.id}", tag=self.tag, priority=self.priority))
            for e in entries
        ]
        outcomes: list[submission.Acceptance] = []
        self.obstacle = None
        for batch in batches(jobs, lambda job: len(job.payload)):
            try:
                outcomes += await submission.submit(self.connection, batch)
            except RedisFull as error:
                self.obstacle = f"{error}; collect or purge results, or raise it"
                break
            if "full" in outcomes:
                self.obstacle = "the backlog is at max_queued; wait, or raise it with `rollq configure`"
                break
        outcomes.extend("full" for _ in jobs[len(outcomes) :])
        return outcomes


@dataclass
class Pump:
    """Writes the results of the ledger's unwritten jobs. With a `sender` it submits them first."""

    link: Link
    tag: str
    ledger: Ledger
    output: Output
    summary: Summary
    progress: Progress
    model: str | None
    """Of the rows that are written."""
    sender: Sender | None = None
    local: LocalFleet | None = None
    purge: bool = False
    """Whether to forget each job once it is written."""
    _window: int = _MIN_WINDOW
    _looked_at: float = 0.0
    _flying: dict[str, Entry] = field(default_factory=dict)
    _unsent: list[Entry] = field(default_factory=list)

    async def run(self) -> None:
        entries = self.ledger.unwritten()
        self._looked_at = moved_at = time.monotonic()
        with self.link.watcher.watch() as watch:
            while True:
                await self._fill(entries, watch)
                if not (self._flying or self._unsent):
                    return
                results, missing = await watch.next()
                if results:
                    await self._write(results)
                    moved_at = time.monotonic()
                elif self._unsent:
                    await asyncio.sleep(0.1)
                await self._recover([id for id in dict.fromkeys(missing) if id in self._flying], watch)
                if self.local is not None:
                    self.local.check()
                if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
                    await self._look(is_quiet=time.monotonic() - moved_at >= _LOOK_SECONDS)

    async def _fill(self, entries: Iterator[Entry], watch: Watch) -> None:
        while self._window - len(self._flying) >= BATCH_JOBS:
            page = self._unsent or list(itertools.islice(entries, BATCH_JOBS))
            self._unsent = []
            by_id = {f"{self.tag}:{entry.id}": entry for entry in page}
            if self.sender is not None and page:
                outcomes = dict(zip(by_id, await self.sender.send(page), strict=True))
                # An interrupted run left these: some cancelled since, some from rows that were edited since.
                await submission.retry(self.link.connection, [id for id, o in outcomes.items() if o == "known"])
                await self._forget([id for id, outcome in outcomes.items() if outcome == "conflict"])
                self._unsent = [by_id.pop(id) for id, o in outcomes.items() if o in ("full", "conflict")]
            if by_id:
                self._flying |= by_id
                watch.add(by_id)
            if self._unsent or not page:
                return

    async def _write(self, results: list[Result]) -> None:
        results = list(map(openai_batch.explained, results))
        for result in results:
            self.model = self.model or result.model
            if result.model not in (None, self.model):
                raise FileError(f"{self.output.name} is from {self.model}, not {result.model}; {START_OVER}")
        entries = [self._flying.pop(result.id) for result in results]
        self.output.write([as_row(result, e.id, e.digest) for result, e in zip(results, entries, strict=True)])
        for result, entry in zip(results, entries, strict=True):
            self.summary.count(entry.id, result.status, result.error)
            if self.sender is None:
                self.ledger.mark_written(entry.id, entry.digest)
        tokens = sum(rollout.token_count for result in results for rollout in result.rollouts)
        self.summary.tokens += tokens
        self.progress.advance(len(results), tokens, sum(result.status != "done" for result in results))
        release = submission.purge if self.purge else reading.mark_read
        await release(self.link.connection, [result.id for result in results])

    async def _recover(self, ids: list[str], watch: Watch) -> None:
        sizes = await reading.inspect(self.link.connection, ids)
        lost = [id for id, size in zip(ids, sizes, strict=True) if size in (reading.UNKNOWN, 0)]
        for id in lost:
            watch.settle(id)
            entry = self._flying.pop(id)
            if self.sender is not None:
                self._unsent.append(entry)
            else:
                self.summary.count(entry.id, "lost", _LOST)
                self.ledger.mark_written(entry.id, entry.digest)
                self.progress.advance(failed=1)
        if self.sender is not None:
            await self._forget(lost)

    async def _forget(self, ids: list[str]) -> None:
        await submission.cancel(self.link.connection, ids)
        await submission.purge(self.link.connection, ids)

    async def _look(self, is_quiet: bool) -> None:
        self._looked_at = time.monotonic()
        status = (await fleet.snapshot(self.link.connection)).status
        self._window = max(_MIN_WINDOW, _JOBS_PER_SLOT * sum(worker.slots for worker in status.workers))
        if not is_quiet:
            return
        # Deadlines and leases pass with no worker alive too.
        await submission.sweep(self.link.connection)
        if self.local is not None and all(worker.state == "starting" for worker in status.workers):
            self.progress.waiting("the worker is starting")
        else:
            self.progress.waiting(status.obstacle or (self.sender.obstacle if self.sender else None))
