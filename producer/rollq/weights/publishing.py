"""Putting a version of base or adapter weights into the control record, and learning its fate."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import msgspec

from rollq import convergence
from rollq.convergence import Progress, Reached
from rollq_schemas.codec.envelope import encode
from rollq_schemas.control import WEIGHTS_SLOT, Probe, Publication, Transfer, UpdateMode, scoped_field
from rollq_schemas.errors import ControlError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import redact


@dataclass(kw_only=True)
class Update:
    version: int
    source: str | os.PathLike[str] | None
    slot: str = WEIGHTS_SLOT
    mode: UpdateMode = "drain"
    probe: Probe | None = None
    rollback: bool = False
    wake: bool = False
    transfer: Callable[[Snapshot], Transfer] | None = None

    @property
    def name(self) -> str:
        adapter = self.slot.partition(":")[2]
        return f"version {self.version}" + (f" of the adapter {adapter!r}" if adapter else "")


async def publish(queue: Queue, update: Update, *, will_wait: bool) -> tuple[Snapshot, Publication]:
    if update.mode not in get_args(UpdateMode):
        raise ValueError(f"mode must be 'drain' or 'interrupt', not {update.mode!r}")
    source = None if update.source is None else os.fspath(update.source)
    if source == "":
        raise ValueError("the source is empty; give a folder, a Hub id or an fsspec URL")
    if source is not None and redact(source) != source:
        raise ValueError("the source's URL holds a secret, which every client could read; give workers credentials")
    weights_id, made = os.urandom(8).hex(), []

    def plan(seen: Snapshot) -> Change | None:
        current = seen.control.published(update.slot)
        rejection = seen.control.rejections.get(update.slot)
        if weights_id in (current and current.weights_id, rejection and rejection.weights_id):
            return None  # The first try went through, and its reply was lost.
        _check(update, seen, current, will_wait)
        continues = update.mode == "interrupt" and current is not None
        publication = Publication(
            version=update.version,
            weights_id=weights_id,
            lineage=current.lineage if continues and current else weights_id,
            source=source,
            transfer=update.transfer(seen) if update.transfer else None,
            probe=update.probe,
            last_job=seen.last_job,
        )
        made.append(_validated(publication))
        woken = {scoped_field("asleep", worker): "" for worker in seen.control.sleeps} if update.wake else {}
        return Change(woken, (update.slot, made[-1]))

    return await convergence.change(queue, plan), made[-1]


def _validated(publication: Publication) -> Publication:
    try:
        return msgspec.msgpack.decode(encode(publication), type=Publication)
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot publish these weights: {error}") from None


def _check(update: Update, seen: Snapshot, current: Publication | None, will_wait: bool) -> None:
    floor = current.version if current else 0 if update.slot == WEIGHTS_SLOT else -1
    if isinstance(update.version, int) and update.version <= floor and not update.rollback:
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
        if rejection and rejection.weights_id == id:
            kept = f"stays at version {current.version}" if current else "goes on without it"
            raise convergence.refusal(f"no worker could load {update.name}, so the queue {kept}", rejection.reasons)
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
