"""What becomes of the jobs of a reader that is interrupted, killed or cut off."""

import asyncio
import signal
import sys
import threading
import time

import pytest

from rollq import Client, RollqError, SyncClient, WaitTimeout
from rollq_schemas.queue import readers
from tests.support.budget import BUDGET, LONG, age
from tests.support.servers import Proxy
from tests.support.waiting import until_status

TRAINER = """
import asyncio, signal, sys
from rollq import Client, Job, RolloutStream, Sampling, SyncClient
from rollq_schemas.queue import readers

# Tests that a shell started in the background have SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
readers.LEASE_MS = 1000
url, queue, kind = sys.argv[1:]
prompts, sampling = [[index] for index in range(200)], Sampling(max_tokens=1000)

async def main():
    async with Client(url, queue) as client:
        if kind == "stream":
            jobs = (Job(prompt=prompt, sampling=sampling) for prompt in prompts)
            await anext(RolloutStream(client, jobs, batch_size=200, max_staleness=0))
        await client.generate(prompts, sampling)

SyncClient(url, queue).generate(prompts, sampling) if kind == "sync" else asyncio.run(main())
"""


@pytest.fixture(autouse=True)
async def small_budget(client):
    await client.configure(result_budget=BUDGET)


@pytest.mark.parametrize("kind", ["async", "sync"])
async def test_ctrl_c_in_generate_stops_its_jobs_at_once(client, fleet, server, queue, kind):
    await fleet.start(slots=2, sim_step_ms=0.1)
    trainer = fleet.run([sys.executable, "-c", TRAINER, server.url, queue, kind])
    await until_status(client, lambda status: status.done >= 2)
    trainer.signal(signal.SIGINT)
    await trainer.exit_status()
    status = await client.status()
    assert (status.queued, status.running, status.unread_bytes) == (0, 0, 0) and status.cancelled > 100


async def test_a_late_renewal_does_not_revive_a_reader_that_has_given_up(client, monkeypatch):
    tell = readers._tell

    async def renew_afterwards(connection, **names):
        await tell(connection, **names)
        await tell(connection, alive=names.get("abandoned", ()))

    monkeypatch.setattr(readers, "_tell", renew_afterwards)
    waiting = asyncio.create_task(client.generate([[1]], LONG))
    await until_status(client, lambda status: status.queued)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert (await client.status()).cancelled == 1


@pytest.mark.parametrize("kind", ["async", "stream"])
async def test_the_jobs_of_a_killed_trainer_end_and_its_results_stall_nothing(client, fleet, server, queue, kind):
    worker = await fleet.start(slots=2, sim_step_ms=0.1, lease=2)
    trainer = fleet.run([sys.executable, "-c", TRAINER, server.url, queue, kind])
    await until_status(client, lambda status: status.done >= 2)
    trainer.signal(signal.SIGKILL)
    await until_status(client, lambda status: status.unread_bytes > BUDGET)
    assert {result.status for result in await client.generate([[1]] * 10, LONG, timeout=30)} == {"done"}

    server.admin.hset(f"rollq:{{{queue}}}:worker:{worker.id}", "steady_ms", 1)
    status = await until_status(client, lambda status: status.queued + status.running + status.unread_bytes == 0)
    assert status.cancelled > 100 and not {"readers", "unread"} & server.keys(queue)


async def test_a_reader_whose_event_loop_is_blocked_keeps_its_jobs(client, fleet, server, queue, monkeypatch):
    monkeypatch.setattr(readers, "LEASE_MS", 600)
    waiting = asyncio.create_task(client.generate([[1]], LONG, timeout=30))
    await until_status(client, lambda status: status.queued)
    key = f"rollq:{{{queue}}}:readers"
    ((name, first),) = server.admin.zrange(key, 0, -1, withscores=True)
    deadline = time.monotonic() + 30
    while server.admin.zscore(key, name) <= first:
        assert time.monotonic() < deadline
    await fleet.start()
    assert (await waiting)[0].status == "done"


async def test_a_reader_that_was_taken_for_dead_runs_its_jobs_again(client, fleet, server, queue):
    worker = await fleet.start(slots=1, sim_step_ms=0.05, lease=2)
    async with Proxy(server.port) as proxy, Client(proxy.url, queue) as distant:
        waiting = asyncio.create_task(distant.generate([[index] for index in range(30)], LONG, timeout=60))
        await until_status(client, lambda status: status.done)
        proxy.is_down = True
        proxy.cut()
        await until_status(client, lambda status: status.unread_bytes > BUDGET)
        server.admin.hset(f"rollq:{{{queue}}}:worker:{worker.id}", "steady_ms", 1)
        age(server, queue, "readers")
        await until_status(client, lambda status: status.cancelled and not status.unread_bytes)
        await client._queue.jobs.sweep(starved=True)
        proxy.is_down = False
        results = await waiting
    assert [(result.status, result.prompt_ids[0]) for result in results] == [("done", index) for index in range(30)]


async def test_the_jobs_of_a_generate_that_timed_out_go_on(client, fleet, server, queue):
    with pytest.raises(WaitTimeout) as caught:
        await client.generate([[1], [2]], LONG, timeout=0.2)
    assert "readers" not in server.keys(queue)
    await fleet.start()
    assert {result.status for result in await client.attach(caught.value.unfinished).results(30)} == {"done"}


async def test_closing_a_sync_client_tells_a_waiting_thread_why_and_cancels_its_jobs(client, server, queue):
    blocking, errors = SyncClient(server.url, queue), []

    def wait():
        try:
            blocking.generate([[1]])
        except BaseException as error:
            errors.append(error)

    (thread := threading.Thread(target=wait)).start()
    await until_status(client, lambda status: status.queued)
    blocking.close()
    thread.join(30)
    assert isinstance(errors[0], RollqError) and "closed while the call waited" in str(errors[0])
    assert (await client.status()).cancelled == 1
