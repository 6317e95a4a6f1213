"""Whether a Redis server can hold a queue, and what its settings put at risk."""

import sys
from typing import NamedTuple

from redis.exceptions import NoPermissionError, ResponseError

from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.connection import Connection, as_dict


class Risk(NamedTuple):
    is_certain: bool
    """This is False if the server hides the setting, which may then be fine."""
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
    return [*_eviction(info), *_persistence(info)]


def _eviction(info: dict[str, str]) -> list[Risk]:
    policy = info.get("maxmemory_policy")
    if policy is None:
        return [Risk(False, "Redis's eviction policy is unknown; make sure that it is noeviction")]
    if policy != "noeviction":
        return [Risk(True, f"Redis's policy {policy} may evict rollq's keys; set maxmemory-policy noeviction")]
    return []


def _persistence(info: dict[str, str]) -> list[Risk]:
    if "aof_enabled" not in info:
        return [Risk(False, "Redis's persistence is unknown; make sure that appendonly is on")]
    if info["aof_enabled"] == "0":
        return [Risk(True, "Redis has no append-only file, so a restart loses jobs; set appendonly yes")]
    return []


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
