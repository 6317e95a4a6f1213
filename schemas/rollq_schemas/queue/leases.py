"""What workers do to jobs: claim, renew, checkpoint, finish and release them.

A claim gives its jobs a random lease token, and the script of every later write checks that token. One heartbeat renews
all of a worker's leases, and tells it which jobs it has lost. A lease does not end merely because its time has passed:
a live worker has to requeue its jobs, by the rule in lib/faults.lua, so an outage of Redis costs no job an attempt.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from rollq_schemas.codec.envelope import Payload
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.routing import Claimant, Survey, hidden_owners, route
from rollq_schemas.queue.routing import ClaimFilter as ClaimFilter
from rollq_schemas.queue.scripts import (
    BATCH_BYTES,
    BATCH_JOBS,
    INLINE_BYTES,
    INLINE_RESULT_BYTES,
    Payloads,
    batches,
    run,
)
from rollq_schemas.results import TerminalState
from rollq_schemas.status import UpdateCost, WorkerStatus

STORED, NOT_OWNER, NO_PAYLOAD, UNDONE = -1, -2, -3, -4
Record = TypeVar("Record", "Checkpoint", "Finish")
# This bounds what one call has to send again after a broken connection.
_STAGED_BYTES_AT_ONCE = 32 * 1024 * 1024
_decode_survey = msgspec.json.Decoder(Survey, strict=False).decode


class Claim(NamedTuple):
    id: str
    lease: str
    run: int
    attempt: int
    n: int
    max_co_scheduled: int
    """How many jobs may share the engine with it, itself included. 0 is no limit."""
    crash_count: int
    """How often it has been suspected of crashing an engine or a worker."""
    checkpoints: int
    waited: float
    spec: bytes
    """The encoded job. It is empty if the job is so large that it has to be fetched."""


class StepTime(Struct, frozen=True, array_like=True):
    """An engine's step, and its load then."""

    seconds: float
    samples: Annotated[int, Meta(gt=0)]
    context: Annotated[int, Meta(gt=0)]
    """The tokens of all those samples."""


class PeerSpeed(Struct, frozen=True, array_like=True):
    is_slow: bool
    steps: list[StepTime]


class Heartbeat(Struct, kw_only=True):
    """What a worker says beside its report. heartbeat.lua explains the fields."""

    lease_ms: int
    max_attempts: int
    held: Sequence[str]
    has_room: bool
    own_fields: Mapping[str, str]
    costs: Sequence[tuple[str, UpdateCost]]
    uploads: str
    takes_trash: bool
    speed: PeerSpeed
    wants_peers: bool


class HeartbeatReply(NamedTuple):
    """heartbeat.lua explains the fields."""

    lost: list[str]
    aborted: list[str]
    all_aborted: int
    sweep_in: float
    peers: list[PeerSpeed]
    epoch: int
    has_model: int
    pause: bytes
    engine_config: bytes
    is_left_behind: int
    work_ready: int
    listed: int
    idle_others: int
    commands: int
    trash: list[bytes]
    sweeps_store: int


class Fault(Struct, frozen=True):
    code: str
    message: str
    max_attempts: int
    delay_ms: int
    co_scheduled: int = 1
    """The number of jobs that it hit."""
    is_crash: bool = False
    """Whether it costs no attempt to a job that was not alone, and makes the job a suspect only if it comes again."""
    repeatable: bool = False
    """Whether this worker would find it again, so that only another one is worth a try."""
    cleared: bool = False
    """Whether the job was a suspect, and had run for long enough to be one no more."""


class Release(Struct, omit_defaults=True):
    id: str
    lease: str
    fault: Fault | None = None
    delay_ms: int = 0
    to_anyone: bool = False
    """The job no longer prefers this worker."""
    to_another: bool = False
    """It even avoids this worker."""


class Checkpoint(Struct, kw_only=True, omit_defaults=True):
    id: str
    lease: str
    payload: Payload
    size: int
    """The bytes of the record, of which the payload may be only a pointer."""
    tokens: int
    file: str | None = None
    announce: bool = False
    """Someone may be streaming the job."""


class Finish(Struct, kw_only=True, omit_defaults=True):
    id: str
    lease: str
    state: TerminalState
    payload: Payload | None = None
    size: int = 0
    file: str | None = None
    tokens: int = 0
    versions: Sequence[int] = ()
    """Those of its tokens, oldest first."""
    made_by: list[tuple[int, str]] | None = None
    """The version and the id of its tokens' weights, if it has a `max_staleness`."""
    code: str | None = None
    message: str | None = None
    is_turn: bool = False
    """An open episode waits for it."""


_decode_speed = msgspec.json.Decoder(PeerSpeed).decode


def _cost(item: Checkpoint | Finish) -> int:
    """Its share of a batch's bytes. Large payloads do not pass through Lua, so they count for less."""
    size = len(item.payload or b"")
    return size if size <= INLINE_BYTES else max(1, size * BATCH_BYTES // _STAGED_BYTES_AT_ONCE)


def _claims(rows: Iterable[Sequence[Any]], lease: str) -> list[Claim]:
    return [
        Claim(id.decode(errors="replace"), lease, run, attempt, n, most, crashes, stored, waited_ms / 1000, spec)
        for id, run, attempt, n, most, crashes, stored, waited_ms, spec in rows
    ]


class Leases:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._keys = connection.keys

    async def claim(self, me: Claimant) -> tuple[Literal["behind", "more", "listed", "none"], list[Claim], float]:
        """Take jobs by the rules of routing.py.

        The outcome is `behind` (read the control record first), `more` (claim again when there is room), `listed`
        (Redis will wake the worker) or `none`. The last value is the seconds after which a job that is left to another
        worker may be taken.
        """
        allowed, free, cache = me.allowed, me.free, me.cache
        args = {"worker": me.worker, "epoch": allowed.epoch, "pin": allowed.pin, "load": me.load}
        view = {
            "version": allowed.version,
            # Each job that is shown costs Redis a lookup. A depth of 0 still shows the first of each lane.
            "depth": min(BATCH_JOBS, free + me.spare, BATCH_JOBS if cache is None else cache.new_jobs),
            "by_prefix": cache is not None,
            "hidden_owners": hidden_owners(cache),
            "idle_below": free if (cache is None or cache.new_jobs) and not me.slow_step else 0,
            "is_slow": bool(me.slow_step),
        }
        if (reply := await run(self._redis, "survey", args | view)) is None:
            return "behind", [], math.inf
        survey = _decode_survey(reply.decode(errors="replace"))
        plan = route(survey, me)
        lease, is_listed, is_met, rows = new_id(), survey.is_listed, True, []
        if plan.picks or (plan.leaves_work and survey.idle_loads) or is_listed != (plan.may_idle and free > 0):
            args |= {"lease": lease, "free": free, "by_prefix": survey.by_prefix}
            args |= {"picks": plan.picks, "room": plan.room, "may_idle": plan.may_idle, "leaves_work": plan.leaves_work}
            if (reply := await run(self._redis, "claim", args)) is None:
                return "behind", [], math.inf
            is_listed, is_met, rows = reply
        claims = _claims(rows, lease)
        return "listed" if is_listed else "more" if plan.has_more or not is_met else "none", claims, plan.retry_in

    async def claim_aborted(self, worker: str, pin: str) -> list[Claim]:
        args = {"worker": worker, "pin": pin, "lease": (lease := new_id()), "aborted": True, "picks": []}
        return _claims(reply[2], lease) if (reply := await run(self._redis, "claim", args)) else []

    async def heartbeat(self, report: WorkerStatus, beat: Heartbeat) -> HeartbeatReply:
        args = asdict(beat) | {
            "worker": report.id,
            "state": report.state,
            "report": msgspec.json.encode(report).decode(),
            "pin": report.pin or "",
            # A worker that serves nothing must not be the one that confirms a weight version.
            "loaded": [] if report.unfit else [*filter(None, [report.weights_id]), *report.adapters.values()],
            "refused": report.refused,
            "slots": report.slots,
            "speed": msgspec.json.encode(beat.speed).decode() if beat.speed.steps else "",
            "is_slow": beat.speed.is_slow,
        }
        if report.version is not None:
            args["version"] = report.version
        lost, aborted, all_aborted, sweep_in_ms, peers, *rest = await run(self._redis, "heartbeat", args)
        lost, aborted = ([id.decode(errors="replace") for id in ids] for ids in (lost, aborted))
        return HeartbeatReply(lost, aborted, all_aborted, sweep_in_ms / 1000, list(map(_decode_speed, peers)), *rest)

    @staticmethod
    def first_batch(records: Iterable[Record], *, redis_is_full: bool = False) -> list[Record]:
        """As many of the first as one call can write. At maxmemory a few may fit where many do not."""
        return next(batches(records, (lambda item: len(item.payload or b"")) if redis_is_full else _cost), [])

    async def finish(self, batch: Sequence[Finish], *, past_the_limit: bool = False) -> list[int]:
        """Returns for each job `STORED`, `NOT_OWNER`, `NO_PAYLOAD`, `UNDONE`, or a staleness that is too high."""
        payloads = Payloads(past_the_limit=past_the_limit)
        jobs = [
            item if item.payload is None else replace(item, payload=payloads.add(item.payload, INLINE_RESULT_BYTES))
            for item in batch
        ]
        outcomes: list[int] = await run(self._redis, "finish", {"jobs": jobs}, payloads)
        return outcomes

    async def finish_if_reading_cannot_help(self, batch: Sequence[Finish]) -> list[int] | None:
        """As `finish`, but past `maxmemory`. Staging would be refused there, so the payloads go through Lua.

        Open episodes make room only by ending, so their turns do not wait for any reader.
        """
        if not all(item.is_turn for item in batch) and await self._redis.call("EXISTS", self._keys("unread")):
            return None
        return await self.finish(batch, past_the_limit=True)

    async def checkpoint(self, batch: Sequence[Checkpoint]) -> list[int]:
        """Returns for each job `STORED`, `NOT_OWNER` or `NO_PAYLOAD`."""
        payloads = Payloads()
        jobs = [replace(item, payload=payloads.add(item.payload)) for item in batch]
        outcomes: list[int] = await run(self._redis, "checkpoint", {"jobs": jobs}, payloads)
        return outcomes

    async def release(self, releases: Iterable[Release]) -> None:
        for batch in batches(releases):
            await run(self._redis, "release", {"jobs": batch})

    async def leave(self, worker: str) -> None:
        while await run(self._redis, "leave", {"worker": worker}):
            pass

    async def next_wake(self, worker: str, block: float) -> bytes | None:
        """`work` asks for a claim and `look` for a heartbeat."""
        reply = await self._redis.call("BLPOP", self._keys("wake", worker), block, block=block)
        return reply[1] if reply else None

    async def done_elsewhere(self, worker: str, ids: Sequence[str]) -> int:
        """How many of these jobs another worker has completed."""
        replies = await self._redis.call_all([("HMGET", self._keys("job", id), "state", "worker") for id in ids])
        return sum(state == b"done" and owner != worker.encode() for state, owner in replies)
