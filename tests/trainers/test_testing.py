import os
import subprocess
import sys

import pytest

USERS_TESTS = """
import asyncio

import pytest

from rollq import Client, Sampling

pytest_plugins = ["rollq.testing"]


def test_blocking(rollq_client):
    (result,) = rollq_client.generate(["hi"], Sampling(max_tokens=3), timeout=30)
    assert result.rollouts[0].token_count == 3 and result.rollouts[0].experts is None


@pytest.mark.parametrize("rollq_worker_args", [["--sim-experts", "4x2x8"]])
def test_own_client_on_an_empty_queue(rollq_client):
    async def generate():
        async with Client() as client:
            return await client.generate(["hi"], Sampling(max_tokens=3), timeout=30)

    assert asyncio.run(generate())[0].rollouts[0].experts.shape == (4, 4, 2)
    assert rollq_client.status().done == 1


@pytest.mark.parametrize("rollq_worker_args", [["--slots", "many"]])
def test_bad_option(rollq_client):
    raise AssertionError("the fixture should have raised")
"""


@pytest.mark.parametrize("redis_server", ["installed", "missing"])
@pytest.mark.slow
def test_a_users_suite_gets_a_queue_and_a_worker(tmp_path, redis_server):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    environment = os.environ | {"ROLLQ_ENGINE_ARGS": "--dtype float32", "TMPDIR": str(tmp_path)}
    if redis_server == "missing":
        (tmp_path / "rm").symlink_to("/bin/rm")
        environment["PATH"] = str(tmp_path)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "2 passed, 1 error" in run.stdout, run.stdout
    assert "the worker stopped: --slots" in run.stdout


def test_the_trainer_side_imports_nothing_heavy():
    code = (
        "import sys, rollq, rollq.integrations.trl, rollq.integrations.skyrl, rollq.integrations.verl;"
        "print(sorted({'torch', 'vllm', 'arq', 'pytest', 'trl', 'rollq_worker'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
