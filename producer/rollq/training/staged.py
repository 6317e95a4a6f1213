"""A source of groups with stages, which begin as each group ends and go on while the trainer steps.

`Staged` reads its inner source all the time, and a group ends for the stream only once its stages have. A step may
block the trainer's event loop, so jobs are read on a thread. Agents run on that loop, so episodes are read there.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rollq.client import Client
from rollq.client.sync import LoopThread
from rollq.training.source import EndedGroup, GroupSource, GroupTasks, Reusable
from rollq.training.stages import Stages
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import cancel_all, on_loop

T = TypeVar("T")

_threads = WeakKeyDictionary[Client, tuple[Queue, LoopThread]]()


def on_a_thread(client: Client) -> tuple[Queue, LoopThread]:
    """The client's queue on an event loop that no step blocks. The client's streams share it, until it is closed."""
    if client not in _threads:
        queue, thread = _threads[client] = client._queue.twin(), LoopThread()

        async def stop() -> None:
            await cancel_all(asyncio.all_tasks() - {asyncio.current_task()})
            await queue.close()

        async def close() -> None:
            client._closers.discard(close)
            del _threads[client]
            await on_loop(thread._loop, stop())
            await asyncio.to_thread(thread.stop)

        client._closers.add(close)
    return _threads[client]


class Staged:
    """A `GroupSource`. Only its own task waits on the inner one, and other calls take turns with that."""

    def __init__(self, source: GroupSource, stages: Stages, queue: Queue, thread: LoopThread | None = None) -> None:
        self.noun, self.is_local = source.noun, source.is_local
        self.admit, self.revive, self.persist = source.admit, source.revive, source.persist
        self.listening: contextlib.AbstractAsyncContextManager[Any] = contextlib.nullcontext()
        self._source, self._stages, self._queue, self._thread = source, stages, queue, thread
        self._tasks, self._turn = GroupTasks(), asyncio.Lock()
        self.ended, self.wake = self._tasks.ended, self._tasks.wake
        self._items: dict[str, Any] = {}
        """Those that the inner source has yet to end."""
        self._taken: dict[str, EndedGroup] = {}
        self._reading: asyncio.Task[None] | None = None
        self._reusable: Reusable | None = None

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        self._reusable, self._trainers_loop = reusable, asyncio.get_running_loop()
        await self._there(self._run(items))

    async def wait(self) -> None:
        await self._there(self._tasks.wait())

    async def explanation(self) -> str:
        return await self._there(self._explanation())

    async def release(self, ids: list[str]) -> None:
        if ids:
            await self._there(self._release(ids))

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        return await self._there(self._forget(ids, unless_held))

    async def cancel(self, open_ids: list[str]) -> None:
        if self._thread is None or self._thread.is_running:
            await self._there(self._cancel(open_ids))

    async def _there(self, work: Coroutine[Any, Any, T]) -> T:
        if self._thread is not None and not self._thread.is_running:
            work.close()
            raise RollqError("this stream's client is closed; make a new stream, and load this one's state into it")
        return await (work if self._thread is None else on_loop(self._thread._loop, work))

    async def _run(self, items: dict[str, Any]) -> None:
        self._tasks.raise_error()
        self._start_stages()
        items = {id: item for id, item in items.items() if id not in self._taken}
        if items.keys() - self._items.keys():
            self._source.wake()
        self._items = items
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())

    async def _explanation(self) -> str:
        if not (busy := len(self._tasks.running())):
            return await self._source.explanation()
        return f"; {busy} more wait for their reward or score{await self._stages.explanation(self._queue)}"

    async def _release(self, ids: list[str]) -> None:
        async with self._without(ids):
            await self._source.release(ids)

    async def _forget(self, ids: list[str], unless_held: bool) -> int:
        async with self._without(ids):
            await self._stages.forget(self._queue, ids)
            return await self._source.forget(ids, unless_held=unless_held)

    async def _cancel(self, open_ids: list[str]) -> None:
        await cancel_all(filter(None, [self._reading]))
        await self._tasks.stop(self._taken)
        await self._source.cancel(open_ids)

    @contextlib.asynccontextmanager
    async def _without(self, ids: list[str]) -> AsyncIterator[None]:
        self._source.wake()
        async with self._turn:
            await self._tasks.stop(ids)
            yield
            # If the block is interrupted, the stream must find these groups as they were, to try again.
            for id in ids:
                self._items.pop(id, None)
                self._taken.pop(id, None)
                self._tasks.forget(id)

    async def _read(self) -> None:
        source, is_settled = self._source, False
        try:
            await self._queue.ready()
            async with source.listening:
                while self._items or not is_settled:
                    async with self._turn:
                        # The source is run once more after its last group, which counts that group as read.
                        is_settled = not self._items
                        await source.run(dict(self._items), self._reusable)
                        if not is_settled:
                            await source.wait()
                        for id in source.ended.keys() & self._items.keys():
                            self._taken[id] = source.ended[id]
                            del self._items[id]
                        source.ended.clear()
                        self._start_stages()
        except Exception as error:
            self._tasks.wake(error)

    def _start_stages(self) -> None:
        for id, group in self._taken.items():
            self._tasks.start(id, self._stages.apply, self._queue, id, group, self._trainers_loop)
