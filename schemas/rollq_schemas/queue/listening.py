"""Hearing that jobs have ended or grown. All waits of a process share one blocking read of each stream."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import BATCH_JOBS
from rollq_schemas.runtime.tasks import Supervisor

log = logging.getLogger("rollq")

_BLOCK_SECONDS = 1.0


class Notice(Struct, frozen=True, gc=False):
    id: str
    size: int
    """The bytes of the job's stored result."""
    entry: bytes = b""


def parse_notices(entries: Any) -> list[Notice]:
    notices = []
    for entry, flat in entries:
        fields = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
        id, size = fields.get(b"id", b"").decode(errors="replace"), fields.get(b"bytes", b"")
        notices.append(Notice(id, int(size) if size.isdigit() else 0, entry))
    return notices


class Listener:
    def __init__(self, connection: Connection, stream: Literal["ended", "grown"]) -> None:
        self._redis = connection
        self._stream = connection.keys(stream)
        self._callbacks: dict[str, list[Callable[[Notice], None]]] = {}
        # Whoever needs the listener next meets the same error in a call of their own, and reports it.
        self._tasks = Supervisor(lambda error: log.debug("stopped listening: %s", error))
        self._listening = asyncio.Event()

    def subscribe(self, id: str, callback: Callable[[Notice], None]) -> None:
        self._callbacks.setdefault(id, []).append(callback)

    def unsubscribe(self, id: str, callback: Callable[[Notice], None]) -> None:
        self._callbacks[id].remove(callback)
        if not self._callbacks[id]:
            del self._callbacks[id]

    async def start(self) -> bool:
        """No notice is missed after this, while there are subscribers. Returns whether some may have been before."""
        if not self._tasks.is_busy:
            self._listening.clear()
            self._tasks.spawn(self._listen())
        was_listening = self._listening.is_set()
        await self._listening.wait()
        return not was_listening

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _listen(self) -> None:
        try:
            newest = await self._redis.call("XREVRANGE", self._stream, "+", "-", "COUNT", 1)
        finally:
            self._listening.set()
        cursor = newest[0][0] if newest else b"0-0"
        command = ("XREAD", "COUNT", 8 * BATCH_JOBS, "BLOCK", int(_BLOCK_SECONDS * 1000), "STREAMS", self._stream)
        while True:
            reply = await self._redis.call(*command, cursor, block=_BLOCK_SECONDS)
            for notice in parse_notices(reply[0][1] if reply else ()):
                cursor = notice.entry
                for callback in self._callbacks.get(notice.id, ()):
                    callback(notice)
            if not self._callbacks:
                return
