"""The weight versions that a client has published itself, which it puts back if Redis loses them.

A version goes back under its own weights id, so workers that have loaded it go on, and its tokens stay valid.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from rollq_schemas.control import WEIGHTS_SLOT, ControlRecord, WeightVersion, adapter_of, as_json, by_slot, sequence_of

# A record reverts through eight versions at most, and Redis loses the changes of a few seconds.
_REMEMBERED = 64


def lowered_at(slot: str, control: ControlRecord, fields: Mapping[str, str]) -> int:
    """Scripts note the epoch at which they take a version down on purpose."""
    is_gone = slot != WEIGHTS_SLOT and adapter_of(slot) not in control.adapters
    return int(fields.get(f"lowered:{'adapter' if is_gone else slot}", 0))


@dataclass
class Own:
    weights: WeightVersion
    epoch: int
    """The record had this version at this epoch."""
    fingerprint: str = ""
    is_restored: bool = False
    failure: str | None = None
    """Why no worker will serve it, once the client has done what it can."""


class OwnVersions:
    def __init__(self) -> None:
        self.by_slot: dict[str, Own] = {}
        self.ids = deque[str](maxlen=_REMEMBERED)
        """Those that were sent to Redis. The reply may have been lost, or the record may revert to one of them."""
        self._replaced = deque[str | None](maxlen=_REMEMBERED)
        self._standing: dict[str, str] = {}
        """The fields that this client has changed, and everyone's pauses and sleeps, as they last were."""
        self._steered = 0
        """The epoch of the last change by any client that they reflect."""

    def is_lost(self, slot: str, control: ControlRecord, fields: Mapping[str, str]) -> bool:
        """Whether the record has gone back to before this client's version, though nobody meant it to."""
        if (own := self.by_slot.get(slot)) is None:
            return False
        if (current := control.published(slot)) is not None:
            # A repeat of the same weights counts too, because workers that have seen it halt at the older record.
            is_older = sequence_of(current.weights_id) < sequence_of(own.weights.weights_id)
            # Weights that this client has neither published nor replaced may be those of a new run.
            is_earlier = current.weights_id in self.ids or current.weights_id in self._replaced
            if not is_earlier or (current.version >= own.weights.version and not is_older):
                return False
        return lowered_at(slot, control, fields) <= own.epoch

    def sending(self, weights: WeightVersion) -> None:
        self.ids.append(weights.weights_id)
        self._replaced.append(weights.follows)

    def note(self, fields: Mapping[str, str], epoch: int, published: tuple[str, WeightVersion] | None) -> None:
        self._standing, self._steered = self._standing | dict(fields), epoch
        for unloaded in (field for field, value in fields.items() if not value):
            self.by_slot.pop(unloaded, None)
        if published is not None:
            self.by_slot[published[0]] = Own(published[1], epoch)
            self._standing.pop(published[0], None)

    def follow_fields(self, control: ControlRecord, fields: Mapping[str, str]) -> None:
        """Take on a record that has lost no version."""
        if self.ids and (steered := int(fields.get("steered", 0))) >= self._steered:
            names = {*self._standing, *(name for name in fields if name.startswith(("paused", "asleep")))}
            self._standing = {name: fields.get(name, "") for name in names.difference(by_slot(control))}
            self._steered = steered

    def has_lost_a_change(self, fields: Mapping[str, str]) -> bool:
        """Whether the record lacks the last change that this client has seen, such as a pause or its end."""
        return bool(self.ids) and int(fields.get("steered", 0)) < self._steered

    def differing(self, fields: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in self._standing.items() if fields.get(name, "") != value}

    def follow(self, slot: str, control: ControlRecord) -> None:
        """Take on a record that has lost nothing of this slot."""
        own, current = self.by_slot.get(slot), control.published(slot)
        if own and control.epoch < own.epoch:
            return  # Replies may overtake each other.
        if current is None or current.weights_id not in self.ids:
            self.by_slot.pop(slot, None)
            return
        if own is None or own.weights.weights_id != current.weights_id:
            own = self.by_slot[slot] = Own(current, control.epoch)
        own.weights, own.fingerprint = current, control.fingerprints.get(current.weights_id, own.fingerprint)

    def lost_fields(self, slot: str, control: ControlRecord, fields: Mapping[str, str]) -> dict[str, str]:
        """What goes back with a version. It is one change, because workers take jobs again after the first."""
        lost = self.differing(fields)
        for other, own in list(self.by_slot.items()):
            # The fingerprint keeps a folder that has changed since from passing for these weights.
            lost |= {f"pin:{own.weights.weights_id}": own.fingerprint} if own.fingerprint else {}
            if other not in (slot, WEIGHTS_SLOT) and self.is_lost(other, control, fields):
                lost[other] = as_json(own.weights)
        return lost
