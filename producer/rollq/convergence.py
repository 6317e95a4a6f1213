"""Changing the control record, and waiting until the workers have followed.

A change is planned from a snapshot, and planned again if someone else changed the record first. The wait polls the
workers' reports, at first quickly. A change that times out stays in force.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import ControlError, ControlTimeout
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.status import WorkerStatus, describe_state
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

# Draining takes a while, so a wait is logged only after this long.
_NOTICE_SECONDS = 10.0


class Reached(Struct, frozen=True):
    """How a control call ended. The lists are empty with `wait=False`."""

    workers: list[str] = []
    vanished: list[str] = []
    """Workers that were live at some point of the call, and then left or fell silent."""
    lagging: list[str] = []
    """Workers that a weight update has left behind. `status()` says why."""


class FleetProgress(NamedTuple):
    """How far the fleet has come, judged from one snapshot."""

    reached: list[WorkerStatus]
    lagging: list[WorkerStatus]
    lacking: str | None = None
    """What is missing, even if nobody lags."""


class Goal(NamedTuple):
    """What a change other than a weight update is to bring about."""

    name: str
    holds: Callable[[ControlRecord], bool]
    """Whether the record still asks for it."""
    is_reached: Callable[[WorkerStatus], bool]
    worker: str | None = None
    """The only worker that it concerns, if it is not for the whole fleet."""
    includes_starting: bool = False
    """Whether to wait also for the workers whose engine is starting."""
    check: Callable[[list[WorkerStatus]], object] = bool
    """It gets the workers that have acted on the change, and raises if one will never reach the goal."""


async def reach(queue: Queue, plan: Callable[[Snapshot], Change], goal: Goal, timeout: float, wait: bool) -> Reached:
    """Make the change, and wait until each worker has acted on it and reached `goal`."""
    before = await change(queue, plan)

    def judge(seen: Snapshot) -> FleetProgress:
        live = [worker for worker in seen.status.workers if goal.worker in (None, worker.id)]
        # A worker's own pause and sleep leave the record together with the worker, which then counts as vanished.
        if not goal.holds(seen.control) and (live or goal.worker is None):
            cause = "was undone by another client, or lost by Redis"
            raise ControlError(f"{goal.name} {cause}; status() shows what holds now")
        workers = live if goal.includes_starting else engaged(seen, goal.worker)
        goal.check([worker for worker in workers if worker.epoch >= before.control.epoch])
        # A stalled worker reads the record before its next claim, but its engine may hold memory.
        excused = set() if goal.includes_starting else stalled(before) & stalled(seen)
        return split(workers, lambda w: (w.epoch >= before.control.epoch or w.id in excused) and goal.is_reached(w))

    return await wait_for(queue, goal.name, before, judge, timeout) if wait else Reached()


async def change(queue: Queue, plan: Callable[[Snapshot], Change | None]) -> Snapshot:
    """Apply `plan` to the record as it stands; None means it holds already. Returns the state it saw."""
    await unpinned(queue).ready()
    while True:
        seen = await queue.control.snapshot()
        if (planned := plan(seen)) is None:
            return seen
        if (epoch := await queue.control.change(seen.control, planned)) is not None:
            seen.control.epoch = epoch
            return seen


def unpinned(queue: Queue) -> Queue:
    if queue.control.pin:
        raise ControlError("a pinned client only runs jobs; steer the fleet with the client that made the pin")
    return queue


async def snapshots(queue: Queue) -> AsyncIterator[Snapshot]:
    await queue.ready()
    pause = 0.002
    while True:
        yield await queue.control.snapshot()
        await asyncio.sleep(pause := min(pause * 1.3, 0.1))


async def wait_for(
    queue: Queue, what: str, before: Snapshot, judge: Callable[[Snapshot], FleetProgress], timeout: float
) -> Reached:
    began, known = time.monotonic(), {worker.id for worker in before.status.workers}
    progress = FleetProgress([], before.status.workers, "Redis did not answer")
    try:
        async with asyncio.timeout(max(timeout, 0.05)):
            async for seen in snapshots(queue):
                live = {worker.id for worker in seen.status.workers}
                known |= live
                progress = judge(seen)
                if not (progress.lagging or progress.lacking):
                    break
                if time.monotonic() - began > (_NOTICE_SECONDS if live else 2):
                    queue.notify(logging.INFO if live else logging.WARNING, what, _shortfall(progress))
    except TimeoutError:
        raise ControlTimeout(
            f"{what} was not reached within {timeout:g} s, and stays in force: {_shortfall(progress)}",
            {worker.id: describe_state(worker) for worker in progress.lagging},
        ) from None
    if vanished := sorted(known - live):
        log.warning("%s vanished during %s", listing(vanished), what)
    return Reached([worker.id for worker in progress.reached], vanished)


def split(workers: list[WorkerStatus], has_reached: Callable[[WorkerStatus], bool]) -> FleetProgress:
    return FleetProgress([w for w in workers if has_reached(w)], [w for w in workers if not has_reached(w)])


def engaged(seen: Snapshot, only: str | None = None) -> list[WorkerStatus]:
    """The workers to wait for. One without an engine follows the record before its first claim."""
    workers = seen.status.workers
    return [w for w in workers if only in (None, w.id) and w.state not in ("starting", "restarting")]


def following(seen: Snapshot) -> list[WorkerStatus]:
    """Those of them that follow the weight versions, because no pin keeps them."""
    return [worker for worker in engaged(seen) if (worker.pin or "") == seen.control.pin]


def able(seen: Snapshot) -> list[WorkerStatus]:
    """Those of them that would take jobs if they had the weights."""
    held = {*seen.control.pauses, *seen.control.sleeps}
    return [w for w in following(seen) if not (w.id in held or w.unfit or w.is_silent or w.state == "stopping")]


def stalled(seen: Snapshot) -> set[str]:
    """The workers that lag and can act on nothing else meanwhile."""
    return {w.id for w in seen.status.workers if w.lag and (w.is_silent or w.state == "loading")}


def refusal(what: str, reasons: Mapping[str, str]) -> ControlError:
    by_reason: dict[str, list[str]] = {}
    for worker, reason in sorted(reasons.items()):
        by_reason.setdefault(reason, []).append(worker)
    parts = (f"{listing(workers, 5)}: {reason}" for reason, workers in by_reason.items())
    return ControlError(f"{what}. {listing(parts, 5, '; ')}", reasons)


def _shortfall(progress: FleetProgress) -> str:
    lagging = listing((f"{worker.id} is {describe_state(worker)}" for worker in progress.lagging), 10, "; ")
    return lagging or progress.lacking or ""
