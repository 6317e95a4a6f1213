"""Streaming a job's output: its checkpoints while it runs, and what they left out from its result."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Iterator

import numpy as np
from msgspec.structs import replace

from rollq.client.batch import Batch
from rollq.client.ordering import encode_all
from rollq_schemas import blobs
from rollq_schemas.codec.checkpoints import decode_checkpoint, decode_chunk, is_chunk
from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.errors import WaitTimeout
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.results import Delta, Result, Rollout, Tokens
from rollq_schemas.runtime.tasks import Pulse, off_loop, wait_for_event

log = logging.getLogger("rollq")

# A notice of new output can be lost, so the checkpoints are also read this often.
_LOOK_SECONDS = 1.0


class _Tokens:
    """What has been passed on of each sample."""

    can_resume = True

    def __init__(self) -> None:
        self.is_holding = False
        """Meanwhile a sample's tokens wait for its next ones, which show whether it goes on or starts again."""
        self._held: dict[int, list[Delta]] = {}
        self._chains: dict[int, str] = {}
        self._sent: dict[int, Tokens] = {}

    def from_checkpoint(self, payload: Buffer) -> Iterator[Delta]:
        for position, tail in decode_checkpoint(payload):
            is_new_try = self._chains.get(position.sample) != position.chain
            if not is_new_try or position.token_start == 0:
                self._chains[position.sample] = position.chain
                yield from self._extend(position.sample, position.token_start, tail, is_new_try)

    def from_result(self, result: Result) -> Iterator[Delta]:
        self.is_holding = False
        for sample, rollout in enumerate(result.rollouts):
            sent = self._sent.get(sample, rollout.token_ids[:0])
            yield from self._extend(sample, 0, rollout, not np.array_equal(sent, rollout.token_ids[: len(sent)]))
            yield from self._held.pop(sample, ())

    def _extend(self, sample: int, start: int, tail: Rollout, afresh: bool) -> Iterator[Delta]:
        sent = self._sent.get(sample, tail.token_ids[:0])
        restarted = afresh and len(sent) > 0
        known = (0 if afresh else len(sent)) - start
        # A tail that starts past what is known follows one that never reached Redis.
        if known >= 0 and (restarted or known < len(tail.token_ids)):
            self._sent[sample] = np.concatenate([sent[: start + known], tail.token_ids[known:]])
            held, ids, logprobs = self._held.pop(sample, []), tail.token_ids[known:], tail.logprobs[known:]
            delta = Delta(sample=sample, token_ids=ids, logprobs=logprobs, restarted=restarted and not held)
            if restarted:
                held = []
            held.append(delta)
            if self.is_holding:
                self._held[sample] = held
            else:
                yield from held


class _Bytes:
    """How much has been passed on of an API response."""

    def __init__(self) -> None:
        self._sent = 0
        self.can_resume = False
        """Whether the worker has stored tokens too, without which the response could not go on."""

    def from_checkpoint(self, payload: Buffer) -> Iterator[Delta]:
        self.can_resume |= not is_chunk(payload)
        return self._extend(*decode_chunk(payload)) if is_chunk(payload) else iter(())

    def from_result(self, result: Result) -> Iterator[Delta]:
        streamed = result.status != "failed" and result.response and "event-stream" in result.response.content_type
        return self._extend(0, result.response.body if streamed and result.response else b"")

    def _extend(self, offset: int, data: bytes) -> Iterator[Delta]:
        if 0 <= (known := self._sent - offset) < len(data):
            self._sent = offset + len(data)
            yield Delta(data=data[known:])


async def follow(queue: Queue, job: Job, timeout: float | None) -> AsyncGenerator[Delta | Result, None]:
    job = replace(job, stream=True) if isinstance(job, Job) and job.request is None else job
    async with Batch(queue, await encode_all([job])) as batch:
        await batch.submit(60 if timeout is None else timeout)
    async with contextlib.aclosing(follow_batch(job, batch, timeout)) as items:
        async for item in items:
            yield item


async def follow_batch(
    job: Job, batch: Batch, timeout: float | None, *, is_retry: bool = False
) -> AsyncGenerator[Delta | Result, None]:
    """The batch holds just this job. With `is_retry`, no token of an earlier run goes out that this run discards."""
    output = _Tokens() if job.request is None else _Bytes()
    queue, grown = batch._queue, asyncio.Event()
    ending, read, heard_at = asyncio.create_task(batch.results()), 0, time.monotonic()

    def look_again(_: object) -> None:
        grown.set()

    ending.add_done_callback(look_again)
    queue.results.growth.subscribe(job.id, look_again)
    try:
        await queue.results.growth.start()
        while not ending.done():
            grown.clear()
            if isinstance(output, _Tokens):
                output.is_holding, is_retry = is_retry, False
            for payload in await queue.results.checkpoints(job.id, read):
                read, deltas = read + 1, await _deltas(output, payload)
                batch.keeps_progress = output.can_resume
                for delta in deltas:
                    yield delta
                    heard_at = time.monotonic()
            if timeout is not None and time.monotonic() - heard_at > timeout:
                why = await queue.explanation()
                raise WaitTimeout(f"the job {job.id!r} gave no output for {timeout:g} s{why}", [job.id])
            await wait_for_event(grown, min(_LOOK_SECONDS, timeout or _LOOK_SECONDS))
        (result,) = ending.result()
    finally:
        queue.results.growth.unsubscribe(job.id, look_again)
        ending.cancel()
    for delta in output.from_result(result):
        yield delta
    yield result


async def _deltas(output: _Tokens | _Bytes, payload: Buffer) -> list[Delta]:
    """A checkpoint may be unreadable, or deleted as the job ended. That is harmless, since the result holds it all."""
    try:
        if blobs.is_pointer(payload):
            payload = await blobs.read(blobs.decode_pointer(payload), Pulse())
        return await off_loop(len(payload), lambda: list(output.from_checkpoint(payload)))
    except Exception as error:
        log.debug("skipping a checkpoint: %s", error)
        return []
