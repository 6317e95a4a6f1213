"""Filling a ledger with the jobs of a file or a tag."""

import hashlib
import re
from collections.abc import AsyncIterator

from msgspec.structs import replace

from rollq.bulk import FileError, openai_batch
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.progress import Progress
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import Input
from rollq.bulk.records import BadRecord, Record
from rollq.bulk.sources import file_name
from rollq.bulk.summary import Summary
from rollq_schemas.codec.envelope import encode
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.limits import MAX_NAME_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.status import JobStatus

MAX_TAG_BYTES = 55
_MAX_ID_BYTES = MAX_NAME_BYTES - MAX_TAG_BYTES - 1


def job_template(
    sampling: Sampling | None, n: int, experts: bool | None, adapter: str | None, prompt_text: bool, priority: int
) -> Job:
    """The options are checked here, so that a bad one is one error and not one for each row."""
    job = Job(id="-", prompt="-", n=n, experts=experts, adapter=adapter, prompt_text=prompt_text, priority=priority)
    try:
        # The priority is no part of a row's digest, so that a run can go on at another.
        return replace(encode_job(replace(job, sampling=sampling or Sampling())).job, priority=0)
    except InvalidJob as error:
        problem = str(error).removeprefix("job '-': ").replace("$.", "")
        raise InvalidJob(f"a setting is not valid: {problem}") from None


def read_jobs(source: Input, maker: JobMaker, ledger: Ledger, summary: Summary, progress: Progress) -> str:
    """Check every row before any runs. Returns a digest of the good ones."""
    whole, good = hashlib.sha256(), 0
    for position, record in enumerate(source.records, 1):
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
        raise FileError(f"{source.name} has {'no usable row' if summary.bad_rows else 'no prompts in it'}")
    return whole.hexdigest()


def _entry(record: Record | BadRecord, position: int, maker: JobMaker) -> Entry:
    if isinstance(record, BadRecord):
        raise ValueError(record.problem)
    try:
        item = encode_job(maker.job(record, position))
    except FileError as error:
        raise FileError(f"{record.where}: {error}") from None
    except RecursionError:
        raise ValueError("it nests too deeply; flatten it") from None
    except ValueError as error:
        if (id := maker.request_id(record)) is None:
            raise ValueError(_unstorable_column(record) or str(error)) from None
        return Entry(id, openai_batch.refusal_digest(id, str(error))[:16], problem=str(error))
    return Entry(item.job.id, item.digest[:16], item.payload)


def _unstorable_column(record: Record) -> str | None:
    for name, value in record.fields.items():
        try:
            encode(value)
        except (TypeError, OverflowError) as error:
            return f"its column {name!r} cannot be kept ({error}); drop that column or turn it into text"
        except (ValueError, RecursionError):
            continue
    return None


async def tagged_jobs(queue: Queue, tag: str) -> AsyncIterator[JobStatus]:
    """The jobs of `rollq submit`, whose ids are TAG:ID, and all others with the tag. One may come twice."""
    async for page in queue.jobs.scan():
        for job in await queue.jobs.statuses(page):
            if job.tag == tag or job.id.startswith(f"{tag}:"):
                yield job


async def list_submitted(queue: Queue, tag: str, ledger: Ledger) -> bool:
    """Add the tag's jobs. Returns whether any exist."""
    found, prefix = False, f"{tag}:"
    async for job in tagged_jobs(queue, tag):
        digest = hashlib.sha256(repr((job.settings, job.n, job.adapter)).encode()).hexdigest()[:16]
        # Workers take the oldest first. Waiting in another order could let unread results fill the budget.
        entry = Entry(job.id.removeprefix(prefix), digest, job=job.id)
        if (other := ledger.add(entry, job.submitted_at or 0, job.id)) not in (None, job.id):
            raise FileError(f"the jobs {other!r} and {job.id!r} would share an id in the output; purge one")
        found = True
    return found


def make_tag(source: Input, suffix: str) -> str:
    stem = "stdin" if source.location == "-" else file_name(source.location).name.partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:24] or 'file'}-{suffix}"
