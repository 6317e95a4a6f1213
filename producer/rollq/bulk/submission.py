"""Putting a ledger's jobs into the queue, where a row's id is TAG:ID."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from rollq.bulk import openai_batch
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.progress import Progress
from rollq.bulk.summary import Summary
from rollq_schemas.codec.jobs import EncodedJob, decode_job, encode_job
from rollq_schemas.errors import JobConflict
from rollq_schemas.queue import Queue
from rollq_schemas.queue.tracker import Tracker

PAGE_ROWS = 128
_PAGE_BYTES = 16 * 1024 * 1024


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
        tracker = Tracker(queue, waits_for_memory=True)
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
