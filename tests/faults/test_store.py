"""The store: on a real S3 server, and on a local one that fails."""

import asyncio
import os
import signal
import threading

import pytest

from rollq import Client, Job, RollqError, Sampling, WaitTimeout
from rollq_schemas import blobs
from rollq_schemas.queue.leases import Leases
from rollq_worker.jobs import store as worker_files
from rollq_worker.settings import Settings
from tests.support.audit import audit
from tests.support.servers import Proxy
from tests.support.stores import BUCKET, FlakyFileSystem, S3Server
from tests.support.waiting import until, until_job, until_status

MOE = {"sim_experts": "48x8x128"}
MIB = 1024 * 1024
LARGE, SMALL = Sampling(max_tokens=4000, seed=1), Sampling(max_tokens=4, seed=1)
"""A large result has 1.5 MiB."""


def jobs(count, sampling=LARGE):
    return [Job(id=f"job{index}", prompt=[index], sampling=sampling) for index in range(count)]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    class Store:
        url = f"flaky://{tmp_path}/store"

        def before(self, hook):
            monkeypatch.setattr(FlakyFileSystem, "before", staticmethod(hook))

        def files(self):
            return sorted(path for path in (tmp_path / "store").rglob("*") if path.is_file())

    return Store()


def file_of(server, queue, id):
    return server.admin.hget(f"rollq:{{{queue}}}:job:{id}", "result_file").partition("://")[2]


@pytest.mark.slow
async def test_results_and_checkpoints_go_through_s3_and_not_through_redis(client, fleet, server, queue, s3):
    async with Proxy(server.port) as proxy:
        options = {"store": f"s3://{BUCKET}", "redis": proxy.url, **MOE}
        first = await fleet.spawn(client, sim_step_ms=1, checkpoint_interval=0.2, **options)
        group = Job(id="group", prompt=range(30_000), sampling=Sampling(max_tokens=20_000, seed=1), n=3)
        batch = await client.submit([group, *jobs(20, Sampling(max_tokens=400, seed=1))])
        await until_status(client, lambda status: status.done == 20)
        await asyncio.to_thread(first.stop)
        assert (await client.status()).backlog_bytes > 10 * MIB
        second = await fleet.spawn(client, **options)
        results = await batch.results(60)
        for result in results:
            audit(result, seed=1, experts=128)
        assert [rollout.continued for rollout in results[0].rollouts] == [1] * 3
        assert proxy.sent < MIB and (await client.status()).stored_bytes > 35 * MIB
        await client.purge()
        await until(lambda: not s3.names(queue))
        await asyncio.to_thread(second.stop)


@pytest.mark.slow
async def test_a_file_that_is_lost_on_s3_harms_its_own_job_alone(client, fleet, server, queue, s3):
    await fleet.start(store=f"s3://{BUCKET}", **MOE)
    batch = await client.submit(jobs(10))
    await until_status(client, lambda status: status.done == 10)
    s3.files.rm_file(file_of(server, queue, "job0"))
    s3.files.pipe_file(file_of(server, queue, "job1"), os.urandom(2 * MIB))
    consumed = client.consume("trainer", timeout=30)
    for results in (await batch.results(30), sorted([await anext(consumed) for _ in range(10)], key=lambda r: r.id)):
        assert [result.error and result.error.code for result in results] == ["lost_result", "corrupt_result"] + [
            None
        ] * 8


@pytest.mark.slow
async def test_a_hung_s3_server_shows_and_holds_no_small_result_back(client, fleet, s3, monkeypatch):
    monkeypatch.setattr(worker_files, "_SUSPECT_SECONDS", 0.2)
    await fleet.start(store=f"s3://{BUCKET}", lease=1, **MOE)
    early = await client.submit(Job(id="early", prompt=[1], sampling=LARGE))
    await until_status(client, lambda status: status.done)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        large = await client.submit(jobs(12))
        status = await until_status(client, lambda status: status.workers[0].detail)
        assert "store" in status.workers[0].detail and status.workers[0].hampered
        assert "does not answer" in str(await client.health())
        await client.submit(Job(id="small", prompt=[1], sampling=SMALL))
        consumed = client.consume("trainer", timeout=30)
        assert (await anext(consumed)).id == "small"
        with pytest.raises(WaitTimeout):
            await early.results(0)
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert {result.status for result in await large.results(60) + await early.results(60)} == {"done"}
    await consumed.aclose()
    await until_status(client, lambda status: not status.workers[0].detail)


async def test_stored_results_count_by_their_true_size(client, fleet, flaky):
    reads = []
    flaky.before(lambda operation, path: operation == "read" and reads.append(path))
    await client.configure(result_budget=20 * MIB)
    await fleet.start(store=flaky.url, slots=2, sim_step_ms=0.01, **MOE)
    await client.submit(jobs(64))
    status = await until_status(
        client, lambda status: "over the budget" in (status.obstacle or "") and not status.running
    )
    on_disk = sum(path.stat().st_size for path in flaky.files())
    assert 20 * MIB < on_disk <= status.unread_bytes < 32 * MIB

    await client.configure(result_budget=1000 * MIB)
    await until_status(client, lambda status: status.done == 64)
    await anext(client.consume("trainer", timeout=30))
    assert len(reads) < 16


async def test_reads_and_writes_are_retried_and_run_side_by_side(client, fleet, flaky):
    await fleet.start(store=flaky.url, **MOE)
    together = {"read": threading.Barrier(3, timeout=30), "write": threading.Barrier(3, timeout=30)}

    def fail_the_first_three_at_once(operation, _path):
        if (barrier := together.get(operation)) is not None:
            barrier.wait()
            together.pop(operation, None)
            raise OSError("a passing error")

    flaky.before(fail_the_first_three_at_once)
    for result in await (await client.submit(jobs(3))).results(60):
        audit(result, seed=1, experts=128)
    assert not together and len(flaky.files()) == 3


async def test_a_file_that_keeps_failing_keeps_no_other_waiting(fleet, server, queue, flaky):
    await fleet.start(store=flaky.url, **MOE)
    async with Client(server.url, queue, outage_timeout=1) as client:
        batch = await client.submit(jobs(10))
        await until_status(client, lambda status: status.done == 10)
        bad = {file_of(server, queue, f"job{index}") for index in range(5)}

        def fail_some(_operation, path):
            if path in bad:
                raise OSError("an input or output error")

        flaky.before(fail_some)
        assert [result.status async for result in batch] == ["done"] * 5 + ["failed"] * 5


async def test_a_store_that_fails_every_read_for_long_costs_generate_no_result(fleet, server, queue, flaky):
    await fleet.start(store=flaky.url, **MOE)

    def fail(operation, _path):
        if operation == "read":
            raise OSError("503 SlowDown")

    flaky.before(fail)
    async with Client(server.url, queue, outage_timeout=1) as client:
        with pytest.raises(RollqError, match="SlowDown") as caught:
            await client.generate([[1], [2], [3]], LARGE, timeout=30)
        await client._queue.jobs.sweep(starved=True)
        flaky.before(lambda *_: None)
        assert [result.status for result in await client.attach(caught.value.ids).results(30)] == ["done"] * 3


async def test_a_job_gets_past_a_checkpoint_whose_file_is_lost(client, fleet, flaky):
    worker = await fleet.start(store=flaky.url, sim_step_ms=1, **MOE)
    batch = await client.submit(Job(prompt=range(1000), sampling=Sampling(max_tokens=1500, seed=1)))
    for lose in (True, False):
        before = worker.host.runner.tokens()
        await until(lambda before=before: worker.host.runner.tokens() > before + 10)
        await client.pause("handback")
        for path in flaky.files() * lose:
            path.unlink()
        await client.resume()
    (result,) = await batch.results(30)
    audit(result, seed=1, experts=128)
    assert (result.rollouts[0].continued, result.rollouts[0].restarted) == (2, 0)


async def test_a_reader_without_the_store_is_told_so_and_gives_up_no_result(client, fleet, tmp_path):
    await fleet.start(store=str(tmp_path / "store"), **MOE)
    batch = await client.submit(jobs(2))
    await until_status(client, lambda status: status.done == 2)
    (tmp_path / "store").rename(tmp_path / "unmounted")
    with pytest.raises(RollqError, match="readers need access") as caught:
        await batch.results(30)
    assert sorted(caught.value.ids) == batch.ids and (await client.status()).unread_bytes > 2 * MIB
    (tmp_path / "unmounted").rename(tmp_path / "store")
    assert {result.status for result in await batch.results(30)} == {"done"}


@pytest.mark.parametrize("hangs", [False, True])
async def test_results_go_through_redis_while_the_store_cannot_be_written(client, fleet, flaky, monkeypatch, hangs):
    monkeypatch.setattr(blobs, "SILENCE_SECONDS", 0.3)
    await fleet.start(store=flaky.url, lease=1, **MOE)
    repaired = threading.Event()

    def fail(operation, _path):
        if operation == "write" and not repaired.wait(30 * hangs):
            raise OSError("no space left")

    flaky.before(fail)
    for result in await client.generate([[1], [2]], LARGE, timeout=30):
        audit(result, seed=1, experts=128)
    await until_status(client, lambda status: "go through Redis" in (status.workers[0].detail or ""))
    repaired.set()
    await until_status(client, lambda status: not status.workers[0].detail)


async def test_files_that_nobody_owns_are_swept_and_no_others(client, fleet, server, queue, flaky, monkeypatch):
    options = {"store": flaky.url, "lease": 0.5, **MOE}
    doomed = await fleet.start(**options)
    await client.submit(Job(id="owned", prompt=[1], sampling=LARGE))
    await until_status(client, lambda status: status.done)
    (owned,) = flaky.files()
    # This stands for a file of the first release, or of a queue with the same name on another Redis.
    (foreign := owned.with_name(os.urandom(16).hex())).touch()

    with monkeypatch.context() as patch:
        patch.setattr(Leases, "finish", lambda *_, **__: asyncio.Event().wait())
        await client.submit(Job(id="unrecorded", prompt=[1], sampling=LARGE))
        (orphan,) = await until(lambda: set(flaky.files()) - {owned, foreign})
        assert await doomed._claims.janitor._orphans() == []
        await doomed._background.cancel()
    await fleet.start(**options)
    await until(lambda: not orphan.exists())
    await until_job(client, "unrecorded", lambda job: job.state == "done")
    assert owned.exists() and foreign.exists()

    server.admin.delete(*(f"rollq:{{{queue}}}:{key}" for key in server.keys(queue)))
    await until(lambda: flaky.files() == [foreign])


async def test_a_worker_that_stops_in_a_heartbeat_deletes_the_files_that_it_took(client, fleet, flaky, monkeypatch):
    worker = await fleet.start(store=flaky.url, store_above=0)
    await (await client.submit(jobs(3, SMALL))).results(30)
    heartbeat, taken = Leases.heartbeat, asyncio.Event()

    async def lose_the_reply_with_trash(*arguments, **options):
        if (reply := await heartbeat(*arguments, **options)).trash:
            taken.set()
            await asyncio.Event().wait()
        return reply

    monkeypatch.setattr(Leases, "heartbeat", lose_the_reply_with_trash)
    await client.purge()
    await asyncio.wait_for(taken.wait(), 30)
    assert flaky.files()
    await worker.stop()
    assert flaky.files() == []


@pytest.mark.parametrize("name", ["..", ".", "a/../.."])
def test_a_queue_has_a_folder_of_its_own_that_any_process_can_find(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = worker_files.FileStore(Settings(store="file://store", queue=name)).folder
    assert os.path.dirname(os.path.normpath(folder.removeprefix("file://"))) == str(tmp_path / "store")
