"""Two ranks. They need an engine of their own, so only `make test-all` runs this."""

import pytest

from rollq import Sampling
from tests.support.audit import versions
from tests.support.models import assert_matches, long_prompt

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
