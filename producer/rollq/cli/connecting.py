"""Running a command's coroutine: the options that find the queue, and signals."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Annotated, NoReturn, TypeVar

import typer

from rollq.client import Client

T = TypeVar("T")

Redis = Annotated[
    str | None, typer.Option("--redis", envvar="ROLLQ_REDIS", metavar="URL", help="By default a local server.")
]
Queue = Annotated[str, typer.Option("--queue", envvar="ROLLQ_QUEUE", metavar="NAME", help="The queue.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]

LONG_OUTAGE_SECONDS = 300.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Someone is waiting at a terminal, unless the command is one that runs for hours.
_OUTAGE_SECONDS = 10.0


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_signals() -> None:
    def interrupt(number: int, _frame: object) -> NoReturn:
        raise Interrupted(number)

    for number in _SIGNALS:
        signal.signal(number, interrupt)


def on_queue(
    redis: str | None, queue: str, work: Callable[[Client], Awaitable[T]], outage_timeout: float = _OUTAGE_SECONDS
) -> T:
    """A signal cancels `work` at an await, never in the middle of a write, and raises `Interrupted`."""
    received: list[int] = []

    async def connected() -> T:
        task = asyncio.current_task()
        assert task is not None

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        async with Client(redis, queue, outage_timeout=outage_timeout) as client:
            return await work(client)

    try:
        return asyncio.run(connected())
    except asyncio.CancelledError:
        raise Interrupted(received[0]) from None
    finally:
        raise_on_signals()
