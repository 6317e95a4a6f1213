"""The main job, on a real Redis and the simulated engine."""

import asyncio
import logging
import subprocess

import numpy as np
import pytest

from rollq import Client, InvalidJob, Job, JobConflict, Sampling, SyncClient, UnknownJob, WaitTimeout
from tests.support.audit import audit
from tests.support.waiting import until, until_job, until_status

SHORT = Sampling(max_tokens=8, seed=1)
ENDLESS = Sampling(max_tokens=100_000, seed=1)


async def test_groups_come_back_in_prompt_order(client, fleet):
    await fleet.start(sim_experts="4x2x8", slots=8)
    prompts = [[index, index + 1] for index in range(300)]
    results = await client.generate(prompts, SHORT, n=3, timeout=30)
    assert [result.prompt_ids.tolist() for result in results] == prompts
    for result in results:
        assert (result.status, result.model, result.attempts, result.run) == ("done", "simulated:4x2x8", 1, 1)
        assert len({rollout.token_ids.tobytes() for rollout in result.rollouts}) == 3
        audit(result, seed=1, experts=8)


async def test_text_is_filled_only_when_wanted(client, fleet):
    await fleet.start()
    text, chat, tokens = await client.generate(
        ["héllo", [{"role": "user", "content": "hi"}], np.array([5, 6])], SHORT, timeout=30
    )
    (asked,) = await client.generate([[5, 6]], Sampling(max_tokens=8, seed=1, detokenize=True), timeout=30)
    assert bytes(text.prompt_ids.tolist()) == "héllo".encode()
    assert b"user: hi" in bytes(chat.prompt_ids.tolist())
    assert tokens.rollouts[0].text is None
    for result in (text, chat, asked):
        assert result.rollouts[0].text.encode() == bytes(result.rollouts[0].token_ids.tolist())


async def test_a_result_is_found_by_id_from_another_client(client, fleet, server, queue):
    await fleet.start()
    meta = {"answer": 42, "nested": [1.5, None, b"\x00"], 7: "seven"}
    batch = await client.submit([Job(id=id, prompt=[1], sampling=SHORT, meta=meta) for id in ("a b:{c}*", "é")])
    async with Client(server.url, queue) as other:
        assert (await other.result("a b:{c}*", timeout=30)).meta == meta
        assert await other.attach(batch.ids).results(30) == await batch.results(30)
        with pytest.raises(UnknownJob, match="no job nobody"):
            await other.result("nobody")


async def test_iterating_a_batch_yields_results_as_they_finish(client, fleet):
    await fleet.start(sim_step_ms=1)
    batch = await client.submit(
        [Job(id="long", prompt=[1], sampling=ENDLESS), Job(id="short", prompt=[1], sampling=SHORT)]
    )
    seen = []
    async for result in batch:
        seen.append((result.id, result.status))
        await client.cancel("long")
    assert seen == [("short", "done"), ("long", "cancelled")]


async def test_redis_cli_shows_a_jobs_state_in_plain_text(client, fleet, server, queue):
    def fields():
        command = ["redis-cli", "-p", str(server.port), "HGETALL", f"rollq:{{{queue}}}:job:a"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        assert all(line.replace("\t", "").isprintable() for line in lines)
        return dict(zip(lines[::2], lines[1::2], strict=True))

    await client.submit(Job(id="a", prompt=[1], sampling=SHORT, n=2))
    assert fields()["state"] == "queued"
    worker = await fleet.start()
    await client.result("a", timeout=30)
    shown = fields()
    expected = {"state": "done", "worker": worker.id, "attempts": "1", "version": "0", "tokens": "16"}
    assert expected.items() <= shown.items()
    assert float(shown["submitted_at"]) <= float(shown["started_at"]) <= float(shown["finished_at"])


async def test_two_workers_with_two_slots_run_four_jobs_at_once(client, fleet):
    workers = [await fleet.start(slots=2, sim_step_ms=5) for _ in range(2)]
    await client.submit([Job(prompt=[index], sampling=ENDLESS) for index in range(5)])
    status = await until_status(client, lambda status: sum(w.running for w in status.workers) == 4)
    assert (status.running, status.queued) == (4, 1)
    running = await client.jobs(state="running")
    assert sorted(job.worker for job in running) == sorted([worker.id for worker in workers] * 2)
    assert {job.attempts for job in running} == {1}


async def test_a_small_batch_is_spread_over_idle_workers(client, fleet, server, queue):
    for _ in range(4):
        await fleet.start(slots=64, sim_step_ms=5)
    await until(lambda: server.admin.zcard(f"rollq:{{{queue}}}:idle") == 4)
    await client.submit([Job(prompt=[index], sampling=ENDLESS) for index in range(20)])
    status = await until_status(client, lambda status: sum(w.running for w in status.workers) == 20)
    assert [worker.running for worker in status.workers] == [5, 5, 5, 5]


async def test_a_group_larger_than_the_slots_finishes(client, fleet):
    await fleet.start(slots=2)
    (result,) = await client.generate([[1]], SHORT, n=100, timeout=30)
    assert len(result.rollouts) == 100
    audit(result, seed=1)


async def test_resubmitting_an_id_is_visible_in_every_state(client, fleet):
    job, other = Job(id="a", prompt=[1], sampling=Sampling(max_tokens=200)), Job(id="a", prompt=[2])

    async def resubmit():
        same = Job(id="a", prompt=np.array([1]), sampling=Sampling(max_tokens=200, temperature=1))
        assert (await client.submit(same)).already_there == ["a"]
        with pytest.raises(JobConflict, match="other content under the id a") as caught:
            await client.submit([other])
        assert caught.value.ids == ["a"]

    assert (await client.submit(job)).already_there == []
    await resubmit()
    await fleet.start(sim_step_ms=2)
    await until_job(client, "a", lambda job: job.state != "queued")
    await resubmit()
    first = await client.result("a", timeout=30)
    await resubmit()
    assert await client.result("a") == first
    await client.configure(retention=0.01)
    await until_status(client, lambda status: status.done == 0)
    await client.configure(retention=60)
    batch = await client.submit(other)
    assert batch.already_there == []
    assert (await batch.results(30))[0].prompt_ids.tolist() == [2]


async def test_a_timeout_names_the_unfinished_and_keeps_the_rest(client, fleet):
    await fleet.start(sim_step_ms=1)
    batch = await client.submit(
        [Job(id="quick", prompt=[1], sampling=SHORT), Job(id="slow", prompt=[1], sampling=ENDLESS)]
    )
    await client.result("quick", timeout=30)
    with pytest.raises(WaitTimeout, match=r"1 of 2 jobs had not ended.*slow") as caught:
        await batch.results(timeout=1)
    assert caught.value.unfinished == ["slow"]
    assert [result.id for result in caught.value.results] == ["quick"]
    await client.cancel(["slow"])
    assert [result.status for result in await batch.results(30)] == ["done", "cancelled"]


async def test_a_wait_says_when_nothing_can_move(client, fleet, caplog):
    waiting = asyncio.create_task(client.generate([[1]], SHORT))
    await until(lambda: "no live worker" in caplog.text)
    with pytest.raises(WaitTimeout, match="no live worker"):
        await client.wait_for_workers(timeout=0)
    await client.pause()
    await fleet.start()
    await until(lambda: "is paused" in caplog.text)
    with pytest.raises(WaitTimeout, match="is paused"):
        await client.generate([[1]], SHORT, timeout=0.1)
    await client.resume()
    assert (await waiting)[0].status == "done"
    assert {record.levelno for record in caplog.records if "waiting for 1 jobs" in record.message} == {logging.WARNING}


async def test_cancelling_frees_the_slot_and_returns_the_meta(client, fleet):
    await fleet.start(slots=1, sim_step_ms=1)
    jobs = [Job(id=id, prompt=[7], sampling=ENDLESS, meta=id) for id in ("running", "queued")]
    batch = await client.submit([*jobs, Job(id="next", prompt=[1], sampling=SHORT)])
    await fleet.until_running(1)
    assert await client.cancel(["queued", "running", "unknown"]) == ["queued", "running"]
    running, queued, following = await batch.results(30)
    assert (running.status, running.meta, running.prompt_ids.tolist()) == ("cancelled", "running", [7])
    assert (queued.status, queued.error.code, following.status) == ("cancelled", "cancelled", "done")
    assert await client.cancel(["next"]) == []


async def test_a_deadline_ends_a_job_wherever_it_is(client, fleet):
    (unserved,) = await client.generate([[1]], SHORT, deadline=0.05, timeout=30)
    assert (unserved.status, unserved.error.code) == ("expired", "deadline")
    await fleet.start(slots=1, sim_step_ms=1)
    batch = await client.submit([Job(prompt=[1], sampling=ENDLESS, deadline=1), Job(prompt=[1], sampling=SHORT)])
    assert [result.status for result in await batch.results(30)] == ["expired", "done"]


async def test_bad_jobs_fail_once_and_harm_no_other(client, fleet, server, queue):
    bad = {
        "vocabulary": Job(id="vocabulary", prompt=[10**9]),
        "context_length": Job(id="context_length", prompt=np.ones(200_000, np.int32)),
        "no_experts": Job(id="no_experts", prompt=[1], experts=True),
        "unknown_adapter": Job(id="unknown_adapter", prompt=[1], adapter="typo"),
    }
    damaged = [Job(id=f"damaged{index}", prompt=[1]) for index in range(3)]
    good = [Job(prompt=[index], sampling=SHORT) for index in range(4)]
    batch = await client.submit([*bad.values(), *damaged, *good])
    spec = f"rollq:{{{queue}}}:spec:damaged"
    server.admin.set(f"{spec}0", b"\x80\x04not msgpack")
    server.admin.delete(f"{spec}1", f"{spec}2")
    server.admin.rpush(f"{spec}2", "a list")
    await fleet.start()
    results = await batch.results(30)
    assert [result.error.code for result in results[:7]] == [*bad, *["corrupt_job"] * 3]
    assert {(result.status, result.attempts) for result in results[:7]} == {("failed", 1)}
    assert [result.status for result in results[7:]] == ["done"] * 4


async def test_a_submit_with_invalid_jobs_names_them_all_and_adds_nothing(client):
    jobs = [Job(prompt=[1]), Job(id="x", prompt=[1], sampling=Sampling(max_tokens=8.0)), Job(id="y", prompt=[])]
    with pytest.raises(InvalidJob, match=r"'x'.*max_tokens.*'y'.*empty"):
        await client.submit(jobs)
    with pytest.raises(InvalidJob, match="two different jobs"):
        await client.submit([Job(id="a", prompt=[1]), Job(id="a", prompt=[2])])
    for single in ("one prompt", [1, 2, 3], [{"role": "user", "content": "hi"}]):
        with pytest.raises(InvalidJob, match="list of prompts"):
            await client.generate(single)
    assert (await client.status()).queued == 0


async def test_large_routes_are_stored_near_their_raw_size(client, fleet, server, queue):
    await fleet.start(sim_experts="48x8x512")
    prompt = np.arange(29_000, dtype=np.int32)
    (result,) = await client.generate([prompt], Sampling(max_tokens=1001, seed=3), n=2, timeout=60)
    audit(result, seed=3, experts=512)
    experts = result.rollouts[0].experts
    assert (experts.shape, experts.dtype) == ((30_000, 48, 8), np.uint16)
    assert {0, 255, 256, 511} <= set(np.unique(experts))
    once = experts.nbytes + experts[29_000:].nbytes
    assert once < server.admin.strlen(f"rollq:{{{queue}}}:result:{result.id}") < once * 1.01
    assert not any(key.startswith("staged") for key in server.keys(queue))


async def test_the_blocking_client_has_every_method_and_works_inside_a_loop(fleet, server, queue, client):
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(SyncClient) if name[0] != "_"}
    await fleet.spawn(client)
    with SyncClient(server.url, queue) as blocking:
        assert len(blocking.wait_for_workers()) == 1
        (result,) = blocking.generate([[1]], SHORT, n=2, timeout=30)
        batch = blocking.submit([Job(prompt=[1], sampling=SHORT, n=2)])
        (again,) = list(batch)
        assert again.rollouts[1].token_ids.tolist() == result.rollouts[1].token_ids.tolist()
        assert next(blocking.consume("group")).id == result.id
