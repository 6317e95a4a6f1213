"""What a command tells its user: progress while it runs, and a summary at its end."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

from msgspec import Struct, field
from msgspec.structs import replace

from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

# A bar should look alive, and a log should stay short.
_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_LOGS = 1.0, 15.0
_BAD_ROWS_SHOWN = 20


class ProgressReport(Struct, kw_only=True):
    """What `on_progress` gets."""

    stage: str
    """For `rollq.run`, it is `reading`, `resuming`, `rollouts` or `saving`."""
    done: int = 0
    total: int | None = None
    failed: int = 0
    tokens: int = 0
    waiting: str | None = None
    """Why nothing moves, if that is known."""
    pace: str = ""
    """The token rate and the time that is left, in words, as far as they are known."""

    def __str__(self) -> str:
        total = "" if self.total is None else f"/{self.total:,}"
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{self.stage} {self.done:,}{total}{failed}" + (f": {self.waiting}" if self.waiting else "")


Listener = Callable[[ProgressReport], object]


class Progress:
    """Tells a listener of each stage at its start, at its end and once a second. Without one, it logs now and then."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener, self._pause = listener, _SECONDS_BETWEEN_REPORTS if listener else _SECONDS_BETWEEN_LOGS
        self.report = self._told = ProgressReport(stage="")

    def begin(self, stage: str, total: int | None = None, done: int = 0) -> None:
        if self._listener and self.report.done != self._told.done:
            self._tell()
        self.report, self._done_before = ProgressReport(stage=stage, total=total, done=done), done
        self._began = self._told_at = self._moving_since = time.monotonic()
        if self._listener:
            self._tell()

    def advance(self, count: int = 1, tokens: int = 0, failed: int = 0) -> None:
        report = self.report
        report.done, report.tokens, report.failed = report.done + count, report.tokens + tokens, report.failed + failed
        self.waiting(None)

    def waiting(self, reason: str | None) -> None:
        self.report.waiting = reason
        if reason and self.report.done == self._done_before:
            # The time until a worker is up says nothing about the rate.
            self._moving_since = time.monotonic()
        if (reason and reason != self._told.waiting) or time.monotonic() - self._told_at >= self._pause:
            self._tell()

    def _tell(self) -> None:
        report, self._told_at = self.report, time.monotonic()
        seconds, fresh = max(self._told_at - self._moving_since, 1e-3), report.done - self._done_before
        pace = [f"{report.tokens / seconds:,.0f} tok/s"] if report.tokens else []
        if report.total is not None and fresh and not report.waiting:
            pace.append(f"{timedelta(seconds=round((report.total - report.done) * seconds / fresh))} left")
        elif not self._listener:
            pace.append(f"{timedelta(seconds=round(self._told_at - self._began))} so far")
        self._told = replace(report, pace=", ".join(pace))
        if self._listener:
            self._listener(self._told)
        else:
            log.log(logging.WARNING if report.waiting else logging.INFO, "%s", ", ".join([str(report), *pace]))


class Cause(Struct):
    """The jobs that share an error code, and the first of them."""

    count: int
    id: str
    message: str


class Summary(Struct):
    """How a command's jobs ended, for its closing lines and its exit status."""

    output: str = ""
    tag: str = ""
    endings: Counter[str] = field(default_factory=Counter)
    earlier: int = 0
    """Rows that were in the output before this command."""
    bad_rows: int = 0
    tokens: int = 0
    causes: dict[str, Cause] = {}
    is_partial: bool = False
    """Whether `submit` stopped before the end of its file."""
    missing: int = 0
    """Rows that were submitted, and are neither in the output nor in the queue."""

    @property
    def is_clean(self) -> bool:
        return not (self.bad_rows or self.causes or self.is_partial or self.missing)

    def reject(self, where: str, problem: str) -> None:
        self.bad_rows += 1
        if self.bad_rows <= _BAD_ROWS_SHOWN:
            log.warning("skipped %s: %s", where, problem)
        elif self.bad_rows == _BAD_ROWS_SHOWN + 1:
            log.warning("further bad rows are only counted")

    def count(self, id: str, status: str, error: Failure | None) -> None:
        self.endings[status] += 1
        if status != "done":
            error = error or Failure(status, "")
            self.causes.setdefault(error.code, Cause(0, id, error.message)).count += 1
