"""Redis Cluster. All keys of a queue share a slot, so a connection only has to find the node that serves it.

To its user, a failover or a move of the slot looks like an outage: the connection breaks, and the next one goes to the
right node. Nothing follows an ASK, because a script cannot run while its keys are split between two nodes.
"""

import asyncio
import re
from typing import Any

from redis import exceptions
from redis.crc import key_slot

from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.queue.keys import Keys

Address = tuple[str, int]

_NODE_SECONDS = 2.0
# Newer releases of redis-py have a class for each of these replies, and leave the first word out of the message.
_REDIRECT = re.compile(r"(?:(?:MOVED|ASK) )?(\d+) (\S*):(\d+)")
_UNSETTLED = re.compile(r"TRYAGAIN|CLUSTERDOWN")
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


def following_the_slot(base: Any, shard: Shard) -> type:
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
