"""`Batch`, where it has to recover or to cancel."""

import asyncio

import pytest

from rollq import Batch, Job, QueueFull, RolloutStream, Sampling, UnknownJob
from rollq.client.ordering import encode_all
from tests.support.waiting import until_status

SHORT = Sampling(max_tokens=4)


def jobs(count):
    return [Job(prompt=[index], sampling=SHORT, meta=index) for index in range(count)]


def evict_results(server, queue):
    assert server.admin.delete(*server.admin.keys(f"rollq:{{{queue}}}:result:*"))


async def test_a_job_is_cancelled_when_its_last_listener_leaves(client):
    encoded = await encode_all(jobs(1))
    async with Batch(client._queue, encoded, owner="listener") as first:
        await first.submit(0)
        async with Batch(client._queue, encoded, owner="listener") as second:
            await second.submit(0)
        assert (second.already_there, (await client.status()).queued) == (first.ids, 1)
    assert (await client.status()).cancelled == 1


async def test_several_tasks_wait_for_one_batch(client, fleet):
    async def iterate():
        return sorted([result.meta async for result in batch])

    batch = await client.submit(jobs(100))
    waits = asyncio.gather(iterate(), batch.results(30), iterate())
    await fleet.start()
    first, results, last = await waits
    assert first == [result.meta for result in results] == last == list(range(100))


async def test_a_batch_says_that_a_result_was_evicted(client, fleet, server, queue):
    await fleet.start()
    batch = await client.submit(jobs(1))
    await until_status(client, lambda status: status.done)
    evict_results(server, queue)
    with pytest.raises(UnknownJob, match="evicted"):
        await batch.results(10)


async def test_a_stream_runs_a_job_again_whose_result_was_evicted(client, fleet, server, queue):
    stream = RolloutStream(client, jobs(2), batch_size=1, max_staleness=1, timeout=10)
    await fleet.start(slots=1, sim_step_ms=50)
    first = await anext(stream)
    await until_status(client, lambda status: status.done == 2)
    evict_results(server, queue)
    assert sorted(result.meta for result in [*first, *await anext(stream)]) == [0, 1]


async def test_a_stream_gives_up_on_a_queue_that_stays_full(client, monkeypatch):
    monkeypatch.setattr("rollq.training.stream._ROOM_SECONDS", 0.1)
    await client.configure(max_queued=2)
    with pytest.raises(QueueFull):
        await anext(RolloutStream(client, jobs(4), batch_size=4, max_staleness=0, timeout=10))


async def test_a_restored_stream_keeps_its_own_new_results_after_an_error_in_keep(client, fleet, checkpoint):
    errors = [ZeroDivisionError()]

    def keep(_result):
        if errors:
            raise errors.pop()
        return True

    await fleet.start()
    stream = RolloutStream(client, jobs(4), batch_size=4, max_staleness=0, keep=keep, timeout=10)
    stream.load_state_dict(stream.state_dict())
    await client.update_weights(1, checkpoint)
    with pytest.raises(ZeroDivisionError):
        await anext(stream)
    assert len(await anext(stream)) == 4
    assert (await client.status()).tokens == 4 * SHORT.max_tokens
