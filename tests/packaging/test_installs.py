"""rollq as users install it: outside the checkout, in environments of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import TOOLS, require

ROOT = Path(__file__).parents[2]
TRAINER = """
import importlib.util, sys, redis, rollq, rollq.cli
with rollq.SyncClient(sys.argv[1], sys.argv[2]) as client:
    client.pause()
    client.resume()
    small, large = client.generate(["hi", range(20_000)], rollq.Sampling(max_tokens=3), n=2, timeout=60)
    assert [len(rollout.logprobs) for rollout in small.rollouts + large.rollouts] == [3] * 4
    assert client.ack("g", next(client.consume("g")).id) == 1
assert not any(importlib.util.find_spec(name) for name in ("torch", "vllm", "arq"))
print(redis.__version__)
"""


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "--no-compile", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("schemas", "producer", "worker"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "All"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.extra_models)])
@pytest.mark.slow
async def test_an_install_runs_the_readme_and_a_file(origin, wheel, repository, client, fleet, tmp_path):
    scripts = environment(
        tmp_path / "venv",
        f"{wheel}[worker]" if origin == "wheel" else f"rollq[worker] @ git+file://localhost{repository}",
    )
    await fleet.spawn(client)
    (example,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    variables = {"ROLLQ_REDIS": fleet.url, "ROLLQ_QUEUE": fleet.queue}
    printed = run(scripts / "python", "-c", example, cwd=tmp_path, env=variables)
    assert printed.count("Span(version=0") == 8

    # There is no redis-server on this PATH.
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')

    def assert_runs(output):
        arguments = ("run", "prompts.jsonl", "-o", output, "--engine", "sim", "--max-tokens", 4)
        run(scripts / "rollq", *arguments, cwd=tmp_path, env={"PATH": str(scripts)})
        rows = [json.loads(line) for line in (tmp_path / output).read_text().splitlines()]
        assert [(row["status"], len(row["rollouts"][0]["token_ids"])) for row in rows] == [("done", 4)] * 2

    assert_runs("with-the-newest-fakeredis.jsonl")
    run(scripts / "pip", "install", "fakeredis==2.41.0")
    assert_runs("with-the-oldest-fakeredis.jsonl")


@pytest.mark.extra_models
async def test_the_base_install_works_with_the_oldest_and_the_newest_redis_py(
    wheel, tmp_path, client, fleet, server, queue
):
    await fleet.spawn(client)
    scripts = environment(tmp_path / "venv", wheel, "redis==5.0.1")
    assert run(scripts / "python", "-c", TRAINER, server.url, queue, cwd=tmp_path).strip() == "5.0.1"
    run(scripts / "pip", "install", "--upgrade", "redis[hiredis]")
    assert int(run(scripts / "python", "-c", TRAINER, server.url, queue, cwd=tmp_path).partition(".")[0]) >= 6


def test_importing_rollq_leaves_the_heavy_libraries_alone():
    code = "import sys, rollq, rollq.cli; print(*{'torch', 'vllm', 'arq', 'rollq_worker'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).strip() == ""


def test_the_compose_file_is_valid_and_keeps_redis_private():
    command = (require(TOOLS / "compose/bin/docker-compose"), "--profile", "cpu", "config", "--format", "json")
    services = json.loads(run(*command, cwd=ROOT, env=os.environ | {"REDIS_PASSWORD": "secret"}))["services"]
    redis = services.pop("redis")
    options = dict(zip(redis["command"][1::2], redis["command"][2::2], strict=True))
    assert {
        "--requirepass": "secret",
        "--appendonly": "yes",
        "--maxmemory-policy": "noeviction",
    }.items() <= options.items()
    assert [port["host_ip"] for port in redis["ports"]] == ["127.0.0.1"]
    assert set(services) == {"worker", "worker-cpu"}
    assert all("--check" in worker["healthcheck"]["test"] and "ports" not in worker for worker in services.values())


def test_the_compose_file_offers_a_private_store_whose_keys_the_workers_have():
    command = (require(TOOLS / "compose/bin/docker-compose"), "--profile", "store", "config", "--format", "json")
    variables = {"REDIS_PASSWORD": "secret", "ROLLQ_STORE": "s3://rollq"}
    services = json.loads(run(*command, cwd=ROOT, env=os.environ | variables))["services"]
    store, worker = services["store"], services["worker"]["environment"]
    assert [port["host_ip"] for port in store["ports"]] == ["127.0.0.1"]
    assert store["environment"] == {"AWS_ACCESS_KEY_ID": "rollq", "AWS_SECRET_ACCESS_KEY": "secret"}
    assert store["environment"].items() <= worker.items() and worker["ROLLQ_STORE"] == "s3://rollq"
