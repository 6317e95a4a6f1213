"""How every command connects and prints.

A command reaches its queue through an `Address`, and returns a `Report`, which is printed as text or as JSON. It
fails by raising, and `app.py` turns that into a message. Whatever came from a user or from Redis is shown as text,
never as markup or escape codes.
"""

import asyncio
import functools
import inspect
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, NamedTuple, NoReturn, TypeVar

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from rollq.bulk.rows import encode_row
from rollq.client import Client
from rollq.report.transcripts import FACTS
from rollq_schemas.queue import Queue
from rollq_schemas.text import printable

T = TypeVar("T")
Line = str | Text | Table

RedisUrl = Annotated[
    str | None, Option("--redis", envvar="ROLLQ_REDIS", metavar="URL", help="By default a local server.")
]
QueueName = Annotated[str, Option("--queue", envvar="ROLLQ_QUEUE", metavar="NAME", help="The queue.")]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]

# Someone is waiting at a terminal, unless the command is one that runs for hours.
_OUTAGE_SECONDS, LONG_OUTAGE_SECONDS = 10.0, 300.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)
for _console in (out, err):
    if not _console.is_terminal:
        # Scripts search a log's lines and take ids from tables, so neither is folded.
        _console.width = 100_000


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
        outage: float = _OUTAGE_SECONDS,
        *,
        only_looks: bool = False,
        checks: bool = True,
        new_loop: Callable[[], asyncio.AbstractEventLoop] | None = None,
    ) -> T:
        """A signal cancels `work` at an await, never in the middle of a write, and raises `Interrupted`.

        Unless this `checks` the server first, `work` must.
        """
        received: list[int] = []

        def cancel(task: Any, number: int) -> None:
            received.append(number)
            task.cancel()

        async def connected() -> T:
            for number in _SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, cancel, asyncio.current_task(), number)
            client = Client(self.redis, self.queue, outage_timeout=outage)
            try:
                if checks:
                    await client._queue.ready(only_looks=only_looks)
                return await work(client)
            finally:
                await client.close()

        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                return runner.run(connected())
        except asyncio.CancelledError:
            raise Interrupted(received[0]) from None
        finally:
            raise_on_signals()

    def on_queue(
        self, work: Callable[[Queue], Awaitable[T]], outage: float = _OUTAGE_SECONDS, *, only_looks: bool = False
    ) -> T:
        return self.on_client(lambda client: work(client._queue), outage, only_looks=only_looks)


def raise_on_signals() -> None:
    def interrupt(number: int, _frame: object) -> NoReturn:
        raise Interrupted(number)

    for number in _SIGNALS:
        signal.signal(number, interrupt)


class Report(NamedTuple):
    data: object
    """What `--json` prints."""
    text: Iterable[Line]
    failed: bool = False
    """The exit status is then 1."""
    footnote: str | None = None
    """It goes to stderr after either form, where a long report cannot scroll it away."""
    remarks: Iterable[Line] = ()
    """These go to stderr before the text, so that a script that reads the text does not get them."""

    def print(self, as_json: bool) -> None:
        if as_json:
            sys.stdout.buffer.write(encode_row(self.data) + b"\n")
            sys.stdout.buffer.flush()
        else:
            for console, lines in ((err, self.remarks), (out, self.text)):
                for line in lines:
                    console.print(plain(line) if isinstance(line, str) else line)
        if self.footnote:
            note(self.footnote)


def for_typer(command: Callable[..., Report | None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for its fields, so commands can share options. A report adds `--json`."""
    signature = inspect.signature(command)
    kinds: dict[str, Any] = {p.name: p.annotation for p in signature.parameters.values() if is_dataclass(p.annotation)}
    groups = {name: inspect.signature(kind).parameters for name, kind in kinds.items()}
    flat = [field for name, p in signature.parameters.items() for field in groups.get(name, {name: p}).values()]
    if signature.return_annotation is Report:
        flat.append(inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Json))

    @functools.wraps(command)
    def run(*, json: bool = False, **given: Any) -> None:
        built = {name: kinds[name](**{field: given.pop(field) for field in fields}) for name, fields in groups.items()}
        if (report := command(**built, **given)) is not None:
            report.print(json)
            raise typer.Exit(int(report.failed))

    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def plain(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def spoken(parts: Iterable[tuple[str, str]], limit: int) -> Iterator[Text]:
    """The parts of a transcript. Every line is indented, so that an agent's text cannot pass for another part."""
    for label, text in parts:
        if label == FACTS:
            yield plain(f"  [{text}]", "dim")
            continue
        cut = text if len(text) <= limit else f"{text[:limit]}… (--json has all)"
        for index, line in enumerate(cut.split("\n")):
            yield Text(f"  {'' if index else printable(label, 9):>9} | {printable(line, 8 * len(line) + 1)}")


def say(message: str) -> None:
    out.print(plain(message))


def note(message: str, style: str = "") -> None:
    err.print(plain(message, style))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()) -> Table:
    """A long cell is folded and never cut, because ids get copied from here."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        grid.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else plain("-" if cell is None else cell) for cell in row))
    return grid


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
