"""Redis Cluster: several queues, a failover, and the move of a slot."""

import asyncio

import pytest
from redis.crc import key_slot

from rollq import Client, Job, RedisUnavailable, Sampling
from rollq_schemas.queue.arq import arq_connection
from tests.faults.test_servers import round_trip
from tests.support.audit import audit
from tests.support.cluster import Cluster, cluster
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def shards(tmp_path_factory):
    """Three masters, of which the first has a replica. The test that kills it comes last."""
    with Cluster(tmp_path_factory.mktemp("cluster"), "--appendonly", "yes", "--cluster-node-timeout", 1500) as shards:
        for _ in range(4):
            shards.add_node()
        await shards.form(masters=3)
        yield shards


def jobs(count):
    return [Job(id=f"job{i}", prompt=[i], sampling=Sampling(max_tokens=100 + i, seed=1), tag="t") for i in range(count)]


async def check(client, batch):
    for result in await batch.results(90):
        assert (result.status, result.attempts) == ("done", 1)
        audit(result, seed=1)
    status = await client.status()
    assert (status.done, status.queued, status.running, status.unread_bytes) == (len(batch), 0, 0, 0)
    assert len(await client.jobs(tag="t")) == len(batch)


async def test_any_node_leads_to_the_queue(shards, tmp_path):
    stranger = next(node for node in shards.nodes if node is not shards.owner("q"))
    assert "Traceback" not in await round_trip(stranger.url, tmp_path)


async def test_queues_spread_over_the_shards_and_arq_tasks_stay_with_theirs(shards, tmp_path):
    for node in shards.nodes[:3]:
        queue, url = shards.queue_on(node), shards.nodes[3].url
        async with Client(url, queue) as client, Fleet(url, queue, tmp_path) as fleet:
            await fleet.spawn(client)
            pool = arq_connection(url, queue, "unused")["redis_pool"]
            handle = await pool.enqueue_job("rollout", [1], sampling={"max_tokens": 4, "seed": 1})
            audit(await handle.result(30, poll_delay=0.05), seed=1)
            await pool.connection_pool.disconnect()
            assert await client.purge() == 1
        assert f"arq:result:{handle.job_id}" in node.keys(queue)


async def test_a_user_who_may_not_see_the_nodes_is_told_so(shards):
    node = shards.nodes[1]
    node.admin.execute_command("ACL", "SETUSER", "blind", "on", ">secret", "~*", "+@all", "-cluster")
    async with Client(node.url.replace("//", "//blind:secret@"), shards.queue_on(shards.nodes[0])) as client:
        with pytest.raises(RedisUnavailable, match="allow CLUSTER SLOTS"):
            await client.status()


async def test_a_queue_survives_the_move_of_its_slot(shards, tmp_path):
    queue = next(name for name in (f"moving{index}" for index in range(100)) if shards.owner(name) is shards.nodes[1])
    source, target, slot = shards.nodes[1], shards.nodes[2], key_slot(queue.encode())
    async with Client(source.url, queue) as client, Fleet(source.url, queue, tmp_path) as fleet:
        worker = await fleet.spawn(client, sim_step_ms=1, slots=16, lease=1, checkpoint_interval=0.05)
        batch = await client.submit(jobs(200))
        checking = asyncio.create_task(check(client, batch))
        await until_status(client, lambda status: status.done > 10)
        cluster(target, "SETSLOT", slot, "IMPORTING", source.id)
        cluster(source, "SETSLOT", slot, "MIGRATING", target.id)
        # The worker and the client go on trying while the keys are split, for longer than a lease.
        while keys := cluster(source, "GETKEYSINSLOT", slot, 10):
            source.admin.migrate("127.0.0.1", target.port, keys, 0, 5000)
            await asyncio.sleep(0.04)
        for node in (target, source, shards.nodes[0]):
            cluster(node, "SETSLOT", slot, "NODE", target.id)
        await checking
        assert worker.process.poll() is None and "Traceback" not in worker.log
    assert "job:job199" in target.keys(queue) and not source.keys(queue)


@pytest.mark.extra_models
async def test_a_queue_survives_the_death_of_the_only_node_that_its_url_names(shards, tmp_path):
    master, replica = shards.nodes[0], shards.nodes[3]
    queue = next(name for name in (f"failing{index}" for index in range(100)) if shards.owner(name) is master)
    async with Client(master.url, queue) as client, Fleet(master.url, queue, tmp_path) as fleet:
        worker = await fleet.spawn(client, sim_step_ms=1, slots=16, lease=1)
        batch = await client.submit(jobs(200))
        await until(lambda: int(replica.admin.info("keyspace").get("db0", {}).get("keys", 0)) > 400)
        await until_status(client, lambda status: status.done > 10)
        master.kill()
        await check(client, batch)
        assert shards.owner(queue) is replica and worker.process.poll() is None
