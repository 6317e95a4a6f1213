"""A stream's way to know whether Redis has lost writes, whichever process had made them.

Redis loses only its newest writes. So a thread counts up a number there ten times a second, and a number that has gone
back shows a loss. These writes give up a missing replica sooner than any others do, so some of them lie before every
write that was acknowledged without one. They also tell status how many of the stream's agents wait for the fleet.
"""

import asyncio
import contextlib
import threading
import time

from redis.exceptions import RedisError

from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import run
from rollq_schemas.runtime.tasks import on_a_thread

_TICK_SECONDS, _PATIENCE = 0.1, 0.4
# If the thread has stood still for this long and then finds Redis gone, a loss may lie wholly between two ticks.
_GAP_SECONDS = 1.0


class Witness:
    def __init__(self, connection: Connection) -> None:
        self.losses = self.waiting = 0
        self.taken = 0
        """This changes when someone has cancelled or purged an episode of the queue."""
        self._redis, self._name, self._ticks = connection, new_id()[:16], 0
        self._stop: threading.Event | None = None
        self._has_ticked, self._lock, self._counted = threading.Event(), threading.Lock(), 0

    async def count_losses(self) -> int:
        """The number is higher than at an earlier call if Redis has lost writes that were made since then."""
        if self._stop is None:
            self._stop = stop = threading.Event()
            self._thread = on_a_thread(lambda: asyncio.run(self._keep_ticking(stop)))
        while not self._has_ticked.is_set():
            if self._thread.done():
                self._stop = None
                raise RollqError(f"cannot watch Redis for lost writes: {self._thread.exception()!r}")
            await self._redis.call("PING")
            await asyncio.sleep(_TICK_SECONDS / 20)
        ticks, record = self._ticks, await self._redis.call("HGET", self._redis.keys("streams"), self._name)
        if int((record or b"0").split()[0]) < ticks:
            self._note_loss(ticks)
        return self.losses

    async def close(self) -> None:
        if self._stop is not None:
            self._stop.set()
            await asyncio.wait([asyncio.wrap_future(self._thread)], timeout=_GAP_SECONDS)
            self._stop, self._name, self._ticks, self._counted = None, new_id()[:16], 0, 0
            self._has_ticked.clear()

    def _note_loss(self, last_tick: int) -> None:
        """Several callers may find the same loss."""
        with self._lock:
            self.losses, self._counted = self.losses + (last_tick > self._counted), max(last_tick, self._counted)

    async def _keep_ticking(self, stop: threading.Event) -> None:
        connection, name = self._redis.twin(_PATIENCE), self._name
        ticked_at, reported, has_failed = time.monotonic(), self.losses, False
        try:
            while not stop.is_set():
                gap, ticks, losses = time.monotonic() - ticked_at, self._ticks, self.losses
                args = {"name": name, "waiting": self.waiting, "has_lost": losses != reported}
                try:
                    # The script leaves a low number as it is at first, since its reply may get lost too.
                    held, taken = await run(connection, "tick", args | {"ticks": ticks})
                    if held < ticks:
                        self._note_loss(ticks)
                        held, taken = await run(connection, "tick", args | {"ticks": ticks, "accepts_loss": True})
                except (RollqError, RedisError):
                    if gap > _GAP_SECONDS and not has_failed:
                        self._note_loss(ticks)
                    has_failed = True
                else:
                    if stop.is_set():
                        break
                    self._ticks, ticked_at, has_failed, reported = held, time.monotonic(), False, losses
                    self.taken = taken
                    self._has_ticked.set()
                await asyncio.sleep(_TICK_SECONDS)
            with contextlib.suppress(RollqError, RedisError):
                await connection.call("HDEL", connection.keys("streams"), name)
        finally:
            await connection.close()
