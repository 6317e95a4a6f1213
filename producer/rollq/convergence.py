"""Changing the control record, and waiting until the workers have followed."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from rollq_schemas.errors import ControlError, ControlTimeout
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.status import WorkerStatus, describe_state
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

_NOTICE_SECONDS = 10.0


class Reached(Struct, frozen=True):
    """How a control call ended. Both lists are empty with `wait=False`."""

    workers: list[str] = []
    vanished: list[str] = []
    """Workers that were live at some point of the call, and then left or fell silent."""


class Progress(NamedTuple):
    """How far the fleet has come, judged from one snapshot."""

    reached: list[WorkerStatus]
    lagging: list[WorkerStatus]
    lacking: str | None = None
    """What is missing, even if nobody lags."""


async def change(queue: Queue, plan: Callable[[Snapshot], Change | None]) -> Snapshot:
    """Apply `plan` to the record as it stands; None means it holds already. Returns the state it saw."""
    await queue.ready()
    while True:
        seen = await queue.control.snapshot()
        if (planned := plan(seen)) is None:
            return seen
        if (epoch := await queue.control.change(seen.control, planned)) is not None:
            seen.control.epoch = epoch
            return seen


async def snapshots(queue: Queue) -> AsyncIterator[Snapshot]:
    await queue.ready()
    pause = 0.002
    while True:
        yield await queue.control.snapshot()
        await asyncio.sleep(pause := min(pause * 1.3, 0.1))


async def wait_for(
    queue: Queue, what: str, before: Snapshot, judge: Callable[[Snapshot], Progress], timeout: float
) -> Reached:
    began, known = time.monotonic(), {worker.id for worker in before.status.workers}
    progress = Progress([], before.status.workers, "Redis did not answer")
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


def split(workers: list[WorkerStatus], has_reached: Callable[[WorkerStatus], bool]) -> Progress:
    return Progress([w for w in workers if has_reached(w)], [w for w in workers if not has_reached(w)])


def engaged(seen: Snapshot, only: str | None = None) -> list[WorkerStatus]:
    """The workers to wait for. One without an engine follows the record before its first claim."""
    workers = seen.status.workers
    return [w for w in workers if only in (None, w.id) and w.state not in ("starting", "restarting")]


def fit_ones(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    """A worker that takes no jobs must not hold up or fail an update, unless there is no other."""
    return [worker for worker in workers if not worker.unfit] or workers


def require_worker(seen: Snapshot, worker: str | None) -> None:
    live = [w.id for w in seen.status.workers]
    if worker is not None and worker not in live:
        raise ControlError(f"there is no live worker {worker!r}; the live ones are: {listing(live) or 'none'}")


def refusal(what: str, reasons: Mapping[str, str]) -> ControlError:
    by_reason: dict[str, list[str]] = {}
    for worker, reason in sorted(reasons.items()):
        by_reason.setdefault(reason, []).append(worker)
    parts = (f"{listing(workers, 5)}: {reason}" for reason, workers in by_reason.items())
    return ControlError(f"{what}. {listing(parts, 5, '; ')}", reasons)


def _shortfall(progress: Progress) -> str:
    lagging = listing((f"{worker.id} is {describe_state(worker)}" for worker in progress.lagging), 10, "; ")
    return lagging or progress.lacking or ""
