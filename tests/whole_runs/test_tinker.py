"""The Tinker SDK trains through SkyRL's Tinker server, which only saves a folder for each step and names it."""

import contextlib
import json
import os
import signal
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import transformers

from tests.support.gateway import gateway, root
from tests.support.models import TOLERANCE, make_model, save_model
from tests.support.servers import free_port
from tests.support.tools import TOOLS, require
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.waiting import until

# A new worker's memory rises for about a dozen steps, so its growth is judged after those.
STEPS, KILLED_AT, SETTLED_AT = 50, 3, 20
MB = 1024**2


def wide_model():
    """An adapter of it takes 6 MB, so that keeping the unused ones would show in the worker's memory."""
    config = make_model("dense", 0).config
    config.intermediate_size, config.initializer_range, config.tie_word_embeddings = 8192, 0.03, False
    model = transformers.AutoModelForCausalLM.from_config(config)
    # No adapter changes the output head, so its size limits how far one can move the logits.
    model.lm_head.weight.data *= 5
    return model


def size_of(folder):
    sizes = []
    for parent, _, names in os.walk(folder):
        with contextlib.suppress(FileNotFoundError):
            sizes += [Path(parent, name).stat().st_size for name in names]
    return sum(sizes)


@pytest.mark.timeout(1200)
async def test_two_tenants_train_through_a_killed_worker(client, fleet, home, tmp_path):
    tools, port, model = require(TOOLS / "tinker"), free_port(), save_model(wide_model(), tmp_path / "model")
    for folder in (adapters := tmp_path / "adapters", scratch := tmp_path / "scratch"):
        folder.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": f"{tools / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "JAX_PLATFORMS": "cpu",
        "TINKER_TELEMETRY": "0",
        "HF_HUB_OFFLINE": "1",
        "UV_OFFLINE": "1",
    }

    async def start_worker(**variables):
        # With its own default, vLLM would drop unused adapters from its memory even if rollq did not.
        # The pages of the KV cache count only once they are used, so a small cache ends that growth early.
        flags = (*ENGINE_FLAGS, "--max-cpu-loras", "64", "--kv-cache-memory-bytes", "16M")
        options = {"engine": "vllm", "slots": 32, "lease": 10, "environment": environment_of("official") | variables}
        return await fleet.spawn(client, *flags, model=model, adapters=adapters, **options)

    async with gateway(fleet) as api, httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http:
        server = fleet.run(
            [
                *(tools / "bin/uv", "run", "--no-project", "--python", tools / "bin/python", "-m", "skyrl.tinker.api"),
                *("--base-model", model, "--backend", "jax", "--backend-config", '{"max_lora_adapters": 3}'),
                *("--external-inference-url", root(api), "--external-inference-lora-base", adapters),
                *("--host", "127.0.0.1", "--port", port, "--checkpoints-base", tmp_path / "checkpoints"),
                *("--database-url", f"sqlite:///{tmp_path}/tinker.db"),
            ],
            environment,
        )
        worker = await start_worker()

        async def is_up():
            assert server.process.poll() is None, server.log
            with contextlib.suppress(httpx.TransportError):
                return (await http.get("/api/v1/healthz")).is_success

        await until(is_up, 200)
        assert (await http.post(f"{root(api)}/v1/load_lora_adapter")).status_code == 404
        program = Path(__file__).with_name("tinker_trainer.py")
        trainer = fleet.run([tools / "bin/python", program, f"http://127.0.0.1:{port}", model, STEPS], environment)

        def steps():
            assert not trainer.process.poll() and server.process.poll() is None, trainer.log + server.log[-5000:]
            return [json.loads(line) for line in trainer.log.splitlines() if line.startswith("{") and line[-1] == "}"]

        async def stop_amid_a_job():
            if (await client.status()).running:
                worker.signal(signal.SIGSTOP)
                if held := [job.id for job in await client.jobs() if job.state == "running"]:
                    return held
                worker.signal(signal.SIGCONT)
            return []

        await until(lambda: len(steps()) >= 2 * KILLED_AT, 400)
        interrupted = await until(stop_amid_a_job, 60)
        worker.signal(signal.SIGKILL)
        # glibc now returns each large block when it is freed, so the resident memory is what the worker really holds.
        worker = await start_worker(TMPDIR=str(scratch), MALLOC_MMAP_THRESHOLD_="16384")
        await until(lambda: len(steps()) >= 2 * (SETTLED_AT - 1), 400)
        processes = [main := psutil.Process(worker.process.pid), *main.children(recursive=True)]
        readings = {step: [] for step in range(SETTLED_AT, STEPS + 1)}

        def has_ended(step):
            readings[step].append((sum(one.memory_info().rss for one in processes), size_of(scratch)))
            return len(steps()) >= 2 * step

        for step in readings:
            await until(partial(has_ended, step), 300)
        assert await trainer.exit_status() == 0, trainer.log

    results = await client.attach([job.id for job in await client.jobs()]).results(30)
    assert [result.status for result in results] == ["done"] * 4 * STEPS
    assert len({result.adapter for result in results}) == 2 * STEPS
    assert all(result.worker == worker.id for result in results if result.id in interrupted)
    assert (await client.status()).adapters == {}

    gap, one_adapter = max(step["gap"] for step in steps()), size_of(adapters) / MB / (2 * STEPS)
    # A forward pass takes memory for a moment, so a step's least reading counts.
    usage = [np.min(of_step, 0) / MB for of_step in readings.values()]
    # One drop may hide a steady rise, so growth is judged in two ways.
    steady = np.median(np.diff(usage, axis=0), 0) * (len(usage) - 3)
    memory, disk = np.maximum(steady, np.min(usage[-3:], 0) - np.min(usage[:3], 0))
    unevicted = 2 * (len(usage) - 3) * one_adapter
    print(f"\nTinker: gap {gap:.1e}; {len(interrupted)} jobs were on the killed worker")
    print(f"the worker's memory and disk from step {SETTLED_AT}, in MB: {np.round(usage).T.tolist()}")
    print(f"they grew by {memory:.0f} and {disk:.0f} MB, while {unevicted:.0f} MB of new adapters came")
    for tenant in ("low", "high"):
        rewards = [step["reward"] for step in steps() if step["tenant"] == tenant]
        print(f"the reward of {tenant!r} went from {np.mean(rewards[:3]):.2f} to {np.mean(rewards[-3:]):.2f}")
        assert len(rewards) == STEPS and np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert gap < TOLERANCE
    assert memory < unevicted / 6 and disk < unevicted / 6
