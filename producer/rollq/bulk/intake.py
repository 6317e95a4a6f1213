"""Filling a ledger: with the jobs of a file or a tag, and with the rows that an output already holds."""

import hashlib
import re
from pathlib import Path

import msgspec

from rollq.bulk import FileError, openai_batch
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.output import START_OVER, Output
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import read_records, source_name
from rollq.bulk.records import BadRecord, Record
from rollq.bulk.summary import Progress, Summary
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.limits import MAX_NAME_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.results import Ending, Failure

MAX_TAG_BYTES = 55
_MAX_ID_BYTES = MAX_NAME_BYTES - MAX_TAG_BYTES - 1


class _EarlierRow(msgspec.Struct):
    id: str
    status: Ending
    error: Failure | None
    model: str | None
    digest: str


def read_jobs(source: str, maker: JobMaker, ledger: Ledger, summary: Summary, progress: Progress) -> str:
    """Check every row before any runs. Returns a digest of the good ones."""
    whole, good = hashlib.sha256(), 0
    for position, record in enumerate(read_records(source, maker.prompt_field), 1):
        progress.advance()
        try:
            entry = _entry(record, position, maker)
            if len(entry.id.encode()) > _MAX_ID_BYTES:
                raise ValueError(f"the id is longer than {_MAX_ID_BYTES} bytes; shorten or hash it")
            if (first := ledger.add(entry, position, record.where)) is not None:
                raise ValueError(f"the id {entry.id!r} is already used by {first}; give each row its own")
        except ValueError as error:
            summary.reject(record.where, str(error))
        else:
            whole.update(entry.digest.encode())
            good += 1
    if not good:
        name = source_name(source)
        raise FileError(f"{name} has no usable row" if summary.bad_rows else f"{name} has no prompts in it")
    return whole.hexdigest()


def _entry(record: Record | BadRecord, position: int, maker: JobMaker) -> Entry:
    if isinstance(record, BadRecord):
        raise ValueError(record.problem)
    try:
        item = encode_job(maker.job(record, position))
    except ValueError as error:
        if (id := maker.request_id(record)) is None:
            raise
        return Entry(id, openai_batch.refusal_digest(id, str(error))[:16], problem=str(error))
    return Entry(item.job.id, item.digest[:16], item.payload)


def read_earlier(output: Output, ledger: Ledger, summary: Summary, progress: Progress) -> str | None:
    """Returns the model that made the earlier rows."""
    model = None
    for fields in output.earlier_rows():
        try:
            row = msgspec.convert(openai_batch.as_plain_row(fields), _EarlierRow)
        except msgspec.ValidationError:
            raise FileError(f"{output.name} has rows that rollq did not write; {START_OVER}") from None
        ledger.mark_written(row.id, row.digest)
        summary.count(row.id, row.status, row.error)
        summary.earlier += 1
        model = model or row.model
        progress.advance()
    return model


async def list_submitted(queue: Queue, tag: str, ledger: Ledger) -> bool:
    """Add the jobs that were submitted under `tag`. Returns whether there are any."""
    found, prefix = False, f"{tag}:"
    async for page in queue.jobs.scan():
        for job in await queue.jobs.statuses(id for id in page if id.startswith(prefix)):
            digest = hashlib.sha256(repr((job.settings, job.n, job.adapter)).encode()).hexdigest()[:16]
            # Workers take the oldest first. Waiting in another order could let unread results fill the budget.
            ledger.add(Entry(job.id.removeprefix(prefix), digest), job.submitted_at or 0)
            found = True
    return found


def make_tag(prompts: str, suffix: str) -> str:
    stem = "stdin" if prompts == "-" else Path(prompts).name.partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:24] or 'file'}-{suffix}"
