"""Keeping acknowledged writes through a failover.

A write counts once every replica that is in sync has it, because any of them may be the next master. A replica that
stops answering looks just like one that has been promoted. So the write waits for a while, and where there are
Sentinels it also needs their word that its server is still the master. Then the queue goes on without that replica.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from redis import exceptions
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.utils import str_if_bytes

log = logging.getLogger("rollq")

Address = tuple[str, int]

_WAIT_MS = 200
# A lone replica that is connected and silent may be beyond a partition, and be promoted once that has been noticed.
# One that has closed its link comes back within a second if it can.
_SILENT_SECONDS, _GONE_SECONDS = 10.0, 2.0
# A further replica that has lagged is not waited for again at once, or it would set the pace of the whole queue.
_HOLD_OFF_SECONDS = 60.0
# Once one Sentinel has answered, the others have this long. A connection asks them again after the second figure.
_STRAGGLER_SECONDS, _WATCH_SECONDS = 0.2, 0.5
_IN_SYNC = re.compile(r"state=online,.*\blag=[01]\b")


def replicas_in_sync(info: Mapping[str, str]) -> int:
    return sum(bool(_IN_SYNC.search(value)) for name, value in info.items() if re.fullmatch(r"slave\d+", name))


class Sentinels(Sentinel):
    """redis-py takes the first Sentinel's word, which names the old master until a failover is all over."""

    has_answered = False
    """They know the service, so a master that cannot be reached is about to be replaced."""
    _master: Address | None = None
    _asked_at = 0.0
    _watching: asyncio.Task[None] | None = None

    async def discover_master(self, service_name: str) -> Address:
        self._service, self._asked_at = service_name, time.monotonic()
        views, self.has_answered = await self._views(), True
        newest = max(state["config-epoch"] for state, _ in views)
        views = [(state, named) for state, named in views if state["config-epoch"] == newest]
        promoted = [named for state, named in views if named != (state["ip"], state["port"])]
        self._is_doubted = not promoted and all(state["is_sdown"] for state, _ in views)
        if not promoted and any(state["is_odown"] or "failover_in_progress" in state["flags"] for state, _ in views):
            self._master = None
            raise MasterNotFoundError("the Sentinels are choosing a master")
        self._master = master = promoted[0] if promoted else views[0][1]
        return master

    def check(self, server: Address) -> None:
        """Raises if the server is known to be the master no more. The old master itself learns that 10 s later."""
        if time.monotonic() - self._asked_at > _WATCH_SECONDS and (self._watching is None or self._watching.done()):
            self._watching = asyncio.create_task(self._watch())
        if server != self._master:
            raise MasterNotFoundError("the Sentinels have given up this master")

    async def confirm(self, server: Address) -> None:
        """As `check`, but they must say so now, and must reach it themselves."""
        if await self.discover_master(self._service) != server or self._is_doubted:
            raise MasterNotFoundError("the Sentinels have lost sight of this master")

    async def close(self) -> None:
        # redis-py may swallow a cancellation, and the look ends by itself within its timeouts.
        await asyncio.gather(*filter(None, [self._watching]))
        for sentinel in self.sentinels:
            await sentinel.aclose()

    async def _watch(self) -> None:
        with contextlib.suppress(exceptions.RedisError, OSError):
            await self.discover_master(self._service)

    async def _views(self) -> list[tuple[dict[str, Any], Address]]:
        """Of each Sentinel that answers, its record of the service and the master that it would name."""

        async def ask(sentinel: Any) -> tuple[dict[str, Any], Address]:
            async with sentinel.pipeline(transaction=False) as calls:
                calls.sentinel_master(self._service).sentinel_get_master_addr_by_name(self._service)
                state, (host, port) = await calls.execute()
            return state, (str_if_bytes(host), port)

        views, errors = list[tuple[dict[str, Any], Address]](), list[BaseException]()
        pending = {asyncio.create_task(ask(sentinel)) for sentinel in self.sentinels}
        try:
            while pending:
                patience = _STRAGGLER_SECONDS if views else None
                done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                errors += (error for task in done if (error := task.exception()))
                views += (task.result() for task in done if not task.exception())
                if not done:
                    break
        finally:
            for task in pending:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        if not views:
            raise MasterNotFoundError(f"no Sentinel names a master of {self._service!r}: {errors[0]}")
        return views


class Replicas:
    """How many replicas a connection's writes wait for. `patience` scales the time after which it gives one up."""

    def __init__(self, address: str, patience: float = 1.0) -> None:
        self.expected, self._address, self._patience = 0, address, patience
        self._history: str | None = None
        """The server's replication id, which is new after a promotion or a restart."""
        self._held_off_until = 0.0

    def note(self, info: Mapping[str, str]) -> None:
        """Of the same master, only `until_replicated` expects fewer, after it has waited for the others."""
        if (history := info.get("master_replid")) != self._history:
            self._history, self.expected, self._held_off_until = history, 0, 0.0
        in_sync = replicas_in_sync(info)
        self.expected = max(self.expected, in_sync if time.monotonic() > self._held_off_until else min(in_sync, 1))

    def command(self) -> tuple[tuple[str, int, int], str | None]:
        """What follows a write, and the master that it is meant for."""
        return ("WAIT", self.expected, _WAIT_MS), self._history

    async def until_replicated(
        self, history: str | None, look: Callable[[], Awaitable[tuple[dict[str, str], int]]]
    ) -> None:
        """A first wait has found too few. `look` waits again and adds the INFO, or raises if the master has changed."""
        began = time.monotonic() - _WAIT_MS / 1000
        while True:
            info, count = await look()
            self.note(info)
            if self._history != history or count >= self.expected:
                return
            is_silent = not count and info.get("connected_slaves", "0") != "0"
            if time.monotonic() - began >= self._patience * (_SILENT_SECONDS if is_silent else _GONE_SECONDS):
                break
        if self._patience == 1:
            risk = "" if count else ", so a failover would lose them"
            log.warning("a replica of Redis at %s does not take writes, which go on without it%s", self._address, risk)
        self.expected, self._held_off_until = count, time.monotonic() + _HOLD_OFF_SECONDS
