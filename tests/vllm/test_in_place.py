"""Deltas that vLLM's model takes in place give the checksums of a fresh load, for each family and with two ranks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rollq import Client
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.training import nudge
from tests.support.vllm_flags import environment_of

pytestmark = pytest.mark.extra_models

ROOT = Path(__file__).parents[2]
# Pairs keep the names and the fused tensors of the model in memory, as verl's do.
CASES = [*FAMILIES, *(f"{family} as pairs" for family in ("qwen3", "qwen3-moe", "mixtral", "qwen3-vl-moe"))]
RELOADED = {"nemotron-h": "vLLM does more with backbone.layers.0.mixer.A_log than copy it"}


@pytest.fixture(scope="module")
def encoders_for_two_ranks():
    with pytest.MonkeyPatch.context() as changes:
        for vision in (settings.get("vision_config", {}) for _, settings in FAMILIES.values()):
            for name in vision.keys() & {"num_heads", "num_attention_heads"}:
                changes.setitem(vision, name, 2)
        yield


@pytest.fixture(scope="module")
async def chains(shared_server, tmp_path_factory, encoders_for_two_ranks):
    root = tmp_path_factory.mktemp("chains")
    for number, case in enumerate(CASES):
        family, folder = case.split()[0], root / case
        save_as_on_the_hub(family, make_family(family, 0), folder / "start")
        model = make_family(family, 1)
        async with Client(shared_server.url, f"{root.name}-{number}") as client:
            for step in range(51):
                # The last step reaches even the smallest tensors.
                nudge(model, step)
                for parameter in model.parameters() if step == 50 else ():
                    parameter.data.view(-1)[-1] += 0.5
                given, options = (model, {}) if case == family else (model.state_dict(), {"config": model.config})
                await client.publish_model(given, folder / "run", delta=True, dtype="bfloat16", wait=False, **options)
                source = (await client.status()).publications[0].source
                shutil.copy(source, folder / f"{step:02}.delta") if step else shutil.copytree(source, folder / "whole")
        save_as_on_the_hub(family, model, folder / "last")
    return root


@pytest.mark.parametrize(("mode", "ranks"), [("direct", 1), ("layerwise", 1), ("direct", 2)])
def test_every_family_equals_a_fresh_load_after_50_deltas(chains, tmp_path, mode, ranks):
    command = [sys.executable, "-m", "tests.vllm.deltas_in_place", tmp_path, *(chains / case for case in CASES)]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    settings |= os.environ | environment_of("official") | {"VLLM_RELOAD_MODE": mode, "WORLD_SIZE": str(ranks)}
    processes = [subprocess.Popen(command, env=settings | {"RANK": str(rank)}, cwd=ROOT) for rank in range(ranks)]
    try:
        assert [process.wait() for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    reasons = {}
    for rank in range(ranks):
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        print(*found.items(), sep="\n")
        # A rank objects only to changes in its own shard.
        reasons |= {case: one["reason"] for case, one in found.items() if "reason" in one}
        for case in found.keys() - reasons.keys():
            assert found[case]["differing"] == [] and found[case]["changed"] > 0.8, case
    assert reasons == RELOADED
