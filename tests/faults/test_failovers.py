"""Failovers under a real Sentinel: planned ones, and those that lose writes."""

import asyncio
import itertools
import signal
from functools import partial

import pytest

from rollq import Client, Job, Sampling, collate
from rollq_schemas.diagnosis import queue_problems
from rollq_schemas.queue import replicas
from tests.support.agents import converse, stream_of, text_of, through_sdk, transcript, user
from tests.support.audit import CHECKPOINT
from tests.support.gateway import gateway, root
from tests.support.sentinel import Replicated
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet

pytestmark = pytest.mark.slow


@pytest.fixture
async def redis(request, tmp_path):
    async with Replicated(tmp_path, getattr(request, "param", 1)) as redis:
        yield redis


@pytest.fixture
def server(redis):
    return redis


def causes(status):
    return {problem.cause for problem in queue_problems(status)}


@pytest.mark.parametrize("redis", [1, 2], indirect=True)
async def test_a_planned_failover_loses_nothing_and_everyone_follows_it(redis, client, fleet, queue):
    worker, accepted, old = await fleet.start(), [], redis.master

    async def keep_submitting():
        for number in itertools.count():
            await client.submit(Job(id=str(number), prompt=[1], sampling=Sampling(max_tokens=1)))
            accepted.append(str(number))
            if number % 20 == 0:
                await client.update_weights(number + 1, CHECKPOINT, wait=False)

    submitting = asyncio.create_task(keep_submitting())
    await until(lambda: len(accepted) > 20)
    await redis.fail_over()
    count = len(accepted)
    await until(lambda: len(accepted) > count + 40 or submitting.done())
    # The old master learns of its fate only ten seconds later, so nobody has been sent away by it.
    assert old.admin.info()["role"] == "master"
    submitting.cancel()
    await asyncio.gather(submitting, return_exceptions=True)
    assert [id for id in accepted if not redis.master.admin.exists(f"rollq:{{{queue}}}:job:{id}")] == []
    results = await client.attach(accepted).results(30)
    assert {(result.status, result.worker) for result in results} == {("done", worker.id)}
    assert "lost_writes" not in causes(await client.status())


async def test_an_idle_worker_follows_too(redis, client, fleet, queue):
    worker, old = await fleet.start(), redis.master
    await redis.fail_over()

    def seen():
        return redis.master.admin.hget(f"rollq:{{{queue}}}:worker:{worker.id}", "seen_ms")

    before = seen()
    await until(lambda: seen() != before)
    assert old.admin.info()["role"] == "master"


async def test_a_write_is_acknowledged_only_once_the_replica_has_it(redis, client, queue):
    (replica,), key = redis.replicas, f"rollq:{{{queue}}}:job:a"
    replica.process.send_signal(signal.SIGSTOP)
    submitting = asyncio.create_task(client.submit(Job(id="a", prompt=[1])))

    def waits():
        return redis.master.admin.info("commandstats").get("cmdstat_wait", {}).get("calls", 0)

    await until(lambda: waits() > 5)
    assert redis.master.admin.exists(key) and not submitting.done()
    # The repeated call writes nothing, and must wait all the same.
    redis.master.admin.client_kill_filter(_type="normal", skipme=True)
    await until(lambda: waits() > 10)
    assert not submitting.done()
    replica.process.send_signal(signal.SIGCONT)
    await submitting
    assert replica.admin.exists(key)


async def test_the_queue_goes_on_without_a_dead_replica_and_says_so(redis, client, caplog):
    assert (await client.status()).redis.replicas == 1
    redis.replicas[0].kill()
    await client.submit(Job(prompt=[1]))
    assert "a failover would lose them" in caplog.text
    assert "no_replica" in causes(await client.status())
    await redis.rejoin()
    await until_status(client, lambda status: status.redis.replicas == 1 and "no_replica" not in causes(status))


async def test_a_master_that_no_sentinel_vouches_for_acknowledges_nothing_alone(redis, queue, monkeypatch):
    monkeypatch.setattr(replicas, "_GONE_SECONDS", 0.2)
    async with Client(redis.url, queue, outage_timeout=1) as client:
        await client.submit(Job(prompt=[1]))
        redis.sentinel.kill()
        await client.submit(Job(prompt=[1]))
        redis.cut_replication()
        with pytest.raises(ConnectionError, match="no Sentinel"):
            await client.submit(Job(prompt=[1]))


@pytest.mark.parametrize("way", ["gateway", "embedded", "chat"])
async def test_episodes_that_lose_a_turn_or_a_note_run_again(redis, client, fleet, way):
    """Task 0 loses its last turn, task 1 one in the middle, and task 2 only what it logs."""
    await fleet.start()
    runs, heard, stages = [], {}, [asyncio.Event(), asyncio.Event()]
    arrived = [set(), set()]

    async def meet(stage, episode):
        arrived[stage].add(episode.id)
        await stages[stage].wait()

    async def solve(episode, task):
        runs.append(task)
        chat, messages = episode.chat if way == "chat" else through_sdk(episode.base_url), [user(f"task {task}")]
        try:
            for turn in range(3):
                if turn == [2, 1, None][task]:
                    await meet(0, episode)
                messages += [await chat(messages), user("more")]
                if turn == [2, 1, None][task]:
                    await meet(1, episode)
            if task == 2:
                await meet(0, episode)
                await episode.log(passed=3)
                await meet(1, episode)
        except Exception:
            return 0
        heard[episode.id] = transcript(messages[:-1])
        return 1

    async def all_have_written():
        stages[0].set()
        await until(lambda: len(arrived[1]) == 6)

    async with gateway(fleet) as api:
        stream = stream_of(client, range(3), solve, batch_size=3, gateway=root(api) if way == "gateway" else None)
        batch = asyncio.create_task(anext(stream))
        await until(lambda: len(arrived[0]) == 6)
        await redis.lose_writes(all_have_written())
        stages[1].set()
        episodes = [episode for group in await batch for episode in group]
        await stream.close()
    assert len(runs) >= 12 and collate(episodes, pad_id=0).reward.tolist() == [1] * 6
    for episode in episodes:
        (branch,) = episode.branches
        assert (len(branch.turns), text_of(branch.token_ids)) == (3, heard[episode.id])
        assert episode.info == ({"passed": 3} if episode.task == 2 else {})
    assert "lost_writes" in causes(await client.status())


async def test_a_planned_failover_restarts_no_agent_that_goes_on(redis, client, fleet):
    await fleet.start()
    runs, moved = [], asyncio.Event()

    async def solve(episode, task):
        async def between(turn):
            runs.append(turn)
            await moved.wait()
            if turn == 0:
                # The stream notices an outage within a tick, and only later turns show that the agent is over it.
                await until_status(client, lambda _: True)
                await asyncio.sleep(1.5)

        await converse(through_sdk(episode.base_url), task, between=between)
        return 1

    async with gateway(fleet) as api:
        stream = stream_of(client, [0], solve, gateway=root(api))
        batch = asyncio.create_task(anext(stream))
        await until(lambda: len(runs) == 2)
        await redis.fail_over()
        moved.set()
        assert [episode.reward for episode in (await batch)[0]] == [1, 1] and runs.count(0) == 2
        await stream.close()


@pytest.mark.parametrize("redis", [1, 2], indirect=True)
async def test_a_call_follows_a_turn_that_only_the_new_master_has(redis, client, fleet, queue, monkeypatch):
    await fleet.start()
    episode = await client.episode()
    messages = [*await converse(episode.chat, 0, turns=1), user("more")]
    async with Client(redis.url, queue) as late:
        twin = await late.episode(episode.id)
        # As a second gateway may, it gets the next call before it has asked the Sentinels again.
        monkeypatch.setattr(late._queue._connection._sentinels, "_watch", partial(asyncio.sleep, 0))
        await redis.fail_over()
        messages += [await episode.chat(messages), user("and more")]
        await twin.chat(messages)
    await episode.finish(1)
    assert [len(branch.turns) for branch in episode.branches] == [3]


async def test_an_episode_outside_a_stream_that_has_lost_a_turn_gets_no_reward(redis, client, fleet):
    await fleet.start()
    episode = await client.episode()
    messages = await converse(episode.chat, 0, turns=1)
    await redis.lose_writes(episode.chat([*messages, user("more")]))
    await episode.finish(1)
    assert (episode.status, episode.reward, episode.error.code) == ("failed", None, "lost_writes")


async def test_a_process_that_starts_during_a_failover_waits_for_it(redis, queue, tmp_path):
    redis.master.kill()
    async with Fleet(redis.url, queue, tmp_path) as fleet:
        starting = asyncio.create_task(fleet.start())
        await until(lambda: fleet.services and fleet.services[0].queue.interruptions)
        await redis.fail_over()
        await starting
