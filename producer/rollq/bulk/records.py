"""What every reader yields."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    where: str
    """Such as "line 7"."""
    fields: dict[str, Any]


class BadRecord(NamedTuple):
    where: str
    problem: str


def clean_line(line: str) -> str:
    """Without its end, the byte-order mark of a file that was appended, or the end mark of DOS."""
    return line.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a")
