"""What every benchmark needs: a Redis, worker processes, and ratios from alternating rounds."""

import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rollq import Client
from tests.support.servers import RedisServer
from tests.support.workers import Fleet, worker_command

ROOT = Path(__file__).parents[1]
DURABLE = ("--save", "", "--appendonly", "yes", "--appendfsync", "everysec", "--auto-aof-rewrite-percentage", "0")
# The tests run every benchmark this way, to see that it still works. Its figures then mean nothing.
TINY = bool(os.environ.get("BENCH_TINY"))


def sized(full, tiny):
    return tiny if TINY else full


class Bench:
    def __init__(self, folder, server, client, fleet):
        self.folder, self.server, self.client, self.fleet = folder, server, client, fleet

    async def workers(self, count, **options):
        """Simulated workers, each in a process of its own."""
        live = len((await self.client.status()).workers)
        command = worker_command(self.server.url, self.client.queue, engine="sim", grace=0, **options)
        started = [self.fleet.run(command) for _ in range(count)]
        await self.client.wait_for_workers(live + count, timeout=300)
        return started

    def peer(self, *arguments):
        command = [sys.executable, "-m", "benchmarks.peers", self.server.url, *arguments]
        return self.fleet.run(command, {"PYTHONPATH": str(ROOT)})

    def redis_cpu(self):
        info = self.server.admin.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]


@contextlib.asynccontextmanager
async def bench(*redis_options):
    with tempfile.TemporaryDirectory() as name, RedisServer(name, *DURABLE, *redis_options) as server:
        async with Client(server.url, "bench") as client, Fleet(server.url, "bench", name) as fleet:
            yield Bench(Path(name), server, client, fleet)


@contextlib.contextmanager
def halted(workers):
    """An idle worker's polling would be charged to the side whose turn it is."""
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


async def alternate(sides, rounds):
    """Each side's figure per round, after one round of warm-up. The order turns round every time.

    The warm-up is round 0. A tiny run has round 1 alone.
    """
    figures = {name: [] for name in sides}
    for number in sized(range(rounds + 1), [1]):
        for name in sides if number % 2 else reversed(sides):
            figure = await sides[name](number)
            if number:
                figures[name].append(figure)
    return figures


def spread(values, digits=3):
    """The median, then the range."""
    low, middle, high = (
        f"{float(f'{v:.{digits}g}'):,g}" for v in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def cpu_seconds(pid=None):
    return sum(psutil.Process(pid or os.getpid()).cpu_times()[:2])


class Timer:
    def __enter__(self):
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._began
