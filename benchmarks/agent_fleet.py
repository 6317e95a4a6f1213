"""Agents on a large simulated fleet."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import uvloop

from benchmarks.agent_work import context_tokens, hashed_to, heavy_tailed_agents, run_agents, through_rollq
from benchmarks.harness import Timer, bench, ratios, sized, spread
from rollq import Client
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import Settings

WORKERS, AGENTS_EACH, ROUNDS = sized((64, 32, 2), (2, 16, 1))
# With faster engines and tools, one process could not keep up with 64 workers, and its CPU would be measured.
ENGINE, TOOL_SECONDS = sized(({"sim_step_ms": 40, "sim_sample_ms": 0.4, "sim_prefill_ms": 0.5}, 0.6), ({}, 0))


def act(url, queue, agents):
    async def run():
        async with Client(url, queue) as client:
            return await run_agents(agents, through_rollq(client))

    return uvloop.run(run())


async def agent_fleet():
    """64 workers, and agents with heavy-tailed turns and tool times whose contexts total five times the caches."""
    rounds = [heavy_tailed_agents(seed, WORKERS * AGENTS_EACH, TOOL_SECONDS) for seed in range(ROUNDS)]
    rounds = sized(rounds, [[agent[:4] for agent in rounds[0]]])
    options = ENGINE | {"sim_cache_tokens": context_tokens(rounds[0]) // 5 // WORKERS}

    async def by_hash(seed):
        engines = [SimEngine(Settings(engine="sim", **options)) for _ in range(WORKERS)]
        try:
            return await run_agents(rounds[seed], hashed_to(engines, seed))
        finally:
            await asyncio.gather(*(engine.close() for engine in engines))

    async def with_rollq(agents):
        # New workers have learned nothing from an earlier round.
        async with bench() as b:
            for _ in range(WORKERS):
                await b.fleet.start(**options)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
                return await asyncio.wrap_future(trainer.submit(act, b.server.url, b.client.queue, agents))

    # The peer's engines mostly sleep through their prefill, so its rounds can all run beside rollq's.
    peer, cpu_before = asyncio.gather(*map(by_hash, range(ROUNDS))), time.process_time()
    with Timer() as timer:
        ours = [await with_rollq(agents) for agents in rounds]
    yield (
        "share of a core that all engines and workers used",
        spread([(time.process_time() - cpu_before) / timer.seconds]),
    )
    theirs = await peer
    for name, outcomes in (("rollq", ours), ("consistent hashing", theirs)):
        yield f"{name}, episodes a second", spread([one.episodes_per_second for one in outcomes])
        yield f"{name}, prefill / the least possible", spread([one.prefill for one in outcomes])
    for label, field in (("episodes a second", "episodes_per_second"), ("until 90% have ended", "nine_in_ten")):
        rates = ([getattr(one, field) for one in outcomes] for outcomes in (ours, theirs))
        yield f"rollq / consistent hashing, {label}", spread(ratios(*rates))
