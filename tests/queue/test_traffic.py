"""What a fleet costs Redis, counted in commands and not in time."""

import pytest

from rollq import Job, Sampling
from tests.support.servers import RedisServer
from tests.support.waiting import until


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis", "--save", "") as server:
        yield server


def calls(server, *commands):
    stats = server.admin.info("commandstats")
    return sum(
        entry["calls"] for name, entry in stats.items() if not commands or name.removeprefix("cmdstat_") in commands
    )


async def test_the_cost_of_a_job_does_not_grow_with_the_fleet(client, fleet, server):
    costs = []
    for workers in (1, 15):
        for _ in range(workers):
            await fleet.start()
        # Without a backlog, each arrival is dealt out evenly over the idle workers, in as many small claims.
        await client.pause()
        before = calls(server), calls(server, "evalsha")
        batch = await client.submit([Job(prompt=[1], sampling=Sampling(max_tokens=1)) for _ in range(4000)])
        await client.resume(wait=False)
        await batch.results(60)
        costs.append((calls(server) - before[0]) / 4000)
        assert calls(server, "evalsha") - before[1] < 4000 / 4
    # More workers make smaller batches, so a job bears more of what a script call costs by itself.
    assert costs[1] < costs[0] + 4


async def test_an_idle_worker_sends_little_besides_its_heartbeat(client, fleet, server, queue):
    worker = await fleet.start()
    await until(lambda: server.admin.zcard(f"rollq:{{{queue}}}:idle"))
    key, beats = f"rollq:{{{queue}}}:worker:{worker.id}", set()
    before = calls(server, "evalsha", "eval", "blpop")
    await until(lambda: beats.add(server.admin.hget(key, "seen_ms")) or len(beats) == 5)
    assert max(map(int, beats)) - min(map(int, beats)) >= 2900
    assert calls(server, "evalsha", "eval", "blpop") - before <= 6
