"""The Redis schema, as typed objects. Keys, connections, batch sizes and Lua do not leave this folder."""

import asyncio
import contextlib
import logging
import os
import time
from typing import Self

from redis.exceptions import RedisError

from rollq_schemas.episodes import BASE
from rollq_schemas.errors import RedisUnavailable, RollqError
from rollq_schemas.queue import server
from rollq_schemas.queue.connection import Connection, RedisFull
from rollq_schemas.queue.control import Control
from rollq_schemas.queue.episodes import Conversations, Episodes
from rollq_schemas.queue.files import Files
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.keys import arq_queue_name, check_queue_name
from rollq_schemas.queue.leases import Leases
from rollq_schemas.queue.results import Results
from rollq_schemas.queue.scripts import BATCH_JOBS
from rollq_schemas.queue.urls import DEFAULT_URL, parse, wants_durability
from rollq_schemas.text import redact

__all__ = ["BATCH_JOBS", "DEFAULT_URL", "Queue", "RedisError", "RedisFull", "arq_queue_name", "check_queue_name"]

log = logging.getLogger("rollq")


def _hide_secrets(record: logging.LogRecord) -> bool:
    """A trainer's own handlers print rollq's records too, so they are masked before any handler gets them."""
    if (masked := redact(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()
    return True


log.addFilter(_hide_secrets)

_LOOK_SECONDS = 1.0
_FIRST_NOTICE_SECONDS = 2.0
_REPEAT_SECONDS = 30.0


class Queue:
    """One queue on one Redis. A call waits out an outage of up to `outage_timeout` seconds, and then raises."""

    def __init__(self, url: str | None, name: str, outage_timeout: float) -> None:
        url = url or os.environ.get("ROLLQ_REDIS") or DEFAULT_URL
        self._url = url
        self._connection = connection = Connection(url, name, outage_timeout)
        self.name, self.address = name, connection.address
        self.database: int = parse(url)[0].get("db", 0)
        """The address may not show it, because a URL's query is masked."""
        self.wants_durability = wants_durability(url)
        self.control = Control(connection)
        self.jobs = Jobs(connection, self.control)
        self.results = Results(connection)
        self.leases = Leases(connection)
        self.files = Files(connection)
        self.episodes = Episodes(connection, self.jobs)
        self.conversations = Conversations(self.jobs, self.results)
        self.risks: list[server.Risk] | None = None
        """What the server's settings put at risk, once `ready` has checked them."""
        self._checking = asyncio.Lock()
        self._looked_at = 0.0
        self._notice: tuple[str, float] = ("", 0.0)

    @property
    def interruptions(self) -> int:
        return self._connection.interruptions

    def twin(self) -> "Queue":
        """The same queue, for another event loop."""
        twin = Queue(self._url, self.name, self._connection.patience)
        twin.risks, twin._connection.has_script_flags = self.risks, self._connection.has_script_flags
        twin.control.known = self.control.known
        return twin

    async def ready(self, *, quietly: bool = False, only_looks: bool = False) -> Self:
        """The first call raises `RedisUnavailable` for a server that cannot hold a queue, or may lose it.

        A caller that `only_looks` has nothing to lose, and is warned instead.
        """
        async with self._checking:
            if self.risks is None:
                risks = await server.check_server(self._connection)
                certain = "; ".join(risk.message for risk in risks if risk.is_certain)
                if certain and self.wants_durability and not only_looks:
                    raise RedisUnavailable(f"{self.address}: {certain}, or add ?durable=false to the URL to risk it")
                self.risks = risks
                for risk in risks if self.wants_durability and not quietly else ():
                    log.log(logging.WARNING if risk.is_certain else logging.INFO, "%s", risk.message)
        return self

    async def server_info(self) -> dict[str, str]:
        return await server.server_info(self._connection)

    async def free_memory(self) -> int | None:
        return await server.free_memory(self._connection)

    async def close(self) -> None:
        await self.results.close()
        await self._connection.close()

    async def still_waiting(self, what: str, quiet_since: float) -> None:
        """Log why a wait has seen nothing since `quiet_since`. All waits share one look at the queue a second."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS or now - quiet_since < _LOOK_SECONDS / 2:
            return
        self._looked_at = now
        # Sweeping is the workers' task, but deadlines must pass when no worker is alive too.
        await self.jobs.sweep()
        status = (await self.control.snapshot()).status
        await self.control.check_versions([(BASE, status.version or 0)])
        if (obstacle := status.obstacle or status.why_full) and now - quiet_since >= _FIRST_NOTICE_SECONDS:
            self.notify(logging.WARNING, what, obstacle)
        elif now - quiet_since >= _REPEAT_SECONDS:
            self.notify(logging.INFO, what, "the workers are alive")

    def notify(self, level: int, what: str, why: str) -> None:
        said, when = self._notice
        if why != said or time.monotonic() - when >= _REPEAT_SECONDS:
            self._notice = why, time.monotonic()
            log.log(level, "waiting for %s: %s", what, why)

    async def explanation(self) -> str:
        """Why jobs do not start, as a clause for the end of a timeout's message."""
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(1):
                obstacle = (await self.control.snapshot()).status.obstacle
            return f"; {obstacle}" if obstacle else ""
        return f"; Redis at {self.address} does not answer"
