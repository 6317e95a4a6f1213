"""What every reader yields."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    where: str
    """Such as "line 7"."""
    fields: dict[str, Any]


class BadRecord(NamedTuple):
    where: str
    problem: str
