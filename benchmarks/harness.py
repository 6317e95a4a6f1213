"""What every benchmark needs: a Redis, worker processes, and ratios from alternating rounds."""

import contextlib
import itertools
import math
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
# A process with this environment finds the benchmarks, and the same rollq as this one.
IMPORTS = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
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
        return self.fleet.run(command, IMPORTS)

    def redis_cpu(self):
        info = self.server.admin.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]


@contextlib.asynccontextmanager
async def bench(*redis_options):
    with tempfile.TemporaryDirectory() as name, RedisServer(name, *DURABLE, *redis_options) as server:
        server.url += "" if server.admin.info()["aof_enabled"] else "?durable=false"
        async with Client(server.url, "bench") as client, Fleet(server.url, "bench", name) as fleet:
            yield Bench(Path(name), server, client, fleet)


@contextlib.contextmanager
def halted(workers):
    """An idle side's polling would be charged to the side whose turn it is. This halts child processes too."""
    parents = [psutil.Process(worker.process.pid) for worker in workers]
    processes = parents + [child for parent in parents for child in parent.children(recursive=True)]

    def send(number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)


async def alternate(sides, rounds, seconds=0, warm_up=True):
    """Each side's figure per round, after one round of warm-up. The order turns round every time.

    The warm-up is round 0. Further rounds are added until `seconds` have passed. A tiny run has round 1 alone.
    """
    figures, end = {name: [] for name in sides}, time.monotonic() + seconds
    for number in sized(itertools.count(0 if warm_up else 1), [1]):
        if number > rounds and time.monotonic() > end:
            break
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
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def interval(paired_ratios):
    """The geometric mean, then its 95% confidence interval."""
    logs, freedom = [math.log(ratio) for ratio in paired_ratios], len(paired_ratios) - 1
    mean = statistics.fmean(logs)
    if freedom < 4:
        return f"{math.exp(mean):.3f} (too few rounds for an interval)"
    # From four degrees of freedom on, this series is within 1% of the quantile of Student's t.
    half = (1.96 + 2.37 / freedom + 3.45 / freedom**2) * statistics.stdev(logs) / math.sqrt(len(logs))
    low, middle, high = (math.exp(mean + offset) for offset in (-half, 0, half))
    return f"{middle:.3f} (95% confidence interval {low:.3f} to {high:.3f}, {len(logs)} paired rounds)"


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
