"""`make chaos`: a training loop with agents goes through a storm of faults, under rollq's default settings.

The processes, the Sentinel and its Redis servers are real, and the engine is simulated. Nothing mends anything but a
supervisor, which starts again what a fault has ended.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from rollq import Client
from tests.chaos import processes
from tests.chaos.agent_trainer import EXPERTS, GROUP_SIZE, turns_of
from tests.chaos.trainer import read_lines
from tests.support.sentinel import Replicated
from tests.support.servers import Balancer, free_port
from tests.support.waiting import until

WORKERS = 3
# Each kind has this share of a hundred faults.
FAULTS = {
    "preempted_worker": 16,
    "killed_worker": 8,
    "frozen_worker": 8,
    "slow_worker": 9,
    "full_disk": 9,
    "killed_gateway": 9,
    "drained_gateway": 10,
    "killed_trainer": 4,
    "cut_connections": 11,
    "full_redis": 5,
    "lossy_failover": 3,
    "planned_failover": 4,
    "crashed_master": 2,
    "restarted_master": 2,
}
# A run that makes no step for this long would have needed a person.
STALL_SECONDS = 180


class Storm:
    def __init__(self, folder, redis, client, ports, balancer, seed, tasks, batch_size):
        self.folder, self.redis, self.client, self.random = folder, redis, client, random.Random(seed)
        self.ports, self.problems, self.figures = ports, [], Counter()
        self._trainers_arguments = redis.url, balancer, ports, folder, tasks, batch_size
        self._numbers, self.all = itertools.count(), []
        self.workers, self.gateways, self.trainer, self._afflicted = [], dict.fromkeys(ports), None, set()
        self._redis_turn, self._gateways_turn = asyncio.Lock(), asyncio.Lock()
        self.steps, self._read_bytes, self._stepped_at = {}, 0, time.monotonic()

    def start(self, program, *arguments):
        name = f"{program.__name__}{next(self._numbers)}"
        arguments += ("--name", name) if program is processes.worker else ()
        self.all.append(processes.Process(self.folder / f"{name}.log", program, *arguments))
        return self.all[-1]

    async def supervise(self):
        """Returns when the trainer has ended by itself."""
        queue = ("--redis", self.redis.url, "--queue", "chaos")
        while self.trainer is None or self.trainer.is_doomed or self.trainer.status is None:
            for ended in [one for one in self.all if one.status is not None and one is not self.trainer]:
                self.all.remove(ended)
                self.judge(ended)
            self.workers = [one for one in self.workers if not one.is_doomed and one.status is None]
            while len(self.workers) < WORKERS:
                cache = ("--weights-dir", str(self.folder / "node"))
                self.workers.append(self.start(processes.worker, *queue, *cache, "--sim-experts", EXPERTS))
            for port, gateway in self.gateways.items():
                if gateway is None or gateway.status is not None:
                    self.gateways[port] = self.start(processes.gateway, *queue, "--port", str(port))
            if self.trainer is None or self.trainer.is_doomed:
                self.trainer = self.start(processes.trainer, *self._trainers_arguments)
            self.read_journal()
            assert time.monotonic() - self._stepped_at < STALL_SECONDS, (
                f"the run stands still: {self.trainer.log[-2000:]}"
            )
            await asyncio.sleep(0.2)
        self.read_journal()

    def judge(self, ended):
        log = ended.log
        self.figures["episodes_run_again"] += log.count("runs again")
        self.figures["of_them_for_lost_writes"] += log.count("runs again: lost_writes")
        self.figures["updates_published_again"] += log.count("so this client has published")
        if ended.status not in (
            (0, -signal.SIGKILL, 128 + signal.SIGTERM) if ended.is_doomed or ended is self.trainer else ()
        ):
            self.problems.append(f"{ended.name} ended with {ended.status}: {log[-2000:]}")

    def read_journal(self):
        if (journal := self.folder / "steps.jsonl").exists() and journal.stat().st_size != self._read_bytes:
            self._read_bytes, self._stepped_at = journal.stat().st_size, time.monotonic()
            # A step that a restore has undone is made again, and its later line counts.
            self.steps = {line["step"]: line for line in read_lines(journal) if "step" in line}

    @property
    def turns(self):
        return sum(line["turns"] for line in self.steps.values())

    async def pause(self, least, most):
        await asyncio.sleep(self.random.uniform(least, most))

    @contextlib.asynccontextmanager
    async def a_worker(self):
        """One that has joined, and has no other fault. Another is always left sound."""

        def candidates():
            sound = [one for one in self.workers if one not in self._afflicted and "serves" in one.log]
            return len(sound) > 1 and sound

        self._afflicted.add(worker := self.random.choice(await until(candidates, STALL_SECONDS)))
        yield worker
        self._afflicted.remove(worker)

    async def preempted_worker(self):
        async with self.a_worker() as worker:
            worker.is_doomed = True
            self.workers.remove(worker)
            worker.signal(signal.SIGTERM)

    async def killed_worker(self):
        async with self.a_worker() as worker:
            self.workers.remove(worker)
            worker.kill()

    async def frozen_worker(self):
        """Some wake before their lease of 15 s has ended, and some after."""
        async with self.a_worker() as worker:
            worker.signal(signal.SIGSTOP)
            await self.pause(1, 20)
            worker.signal(signal.SIGCONT)

    async def slow_worker(self):
        async with self.a_worker() as worker:
            worker.signal(signal.SIGUSR1)
            await self.pause(3, 10)
            self.figures["slow_workers_named"] += any(one.slowness for one in (await self.client.status()).workers)
            worker.signal(signal.SIGUSR2)

    async def full_disk(self):
        """The kernel lets the worker write no byte to any file."""
        async with self.a_worker() as worker:
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            await self.pause(3, 10)
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    async def killed_gateway(self, number=signal.SIGKILL):
        async with self._gateways_turn:
            await until(lambda: all(one.status is None and "serving" in one.log for one in self.gateways.values()), 120)
            gateway = self.gateways[self.random.choice(self.ports)]
            gateway.is_doomed = True
            gateway.signal(number)
            await until(lambda: gateway.status is not None, STALL_SECONDS)

    async def drained_gateway(self):
        await self.killed_gateway(signal.SIGTERM)

    async def killed_trainer(self):
        if self.trainer.status is None:
            self.trainer.kill()

    async def cut_connections(self):
        async with self._redis_turn:
            self.redis.master.admin.client_kill_filter(_type="normal", skipme=True)

    async def full_redis(self):
        async with self._redis_turn:
            admin = self.redis.master.admin
            admin.config_set("maxmemory", admin.info("memory")["used_memory"] // 2)
            await self.pause(1, 5)
            admin.config_set("maxmemory", 0)

    @contextlib.asynccontextmanager
    async def _failover(self):
        async with self._redis_turn:
            await self.redis.settled()
            yield
            await self.redis.rejoin()

    async def lossy_failover(self):
        """The replica is away for so long that rollq goes on without it, and is promoted all the same."""

        async def until_turns_are_lost():
            def tokens(node):
                return int(node.admin.hget("rollq:{chaos}:counts", "tokens") or 0)

            await self.pause(2.3, 3)
            with contextlib.suppress(AssertionError):
                await until(lambda: tokens(self.redis.master) > tokens(self.redis.replicas[0]) + 1000, 3)
            self.figures["tokens_lost_by_redis"] += tokens(self.redis.master) - tokens(self.redis.replicas[0])

        async with self._failover():
            await self.redis.lose_writes(until_turns_are_lost())

    async def planned_failover(self):
        async with self._failover():
            await self.redis.fail_over()
            await self.pause(0, 3)

    async def crashed_master(self):
        async with self._failover():
            await self.redis.fail_over(kill=True)

    async def restarted_master(self):
        async with self._failover():
            self.redis.master.kill()
            await self.pause(0, 1.5)
            await asyncio.to_thread(self.redis.master.start)

    async def rage(self, plan, turns):
        """The faults are spread over the turns, and may overlap. The last come while work is left."""
        async with asyncio.TaskGroup() as faults:
            for count, fault in enumerate(plan, 1):
                await until(lambda count=count: self.turns >= turns * (count - 1) / len(plan), 2 * STALL_SECONDS)
                await self.pause(0, 1)
                faults.create_task(self._strike(fault))

    async def _strike(self, fault):
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%X"), fault, file=log)
        is_under_way = self.trainer.status is None or self.trainer.is_doomed
        await getattr(self, fault)()
        self.figures[fault] += is_under_way

    async def report(self, began):
        while True:
            await asyncio.sleep(60)
            faults, seconds = sum(self.figures[kind] for kind in FAULTS), time.monotonic() - began
            wrong = sum(len(line["problems"]) for line in self.steps.values()) + len(self.problems)
            print(f"{seconds:.0f} s: {self.turns:,} turns, {faults} faults, {wrong} problems", file=sys.stderr)

    async def weigh(self):
        while True:
            await asyncio.sleep(2)
            with contextlib.suppress(Exception):
                sizes = {"redis": self.redis.master.admin.info("memory")["used_memory"]}
                for name, process in ("trainer", self.trainer), *(("gateway", one) for one in self.gateways.values()):
                    sizes[name] = psutil.Process(process.pid).memory_info().rss
                for name, size in sizes.items():
                    self.figures[f"most_{name}_mb"] = max(self.figures[f"most_{name}_mb"], size // 10**6)

    async def audit(self, tasks):
        self.judge(self.trainer)
        problems = self.problems + [one for line in read_lines(self.folder / "steps.jsonl") for one in line["problems"]]
        trained = Counter(task for line in self.steps.values() for task in line["tasks"])
        problems += [f"task {task} was trained on {trained[task]} times" for task in range(tasks) if trained[task] != 1]
        status = await self.client.status()
        left = status.open_episodes, status.ended_episodes, status.episode_bytes, status.queued, status.running
        if any(left):
            problems.append(f"open and ended episodes, their bytes, and queued and running jobs are left: {left}")
        self.figures["deltas_among_the_last_updates"] = sum(entry.kind == "delta" for entry in status.publications)
        return problems


def _plan(faults, chance):
    """Every kind comes once before any comes twice."""
    kinds = [kind for number in range(max(FAULTS.values())) for kind, share in FAULTS.items() if number < share]
    plan = list(itertools.islice(itertools.cycle(kinds), faults))
    chance.shuffle(plan)
    return plan


async def run(folder, turns, faults, seed, batch_size=16):
    """What went wrong, and figures that show what the run has been through."""
    sums = itertools.accumulate(GROUP_SIZE * turns_of(task) for task in itertools.count())
    tasks = next(count for count, total in enumerate(sums, 1) if total >= turns)
    ports, began = [free_port(), free_port()], time.monotonic()
    async with Replicated(folder) as redis, Client(redis.url, "chaos") as client, Balancer(ports) as balancer:
        storm = Storm(folder, redis, client, ports, balancer.url, seed, tasks, batch_size)
        try:
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(storm.report(began)), group.create_task(storm.weigh())
                last_turns = 3 * batch_size * GROUP_SIZE * 16
                group.create_task(storm.rage(_plan(faults, storm.random), turns - last_turns)).add_done_callback(
                    lambda _: [task.cancel() for task in watching]
                )
                await storm.supervise()
            problems = await storm.audit(tasks)
        finally:
            for process in storm.all:
                process.kill()
    figures = {"turns": storm.turns, "tasks": tasks, "steps": len(storm.steps)}
    figures["faults"] = sum(storm.figures[kind] for kind in FAULTS)
    return problems, figures | dict(sorted(storm.figures.items())) | {"seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--turns", 1_000_000), ("--faults", 1000), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True)  # An earlier run's journal and logs would pass for this one's.
    logging.getLogger("rollq").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        problems, figures = asyncio.run(run(options.keep or Path(folder), options.turns, options.faults, options.seed))
    print(json.dumps(figures), *problems[:20], f"The audit found {len(problems)} problems.", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
