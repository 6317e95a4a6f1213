"""How busy a fleet of simulated workers is kept, through long tails, weight updates and crashes."""

import asyncio
import itertools
import signal
import time
from collections import defaultdict

import numpy as np

from benchmarks import peers, schedules
from benchmarks.harness import Timer, alternate, bench, ratios, spread
from benchmarks.queue_speed import from_rates
from benchmarks.schedules import SAMPLE_MS, SLOTS, STEP_MS, WORKERS
from rollq import Job, Sampling
from tests.support.waiting import until, until_status

LOAD_MS, PREFILL_MS = 200, 0.02
ENGINE = {"slots": SLOTS, "sim_step_ms": STEP_MS, "sim_sample_ms": SAMPLE_MS}


def jobs(lengths, prompt_tokens=1, **fields):
    prompt = np.ones(prompt_tokens, np.int32)
    return [Job(prompt=prompt, sampling=Sampling(max_tokens=int(length)), **fields) for length in lengths]


def heavy_tail(seed, count):
    """Log-normal, with a median of 60 tokens and a cap of 600."""
    return np.clip(np.random.default_rng(seed).lognormal(np.log(60), 1.0, count), 1, 600).astype(int)


def generating(fleet):
    """Read from the engines themselves, which is why these workers share this process."""
    return sum(service.host.engine.generating for service in fleet.services)


async def mean_of(read, seconds):
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        await asyncio.sleep(0.02)
        samples.append(read())
    return float(np.mean(samples))


async def slots():
    """16 workers of 32 slots, and 2,000 waiting jobs of 3 to 8 seconds."""
    lengths = np.random.default_rng(0).integers(230, 600, 2000)
    async with bench() as b, peers.arq_pool(b.server.url) as pool:
        for _ in range(WORKERS):
            await b.fleet.start(**ENGINE)
            b.peer("arq", SLOTS, 300)
        await until(lambda: len(b.server.admin.client_list()) >= 3 * WORKERS, 120)

        async def with_rollq(_):
            await b.client.submit(jobs(lengths, tag="t"))
            await asyncio.sleep(3)
            busy = await mean_of(lambda: generating(b.fleet), 6)
            await b.client.cancel(tag="t")
            return 100 * busy / (WORKERS * SLOTS)

        async def with_arq(_):
            for length in lengths:
                await pool.enqueue_job("timed", int(length), (STEP_MS + SAMPLE_MS * SLOTS) / 1000)
            await asyncio.sleep(3)
            busy = await mean_of(lambda: int(b.server.admin.get("busy")), 6)
            b.server.admin.delete("arq:queue")
            return 100 * busy / (WORKERS * SLOTS)

        yield from_rates(await alternate({"rollq": with_rollq, "stock arq": with_arq}, 2), "% of slots busy")


async def tail():
    """Heavy-tailed rollouts on 16 workers, at three depths. The even split and the ideals are computed."""
    async with bench() as b:
        for _ in range(WORKERS):
            await b.fleet.start(**ENGINE)
        for depth in (1, 4, 12):
            figures = defaultdict(list)
            for seed in range(3):
                lengths = heavy_tail(seed, depth * WORKERS * SLOTS)
                bound = schedules.lower_bound(lengths)
                for name, order in (("rollq", lengths), ("rollq, longest first", np.sort(lengths)[::-1])):
                    with Timer() as timer:
                        await (await b.client.submit(jobs(order))).results()
                    figures[name].append(timer.seconds / bound)
                for name, schedule in schedules.COMPUTED.items():
                    figures[name].append(schedule(lengths) / bound)
            yield from_rates(figures, f"{depth} a slot, time / lower bound")


async def update():
    """Slot-seconds lost to one weight update under that load. Loading takes 0.2 seconds, and prefill counts."""
    async with bench() as b:
        for _ in range(WORKERS):
            await b.fleet.start(**ENGINE, sim_load_ms=LOAD_MS, sim_prefill_ms=PREFILL_MS)
        (folder := b.folder / "weights").mkdir()
        client, versions = b.client, itertools.count(1)

        async def stop_the_world():
            await client.pause()
            await client.update_weights(next(versions), folder)
            await client.resume()

        def side(change):
            async def idle_slot_seconds(seed):
                await client.submit(jobs(heavy_tail(seed, 8000), peers.PROMPT_TOKENS, tag="t"))
                await asyncio.sleep(2)
                changing, idle, last = asyncio.create_task(change()), 0.0, time.monotonic()
                while not changing.done() or generating(b.fleet) < 0.95 * WORKERS * SLOTS:
                    await asyncio.sleep(0.005)
                    idle += (WORKERS * SLOTS - generating(b.fleet)) * -(last - (last := time.monotonic()))
                await changing
                await client.cancel(tag="t")
                return idle

            return idle_slot_seconds

        sides = {
            mode: side(lambda mode=mode: client.update_weights(next(versions), folder, mode=mode))
            for mode in ("interrupt", "drain")
        }
        idle = await alternate(sides | {"pause, drain, load, resume": side(stop_the_world)}, 3)
    yield from_rates(idle, "idle slot-seconds")
    yield "interrupt / pausing the fleet", spread(ratios(idle["interrupt"], idle["pause, drain, load, resume"]))


async def recovery():
    """A worker with eight rollouts of 3,000 tokens is killed 22 seconds into their 30, beside an idle one.

    rollq has its defaults. arq's job timeout is 45 seconds, the least that is safe for such jobs.
    """
    count, tokens, step = 8, 3000, 0.01

    async def with_rollq(b):
        (victim,) = await b.workers(1, sim_step_ms=step * 1000)
        batch = await b.client.submit(jobs([tokens] * count))
        await until_status(b.client, lambda status: status.running == count)
        began = time.monotonic()
        heir = await b.fleet.start(sim_step_ms=step * 1000)
        await asyncio.sleep(began + 22 - time.monotonic())
        victim.signal(signal.SIGKILL)
        with Timer() as timer:
            before = count * (time.monotonic() - began) / step
            await until(lambda: heir.host.runner.slots.running == count, 120)
        await batch.results()
        return timer.seconds, before + heir.host.runner.tokens() - count * tokens

    async def with_arq(b):
        admin = b.server.admin
        async with peers.arq_pool(b.server.url) as pool:
            victim = b.peer("arq", count, 45)
            handles = [await pool.enqueue_job("timed", tokens, step) for _ in range(count)]
            await until(lambda: admin.get("busy") == str(count))
            b.peer("arq", count, 45)
            await asyncio.sleep(22)
            victim.signal(signal.SIGKILL)
            with Timer() as timer:
                await until(lambda: admin.get("busy") == str(2 * count), 120)
            await asyncio.gather(*(handle.result() for handle in handles))
            return timer.seconds, int(admin.get("tokens")) - count * tokens

    async with bench() as ours, bench() as theirs:
        figures = dict(zip(("rollq", "arq"), await asyncio.gather(with_rollq(ours), with_arq(theirs)), strict=True))
    yield (
        "seconds until the jobs run again",
        "; ".join(f"{name} {seconds:.1f}" for name, (seconds, _) in figures.items()),
    )
    yield "tokens redone", "; ".join(f"{name} {redone:,.0f}" for name, (_, redone) in figures.items())
