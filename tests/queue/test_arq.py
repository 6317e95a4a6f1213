"""The worker as arq users know it."""

import os
import pickle
import signal
from types import SimpleNamespace

import arq
import psutil
import pytest
from arq.connections import RedisSettings

from rollq import Job, QueueFull, RollqError, Sampling
from rollq.integrations.arq import deserialize, queue_name, serialize
from rollq_schemas.queue import RedisFull
from rollq_worker.__main__ import gpu_sets
from rollq_worker.host.arq_worker import rollout
from rollq_worker.settings import StartupError, load_settings
from tests.support.audit import audit
from tests.support.waiting import until, until_status
from tests.support.workers import BIN, worker_command

SAMPLING = Sampling(max_tokens=8, seed=1)


@pytest.fixture
def variables(server, queue):
    return {"ROLLQ_REDIS": server.url, "ROLLQ_QUEUE": queue, "ROLLQ_ENGINE": "sim", "ROLLQ_NAME": "mine"}


@pytest.fixture
async def pool(server, queue):
    codec = {"job_serializer": serialize, "job_deserializer": deserialize, "default_queue_name": queue_name(queue)}
    pool = await arq.create_pool(RedisSettings.from_dsn(server.url), **codec)
    yield pool
    await pool.aclose()


async def test_the_arq_command_runs_a_worker_and_checks_its_health(client, fleet, variables, server, queue):
    async def check(name):
        command = [BIN / "arq", "rollq_worker.WorkerSettings", "--check"]
        return await fleet.run(command, variables | {"ROLLQ_NAME": name}).exit_status()

    worker = fleet.run([BIN / "arq", "rollq_worker.WorkerSettings"], variables)
    await worker.joined(client, "mine")
    assert (await client.generate(["secret prompt"], SAMPLING, timeout=30))[0].status == "done"
    assert (await check("mine"), await check("another")) == (0, 1)
    assert 0 < server.admin.ttl(f"rollq:{{{queue}}}:health:mine") <= 10
    worker.signal(signal.SIGTERM)
    assert (await worker.exit_status(), await check("mine")) == (0, 1)
    assert "secret" not in worker.log


async def test_an_arq_client_enqueues_a_rollout_and_reads_its_result(client, fleet, pool, queue):
    await fleet.spawn(client)
    handles = [
        await pool.enqueue_job("rollout", Job(prompt=[1, 2], sampling=SAMPLING, n=2), _job_id=f"{queue}-job"),
        await pool.enqueue_job("rollout", [1, 2], sampling={"max_tokens": 8, "seed": 1}, n=2),
        await pool.enqueue_job("rollout", prompt=[1, 2], sampling=SAMPLING, n=2),
    ]
    for handle in handles:
        result = await handle.result(30, poll_delay=0.02)
        assert (result.id, len(result.rollouts)) == (handle.job_id, 2) and result == await client.result(handle.job_id)
        audit(result, seed=1)
    bad = await pool.enqueue_job("rollout", [1], sampling={"max_tokens": 8.0})
    with pytest.raises(RollqError, match="max_tokens"):
        await bad.result(30, poll_delay=0.02)


async def test_an_arq_task_submits_a_lost_job_again_and_reports_a_purged_one(client, fleet, pool, server, queue):
    worker = await fleet.spawn(client)
    await client.pause()
    lost, purged = [await pool.enqueue_job("rollout", [1], sampling=SAMPLING, meta=meta) for meta in (1, 2)]
    await until_status(client, lambda status: status.queued == 2)
    await client.purge(await client.cancel(purged.job_id))
    server.admin.delete(f"rollq:{{{queue}}}:job:{lost.job_id}")
    result = await purged.result(30, poll_delay=0.02)
    assert (result.status, result.meta) == ("cancelled", 2)
    await client.resume()
    assert (await lost.result(30, poll_delay=0.02)).status == "done" and "Redis has lost" in worker.log


async def test_an_arq_task_names_the_remedy_for_a_full_redis(client, monkeypatch):
    async def refuse(*_, **__):
        raise RedisFull("Redis is at maxmemory")

    monkeypatch.setattr(client._queue.jobs, "submit", refuse)
    with pytest.raises(QueueFull, match="read or purge results"):
        await rollout({"rollq_worker": SimpleNamespace(queue=client._queue), "job_id": "a"}, [1])


async def test_a_pickled_arq_job_is_refused_undecoded(client, fleet, pool, queue, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    await fleet.spawn(client)
    pool.job_serializer = pickle.dumps
    handle = await pool.enqueue_job("rollout", MakesAFolder())
    with pytest.raises(RollqError, match="does not load pickles"):
        await handle.result(30, poll_delay=0.02)
    assert not (tmp_path / "unpickled").exists()
    assert (await client.generate([[1]], SAMPLING, timeout=30))[0].status == "done"


async def test_users_add_their_own_functions_and_hooks(client, fleet, pool, variables, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import rollq_worker\n"
        "async def add(ctx, a): return ctx['b'] + a\n"
        "async def start(ctx): ctx['b'] = 40\n"
        "Settings = rollq_worker.worker_settings(functions=[add], on_startup=start, poll_delay=0.05)\n"
    )
    await fleet.run([BIN / "arq", "mine.Settings"], variables | {"PYTHONPATH": str(tmp_path)}).joined(client, "mine")
    assert await (await pool.enqueue_job("add", 2)).result(30, poll_delay=0.02) == 42


@pytest.mark.parametrize("fate", [signal.SIGTERM, signal.SIGKILL])
async def test_replicas_share_out_the_gpus_and_end_with_their_parent(client, fleet, server, queue, fate):
    command = worker_command(server.url, queue, engine="sim", replicas=2, name="node", slots=3)
    parent = fleet.run(command, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    workers = await client.wait_for_workers(2, timeout=60)
    assert [(worker.id[:7], worker.slots) for worker in workers] == [("node-0-", 3), ("node-1-", 3)]
    children = [child for child in psutil.Process(parent.process.pid).children() if "rollq_worker" in child.cmdline()]
    assert sorted(child.environ()["CUDA_VISIBLE_DEVICES"] for child in children) == ["4,5", "6,7"]
    for replicas, status in ((2, 0), (3, 1)):
        node = {"ROLLQ_REDIS": server.url, "ROLLQ_QUEUE": queue, "ROLLQ_NAME": "node", "ROLLQ_REPLICAS": str(replicas)}
        assert await fleet.run([BIN / "arq", "rollq_worker.WorkerSettings", "--check"], node).exit_status() == status
    parent.signal(fate)
    assert await parent.exit_status() == (0 if fate == signal.SIGTERM else -fate)
    await until_status(client, lambda status: not status.workers, timeout=10)


def test_gpus_that_do_not_divide_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    with pytest.raises(StartupError, match="3 GPUs cannot be shared evenly by 2"):
        gpu_sets(2)


def test_flags_outrank_variables_and_mistakes_are_named():
    variables = {"ROLLQ_SLOTS": "4", "ROLLQ_LEASE": "9", "ROLLQ_ENGINE_ARGS": "--a '{\"b\": 1}'"}
    settings = load_settings(["--slots", "8", "--", "--c"], variables)
    assert (settings.slots, settings.lease, settings.engine_args) == (8, 9, ("--a", '{"b": 1}', "--c"))
    assert load_settings([], settings.as_environment()) == settings
    mistakes = {
        "--dtype": "after a lone --",
        "--slots=many": "ROLLQ_SLOTS",
        "--lease=nan": "--lease",
        "--queue=a{b}": "queue name",
    }
    for flag, words in mistakes.items():
        with pytest.raises(StartupError, match=words):
            load_settings([flag], {})


async def test_a_worker_exits_non_zero_when_its_queue_turns_out_to_serve_another_model(client, fleet, server, queue):
    worker = await fleet.spawn(client, lease=0.5)
    other = '{"name": "other", "fingerprint": "f", "logprobs_mode": "simulated"}'
    key = f"rollq:{{{queue}}}:control"
    server.admin.hdel(key, *(field for field in server.admin.hkeys(key) if field.startswith("pin")))
    server.admin.hset(key, mapping={"model": other, "epoch": 1})
    assert await worker.exit_status() == 1
    await until(lambda: "serves other" in worker.log)
    assert "Traceback" not in worker.log
