"""The Redis client that arq's own loop uses. With the stock one, an outage or a full Redis ends the worker."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any

from arq.connections import ArqRedis, RedisSettings
from redis.asyncio.client import Pipeline
from redis.exceptions import RedisError, ResponseError, WatchError

from rollq_schemas.codec.arq import deserialize, serialize
from rollq_schemas.queue.connection import Connection, is_out_of_memory, is_passing
from rollq_schemas.queue.keys import Keys
from rollq_schemas.queue.urls import make_pool, parse, shard_of

_RETRY_SECONDS = 0.5
_REPLY_TIMEOUT = 30.0
_HEALTH_AT_MAXMEMORY = "#!lua flags=allow-oom\nreturn redis.call('PSETEX', KEYS[1], ARGV[1], ARGV[2])"


def _can_wait_out(error: BaseException) -> bool:
    return is_passing(error) or is_out_of_memory(error)


async def _cancellably(command: Awaitable[Any]) -> Any:
    """redis-py sends with `asyncio.wait_for`, which on Python 3.11 swallows a cancellation that comes as it ends.

    arq cancels its loop just once, so the worker would run on after SIGTERM.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        return await command
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


class _PatientPipeline(Pipeline):
    async def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        # arq takes None to mean that the job is gone, and tries again at its next poll.
        try:
            return await _cancellably(super().immediate_execute_command(*args, **options))  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            if not (is_passing(error) or isinstance(error, WatchError)):
                raise
            return None

    async def execute(self, raise_on_error: bool = True) -> Any:
        commands, watching = list(self.command_stack), self.watching
        if commands and commands[0][0][0] == "INFO":
            # arq only logs this at start-up, and neither fakeredis nor a strict ACL allows it.
            await self.reset()  # type: ignore[no-untyped-call]
            return [{}, {}, {}, "?"]
        while True:
            try:
                return await _cancellably(super().execute(raise_on_error))
            except (RedisError, OSError) as error:
                if not _can_wait_out(error):
                    raise
                if watching:
                    raise WatchError from error
            await asyncio.sleep(_RETRY_SECONDS)
            self.command_stack = list(commands)


class PatientRedis(ArqRedis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Any:
        return _PatientPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        while True:
            try:
                return await _cancellably(super().execute_command(*args, **options))  # type: ignore[no-untyped-call]
            except (RedisError, OSError) as error:
                if args[0] == "DEL":
                    return 0  # arq deletes its health key at shutdown, and that key expires anyway.
                if not _can_wait_out(error):
                    raise
                if args[0] == "PSETEX" and is_out_of_memory(error):
                    args = ("EVAL", _HEALTH_AT_MAXMEMORY, 1, *args[1:])
                    continue
                if isinstance(error, ResponseError):
                    with contextlib.suppress(RedisError, OSError):
                        await self.connection_pool.disconnect(inuse_connections=False)
            await asyncio.sleep(_RETRY_SECONDS)


def arq_connection(url: str, queue: str, worker_name: str) -> dict[str, Any]:
    """The arguments of `arq.Worker` that say where its keys are, and how its records are encoded."""
    keys = Keys(queue)
    pool = make_pool(url, shard_of(url, keys))
    pool.connection_kwargs["socket_timeout"] = _REPLY_TIMEOUT
    codec: dict[str, Any] = {"job_serializer": serialize, "job_deserializer": deserialize}
    return codec | {
        "queue_name": keys("arq"),
        "health_check_key": keys("health", worker_name),
        "redis_pool": PatientRedis(pool, default_queue_name=keys("arq"), **codec),
    }


async def settings_for_checking(url: str, queue: str) -> RedisSettings:
    """`arq --check` makes a connection of its own, which is given the server that has the queue now.

    It would follow no redirection of a Cluster, and would drop the TLS options behind a Sentinel.
    """
    (options, _), connection = parse(url), Connection(url, queue, patience=0)
    try:
        host, port = ("", 0) if "path" in options else await connection.node()
    finally:
        await connection.close()
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    return RedisSettings(
        host=host,
        port=port,
        unix_socket_path=options.get("path"),
        database=options.get("db", 0),
        username=options.get("username"),
        password=options.get("password"),
        ssl=bool(tls),
        conn_retries=1,
        **{name: value for name, value in tls.items() if name in RedisSettings.__dataclass_fields__},
    )
