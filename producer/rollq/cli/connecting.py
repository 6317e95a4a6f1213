"""Running a command's coroutine: the options that find the queue, and signals."""

import asyncio
import functools
import inspect
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, NoReturn, TypeVar

from typer import Option

from rollq.client import Client
from rollq_schemas.queue import Queue

T = TypeVar("T")

RedisUrl = Annotated[
    str | None, Option("--redis", envvar="ROLLQ_REDIS", metavar="URL", help="By default a local server.")
]
QueueName = Annotated[str, Option("--queue", envvar="ROLLQ_QUEUE", metavar="NAME", help="The queue.")]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]

LONG_OUTAGE_SECONDS = 300.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Someone is waiting at a terminal, unless the command is one that runs for hours.
_OUTAGE_SECONDS = 10.0


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class Address:
    """The options that say where the queue is."""

    redis: RedisUrl = None
    queue: QueueName = "default"

    def on_client(
        self,
        work: Callable[[Client], Awaitable[T]],
        outage_timeout: float = _OUTAGE_SECONDS,
        *,
        only_looks: bool = False,
    ) -> T:
        async def connected() -> T:
            client = Client(self.redis, self.queue, outage_timeout=outage_timeout)
            try:
                await client._queue.ready(only_looks=only_looks)
                return await work(client)
            finally:
                await client.close()

        return _run(connected)

    def on_queue(
        self,
        work: Callable[[Queue], Awaitable[T]],
        outage_timeout: float = _OUTAGE_SECONDS,
        *,
        only_looks: bool = False,
    ) -> T:
        return self.on_client(lambda client: work(client._queue), outage_timeout, only_looks=only_looks)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields, so that commands can share options."""
    own = inspect.signature(command).parameters.values()
    kinds: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    groups = {name: (kind, inspect.signature(kind).parameters) for name, kind in kinds.items()}

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        built = {name: kind(**{field: given.pop(field) for field in fields}) for name, (kind, fields) in groups.items()}
        command(**built, **given)

    flat = [field for p in own for field in (groups[p.name][1].values() if p.name in groups else [p])]
    vars(flattened)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    flattened.__annotations__ = {p.name: p.annotation for p in flat}
    return flattened


def raise_on_signals() -> None:
    def interrupt(number: int, _frame: object) -> NoReturn:
        raise Interrupted(number)

    for number in _SIGNALS:
        signal.signal(number, interrupt)


def _run(work: Callable[[], Awaitable[T]]) -> T:
    """A signal cancels `work` at an await, never in the middle of a write, and raises `Interrupted`."""
    received: list[int] = []

    async def cancellable() -> T:
        task = asyncio.current_task()
        assert task is not None

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        return await work()

    try:
        return asyncio.run(cancellable())
    except asyncio.CancelledError:
        raise Interrupted(received[0]) from None
    finally:
        raise_on_signals()
