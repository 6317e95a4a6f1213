"""A progress bar on a terminal, and now and then a line anywhere else."""

import contextlib
import time
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from rollq.bulk.progress import Report
from rollq.cli.terminal import duration, err, note, plain

_SECONDS_BETWEEN_LINES = 15.0


class Progress:
    def __init__(self, verb: str, total: int | None = None, done: int = 0) -> None:
        self.total = total
        self._verb = verb
        self._done = self._done_before = done
        self._tokens = self._failed = 0
        self._reason: str | None = None
        self._began = self._counting_since = self._said_at = time.monotonic()
        self._live = Live(console=err, transient=True, get_renderable=self._render, redirect_stdout=False)

    def __enter__(self) -> Self:
        if err.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def advance(self, count: int = 1, tokens: int = 0, failed: int = 0) -> None:
        self._done += count
        self._tokens += tokens
        self._failed += failed
        self._reason = None
        self._keep_alive()

    def waiting(self, reason: str | None) -> None:
        if reason and self._done == self._done_before:
            # The time until a worker is up says nothing about the rate.
            self._counting_since = time.monotonic()
        is_news, self._reason = reason and reason != self._reason, reason
        self._keep_alive(bool(is_news))

    def _keep_alive(self, is_news: bool = False) -> None:
        if (is_news or time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES) and not err.is_terminal:
            self._said_at = time.monotonic()
            note(f"{self._verb} {self._figures()}" + (f": {self._reason}" if self._reason else ""))

    def _figures(self) -> str:
        seconds, fresh = max(time.monotonic() - self._counting_since, 1e-3), self._done - self._done_before
        parts = []
        if self._done or self.total is not None:
            parts.append(f"{self._done:,}" + ("" if self.total is None else f"/{self.total:,}"))
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if self._tokens:
            parts.append(f"{self._tokens / seconds:,.0f} tok/s")
        if self.total is not None and fresh and not self._reason:
            parts.append(f"{duration((self.total - self._done) * seconds / fresh)} left")
        else:
            parts.append(f"{duration(time.monotonic() - self._began)} so far")
        return "  ".join(parts)

    def _render(self) -> RenderableType:
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(no_wrap=True)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        line.add_row(self._verb, ProgressBar(self.total, self._done), self._figures())
        return Group(line, plain(self._reason, "yellow")) if self._reason else line


class Stages(contextlib.ExitStack):
    """Shows the reports of `rollq.run`, with a bar for each stage."""

    _last = Report(stage="")

    def show(self, report: Report) -> None:
        last, self._last = self._last, report
        if report.stage != last.stage:
            self.close()
            self._bar = self.enter_context(Progress(report.stage, report.total, report.done))
            return
        if report.done > last.done:
            self._bar.advance(report.done - last.done, report.tokens - last.tokens, report.failed - last.failed)
        self._bar.waiting(report.waiting)
