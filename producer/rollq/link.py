"""A client's tie to one queue, and the signs of life that its waits give."""

import asyncio
import contextlib
import logging
import time

from rollq_schemas.errors import RollqError
from rollq_schemas.queue import fleet, submission
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.growth import GrowthWatcher
from rollq_schemas.queue.server import check_server
from rollq_schemas.queue.watching import Watcher

log = logging.getLogger("rollq")

_LOOK_SECONDS = 1.0
_FIRST_NOTICE_SECONDS = 2.0
_REPEAT_SECONDS = 30.0


class Link:
    def __init__(self, url: str, queue: str, outage_timeout: float) -> None:
        self.connection = Connection(url, queue, outage_timeout)
        self.watcher = Watcher(self.connection)
        self.growth = GrowthWatcher(self.connection)
        self._checked = False
        self._checking = asyncio.Lock()
        self._looked_at = 0.0
        self._notice: tuple[str, float] = ("", 0.0)

    async def ready(self) -> Connection:
        if not self._checked:
            async with self._checking:
                for finding in [] if self._checked else await check_server(self.connection):
                    log.log(logging.WARNING if finding.risky else logging.INFO, "%s", finding.message)
                self._checked = True
        return self.connection

    async def close(self) -> None:
        await self.watcher.close()
        await self.growth.close()
        await self.connection.close()

    async def still_waiting(self, what: str, quiet_since: float) -> None:
        """Called by a wait that has seen nothing for a while. Many waits share one look at the queue."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS or now - quiet_since < _LOOK_SECONDS / 2:
            return
        self._looked_at = now
        # Deadlines pass with no worker alive too.
        await submission.sweep(self.connection)
        obstacle = (await fleet.snapshot(self.connection)).status.obstacle
        if obstacle and now - quiet_since >= _FIRST_NOTICE_SECONDS:
            self.notify(logging.WARNING, what, obstacle)
        elif now - quiet_since >= _REPEAT_SECONDS:
            self.notify(logging.INFO, what, "the workers are alive")

    def notify(self, level: int, what: str, why: str) -> None:
        said, when = self._notice
        if why != said or time.monotonic() - when >= _REPEAT_SECONDS:
            self._notice = why, time.monotonic()
            log.log(level, "waiting for %s: %s", what, why)

    async def explanation(self) -> str:
        """To end the message of a timeout."""
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(1):
                obstacle = (await fleet.snapshot(self.connection)).status.obstacle
            return f"; {obstacle}" if obstacle else ""
        return f"; Redis at {self.connection.address} does not answer"
