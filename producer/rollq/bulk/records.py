"""What every reader yields."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    where: str
    """Its place in the file, such as "line 7"."""
    fields: dict[str, Any]


class BadRecord(NamedTuple):
    where: str
    problem: str


def clean_line(line: str) -> str:
    """Strip the line's end, the byte-order mark of a file that was appended, and the end mark of DOS."""
    return line.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a")
