"""Jobs that were submitted together, and waiting for their results."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence

from rollq.link import Link
from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import InvalidJob, JobConflict, QueueFull, UnknownJob, WaitTimeout
from rollq_schemas.jobs import Job
from rollq_schemas.queue import reading, submission
from rollq_schemas.queue.connection import RedisFull
from rollq_schemas.queue.scripts import BATCH_JOBS, batches
from rollq_schemas.queue.watching import Watch
from rollq_schemas.results import Result
from rollq_schemas.text import listing

log = logging.getLogger("rollq")


def encode_all(jobs: Iterable[Job]) -> list[EncodedJob]:
    """Raises one `InvalidJob` that names every bad job."""
    encoded, problems = [], []
    for job in jobs:
        try:
            encoded.append(encode_job(job))
        except InvalidJob as error:
            problems.append(str(error))
    digests: dict[str, str] = {}
    for item in encoded:
        if digests.setdefault(item.job.id, item.digest) != item.digest:
            problems.append(f"job {item.job.id!r}: two different jobs have this id")
    if problems:
        raise InvalidJob(f"nothing was submitted: {listing(problems, 5, '; ')}")
    return encoded


class Batch:
    """Iterate over it for results as they finish, or await `results` for all of them in order."""

    def __init__(self, link: Link, ids: Sequence[str], jobs: Iterable[EncodedJob] = ()) -> None:
        self.ids = list(ids)
        """In the order given. `Client.attach(ids)` makes the same batch in another process."""
        self.already_there: list[str] = []
        """The ids that the queue knew with the same content. Their results are those of that earlier job."""
        self._link = link
        # Kept until their results are in, in case Redis loses them.
        self._jobs = {item.job.id: item for item in jobs}
        self._unsent = dict(self._jobs)
        self._results: dict[str, Result] = {}

    def __len__(self) -> int:
        return len(self.ids)

    async def __aiter__(self) -> AsyncIterator[Result]:
        for result in list(self._results.values()):
            yield result
        async with contextlib.aclosing(self._arrivals()) as arrivals:
            async for results in arrivals:
                # A page counts as read, so what a `break` leaves of it must stay here.
                self._results.update((result.id, result) for result in results)
                for result in results:
                    self._results.pop(result.id, None)
                    yield result

    async def results(self, timeout: float | None = None) -> list[Result]:
        """In the order of `ids`. A job that failed has a result too, with its `status` and `error`."""
        try:
            # Even a timeout of 0 finds the results that are there.
            async with asyncio.timeout(None if timeout is None else max(timeout, 0.05)):
                async with contextlib.aclosing(self._arrivals()) as arrivals:
                    async for results in arrivals:
                        self._results.update((result.id, result) for result in results)
        except TimeoutError:
            if unfinished := [id for id in dict.fromkeys(self.ids) if id not in self._results]:
                unsent = f" ({len(self._unsent):,} not yet accepted)" if self._unsent else ""
                raise WaitTimeout(
                    f"{len(unfinished):,} of {len(self.ids):,} jobs had not ended after {timeout:g} s{unsent}: "
                    f"{listing(unfinished)}{await self._link.explanation()}",
                    unfinished,
                    [self._results[id] for id in self.ids if id in self._results],
                ) from None
        return [self._results[id] for id in self.ids]

    async def _arrivals(self) -> AsyncGenerator[list[Result], None]:
        await self._link.ready()
        known = (id for id in self.ids if id not in self._results and id not in self._unsent)
        quiet_since = time.monotonic()
        with self._link.watcher.watch(known) as watch:
            while watch.pending or self._unsent:
                if self._unsent:
                    await self._send(watch)
                results, missing = await watch.next(as_read=True)
                if results:
                    _warn_of_failures(results)
                    for result in results:
                        self._jobs.pop(result.id, None)
                    yield results
                    quiet_since = time.monotonic()
                else:
                    await self._link.still_waiting(f"{len(watch.pending):,} jobs", quiet_since)
                if missing:
                    await self._recover([id for id in dict.fromkeys(missing) if id in watch.pending])

    async def _recover(self, ids: list[str]) -> None:
        sizes = await reading.inspect(self._link.connection, ids)
        lost = [id for id, size in zip(ids, sizes, strict=True) if size == reading.UNKNOWN]
        if dropped := [id for id, size in zip(ids, sizes, strict=True) if size == 0]:
            raise UnknownJob(
                f"the results of {listing(dropped)} were read before, and dropped to stay within the "
                "queue's result_budget; raise it with configure, or submit the jobs under new ids",
                dropped,
            )
        if unknown := [id for id in lost if id not in self._jobs]:
            raise UnknownJob(
                f"the queue {self._link.connection.keys.queue!r} has no job {listing(unknown)}: it was never "
                "submitted there, is past its retention, or Redis has lost it; submit it again",
                unknown,
            )
        if lost:
            log.warning("Redis has lost %d jobs (%s); submitting them again", len(lost), listing(lost, 3))
            self._unsent.update((id, self._jobs[id]) for id in lost)

    async def _send(self, watch: Watch | None = None) -> None:
        """Submit until the queue is full."""
        conflicts: list[str] = []
        full = False
        unsent = iter(list(self._unsent.values()))
        while not full and (page := list(itertools.islice(unsent, BATCH_JOBS))):
            for batch in batches(page, lambda item: len(item.payload)):
                if watch is not None:
                    await watch.expect(item.job.id for item in batch)
                outcomes = await self._submit(batch)
                for item, outcome in zip(batch, outcomes, strict=True):
                    id = item.job.id
                    if outcome != "full":
                        del self._unsent[id]
                    if outcome == "conflict":
                        conflicts.append(id)
                    elif outcome == "known":
                        self.already_there.append(id)
                    if watch is not None and outcome != "new":
                        watch.add([id]) if outcome == "known" else watch.settle(id)
                if full := "full" in outcomes:
                    break
        if conflicts:
            rest = f"{len(self._unsent):,} jobs found no room" if self._unsent else "the other jobs were accepted"
            raise JobConflict(
                f"the queue has other content under the id {listing(conflicts)}; use new ids ({rest})",
                conflicts,
            )

    async def _submit(self, batch: Sequence[EncodedJob]) -> list[submission.Acceptance]:
        try:
            return await submission.submit(self._link.connection, batch)
        except RedisFull as error:
            raise QueueFull(
                f"{error}, so {len(self._unsent):,} jobs were not accepted; read or purge results, or raise it",
                list(self._unsent),
            ) from error


async def submit_batch(link: Link, jobs: Iterable[Job], timeout: float | None) -> Batch:
    encoded = encode_all(jobs)
    batch = Batch(link, [item.job.id for item in encoded], encoded)
    await link.ready()
    began, pause = time.monotonic(), 0.01
    while True:
        await batch._send()
        if not batch._unsent:
            return batch
        if timeout is not None and time.monotonic() - began >= timeout:
            raise QueueFull(
                f"the backlog is at the queue's max_queued, and {len(batch._unsent):,} jobs found no room within "
                f"{timeout:g} s; submit them later, or raise it with configure{await link.explanation()}",
                list(batch._unsent),
            )
        await link.still_waiting("room in the queue", began)
        await asyncio.sleep(pause := min(pause * 2, 0.25))


def _warn_of_failures(results: list[Result]) -> None:
    failed = [result for result in results if result.status == "failed" and result.error]
    if failed:
        causes = Counter(f"{result.error.code}: {result.error.message}" for result in failed if result.error)
        ids = listing((result.id for result in failed), 5)
        log.warning("%d jobs failed (%s): %s", len(failed), ids, listing(causes, 3, "; "))
