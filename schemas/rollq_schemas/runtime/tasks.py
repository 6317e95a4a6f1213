"""Tasks whose failure cannot go unnoticed, and threads that cannot keep the process alive."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from rollq_schemas.errors import RollqError

log = logging.getLogger("rollq")

T = TypeVar("T")

_CLEAN_UP_SECONDS = 5.0
_SMALL_WORK_BYTES = 64 * 1024
# More threads would only make the event loop wait longer for its turn at the interpreter.
_COMPUTING_THREADS = 2
# Child processes inherit the limit, and some programs close every descriptor up to it.
_MOST_DESCRIPTORS = 65_536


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


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel them and wait. They get time to clean up before the cancellation is repeated."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=_CLEAN_UP_SECONDS)


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await work that belongs to an event loop, which may be another thread's."""
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


async def in_background(work: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but exit does not wait for a download or a start-up that hangs."""
    return await asyncio.wrap_future(on_a_thread(work, *args))


async def to_its_end(work: Callable[..., T], *args: Any) -> T:
    """Like `in_background`, but a cancelled caller goes on only once the thread has let go of what it changes."""
    task = asyncio.ensure_future(in_background(work, *args))
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.gather(task, return_exceptions=True)


def on_a_thread(work: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*args))
            except BaseException as error:
                # An asyncio future refuses a StopIteration, and would then never end.
                can_pass = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if can_pass else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return future


async def off_loop(size: int, work: Callable[..., T], *args: Any) -> T:
    """Compute on `size` bytes without holding the event loop. Small work is done at once, which costs less."""
    if size < _SMALL_WORK_BYTES:
        return work(*args)
    return await asyncio.get_running_loop().run_in_executor(_computing_threads(os.getpid()), work, *args)


@functools.cache
def _computing_threads(_process: int) -> concurrent.futures.Executor:
    """A forked process inherits no threads, so each process has a pool of its own."""
    return concurrent.futures.ThreadPoolExecutor(_COMPUTING_THREADS, "rollq")


def raise_descriptor_limit() -> int:
    """Each waiting call holds a descriptor or two, and the usual soft limit is 1,024. Returns the new limit."""
    limit = _MOST_DESCRIPTORS
    # macOS refuses its own hard limit, and Windows has no such limits.
    with contextlib.suppress(ValueError, OSError, ImportError):
        import resource

        limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (higher := max(limit, min(hard, _MOST_DESCRIPTORS)), hard))
        limit = higher
    return limit


class Pulse:
    """The signs of life of a transfer, which may take any time as long as it keeps moving."""

    def __init__(self) -> None:
        self.at = time.monotonic()
        self._is_abandoned = False

    def beat(self) -> None:
        """The work calls this after each step. It raises once nobody waits for the work any more."""
        if self._is_abandoned:
            raise RollqError("the transfer was abandoned")
        self.at = time.monotonic()

    async def watch(self, silence: float, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on a thread. Raises `TimeoutError` after `silence` seconds without a beat."""
        self.at, task = time.monotonic(), asyncio.ensure_future(in_background(work, *args))
        try:
            while not task.done():
                if (left := self.at + silence - time.monotonic()) <= 0:
                    raise TimeoutError(f"no answer for {silence:g} s")
                await asyncio.wait([task], timeout=left)
            return task.result()
        finally:
            self._is_abandoned = task.cancel()


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Return when the event is set or the time is up, whichever comes first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
