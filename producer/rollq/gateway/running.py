"""Running a request's job for as long as its client listens."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.responses import StreamingResponse

from rollq.client import Client
from rollq.client.batch import Batch, submit_batch
from rollq.client.deltas import follow_batch
from rollq.gateway.errors import ApiError, from_exception
from rollq_schemas.codec.jobs import check_name, encode_job
from rollq_schemas.errors import JobConflict, RollqError
from rollq_schemas.jobs import Job, is_streamed
from rollq_schemas.results import Delta, Result
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Items = AsyncGenerator[Delta | Result, None]


def versions_in(results: Iterable[Result]) -> list[int]:
    return sorted({span.version for result in results for rollout in result.rollouts for span in rollout.versions})


def versions_header(versions: Iterable[int], adapter_version: int | None = None) -> dict[str, str]:
    adapter = {} if adapter_version is None else {"x-rollq-adapter-version": str(adapter_version)}
    return {"x-rollq-versions": ",".join(map(str, versions))} | adapter


class Runs:
    def __init__(self) -> None:
        self._cancellations = Supervisor(lambda error: log.warning("cannot cancel a job: %s", describe(error)))

    async def run(self, client: Client, job: Job, size: int, wished_id: object = None) -> Items:
        """A job that nobody listens to any more is cancelled. It gets `wished_id` if that is free."""
        ended = False
        if wished_id and (batch := await _submit_as(client, job, size, wished_id)):
            job = replace(job, id=batch.ids[0])
        else:
            batch = await self._submit(client, job, size)
        try:
            # A client that repeats its request id has given up on the earlier try, which that cancelled.
            if batch.already_there:
                await client.retry(batch.already_there)
            if not is_streamed(job):
                (result,) = await batch.results()
                ended = True
                yield result
                return
            async with contextlib.aclosing(follow_batch(job, batch, None)) as items:
                async for item in items:
                    ended = isinstance(item, Result)
                    yield item
        finally:
            if not ended:
                self._cancellations.spawn(_withdraw(client, job))

    async def _submit(self, client: Client, job: Job, size: int) -> Batch:
        encoded = await off_loop(size, encode_job, job)
        try:
            return await submit_batch(client._queue, [encoded], timeout=0, awaited=True)
        except RollqError:
            raise
        except BaseException:
            self._cancellations.spawn(_withdraw(client, job))
            raise


async def _submit_as(client: Client, job: Job, size: int, id: Any) -> Batch | None:
    """vLLM lets requests share a `request_id`, and samples anew for each. So one that is taken is no error."""
    try:
        check_name("request_id", id)
    except ValueError:
        return None
    encoded = await off_loop(size, encode_job, replace(job, id=id))
    with contextlib.suppress(JobConflict):
        batch = await submit_batch(client._queue, [encoded], timeout=0, awaited=True)
        return None if batch.already_there else batch
    return None


async def _withdraw(client: Client, job: Job) -> None:
    # A session is read for training, and a call that its agent gave up is no part of it.
    if await client.cancel([job.id]) and job.session is not None:
        await client.purge([job.id])


class EventStream(StreamingResponse):
    """An error after the first event becomes the last event. `names_events` is for clients that skip nameless ones."""

    def __init__(
        self, events: AsyncGenerator[bytes, None], headers: Mapping[str, str], *, names_events: bool = False
    ) -> None:
        super().__init__(_ending_in_errors(events, names_events), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # Starlette would notice a client's leaving only at the next chunk, and would leave the generator open.
        tasks = [
            asyncio.create_task(self.stream_response(send)),
            asyncio.create_task(self.listen_for_disconnect(receive)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.body_iterator.aclose()  # type: ignore[attr-defined]


async def _ending_in_errors(events: AsyncGenerator[bytes, None], names_events: bool) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(events):
        try:
            async for event in events:
                yield event
        except (ApiError, RollqError) as error:
            failure = (error if isinstance(error, ApiError) else from_exception(error)).body()
            name, failure = (b"event: error\n", {"type": "error"} | failure) if names_events else (b"", failure)
            yield b"%bdata: %b\n\n" % (name, msgspec.json.encode(failure))
