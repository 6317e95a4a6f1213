"""Real sizes: long prompts, large groups and many workers. The engine is simulated."""

import asyncio
import contextlib
import json
import signal
import sys
import time

import numpy as np
import psutil

from benchmarks.harness import IMPORTS, bench, sized, spread
from benchmarks.queue_speed import prompts
from rollq import Job, Sampling
from rollq_worker.settings import Settings
from tests.support.stores import BUCKET, S3Server
from tests.support.waiting import until, until_status

PROBES = (sys.executable, "-m", "benchmarks.probes")
TOKENS_A_SECOND, FLEET = 20_000, 256


def _figures(process):
    return [json.loads(line.partition(" ")[2]) for line in process.log.split("\n")[:-1] if line.startswith("figures")]


async def _probe(store, groups, n, prompt, tokens, *, keeps):
    """The figures of one worker and one client, for groups with 48 x 8 experts that end in one step."""
    async with bench() as b, contextlib.AsyncExitStack() as stack:
        flags = ["--redis", b.server.url, "--queue", "bench", "--engine", "sim", "--sim-experts", "48x8x128"]
        # Steps that take time let all samples start before the first ends.
        flags += ["--slots", groups * n, "--sim-step-ms", sized(2000, 200) / tokens]
        if store == "S3":
            stack.enter_context(S3Server(b.folder / "s3"))
        flags += {"Redis": [], "S3": ["--store", f"s3://{BUCKET}"], "a folder": ["--store", b.folder / "store"]}[store]
        worker = b.fleet.run([*PROBES, "worker", groups if keeps else 1, *flags], IMPORTS)
        await b.client.wait_for_workers(timeout=120)
        client = b.fleet.run([*PROBES, "client", b.server.url, groups, n, prompt, tokens, int(keeps)], IMPORTS)
        assert await client.exit_status(1800) == 0, client.log + worker.log
        worker.signal(signal.SIGUSR2)
        return (await until(lambda: _figures(worker)))[0], _figures(client)[0]


async def stall():
    """The longest stall of an event loop, when groups of 16 with 100,000-token prompts end in one step."""
    cases = (("Redis", 16, 3), ("S3", 16, 3), ("a folder", 4, 1), ("a folder", 40, 1))
    for store, groups, rounds in sized(cases, [("S3", 2, 1)]):
        runs = [await _probe(store, groups, 16, sized(100_000, 1000), 100, keeps=False) for _ in range(rounds)]
        worker, client = ([1000 * run[side]["stall"] for run in runs] for side in (0, 1))
        label = f"{groups} groups through {store}"
        yield f"{label}: ms", f"worker {spread(worker)}; client {spread(client)}"
        yield f"{label}: the default lease over the worker's longest", f"{1000 * Settings().lease / max(worker):.0f}"
        yield f"{label}: seconds in all", spread([run[1]["seconds"] for run in runs])
        yield f"{label}: the worker's peak, GB", spread([run[0]["peak"] / 1e9 for run in runs])


async def peak():
    """Peak memory above idle over the bytes of the rollouts' arrays, for four groups of 32,000 tokens a sample."""
    # One round is enough, because rounds differ by about 0.01.
    cases = (("Redis", 16, 512), ("S3", 16, 512), ("a folder", 16, 512), ("Redis", 16, 8000), ("a folder", 160, 512))
    for store, n, prompt in sized(cases, [("Redis", 2, 512), ("a folder", 2, 512)]):
        worker, client = await _probe(store, 4, n, prompt, sized(32_000, 600) - prompt, keeps=True)
        size, seconds = client["size"], client["seconds"]
        label = f"4 x {size / 4e6:,.0f} MB with {prompt:,}-token prompts through {store}"
        yield label, f"worker {worker['peak'] / size:.2f}; client {client['peak'] / size:.2f}; {seconds:.1f} s"


async def _redis_share(workers, longest, options):
    """Redis's share of a core above idle, for each 20,000 tokens a second that are really made."""
    async with bench() as b:
        before = b.redis_cpu()
        await asyncio.sleep(quiet := sized(2, 0.1))
        idle = (b.redis_cpu() - before) / quiet
        for worker in await b.workers(workers, slots=512, sim_step_ms=25.6, store=b.folder / "store", **options):
            # On a small machine the workers would otherwise starve Redis and the trainers.
            psutil.Process(worker.process.pid).nice(10)
        random, some = np.random.default_rng(0), prompts(64 * workers)

        async def submit(lengths):
            samplings = (Sampling(max_tokens=int(length)) for length in lengths)
            return await b.client.submit(
                [Job(prompt=prompt, sampling=sampling, n=8) for prompt, sampling in zip(some, samplings, strict=True)]
            )

        async def train(batch=None):
            """Submitting, reading and dropping results are part of Redis's work."""
            while True:
                async for _ in batch or await submit(random.integers(20, longest, len(some))):
                    pass
                batch = None

        def counters():
            scripts = b.server.admin.info("commandstats")["cmdstat_evalsha"]
            return np.array([time.monotonic(), b.redis_cpu(), scripts["calls"]])

        async def speed():
            """The queue's own count has only the jobs that ended, which at first are the short ones."""
            return sum(worker.tokens_per_second for worker in (await b.client.status()).workers)

        await b.client.configure(result_budget=100_000_000)
        # The first jobs fill the slots, and are as long as what is left of the running jobs in a steady state.
        # So jobs end at a steady rate without a wait as long as the longest.
        first = await submit(random.triangular(1, 1, longest, len(some)))
        trainers = [asyncio.create_task(train(batch)) for batch in (first, None, None)]
        await until_status(b.client, lambda status: status.tokens, 120)
        await asyncio.sleep(sized(15, 0))
        windows = []
        for _ in range(sized(3, 1)):
            first_speed, before = await speed(), counters()
            await asyncio.sleep(sized(8, 2.5))
            change = counters() - before
            windows.append([*change[1:] / change[0], (first_speed + await speed()) / 2])
        for trainer in trainers:
            trainer.cancel()
        await asyncio.wait(trainers)
    cpu, calls, tokens = np.array(windows).T
    return idle, (cpu - idle) / (tokens / TOKENS_A_SECOND), tokens / workers, calls / workers


async def redis_cpu():
    """Redis's CPU for workers with a store that each make 20,000 tokens a second, in groups of 8."""
    # Two cores cannot make the experts of 32 workers. Redis sees only pointers, so workers without experts give it
    # the same work if their results go to the store and their checkpoints of tokens do not.
    real, light = {"sim_experts": "48x8x128"}, {"store_above": 14_000}
    cases = ((4, 1000, real), (4, 1000, light), (32, 1000, light), (32, 8000, light))
    for workers, longest, options in sized(cases, [(1, 100, light)]):
        idle, shares, rates, calls = await _redis_share(workers, longest, options)
        label = f"{workers} workers {'with' if options is real else 'without'} experts, up to {longest:,} tokens"
        yield f"{label}: tokens and script calls a second each", f"{spread(rates)}; {spread(calls)}"
        yield f"{label}: % of a core each", spread(100 * shares)
        yield f"{label}: cores for {FLEET} workers", spread(idle + FLEET * shares)
