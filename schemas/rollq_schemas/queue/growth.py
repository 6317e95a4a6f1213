"""Learning that a streamed job has stored more. All streams of a process share one blocking read."""

import asyncio
import contextlib
from collections.abc import Iterator

from rollq_schemas.queue import reading
from rollq_schemas.queue.connection import Connection

_BLOCK_SECONDS = 1.0


class GrowthWatcher:
    """A notice can be missed, so readers also look when a second has passed without one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._events: dict[str, list[asyncio.Event]] = {}
        self._listener: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watch(self, id: str) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        self._events.setdefault(id, []).append(event)
        if self._listener is None or self._listener.done():
            self._listener = asyncio.create_task(self._listen())
            self._listener.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            yield event
        finally:
            self._events[id].remove(event)
            if not self._events[id]:
                del self._events[id]

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.gather(self._listener, return_exceptions=True)

    async def _listen(self) -> None:
        cursor = await reading.newest_entry(self._connection, "grown")
        while self._events:
            for notice in await reading.entries_after(self._connection, "grown", cursor, _BLOCK_SECONDS):
                cursor = notice.entry
                for event in self._events.get(notice.id, ()):
                    event.set()
