"""The asynchronous client."""

import math
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

import numpy as np

from rollq.client.batch import Batch, encode_all, submit_batch
from rollq.client.consumer import consume
from rollq.client.controls import checked_name
from rollq.client.deltas import follow
from rollq.link import Link
from rollq.weights.calls import WeightCalls
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Prompt, Sampling
from rollq_schemas.queue import fleet, reading, submission
from rollq_schemas.queue.urls import DEFAULT_URL
from rollq_schemas.results import ENDINGS, Delta, Result
from rollq_schemas.status import JobStatus


def _id_list(ids: str | Iterable[str]) -> list[str]:
    return [checked_name("an id", id) for id in ([ids] if isinstance(ids, str) else ids)]


class Client(WeightCalls):
    """One queue on one Redis, for use on one event loop.

    `url` defaults to ROLLQ_REDIS and then to a local server, `queue` to ROLLQ_QUEUE and then to
    "default". Calls wait out a Redis outage of up to `outage_timeout` seconds.
    """

    def __init__(self, url: str | None = None, queue: str | None = None, *, outage_timeout: float = 300) -> None:
        self.queue = (os.environ.get("ROLLQ_QUEUE") or "default") if queue is None else queue
        self._link = Link(url or os.environ.get("ROLLQ_REDIS") or DEFAULT_URL, self.queue, outage_timeout)

    def __repr__(self) -> str:
        return f"Client({self._link.connection.address!r}, queue={self.queue!r})"

    async def __aenter__(self) -> Self:
        try:
            await self._link.ready()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    async def submit(self, jobs: Job | Iterable[Job], *, timeout: float | None = 60) -> Batch:
        """Put jobs in the queue. It is safe to repeat. `timeout` bounds the wait for room in a full one."""
        return await submit_batch(self._link, [jobs] if isinstance(jobs, Job) else jobs, timeout)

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
        """A result with `n` rollouts for each prompt, in order. Other `Job` fields apply to every prompt."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
        if isinstance(prompts, str) or (listed and isinstance(listed[0], int | np.integer | Mapping)):
            raise InvalidJob("generate takes a list of prompts; write [prompt] for a single one")
        try:
            sampling = Sampling() if sampling is None else sampling
            jobs = [Job(prompt=prompt, sampling=sampling, n=n, **job_fields) for prompt in listed]
        except TypeError as error:
            raise InvalidJob(f"{error}; sampling settings go in Sampling(...)") from None
        encoded = encode_all(jobs)
        # Results are read while the rest is submitted, so neither limit of the queue can block it.
        return await Batch(self._link, [job.id for job in jobs], encoded).results(timeout)

    def stream(self, job: Job, *, timeout: float | None = None) -> AsyncGenerator[Delta | Result, None]:
        """Submit `job`, and yield its output as it is stored, and last its result.

        No token comes twice or is left out when a worker dies. Raises `WaitTimeout` after `timeout`
        seconds without output. The job goes on if the caller stops reading.
        """
        return follow(self._link, job, timeout)

    def attach(self, ids: Iterable[str]) -> Batch:
        """A batch of jobs that were submitted before, by any process."""
        return Batch(self._link, _id_list(ids))

    async def result(self, id: str, *, timeout: float | None = None) -> Result:
        return (await self.attach([id]).results(timeout))[0]

    async def cancel(self, ids: str | Iterable[str] = (), *, tag: str | None = None) -> list[str]:
        """End unfinished jobs, by id or by tag, and free their slots. Returns the cancelled ids."""
        connection = await self._link.ready()
        cancelled = await submission.cancel(connection, _id_list(ids))
        if tag is not None:
            cancelled += await submission.cancel_tag(connection, checked_name("tag", tag))
        return cancelled

    async def retry(self, ids: str | Iterable[str]) -> Batch:
        """Start a new run of those that failed, expired or were cancelled. The batch holds just those."""
        return self.attach(await submission.retry(await self._link.ready(), _id_list(ids)))

    async def purge(self, ids: str | Iterable[str] | None = None) -> int:
        """Forget ended jobs and their results now, read or not: those of `ids`, or all. Returns how many."""
        return await submission.purge(await self._link.ready(), None if ids is None else _id_list(ids))

    async def jobs(
        self,
        ids: str | Iterable[str] | None = None,
        *,
        state: str | None = None,
        tag: str | None = None,
        session: str | None = None,
        limit: int | None = None,
    ) -> list[JobStatus]:
        """The jobs that match, sorted by age. Without `ids` it scans the queue, and stops at any `limit` matches."""
        if state not in (None, "queued", "running", *ENDINGS):
            raise ValueError(f"state must be queued, running or one of {', '.join(ENDINGS)}, not {state!r}")
        connection = await self._link.ready()
        found: dict[str, JobStatus] = {}

        async def add(page: list[str]) -> None:
            statuses = await submission.job_statuses(connection, page)
            for job in statuses:
                if state in (None, job.state) and tag in (None, job.tag) and session in (None, job.session):
                    found[job.id] = job

        if ids is not None:
            await add(_id_list(ids))
        else:
            async for page in submission.scan_ids(connection):
                await add(page)
                if limit is not None and len(found) >= limit:
                    break
        return sorted(found.values(), key=lambda job: (job.submitted_at or 0, job.id))[:limit]

    def consume(self, group: str, *, timeout: float | None = None) -> AsyncGenerator[Result, None]:
        """Every result of the queue, until `ack`. It begins with those that the group has not acknowledged.

        Raises `WaitTimeout` after `timeout` seconds without one.
        """
        return consume(self._link, checked_name("group", group), timeout)

    async def ack(self, group: str, ids: str | Iterable[str]) -> int:
        """Release results that `consume` has delivered to `group`. Returns how many it still held."""
        return await reading.ack(await self._link.ready(), checked_name("group", group), _id_list(ids))

    async def drop_group(self, group: str) -> None:
        """Delete a consumer group, so that it holds no more results."""
        await reading.drop_group(await self._link.ready(), checked_name("group", group))

    async def configure(
        self,
        *,
        retention: float | None = None,
        max_queued: int | None = None,
        result_budget: int | None = None,
    ) -> None:
        """Change the queue's limits for all its clients and workers. `status().settings` shows them."""
        given = {"retention": retention, "max_queued": max_queued, "result_budget": result_budget}
        changes = {name: value for name, value in given.items() if value is not None}
        for name, value in changes.items():
            kinds = int | float if name == "retention" else int
            if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < math.pow(2, 50):
                raise ValueError(
                    f"{name} must be a positive {'number' if name == 'retention' else 'integer'}, not {value!r}"
                )
        await fleet.configure(await self._link.ready(), changes)
