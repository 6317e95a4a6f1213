"""A master, its replicas and a Sentinel, and the ways in which they fail over."""

import asyncio
import contextlib
from pathlib import Path

import redis

from tests.support.servers import RedisServer
from tests.support.waiting import until

_QUICK = ("--repl-diskless-sync-delay", 0, "--appendfsync", "everysec")


class Replicated:
    def __init__(self, folder, replicas=1):
        self._folder, self._count, self._stack = Path(folder), replicas, contextlib.ExitStack()

    async def __aenter__(self):
        self.nodes = [self._start(f"node{index}", *_QUICK) for index in range(1 + self._count)]
        self.master, *self.replicas = self.nodes
        await self.rejoin()
        # A busy machine must not cause failovers of its own, so every one is asked for.
        lines = [f"monitor main 127.0.0.1 {self.master.port} 1", "down-after-milliseconds main 60000"]
        (config := self._folder / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in lines))
        self.sentinel = self._start("sentinel", "--sentinel", config=config)
        # By default it would look at the replicas only every ten seconds.
        self.sentinel.admin.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", 500)
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"
        await self.settled()
        return self

    async def __aexit__(self, *_):
        self._stack.close()

    def _start(self, name, *options, **more):
        return self._stack.enter_context(RedisServer(self._folder / name, *options, **more))

    async def rejoin(self):
        """Make every other node a replica, and wait until it has caught up."""
        for node in self.replicas:
            if node.process.poll() is not None:
                await asyncio.to_thread(node.start)
            node.admin.config_set("masterauth", "", "masteruser", "")
            node.admin.replicaof("127.0.0.1", self.master.port)

        def in_sync():
            info = self.master.admin.info("replication")
            return [info.get(f"slave{index}", {}).get("state") for index in range(self._count)] == [
                "online"
            ] * self._count

        await until(in_sync, 120)

    async def settled(self):
        """Until the Sentinel knows every replica, and is through with the last failover."""

        def is_ready():
            watched = self.sentinel.admin.sentinel_slaves("main")
            linked = [one for one in watched if one.get("master-link-status") == "ok" and one["flags"] == "slave"]
            return len(linked) == self._count and self.sentinel.admin.sentinel_master("main")["flags"] == "master"

        await until(is_ready, 120)

    def cut_replication(self):
        """The replicas cannot log in again until `rejoin`."""
        for node in self.replicas:
            node.admin.config_set("masteruser", "nobody", "masterauth", "wrong")
        self.master.admin.client_kill_filter(_type="slave")

    async def fail_over(self, *, kill=False):
        """Returns once the Sentinel names another master. Unless it is killed, the old one goes on taking writes."""
        old = self.master
        if kill:
            old.kill()

        def has_moved():
            if (port := self.sentinel.admin.sentinel_get_master_addr_by_name("main")[1]) != old.port:
                return port
            # It refuses while a failover is under way, and while it has no fresh news of a replica.
            with contextlib.suppress(redis.ResponseError):
                self.sentinel.admin.execute_command("SENTINEL", "FAILOVER", "main")
            return None

        port = await until(has_moved, 120)
        self.master = next(node for node in self.nodes if node.port == port)
        self.replicas = [node for node in self.nodes if node is not self.master]

    async def lose_writes(self, until_written):
        """Fail over to a replica that lacks all that is written until the awaitable is done."""
        self.cut_replication()
        await until_written
        await self.fail_over(kill=True)
