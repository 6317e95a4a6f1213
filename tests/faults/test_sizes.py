"""Large records, slow links, and what a worker leaves behind."""

import asyncio
import signal
import threading

import numpy as np
import pytest

from rollq import Job, Sampling
from rollq_schemas.codec import results as result_codec
from rollq_worker.engines import checks
from rollq_worker.host import worker as worker_module
from rollq_worker.jobs import held_job, outbox
from tests.support.audit import audit
from tests.support.engines import Mortal
from tests.support.servers import Proxy, RedisServer
from tests.support.waiting import until, until_status

MOE = {"sim_experts": "48x8x128"}


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis", "--save", "", "--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


async def test_large_arrays_are_checked_packed_and_unpacked_off_the_event_loop(client, fleet, monkeypatch):
    await fleet.start(slots=8, sim_step_ms=1, checkpoint_interval=0.02, **MOE)
    threads = {}

    def watch(owner, name, is_large):
        original = getattr(owner, name)

        def watched(*arguments):
            if is_large(*arguments):
                threads.setdefault(name, set()).add(threading.current_thread())
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(held_job, "check_experts", lambda experts, *_: len(experts) > 1000)
    watch(held_job, "encode_checkpoint", lambda tails, _: tails[0][1].experts is not None)
    watch(held_job, "decode_checkpoint", lambda payload: len(payload) > 100_000)
    watch(result_codec, "pack_rollouts", lambda *_: True)
    watch(result_codec, "unpack_rollouts", lambda *_: True)
    batch = await client.submit(Job(prompt=range(100_000), sampling=Sampling(max_tokens=1500, seed=1), n=4))
    await until(lambda: fleet.services[0].host.runner.tokens() > 10)
    await client.pause("handback")
    await client.resume()
    (result,) = await batch.results(60)
    audit(result, seed=1, experts=128)
    assert [rollout.continued for rollout in result.rollouts] == [1] * 4
    assert len(threads) == 5 and threading.main_thread() not in set().union(*threads.values())


def test_a_bad_row_is_found_after_rows_that_a_sibling_shares():
    routing = checks.Routing(2, 2, 8, [0, 1])
    good = np.tile(np.array([1, 2], np.uint8), (10_000, 2, 1))
    bad = good.copy()
    bad[9000, 1] = 3
    checks.check_experts(good, 10_000, routing, good)
    with pytest.raises(checks.RejectedHere):
        checks.check_experts(bad, 10_000, routing, good)


async def test_on_a_slow_link_finished_groups_do_not_pile_up_and_status_says_why(client, fleet, server, monkeypatch):
    monkeypatch.setattr(outbox, "_SLOW_SECONDS", 0.2)
    async with Proxy(server.port) as proxy:
        worker = await fleet.start(redis=proxy.url, slots=4, **MOE)
        proxy.bytes_per_second = 2e6
        sampling = Sampling(max_tokens=2000, seed=1)
        batch = await client.submit([Job(prompt=[index], sampling=sampling, n=4) for index in range(40)])
        status = await until_status(client, lambda status: "wait to be written" in (status.obstacle or ""))
        assert status.running <= 10 and "--store" in status.obstacle
        proxy.bytes_per_second = None
        assert {(result.status, result.attempts) for result in await batch.results(60)} == {("done", 1)}
        await fleet.stop(worker)


@pytest.mark.parametrize(("grace", "is_whole"), [(0, False), (30, True)])
async def test_a_handover_on_a_slow_link_uses_its_time_and_keeps_the_tokens(
    client, fleet, server, caplog, monkeypatch, grace, is_whole
):
    monkeypatch.setattr(worker_module, "_GOODBYE_SECONDS", 1.0)
    async with Proxy(server.port) as proxy:
        worker = await fleet.start(redis=proxy.url, sim_step_ms=1, grace=grace, checkpoint_interval=1000, **MOE)
        sampling = Sampling(max_tokens=3000, seed=1)
        batch = await client.submit([Job(prompt=[i] * 4000, sampling=sampling, n=2) for i in range(4)])
        await until(lambda: worker.host.runner.tokens() > 100)
        proxy.bytes_per_second = 5e6 if is_whole else 5e5
        # Frozen jobs cannot finish, so all of the grace period is left for writing.
        await client.pause("freeze")
        await fleet.stop(worker)
    assert ("the last checkpoints of 4 jobs are lost" in caplog.text) is not is_whole
    await client.resume()
    await fleet.start(**MOE)
    for result in await batch.results(60):
        audit(result, seed=1, experts=128)
        assert [(rollout.continued, rollout.restarted) for rollout in result.rollouts] == [(1, 0)] * 2


async def test_at_maxmemory_a_held_result_is_not_sent_again_until_it_fits(client, fleet, server):
    async with Proxy(server.port) as proxy:
        worker = await fleet.start(redis=proxy.url, **MOE)
        await client.submit(Job(id="unread", prompt=[1]))
        await until_status(client, lambda status: status.done)
        server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + 4_000_000)
        batch = await client.submit(Job(prompt=[1], sampling=Sampling(max_tokens=31_000, seed=1)))
        await until_status(client, lambda status: "maxmemory" in (status.obstacle or ""))
        looks = server.admin.info("commandstats")["cmdstat_exists"]["calls"]
        await until(lambda: server.admin.info("commandstats")["cmdstat_exists"]["calls"] > looks + 100)
        assert proxy.sent < 13e6
        server.admin.config_set("maxmemory", 0)
        audit((await batch.results(10))[0], seed=1, experts=128)
        await fleet.stop(worker)


async def test_isolation_after_unrelated_crashes_shows_and_ends_while_the_jobs_still_run(client, fleet):
    worker = await fleet.start(Mortal, slots=16, sim_step_ms=1, lease=1, stall_timeout=1)
    await client.submit([Job(prompt=[index], sampling=Sampling(max_tokens=100_000)) for index in range(16)])
    for _ in range(2):
        host = await until(lambda: worker.status().running == 16 and worker.host)
        host.engine.die()
        await until(lambda host=host: worker.host is not host)
    status = await until_status(client, lambda status: status.workers[0].hampered)
    assert "were in a crash" in status.workers[0].detail and status.workers[0].running < 16
    await until_status(client, lambda status: status.workers[0].running == 16 and not status.workers[0].detail, 60)


async def test_a_killed_worker_leaves_neither_its_folder_nor_its_pause(client, fleet, server, queue, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    killed = await fleet.spawn(client, lease=0.5, environment={"TMPDIR": str(scratch)})
    await fleet.start(lease=0.5)
    await client.pause(worker=killed.id)
    assert any(scratch.iterdir())
    killed.signal(signal.SIGKILL)
    await until(lambda: not any(scratch.iterdir()))
    await until(lambda: not server.admin.hexists(f"rollq:{{{queue}}}:control", f"paused:{killed.id}"))


async def test_a_paused_worker_that_was_taken_for_dead_is_still_paused(client, fleet, server, queue):
    frozen = await fleet.spawn(client, lease=0.5)
    await fleet.start(lease=0.5, slots=1)
    await client.pause(worker=frozen.id)
    frozen.signal(signal.SIGSTOP)
    await until(lambda: not server.admin.hexists(f"rollq:{{{queue}}}:control", f"paused:{frozen.id}"))
    frozen.signal(signal.SIGCONT)
    await until_status(client, lambda status: len(status.workers) == 2)
    assert server.admin.hget(f"rollq:{{{queue}}}:control", f"paused:{frozen.id}") == "wait"
    assert frozen.id not in {result.worker for result in await client.generate([[1]] * 20, timeout=30)}


async def test_a_client_that_checks_many_jobs_lets_other_tasks_run(client):
    turns, checked = [], []

    def jobs():
        for index in range(200):
            checked.append(index)
            yield Job(prompt=list(range(20_000)))

    submitting = asyncio.create_task(client.submit(jobs()))
    while not submitting.done():
        turns.append(len(checked))
        await asyncio.sleep(0)
    assert any(0 < count < 200 for count in turns)
