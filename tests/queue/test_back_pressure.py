"""Whatever a live reader waits for can be made, and every byte counts toward a budget."""

import asyncio

import openai
import pytest

from rollq import Client, Job, QueueFull, RolloutStream, Sampling, WaitTimeout
from tests.support.audit import audit
from tests.support.budget import BUDGET, LONG, age
from tests.support.gateway import gateway
from tests.support.servers import Proxy
from tests.support.waiting import until, until_status


def jobs(count, name="job", sampling=LONG, **fields):
    return [Job(id=f"{name}{i}", prompt=[i], sampling=sampling, meta=i, **fields) for i in range(count)]


@pytest.fixture(autouse=True)
async def small_budget(client):
    await client.configure(result_budget=BUDGET)


async def fill_the_budget(client, count=50):
    await client.submit(jobs(count, "unread"))
    return await until_status(client, lambda status: status.unread_bytes > BUDGET and not status.running)


async def test_only_the_jobs_that_a_reader_waits_for_pass_the_budget(client, fleet):
    await fleet.start(slots=2)
    before = await fill_the_budget(client)
    later = await client.submit(jobs(40))
    for result in await later.results(30):
        audit(result, seed=1)
    status = await client.status()
    assert status.queued == before.queued and "only jobs that a reader waits for" in status.obstacle


async def test_jobs_that_cannot_run_yet_do_not_hide_those_that_can(client, fleet):
    await fleet.start(slots=2)
    await fill_the_budget(client)
    batch = await client.submit([*jobs(200, "blocked", min_version=9), *jobs(3)])
    results = aiter(batch)
    assert {(await asyncio.wait_for(anext(results), 30)).id for _ in range(3)} == {"job0", "job1", "job2"}
    await results.aclose()


async def test_polling_asks_for_a_job_too(client, fleet):
    await fleet.start(slots=2)
    await fill_the_budget(client)
    await client.submit(jobs(1))

    async def poll():
        try:
            return await client.result("job0", timeout=0)
        except WaitTimeout:
            return None

    assert (await until(poll)).status == "done"


async def test_a_backlog_that_is_full_and_stuck_does_not_shut_a_reader_out(client, fleet):
    await fleet.start(slots=2)
    await client.configure(max_queued=(await fill_the_budget(client)).queued)
    assert len(await client.generate([[1]] * 100, LONG, timeout=30)) == 100
    assert [item async for item in client.stream(Job(prompt=[1]), timeout=30)][-1].status == "done"
    async with gateway(fleet) as api:
        # The simulated engine has no routes, so this answer can only be a worker's.
        with pytest.raises(openai.NotFoundError):
            await api.completions.create(model="simulated", prompt="hi")


async def test_a_wait_for_a_later_version_is_not_blamed_on_the_budget_alone(client, fleet):
    await fleet.start(slots=2)
    await fill_the_budget(client)
    with pytest.raises(WaitTimeout, match=r"a version above 0; also, unread results"):
        await client.generate([[1]], min_version=5, timeout=0.5)


async def test_a_consumer_can_gather_a_step_larger_than_the_budget_before_it_acknowledges(client, fleet):
    await fleet.start(slots=2)
    await client.submit(jobs(200))
    results = client.consume("trainer", timeout=30)
    step = [(await anext(results)).id for _ in range(30)]
    # While it trains it asks for nothing, so the queue stops.
    assert (await until_status(client, lambda status: not status.running)).queued > 100
    assert await client.ack("trainer", step) == 30


async def test_a_restored_stream_goes_on_past_the_unread_results_of_later_steps(client, fleet):
    await fleet.start(slots=2)
    options = {"batch_size": 4, "max_staleness": 3, "timeout": 30}
    crashed = RolloutStream(client, jobs(60), **options)
    seen = [result.meta for _ in range(2) for result in await anext(crashed)]
    state = crashed.state_dict()
    await crashed.ack(state)
    for _ in range(4):
        await anext(crashed)
    await until_status(client, lambda status: status.unread_bytes > BUDGET and not status.running)
    await client._queue.jobs.sweep(starved=True)

    restored = RolloutStream(client, jobs(60), **options)
    restored.load_state_dict(state)
    seen += [result.meta async for batch in restored for result in batch]
    assert sorted(seen) == list(range(60))


async def test_the_finished_surplus_of_a_stream_counts_as_read_without_ack(client, fleet):
    await fleet.start()
    stream = RolloutStream(client, jobs(160), batch_size=2, max_staleness=0, oversample=14, timeout=30)
    async for _ in stream:
        assert (await client.status()).unread_bytes == 0
    assert stream.dropped == {"surplus": 140}


async def test_a_stream_does_not_purge_what_a_consumer_group_has_yet_to_see(client, fleet):
    await fleet.start()
    with pytest.raises(WaitTimeout):
        await anext(client.consume("logger", timeout=0.01))
    stream = RolloutStream(client, jobs(2), batch_size=2, max_staleness=0, timeout=30)
    ids = {result.id for result in await anext(stream)}
    assert await stream.ack(stream.state_dict()) == 0
    logged = client.consume("logger", timeout=30)
    assert {(await anext(logged)).id for _ in ids} == ids


async def test_a_result_whose_reply_was_lost_does_not_count_as_read(client, fleet, server, queue):
    await fleet.start()
    await client.submit(jobs(10))
    await until_status(client, lambda status: status.unread_bytes > BUDGET and not status.running)
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as distant:
        proxy.lose_reply_to(b"MGET", b"job0")
        waiting = asyncio.create_task(distant.attach(job.id for job in jobs(10)).results(60))
        await until(lambda: proxy.lost_replies)
        proxy.is_down = True
        await client._queue.jobs.sweep(starved=True)
        proxy.is_down = False
        assert {result.status for result in await waiting} == {"done"}


async def test_a_timeout_of_zero_gets_a_large_result_over_a_slow_link(client, fleet, server, queue):
    await fleet.start(sim_experts="48x8x128")
    await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=20_000, seed=1), n=2))
    await until_status(client, lambda status: status.done)
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as distant:
        proxy.bytes_per_second = 20e6

        async def poll():
            try:
                return await distant.result("a", timeout=0)
            except WaitTimeout:
                assert (await client.status()).unread_bytes > 15e6

        result = await until(poll)
    audit(result, seed=1, experts=128)
    assert not result.rollouts[1].experts.flags.writeable and not result.rollouts[0].token_ids.flags.writeable


async def test_what_an_idle_group_holds_counts_and_shows(client, fleet, server, queue):
    await fleet.start(slots=2)
    with pytest.raises(WaitTimeout):
        await anext(client.consume("idle", timeout=0.01))
    waiting = asyncio.create_task(client.generate([[1]] * 100, LONG, timeout=60))
    status = await until_status(client, lambda status: "drop_group" in (status.obstacle or "") and not status.running)
    assert "idle" in status.obstacle and status.stored_bytes < 5 * BUDGET
    await client.drop_group("idle")
    assert len(await waiting) == 100
    assert (await client.status()).unread_bytes == 0


async def test_a_group_that_keeps_up_does_not_give_away_what_generate_has_yet_to_fetch(client, fleet, server, queue):
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as distant:
        waiting = asyncio.create_task(distant.generate([[1]], LONG, timeout=60))
        await until_status(client, lambda status: status.queued)
        proxy.is_down = True
        proxy.cut()
        await fleet.start()
        await client.ack("logger", (await anext(client.consume("logger", timeout=30))).id)
        await client._queue.jobs.sweep(starved=True)
        proxy.is_down = False
        assert (await waiting)[0].status == "done"
    assert (await client.status()).tokens == 1000


async def test_cancelled_jobs_count_by_their_prompts_and_make_room(client, fleet, server, queue):
    batch = await client.submit([Job(prompt=range(2000), meta=index) for index in range(40)])
    assert (await client.status()).backlog_bytes > 40 * 8000
    await client.cancel(batch.ids)
    status = await client.status()
    assert (status.backlog_bytes, status.unread_bytes) == (0, 0) and status.stored_bytes > 40 * 8000
    age(server, queue, "read")
    await fleet.start()
    await until_status(client, lambda status: status.stored_bytes <= BUDGET)
    assert sum(key.startswith("spec") for key in server.keys(queue)) <= 3
    assert [(result.status, result.meta) for result in await batch.results(30)] == [("cancelled", i) for i in range(40)]


async def test_a_failed_job_can_be_retried_after_later_results_have_filled_the_budget(client, fleet, server, queue):
    await fleet.start()
    await (await client.submit(Job(id="bad", prompt=[10**9], meta="mine"))).results(30)
    await client.generate([[1]] * 10, LONG, timeout=30)
    age(server, queue, "read")
    await until_status(client, lambda status: status.stored_bytes <= BUDGET)
    (again,) = await (await client.retry("bad")).results(30)
    assert (again.run, again.meta) == (2, "mine")


async def test_waiting_jobs_and_checkpoints_are_bounded_by_their_bytes(client, fleet):
    await client.configure(backlog_budget=100_000)
    with pytest.raises(QueueFull, match="backlog_budget") as caught:
        await client.submit([Job(prompt=range(10_000), tag="t") for _ in range(10)], timeout=0)
    assert len(caught.value.ids) == 7 and "backlog_budget" in (await client.status()).why_full
    await client.cancel(tag="t")

    await fleet.start(sim_step_ms=1, sim_experts="48x8x128")
    await client.submit(Job(id="a", prompt=range(1000), sampling=Sampling(max_tokens=100_000)))
    await fleet.until_running(1)
    await until(lambda: fleet.services[0].host.runner.tokens())
    await client.pause("handback")
    assert (await client.status()).backlog_bytes > 384_000
    await client.cancel("a")
    assert (await client.status()).backlog_bytes == 0


async def test_long_settings_count_and_their_job_is_still_known_without_its_result(client, fleet, server, queue):
    await fleet.start()
    sampling = Sampling(max_tokens=4000, allowed_token_ids=list(range(1000)))
    await (await client.submit(jobs(1, sampling=sampling))).results(30)
    age(server, queue, "read")
    status = await until_status(client, lambda status: status.stored_bytes <= BUDGET)
    assert status.stored_bytes > 3800 and (await client.submit(jobs(1, sampling=sampling))).already_there == ["job0"]


async def test_a_timeout_of_zero_finds_what_has_ended_in_a_large_batch(client, fleet):
    await fleet.start()
    batch = await client.submit([*jobs(10_000, "blocked", min_version=9), *jobs(2)])
    await until_status(client, lambda status: status.done == 2)
    with pytest.raises(WaitTimeout) as caught:
        await batch.results(0)
    assert len(caught.value.results) == 2


async def test_only_so_many_consumed_jobs_are_remembered(client, fleet, server, queue):
    await client.configure(max_retained=20, result_budget=10**9)
    await fleet.start()
    await client.submit(jobs(5, "unread"))
    await client.generate([[1]] * 200, Sampling(max_tokens=1), timeout=30)
    age(server, queue, "read")
    await until_status(client, lambda status: status.done == 25)
    assert server.admin.xlen(f"rollq:{{{queue}}}:ended") == 25 and len(server.keys(queue)) < 70
    assert len(await client.attach(job.id for job in jobs(5, "unread")).results(30)) == 5


async def test_the_jobs_of_a_live_batch_stay_cancelled_when_they_are_purged(client, fleet):
    batch = await client.submit(jobs(3))
    await client.cancel(batch.ids[:2])
    await client.purge()
    await fleet.start()
    results = await batch.results(30)
    assert [(result.status, result.meta) for result in results] == [("cancelled", 0), ("cancelled", 1), ("done", 2)]
    assert (await client.status()).tokens == 1000
    assert (await (await client.submit(jobs(1))).results(30))[0].status == "done"
