"""Jobs that were submitted together, and waiting for their results."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence

from rollq.client.ordering import longest_first
from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import InvalidJob, WaitTimeout
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.queue.inbox import UnreadableStore
from rollq_schemas.queue.readers import Reader
from rollq_schemas.queue.results import ARRIVING_SECONDS
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.results import Result
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

_TURN_SECONDS = 0.02
# However short its timeout, a wait has this long to ask which of its jobs have ended.
_LOOK_SECONDS, _LOOK_SECONDS_PER_JOB = 1.0, 0.001


async def encode_all(jobs: Iterable[Job]) -> list[EncodedJob]:
    """Raises one `InvalidJob` that names every bad job."""
    encoded, problems, digests = [], [], dict[str, str]()
    turn_began = time.monotonic()
    for job in jobs:
        try:
            encoded.append(item := encode_job(job))
        except InvalidJob as error:
            problems.append(str(error))
        else:
            if digests.setdefault(item.job.id, item.digest) != item.digest:
                problems.append(f"job {item.job.id!r}: two different jobs have this id")
        if time.monotonic() - turn_began > _TURN_SECONDS:
            await asyncio.sleep(0)
            turn_began = time.monotonic()
    if problems:
        raise InvalidJob(f"nothing was submitted: {listing(problems, 5, '; ')}")
    return encoded


class Batch:
    """Iterate over it for results as they finish, or await `results` for all of them in order."""

    def __init__(self, link: Queue, ids: Sequence[str], jobs: Iterable[EncodedJob] = ()) -> None:
        self.ids = list(ids)
        """The ids in the order given. `Client.attach(ids)` makes the same batch in another process."""
        self.already_there: list[str] = []
        """The ids that the queue knew with the same content. Their results are those of that earlier job."""
        self._queue = link  # The argument keeps the name that it was released with.
        self._jobs = {item.job.id: item for item in jobs}
        self._is_submitted = not self._jobs
        self._results: dict[str, Result] = {}
        self._reader: Reader | None = None
        self._as_stored = False

    def __len__(self) -> int:
        return len(self.ids)

    async def __aiter__(self) -> AsyncIterator[Result]:
        for result in list(self._results.values()):
            yield result
        with await self._tracker() as tracker:
            while tracker:
                # These count as read already, so those that a `break` skips must stay in the batch.
                for result in await self._next(tracker):
                    self._results.pop(result.id, None)
                    yield result

    async def results(self, timeout: float | None = None) -> list[Result]:
        """The results in the order of `ids`. A job that failed has one too, with its `status` and `error`."""
        tracker = None
        try:
            async with asyncio.timeout(None if timeout is None else max(timeout, 0.05)) as limit:
                deadline = limit.when() if self._is_submitted else None
                _extend(limit, deadline, time.monotonic() + _LOOK_SECONDS + _LOOK_SECONDS_PER_JOB * len(self.ids))
                with await self._tracker() as tracker:
                    # Even a timeout of 0 gets the results that are there, however large, as long as they keep coming.
                    there = set() if deadline is None else await tracker.ended_already()
                    while there:
                        _extend(limit, deadline, tracker.moved_at + ARRIVING_SECONDS)
                        there.difference_update(result.id for result in await self._next(tracker))
                    _extend(limit, deadline, 0)
                    while tracker:
                        await self._next(tracker)
        except TimeoutError:
            if unfinished := [id for id in dict.fromkeys(self.ids) if id not in self._results]:
                unsent = f" ({len(tracker.unsent):,} not yet accepted)" if tracker and tracker.unsent else ""
                raise WaitTimeout(
                    f"{len(unfinished):,} of {len(self.ids):,} jobs had not ended after {timeout:g} s{unsent}: "
                    f"{listing(unfinished)}{await self._queue.explanation()}",
                    unfinished,
                    [self._results[id] for id in self.ids if id in self._results],
                ) from None
        return [self._results[id] for id in self.ids]

    async def _tracker(self) -> Tracker:
        """Each wait has a tracker of its own, so that several tasks can wait for one batch."""
        tracker = Tracker(await self._queue.ready(), self._reader, as_stored=self._as_stored)
        jobs = list(self._jobs.values())
        keeps_order = self._is_submitted or any(item.job.max_staleness is not None for item in jobs)
        tracker.add(jobs if keeps_order else await longest_first(self._queue, jobs))
        if self._is_submitted:
            tracker.attach(id for id in self.ids if id not in self._results)
        return tracker

    async def _next(self, tracker: Tracker) -> list[Result]:
        results = await tracker.next(f"{len(tracker):,} jobs")
        _warn_of_failures(results)
        for result in results:
            self._jobs.pop(result.id, None)
            self._results[result.id] = result
        await tracker.mark_read(result.id for result in results)
        return results


async def run_privately(
    queue: Queue, jobs: Iterable[Job], timeout: float | None, *, as_stored: bool = False
) -> list[Result]:
    """Run jobs whose ids nobody else knows. If this is interrupted or its process dies, they are cancelled."""
    encoded = await encode_all(jobs)
    batch, readers = Batch(queue, [item.job.id for item in encoded], encoded), queue.results.readers
    batch._reader = reader = readers.new()
    batch._as_stored = as_stored
    try:
        # Results are read while the rest is submitted, so neither limit of the queue can block it.
        return await batch.results(timeout)
    except (WaitTimeout, UnreadableStore) as error:
        # The error names the jobs, so the caller can come back for them.
        if isinstance(error, UnreadableStore):
            error.ids = batch.ids
        readers.disown(reader)
        await readers.flush()
        raise
    except BaseException:
        await readers.abandon(reader)
        raise


async def submit_batch(
    queue: Queue, encoded: list[EncodedJob], timeout: float | None, *, awaited: bool = False
) -> Batch:
    """With `awaited`, the caller will wait for the results at once, so a backlog that is stuck lets the jobs in."""
    batch = Batch(queue, [item.job.id for item in encoded], encoded)
    tracker = await batch._tracker()
    with tracker if awaited else contextlib.nullcontext():
        await tracker.submit(timeout)
    batch.already_there, batch._is_submitted = list(tracker.already_there), True
    return batch


def _extend(limit: asyncio.Timeout, deadline: float | None, until: float) -> None:
    """Set the limit to the later of the two. `deadline` is on the event loop's clock, and `until` is not."""
    if deadline is not None:
        limit.reschedule(max(deadline, asyncio.get_running_loop().time() + until - time.monotonic()))


def _warn_of_failures(results: list[Result]) -> None:
    failed = [result for result in results if result.status == "failed" and result.error]
    if failed:
        causes = Counter(f"{result.error.code}: {result.error.message}" for result in failed if result.error)
        ids = listing((result.id for result in failed), 5)
        log.warning("%d jobs failed (%s): %s", len(failed), ids, listing(causes, 3, "; "))
