"""`rollq.run`: from a data set to a file of results, in one call."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec

from rollq.bulk import FileError
from rollq.bulk.intake import job_template, make_tag, read_earlier, read_jobs
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import START_OVER, Origin, make_output
from rollq.bulk.progress import Report, Reporter
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import open_input
from rollq.bulk.summary import Summary
from rollq.bulk.window import BulkRun
from rollq.client.sync import LoopThread
from rollq.local.fleet import local_fleet
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue import Queue
from rollq_schemas.text import counted, redact

log = logging.getLogger("rollq")

Engine = Literal["vllm", "sim"]

_OUTAGE_SECONDS, _PRIVATE_OUTAGE_SECONDS = 300.0, 15.0
# The worker's arguments are noted beside the output, which gets shared.
_SECRET_FLAG = re.compile(r" --hf[-_]token[ =](?!-)\S+")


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
    drop_answer: bool = False,
    prompt_text: bool = False,
    encoding: str | None = None,
    experts: bool | None = None,
    adapter: str | None = None,
    priority: int = 0,
    shard_rows: int | None = None,
    overwrite: bool = False,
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
    maker = JobMaker(template, prompt_field, chat, system, drop_answer)
    source, rows = open_input(prompts, prompt_field, encoding, target), make_output(target, shard_rows)
    summary = Summary(rows.name)
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(rows):
        with Reporter(on_progress, "reading") as progress:
            read_jobs(source, maker, ledger, summary, progress)
        if maker.has_requests and target.rstrip("/").endswith(".parquet"):
            raise FileError("the results of a Batch file are JSON Lines; write to a .jsonl file")
        origin = Origin(make_tag(source, os.urandom(4).hex()), _settings(template, worker, system, drop_answer))
        summary.tag = rows.open(origin, overwrite).tag
        with Reporter(on_progress, "resuming") as progress:
            earlier_model = read_earlier(rows, ledger, summary, progress)
        if (stray := ledger.stray(or_unknown=True)) is not None:
            remedy = f"delete that result, or {START_OVER}"
            raise FileError(f"{rows.name} has a result for the id {stray!r} from another input row; {remedy}")
        if missing := ledger.count_unwritten():
            with (
                resumable(summary, leaves_jobs=bool(redis)),
                Reporter(on_progress, "rollouts", summary.earlier + missing, summary.earlier) as progress,
                local_fleet(redis or None, queue, worker) if worker else contextlib.nullcontext() as local,
            ):
                patience = _OUTAGE_SECONDS if redis else _PRIVATE_OUTAGE_SECONDS
                opened = Queue(local.url if local else redis, queue, patience)
                _complete(BulkRun(opened, ledger, rows, summary, progress, earlier_model, priority, local, not redis))
        with Reporter(on_progress, "saving"):
            rows.finish()
    return summary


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


def _complete(bulk: BulkRun) -> None:
    """On a loop of its own, it works in a notebook, and Ctrl-C stops it between two writes and never within one."""

    async def work() -> None:
        try:
            # The output is what lasts, so a private server's lack of persistence is no risk.
            await bulk.queue.ready(quietly=bulk.purge)
            await bulk.run()
        finally:
            await bulk.queue.close()

    thread = LoopThread()
    try:
        thread.run(work())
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


def _settings(template: Job, worker: list[str], system: str | None, drop_answer: bool) -> dict[str, Any]:
    """Those that are not at their default, in the form in which an output's note reads back from JSON."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(template))
    del fields["id"], fields["prompt"]
    others = {"worker": _SECRET_FLAG.sub("", redact(" ".join(worker))), "system": system, "drop_answer": drop_answer}
    return {**fields.pop("sampling", {}), **fields, **{name: value for name, value in others.items() if value}}
