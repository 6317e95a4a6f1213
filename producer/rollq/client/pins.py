"""Beginning a pin: choosing its weights, and waiting until workers can be spared. The scripts keep it from then on."""

import logging
import time

from msgspec.structs import replace

from rollq import convergence
from rollq_schemas.control import WEIGHTS_SLOT, Pin, adapter_of
from rollq_schemas.errors import ControlError, ControlTimeout
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.queue.readers import Reader
from rollq_schemas.status import describe_state
from rollq_schemas.text import counted, listing


async def pin_workers(queue: Queue, lease: Reader, workers: int, timeout: float) -> None:
    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise ValueError(f"workers must be an integer of at least 1, not {workers!r}")
    began, unloaded = time.monotonic(), None
    async for seen in convergence.snapshots(convergence.unpinned(queue)):
        _check(seen, workers)
        # What was published just before the call is meant, unless the workers refuse it.
        pending = {entry.weights_id for entry in seen.status.publications if entry.fate == "pending"}
        unloaded = pending if unloaded is None else unloaded & pending
        if not unloaded and (weights := seen.confirmed.get(WEIGHTS_SLOT)):
            adapters = {name: one for slot, one in seen.confirmed.items() if (name := adapter_of(slot))}
            # A worker that joins the pin later must not wait for a transfer that is long over.
            if await queue.control.begin_pin(
                seen.control, lease, Pin(replace(weights, transfer=None), adapters), workers
            ):
                return
        why = "no worker has loaded the newest weights" if unloaded else f"too few can be spared: {_states(seen)}"
        if (waited := time.monotonic() - began) > timeout:
            raise ControlTimeout(f"cannot pin {counted(workers, 'worker')} within {timeout:g} s, because {why}")
        if waited > 2:
            queue.notify(logging.INFO, "workers to pin", why)


def _check(seen: Snapshot, workers: int) -> None:
    """Raises if waiting would not help."""
    control, unusable = seen.control, ("stopping", "halted", "needs_weights")
    held = {*control.pauses, *control.sleeps, *control.pinned_workers}
    free = [w for w in seen.status.workers if not (w.id in held or w.state in unusable or w.is_silent)]
    if len(free) <= workers:
        raise ControlError(
            f"pinning {counted(workers, 'worker')} would leave none for the rest of the queue ({_states(seen)}); "
            "pin fewer, or start more workers"
        )
    if any(worker.id in control.gateway.group for worker in free):
        raise ControlError(
            "the workers are in a trainer's process group, whose broadcasts need all of them; evaluate on another queue"
        )


def _states(seen: Snapshot) -> str:
    states = (f"{w.id} is {'pinned' if w.pin else describe_state(w)}" for w in seen.status.workers)
    return listing(states, 5, "; ") or "no worker is live"
