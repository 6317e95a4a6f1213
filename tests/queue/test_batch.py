"""`Batch`, where it has to recover or to cancel."""

import asyncio

import pytest

from rollq import Batch, InvalidJob, Job, QueueFull, RolloutStream, Sampling, UnknownJob, WaitTimeout
from rollq.client.ordering import encode_all
from tests.support.waiting import until_status

SHORT = Sampling(max_tokens=4)


def jobs(count):
    return [Job(prompt=[index], sampling=SHORT, meta=index) for index in range(count)]


def evict_results(server, queue):
    assert server.admin.delete(*server.admin.keys(f"rollq:{{{queue}}}:result:*"))


async def test_a_job_is_cancelled_when_its_last_listener_leaves(client):
    encoded = await encode_all(jobs(1))
    async with Batch(client._queue, encoded).cancelling() as first:
        await first.submit(0)
        async with Batch(client._queue, encoded).cancelling() as second:
            await second.submit(0)
        assert (list(second.known), (await client.status()).queued) == (first.ids, 1)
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


async def test_a_stream_skips_an_invalid_item_after_one_error_and_can_still_be_restored(client, fleet):
    def make_stream():
        return RolloutStream(client, ["no job", *jobs(2)], batch_size=1, max_staleness=0, timeout=10)

    await fleet.start()
    stream, restored = make_stream(), make_stream()
    with pytest.raises(InvalidJob, match="wrap each prompt"):
        await anext(stream)
    assert [result.meta for result in await anext(stream)] == [0]
    restored.load_state_dict(stream.state_dict())
    assert [result.meta async for (result,) in restored] == [1]


async def test_on_drop_gets_the_job_under_the_id_that_it_had_in_the_queue(client, fleet):
    judged, dropped = [], []
    await fleet.start()
    options = {"keep": lambda result: judged.append(result.id), "on_drop": lambda job, _: dropped.append(job.id)}
    assert [batch async for batch in RolloutStream(client, jobs(2), batch_size=1, max_staleness=0, **options)] == []
    assert len(judged) == 2 and dropped == judged


@pytest.mark.parametrize("is_saved", [True, False])
async def test_a_closed_stream_leaves_its_unread_results_only_to_a_restore(client, fleet, server, queue, is_saved):
    stream = RolloutStream(client, jobs(3), batch_size=1, max_staleness=1, timeout=10)
    await fleet.start(slots=1, sim_step_ms=50)
    await anext(stream)
    await anext(stream)
    await until_status(client, lambda status: status.done == 3)
    if is_saved:
        stream.state_dict()
    await stream.close()
    assert bool(int(server.admin.hget(f"rollq:{{{queue}}}:counts", "unread_bytes") or 0)) == is_saved


async def test_jobs_of_a_caller_that_cannot_come_back_are_cancelled_at_its_timeout(client):
    (job,) = jobs(1)
    with pytest.raises(WaitTimeout):
        await client._run_or_cancel([job], 0.5)
    assert (await client.result(job.id)).error.code == "cancelled"


async def test_a_batch_keeps_what_it_collected_beside_an_iteration_that_was_left(client, fleet):
    await fleet.start(slots=1, sim_step_ms=10)
    batch = await client.submit(jobs(5))
    await anext(left := aiter(batch))
    await batch.results(10)
    await left.aclose()
    await client.purge()
    assert [result.meta for result in await batch.results(10)] == list(range(5))
    assert sorted([result.meta async for result in batch]) == list(range(5))


async def test_a_cancelled_job_has_the_same_result_before_and_after_it_is_purged(client):
    job = Job(prompt=[1, 2], sampling=SHORT, session="s", tag="t", meta={"row": 3})
    batch = await client.submit(job)
    await client.cancel(job.id)
    before = await client.result(job.id)
    await client.purge(job.id)
    for result in (before, *await batch.results(10)):
        assert (result.id, result.status, result.error.code) == (job.id, "cancelled", "cancelled")
        assert (result.prompt_ids.tolist(), result.session, result.tag, result.meta) == ([1, 2], "s", "t", job.meta)
