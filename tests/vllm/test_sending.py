"""`send_weights` into vLLM's own NCCL engine with gloo in NCCL's place, and the memory that a rank needs for it."""

import asyncio
import signal

import pytest

from tests.support.vllm_flags import environment_of
from tests.vllm import gloo_transfer
from tests.vllm.test_updates import assert_serves

BUCKET = 170_000
OPTIONS = {"host": "127.0.0.1", "bucket_bytes": BUCKET, "timeout": 200}


async def assert_nccls_engine_receives(rig, folder):
    version, model = rig.next_model()
    await rig.client.collective_rpc("pretend_a_gpu", args=[True])
    try:
        with gloo_transfer.as_a_trainer_with_a_gpu(folder) as groups:
            await rig.client.send_weights(version, model, **OPTIONS)
    finally:
        (broadcasts,) = (await rig.client.collective_rpc("pretend_a_gpu", args=[False]))[rig.worker.id]
    assert len(groups) == 1 and broadcasts == sum(len(p) if p.ndim == 3 else 1 for p in model.parameters())
    await assert_serves(rig, version)
    await rig.serve()


async def assert_memory_is_bounded(rig, *, keeps_a_layer):
    version, model = rig.next_model()
    await rig.client.collective_rpc("transfer_peak", args=[True])
    try:
        await rig.client.send_weights(version, iter(model.state_dict().items()), **OPTIONS)
    finally:
        ((peak, largest),) = (await rig.client.collective_rpc("transfer_peak", args=[False]))[rig.worker.id]
    experts = model.model.layers[0].mlp.experts
    layer = sum(p.nbytes for p in experts.parameters())
    print(f"peak {peak}, largest {largest}, layer {layer}, model {sum(p.nbytes for p in model.parameters())}")
    assert largest <= BUCKET < experts.down_proj.nbytes
    assert BUCKET < peak <= 3 * BUCKET + (layer if keeps_a_layer else 0) + layer / len(experts.down_proj)
    await assert_serves(rig, version)
    await rig.serve()


async def test_vllms_nccl_engine_receives_on_a_worker_with_default_flags(rig, tmp_path):
    await assert_nccls_engine_receives(rig, tmp_path)


async def test_a_rank_holds_three_buckets_and_what_vllm_keeps_of_one_layer(moe):
    await assert_memory_is_bounded(moe, keeps_a_layer=True)


@pytest.mark.extra_models
async def test_a_rank_that_reloads_directly_holds_three_buckets(official_moe, tmp_path):
    await assert_memory_is_bounded(official_moe, keeps_a_layer=False)
    await assert_nccls_engine_receives(official_moe, tmp_path)


@pytest.mark.extra_models
async def test_a_death_in_a_collective_costs_one_new_group_and_no_restart(own_rig, client, tmp_path):
    rig = own_rig("moe", environment=environment_of("rebuild"))
    doomed, rig.worker = await asyncio.gather(*(rig.start_worker(name=name, lease=10) for name in "ab"))
    await client.collective_rpc("pretend_a_gpu", args=[True])
    version, model = rig.next_model()

    def tensors():
        for index, item in enumerate(model.state_dict().items()):
            if index == 16:
                doomed.engine_core().kill()
                doomed.signal(signal.SIGKILL)
            yield item

    with gloo_transfer.as_a_trainer_with_a_gpu(tmp_path) as groups:
        reached = await client.send_weights(version, tensors(), **OPTIONS)
    assert reached.workers == [rig.worker.id] and len(groups) == 2
    await assert_serves(rig, version)
    assert "restarting" not in rig.worker.log
