"""How a long step tells its caller how far it has come."""

import logging
import time
from collections.abc import Callable
from typing import Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

log = logging.getLogger("rollq")

_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_LOGS = 1.0, 15.0


class Progress(Protocol):
    total: int | None

    def advance(self, count: int = 1, tokens: int = 0, failed: int = 0) -> None: ...

    def waiting(self, reason: str | None) -> None: ...


class Report(Struct, kw_only=True):
    """What `on_progress` gets."""

    stage: str
    """`reading`, `resuming`, `rollouts` or `saving`."""
    done: int = 0
    total: int | None = None
    failed: int = 0
    tokens: int = 0
    waiting: str | None = None
    """Why nothing moves, if that is known."""

    def __str__(self) -> str:
        figures = f"{self.stage} {self.done:,}" + ("" if self.total is None else f"/{self.total:,}")
        return (
            figures
            + (f", {self.failed:,} failed" if self.failed else "")
            + (f": {self.waiting}" if self.waiting else "")
        )


class Reporter:
    """Reports a stage at its start, at its end and about once a second. Without a listener it logs now and then."""

    def __init__(
        self, listener: Callable[[Report], object] | None, stage: str, total: int | None = None, done: int = 0
    ) -> None:
        self.total, self._report, self._listener = total, Report(stage=stage, done=done), listener
        self._pause = _SECONDS_BETWEEN_REPORTS if listener else _SECONDS_BETWEEN_LOGS
        self._told, self._told_at = Report(stage=""), 0.0

    def __enter__(self) -> Self:
        self._tell()
        return self

    def __exit__(self, *_: object) -> None:
        if self._report.done != self._told.done:
            self._tell()

    def advance(self, count: int = 1, tokens: int = 0, failed: int = 0) -> None:
        report = self._report
        report.done, report.tokens, report.failed = report.done + count, report.tokens + tokens, report.failed + failed
        self.waiting(None)

    def waiting(self, reason: str | None) -> None:
        self._report.waiting = reason
        if (reason and reason != self._told.waiting) or time.monotonic() - self._told_at >= self._pause:
            self._tell()

    def _tell(self) -> None:
        self._told, self._told_at = replace(self._report, total=self.total), time.monotonic()
        if self._listener is not None:
            self._listener(self._told)
        else:
            log.log(logging.WARNING if self._told.waiting else logging.INFO, "%s", self._told)
