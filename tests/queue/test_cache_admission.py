"""Admission by the KV cache, and routing by prefix, on the simulated engine."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest

from benchmarks.agent_work import context_tokens, even_agents, hashed_to, run_agents, through_rollq
from rollq import Job, Sampling, Session
from rollq_schemas.codec.jobs import encode_job
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.jobs.admission import Admission
from rollq_worker.settings import Settings
from tests.support.waiting import until, until_status

SHORT, ENDLESS = Sampling(max_tokens=4), Sampling(max_tokens=3000)
_NAMES = itertools.count(1000)


def prompt(tokens):
    return np.full(tokens, next(_NAMES), np.int32)


@pytest.fixture
def patient(monkeypatch):
    """Prefill seems so dear that no pause of a busy test machine makes a worker give up a conversation's room."""
    monkeypatch.setattr(Admission, "_seconds_per_token", 0.002)


async def test_agents_that_would_evict_each_other_compute_little_more_than_they_must(client, fleet, patient):
    agents = even_agents(0, 30)
    options = {"sim_cache_tokens": context_tokens(agents) // 5, "sim_step_ms": 0.2}
    bare = SimEngine(Settings(engine="sim", **options))
    crowded = await run_agents(agents, hashed_to([bare], 0))
    await bare.close()
    worker = await fleet.start(**options)
    admitted = await run_agents(agents, through_rollq(client))
    assert crowded.prefill > 2.5 and admitted.prefill < 1.4
    cache = worker.status().cache
    assert cache.prefill_tokens / (cache.prefill_tokens - cache.recomputed_tokens) == pytest.approx(
        admitted.prefill, 0.02
    )


async def test_conversations_that_never_come_back_keep_no_job_out(client, fleet):
    worker = await fleet.start(sim_cache_tokens=4096, sim_prefill_ms=0.02)
    await asyncio.gather(*(Session(prompt(1000)).generate(client, SHORT, timeout=60) for _ in range(40)))
    await until(lambda: worker.status().cache.held == 0)


async def test_a_shared_prefix_is_counted_once(client, fleet):
    worker, shared = await fleet.start(sim_cache_tokens=16_384, sim_step_ms=50, slots=32), prompt(4096)
    await client.submit([Job(prompt=[*shared, at], sampling=ENDLESS) for at in range(32)])
    await fleet.until_running(32)
    assert worker.status().cache.held < 16_384


async def test_jobs_that_wait_for_a_full_cache_go_to_a_worker_with_room(client, fleet):
    first = await fleet.start(sim_cache_tokens=8192, sim_step_ms=50)
    await client.submit([Job(prompt=prompt(4100), sampling=ENDLESS) for _ in range(4)])
    await until(lambda: first.status().cache.waiting == 2)
    second = await fleet.start(sim_cache_tokens=8192, sim_step_ms=50)
    await until(lambda: second.status().running == 2)


async def test_a_full_worker_leaves_jobs_to_one_that_comes_later(client, fleet):
    first = await fleet.start(sim_cache_tokens=8192, sim_step_ms=50)
    await (await client.submit(Job(prompt=prompt(4100), sampling=SHORT))).results(30)
    await client.submit([Job(prompt=prompt(4100), sampling=ENDLESS) for _ in range(20)])
    status = await until_status(client, lambda status: status.workers[0].cache.waiting)
    assert status.queued >= 12 and first.status().running == 2
    second = await fleet.start(sim_cache_tokens=8192, sim_step_ms=50)
    await until(lambda: second.status().running == 2)


@pytest.mark.parametrize("fields", [{"priority": -1}, {"tag": "other"}])
async def test_an_urgent_job_and_another_tag_get_past_conversations_that_fill_the_cache(client, fleet, patient, fields):
    await fleet.start(sim_cache_tokens=8192, sim_step_ms=1)
    await (await client.submit(Job(prompt=prompt(1000), sampling=SHORT))).results(30)

    async def converse():
        session = Session(prompt(1000))
        while True:
            await session.generate(client, Sampling(max_tokens=2))

    talkers = [asyncio.create_task(converse()) for _ in range(40)]
    await until_status(client, lambda status: status.workers[0].cache.waiting and status.queued > 20)
    (result,) = await (await client.submit(Job(prompt=prompt(1000), sampling=SHORT, **fields))).results(60)
    # Had it waited its turn, the conversations that were ahead of it would have begun.
    assert result.status == "done" and (await client.status()).queued > 15
    for talker in talkers:
        talker.cancel()
    await asyncio.wait(talkers)


async def test_turns_wait_for_the_worker_that_has_their_cache(client, fleet, patient):
    workers = [await fleet.start(sim_cache_tokens=65_536, sim_step_ms=1, slots=2) for _ in range(2)]

    async def converse():
        session = Session(prompt(3000))
        return [(await session.generate(client, SHORT)).cached_tokens for _ in range(5)][1:]

    assert min(itertools.chain(*await asyncio.gather(*(converse() for _ in range(8))))) >= 2944
    assert sum(worker.status().cache.recomputed_tokens for worker in workers) == 0


async def test_a_turn_goes_elsewhere_once_waiting_costs_more_than_its_prefill(client, fleet):
    workers = [await fleet.start(sim_cache_tokens=65_536, sim_step_ms=20, slots=1) for _ in range(2)]
    session = Session(prompt(3000), session="s")
    await session.generate(client, SHORT)
    await client.submit(Job(prompt=[1], sampling=ENDLESS, session="s"))
    await until(lambda: any(worker.status().running for worker in workers))
    assert (await session.generate(client, SHORT, timeout=30)).cached_tokens == 0
    assert sum(worker.status().cache.recomputed_tokens for worker in workers) == 2944


@pytest.mark.parametrize("as_text", [False, True])
async def test_jobs_with_a_long_prefix_in_common_run_where_it_lies(client, fleet, patient, as_text):
    for _ in range(4):
        await fleet.start(sim_cache_tokens=131_072, sim_step_ms=1)
    prefixes = [letter * 5000 if as_text else prompt(2100).tolist() for letter in "abcdef"]
    ending = (lambda at: f"question {at}") if as_text else (lambda at: [at])
    jobs = [
        Job(prompt=one + ending(at), sampling=SHORT, meta=key) for at in range(2) for key, one in enumerate(prefixes)
    ]
    results = await (await client.submit(jobs)).results(30)
    assert len({(result.meta, result.worker) for result in results}) == len(prefixes)
    assert len({result.worker for result in results}) > 1


async def test_a_prefix_that_all_jobs_share_spreads_over_the_fleet(client, fleet, patient, server, queue):
    workers = [await fleet.start(sim_cache_tokens=131_072, sim_step_ms=50, slots=256) for _ in range(3)]
    # A worker leaves a share only to those that have asked for work.
    await until(lambda: server.admin.zcard(f"rollq:{{{queue}}}:idle") == 3)
    shared = prompt(2100).tolist()
    await client.submit([Job(prompt=[*shared, at], sampling=ENDLESS) for at in range(120)])
    await fleet.until_running(120)
    assert min(worker.status().running for worker in workers) >= 20


async def test_a_job_that_waits_for_a_prefix_can_be_cancelled_and_outlives_that_worker(
    client, fleet, server, queue, patient
):
    holder = await fleet.start(sim_cache_tokens=131_072, sim_step_ms=20, slots=1)
    other = await fleet.start(sim_cache_tokens=131_072, sim_step_ms=20, slots=1)
    shared = prompt(8000).tolist()
    for _ in range(2):
        await client.submit(Job(prompt=prompt(8000), sampling=Sampling(max_tokens=20)))
    await until_status(client, lambda status: status.done == 2)
    await client.submit(Job(id="first", prompt=shared, sampling=ENDLESS))
    await fleet.until_running(1)
    holder, other = (holder, other) if holder.status().running else (other, holder)
    batch = await client.submit([Job(id=id, prompt=shared, sampling=SHORT) for id in "ab"])
    await until(lambda: server.admin.hget(f"rollq:{{{queue}}}:job:b", "lane").endswith(f"~{holder.id}"))
    await client.cancel(["a"])
    await fleet.stop(holder)
    await client.cancel(["first"])
    assert Counter(result.status for result in await batch.results(30)) == {"cancelled": 1, "done": 1}


async def test_one_long_conversation_keeps_no_small_job_out(client, fleet):
    await fleet.start(sim_cache_tokens=65_536, sim_step_ms=50)
    await client.submit(Job(id="long", prompt=prompt(24_000), sampling=ENDLESS, session="s"))
    await fleet.until_running(1)
    assert len(await client.generate([[at] for at in range(20)], Sampling(max_tokens=1), timeout=60)) == 20
    assert [job.state for job in await client.jobs(["long"])] == ["running"]


async def test_no_job_is_sent_to_a_sleeping_worker(client, fleet, patient, server, queue):
    workers = [await fleet.start(sim_cache_tokens=131_072) for _ in range(2)]
    shared = prompt(8000)
    (first,) = await client.generate([shared], SHORT, timeout=30)
    await client.sleep(worker=first.worker)
    (second,) = await client.generate([shared], SHORT, timeout=30)
    assert {first.worker, second.worker} == {worker.id for worker in workers}
    assert "~" not in server.admin.hget(f"rollq:{{{queue}}}:job:{second.id}", "lane")


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]])
def test_what_follows_a_shared_text_does_not_change_its_keys(wrap):
    jobs = [encode_job(Job(prompt=wrap("It's é. " * 900 + ending))) for ending in ("Who?", 'Say "hi".')]
    first, second = (job.keys.prefixes for job in jobs)
    assert first[1:] == second[1:] != [] and first[0] != second[0]
