"""A float32 trainer and bfloat16 workers: every way of publishing gives the engine the same bits, on real vLLM."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from rollq import Sampling
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.gateway import http_gateway, url_of
from tests.support.models import long_prompt
from tests.support.servers import free_port
from tests.support.training import nudge
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.vllm import gloo_transfer

pytestmark = pytest.mark.extra_models

ROOT = Path(__file__).parents[2]


@contextlib.asynccontextmanager
async def own_sender(fleet, environment):
    """Gives a function that sends a model by vLLM's own transfer, with the sender of that release."""

    async def send(model):
        save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, file)
        trainer.stdin.write(f"{file}\n".encode())
        await asyncio.wait_for(trainer.stdout.readuntil(b"sent\n"), 240)

    file = fleet.folder / "sent.safetensors"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    options["env"] = os.environ | environment | {"GLOO_SOCKET_IFNAME": "lo"}
    async with http_gateway(fleet, "--control") as http:
        command = [sys.executable, "-m", "tests.vllm.own_sender", url_of(http), str(free_port())]
        trainer = await asyncio.create_subprocess_exec(*command, **options)
        try:
            yield send
        finally:
            with contextlib.suppress(ProcessLookupError):
                trainer.kill()
            await trainer.wait()


async def start_worker(client, fleet, family, environment):
    start = save_as_on_the_hub(family, make_family(family, 0), fleet.folder / "start")
    flags = [*ENGINE_FLAGS, "--dtype", "bfloat16", "--max-model-len", "1024", "--limit-mm-per-prompt.video", "0"]
    flags += [*gloo_transfer.FLAGS, "--worker-extension-cls", "tests.vllm.engine_weights.Extension"]
    options = {"engine": "vllm", "model": start, "slots": 8, "allow_rpc": "exact_digests"}
    return await fleet.spawn(client, *flags, environment=environment, **options)


@pytest.mark.parametrize(
    ("family", "build"), [("minimax-m2", "official"), ("qwen3.5", "0.35.0"), ("qwen3.5", "rebuild")]
)
async def test_every_way_of_publishing_gives_the_bits_of_a_fresh_start(client, fleet, tmp_path, family, build):
    worker = await start_worker(client, fleet, family, environment := environment_of(build))
    model, near, other = make_family(family, 0), nudge(make_family(family, 0), 1), make_family(family, 1)

    async def state():
        (result,) = await client.generate([long_prompt(0, 20)], Sampling(max_tokens=2, temperature=0), timeout=120)
        (digests,) = (await client.collective_rpc("exact_digests"))[worker.id]
        return digests | {"logprobs": result.rollouts[0].logprobs.tolist()}

    async def by_delta(model):
        for one in (near, model):
            await client.publish_model(one, tmp_path, delta=True)
        assert (await client.status()).publications[0].kind == "delta"

    async def directly(model):
        await client.send_weights((await client.status()).version + 1, model, host="127.0.0.1")

    fresh, differing = await state(), {}
    async with own_sender(fleet, environment) as by_vllm:
        ways = {
            "whole": lambda model: client.publish_model(model, tmp_path),
            "dtype": lambda model: client.publish_model(model, tmp_path, dtype="bfloat16"),
            "delta": by_delta,
            "send_weights": directly,
            "vllm": by_vllm,
        }
        for way, publish in ways.items():
            await (by_vllm if way == "vllm" else directly)(other)
            assert (await state())["logprobs"] != fresh["logprobs"]
            await publish(model)
            differing[way] = [name for name, value in (await state()).items() if value != fresh[name]]
    assert differing == {way: [] for way in ways} and "restarting" not in worker.log


@pytest.mark.parametrize("release", ["0.31.0", "0.32.0", "0.33.0", "0.34.0"])
async def test_the_own_sender_of_a_release_in_between_updates_again_and_again(client, fleet, release):
    worker = await start_worker(client, fleet, "llama", environment := environment_of(release))
    held = [await client.collective_rpc("exact_digests")]
    async with own_sender(fleet, environment) as send:
        for seed in (1, 0):
            await send(make_family("llama", seed))
            held.append(await client.collective_rpc("exact_digests"))
    assert held[0] == held[2] != held[1] and "restarting" not in worker.log


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_every_family_survives_a_broken_load_and_takes_the_same_bits_from_rounded_tensors(tmp_path, mode):
    command = [sys.executable, "-m", "tests.vllm.rounded_loads", tmp_path, *FAMILIES]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    settings["VLLM_RELOAD_MODE"] = mode
    subprocess.run(command, env=os.environ | environment_of("official") | settings, cwd=ROOT, check=True)
    found = {family: json.loads((tmp_path / f"{family}.json").read_text()) for family in FAMILIES}
    print(*found.items(), sep="\n")
    assert {family: one["differing"] for family, one in found.items()} == {family: [] for family in FAMILIES}
    assert max(one["share of the bytes"] for one in found.values()) < 0.51
