"""The steps that `run`, `submit` and `collect` share.

A command fills a manifest with one entry for each row, from its input or from the jobs of a tag. Resuming marks the
entries that the output already has. Fetching gets the others' results, with only a window of jobs in the queue at a
time. A result is written before it is marked as read, so a crash at any point loses no row.
"""

import contextlib
import hashlib
import logging
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rollq.bulk import START_OVER, FileError, rows
from rollq.bulk.output import Origin, Output
from rollq.bulk.progress import Listener, Progress, Summary
from rollq.bulk.prompts import make_job, request_id
from rollq.bulk.reading import locations_of, read_records
from rollq.bulk.records import BadRecord, ReadOptions, Record
from rollq.bulk.sources import file_name
from rollq.bulk.weights import Weights, is_by_name, is_outdated, weights_of
from rollq.client.batch import Batch
from rollq_schemas.codec.envelope import encode
from rollq_schemas.codec.jobs import EncodedJob, decode_job, encode_job
from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import JobConflict, QueueFull, RollqError, UnknownJob
from rollq_schemas.jobs import Job
from rollq_schemas.limits import MAX_NAME_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure, Result
from rollq_schemas.text import counted, listing, redact

log = logging.getLogger("rollq")

# A job's id is TAG:ID, and this leaves 200 bytes for the row's id.
MAX_TAG_BYTES = 55
_MAX_ID_BYTES = MAX_NAME_BYTES - MAX_TAG_BYTES - 1
# Entries go to the queue a page at a time, which saves round trips and holds little in memory.
_PAGE_ROWS, _PAGE_BYTES = 128, 16 * 1024 * 1024
# The window holds several jobs for each slot, so that no worker runs dry while results are being written.
_MIN_WINDOW, _JOBS_PER_SLOT = 1024, 3
# Rows with large columns, such as a task's tests, make the window narrower, so that memory stays bounded.
_WINDOW_BYTES = 256 * 1024 * 1024
# The fleet's status is read as often as progress is reported.
_LOOK_SECONDS = 1.0
_LOST = Failure("lost", "Redis no longer holds its result: it was purged, read before and dropped, or lost")


class Entry(NamedTuple):
    id: str
    digest: str = ""
    payload: bytes = b""
    problem: str | None = None
    """Why a line of a Batch file cannot become a job. It still gets a line in the output."""
    job: str | None = None
    """The id in the queue, for a job that is there already."""


class Manifest:
    """A command's entries and which of them are written. It is on disk, so that memory does not grow with a file."""

    def __init__(self) -> None:
        # SQLite unlinks a nameless database at once, so not even SIGKILL leaves it behind.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE jobs (
                id TEXT UNIQUE, source TEXT, rank REAL, digest TEXT, payload BLOB, problem TEXT, job TEXT
            );
            CREATE INDEX by_rank ON jobs (rank);
            CREATE TABLE written (id TEXT PRIMARY KEY) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add(self, entry: Entry, rank: float, source: str = "") -> str | None:
        """If the id is taken, adds nothing and returns the `source` of the entry that has it, such as "line 7"."""
        values = (entry.id, source, rank, *entry[1:])
        if self._db.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", values).rowcount:
            return None
        return str(self._db.execute("SELECT source FROM jobs WHERE id = ?", (entry.id,)).fetchone()[0])

    def find(self, id: str) -> Entry | None:
        """The entry without its payload."""
        row = self._db.execute("SELECT digest, job FROM jobs WHERE id = ?", (id,)).fetchone()
        return None if row is None else Entry(id, row[0], job=row[1])

    def mark_written(self, id: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO written VALUES (?)", (id,))

    def is_written(self, id: str) -> bool:
        return self._db.execute("SELECT 1 FROM written WHERE id = ?", (id,)).fetchone() is not None

    def count_unwritten(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM jobs WHERE id NOT IN (SELECT id FROM written)").fetchone()[0])

    def unwritten(self) -> Iterator[Entry]:
        """The entries that have no row yet, in order of rank."""
        query = "SELECT id, digest, payload, problem, job FROM jobs WHERE id NOT IN (SELECT id FROM written)"
        return (Entry(*row) for row in self._db.execute(f"{query} ORDER BY rank, rowid"))


def next_page(entries: Iterator[Entry]) -> list[Entry]:
    page, size = list[Entry](), 0
    while len(page) < _PAGE_ROWS and size < _PAGE_BYTES and (entry := next(entries, None)):
        page.append(entry)
        size += len(entry.payload)
    return page


class Pipeline:
    """The state of one command. Close it at the end."""

    def __init__(self, output: Output, listener: Listener | None) -> None:
        self.output, self.progress, self.summary = output, Progress(listener), Summary(output.name)
        self.manifest = Manifest()
        self.has_requests = False
        self.earlier_weights: set[Weights] = set()
        self.failed: list[str] = []
        """The ids of the output's rows that deserve another try, or of their jobs if those are in the queue."""
        self.changed, self.first_changed = 0, ""
        """How many of the output's rows have a job that is now another or gone, and the id of the first."""
        self._model: str | None = None
        self._under_way: dict[str, Entry] = {}
        self._bytes = 0

    def close(self) -> None:
        self.output.close()
        self.manifest.close()

    def read(self, prompts: Any, template: Job, options: ReadOptions) -> None:
        """Check every row before any runs. Afterwards, `digest` identifies the good ones."""
        self.progress.begin("reading")
        self.template, self._locations = template, locations_of(prompts)
        # The priority is no part of a row's digest, so that a run can go on at another.
        template, whole = replace(template, priority=0), hashlib.sha256()
        for position, record in enumerate(read_records(prompts, options, self.output.target), 1):
            self.progress.advance()
            try:
                entry = self._entry(record, position, template, options)
                if len(entry.id.encode()) > _MAX_ID_BYTES:
                    raise ValueError(f"the id is longer than {_MAX_ID_BYTES} bytes; shorten or hash it")
                if (first := self.manifest.add(entry, position, record.where)) is not None:
                    raise ValueError(f"the id {entry.id!r} is already used by {first}; give each row its own")
                whole.update(entry.digest.encode())
            except ValueError as error:
                self.summary.reject(record.where, str(error))
        if self.progress.report.done == self.summary.bad_rows:
            names = listing(("standard input" if one == "-" else redact(one) for one in self._locations), 3)
            lack = "no usable row" if self.summary.bad_rows else "no prompts in it"
            raise FileError(f"{names or 'the input'} has {lack}")
        if self.has_requests and self.output.is_parquet:
            raise FileError(rows.BATCH_NEEDS_JSON)
        self.digest = whole.hexdigest()

    def make_tag(self, suffix: str) -> str:
        """A tag that begins with the name of the first input."""
        first = next(iter(self._locations), "rows")
        stem = "stdin" if first == "-" else file_name(first).name.partition(".")[0]
        return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:24] or 'file'}-{suffix}"

    def _entry(self, record: Record | BadRecord, position: int, template: Job, options: ReadOptions) -> Entry:
        if isinstance(record, BadRecord):
            raise ValueError(record.problem)
        id = request_id(record, options)
        self.has_requests |= id is not None
        try:
            item = encode_job(make_job(record, position, template, options))
        except FileError as error:
            raise FileError(f"{record.where}: {error}") from None
        except RecursionError:
            raise ValueError("it nests too deeply; flatten it") from None
        except ValueError as error:
            if id is None:
                raise ValueError(_unstorable_column(record) or str(error)) from None
            return Entry(id, rows.refusal_digest(id, str(error))[:16], problem=str(error))
        return Entry(item.job.id, item.digest[:16], item.payload)

    def queued_job(self, entry: Entry) -> EncodedJob:
        tag, priority = self.summary.tag, self.template.priority
        return encode_job(replace(decode_job(entry.payload), id=f"{tag}:{entry.id}", tag=tag, priority=priority))

    def resume(self, origin: Origin, overwrite: bool, *, is_whole: bool) -> Origin:
        """Sort the output's rows, and return its origin. A manifest that `is_whole` has every row that should exist."""
        begun = self.output.open(origin, overwrite)
        self.summary.tag = begun.tag
        self.progress.begin("resuming")
        for fields in self.output.earlier_rows():
            try:
                row = rows.WrittenRow.of(fields)
            except msgspec.ValidationError:
                raise FileError(f"{self.output.name} has rows that rollq did not write; {START_OVER}") from None
            self.progress.advance()
            entry = self.manifest.find(row.id)
            # No error code shows that the row alone is at fault, because a fleet's flags can make a job invalid too.
            if row.status != "done" and entry:
                self.failed.append(entry.job or row.id)
            elif is_whole if entry is None else entry.digest != row.digest:
                self.changed, self.first_changed = self.changed + 1, self.first_changed or row.id
            else:
                self.manifest.mark_written(row.id)
                self.summary.count(row.id, row.status, row.error)
                self.summary.earlier += 1
                self._model = self._model or row.model
                if row.status == "done" and (weights := row.made_by()):
                    self.earlier_weights.add(weights)
        self.progress.begin("rollouts", self.summary.earlier + self.manifest.count_unwritten(), self.summary.earlier)
        return begun

    def begin_output(self, origin: Origin) -> None:
        """Drop the rows that are to be made again. Until this call, a refusal leaves the output as it was."""

        def is_kept(row: rows.Row) -> bool:
            return self.manifest.is_written(rows.WrittenRow.of(row).id)

        self.output.begin(origin, is_kept if self.failed or self.changed else None)

    @contextlib.contextmanager
    def resumable(self, leaves_jobs: bool) -> Iterator[None]:
        """Finish the output after the block, or say how to go on if a signal stops it."""
        try:
            yield
        except Exception:
            raise
        except BaseException:
            done = counted(self.summary.endings.total(), "result")
            log.warning("stopped after %s; the same command goes on with %s", done, self.output.name)
            if leaves_jobs:
                log.warning("%s", self.how_to_cancel)
            raise
        self.progress.begin("saving")
        self.output.finish()

    @property
    def how_to_cancel(self) -> str:
        return f"the jobs that are in the queue go on, and `rollq cancel --tag {self.summary.tag}` ends them"

    async def fetch(
        self,
        queue: Queue,
        control: ControlRecord,
        check: Callable[[], None] = lambda: None,
        *,
        is_strict: bool = False,
        purge: bool = False,
    ) -> None:
        """Write a row for each unwritten entry. Entries that hold a job are submitted, and the others are queued.

        What an interrupted run has left in the queue counts only if the weights of `control` made it. A run that
        `is_strict` takes no row from any other weights. `check` is called at least once a second, after the results
        in hand are written. `purge` forgets each written job.
        """
        entries, window = self.manifest.unwritten(), _MIN_WINDOW
        looked_at = moved_at = time.monotonic()
        async with Batch(queue) as batch:
            while self._fill(batch, entries, window):
                try:
                    with contextlib.suppress(QueueFull):
                        # An interrupted run may have left jobs that were cancelled since, and those must run again.
                        await batch.send(retry=True)
                    results = await batch.next(None)
                except (JobConflict, UnknownJob) as error:
                    await self._replace(batch, error.ids)
                    continue
                left_over = [result for result in results if result.id in batch.known]
                # The folder of an adapter by name may have been written again since.
                useless = [
                    result.id
                    for result in left_over
                    if _is_lost(result) or is_outdated(result, control) or is_by_name(result.adapter, control)
                ]
                await self._replace(batch, useless)
                if results := [result for result in results if result.id not in useless]:
                    if is_strict and (later := next((one for one in results if is_outdated(one, control)), None)):
                        problem = f"the queue has moved on to {weights_of(later)}, which --model does not name"
                        remedy = f"end these jobs with `rollq cancel --tag {self.summary.tag}`"
                        raise RollqError(f"{problem}; {remedy}, and run the same command with another --queue")
                    self._write(results)
                    await (queue.jobs.purge if purge else batch.mark_read)([result.id for result in results])
                    moved_at = time.monotonic()
                check()
                if time.monotonic() - looked_at >= _LOOK_SECONDS:
                    looked_at, status = time.monotonic(), (await queue.control.snapshot()).status
                    window = max(_MIN_WINDOW, _JOBS_PER_SLOT * sum(worker.slots for worker in status.workers))
                    if looked_at - moved_at >= _LOOK_SECONDS:
                        # Sweeping is the workers' task, but deadlines must pass when no worker is alive too.
                        await queue.jobs.sweep()
                        self.progress.waiting(status.obstacle or batch.blocked_reason)

    def _fill(self, batch: Batch, entries: Iterator[Entry], window: int) -> bool:
        """Add pages of entries to the batch while the window has room. Returns whether any job is under way."""
        tag = self.summary.tag
        while (
            len(batch.pending) + _PAGE_ROWS <= window and self._bytes < _WINDOW_BYTES and (page := next_page(entries))
        ):
            for entry in page:
                self._under_way[id := entry.job or f"{tag}:{entry.id}"] = entry
                self._bytes += len(entry.payload)
                if entry.problem is not None:
                    self._write([rows.refused_request(id, entry.problem, tag)])
                elif entry.payload:
                    batch.add([self.queued_job(entry)])
                else:
                    batch.attach([id])
        return bool(batch.pending)

    async def _replace(self, batch: Batch, ids: list[str]) -> None:
        """Run these jobs again, since the queue has no usable result of them. Without its job, a row is lost."""
        for id in ids:
            if not self._under_way[id].payload:
                self._count(self._under_way.pop(id), "lost", _LOST, tokens=0)
        await batch.run_again([self.queued_job(self._under_way[id]) for id in ids if id in self._under_way])

    def _write(self, results: list[Result]) -> None:
        for result in results:
            self._model = self._model or result.model
            if result.model not in (None, self._model):
                raise FileError(f"{self.output.name} is from {self._model}, not {result.model}; {START_OVER}")
        pairs = [(rows.explained(result), self._under_way.pop(result.id)) for result in results]
        self.output.write([rows.as_row(result, entry.id, entry.digest) for result, entry in pairs])
        for result, entry in pairs:
            self._count(entry, result.status, result.error, sum(rollout.token_count for rollout in result.rollouts))

    def _count(self, entry: Entry, status: str, error: Failure | None, tokens: int) -> None:
        self._bytes -= len(entry.payload)
        self.summary.count(entry.id, status, error)
        self.summary.tokens += tokens
        self.progress.advance(1, tokens, status != "done")
        # Only `collect` goes through the manifest more than once, and its entries hold no jobs.
        if not entry.payload:
            self.manifest.mark_written(entry.id)


def _is_lost(result: Result) -> bool:
    return result.error is not None and result.error.code in ("lost_result", "corrupt_result")


def _unstorable_column(record: Record) -> str | None:
    for name, value in record.fields.items():
        try:
            encode(value)
        except (TypeError, OverflowError) as error:
            return f"its column {name!r} cannot be kept ({error}); drop that column or turn it into text"
        except (ValueError, RecursionError):
            continue
    return None
