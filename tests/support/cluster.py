"""A real Redis Cluster on loopback."""

import contextlib

from redis.crc import key_slot
from redis.exceptions import BusyLoadingError

from tests.support.servers import RedisServer, free_port
from tests.support.waiting import until

SLOTS = 16_384


def cluster(node, *words):
    """The raw reply to a CLUSTER command, which redis-py would otherwise parse for some."""
    return node.admin.execute_command("CLUSTER", *words)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, *options):
        super().__init__()
        self.nodes = []
        self._folder, self._options = folder, options

    def add_node(self, public_port=None):
        """Clients are sent to `public_port`, where a proxy may stand."""
        bus = free_port()
        options = ["--cluster-enabled", "yes", "--cluster-port", bus, "--repl-diskless-sync-delay", 0, "--save", ""]
        options += ["--cluster-announce-port", public_port] if public_port else []
        node = self.enter_context(RedisServer(self._folder / f"node{len(self.nodes)}", *options, *self._options))
        node.id, node.bus = cluster(node, "MYID"), bus
        self.nodes.append(node)
        return node

    async def form(self, masters):
        """The first nodes share out the slots. Each further one follows a master."""
        for index, node in enumerate(self.nodes[:masters]):
            cluster(node, "ADDSLOTSRANGE", SLOTS * index // masters, SLOTS * (index + 1) // masters - 1)
            cluster(node, "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            cluster(self.nodes[0], "MEET", "127.0.0.1", node.port, node.bus)
        await until(lambda: all(other.id in cluster(node, "NODES") for node in self.nodes for other in self.nodes))
        for index, node in enumerate(self.nodes[masters:]):
            cluster(node, "REPLICATE", self.nodes[index].id)
        await self.settled(len(self.nodes) - masters)

    async def settled(self, replicas):
        def is_settled(node):
            is_linked = node.admin.info("replication").get("master_link_status", "up") == "up"
            knows_replicas = cluster(node, "NODES").count("slave") == replicas
            return is_linked and knows_replicas and "cluster_state:ok" in cluster(node, "INFO")

        def are_settled():
            with contextlib.suppress(BusyLoadingError):
                return all(map(is_settled, self.nodes))

        await until(are_settled, 60)

    def owner(self, queue):
        slot = key_slot(queue.encode())
        alive = next(node for node in self.nodes if node.process.poll() is None)
        id = next(master[2] for first, last, master, *_ in cluster(alive, "SLOTS") if first <= slot <= last)
        return next(node for node in self.nodes if node.id == id)

    def queue_on(self, node):
        return next(name for name in (f"q{index}" for index in range(100)) if self.owner(name) is node)
