"""A job's way through a worker.

`host.claims` fetches it from Redis, and `runner` moves it through its states. Its driver in `drivers` opens its
samples in the engine, and `outbox` writes its checkpoints and its result.
"""

from dataclasses import dataclass

from rollq_schemas.queue import Queue
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.store import FileStore
from rollq_worker.settings import Settings


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's parts share, and keep through restarts of the engine."""

    id: str
    settings: Settings
    queue: Queue
    store: FileStore
    outbox: Outbox
