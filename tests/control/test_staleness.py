"""The rule of staleness, which Python and Lua each have once."""

import math
import random

import pytest

from rollq_schemas.control import Rollback, WeightVersion, new_weights_id, stale_failure, staleness
from rollq_schemas.queue import scripts

ASK_REDIS = """local answers = {}
for i, made_by in ipairs(args.cases) do answers[i] = tostring(staleness(made_by)) end
return answers
"""


@pytest.mark.parametrize("seed", range(3))
async def test_python_and_redis_agree(client, tmp_path, monkeypatch, seed):
    monkeypatch.setitem(scripts._TEXTS, "ask_staleness.lua", ASK_REDIS)
    # The starting model and the versions of the first release have ids without a sequence number.
    rng, version, known, answers = random.Random(seed), 0, [(0, "a" * 32), (2, "f" * 16)], set()
    for _ in range(60):
        goes_back = rng.random() < 0.3
        version = rng.randint(max(0, version - 4), version) if goes_back else version + rng.randint(1, 3)
        await client.update_weights(version, tmp_path / rng.choice("ab"), rollback=goes_back, wait=False)
        wanted = (await client._queue.control.read()).weights
        known.append((version, wanted.weights_id))
        cases = [[one] for one in known] + [rng.sample(known[-6:], rng.randint(0, 3)) for _ in range(10)]
        in_lua = await scripts.run(client._queue.control._redis, "ask_staleness", {"cases": cases})
        assert list(map(float, in_lua)) == [staleness(made_by, wanted) for made_by in cases]
        answers |= set(map(float, in_lua))
    assert answers > {0, 1, 2, math.inf}


def test_a_job_expires_past_its_bound_and_says_why():
    wanted = WeightVersion(version=9, weights_id=new_weights_id(7), lineage="", rollbacks=[Rollback(5, 3)])
    kept, undone = [(6, new_weights_id(6)), (9, wanted.weights_id)], [(3, new_weights_id(4))]
    assert [staleness(made_by, wanted) for made_by in ([], kept, undone)] == [0, 3, math.inf]
    assert stale_failure(kept, 3, 3) is None and stale_failure(undone, math.inf, None) is None
    assert "version 6 and the queue is at 9" in stale_failure(kept, 3, 2).message
    assert "rollback has undone" in stale_failure(undone, math.inf, 100).message


def test_the_ids_of_a_release_come_before_every_rollback():
    wanted = WeightVersion(version=9, weights_id=new_weights_id(7), lineage="", rollbacks=[Rollback(5, 3)])
    assert [staleness([(version, "f" * 16)], wanted) for version in (2, 3)] == [7, math.inf]
