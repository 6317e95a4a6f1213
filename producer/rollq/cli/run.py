"""`run`: from a file of prompts to a file of results."""

import contextlib
import logging
import os
import re
import sys
from typing import Annotated, Literal

from typer import Argument, Option

from rollq.bulk import FileError
from rollq.bulk.intake import make_tag, read_earlier, read_jobs
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import START_OVER, Origin, make_output
from rollq.bulk.prompts import JobMaker
from rollq.bulk.run import BulkRun
from rollq.bulk.summary import Summary
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address, Json, QueueName
from rollq.cli.job_options import JobOptions, Prompts, settings_of
from rollq.cli.outputs import Overwrite, ShardRows, Target, finish, resumable
from rollq.cli.progress import Progress
from rollq.local.fleet import local_fleet
from rollq_schemas.errors import RollqError
from rollq_schemas.text import redact

_PRIVATE_OUTAGE_SECONDS = 15.0
# The worker's arguments are noted beside the output, which gets shared.
_SECRET_FLAG = re.compile(r" --hf[-_]token[ =](?!-)\S+")


Engine = Literal["vllm", "sim"]


def run(
    prompts: Prompts,
    target: Target,
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Start a worker with this model.")] = None,
    engine: Annotated[Engine, Option(help="sim starts a simulated worker, which needs no model.")] = "vllm",
    redis: Annotated[
        str | None, Option(envvar="ROLLQ_REDIS", metavar="URL", help="A fleet's Redis. By default a private one.")
    ] = None,
    queue: QueueName = "default",
    *,
    options: JobOptions,
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Generate rollouts for a file of prompts.

    After an interruption, the same command does only what is missing.
    """
    worker = _worker_arguments(model, engine, engine_flags or [])
    if not (worker or redis):
        raise RollqError("give --model to start a worker here, or --redis to use a running fleet")
    if os.path.exists(target) and os.path.exists(prompts) and os.path.samefile(prompts, target):
        raise FileError("the output is the input file; write to another one")
    template = options.template()
    settings = settings_of(template) | ({"worker": _SECRET_FLAG.sub("", redact(" ".join(worker)))} if worker else {})
    output = make_output(target, shard_rows)
    summary = Summary(output.name)
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        with Progress("reading") as progress:
            read_jobs(
                prompts, maker := JobMaker(template, options.prompt_field, options.chat), ledger, summary, progress
            )
        if maker.has_requests and target.rstrip("/").endswith(".parquet"):
            raise FileError("the results of a Batch file are JSON Lines; write to a .jsonl file")
        summary.tag = output.open(Origin(make_tag(prompts, os.urandom(4).hex()), settings), overwrite).tag
        with Progress("resuming") as progress:
            earlier_model = read_earlier(output, ledger, summary, progress)
        if (stray := ledger.stray(or_unknown=True)) is not None:
            remedy = f"delete that result, or {START_OVER}"
            raise FileError(f"{output.name} has a result for the id {stray!r} from another input row; {remedy}")
        if missing := ledger.count_unwritten():
            with (
                resumable(output, summary, leaves_jobs=bool(redis)),
                Progress("rollouts", summary.earlier + missing, summary.earlier) as progress,
                local_fleet(redis or None, queue, worker) if worker else contextlib.nullcontext() as local,
            ):
                if not redis:
                    # The output file is what lasts, so the private server's lack of persistence is no risk.
                    logging.getLogger("rollq").setLevel(logging.ERROR)
                patience = LONG_OUTAGE_SECONDS if redis else _PRIVATE_OUTAGE_SECONDS
                parts = (ledger, output, summary, progress, earlier_model, options.priority, local, not redis)
                Address(local.url if local else redis, queue).on_queue(lambda q: BulkRun(q, *parts).run(), patience)
        finish(output, summary, as_json)


def _worker_arguments(model: str | None, engine: Engine, flags: list[str]) -> list[str]:
    if flags and "--" not in sys.argv:
        raise RollqError(f"unexpected argument {flags[0]!r}: give one file, and put vLLM's flags after a lone --")
    if model is None and engine == "vllm":
        if flags:
            raise RollqError("vLLM's flags are for a worker that this command starts; add --model")
        return []
    return ["--engine", engine, *(["--model", model] if model else []), *(["--", *flags] if flags else [])]
