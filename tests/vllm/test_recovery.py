"""Real vLLM workers that are killed, stopped and replaced in mid-rollout."""

import asyncio
import signal

import numpy as np
import psutil
import pytest

from rollq import Job, Sampling
from rollq_schemas.codec.checkpoints import decode_checkpoint
from tests.support.audit import versions
from tests.support.models import assert_matches, long_prompt
from tests.support.vllm_flags import OWN_PROCESS
from tests.support.waiting import freeze_after_progress, until, until_job, until_status

LONG = Sampling(max_tokens=800, ignore_eos=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stored_tokens(server, queue, id):
    payloads = server.admin.execute_command("LRANGE", f"rollq:{{{queue}}}:progress:{id}", 0, -1, NEVER_DECODE=True)
    return np.concatenate([tail.token_ids for payload in payloads for _, tail in decode_checkpoint(payload)])


@pytest.mark.extra_models
async def test_moe_rollouts_survive_a_kill_a_sigterm_and_a_dead_engine(own_rig, client, server, queue):
    """One story, because every worker and every restart takes most of a minute."""
    rig = own_rig("moe", environment=OWN_PROCESS)
    workers = await asyncio.gather(*(rig.start_worker(name=name, lease=5) for name in ("one", "two", "three")))
    by_id = {worker.id: worker for worker in workers}

    async def owner(id):
        return by_id[(await client.jobs([id]))[0].worker]

    unseeded = await client.generate([[1]] * 9, Sampling(max_tokens=30, ignore_eos=True), timeout=120)
    assert len({result.worker for result in unseeded}) > 1
    assert len({result.rollouts[0].token_ids.tobytes() for result in unseeded}) == 9

    await client.submit(Job(id="killed", prompt=long_prompt(5), sampling=LONG))
    await freeze_after_progress(client, ["killed"])
    victim = await owner("killed")
    engine_processes = psutil.Process(victim.process.pid).children(recursive=True)
    victim.signal(signal.SIGKILL)
    await until_job(client, "killed", lambda job: job.state == "queued")
    kept = stored_tokens(server, queue, "killed")
    await client.resume()
    result = await client.result("killed", timeout=120)
    (rollout,) = result.rollouts
    assert (result.attempts, rollout.continued, rollout.restarted) == (2, 1, 0) and result.worker != victim.id
    assert len(kept) > 10 and np.array_equal(rollout.token_ids[: len(kept)], kept)
    assert_matches(result, rig.models)
    assert len(engine_processes) >= 3
    await until(lambda: not any(map(is_alive, engine_processes)))

    await client.submit(Job(id="stopped", prompt=long_prompt(6), sampling=LONG, n=2))
    await freeze_after_progress(client, ["stopped"])
    await client.update_weights(*rig.next_checkpoint(), mode="interrupt")
    await freeze_after_progress(client, ["stopped"])
    leaver = await owner("stopped")
    leaver.signal(signal.SIGTERM)
    assert await leaver.exit_status() == 0
    await client.resume()
    result = await client.result("stopped", timeout=120)
    assert result.attempts == 1
    assert [(versions(r), r.continued, r.restarted) for r in result.rollouts] == [([0, 1], 1, 0)] * 2
    assert_matches(result, rig.models)

    await client.submit(Job(id="orphaned", prompt=long_prompt(7), sampling=LONG))
    await freeze_after_progress(client, ["orphaned"])
    last = await owner("orphaned")
    core = last.engine_core()
    engine_processes = [core, *core.children(recursive=True)]
    core.kill()
    await until_status(client, lambda status: status.workers[0].state == "restarting")
    await client.resume()
    result = await client.result("orphaned", timeout=280)
    assert (result.worker, versions(result.rollouts[0]), result.rollouts[0].continued) == (last.id, [1], 1)
    assert_matches(result, rig.models)
    assert not any(map(is_alive, engine_processes))
