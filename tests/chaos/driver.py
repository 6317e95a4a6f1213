"""`make chaos-jobs`: a storm of faults, then an audit. Processes, Redis Cluster and S3 are real; the engine is not."""

import argparse
import asyncio
import contextlib
import json
import logging
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from rollq import Client
from tests.chaos.trainer import EXPERTS, read_lines
from tests.support.audit import own_folder
from tests.support.cluster import Cluster, cluster
from tests.support.servers import Proxy, free_port
from tests.support.stores import BUCKET, S3Server
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet, worker_command

ROOT = Path(__file__).parents[2]
LEASE = 1.5
NODE_TIMEOUT = 30
WORKERS = 3
LASTING_KEYS = {"history", "control", "counts", "settings", "ended", "groups"}
FAULTS = ("sigkill", "sigstop", "sigterm", "redis_restart", "cut_connections", "trainer_restart", "weight_update")
FAULTS += ("slow_link", "store_failure", "failover")
BUDGET = 500_000
# A process that starts during an outage is right to refuse.
REFUSALS = ("cannot reach Redis", "cannot write to --store")


class Storm:
    def __init__(self, seed, folder, shard, links, s3, client, fleet, environment):
        self.random = random.Random(seed)
        self.folder, self.shard, self.s3, self.client, self.fleet = folder, shard, s3, client, fleet
        *self.links, self.store_link = links
        self.server, self.replica = shard.nodes
        self.may_step_down_at = defaultdict(float)
        self.environment = environment
        self.workers, self.frozen, self.leaving, self.thawings = [], [], [], []
        self.trainer, self.version, self.crashes = None, 0, []

    async def replenish(self):
        """Replace the processes that faults took, and note any that died by itself."""
        for process in [*self.workers, *filter(None, [self.trainer])]:
            if process.process.poll() is not None and not any(words in process.log for words in REFUSALS):
                self.crashes.append(process.log[-2000:])
        self.workers = [worker for worker in self.workers if worker.process.poll() is None]
        while len(self.workers) < WORKERS - min(1, len(self.frozen)):
            name = f"w{len(self.fleet.processes)}"
            options = {"engine": "sim", "name": name, "slots": 64, "lease": LEASE, "grace": 0.2}
            options |= {"sim_step_ms": 1, "sim_experts": f"2x2x{EXPERTS}", "checkpoint_interval": 0.1}
            # The cache is small enough to hold jobs back, and to preempt some.
            options |= {"sim_cache_tokens": 12_288}
            options |= {"store": f"s3://{BUCKET}", "store_above": 12_000}
            self.workers.append(self.fleet.run(worker_command(self.links[0].url, "chaos", **options), self.environment))
            self.workers[-1].name = name
        if self.trainer is None or self.trainer.process.poll() is not None:
            command = [sys.executable, "-m", "tests.chaos.trainer", self.links[0].url, self.folder]
            self.trainer = self.fleet.run(command, self.environment | {"PYTHONPATH": str(ROOT)})

    async def victim(self):
        """A worker that has joined, and by preference one that holds jobs."""

        async def candidates():
            await self.replenish()
            jobs = {w.id.partition("-")[0]: w.jobs for w in (await self.client.status()).workers if w.epoch >= 0}
            joined = [worker for worker in self.workers if worker.name in jobs]
            return [worker for worker in joined if jobs[worker.name]] or joined

        worker = self.random.choice(await until(candidates, 60))
        self.workers.remove(worker)
        return worker

    async def sigkill(self):
        (await self.victim()).signal(signal.SIGKILL)

    async def sigterm(self):
        self.leaving.append(await self.victim())
        self.leaving[-1].signal(signal.SIGTERM)

    async def long_sigstop(self):
        """Frozen in mid-work, until its jobs have ended elsewhere."""
        await self.freeze(await self.victim(), 3 * LEASE)

    async def sigstop(self):
        await self.freeze(await self.victim(), LEASE * self.random.uniform(0.5, 3))

    async def freeze(self, worker, seconds):
        worker.signal(signal.SIGSTOP)
        self.frozen.append(worker)

        async def thaw():
            await asyncio.sleep(seconds)
            worker.signal(signal.SIGCONT)
            self.frozen.remove(worker)
            self.workers.append(worker)

        self.thawings.append(asyncio.create_task(thaw()))

    async def redis_restart(self):
        self.server.kill()
        await asyncio.sleep(self.random.uniform(0, 1.5 * LEASE))
        await asyncio.to_thread(self.server.start)

    async def cut_connections(self):
        for link in self.links:
            link.cut()

    def for_a_while(self, longest, undo):
        async def wait_then_undo():
            await asyncio.sleep(self.random.uniform(0.2, 1) * longest)
            undo()

        self.thawings.append(asyncio.create_task(wait_then_undo()))

    async def slow_link(self):
        for link in self.links:
            link.bytes_per_second = self.random.choice([100_000, 500_000])
            self.for_a_while(2 * LEASE, lambda link=link: setattr(link, "bytes_per_second", None))

    async def store_failure(self):
        """The store hangs, or refuses connections."""
        if self.random.random() < 0.5:
            self.s3.process.send_signal(signal.SIGSTOP)
            self.for_a_while(3 * LEASE, lambda: self.s3.process.send_signal(signal.SIGCONT))
        else:
            self.store_link.is_down = True
            self.store_link.cut()
            self.for_a_while(3 * LEASE, lambda: setattr(self.store_link, "is_down", False))

    async def failover(self):
        """The master steps down, or is killed. Its replica has every write by then, as the guarantee presumes."""
        old, new = self.server, self.replica

        def offset(node):
            return node.admin.info("replication")["master_repl_offset"]

        for link in self.links:
            link.bytes_per_second = None
        await self.shard.settled(replicas=1)
        # Redis refuses a second vote on the same master within twice the node timeout.
        if self.random.random() < 0.5 and time.monotonic() > self.may_step_down_at[old]:
            cluster(new, "FAILOVER")
            self.may_step_down_at[old] = time.monotonic() + 3 * NODE_TIMEOUT
        else:
            old.admin.client_pause(60_000, all=False)
            await until(lambda: offset(new) == offset(old), 60)
            old.kill()
            cluster(new, "FAILOVER", "TAKEOVER")
            await asyncio.to_thread(old.start)
        await until(lambda: old.admin.info("replication")["role"] == "slave", 60)
        self.server, self.replica = new, old

    async def trainer_restart(self):
        self.trainer.signal(signal.SIGKILL)
        self.trainer = None

    async def weight_update(self):
        self.version += 1
        mode = self.random.choice(["interrupt", "interrupt", "drain"])
        await self.client.update_weights(self.version, own_folder(self.folder, self.version), mode=mode, wait=False)

    async def wait_for_the_end(self, jobs):
        """Wait for the last acknowledgement, or until nothing moves any more. The audit judges what is left."""
        last, moved_at = None, time.monotonic()
        while time.monotonic() - moved_at < 30 * LEASE:
            await self.replenish()
            status = await self.client.status()
            now = (status.done, status.queued, status.running, status.unread_bytes, sum(w.jobs for w in status.workers))
            # More endings than jobs are a fault already, and the counts would never settle.
            if now == (jobs, 0, 0, 0, 0) or self.server.admin.xlen("rollq:{chaos}:ended") > jobs:
                return
            last, moved_at = now, moved_at if now == last else time.monotonic()
            await asyncio.sleep(0.1)

    async def keep_pace(self, done):
        """Faults wait for the jobs, for a while, so that they are spread over all of them."""
        for _ in range(100):
            await self.replenish()
            if (await self.client.status()).done >= done:
                return
            await asyncio.sleep(0.1)

    def release(self, jobs):
        (self.folder / "next").write_text(str(jobs))
        (self.folder / "next").replace(self.folder / "released")


def is_a_lapsing_hint(server, key):
    """These were given their time to live before the audit shortened the retention."""
    return key.startswith(("prefix:", "session:")) and server.admin.ttl(f"rollq:{{chaos}}:{key}") != -1


async def audit(storm, jobs):
    """What went wrong, and figures that show that the run was no walk in the park."""
    client, server, problems = storm.client, storm.server, list(storm.crashes)
    problems += [worker.log[-2000:] for worker in storm.leaving if await worker.exit_status() != 0]
    deliveries = read_lines(storm.folder / "deliveries.jsonl")
    digests = defaultdict(set)
    for line in deliveries:
        digests[line["id"]].add(line["digest"])
    endings = Counter(fields["id"] for _, fields in server.admin.xrange("rollq:{chaos}:ended"))
    for id in map(str, range(jobs)):
        if (endings[id], len(digests[id])) != (1, 1):
            problems.append(f"job {id} ended {endings[id]} times, with {len(digests[id])} different results")
    problems += [f"job {line['id']}: {line['problem']}" for line in deliveries if line["problem"]]
    status = await client.status()
    if (counts := (status.done, status.queued, status.running, status.unread_bytes)) != (jobs, 0, 0, 0):
        problems.append(f"done, queued, running and unread bytes are {counts}")

    if not problems:
        await client.configure(retention=0.01)
        await until_status(client, lambda status: not status.done, 300)
        await until(lambda: not server.admin.exists("rollq:{chaos}:trash"), 300)
        # A worker that leaves makes the search for files without an owner due.
        (await storm.victim()).signal(signal.SIGKILL)
        with contextlib.suppress(AssertionError):
            await until(lambda: not storm.s3.names("chaos"), 60)
        problems += [f"the file {name} leaked" for name in storm.s3.names("chaos")]

        def listed():
            return {id.partition("-")[0] for id in server.admin.zrange("rollq:{chaos}:workers", 0, -1)}

        # A count would not do: the killed worker may still be listed in the place of one that has yet to join.
        await until(lambda: listed() == {worker.name for worker in storm.workers}, 60)
        for worker in storm.workers:
            await worker.joined(client, worker.name)
            worker.signal(signal.SIGTERM)
            await worker.exit_status()
        # A killed worker's health key lasts a few seconds, and so does the trainer's request for results.
        await until(lambda: not any(key.startswith(("health", "hungry")) for key in server.keys("chaos")))
        left = sorted(server.keys("chaos") - LASTING_KEYS)
        problems += [f"the key {key} leaked" for key in left if not is_a_lapsing_hint(server, key)]
    unique = {line["id"]: line for line in deliveries}.values()
    figures = {name: sum(line[name] for line in unique) for name in ("continued", "restarted", "mixed")}
    return problems, figures | {"redelivered": len(deliveries) - len(unique)}


async def run(folder, jobs, faults, seed, kinds=FAULTS, environment=None):
    own_folder(folder, 0)
    durable = ("--appendonly", "yes", "--appendfsync", "always", "--cluster-node-timeout", 1000 * NODE_TIMEOUT)
    async with contextlib.AsyncExitStack() as stack:
        shard, s3 = stack.enter_context(Cluster(folder, *durable)), stack.enter_context(S3Server(folder / "s3"))
        # Each node gives clients the port of its proxy as its own, so that they cannot get round it.
        ports = [free_port(), free_port()]
        links = [await stack.enter_async_context(Proxy(shard.add_node(port).port, port)) for port in ports]
        links.append(await stack.enter_async_context(Proxy(s3.port)))
        await shard.form(masters=1)
        client = await stack.enter_async_context(Client(links[0].url, "chaos"))
        fleet = await stack.enter_async_context(Fleet(links[0].url, "chaos", folder))
        await client.configure(result_budget=BUDGET, max_retained=jobs)
        environment = (environment or {}) | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{links[-1].port}"}
        storm, began = Storm(seed, folder, shard, links, s3, client, fleet, environment), time.monotonic()
        plan = [kinds[index % len(kinds)] for index in range(faults)]
        storm.random.shuffle(plan)
        storm.release(0)
        await storm.replenish()
        await client.wait_for_workers(WORKERS, timeout=120)
        for count, fault in enumerate(plan, 1):
            # Jobs are let in as faults go by, so that every fault meets work.
            await storm.keep_pace(jobs * (count - 4) // faults)
            storm.release(jobs * count // faults)
            await asyncio.sleep(storm.random.uniform(0.2, 1.2))
            await getattr(storm, fault)()
            await storm.replenish()
            if count % 20 == 0:
                done, seconds = (await client.status()).done, time.monotonic() - began
                print(f"{count} faults, {done:,} jobs done, {seconds:.0f} s", file=sys.stderr)
        await asyncio.gather(*storm.thawings)

        await storm.wait_for_the_end(jobs)
        problems, figures = await audit(storm, jobs)
        return problems, {"jobs": jobs, "faults": Counter(plan), **figures, "seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--jobs", 200_000), ("--faults", 500), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    logging.getLogger("rollq").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        problems, figures = asyncio.run(run(Path(folder), options.jobs, options.faults, options.seed))
    print(json.dumps(figures), *problems[:20], f"The audit found {len(problems)} problems.", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
