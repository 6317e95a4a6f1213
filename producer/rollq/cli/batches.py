"""`run`, `submit` and `collect`: from a file of prompts to a file of results."""

import asyncio
import contextlib
import enum
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollq.cli import job_options as job
from rollq.cli.intake import MAX_TAG_BYTES, read_earlier, read_jobs
from rollq.cli.local import local_fleet
from rollq.cli.progress import Progress
from rollq.cli.pump import Pump, Sender
from rollq.cli.session import Interrupted, Json, Queue, Redis, on_queue
from rollq.cli.summary import Summary
from rollq.cli.terminal import counted, note, print_json, say
from rollq.client import Client
from rollq.controls import checked_name
from rollq.files import FileError
from rollq.files.ledger import Entry, Ledger
from rollq.files.output import DEFAULT_SHARD_ROWS, START_OVER, Origin, Output, make_output
from rollq.files.prompts import JobMaker
from rollq_schemas.errors import RollqError
from rollq_schemas.store import submission
from rollq_schemas.store.scripts import BATCH_JOBS
from rollq_schemas.text import redact

_OUTAGE_SECONDS = 300.0
_PRIVATE_OUTAGE_SECONDS = 15.0

Target = Annotated[
    str, Option("--output", "-o", metavar="PATH", help="A .jsonl or .parquet file, a folder/, an fsspec URL, or -.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Start over instead of going on with the output.")]
ShardRows = Annotated[
    int | None, Option(min=1, metavar="N", help=f"Write a folder of shards. For a folder/, {DEFAULT_SHARD_ROWS:,}.")
]


class Engine(enum.StrEnum):
    vllm = "vllm"
    sim = "sim"


def run(
    prompts: job.Prompts,
    target: Target,
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Start a worker with this model.")] = None,
    engine: Annotated[Engine, Option(help="sim starts a simulated worker, which needs no model.")] = Engine.vllm,
    redis: Annotated[
        str | None, Option(envvar="ROLLQ_REDIS", metavar="URL", help="A fleet's Redis. By default a private one.")
    ] = None,
    queue: Queue = "default",
    prompt_field: job.PromptField = None,
    chat: job.Chat = False,
    n: job.Samples = 1,
    max_tokens: job.MaxTokens = None,
    temperature: job.Temperature = None,
    top_p: job.TopP = None,
    top_k: job.TopK = None,
    seed: job.Seed = None,
    stop: job.Stop = None,
    sampling: job.MoreSampling = "{}",
    experts: job.Experts = None,
    adapter: job.Adapter = None,
    priority: job.Priority = 0,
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
    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    template = job.job_template(n, experts, adapter, sampling, **flags, seed=seed, stop=stop)
    settings = job.settings_of(template) | ({"worker": redact(" ".join(worker))} if worker else {})
    output = make_output(target, shard_rows)
    summary = Summary(output.name)
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        read_jobs(prompts, JobMaker(template, prompt_field, chat), ledger, summary)
        tag = summary.tag = output.open(Origin(_tag(prompts, os.urandom(4).hex()), settings), overwrite).tag
        earlier_model = read_earlier(output, ledger, summary)
        if (stray := ledger.stray()) is not None:
            raise FileError(f"{output.name} has a result for the id {stray!r} from another input row; {START_OVER}")
        if missing := ledger.count_unwritten():
            with (
                _resumable(output, summary, leaves_jobs=bool(redis)),
                Progress("rollouts", summary.earlier + missing, summary.earlier) as progress,
                local_fleet(redis or None, queue, worker) if worker else contextlib.nullcontext() as local,
            ):

                async def pump(client: Client) -> None:
                    link, sender = client._link, Sender(client._link.connection, tag, priority)
                    await Pump(
                        link, tag, ledger, output, summary, progress, earlier_model, sender, local, not redis
                    ).run()

                if not redis:
                    # The output file is what lasts, so the private server's lack of persistence is no risk.
                    logging.getLogger("rollq").setLevel(logging.ERROR)
                patience = _OUTAGE_SECONDS if redis else _PRIVATE_OUTAGE_SECONDS
                on_queue(local.url if local else redis, queue, pump, patience)
        _finish(output, summary, as_json)


def submit(
    prompts: job.Prompts,
    redis: Redis = None,
    queue: Queue = "default",
    tag: Annotated[
        str | None, Option("--tag", metavar="TAG", help="Names the jobs. By default from the file and the settings.")
    ] = None,
    prompt_field: job.PromptField = None,
    chat: job.Chat = False,
    n: job.Samples = 1,
    max_tokens: job.MaxTokens = None,
    temperature: job.Temperature = None,
    top_p: job.TopP = None,
    top_k: job.TopK = None,
    seed: job.Seed = None,
    stop: job.Stop = None,
    sampling: job.MoreSampling = "{}",
    experts: job.Experts = None,
    adapter: job.Adapter = None,
    priority: job.Priority = 0,
    as_json: Json = False,
) -> None:
    """Queue a file of prompts, and print their tag.

    `rollq collect TAG` fetches the results. Submitting the same again adds only what is missing.
    """
    if tag is not None and (len(checked_name("--tag", tag).encode()) > MAX_TAG_BYTES or ":" in tag):
        raise ValueError(f"--tag must be at most {MAX_TAG_BYTES} bytes, without a colon")
    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    template = job.job_template(n, experts, adapter, sampling, **flags, seed=seed, stop=stop)
    summary, counts = Summary(), {"new": 0, "known": 0}
    with contextlib.closing(Ledger()) as ledger:
        digest = read_jobs(prompts, JobMaker(template, prompt_field, chat), ledger, summary)
        name = tag or _tag(prompts, digest[:12])

        async def send(client: Client) -> None:
            sender, entries = Sender(client._link.connection, name, priority), ledger.unwritten()
            unsent: list[Entry] = []
            while page := unsent or list(itertools.islice(entries, BATCH_JOBS)):
                outcomes = await sender.send(page)
                unsent = [entry for entry, outcome in zip(page, outcomes, strict=True) if outcome == "full"]
                for entry, outcome in zip(page, outcomes, strict=True):
                    if outcome == "conflict":
                        summary.reject(f"id {entry.id}", f"the tag {name} has another job under it; use a new --tag")
                    elif outcome != "full":
                        counts[outcome] += 1
                if len(unsent) < len(page):
                    progress.advance(len(page) - len(unsent))
                else:
                    why = (await client.status()).obstacle
                    progress.waiting(f"{why}; the tag is {name}" if why else sender.obstacle)
                    await asyncio.sleep(0.5)

        with Progress("submitting", ledger.count_unwritten()) as progress:
            on_queue(redis, queue, send, _OUTAGE_SECONDS)
    if as_json:
        print_json({"tag": name, "new": counts["new"], "already_there": counts["known"], "bad_rows": summary.bad_rows})
    else:
        known = f", {counts['known']:,} already there" if counts["known"] else ""
        bad = f", {counted(summary.bad_rows, 'bad row')} skipped" if summary.bad_rows else ""
        note(f"{counted(counts['new'], 'job')} submitted{known}{bad}; for `rollq collect`, the tag is:")
        say(name)
    raise typer.Exit(0 if summary.is_clean else 1)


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
        with Progress("listing") as progress:
            async for page in submission.scan_ids(connection):
                statuses = await submission.job_statuses(connection, [id for id in page if id.startswith(prefix)])
                for status in statuses:
                    # Oldest first, as workers take them: later results could fill the budget while we wait.
                    ledger.add(Entry(status.id.removeprefix(prefix)), status.submitted_at or 0)
                found = found or bool(statuses)
                progress.advance(len(statuses))
        return found

    async def fetch(client: Client) -> None:
        if not await find(client):
            raise RollqError(f"the queue {queue!r} has no jobs that were submitted as {tag!r}; see `rollq jobs`")
        output.open(Origin(tag, {"tag": tag, "queue": queue}), overwrite)
        model = read_earlier(output, ledger, summary)
        # A submit that waits for room may still be adding jobs.
        while missing := ledger.count_unwritten():
            written = summary.endings.total()
            with Progress("rollouts", written + missing, written) as progress:
                pump = Pump(client._link, tag, ledger, output, summary, progress, model)
                await pump.run()
            model = pump.model
            await find(client)

    with contextlib.closing(Ledger()) as ledger, contextlib.closing(output):
        with _resumable(output, summary, leaves_jobs=False):
            on_queue(redis, queue, fetch, _OUTAGE_SECONDS)
        _finish(output, summary, as_json)


def _worker_arguments(model: str | None, engine: Engine, flags: list[str]) -> list[str]:
    if flags and "--" not in sys.argv:
        raise RollqError(f"unexpected argument {flags[0]!r}: give one file, and put vLLM's flags after a lone --")
    if model is None and engine is Engine.vllm:
        if flags:
            raise RollqError("vLLM's flags are for a worker that this command starts; add --model")
        return []
    return ["--engine", engine.value, *(["--model", model] if model else []), *(["--", *flags] if flags else [])]


def _tag(prompts: str, suffix: str) -> str:
    stem = "stdin" if prompts == "-" else Path(prompts).name.partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', stem).strip('-')[:24] or 'file'}-{suffix}"


@contextlib.contextmanager
def _resumable(output: Output, summary: Summary, leaves_jobs: bool) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        note(f"stopped after {counted(summary.endings.total(), 'result')}; the same command goes on with {output.name}")
        if leaves_jobs:
            note(f"the jobs that are in the queue go on; `rollq cancel --tag {summary.tag}` ends them")
        raise


def _finish(output: Output, summary: Summary, as_json: bool) -> None:
    with Progress("saving"):
        output.finish()
    summary.report(as_json)
    raise typer.Exit(0 if summary.is_clean else 1)
