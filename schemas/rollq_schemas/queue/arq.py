"""The arq side of a queue: its serializer, and the Redis client of arq's own loop.

Records are MessagePack, with jobs and results in their own formats. With arq's stock client, an outage or a full Redis
would end the worker, so this one waits them out.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any

import msgspec
import numpy as np
from arq.connections import ArqRedis, RedisSettings
from redis.asyncio.client import Pipeline
from redis.exceptions import RedisError, ResponseError, WatchError

from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.codec.results import decode_result, encode_result
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.jobs import Job
from rollq_schemas.queue.connection import Connection, is_out_of_memory, is_passing
from rollq_schemas.queue.keys import Keys
from rollq_schemas.queue.urls import make_pool, parse, shard_of
from rollq_schemas.results import Result
from rollq_schemas.text import describe

# This is as often as arq polls its queue.
_RETRY_SECONDS = 0.5
# arq sets no timeout, so a connection that has died in silence would stop its loop for good.
_REPLY_TIMEOUT = 30.0
# A worker is still healthy when Redis is full, so its health key must be written even then.
_HEALTH_AT_MAXMEMORY = "#!lua flags=allow-oom\nreturn redis.call('PSETEX', KEYS[1], ARGV[1], ARGV[2])"
_JOB, _RESULT, _ERROR = 1, 2, 3
# Pickle's first byte is also MessagePack's empty map, which arq never writes.
_PICKLE_START = b"\x80"


def serialize(data: dict[str, Any]) -> bytes:
    return msgspec.msgpack.encode(_wrap(data))


def deserialize(payload: bytes) -> dict[str, Any]:
    if payload.startswith(_PICKLE_START):
        raise CorruptRecord("rollq does not load pickles; give arq the serializer in rollq.integrations.arq")
    return msgspec.msgpack.decode(payload, type=dict[str, Any], ext_hook=_unwrap)


def _wrap(value: object) -> object:
    match value:
        case Job():
            return msgspec.msgpack.Ext(_JOB, encode_job(value).payload)
        case Result():
            return msgspec.msgpack.Ext(_RESULT, encode_result(value))
        case BaseException():
            return msgspec.msgpack.Ext(_ERROR, describe(value.__cause__ or value).encode())
        case np.ndarray() | np.generic():
            return value.tolist()
        case dict():
            return {key: _wrap(item) for key, item in value.items()}
        case list() | tuple():
            return [_wrap(item) for item in value]
    return value


def _unwrap(code: int, data: memoryview) -> object:
    if code == _JOB:
        return decode_job(bytes(data))
    if code == _RESULT:
        return decode_result(bytes(data))
    if code == _ERROR:
        return RollqError(bytes(data).decode(errors="replace"))
    raise CorruptRecord(f"an arq record holds the unknown extension type {code}")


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


class _RetryingPipeline(Pipeline):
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


class RetryingRedis(ArqRedis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Any:
        return _RetryingPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)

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
        "redis_pool": RetryingRedis(pool, default_queue_name=keys("arq"), **codec),
    }


async def settings_for_checking(url: str, queue: str) -> RedisSettings:
    """`arq --check` makes a connection of its own, which is given the server that has the queue now.

    It would follow no redirection of a Cluster, and would drop the TLS options behind a Sentinel.
    """
    (options, _), connection = parse(url), Connection(url, queue, outage_timeout=0)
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
