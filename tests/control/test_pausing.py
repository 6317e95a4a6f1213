"""Pauses, sleep and one-off commands, on a real Redis and the simulated engine."""

import asyncio
import signal

import pytest

from rollq import ControlError, ControlTimeout, Job, Sampling
from rollq_worker.engines.base import Refused
from rollq_worker.engines.sim import model
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import audit, versions
from tests.support.engines import gated
from tests.support.waiting import freeze_after_progress, until, until_status

SHORT = Sampling(max_tokens=8, seed=1)
LONG = Sampling(max_tokens=600, seed=1)
SLOW = {"sim_step_ms": 1, "checkpoint_interval": 0.02}


async def heartbeats(server, queue, worker, count=2):
    """Proof that the worker has had its chances to claim."""
    for _ in range(count):
        key = f"rollq:{{{queue}}}:worker:{worker.id}"
        seen = server.admin.hget(key, "seen_ms")
        await until(lambda key=key, seen=seen: server.admin.hget(key, "seen_ms") != seen)


async def test_a_pause_lets_running_jobs_finish_and_starts_no_other(client, fleet, server, queue):
    workers = [await fleet.start(slots=8, lease=0.5, **SLOW) for _ in range(2)]
    batch = await client.submit([Job(prompt=[index], sampling=LONG) for index in range(30)])
    await fleet.until_running(16)
    assert sorted((await client.pause()).workers) == sorted(worker.id for worker in workers)
    paused = await client.status()
    assert (paused.running, paused.done + paused.queued) == (0, 30) and paused.done >= 16
    assert {worker.state for worker in paused.workers} == {"paused"}
    await heartbeats(server, queue, await fleet.start(lease=0.5))
    assert (await client.status()).queued == paused.queued > 0
    await client.resume()
    results = await batch.results(30)
    assert {(result.status, result.attempts) for result in results} == {("done", 1)}
    assert {worker.id for worker in workers} <= {result.worker for result in results}


async def test_a_frozen_job_keeps_its_lease_and_makes_no_token(client, fleet, server, queue):
    first = await fleet.start(lease=1, stall_timeout=0.5, **SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    await freeze_after_progress(client, ["a"])
    tokens = first.host.runner.tokens()
    await heartbeats(server, queue, await fleet.start(lease=1), count=8)
    assert first.host.runner.tokens() == tokens
    await client.resume()
    result = await client.result("a", timeout=30)
    assert (result.worker, result.attempts, result.rollouts[0].continued) == (first.id, 1, 0)
    audit(result, seed=1)


async def test_one_worker_hands_its_jobs_to_another(client, fleet, caplog):
    first = await fleet.start(sim_experts="2x2x8", **SLOW)
    await client.submit(Job(id="a", prompt=[1, 2], sampling=LONG, n=2))
    await freeze_after_progress(client, ["a"])
    await client.pause("handback", worker=first.id)
    second = await fleet.start(sim_experts="2x2x8")
    with pytest.raises(ControlError, match="whole queue is paused"):
        await client.resume(worker=second.id)
    await client.resume()
    assert f"stay so until each is resumed: {first.id}" in caplog.text
    result = await client.result("a", timeout=30)
    assert (result.worker, result.attempts, [r.continued for r in result.rollouts]) == (second.id, 1, [1, 1])
    audit(result, seed=1, experts=8)
    assert {w.id: w.state for w in (await client.status()).workers} == {first.id: "paused", second.id: "serving"}
    with pytest.raises(ControlError, match="no live worker 'typo'"):
        await client.pause(worker="typo")


async def test_a_job_between_claim_and_engine_does_not_slip_past_a_pause(client, fleet):
    engine = gated("render")
    worker = await fleet.start(engine)
    await client.submit(Job(id="a", prompt="text", sampling=SHORT))
    await engine.arrived.wait()
    await client.pause(timeout=30)
    engine.gate.set()
    assert (await client.jobs("a"))[0].state == "queued"
    assert worker.host.runner.tokens() == 0
    await client.resume()
    assert (await client.result("a", timeout=30)).attempts == 1
    assert worker.host.runner.tokens() == 8


async def test_a_pause_set_by_hand_holds_and_lifts(client, fleet, server, queue):
    await fleet.start(lease=0.5)
    server.admin.hset(f"rollq:{{{queue}}}:control", "paused", "1")
    await client.submit(Job(id="a", prompt=[1], sampling=SHORT))
    assert (await until_status(client, lambda s: s.workers[0].state == "paused")).queued == 1
    server.admin.hdel(f"rollq:{{{queue}}}:control", "paused")
    assert (await client.result("a", timeout=30)).status == "done"


async def test_a_worker_that_never_answers_is_named_at_the_deadline(client, fleet, checkpoint):
    silent, other = await fleet.spawn(client, lease=60), await fleet.start()
    silent.signal(signal.SIGSTOP)
    for call in (client.pause, client.sleep, client.start_profile):
        with pytest.raises(ControlTimeout, match=silent.id) as caught:
            await call(timeout=1)
        assert list(caught.value.workers) == [silent.id]
    await client.update_weights(1, checkpoint, wake=True)
    health = await client.health()
    assert health[other.id] is None and "lacks version 1: it is silent" in health[silent.id]
    silent.signal(signal.SIGCONT)
    await until_status(client, lambda status: [(w.state, w.version) for w in status.workers] == [("paused", 1)] * 2)


async def test_a_worker_that_vanishes_during_a_call_is_named(client, fleet):
    doomed, other = await fleet.spawn(client, lease=2), await fleet.start()
    doomed.signal(signal.SIGKILL)
    reached = await client.pause(timeout=30)
    assert (reached.workers, reached.vanished) == ([other.id], [doomed.id])


@pytest.mark.parametrize("mode", ["wait", "handback"])
async def test_jobs_are_out_before_a_sleep_and_finish_on_restored_weights(client, fleet, checkpoint, mode):
    await fleet.start(slots=2, **SLOW)
    await client.update_weights(2, checkpoint)
    batch = await client.submit([Job(prompt=[index], sampling=LONG) for index in range(4)])
    await fleet.until_running(2)
    await client.sleep(2, mode=mode)
    status = await client.status()
    assert (status.running, status.workers[0].state, status.workers[0].version) == (0, "asleep", None)
    assert "asleep" in status.obstacle
    with pytest.raises(ControlError, match="asleep"):
        await client.update_weights(3, checkpoint)
    await client.wake(["kv_cache"])
    assert (await client.status()).running == 0
    await client.wake(["weights"])
    for result in await batch.results(30):
        assert (versions(result.rollouts[0]), result.attempts) == ([2], 1)
        audit(result, seed=1)


async def test_waking_does_not_undo_a_pause(client, fleet):
    worker = await fleet.start()
    await client.pause()
    await client.sleep(worker=worker.id)
    await client.wake(worker=worker.id)
    assert (await client.status()).workers[0].state == "paused"


async def test_a_checkpoint_that_changed_during_a_sleep_is_not_served(client, fleet, checkpoint):
    await fleet.start()
    await client.update_weights(1, checkpoint)
    await client.sleep(2)
    (checkpoint / "config.json").write_text('{"other": 1}')
    with pytest.raises(ControlError, match=r"woke without weights.*has changed"):
        await client.wake()


async def test_concurrent_control_calls_all_take_effect(client, fleet, checkpoint):
    await fleet.start()
    loads = (client.load_adapter(f"tenant{index}", index, checkpoint) for index in range(8))
    await asyncio.gather(client.pause(), client.update_weights(1, checkpoint), *loads)
    status = await client.status()
    assert (status.paused, status.version, len(status.adapters)) == (True, 1, 8)


async def test_pausing_one_adapter_lets_the_others_go_on(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    for name in "ab":
        await client.load_adapter(name, 1, checkpoint)
    running = await client.submit(Job(prompt=[1], sampling=LONG, adapter="a"))
    await fleet.until_running(1)
    await client.pause(adapter="a")
    assert (await running.results(1))[0].status == "done"
    held = await client.submit([Job(prompt=[index], sampling=SHORT, adapter="a") for index in range(300)])
    assert (await client.generate([[1]], SHORT, adapter="b", timeout=30))[0].adapter == "b"
    status = await client.status()
    assert status.queued == 300 and "paused adapter" in status.obstacle
    await client.resume(adapter="a")
    assert {result.status for result in await held.results(30)} == {"done"}


async def test_a_running_job_keeps_the_adapter_that_it_began_with(client, fleet, checkpoint):
    worker = await fleet.start(**SLOW)
    await client.load_adapter("a", 1, checkpoint)
    await client.submit(Job(id="old", prompt=[1], sampling=LONG, adapter="a"))
    await freeze_after_progress(client, ["old"])
    await client.load_adapter("a", 2, checkpoint)
    with pytest.raises(ControlError, match="not above"):
        await client.load_adapter("a", 2, checkpoint)
    await client.resume()
    (new,) = await client.generate([[1]], SHORT, adapter="a", timeout=30)
    old = await client.result("old", timeout=30)
    assert (old.adapter_version, new.adapter_version) == (1, 2)
    for result in (old, new):
        audit(result, seed=1)
    await until(lambda: list(worker.host.engine.adapters.values()) == [model.weights(2, checkpoint)])


async def test_a_worker_that_cannot_sleep_is_named_at_once_and_the_others_sleep(client, fleet):
    class Sleepless(SimEngine):
        async def sleep(self, level):
            raise Refused("it has no sleep mode")

    other = await fleet.start(sim_step_ms=1)
    await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    await fleet.until_running(1)
    sleepless = await fleet.start(Sleepless)
    with pytest.raises(ControlError, match=r"cannot sleep.*no sleep mode") as caught:
        await client.sleep(timeout=30)
    assert (list(caught.value.workers), other.status().jobs) == ([sleepless.id], 1)
    await client.cancel(["long"])
    await until(lambda: other.status().state == "asleep")
    assert len((await client.wake(timeout=30)).workers) == 2


@pytest.mark.parametrize("level", [True, 2.0, 3])
async def test_a_wrong_level_of_sleep_leaves_the_control_record_readable(client, level):
    with pytest.raises(ValueError, match="level must be 1 or 2"):
        await client.sleep(level, wait=False)
    assert not (await client.status()).asleep
