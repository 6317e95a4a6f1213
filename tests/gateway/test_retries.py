"""Requests that take long, and those that are sent again under their X-Request-Id."""

import asyncio
import contextlib
import signal

import httpx
import pytest

from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request
from tests.support.resuming import events_of
from tests.support.waiting import until, until_job, until_status

LENGTH = 300
BODY = tokens_request(max_tokens=LENGTH, ignore_eos=True)
PENALISED = tokens_request(max_tokens=LENGTH, ignore_eos=True, presence_penalty=0.1)
SLOW = {"sim_step_ms": 5, "checkpoint_interval": 0.02}


def ask(http, headers=(), **fields):
    headers = {"x-request-id": "same", **dict(headers)}
    return asyncio.create_task(http.post(TOKENS, json=BODY | fields, headers=headers))


def tokens_in(response):
    answers = events_of(response.text) if "event-stream" in response.headers["content-type"] else [ok(response)]
    return [token for answer in answers for choice in answer["choices"] for token in choice["token_ids"]]


@pytest.fixture
def until_waiters(server, queue):
    key = f"rollq:{{{queue}}}:job:same"
    return lambda count: until(lambda: len((server.admin.hget(key, "waiters") or b"").split()) == count)


async def freeze_midway(client):
    await until_job(client, "same", lambda job: job.tokens > 10)
    await client.pause("freeze")


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.extra_models)])
@pytest.mark.parametrize("first_gateway", ["the same", "another", "frozen"])
async def test_a_request_gets_its_answer_when_its_twin_leaves(client, fleet, until_waiters, first_gateway, stream):
    await fleet.start(**SLOW)
    async with http_gateway(fleet) as one, contextlib.AsyncExitStack() as stack:
        other = one if first_gateway == "the same" else await stack.enter_async_context(http_gateway(fleet))
        first = ask(one, stream=stream, session_id="s")
        await freeze_midway(client)
        if first_gateway == "frozen":
            fleet.processes[0].signal(signal.SIGSTOP)
            first.cancel()
        second = ask(other, headers={"traceparent": "00-another-try-01"}, stream=stream, session_id="s")
        await until_waiters(2)
        first.cancel()
        fleet.processes[0].signal(signal.SIGCONT)
        await until_waiters(1)
        await client.resume()
        result = await client.attach(["same"]).results(30)
        assert tokens_in(await second) == result[0].rollouts[0].token_ids.tolist()
    assert (result[0].run, result[0].rollouts[0].token_count) == (1, LENGTH)


async def test_an_operator_ends_a_request_however_many_wait_and_so_does_the_last_to_leave(client, fleet, until_waiters):
    async with http_gateway(fleet) as one, http_gateway(fleet) as other:
        both = [ask(one), ask(other)]
        await until_waiters(2)
        await client.cancel(["same"])
        assert [(await asking).status_code for asking in both] == [499, 499]
        both = [ask(one), ask(other)]
        await until_waiters(2)
        await until_job(client, "same", lambda job: job.state == "queued")
        for asking in both:
            asking.cancel()
        await until_job(client, "same", lambda job: job.state == "cancelled")


async def test_requests_that_make_progress_outlast_the_timeout(client, fleet):
    await fleet.start(sim_step_ms=10)
    async with http_gateway(fleet, "--timeout", 1) as http:
        # Under a penalty a worker stores no tokens.
        penalised = http.post(TOKENS, json=PENALISED)
        prompts = http.post("/generate", json={"prompts": ["a"], "max_tokens": LENGTH, "ignore_eos": True})
        streamed = ask(http, headers={"x-request-id": "streamed"}, stream=True)
        answers = await asyncio.gather(ask(http), streamed, penalised, prompts)
    assert [len(tokens_in(answer)) for answer in answers[:2]] == [LENGTH] * 2
    assert all(answer.status_code == 200 and answer.elapsed.total_seconds() > 2.5 for answer in answers)


async def test_a_request_whose_only_worker_has_died_times_out(client, fleet):
    worker = await fleet.spawn(client, lease=1, **SLOW)
    async with http_gateway(fleet, "--timeout", 1) as http:
        asking = ask(http)
        await until_job(client, "same", lambda job: job.tokens > 10)
        worker.signal(signal.SIGKILL)
        answers = await asyncio.gather(asking, http.post("/generate", json={"prompts": ["a", "b"]}))
    assert all(answer.status_code == 504 and "no live worker" in answer.text for answer in answers)
    await until_status(client, lambda status: status.cancelled == 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["leaving", pytest.param("timeout", marks=pytest.mark.extra_models)])
async def test_a_retry_goes_on_from_the_tokens_of_the_try_before(client, fleet, ending, stream):
    await fleet.start(**SLOW)
    async with http_gateway(fleet, "--timeout", 1 if ending == "timeout" else 60) as http:
        first = ask(http, stream=stream, session_id="s")
        await freeze_midway(client)
        if ending == "timeout":
            answer = await first
            assert answer.status_code == (200 if stream else 504) and "no progress for 1 s" in answer.text
        first.cancel()
        cancelled = await until_job(client, "same", lambda job: job.state == "cancelled")
        assert cancelled.tokens > 10 and (await client.status()).backlog_bytes == 0
        await client.resume()
        answer = await ask(http, stream=stream, session_id="s")
    (rollout,) = (result := await client.result("same")).rollouts
    assert (result.run, rollout.continued, rollout.restarted, rollout.token_count) == (2, 1, 0, LENGTH)
    assert tokens_in(answer) == rollout.token_ids.tolist()
    assert (await client.status()).backlog_bytes == 0


async def test_the_retry_of_a_stream_that_cannot_go_on_gets_only_the_new_tokens(client, fleet):
    await fleet.start(**SLOW)
    async with http_gateway(fleet) as http:
        first = ask(http, stream=True, **PENALISED)
        await freeze_midway(client)
        first.cancel()
        await until_job(client, "same", lambda job: job.state == "cancelled")
        await client.resume()
        answer = await ask(http, stream=True, **PENALISED)
    (rollout,) = (await client.result("same")).rollouts
    assert (tokens_in(answer), rollout.continued) == (rollout.token_ids.tolist(), 0)


async def test_the_tokens_kept_for_a_retry_count_as_a_result_and_go_with_their_job(client, fleet, server, queue):
    await fleet.start(**SLOW)
    async with http_gateway(fleet) as http:
        asking = ask(http)
        await freeze_midway(client)
        backlog = (await client.status()).backlog_bytes
        asking.cancel()
        status = await until_status(client, lambda status: status.cancelled)
    assert status.stored_bytes >= backlog and status.backlog_bytes == status.unread_bytes == 0
    await client.purge(["same"])
    assert (await client.status()).stored_bytes == 0 and not server.admin.keys(f"rollq:{{{queue}}}:*same")


async def test_two_requests_with_one_id_make_one_turn_of_their_session(client, fleet, until_waiters):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "session_id": "s"}
    async with http_gateway(fleet) as one, http_gateway(fleet) as other:
        posts = (
            http.post("/v1/chat/completions", json=body, headers={"x-request-id": "same"}) for http in (one, other)
        )
        first, second = map(asyncio.create_task, posts)
        await until_waiters(2)
        first.cancel()
        await until_waiters(1)
        await fleet.start()
        ok(await second)
    await (episode := await client.episode("s")).finish(1.0)
    assert (episode.status, [turn.id for turn in episode.turns]) == ("done", ["same"])


@pytest.mark.parametrize("signals", [1, 2])
async def test_a_gateway_that_is_stopped_lets_a_request_end_or_leaves_its_tokens_to_another(client, fleet, signals):
    async def has_stopped_listening():
        try:
            async with httpx.AsyncClient() as probe:
                await probe.get(one.base_url.join("/health"))
        except httpx.TransportError:
            return True

    await fleet.start(**SLOW)
    async with http_gateway(fleet) as one, http_gateway(fleet) as other:
        asking, stopping = ask(one), fleet.processes[0]
        await freeze_midway(client)
        for _ in range(signals):
            stopping.signal(signal.SIGTERM)
            await until(has_stopped_listening)
        if signals == 2:
            with pytest.raises(httpx.TransportError):
                await asking
            await until_job(client, "same", lambda job: job.state == "cancelled")
            asking = ask(other)
        await client.resume()
        assert len(tokens_in(await asking)) == LENGTH
        assert await stopping.exit_status() == 128 + signal.SIGTERM
    assert (await client.result("same")).rollouts[0].continued == signals - 1
