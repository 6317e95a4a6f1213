"""`rollq.run`: from a data set to a file of results, in one call."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollq.bulk import START_OVER, FileError
from rollq.bulk.intake import job_template, make_tag, read_jobs
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import Origin, differences, make_output, without_secrets
from rollq.bulk.progress import Progress, Report, Reporter
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import Format, open_input
from rollq.bulk.resuming import Earlier, drop_the_rest, read_earlier
from rollq.bulk.summary import Summary
from rollq.bulk.weights import check_serves, find_change
from rollq.bulk.window import BulkRun
from rollq.client.sync import LoopThread
from rollq.local.fleet import LocalFleet, local_fleet
from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue import Queue
from rollq_schemas.text import counted

log = logging.getLogger("rollq")

Engine = Literal["vllm", "sim"]

_OUTAGE_SECONDS, _PRIVATE_OUTAGE_SECONDS = 300.0, 15.0
# This counts up when a release makes other jobs of the same rows.
_READER = 2
_LOOK_SECONDS, _SILENT_SECONDS = 0.05, 1.0


def run(
    prompts: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    sampling: Sampling | None = None,
    *,
    n: int = 1,
    model: str | os.PathLike[str] | None = None,
    engine: Engine = "vllm",
    engine_flags: Sequence[str] = (),
    redis: str | None = None,
    queue: str | None = None,
    prompt_field: str | None = None,
    chat: bool = False,
    system: str | None = None,
    drop_answer: bool = True,
    meta_columns: Sequence[str] = (),
    prompt_text: bool = False,
    encoding: str | None = None,
    format: Format | None = None,
    experts: bool | None = None,
    adapter: str | None = None,
    priority: int = 0,
    shard_rows: int | None = None,
    overwrite: bool = False,
    redo_changed: bool = False,
    on_progress: Callable[[Report], object] | None = None,
) -> Summary:
    """Write `n` rollouts for each row of `prompts` to `output`. Called again, it does only what is missing.

    `prompts` is a file, a folder, a glob, a URL, a list of `Path`s, a `datasets.Dataset`, a table of pandas, polars or
    pyarrow, or any iterable of rows. The other arguments are the options of the command `rollq run`. With `model` it
    starts a worker, and without `redis` or ROLLQ_REDIS a private Redis too. `on_progress` gets a report about once a
    second, perhaps on another thread. Bad rows and failed jobs raise nothing: the summary counts them.
    """
    redis, queue = redis or os.environ.get("ROLLQ_REDIS"), queue or os.environ.get("ROLLQ_QUEUE") or "default"
    worker, target = _worker_arguments(model, engine, engine_flags), os.fspath(output)
    if not (worker or redis):
        raise RollqError("give --model to start a worker here, or --redis to use a running fleet")
    if shard_rows is not None and not (isinstance(shard_rows, int) and shard_rows > 0):
        raise ValueError(f"shard_rows must be a positive integer, not {shard_rows!r}")
    template = job_template(sampling, n, experts, adapter, prompt_text, priority)
    maker = JobMaker(template, prompt_field, chat, system, drop_answer, meta_columns)
    source, rows = open_input(prompts, prompt_field, encoding, target, format), make_output(target, shard_rows)
    summary = Summary(rows.name)
    reading: dict[str, Any] = {"reader": _READER, "prompt_field": prompt_field, "chat": chat}
    reading |= {"drop_answer": drop_answer, "meta_columns": sorted(meta_columns)}
    reading |= {"encoding": encoding, "format": format}
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(rows):
        with Reporter(on_progress, "reading") as progress:
            read_jobs(source, maker, ledger, summary, progress)
        if maker.has_requests and target.rstrip("/").endswith(".parquet"):
            raise FileError("the results of a Batch file are JSON Lines; write to a .jsonl file")
        tag = make_tag(source, os.urandom(4).hex())
        begun = rows.open(Origin(tag, _settings(template, worker, system), reading), overwrite)
        summary.tag = begun.tag
        with Reporter(on_progress, "resuming") as progress:
            earlier = read_earlier(rows, ledger, summary, progress, is_whole=True)
        if earlier.changed and not redo_changed:
            raise FileError(_why_changed(rows.name, earlier, begun.reading, reading, summary.earlier))
        missing = ledger.count_unwritten()
        # Even an output that lacks nothing needs its worker, since only that can tell which weights a model has now.
        with (
            resumable(summary, leaves_jobs=bool(redis)),
            Reporter(on_progress, "rollouts", summary.earlier + missing, summary.earlier) as progress,
            local_fleet(redis or None, queue, worker) if worker else contextlib.nullcontext() as local,
        ):
            patience = _OUTAGE_SECONDS if redis else _PRIVATE_OUTAGE_SECONDS
            opened = Queue(local.url if local else redis, queue, patience)
            bulk = BulkRun(opened, ledger, rows, summary, progress, earlier.model, priority, local, not redis)

            async def work() -> None:
                # The output is what lasts, so what a private server could lose is no risk.
                await opened.ready(quietly=not redis)
                bulk.control = await _await_fleet(opened, local, bool(missing and earlier.weights), progress)
                if model is not None:
                    check_serves(bulk.control, os.fspath(model), opened.name)
                    bulk.is_pinned = True
                if change := find_change(earlier.weights, bulk.control, rows.name):
                    # No command can go on with this output, so its rows must not stay in a hidden spool.
                    rows.finish()
                    raise FileError(f"{change}; {START_OVER}")
                drop_the_rest(rows, ledger, earlier)
                if begun.reading != reading:
                    rows.note(replace(begun, reading=reading))
                await bulk.run()

            _complete(opened, work)
        with Reporter(on_progress, "saving"):
            rows.finish()
    return summary


def _why_changed(output: str, earlier: Earlier, then: dict[str, Any], now: dict[str, Any], kept: int) -> str:
    if then.get("reader") != now["reader"]:
        cause = (
            "either the input has changed, or the earlier release of rollq that began the output read it differently "
            "(it kept a chat's last answer, as --keep-answer does, and ignored columns such as temperature)"
        )
    elif then != now:
        cause = f"the input is read with other options ({differences(then, now)})"
    else:
        cause = "those rows of the input have changed or gone"
    return (
        f"{output} has {counted(earlier.changed, 'result')} whose job the input no longer makes, such as id "
        f"{earlier.first_changed!r}: {cause}; add --redo-changed to replace only those and keep the other {kept:,}, "
        "or write to another file"
    )


async def _await_fleet(
    queue: Queue, local: LocalFleet | None, needs_weights: bool, progress: Progress
) -> ControlRecord:
    """Nothing is submitted until our own worker has joined, because the fleet's would answer in its place."""
    began = time.monotonic()
    while True:
        control, status, *_ = await queue.control.snapshot()
        if local is None:
            if control.weights or not needs_weights:
                return control
        else:
            local.check()
            for worker in filter(local.owns, status.workers):
                if worker.unfit:
                    raise RollqError(f"the fleet's rollouts would differ from this worker's: {worker.unfit}")
                if worker.epoch >= 0:
                    return control
        if time.monotonic() - began >= _SILENT_SECONDS:
            progress.waiting("the worker is starting" if local else status.obstacle)
        await asyncio.sleep(_LOOK_SECONDS)


@contextlib.contextmanager
def resumable(summary: Summary, leaves_jobs: bool) -> Iterator[None]:
    try:
        yield
    except Exception:
        raise
    except BaseException:
        done = counted(summary.endings.total(), "result")
        log.warning("stopped after %s; the same command goes on with %s", done, summary.output)
        if leaves_jobs:
            log.warning("the jobs that are in the queue go on; `rollq cancel --tag %s` ends them", summary.tag)
        raise


def _complete(queue: Queue, work: Callable[[], Awaitable[None]]) -> None:
    """On a loop of its own, it works in a notebook, and Ctrl-C stops it between two writes and never within one."""

    async def closing() -> None:
        try:
            await work()
        finally:
            await queue.close()

    thread = LoopThread()
    try:
        thread.run(closing())
    finally:
        thread.stop()


def _worker_arguments(model: str | os.PathLike[str] | None, engine: Engine, flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str):
        raise RollqError('engine_flags is a list of words, such as ["--dtype", "float32"]')
    if model is None and engine == "vllm":
        if flags:
            raise RollqError("vLLM's flags are for a worker that this command starts; add --model")
        return []
    own = ["--engine", engine, *(["--model", os.fspath(model)] if model else [])]
    return [*own, "--", *map(str, flags)] if flags else own


def _settings(template: Job, worker: list[str], system: str | None) -> dict[str, Any]:
    """Those that are not at their default, in the form in which an output's note reads back from JSON."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(template))
    del fields["id"], fields["prompt"]
    others = {"worker": without_secrets(" ".join(worker)), "system": system}
    return {**fields.pop("sampling", {}), **fields, **{name: value for name, value in others.items() if value}}
