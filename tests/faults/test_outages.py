"""Redis restarts, lost replies, lost data and a full memory."""

import asyncio
import hashlib
import signal
from functools import partial
from unittest.mock import Mock

import pytest
import uvloop
from msgspec.structs import replace

from rollq import (
    Client,
    ControlError,
    Job,
    QueueFull,
    RedisUnavailable,
    RolloutStream,
    Sampling,
    Session,
    UnknownJob,
    convergence,
)
from rollq_schemas.queue.arq import arq_connection
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.control import Change
from rollq_schemas.queue.results import Results
from rollq_schemas.queue.scripts import _source
from tests.support.agents import stream_of, user
from tests.support.audit import audit, versions
from tests.support.servers import Proxy, RedisServer
from tests.support.waiting import until, until_job, until_status

SHORT = Sampling(max_tokens=8, seed=1)


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis", "--save", "", "--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


async def test_a_socket_that_was_reset_under_uvloop_is_an_outage_like_any_other(server):
    async def call_after_a_reset():
        connection = Connection(server.url, "queue", outage_timeout=10)
        await connection.call("PING")
        connection._idle[0]._writer.transport.abort()
        await connection._idle[0]._writer.wait_closed()
        reply = await connection.call("ECHO", "again")
        await connection.close()
        return reply, connection.interruptions

    assert await asyncio.to_thread(uvloop.run, call_after_a_reset()) == (b"again", 1)


async def test_workers_and_clients_ride_out_an_outage_longer_than_a_lease(client, fleet, server, caplog):
    busy = await fleet.spawn(client, sim_step_ms=5, lease=1)
    batch = await client.submit(Job(id="old", prompt=[1], sampling=Sampling(max_tokens=1200, seed=1)))
    await until_job(client, "old", lambda job: job.state == "running")
    idle = await fleet.spawn(client, lease=1)
    waiting = asyncio.create_task(batch.results(60))
    server.kill()
    during = asyncio.create_task(client.generate([[2]], SHORT, timeout=60))
    await until(lambda: "does not answer" in caplog.text and "does not answer" in idle.log)
    server.start()
    (old,), (new,) = await waiting, await during
    assert (old.worker, old.attempts, new.status) == (busy.id, 1, "done")
    audit(old, seed=1)
    assert len(await client.wait_for_workers(2, timeout=30)) == 2
    assert busy.process.poll() is None and idle.process.poll() is None


async def test_a_client_gives_up_on_an_outage_in_the_end_and_never_prints_the_password(server, queue):
    server.admin.execute_command("ACL", "SETUSER", "trainer", "on", ">hunter2", "~*", "+@all")
    url = server.url.replace("//", "//trainer:hunter2@")
    async with Client(url, queue, outage_timeout=0.2) as client:
        server.kill()
        for late in (client, Client(url, queue)):
            with pytest.raises(RedisUnavailable, match="cannot reach Redis") as caught:
                await late.status()
            assert "hunter2" not in f"{caught.value}{late!r}"


async def test_a_flushed_script_cache_goes_unnoticed(client, fleet, server):
    await fleet.start()
    for _ in range(2):
        (result,) = await client.generate([range(50_000)], SHORT, timeout=30)
        assert (result.status, result.attempts) == ("done", 1)
        server.admin.script_flush()


def sha(script):
    return hashlib.sha1(_source(script, True)[0].encode()).hexdigest().encode()


@pytest.mark.parametrize(
    ("script", "reply"),
    [
        ("submit", b"new"),
        ("claim", b"second"),
        ("finish", b":-1"),
        ("checkpoint", b":-1"),
        ("control", b":"),
        ("read", b":0"),
    ],
)
async def test_a_call_whose_reply_was_lost_is_harmless_to_repeat(fleet, server, queue, checkpoint, script, reply):
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as client:
        worker = await fleet.start(redis=proxy.url, sim_step_ms=1, checkpoint_interval=0.02)
        proxy.lose_reply_to(sha(script), reply)
        for version, id in enumerate(("first", "second"), 1):
            await client.update_weights(version, checkpoint)
            batch = await client.submit(Job(id=id, prompt=[1], sampling=Sampling(max_tokens=150, seed=1)))
            (result,) = await batch.results(30)
            assert (result.attempts, versions(result.rollouts[0])) == (1, [version])
            audit(result, seed=1)
        status = await client.status()
        assert (proxy.lost_replies, status.done, status.queued, status.running, status.unread_bytes) == (1, 2, 0, 0, 0)
        assert worker.host.runner.tokens() == 300
        await fleet.stop(worker)


async def test_a_consumer_misses_nothing_when_a_delivery_is_lost(fleet, server, queue):
    await fleet.start()
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as client:
        proxy.lose_reply_to(b"XREADGROUP", b"job0")
        await client.submit([Job(id=f"job{index}", prompt=[1], sampling=SHORT) for index in range(3)])
        results = client.consume("trainer", timeout=30)
        assert sorted([(await anext(results)).id for _ in range(3)]) == ["job0", "job1", "job2"]
        assert proxy.lost_replies == 1


async def test_a_lost_job_is_submitted_again_by_whoever_holds_it_and_reported_to_others(client, fleet, server, caplog):
    await fleet.start(sim_step_ms=5)
    batch = await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=600, seed=1)))
    onlooker = asyncio.create_task(client.result("a", timeout=30))
    await until_job(client, "a", lambda job: job.state == "running")
    server.admin.flushall()
    with pytest.raises(UnknownJob, match="Redis has lost it"):
        await onlooker
    (result,) = await batch.results(30)
    audit(result, seed=1)
    assert "Redis has lost 1 jobs" in caplog.text


async def test_many_waits_look_for_lost_jobs_less_often_than_one(client, server, monkeypatch):
    monkeypatch.setattr("rollq.client.pending._TICK_SECONDS", 0.01)
    monkeypatch.setattr("rollq.client.pending._AUDITS_A_SECOND", 1)
    batches = [await client.submit(Job(prompt=[1], sampling=SHORT)) for _ in range(200)]
    inspect = Mock(wraps=client._queue.results.inspect)
    monkeypatch.setattr(Results, "inspect", lambda _, ids: inspect(ids))
    waits = [asyncio.create_task(batch.results(200)) for batch in batches]
    # Each wait looks as it begins. Its later turns ask after no job, which costs Redis nothing.
    await until(lambda: inspect.call_count > 20 * len(waits))
    assert sum(bool(call.args[0]) for call in inspect.call_args_list) <= 2 * len(waits)
    for wait in waits[1:]:
        wait.cancel()
    server.admin.flushall()
    await until_status(client, lambda status: status.queued == 1)
    waits[0].cancel()
    await asyncio.wait(waits)


async def test_a_worker_stops_claiming_when_the_control_record_goes_backwards(client, fleet, server, checkpoint):
    await fleet.start()
    async with Client(server.url, client.queue) as gone:
        await gone.update_weights(5, checkpoint)
    server.admin.flushall()
    newcomer = Client(server.url, client.queue)
    batch = await newcomer.submit(Job(prompt=[1], sampling=SHORT))
    status = await until_status(client, lambda status: [worker.state for worker in status.workers] == ["halted"])
    assert status.queued == 1 and "went backwards" in status.obstacle and "version 5" in status.obstacle
    assert "went backwards" in (await client.health())[status.workers[0].id]
    await client.update_weights(6, checkpoint)
    assert versions((await batch.results(30))[0].rollouts[0]) == [6]
    await newcomer.close()


async def lose_everything(server, fleet):
    """Redis comes back empty, and its new worker serves version 0."""
    for worker in list(fleet.services):
        await fleet.stop(worker)
    server.admin.flushall()
    await fleet.start()


async def test_a_client_raises_when_the_version_falls_behind_one_that_it_has_seen(client, fleet, server, checkpoint):
    await fleet.start()
    async with Client(server.url, client.queue) as other:
        await other.update_weights(40, checkpoint)
    session, episode = Session([1]), await client.episode(sampling=SHORT)
    await session.generate(client, SHORT, timeout=30)
    await lose_everything(server, fleet)

    async def solve(episode, task):
        await episode.chat([user(task)])
        return 1.0

    job = Job(prompt=[1], sampling=SHORT)
    for call in (
        lambda: client.generate([[1]], SHORT, timeout=30),
        lambda: client.submit(Job(prompt=range(50_000))),
        lambda: anext(client.stream(job)),
        lambda: session.generate(client, SHORT, timeout=30),
        lambda: episode.chat([user("task")]),
        lambda: anext(RolloutStream(client, [job], batch_size=1, max_staleness=0)),
        lambda: anext(stream_of(client, ["task"], solve)),
        lambda: client.update_weights(1, checkpoint),
    ):
        with pytest.raises(RedisUnavailable, match="had version 40, and is back at version 0"):
            await call()
    assert not any(key.startswith(("job:", "staged:")) for key in server.keys(client.queue))
    await client.update_weights(40, checkpoint)
    assert versions((await client.generate([[1]], SHORT, timeout=30))[0].rollouts[0]) == [40]


@pytest.mark.parametrize("adapter", [None, "math"])
async def test_a_job_that_outlives_the_last_update_is_not_passed_off(client, fleet, server, queue, checkpoint, adapter):
    async def publish(version):
        async with Client(server.url, queue) as gone:
            await (partial(gone.load_adapter, adapter) if adapter else gone.update_weights)(version, checkpoint)
        await client.status()

    worker, key = await fleet.start(), f"rollq:{{{queue}}}:control"
    await publish(1)
    older = server.admin.hgetall(key)
    await publish(2)
    await fleet.stop(worker)
    job = Job(prompt=[1], sampling=SHORT, adapter=adapter)
    batch = await client.submit(job)
    server.admin.hset(key, mapping=older)
    await fleet.start()
    # What another trainer does to its own adapter explains nothing of this loss.
    async with Client(server.url, queue) as other:
        await other.load_adapter("other", 1, checkpoint, rollback=True)
        await other.unload_adapter("other")
    for call in (lambda: batch.results(30), lambda: anext(client.consume("g")), lambda: client.submit(job)):
        with pytest.raises(RedisUnavailable, match=r"had version 2.* back at version 1"):
            await call()


async def test_going_back_on_purpose_is_no_loss(client, fleet, server, checkpoint):
    async def version(**fields):
        (result,) = await client.generate([[1]], SHORT, timeout=30, **fields)
        return result.adapter_version if fields else versions(result.rollouts[0])[0]

    await fleet.start()
    async with Client(server.url, client.queue) as other:
        await client.update_weights(40, checkpoint)
        await other.update_weights(30, checkpoint, rollback=True)
        await other.update_weights(31, checkpoint)
        assert await version() == 31

        with pytest.raises(ControlError, match="no worker could load"):
            await client.update_weights(50, checkpoint / "missing")
        assert await version() == 31

        await client.load_adapter("math", 9, checkpoint)
        await other.unload_adapter("math")
        await other.load_adapter("math", 2, checkpoint)
        assert await version(adapter="math") == 2

        # A restored trainer goes back from what Redis has lost.
        restored = replace((await other._queue.control.read()).weights, version=20)
    await lose_everything(server, fleet)
    async with Client(server.url, client.queue) as other:
        await convergence.change(other._queue, lambda _: Change({}, ("weights", restored), is_rollback=True))
        await until_status(other, lambda status: [worker.version for worker in status.workers] == [20])
        assert await version() == 20


async def test_a_damaged_control_record_halts_workers_until_it_is_repaired(client, fleet, server, queue):
    worker, key = await fleet.start(), f"rollq:{{{queue}}}:control"
    server.admin.hset(key, mapping={"asleep": "yes", "epoch": 1})
    await until(lambda: "'asleep' of the control record is not valid" in (worker.status().detail or ""))
    server.admin.hdel(key, "asleep")
    assert (await client.generate([[1]], SHORT, timeout=30))[0].status == "done"


async def test_at_maxmemory_submits_raise_and_nothing_accepted_is_lost(client, fleet, server, queue, checkpoint):
    worker = await fleet.spawn(client, sim_step_ms=1, sim_experts="48x8x128", checkpoint_interval=0.05, lease=2)
    await client.submit([Job(id=id, prompt=[1], sampling=SHORT) for id in ("read", "purged")])
    await until_status(client, lambda status: status.done == 2)
    lengths = {"staged": 900, "inline": 20, "endless": 100_000}
    await client.pause()
    batch = await client.submit(
        [Job(id=id, prompt=[1], sampling=Sampling(max_tokens=n, seed=1)) for id, n in lengths.items()]
    )
    server.admin.config_set("maxmemory", 1)
    await client.resume()

    for prompt in ([1], range(50_000)):
        with pytest.raises(QueueFull, match="maxmemory") as caught:
            await client.submit(Job(id="refused", prompt=prompt))
        assert caught.value.ids == ["refused"]
    await until_status(client, lambda status: "maxmemory" in (status.obstacle or ""))
    await client.update_weights(1, checkpoint, mode="interrupt")
    await client.configure(retention=1000)
    assert await client.cancel("endless") == ["endless"]
    await client.pause()
    assert (await client.result("read")).status == "done"
    assert await client.ack("trainer", [(await anext(client.consume("trainer"))).id]) == 1
    assert await client.purge(["purged"]) == 1
    health = f"rollq:{{{queue}}}:health:process0"
    server.admin.delete(health)
    await until(lambda: server.admin.exists(health))

    server.admin.config_set("maxmemory", 0)
    staged, inline, _ = await batch.results(30)
    for result in (staged, inline):
        assert (result.status, result.attempts) == ("done", 1)
        audit(result, seed=1, experts=128)
    assert worker.process.poll() is None


async def test_read_results_make_room_at_maxmemory(client, fleet, server):
    await fleet.start(sim_experts="48x8x128", slots=2)
    await client.pause()
    batch = await client.submit([Job(prompt=[index], sampling=Sampling(max_tokens=1000)) for index in range(80)])
    server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + 8_000_000)
    await client.resume()
    assert {result.status for result in await batch.results(60)} == {"done"}


async def test_a_worker_stops_in_good_time_while_redis_is_down(client, fleet, server):
    worker = await fleet.spawn(client)
    server.kill()
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0
    assert "could not sign off" in worker.log


@pytest.mark.parametrize("in_a_pipeline", [False, True])
async def test_arqs_loop_is_cancelled_whenever_the_signal_comes(server, in_a_pipeline):
    redis = arq_connection(server.url, "q", "w")["redis_pool"]

    async def poll():
        while True:
            await (redis.pipeline().exists("key").execute() if in_a_pipeline else redis.exists("key"))

    # arq cancels its loop once, so a cancellation that is swallowed leaves the worker running after SIGTERM.
    for turns in range(60):
        task = asyncio.create_task(poll())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled(), f"it went on after a signal at turn {turns}"
    await redis.connection_pool.disconnect()


async def test_a_backlog_that_fills_the_memory_still_drains(client, fleet, server):
    server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + 3_000_000)
    jobs = [Job(prompt=range(10_000), sampling=SHORT) for _ in range(200)]
    accepted = []
    with pytest.raises(QueueFull):
        for job in jobs:
            accepted += (await client.submit(job)).ids
    await fleet.start()
    assert {result.status for result in await client.attach(accepted).results(60)} == {"done"}
