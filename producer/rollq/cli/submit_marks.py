"""How `collect` knows that `submit` is not through: it may be waiting for room, or may have been stopped."""

from typing import Literal

from rollq_schemas.queue.connection import Connection

_KEPT_SECONDS = 7 * 86_400
_SILENCE_SECONDS = 15


def _key(connection: Connection, tag: str) -> str:
    return connection.keys("submitting", tag)


async def begin(connection: Connection, tag: str) -> None:
    await connection.call("SET", _key(connection, tag), 1, "EX", _KEPT_SECONDS)


async def renew(connection: Connection, tag: str) -> None:
    # Unlike SET, this works at maxmemory.
    await connection.call("EXPIRE", _key(connection, tag), _KEPT_SECONDS)


async def end(connection: Connection, tag: str) -> None:
    await connection.call("UNLINK", _key(connection, tag))


async def read(connection: Connection, tag: str) -> Literal["through", "working", "stopped"]:
    if (left := await connection.call("TTL", _key(connection, tag))) < 0:
        return "through"
    return "working" if _KEPT_SECONDS - left <= _SILENCE_SECONDS else "stopped"
