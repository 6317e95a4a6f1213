"""`status` and `top`."""

import asyncio
import time
from collections import deque
from typing import Annotated

from msgspec.structs import asdict
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text
from typer import Option

from rollq.cli.connecting import Address, Json
from rollq.cli.terminal import duration, out, plain, print_json, table
from rollq_schemas.queue import Queue
from rollq_schemas.results import ENDINGS
from rollq_schemas.status import CacheStatus, PublicationStatus, QueueStatus, WorkerStatus

_PACE_SECONDS = 60.0
_SILENCE_SECONDS = 3.0
_TAGS_SHOWN = _UPDATES_SHOWN = 5
_FATE_STYLES = {"in_force": "green", "pending": "yellow", "refused": "red"}
_STATE_STYLES = {"serving": "green", "needs_weights": "red", "halted": "red", "restarting": "red"}


class Overview:
    """Looks at a queue. Over several looks, the time left follows the recent pace."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._ended: deque[tuple[float, int]] = deque()

    async def look(self) -> tuple[QueueStatus, float | None]:
        """The status, and an estimate of the seconds until the queue is empty."""
        seen = await self._queue.control.snapshot(tags=True)
        status, now = seen.status, time.monotonic()
        left = status.queued + status.running
        ended = seen.last_job - left
        if not left or status.obstacle:
            self._ended.clear()
            return status, None
        self._ended.append((now, ended))
        while now - self._ended[0][0] > _PACE_SECONDS:
            self._ended.popleft()
        then, ended_then = self._ended[0]
        if now - then >= _PACE_SECONDS / 6 and ended > ended_then:
            return status, left * (now - then) / (ended - ended_then)
        if ended > 0 and status.tokens and _speed(status) >= 1:
            return status, left * status.tokens / ended / _speed(status)
        return status, None


def status(at: Address, as_json: Json = False) -> None:
    """Show the backlog and the workers."""
    _print(*at.on_queue(lambda queue: Overview(queue).look(), only_looks=True), as_json)


def top(
    interval: Annotated[float, Option(min=0.1, metavar="SECONDS", help="Between looks.")] = 1.0,
    *,
    at: Address,
    as_json: Json = False,
) -> None:
    """Watch the backlog and the workers, live."""

    async def stream(queue: Queue) -> None:
        overview = Overview(queue)
        while True:
            _print(*await overview.look(), as_json)
            await asyncio.sleep(interval)

    async def watch(queue: Queue) -> None:
        overview = Overview(queue)
        with Live(console=out, screen=True, auto_refresh=False) as live:
            while True:
                try:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        view = render(*await overview.look())
                except TimeoutError:
                    view = plain(f"Redis at {queue.address} does not answer; still trying", "red")
                live.update(Group(view, Text("\nCtrl-C quits", "dim")), refresh=True)
                await asyncio.sleep(interval)

    at.on_queue(watch if out.is_terminal and not as_json else stream, float("inf"), only_looks=True)


def _print(status: QueueStatus, seconds_left: float | None, as_json: bool) -> None:
    if as_json:
        derived = {"tokens_per_second": _speed(status), "seconds_left": seconds_left}
        remarks = {"obstacle": status.obstacle, "why_full": status.why_full, "refusal": status.refusal}
        print_json(asdict(status) | remarks | derived)
    else:
        out.print(render(status, seconds_left))


def render(status: QueueStatus, seconds_left: float | None) -> RenderableType:
    serves = f"  {status.model}  version {status.version}" if status.model else ""
    endings = [f"{count:,} {name}" for name in ENDINGS if (count := getattr(status, name)) or name == "done"]
    pace = [f"{_speed(status):,.0f} tokens/s"]
    if seconds_left is not None:
        pace.append(f"about {duration(seconds_left)} left")
    if status.unread_bytes:
        pace.append(f"{decimal(status.unread_bytes)} of results unread")
    parts: list[RenderableType] = [
        Text.assemble(plain(f"queue {status.queue}", "bold"), plain(serves)),
        plain("  ".join([f"{status.queued:,} queued", f"{status.running:,} running", *endings])),
        plain("  ".join(pace)),
    ]
    if status.adapters:
        paused = status.paused_adapters
        adapters = (f"{name} v{v}{' (paused)' if name in paused else ''}" for name, v in status.adapters.items())
        parts.append(plain(f"adapters: {', '.join(adapters)}"))
    if status.obstacle:
        parts.append(plain(status.obstacle, "bold yellow"))
    elif not (status.queued or status.running):
        parts.append(plain("idle: there are no jobs to run", "dim"))
    if status.why_full:
        parts.append(plain(status.why_full, "bold yellow"))
    if status.refusal and status.refusal not in (status.obstacle or ""):
        parts.append(plain(status.refusal, "bold red"))
    if status.workers:
        headers = ("WORKER", "STATE", "VERSION", "SLOTS", "KV", "HELD", "REDONE", "TOKENS/S", "PARALLEL")
        parts += ["", table(headers, map(_worker_row, status.workers), numbers=headers[2:8])]
        parts += (plain(f"{worker.id}: {worker.detail}", "yellow") for worker in status.workers if worker.detail)
        if waiting := sum(worker.cache.waiting for worker in status.workers if worker.cache):
            parts.append(plain(f"the KV cache is full or reserved, so {waiting:,} of the running jobs wait", "dim"))
    if updates := [entry for entry in status.publications if entry.kind != "start"][:_UPDATES_SHOWN]:
        columns = ("UPDATE", "FATE", "SENT AS", "WORKERS", "MOVED", "FETCH", "WAIT", "LOAD")
        parts += ["", table(columns, map(_update_row, updates), numbers=columns[3:])]
    if status.tags:
        largest = sorted(status.tags.items(), key=lambda item: -item[1].queued - item[1].running)[:_TAGS_SHOWN]
        rows = [(tag, f"{counts.queued:,}", f"{counts.running:,}") for tag, counts in largest]
        if len(status.tags) > _TAGS_SHOWN:
            rows.append((f"and {len(status.tags) - _TAGS_SHOWN:,} more", "", ""))
        parts += ["", table(("TAG", "QUEUED", "RUNNING"), rows, numbers=("QUEUED", "RUNNING"))]
    return Group(*parts)


def _speed(status: QueueStatus) -> float:
    # A worker's rate is smoothed, and takes some seconds to fall once it has stopped.
    return sum(map(_worker_speed, status.workers))


def _worker_speed(worker: WorkerStatus) -> float:
    return worker.tokens_per_second if worker.jobs and not worker.frozen else 0.0


def _update_row(entry: PublicationStatus) -> tuple[object, ...]:
    seconds = (entry.fetch_seconds, entry.wait_seconds, entry.load_seconds)
    costs = (decimal(entry.bytes), *(f"{part:.2f} s" for part in seconds))
    return (
        f"{entry.adapter} v{entry.version}" if entry.adapter else f"v{entry.version}",
        plain(entry.fate.replace("_", " "), _FATE_STYLES.get(entry.fate, "dim")),
        entry.kind,
        entry.workers,
        *(cost if entry.workers else None for cost in costs),
    )


def _worker_row(worker: WorkerStatus) -> tuple[object, ...]:
    cache = worker.cache or CacheStatus()
    return (
        worker.id,
        plain(worker.state, _STATE_STYLES.get(worker.state, "yellow")),
        worker.version,
        f"{worker.running}/{worker.slots}",
        None if worker.kv_usage is None else f"{worker.kv_usage:.0%}",
        f"{cache.held / cache.capacity:.0%}" if cache.capacity else None,
        f"{cache.recomputed_tokens / cache.prefill_tokens:.0%}" if cache.prefill_tokens else None,
        f"{_worker_speed(worker):,.0f}",
        " ".join(f"{kind}={size}" for kind, size in worker.parallel.items() if size > 1) or None,
    )
