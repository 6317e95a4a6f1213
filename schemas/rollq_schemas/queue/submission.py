"""What clients do to jobs: submit, cancel, retry, purge and list them."""

from collections.abc import AsyncIterator, Sequence
from operator import attrgetter
from typing import Any, Literal

import msgspec

from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import new_id, sample_count
from rollq_schemas.queue.connection import Connection, as_dict
from rollq_schemas.queue.scripts import Payloads, batches, run
from rollq_schemas.status import JobStatus

Acceptance = Literal["new", "known", "conflict", "full"]


class _Kind(msgspec.Struct, frozen=True, omit_defaults=True):
    """What most jobs of a batch share, as it stands in their hashes."""

    settings: str
    n: str
    priority: str
    tag: str | None = None
    adapter: str | None = None
    session: str | None = None
    min_version: str | None = None
    max_staleness: str | None = None
    deadline: str | None = None


_options = attrgetter(*_Kind.__struct_fields__[2:])


def _as_text(value: object) -> Any:
    return value if value is None else f"{value:.14g}" if isinstance(value, float) else str(value)


async def submit(connection: Connection, batch: Sequence[EncodedJob]) -> list[Acceptance]:
    """Submit one of `batches`. Raises `RedisFull`."""
    payloads, kinds = Payloads(), dict[tuple[object, ...], int]()
    args = {
        "ids": [item.job.id for item in batch],
        "digests": [item.digest for item in batch],
        "sizes": [str(len(item.payload)) for item in batch],
        "payloads": [payloads.add(item.payload) for item in batch],
        "kind_of": [
            kinds.setdefault((item.settings, sample_count(item.job), *_options(item.job)), len(kinds) + 1)
            for item in batch
        ],
        "kinds": [_Kind(*map(_as_text, kind)) for kind in kinds],
    }
    return [outcome.decode() for outcome in await run(connection, "submit", args, payloads)]


async def cancel(connection: Connection, ids: Sequence[str]) -> list[str]:
    return [id.decode() for batch in batches(ids) for id in await run(connection, "cancel", {"ids": batch})]


async def cancel_tag(connection: Connection, tag: str) -> list[str]:
    cancelled: list[str] = []
    while batch := await run(connection, "cancel", {"tag": tag}):
        cancelled += (id.decode() for id in batch)
    return cancelled


async def retry(connection: Connection, ids: Sequence[str]) -> list[str]:
    token = new_id()
    return [
        id.decode() for batch in batches(ids) for id in await run(connection, "retry", {"ids": batch, "token": token})
    ]


async def purge(connection: Connection, ids: Sequence[str] | None) -> int:
    """Forget ended jobs: those of `ids`, or all."""
    if ids is not None:
        return sum([(await run(connection, "purge", {"ids": batch}))[0] for batch in batches(ids)])
    total, seen = 0, 1
    while seen:
        purged, seen = await run(connection, "purge", {})
        total += purged
    return total


async def sweep(connection: Connection, worker: str | None = None, *, starved: bool = False) -> bool:
    """Handle a batch of what has fallen due. True if more may be."""
    args = {"starved": starved} if worker is None else {"starved": starved, "worker": worker}
    return bool(await run(connection, "sweep", args))


def parse_job_status(id: str, flat: Sequence[bytes]) -> JobStatus:
    try:
        return msgspec.convert({**as_dict(flat), "id": id}, JobStatus, strict=False)
    except msgspec.ValidationError as error:
        raise CorruptRecord(f"the hash of job {id!r} is not valid: {error}") from error


async def job_statuses(connection: Connection, ids: Sequence[str]) -> list[JobStatus]:
    """Those of `ids` that Redis knows."""
    statuses = []
    for batch in batches(ids):
        hashes = await connection.call_all([("HGETALL", connection.keys("job", id)) for id in batch])
        statuses += [parse_job_status(id, flat) for id, flat in zip(batch, hashes, strict=True) if flat]
    return statuses


async def scan_ids(connection: Connection) -> AsyncIterator[list[str]]:
    """The ids of all jobs, a page at a time. As with SCAN, one may come twice."""
    prefix, cursor = connection.keys("job"), b"0"
    while True:
        cursor, keys = await connection.call("SCAN", cursor, "MATCH", prefix + "*", "COUNT", 2000)
        yield [key.decode(errors="replace").removeprefix(prefix) for key in keys]
        if int(cursor) == 0:
            return
