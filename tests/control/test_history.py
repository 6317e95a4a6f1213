"""The status of each weight version, and the staleness that follows from rollbacks."""

import asyncio
import itertools
import logging
import shutil
import threading

import pytest

from rollq import ControlError, Job, RolloutStream, Sampling
from tests.support.audit import audit, own_folder, versions
from tests.support.engines import gated
from tests.support.stores import FlakyFileSystem
from tests.support.waiting import freeze_after_progress, until, until_job, until_status

SHORT = Sampling(max_tokens=4, seed=1)
LONG = Sampling(max_tokens=800, seed=1)
SLOW = {"sim_step_ms": 1, "checkpoint_interval": 0.02}


async def fates(client):
    return [(entry.version, entry.fate) for entry in (await client.status()).publications][::-1]


def source(**fields):
    return (Job(prompt=[index], sampling=SHORT, meta=index, **fields) for index in itertools.count())


async def test_status_gives_every_fate(client, fleet, tmp_path):
    worker = await fleet.start()
    for version in (1, 2, 3):
        await client.update_weights(version, own_folder(tmp_path, version))
    with pytest.raises(ControlError, match="stays at version 3"):
        await client.update_weights(4, tmp_path / "nowhere")
    await client.update_weights(2, own_folder(tmp_path, 2), rollback=True)
    await fleet.stop(worker)
    await client.update_weights(3, own_folder(tmp_path, 3), wait=False)
    expected = ["replaced", "replaced", "replaced", "undone", "refused", "in_force", "pending"]
    assert await fates(client) == list(zip([0, 1, 2, 3, 4, 2, 3], expected, strict=True))
    for version in range(4, 60):
        await client.update_weights(version, tmp_path, wait=False)
    assert len(await fates(client)) == 32


async def test_folders_that_appear_late_are_waited_for(client, fleet, checkpoint, tmp_path):
    worker = await fleet.spawn(client)
    for version in range(1, 7):
        await client.update_weights(version, tmp_path / f"v{version}", wait=False)
        await until_status(client, lambda status, name=f"v{version}": name in (status.workers[0].detail or ""))
        shutil.copytree(checkpoint, tmp_path / "partial").rename(tmp_path / f"v{version}")
    status = await until_status(client, lambda status: status.workers[0].version == 6)
    assert (status.version, status.refusal) == (6, None) and "refusing" not in worker.log


async def test_a_refusal_shows_although_nobody_waits(client, fleet, checkpoint, tmp_path, caplog):
    await fleet.start()
    await client.submit(Job(prompt=[1], sampling=SHORT, min_version=1))
    await client.update_weights(1, tmp_path / "nowhere", wait=False)
    status = await until_status(client, lambda status: status.refusal and status.workers[0].state == "serving")
    assert "every worker refused version 1: there is no folder" in status.refusal
    await until_status(client, lambda later: status.refusal in (later.obstacle or "") and later.version == 0)
    with caplog.at_level(logging.WARNING, "rollq"):
        await client.update_weights(2, checkpoint, wait=False)
    assert status.refusal in caplog.messages and (await client.status()).refusal is None


@pytest.mark.parametrize("bad", [1, 3])
async def test_bad_versions_revert_to_a_good_one_that_was_still_draining(client, fleet, checkpoint, tmp_path, bad):
    worker = await fleet.start(**SLOW)
    await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    await fleet.until_running(1)
    await client.update_weights(1, checkpoint, wait=False)
    await until(lambda: worker.status().state == "draining")
    for version in range(2, 1 + bad):
        await client.update_weights(version, tmp_path / "nowhere", wait=False)
    with pytest.raises(ControlError, match=f"no worker could load version {1 + bad}"):
        await client.update_weights(1 + bad, tmp_path / "nowhere")
    await until_status(client, lambda status: status.version == 1)
    await client.cancel("long")
    assert versions((await client.generate([[1]], SHORT, timeout=30))[0].rollouts[0]) == [1]
    assert await fates(client) == [(0, "replaced"), (1, "in_force"), *((v, "refused") for v in range(2, 2 + bad))]


async def test_a_version_that_loads_after_it_was_overtaken_is_what_a_refusal_reverts_to(client, fleet, tmp_path):
    engine = gated("load_weights")
    await fleet.start(engine)
    await client.update_weights(1, own_folder(tmp_path, 1), wait=False)
    await engine.arrived.wait()
    await client.update_weights(2, tmp_path / "nowhere", wait=False)
    engine.gate.set()
    await until_status(client, lambda status: status.refusal)
    assert await fates(client) == [(0, "replaced"), (1, "in_force"), (2, "refused")]


@pytest.mark.parametrize("back_to", [2, 10])
@pytest.mark.parametrize("adapter", [None, "a"])
async def test_a_live_stream_yields_nothing_of_undone_weights(client, fleet, tmp_path, adapter, back_to):
    async def publish(version, folder, **options):
        call = client.update_weights if adapter is None else lambda *a, **k: client.load_adapter("a", *a, **k)
        await call(version, own_folder(tmp_path, folder), **options)
        return (await client.status()).publications[0].weights_id

    await fleet.start()
    await publish(10, 10)
    stream = RolloutStream(client, source(adapter=adapter), batch_size=4, max_staleness=2, timeout=30)
    await anext(stream)
    await until_status(client, lambda status: status.done == 12)
    wanted = {await publish(back_to, 99, rollback=True)}
    # The numbers catch up with the undone ones, which must not make those fresh again.
    wanted.add(await publish(11, 11))
    for result in await anext(stream):
        assert (result.adapter_weights_id if adapter else result.rollouts[0].versions[0].weights_id) in wanted
    assert stream.metrics()["rollq/reruns"] == 8


async def test_a_second_restore_keeps_nothing_of_the_steps_that_the_first_undid(client, fleet, tmp_path):
    await fleet.start()
    await client.update_weights(3, own_folder(tmp_path, 3))
    first = RolloutStream(client, source(), batch_size=4, max_staleness=1, timeout=30)
    await anext(first)
    await until_status(client, lambda status: status.done == 8)
    state = first.state_dict()
    await client.update_weights(2, own_folder(tmp_path, 2), rollback=True)
    await client.update_weights(3, own_folder(tmp_path, 33))
    await client.update_weights(3, own_folder(tmp_path, 33), rollback=True)
    second = RolloutStream(client, source(), batch_size=4, max_staleness=1, timeout=30)
    second.load_state_dict(state)
    for result in await anext(second):
        audit(result, seed=1, folder_of=lambda _: own_folder(tmp_path, 33))
    assert not second.dropped


@pytest.mark.parametrize("is_rewritten", [False, True])
async def test_going_back_to_a_folder_keeps_its_rollouts_unless_it_was_written_again(
    client, fleet, tmp_path, is_rewritten
):
    await fleet.start()
    await client.update_weights(2, own_folder(tmp_path, 2))
    stream = RolloutStream(client, source(), batch_size=4, max_staleness=1, timeout=30)
    await anext(stream)
    await until_status(client, lambda status: status.done == 8)
    await client.update_weights(3, own_folder(tmp_path, 3))
    if is_rewritten:
        (own_folder(tmp_path, 2) / "config.json").write_text('{"another": "step"}')
    await client.update_weights(2, own_folder(tmp_path, 2), rollback=True)
    assert len(await anext(stream)) == 4 and stream.metrics()["rollq/reruns"] == 4 * is_rewritten


async def test_no_job_starts_on_undone_weights_while_the_rollback_downloads(client, fleet, checkpoint, monkeypatch):
    release = threading.Event()
    worker = await fleet.start(slots=1, **SLOW)
    await client.update_weights(5, checkpoint)
    monkeypatch.setattr(FlakyFileSystem, "before", staticmethod(lambda *_: release.wait(30)))
    await client.submit(Job(id="in the way", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    waiting = await client.submit([Job(prompt=[index], sampling=SHORT, max_staleness=0) for index in range(4)])
    await client.update_weights(2, f"flaky://{checkpoint}", rollback=True, wait=False)
    await until(lambda: worker.status().state == "fetching")
    await client.cancel("in the way")
    await until_status(client, lambda status: status.workers[0].jobs == 0)
    release.set()
    assert {(result.status, *versions(result.rollouts[0])) for result in await waiting.results(30)} == {("done", 2)}


@pytest.mark.parametrize("mode", ["drain", "interrupt"])
@pytest.mark.parametrize("back_to", [2, 10])
async def test_a_running_job_of_undone_weights_ends_stale(client, fleet, tmp_path, mode, back_to):
    await fleet.start(**SLOW)
    await client.update_weights(10, own_folder(tmp_path, 10))
    batch = await client.submit([Job(prompt=[1], sampling=LONG, max_staleness=bound) for bound in (0, 100, None)])
    await until_job(client, batch.ids[-1], lambda job: job.tokens > 0)
    await client.update_weights(back_to, own_folder(tmp_path, 2), mode=mode, rollback=True)
    *bounded, free = await batch.results(30)
    assert [(r.status, r.error.code, "undone" in r.error.message) for r in bounded] == [("expired", "stale", True)] * 2
    assert free.status == "done"
    assert (await client.generate([[1]], SHORT, max_staleness=0, timeout=30))[0].status == "done"


async def test_a_refused_rollback_undoes_nothing(client, fleet, tmp_path):
    await fleet.start(**SLOW)
    await client.update_weights(10, own_folder(tmp_path, 10))
    await client.submit(Job(id="a", prompt=[1], sampling=LONG, max_staleness=0))
    await freeze_after_progress(client, ["a"])
    with pytest.raises(ControlError, match="stays at version 10"):
        await client.update_weights(2, tmp_path / "nowhere", rollback=True)
    await client.resume()
    assert (await client.result("a", timeout=30)).status == "done"


async def test_many_rollbacks_leave_a_bounded_record_that_forgives_none(client, tmp_path):
    undone = []
    for version in range(1, 101):
        await client.update_weights(2 * version, own_folder(tmp_path, 1), wait=False)
        undone.append((2 * version, (await client.status()).weights_id))
        await client.update_weights(2 * version - 1, tmp_path, rollback=True, wait=False)
    weights = (await client._queue.control.read()).weights
    assert len(weights.rollbacks) == 64 and all(weights.undoes(*item) for item in undone)
    assert not weights.undoes(weights.version, weights.weights_id)


CALLS = {
    "pause": (lambda c: c.pause(), lambda c: c.resume(wait=False), lambda s: s.paused),
    "sleep": (lambda c: c.sleep(), lambda c: c.wake(wait=False), lambda s: s.asleep),
    "part of a sleep": (lambda c: c.sleep(), lambda c: c.wake("weights", wait=False), lambda s: s.asleep),
    "adapter": (lambda c: c.pause(adapter="a"), lambda c: c.resume(adapter="a"), lambda s: s.paused_adapters),
}


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_that_another_client_undoes_says_so(client, fleet, checkpoint, name):
    call, undo, has_begun = CALLS[name]
    await fleet.start(**SLOW)
    await client.load_adapter("a", 1, checkpoint)
    await client.submit(Job(prompt=[1], adapter="a", sampling=Sampling(max_tokens=100_000)))
    await until_status(client, lambda status: status.workers[0].busy_adapters)
    calling = asyncio.create_task(call(client))
    await until_status(client, has_begun)
    await undo(client)
    with pytest.raises(ControlError, match="was undone by another client"):
        await asyncio.wait_for(calling, 30)


async def test_a_wake_that_another_client_undoes_says_so(client, fleet):
    await fleet.start(engine := gated("wake"))
    await client.sleep()
    waking = asyncio.create_task(client.wake())
    await engine.arrived.wait()
    await client.sleep(wait=False)
    with pytest.raises(ControlError, match="waking was undone"):
        await asyncio.wait_for(waking, 30)
