"""`collect`: the results of the jobs that have a tag."""

import contextlib
from typing import Annotated

from typer import Argument

from rollq.bulk import START_OVER, FileError
from rollq.bulk.intake import list_submitted
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import Origin, make_output
from rollq.bulk.resuming import drop_the_rest, read_earlier
from rollq.bulk.run import resumable
from rollq.bulk.submission import read_submission
from rollq.bulk.summary import Summary
from rollq.bulk.weights import find_change
from rollq.bulk.window import BulkRun
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address, Json
from rollq.cli.outputs import Overwrite, ShardRows, Target, report
from rollq.cli.progress import Progress
from rollq.cli.terminal import note
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue


def collect(
    tag: Annotated[str, Argument(metavar="TAG", help="What `rollq submit` printed, or the tag of jobs from Python.")],
    target: Target,
    at: Address,
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Wait for submitted jobs and write their results."""
    output = make_output(target, shard_rows)
    summary = Summary(output.name, tag)

    async def fetch(queue: Queue) -> None:
        submitter = await queue.jobs.submitter(tag)
        with Progress("listing"):
            found = await list_submitted(queue, tag, ledger)
        if not found and submitter != "working":
            raise RollqError(f"the queue {queue.name!r} has no jobs that were submitted as {tag!r}; see `rollq jobs`")
        submitted = await read_submission(queue, tag)
        source = {"submission": submitted.id, "weights": submitted.weights} if submitted else {}
        origin = Origin(tag, {"tag": tag, "queue": queue.name}, source)
        begun = output.open(origin, overwrite).reading
        with Progress("resuming") as progress:
            earlier = read_earlier(output, ledger, summary, progress, is_whole=False)
        if submitted and summary.earlier and begun.get("submission", submitted.id) != submitted.id:
            change = f"from {begun['weights']}, and the tag has since been submitted anew under {submitted.weights}"
            raise FileError(f"{output.name} has rows {change}; {START_OVER}")
        if earlier.changed:
            id = earlier.first_changed
            raise FileError(f"{output.name} has a result for the id {id!r} from other settings; {START_OVER}")
        # A job that someone has cancelled stays so. Its row is fetched again, in case `rollq retry` has run it since.
        if failed := [job.id for job in await queue.jobs.statuses(earlier.failed) if job.state == "failed"]:
            if obstacle := find_change(earlier.weights, await queue.control.read(), output.name):
                note(f"failed jobs are not tried again, because {obstacle}")
            else:
                await queue.jobs.retry(failed)
        drop_the_rest(output, ledger, earlier)
        if submitted and begun != source:
            output.note(origin)
        with Progress("rollouts", done=summary.earlier) as progress:
            await BulkRun(queue, ledger, output, summary, progress, earlier.model).collect(submitter)

    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        with resumable(summary, leaves_jobs=False):
            at.on_queue(fetch, LONG_OUTAGE_SECONDS)
        with Progress("saving"):
            output.finish()
    report(summary, as_json)
