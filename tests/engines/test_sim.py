"""What only the simulated engine does."""

import numpy as np

from rollq import Sampling
from rollq_worker.engines.base import Request
from rollq_worker.engines.sim import model
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import Settings
from tests.support.waiting import until


async def test_a_cleared_cache_is_built_again_before_the_next_token():
    engine = SimEngine(Settings(engine="sim", sim_step_ms=1, sim_prefill_ms=200))
    prompt, sampling = np.ones(1, np.int32), Sampling(max_tokens=100_000)
    generation = await engine.start(Request(prompt, prompt[:0], sampling, 100_000, 0, False, None, 0, "salt", None))
    await until(lambda: generation.count() > 100)
    await engine.freeze(clear_cache=False)
    await engine.thaw()
    await until(lambda: generation.count() > 200, 10)
    await engine.freeze(clear_cache=True)
    await engine.thaw()
    await until(lambda: engine.generating == 0, 10)
    assert engine.kv_usage() > 0
    await engine.close()


def test_a_token_depends_on_its_position_and_not_on_where_the_segment_began():
    key, alphabet = (1, 2, 3, 0), np.arange(100_000, dtype=np.int32)
    tokens, logprobs = model.sample(key, 0, 140_000, alphabet)
    for start in (1, 65_535, 70_000):
        rest = model.sample(key, start, 140_000, alphabet)
        assert np.array_equal(rest[0], tokens[start:]) and np.array_equal(rest[1], logprobs[start:])
    assert tokens.max() > 90_000
