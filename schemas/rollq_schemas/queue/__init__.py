"""The Redis schema, as typed objects. Keys, connections, batch sizes and Lua do not leave this folder."""

import asyncio
import contextlib
import copy
import logging
import os
import re
import time
from typing import NamedTuple, Self

from redis.exceptions import RedisError, ResponseError

from rollq_schemas.control import WEIGHTS_SLOT
from rollq_schemas.episodes import BASE
from rollq_schemas.errors import ControlError, RedisUnavailable, RollqError
from rollq_schemas.queue.connection import Connection, RedisFull, free_memory
from rollq_schemas.queue.control import Control
from rollq_schemas.queue.conversations import Conversations
from rollq_schemas.queue.episodes import Episodes
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.keys import arq_queue_name, check_queue_name
from rollq_schemas.queue.leases import Leases
from rollq_schemas.queue.results import Files, Results
from rollq_schemas.queue.scripts import BATCH_JOBS
from rollq_schemas.queue.urls import DEFAULT_URL, parse, wants_durability
from rollq_schemas.queue.witness import Witness
from rollq_schemas.text import redact

__all__ = [
    "BATCH_JOBS",
    "DEFAULT_URL",
    "Queue",
    "RedisError",
    "RedisFull",
    "Witness",
    "arq_queue_name",
    "check_queue_name",
]

log = logging.getLogger("rollq")


def _hide_secrets(record: logging.LogRecord) -> bool:
    """A trainer's own handlers print rollq's records too, so they are masked before any handler gets them."""
    if (masked := redact(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()
    return True


log.addFilter(_hide_secrets)

# A wait that sees nothing looks at the queue this often. It logs a blocked queue early, and repeats itself seldom.
_LOOK_SECONDS, _FIRST_NOTICE_SECONDS, _REPEAT_SECONDS = 1.0, 2.0, 30.0
_PERSIST = "set appendonly yes (`redis-cli CONFIG SET appendonly yes`)"
_NEVER_EVICT = "set maxmemory-policy noeviction (`redis-cli CONFIG SET maxmemory-policy noeviction`)"


class Risk(NamedTuple):
    is_certain: bool
    """A certain risk is refused. This is False if the server hides the setting, or the risk may pass."""
    message: str


class Queue:
    """One queue on one Redis. A call waits out an outage of up to `outage_timeout` seconds, and then raises.

    Under the name QUEUE#PIN its jobs go to that pin, and it sees the pin's weights and workers.
    """

    def __init__(self, url: str | None, name: str, outage_timeout: float) -> None:
        pinned = re.fullmatch(r"(.*)#([0-9a-f]{16})", str(name))
        url = url or os.environ.get("ROLLQ_REDIS") or DEFAULT_URL
        self._url = url
        self._connection = connection = Connection(url, pinned[1] if pinned else name, outage_timeout)
        self.name, self.address = name, connection.address
        self.database: int = parse(url)[0].get("db", 0)
        """The address may not show it, because a URL's query is masked."""
        self.wants_durability = wants_durability(url)
        self.control = Control(connection, pinned[2] if pinned else "")
        self.jobs = Jobs(connection, self.control)
        self.results = Results(connection)
        self.leases = Leases(connection)
        self.files = Files(connection)
        self.episodes = Episodes(connection, self.jobs)
        self.conversations = Conversations(self.jobs, self.results)
        self.risks: list[Risk] | None = None
        """What the server's settings put at risk, once `ready` has checked them."""
        self._checking = asyncio.Lock()
        self._siblings: dict[tuple[str, str], Queue] = {}
        self._looked_at = 0.0
        self._notice: tuple[str, float] = ("", 0.0)

    @property
    def interruptions(self) -> int:
        return self._connection.interruptions

    @property
    def outage_timeout(self) -> float:
        return self._connection.outage_timeout

    @property
    def outages(self) -> int:
        return self._connection.outages

    def twin(self) -> "Queue":
        """The same queue, for another event loop."""
        twin = Queue(self._url, self.name, self._connection.outage_timeout)
        twin.risks, twin._connection.has_script_flags = self.risks, self._connection.has_script_flags
        twin.control.known, twin._connection._reached = self.control.known, self._connection._reached
        twin.control.model_names, twin.control.own = self.control.model_names, self.control.own
        return twin

    def witness(self) -> Witness:
        return Witness(self._connection)

    def wait_for_a_first_answer(self) -> None:
        """A server that has never answered is then waited for too, and not taken for a wrong URL."""
        self._connection._reached = True

    def under(self, pin: str) -> "Queue":
        """The same queue and connection, for the jobs of a pin. Close only the original."""
        if pin in ("", self.control.pin):
            return self
        view = copy.copy(self)
        view.name, view.control = f"{self._connection.keys.queue}#{pin}", Control(self._connection, pin)
        view.control.model_names, view.jobs = self.control.model_names, Jobs(self._connection, view.control)
        view.episodes = Episodes(self._connection, view.jobs)
        return view

    def sibling(self, name: str, url: str | None = None) -> "Queue":
        """Another queue, by default on the same Redis. It is closed with this one."""
        if (where := (url or self._url, name)) == (self._url, self.name):
            return self
        if "#" in name:
            return self.sibling(name.partition("#")[0], url).under(name.partition("#")[2])
        if where not in self._siblings:
            self._siblings[where] = sibling = Queue(*where, self._connection.outage_timeout)
            # A server that has answered before is waited for, and not taken for a wrong URL.
            sibling._connection._reached = self._connection._reached and where[0] == self._url
        return self._siblings[where]

    async def ready(self, *, quietly: bool = False, only_looks: bool = False) -> Self:
        """The first call raises `RedisUnavailable` for a server that cannot hold a queue, or may lose it.

        A caller that `only_looks` has nothing to lose, and is warned instead.
        """
        async with self._checking:
            if self.risks is None:
                risks = await self._check_server()
                certain = "; ".join(risk.message for risk in risks if risk.is_certain)
                if certain and self.wants_durability and not only_looks:
                    raise RedisUnavailable(f"{self.address}: {certain}, or add ?durable=false to the URL to risk it")
                self.risks = risks
                for risk in risks if self.wants_durability and not quietly else ():
                    log.log(logging.WARNING if risk.is_certain else logging.INFO, "%s", risk.message)
        return self

    async def ping(self) -> None:
        await self._connection.call("PING")

    async def server_info(self) -> dict[str, str]:
        """The reply to INFO. It is empty where the server hides it, as hosted ones and strict ACLs do."""
        return await self._connection.info(afresh=True)

    async def free_memory(self) -> int | None:
        """The bytes left under `maxmemory`, or None if the server does not say."""
        return free_memory(await self.server_info())

    async def close(self) -> None:
        for sibling in self._siblings.values():
            await sibling.close()
        await self.results.close()
        await self._connection.close()

    async def still_waiting(self, what: str, quiet_since: float) -> None:
        """Log why a wait has seen nothing since `quiet_since`. All waits share one look at the queue a second."""
        if (own := self.control.own.by_slot.get(WEIGHTS_SLOT)) and own.failure:
            raise ControlError(own.failure)
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS or now - quiet_since < _LOOK_SECONDS / 2:
            return
        self._looked_at = now
        # Sweeping is the workers' task, but deadlines must pass when no worker is alive too.
        await self.jobs.sweep()
        status = (await self.control.snapshot()).status
        await self.control.check_versions([(BASE, status.version or 0)])
        obstacle = status.obstacle or status.why_full or (None if status.running else status.why_no_episode)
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
        """Why jobs do not start, as a clause for the end of a timeout's message."""
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(1):
                obstacle = (await self.control.snapshot()).status.obstacle
            return f"; {obstacle}" if obstacle else ""
        return f"; Redis at {self.address} does not answer"

    async def _check_server(self) -> list[Risk]:
        """Raises `RedisUnavailable` for a server that cannot work."""
        connection = self._connection
        await connection.call("PING")
        info = await self.server_info()
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise RedisUnavailable(f"{self.address} is a Sentinel; write redis+sentinel://HOST:PORT/SERVICE")
        if int(info.get("redis_version", "7").partition(".")[0]) < 7:
            raise RedisUnavailable(f"Redis at {self.address} is {info['redis_version']}; rollq needs 7 or later")
        try:
            await connection.call("EVAL", "#!lua flags=no-writes\nreturn 1", 0)
        except ResponseError:
            connection.has_script_flags = False
        return [*_eviction(info), *await _persistence(connection, info)]


def _eviction(info: dict[str, str]) -> list[Risk]:
    policy = info.get("maxmemory_policy")
    if policy is None:
        return [Risk(False, "Redis's eviction policy is unknown; make sure that it is noeviction")]
    if policy != "noeviction":
        return [Risk(True, f"Redis's policy {policy} may evict rollq's keys; {_NEVER_EVICT}")]
    return []


async def _persistence(connection: Connection, info: dict[str, str]) -> list[Risk]:
    if info.get("aof_enabled") == "1" or info.get("connected_slaves", "0") != "0" or info.get("role") == "slave":
        return []
    if "aof_enabled" not in info or "connected_slaves" not in info:
        return [Risk(False, "Redis's persistence is unknown; make sure that it has appendonly on, or a replica")]
    # Redis keeps its replication backlog for an hour after its last replica has left, or after a failover. Meanwhile
    # workers and trainers must be able to join a queue that is under way.
    if info.get("repl_backlog_active") == "1" and await connection.call("EXISTS", connection.keys("control")):
        return [Risk(False, "Redis's replica is away and it has no append-only file; bring the replica back")]
    return [Risk(True, "Redis has no append-only file and no replica, so a crash loses the queue; " + _PERSIST)]
