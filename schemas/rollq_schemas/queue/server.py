"""Whether a Redis server can hold a queue, and what its settings put at risk."""

import sys
from typing import NamedTuple

from redis.exceptions import NoPermissionError, ResponseError

from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.connection import Connection, as_dict

_PERSIST = "set appendonly yes (`redis-cli CONFIG SET appendonly yes`)"
_NEVER_EVICT = "set maxmemory-policy noeviction (`redis-cli CONFIG SET maxmemory-policy noeviction`)"


class Risk(NamedTuple):
    is_certain: bool
    """A certain risk is refused. This is False if the server hides the setting, or the risk may pass."""
    message: str


async def check_server(connection: Connection) -> list[Risk]:
    """Raises `RedisUnavailable` for a server that cannot work."""
    await connection.call("PING")
    info = await server_info(connection)
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise RedisUnavailable(f"{connection.address} is a Sentinel; write redis+sentinel://HOST:PORT/SERVICE")
    if int(info.get("redis_version", "7").partition(".")[0]) < 7:
        raise RedisUnavailable(f"Redis at {connection.address} is {info['redis_version']}; rollq needs 7 or later")
    connection.has_script_flags = await _knows_script_flags(connection)
    return [*_eviction(info), *await _persistence(connection, info)]


def _eviction(info: dict[str, str]) -> list[Risk]:
    policy = info.get("maxmemory_policy")
    if policy is None:
        return [Risk(False, "Redis's eviction policy is unknown; make sure that it is noeviction")]
    if policy != "noeviction":
        return [Risk(True, f"Redis's policy {policy} may evict rollq's keys; {_NEVER_EVICT}")]
    return []


async def _persistence(connection: Connection, info: dict[str, str]) -> list[Risk]:
    if info.get("aof_enabled") == "1" or info.get("connected_slaves", "0") != "0" or info.get("role") == "slave":
        return []
    if "aof_enabled" not in info or "connected_slaves" not in info:
        return [Risk(False, "Redis's persistence is unknown; make sure that it has appendonly on, or a replica")]
    # Redis keeps its replication backlog for an hour after its last replica has left, or after a failover. Meanwhile
    # workers and trainers must be able to join a queue that is under way.
    if info.get("repl_backlog_active") == "1" and await connection.call("EXISTS", connection.keys("control")):
        return [Risk(False, "Redis's replica is away and it has no append-only file; bring the replica back")]
    return [Risk(True, "Redis has no append-only file and no replica, so a crash loses the queue; " + _PERSIST)]


async def server_info(connection: Connection) -> dict[str, str]:
    """The reply to INFO. It is empty where the server hides it, as hosted ones and strict ACLs do."""
    try:
        text: bytes = await connection.call("INFO")
    except ResponseError:
        return {}
    except RedisUnavailable as error:
        if isinstance(error.__cause__, NoPermissionError):
            return {}
        raise
    return as_dict([part for line in text.splitlines() if b":" in line for part in line.split(b":", 1)])


async def free_memory(connection: Connection) -> int | None:
    """The bytes left under `maxmemory`, or None if the server does not say."""
    info = await server_info(connection)
    if "maxmemory" not in info:
        return None
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    return (int(info["maxmemory"]) or sys.maxsize) - used


async def _knows_script_flags(connection: Connection) -> bool:
    try:
        await connection.call("EVAL", "#!lua flags=no-writes\nreturn 1", 0)
    except ResponseError:
        return False
    return True
