"""`run`: the options of `rollq.run`, and its progress on the terminal."""

import sys
from typing import Annotated

from typer import Argument, Option

from rollq.bulk import run as bulk
from rollq.bulk.paths import Location
from rollq.cli.connecting import Json, QueueName
from rollq.cli.job_options import PROMPTS_HELP, JobOptions
from rollq.cli.outputs import Overwrite, ShardRows, Target, report
from rollq.cli.progress import Stages


def run(
    prompts: Annotated[str, Argument(metavar="PROMPTS...", help=PROMPTS_HELP)],
    target: Target,
    more: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="Start a worker with this model, and take rollouts of no other."),
    ] = None,
    engine: Annotated[bulk.Engine, Option(help="sim starts a simulated worker, which needs no model.")] = "vllm",
    redis: Annotated[
        str | None, Option(envvar="ROLLQ_REDIS", metavar="URL", help="A fleet's Redis. By default a private one.")
    ] = None,
    queue: QueueName = "default",
    *,
    options: JobOptions,
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
    redo_changed: Annotated[
        bool, Option("--redo-changed", help="Replace the results whose input rows have changed or gone.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Generate rollouts for files of prompts.

    After an interruption, the same command does only what is missing.
    """
    # The parser drops the lone --, so only the command line itself tells the files from vLLM's flags.
    words = [prompts, *(more or ())]
    files = max(1, len(words) - (len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0))
    with Stages() as stages:
        summary = bulk.run(
            list(map(Location, words[:files])),
            target,
            model=model,
            engine=engine,
            engine_flags=words[files:],
            redis=redis,
            queue=queue,
            shard_rows=shard_rows,
            overwrite=overwrite,
            redo_changed=redo_changed,
            on_progress=stages.show,
            **options.for_run(),
        )
    report(summary, as_json)
