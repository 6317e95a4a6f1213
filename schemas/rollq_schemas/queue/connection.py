"""Talking to Redis through restarts, dropped connections and failovers.

Every command sent here is safe to repeat, so a call whose reply is lost is simply sent again. A durable call
returns only once the replicas have its writes, by the rules of replicas.py.
"""

import asyncio
import contextlib
import inspect
import logging
import math
import random
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import hiredis
import numpy as np
from redis import exceptions
from redis.asyncio import ConnectionPool

from rollq_schemas.codec.envelope import Buffer, Parts, Payload, chunks
from rollq_schemas.errors import RedisUnavailable, RollqError
from rollq_schemas.queue.keys import Keys
from rollq_schemas.queue.replicas import Replicas, Sentinels
from rollq_schemas.queue.urls import Shard, make_pool, shard_of
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import describe, redact_url

log = logging.getLogger("rollq")

RedisCommand = Sequence[str | Payload | int | float]

# Larger values are sent and fetched in pieces, so that they are not copied whole and do not hold the event loop.
WRITE_BYTES = 1024 * 1024
READ_BYTES = 4 * 1024 * 1024

_pack: Any = hiredis.pack_command
# Older releases of redis-py need a command's name to hand out a connection, and newer ones warn if they get one.
_NAME = inspect.signature(ConnectionPool.get_connection).parameters.get("command_name")
_POOL_NEEDS_A_NAME = _NAME is not None and _NAME.default is _NAME.empty
# A call may take this long, and longer by the time that a slow link needs for the bytes that are under way.
_REPLY_TIMEOUT, _SLOWEST_BYTES_PER_SECOND, _MOST_BYTES_UNDER_WAY = 5.0, 2_000_000, 16 * 1024 * 1024
# Redis serves one call at a time, so more sockets would only use up descriptors.
_MAX_CALLS_AT_ONCE = 32
_SECONDS_BETWEEN_WARNINGS = 30.0
_PASSING_REPLIES = ("MASTERDOWN", "UNBLOCKED", "BUSY ", "NOREPLICAS", "MISCONF", "Link with MASTER", "WAIT cannot")
_INFO_SECONDS = 1.0
# WAIT covers only what its own connection has written, and a repeated call may find that it has nothing to write.
_ANY_WRITE = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], 1) redis.call('DEL', KEYS[1])"


class RedisFull(RollqError):
    """Redis is at `maxmemory` and refused a write."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, exceptions.ResponseError) and "'maxmemory'" in str(error)


def is_passing(error: BaseException) -> bool:
    """Whether the same call may succeed once Redis is back."""
    if isinstance(error, exceptions.AuthenticationError | RollqError):
        return False
    if isinstance(error, exceptions.ResponseError):
        return isinstance(error, exceptions.ReadOnlyError) or str(error).startswith(_PASSING_REPLIES)
    return isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError)


def as_dict(flat: Sequence[bytes]) -> dict[str, str]:
    """A reply that alternates names and values."""
    texts = [item.decode(errors="replace") for item in flat]
    return dict(zip(texts[::2], texts[1::2], strict=True))


def free_memory(info: Mapping[str, str]) -> int | None:
    if "maxmemory" not in info:
        return None
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    return (int(info["maxmemory"]) or sys.maxsize) - used


def _buffers(commands: Sequence[RedisCommand]) -> Iterator[Buffer]:
    """The commands in Redis's protocol, with their payloads left where they are."""
    for command in commands:
        yield b"*%d\r\n" % len(command)
        for operand in command:
            data = operand if isinstance(operand, bytes | Parts) else str(operand).encode()
            yield b"$%d\r\n" % len(data)
            yield from data.buffers if isinstance(data, Parts) else [data]
            yield b"\r\n"


def _renewal(limit: asyncio.Timeout, seconds: float) -> Callable[[], None]:
    """A large write may take any time on a slow link, as long as it keeps moving."""
    return lambda: limit.reschedule(asyncio.get_running_loop().time() + seconds)


async def _exchange(
    socket: Any, commands: Sequence[RedisCommand], on_piece: Callable[[], None] | None = None
) -> list[Any]:
    # redis-py's client packs in Python and probes each connection first, which doubles a call's cost.
    if on_piece is not None:
        for piece in chunks(Parts(list(_buffers(commands))), WRITE_BYTES):
            await socket.send_packed_command([piece], False)
            on_piece()
            # A socket that takes all it is given never makes its writer wait.
            await asyncio.sleep(0)
    elif commands:
        await socket.send_packed_command([b"".join(_pack(tuple(command)) for command in commands)], False)
    return [await socket.read_response() for _ in commands]


class Connection:
    """One queue on one Redis. `outage_timeout` is how long an outage may last before a call raises."""

    def __init__(self, url: str, queue: str, outage_timeout: float, shard: Shard | None = None) -> None:
        self.keys = Keys(queue)
        self.shard = shard or shard_of(url, self.keys)
        self._url, self._pool = url, make_pool(url, self.shard)
        self.address = redact_url(url)
        self.interruptions = 0
        """The number of failed calls. When it rises, a reply was missed, or Redis may have lost writes."""
        self.outages = 0
        """The number of further tries that failed too. A connection that has only gone stale causes none."""
        self.has_script_flags = True
        """Whether the server accepts flags at the top of a script, as `Queue.ready` found. fakeredis does not."""
        self.outage_timeout = outage_timeout
        self._idle: list[Any] = []
        self._room = asyncio.Semaphore(_MAX_CALLS_AT_ONCE)
        self._reached = False
        self._warned_at: float | None = None
        self._replicas = Replicas(self.address)
        self._sentinels: Sentinels | None = getattr(self._pool, "sentinel_manager", None)
        self._info: dict[str, str] = {}
        self._info_due = 0.0

    def twin(self, patience: float = 1.0) -> "Connection":
        """A connection to the same queue for another event loop. It waits out no outage."""
        twin = Connection(self._url, self.keys.queue, 0, self.shard)
        twin.has_script_flags, twin._replicas = self.has_script_flags, Replicas(self.address, patience)
        return twin

    async def info(self, *, afresh: bool = False) -> dict[str, str]:
        """The reply to INFO, up to a second old. It is empty where the server hides it, as strict ACLs do."""
        if afresh or time.monotonic() >= self._info_due:
            self._info_due = 0.0
            await self.call_all([], is_durable=True)
        return self._info

    async def call(self, *command: str | bytes | int | float, block: float = 0, size: int = 0) -> Any:
        """The raw reply. `block` is how long the command may block, `size` the bytes it moves."""
        return (await self.call_all([command], block=block, size=size))[0]

    async def call_all(
        self, commands: Sequence[RedisCommand], *, block: float = 0, size: int = 0, is_durable: bool = False
    ) -> list[Any]:
        """Send the commands in one round trip."""
        timeout = _REPLY_TIMEOUT + block + min(size, _MOST_BYTES_UNDER_WAY) / _SLOWEST_BYTES_PER_SECOND
        failing_since: float | None = None
        while True:
            try:
                async with contextlib.nullcontext() if block else self._room, asyncio.timeout(timeout) as limit:
                    replies = await self._send(
                        commands, _renewal(limit, timeout), size, is_durable, bool(failing_since)
                    )
            except (exceptions.RedisError, OSError) as error:
                self.outages += failing_since is not None
                failing_since = failing_since or time.monotonic()
                await self._wait_out(error, time.monotonic() - failing_since)
                # The reply may be larger than the caller expected, so the next try gets more time.
                timeout *= 1.5 if isinstance(error, TimeoutError) and timeout < 60 else 1
            else:
                self._reached = True
                if failing_since and self._warned_at:
                    self._warned_at = None
                    log.warning("Redis at %s answers again", self.address)
                return replies

    async def read_string(self, key: str, pulse: Pulse | None = None) -> Buffer:
        """A value of any size, which must not change meanwhile. It is empty if the key is or goes missing."""
        try:
            first, size = await self.call_all([("GETRANGE", key, 0, READ_BYTES - 1), ("STRLEN", key)], size=READ_BYTES)
        except exceptions.ResponseError as error:
            if str(error).startswith("WRONGTYPE"):
                return b""
            raise
        if size == len(first):
            return bytes(first)
        value = np.empty(size, np.uint8)
        for start in range(0, size, READ_BYTES):
            end = min(start + READ_BYTES, size)
            piece = await self.call("GETRANGE", key, start, end - 1, size=READ_BYTES) if start else first
            if len(piece) != end - start:
                return b""
            value[start:end] = np.frombuffer(piece, np.uint8)
            if pulse is not None:
                pulse.beat()
        return value.data.toreadonly()

    async def scan(self, family: str) -> AsyncIterator[list[str]]:
        """The members of a family of keys, a page at a time. One may come twice."""
        prefix, cursor, interruptions = self.keys(family), b"0", self.interruptions
        while True:
            # SCAN names no key, so only the second command finds out that a Cluster has moved the queue.
            page = ("SCAN", cursor, "MATCH", prefix + "*", "COUNT", 2000)
            (cursor, keys), _ = await self.call_all([page, ("EXISTS", self.keys("absent"))])
            if interruptions != self.interruptions:
                # A cursor means nothing to another server.
                interruptions, cursor = self.interruptions, b"0"
                continue
            yield [key.decode(errors="replace").removeprefix(prefix) for key in keys]
            if int(cursor) == 0:
                return

    async def node(self) -> tuple[str, int]:
        """The server that has the queue now, to which Sentinel or a Cluster has led."""
        await self.call("PING")
        return self._idle[-1].host, self._idle[-1].port

    async def close(self) -> None:
        await self._pool.disconnect()
        if self._sentinels:
            await self._sentinels.close()

    async def _send(
        self, commands: Sequence[RedisCommand], renew: Callable[[], None], size: int, is_durable: bool, is_repeat: bool
    ) -> list[Any]:
        socket, wait = self._idle.pop() if self._idle else await self._connect(), None
        try:
            if self._sentinels:
                self._sentinels.check((socket.host, socket.port))
            if is_durable and time.monotonic() >= self._info_due:
                self._replicas.note(await self._read_info(socket))
            more: list[RedisCommand] = []
            if is_durable and commands and self._replicas.expected:
                wait, history = self._replicas.command()
                more = [("EVAL", _ANY_WRITE, 1, self.keys("staged")), wait] if is_repeat else [wait]
            replies = await _exchange(socket, [*commands, *more], renew if size > WRITE_BYTES else None)
            if wait and replies[-1] < wait[1]:
                await self._replicas.until_replicated(history, partial(self._wait_again, socket, wait, renew))
        except BaseException as error:
            is_in_step = len(commands) == 1 and not wait
            if is_in_step and isinstance(error, exceptions.ResponseError) and not is_passing(error):
                self._idle.append(socket)
            else:
                await self._discard([socket])
            raise
        self._idle.append(socket)
        return replies[: len(commands)]

    async def _wait_again(
        self, socket: Any, wait: RedisCommand, renew: Callable[[], None]
    ) -> tuple[dict[str, str], int]:
        (count,) = await _exchange(socket, [wait])
        renew()
        if self._sentinels:
            await self._sentinels.confirm((socket.host, socket.port))
        return await self._read_info(socket), count

    async def _read_info(self, socket: Any) -> dict[str, str]:
        try:
            (text,) = await _exchange(socket, [("INFO",)])
        except exceptions.ResponseError as error:
            if is_passing(error):
                raise
            text = b""
        self._info = as_dict([part for line in text.splitlines() if b":" in line for part in line.split(b":", 1)])
        # Redis logs every refusal, so a server that hides it is not asked again.
        self._info_due = time.monotonic() + _INFO_SECONDS if text else math.inf
        return self._info

    async def _connect(self) -> Any:
        pool: Any = self._pool
        return await (pool.get_connection("_") if _POOL_NEEDS_A_NAME else pool.get_connection())

    async def _discard(self, sockets: list[Any]) -> None:
        for socket in sockets:
            await socket.disconnect(nowait=True)
            await self._pool.release(socket)

    async def _wait_out(self, error: Exception, lasted: float) -> None:
        """Pause before the next try, or raise if there should be none."""
        if is_out_of_memory(error):
            raise RedisFull(f"Redis at {self.address} is at its maxmemory") from error
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
            raise RedisUnavailable(
                f"Redis at {self.address} refuses this user ({describe(error)}); check the URL's user and "
                "password, and the user's ACL rules"
            ) from error
        if not is_passing(error):
            raise error
        self.interruptions, self._info_due = self.interruptions + 1, 0.0
        loading = isinstance(error, exceptions.BusyLoadingError)
        is_replicated = self.shard.is_cluster or (self._sentinels and self._sentinels.has_answered)
        is_moving = is_replicated and "CERTIFICATE_VERIFY_FAILED" not in str(error)
        if lasted >= self.outage_timeout or not (self._reached or loading or is_moving):
            raise RedisUnavailable(
                f"cannot reach Redis at {self.address} ({describe(error)}); start it or correct the URL"
            ) from error
        now = time.monotonic()
        if lasted > 1 and (self._warned_at is None or now - self._warned_at > _SECONDS_BETWEEN_WARNINGS):
            self._warned_at = now
            log.warning("Redis at %s does not answer (%s); still trying", self.address, describe(error))
        # After a restart or a failover, the idle connections are of no use either.
        stale, self._idle = self._idle, []
        await self._discard(stale)
        await asyncio.sleep(min(0.02 + lasted / 4, 0.5) * random.uniform(0.5, 1))
