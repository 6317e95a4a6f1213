"""`rollq.run`: from a data set to a file of results, in one call."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollq.bulk import START_OVER, FileError
from rollq.bulk.output import Origin, differences, make_output, without_secrets
from rollq.bulk.pipeline import Pipeline
from rollq.bulk.progress import Listener, Summary
from rollq.bulk.prompts import job_template
from rollq.bulk.records import Format, ReadOptions
from rollq.bulk.weights import USE_ANOTHER_QUEUE, check_serves, find_change
from rollq.client import Client
from rollq.client.sync import LoopThread, SyncClient
from rollq.local.fleet import LocalFleet, local_fleet
from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue import Queue
from rollq_schemas.text import counted

Engine = Literal["vllm", "sim"]

# A fleet's Redis may be failing over, while a private one that is silent has died.
_OUTAGE_SECONDS, _PRIVATE_OUTAGE_SECONDS = 300.0, 15.0
# The version of the reading rules. Raise it when a release turns the same rows into different jobs.
_READER = 2
# A small run should start as soon as its worker is up, and a short wait is not worth a message.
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
    client: Client | SyncClient | None = None,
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
    on_progress: Listener | None = None,
) -> Summary:
    """Write `n` rollouts for each row of `prompts` to `output`. Called again, it does only what is missing.

    `prompts` is a file, a folder, a glob, a URL, a list of `Path`s, a `datasets.Dataset`, a table of pandas, polars or
    pyarrow, or any iterable of rows. The other arguments are the options of the command `rollq run`. With `model` it
    starts a worker, and without `redis` or ROLLQ_REDIS a private Redis too. `on_progress` gets a report about once a
    second, perhaps on another thread. Bad rows and failed jobs raise nothing: the summary counts them. A `client`,
    such as a pinned one, takes the place of `redis` and `queue`.
    """
    if client is not None:
        if redis or queue or not isinstance(client, Client | SyncClient):
            raise RollqError("client takes a Client or a SyncClient; give that, or else redis and queue")
        redis, queue = (client._client if isinstance(client, SyncClient) else client)._queue._url, client.queue
    redis, queue = redis or os.environ.get("ROLLQ_REDIS"), queue or os.environ.get("ROLLQ_QUEUE") or "default"
    model = None if model is None else os.fspath(model)
    if not (worker := _worker_arguments(model, engine, engine_flags)) and not redis:
        raise RollqError("give --model to start a worker here, or --redis to use a running fleet")
    template = job_template(sampling, n, experts, adapter, prompt_text, priority)
    options = ReadOptions(prompt_field, chat, system, drop_answer, meta_columns, encoding, format)
    reading = {"reader": _READER, **dataclasses.asdict(options)}
    settings = _settings(template, worker, reading.pop("system"))
    with contextlib.closing(Pipeline(make_output(os.fspath(output), shard_rows), on_progress)) as pipeline:
        pipeline.read(prompts, template, options)
        origin = Origin(pipeline.make_tag(os.urandom(4).hex()), settings, reading)
        begun = pipeline.resume(origin, overwrite, is_whole=True)
        if pipeline.changed and not redo_changed:
            raise FileError(_why_changed(pipeline, begun.reading, reading))
        # Even an output that lacks nothing needs its worker, since only that can tell which weights a model has now.
        with (
            pipeline.resumable(leaves_jobs=bool(redis)),
            local_fleet(redis or None, queue, worker) if worker else contextlib.nullcontext() as local,
        ):
            opened = Queue(local.url if local else redis, queue, _OUTAGE_SECONDS if redis else _PRIVATE_OUTAGE_SECONDS)
            # On a loop of its own, it works in a notebook, and Ctrl-C stops it between two writes, never within one.
            thread = LoopThread()
            try:
                thread.run(_generate(pipeline, replace(begun, reading=reading), opened, local, model, not redis))
            finally:
                thread.stop()
    return pipeline.summary


async def _generate(
    pipeline: Pipeline, origin: Origin, queue: Queue, local: LocalFleet | None, model: str | None, is_private: bool
) -> None:
    check = partial(local.check, None if is_private else pipeline.how_to_cancel) if local else lambda: None
    try:
        # The output is what lasts, so what a private server could lose is no risk.
        await queue.ready(quietly=is_private)
        control = await _await_fleet(pipeline, queue, local)
        if model is not None:
            check_serves(control, model, queue.name)
        if change := find_change(pipeline.earlier_weights, control, pipeline.output.name):
            # No command can go on with this output, so its rows must not stay in a hidden spool.
            pipeline.output.finish()
            raise FileError(f"{change}; {START_OVER}")
        pipeline.begin_output(origin)
        await pipeline.fetch(queue, control, check, is_strict=model is not None, purge=is_private)
    finally:
        await queue.close()


async def _await_fleet(pipeline: Pipeline, queue: Queue, local: LocalFleet | None) -> ControlRecord:
    """Nothing is submitted until our own worker has joined, because the fleet's would answer in its place."""
    began, needs_weights = time.monotonic(), pipeline.earlier_weights and pipeline.manifest.count_unwritten()
    while True:
        control, status, *_ = await queue.control.snapshot()
        if local is None:
            if control.weights or not needs_weights:
                return control
        else:
            local.check("to use the fleet's weights, leave out --model" if control.model else None)
            for worker in filter(local.owns, status.workers):
                if worker.unfit:
                    problem = f"the fleet's rollouts would differ from this worker's: {worker.unfit}"
                    raise RollqError(f"{problem}; {USE_ANOTHER_QUEUE}")
                if worker.epoch >= 0:
                    return control
        if time.monotonic() - began >= _SILENT_SECONDS:
            pipeline.progress.waiting("the worker is starting" if local else status.obstacle)
        await asyncio.sleep(_LOOK_SECONDS)


def _why_changed(pipeline: Pipeline, then: dict[str, Any], now: dict[str, Any]) -> str:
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
        f"{pipeline.output.name} has {counted(pipeline.changed, 'result')} whose job the input no longer makes, "
        f"such as id {pipeline.first_changed!r}: {cause}; add --redo-changed to replace only those and keep the other "
        f"{pipeline.summary.earlier:,}, or write to another file"
    )


def _worker_arguments(model: str | None, engine: Engine, flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str):
        raise RollqError('engine_flags is a list of words, such as ["--dtype", "float32"]')
    if model is None and engine == "vllm":
        if flags:
            raise RollqError("vLLM's flags are for a worker that this command starts; add --model")
        return []
    own = ["--engine", engine, *(["--model", model] if model else [])]
    return [*own, "--", *map(str, flags)] if flags else own


def _settings(template: Job, worker: list[str], system: str | None) -> dict[str, Any]:
    """Those that are not at their default, in the form in which an output's note reads back from JSON."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(replace(template, priority=0)))
    del fields["id"], fields["prompt"]
    others = {"worker": without_secrets(" ".join(worker)), "system": system}
    return {**fields.pop("sampling", {}), **fields, **{name: value for name, value in others.items() if value}}
