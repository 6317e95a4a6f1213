"""Priorities, tags and sessions."""

from rollq import Job, Sampling
from tests.support.waiting import until, until_status

SHORT = Sampling(max_tokens=4)
ENDLESS = Sampling(max_tokens=100_000)


async def test_lower_priorities_run_first_and_equals_in_order(client, fleet):
    priorities = [5, -2, 0, 5, -2, 0, 2**31 - 1, -(2**31) + 1]
    jobs = [Job(id=str(at), prompt=[1], sampling=SHORT, priority=p, tag="ab"[p % 2]) for at, p in enumerate(priorities)]
    await client.submit(jobs)
    await fleet.start(slots=1)
    results = client.consume("g", timeout=30)
    assert [(await anext(results)).id for _ in jobs] == list("71425036")


async def test_tags_get_equal_shares_and_are_counted_and_cancelled_together(client, fleet):
    await client.submit([Job(prompt=[1], sampling=ENDLESS, tag="flood") for _ in range(500)])
    await client.submit([Job(prompt=[1], sampling=ENDLESS, tag="groups", n=3) for _ in range(10)])
    await fleet.start(slots=6, sim_step_ms=1)
    status = await until_status(client, lambda status: status.running)
    assert {tag: (count.queued, count.running) for tag, count in status.tags.items()} == {
        "flood": (497, 3),
        "groups": (9, 1),
    }
    assert len(await client.cancel(tag="flood")) == 500
    status = await until_status(client, lambda status: status.running == 2)
    assert (list(status.tags), status.cancelled) == (["groups"], 500)


async def test_adapters_without_tags_get_equal_shares(client, fleet, checkpoint):
    await fleet.start(slots=6, sim_step_ms=1)
    for name in ("first", "second"):
        await client.load_adapter(name, 1, checkpoint)
    await client.pause()
    for name in ("first", "second"):
        await client.submit([Job(prompt=[1], sampling=ENDLESS, adapter=name) for _ in range(200)])
    await client.resume()
    await fleet.until_running(6)
    running = [job.adapter for job in await client.jobs(state="running")]
    assert running.count("first") == running.count("second") >= 3


async def test_more_tags_than_a_claim_looks_at_are_all_served(client, fleet):
    batch = await client.submit(
        [Job(prompt=[1], sampling=SHORT, tag=f"t{at % 300}", priority=at % 2) for at in range(900)]
    )
    await fleet.start()
    assert {result.status for result in await batch.results(30)} == {"done"}


async def test_a_session_stays_with_its_worker_until_that_one_is_busy_or_gone(client, fleet, server, queue):
    workers = {worker.id: worker for worker in [await fleet.start(slots=1, sim_step_ms=1) for _ in range(4)]}

    async def turn(idle, sampling=SHORT):
        await until(lambda: server.admin.zcard(f"rollq:{{{queue}}}:idle") == idle)
        return await client.submit(Job(prompt=[1], sampling=sampling, session="s"))

    async def worker_of(batch):
        return (await batch.results(30))[0].worker

    first = await worker_of(await turn(4))
    # Without affinity, ties go to the first name.
    home = max(workers.keys() - {first})
    server.admin.set(f"rollq:{{{queue}}}:session:s", home)
    assert {await worker_of(await turn(4)) for _ in range(10)} == {home}
    await turn(4, ENDLESS)
    second = await worker_of(await turn(3))
    assert second != home and await worker_of(await turn(3)) == second
    await fleet.stop(workers[second])
    assert await worker_of(await turn(2)) not in (home, second)
