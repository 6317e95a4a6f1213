"""A pin keeps some workers and the files at one version while others are published."""

import asyncio
import functools
import itertools
import json
import signal
import sys
import time

import pytest

import rollq
from rollq import Client, ControlError, Job, JobConflict, RolloutStream, Sampling, SyncClient
from rollq_schemas.queue import readers
from tests.support.agents import converse, stream_of, through_sdk
from tests.support.audit import audit, own_folder, versions
from tests.support.engines import POISON, Choosy, Mortal
from tests.support.gateway import gateway, root
from tests.support.models import adapted, make_model
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge
from tests.support.waiting import until, until_job, until_status

SHORT, ENDLESS = Sampling(max_tokens=4, seed=1), Sampling(max_tokens=100_000, seed=1)


@pytest.fixture
def folder_of(tmp_path):
    return functools.partial(own_folder, tmp_path)


@pytest.fixture
def publish(client, folder_of):
    return lambda version, **options: client.update_weights(version, folder_of(version), timeout=30, **options)


async def start(fleet, count, *engine, **options):
    return [await fleet.start(*engine, **options) for _ in range(count)]


async def served(client, **fields):
    results = await client.generate([[index] for index in range(20)], SHORT, timeout=30, **fields)
    assert {result.error for result in results} == {None}
    return {version for result in results for version in versions(result.rollouts[0])}


async def worker_of(pinned, fleet):
    (report,) = (await pinned.status()).workers
    return next(service for service in fleet.services if service.id == report.id)


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["own", "remote gateway"])
async def test_200_episodes_see_one_version_while_20_others_are_published(client, fleet, publish, remote):
    await start(fleet, 3)
    await publish(1)
    turns, published = itertools.count(1), [asyncio.Event() for _ in range(20)]

    async def solve(episode, task):
        async def between(turn):
            # Each episode has a publication between two of its turns.
            await published[task % 20].wait()

        await converse(through_sdk(episode.base_url) if task % 2 else episode.chat, task, 2, between)
        return next(turns)

    async def evaluate(url):
        stream = stream_of(pinned, range(200), solve, group_size=1, batch_size=200, timeout=120, gateway=url)
        return [episode async for groups in stream for (episode,) in groups]

    async def train():
        await until_status(client, lambda status: status.done)
        for version in range(2, 22):
            await publish(version, mode="interrupt")
            assert await served(client) == {version}
            published[version - 2].set()

    async with client.pin() as pinned:
        if remote:
            async with gateway(fleet) as api:
                episodes, _ = await asyncio.gather(evaluate(root(api)), train())
        else:
            episodes, _ = await asyncio.gather(evaluate(None), train())
    assert len(episodes) == 200 and {(episode.error, len(episode.turns)) for episode in episodes} == {(None, 2)}
    assert {v for episode in episodes for turn in episode.turns for v in versions(turn.rollouts[0])} == {1}
    await until_status(client, lambda status: {(w.version, w.pin) for w in status.workers} == {(21, None)})


async def test_streams_scores_and_data_sets_stay_at_the_pin_through_a_rollback(client, fleet, publish, folder_of):
    await start(fleet, 2)
    await publish(5)
    async with client.pin() as pinned:
        jobs = (Job(prompt=[index], sampling=SHORT) for index in range(12))
        stream = RolloutStream(pinned, jobs, batch_size=4, max_staleness=0, reward=lambda group: [1.0], timeout=30)
        later = iter([6, 2, 9])
        async for groups in stream:
            await publish(version := next(later), rollback=True)
            for group in groups:
                assert versions(group.rollouts[0]) == [5]
                audit(group, 1, folder_of=folder_of)
            assert await served(client) == {version}
        assert not stream.dropped and stream.metrics()["rollq/reruns"] == 0 and version == 9
        assert len(await pinned.score(groups, timeout=30)) == 4
        jobs = [Job(prompt=[1], sampling=SHORT)]
        taught = RolloutStream(client, jobs, batch_size=1, max_staleness=0, score={"ref": pinned}, timeout=30)
        ((rollout,),) = (group.rollouts for group in await anext(taught))
        assert versions(rollout) == [9] and "ref" in rollout.scores
        scoring = [job for job in await client.jobs() if ":ref" in job.id]
        assert [job.version for job in scoring] == [5]
        output = fleet.folder / "out.jsonl"
        await asyncio.to_thread(rollq.run, ["a", "b"], output, SHORT, client=pinned)
        rows = [json.loads(line) for line in output.read_text().splitlines()]
        assert [span["version"] for row in rows for span in row["rollouts"][0]["versions"]] == [5, 5]


async def test_several_pins_leave_one_worker_and_keep_their_jobs_apart(client, fleet, publish):
    await start(fleet, 3)
    for workers in (3, 4):
        with pytest.raises(ControlError, match="would leave none for the rest"):
            await client.pin(workers).__aenter__()
    for workers in (0, True, 1.0):
        with pytest.raises(ValueError, match="at least 1"):
            await client.pin(workers).__aenter__()
    async with client.pin() as first:
        await publish(1, wait=False)
        async with client.pin() as second:
            assert len((await publish(2)).workers) == 1
            with pytest.raises(ControlError, match="would leave none"):
                await client.pin().__aenter__()
            assert await asyncio.gather(*map(served, (first, second, client))) == [{0}, {1}, {2}]
            assert [(await one.status()).version for one in (first, second, client)] == [0, 1, 2]
            await first.generate([[1]], SHORT, id="same", timeout=30)
            with pytest.raises(JobConflict):
                await second.generate([[1]], SHORT, id="same", timeout=30)
            (result,) = await second.generate([[1]], SHORT, min_version=2, timeout=30)
            assert "its pin stays at version 1" in result.error.message


async def test_a_pinned_client_cannot_steer_the_fleet(client, fleet, checkpoint):
    await start(fleet, 2)
    async with client.pin() as pinned:
        calls = (pinned.pause, pinned.sleep, pinned.pin().__aenter__, lambda: pinned.update_weights(1, checkpoint))
        for call in (*calls, lambda: pinned.publish_model(make_model("dense", 0), fleet.folder / "shelf")):
            with pytest.raises(ControlError, match="only runs jobs"):
                await call()
        assert await pinned.health() == {(await worker_of(pinned, fleet)).id: None}
    assert not (fleet.folder / "shelf").exists()


async def test_a_replacement_gets_the_deltas_and_the_adapter_from_the_kept_files(client, fleet, tmp_path):
    await start(fleet, 3, Reading)
    model, shelf = make_model("dense", 0), tmp_path / "shelf"
    publish = functools.partial(client.publish_model, folder=shelf, keep=1, timeout=30)
    for seed in range(3):
        await publish(nudge(model, seed), delta=True, dtype="bfloat16")
    for name in "ab":
        await publish(adapted(model, 0), adapter=name)
    expected = in_bfloat16(model)
    async with client.pin() as pinned:
        for seed in range(3):
            await publish(nudge(model, seed), dtype="bfloat16")
            await publish(adapted(model, seed + 1), adapter="a")
        await client.unload_adapter("b")
        await fleet.stop(await worker_of(pinned, fleet))
        for name in "ab":
            (result,) = await pinned.generate([[1]], SHORT, adapter=name, timeout=30)
            assert (versions(result.rollouts[0]), result.adapter_version) == ([3], 1)
        assert_same_bits((await worker_of(pinned, fleet)).host.engine.tensors, expected)
        assert (await client.generate([[1]], SHORT, adapter="a", timeout=30))[0].adapter_version == 4
    await until_status(client, lambda status: {worker.version for worker in status.workers} == {6})
    await publish(model, dtype="bfloat16")
    assert not list(shelf.glob("*.delta.safetensors"))


async def test_no_running_job_follows_its_worker_into_or_out_of_a_pin(client, fleet, publish, folder_of):
    await start(fleet, 3, sim_step_ms=1, checkpoint_interval=0.05)
    await publish(1, mode="interrupt")
    long = Sampling(max_tokens=2500, seed=1)
    async with client.pin() as pinned:
        await publish(2, mode="interrupt")
        theirs = await client.submit([Job(prompt=[index], sampling=long) for index in range(8)])
        mine = await pinned.submit(Job(id="mine", prompt=[1], sampling=long))
        await until_job(client, "mine", lambda job: job.tokens)
        await fleet.stop(await worker_of(pinned, fleet))
        for batch, version in (mine, 1), (theirs, 2):
            for result in await batch.results(60):
                assert (result.status, set(versions(result.rollouts[0]))) == ("done", {version})
                audit(result, 1, folder_of=folder_of)


async def test_a_pin_outlasts_a_restart_of_its_engine_and_a_deep_sleep(client, fleet, publish):
    await start(fleet, 2, Mortal, max_attempts=1)
    await publish(1)
    async with client.pin() as pinned:
        await publish(2)
        (result,) = await pinned.generate([[POISON]], ENDLESS, timeout=30)
        assert result.status == "failed" and await served(pinned) == {1}
        assert len((await client.sleep(2)).workers) == 2
        await publish(3, wake=True)
        assert (await served(pinned), await served(client)) == ({1}, {3})


@pytest.mark.parametrize("others", [1, 2], ids=["none to spare", "the files are gone"])
async def test_jobs_fail_with_the_reason_when_no_worker_can_take_over(client, fleet, publish, folder_of, others):
    await start(fleet, 1 + others, Choosy, sim_step_ms=1)
    await publish(1)
    async with client.pin() as pinned:
        await publish(2)
        (folder_of(1) / "refuse-all").touch()
        batch = await pinned.submit([Job(prompt=[index], sampling=ENDLESS) for index in range(200)])
        await fleet.stop(await worker_of(pinned, fleet))
        (error,) = {result.error for result in await batch.results(30)}
        assert error.code == "pin_ended" and "no other can be spared" in error.message
        assert others == 1 or "cannot load its weights" in error.message
        with pytest.raises(ControlError, match="no other can be spared"):
            await pinned.generate([[1]])
        assert await served(client) == {2}


@pytest.mark.slow
async def test_weights_without_files_stay_pinned_for_as_long_as_their_worker_lives(client, fleet, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    await start(fleet, 3, sim_step_ms=1)
    model = make_model("dense", 0)
    await client.send_weights(1, model, host="127.0.0.1")
    async with client.pin() as pinned:
        assert len((await client.send_weights(2, model, host="127.0.0.1")).workers) == 2
        assert (await served(pinned), await served(client)) == ({1}, {2})
        batch = await pinned.submit(Job(prompt=[1], sampling=ENDLESS))
        await fleet.stop(await worker_of(pinned, fleet))
        assert "sent without files" in (await batch.results(30))[0].error.message


async def test_the_training_gets_a_pinned_worker_once_it_has_lost_all_others_and_needs_one(client, fleet, publish):
    await start(fleet, 3)
    async with client.pin(2) as pinned:
        for version in (1, 2):
            (unpinned,) = (worker.id for worker in (await client.status()).workers if not worker.pin)
            await fleet.stop(next(service for service in fleet.services if service.id == unpinned))
            assert await served(pinned) == {0}
            await publish(version)
            assert await served(client) == {version}
        with pytest.raises(ControlError, match="lost all other workers"):
            await pinned.generate([[1]])


async def test_jobs_that_are_left_over_end_with_the_pin(client, fleet, server):
    await start(fleet, 2, sim_step_ms=1)
    async with client.pin() as pinned:
        batch = await pinned.submit([Job(prompt=[index], sampling=ENDLESS) for index in range(300)])
        await fleet.until_running(1)
    assert {result.error.code for result in await batch.results(0)} == {"pin_ended"}
    assert not (await client.retry(batch.ids)).ids
    with pytest.raises(ControlError, match="has left the block"):
        await pinned.generate([[1]])
    status = await until_status(client, lambda status: not any(worker.jobs for worker in status.workers))
    assert (status.queued, status.running, status.unread_bytes) == (0, 0, 0)
    keys = server.admin.keys(f"*{client.queue}*{pinned.queue.partition('#')[2]}*")
    assert keys and all(server.admin.pttl(key) != -1 for key in keys)


_OWNER = """
import sys, time
from rollq import Job, Sampling, SyncClient
from rollq_schemas.queue import readers
readers.LEASE_MS = 1000
with SyncClient(*sys.argv[1:]) as client, client.pin() as pinned:
    pinned.submit(Job(id="left", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    time.sleep(600)
"""


@pytest.mark.slow
async def test_a_pin_ends_with_a_killed_owner_and_not_with_a_blocked_one(client, fleet, publish, monkeypatch):
    monkeypatch.setattr(readers, "LEASE_MS", 2000)
    for _ in range(3):
        await fleet.spawn(client, sim_step_ms=1)
    async with client.pin() as pinned:
        owner = fleet.run([sys.executable, "-c", _OWNER, fleet.url, fleet.queue])
        await until_job(client, "left", lambda job: job.state == "running")
        await publish(1)
        owner.signal(signal.SIGKILL)
        # The blocking client holds up this event loop for longer than either lease.
        began = time.monotonic()
        with SyncClient(fleet.url, fleet.queue) as blocking:
            assert "its owner has died" in blocking.result("left", timeout=60).error.message
        time.sleep(max(0, began + 4 - time.monotonic()))
        assert await served(pinned) == {0}
        await until_status(client, lambda status: sorted(worker.version or 0 for worker in status.workers) == [0, 1, 1])


@pytest.mark.slow
async def test_a_frozen_worker_that_has_lost_its_pin_takes_no_job_at_that_version(client, fleet, publish):
    workers = [await fleet.spawn(client, lease=1.5) for _ in range(3)]
    async with client.pin() as pinned, Client(fleet.url, pinned.queue) as elsewhere:
        await publish(1)
        (report,) = (await pinned.status()).workers
        (frozen,) = (one for one in workers if one.id == report.id)
        frozen.signal(signal.SIGSTOP)
        assert await served(elsewhere) == {0}
        frozen.signal(signal.SIGCONT)
        await until(lambda: _has_rejoined(client, frozen.id))
        assert await served(pinned) == {0}


async def _has_rejoined(client, worker):
    assert await served(client) == {1}
    return any((one.id, one.version, one.pin) == (worker, 1, None) for one in (await client.status()).workers)


async def test_a_pinned_client_chooses_only_among_its_own_jobs(client, fleet):
    def job(id, sampling=ENDLESS):
        return Job(id=id, prompt=[1], sampling=sampling, tag="t", session="s")

    await start(fleet, 2, sim_step_ms=5)
    async with client.pin() as pinned:
        await (await client.submit(job("trained", SHORT))).results(30)
        await client.submit(job("training"))
        await pinned.submit(job("evaluating"))
        for choice in ({}, {"tag": "t"}, {"session": "s"}):
            assert [one.id for one in await pinned.jobs(**choice)] == ["evaluating"]
        assert (await pinned.cancel(tag="t"), await pinned.purge()) == (["evaluating"], 1)
    assert [one.id for one in await client.jobs()] == ["trained", "training"]
    with pytest.raises(ControlError, match="has ended"):
        await pinned.status()
