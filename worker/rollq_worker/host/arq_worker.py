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

from rollq_schemas.codec import arq as arq_codec
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.errors import InvalidJob, JobConflict, QueueFull, RollqError
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue import reading, submission
from rollq_schemas.queue.arq import patient_redis, redis_settings
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.keys import Keys
from rollq_schemas.queue.watching import Watcher
from rollq_schemas.results import Result
from rollq_schemas.text import describe
from rollq_worker.host.logs import JobLog, configure_logging
from rollq_worker.host.metrics import Endpoint
from rollq_worker.host.replicas import replica
from rollq_worker.host.worker import Service
from rollq_worker.settings import Settings, StartupError, load_settings

log = logging.getLogger("rollq")

Hook = Callable[[dict[str, Any]], Awaitable[Any]]

_HEALTH_SECONDS = 5
# arq cannot renew its lock, so this is also how long a dead worker's handles stay locked.
_HANDLE_SECONDS = 3600


async def rollout(ctx: dict[str, Any], *given: Any, **fields: Any) -> Result:
    """Submit a `Job`, or a prompt and the job's other fields, under the arq job's id."""
    watcher: Watcher = ctx["rollq_watcher"]
    encoded = encode_job(_as_job(ctx["job_id"], given, fields))
    with watcher.watch() as watch:
        missing = [encoded.job.id]
        while True:
            if missing:
                (outcome,) = await submission.submit(watcher.connection, [encoded])
                if outcome == "conflict":
                    raise JobConflict(f"the id {encoded.job.id!r} is taken by another job", missing)
                if outcome == "full":
                    raise QueueFull("the queue is at its max_queued; enqueue the job again later", missing)
                watch.add(missing)
            results, missing = await watch.next(as_read=True)
            if results:
                return results[0]
            if missing and await reading.inspect(watcher.connection, missing) != [reading.UNKNOWN]:
                raise RollqError(f"the result of {encoded.job.id!r} was read before and has been dropped")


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
        return type("WorkerSettings", (), build(settings, functions, on_startup, on_shutdown) | arq_options)
    except RollqError as error:
        sys.exit(f"rollq worker: {describe(error)}")


async def _least_healthy_replica(settings: Settings) -> Settings:
    """`arq --check` reads one key, and a node is healthy only if all its replicas are."""
    replicas = [replica(settings, index) for index in range(settings.replicas)]
    connection = Connection(settings.redis, settings.queue, patience=0)
    try:
        health = await connection.call("MGET", *(connection.keys("health", one.worker_name) for one in replicas))
    finally:
        await connection.close()
    return replicas[health.index(None) if None in health else 0]


def build(
    settings: Settings,
    functions: tuple[Any, ...] | list[Any] = (),
    on_startup: Hook | None = None,
    on_shutdown: Hook | None = None,
) -> dict[str, Any]:
    """The arguments of `arq.Worker`."""

    async def start(ctx: dict[str, Any]) -> None:
        configure_logging(settings)
        job_log = JobLog(settings)
        service = ctx["rollq_service"] = Service(settings, job_log.start_engine)
        job_log.follow(service)
        ctx["rollq_monitors"] = [job_log]
        ctx["rollq_watcher"] = Watcher(service.connection)
        # A stock arq worker has no other way to be stopped with an exit status.
        service.failed.add_done_callback(lambda _: ctx.get("rollq_stopping") or sys.exit(1))
        try:
            if settings.metrics:
                ctx["rollq_monitors"].append(Endpoint(service))
            await service.start()
        except RollqError as error:
            log.error("%s", describe(error))
            sys.exit(1)
        # What is alive now stays, and walking vLLM's heap would halt the loop at every full collection.
        gc.freeze()
        # A batch in flight would set off many young collections. Full ones stay about as frequent as by default.
        gc.set_threshold(10_000, 2, 2)
        if on_startup is not None:
            await on_startup(ctx)

    async def stop(ctx: dict[str, Any]) -> None:
        if "rollq_service" in ctx:
            ctx["rollq_stopping"] = True
            await ctx["rollq_watcher"].close()
            await asyncio.shield(ctx["rollq_service"].stop())
            gc.unfreeze()  # Or native libraries report their objects as leaked.
            for monitor in ctx["rollq_monitors"]:
                monitor.close()
        if on_shutdown is not None:
            await on_shutdown(ctx)

    keys = Keys(settings.queue)
    codec = {"job_serializer": arq_codec.serialize, "job_deserializer": arq_codec.deserialize}
    return {
        # Every shutdown cancels the handles that wait here, and arq counts each as a try.
        "functions": [func(rollout, name="rollout", timeout=_HANDLE_SECONDS, max_tries=1000), *functions],
        "on_startup": start,
        "on_shutdown": stop,
        "queue_name": keys("arq"),
        "redis_pool": patient_redis(settings.redis, default_queue_name=keys("arq"), **codec),
        "redis_settings": redis_settings(settings.redis),
        "health_check_key": keys("health", settings.worker_name),
        "health_check_interval": _HEALTH_SECONDS,
        "max_jobs": 1024,
        "log_results": False,
        **codec,
    }
