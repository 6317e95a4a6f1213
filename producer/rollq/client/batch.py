"""A fixed list of jobs, whose results are collected and kept for a caller who waits for all of them."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator

from rollq.client.ordering import encode_all
from rollq.client.pending import PendingJobs
from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.errors import UnreadableStore, WaitTimeout
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.queue.inbox import ARRIVING_SECONDS
from rollq_schemas.queue.readers import Reader
from rollq_schemas.results import Result
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

# However short its timeout, a wait has this long to ask which of its jobs have ended.
_LOOK_SECONDS, _LOOK_SECONDS_PER_JOB = 1.0, 0.001


class Batch(PendingJobs):
    """Iterate over it for results as they finish, or await `results` for all of them in order."""

    def __init__(
        self,
        queue: Queue,
        jobs: Iterable[EncodedJob] = (),
        reader: Reader | None = None,
        *,
        stall_timeout: float = math.inf,
    ) -> None:
        jobs = list(jobs)
        super().__init__(queue, jobs, reader, stall_timeout)
        self.ids = [item.job.id for item in jobs]
        """The ids in the order given. `Client.attach(ids)` makes the same batch in another process."""
        self.already_there: list[str] = []
        """The ids that the queue knew with the same content. Their results are those of that earlier job."""
        self._results: dict[str, Result] = {}
        self._is_collecting = False

    def __len__(self) -> int:
        return len(self.ids)

    async def __aiter__(self) -> AsyncGenerator[Result, None]:
        with self._collector() as batch:
            for result in list(batch._results.values()):
                yield result
            async with batch:
                while batch.pending:
                    # These count as read already, so those that a `break` skips must stay in the batch.
                    for result in await batch._collect():
                        yield batch._results.pop(result.id)

    async def results(self, timeout: float | None = None) -> list[Result]:
        """The results in the order of `ids`. A job that failed has one too, with its `status` and `error`."""
        with self._collector() as batch:
            async with batch:
                try:
                    async with asyncio.timeout(None if timeout is None else max(timeout, 0.05)) as limit:
                        if batch.unsent:
                            await batch._put_longest_first()
                        elif (deadline := limit.when()) is not None:
                            await batch._collect_ended(limit, deadline)
                        while batch.pending:
                            await batch._collect()
                except TimeoutError:
                    if timeout is None:
                        raise
                results = [batch._results[id] for id in self.ids if id in batch._results]
                if unfinished := [id for id in dict.fromkeys(self.ids) if id not in batch._results]:
                    unsent = f" ({len(batch.unsent):,} not yet accepted)" if batch.unsent else ""
                    raise WaitTimeout(
                        f"{len(unfinished):,} of {len(self.ids):,} jobs had not ended after {timeout:g} s{unsent}: "
                        f"{listing(unfinished)}{await self._queue.explanation()}",
                        unfinished,
                        results,
                    )
                return results

    @contextlib.contextmanager
    def _collector(self) -> Iterator["Batch"]:
        """The batch that collects the results of `ids`: this one or, while another task collects here, a copy."""
        batch = self
        if self._is_collecting:
            batch = Batch(self._queue)
            batch.pending, batch._results = dict(self.pending), dict(self._results)
        batch.discard(batch.pending.keys() & batch._results.keys())
        batch.attach([id for id in self.ids if id not in batch._results and id not in batch.pending])
        batch._is_collecting = True
        try:
            yield batch
        finally:
            # What a copy has collected counts as read, so Redis may drop it before the next call.
            self._results.update(batch._results)
            batch._inbox.clear()
            batch._is_collecting, batch._unchecked = False, list(batch.pending)

    async def _collect(self) -> list[Result]:
        # Results are read while the rest is submitted, so neither limit of the queue can block the batch.
        await self._queue.ready()
        await self.send()
        results = await self.next(f"{len(self.pending):,} jobs")
        self._results.update((result.id, result) for result in results)
        _warn_of_failures(results)
        await self.mark_read(result.id for result in results)
        return results

    async def _collect_ended(self, limit: asyncio.Timeout, deadline: float) -> None:
        """Even a timeout of 0 gets the results that are there, however large, as long as they keep coming."""

        def allow(until: float) -> None:
            limit.reschedule(max(deadline, asyncio.get_running_loop().time() + until - time.monotonic()))

        allow(time.monotonic() + _LOOK_SECONDS + _LOOK_SECONDS_PER_JOB * len(self.pending))
        await self._queue.ready()
        await self._check()
        if not (there := set(self._ended)):
            await self._demand()
        self._quiet_since = time.monotonic()
        while there:
            allow(self.moved_at + ARRIVING_SECONDS)
            there.difference_update(result.id for result in await self._collect())
        limit.reschedule(deadline)


async def run_privately(queue: Queue, jobs: Iterable[Job], timeout: float | None) -> list[Result]:
    """Run jobs whose ids nobody else knows. If this is interrupted or its process dies, they are cancelled."""
    encoded, readers = await encode_all(jobs), queue.results.readers
    batch = Batch(queue, encoded, reader := readers.new())
    try:
        return await batch.results(timeout)
    except (WaitTimeout, UnreadableStore) as error:
        # The error names the jobs, so they go on and the caller can come back for them.
        if isinstance(error, UnreadableStore):
            error.ids = batch.ids
        readers.disown(reader)
        await readers.flush()
        raise
    except BaseException:
        await readers.abandon(reader)
        raise


def _warn_of_failures(results: list[Result]) -> None:
    if failed := {result.id: result.error for result in results if result.status == "failed" and result.error}:
        causes = Counter(f"{error.code}: {error.message}" for error in failed.values())
        log.warning("%d jobs failed (%s): %s", len(failed), listing(failed, 5), listing(causes, 3, "; "))
