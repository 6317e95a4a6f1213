"""Workers and engines that die, hang or lie, on a real Redis and the simulated engine."""

import asyncio
import contextlib
import signal
from typing import get_args

import numpy as np
import pytest

from rollq import Job, Sampling, StructuredOutputs
from rollq_schemas.jobs import ApiRequest, Turn
from rollq_schemas.queue import Queue, leases
from rollq_worker.engines.sim.api import tokens_of
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.jobs.held_job import HeldJob, State
from tests.support.agents import converse
from tests.support.audit import audit, versions
from tests.support.engines import POISON, Mortal, with_outcome
from tests.support.servers import Proxy
from tests.support.waiting import freeze_after_progress, until, until_job, until_status

SHORT = Sampling(max_tokens=8, seed=1)
LONG = Sampling(max_tokens=3000, seed=1)
SLOW = {"sim_step_ms": 2, "checkpoint_interval": 0.02, "lease": 1.5}
MOE = {"sim_experts": "2x2x8"}


async def test_a_killed_workers_job_is_continued_elsewhere(client, fleet):
    victim = await fleet.spawn(client, **SLOW, **MOE)
    batch = await client.submit(Job(id="a", prompt="text", sampling=LONG, n=2))
    await until_job(client, "a", lambda job: job.tokens > 50)
    victim.signal(signal.SIGKILL)
    heir = await fleet.start(**MOE)
    (result,) = await batch.results(30)
    assert (result.worker, result.attempts) == (heir.id, 2)
    assert [(r.continued, r.restarted, len(r.text)) for r in result.rollouts] == [(1, 0, 3000)] * 2
    assert heir.host.runner.tokens() <= 6000 - 50
    audit(result, seed=1, experts=8)
    assert (await client.status()).done == 1


async def test_finished_samples_are_kept_and_inexact_ones_start_again(client, fleet):
    victim = await fleet.spawn(client, **SLOW | {"slots": 1})
    sampling = Sampling(max_tokens=400, seed=1, frequency_penalty=0.5)
    await client.submit(Job(id="a", prompt=[1], sampling=sampling, n=3))
    await until_job(client, "a", lambda job: job.tokens > 420)
    victim.signal(signal.SIGKILL)
    heir = await fleet.start()
    result = await client.result("a", timeout=30)
    assert [(r.continued, r.restarted) for r in result.rollouts] == [(0, 0), (0, 1), (0, 0)]
    assert heir.host.runner.tokens() == 800
    audit(result, seed=1)


@pytest.mark.parametrize(("experts", "expected"), [(None, ([1], 1)), (False, ([0, 1], 0))])
async def test_a_crash_restarts_a_sample_whose_older_experts_cannot_be_had(
    client, fleet, checkpoint, experts, expected
):
    victim = await fleet.spawn(client, **SLOW, **MOE)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG, experts=experts))
    await freeze_after_progress(client, ["a"])
    await client.update_weights(1, checkpoint, mode="interrupt")
    await freeze_after_progress(client, ["a"])
    victim.signal(signal.SIGKILL)
    await client.resume(wait=False)
    await fleet.start(**MOE)
    result = await client.result("a", timeout=30)
    assert (versions(result.rollouts[0]), result.rollouts[0].restarted) == expected
    audit(result, seed=1, experts=8 if experts is None else None)


async def test_a_frozen_worker_that_wakes_up_changes_nothing(client, fleet, server, queue):
    sleeper = await fleet.spawn(client, **SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=500)))
    await until_job(client, "a", lambda job: job.tokens > 0)
    sleeper.signal(signal.SIGSTOP)
    heir = await fleet.start()
    result = await client.result("a", timeout=30)
    sleeper.signal(signal.SIGCONT)
    await until_status(client, lambda status: [worker.jobs for worker in status.workers] == [0, 0])
    assert result.worker == heir.id and await client.result("a") == result
    assert server.admin.xlen(f"rollq:{{{queue}}}:ended") == 1


async def test_no_write_gets_through_under_a_lost_lease(client, fleet, server, queue):
    await fleet.start(sim_step_ms=1)
    await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    (before,) = [await until_job(client, "a", lambda job: job.state == "running")]
    other, stale = Queue(server.url, queue, 5), {"id": "a", "lease": "an older one"}
    large = bytes(100_000)
    assert await other.leases.finish([leases.Finish(**stale, state="done", payload=large)]) == [leases.NOT_OWNER]
    assert await other.leases.checkpoint([leases.Checkpoint(**stale, payload=large, size=len(large), tokens=9)]) == [
        leases.NOT_OWNER
    ]
    await other.leases.release([leases.Release(**stale)])
    await other.close()
    assert await client.jobs("a") == [before]
    assert not any(key.startswith(("staged", "blob", "result")) for key in server.keys(queue))


async def test_a_lease_is_not_lost_until_a_live_worker_requeues_it(client, fleet):
    alone = await fleet.spawn(client, **SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=500)))
    await until_job(client, "a", lambda job: job.tokens > 0)
    alone.signal(signal.SIGSTOP)
    await until_status(client, lambda status: not status.workers)
    alone.signal(signal.SIGCONT)
    result = await client.result("a", timeout=30)
    assert (result.attempts, result.rollouts[0].continued) == (1, 0)


async def test_sigterm_lets_short_jobs_finish_and_hands_over_the_rest_for_free(client, fleet, checkpoint):
    leaver = await fleet.spawn(client, **MOE, sim_step_ms=2, grace=2, slots=2, max_attempts=1)
    lengths = {"short": 400, "long": 50_000, "waiting": 8}
    batch = await client.submit(
        [Job(id=id, prompt=[1], sampling=Sampling(max_tokens=n, seed=1)) for id, n in lengths.items()]
    )
    await until_status(client, lambda status: status.running == 2)
    await client.update_weights(1, checkpoint, mode="interrupt")
    leaver.signal(signal.SIGTERM)
    assert await leaver.exit_status() == 0
    status = await client.status()
    assert (status.done, status.queued, status.workers) == (1, 2, [])
    await client.update_weights(2, checkpoint, mode="interrupt", wait=False)
    heir = await fleet.start(**MOE)
    short, long, waiting = await batch.results(30)
    assert [(r.worker, r.attempts) for r in (short, long, waiting)] == [(leaver.id, 1), (heir.id, 1), (heir.id, 1)]
    assert (versions(long.rollouts[0])[-2:], long.rollouts[0].continued) == ([1, 2], 1)
    audit(long, seed=1, experts=8)


async def test_a_stalled_engine_is_restarted_and_its_jobs_move_on(client, fleet):
    worker = await fleet.start(**SLOW, stall_timeout=0.5)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    await until_job(client, "a", lambda job: job.tokens > 0)
    stalled = worker.host.engine
    await stalled.freeze(clear_cache=False)
    await client.pause(worker=worker.id, wait=False)
    other = await fleet.start()
    result = await client.result("a", timeout=30)
    assert (result.worker, result.attempts, result.rollouts[0].continued) == (other.id, 2, 1)
    audit(result, seed=1)
    await until(lambda: worker.status().state == "paused" and worker.host.engine is not stalled)


class Tokenizing(SimEngine):
    """As in vLLM, /tokenize is answered without the engine core, and an embedding records no sample."""

    async def serve(self, exchange):
        if exchange.request.path == "/tokenize":
            await asyncio.sleep(0.05)
        else:
            await until(lambda: not self._frozen)
            exchange.note_progress()
        exchange.respond(200, "application/json")
        exchange.write(b"{}")


@contextlib.asynccontextmanager
async def again_and_again(client, **fields):
    async def repeat():
        while True:
            await (await client.submit(Job(**fields))).results(30)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("waiting", ["a rollout", "an embedding", "short deadlines", "embeddings that give up"])
async def test_a_stopped_engine_core_is_restarted_whatever_else_comes_and_goes(client, fleet, waiting):
    worker = await fleet.start(Tokenizing, stall_timeout=0.6, lease=0.3)
    stalled = worker.host.engine
    await stalled.freeze(clear_cache=False)
    fields = {
        "a rollout": {"prompt": [1], "sampling": SHORT},
        "an embedding": {"request": ApiRequest("/v1/embeddings", {})},
        "short deadlines": {"prompt": [1], "sampling": SHORT, "deadline": 0.1},
        "embeddings that give up": {"request": ApiRequest("/v1/embeddings", {}), "deadline": 0.3},
    }[waiting]
    async with again_and_again(client, request=ApiRequest("/tokenize", {})), again_and_again(client, **fields):
        await until(lambda: worker.host and worker.host.engine is not stalled, 10)


async def test_requests_that_need_no_engine_core_are_neither_a_stall_nor_tokens(client, fleet):
    worker = await fleet.start(Tokenizing, stall_timeout=0.4, slots=2)
    engine = worker.host.engine
    batch = await client.submit(Job(request=ApiRequest("/tokenize", {})) for _ in range(40))
    assert {result.status for result in await batch.results(30)} == {"done"}
    assert (worker.host.engine, worker.status().tokens_per_second) == (engine, 0)


async def test_the_token_rate_counts_every_agent(client, fleet):
    worker = await fleet.start(sim_step_ms=1)
    episodes = [await client.episode(sampling=Sampling(max_tokens=50)) for _ in range(16)]
    await asyncio.gather(*(converse(episode.chat, "task") for episode in episodes))
    assert worker.host.runner.tokens() == (await client.status()).tokens == 16 * 3 * 50


async def test_a_job_that_kills_engines_is_isolated_at_no_cost_to_its_neighbours(client, fleet):
    good = [Job(prompt=[index], sampling=Sampling(max_tokens=200, seed=1)) for index in range(40)]
    batch = await client.submit([*good[:20], Job(id="poison", prompt=[POISON]), *good[20:]])
    await fleet.start(Mortal, sim_step_ms=0.2, max_attempts=2, retry_jitter=0)
    results = {result.id: result for result in await batch.results(60)}
    poison = results.pop("poison")
    assert (poison.status, poison.error.code, poison.attempts) == ("failed", "engine_died", 2)
    assert {(result.status, result.attempts) for result in results.values()} == {("done", 1)}
    for result in results.values():
        audit(result, seed=1)


async def test_a_worker_whose_engine_keeps_dying_gives_up(client, fleet):
    await client.submit([Job(prompt=[POISON]) for _ in range(20)])
    worker = await fleet.start(Mortal, slots=1)
    assert "died 11 times" in await worker.failed
    await fleet.stop(worker)
    assert (await client.status()).running == 0


async def test_an_outage_during_an_engine_restart_does_not_count_toward_the_load_timeout(client, fleet, server):
    async with Proxy(server.port) as link:
        worker = await fleet.start(Mortal, redis=link.url, load_timeout=1)
        first, link.is_down = worker.host, True
        link.cut()
        first.engine.die()
        await until(lambda: worker.host not in (None, first))
        await asyncio.wait([worker.failed], timeout=2)
        link.is_down = False
        assert not worker.failed.done()
        assert (await client.generate([[1]], SHORT, timeout=30))[0].status == "done"
        await fleet.stop(worker)


async def test_lost_workers_cannot_use_up_the_attempts_of_jobs_that_had_company(client, fleet):
    victim = await fleet.spawn(client, **SLOW, max_attempts=1)
    batch = await client.submit([Job(prompt=[index], sampling=LONG) for index in range(3)])
    await until_status(client, lambda status: status.running == 3)
    victim.signal(signal.SIGKILL)
    second = await fleet.spawn(client, **SLOW, max_attempts=1)
    await until_status(client, lambda s: [(w.id, w.running, w.jobs) for w in s.workers] == [(second.id, 1, 1)])
    second.signal(signal.SIGKILL)
    await fleet.start()
    endings = sorted((r.status, r.error and r.error.code) for r in await batch.results(30))
    assert endings == [("done", None), ("done", None), ("failed", "worker_lost")]


async def test_a_passing_fault_is_retried_after_a_growing_delay(client, fleet, server, queue):
    delays = []

    def fail_twice(_):
        if len(delays) < 2:
            delays.append(None)
            raise OSError("a hiccup")
        return {}

    await fleet.start(with_outcome(fail_twice), retry_delay=100, retry_jitter=0.1)
    await client.submit(Job(id="a", prompt=[POISON], sampling=SHORT))
    key = f"rollq:{{{queue}}}:delayed"
    for shortest, longest in ((80, 100), (170, 200)):
        due = await until(lambda: server.admin.zscore(key, "a"))
        assert shortest < due / 1000 - server.admin.time()[0] <= longest + 1
        server.admin.zadd(key, {"a": 0})
        await until(lambda: server.admin.zscore(key, "a") != 0)
    result = await client.result("a", timeout=30)
    assert (result.status, result.attempts, (await client.jobs("a"))[0].error) == ("done", 3, None)


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("error", "text"),
    [(RuntimeError("\x1b[2J\ud800", object()), "RuntimeError: ('\\x1b[2J\\ud800'"), (Unprintable(), "Unprintable: ")],
)
async def test_failed_jobs_say_why_and_can_be_listed_and_retried(client, fleet, caplog, error, text):
    broken = True

    def maybe_raise(_):
        if broken:
            raise error
        return {}

    await fleet.start(with_outcome(maybe_raise))
    results = await client.generate([[POISON], [1], [POISON, 2]], SHORT, meta="kept", timeout=30)
    failed = [result for result in results if result.status == "failed"]
    assert [(r.error.code, r.attempts, r.meta) for r in failed] == [("engine_error", 3, "kept")] * 2
    assert all(r.error.message.startswith(text) and r.id in caplog.text for r in failed)
    listed = await client.jobs(state="failed")
    assert {job.id for job in listed} == {result.id for result in failed}
    broken = False
    again = await (await client.retry([result.id for result in results])).results(30)
    assert [(r.status, r.run, r.attempts) for r in again] == [("done", 2, 1)] * 2
    status = await client.status()
    assert (status.done, status.failed) == (3, 0)


LIES = {
    "NaN logprobs": (lambda r: {"logprobs": np.full_like(r.logprobs, np.nan)}, "bad_logprobs"),
    "a missing logprob": (lambda r: {"logprobs": r.logprobs[1:]}, "bad_logprobs"),
    "all-zero routes": (lambda r: {"experts": np.zeros_like(r.experts)}, "bad_experts"),
    "an expert out of range": (lambda r: {"experts": r.experts + 8}, "bad_experts"),
    "missing rows": (lambda r: {"experts": r.experts[1:]}, "bad_experts"),
    "no routes": (lambda r: {"experts": None}, "bad_experts"),
}


@pytest.mark.parametrize("lie", LIES)
async def test_impossible_numbers_are_failures_and_never_data(client, fleet, lie):
    change, code = LIES[lie]
    await fleet.start(with_outcome(change), **MOE)
    bad, good = await client.generate([[POISON], [1]], SHORT, n=2, timeout=30)
    assert (bad.status, bad.error.code, bad.attempts, bad.rollouts) == ("failed", code, 1, [])
    audit(good, seed=1, experts=8)


@pytest.mark.parametrize("damage", ["garbage", "a gap"])
async def test_damaged_checkpoints_cost_tokens_but_never_truth(client, fleet, server, queue, damage):
    first = await fleet.start(**SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    key = f"rollq:{{{queue}}}:progress:a"
    await until(lambda: server.admin.llen(key) >= 4)
    await fleet.stop(first)
    server.admin.lset(key, 1, "garbage")
    if damage == "a gap":
        server.admin.lrem(key, 1, "garbage")
    await fleet.start()
    result = await client.result("a", timeout=30)
    assert (result.rollouts[0].continued, result.rollouts[0].restarted) == (1, 0)
    audit(result, seed=1)


async def test_a_grammar_is_never_continued_as_a_prompt(client, fleet):
    class IgnoresGrammars(SimEngine):
        async def start(self, request):
            return await super().start(request._replace(sampling=LONG))

    first = await fleet.start(IgnoresGrammars, **SLOW)
    sampling = Sampling(max_tokens=3000, structured_outputs=StructuredOutputs(regex=".*"))
    await client.submit(Job(id="a", prompt=[1], sampling=sampling))
    await until_job(client, "a", lambda job: job.tokens > 0)
    await fleet.stop(first)
    await fleet.start(IgnoresGrammars)
    rollout = (await client.result("a", timeout=30)).rollouts[0]
    assert (rollout.continued, rollout.restarted) == (0, 1)


@pytest.mark.parametrize("kind", ["messages", "an API request"])
@pytest.mark.parametrize(("next_day", "expected"), [("Monday", (1, 0)), ("Tuesday", (0, 1))])
async def test_a_sample_goes_on_only_from_the_prompt_that_it_began_with(
    client, fleet, monkeypatch, kind, next_day, expected
):
    today = "Monday"
    monkeypatch.setattr(
        "rollq_worker.engines.sim.api.tokens_of",
        lambda *given: np.concatenate([tokens_of(today, {}), tokens_of(*given)]),
    )
    messages = [{"role": "user", "content": "What day is it?"}]
    request = {"request": ApiRequest("/v1/chat/completions", {"messages": messages}), "turn": Turn()}
    first = await fleet.start(**SLOW)
    await client.submit(Job(id="a", sampling=LONG, **({"prompt": messages} if kind == "messages" else request)))
    await until_job(client, "a", lambda job: job.tokens > 0)
    await fleet.stop(first)
    today = next_day
    await fleet.start()
    result = await client.result("a", timeout=30)
    assert (result.rollouts[0].continued, result.rollouts[0].restarted) == expected
    audit(result, seed=1)


async def test_stored_tokens_never_get_their_experts_from_weights_that_load_meanwhile(client, fleet, checkpoint):
    rendering, loading = asyncio.Event(), asyncio.Event()

    class SlowToRender(SimEngine):
        async def serve(self, exchange):
            rendering.set()
            await loading.wait()
            await super().serve(exchange)

        async def load_weights(self, folder, weights):
            loading.set()
            await super().load_weights(folder, weights)

    request = ApiRequest("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
    first = await fleet.start(sim_experts="2x2x8", **SLOW)
    await client.submit(Job(id="a", sampling=LONG, request=request, turn=Turn()))
    await until_job(client, "a", lambda job: job.tokens > 0)
    await fleet.stop(first)
    await fleet.start(SlowToRender, sim_experts="2x2x8")
    await rendering.wait()
    await client.update_weights(1, checkpoint, mode="interrupt", timeout=30)
    (rollout,) = (await client.result("a", timeout=30)).rollouts
    assert (rollout.continued, rollout.restarted) == (0, 1)


async def test_only_the_main_loop_changes_the_state_of_a_job(client, fleet, checkpoint, monkeypatch):
    changes = {}

    def watch(held, name, value):
        if name == "state":
            changes.setdefault(value, set()).add(asyncio.current_task().get_coro().__qualname__)
        object.__setattr__(held, name, value)

    monkeypatch.setattr(HeldJob, "__setattr__", watch)
    await fleet.start(Mortal, sim_step_ms=1, slots=2, max_attempts=1)
    batch = await client.submit([Job(id=str(index), prompt=[index], sampling=LONG) for index in range(4)])
    await until_status(client, lambda status: status.running == 2)
    await client.cancel(["0"])
    await client.pause("handback")
    await client.update_weights(1, checkpoint)
    await client.resume()
    await client.cancel(batch.ids)
    results = await client.generate([[1], [POISON], [10**6]], SHORT, timeout=30)
    assert [result.status for result in results] == ["done", "failed", "failed"]
    assert changes == {state: {"Runner.run"} for state in get_args(State)}


async def test_a_job_cancelled_on_its_way_into_the_engine_does_not_stay_there(client, fleet):
    accepted, gate = [], asyncio.Event()

    class SlowToAnswer(SimEngine):
        async def start(self, request):
            accepted.append(await super().start(request))
            await gate.wait()
            return accepted[-1]

    worker = await fleet.start(SlowToAnswer, sim_step_ms=1)
    batch = await client.submit(Job(prompt=[1], n=3, sampling=Sampling(max_tokens=100_000)))
    await until(lambda: worker.host.engine.generating)
    await client.cancel(batch.ids)
    await until(lambda: not worker.host.runner.slots.jobs)
    gate.set()
    await until(lambda: not worker.host.engine.generating)
    (generation,) = accepted
    assert generation.count() < 100_000


async def test_a_result_too_large_for_redis_fails_alone(client, fleet, monkeypatch):
    monkeypatch.setattr("rollq_worker.jobs.outbox.MAX_RECORD_BYTES", 10_000)
    await fleet.start()
    large, small = await client.generate([range(5000), [1]], SHORT, timeout=30)
    assert (large.error.code, small.status) == ("result_too_large", "done") and "--store" in large.error.message
