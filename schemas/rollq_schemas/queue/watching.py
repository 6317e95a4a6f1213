"""Waiting for jobs to end. All waits of a process share one blocking read of the `ended` stream."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from rollq_schemas.queue import reading
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.reading import Ended
from rollq_schemas.queue.scripts import BATCH_JOBS, batches
from rollq_schemas.results import Result

_TICK_SECONDS = 1.0


class Watcher:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._watches: dict[str, list[Watch]] = {}
        self._listener: asyncio.Task[None] | None = None
        self._listening = asyncio.Event()

    @contextlib.contextmanager
    def watch(self, ids: Iterable[str] = ()) -> Iterator["Watch"]:
        watch = Watch(self)
        try:
            watch.add(ids)
            yield watch
        finally:
            for id in list(watch.pending):
                watch.settle(id)

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.gather(self._listener, return_exceptions=True)

    def register(self, id: str, watch: "Watch") -> None:
        self._watches.setdefault(id, []).append(watch)

    def unregister(self, id: str, watch: "Watch") -> None:
        self._watches[id].remove(watch)
        if not self._watches[id]:
            del self._watches[id]

    async def ensure_listening(self) -> bool:
        """From now on no ending is missed. True if some may have been until now."""
        if self._listener is None or self._listener.done():
            self._listening.clear()
            self._listener = asyncio.create_task(self._listen())
            # Whoever needs the listener next meets the same error in a call of their own.
            self._listener.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._listening.is_set():
            return False
        await self._listening.wait()
        return True

    async def _listen(self) -> None:
        try:
            cursor = await reading.newest_entry(self.connection, "ended")
        finally:
            self._listening.set()
        while True:
            for ended in await reading.entries_after(self.connection, "ended", cursor, _TICK_SECONDS):
                cursor = ended.entry
                for watch in self._watches.get(ended.id, ()):
                    watch.notify(ended)
            if not self._watches:
                return


class Watch:
    """A set of jobs that one caller waits for."""

    def __init__(self, watcher: Watcher) -> None:
        self.pending: dict[str, None] = {}
        self._watcher = watcher
        self._connection = watcher.connection
        self._unchecked: list[str] = []
        self._ended: dict[str, Ended] = {}
        self._news = asyncio.Event()
        self._interruptions = self._connection.interruptions
        self._audited_at = time.monotonic()
        self._has_listened = False

    def add(self, ids: Iterable[str]) -> None:
        listed = list(ids)
        self._register(listed)
        self._unchecked += listed

    async def expect(self, ids: Iterable[str]) -> None:
        """Before these are submitted. The ending of a new job then cannot be missed, so nobody has to ask."""
        self._register(ids)
        if await self._watcher.ensure_listening() and self._has_listened:
            self._interruptions = -1
        self._has_listened = True

    def _register(self, ids: Iterable[str]) -> None:
        for id in ids:
            if id not in self.pending:
                self.pending[id] = None
                self._watcher.register(id, self)

    def notify(self, ended: Ended) -> None:
        self._ended[ended.id] = ended
        self._news.set()

    def settle(self, id: str) -> None:
        if self.pending.pop(id, 0) is None:
            self._watcher.unregister(id, self)
        self._ended.pop(id, None)

    async def next(self, *, as_read: bool = False) -> tuple[list[Result], list[str]]:
        """Some results, and the ids that Redis does not hold. Both are empty after a quiet tick.

        Without `as_read`, the caller marks the results as read once it has put them somewhere safe.
        """
        if not (self._ended or self._unchecked):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._news.wait()
        self._news.clear()
        missing = await self._check()
        if not self._ended:
            return [], missing
        waiting = list(itertools.islice(self._ended.values(), BATCH_JOBS))
        batch = next(batches(waiting, lambda ended: ended.size, reading.FETCH_BYTES))
        results, gone = await reading.fetch(self._connection, batch, as_read=as_read)
        for ended in batch:
            # A retried job may have ended again during the fetch.
            if self._ended.get(ended.id) is ended:
                del self._ended[ended.id]
        for result in results:
            self.settle(result.id)
        return results, missing + gone

    async def _check(self) -> list[str]:
        """Ask after the jobs whose ending the stream may not bring."""
        restarted, self._has_listened = await self._watcher.ensure_listening(), True
        if restarted or self._interruptions != self._connection.interruptions:
            self._interruptions = self._connection.interruptions
            self._unchecked = list(self.pending)
        elif time.monotonic() - self._audited_at > 2 * _TICK_SECONDS:
            # Redis can lose jobs with no break in the connection, so the oldest and newest stand watch.
            self._audited_at = time.monotonic()
            sample = [*itertools.islice(self.pending, 16), *itertools.islice(reversed(self.pending), 16)]
            if await self._inspect(sample):
                self._unchecked = list(self.pending)
        count = len(self._unchecked)
        missing = await self._inspect([id for id in dict.fromkeys(self._unchecked) if id in self.pending])
        del self._unchecked[:count]
        return missing

    async def _inspect(self, ids: Sequence[str]) -> list[str]:
        sizes = await reading.inspect(self._connection, ids)
        self._ended.update((id, Ended(id, size)) for id, size in zip(ids, sizes, strict=True) if size >= 0)
        return [id for id, size in zip(ids, sizes, strict=True) if size == reading.UNKNOWN]
