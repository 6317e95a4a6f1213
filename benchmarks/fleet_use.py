"""How busy a fleet of simulated workers is kept, under load and through weight updates and crashes."""

import asyncio
import itertools
import signal
import time

import numpy as np

from benchmarks import peers
from benchmarks.harness import Timer, alternate, bench, halted, ratios, sized, spread
from benchmarks.queue_speed import from_rates
from rollq import Job, Sampling
from rollq_schemas.control import WeightVersion
from tests.support.waiting import until, until_status

WORKERS, SLOTS = sized(16, 2), 32
STEP_MS, SAMPLE_MS = 10.0, 0.1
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
    """16 workers of 32 slots, and 2,500 waiting jobs of 3 to 8 seconds."""
    lengths = np.random.default_rng(0).integers(230, 600, sized(2500, 100))
    async with bench() as b, peers.arq_pool(b.server.url) as pool:
        for _ in range(WORKERS):
            await b.fleet.start(**ENGINE)
        theirs = [b.peer("arq", SLOTS, 300) for _ in range(WORKERS)]
        # Each arq worker polls with this command, on a connection of its own.
        await until(lambda: sum(c["cmd"] == "zrangebyscore" for c in b.server.admin.client_list()) >= WORKERS, 120)

        async def percent(busy):
            await until(busy, 120)
            # arq's workers need a while to fill their slots, so each side counts with its best stretch.
            return 100 * max([await mean_of(busy, sized(5, 0.2)) for _ in range(sized(4, 1))]) / (WORKERS * SLOTS)

        async def with_rollq(_):
            with halted(theirs):
                await b.client.submit(jobs(lengths, tag="t"))
                busy = await percent(lambda: generating(b.fleet))
                await b.client.cancel(tag="t")
            return busy

        async def with_arq(_):
            # Their polling would slow the submission down so much that no backlog could form.
            with halted(theirs):
                for length in lengths:
                    await pool.enqueue_job("timed", int(length), (STEP_MS + SAMPLE_MS * SLOTS) / 1000)
            busy = await percent(lambda: int(b.server.admin.get("busy") or 0))
            # arq cannot cancel its running jobs here, and they must not reach into the next round.
            b.server.admin.delete("arq:queue")
            await until(lambda: b.server.admin.get("busy") == "0", 120)
            return busy

        sides = {"rollq": with_rollq, "arq with queue_read_limit=1024": with_arq}
        yield from_rates(await alternate(sides, 3, warm_up=False), "% of slots busy")


async def update():
    """Slot-seconds that a busy fleet loses to one weight update. Loading takes 0.2 seconds, and prefill counts."""
    async with bench() as b:
        for _ in range(WORKERS):
            await b.fleet.start(**ENGINE, sim_load_ms=LOAD_MS, sim_prefill_ms=PREFILL_MS)
        (folder := b.folder / "weights").mkdir()
        client, versions = b.client, itertools.count(1)
        engines = [service.host.engine for service in b.fleet.services]

        async def through_rollq(keep_cache):
            await client.update_weights(next(versions), folder, mode="interrupt", keep_cache=keep_cache)

        async def directly(keep_cache):
            """These stand for vLLM's pause with mode "keep", its reload and its resume. No engine waits for another."""

            async def reload(engine):
                await engine.freeze(clear_cache=not keep_cache)
                await engine.load_weights(
                    folder, WeightVersion(version=engine.version, weights_id="0" * 16, lineage="")
                )
                await engine.thaw()

            await asyncio.gather(*map(reload, engines))

        def side(change, keep_cache):
            async def idle_slot_seconds(seed):
                await client.submit(jobs(heavy_tail(seed, 400 * WORKERS), peers.PROMPT_TOKENS, tag="t"))
                await asyncio.sleep(sized(2, 0.2))
                changing, idle, last = asyncio.create_task(change(keep_cache)), 0.0, time.monotonic()
                async with asyncio.timeout(60):
                    while not (changing.done() and all(engine.generating for engine in engines)):
                        await asyncio.sleep(0.005)
                        idle += (WORKERS * SLOTS - generating(b.fleet)) * -(last - (last := time.monotonic()))
                await changing
                await client.cancel(tag="t")
                return idle

            return idle_slot_seconds

        for label, keep_cache in (("cache recomputed", False), ("cache kept", True)):
            sides = {"interrupt": side(through_rollq, keep_cache), "pause, reload, resume": side(directly, keep_cache)}
            idle = await alternate(sides, 3)
            yield from_rates(idle, f"{label}: idle slot-seconds")
            yield f"{label}: {' / '.join(idle)}", spread(ratios(*idle.values()))


async def recovery():
    """A worker with eight rollouts of 3,000 tokens is killed 22 seconds into their 30, beside an idle one.

    rollq has its defaults. arq's job timeout is 45 seconds, the least that is safe for such jobs.
    """
    count, tokens, step = 8, sized(3000, 300), 0.01
    killed_after, timeout, lease = sized((22, 45, {}), (0.5, 5, {"lease": 2}))

    async def with_rollq(b):
        (victim,) = await b.workers(1, sim_step_ms=step * 1000, **lease)
        batch = await b.client.submit(jobs([tokens] * count))
        await until_status(b.client, lambda status: status.running == count)
        began = time.monotonic()
        heir = await b.fleet.start(sim_step_ms=step * 1000)
        await asyncio.sleep(began + killed_after - time.monotonic())
        victim.signal(signal.SIGKILL)
        with Timer() as timer:
            before = count * (time.monotonic() - began) / step
            await until(lambda: heir.host.runner.slots.running == count, 120)
        await batch.results()
        return timer.seconds, before + heir.host.runner.tokens() - count * tokens

    async def with_arq(b):
        admin = b.server.admin
        async with peers.arq_pool(b.server.url) as pool:
            victim = b.peer("arq", count, timeout)
            handles = [await pool.enqueue_job("timed", tokens, step) for _ in range(count)]
            await until(lambda: admin.get("busy") == str(count))
            b.peer("arq", count, timeout)
            await asyncio.sleep(killed_after)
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
