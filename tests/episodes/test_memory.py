"""Episodes stay within the queue's budget, can be listed, and do not outlive everyone who knows them."""

import asyncio
import json
import signal
import sys

import pytest

from rollq import Client, Sampling
from rollq.gateway import queues
from rollq_schemas.diagnosis import queue_problems, wanted_workers
from tests.support.agents import SHORT, converse, stream_of, user
from tests.support.gateway import http_gateway
from tests.support.servers import RedisServer
from tests.support.waiting import until, until_status
from tests.support.workers import BIN, Fleet

MOE, MB = "24x4x64", 10**6
LASTING = {"control", "counts", "history", "settings", "ended", "lengths", "workers", "idle", "woken"}


async def large(episode, task):
    """It holds about 0.4 MB on the MoE."""
    await converse(episode.chat, f"{task} {'x' * 3500}", turns=4)
    return 1


async def rollq(fleet, *words):
    process = fleet.run([BIN / "rollq", *words, "--redis", fleet.url, "--queue", fleet.queue])
    return await process.exit_status(), process.log


def left_in(server, queue):
    return {key for key in server.keys(queue) - LASTING if not key.startswith(("worker:", "wake:", "health:"))}


async def test_new_episodes_wait_for_room_and_the_run_ends(client, fleet):
    await fleet.start(sim_experts=MOE, sim_step_ms=1)
    await client.configure(result_budget=4 * MB)
    stream, most, said = stream_of(client, range(40), large, batch_size=2, max_staleness=19), 0, set()

    async def watch():
        nonlocal most
        while True:
            status = await client.status()
            most, _ = max(most, status.episode_bytes), said.update(one.cause for one in queue_problems(status))
            await asyncio.sleep(0.01)

    watching = asyncio.create_task(watch())
    rewards = [episode.reward async for groups in stream for group in groups for episode in group]
    watching.cancel()
    assert rewards == [1] * 80 and "episodes_full" in said
    assert 2 * MB < most <= 4 * MB + 4 * 0.45 * MB
    status = await client.status()
    assert (status.open_episodes, status.ended_episodes, status.episode_bytes) == (0, 0, 0)


async def test_a_task_that_was_refused_takes_no_place_in_the_batch_that_needs_no_room(client, fleet):
    await fleet.start(sim_experts=MOE)
    await client.configure(result_budget=MB // 10)
    stream = stream_of(client, [None, "sound"], large, batch_size=1, environment=lambda task: task, timeout=15)
    with pytest.raises(ValueError, match="what environment returns"):
        await anext(stream)
    assert [episode.reward for episode in (await anext(stream))[0]] == [1, 1]


@pytest.mark.slow
async def test_a_batch_that_is_larger_than_redis_still_ends(tmp_path):
    with RedisServer(tmp_path, "--maxmemory", 4 * MB) as server:
        async with Client(server.url, "q") as client, Fleet(server.url, "q", tmp_path) as fleet:
            await fleet.start(sim_experts=MOE)
            stream = stream_of(client, range(20), large, batch_size=10, max_staleness=1)
            assert [one.reward async for groups in stream for group in groups for one in group] == [1] * 40


@pytest.mark.slow
async def test_abandoned_episodes_stop_new_ones_and_can_be_listed_and_purged(client, fleet, server, queue):
    await fleet.start(sim_experts=MOE)
    await client.configure(result_budget=2 * MB)
    body = {"messages": [user("x" * 3000)], "max_tokens": 4}
    async with http_gateway(fleet, "--timeout", 1) as http:
        for count in range(100):
            if (answer := await http.post(f"/episodes/left {count}/v1/chat/completions", json=body)).is_error:
                break
        assert 1 < count < 7 and answer.status_code == 429 and "see `rollq episodes`" in answer.text
        # One that is under way goes on.
        assert (await http.post("/episodes/left 0/v1/chat/completions", json=body)).is_success
        waiting = asyncio.create_task(http.post("/episodes/left 99/v1/chat/completions", json=body))
        await until_status(client, lambda status: status.episodes_wait)
        assert 'rollq_queue_problems{cause="episodes_full",queue="%s"} 1' % queue in (await http.get("/metrics")).text  # noqa: UP031
        await waiting
    _, shown = await rollq(fleet, "status")
    assert f"{count + 2} open episodes" in shown and "idle" not in shown
    listed = json.loads((await rollq(fleet, "episodes", "--json"))[1])
    assert (listed[0]["id"], listed[0]["turns"], len(listed)) == ("left 0", 2, count + 2)
    assert sum(one["bytes"] for one in listed) == (await client.status()).episode_bytes
    assert await rollq(fleet, "purge", "--idle", "3600") == (0, "0 jobs purged; " + RULE)
    assert await rollq(fleet, "cancel", "left 1") == (0, "1 episode cancelled\n")
    assert "cancelled" in (await rollq(fleet, "episodes", "--state", "failed"))[1]
    assert await rollq(fleet, "purge", "left 0") == (0, "1 episode and 2 jobs purged\n")
    await rollq(fleet, "purge", "--all")
    assert left_in(server, queue) == set() and (await client.status()).episode_bytes == 0


RULE = "only ended ones can be, and episodes that have no call under way\n"


async def test_a_cancelled_episode_gets_no_reward_and_a_purged_one_runs_again(client, fleet):
    await fleet.start()
    begun = []

    async def solve(episode, task):
        await episode.chat([user("first")])
        begun.append(episode.id)
        # Both agents hang at first, as in a dead sandbox.
        await asyncio.sleep(0 if len(begun) > 2 else 1000)
        await episode.chat([user("second")])
        return 1

    batch = asyncio.create_task(anext(stream_of(client, [0], solve)))
    await until(lambda: len(begun) == 2)
    cancelled, purged = begun
    assert await client.cancel(cancelled) == [cancelled] and await client.purge(purged) == 1
    episodes = {episode.id: episode for episode in (await batch)[0]}
    assert (episodes[cancelled].reward, episodes[cancelled].error.code) == (None, "cancelled")
    assert (episodes[purged].reward, len(episodes[purged].turns), begun[2:]) == (1, 2, [purged])


async def test_episodes_outside_a_stream_that_begin_together_wait_too(client, fleet):
    await fleet.start(sim_experts=MOE, sim_step_ms=1)
    await client.configure(result_budget=4 * MB)

    async def run(task):
        await large(episode := await client.episode(sampling=SHORT), task)
        held = (await client.status()).episode_bytes
        await episode.finish(1)
        return held

    assert MB < max(await asyncio.gather(*map(run, range(40)))) <= 4 * MB


TRAINER = """
import asyncio, sys
from rollq import Client
from tests.support.agents import converse, stream_of

async def solve(episode, task):
    await converse(episode.chat, task, turns=70 if task == 0 else 2)
    await asyncio.sleep(task * 1000)
    return 1

async def main(url, queue, saves):
    stream = stream_of(Client(url, queue), range(3), solve, batch_size=3)
    if saves == "True":
        stream.state_dict()
    await anext(stream)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("saves", [False, True])
async def test_a_killed_trainers_episodes_go_unless_a_state_names_them(client, fleet, server, queue, saves):
    await fleet.start()
    trainer = fleet.run([sys.executable, "-c", TRAINER, fleet.url, queue, saves])
    await until_status(client, lambda status: (status.ended_episodes, status.done) == (2, 148), 60)
    trainer.signal(signal.SIGKILL)
    await trainer.exit_status()
    # This is how its lease looks once it has lapsed.
    readers = f"rollq:{{{queue}}}:readers"
    names = server.admin.zrange(readers, 0, -1)
    assert len(names) == (not saves)
    for name in names:
        server.admin.zadd(readers, {name: 0})
    await until(lambda: not server.admin.exists(readers))
    status = await client.status()
    assert (status.open_episodes, status.ended_episodes, status.done) == ((4, 2, 148) if saves else (0, 0, 0))
    assert saves or left_in(server, queue) <= {"streams"}


async def test_an_episode_that_expires_gives_its_room_back(client, fleet):
    await fleet.start()
    await client.configure(retention=0.2)
    await client.episode("never used", sampling=SHORT)
    await until_status(client, lambda status: not status.open_episodes)


async def test_a_gateway_keeps_logs_by_their_bytes_and_never_two_of_one_episode(monkeypatch):
    monkeypatch.setattr(queues, "_WEIGHING_SECONDS", -1)
    logs = queues._Logs()
    in_use = logs.of("in use")
    for id in map(str, range(400)):
        logs.of(id).size = 200_000
    assert sum(log.size for log in logs._kept.values()) < 33 * 2**20 and "in use" not in logs._kept
    assert logs.of("in use") is in_use


async def test_the_signal_for_autoscaling_counts_slots_and_agents_that_have_not_begun(client, fleet):
    await fleet.start(slots=8, sim_step_ms=20, sim_cache_tokens=8192)
    assert wanted_workers(await client.status()) == 0
    groups = asyncio.create_task(client.generate([[1]] * 10, Sampling(max_tokens=5000), n=4))
    await until_status(client, lambda status: 4.5 <= wanted_workers(status) <= 5.5)
    groups.cancel()
    await until_status(client, lambda status: wanted_workers(status) == 0)

    async def solve(episode, task):
        await converse(episode.chat, f"{task} {'x' * 2000}", turns=50)

    # The cache holds three or four of these, and a hundred want to run.
    stream = stream_of(client, range(50), solve, batch_size=50, sampling=Sampling(max_tokens=20))
    agents = asyncio.create_task(anext(stream))
    status = await until_status(client, lambda status: wanted_workers(status) > 20)
    assert status.waiting_agents > 50 and wanted_workers(status) <= 101
    agents.cancel()
    await stream.close()
    await until_status(client, lambda status: not status.waiting_agents)
