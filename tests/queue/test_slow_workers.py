"""A slow worker is found out, and its work goes elsewhere."""

import asyncio
import math

import pytest
from msgspec.structs import force_setattr

from rollq import Job, Sampling, Session
from rollq_schemas.diagnosis import worker_problems
from rollq_schemas.queue.leases import PeerSpeed, StepTime
from rollq_worker.jobs import speed
from rollq_worker.jobs.speed import expected_step
from tests.support.agents import converse, stream_of
from tests.support.audit import audit
from tests.support.waiting import until, until_status

FAST, SLOW = 2, 200


def jobs(count, tokens, **sampling):
    return [Job(prompt=[index + 1], sampling=Sampling(max_tokens=tokens, seed=1, **sampling)) for index in range(count)]


def peer(*steps, is_slow=False):
    return PeerSpeed(is_slow, [StepTime(*step) for step in steps])


@pytest.mark.parametrize(
    ("mine", "peers", "seconds"),
    [
        ([(8, 800)], [peer((0.01, 8, 800))], 0.01),
        ([(1, 100)], [peer((0.01, 8, 800))], 0.01),
        ([(64, 800)], [peer((0.01, 8, 800))], 0.08),
        ([(8, 6400)], [peer((0.01, 8, 800))], 0.08),
        ([(64, 6400)], [peer((0.01, 1, 100), (0.02, 64, 6400))], 0.02),
        ([(8, 800), (160, 16_000)], [peer((0.01, 8, 800))], 0.01),
        ([(8, 800)], [peer((0.002, 8, 800)), peer((0.02, 8, 800)), peer((0.02, 8, 800))], 0.02),
        ([(8, 800)], [peer((0.01, 8, 800), is_slow=True)], math.inf),
        ([(8, 800)], [], math.inf),
    ],
    ids=["alike", "less", "more", "longer", "the best match", "piled up", "one fast peer", "no sound peer", "alone"],
)
def test_a_load_explains_a_step_only_in_proportion(mine, peers, seconds):
    assert expected_step([StepTime(1, *load) for load in mine], peers) == pytest.approx(seconds)


async def test_equal_workers_that_prefill_all_the_time_are_not_called_slow(client, fleet):
    workers, verdicts = [await fleet.start(sim_step_ms=15, sim_prefill_ms=0.15) for _ in range(3)], set()
    await client.generate([[1]] * 6, Sampling(max_tokens=20))
    writing = await client.submit(jobs(3, 100_000))

    async def grade():
        for _ in range(10):
            await client.generate([[1] * 1000], Sampling(max_tokens=4))
            verdicts.update(worker.status().slowness for worker in workers)

    await asyncio.gather(*(grade() for _ in range(6)))
    assert verdicts == {None} and len(await client.cancel(writing.ids)) == 3


@pytest.mark.parametrize("sampling", [{}, {"presence_penalty": 1}], ids=["goes on", "starts again"])
async def test_the_last_rollouts_leave_a_slow_worker_at_no_cost(client, fleet, sampling):
    await fleet.start(sim_step_ms=SLOW)
    fast = await fleet.start(sim_step_ms=FAST)
    # The slow worker alone would take over three minutes.
    results = await (await client.submit(jobs(8, 1000, **sampling))).results(60)
    for result in results:
        audit(result, seed=1)
    assert {(result.worker, result.attempts) for result in results} == {(fast.id, 1)}
    moves = [(result.rollouts[0].continued, result.rollouts[0].restarted) for result in results]
    assert ((0, 1) if sampling else (1, 0)) in moves


async def test_a_slow_worker_is_named_takes_what_would_wait_and_is_tried_again(client, fleet, monkeypatch):
    monkeypatch.setattr(speed, "_FIRST_REST_SECONDS", 1.0)
    slow, fast = await fleet.start(sim_step_ms=SLOW, slots=2), await fleet.start(sim_step_ms=FAST, slots=2)
    long = await client.submit(jobs(4, 100_000))
    status = await until_status(client, lambda status: any(worker.slowness for worker in status.workers))
    assert [(one.cause, one.worker) for one in worker_problems(status)] == [("worker_slow", slow.id)]
    assert "times slower" in (await client.health())[slow.id]
    await client.cancel([job.id for job in await client.jobs(long.ids) if job.worker == slow.id])
    (result,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    assert result.worker == slow.id
    await client.cancel(long.ids)

    force_setattr(slow.settings, "sim_step_ms", FAST)
    await until(lambda: slow.host.runner.speed.slow_step is None and not fast.status().jobs)
    assert slow.status().slowness, "it stays named until its trial has shown it sound"
    results = await client.generate([[1]] * 4, Sampling(max_tokens=1000), timeout=30)
    assert slow.status().slowness is None
    assert {result.worker for result in results} == {slow.id, fast.id}


async def test_conversations_leave_a_worker_that_turns_slow(client, fleet):
    turning, other = await fleet.start(sim_step_ms=FAST), await fleet.start(sim_step_ms=FAST)

    async def solve(episode, task):
        async def between(turn):
            if turn == 1:
                force_setattr(turning.settings, "sim_step_ms", SLOW)

        await converse(episode.chat, task, turns=6, between=between)
        return 1

    stream = stream_of(client, range(4), solve, batch_size=4, sampling=Sampling(max_tokens=200))
    episodes = [episode for group in await anext(stream) for episode in group]
    assert turning.id in {episode.turns[0].worker for episode in episodes}
    assert {turn.worker for episode in episodes for turn in episode.turns[3:]} == {other.id}
    assert {(episode.reward, len(episode.branches)) for episode in episodes} == {(1, 1)}


async def test_a_slow_worker_that_is_left_alone_serves_at_once(client, fleet):
    slow, fast = await fleet.start(sim_step_ms=50), await fleet.start(sim_step_ms=1)
    await client.generate([[1]] * 4, Sampling(max_tokens=2000), timeout=60)
    await until(lambda: slow.status().slowness)
    await fleet.stop(fast)
    await asyncio.wait_for(Session([1]).generate(client, Sampling(max_tokens=2)), 20)
    assert slow.status().slowness is None
