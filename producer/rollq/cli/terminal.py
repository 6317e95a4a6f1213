"""Printing. Whatever came from a user or from Redis is shown as text, never as markup or escape codes."""

import logging
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollq.bulk.rows import encode_row
from rollq_schemas.text import printable, redact

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def say(message: str, style: str = "", console: Console = out) -> None:
    # A terminal gets lines broken between words; a log or a pipe gets one line to search.
    console.print(plain(message, style), soft_wrap=not console.is_terminal)


def note(message: str, style: str = "") -> None:
    say(message, style, err)


def complain(message: str) -> None:
    note(f"rollq: {redact(message)}", "red")


def print_json(value: object) -> None:
    sys.stdout.buffer.write(encode_row(value) + b"\n")
    sys.stdout.buffer.flush()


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


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")


def show_logs() -> None:
    log = logging.getLogger("rollq")
    log.addHandler(_Handler())
    log.setLevel(logging.INFO)
    log.propagate = False
