"""Filling a ledger: with a file's jobs, and with the rows that an output already holds."""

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
from rollq.cli.progress import Progress
from rollq.cli.summary import Summary
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.limits import MAX_NAME_BYTES
from rollq_schemas.results import Ending, Failure

MAX_TAG_BYTES = 55
_MAX_ID_BYTES = MAX_NAME_BYTES - MAX_TAG_BYTES - 1


class _EarlierRow(msgspec.Struct):
    id: str
    status: Ending
    error: Failure | None
    model: str | None
    digest: str


def read_jobs(source: str, maker: JobMaker, ledger: Ledger, summary: Summary) -> str:
    """Check every row before any runs. Returns a digest of the good ones."""
    whole, good = hashlib.sha256(), 0
    with Progress("reading") as progress:
        for position, record in enumerate(read_records(source, maker.prompt_field), 1):
            progress.advance()
            try:
                entry = _entry(record, position, maker)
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
        job, payload, digest, _ = encode_job(maker.job(record, position))
    except ValueError as error:
        if (id := maker.request_id(record)) is None:
            raise
        # Every custom_id gets its line, so this one becomes a job that fails with the reason.
        job, payload, digest, _ = encode_job(openai_batch.doomed_job(id, str(error)))
    if len(job.id.encode()) > _MAX_ID_BYTES:
        raise ValueError(f"the id is longer than {_MAX_ID_BYTES} bytes; shorten or hash it")
    return Entry(job.id, digest[:16], payload)


def read_earlier(output: Output, ledger: Ledger, summary: Summary) -> str | None:
    """Returns the model that made the earlier rows."""
    model = None
    with Progress("resuming") as progress:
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


def make_tag(prompts: str, suffix: str) -> str:
    stem = "stdin" if prompts == "-" else Path(prompts).name.partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:24] or 'file'}-{suffix}"
