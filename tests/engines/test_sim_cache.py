"""The simulated engine's finite KV cache."""

import asyncio
import contextlib

import numpy as np
import pytest

from rollq import Sampling
from rollq_worker.engines.base import Request
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import Settings, StartupError


@contextlib.asynccontextmanager
async def engine_with(tokens):
    engine = SimEngine(Settings(engine="sim", sim_cache_tokens=tokens))
    yield engine
    await engine.close()


async def run(engine, token, given, sampled=1, salt=""):
    prompt, sampling = np.full(given, token, np.int32), Sampling(max_tokens=sampled)
    request = Request(prompt, prompt[:0], sampling, sampled, 1, False, None, 0, salt, None)
    return await (await engine.start(request)).outcome()


async def test_whole_blocks_are_reused_under_the_same_salt_until_they_are_evicted_from_the_end():
    async with engine_with(1024) as engine:
        assert [(await run(engine, 1, given)).cached_tokens for given in (512, 512, 600)] == [0, 384, 512]
        assert (await run(engine, 1, 300, salt="other")).cached_tokens == 0
        await run(engine, 2, 700)
        assert (await run(engine, 1, 600)).cached_tokens == 0
        assert (await run(engine, 2, 700)).cached_tokens == 384
        await engine.freeze(clear_cache=True)
        await engine.thaw()
        assert (await run(engine, 2, 700)).cached_tokens == 0 == engine.kv_usage()


async def test_preemption_costs_prefill_and_changes_no_token():
    async with engine_with(1024) as small, engine_with(0) as endless:
        squeezed, roomy = [
            await asyncio.gather(*(run(one, at, 100, 600) for at in range(4))) for one in (small, endless)
        ]
        assert [rollout.token_ids.tolist() for rollout in squeezed] == [one.token_ids.tolist() for one in roomy]
        assert small.preempted_tokens() > 0 == endless.preempted_tokens() == small.kv_usage()


async def test_a_cache_below_one_block_is_refused():
    with pytest.raises(StartupError, match="at least one block"):
        SimEngine(Settings(engine="sim", sim_cache_tokens=100))
