"""A fleet at several versions: a broken worker among sound ones, and an evaluation beside the training."""

import asyncio
import contextlib
import itertools
import logging
import resource
import signal
import statistics

import psutil

from benchmarks.harness import Timer, alternate, bench, interval, ratios, sized, spread
from rollq import Sampling
from tests.support.agents import converse, stream_of, through_sdk
from tests.support.audit import versions
from tests.support.models import make_model
from tests.support.training import nudge

LOAD_MS, SLOW_LOAD_MS, SLOTS = 200, 5000, 16
# With the default lease a frozen worker would soon be taken for dead, and that fleet would simply have two workers.
ENGINE = {"sim_step_ms": 5, "slots": SLOTS, "lease": 3600}
SOUND = "two sound workers"


class Trainer:
    """A step publishes a delta, and then generates two waves of rollouts for two workers."""

    def __init__(self, b):
        self.client, self.model, self.seeds = b.client, make_model("dense", 0), itertools.count()
        # Workers download from a URL, and so need room for it.
        self.shelf = f"file://{b.folder}/shelf"

    async def step(self, _round=None):
        nudge(self.model, next(self.seeds))
        with Timer() as timer:
            version = await self.client.publish_model(self.model, self.shelf, delta=True, dtype="bfloat16")
            prompts = [[index] for index in range(4 * SLOTS)]
            results = await self.client.generate(prompts, Sampling(max_tokens=sized(100, 4)), timeout=120)
        assert {at for result in results for at in versions(result.rollouts[0])} == {version}
        return timer.seconds


def fill_the_disk(worker):
    psutil.Process(worker.process.pid).rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


async def broken_worker():
    """The time of a step with one broken worker of three, over that with two sound ones. Engines are simulated."""
    logging.getLogger("rollq").setLevel(logging.ERROR)
    faults = {
        SOUND: None,
        "a full disk": fill_the_disk,
        f"a load of {SLOW_LOAD_MS / 1000:g} s": lambda _: None,
        "a frozen process": lambda worker: worker.signal(signal.SIGSTOP),
    }
    async with contextlib.AsyncExitStack() as stack:
        trainers, first = {}, {}
        for name, fault in faults.items():
            b = await stack.enter_async_context(bench())
            trainers[name] = trainer = Trainer(b)
            await b.workers(2, **ENGINE, sim_load_ms=LOAD_MS)
            await trainer.step()
            if fault:
                (third,) = await b.workers(1, **ENGINE, sim_load_ms=SLOW_LOAD_MS if "load" in name else LOAD_MS)
                fault(third)
            first[name] = await trainer.step()
            assert sum(bool(worker.lag) for worker in (await b.client.status()).workers) == bool(fault), name
        seconds = await alternate({name: trainer.step for name, trainer in trainers.items()}, 20)
        yield f"{SOUND}, seconds a step", spread(seconds[SOUND])
        for name in list(faults)[1:]:
            yield f"{name}, step time over that (target: at most 1.1)", interval(ratios(seconds[name], seconds[SOUND]))
            yield f"{name}, seconds more in its first step", f"{first[name] - statistics.median(seconds[SOUND]):.2f}"


async def pinned():
    """Agents of three turns on one pinned worker of three, while the training goes on. Engines are simulated."""
    count, steps = sized(200, 8), sized(20, 2)
    async with bench() as b:
        await b.workers(3, **ENGINE, sim_load_ms=LOAD_MS)
        trainer, stepped = Trainer(b), [asyncio.Event() for _ in range(steps)]
        await trainer.step()

        async def solve(episode, task):
            # A tool call lasts until a step has ended, so every publication falls between some episodes' turns.
            await converse(through_sdk(episode.base_url), task, 3, lambda _: stepped[task % steps].wait())
            return 1.0

        async def evaluate(client):
            stream = stream_of(client, range(count), solve, group_size=1, batch_size=count, timeout=600)
            return [episode async for groups in stream for (episode,) in groups]

        async def train():
            for event in stepped:
                await trainer.step()
                event.set()

        async with b.client.pin() as client:
            episodes, _ = await asyncio.gather(evaluate(client), train())
            before, after = (await client.status()).version, (await b.client.status()).version
        turns = [turn for episode in episodes if not episode.error for turn in episode.turns]
        seen = {span.weights_id for turn in turns for span in turn.rollouts[0].versions}
        yield (
            "episodes that ended well",
            f"{sum(not one.error for one in episodes)} of {count}, with {len(turns)} turns",
        )
        yield "versions published meanwhile", after - before
        yield "versions that the episodes saw (target: 1)", len(seen)
