"""Getting a result for each of a ledger's unwritten rows, a window of jobs at a time."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rollq.bulk import START_OVER, FileError, openai_batch
from rollq.bulk.intake import list_submitted
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.output import Output
from rollq.bulk.progress import Progress
from rollq.bulk.rows import as_row
from rollq.bulk.submission import PAGE_ROWS, next_page, queued_job, read_submission
from rollq.bulk.summary import Summary
from rollq.bulk.weights import weights_of
from rollq.local.fleet import LocalFleet
from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import JobConflict, RollqError, UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.results import Failure, Result

_MIN_WINDOW = 1024
_JOBS_PER_SLOT = 3
# Rows with large columns, such as a task's tests, make the window narrower, so that memory stays bounded.
_WINDOW_BYTES = 256 * 1024 * 1024
_LOOK_SECONDS = 1.0
_LOST = Failure("lost", "Redis no longer holds its result: it was purged, read before and dropped, or lost")


def _is_lost(result: Result) -> bool:
    return result.error is not None and result.error.code in ("lost_result", "corrupt_result")


@dataclass
class BulkRun:
    queue: Queue
    ledger: Ledger
    output: Output
    summary: Summary
    progress: Progress
    model: str | None
    """The model that made the rows written so far. Rows of another one are refused."""
    priority: int = 0
    local: LocalFleet | None = None
    purge: bool = False
    """Whether to forget each job once it is written."""
    control: ControlRecord | None = None
    """As it was at the start. Results that an interrupted run has left count only if its weights made them."""
    is_pinned: bool = False
    """Whether the user has named the model, so that a row from later weights would be another model's."""
    _window: int = _MIN_WINDOW
    _bytes: int = 0
    _under_way: dict[str, Entry] = field(default_factory=dict)
    _left_over: set[str] = field(default_factory=set)

    async def collect(self, submitter: str) -> None:
        """Write the results of jobs that another process has submitted, and of those that it still adds."""
        while True:
            missing = self.ledger.count_unwritten()
            self.progress.total = self.summary.endings.total() + missing
            await self.run()
            if submitter != "working":
                break
            if not missing:
                self.progress.waiting("`rollq submit` is still adding jobs")
                await asyncio.sleep(0.5)
            # This is asked before each listing, so that the last listing comes after the last job.
            submitter = await self.queue.jobs.submitter(self.summary.tag)
            await list_submitted(self.queue, self.summary.tag, self.ledger)
        self.summary.is_partial = submitter == "stopped"
        if not self.summary.is_partial and (submitted := await read_submission(self.queue, self.summary.tag)):
            self.summary.missing = max(0, submitted.rows - self.summary.endings.total())

    async def run(self) -> None:
        """Entries that hold a job are submitted, and the others are in the queue already."""
        entries = self.ledger.unwritten()
        looked_at = moved_at = time.monotonic()
        # An interrupted run may have left jobs that were cancelled since, and those must run again.
        with Tracker(self.queue, retries_known=True, waits_for_memory=True) as tracker:
            while self._fill_window(entries, tracker):
                try:
                    results = await tracker.next(None)
                except (JobConflict, UnknownJob) as error:
                    await self._replace(error.ids, tracker)
                    continue
                if results := await self._without_outdated(results, tracker):
                    self._write(results)
                    release = self.queue.jobs.purge if self.purge else self.queue.results.mark_read
                    await release([result.id for result in results])
                    moved_at = time.monotonic()
                self._check_worker()
                if time.monotonic() - looked_at >= _LOOK_SECONDS:
                    looked_at = time.monotonic()
                    await self._look(tracker, is_quiet=looked_at - moved_at >= _LOOK_SECONDS)

    async def _without_outdated(self, results: list[Result], tracker: Tracker) -> list[Result]:
        """Runs a job again if the queue had it before this command, with a result that is lost or of other weights."""
        self._left_over.update(tracker.already_there)
        tracker.already_there.clear()
        outdated = [r.id for r in results if r.id in self._left_over and (self._is_of_others(r) or _is_lost(r))]
        self._left_over.difference_update(result.id for result in results)
        await self._replace(outdated, tracker)
        return [result for result in results if result.id not in outdated]

    def _is_of_others(self, result: Result) -> bool:
        weights = weights_of(result)
        return bool(weights and self.control and self.control.weights and not weights.are_served(self.control))

    def _check_worker(self) -> None:
        try:
            if self.local is not None:
                self.local.check()
        except RollqError as error:
            if self.purge:
                raise
            left = f"the jobs that are in the queue go on, and `rollq cancel --tag {self.summary.tag}` ends them"
            raise RollqError(f"{error}; {left}") from None

    def _fill_window(self, entries: Iterator[Entry], tracker: Tracker) -> bool:
        """Returns whether any job is under way."""
        tag = self.summary.tag
        while self._window - len(tracker) >= PAGE_ROWS and self._bytes < _WINDOW_BYTES and (page := next_page(entries)):
            for entry in page:
                self._under_way[id := entry.job or f"{tag}:{entry.id}"] = entry
                self._bytes += len(entry.payload)
                if entry.problem is not None:
                    self._write([openai_batch.refusal(id, entry.problem, tag)])
                elif entry.payload:
                    tracker.add([queued_job(entry, tag, self.priority)])
                else:
                    tracker.attach([id])
        return len(tracker) > 0

    async def _replace(self, ids: list[str], tracker: Tracker) -> None:
        """The queue has lost these jobs' results, or holds other jobs under their ids, from rows that were edited."""
        for id in ids:
            if not self._under_way[id].payload:
                self._count(self._under_way.pop(id), "lost", _LOST)
                self.progress.advance(failed=1)
        again = [id for id in ids if id in self._under_way]
        await self.queue.jobs.cancel(again)
        await self.queue.jobs.purge(again)
        tracker.add(queued_job(self._under_way[id], self.summary.tag, self.priority) for id in again)

    def _write(self, results: list[Result]) -> None:
        results = list(map(openai_batch.explained, results))
        for result in results:
            self.model = self.model or result.model
            if result.model not in (None, self.model):
                raise FileError(f"{self.output.name} is from {self.model}, not {result.model}; {START_OVER}")
            if self.is_pinned and self._is_of_others(result):
                raise RollqError(
                    f"the queue has moved on to {weights_of(result)}, which --model does not name; end these jobs "
                    f"with `rollq cancel --tag {self.summary.tag}`, and run the same command with another --queue"
                )
        entries = [self._under_way.pop(result.id) for result in results]
        self.output.write([as_row(result, e.id, e.digest) for result, e in zip(results, entries, strict=True)])
        for result, entry in zip(results, entries, strict=True):
            self._count(entry, result.status, result.error)
        tokens = sum(rollout.token_count for result in results for rollout in result.rollouts)
        self.summary.tokens += tokens
        self.progress.advance(len(results), tokens, sum(result.status != "done" for result in results))

    def _count(self, entry: Entry, status: str, error: Failure | None) -> None:
        self.summary.count(entry.id, status, error)
        self._bytes -= len(entry.payload)
        # Only `collect` goes through the ledger more than once, and its entries hold no jobs.
        if not entry.payload:
            self.ledger.mark_written(entry.id)

    async def _look(self, tracker: Tracker, is_quiet: bool) -> None:
        status = (await self.queue.control.snapshot()).status
        self._window = max(_MIN_WINDOW, _JOBS_PER_SLOT * sum(worker.slots for worker in status.workers))
        if is_quiet:
            # Sweeping is the workers' task, but deadlines must pass when no worker is alive too.
            await self.queue.jobs.sweep()
            self.progress.waiting(status.obstacle or tracker.obstacle)
