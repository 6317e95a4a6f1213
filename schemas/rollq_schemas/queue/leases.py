"""What workers do to jobs: claim, renew, checkpoint, finish and release them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import INLINE_RESULT_BYTES, Payloads, run
from rollq_schemas.results import Ending
from rollq_schemas.status import WorkerStatus

STORED, NOT_OWNER, NO_PAYLOAD = -1, -2, -3


class Terms(Struct, frozen=True, omit_defaults=True):
    """What a worker has reached, and so what it may claim."""

    epoch: int
    version: int
    without: list[str]
    last_job: int | None = None


class Claim(NamedTuple):
    id: str
    lease: str
    run: int
    attempt: int
    n: int
    crowd: int
    """How many jobs may share the engine with it, itself included. 0 is no limit."""
    checkpoints: int
    waited: float
    spec: bytes
    """Empty if it has to be fetched."""


class Pulse(NamedTuple):
    epoch: int
    has_model: bool
    pause: bytes
    lost: list[str]
    work_ready: bool
    listed: bool
    idle_others: int
    sweep_in: float
    commands: int
    trash: int
    traits: bytes


class Fault(Struct, frozen=True):
    code: str
    message: str
    max_attempts: int
    delay_ms: int
    company: int = 1
    spares_crowd: bool = False
    repeatable: bool = False
    """Whether this worker would find it again, so that only another one is worth a try."""


class Release(Struct, omit_defaults=True):
    id: str
    lease: str
    fault: Fault | None = None
    delay_ms: int = 0


class Checkpoint(Struct, kw_only=True):
    id: str
    lease: str
    payload: bytes
    tokens: int
    file: str | None = None
    announce: bool = False


class Finish(Struct, kw_only=True):
    id: str
    lease: str
    state: Ending
    payload: bytes | None = None
    file: str | None = None
    tokens: int = 0
    version: int | None = None
    oldest: int | None = None
    code: str | None = None
    message: str | None = None


class _Ending(Struct, omit_defaults=True, gc=False):
    id: str
    lease: str
    state: Ending
    tokens: str
    payload: int | str | None = None
    size: str | None = None
    version: str | None = None
    oldest: int | None = None
    file: str | None = None
    code: str | None = None
    message: str | None = None


async def claim(
    connection: Connection, worker: str, terms: Terms, *, free: int, spare: int, load: int
) -> tuple[Literal["behind", "more", "listed", "none"], list[Claim]]:
    lease = new_id()
    args = {"worker": worker, "lease": lease, "free": free, "spare": spare, "load": load}
    outcome, rows = await run(connection, "claim", args | msgspec.to_builtins(terms))
    return outcome.decode(), [
        Claim(id.decode(errors="replace"), lease, run_number, attempt, n, crowd, stored, waited / 1000, spec)
        for id, run_number, attempt, n, crowd, stored, waited, spec in rows
    ]


async def heartbeat(
    connection: Connection,
    report: WorkerStatus,
    *,
    lease: float,
    max_attempts: int,
    held: Sequence[str],
    hungry: bool,
) -> Pulse:
    args = {
        "worker": report.id,
        "lease_ms": int(lease * 1000),
        "max_attempts": max_attempts,
        "state": report.state,
        "report": msgspec.json.encode(report).decode(),
        "held": held,
        "hungry": hungry,
        # A publication must not stand on the word of a worker that serves nothing.
        "loaded": [] if report.unfit else [*filter(None, [report.weights_id]), *report.adapters.values()],
        "refused": report.refused,
    }
    if report.version is not None:
        args["version"] = report.version
    epoch, model, pause, lost, ready, listed, idle, due, *rest = await run(connection, "heartbeat", args)
    lost_ids = [id.decode(errors="replace") for id in lost]
    return Pulse(epoch, bool(model), pause, lost_ids, bool(ready), bool(listed), idle, due / 1000, *rest)


async def finish(connection: Connection, batch: Sequence[Finish], *, past_the_limit: bool = False) -> list[int]:
    """Per job: `STORED`, `NOT_OWNER`, `NO_PAYLOAD`, or the version that it is too stale for."""
    payloads = Payloads(past_the_limit=past_the_limit)
    jobs = [
        _Ending(
            *(item.id, item.lease, item.state, str(item.tokens)),
            None if item.payload is None else payloads.add(item.payload, INLINE_RESULT_BYTES),
            None if item.payload is None else str(len(item.payload)),
            None if item.version is None else str(item.version),
            *(item.oldest, item.file, item.code, item.message),
        )
        for item in batch
    ]
    outcomes: list[int] = await run(connection, "finish", {"jobs": jobs}, payloads)
    return outcomes


async def finish_if_nothing_is_unread(connection: Connection, batch: Sequence[Finish]) -> list[int] | None:
    """As `finish`, but past `maxmemory`. Staging would be refused there, so the payloads go through Lua."""
    if await connection.call("EXISTS", connection.keys("unread")):
        return None
    return await finish(connection, batch, past_the_limit=True)


async def checkpoint(connection: Connection, batch: Sequence[Checkpoint]) -> list[int]:
    """Per job: `STORED`, `NOT_OWNER` or `NO_PAYLOAD`."""
    payloads = Payloads()
    jobs = [
        {name: value for name, value in asdict(item).items() if value is not None}
        | {"payload": payloads.add(item.payload)}
        for item in batch
    ]
    outcomes: list[int] = await run(connection, "checkpoint", {"jobs": jobs}, payloads)
    return outcomes


async def release(connection: Connection, batch: Sequence[Release]) -> None:
    await run(connection, "release", {"jobs": batch})


async def leave(connection: Connection, worker: str) -> None:
    while await run(connection, "leave", {"worker": worker}):
        pass


async def next_wake(connection: Connection, worker: str, block: float) -> bytes | None:
    """`work` asks for a claim and `look` for a heartbeat."""
    reply = await connection.call("BLPOP", connection.keys("wake", worker), block, block=block)
    return reply[1] if reply else None


async def load_spec(connection: Connection, id: str) -> bytes:
    # MGET answers nil, not an error, for a key of another type.
    return (await connection.call("MGET", connection.keys("spec", id)))[0] or b""


async def done_elsewhere(connection: Connection, worker: str, ids: Sequence[str]) -> int:
    """How many of these jobs another worker has completed."""
    replies = await connection.call_all([("HMGET", connection.keys("job", id), "state", "worker") for id in ids])
    return sum(state == b"done" and owner != worker.encode() for state, owner in replies)


async def trashed_files(connection: Connection) -> list[str]:
    return [url.decode(errors="replace") for url in await connection.call("SRANDMEMBER", connection.keys("trash"), 256)]


async def forget_files(connection: Connection, urls: Sequence[str]) -> None:
    await connection.call("SREM", connection.keys("trash"), *urls)
