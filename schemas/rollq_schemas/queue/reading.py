"""Reading results, directly and through consumer groups."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np
from msgspec import Struct
from redis.exceptions import ResponseError

from rollq_schemas import blobs
from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.codec.results import decode_result
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import BATCH_JOBS, batches, run, run_after
from rollq_schemas.queue.submission import parse_job_status
from rollq_schemas.results import ENDINGS, Ending, Failure, Result
from rollq_schemas.status import JobStatus

UNKNOWN = -2
FETCH_BYTES = 16 * 1024 * 1024

_BLOB_MARK = b"@"
_PROGRESS_PAGE = 256
_NO_TOKENS = np.frombuffer(b"", "<i4")
# Members of a group share one name, so that whoever comes next inherits what is unacknowledged.
_CONSUMER = "rollq"


class Ended(Struct, frozen=True, gc=False):
    id: str
    size: int
    entry: bytes = b""


async def inspect(connection: Connection, ids: Sequence[str]) -> list[int]:
    """Per id: `UNKNOWN`, -1 if it has not ended, or the size of its stored result."""
    return [size for batch in batches(ids) for size in await run(connection, "inspect", {"ids": batch})]


async def fetch(
    connection: Connection, ended: Sequence[Ended], *, as_read: bool = False
) -> tuple[list[Result], list[str]]:
    """The results of those that have ended, and the ids whose result Redis no longer holds."""
    keys = connection.keys
    size = sum(item.size for item in ended)
    get = ("MGET", *(keys("result", item.id) for item in ended))
    if as_read:
        payloads, _ = await run_after(connection, [get], "read", {"ids": [item.id for item in ended]}, size=size)
    else:
        payloads = await connection.call(*get, size=size)
    results = [
        await _decode(item.id, payload) for item, payload in zip(ended, payloads, strict=True) if payload is not None
    ]
    bare = [item.id for item, payload in zip(ended, payloads, strict=True) if payload is None]
    if not bare:
        return results, []
    commands = [
        command
        for id in bare
        for command in (("HGETALL", keys("job", id)), ("MGET", keys("spec", id), keys("result", id)))
    ]
    replies, gone = await connection.call_all(commands), []
    for id, flat, (spec, payload) in zip(bare, replies[::2], replies[1::2], strict=True):
        status = parse_job_status(id, flat) if flat else None
        if payload is not None:
            results.append(await _decode(id, payload))
        elif status is None or status.state == "done" or b"dropped_at" in flat[::2]:
            gone.append(id)
        elif status.state in ENDINGS:
            results.append(_without_rollouts(status, spec))
    return results, gone


async def mark_read(connection: Connection, ids: Sequence[str]) -> None:
    for batch in batches(ids):
        await run(connection, "read", {"ids": batch})


async def load_checkpoints(connection: Connection, id: str, start: int = 0) -> list[bytes]:
    """A running job's checkpoints, from number `start`."""
    keys, payloads = connection.keys, list[bytes]()
    while True:
        first = start + len(payloads)
        page = await connection.call("LRANGE", keys("progress", id), first, first + _PROGRESS_PAGE - 1)
        for item in page:
            if item.startswith(_BLOB_MARK):
                item = (await connection.call("MGET", keys("blob", item[1:].decode(errors="replace"))))[0]
            payloads.append(item or b"")
        if len(page) < _PROGRESS_PAGE:
            return payloads


async def newest_entry(connection: Connection, stream: Literal["ended", "grown"]) -> bytes:
    entries = await connection.call("XREVRANGE", connection.keys(stream), "+", "-", "COUNT", 1)
    return entries[0][0] if entries else b"0-0"


async def entries_after(
    connection: Connection, stream: Literal["ended", "grown"], entry: bytes, block: float
) -> list[Ended]:
    command = ("XREAD", "COUNT", 8 * BATCH_JOBS, "BLOCK", int(block * 1000))
    return _parse(await connection.call(*command, "STREAMS", connection.keys(stream), entry, block=block))


async def set_group(connection: Connection, group: str, *, exists: bool) -> None:
    await run(connection, "group", {"group": group, "exists": exists})


async def drop_group(connection: Connection, group: str) -> None:
    await set_group(connection, group, exists=False)
    # What the remaining groups have acknowledged was waiting for this one alone.
    start, has_groups = b"-", await connection.call("EXISTS", connection.keys("groups"))
    while has_groups and (
        page := await connection.call("XRANGE", connection.keys("ended"), start, "+", "COUNT", BATCH_JOBS)
    ):
        await run(connection, "read", {"ids": [item.id for item in _parse([(b"", page)])], "unless_held": True})
        start = b"(" + page[-1][0]


async def deliver(connection: Connection, group: str, after: bytes | None, block: float) -> list[Ended]:
    """New endings for the group or, given `after`, the unacknowledged ones that follow that entry."""
    command = ("XREADGROUP", "GROUP", group, _CONSUMER, "COUNT", BATCH_JOBS, "BLOCK", int(block * 1000))
    try:
        reply = await connection.call(*command, "STREAMS", connection.keys("ended"), after or ">", block=block)
    except ResponseError as error:
        if not str(error).startswith("NOGROUP"):
            raise
        await set_group(connection, group, exists=True)
        return []
    return _parse(reply)


async def ack(connection: Connection, group: str, ids: Sequence[str]) -> int:
    return sum([await run(connection, "ack", {"group": group, "ids": batch}) for batch in batches(ids)])


def _parse(reply: Any) -> list[Ended]:
    ended = []
    for entry, flat in reply[0][1] if reply else ():
        fields = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
        size = fields.get(b"bytes", b"")
        ended.append(Ended(fields.get(b"id", b"").decode(errors="replace"), int(size) if size.isdigit() else 0, entry))
    return ended


async def _decode(id: str, payload: bytes) -> Result:
    try:
        if blobs.is_pointer(payload):
            payload = await asyncio.to_thread(blobs.load, payload)
        return decode_result(payload)
    except CorruptRecord as error:
        # Raising would keep the reader from every result behind this one.
        return Result(id=id, status="failed", error=Failure("corrupt_result", str(error)), prompt_ids=_NO_TOKENS)


def _without_rollouts(status: JobStatus, spec: bytes | None) -> Result:
    try:
        job = decode_job(spec or b"")
    except CorruptRecord:
        job = None
    return Result(
        id=status.id,
        status=cast(Ending, status.state),
        error=Failure(status.error_code or status.state, status.error or ""),
        prompt_ids=np.asarray(job.prompt, np.int32) if job and isinstance(job.prompt, np.ndarray) else _NO_TOKENS,
        meta=job.meta if job else None,
        worker=status.worker,
        attempts=status.attempts,
        run=status.run,
        adapter=status.adapter,
        session=status.session,
        tag=status.tag,
    )
