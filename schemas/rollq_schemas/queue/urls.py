"""From a URL to a redis-py connection pool, Sentinel and Cluster included."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import Connection, ConnectionPool
from redis.asyncio.connection import parse_url, to_bool
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.cluster import Shard, following_the_slot
from rollq_schemas.queue.keys import Keys
from rollq_schemas.text import printable, redact

DEFAULT_URL = "redis://localhost:6379"

_FORMS = (
    "redis://HOST:PORT[/DB], rediss://..., unix:///PATH or redis+sentinel://HOST:PORT[,HOST:PORT]/SERVICE[/DB], "
    "with any USER:PASSWORD@ before the host, and special characters percent-encoded"
)
_CONNECT_TIMEOUT = 3.0


class SentinelAddress(NamedTuple):
    sentinels: list[tuple[str, int]]
    service: str
    password: str | None


def parse(url: str) -> tuple[dict[str, Any], SentinelAddress | None]:
    """redis-py's connection options for `url`, and the sentinels if it names any."""
    try:
        scheme, _, rest = url.partition("://")
        if not scheme.endswith("+sentinel"):
            return _options(url), None
        location, _, query = rest.partition("?")
        authority, _, path = location.partition("/")
        login, at, hosts = authority.rpartition("@")
        service, _, database = path.partition("/")
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not service:
            raise ValueError("no service name")
        plain = f"{scheme.removesuffix('+sentinel')}://{login}{at}master/{database}?{query}"
        options = _options(plain)
        for name in ("host", "sentinel_password", "connection_class"):
            options.pop(name, None)
        sentinels = [(address.hostname or "localhost", address.port or 26379) for address in addresses]
        password = dict(parse_qsl(query)).get("sentinel_password")
        return {**options, "ssl": scheme.startswith("rediss")}, SentinelAddress(sentinels, unquote(service), password)
    except (ValueError, AttributeError):
        # The parser's own message can quote part of a password.
        is_maskable = isinstance(url, str) and re.match(r"[^/]*://[^/]", url)
        shown = printable(redact("%20".join(url.split())), 200) if is_maskable else "the address"
        raise RedisUnavailable(f"{shown} is not a Redis URL; write {_FORMS}") from None


def _options(url: str) -> dict[str, Any]:
    options: dict[str, Any] = dict(parse_url(url))
    # redis-py drops a path that is no number, so with a slash too few or too many it would go to localhost.
    if "path" not in options and not re.fullmatch(r"[\d/]*", urlsplit(url).path):
        raise ValueError("no database number")
    options.pop("durable", None)
    if url.lower().startswith("rediss"):
        # redis-py 5 would take a certificate for any host.
        options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    return options


def wants_durability(url: str) -> bool:
    """With `durable=false` in the URL, the user accepts a Redis that can lose the queue."""
    return to_bool(dict(parse_qsl(url.partition("?")[2])).get("durable")) is not False


def shard_of(url: str, keys: Keys) -> Shard:
    options, _ = parse(url)
    return Shard((options.get("host", "localhost"), options.get("port", 6379)), keys)


def make_pool(url: str, shard: Shard) -> ConnectionPool:
    pool = _pool_for(url, shard)
    try:
        # This opens no socket. redis-py would meet an unknown option only at the first command.
        pool.connection_class(**pool.connection_kwargs)
    except TypeError as error:
        raise RedisUnavailable(f"the Redis URL has an unknown option ({error}); correct it") from None
    return pool


def _pool_for(url: str, shard: Shard) -> ConnectionPool:
    options, address = parse(url)
    # Replies are read raw, in the shapes of protocol 2, and the caller sets each deadline.
    options |= {"protocol": 2, "decode_responses": False, "socket_timeout": None, "max_connections": 1 << 20}
    options.setdefault("socket_connect_timeout", _CONNECT_TIMEOUT)
    if address is None:
        if "path" not in options:
            options["connection_class"] = following_the_slot(options.get("connection_class", Connection), shard)
        return _surviving_resets(ConnectionPool(**options))
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinel_options = {"password": address.password, "socket_timeout": 1.0, "protocol": 2, **tls}
    manager = Sentinel(address.sentinels, sentinel_kwargs=sentinel_options)  # type: ignore[no-untyped-call]
    for sentinel in manager.sentinels:
        _surviving_resets(sentinel.connection_pool)
    return _surviving_resets(SentinelConnectionPool(address.service, manager, **options))  # type: ignore[no-untyped-call]


def _surviving_resets(pool: ConnectionPool) -> ConnectionPool:
    """uvloop raises a RuntimeError at a write to a socket that its peer has reset, and redis-py lets that through."""
    base: Any = pool.connection_class

    class ResettableConnection(base):  # type: ignore[misc]
        async def send_packed_command(self, *args: Any, **options: Any) -> None:
            try:
                await super().send_packed_command(*args, **options)
            except RuntimeError as error:
                if "the handler is closed" not in str(error):
                    raise
                raise exceptions.ConnectionError("the connection was reset") from error

    pool.connection_class = ResettableConnection
    return pool
