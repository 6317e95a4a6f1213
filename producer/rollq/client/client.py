"""The asynchronous client."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np

from rollq.client.batch import Batch, run_privately
from rollq.client.controls import checked_name
from rollq.client.deltas import follow
from rollq.client.ordering import encode_all
from rollq.client.pins import pin_workers
from rollq.client.weight_calls import WeightCalls
from rollq.episodes.episode import Episode, get_episode
from rollq_schemas.episodes import made_by
from rollq_schemas.errors import InvalidJob, WaitTimeout
from rollq_schemas.jobs import Job, Prompt, Sampling
from rollq_schemas.queue import Queue
from rollq_schemas.queue.inbox import ARRIVING_SECONDS, Notice
from rollq_schemas.results import TERMINAL_STATES, Delta, Result, Scores
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.status import JobStatus
from rollq_schemas.text import printable

log = logging.getLogger("rollq")

# A consumer waits this long for its downloads before it looks for further results.
_DOWNLOAD_SECONDS = 0.25
_WARNING_SECONDS = 600.0
_PAST_THE_BUDGET = "the consumer group %s asks for results past the result_budget; acknowledge sooner, or raise it"


def _id_list(ids: str | Iterable[str]) -> list[str]:
    return [checked_name("an id", id) for id in ([ids] if isinstance(ids, str) else ids)]


class Client(WeightCalls):
    """One queue on one Redis, for use on one event loop.

    `url` defaults to ROLLQ_REDIS and then to a local server, `queue` to ROLLQ_QUEUE and then to
    "default". Calls wait out a Redis outage of up to `outage_timeout` seconds.
    """

    _is_borrowed = False
    """Whether its connection is that of the client that pinned it."""

    def __init__(self, url: str | None = None, queue: str | None = None, *, outage_timeout: float = 300) -> None:
        self.queue = (os.environ.get("ROLLQ_QUEUE") or "default") if queue is None else queue
        self._queue = Queue(url, self.queue, outage_timeout)
        self._closers: set[Callable[[], Awaitable[None]]] = set()
        """These stop the streams whose agents run on this client, and wait for their archives."""

    def __repr__(self) -> str:
        return f"Client({self._queue.address!r}, queue={self.queue!r})"

    async def __aenter__(self) -> Self:
        try:
            await self._queue.ready()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for close in list(self._closers):
            await close()
        await self._stop_publishing()
        if not self._is_borrowed:
            await self._queue.close()

    @contextlib.asynccontextmanager
    async def pin(self, workers: int = 1, *, timeout: float = 600) -> AsyncIterator["Client"]:
        """Keep some workers at today's weights and adapters for the block, while the rest follow the training.

        All jobs of the client that it gives run on those workers. `timeout` bounds the wait for workers to spare.
        """
        lease, pinned = self._queue.results.readers.new(), Client(self._queue._url, self.queue)
        pinned._queue, pinned._is_borrowed = self._queue.under(lease.name), True
        pinned.queue = pinned._queue.name

        async def end() -> None:
            self._closers.discard(end)
            try:
                await pinned.close()
            finally:
                await self._queue.results.readers.abandon(lease)

        self._closers.add(end)
        try:
            await pin_workers(self._queue, lease, workers, timeout)
            pinned._queue.risks = self._queue.risks
            yield pinned
        finally:
            await end()

    async def submit(self, jobs: Job | Iterable[Job], *, timeout: float | None = 60) -> Batch:
        """Put jobs in the queue. It is safe to repeat. `timeout` bounds the wait for room in a full one."""
        batch = Batch(self._queue, await encode_all([jobs] if isinstance(jobs, Job) else jobs))
        await batch.submit(timeout)
        batch.already_there = list(batch.known)
        return batch

    async def generate(
        self,
        /,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        n: int = 1,
        timeout: float | None = None,
        **job_fields: Any,
    ) -> list[Result]:
        """A result with `n` rollouts for each prompt, in order. Other `Job` fields apply to every prompt.

        If the call is interrupted or its process dies, its jobs are cancelled. After a `WaitTimeout` they go on.
        """
        listed: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
        if isinstance(prompts, str) or (listed and isinstance(listed[0], int | np.integer | Mapping)):
            raise InvalidJob("generate takes a list of prompts; write [prompt] for a single one")

        def job_for(prompt: Any) -> Job:
            try:
                return Job(prompt=prompt, sampling=Sampling() if sampling is None else sampling, n=n, **job_fields)
            except TypeError as error:
                raise InvalidJob(f"{error}; sampling settings go in Sampling(...)") from None

        if "id" not in job_fields:
            return await run_privately(self._queue, map(job_for, listed), timeout)
        return await Batch(self._queue, await encode_all(map(job_for, listed))).results(timeout)

    async def score(
        self,
        groups: Iterable[Any],
        *,
        top_k: int | Literal["student"] = 0,
        adapter: str | None = None,
        timeout: float | None = None,
    ) -> list[Scores]:
        """What this queue's model makes of the sampled tokens of each sequence in `collate(groups)`, in that order.

        `top_k` adds its k likeliest tokens at each position, or with "student" those of `Sampling(logprobs=k)`.
        """
        # Sessions, which this takes, are built on the client.
        from rollq.client.scoring import Score, scores_of

        return await scores_of(Score(self, top_k=top_k, adapter=adapter), groups, timeout)

    async def _run_or_cancel(self, jobs: Iterable[Job], timeout: float | None) -> list[Result]:
        """This is for callers that never learn the jobs' ids, so a timeout cancels the jobs too."""
        try:
            return await run_privately(self._queue, jobs, timeout)
        except WaitTimeout as error:
            await self.cancel(error.unfinished)
            raise

    def stream(self, job: Job, *, timeout: float | None = None) -> AsyncGenerator[Delta | Result, None]:
        """Submit `job`, and yield its output as it is stored, and last its result.

        No token comes twice or is left out when a worker dies. Raises `WaitTimeout` after `timeout`
        seconds without output. The job goes on if the caller stops reading.
        """
        return follow(self._queue, job, timeout)

    def attach(self, ids: Iterable[str]) -> Batch:
        """A batch of jobs that were submitted before, by any process."""
        batch = Batch(self._queue)
        batch.ids = _id_list(ids)
        return batch

    async def result(self, id: str, *, timeout: float | None = None) -> Result:
        return (await self.attach([id]).results(timeout))[0]

    async def episode(self, id: str | None = None, *, sampling: Sampling | None = None) -> Episode:
        """An episode, or a session of the gateway's, as it stands in Redis.

        With `sampling`, an unknown id begins a new one. Without an id, a new one gets an id that nobody can guess.
        """
        return await get_episode(await self._queue.ready(), id, sampling)

    async def cancel(self, ids: str | Iterable[str] = (), *, tag: str | None = None) -> list[str]:
        """End unfinished jobs, by id or by tag, or open episodes by id. Returns the cancelled ids."""
        queue, given = await self._queue.ready(), _id_list(ids)
        cancelled = await queue.jobs.cancel(given)
        cancelled += await queue.episodes.cancel(set(given).difference(cancelled))
        if tag is not None:
            cancelled += await queue.jobs.cancel_tag(checked_name("tag", tag))
        return cancelled

    async def retry(self, ids: str | Iterable[str]) -> Batch:
        """Start a new run of those that failed, expired or were cancelled. The batch holds just those."""
        return self.attach(await (await self._queue.ready()).jobs.retry(_id_list(ids)))

    async def purge(self, ids: str | Iterable[str] | None = None) -> int:
        """Forget ended jobs and idle episodes now, read or not: those of `ids`, or all. Returns how many jobs went."""
        queue, given = await self._queue.ready(), None if ids is None else _id_list(ids)
        return (await queue.episodes.purge(given))[1] + await queue.jobs.purge(given)

    async def jobs(
        self,
        ids: str | Iterable[str] | None = None,
        *,
        state: str | None = None,
        tag: str | None = None,
        session: str | None = None,
        version: int | None = None,
        limit: int | None = None,
    ) -> list[JobStatus]:
        """The jobs that match, sorted by age. It stops at any `limit` matches.

        `version` finds the ended jobs that have a token from those weights. An episode's id is a `session`.
        Without `ids`, a `session` or a `version`, it scans the queue.
        """
        if state not in (None, "queued", "running", *TERMINAL_STATES):
            raise ValueError(f"state must be queued, running or one of {', '.join(TERMINAL_STATES)}, not {state!r}")
        if version is not None and (isinstance(version, bool) or not isinstance(version, int | np.integer)):
            raise ValueError(f"version must be an integer, not {version!r}")
        queue, found = await self._queue.ready(), dict[str, JobStatus]()
        async for page in queue.jobs.find(None if ids is None else _id_list(ids), state, tag, session, version):
            found.update((job.id, job) for job in page)
            if limit is not None and len(found) >= limit:
                break
        return sorted(found.values(), key=lambda job: (job.submitted_at or 0, job.id))[:limit]

    def consume(self, group: str, *, timeout: float | None = None) -> AsyncGenerator[Result, None]:
        """Every result of the queue, until `ack`. It begins with those that the group has not acknowledged.

        Raises `WaitTimeout` after `timeout` seconds without one.
        """
        return _consume(self._queue, checked_name("group", group), timeout)

    async def ack(self, group: str, ids: str | Iterable[str]) -> int:
        """Release results that `consume` has delivered to `group`. Returns how many it still held."""
        return await (await self._queue.ready()).results.ack(checked_name("group", group), _id_list(ids))

    async def drop_group(self, group: str) -> None:
        """Delete a consumer group, so that it holds no more results."""
        await (await self._queue.ready()).results.drop_group(checked_name("group", group))

    async def configure(
        self,
        *,
        retention: float | None = None,
        max_queued: int | None = None,
        result_budget: int | None = None,
        backlog_budget: int | None = None,
        max_retained: int | None = None,
    ) -> None:
        """Change the queue's limits for all its clients and workers. `status().settings` shows them."""
        given = {"retention": retention, "max_queued": max_queued, "result_budget": result_budget}
        given |= {"backlog_budget": backlog_budget, "max_retained": max_retained}
        changes = {name: value for name, value in given.items() if value is not None}
        for name, value in changes.items():
            kinds = int | float if name == "retention" else int
            if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < math.pow(2, 50):
                raise ValueError(
                    f"{name} must be a positive {'number' if name == 'retention' else 'integer'}, not {value!r}"
                )
        await (await self._queue.ready()).control.configure(changes)


async def _consume(queue: Queue, group: str, timeout: float | None) -> AsyncGenerator[Result, None]:
    """First page through the entries that the group has not acknowledged, and then take new ones as they come."""
    results = (await queue.ready()).results
    await results.join_group(group)
    last, is_catching_up, ended = b"0-0", True, list[Notice]()
    inbox, quiet_since, warned_at = results.inbox(news := asyncio.Event()), time.monotonic(), -math.inf
    block = 1.0 if timeout is None else max(0.001, min(1.0, timeout))
    try:
        while True:
            del ended[: len(await inbox.order(ended))]
            news.clear()
            arrived, gone = inbox.take()
            # These were read and dropped before the group existed, so they were not retained for it.
            await results.ack(group, gone)
            await queue.control.check_versions(weights[:2] for result in arrived for weights in made_by(result))
            for result in await queue.conversations.with_whole_prompts(arrived):
                yield result
                quiet_since = time.monotonic()
            if inbox and not (arrived or ended):
                await wait_for_event(news, _DOWNLOAD_SECONDS)
            if arrived or ended or inbox.has_arrivals:
                continue
            if not (is_catching_up or inbox.is_receiving) and await results.is_over_budget():
                await results.demand_for_group(group)
                if time.monotonic() - warned_at > _WARNING_SECONDS:
                    warned_at = time.monotonic()
                    log.warning(_PAST_THE_BUDGET, printable(group))
            interruptions = queue.interruptions
            entries = await results.deliver(group, last if is_catching_up else b">", 0.001 if inbox else block)
            if not is_catching_up and interruptions != queue.interruptions:
                # Entries whose reply was lost count as delivered, so they are found among the unacknowledged.
                is_catching_up = True
            elif entries:
                # An entry without an id was purged after its first delivery.
                last, ended = entries[-1].entry, [notice for notice in entries if notice.id]
            elif is_catching_up:
                is_catching_up = False
            elif time.monotonic() - inbox.moved_at >= ARRIVING_SECONDS:
                if timeout is not None and time.monotonic() - quiet_since >= timeout:
                    raise WaitTimeout(f"no result came within {timeout:g} s{await queue.explanation()}")
                await queue.still_waiting("results", quiet_since)
    finally:
        inbox.clear()
