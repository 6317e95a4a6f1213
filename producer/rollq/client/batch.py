"""Jobs that were submitted together, and waiting for their results."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence

from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import InvalidJob, WaitTimeout
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.queue.tracker import Tracker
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

    def __init__(self, link: Queue, ids: Sequence[str], jobs: Iterable[EncodedJob] = ()) -> None:
        self.ids = list(ids)
        """The ids in the order given. `Client.attach(ids)` makes the same batch in another process."""
        self.already_there: list[str] = []
        """The ids that the queue knew with the same content. Their results are those of that earlier job."""
        self._queue = link  # The argument keeps the name that it was released with.
        self._jobs = {item.job.id: item for item in jobs}
        self._is_submitted = not self._jobs
        self._results: dict[str, Result] = {}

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
            # Even a timeout of 0 finds the results that are there.
            async with asyncio.timeout(None if timeout is None else max(timeout, 0.05)):
                with await self._tracker() as tracker:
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
        tracker = Tracker(await self._queue.ready())
        tracker.add(self._jobs.values())
        if self._is_submitted:
            tracker.attach(id for id in self.ids if id not in self._results)
        return tracker

    async def _next(self, tracker: Tracker) -> list[Result]:
        results = await tracker.next(f"{len(tracker):,} jobs")
        _warn_of_failures(results)
        for result in results:
            self._jobs.pop(result.id, None)
            self._results[result.id] = result
        return results


async def submit_batch(queue: Queue, jobs: Iterable[Job], timeout: float | None) -> Batch:
    encoded = encode_all(jobs)
    batch = Batch(queue, [item.job.id for item in encoded], encoded)
    tracker = await batch._tracker()
    await tracker.submit(timeout)
    batch.already_there, batch._is_submitted = list(tracker.already_there), True
    return batch


def _warn_of_failures(results: list[Result]) -> None:
    failed = [result for result in results if result.status == "failed" and result.error]
    if failed:
        causes = Counter(f"{result.error.code}: {result.error.message}" for result in failed if result.error)
        ids = listing((result.id for result in failed), 5)
        log.warning("%d jobs failed (%s): %s", len(failed), ids, listing(causes, 3, "; "))
