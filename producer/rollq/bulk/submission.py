"""Putting a ledger's jobs into the queue, where a row's id is TAG:ID."""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import replace

from rollq.bulk import openai_batch
from rollq.bulk.intake import tagged_jobs
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.progress import Progress
from rollq.bulk.summary import Summary
from rollq.bulk.weights import STARTING_MODEL
from rollq_schemas.codec.jobs import EncodedJob, decode_job, encode_job
from rollq_schemas.errors import JobConflict, RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue import Queue
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.status import JobStatus

PAGE_ROWS = 128
_PAGE_BYTES = 16 * 1024 * 1024


class Submission(msgspec.Struct, frozen=True):
    """What the queue remembers of a tag, even after it has forgotten some of its jobs."""

    id: str
    """It is new whenever the tag had no job left."""
    weights: str
    rows: int
    files: list[str]
    """A digest of each input that was submitted under it."""


async def read_submission(queue: Queue, tag: str) -> Submission | None:
    """Jobs from Python or from an earlier release have none."""
    record = await queue.jobs.submission(tag)
    return msgspec.json.decode(record, type=Submission) if record else None


def tag_suffix(digest: str, weights: str, version: int) -> str:
    """The same file gets a new tag under other weights, and so new answers."""
    if weights == STARTING_MODEL:
        return digest[:12]
    return f"v{version}-{hashlib.sha256(f'{digest} {weights}'.encode()).hexdigest()[:12]}"


async def claim_tag(queue: Queue, tag: str, ledger: Ledger, digest: str, weights: str, version: int) -> None:
    """Record the rows that the tag is to have. Raises if other weights have already answered some of them."""
    earlier, has_jobs, overlaps = await read_submission(queue, tag), False, False
    with contextlib.closing(Ledger()) as others:
        async for job in tagged_jobs(queue, tag) if earlier else _first_jobs(queue, tag, ledger):
            has_jobs, then = True, earlier.weights if earlier else f"version {job.version}"
            is_outdated = earlier.weights != weights if earlier else job.version not in (None, version)
            if is_outdated and job.state in ("running", "done"):
                change = f"the tag {tag} was submitted under {then}, and {weights} would answer now"
                raise RollqError(f"the weights have changed: {change}; give a new --tag")
            if ledger.find(id := job.id.removeprefix(f"{tag}:")) is None:
                others.add(Entry(id), 0)
            else:
                overlaps = True
        given = ledger.count_unwritten()
        record = Submission(new_id(), weights, given + others.count_unwritten(), [digest])
    if earlier and has_jobs:
        # The queue may have forgotten some of the tag's rows, and those still count.
        added = 0 if overlaps or digest in earlier.files else given
        files = sorted({*earlier.files, digest})
        record = Submission(earlier.id, weights, max(record.rows, earlier.rows + added), files)
    await queue.jobs.note_submission(tag, msgspec.json.encode(record))


async def _first_jobs(queue: Queue, tag: str, ledger: Ledger) -> AsyncIterator[JobStatus]:
    """A tag without a record is nearly always new, which is not worth a scan of the whole queue."""
    for job in await queue.jobs.statuses(f"{tag}:{entry.id}" for entry in next_page(ledger.unwritten())):
        yield job


def next_page(entries: Iterator[Entry]) -> list[Entry]:
    page, size = list[Entry](), 0
    while len(page) < PAGE_ROWS and size < _PAGE_BYTES and (entry := next(entries, None)):
        page.append(entry)
        size += len(entry.payload)
    return page


def queued_job(entry: Entry, tag: str, priority: int) -> EncodedJob:
    return encode_job(replace(decode_job(entry.payload), id=f"{tag}:{entry.id}", tag=tag, priority=priority))


async def _reject(queue: Queue, id: str, problem: str, tag: str, priority: int) -> str:
    digest = openai_batch.refusal_digest(id, problem, tag=tag, priority=priority)
    return await queue.jobs.reject(openai_batch.refusal(id, problem, tag), digest)


async def submit_all(queue: Queue, ledger: Ledger, priority: int, summary: Summary, progress: Progress) -> Counter[str]:
    """Submit under the summary's tag, waiting for room as long as it takes. Counts the jobs that are new and known."""
    tag, entries, counts = summary.tag, ledger.unwritten(), Counter[str]()
    await queue.jobs.begin_submitting(tag)
    while page := next_page(entries):
        await queue.jobs.still_submitting(tag)
        tracker = Tracker(queue, retries_known=True, waits_for_memory=True)
        tracker.add(queued_job(entry, tag, priority) for entry in page if entry.problem is None)
        bad = {f"{tag}:{entry.id}": entry.problem for entry in page if entry.problem is not None}
        outcomes = await asyncio.gather(*(_reject(queue, id, problem, tag, priority) for id, problem in bad.items()))
        counts.update(outcomes)
        conflicts = [id for id, outcome in zip(bad, outcomes, strict=True) if outcome == "conflict"]
        while tracker.unsent:
            try:
                if not await tracker.send():
                    why = (await queue.control.snapshot()).status.obstacle or tracker.obstacle
                    progress.waiting(f"{why} (`rollq collect {tag}` can start now)")
                    await asyncio.sleep(0.25)
                    await queue.jobs.still_submitting(tag)
            except JobConflict as error:
                conflicts += error.ids
        for id in conflicts:
            summary.reject(f"id {id.partition(':')[2]}", f"the tag {tag} has another job under it; use a new --tag")
        counts.update(known=len(tracker.already_there), new=len(tracker) - len(tracker.already_there))
        progress.advance(len(page))
    await queue.jobs.end_submitting(tag)
    return counts
