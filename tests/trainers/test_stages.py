"""`reward=` and `score=` of both streams."""

import asyncio
import pickle
import sys
import threading

import numpy as np
import pytest
import torch

from rollq import (
    Client,
    Job,
    RedisUnavailable,
    RollqError,
    Sampling,
    Score,
    SyncClient,
    SyncRolloutStream,
    WaitTimeout,
    collate,
)
from tests.support.agents import stream_of, user
from tests.support.streams import both_kinds, ids, numbered, stream_over, task_of
from tests.support.waiting import until
from tests.support.workers import Fleet


@pytest.fixture
async def teacher(server, queue, tmp_path):
    async with Fleet(server.url, f"{queue}-teacher", tmp_path) as fleet, Client(fleet.url, fleet.queue) as client:
        await fleet.start()
        yield client


def by_task(group):
    return [task_of(group)["id"], -1]


async def by_task_later(group):
    await asyncio.sleep(0)
    return torch.tensor(by_task(group))


@both_kinds
@pytest.mark.parametrize("grade", [by_task, by_task_later, lambda group: by_task_later(group)])
async def test_rewards_reach_keep_the_metrics_and_the_batch(client, fleet, kind, grade):
    await fleet.start()

    def keep(group):
        return collate([group], pad_id=0).reward[0] != 1

    stream = stream_over(kind, client, numbered(4), batch_size=3, reward=grade, keep=keep)
    (groups,) = [groups async for groups in stream]
    assert collate(pickle.loads(pickle.dumps(groups)), pad_id=0).reward.tolist() == [0, -1, 2, -1, 3, -1]
    assert stream.metrics()["rollq/reward/batch_mean"] == pytest.approx(1 / 3)


@both_kinds
async def test_groups_are_graded_at_once_and_beside_the_step(client, fleet, kind):
    await fleet.start()
    together, stepping, graded = threading.Barrier(2), threading.Event(), threading.Semaphore(0)

    def grade(group):
        assert task_of(group)["id"] < 2 or stepping.wait(30)
        together.wait(30)
        graded.release()
        return [1, 1]

    tasks = [*numbered(2), *({"id": index, "tokens": 50_000} for index in (2, 3))]
    stream = stream_over(kind, client, tasks, reward=grade)
    assert ids(await anext(stream)) == [0, 1]
    stepping.set()
    assert await asyncio.to_thread(lambda: all(graded.acquire(timeout=30) for _ in range(4)))
    assert ids(await anext(stream)) == [2, 3]


async def test_jobs_that_end_while_a_step_blocks_the_loop_are_graded(client, fleet, server, queue):
    await fleet.spawn(client)
    graded = threading.Semaphore(0)
    stream = stream_over("jobs", client, numbered(6), reward=lambda group: graded.release() or [1, 1])
    await anext(stream)
    await until(lambda: graded._value == 4)
    await client.pause()
    await anext(stream)
    assert graded._value == 4
    with SyncClient(server.url, queue) as operator:
        operator.resume()
    assert all(graded.acquire(timeout=30) for _ in range(6))


@both_kinds
async def test_a_grader_that_goes_wrong_fails_its_own_group_with_the_cause(client, fleet, caplog, kind):
    await fleet.start()
    over = threading.Event()

    async def cancels_itself():
        raise asyncio.CancelledError

    graders = [
        (lambda: {}["gold"], "reward_error: reward raised KeyError: 'gold'"),
        (lambda: sys.exit(3), "SystemExit(3)"),
        (lambda: next(iter(())), "StopIteration"),
        (cancels_itself, "reward_error: reward raised CancelledError"),
        (over.wait, "reward_timeout: reward had not returned after the reward_timeout of 1.5 s"),
        (lambda: asyncio.Event().wait(), "reward_timeout"),
        (lambda: [1], "bad_reward: reward gave 1 numbers for 2"),
        (lambda: [1, float("nan")], "a reward must be a finite number, not nan"),
        (lambda: None, "a reward must be a finite number, not None"),
        (lambda: {"a": 1, "b": 2}, "must return a list of numbers"),
    ]

    def grade(group):
        index, is_sound = divmod(task_of(group)["id"], 2)
        return [True, np.float32(0.5)] if is_sound else graders[index][0]()

    stream = stream_over(kind, client, numbered(2 * len(graders)), max_staleness=9, reward=grade, reward_timeout=1.5)
    seen = [id async for groups in stream for id in ids(groups)]
    over.set()
    assert sorted(seen) == list(range(1, 2 * len(graders), 2)) and stream.dropped == {"failed": len(graders)}
    for index, (_, cause) in enumerate(graders):
        assert any(f"-{2 * index} failed" in line and cause in line for line in caplog.messages), cause


@both_kinds
async def test_a_grader_that_always_raises_stops_the_run(client, fleet, kind):
    await fleet.start()
    with pytest.raises(RollqError, match=r"2 \w+ in a row failed.*ZeroDivisionError"):
        await anext(stream_over(kind, client, numbered(9), reward=lambda group: 1 / 0))


async def test_a_graded_agent_need_return_nothing_and_a_failed_one_gets_no_reward(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        await episode.chat([user("hi")])
        return (None, 5, "nonsense")[int(episode.id.split("-")[1])]

    stream = stream_of(client, [0], solve, group_size=3, reward=lambda group: [one.reward or -1 for one in group])
    (group,) = await anext(stream)
    assert [(one.status, one.reward) for one in group] == [("done", -1), ("done", 5), ("failed", None)]
    assert collate([group], pad_id=0).reward.tolist() == [-1, 5]


@both_kinds
async def test_scores_are_those_of_the_client_and_survive_pickling(client, fleet, teacher, kind):
    await fleet.start()
    stream = stream_over(kind, client, numbered(2), score={"plain": teacher, "wide": Score(teacher, top_k=4)})
    groups = await anext(stream)
    found = collate(pickle.loads(pickle.dumps(groups)), pad_id=0).scores
    expected = collate(groups, pad_id=0, scores={"own": await teacher.score(groups, top_k=4)}).scores["own"]
    with pytest.raises(RollqError, match="is not that of sequence 0"):
        collate(groups[::-1], pad_id=0, scores={"own": await teacher.score(groups)})
    assert found["wide"] == expected and found["plain"].top_ids is None
    assert found["plain"].logprobs.any() and np.array_equal(found["plain"].logprobs, expected.logprobs)


@both_kinds
async def test_rewards_and_scores_survive_a_restore_until_the_ack(client, fleet, teacher, server, queue, kind):
    await fleet.start()
    numbers = iter(range(100))
    options = {"reward": lambda group: [next(numbers), next(numbers)], "score": {"teacher": teacher}}
    first = stream_over(kind, client, numbered(4), **options)
    await anext(first)
    state = first.state_dict()
    before = collate(await anext(first), pad_id=0)
    await first.close()
    await teacher.pause()
    (second := stream_over(kind, client, numbered(4), **options)).load_state_dict(state)
    after = collate(await anext(second), pad_id=0)
    assert after.reward.tolist() == before.reward.tolist() and after.scores == before.scores and next(numbers) == 8
    await first.ack(state), await second.ack(second.state_dict())
    assert await teacher.jobs() == [] and not server.admin.keys(f"rollq:{{{queue}}}:rewards:*")


@both_kinds
async def test_a_group_that_runs_again_is_graded_again(client, fleet, checkpoint, kind):
    await fleet.start()
    graded = []
    stream = stream_over(kind, client, numbered(4), reward=lambda group: graded.append(group) or [len(graded) > 4] * 2)
    await anext(stream)
    await until(lambda: len(graded) == 4)
    await client.update_weights(5, checkpoint)
    assert collate(await anext(stream), pad_id=0).reward.tolist() == [1] * 4


async def test_a_teacher_that_refuses_fails_the_group_and_is_asked_again_after_a_restore(
    client, fleet, teacher, checkpoint
):
    await fleet.start()
    first, second = (
        stream_over("jobs", client, numbered(2), score={"t": Score(teacher, adapter="late")}) for _ in "12"
    )
    second.load_state_dict(first.state_dict())
    with pytest.raises(RollqError, match=r"in a row failed.*score_failed.*late"):
        await anext(first)
    await teacher.load_adapter("late", 1, checkpoint)
    assert ids(await anext(second)) == [0, 1]


async def test_a_stale_group_runs_again_although_an_outage_has_interrupted_that(client, fleet, checkpoint, monkeypatch):
    await fleet.start()

    async def solve(episode, task):
        await episode.chat([user("hi")])
        if not (await client.status()).version:
            await client.update_weights(1, checkpoint)
            await episode.chat([user("more")])

    async def fails_once(*_, **__):
        monkeypatch.undo()
        raise RedisUnavailable("away")

    monkeypatch.setattr(client._queue.episodes, "forget", fails_once)
    stream = stream_of(client, [0], solve, group_size=1, reward=lambda group: [1])
    with pytest.raises(RedisUnavailable):
        await anext(stream)
    assert [episode.reward for episode in (await anext(stream))[0]] == [1]


async def test_a_timeout_names_a_teacher_without_workers(client, fleet, server, queue):
    await fleet.start()
    async with Client(server.url, f"{queue}-idle") as idle:
        stream = stream_over("jobs", client, numbered(2), score={"big": idle}, timeout=1.5)
        with pytest.raises(WaitTimeout, match=r"2 more wait for their reward or score; for 'big', .*no live worker"):
            await anext(stream)
        await stream.close()
        assert [job.state for job in await idle.jobs()] == ["cancelled"] * 4


async def test_a_blocking_loop_has_both_stages_and_leaves_no_thread(client, fleet, server, queue):
    await fleet.spawn(client)
    jobs = [Job(prompt=[1, index], sampling=Sampling(max_tokens=3), meta={"id": index}, n=2) for index in range(4)]
    threads = {thread for thread in threading.enumerate() if thread.name == "rollq"}
    with SyncClient(server.url, queue) as policy, SyncClient(server.url, queue) as reference:
        options = {"reward": by_task_later, "score": {"reference": reference}}
        (groups,) = SyncRolloutStream(policy, jobs, batch_size=4, max_staleness=0, **options)
    batch = collate(groups, pad_id=0)
    assert batch.reward[::2].tolist() == [0, 1, 2, 3] and batch.scores["reference"].logprobs.any()
    assert {thread for thread in threading.enumerate() if thread.name == "rollq"} == threads
