"""deploy/slurm/workers.sbatch on a real Slurm that preempts it. `make test-slurm` runs these."""

import asyncio
import re
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rollq import Client, Job, Sampling
from tests.support.audit import audit
from tests.support.models import TOLERANCE
from tests.support.servers import RedisServer
from tests.support.slurm import Slurm
from tests.support.waiting import until, until_job, until_status

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "deploy" / "slurm" / "workers.sbatch"
EXAMPLE = ROOT / "examples" / "agent_grpo.py"
SIM = ("--engine", "sim", "--sim-step-ms", "50")
STEPS, PREEMPTED_AFTER = 50, (5, 20, 35)


async def test_the_job_hands_over_its_tokens_and_comes_back_until_it_is_cancelled(tmp_path):
    """The cases mostly wait for Slurm, so they run side by side. Slurm's commands block, so each has a thread."""

    async def on_a_cluster(case, grace_time):
        folder = tmp_path / f"{case.__name__}{grace_time}"
        with RedisServer(folder / "redis") as server:
            async with Slurm(folder / "slurm", 2, grace_time) as slurm, Client(server.url) as client:
                await case(slurm, server, client)

    async with asyncio.TaskGroup() as group:
        for case, grace_time in (preempted, 0), (preempted, 30), (time_limit, 0), (failing, 0):
            group.create_task(asyncio.to_thread(asyncio.run, on_a_cluster(case, grace_time)))


async def preempted(slurm, server, client):
    # Tokens are saved only at the handover, and a job that loses an attempt fails.
    flags = ("--replicas", 2, "--checkpoint-interval", 3600, "--max-attempts", 1)
    id = slurm.submit(RECIPE, *SIM, *flags, ROLLQ_REDIS=server.url)
    await until_status(client, lambda status: [worker.slots > 0 for worker in status.workers] == [True] * 2, 60)
    sampling = Sampling(max_tokens=20_000, seed=1)
    batch = await client.submit([Job(id=name, prompt=[1], sampling=sampling) for name in "abcd"])
    await until_status(client, lambda status: status.running == 4)

    slurm.preempt(id)
    saved = await until_job(client, "a", lambda job: job.tokens > 0, 60)
    await until(lambda: slurm.restarts(id) == 1, 60)
    await until_job(client, "a", lambda job: job.state == "running" and job.worker != saved.worker, 60)
    await until_status(client, lambda status: status.running == 4)

    slurm.run("scancel", id)
    await until(lambda: not slurm.run("squeue", "-h"), 60)
    assert (slurm.job(id)["JobState"], slurm.restarts(id)) == ("CANCELLED", 1)
    assert (await client.status()).workers == []

    slurm.submit(RECIPE, "--engine", "sim", ROLLQ_REDIS=server.url)
    for result in await batch.results(60):
        (rollout,) = result.rollouts
        assert (result.status, result.attempts, rollout.continued, rollout.restarted) == ("done", 1, 2, 0)
        audit(result, seed=1)


async def time_limit(slurm, server, client):
    array = slurm.submit("--array=1-2", "--time=60", RECIPE, *SIM, ROLLQ_REDIS=server.url)
    await until_status(client, lambda status: len(status.workers) == 2, 60)
    # The last task has the array's own id. With a minute left, its notice comes at Slurm's next look at the limits.
    slurm.run("scontrol", "update", f"JobId={array}_2", "TimeLimit=1")
    await until(lambda: slurm.restarts(f"{array}_2") and slurm.job(f"{array}_2")["JobState"] == "RUNNING", 120)
    assert "ended with status 0" in (slurm.folder / f"slurm-{array}_2.out").read_text()
    assert slurm.restarts(f"{array}_1") == 0


async def failing(slurm, server, client):
    mistyped = slurm.submit(RECIPE, "--no-such-option", ROLLQ_REDIS=server.url)
    await until(lambda: slurm.job(mistyped)["JobState"] == "FAILED", 60)
    assert slurm.restarts(mistyped) == 0

    server.kill()
    id = slurm.submit(RECIPE, *SIM, ROLLQ_REDIS=server.url)
    await until(lambda: slurm.job(id)["Reason"] == "BeginTime", 120)
    server.start()
    await until_status(client, lambda status: status.workers, 60)
    assert slurm.restarts(id) and "ended with status 1" in (slurm.folder / f"slurm-{id}.out").read_text()


async def test_vllm_outlives_the_notice_and_generates_until_the_handover(server, client, queue, tmp_path):
    """Slurm sends SIGTERM to every process of the step, and so to vLLM's own too."""
    example = runpy.run_path(str(EXAMPLE))
    config = example["make_model"](model := tmp_path / "model").config
    config.max_position_embeddings = 32_768
    config.save_pretrained(model)
    flags = ("--model", model, "--checkpoint-interval", 0.1, "--max-attempts", 1, "--", *example["ENGINE_FLAGS"])
    async with Slurm(tmp_path / "slurm", 1, grace_time=30) as slurm:
        id = slurm.submit(RECIPE, *flags, ROLLQ_REDIS=server.url, ROLLQ_QUEUE=queue)
        await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=32_000, ignore_eos=True)))
        await until_job(client, "long", lambda job: job.tokens, 200)
        began = time.monotonic()
        slurm.preempt(id)
        await until_status(client, lambda status: "stopping" in [worker.state for worker in status.workers])
        (warned,) = await client.jobs(["long"])
        job = await until_job(client, "long", lambda job: job.state != "running", 60)
        handed_over = time.monotonic() - began
        await until(lambda: slurm.restarts(id), 60)
        print(f"\n{warned.tokens} tokens at the notice, and {job.tokens} at the handover after {handed_over:.1f} s")
        print(f"requeued after {time.monotonic() - began:.1f} s")
    assert job.state == "queued" and job.tokens > warned.tokens + 100, job


@pytest.mark.timeout(900)
async def test_the_agent_learns_while_its_workers_are_preempted(server, tmp_path):
    log, began = tmp_path / "trainer.log", time.monotonic()
    options = ["--redis", server.url, "--folder", tmp_path, "--steps", str(STEPS)]

    def printed(pattern):
        assert trainer.poll() in (None, 0), log.read_text()
        return re.findall(pattern, log.read_text(), re.M)

    def gaps():
        return [float(gap) for gap in printed(r"logprob_gap (\S+)")]

    with log.open("w") as file:
        command = [sys.executable, EXAMPLE, *options]
        trainer = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        async with Slurm(tmp_path / "slurm", 2, grace_time=30) as slurm, Client(server.url, "agents") as client:
            (flags,) = await until(lambda: printed(r"^start workers with: (.*)\n"), 120)
            jobs = {
                name: slurm.submit(RECIPE, *shlex.split(flags), ROLLQ_REDIS=server.url, ROLLQ_NAME=name)
                for name in ("a", "b")
            }
            victims = []
            for step in PREEMPTED_AFTER:
                await until(lambda step=step: len(gaps()) >= step, 300)

                def busy(status):
                    return [one.id for one in status.workers if one.running and one.id not in victims]

                victims.append(busy(await until_status(client, busy, 300))[0])
                restarts = slurm.restarts(id := jobs[victims[-1].partition("-")[0]])
                urgent = slurm.preempt(id)
                await until(lambda urgent=urgent: slurm.job(urgent)["JobState"] == "COMPLETED", 60)
                assert slurm.restarts(id) == restarts + 1 and len(gaps()) < STEPS
            ((first, last),) = await until(lambda: printed(r"^reward (\S+) -> (\S+)\n"), 300)
            assert trainer.wait(60) == 0
            assert sum(map(slurm.restarts, jobs.values())) == len(PREEMPTED_AFTER)
            assert (await client.status()).failed == 0
    finally:
        trainer.kill()
        trainer.wait()
    print(f"\nreward {first} -> {last}, largest gap {max(gaps()):.1e}, {time.monotonic() - began:.0f} s")
    assert float(last) > float(first) + 0.2
    assert len(gaps()) == STEPS and max(gaps()) < TOLERANCE
    assert printed(r"episode \S+ failed.*") == []
