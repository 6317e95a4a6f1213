"""The one list of what can be wrong with a queue, and how many workers it could keep busy.

`rollq status`, `rollq health`, `rollq doctor` and the metrics all show these.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from rollq_schemas.status import QueueStatus, WorkerStatus

Cause = Literal[
    "blocked",
    "backlog_full",
    "episodes_full",
    "update_refused",
    "redis_full",
    "no_replica",
    "lost_writes",
    "worker_outdated",
    "worker_unfit",
    "worker_silent",
    "worker_lagging",
    "worker_slow",
    "worker_degraded",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)

# rollq repairs a loss by itself, and shows it for long enough that an operator can match it with its effects.
_LOSS_SHOWN_SECONDS = 3600
_REMEDIES = {"halted": "see its log", "needs_weights": "run `rollq update-weights` with a new version"}


class Problem(NamedTuple):
    cause: Cause
    message: str
    worker: str | None = None


def queue_problems(status: QueueStatus) -> Iterator[Problem]:
    redis = status.redis
    # A refusal has a line of its own, so the blocked reason is taken without the updates, which it would quote.
    lines: dict[Cause, str | None] = {
        "blocked": replace(status, publications=[]).obstacle,
        "update_refused": status.refusal,
        "backlog_full": status.why_full,
        "episodes_full": status.why_no_episode,
    }
    if redis.is_full:
        lines["redis_full"] = f"Redis is at its maxmemory of {redis.maxmemory:,} bytes; raise it, or run `rollq purge`"
    if redis.lacks_replica:
        lines["no_replica"] = "Redis has no replica in sync any more, so a failover would lose writes; bring one back"
    if (ago := redis.seconds_since_loss) is not None and ago < _LOSS_SHOWN_SECONDS:
        lines["lost_writes"] = f"Redis lost writes {ago:,.0f} s ago, and clients made them again; check its replicas"
    yield from (Problem(cause, message) for cause, message in lines.items() if message)


def worker_problems(status: QueueStatus) -> Iterator[Problem]:
    yield from (Problem("worker_outdated", f"{id} {problem}", id) for id, problem in status.outdated.items())
    for worker in status.workers:
        id = worker.id
        if worker.unfit:
            yield Problem("worker_unfit", f"{id} takes no jobs: {worker.unfit}", id)
        elif remedy := _REMEDIES.get(worker.state):
            yield Problem("worker_unfit", f"{id} takes no jobs ({worker.detail or worker.state}); {remedy}", id)
        elif worker.lag:
            yield Problem("worker_silent" if worker.is_silent else "worker_lagging", f"{id} {worker.lag}", id)
        elif worker.detail:
            yield Problem("worker_slow" if worker.slowness else "worker_degraded", f"{id}: {worker.detail}", id)


def wanted_workers(status: QueueStatus) -> float:
    """How many workers the present work could keep busy.

    The work that has begun fills a share of each worker, by its slots or its cache. What waits is taken to be like it.
    """
    held_back = sum(worker.cache.waiting for worker in status.workers if worker.cache)
    # More workers would not move a queue that is held on purpose or by its readers.
    is_held = status.paused or status.asleep or status.redis.is_full
    is_held |= status.unread_bytes > status.settings.result_budget or (status.held_back and not status.running)
    waiting = 0 if is_held else status.queued + held_back + status.waiting_agents
    busy = [worker for worker in status.workers if worker.slots and _begun(worker)]
    if not busy:
        return float(bool(waiting or status.running))
    return sum(map(_share_in_use, busy)) * (1 + waiting / sum(map(_begun, busy)))


def _begun(worker: WorkerStatus) -> int:
    """Its jobs, or the conversations that it keeps room for if those are more."""
    return max(worker.jobs - worker.cache.waiting, worker.cache.sessions) if worker.cache else worker.jobs


def _share_in_use(worker: WorkerStatus) -> float:
    cache, share = worker.cache, worker.running / worker.slots
    if cache is None or not cache.capacity:
        return share
    # A worker keeps room for conversations to grow, so it may be full long before its cache is.
    return max(share, 1.0 if cache.waiting else cache.held / cache.capacity)
