"""The one path by which weights reach the fleet: `publish` records a weight version, and `await_loading` follows it.

An `Update` says where the weights are: at a source, in a chain of deltas, or in a direct transfer. `publish_files`
first writes them from a model, and afterwards deletes the files that no worker needs.
"""

import contextlib
import hashlib
import logging
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from rollq import convergence
from rollq.convergence import FleetProgress, Reached
from rollq.weights.saving import CheckpointFolder
from rollq_schemas.codec.envelope import encode
from rollq_schemas.control import (
    WEIGHTS_SLOT,
    Chain,
    Probe,
    Rejection,
    Rollback,
    Transfer,
    UpdateMode,
    WeightVersion,
    adapter_of,
    new_weights_id,
    scoped_field,
    sequence_of,
)
from rollq_schemas.errors import ControlError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.status import WorkerStatus, name_version
from rollq_schemas.text import check_no_secret, listing
from rollq_schemas.weights import DELTA_SUFFIX, sizes_and_times

if TYPE_CHECKING:
    from rollq.weights.chain import ChainWriter

log = logging.getLogger("rollq")

# Every read of the control record carries the rollbacks, so their number is bounded.
_MOST_ROLLBACKS = 64
# This begins the stamp of files that rollq did not write, which may change under it.
_ON_DISK = "on-disk-"
# Sound workers end an update at nearly the same time, and a caller expects to find all of them at the new version.
_GRACE_SECONDS, _NOISE_SECONDS = 2.0, 0.5


@dataclass(kw_only=True)
class Update:
    """What a caller asks to publish. `WeightVersion` describes the fields that the two share."""

    version: int
    source: str | os.PathLike[str] | None = None
    slot: str = WEIGHTS_SLOT
    mode: UpdateMode = "drain"
    probe: Probe | None = None
    rollback: bool = False
    wake: bool = False
    keep_cache: bool = False
    transfer: Callable[[Snapshot], Transfer] | None = None
    """It chooses the members from the fleet as it is at that moment."""
    checksum: str | None = None
    stamp: str | None = None
    chain: Chain | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(UpdateMode):
            raise ValueError(f"mode must be 'drain' or 'interrupt', not {self.mode!r}")
        if self.keep_cache and (self.mode != "interrupt" or self.adapter is not None):
            raise ValueError("keep_cache is for rollouts that go on under new base weights; pass mode='interrupt'")

    @property
    def adapter(self) -> str | None:
        return adapter_of(self.slot) or None

    @property
    def name(self) -> str:
        return name_version(self.version, self.adapter)


async def publish_files(
    queue: Queue,
    update: Update,
    model: Any,
    *,
    version: int | None,
    folder: CheckpointFolder,
    writer: "ChainWriter | None",
    dtype: Any,
    keep: int,
    timeout: float,
    wait: bool,
) -> int:
    """Write `model` and publish it as `version`, or as the next. Without a `writer`, the model saves itself."""
    async with writer.turn if writer else contextlib.nullcontext():
        seen = await convergence.change(queue, folder.enlist)
        current = seen.control.published(update.slot)
        update = replace(update, version=(current.version if current else 0) + 1 if version is None else version)
        # What would be refused is refused before the model is written.
        _check(update, seen, will_wait=wait)
        name = folder.new_name(update.version)
        if writer:
            chain, update.stamp = await writer.write(model, dtype, folder, name, seen)
        else:
            chain = Chain(folder=folder.url, whole=await folder.save(model, name))
            update.stamp = chain.whole.checksum
        if chain.deltas:
            update.chain = chain
        else:
            update.source, update.checksum = chain.locations()[0], chain.whole.checksum
        before, weights = await publish(queue, update, will_wait=wait)
        try:
            if wait:
                await _await_or_repeat(queue, update, before, weights, writer, timeout)
        finally:
            # This comes after the wait, so that it does not share the link with the workers' download of the delta.
            if writer:
                writer.shorten(folder, name)
        await folder.prune(await queue.control.snapshot(), keep, spared=name)
        return update.version


async def _await_or_repeat(
    queue: Queue, update: Update, before: Snapshot, new: WeightVersion, writer: "ChainWriter | None", timeout: float
) -> None:
    try:
        await await_loading(queue, update, before, new, timeout)
    except ControlError:
        # A worker that had the earlier weights needed only the new delta, so it has some other objection.
        had = {worker.id for worker in before.status.workers if worker.weights_id == new.follows}
        if not (writer and (again := await writer.repeat_as_checkpoint(queue, had))):
            raise
        await await_loading(queue, update, *again, timeout)


async def publish(queue: Queue, update: Update, *, will_wait: bool) -> tuple[Snapshot, WeightVersion]:
    """Returns the state that the change was made in, and the new weight version."""
    source = None if update.source is None else os.fspath(update.source)
    if source == "":
        raise ValueError("the source is empty; give a folder, a Hub id or an fsspec URL")
    check_no_secret("the source's URL", source or "")
    if source is not None and source.endswith(DELTA_SUFFIX):
        raise ValueError("a delta alone is no checkpoint; restore the model, and publish it with publish_model")
    on_disk = None if source is None or update.stamp else await in_background(_stamp_on_disk, source)
    made: list[WeightVersion] = []

    def plan(seen: Snapshot) -> Change | None:
        current, history = seen.control.published(update.slot), seen.status.publications
        if made and any(entry.weights_id == made[-1].weights_id for entry in history):
            return None  # The last try went through, and its reply was lost.
        _check(update, seen, will_wait=will_wait)
        newest = next((entry for entry in history if entry.adapter == update.adapter), None)
        if newest is not None and newest.fate == "refused" and not will_wait:
            log.warning("%s", seen.status.refusal)
        # Each change raises the epoch, and this one is made only if no other comes first.
        weights_id = new_weights_id(sequence := seen.control.epoch + 1)
        # rollq never writes a folder twice, so one of its own still has the stamp that it was published with.
        own = (e.stamp for e in history if e.source == source and e.stamp and not e.stamp.startswith(_ON_DISK))
        stamp = update.stamp or (source and next(own, on_disk))
        weights = WeightVersion(
            version=update.version,
            weights_id=weights_id,
            lineage=current.lineage if current and update.mode == "interrupt" else weights_id,
            source=source,
            transfer=update.transfer(seen) if update.transfer else None,
            probe=update.probe,
            last_job=seen.last_job,
            follows=current.weights_id if current else None,
            checksum=update.checksum,
            stamp=stamp,
            chain=update.chain,
            keep_cache=update.keep_cache,
            rollbacks=_rollbacks(update, stamp, sequence, seen),
        )
        try:
            made.append(msgspec.msgpack.decode(encode(weights), type=WeightVersion))
        except (msgspec.ValidationError, TypeError, OverflowError) as error:
            raise ValueError(f"cannot publish these weights: {error}") from None
        woken = {scoped_field("asleep", worker): "" for worker in seen.control.sleeps} if update.wake else {}
        return Change(woken, (update.slot, made[-1]), is_rollback=update.rollback)

    before = await convergence.change(queue, plan)
    queue.control.published[update.slot] = made[-1]
    return before, made[-1]


async def await_loading(queue: Queue, update: Update, before: Snapshot, new: WeightVersion, timeout: float) -> Reached:
    """Wait until half of the workers have the weights, and briefly for the rest unless they are known to lag."""
    id, began, slow = new.weights_id, time.monotonic(), _known_to_lag(before)
    grace_ends, behind = math.inf, dict[str, str]()

    def has_loaded(worker: WorkerStatus) -> bool:
        return id in (worker.weights_id, *worker.adapters.values()) and worker.epoch >= before.control.epoch

    def judge(seen: Snapshot) -> FleetProgress:
        nonlocal grace_ends, behind
        current, rejection = seen.control.published(update.slot), seen.control.rejections.get(update.slot)
        # The record has every worker's reason, but only for its latest refusal. The history has some for each.
        refused = [rejection, *(entry for entry in seen.status.publications if entry.fate == "refused")]
        if refusal := next((one for one in refused if one and one.weights_id == id), None):
            kept = f"stays at version {current.version}" if current else "goes on without it"
            error = convergence.refusal(f"no worker could load {update.name}, so the queue {kept}", refusal.reasons)
            error.code = refusal.code if isinstance(refusal, Rejection) else None
            raise error
        workers, now = _voters(seen, new), time.monotonic()
        reached, others, _ = convergence.split(workers, has_loaded)
        if current is None or current.weights_id != id:
            if grace_ends < math.inf:
                return FleetProgress(reached, [])
            raise ControlError(f"{update.name} was replaced, or lost by Redis, before most workers had loaded it")
        reasons = {worker.id: worker.refused[id] for worker in others if id in worker.refused}
        behind = {worker.id: worker.lag or f"lacks {update.name}" for worker in others}
        coming = [worker for worker in others if worker.id not in reasons]
        # Half is enough, or one broken worker of two would end the run.
        if reached and len(reached) >= sum(not worker.is_silent for worker in others):
            grace_ends = min(grace_ends, now + max(_GRACE_SECONDS, (now - began) / 2), began + 0.9 * timeout)
            awaited = [w for w in coming if now < grace_ends and not (w.id in slow or w.is_silent or w.detail)]
            return FleetProgress(reached, awaited)
        if reached and len(reasons) > len(reached) + len(coming):
            raise convergence.refusal(
                f"{update.name} stands, but most workers refused it and will not serve it", reasons
            )
        return FleetProgress(reached, coming, "most workers lack it" if reached else "no live worker has loaded it")

    outcome = await convergence.wait_for(queue, update.name, before, judge, timeout)
    if news := [f"{worker} {why}" for worker, why in behind.items() if worker not in slow]:
        log.warning("going on without some workers: %s", listing(news, 5, "; "))
    return msgspec.structs.replace(outcome, lagging=sorted(behind))


def _voters(seen: Snapshot, new: WeightVersion) -> list[WorkerStatus]:
    """The workers that are expected to load these weights now."""
    # An unhealthy worker must not hold up or fail an update, unless there is no other.
    workers = convergence.following(seen)
    return [
        worker
        for worker in [worker for worker in workers if not worker.unfit] or workers
        if worker.state != "stopping"
        and (new.transfer is None or worker.id in new.transfer.members)
        # A worker that sleeps on its own is not waited for, because it loads the weights when it wakes.
        and worker.id not in seen.control.sleeps
    ]


def _known_to_lag(seen: Snapshot) -> set[str]:
    """The workers that lack the last update, or took far longer over it than most."""
    costs = {w.id: w.last_update for w in convergence.following(seen) if w.last_update}
    seconds = {id: cost.fetch_seconds + cost.wait_seconds + cost.load_seconds for id, cost in costs.items()}
    usual = statistics.median_low(seconds.values() or [0])
    return {w.id for w in seen.status.workers if w.lag or seconds.get(w.id, 0) > 2 * usual + _NOISE_SECONDS}


def _check(update: Update, seen: Snapshot, *, will_wait: bool) -> None:
    if isinstance(update.version, bool) or not isinstance(update.version, int):
        raise ValueError(f"the version must be an integer, not {update.version!r}")
    current, workers = seen.control.published(update.slot), convergence.following(seen)
    floor = -1 if current is None or _is_start(current) else current.version
    # A version that was sent directly may be sent again, for the workers that missed it.
    is_missed = current and current.transfer and any(worker.state == "needs_weights" for worker in workers)
    is_sent_again = update.version == floor and update.transfer and is_missed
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


def _is_start(weights: WeightVersion) -> bool:
    """The workers' starting model is version 0 only until a trainer publishes its own first weights as that."""
    return weights.version == 0 and sequence_of(weights.weights_id) == 0


def _stamp_on_disk(source: str) -> str | None:
    """A path alone does not identify weights, because a restored trainer writes the same one again."""
    try:
        facts = [source, *sizes_and_times(Path(source))]
    except (OSError, ValueError):
        return None
    return _ON_DISK + hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _rollbacks(update: Update, stamp: str | None, sequence: int, seen: Snapshot) -> list[Rollback]:
    """Going back undoes every higher version, and the same one too unless it is known to have these very weights."""
    current = seen.control.published(update.slot)
    if current is None or update.version > current.version or not (update.rollback or _is_start(current)):
        return current.rollbacks if current else []
    standing = (entry for entry in seen.status.publications if entry.fate not in ("refused", "undone"))
    stamps = {entry.stamp for entry in standing if (entry.adapter, entry.version) == (update.adapter, update.version)}
    floor = update.version + (stamp is not None and stamps == {stamp})
    earlier = [back for back in current.rollbacks if back.floor < floor]
    if len(earlier) >= _MOST_ROLLBACKS:
        # Two old ones become one that undoes all that either did.
        earlier[:2] = [Rollback(earlier[1].sequence, earlier[0].floor)]
    return [*earlier, Rollback(sequence, floor)]
