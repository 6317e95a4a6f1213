"""Reading and changing the control record, and putting back what Redis has lost of it.

A change is a compare-and-set on the record's epoch. A client also remembers the versions that it has seen. If one has
gone down, and no script has noted that as intended, Redis has lost writes. Whatever reads the record then puts back
the versions that this client published itself.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from rollq_schemas.control import (
    WEIGHTS_SLOT,
    ControlRecord,
    WeightVersion,
    adapter_of,
    adapter_slot,
    as_json,
    by_slot,
    parse_control,
)
from rollq_schemas.episodes import BASE
from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.connection import Connection, as_dict
from rollq_schemas.queue.own_versions import Own, OwnVersions, lowered_at
from rollq_schemas.queue.scripts import run
from rollq_schemas.status import name_version

log = logging.getLogger("rollq")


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


def _version(control: ControlRecord, name: str) -> int:
    weights = control.weights if name == BASE else control.adapters.get(name)
    return weights.version if weights else 0


def _is_lost(name: str, known: Known, control: ControlRecord, fields: Mapping[str, str]) -> bool:
    lowered = lowered_at(adapter_slot(name) if name else WEIGHTS_SLOT, control, fields)
    return _version(control, name) < known.version and lowered <= known.epoch


def history_entry(slot: str, weights: WeightVersion, *, is_start: bool = False) -> str:
    kind = "start" if is_start else "delta" if weights.chain else "transfer" if weights.transfer else "checkpoint"
    source = weights.locations()[-1] if weights.has_files else None
    entry = {"version": weights.version, "weights_id": weights.weights_id, "adapter": adapter_of(slot) or None}
    entry |= {"fate": "pending", "kind": kind, "source": source, "stamp": weights.stamp}
    return as_json({name: value for name, value in entry.items() if value is not None})


class CheckedRecord:
    """Every read of the record goes through this, so that none misses a loss."""

    def __init__(self, connection: Connection, pin: str) -> None:
        self._redis, self.pin = connection, pin
        self._keys = connection.keys
        self.published: dict[str, WeightVersion] = {}
        """By slot, the latest that was published through this object."""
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
        for slot in sorted({*self.own.by_slot, *by_slot(control)}, reverse=True) if self.own.ids else ():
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
        lost_weights = (_is_lost(name, known, control, fields) for name, known in self.known.items())
        if self.own.has_lost_a_change(fields) and not any(lost_weights):
            # Even an empty change is made, or a pause that someone later sets by hand would look like the loss.
            if (epoch := await self._change(control, Change(self.own.differing(fields)), was_lost=True)) is not None:
                self.own.note({}, epoch, None)
                log.warning("Redis has lost writes, so this client has set the pauses and sleeps as they were")
            return True
        self.own.follow_fields(control, fields)
        return False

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
            args |= {"slot": slot, "record": as_json(weights), "entry": history_entry(slot, weights)}
            args["is_rollback"] = change.is_rollback
        epoch: int = await run(self._redis, "control", args)
        if epoch >= 0 and change.publish is not None:
            self.known[adapter_of(slot)] = Known(weights.version, epoch)
        return None if epoch < 0 else epoch
