"""Reading results and checkpoints: by id, as jobs end, or through a consumer group."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import cast

import numpy as np
from redis.exceptions import ResponseError

from rollq_schemas import blobs
from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.codec.results import decode_result
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.jobs import parse_job_status
from rollq_schemas.queue.listening import Listener, Notice, parse_notices
from rollq_schemas.queue.scripts import BATCH_JOBS, batches, run, run_after
from rollq_schemas.results import ENDINGS, NO_TOKENS, Ending, Failure, Result
from rollq_schemas.status import JobStatus

_UNKNOWN = -2
_FETCH_BYTES = 16 * 1024 * 1024
_BLOB_MARK = b"@"
_PROGRESS_PAGE = 256
# Members of a group share one name, so that whoever comes next inherits what is unacknowledged.
_CONSUMER = "rollq"


class Results:
    def __init__(self, connection: Connection) -> None:
        self.endings = Listener(connection, "ended")
        self.growth = Listener(connection, "grown")
        """This announces checkpoints of streamed jobs. Notices expire, so a reader must also look now and then."""
        self._redis = connection
        self._keys = connection.keys

    async def close(self) -> None:
        await self.endings.close()
        await self.growth.close()

    async def inspect(self, ids: Iterable[str]) -> tuple[list[Notice], list[str]]:
        """Those of the jobs that have ended, and the ids that Redis does not know."""
        sizes: dict[str, int] = {}
        for batch in batches(ids):
            sizes.update(zip(batch, await run(self._redis, "inspect", {"ids": batch}), strict=True))
        ended = [Notice(id, size) for id, size in sizes.items() if size >= 0]
        return ended, [id for id, size in sizes.items() if size == _UNKNOWN]

    async def fetch(
        self, ended: Iterable[Notice], *, as_read: bool = False
    ) -> tuple[list[Notice], list[Result], list[str]]:
        """Take as many of the first as one call can. Returns those, their results, and the ids whose result is gone."""
        batch = next(batches(ended, lambda item: item.size, _FETCH_BYTES))
        ids, size = [item.id for item in batch], sum(item.size for item in batch)
        get = ("MGET", *(self._keys("result", id) for id in ids))
        if as_read:
            payloads, _ = await run_after(self._redis, [get], "read", {"ids": ids}, size=size)
        else:
            payloads = await self._redis.call(*get, size=size)
        results = [await _decode(id, payload) for id, payload in zip(ids, payloads, strict=True) if payload is not None]
        # A job that ended without its worker's word has no stored result, so one is made from its hash.
        bare, gone = [id for id, payload in zip(ids, payloads, strict=True) if payload is None], []
        hashes = [("HGETALL", self._keys("job", id)) for id in bare]
        records = [("MGET", self._keys("spec", id), self._keys("result", id)) for id in bare]
        replies = await self._redis.call_all([*hashes, *records]) if bare else []
        for id, flat, (spec, payload) in zip(bare, replies[: len(bare)], replies[len(bare) :], strict=True):
            status = parse_job_status(id, flat) if flat else None
            if payload is not None:
                results.append(await _decode(id, payload))
            elif status is None or status.state == "done" or b"dropped_at" in flat[::2]:
                gone.append(id)
            elif status.state in ENDINGS:
                results.append(_without_rollouts(status, spec))
        return batch, results, gone

    async def peek(self, id: str) -> Result | None:
        """The job's result if there is one. It does not count as read."""
        ended, _ = await self.inspect([id])
        return next(iter((await self.fetch(ended))[1]), None) if ended else None

    async def mark_read(self, ids: Iterable[str]) -> None:
        for batch in batches(ids):
            await run(self._redis, "read", {"ids": batch})

    async def checkpoints(self, id: str, start: int = 0) -> list[bytes]:
        """A running job's checkpoints, from number `start`."""
        payloads: list[bytes] = []
        while True:
            first = start + len(payloads)
            page = await self._redis.call("LRANGE", self._keys("progress", id), first, first + _PROGRESS_PAGE - 1)
            for item in page:
                if item.startswith(_BLOB_MARK):
                    (item,) = await self._redis.call("MGET", self._keys("blob", item[1:].decode(errors="replace")))
                payloads.append(item or b"")
            if len(page) < _PROGRESS_PAGE:
                return payloads

    async def consume(self, group: str, block: float) -> AsyncGenerator[list[Result] | None, None]:
        """Pages of results, first those that the group has not acknowledged. None follows `block` quiet seconds."""
        await run(self._redis, "group", {"group": group, "exists": True})
        last, catching_up = b"0-0", True
        while True:
            interruptions = self._redis.interruptions
            ended = await self._deliver(group, last if catching_up else b">", block)
            if not catching_up and interruptions != self._redis.interruptions:
                # Entries whose reply was lost count as delivered, so they are found among the unacknowledged.
                catching_up = True
                continue
            if not ended and not catching_up:
                yield None
            last, catching_up = (ended[-1].entry, catching_up) if ended else (last, False)
            # An entry without an id was purged after its first delivery.
            ended = [item for item in ended if item.id]
            while ended:
                fetched, results, gone = await self.fetch(ended)
                del ended[: len(fetched)]
                # These were read and dropped before the group existed, so they were not retained for it.
                await self.ack(group, gone)
                yield results

    async def _deliver(self, group: str, after: bytes, block: float) -> list[Notice]:
        command = ("XREADGROUP", "GROUP", group, _CONSUMER, "COUNT", BATCH_JOBS, "BLOCK", int(block * 1000))
        try:
            reply = await self._redis.call(*command, "STREAMS", self._keys("ended"), after, block=block)
        except ResponseError as error:
            if not str(error).startswith("NOGROUP"):
                raise
            await run(self._redis, "group", {"group": group, "exists": True})
            return []
        return parse_notices(reply[0][1] if reply else ())

    async def ack(self, group: str, ids: Sequence[str]) -> int:
        return sum([await run(self._redis, "ack", {"group": group, "ids": batch}) for batch in batches(ids)])

    async def drop_group(self, group: str) -> None:
        await run(self._redis, "group", {"group": group, "exists": False})
        # Results that the remaining groups have acknowledged were waiting for this group alone.
        start, has_groups, stream = b"-", await self._redis.call("EXISTS", self._keys("groups")), self._keys("ended")
        while has_groups and (page := await self._redis.call("XRANGE", stream, start, "+", "COUNT", BATCH_JOBS)):
            await run(self._redis, "read", {"ids": [item.id for item in parse_notices(page)], "unless_held": True})
            start = b"(" + page[-1][0]


async def _decode(id: str, payload: bytes) -> Result:
    try:
        if blobs.is_pointer(payload):
            payload = await asyncio.to_thread(blobs.load, payload)
        return decode_result(payload)
    except CorruptRecord as error:
        # Raising would keep the reader from every result behind this one.
        return Result(id=id, status="failed", error=Failure("corrupt_result", str(error)), prompt_ids=NO_TOKENS)


def _without_rollouts(status: JobStatus, spec: bytes | None) -> Result:
    try:
        job = decode_job(spec or b"")
    except CorruptRecord:
        job = None
    return Result(
        id=status.id,
        status=cast(Ending, status.state),
        error=Failure(status.error_code or status.state, status.error or ""),
        prompt_ids=np.asarray(job.prompt, np.int32) if job and isinstance(job.prompt, np.ndarray) else NO_TOKENS,
        meta=job.meta if job else None,
        worker=status.worker,
        attempts=status.attempts,
        run=status.run,
        adapter=status.adapter,
        session=status.session,
        tag=status.tag,
    )
