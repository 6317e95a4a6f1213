"""Keeps the weights that a client has published within the workers' reach, whatever the trainer waits for.

Each look at the queue puts back a version that Redis has lost. Where files are lost instead, and no worker has the
weights any more, the client writes them again from its served copy. If that cannot help, its waits raise an error.
"""

import asyncio
import logging
import time
import weakref
from typing import TYPE_CHECKING

from rollq import convergence
from rollq_schemas.control import WEIGHTS_SLOT
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.status import describe_state

if TYPE_CHECKING:
    from rollq.client.weight_calls import WeightCalls

log = logging.getLogger("rollq")

_LOOK_SECONDS = 1.0
# A store that has failed a write gets this long before the next.
_RETRY_SECONDS = 10.0
# Some clients wait for Redis without end, but lost files do not come back by waiting.
_MOST_PATIENCE_SECONDS = 300.0


async def watch(queue: Queue, client: "weakref.ref[WeightCalls]") -> None:
    """It runs until it is cancelled, or its client was dropped without being closed."""
    owned, stuck, since, rewritten = queue.control.own.by_slot, "", 0.0, ""
    patience = min(queue.outage_timeout, _MOST_PATIENCE_SECONDS)
    while client():
        await asyncio.sleep(_LOOK_SECONDS)
        try:
            seen = await queue.control.snapshot() if owned and client() else None
        except RollqError:
            continue  # The trainer's own calls report an outage of Redis.
        if seen is None or (own := owned.get(WEIGHTS_SLOT)) is None:
            continue
        id, workers = own.weights.weights_id, convergence.able(seen)
        # Files that no worker could load either are not written a third time.
        rewritten = "" if any(worker.weights_id == id for worker in workers) else rewritten
        # A report may be older than these weights.
        have_tried = all(id in worker.refused or not own.weights.has_files for worker in workers)
        if not (workers and have_tried) or any(worker.state != "needs_weights" for worker in workers):
            own.failure, stuck = None, ""
            continue
        stuck, since = id, since if stuck == id else time.monotonic()
        try:
            writer = getattr(client(), "_chain", None)
            if writer and rewritten != id and await writer.rewrite(queue, own.weights):
                own.failure, stuck, rewritten = None, "", id
                continue
        except RollqError as error:
            log.warning("%s", error)
            await asyncio.sleep(_RETRY_SECONDS)
        # Workers try again by themselves, and a store may come back.
        if time.monotonic() - since > patience:
            own.failure = (
                f"no worker has had version {own.weights.version} for {patience:g} s, and this client "
                f"cannot bring it back; publish the weights again. {workers[0].id} is {describe_state(workers[0])}"
            )
