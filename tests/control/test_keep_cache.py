"""Which spans are marked when an update keeps the KV cache, on the simulated engine."""

import numpy as np
import pytest

from rollq import ControlError, Job, Probe, Sampling, Session, collate
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import audit
from tests.support.waiting import freeze_after_progress

LONG = Sampling(max_tokens=800, seed=1)
SLOW = {"sim_step_ms": 1, "checkpoint_interval": 0.02, "sim_experts": "2x2x8"}
KEEP = {"mode": "interrupt", "keep_cache": True}


def marks(rollout):
    return [(span.version, span.stale_cache) for span in rollout.versions]


class Watched(SimEngine):
    def __init__(self, settings):
        super().__init__(settings)
        self.cleared, self.salts = 0, {}

    async def freeze(self, *, clear_cache):
        self.cleared += clear_cache
        await super().freeze(clear_cache=clear_cache)

    async def start(self, request):
        self.salts[int(request.prompt[0])] = request.cache_salt
        return await super().start(request)


async def test_a_span_is_marked_for_as_long_as_it_rests_on_an_older_cache(client, fleet, checkpoint):
    engine = (await fleet.start(Watched, **SLOW)).host.engine
    session = Session([1, 2])
    batch = await client.submit(session.next_job(LONG))
    for version, options in enumerate([KEEP, KEEP, {"mode": "interrupt"}, KEEP], 1):
        await freeze_after_progress(client, batch.ids)
        await client.update_weights(version, checkpoint, **options)
    await freeze_after_progress(client, batch.ids)
    await client.pause("handback")
    await client.resume()
    (result,) = await batch.results(30)
    rollout = session.record(result)
    assert marks(rollout) == [(0, False), (1, True), (2, True), (3, False), (4, True), (4, False)]
    assert engine.cleared == 1
    audit(result, seed=1, experts=8)

    expected = np.concatenate(
        [[False] * 2, *([span.stale_cache] * (span.end - span.start) for span in rollout.versions)]
    )
    assert collate([result], pad_id=0).stale_cache.tolist() == [expected.tolist()]
    session.extend([5, 6])
    await session.generate(client, Sampling(max_tokens=3), timeout=30)
    tensors = collate([session, result], pad_id=0, padding="left", device="cpu")
    assert tensors.stale_cache.tolist() == [[*expected, *[False] * 5], [*[False] * 5, *expected]]


async def test_a_job_without_a_token_begins_anew_under_the_new_salt(client, fleet, checkpoint):
    class Narrow(Watched):
        def _fill_slots(self):
            """As with a full KV cache, the second request waits inside the engine."""
            return 0 if self._running else super()._fill_slots()

    engine = (await fleet.start(Narrow, **SLOW)).host.engine
    await client.submit(Job(id="running", prompt=[100], sampling=LONG))
    await freeze_after_progress(client, ["running"])
    await client.resume()
    await client.submit(Job(id="waiting", prompt=[200], sampling=LONG))
    await fleet.until_running(2)
    await client.update_weights(1, checkpoint, **KEEP)
    running, waiting = await client.attach(["running", "waiting"]).results(30)
    assert (marks(running.rollouts[0]), marks(waiting.rollouts[0])) == ([(0, False), (1, True)], [(1, False)])
    assert engine.salts[200] == (await client.status()).weights_id != engine.salts[100]


async def test_weights_that_come_back_after_a_failed_probe_get_an_empty_cache(client, fleet, checkpoint):
    engine = (await fleet.start(Watched, **SLOW)).host.engine
    await client.update_weights(1, checkpoint, **KEEP)
    with pytest.raises(ControlError, match="the probe failed"):
        await client.update_weights(2, checkpoint, probe=Probe(token_ids=[[1, 2]], logprobs=[[-50.0]]), **KEEP)
    (result,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    assert (marks(result.rollouts[0]), engine.cleared) == ([(1, False)], 1)
    with pytest.raises(ValueError, match="mode='interrupt'"):
        await client.update_weights(3, checkpoint, keep_cache=True)
