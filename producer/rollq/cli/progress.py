"""Progress as a bar on a terminal. Anywhere else, `Progress` logs a line now and then."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from rollq.bulk import progress
from rollq.cli.command import duration, err, plain


@contextlib.contextmanager
def progress_listener() -> Iterator[progress.Listener | None]:
    if not err.is_terminal:
        yield None
        return
    # The bar is drawn on a timer, so that its clock runs even through a stage that reports nothing.
    latest, began = deque([progress.ProgressReport(stage="")], maxlen=1), time.monotonic()
    with Live(console=err, transient=True, redirect_stdout=False, get_renderable=lambda: _render(latest[0], began)):
        yield latest.append


@contextlib.contextmanager
def show_progress(stage: str) -> Iterator[progress.Progress]:
    """For a command that has only one stage."""
    with progress_listener() as listener:
        shown = progress.Progress(listener)
        shown.begin(stage)
        yield shown


def _render(report: progress.ProgressReport, began: float) -> RenderableType:
    line = Table.grid(Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
    figures = str(replace(report, waiting=None)) if report.done or report.total else report.stage
    elapsed = f"{duration(time.monotonic() - began)} so far"
    line.add_row(figures, ProgressBar(report.total, report.done), report.pace or elapsed)
    return Group(line, plain(report.waiting, "yellow")) if report.waiting else line
