"""Consumer groups, retention and the limits on memory."""

import asyncio

import pytest

from rollq import Client, Job, QueueFull, Sampling, UnknownJob, WaitTimeout
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.episodes import Ending, EpisodeSettings
from tests.support.agents import converse
from tests.support.audit import audit
from tests.support.servers import Proxy
from tests.support.waiting import until, until_job, until_status

SHORT = Sampling(max_tokens=8, seed=1)
LASTING_KEYS = {"history", "control", "counts", "settings", "ended", "groups"}


def jobs(count, sampling=SHORT, **fields):
    return [Job(id=f"job{index}", prompt=[index], sampling=sampling, **fields) for index in range(count)]


async def take(results, count):
    return [(await anext(results)).id for _ in range(count)]


async def test_an_id_that_comes_twice_in_one_script_call_is_accepted_once(client, fleet):
    first, other = (encode_job(Job(id="a", prompt=[token], sampling=SHORT)) for token in (1, 2))
    assert await client._queue.jobs.submit([first, first, other]) == ["new", "known", "conflict"]
    assert (await client.status()).queued == 1
    await fleet.start()
    assert (await client.result("a", timeout=30)).prompt_ids.tolist() == [1]


async def test_a_trainer_that_crashes_gets_every_unacknowledged_result_again(client, fleet, server, queue):
    await fleet.start()
    await client.submit([*jobs(300), Job(id="bad", prompt=[10**9])])
    async with Client(server.url, queue) as crashing:
        seen = await take(crashing.consume("trainer", timeout=30), 200)
        assert await crashing.ack("trainer", seen[:150]) == 150
    again = client.consume("trainer", timeout=30)
    rest = await take(again, 151)
    assert rest[:50] == seen[150:] and len({*seen, *rest}) == 301
    assert await client.ack("trainer", rest) == 151
    assert (await client.status()).unread_bytes == 0
    with pytest.raises(WaitTimeout):
        await anext(client.consume("trainer", timeout=0.05))
    assert len(set(await take(client.consume("logger", timeout=30), 301))) == 301


async def test_a_group_holds_results_past_their_retention(client, fleet):
    await fleet.start(lease=0.5)
    await client.submit(jobs(2))
    first, second = await take(client.consume("trainer", timeout=30), 2)
    await client.ack("trainer", [first])
    await client.configure(retention=0.05)
    await until_status(client, lambda status: status.done == 1)
    assert (await anext(client.consume("trainer"))).id == second
    await client.result(second)
    await client.drop_group("trainer")
    await until_status(client, lambda status: status.done == 0)


async def outlast_the_retention(client):
    """A job that ends and is read now is forgotten only after every older one has been looked at."""
    (result,) = await client.generate([[0]], SHORT, timeout=30)

    async def is_forgotten():
        return not await client.jobs([result.id])

    await until(is_forgotten)


async def test_unread_results_and_their_files_outlast_the_retention(client, fleet, tmp_path):
    await fleet.start(lease=0.5, store=str(tmp_path / "store"), store_above=0)
    await client.configure(retention=0.05)
    batch = await client.submit(
        [*jobs(100), Job(id="bad", prompt=[10**9]), Job(id="late", prompt=[1], min_version=9, deadline=0.01)]
    )
    await until_status(client, lambda status: not status.queued + status.running)
    await outlast_the_retention(client)
    assert (await client.status()).unread_bytes > 0
    results = await client.attach(batch.ids[1:]).results(30)
    assert [result.status for result in results] == ["done"] * 99 + ["failed", "expired"]

    await until_status(client, lambda status: (status.done, status.failed, status.expired) == (1, 0, 0))
    assert await client.purge() == 1
    await until(lambda: not any(path.is_file() for path in (tmp_path / "store").rglob("*")))
    assert (await client.status()).stored_bytes == 0


async def test_results_stay_unread_when_their_only_group_is_dropped(client, fleet):
    await fleet.start(lease=0.5)
    await client.submit(jobs(2))
    await take(client.consume("trainer", timeout=30), 2)
    await client.configure(retention=0.05)
    await client.drop_group("trainer")
    await outlast_the_retention(client)
    assert len(await client.attach(["job0", "job1"]).results(30)) == 2


@pytest.mark.parametrize("has_ended", [False, True])
async def test_an_episode_that_nobody_has_received_outlasts_the_retention(client, fleet, server, queue, has_ended):
    await fleet.start(lease=0.5)
    await client.configure(retention=0.5)
    episode = await client.episode(sampling=SHORT)
    await converse(episode.chat, "task")
    if has_ended:
        await client._queue.episodes.end(episode.id, Ending(1.0))
    await outlast_the_retention(client)
    assert (await client.status()).unread_bytes > 0
    again = await client.episode(episode.id)
    assert (len(again.turns), again.status) == (3, "done" if has_ended else "open")
    await again.finish(1.0)
    await until(lambda: not any(key.startswith(("job:", "episode:", "turns:")) for key in server.keys(queue)))
    assert (await client.status()).unread_bytes == 0


async def test_an_episode_that_a_dead_stream_left_open_goes_after_the_retention(client, fleet, server, queue):
    await fleet.start(lease=0.5)
    episode = await client.episode(sampling=SHORT)
    await converse(episode.chat, "task")
    await client.configure(retention=0.2)
    await client._queue.episodes.open(episode.id, EpisodeSettings(), again=True)
    await until(lambda: not any(key.startswith(("job:", "episode:", "turns:")) for key in server.keys(queue)))


async def test_no_key_is_left_after_the_retention(client, fleet, server, queue, checkpoint):
    worker = await fleet.start(sim_step_ms=1, sim_experts="48x8x128", checkpoint_interval=0.02, lease=0.5)
    long = Sampling(max_tokens=100_000)
    batch = await client.submit(
        [
            *jobs(3, tag="t", deadline=1000),
            Job(id="failed", prompt=[10**9]),
            Job(id="blocked", prompt=[1], min_version=9, deadline=0.1),
            Job(id="handed over", prompt=range(20_000), sampling=long, tag="t"),
        ]
    )
    await until_job(client, "handed over", lambda job: job.tokens > 0)
    await client.pause("handback")
    assert any(key.startswith("blob") for key in server.keys(queue))
    await client.cancel(tag="t")
    await client.load_adapter("a", 1, checkpoint)
    await client.unload_adapter("a")
    await client.health()
    await batch.results(30)
    await client.configure(retention=0.05)
    await until(lambda: not any(key.startswith("job") for key in server.keys(queue)))
    await fleet.stop(worker)
    assert server.keys(queue) <= LASTING_KEYS
    assert server.admin.xlen(f"rollq:{{{queue}}}:ended") == 0
    assert set(server.admin.hkeys(f"rollq:{{{queue}}}:counts")) - {"tokens_indexed"} == {
        "accepted",
        "indexed",
        "tokens",
    }


async def test_submit_waits_for_room_and_then_says_what_it_could_not_place(client, fleet):
    await client.configure(max_queued=10)
    with pytest.raises(QueueFull, match=r"5 jobs found no room.*no live worker") as caught:
        await client.submit(jobs(15), timeout=0.05)
    assert caught.value.ids == [f"job{index}" for index in range(10, 15)]
    waiting = asyncio.create_task(client.submit(jobs(200)))
    await fleet.start()
    assert len(await (await waiting).results(30)) == 200


async def test_unread_results_stop_claims_and_a_batch_over_the_budget_still_completes(client, fleet):
    await client.configure(result_budget=20_000, max_queued=100)
    await fleet.start(slots=2)
    sampling = Sampling(max_tokens=1000)
    batch = await client.submit(jobs(100, sampling))
    status = await until_status(
        client, lambda status: "over the budget" in (status.obstacle or "") and not status.running
    )
    assert status.queued > 80
    assert len(await batch.results(30)) == 100
    assert len(await client.generate([[1]] * 300, sampling, timeout=30)) == 300


async def test_read_results_are_dropped_to_stay_within_the_budget(client, fleet, server, queue):
    await client.configure(result_budget=20_000)
    await fleet.start(slots=1, lease=0.5)
    await (await client.submit(jobs(10, Sampling(max_tokens=1000)))).results(30)
    server.admin.zadd(f"rollq:{{{queue}}}:read", {f"job{index}": index for index in range(10)})
    await until(lambda: sum(key.startswith("result") for key in server.keys(queue)) == 2)
    assert (await client.result("job9")).status == "done"
    with pytest.raises(UnknownJob, match="read before, and dropped"):
        await client.result("job0")


async def test_purging_forgets_only_ended_jobs(client, fleet):
    await fleet.start()
    await client.submit([*jobs(300), Job(id="waiting", prompt=[1], min_version=1)])
    await until_status(client, lambda status: status.done == 300)
    assert await client.purge(["job0", "waiting", "unknown"]) == 1
    assert await client.purge() == 299
    status = await client.status()
    assert (status.done, status.queued, status.unread_bytes) == (0, 1, 0)


async def test_large_results_and_handovers_go_to_a_store_unseen(client, fleet, server, queue, tmp_path):
    options = {"store": str(tmp_path / "store"), "store_above": 100_000, "sim_experts": "48x8x128", "lease": 0.5}
    first = await fleet.start(**options, sim_step_ms=1, checkpoint_interval=0.02)

    def files():
        return [path for path in (tmp_path / "store").rglob("*") if path.is_file()]

    await client.submit(Job(id="a", prompt=range(1000), sampling=Sampling(max_tokens=20_000, seed=1)))
    await until_job(client, "a", lambda job: job.tokens > 0)
    await fleet.stop(first)
    (handover,) = files()
    await fleet.start(**options)
    result = await client.result("a", timeout=30)
    assert result.rollouts[0].continued == 1
    audit(result, seed=1, experts=128)
    assert server.admin.strlen(f"rollq:{{{queue}}}:result:a") < 1000
    await until(lambda: not handover.exists())

    # A worker deletes nothing outside its store, whatever Redis says.
    bystander = tmp_path / "bystander"
    bystander.touch()
    server.admin.sadd(f"rollq:{{{queue}}}:trash", f"file://{bystander}", f"file://{files()[0].parent}/../../bystander")
    await client.purge()
    await until(lambda: not files())
    assert bystander.exists()


async def test_a_damaged_result_does_not_block_those_behind_it(client, fleet, server, queue):
    await fleet.start()
    batch = await client.submit(jobs(2))
    await until_status(client, lambda status: status.done == 2)
    server.admin.set(f"rollq:{{{queue}}}:result:job0", b"\x93\x01")
    damaged, whole = await batch.results(30)
    assert (damaged.status, damaged.error.code, whole.status) == ("failed", "corrupt_result", "done")


async def test_dropping_an_abandoned_group_frees_what_the_others_have_acknowledged(client, fleet):
    await fleet.start()
    await client.submit(jobs(300))
    await anext(client.consume("abandoned", timeout=30))
    ids = await take(client.consume("trainer", timeout=30), 300)
    await client.ack("trainer", ids[1:])
    before = await client.status()
    await client.drop_group("abandoned")
    after = await client.status()
    assert (before.groups, after.groups) == (["abandoned", "trainer"], ["trainer"])
    assert 0 < after.unread_bytes < before.unread_bytes / 200


async def test_leaving_a_batch_early_keeps_the_results_that_were_fetched_with_it(client, fleet):
    await fleet.start()
    batch = await client.submit(jobs(20))
    await until_status(client, lambda status: status.done == 20)
    first = await anext(aiter(batch))
    await client.purge(set(batch.ids) - {first.id})
    assert len(await batch.results(30)) == 20


async def test_generate_does_not_hammer_a_full_queue(server, queue):
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as client:
        await client.configure(max_queued=1)
        with pytest.raises(WaitTimeout, match="1 not yet accepted"):
            await client.generate([[1], [2]], timeout=0.5)
        assert proxy.requests < 40
