"""Putting a version of base or adapter weights into the control record, and learning its fate."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import msgspec

from rollq import convergence
from rollq.convergence import Progress, Reached
from rollq_schemas.codec.envelope import encode
from rollq_schemas.control import (
    WEIGHTS_SLOT,
    Chain,
    Probe,
    Publication,
    Rollback,
    Transfer,
    UpdateMode,
    new_weights_id,
    scoped_field,
)
from rollq_schemas.errors import ControlError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.status import WorkerStatus, name_version
from rollq_schemas.text import check_no_secret, listing
from rollq_schemas.weights.files import DELTA_SUFFIX, sizes_and_times

log = logging.getLogger("rollq")

_MOST_ROLLBACKS = 64
_ON_DISK = "on-disk-"


@dataclass(kw_only=True)
class Update:
    version: int
    source: str | os.PathLike[str] | None
    slot: str = WEIGHTS_SLOT
    mode: UpdateMode = "drain"
    probe: Probe | None = None
    rollback: bool = False
    wake: bool = False
    keep_cache: bool = False
    transfer: Callable[[Snapshot], Transfer] | None = None
    checksum: str | None = None
    stamp: str | None = None
    as_delta: bool = False
    chain: Chain | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(UpdateMode):
            raise ValueError(f"mode must be 'drain' or 'interrupt', not {self.mode!r}")
        if self.keep_cache and (self.mode != "interrupt" or self.adapter is not None):
            raise ValueError("keep_cache is for rollouts that go on under new base weights; pass mode='interrupt'")

    @property
    def adapter(self) -> str | None:
        return self.slot.partition(":")[2] or None

    @property
    def name(self) -> str:
        return name_version(self.version, self.adapter)


async def publish(queue: Queue, update: Update, *, will_wait: bool) -> tuple[Snapshot, Publication]:
    source = None if update.source is None else os.fspath(update.source)
    if source == "":
        raise ValueError("the source is empty; give a folder, a Hub id or an fsspec URL")
    check_no_secret("the source's URL", source or "")
    if source is not None and source.endswith(DELTA_SUFFIX):
        raise ValueError("a delta alone is no checkpoint; restore the model, and publish it with publish_model")
    on_disk = None if source is None or update.stamp else await in_background(_stamp_on_disk, source)
    made: list[Publication] = []

    def plan(seen: Snapshot) -> Change | None:
        current = seen.control.published(update.slot)
        if made and any(entry.weights_id == made[-1].weights_id for entry in seen.status.publications):
            return None  # The last try went through, and its reply was lost.
        check(update, seen, will_wait=will_wait)
        newest = next((entry for entry in seen.status.publications if entry.adapter == update.adapter), None)
        if newest is not None and newest.fate == "refused" and not will_wait:
            log.warning("%s", seen.status.refusal)
        # Each change raises the epoch, and this one is made only if no other comes first.
        weights_id = new_weights_id(place := seen.control.epoch + 1)
        # rollq never writes a folder twice, so one of its own still holds what it did.
        own = (
            e.stamp for e in seen.status.publications if e.source == source and _ON_DISK not in (e.stamp or _ON_DISK)
        )
        stamp = update.stamp or (source and next(own, on_disk))
        continues = update.mode == "interrupt" and current is not None
        publication = Publication(
            version=update.version,
            weights_id=weights_id,
            lineage=current.lineage if continues and current else weights_id,
            source=source,
            transfer=update.transfer(seen) if update.transfer else None,
            probe=update.probe,
            last_job=seen.last_job,
            checksum=update.checksum,
            stamp=stamp,
            chain=update.chain,
            keep_cache=update.keep_cache,
            rollbacks=_rollbacks(update, stamp, place, seen),
        )
        made.append(_validated(publication))
        woken = {scoped_field("asleep", worker): "" for worker in seen.control.sleeps} if update.wake else {}
        return Change(woken, (update.slot, made[-1]), is_rollback=update.rollback)

    return await convergence.change(queue, plan), made[-1]


def _stamp_on_disk(source: str) -> str | None:
    """A path alone does not tell, because a restored trainer writes the same one again."""
    try:
        facts = [source, *sizes_and_times(Path(source))]
    except (OSError, ValueError):
        return None
    return _ON_DISK + hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _rollbacks(update: Update, stamp: str | None, place: int, seen: Snapshot) -> list[Rollback]:
    """Going back undoes every higher version, and the same one too unless it is known to have these very weights."""
    current = seen.control.published(update.slot)
    if current is None or not update.rollback or update.version > current.version:
        return current.rollbacks if current else []
    namesakes = [
        entry
        for entry in seen.status.publications
        if (entry.adapter, entry.version) == (update.adapter, update.version)
        and entry.fate not in ("refused", "undone")
    ]
    is_same = stamp is not None and {entry.stamp for entry in namesakes} == {stamp}
    floor = update.version + is_same
    earlier = [back for back in current.rollbacks if back.floor < floor]
    if len(earlier) >= _MOST_ROLLBACKS:
        # Two old ones become one that undoes all that either did.
        earlier[:2] = [Rollback(earlier[1].place, earlier[0].floor)]
    return [*earlier, Rollback(place, floor)]


def _validated(publication: Publication) -> Publication:
    try:
        return msgspec.msgpack.decode(encode(publication), type=Publication)
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot publish these weights: {error}") from None


def check(update: Update, seen: Snapshot, *, will_wait: bool) -> None:
    if isinstance(update.version, bool) or not isinstance(update.version, int):
        raise ValueError(f"the version must be an integer, not {update.version!r}")
    current, workers = seen.control.published(update.slot), convergence.engaged(seen)
    floor = current.version if current else 0 if update.slot == WEIGHTS_SLOT else -1
    # A version that was sent directly may be sent again, for the workers that missed it.
    is_missed = current and current.transfer and any(worker.state == "needs_weights" for worker in workers)
    is_sent_again = update.version == floor and update.transfer and is_missed
    # Only workers of earlier releases report no traits.
    old = [worker.id for worker in workers if not worker.traits and worker.state != "stopping"]
    if old and (update.keep_cache or update.as_delta):
        raise ControlError(f"{listing(old, 3)} cannot take deltas or keep the cache; upgrade rollq there")
    if update.version <= floor and not (update.rollback or is_sent_again):
        raise ControlError(
            f"{update.name} is not above the queue's {floor}; read the current one from status(), "
            "or pass rollback=True if you mean to go back"
        )
    sleep = seen.control.sleeps.get(None)
    can_load = sleep is None or ("weights" in sleep.awake and update.probe is None and update.slot == WEIGHTS_SLOT)
    if will_wait and not (can_load or update.wake):
        raise ControlError(
            f"the fleet is asleep and cannot load {update.name}; wake it first, or wake it straight into new base "
            "weights with wake=True"
        )


async def await_loading(
    queue: Queue, update: Update, before: Snapshot, publication: Publication, timeout: float
) -> Reached:
    id, transfer = publication.weights_id, publication.transfer

    def has_loaded(worker: WorkerStatus) -> bool:
        return id in (worker.weights_id, *worker.adapters.values()) and worker.epoch >= before.control.epoch

    def judge(seen: Snapshot) -> Progress:
        current, rejection = seen.control.published(update.slot), seen.control.rejections.get(update.slot)
        refused = next((e for e in seen.status.publications if e.weights_id == id and e.fate == "refused"), None)
        if refusal := rejection if rejection and rejection.weights_id == id else refused:
            kept = f"stays at version {current.version}" if current else "goes on without it"
            raise convergence.refusal(f"no worker could load {update.name}, so the queue {kept}", refusal.reasons)
        if current is None or current.weights_id != id:
            raise ControlError(f"{update.name} was replaced, or lost by Redis, before every worker had loaded it")
        workers = [
            worker
            for worker in convergence.fit_ones(convergence.engaged(seen))
            if worker.state != "stopping"
            and (transfer is None or worker.id in transfer.members)
            # A worker that sleeps on its own is not waited for, because it loads the weights when it wakes.
            and worker.id not in seen.control.sleeps
        ]
        reasons = {worker.id: worker.refused[id] for worker in workers if id in worker.refused}
        reached, lagging, _ = convergence.split([worker for worker in workers if worker.id not in reasons], has_loaded)
        if reasons and reached and not lagging:
            raise convergence.refusal(
                f"{update.name} stands, but some workers refused it and will not serve it", reasons
            )
        return Progress(reached, lagging, None if reached else "no live worker has loaded it")

    return await convergence.wait_for(queue, update.name, before, judge, timeout)
