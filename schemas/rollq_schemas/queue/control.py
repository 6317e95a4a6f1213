"""Reading and changing the control record, and the commands and the history that go with it.

A change is a compare-and-set on the record's epoch. A client also remembers the versions that it has seen. If one has
gone down, and no script has noted that as intended, Redis has lost writes. Whatever reads the record
then puts back the versions that this client published itself.

The history is for people to read, and decides nothing about staleness. It stores only whether a version was refused.
Every other status follows from the control record.
"""

import contextlib
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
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
    parse_control,
    sequence_of,
)
from rollq_schemas.episodes import BASE
from rollq_schemas.errors import CorruptRecord, RedisUnavailable
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection, as_dict, free_memory
from rollq_schemas.queue.own_versions import Own, OwnVersions, lowered_at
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

log = logging.getLogger("rollq")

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


class Change(NamedTuple):
    fields: Mapping[str, str]
    """An empty value removes its field."""
    publish: tuple[str, WeightVersion] | None = None
    is_rollback: bool = False
    """The publisher means to go back, even from a version that Redis has lost."""


class Known(NamedTuple):
    """The queue had this version when its control record had this epoch."""

    version: int
    epoch: int


def as_json(record: object) -> str:
    return msgspec.json.encode(record).decode()


def _version(control: ControlRecord, name: str) -> int:
    weights = control.weights if name == BASE else control.adapters.get(name)
    return weights.version if weights else 0


def _is_lost(name: str, known: Known, control: ControlRecord, fields: Mapping[str, str]) -> bool:
    lowered = lowered_at(adapter_slot(name) if name else WEIGHTS_SLOT, control, fields)
    return _version(control, name) < known.version and lowered <= known.epoch


def _history_entry(slot: str, weights: WeightVersion, *, is_start: bool = False) -> str:
    kind = "start" if is_start else "delta" if weights.chain else "transfer" if weights.transfer else "checkpoint"
    source = weights.locations()[-1] if weights.has_files else None
    entry = {"version": weights.version, "weights_id": weights.weights_id, "adapter": adapter_of(slot) or None}
    entry |= {"fate": "pending", "kind": kind, "source": source, "stamp": weights.stamp}
    return as_json({name: value for name, value in entry.items() if value is not None})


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


def _slots(record: ControlRecord | Pin) -> dict[str, WeightVersion | None]:
    return {WEIGHTS_SLOT: record.weights, **{adapter_slot(name): one for name, one in record.adapters.items()}}


def _read_report(
    text: bytes, is_silent: int, has_missed: int, *, control: ControlRecord, confirmed: Mapping[str, WeightVersion]
) -> WorkerStatus:
    """A worker cannot say that it is frozen, or what the others have, so that is added here."""
    worker = msgspec.json.decode(text, type=WorkerStatus)
    worker = replace(worker, pin=control.pinned_workers.get(worker.id), is_silent=bool(is_silent))
    own, held = control.under(worker.pin), {worker.weights_id, *worker.adapters.values()}
    is_excused = worker.state in ("starting", "stopping") or control.sleep_of(worker.id)
    for slot, wanted in () if is_excused else _slots(own).items():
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


class Control:
    """With a `pin`, it reads the record and the fleet as that pin has them."""

    def __init__(self, connection: Connection, pin: str = "") -> None:
        self._redis, self.pin = connection, pin
        self._keys = connection.keys
        self.published: dict[str, WeightVersion] = {}
        """By slot, the latest that was published through this object."""
        self.model_names: set[str] = set()
        """What workers have called the model in any snapshot so far. The names outlast a time without workers."""
        self.known: dict[str, Known] = {}
        """By adapter, or `BASE`, the version that this object has last published or seen. A loss does not lower it."""
        self.own = OwnVersions()

    def known_version(self, name: str) -> int:
        return known.version if (known := self.known.get(name)) else 0

    async def read(self) -> ControlRecord:
        return await self.read_checked(())

    async def read_checked(self, names: Collection[str] = (BASE,)) -> ControlRecord:
        """Raises `RedisUnavailable` if Redis has lost the known version of any of these weights."""
        # What becomes known while the reply is on its way may rightly be ahead of it.
        before = {name: known for name in names if (known := self.known.get(name))}
        fields = as_dict(await self._redis.call("HGETALL", self._keys("control")))
        if await self._restore(control := self._observe(fields), fields):
            return await self.read_checked(names)
        # Another reader may have found meanwhile that the workers refused a version that was put back.
        since = [(name, known) for name in before if (known := self.known.get(name)) and known.epoch <= control.epoch]
        for name, known in (*before.items(), *since):
            if _is_lost(name, known, control, fields):
                raise RedisUnavailable(
                    f"Redis at {self._redis.address} has lost writes: the queue {self._keys.queue!r} had "
                    f"{name_version(known.version, name)}, and is back at version {_version(control, name)}; publish "
                    f"the weights again as version {known.version} or higher, or a lower one with rollback=True"
                )
        return control

    async def check_versions(self, versions: Iterable[tuple[str, int]]) -> None:
        """Weights of another version than the known one are newer, merely stale, or the sign of a loss."""
        if not self.pin and (names := {name for name, version in versions if version != self.known_version(name)}):
            await self.read_checked(names)

    def _observe(self, fields: dict[str, str]) -> ControlRecord:
        control = parse_control(fields)
        if self.pin:
            return control.under(self.pin)
        for name in {BASE, *control.adapters, *self.known}:
            known = self.known.get(name)
            # Replies may overtake each other, so an older record teaches nothing.
            if known and (control.epoch < known.epoch or _is_lost(name, known, control, fields)):
                continue
            if not (version := _version(control, name)):
                self.known.pop(name, None)
            else:
                self.known[name] = Known(version, control.epoch)
        return control

    async def _restore(self, control: ControlRecord, fields: Mapping[str, str]) -> bool:
        """Put back the versions and the pauses that Redis has lost. Returns whether to read the record again."""
        for slot in sorted({*self.own.by_slot, *_slots(control)}, reverse=True) if self.own.ids else ():
            own, rejection = self.own.by_slot.get(slot), control.rejections.get(slot)
            if own and self.own.is_lost(slot, control, fields):
                # Any change makes the workers accept the record, so an adapter waits for another's lost base weights.
                if slot != WEIGHTS_SLOT and (base := self.known.get(BASE)) and _is_lost(BASE, base, control, fields):
                    return False
                # Redis has also lost count of the jobs, so no job may pass for one that came before these weights.
                again = Change(self.own.lost_fields(slot, control, fields), (slot, replace(own.weights, last_job=0)))
                if (epoch := await self._change(control, again, was_lost=True)) is not None:
                    self.own.by_slot[slot] = Own(own.weights, epoch, own.fingerprint, is_restored=True)
                    what = name_version(own.weights.version, adapter_of(slot))
                    log.warning("Redis has lost writes, so this client has published %s again", what)
                return True
            if own and own.is_restored and rejection and rejection.weights_id == own.weights.weights_id:
                # The workers could not load it again, so the loss stands, though the record went back on purpose.
                self.known[adapter_of(slot)] = Known(own.weights.version, control.epoch)
                self.own.by_slot.pop(slot, None)
                return True
            self.own.follow(slot, control)
        lacks_weights = any(_is_lost(name, known, control, fields) for name, known in self.known.items())
        if self.own.has_lost_a_change(fields) and not lacks_weights:
            # Even an empty change is made, or a pause that someone later sets by hand would look like the loss.
            if (epoch := await self._change(control, Change(self.own.differing(fields)), was_lost=True)) is not None:
                self.own.note({}, epoch, None)
                log.warning("Redis has lost writes, so this client has set the pauses and sleeps as they were")
            return True
        self.own.follow_fields(control, fields)
        return False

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
            fallbacks += (one for pin in control.pins.values() for one in _slots(pin).values() if one)
            loaded = {slot: one for slot, one in (_slots(control) | confirmed).items() if one}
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

    async def change(self, seen: ControlRecord, change: Change) -> int | None:
        """Returns the new epoch, or None if someone else has changed the record since it was `seen`."""
        if change.publish is not None:
            slot, weights = change.publish
            name = adapter_of(slot)
            # Numbering on from what a loss has left would give old numbers to new weights.
            if _version(seen, name) < weights.version < self.known_version(name) and not change.is_rollback:
                await self.read_checked([name])
            self.own.sending(weights)
        if (epoch := await self._change(seen, change)) is not None:
            self.own.note(change.fields, epoch, change.publish)
        return epoch

    async def _change(self, seen: ControlRecord, change: Change, *, was_lost: bool = False) -> int | None:
        args: dict[str, object] = {"epoch": seen.epoch, "fields": change.fields, "was_lost": was_lost}
        if change.publish is not None:
            slot, weights = change.publish
            args |= {"slot": slot, "record": as_json(weights), "entry": _history_entry(slot, weights)}
            args["is_rollback"] = change.is_rollback
        epoch: int = await run(self._redis, "control", args)
        if epoch >= 0 and change.publish is not None:
            self.known[adapter_of(slot)] = Known(weights.version, epoch)
        return None if epoch < 0 else epoch

    async def begin_pin(self, seen: ControlRecord, lease: Reader, pin: Pin, workers: int) -> bool:
        """Returns False if the record has changed since it was `seen`, or too few workers can be spared."""
        ids = [one.weights_id for one in _slots(pin).values() if one]
        args = {"epoch": seen.epoch, "pin": lease.name, "lease_ms": lease.lease_ms, "workers": workers, "ids": ids}
        # Workers keep the model that they started with.
        args |= {"record": as_json(pin), "can_be_loaded": pin.weights.has_files or not sequence_of(ids[0])}
        return bool(await run(self._redis, "pin", args))

    async def configure(self, changes: Mapping[str, float]) -> None:
        await run(self._redis, "configure", {name: str(value) for name, value in changes.items()})

    async def join(self, model: Model, first: WeightVersion, fingerprint: str) -> None:
        args = {"model": as_json(model), "record": as_json(first), "weights_id": first.weights_id}
        args["fingerprint"] = fingerprint
        await run(self._redis, "join", args | {"entry": _history_entry(WEIGHTS_SLOT, first, is_start=True)})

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
