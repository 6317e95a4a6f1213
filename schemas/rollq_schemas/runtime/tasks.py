"""Threads and tasks that must not keep the process alive."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but exit does not wait for a download or a start-up that hangs."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def cancel_all(tasks: Sequence[asyncio.Task[None]]) -> None:
    # A library may swallow a cancellation that meets one of its own timeouts, so it is repeated.
    while live := [task for task in tasks if not task.done()]:
        for task in live:
            task.cancel()
        await asyncio.wait(live, timeout=0.1)


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
