"""From a URL to a redis-py connection pool, Sentinel and Cluster included.

All keys of a queue share a Cluster's slot, so a connection only has to find the node that serves it. To its user, a
failover or a move of the slot looks like an outage: the connection breaks, and the next one goes to the right node.
redis-py's Cluster client would route every command anew, and would follow an ASK into a slot that has half moved, where
no script can run.
"""

import asyncio
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import Connection, ConnectionPool
from redis.asyncio.connection import parse_url, to_bool
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.crc import key_slot

from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.keys import Keys
from rollq_schemas.queue.replicas import Address, Sentinels
from rollq_schemas.text import printable, redact_url

DEFAULT_URL = "redis://localhost:6379"

_FORMS = (
    "redis://HOST:PORT[/DB], rediss://..., unix:///PATH or redis+sentinel://HOST:PORT[,HOST:PORT]/SERVICE[/DB], "
    "with any USER:PASSWORD@ before the host, and special characters percent-encoded"
)
# A dead node of a Cluster is given up sooner than a single server, because another node can be tried.
_CONNECT_TIMEOUT, _NODE_SECONDS = 3.0, 2.0
# Newer releases of redis-py have a class for each of these replies, and leave the first word out of the message.
_REDIRECT = re.compile(r"(?:(?:MOVED|ASK) )?(\d+) (\S*):(\d+)")
_UNSETTLED = re.compile(r"TRYAGAIN|CLUSTERDOWN")
# All operands of these commands of arq's are keys. Its others have one key, which comes first.
_ALL_KEYS = ("DEL", "EXISTS", "WATCH")


class Shard:
    """What the connections of one queue have learnt of a server that may be a Cluster."""

    def __init__(self, seed: Address, keys: Keys) -> None:
        self.is_cluster: bool | None = None
        self.keys = keys
        self.slot = key_slot(keys("absent").encode())
        self.seed = seed
        self.nodes = [seed]
        """The first is asked next. Threads share this, so it is replaced and never changed."""


class SentinelAddress(NamedTuple):
    sentinels: list[Address]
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
        shown = printable(redact_url(url), 200) if is_maskable else "the address"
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
            options["connection_class"] = _following_the_slot(options.get("connection_class", Connection), shard)
        return _surviving_resets(ConnectionPool(**options))
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinel_options = {"password": address.password, "socket_timeout": 1.0, "protocol": 2, **tls}
    manager = Sentinels(address.sentinels, sentinel_kwargs=sentinel_options)  # type: ignore[no-untyped-call]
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


def _following_the_slot(base: Any, shard: Shard) -> type:
    """A subclass of one of redis-py's connection classes."""

    class ShardConnection(base):  # type: ignore[misc]
        async def connect(self) -> None:
            if self.is_connected or shard.is_cluster is False:
                return await super().connect()  # type: ignore[no-any-return]
            first, *others = shard.nodes
            # If this try fails in any way, the next one begins with another node.
            shard.nodes = [*others, first]
            try:
                async with asyncio.timeout(_NODE_SECONDS if shard.is_cluster else None):
                    await self._connect_through(first)
            except BaseException:
                await self.disconnect(nowait=True)
                raise
            return None

        async def _connect_through(self, node: Address) -> None:
            self.host, self.port = node
            await super().connect()
            try:
                ranges = await self._ask("CLUSTER", "SLOTS")
            except exceptions.ResponseError as error:
                if shard.is_cluster:
                    raise exceptions.ConnectionError(str(error)) from error
                shard.is_cluster = False
                return
            shard.is_cluster = True
            listed = [((host or b"").decode() or node[0], port) for _, _, *nodes in ranges for host, port, *_ in nodes]
            try:
                await self._ask("EXISTS", shard.keys("absent"))
            except exceptions.ResponseError as error:
                if not (isinstance(error, exceptions.MovedError) or str(error).startswith("MOVED")):
                    raise exceptions.ConnectionError(
                        f"the Cluster does not serve the queue's slot now: {error}"
                    ) from error
                host, _, port = str(error).split()[-1].rpartition(":")
                await self.disconnect(nowait=True)
                self.host, self.port = node = host or node[0], int(port)
                await super().connect()
            shard.nodes = list(dict.fromkeys([node, *listed, shard.seed]))

        async def _ask(self, *command: str) -> Any:
            await self.send_command(*command, check_health=False)
            return await super().read_response()

        async def read_response(self, *args: Any, **options: Any) -> Any:
            try:
                return await super().read_response(*args, **options)
            except exceptions.ResponseError as error:
                if not _is_elsewhere(error, shard.slot):
                    raise
                await self.disconnect(nowait=True)
                if not shard.is_cluster:
                    raise RedisUnavailable("Redis is a Cluster that hides its nodes; allow CLUSTER SLOTS") from error
                raise exceptions.ConnectionError(
                    f"the Cluster does not serve the queue's slot here: {error}"
                ) from error

        def pack_command(self, *args: Any) -> Any:
            """Only arq's commands come through here. Its keys move into the queue's slot, as its transactions need."""
            if shard.is_cluster:
                last = len(args) if args[0] in _ALL_KEYS else 2
                args = (args[0], *(_in_slot(key, shard.keys) for key in args[1:last]), *args[last:])
            return super().pack_command(*args)

    return ShardConnection


def _is_elsewhere(error: exceptions.ResponseError, slot: int) -> bool:
    if redirect := _REDIRECT.fullmatch(str(error)):
        return int(redirect[1]) == slot
    return isinstance(error, exceptions.TryAgainError | exceptions.ClusterDownError) or bool(
        _UNSETTLED.match(str(error))
    )


def _in_slot(key: object, keys: Keys) -> object:
    return keys("arq", key.removeprefix("arq")) if isinstance(key, str) and key.startswith("arq:") else key
