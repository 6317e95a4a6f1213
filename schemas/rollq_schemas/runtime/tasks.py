"""Tasks whose failure cannot go unnoticed, and threads that cannot keep the process alive."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rollq_schemas.errors import RollqError

log = logging.getLogger("rollq")

T = TypeVar("T")


class Supervisor:
    """Owns tasks that nobody awaits. When one fails, `on_failure` reports it and ends whatever depended on it."""

    def __init__(self, on_failure: Callable[[BaseException], object]) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_busy(self) -> bool:
        return any(not task.done() for task in self._tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    async def join(self) -> None:
        while self.is_busy:
            await asyncio.wait(self._tasks)

    async def cancel(self, again_after: float = 0.1) -> None:
        # A library may swallow a cancellation that meets one of its own timeouts, so it is repeated.
        while self.is_busy:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=again_after)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            # rollq's own errors explain themselves. Any other is a bug, and needs its traceback.
            if not isinstance(error, RollqError):
                log.error("the task %s failed", getattr(task.get_coro(), "__qualname__", ""), exc_info=error)
            self._on_failure(error)


async def in_background(work: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but exit does not wait for a download or a start-up that hangs."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*args))
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Return when the event is set or the time is up, whichever comes first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
