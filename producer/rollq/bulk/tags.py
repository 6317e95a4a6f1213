"""`submit` and `collect`: the two halves of a run, joined by the tag that its jobs have in the queue.

A row's job has the id TAG:ID. A tag stands for one set of weights, and the queue remembers how many rows it has.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator

import msgspec

from rollq.bulk import START_OVER, FileError, rows
from rollq.bulk.output import Origin
from rollq.bulk.pipeline import Entry, Manifest, Pipeline, next_page
from rollq.bulk.weights import Weights, find_change, name_weights, updated_weights
from rollq.client.batch import Batch
from rollq_schemas.errors import JobConflict, QueueFull, RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue import Queue
from rollq_schemas.status import JobStatus

log = logging.getLogger("rollq")


class Submission(msgspec.Struct, frozen=True):
    """What the queue remembers of a tag, even after it has forgotten some of its jobs."""

    id: str
    """It is new whenever the tag had no job left."""
    rows: int
    files: list[str]
    """A digest of each input that was submitted under it."""
    weights: str
    """The name of the weights that answer the tag, for messages."""
    updated_weights: list[Weights] | None = None
    """Those weights, unless they are the starting model's. Where it is None, the jobs' versions count."""


async def submit(pipeline: Pipeline, queue: Queue, tag: str | None) -> Counter[str]:
    """Submit what the pipeline has read, waiting for room as long as it takes. Counts the new and the known jobs."""
    pipeline.progress.begin("submitting", pipeline.manifest.count_unwritten())
    control = await queue.control.read()
    # A request may name any adapter as its model.
    weights = updated_weights(control, control.adapters if pipeline.has_requests else [pipeline.template.adapter or ""])
    pipeline.summary.tag = tag = tag or pipeline.make_tag(tag_suffix(pipeline.digest, weights))
    await _claim_tag(queue, tag, pipeline.manifest, pipeline.digest, weights)
    entries, counts = pipeline.manifest.unwritten(), Counter[str]()
    await queue.jobs.begin_submitting(tag)
    while page := next_page(entries):
        counts += await _submit_page(pipeline, queue, page)
        pipeline.progress.advance(len(page))
    await queue.jobs.end_submitting(tag)
    return counts


def tag_suffix(digest: str, weights: list[Weights]) -> str:
    """The same file gets a new tag under other weights, and so new answers."""
    with_weights = hashlib.sha256(f"{digest} {name_weights(weights)}".encode()).hexdigest()
    return f"v{weights[0].version}-{with_weights[:12]}" if weights else digest[:12]


async def _submit_page(pipeline: Pipeline, queue: Queue, page: list[Entry]) -> Counter[str]:
    async def reject(id: str, problem: str) -> str:
        digest = rows.refusal_digest(id, problem, tag=tag, priority=pipeline.template.priority)
        return await queue.jobs.reject(rows.refused_request(id, problem, tag), digest)

    tag = pipeline.summary.tag
    bad = {f"{tag}:{entry.id}": entry.problem for entry in page if entry.problem is not None}
    outcomes = await asyncio.gather(*map(reject, bad, bad.values()))
    conflicts = [id for id, outcome in zip(bad, outcomes, strict=True) if outcome == "conflict"]
    batch = Batch(queue, [pipeline.queued_job(entry) for entry in page if entry.problem is None])
    while True:
        await queue.jobs.still_submitting(tag)
        try:
            with contextlib.suppress(QueueFull):
                await batch.send(retry=True)
        except JobConflict as error:
            conflicts += error.ids
        if not batch.unsent:
            break
        why = (await queue.control.snapshot()).status.obstacle or batch.blocked_reason
        pipeline.progress.waiting(f"{why} (`rollq collect {tag}` can start now)")
        await asyncio.sleep(0.25)
    for id in conflicts:
        pipeline.summary.reject(
            f"id {id.partition(':')[2]}", f"the tag {tag} has another job under it; use a new --tag"
        )
    return Counter(outcomes) + Counter(known=len(batch.known), new=len(batch.pending) - len(batch.known))


async def _claim_tag(queue: Queue, tag: str, manifest: Manifest, digest: str, weights: list[Weights]) -> None:
    """Record the rows that the tag is to have. Raises if other weights have already answered some of them."""
    earlier, has_jobs, overlaps = await _read_submission(queue, tag), False, False
    # A tag without a record is nearly always new, which is not worth a scan of the whole queue.
    among = None if earlier else [f"{tag}:{entry.id}" for entry in next_page(manifest.unwritten())]
    version, name = weights[0].version if weights else 0, name_weights(weights)
    recorded = earlier.updated_weights if earlier else None
    with contextlib.closing(Manifest()) as others:
        async for job in _tagged_jobs(queue, tag, among):
            has_jobs = True
            is_outdated = job.version not in (None, version) if recorded is None else recorded != weights
            if is_outdated and job.state in ("running", "done"):
                then = earlier.weights if earlier else f"version {job.version}"
                change = f"the tag {tag} was submitted under {then}, and {name} would answer now"
                raise RollqError(f"the weights have changed: {change}; give a new --tag")
            if manifest.find(id := job.id.removeprefix(f"{tag}:")) is None:
                others.add(Entry(id), 0)
            else:
                overlaps = True
        given = manifest.count_unwritten()
        record = Submission(new_id(), given + others.count_unwritten(), [digest], name, weights)
    if earlier and has_jobs:
        # The queue may have forgotten some of the tag's rows, and those still count.
        count = max(record.rows, earlier.rows + (0 if overlaps or digest in earlier.files else given))
        record = Submission(earlier.id, count, sorted({*earlier.files, digest}), name, weights)
    await queue.jobs.note_submission(tag, msgspec.json.encode(record))


async def collect(pipeline: Pipeline, queue: Queue, tag: str, overwrite: bool) -> None:
    """Write the results of the tag's jobs, and of those that a running `submit` still adds."""
    summary, name = pipeline.summary, pipeline.output.name
    pipeline.progress.begin("listing")
    submitter = await _list_jobs(queue, tag, pipeline.manifest)
    if not pipeline.manifest.count_unwritten() and submitter != "working":
        raise RollqError(f"the queue {queue.name!r} has no jobs that were submitted as {tag!r}; see `rollq jobs`")
    submitted = await _read_submission(queue, tag)
    source = {"submission": submitted.id, "weights": submitted.weights} if submitted else {}
    origin = Origin(tag, {"tag": tag, "queue": queue.name}, source)
    begun = pipeline.resume(origin, overwrite, is_whole=False)
    if submitted and summary.earlier and begun.reading.get("submission", submitted.id) != submitted.id:
        change = f"from {begun.reading['weights']}, and the tag has since been submitted anew under {submitted.weights}"
        raise FileError(f"{name} has rows {change}; {START_OVER}")
    if pipeline.changed:
        raise FileError(f"{name} has the id {pipeline.first_changed!r} from other settings; {START_OVER}")
    control = await queue.control.read()
    # A job that someone has cancelled stays so. Its row is fetched again, in case `rollq retry` has run it since.
    if failed := [job.id for job in await queue.jobs.statuses(pipeline.failed) if job.state == "failed"]:
        if change_of_weights := find_change(pipeline.earlier_weights, control, name):
            log.warning("failed jobs are not tried again, because %s", change_of_weights)
        else:
            await queue.jobs.retry(failed)
    pipeline.begin_output(origin if submitted else begun)
    await pipeline.fetch(queue, control)
    while submitter == "working":
        submitter = await _list_jobs(queue, tag, pipeline.manifest)
        if missing := pipeline.manifest.count_unwritten():
            pipeline.progress.report.total = summary.endings.total() + missing
            await pipeline.fetch(queue, control)
        elif submitter == "working":
            pipeline.progress.waiting("`rollq submit` is still adding jobs")
            await asyncio.sleep(0.5)
    summary.is_partial = submitter == "stopped"
    if not summary.is_partial and (submitted := await _read_submission(queue, tag)):
        summary.missing = max(0, submitted.rows - summary.endings.total())


async def _list_jobs(queue: Queue, tag: str, manifest: Manifest) -> str:
    """Add the tag's jobs. Returns the state of `submit` from before the listing, so the last listing misses no job."""
    submitter = await queue.jobs.submitter(tag)
    async for job in _tagged_jobs(queue, tag):
        digest = hashlib.sha256(repr((job.settings, job.n, job.adapter)).encode()).hexdigest()[:16]
        # Workers take the oldest first. Waiting in another order could let unread results fill the budget.
        entry = Entry(job.id.removeprefix(f"{tag}:"), digest, job=job.id)
        if (other := manifest.add(entry, job.submitted_at or 0, job.id)) not in (None, job.id):
            raise FileError(f"the jobs {other!r} and {job.id!r} would share an id in the output; purge one")
    return submitter


async def _tagged_jobs(queue: Queue, tag: str, among: list[str] | None = None) -> AsyncIterator[JobStatus]:
    """The jobs of `rollq submit`, and all others with the tag. One may come twice."""
    async for page in queue.jobs.scan(among):
        for job in await queue.jobs.statuses(page):
            if job.tag == tag or job.id.startswith(f"{tag}:"):
                yield job


async def _read_submission(queue: Queue, tag: str) -> Submission | None:
    """Jobs from Python or from an earlier release have none."""
    record = await queue.jobs.submission(tag)
    return msgspec.json.decode(record, type=Submission) if record else None
