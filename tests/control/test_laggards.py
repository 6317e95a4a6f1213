"""A publication goes on without the workers that are slow, frozen or broken, and those catch up."""

import asyncio
import resource
import signal
import threading

import httpx
import psutil
import pytest

from rollq import ControlError, ControlTimeout, Job, Sampling
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import audit, own_folder, versions
from tests.support.engines import Choosy, gated
from tests.support.gateway import ok, trainers_gateway
from tests.support.models import make_model
from tests.support.servers import free_port
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge
from tests.support.waiting import until, until_job, until_status
from tests.support.workers import BIN

SHORT = Sampling(max_tokens=4, seed=1)


async def served(client, **fields):
    results = await client.generate([[index] for index in range(30)], SHORT, timeout=30, **fields)
    return {version for result in results for version in versions(result.rollouts[0])}


async def lags(client):
    return {worker.id: worker.lag for worker in (await client.status()).workers if worker.lag}


@pytest.fixture
def slow_to_fetch():
    class Engine(SimEngine):
        gate = threading.Event()

        def check_weights(self, folder):
            assert self.gate.wait(60)

        check_adapter = check_weights

    yield Engine
    Engine.gate.set()


@pytest.mark.parametrize("sound", [1, 2])
async def test_a_slow_loader_is_left_behind_and_named_and_catches_up(client, fleet, checkpoint, sound, monkeypatch):
    others = [await fleet.start() for _ in range(sound)]
    slow = await fleet.start(engine := gated("load_weights"))
    for version in (1, 2, 3):
        reached = await client.update_weights(version, checkpoint, timeout=30)
        assert (reached.workers, reached.lagging) == (sorted(other.id for other in others), [slow.id])
        assert await served(client) == {version}
        # A worker that is known to lag gets no grace, however long that is.
        monkeypatch.setattr("rollq.weights.publishing._GRACE_SECONDS", 600)
        monkeypatch.setattr("rollq.weights.publishing._NOISE_SECONDS", 600)
    assert await lags(client) == {slow.id: "lacks version 3: it is loading"}
    assert (await client.health(timeout=600))[slow.id] == "it lacks version 3: it is loading"
    engine.gate.set()
    await until_status(client, lambda status: {(w.version, w.lag) for w in status.workers} == {(3, None)})


async def test_a_worker_that_is_a_little_later_is_waited_for(client, fleet, checkpoint, monkeypatch):
    monkeypatch.setattr("rollq.weights.publishing._GRACE_SECONDS", 600)
    await fleet.start(), await fleet.start(), await fleet.start(sim_load_ms=100)
    assert (await client.update_weights(1, checkpoint)).lagging == []
    assert {worker.version for worker in (await client.status()).workers} == {1}


async def test_a_worker_that_was_slow_last_time_is_not_waited_for_again(client, fleet, checkpoint, monkeypatch):
    await fleet.start(), await fleet.start()
    slow = await fleet.start(engine := gated("load_weights"))
    await client.update_weights(1, checkpoint)
    engine.gate.set()
    await until_status(client, lambda status: {worker.version for worker in status.workers} == {1})
    engine.gate.clear()
    monkeypatch.setattr("rollq.weights.publishing._GRACE_SECONDS", 600)
    assert (await client.update_weights(2, checkpoint)).lagging == [slow.id]


async def test_fewer_than_half_are_not_enough(client, fleet, checkpoint):
    await fleet.start(Choosy)
    refusing, slow = await fleet.start(Choosy, name="unable"), await fleet.start(gated("load_weights"))
    (checkpoint / "refuse-unable").touch()
    with pytest.raises(ControlTimeout, match=f"{slow.id} is loading"):
        await client.update_weights(1, checkpoint, timeout=1)
    await fleet.stop(slow)
    second = await fleet.start(Choosy, name="unable")
    with pytest.raises(ControlError, match="stands, but most workers refused it") as caught:
        await client.update_weights(2, checkpoint)
    assert caught.value.workers.keys() == {refusing.id, second.id}
    assert await served(client) == {2}


async def test_a_worker_that_has_skipped_a_version_takes_no_job_that_was_owed_it(client, fleet, tmp_path):
    """It loads version 1 while 2 and 3 are published, and then serves on while it fetches 3."""
    fetched = threading.Event()

    class Engine(gated("load_weights")):
        def check_weights(self, folder):
            assert "3" not in (folder / "config.json").read_text() or fetched.wait(60)

    sound, slow = await fleet.start(), await fleet.start(Engine)
    await client.pause(worker=sound.id)
    for version in (1, 2, 3):
        await client.update_weights(version, f"file://{own_folder(tmp_path, version)}")
        if version == 2:
            batch = await client.submit(Job(prompt=[1], sampling=SHORT))
    Engine.gate.set()
    await until(lambda: (config := slow.host.runner.config) and config.wanted.version == 3)
    await until(lambda: not slow._claims._worth_claiming)
    fetched.set()
    assert versions((await batch.results(30))[0].rollouts[0]) == [3]


async def test_a_laggard_leaves_the_jobs_that_it_would_make_stale(client, fleet, checkpoint, slow_to_fetch):
    sound, slow = await fleet.start(), await fleet.start(slow_to_fetch, slots=1, sim_step_ms=1)
    await client.pause(worker=sound.id)
    await client.submit(Job(id="first", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    await fleet.until_running(1)
    batch = await client.submit([Job(prompt=[index], sampling=SHORT, max_staleness=0) for index in range(8)])
    await client.update_weights(1, f"file://{checkpoint}")
    await client.cancel("first")
    await until(lambda: (config := slow.host.runner.config) and config.claim_filter.last_job == 0)
    await client.resume(worker=sound.id)
    assert {(result.status, result.worker) for result in await batch.results(30)} == {("done", sound.id)}


@pytest.mark.parametrize("adapter", [None, "a"])
async def test_a_session_does_not_wait_for_its_lagging_worker(client, fleet, checkpoint, slow_to_fetch, adapter):
    slow = await fleet.start(slow_to_fetch, sim_cache_tokens=4096)
    await client.generate([[1] * 64], SHORT, session="s", timeout=30)
    sound = await fleet.start(sim_cache_tokens=4096)
    slots = sound.host.runner.slots
    cache_room = slots.cache_room
    slots.cache_room = lambda: (room := cache_room()) and type(room)(room.new_jobs, 600.0, room.blocked)
    source = f"file://{checkpoint}"
    reached = await (client.load_adapter(adapter, 1, source) if adapter else client.update_weights(1, source))
    (result,) = await client.generate([[1] * 80], SHORT, session="s", adapter=adapter, timeout=30)
    assert (reached.lagging, result.worker) == ([slow.id], sound.id)


async def test_jobs_that_stand_still_for_a_slow_load_go_on_elsewhere(client, fleet, checkpoint):
    await fleet.start(gated("load_weights"), sim_step_ms=5, checkpoint_interval=0.05)
    batch = await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=3000, seed=1)))
    await until_job(client, "long", lambda job: job.tokens)
    sound = await fleet.start()
    await client.update_weights(1, checkpoint, mode="interrupt")
    (result,) = await batch.results(30)
    assert (result.worker, versions(result.rollouts[0]), result.attempts) == (sound.id, [0, 1], 1)
    audit(result, 1)


async def test_a_load_that_is_slow_for_all_leaves_nobody_behind(client, fleet, checkpoint):
    worker = await fleet.start(sim_step_ms=5, sim_load_ms=2600, lease=1, checkpoint_interval=0.05)
    await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    await until_job(client, "long", lambda job: job.tokens)
    (held,) = worker.host.runner.slots.in_engine()
    updating = asyncio.create_task(client.update_weights(1, checkpoint, mode="interrupt", keep_cache=True))
    await until_status(client, lambda status: status.workers[0].state == "loading" and not status.workers[0].version)
    assert await lags(client) == {}
    await updating
    assert worker.host.runner.slots.in_engine() == [held]


async def test_a_trainer_at_the_gateway_pauses_updates_and_resumes_past_a_slow_loader(client, fleet, checkpoint):
    await fleet.start(), await fleet.start(), await fleet.start(gated("load_weights"))
    async with trainers_gateway(fleet) as http, asyncio.timeout(60):
        for version in (1, 2):
            ok(await http.post("/pause"))
            ok(await http.post("/update_weights", json={"weight_dir": str(checkpoint)}))
            ok(await http.post("/resume"))
            assert await served(client) == {version}


@pytest.mark.slow
async def test_a_frozen_worker_is_named_everywhere_and_wakes_into_the_newest_version(client, fleet, checkpoint):
    await fleet.spawn(client, metrics=(port := free_port()))
    frozen = await fleet.spawn(client, lease=120)
    frozen.signal(signal.SIGSTOP)
    for version in (1, 2):
        assert (await client.update_weights(version, checkpoint)).lagging == [frozen.id]
    await until_status(client, lambda status: status.workers[1].is_silent)
    command = fleet.run([BIN / "rollq", "status", "--redis", fleet.url, "--queue", fleet.queue], {"COLUMNS": "200"})
    assert await command.exit_status() == 0 and f"{frozen.id} lacks version 2: it is silent" in command.log
    metric = f'rollq_queue_lagging_worker{{id="{frozen.id}",queue="{fleet.queue}",state="silent"}} 1.0'
    assert metric in httpx.get(f"http://127.0.0.1:{port}/metrics").text
    await client.pause(timeout=30)
    batch = await client.submit([Job(prompt=[index], sampling=SHORT) for index in range(50)])
    await client.resume(timeout=30)
    frozen.signal(signal.SIGCONT)
    assert {version for one in await batch.results(30) for version in versions(one.rollouts[0])} == {2}
    await until_status(client, lambda status: {(w.version, w.lag) for w in status.workers} == {(2, None)})


@pytest.mark.slow
async def test_pruning_goes_on_past_a_full_disk_and_the_worker_catches_up_once_there_is_room(client, fleet, tmp_path):
    sound, full = await fleet.start(Reading), await fleet.spawn(client, fetch_patience=0.1)
    process, model, shelf = psutil.Process(full.process.pid), make_model("dense", 0), tmp_path / "shelf"
    process.rlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    for seed in range(6):
        version = await client.publish_model(nudge(model, seed), f"file://{shelf}", dtype="bfloat16", keep=1)
        assert await served(client) == {version}
    assert_same_bits(sound.host.engine.tensors, in_bfloat16(model))
    assert len(list(shelf.iterdir())) <= 2
    await until(lambda: _names(client, full.id, "File too large"))
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await until_status(client, lambda status: {(w.version, w.lag) for w in status.workers} == {(6, None)})


async def _names(client, worker, cause):
    return cause in (await lags(client)).get(worker, "")
