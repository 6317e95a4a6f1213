"""Models inside torch.compile, DDP, FSDP2, accelerate and peft."""

import asyncio
import os
import sys
from pathlib import Path

import accelerate
import pytest
import torch

from rollq import ControlError, Sampling, make_probe
from tests.support.models import assert_matches, long_prompt, make_model


@pytest.mark.extra_models
async def test_two_ranks_publish_through_every_wrapper(rig, tmp_path):
    await rig.serve()
    command = (sys.executable, "-m", "tests.vllm.wrapped_trainer")
    arguments = (tmp_path / "rendezvous", rig.fleet.url, rig.fleet.queue, rig.kind, tmp_path)
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [
        await asyncio.create_subprocess_exec(*command, rank, *arguments, stdout=asyncio.subprocess.PIPE, **options)
        for rank in "01"
    ]
    try:
        outputs = [(await rank.communicate())[0].decode() for rank in ranks]
    finally:
        if "sharded" in (await rig.client.status()).adapters:
            await rig.client.unload_adapter("sharded")
        await rig.serve()
    assert [rank.returncode for rank in ranks] == [0, 0] and outputs[0].endswith("sharded, merged and sent\n")


async def test_a_model_that_accelerate_has_prepared_passes_its_probe(dense, tmp_path):
    await dense.serve()
    # accelerate keeps one state for a whole process, which other tests' trainers share.
    accelerate.state.AcceleratorState._reset_state(True)
    model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(make_model("dense", 50))
    accelerate.state.AcceleratorState._reset_state(True)
    version = await dense.client.publish_model(model, tmp_path, version=dense.next_version(), probe=make_probe(model))
    (result,) = await dense.client.generate([long_prompt(0)], Sampling(max_tokens=8), timeout=120)
    assert_matches(result, {version: make_model("dense", 50)})
    await dense.serve()


async def test_weights_that_hold_nan_are_refused(rig, tmp_path):
    await rig.serve()
    version, model = rig.next_model()
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(ControlError, match=r"layers\.1\.mlp\.down_proj.*holds NaN"):
        await rig.client.publish_model(model, tmp_path, version=version)
    (result,) = await rig.client.generate([long_prompt(0)], Sampling(max_tokens=8), timeout=120)
    assert_matches(result, rig.models)
