"""Two ranks. They need an engine of their own, so only `make test-all` runs this."""

import copy

import pytest

from rollq import Job, Sampling
from tests.support.audit import versions
from tests.support.models import assert_matches, long_prompt
from tests.support.training import nudge
from tests.support.vllm_flags import environment_of

pytestmark = pytest.mark.extra_models


async def test_two_tensor_parallel_ranks_load_and_receive_weights(own_rig, client):
    rig = own_rig("moe")
    await rig.start_worker("--tensor-parallel-size", "2")

    async def check(version):
        (result,) = await client.generate([long_prompt(0)], Sampling(max_tokens=8), n=2, timeout=120)
        assert versions(result.rollouts[0]) == [version]
        assert_matches(result, rig.models)

    await check(0)
    await client.update_weights(*rig.next_checkpoint())
    await check(1)
    await client.send_weights(*rig.next_model(), host="127.0.0.1", bucket_bytes=200_000, timeout=120)
    await check(2)


async def test_two_ranks_have_the_checksums_of_a_fresh_start_after_50_deltas(own_rig, client, tmp_path):
    async def checksums():
        return (await client.collective_rpc("compute_weight_checksums"))[worker.id]

    rig = own_rig("moe", environment=environment_of("official"))
    worker = await rig.start_worker("--tensor-parallel-size", "2", allow_rpc="compute_weight_checksums")
    fresh = await checksums()
    # The steps lead to the weights that the engine started from.
    models = [rig.models[0]]
    models += (nudge(copy.deepcopy(models[-1]), seed) for seed in range(50))
    for number, model in enumerate(reversed(models)):
        await client.publish_model(model, tmp_path, delta=True)
        assert number > 1 or await checksums() != fresh
    assert await checksums() == fresh and fresh[0] != fresh[1]
    assert worker.log.count("applied in place") == 50
    (result,) = await client.generate([long_prompt(0, 40)], Sampling(max_tokens=4), timeout=120)
    assert_matches(result, {51: rig.models[0]})


@pytest.mark.parametrize("build", ["rebuild", "official"])
async def test_two_data_parallel_ranks_sample_apart_and_keep_a_session_together(own_rig, client, build):
    # With this variable present, two ranks may share a NUMA node.
    rig = own_rig("dense", environment=environment_of(build) | {"VLLM_CPU_SIM_MULTI_NUMA": "0"})
    await rig.start_worker("--data-parallel-size", "2")
    await client.send_weights(*rig.next_model(), host="127.0.0.1", timeout=120)
    sampling = Sampling(max_tokens=12, ignore_eos=True)
    results = await client.generate([[1]] * 8, sampling, timeout=120)
    assert len({result.rollouts[0].token_ids.tobytes() for result in results}) == 8
    jobs = [{"prompt": long_prompt(seed), "sampling": sampling, "session": f"s{seed}"} for seed in range(6)]
    for turn in (jobs, jobs[::-1][1:]):
        results = await (await client.submit(Job(**fields) for fields in turn)).results(120)
    for result in results:
        assert result.rollouts[0].cached_tokens >= 256
        assert_matches(result, rig.models)
