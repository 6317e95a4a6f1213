"""`collect`: the results of what `submit` sent."""

import asyncio
import contextlib
import hashlib
from typing import Annotated

from typer import Argument

from rollq.bulk import FileError
from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.output import START_OVER, Origin, make_output
from rollq.cli import submit_marks
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Json, Queue, Redis, on_queue
from rollq.cli.intake import read_earlier
from rollq.cli.outputs import Overwrite, ShardRows, Target, finish, resumable
from rollq.cli.progress import Progress
from rollq.cli.pump import Pump
from rollq.cli.summary import Summary
from rollq.client import Client
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import submission
from rollq_schemas.status import JobStatus


def collect(
    tag: Annotated[str, Argument(metavar="TAG", help="What `rollq submit` printed.")],
    target: Target,
    redis: Redis = None,
    queue: Queue = "default",
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Wait for submitted jobs and write their results."""
    output = make_output(target, shard_rows)
    summary, prefix = Summary(output.name, tag), f"{tag}:"

    async def find(client: Client) -> bool:
        """Whether the queue has any job of this tag."""
        connection, found = client._link.connection, False
        async for page in submission.scan_ids(connection):
            statuses = await submission.job_statuses(connection, [id for id in page if id.startswith(prefix)])
            for status in statuses:
                # Oldest first, as workers take them: later results could fill the budget while we wait.
                ledger.add(Entry(status.id.removeprefix(prefix), _digest(status)), status.submitted_at or 0)
            found = found or bool(statuses)
        return found

    async def fetch(client: Client) -> None:
        # Asked before each listing, so that the last listing follows the last job.
        submitter = await submit_marks.read(client._link.connection, tag)
        with Progress("listing"):
            found = await find(client)
        if not found and submitter != "working":
            raise RollqError(f"the queue {queue!r} has no jobs that were submitted as {tag!r}; see `rollq jobs`")
        output.open(Origin(tag, {"tag": tag, "queue": queue}), overwrite)
        model = read_earlier(output, ledger, summary)
        if (stray := ledger.stray(or_unknown=False)) is not None:
            raise FileError(f"{output.name} has a result for the id {stray!r} from other settings; {START_OVER}")
        with Progress("rollouts", done=summary.earlier) as progress:
            pump = Pump(client._link, tag, ledger, output, summary, progress, model)
            while True:
                missing = ledger.count_unwritten()
                progress.total = summary.endings.total() + missing
                await pump.run()
                if submitter != "working":
                    break
                if not missing:
                    progress.waiting("`rollq submit` is still adding jobs")
                    await asyncio.sleep(0.5)
                submitter = await submit_marks.read(client._link.connection, tag)
                await find(client)
        if submitter == "stopped":
            summary.is_partial = True

    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        with resumable(output, summary, leaves_jobs=False):
            on_queue(redis, queue, fetch, LONG_OUTAGE_SECONDS)
        finish(output, summary, as_json)


def _digest(job: JobStatus) -> str:
    return hashlib.sha256(repr((job.settings, job.n, job.adapter)).encode()).hexdigest()[:16]
