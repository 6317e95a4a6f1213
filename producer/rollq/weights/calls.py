"""Following the workers' answers to a call of a weight transfer, for `send_weights` and for the gateway."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from rollq import convergence
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Snapshot

# Most calls are answered sooner than this, and so cost no snapshot of the whole fleet.
_SNAPSHOT_SECONDS = 0.1


async def answers(
    queue: Queue, id: str, members: list[str], weights_id: str | None
) -> AsyncIterator[tuple[dict[str, Any], dict[str, str]]]:
    """Again and again, the answers so far, and the reason of each member that has left the transfer."""
    looked_at, pause, gone = time.monotonic(), 0.001, dict[str, str]()
    while True:
        await asyncio.sleep(pause := min(1.2 * pause, 0.05))
        if time.monotonic() - looked_at > _SNAPSHOT_SECONDS:
            looked_at, gone = time.monotonic(), _gone(await queue.control.snapshot(), members, weights_id)
        replies = {worker: one for worker, one in (await queue.control.read_replies(id)).items() if worker in members}
        gone |= {worker: reply.error for worker, reply in replies.items() if reply.error}
        yield {worker: reply.value for worker, reply in replies.items() if worker not in gone}, dict(gone)


def _gone(seen: Snapshot, members: list[str], id: str | None) -> dict[str, str]:
    live = {worker.id: worker for worker in convergence.engaged(seen) if worker.state != "stopping"}
    reasons = dict.fromkeys(set(members).difference(live), "it has died or stopped")
    if id is not None:
        if seen.status.weights_id != id:
            reasons |= dict.fromkeys(members, "it was refused, or a newer update took its place")
        reasons |= next((one.reasons for one in seen.status.publications if one.weights_id == id), {})
        reasons |= {name: worker.refused[id] for name, worker in live.items() if id in worker.refused}
    return {member: reasons[member] for member in members if member in reasons}
