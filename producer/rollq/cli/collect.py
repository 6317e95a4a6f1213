"""`collect`: the results of the jobs that have a tag."""

import contextlib
from typing import Annotated

from typer import Argument

from rollq.bulk import FileError
from rollq.bulk.intake import list_submitted, read_earlier
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import START_OVER, Origin, make_output
from rollq.bulk.run import resumable
from rollq.bulk.summary import Summary
from rollq.bulk.window import BulkRun
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address, Json
from rollq.cli.outputs import Overwrite, ShardRows, Target, report
from rollq.cli.progress import Progress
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
        output.open(Origin(tag, {"tag": tag, "queue": queue.name}), overwrite)
        with Progress("resuming") as progress:
            model = read_earlier(output, ledger, summary, progress)
        if (stray := ledger.stray(or_unknown=False)) is not None:
            raise FileError(f"{output.name} has a result for the id {stray!r} from other settings; {START_OVER}")
        with Progress("rollouts", done=summary.earlier) as progress:
            await BulkRun(queue, ledger, output, summary, progress, model).collect(submitter)

    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        with resumable(summary, leaves_jobs=False):
            at.on_queue(fetch, LONG_OUTAGE_SECONDS)
        with Progress("saving"):
            output.finish()
    report(summary, as_json)
