"""The worker as an `arq.Worker`: arq owns start-up, signals, shutdown and `--check`."""

import asyncio
import gc
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from arq.worker import func
from msgspec.structs import replace

from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.episodes import made_by
from rollq_schemas.errors import InvalidJob, JobConflict, QueueFull, RollqError, UnknownJob
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue import Queue, RedisFull
from rollq_schemas.queue.arq import arq_connection, settings_for_checking
from rollq_schemas.queue.inbox import Notice, purged_result
from rollq_schemas.results import Result
from rollq_schemas.runtime.reaper import Reaper
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.text import describe, printable
from rollq_worker.host.monitoring import Endpoint, configure_logging
from rollq_worker.host.worker import Worker
from rollq_worker.settings import Settings, StartupError, load_settings

log = logging.getLogger("rollq")

Hook = Callable[[dict[str, Any]], Awaitable[Any]]

_HEALTH_SECONDS = 5
# A request to run a job past the result budget lapses after three seconds, so a waiting task repeats it sooner.
_LOOK_SECONDS = 2.0
# arq cannot renew its lock, so this is also how long a dead worker's handles stay locked.
_HANDLE_SECONDS = 3600


async def rollout(ctx: dict[str, Any], *given: Any, **fields: Any) -> Result:
    """Submit a `Job`, or a prompt and the job's other fields, under the arq job's id."""
    queue: Queue = ctx["rollq_worker"].queue
    item = encode_job(_as_job(ctx["job_id"], given, fields))
    await _run_to_its_end(queue, item)
    if (result := await queue.results.peek(item.job.id)) is None:
        _, _, purged = await queue.results.inspect([item.job.id])
        if purged:
            return purged_result(item)
        raise UnknownJob(f"the result of {item.job.id!r} was read before, and dropped; use a new id", [item.job.id])
    await queue.control.check_versions(weights[:2] for weights in made_by(result))
    (result,) = await queue.conversations.with_whole_prompts([result])
    await queue.results.mark_read([result.id])
    return result


async def _run_to_its_end(queue: Queue, item: EncodedJob) -> None:
    """Submit the job, and again whenever Redis has lost it."""
    id, results, news, is_missing = item.job.id, queue.results, asyncio.Event(), True

    def note(_: Notice) -> None:
        news.set()

    results.endings.subscribe(id, note)
    try:
        while True:
            await results.endings.start()
            outcomes = await queue.jobs.submit([item], awaited=True) if is_missing else []
            if "conflict" in outcomes:
                raise JobConflict(f"the queue has other content under the id {id!r}; use a new id", [id])
            if "full" in outcomes:
                raise QueueFull("the backlog is at the queue's max_queued or backlog_budget; try later", [id])
            if await results.is_over_budget():
                await results.demand([id])
            if "known" not in outcomes:
                await wait_for_event(news, _LOOK_SECONDS)
            news.clear()
            ended, lost, purged = await results.inspect([id])
            if ended or purged:
                return
            if is_missing := bool(lost):
                log.warning("Redis has lost the job %s; submitting it again", printable(id))
    except RedisFull as error:
        raise QueueFull(f"{error}, so the job was not accepted; read or purge results, or raise it", [id]) from error
    finally:
        results.endings.unsubscribe(id, note)


def _as_job(id: str, given: tuple[Any, ...], fields: dict[str, Any]) -> Job:
    try:
        if isinstance(fields.get("sampling"), dict):
            fields["sampling"] = msgspec.convert(fields["sampling"], Sampling)
        if len(given) > 1:
            raise TypeError("rollout takes one Job or prompt; pass the other fields by name")
        job = given[0] if given else fields.pop("job", None)
        if isinstance(job, Job):
            return replace(job, **fields, id=id)
        return Job(**({} if job is None else {"prompt": job}), **fields, id=id)
    except (TypeError, msgspec.ValidationError) as error:
        raise InvalidJob(f"job {id!r}: {error}") from None


def worker_settings(
    *,
    functions: tuple[Any, ...] | list[Any] = (),
    on_startup: Hook | None = None,
    on_shutdown: Hook | None = None,
    **arq_options: Any,
) -> type:
    """A settings class for the `arq` command, configured by the ROLLQ_* variables.

    The arguments are those of `arq.Worker`. Functions and hooks run beside rollq's own.
    """
    try:
        settings = load_settings()
        if settings.replicas > 1:
            if "--check" not in sys.argv:
                raise StartupError("arq runs one worker in a process; start replicas with `rollq worker`")
            settings = asyncio.run(_least_healthy_replica(settings))
        options = build(settings, functions, on_startup, on_shutdown)
        if "--check" in sys.argv:
            options["redis_settings"] = asyncio.run(settings_for_checking(settings.redis, settings.queue))
        return type("WorkerSettings", (), options | arq_options)
    except RollqError as error:
        sys.exit(f"rollq worker: {describe(error)}")


async def _least_healthy_replica(settings: Settings) -> Settings:
    """`arq --check` reads one key, and a node is healthy only if all its replicas are."""
    replicas = [settings.replica(index) for index in range(settings.replicas)]
    queue = Queue(settings.redis, settings.queue, outage_timeout=0)
    try:
        health = await queue.control.are_healthy([one.worker_name for one in replicas])
    finally:
        await queue.close()
    return replicas[0 if all(health) else health.index(False)]


def build(
    settings: Settings,
    functions: tuple[Any, ...] | list[Any] = (),
    on_startup: Hook | None = None,
    on_shutdown: Hook | None = None,
) -> dict[str, Any]:
    """The arguments of `arq.Worker`."""

    async def start(ctx: dict[str, Any]) -> None:
        configure_logging(settings)
        worker = ctx["rollq_worker"] = Worker(settings)
        # It watches no process, and is there to remove the folder after a SIGKILL.
        ctx["rollq_reaper"] = Reaper(0, str(worker.scratch))
        # A stock arq worker has no other way to be stopped with an exit status.
        worker.failed.add_done_callback(lambda _: ctx.get("rollq_stopping") or sys.exit(1))
        try:
            if settings.metrics:
                ctx["rollq_metrics"] = Endpoint(worker)
            await worker.start()
        except RollqError as error:
            log.error("%s", describe(error))
            sys.exit(1)
        # vLLM's many objects live as long as the process, and walking them would halt the loop at every collection.
        gc.freeze()
        # These thresholds spare a batch many young collections, and keep full ones about as frequent as by default.
        gc.set_threshold(10_000, 2, 2)
        if on_startup is not None:
            await on_startup(ctx)

    async def stop(ctx: dict[str, Any]) -> None:
        if "rollq_worker" in ctx:
            ctx["rollq_stopping"] = True
            await asyncio.shield(ctx["rollq_worker"].stop())
            ctx["rollq_reaper"].close()
            gc.unfreeze()  # Otherwise native libraries report their objects as leaked.
            if "rollq_metrics" in ctx:
                ctx["rollq_metrics"].close()
        if on_shutdown is not None:
            await on_shutdown(ctx)

    return arq_connection(settings.redis, settings.queue, settings.worker_name) | {
        # Every shutdown cancels the handles that wait here, and arq counts each as a try.
        "functions": [func(rollout, name="rollout", timeout=_HANDLE_SECONDS, max_tries=1000), *functions],
        "on_startup": start,
        "on_shutdown": stop,
        "health_check_interval": _HEALTH_SECONDS,
        "max_jobs": 1024,
        "log_results": False,
    }
