"""The one loop that submits jobs, waits for them, fetches their results and recovers what Redis has lost.

Batches, streams, bulk files and the gateway all use it. It lives here because the worker's arq task does too.
"""

# SEAM: Tracker -> rollq.client.batch.Batch
import asyncio
import itertools
import logging
import time
from collections.abc import Iterable
from typing import Self

from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.episodes import made_by
from rollq_schemas.errors import JobConflict, QueueFull, UnknownJob
from rollq_schemas.queue import Queue, RedisFull
from rollq_schemas.queue.inbox import purged_result
from rollq_schemas.queue.listening import Notice
from rollq_schemas.queue.readers import Reader
from rollq_schemas.queue.scripts import BATCH_JOBS
from rollq_schemas.results import Result
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

_TICK_SECONDS = 1.0
_RETRY_SECONDS = 0.25
_AUDITED_JOBS = 16
# Thousands of agents may each wait for a turn. Together they ask after their jobs no more often than this.
_AUDITS_A_SECOND = 50
# Asking for jobs past the budget takes at most a fifth of a reader's time.
_REST_PER_DEMAND = 4
_FULL = "the backlog is at the queue's max_queued or backlog_budget"


class Tracker:
    """Follows jobs until their results are in. To wait for them, call `next` inside `with tracker:`.

    The caller calls `mark_read` once results are somewhere safe. With a `reader`, the jobs are private to it. With
    `retries_known`, a job that the queue knows is run again unless it is done. A full Redis raises `QueueFull`, unless
    `waits_for_memory`. Downloads end with the `with` block, unless it is `resumed` later. The result of a turn gets its
    whole prompt back, unless the caller takes it `as_stored`.
    The ids of a `JobConflict` or an `UnknownJob` are no longer tracked, and the caller may go on with the rest.
    """

    def __init__(
        self,
        queue: Queue,
        reader: Reader | None = None,
        *,
        retries_known: bool = False,
        waits_for_memory: bool = False,
        resumed: bool = False,
        as_stored: bool = False,
    ) -> None:
        self.reader = reader
        self.unsent: dict[str, EncodedJob] = {}
        self.already_there: dict[str, None] = {}
        """The ids that the queue knew when they were last submitted."""
        self.obstacle: str | None = None
        """Why the unsent jobs found no room."""
        self._queue, self._endings = queue, queue.results.endings
        self._retries_known, self._waits_for_memory, self._resumed = retries_known, waits_for_memory, resumed
        self._as_stored = as_stored
        # A job is kept until its result is in, in case Redis loses it. One that was only attached is None.
        self._jobs: dict[str, EncodedJob | None] = {}
        self._is_waiting = False
        self._unchecked: list[str] = []
        self._ended: dict[str, Notice] = {}
        self._missing: list[str] = []
        self._missed_once: set[str] = set()
        self._given_up: list[str] = []
        self._news = asyncio.Event()
        self._inbox = queue.results.inbox(self._news)
        self._interruptions = 0
        self._audited_at = self._quiet_since = self._next_demand = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    def __enter__(self) -> Self:
        self._is_waiting, self._unchecked = True, self._accepted()
        self._queue.results.waits += 1
        self._interruptions = self._queue.interruptions
        self._audited_at = self._quiet_since = time.monotonic()
        for id in self._jobs:
            self._endings.subscribe(id, self._note_ending)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_waiting, self._ended = False, {}
        self._queue.results.waits -= 1
        if not self._resumed:
            self._inbox.clear()
        for id in self._jobs:
            self._endings.unsubscribe(id, self._note_ending)

    @property
    def moved_at(self) -> float:
        """When the last result, or the last piece of one, came in."""
        return max(self._quiet_since, self._inbox.moved_at)

    def add(self, jobs: Iterable[EncodedJob]) -> None:
        """Track jobs that have yet to be submitted."""
        for item in jobs:
            self._track(item.job.id, item)
            self._inbox.discard(item.job.id)
            self.unsent[item.job.id] = item

    def attach(self, ids: Iterable[str]) -> None:
        """Track jobs that the queue has accepted before."""
        for id in ids:
            self._track(id, self.unsent.pop(id, None) or self._jobs.get(id))
            if self._is_waiting:
                self._unchecked.append(id)

    def discard(self, ids: Iterable[str]) -> None:
        """Stop tracking these jobs. They go on in the queue."""
        for id in ids:
            if self._is_waiting and id in self._jobs:
                self._endings.unsubscribe(id, self._note_ending)
            self._jobs.pop(id, None)
            self.unsent.pop(id, None)
            self._ended.pop(id, None)
            self._missed_once.discard(id)
            self._inbox.discard(id)

    async def next(self, waiting_for: str | None) -> list[Result]:
        """One turn of the loop. It returns some results, or none after about a second.

        A long wait is logged under the name `waiting_for`. Give None to show signs of life in another way.
        """
        if purged := await self._recover():
            return purged
        await self.send()
        await self._check()
        if self._jobs and not (self._ended or self._missing or self._given_up or self._inbox.has_arrivals):
            self._news.clear()
            await wait_for_event(self._news, await self._demand())
        if results := await self._fetch():
            self._quiet_since = time.monotonic()
        elif waiting_for is not None:
            await self._queue.still_waiting(waiting_for, self.moved_at)
        return results

    async def ended_already(self) -> set[str]:
        await self._check()
        if not self._ended:
            await self._demand()
        self._quiet_since = time.monotonic()
        return set(self._ended)

    async def mark_read(self, ids: Iterable[str]) -> None:
        await self._queue.results.mark_read(ids, self.reader)

    async def submit(self, timeout: float | None, began: float | None = None) -> None:
        """Submit all jobs. Raises `QueueFull` if some have found no room `timeout` seconds after the wait `began`."""
        began, pause = began or time.monotonic(), 0.01
        while not await self.send():
            if timeout is not None and time.monotonic() - began >= timeout:
                raise QueueFull(
                    f"{_FULL}, and {len(self.unsent):,} jobs found no room within "
                    f"{timeout:g} s; submit them later, or raise it with configure{await self._queue.explanation()}",
                    list(self.unsent),
                )
            await self._queue.still_waiting("room in the queue", began)
            await asyncio.sleep(pause := min(pause * 2, _RETRY_SECONDS))

    async def send(self) -> bool:
        """Submit jobs until the queue is full. Returns whether all are in."""
        conflicts: list[str] = []
        self.obstacle = None
        # Walking a dict from its start grows slower with every key that is deleted there, so a copy is walked.
        rest, sent = list(self.unsent.values()), 0
        while sent < len(rest) and self.obstacle is None:
            sent += await self._send_page(rest[sent : sent + BATCH_JOBS], conflicts)
        if conflicts:
            others = f"{len(self.unsent):,} jobs found no room" if self.unsent else "any other jobs were accepted"
            message = f"the queue has other content under the id {listing(conflicts)}; use new ids ({others})"
            raise JobConflict(message, conflicts)
        return not self.unsent

    async def _send_page(self, page: list[EncodedJob], conflicts: list[str]) -> int:
        # The ending of a new job cannot be missed if the listener runs first, so nobody has to ask for it.
        if self._is_waiting:
            await self._listen()
        try:
            outcomes = await self._queue.jobs.submit(
                page, self.reader, awaited=self._is_waiting and len(self.unsent) == len(self._jobs)
            )
        except RedisFull as error:
            if not self._waits_for_memory:
                message = f"{error}, so {len(self.unsent):,} jobs were not accepted; read or purge results, or raise it"
                raise QueueFull(message, list(self.unsent)) from error
            self.obstacle = f"{error}; collect or purge results, or raise it"
            return 0
        known = []
        for item, outcome in zip(page, outcomes, strict=False):
            id = item.job.id
            if outcome == "new":
                del self.unsent[id]
                self.already_there.pop(id, None)
            elif outcome == "known":
                known.append(id)
            elif outcome == "conflict":
                conflicts.append(id)
                self.discard([id])
            else:
                self.obstacle = f"{_FULL}; wait, or raise it with `rollq configure`"
        if self._retries_known:
            await self._queue.jobs.retry(known)
        self.already_there.update(dict.fromkeys(known))
        self.attach(known)
        return len(outcomes)

    def _track(self, id: str, job: EncodedJob | None) -> None:
        if self._is_waiting and id not in self._jobs:
            self._endings.subscribe(id, self._note_ending)
        self._jobs[id] = job

    def _accepted(self, ids: Iterable[str] | None = None) -> list[str]:
        return [id for id in (self._jobs if ids is None else ids) if id in self._jobs and id not in self.unsent]

    def _note_ending(self, notice: Notice) -> None:
        self._ended[notice.id] = notice
        self._news.set()

    async def _listen(self) -> None:
        if await self._endings.start():
            self._unchecked = self._accepted()

    async def _check(self) -> None:
        """Ask after the jobs whose ending the listener may not bring."""
        await self._listen()
        if self._interruptions != self._queue.interruptions:
            self._interruptions, self._unchecked = self._queue.interruptions, self._accepted()
        elif time.monotonic() - self._audited_at > max(2 * _TICK_SECONDS, self._queue.results.waits / _AUDITS_A_SECOND):
            # Redis can lose jobs with no break in the connection. If it has, the oldest or the newest will show it.
            self._audited_at, accepted = time.monotonic(), (id for id in reversed(self._jobs) if id not in self.unsent)
            sample = [*itertools.islice(self._jobs, _AUDITED_JOBS), *itertools.islice(accepted, _AUDITED_JOBS)]
            if await self._inspect(sample):
                self._unchecked = self._accepted()
        # Another task may attach more jobs meanwhile.
        asked, count = self._unchecked, len(self._unchecked)
        missing = await self._inspect(asked)
        self._missing += missing
        del asked[:count]

    async def _inspect(self, ids: list[str]) -> list[str]:
        asked = (id for id in dict.fromkeys(ids) if id not in self._inbox)
        ended, unknown, purged = await self._queue.results.inspect(self._accepted(asked))
        self._ended.update((notice.id, notice) for notice in ended)
        return unknown + purged

    async def _demand(self) -> float:
        """Keep other readers' unread results from stopping these jobs. Returns how long to wait for news."""
        pause = _RETRY_SECONDS if self.unsent or self._inbox else _TICK_SECONDS
        if self._inbox.is_receiving or not await self._queue.results.is_over_budget():
            return pause
        if (began := time.monotonic()) >= self._next_demand:
            await self._queue.results.demand(id for id in self._jobs if id not in self.unsent)
            self._next_demand = time.monotonic() + _REST_PER_DEMAND * (time.monotonic() - began)
            return pause
        return min(pause, self._next_demand - began)

    async def _fetch(self) -> list[Result]:
        page = list(itertools.islice(self._ended.values(), BATCH_JOBS))
        # The id of an unsent job may still belong to another job, whose ending is not the one that is awaited.
        for id in self.unsent.keys() & [notice.id for notice in page]:
            del self._ended[id]
        for notice in await self._inbox.order(notice for notice in page if notice.id in self._ended):
            # A retried job may have ended again during the fetch, and that newer notice must stay.
            if self._ended.get(notice.id) is notice:
                del self._ended[notice.id]
        arrived, gone = self._inbox.take()
        self._missing += gone
        results = []
        for result in arrived:
            if self._owns(result.id) and result.error and result.error.code == "abandoned":
                self._given_up.append(result.id)
            else:
                results.append(result)
        await self._queue.control.check_versions(weights[:2] for result in results for weights in made_by(result))
        if not self._as_stored:
            results = await self._queue.conversations.with_whole_prompts(results)
        self.discard(result.id for result in results)
        return results

    def _owns(self, id: str) -> bool:
        return self.reader is not None and self._jobs.get(id) is not None

    async def _recover(self) -> list[Result]:
        """Submit again the jobs that Redis has lost, and raise `UnknownJob` for those that cannot be.

        Returns results for the jobs that were cancelled and then purged.
        """
        if not (self._missing or self._given_up):
            return []
        ended, lost, purged = await self._queue.results.inspect(self._accepted(dict.fromkeys(self._missing)))
        self._missing = lost + purged
        # A job may have been retried and have ended again since its result was missed, so it gets a second look.
        dropped = [notice.id for notice in ended if notice.size == 0 or notice.id in self._missed_once]
        self._missed_once.update(notice.id for notice in ended)
        self._ended.update((notice.id, notice) for notice in ended)
        self._given_up += filter(self._owns, dropped)
        await self._run_again()
        if dropped := [id for id in dropped if not self._owns(id)]:
            self.discard(dropped)
            raise UnknownJob(
                f"the results of {listing(dropped)} were read before, and dropped to stay within the queue's "
                "result_budget, or Redis has evicted them; raise it with configure, or submit the jobs under new ids",
                dropped,
            )
        if unknown := [id for id in lost + purged if self._jobs[id] is None]:
            self.discard(unknown)
            raise UnknownJob(
                f"the queue {self._queue.name!r} has no job {listing(unknown)}: it was never submitted there, "
                "was purged, was read and is past its retention or max_retained, or Redis has lost it; submit it again",
                unknown,
            )
        if lost:
            log.warning("Redis has lost %d jobs (%s); submitting them again", len(lost), listing(lost, 3))
            self.add(filter(None, map(self._jobs.get, lost)))
        self._missing, results = [], list(map(purged_result, filter(None, map(self._jobs.get, purged))))
        self.discard(purged)
        return results

    async def _run_again(self) -> None:
        """The queue took this reader for dead, and has given up these private jobs."""
        if ids := self._accepted(dict.fromkeys(self._given_up)):
            log.warning("%d jobs were given up while their reader was out of reach; submitting them again", len(ids))
            await self._queue.jobs.purge(ids)
            self._missed_once.difference_update(ids)
            self.add(filter(None, map(self._jobs.get, ids)))
        self._given_up = []
