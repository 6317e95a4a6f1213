"""A queue's recent publications. Only a refusal is stored: every other fate follows from the control record."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from rollq_schemas.control import WEIGHTS_SLOT, ControlRecord, Publication, adapter_slot
from rollq_schemas.status import Fate, PublicationStatus
from rollq_schemas.text import redact_url

# Lua knows no integers, and writes a large one with an exponent.
_decode = msgspec.json.Decoder(PublicationStatus, strict=False).decode


def entry(slot: str, publication: Publication, *, is_start: bool = False) -> str:
    chain = publication.chain
    status = PublicationStatus(
        version=publication.version,
        weights_id=publication.weights_id,
        adapter=slot.partition(":")[2] or None,
        fate="pending",
        kind="start" if is_start else "delta" if chain else "transfer" if publication.transfer else "checkpoint",
        source=publication.locations()[-1] if chain else publication.source,
        stamp=publication.stamp,
    )
    # Lua would not tell an empty object from an empty array.
    fields = {name: value for name, value in msgspec.structs.asdict(status).items() if value not in (None, {})}
    return msgspec.json.encode(fields).decode()


def read(
    entries: Sequence[bytes], control: ControlRecord, confirmed: Mapping[str, Publication | None]
) -> list[PublicationStatus]:
    """`confirmed` has, for each slot whose publication is pending, the last one that a worker loaded."""
    history = []
    for stored in map(_decode, entries):
        slot = WEIGHTS_SLOT if stored.adapter is None else adapter_slot(stored.adapter)
        # A worker of an earlier release records its refusal only in the control record.
        if (rejection := control.rejections.get(slot)) and rejection.weights_id == stored.weights_id:
            stored = replace(stored, fate="refused", reasons=stored.reasons or rejection.reasons)
        current = control.published(slot)
        fate = _fate(stored, current, confirmed.get(slot, current))
        history.append(replace(stored, fate=fate, source=stored.source and redact_url(stored.source)))
    return history


def _fate(stored: PublicationStatus, current: Publication | None, confirmed: Publication | None) -> Fate:
    if stored.fate == "refused":
        return "refused"
    if current is not None and current.undoes(stored.version, stored.weights_id):
        return "undone"
    if confirmed is not None and confirmed.weights_id == stored.weights_id:
        return "in_force"
    return "pending" if current is not None and current.weights_id == stored.weights_id else "replaced"
