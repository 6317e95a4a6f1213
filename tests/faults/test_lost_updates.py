"""A trainer that only waits for rollouts gets them after Redis has lost its update, or a store its files."""

import asyncio
import contextlib
import gc
import shutil

import pytest

from rollq import Client, ControlError, Job, RedisUnavailable, RolloutStream, Sampling, SyncClient, convergence
from rollq.client import watching
from rollq_schemas.queue.control import Change
from rollq_schemas.runtime.tasks import cancel_all
from tests.support.audit import versions
from tests.support.models import make_model
from tests.support.servers import Proxy, RedisServer
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet

SHORT = Sampling(max_tokens=4)
DELTA = {"delta": True, "dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(watching, "_LOOK_SECONDS", 0.05)


@pytest.fixture
async def address(tmp_path):
    """It leads to a master. The writes within `losing` do not reach the replica, which then takes over."""

    @contextlib.asynccontextmanager
    async def losing():
        master.admin.set("mark", 1)
        await until(lambda: replica.admin.get("mark"))
        replica.admin.replicaof("NO", "ONE")
        yield
        proxy._target_port = replica.port
        proxy.cut()

    with (
        RedisServer(tmp_path / "a", "--repl-diskless-sync-delay", "0") as master,
        RedisServer(tmp_path / "b", "--replicaof", "127.0.0.1", master.port) as replica,
    ):
        async with Proxy(master.port) as proxy:
            proxy.losing = losing
            yield proxy


@pytest.fixture
async def client(address, queue):
    async with Client(address.url, queue) as client:
        yield client


@pytest.fixture
async def fleet(address, queue, tmp_path):
    async with Fleet(address.url, queue, tmp_path) as fleet:
        yield fleet


@pytest.fixture
def model():
    return make_model("dense", 0)


async def version_served(client, **fields):
    (result,) = await client.generate([[1]], SHORT, timeout=30, **fields)
    assert result.status == "done", result.error
    return result.adapter_version if "adapter" in fields else versions(result.rollouts[0])[0]


@pytest.mark.parametrize("worker", ["stays", "is replaced"])
@pytest.mark.parametrize("way", ["delta", "model", "checkpoint", "adapter"])
async def test_a_failover_loses_the_last_update(client, fleet, address, model, checkpoint, tmp_path, way, worker):
    async def publish(version):
        if way in ("delta", "model"):
            await client.publish_model(nudge(model, version), tmp_path / "run", **DELTA if way == "delta" else {})
        elif way == "adapter":
            await client.load_adapter("a", version, checkpoint)
        else:
            await client.update_weights(version, checkpoint)

    first, fields = await fleet.start(), {"adapter": "a"} if way == "adapter" else {}
    await publish(1)
    async with address.losing():
        await publish(2)
        lost = (await client.status()).publications[0].weights_id
        if worker == "is replaced":
            await fleet.stop(first)
    if worker == "is replaced":
        await fleet.start()
    assert await version_served(client, **fields) == 2
    assert (await client.status()).publications[0].weights_id == lost
    await publish(3)
    assert await version_served(client, **fields) == 3
    assert (await client.status()).publications[0].kind == ("delta" if way == "delta" else "checkpoint")


@pytest.mark.parametrize("changes_afterwards", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
async def test_a_failover_loses_a_restored_trainers_repeat_of_the_last_version(
    client, fleet, address, queue, tmp_path, seed, changes_afterwards
):
    await fleet.start()
    async with Client(address.url, queue) as crashed:
        await crashed.publish_model(make_model("dense", 1), tmp_path / "run", version=1, **DELTA)
    async with address.losing():
        await client.publish_model(make_model("dense", seed), tmp_path / "run", version=1, rollback=True, **DELTA)
        lost = (await client.status()).publications[0].weights_id
    async with Client(address.url, queue) as operator:
        if changes_afterwards:
            await operator.resume()
        await until_status(operator, lambda status: status.publications[0].weights_id == lost, 10)
    assert await version_served(client) == 1


@pytest.mark.parametrize("by", ["the trainer", "an operator"])
@pytest.mark.parametrize("a_worker_joins", [False, True])
async def test_a_failover_loses_only_a_resume(client, fleet, address, queue, checkpoint, by, a_worker_joins):
    await fleet.start()
    await client.pause()
    await client.update_weights(1, checkpoint)
    async with Client(address.url, queue) as operator, address.losing():
        await (client if by == "the trainer" else operator).resume()
        await client.status()
        await cancel_all([client._watching] * a_worker_joins)
    if a_worker_joins:
        await fleet.start()
    assert await version_served(client) == 1


async def test_a_failover_loses_only_a_pause_and_an_operator_ends_the_restored_one(
    client, fleet, address, queue, checkpoint
):
    await fleet.start()
    await client.update_weights(1, checkpoint)
    async with address.losing():
        await client.pause()
    async with Client(address.url, queue) as operator:
        await until_status(operator, lambda status: status.paused and status.workers[0].state == "paused", 10)
        await operator.resume()
    assert await version_served(client) == 1


async def test_a_pause_by_hand_stands_after_a_failover_that_lost_a_pause_and_its_end(
    client, fleet, address, checkpoint
):
    await fleet.start()
    await client.update_weights(1, checkpoint)
    async with address.losing():
        await client.pause()
        await client.resume()
    await client.status()
    connection = client._queue._connection
    await connection.call("HSET", connection.keys("control"), "paused", "wait")
    assert (await client.status()).paused


async def test_a_stream_goes_on(client, fleet, address, checkpoint):
    await fleet.start()
    jobs = (Job(prompt=[1, number], sampling=SHORT) for number in range(100))
    stream = RolloutStream(client, jobs, batch_size=2, max_staleness=0)
    await anext(stream)
    async with address.losing():
        await client.update_weights(1, checkpoint)
    batch = await asyncio.wait_for(anext(stream), 30)
    assert [versions(result.rollouts[0]) for result in batch] == [[1], [1]]


async def test_a_sync_client_that_makes_no_call_puts_its_update_back(client, fleet, address, queue, checkpoint):
    await fleet.start()
    trainer = SyncClient(address.url, queue)
    try:
        async with address.losing():
            await asyncio.to_thread(trainer.update_weights, 1, checkpoint)
        assert await version_served(client, min_version=1) == 1
    finally:
        await asyncio.to_thread(trainer.close)


async def test_a_call_that_waits_for_the_workers_outlasts_the_loss(client, fleet, address, checkpoint):
    worker = await fleet.start()
    async with worker.host._executor.stepping, address.losing():
        updating = asyncio.create_task(client.update_weights(1, checkpoint, timeout=30))
        await until_status(client, lambda status: status.version == 1)
    assert (await updating).workers == [worker.id]


async def test_a_rollback_comes_back_with_the_waking_that_it_brought(client, fleet, address, checkpoint):
    await fleet.start()
    await client.update_weights(7, checkpoint)
    await client.sleep(2)
    async with address.losing():
        await client.update_weights(3, checkpoint, rollback=True, wake=True)
    assert await version_served(client) == 3


async def test_everything_comes_back_to_an_empty_redis(client, fleet, address, checkpoint):
    await fleet.start()
    await client.update_weights(5, checkpoint)
    for name in ("kept", "unloaded"):
        await client.load_adapter(name, 2, checkpoint)
    await client.unload_adapter("unloaded")
    await client._queue._connection.call("FLUSHALL")
    assert (await version_served(client), await version_served(client, adapter="kept")) == (5, 2)
    assert (await client.status()).adapters == {"kept": 2}


async def test_what_another_client_has_published_since_is_left_alone(client, fleet, address, queue, checkpoint):
    await fleet.start()
    await client.update_weights(5, checkpoint)
    async with Client(address.url, queue) as other:
        await other.update_weights(2, checkpoint, rollback=True)
    assert await version_served(client) == 2


async def test_a_new_run_in_an_emptied_redis_is_left_alone(client, fleet, address, queue, checkpoint):
    await fleet.start()
    await client.update_weights(40, checkpoint)
    await cancel_all([client._watching])
    await client._queue._connection.call("FLUSHALL")
    async with Client(address.url, queue) as new:
        await new.update_weights(1, checkpoint, wait=False)
        assert (await client.status()).version == 1
        assert await version_served(new) == 1


async def test_a_pause_that_an_operator_has_ended_does_not_come_back(client, fleet, address, queue, checkpoint):
    await fleet.start()
    await client.update_weights(1, checkpoint)
    await client.pause()
    async with Client(address.url, queue) as operator:
        await operator.resume()
    await client.status()
    await client._queue._connection.call("FLUSHALL")
    assert await version_served(client) == 1


async def test_an_operators_lost_pause_comes_back_with_the_update(client, fleet, address, queue, checkpoint):
    await fleet.start()
    async with address.losing():
        await client.update_weights(1, checkpoint)
        async with Client(address.url, queue) as operator:
            await operator.pause()
        await client.status()
    status = await client.status()
    assert (status.version, status.paused) == (1, True)


async def test_a_waking_comes_back_though_the_record_has_changed_since(client, fleet, address, queue, checkpoint):
    await fleet.start()
    await client.sleep(2)
    async with address.losing():
        await client.update_weights(2, checkpoint, wake=True)
        await cancel_all([client._watching])
    async with Client(address.url, queue) as operator:
        await convergence.change(operator._queue, lambda _: Change({}))
    assert await version_served(client) == 2


async def test_an_adapter_waits_for_the_lost_base_weights_of_another(client, fleet, address, queue, checkpoint):
    await fleet.start()
    async with address.losing():
        async with Client(address.url, queue) as other:
            await other.update_weights(9, checkpoint)
        await client.load_adapter("a", 1, checkpoint)
    assert (await client.status()).adapters == {}
    async with Client(address.url, queue) as other:
        await other.update_weights(9, checkpoint, wait=False)
    assert await version_served(client, adapter="a") == 1


async def test_a_client_that_is_dropped_stops_watching(fleet, address, queue, checkpoint):
    await fleet.start()
    await (client := Client(address.url, queue)).update_weights(1, checkpoint)
    task, connected = client._watching, client._queue
    del client
    gc.collect()
    await asyncio.wait_for(task, 30)
    assert task.exception() is None
    await connected.close()


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
async def test_a_lost_update_whose_folder_is_no_more_is_an_error(client, fleet, address, model, tmp_path, fate):
    model.save_pretrained(folder := tmp_path / "saved")
    worker = await fleet.start(lease=1)
    async with address.losing():
        await client.update_weights(1, folder)
        await fleet.stop(worker)
        shutil.rmtree(folder) if fate == "deleted" else nudge(model, 1).save_pretrained(folder)
    await fleet.start()
    with pytest.raises(RedisUnavailable, match="had version 1, and is back at version 0; publish the weights again"):
        await version_served(client)


async def test_each_of_two_readers_at_once_learns_that_a_restored_version_was_refused(
    client, fleet, address, checkpoint, queue, monkeypatch
):
    monkeypatch.setattr(watching, "_LOOK_SECONDS", 3600)
    worker = await fleet.start(lease=1)
    async with address.losing():
        await client.update_weights(1, checkpoint)
        await fleet.stop(worker)
        shutil.rmtree(checkpoint)
    await client.status()
    await fleet.start()
    async with Client(address.url, queue) as other:

        async def is_refused():
            return (await other._queue.control.read()).rejections

        await until(is_refused)
    outcomes = await asyncio.gather(*(client._queue.control.read_checked() for _ in range(2)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [RedisUnavailable] * 2


@pytest.mark.parametrize("lost", ["the last delta", "an earlier delta", "everything", "the only checkpoint"])
async def test_files_are_lost_and_the_last_current_worker_is_replaced(client, fleet, model, tmp_path, lost):
    first, folder, steps = await fleet.start(), tmp_path / "run", 1 if lost == "the only checkpoint" else 3
    for step in range(steps):
        await client.publish_model(nudge(model, step), folder, **DELTA)
    served, id = in_bfloat16(model), (await client.status()).weights_id
    nudge(model, 9)
    await fleet.stop(first)
    next(folder.glob("v3-*" if "last" in lost else "v2-*")).unlink() if "delta" in lost else shutil.rmtree(folder)
    late = await fleet.start(Reading)
    assert await version_served(client) == steps and late.status().weights_id == id
    assert_same_bits(late.host.engine.tensors, served)
    await client.publish_model(model, folder, **DELTA)
    assert (await client.status()).publications[0].kind == "delta"
    assert_same_bits(late.host.engine.tensors, in_bfloat16(model))


@pytest.mark.parametrize(("wait", "reply_is_lost"), [(True, False), (False, False), (True, True)])
async def test_a_delta_that_follows_a_lost_one_goes_again_as_a_checkpoint(
    client, fleet, address, model, tmp_path, wait, reply_is_lost
):
    first, folder = await fleet.start(), tmp_path / "run"
    for step in range(3):
        await client.publish_model(nudge(model, step), folder, **DELTA)
    await fleet.stop(first)
    next(folder.glob("v2-*")).unlink()
    if reply_is_lost:
        address.lose_reply_to(b"/run/v4-", b":")
    publishing = asyncio.create_task(client.publish_model(nudge(model, 3), folder, wait=wait, **DELTA))
    await until_status(client, lambda status: status.version == 4)
    late = await fleet.start(Reading)
    assert await publishing == 4 and await version_served(client) == 4
    assert address.lost_replies == reply_is_lost
    assert_same_bits(late.host.engine.tensors, in_bfloat16(model))
    await client.publish_model(nudge(model, 4), folder, **DELTA)
    assert (await client.status()).publications[0].kind == "delta"
    assert_same_bits(late.host.engine.tensors, in_bfloat16(model))


async def test_a_worker_that_is_paused_alone_does_not_hide_lost_files(client, fleet, model, tmp_path):
    paused, replaced = await fleet.start(), await fleet.start()
    await client.publish_model(model, tmp_path / "run", **DELTA)
    await client.pause(worker=paused.id)
    await fleet.stop(replaced)
    shutil.rmtree(tmp_path / "run")
    await fleet.start()
    assert await version_served(client) == 1


class Broken(Reading):
    async def load_weights(self, folder, publication):
        raise OSError("this engine loads nothing")


@pytest.mark.parametrize("way", ["no copy", "no worker can load it"])
async def test_weights_that_cannot_come_back_end_the_wait(fleet, address, queue, model, tmp_path, way):
    first, folder, options = await fleet.start(), tmp_path / "run", {} if way == "no copy" else DELTA
    async with Client(address.url, queue, outage_timeout=0.5) as client:
        await client.publish_model(model, folder, **options)
        await fleet.stop(first)
        shutil.rmtree(folder)
        second = await fleet.start(Reading if way == "no copy" else Broken)
        with pytest.raises(ControlError, match=r"no worker has had version 1 .* publish the weights again"):
            await version_served(client)
        assert len(list(folder.glob("*"))) == (way != "no copy")
        await fleet.stop(second)
        await fleet.start()
        await client.publish_model(model, folder, **options)
        assert await version_served(client) == 2
