"""The one way to submit jobs and wait for them, which clients, streams, episodes, bulk runs and the gateway share.

Pending jobs are followed while they have a listener, which is an `async with` block. It hears of their endings on a
Redis stream, and asks after them whenever it may have missed one. Each job is kept until its result is in, so that
what Redis loses can be submitted again. Jobs outlive their listeners, unless the block is that of `cancelling`.

While unread results exceed their budget, workers claim only the jobs that a listener asks for. Such a request lapses
after three seconds, so a dead reader asks for nothing, and nobody has to judge whether a result will ever be read.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Self

from rollq.client.ordering import longest_first
from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.episodes import made_by
from rollq_schemas.errors import JobConflict, QueueFull, UnknownJob, WaitTimeout
from rollq_schemas.jobs import new_id
from rollq_schemas.queue import BATCH_JOBS, Queue, RedisFull
from rollq_schemas.queue.inbox import Notice, purged_result
from rollq_schemas.queue.readers import Reader
from rollq_schemas.results import Result
from rollq_schemas.runtime.tasks import Supervisor, wait_for_event
from rollq_schemas.text import describe, listing

log = logging.getLogger("rollq")

# A turn of the loop waits this long for news, and less while jobs wait for room or downloads for another try.
_TICK_SECONDS, _RETRY_SECONDS = 1.0, 0.25
# An audit asks after this many of the oldest and of the newest jobs. Thousands of agents may each wait for a turn, so
# all batches of a client together audit no more often than the second figure.
_AUDITED_JOBS, _AUDITS_A_SECOND = 16, 50
# Asking for jobs past the budget takes at most a fifth of a reader's time.
_REST_PER_DEMAND = 4
# An interrupted caller waits no longer than this for Redis. The cancellation then goes on in the background.
_CANCEL_SECONDS = 3.0
# A wait looks for progress this many times within its `stall_timeout`.
_PROGRESS_LOOKS = 10
_FULL = "the backlog is at the queue's max_queued or backlog_budget"

_cancellations = Supervisor(lambda error: log.warning("cannot cancel a job: %s", describe(error)))


class PendingJobs:
    """It hands each result over once, and then forgets that job. A `Batch` keeps the results too.

    Jobs with a `reader` are private to it: they end when its lease lapses, and run again if it was only out of reach.

    A caller that adds jobs as it goes calls `send` and `next` in turn, and `mark_read` once results are safe.
    The ids of a `JobConflict` or an `UnknownJob` are no longer pending, and the caller may go on with the rest.

    A wait raises `WaitTimeout` once no result has come and no worker has run a job for `stall_timeout` seconds.
    """

    def __init__(self, queue: Queue, jobs: list[EncodedJob], reader: Reader | None, stall_timeout: float) -> None:
        self.pending: dict[str, EncodedJob | None] = {item.job.id: item for item in jobs}
        """The jobs whose results are not in yet. One that was only attached is None."""
        self.unsent = {item.job.id: item for item in jobs}
        self.known: dict[str, None] = {}
        """The ids that the queue knew when they were last submitted."""
        self.blocked_reason: str | None = None
        """Why the unsent jobs found no room."""
        self.keeps_progress = True
        """Whether the jobs that `cancelling` ends keep their checkpoints, from which a retry goes on."""
        self.passes_maxmemory = False
        """Whether a full Redis takes its jobs, as it must take the turns by which open episodes come to an end."""
        self._queue, self._reader, self._stall_timeout, self._waiter = queue, reader, stall_timeout, ""
        self._listeners, self._is_woken = 0, False
        # A pending job is unchecked until Redis was asked about it, and ended until its result is ordered from the
        # inbox. It is missing if Redis lacks the job or its result.
        self._unchecked: list[str] = []
        self._ended: dict[str, Notice] = {}
        self._missing: list[str] = []
        self._missed_once: set[str] = set()
        self._news = asyncio.Event()
        self._inbox = queue.results.inbox(self._news)
        self._interruptions = 0
        self._audited_at = self._quiet_since = self._next_demand = self._looked_at = self._ran_at = 0.0

    async def __aenter__(self) -> Self:
        self._listeners += 1
        if self._listeners == 1:
            self._queue.results.waits += 1
            self._unchecked, self._interruptions = self._accepted(self.pending), self._queue.interruptions
            self._audited_at = self._quiet_since = time.monotonic()
            for id in self.pending:
                self._queue.results.endings.subscribe(id, self._note_ending)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listeners -= 1
        if self._listeners:
            return
        self._queue.results.waits -= 1
        self._ended = {}
        for id in self.pending:
            self._queue.results.endings.unsubscribe(id, self._note_ending)

    @property
    def moved_at(self) -> float:
        """When the last result, or the last piece of one, came in."""
        return max(self._quiet_since, self._inbox.moved_at)

    @contextlib.asynccontextmanager
    async def cancelling(self, *, purge: bool = False) -> AsyncIterator[Self]:
        """Listen, and on leaving cancel the pending jobs that have no other such listener, in any process.

        The jobs must be submitted inside the block. `purge` also forgets those that it cancels.
        """
        self._waiter = new_id()[:12]
        async with self:
            try:
                yield self
            except QueueFull as error:
                self.discard(error.ids)
                raise
            finally:
                if ids := list(self.pending):
                    self.discard(ids)
                    leaving = self._queue.jobs.stop_waiting(
                        ids, self._waiter, keeps_progress=self.keeps_progress, purge=purge
                    )
                    await asyncio.wait([_cancellations.spawn(leaving)], timeout=_CANCEL_SECONDS)

    def add(self, jobs: Iterable[EncodedJob]) -> None:
        """Follow jobs that have yet to be submitted."""
        for item in jobs:
            self._follow(item.job.id, item)
            self._inbox.discard(item.job.id)
            self.known.pop(item.job.id, None)
            self.unsent[item.job.id] = item

    def attach(self, ids: Iterable[str]) -> None:
        """Follow jobs that the queue has accepted before."""
        for id in ids:
            self._follow(id, self.unsent.pop(id, None) or self.pending.get(id))
            if self._listeners:
                self._unchecked.append(id)

    def discard(self, ids: Iterable[str]) -> None:
        """Stop following these jobs. They go on in the queue."""
        for id in ids:
            if self._listeners and id in self.pending:
                self._queue.results.endings.unsubscribe(id, self._note_ending)
            self.pending.pop(id, None)
            self.unsent.pop(id, None)
            self._ended.pop(id, None)
            self._missed_once.discard(id)
            self._inbox.discard(id)

    async def cancel(self, ids: list[str]) -> None:
        """End those of these jobs that are unfinished, and give up the results of all."""
        await self._queue.jobs.cancel(ids)
        await self.mark_read(ids)
        self.discard(ids)

    async def run_again(self, jobs: list[EncodedJob]) -> None:
        """Remove whatever the queue has under these jobs' ids, and submit the jobs anew."""
        ids = [item.job.id for item in jobs]
        self._missed_once.difference_update(ids)
        self.add(jobs)
        await self._queue.jobs.cancel(ids)
        await self._queue.jobs.purge(ids)

    async def mark_read(self, ids: Iterable[str]) -> None:
        await self._queue.results.mark_read(ids, self._reader)

    async def submit(self, timeout: float | None, began: float | None = None, *, retry: bool = False) -> None:
        """Submit all jobs. Raises `QueueFull` if some have found no room `timeout` seconds after the wait `began`."""
        began, pause = began or time.monotonic(), 0.01
        await self._put_longest_first()
        while not await self.send(retry=retry):
            if timeout is not None and time.monotonic() - began >= timeout:
                raise QueueFull(
                    f"{_FULL}, and {len(self.unsent):,} jobs found no room within "
                    f"{timeout:g} s; submit them later, or raise it with configure{await self._queue.explanation()}",
                    list(self.unsent),
                )
            await self._queue.still_waiting("room in the queue", began)
            await asyncio.sleep(pause := min(pause * 2, _RETRY_SECONDS))

    async def send(self, *, retry: bool = False) -> bool:
        """Submit jobs until the queue is full, and return whether all are in. A full Redis raises `QueueFull`.

        With `retry`, a job that the queue already knows runs again unless it is done.
        """
        conflicts: list[str] = []
        # Walking a dict from its start grows slower with every key that is deleted there, so a copy is walked.
        rest, sent, self.blocked_reason = list(self.unsent.values()), 0, None
        try:
            while sent < len(rest) and self.blocked_reason is None:
                sent += await self._send_page(rest[sent : sent + BATCH_JOBS], conflicts, retry)
        except RedisFull as error:
            self.blocked_reason = f"{error}; collect or purge results, or raise it"
            if not conflicts:
                message = f"{error}, so {len(self.unsent):,} jobs were not accepted; read or purge results, or raise it"
                raise QueueFull(message, list(self.unsent)) from error
        if conflicts:
            others = f"{len(self.unsent):,} jobs found no room" if self.unsent else "any other jobs were accepted"
            message = f"the queue has other content under the id {listing(conflicts)}; use new ids ({others})"
            raise JobConflict(message, conflicts)
        return not self.unsent

    async def next(self, waiting_for: str | None) -> list[Result]:
        """Some results, or none after about a second. A long wait is logged under the name `waiting_for`, if any."""
        if self._missing:
            return await self._recover()
        await self._check()
        if self.pending and not (self._ended or self._missing or self._inbox.has_arrivals or self._is_woken):
            self._news.clear()
            await wait_for_event(self._news, await self._demand())
        self._is_woken = False
        if results := await self._fetch():
            await self._queue.control.check_versions(weights[:2] for result in results for weights in made_by(result))
            results = await self._with_whole_prompts(results)
            self.discard(result.id for result in results)
            self._quiet_since = time.monotonic()
        else:
            await self._check_progress()
            if waiting_for is not None:
                await self._queue.still_waiting(waiting_for, self.moved_at)
        return results

    def wake(self) -> None:
        """End the present or the next wait of `next`."""
        self._is_woken = True
        self._news.set()

    async def _put_longest_first(self) -> None:
        await self._queue.ready()
        if self.unsent and all(item.job.max_staleness is None for item in self.unsent.values()):
            self.unsent = {item.job.id: item for item in await longest_first(self._queue, list(self.unsent.values()))}
            # Jobs past the budget are asked for in the order of `pending`.
            self.pending = {**self.unsent, **self.pending}

    async def _check_progress(self) -> None:
        """Tokens would be no measure, since some jobs store none. A worker restarts an engine that has stalled."""
        now, limit = time.monotonic(), self._stall_timeout
        if now - max(self._looked_at, self.moved_at) < limit / _PROGRESS_LOOKS:
            return
        self._looked_at, jobs = now, await self._queue.jobs.statuses(self.pending)
        moving = {worker.id for worker in (await self._queue.control.snapshot()).status.workers if not worker.frozen}
        if any(job.state != "queued" and (job.state != "running" or job.worker in moving) for job in jobs):
            self._ran_at = now
        elif self.pending and now - max(self._ran_at, self.moved_at) >= limit:
            why = await self._queue.explanation()
            raise WaitTimeout(f"there has been no progress for {limit:g} s{why}", list(self.pending))

    async def _send_page(self, page: list[EncodedJob], conflicts: list[str], retry: bool) -> int:
        # The ending of a new job cannot be missed if the listener runs first, so nobody has to ask for it.
        if self._listeners:
            await self._listen()
        # A full backlog that cannot move lets in a few jobs of a listener that has none in the queue.
        is_shut_out = bool(self._listeners) and len(self.unsent) == len(self.pending)
        submit = partial(self._queue.jobs.submit, page, self._reader, awaited=is_shut_out, waiter=self._waiter)
        try:
            outcomes = await submit()
        except RedisFull:
            if not self.passes_maxmemory:
                raise
            outcomes = await submit(past_the_limit=True)
        known = []
        for item, outcome in zip(page, outcomes, strict=False):
            if outcome == "new":
                del self.unsent[item.job.id]
            elif outcome == "known":
                known.append(item.job.id)
            elif outcome == "conflict":
                conflicts.append(item.job.id)
                self.discard([item.job.id])
            else:
                self.blocked_reason = f"{_FULL}; wait, or raise it with `rollq configure`"
        if retry:
            await self._queue.jobs.retry(known, self._waiter)
        self.known.update(dict.fromkeys(known))
        self.attach(known)
        return len(outcomes)

    def _follow(self, id: str, job: EncodedJob | None) -> None:
        if self._listeners and id not in self.pending:
            self._queue.results.endings.subscribe(id, self._note_ending)
        self.pending[id] = job

    def _accepted(self, ids: Iterable[str]) -> list[str]:
        return [id for id in dict.fromkeys(ids) if id in self.pending and id not in self.unsent]

    def _note_ending(self, notice: Notice) -> None:
        self._ended[notice.id] = notice
        self._news.set()

    async def _listen(self) -> None:
        if await self._queue.results.endings.start():
            self._unchecked = self._accepted(self.pending)

    async def _check(self) -> None:
        """Ask after the jobs whose ending may have been missed."""
        await self._listen()
        if self._interruptions != self._queue.interruptions:
            self._interruptions, self._unchecked = self._queue.interruptions, list(self.pending)
        elif time.monotonic() - self._audited_at > max(2 * _TICK_SECONDS, self._queue.results.waits / _AUDITS_A_SECOND):
            # Redis can lose jobs with no break in the connection. If it has, the oldest or the newest will show it.
            self._audited_at, newest = time.monotonic(), (id for id in reversed(self.pending) if id not in self.unsent)
            sample = [*itertools.islice(self.pending, _AUDITED_JOBS), *itertools.islice(newest, _AUDITED_JOBS)]
            if await self._inspect(sample):
                self._unchecked = list(self.pending)
        self._missing += await self._inspect(self._unchecked)
        self._unchecked = []

    async def _inspect(self, ids: list[str]) -> list[str]:
        """Note which of these jobs have ended, and return those that Redis does not have."""
        asked = self._accepted(id for id in ids if id not in self._inbox)
        ended, unknown, purged = await self._queue.results.inspect(asked)
        self._ended.update((notice.id, notice) for notice in ended)
        return unknown + purged

    async def _demand(self) -> float:
        """Keep other readers' unread results from stopping these jobs. Returns how long to wait for news."""
        pause = _RETRY_SECONDS if self.unsent or self._inbox else _TICK_SECONDS
        if self._inbox.is_receiving or not await self._queue.results.is_over_budget():
            return pause
        if (began := time.monotonic()) < self._next_demand:
            return min(pause, self._next_demand - began)
        await self._queue.results.demand(id for id in self.pending if id not in self.unsent)
        self._next_demand = time.monotonic() + _REST_PER_DEMAND * (time.monotonic() - began)
        return pause

    async def _fetch(self) -> list[Result]:
        page = list(itertools.islice(self._ended.values(), BATCH_JOBS))
        # The id of an unsent job may still belong to another job, whose ending is not the one that is awaited.
        for id in self.unsent.keys() & [notice.id for notice in page]:
            del self._ended[id]
        for notice in await self._inbox.order(notice for notice in page if notice.id in self._ended):
            # A retried job may have ended again during the fetch, and that newer notice must stay.
            if self._ended.get(notice.id) is notice:
                del self._ended[notice.id]
        results, gone = self._inbox.take()
        self._missing += gone
        await self._rerun_private([one.id for one in results if one.error and one.error.code == "abandoned"])
        return [result for result in results if result.id not in self.unsent]

    async def _with_whole_prompts(self, results: list[Result]) -> list[Result]:
        """A turn may be stored without the tokens of the turns before it. Whoever has submitted it has those."""
        attached = [result for result in results if self.pending.get(result.id) is None]
        whole = {result.id: result for result in await self._queue.conversations.with_whole_prompts(attached)}
        return [whole.get(result.id, result) for result in results]

    async def _recover(self) -> list[Result]:
        """Submit the missing jobs again, or say what has become of them."""
        ended, lost, purged = await self._queue.results.inspect(self._accepted(self._missing))
        self._missing = lost + purged
        # A job may have been retried and have ended again since its result was missed, so it gets a second look.
        dropped = [notice.id for notice in ended if notice.size == 0 or notice.id in self._missed_once]
        self._missed_once.update(notice.id for notice in ended)
        self._ended.update((notice.id, notice) for notice in ended)
        await self._rerun_private(dropped)
        if dropped := self._accepted(dropped):
            self.discard(dropped)
            raise UnknownJob(
                f"the results of {listing(dropped)} were read before, and dropped to stay within the queue's "
                "result_budget, or Redis has evicted them; raise it with configure, or submit the jobs under new ids",
                dropped,
            )
        if unknown := [id for id in lost + purged if self.pending[id] is None]:
            self.discard(unknown)
            raise UnknownJob(
                f"the queue {self._queue.name!r} has no job {listing(unknown)}: it was never submitted there, "
                "was purged, was read and is past its retention or max_retained, or Redis has lost it; submit it again",
                unknown,
            )
        if lost:
            log.warning("Redis has lost %d jobs (%s); submitting them again", len(lost), listing(lost, 3))
            self.add(self._jobs(lost))
        self._missing, results = [], list(map(purged_result, self._jobs(purged)))
        self.discard(purged)
        return results

    async def _rerun_private(self, ids: list[str]) -> None:
        """The queue gives up private jobs and their results if it takes their reader for dead."""
        if self._reader is not None and (jobs := self._jobs(ids)):
            log.warning("the queue has given up %d jobs or their results; submitting them again", len(jobs))
            await self.run_again(jobs)

    def _jobs(self, ids: list[str]) -> list[EncodedJob]:
        return [item for id in ids if (item := self.pending.get(id))]
