"""The control record together with the fleet's status, and the commands and the history that go with it.

The history is for people to read, and decides nothing about staleness. It stores only whether a version was refused.
Every other status follows from the control record.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rollq_schemas.control import (
    WEIGHTS_SLOT,
    CallName,
    Command,
    ControlRecord,
    Model,
    Pin,
    Reply,
    TransferCall,
    WeightVersion,
    adapter_of,
    adapter_slot,
    as_json,
    by_slot,
    sequence_of,
)
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection, as_dict, free_memory
from rollq_schemas.queue.control_record import Change, CheckedRecord, history_entry
from rollq_schemas.queue.readers import Reader
from rollq_schemas.queue.replicas import replicas_in_sync
from rollq_schemas.queue.scripts import run
from rollq_schemas.results import TERMINAL_STATES
from rollq_schemas.status import (
    PublicationStatus,
    QueueSettings,
    QueueStatus,
    RedisStatus,
    TagCounts,
    WorkerStatus,
    describe_state,
    name_version,
)
from rollq_schemas.text import redact, redact_url

__all__ = ["Change", "Control", "Snapshot", "as_json"]

_COUNTS = ("queued", "running", *TERMINAL_STATES, "tokens", "unread_bytes", "kept_bytes", "backlog_bytes")
# A caller deletes its replies, so this only clears up after one that has died.
_REPLY_SECONDS = 600
# An episode that waits for room asks again sooner than this.
_WAITING_MS = 3000

_decode_weights = msgspec.json.Decoder(WeightVersion).decode
# Lua knows no integers, and writes a large one with an exponent.
_decode_entry = msgspec.json.Decoder(PublicationStatus, strict=False).decode


class Snapshot(NamedTuple):
    control: ControlRecord
    status: QueueStatus
    last_job: int
    fallbacks: list[WeightVersion]
    """What the record may revert to if pending versions are refused, and what pins keep."""
    confirmed: dict[str, WeightVersion]
    """By slot, the newest version that a worker has loaded."""


def _read_history(
    text: bytes, control: ControlRecord, pending: Mapping[str, WeightVersion | None]
) -> PublicationStatus:
    """`pending` has, for each slot whose version no worker has loaded yet, the last one that a worker did load."""
    entry = _decode_entry(text)
    slot = WEIGHTS_SLOT if entry.adapter is None else adapter_slot(entry.adapter)
    status, wanted = entry.fate, control.published(slot)
    if status != "refused":
        if wanted and wanted.undoes(entry.version, entry.weights_id):
            status = "undone"
        elif (loaded := pending.get(slot, wanted)) and loaded.weights_id == entry.weights_id:
            status = "in_force"
        else:
            status = "pending" if wanted and wanted.weights_id == entry.weights_id else "replaced"
    return replace(entry, fate=status, source=entry.source and redact_url(entry.source))


def _read_report(
    text: bytes, is_silent: int, has_missed: int, *, control: ControlRecord, confirmed: Mapping[str, WeightVersion]
) -> WorkerStatus:
    """A worker cannot say that it is frozen, or what the others have, so that is added here."""
    worker = msgspec.json.decode(text, type=WorkerStatus)
    worker = replace(worker, pin=control.pinned_workers.get(worker.id), is_silent=bool(is_silent))
    own, held = control.under(worker.pin), {worker.weights_id, *worker.adapters.values()}
    is_excused = worker.state in ("starting", "stopping") or control.sleep_of(worker.id)
    for slot, wanted in () if is_excused else by_slot(own).items():
        # Sound workers, too, lack the confirmed version while they load a pending one.
        due = wanted if worker.pin else confirmed.get(slot)
        if due and due.weights_id not in held and (due is wanted or (slot == WEIGHTS_SLOT and has_missed)):
            state = "it has yet to report on it" if describe_state(worker) == "serving" else ""
            why = worker.refused.get(due.weights_id) or state or f"it is {describe_state(worker)}"
            return replace(worker, lag=f"lacks {name_version(due.version, adapter_of(slot))}: {why}")
    return replace(worker, lag=f"is {describe_state(worker)}") if worker.is_silent else worker


def _redis_status(info: Mapping[str, str], lost_ms: str | None, now_ms: int) -> RedisStatus:
    replicas, free = replicas_in_sync(info), free_memory(info)
    return RedisStatus(
        replicas=replicas,
        # Redis keeps its replication backlog for an hour after its last replica has left, or after a failover.
        lacks_replica=info.get("role") == "master" and info.get("repl_backlog_active") == "1" and not replicas,
        maxmemory=int(info.get("maxmemory", 0)),
        is_full=free is not None and free < 0,
        seconds_since_loss=None if lost_ms is None else (now_ms - int(lost_ms)) / 1000,
    )


class Control(CheckedRecord):
    """With a `pin`, it reads the record and the fleet as that pin has them."""

    def __init__(self, connection: Connection, pin: str = "") -> None:
        super().__init__(connection, pin)
        self.model_names: set[str] = set()
        """What workers have called the model in any snapshot so far. The names outlast a time without workers."""

    async def snapshot(self, *, tags: bool = False) -> Snapshot:
        info, reply = await self._redis.info(), await run(self._redis, "status", {"tags": tags})
        fields, flat_counts, flat_settings, reports, tagged, parked, pending, overtaken, entries, groups, more = reply
        open_episodes, kept_episodes, waiting_agents, now_ms = more
        control, counts = self._observe(fields := as_dict(fields)), as_dict(flat_counts)
        if await self._restore(control, fields):
            return await self.snapshot(tags=tags)
        try:
            confirmed = {slot: _decode_weights(record) if record else None for slot, record in as_dict(pending).items()}
            unconfirmed = (record for text in overtaken for record in msgspec.json.decode(text, type=list[str]))
            fallbacks = [*filter(None, confirmed.values()), *map(_decode_weights, filter(None, unconfirmed))]
            fallbacks += (one for pin in control.pins.values() for one in by_slot(pin).values())
            loaded = {slot: one for slot, one in (by_slot(control) | confirmed).items() if one}
            workers = (_read_report(*report, control=control, confirmed=loaded) for report in reports)
            status = QueueStatus(
                queue=f"{self._keys.queue}#{control.pin}" if control.pin else self._keys.queue,
                **{name: int(counts.get(name, 0)) for name in _COUNTS},
                paused=None in control.pauses,
                asleep=None in control.sleeps,
                model=redact(control.model.name) if control.model else None,
                version=control.weights.version if control.weights else None,
                weights_id=control.weights.weights_id if control.weights else None,
                adapters={name: adapter.version for name, adapter in control.adapters.items()},
                paused_adapters=sorted(control.paused_adapters),
                tags={tag.decode(): TagCounts(total - busy, busy) for tag, total, busy in sorted(tagged)},
                workers=sorted((w for w in workers if control.pin in ("", w.pin)), key=lambda w: w.id),
                settings=msgspec.convert(as_dict(flat_settings), QueueSettings, strict=False),
                held_back=parked > 0,
                stored_bytes=int(counts.get("stored_bytes", 0)) + int(counts.get("bulky_bytes", 0)),
                groups=sorted(group.decode() for group in groups),
                publications=[] if control.pin else [_read_history(entry, control, confirmed) for entry in entries],
                open_episodes=open_episodes,
                ended_episodes=max(0, kept_episodes - open_episodes),
                episode_bytes=int(counts.get("episode_bytes", 0)),
                episodes_wait=now_ms - int(counts.get("episodes_wait_ms", 0)) < _WAITING_MS and bool(kept_episodes),
                waiting_agents=waiting_agents,
                redis=_redis_status(info, counts.get("lost_writes_ms"), now_ms),
            )
        except (msgspec.MsgspecError, ValueError) as error:
            raise CorruptRecord(f"the status of the queue does not decode: {error}") from error
        self.model_names.update(name for worker in status.workers for name in worker.model_names)
        return Snapshot(control, status, int(counts.get("accepted", 0)), fallbacks, loaded)

    async def begin_pin(self, seen: ControlRecord, lease: Reader, pin: Pin, workers: int) -> bool:
        """Returns False if the record has changed since it was `seen`, or too few workers can be spared."""
        ids = [one.weights_id for one in by_slot(pin).values()]
        args = {"epoch": seen.epoch, "pin": lease.name, "lease_ms": lease.lease_ms, "workers": workers, "ids": ids}
        # Workers keep the model that they started with.
        args |= {"record": as_json(pin), "can_be_loaded": pin.weights.has_files or not sequence_of(ids[0])}
        return bool(await run(self._redis, "pin", args))

    async def configure(self, changes: Mapping[str, float]) -> None:
        await run(self._redis, "configure", {name: str(value) for name, value in changes.items()})

    async def join(self, model: Model, first: WeightVersion, fingerprint: str) -> None:
        args = {"model": as_json(model), "record": as_json(first), "weights_id": first.weights_id}
        args["fingerprint"] = fingerprint
        await run(self._redis, "join", args | {"entry": history_entry(WEIGHTS_SLOT, first, is_start=True)})

    async def record_traits(self, traits: Mapping[str, str], replaced: Mapping[str, str]) -> None:
        """This takes effect only if the queue has no traits yet, or still has `replaced`."""
        await run(self._redis, "traits", {"traits": as_json(traits), "replaced": as_json(replaced)})

    @property
    def forget_traits_command(self) -> str:
        """What an operator types into redis-cli to make the queue take a worker's traits anew."""
        return f"HDEL '{self._keys('control')}' traits"

    async def record_fingerprint(self, weights_id: str, fingerprint: str) -> str:
        """The first worker to read a source fixes what its weights id stands for. Returns the one that holds."""
        field = self._keys("control"), f"pin:{weights_id}"
        winner: bytes = await run(self._redis, "transaction", [("HSETNX", *field, fingerprint), ("HGET", *field)])
        return winner.decode(errors="replace")

    async def send_command(self, workers: Sequence[str], command: Command) -> None:
        await run(self._redis, "command", {"workers": workers, "command": as_json(command)})

    async def next_command(self, worker: str) -> tuple[str, Command] | None:
        """The oldest unanswered command, with the text that `send_reply` needs. Unreadable ones are dropped."""
        key = self._keys("commands", worker)
        while (text := await self._redis.call("LINDEX", key, 0)) is not None:
            with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                return text.decode(), msgspec.json.decode(text, type=Command)
            await self._redis.call("LREM", key, 0, text)
        return None

    async def send_reply(self, worker: str, text: str, id: str, reply: Reply) -> None:
        """Take the command `text` off the worker's list, and store its reply."""
        key, encoded = self._keys("replies", id), msgspec.json.encode(reply, enc_hook=repr).decode()
        store = [("HSET", key, worker, encoded), ("EXPIRE", key, _REPLY_SECONDS)]
        await run(self._redis, "transaction", [("LREM", self._keys("commands", worker), 0, text), *store])

    async def read_replies(self, id: str) -> dict[str, Reply]:
        replies = as_dict(await self._redis.call("HGETALL", self._keys("replies", id)))
        return {worker: msgspec.json.decode(text, type=Reply) for worker, text in replies.items()}

    async def drop_command(self, workers: Sequence[str], command: Command) -> None:
        """Remove the replies, and the command itself where it has not been taken up."""
        unsent = [("LREM", self._keys("commands", worker), 0, as_json(command)) for worker in workers]
        await self._redis.call_all([*unsent, ("UNLINK", self._keys("replies", command.id))])

    async def add_transfer_call(self, weights: WeightVersion, name: CallName, info: object = None) -> str:
        """Append a call to a transfer, whose members read the list as it grows. Returns the id for their replies."""
        assert weights.transfer is not None
        call = TransferCall(new_id(), name, info)
        # The members wait for a call until the timeout, and then as long again for its work.
        key, seconds = self._keys("transfer", weights.weights_id), int(2 * weights.transfer.timeout) + 60
        await run(self._redis, "transaction", [("RPUSH", key, as_json(call)), ("EXPIRE", key, str(seconds))])
        return call.id

    async def transfer_calls(self, weights_id: str, start: int) -> list[TransferCall]:
        """A call whose reply from Redis was lost is there twice."""
        texts = await self._redis.call("LRANGE", self._keys("transfer", weights_id), start, -1)
        return [msgspec.json.decode(text, type=TransferCall) for text in texts]

    async def adapters_in_use(self, names: Sequence[str]) -> set[str]:
        """Those of these adapters that an unfinished job names."""
        return {name.decode() for name in await run(self._redis, "adapters_in_use", {"names": names})}

    async def are_healthy(self, names: Sequence[str]) -> list[bool]:
        """For each worker's name, whether the key that `arq --check` reads is there."""
        return [key is not None for key in await self._redis.call("MGET", *(self._keys("health", n) for n in names))]
