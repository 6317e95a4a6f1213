"""A pin on real vLLM, judged by transformers and peft."""

import asyncio
import signal

import pytest

from rollq import Sampling
from tests.support.models import adapted, assert_matches, long_prompt, make_model
from tests.support.updates import publish_a_step


@pytest.mark.extra_models
async def test_a_pin_keeps_its_deltas_and_its_adapter_through_training_and_a_new_engine(own_rig, tmp_path):
    rig, model, shelf = own_rig("dense"), make_model("dense", 70), tmp_path / "shelf"
    client, flags = rig.client, ("--enable-lora", "--max-loras", "2")
    # The workers share one copy of the weights, as those of one node do.
    starts = (rig.start_worker(*flags, name=name, weights_dir=tmp_path / "node") for name in "ab")
    workers = await asyncio.gather(*starts)

    async def train(seed):
        version = await publish_a_step(rig, model, shelf, keep=1, mode="interrupt")
        await client.publish_model(adapted(rig.models[0], seed), shelf, adapter="tuned", keep=1)
        return version

    async def check(user, version, seed):
        for adapter, expected in (None, rig.models[version]), ("tuned", adapted(rig.models[version], seed)):
            (result,) = await user.generate([long_prompt(1)], Sampling(max_tokens=8), adapter=adapter, timeout=280)
            assert_matches(result, {version: expected})

    for seed in (1, 2, 3):
        kept = await train(seed)
    async with client.pin() as pinned:
        for seed in (4, 5):
            await check(client, await train(seed), seed)
            await check(pinned, kept, 3)
        # A whole checkpoint begins another chain, so only the pin keeps the files that its next engine needs.
        await client.publish_model(model, shelf, version=rig.next_version(), dtype="bfloat16", keep=1)
        latest = await train(6)
        (report,) = (await pinned.status()).workers
        next(worker for worker in workers if worker.id == report.id).engine_core().kill()
        await check(pinned, kept, 3)
        await check(client, latest, 6)
    (other,) = (worker for worker in workers if worker.id != report.id)
    other.signal(signal.SIGTERM)
    await other.exit_status()
    await check(client, latest, 6)
