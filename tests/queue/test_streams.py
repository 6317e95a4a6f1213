"""Streamed tokens, `best_of`, and the gateway's own duties, on the simulated engine."""

import asyncio
import json
import signal

import openai
import pytest

from rollq import ApiRequest, InvalidJob, Job, Result, Sampling, WaitTimeout
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.gateway import gateway
from tests.support.waiting import until, until_status
from tests.support.workers import BIN


@pytest.mark.parametrize(("penalty", "restarts"), [(0, 0), (1, 2)])
async def test_a_stream_neither_repeats_nor_skips_a_token_when_its_worker_dies(client, fleet, penalty, restarts):
    victim = await fleet.spawn(client, sim_step_ms=2, lease=1)
    # Unseeded, so that a token which was made twice would differ.
    job = Job(prompt=[1], sampling=Sampling(max_tokens=1500, presence_penalty=penalty), n=2)
    streamed, announced, heir = [[], []], 0, None
    async for item in client.stream(job, timeout=30):
        if isinstance(item, Result):
            break
        announced += item.restarted
        streamed[item.sample] = [] if item.restarted else streamed[item.sample]
        streamed[item.sample] += zip(item.token_ids, item.logprobs, strict=True)
        if heir is None and all(streamed):
            victim.signal(signal.SIGKILL)
            heir = await fleet.start(sim_step_ms=0.2)
    assert streamed == [list(zip(r.token_ids, r.logprobs, strict=True)) for r in item.rollouts]
    assert (item.worker, announced, len(streamed[0])) == (heir.id, restarts, 1500)


async def test_a_silent_stream_times_out_and_says_why(client):
    with pytest.raises(WaitTimeout, match="no live worker"):
        await anext(client.stream(Job(prompt=[1]), timeout=0.05))


async def test_best_of_returns_the_likeliest_samples(client, fleet):
    await fleet.start()
    sampling = Sampling(max_tokens=5, seed=1)
    (every,) = await client.generate([[1]], sampling, n=6, timeout=30)
    (best,) = await client.generate([[1]], sampling, n=2, best_of=6, timeout=30)
    assert [r.logprob_sum for r in best.rollouts] == sorted((r.logprob_sum for r in every.rollouts), reverse=True)[:2]


async def test_trace_context_and_kv_parameters_reach_the_engine(client, fleet):
    started = []

    class Observed(SimEngine):
        async def start(self, request):
            started.append((request.trace, request.kv_transfer_params))
            return await super().start(request)

    await fleet.start(Observed)
    fields = {
        "trace": {"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01"},
        "kv_transfer_params": {"max_offload_tokens": 16},
    }
    (good,) = await client.generate([[1]], Sampling(max_tokens=2), **fields, timeout=30)
    assert started == [tuple(fields.values())]
    assert good.rollouts[0].timing.tokens_per_second > 0 <= good.rollouts[0].timing.redis_queue


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (Job(request=ApiRequest("/collective_rpc", {})), "path"),
        (Job(request=ApiRequest("/tokenize", {}), prompt="x"), "takes no prompt"),
        (Job(request=ApiRequest("/tokenize", b"{}")), "multipart"),
        (Job(prompt="x", tools=[{}]), "needs a prompt of chat messages"),
        (Job(prompt="x", n=2, best_of=1), "best_of"),
    ],
)
async def test_contradictory_jobs_are_refused(client, job, words):
    with pytest.raises(InvalidJob, match=words):
        await client.submit(job)


class Echo(SimEngine):
    """Answers any request with a chunk, and a stream never ends."""

    seen: list

    async def serve(self, exchange):
        self.seen.append(exchange.job)
        chunk = json.dumps({"choices": [{"index": 0, "text": "echo"}]}).encode()
        streams = exchange.request.body.get("stream")
        exchange.respond(200, "text/event-stream" if streams else "application/json")
        exchange.write(b"data: " + chunk + b"\n\n" if streams else chunk)
        if streams or exchange.request.body["prompt"] == "hang":
            await asyncio.Future()


async def test_the_gateway_passes_headers_on_and_cancels_for_clients_that_leave(client, fleet):
    Echo.seen = []
    worker = await fleet.start(Echo)
    async with gateway(fleet) as api:
        headers = {"X-Request-Id": "mine", "X-Session-ID": "s", "X-Vllm-Priority": "-3", "X-Rollq-Tag": "t"}
        headers |= {"X-data-parallel-rank": "0", "traceparent": "00-a-b-01"}
        assert (await api.completions.create(model="m", prompt="x", extra_headers=headers)).choices[0].text == "echo"
        (job,) = Echo.seen
        assert (job.id, job.session, job.priority, job.tag) == ("mine", "s", -3, "t")
        assert (job.request.headers, job.trace) == ({"x-data-parallel-rank": "0"}, {"traceparent": "00-a-b-01"})
        with pytest.raises(openai.ConflictError):
            await api.completions.create(model="m", prompt="other", extra_headers=headers)

        async with await api.completions.create(model="m", prompt="x", stream=True) as chunks:
            assert (await anext(aiter(chunks))).choices[0].text == "echo"
        waiting = asyncio.create_task(api.completions.create(model="m", prompt="hang"))
        await until(lambda: len(Echo.seen) == 3)
        waiting.cancel()
        await until_status(client, lambda status: status.cancelled == 2)
        await until(lambda: worker.status().running == 0)


async def test_the_gateway_pushes_back_and_has_a_deadline(client, fleet):
    await client.configure(max_queued=1)
    async with gateway(fleet, "--timeout", "0.2") as api:
        with pytest.raises(openai.APIStatusError, match="deadline") as caught:
            await api.completions.create(model="m", prompt="x")
        assert caught.value.status_code == 504
        await client.submit(Job(prompt=[1]))
        with pytest.raises(openai.RateLimitError) as caught:
            await api.completions.create(model="m", prompt="x")
        assert (caught.value.response.headers["retry-after"], caught.value.code) == ("1", "queue_full")
        with pytest.raises(openai.PermissionDeniedError):
            await api.models.list(extra_headers={"Origin": "https://example.com"})
        with pytest.raises(openai.NotFoundError, match="serves no GET"):
            await api.files.list()


async def test_the_gateway_checks_its_key_and_needs_one_beyond_loopback(fleet):
    async with gateway(fleet, "--api-key", "right", api_key="wrong") as api:
        with pytest.raises(openai.AuthenticationError):
            await api.models.list()
        await fleet.start()
        assert [card.id async for card in api.with_options(api_key="right").models.list()] == ["simulated"]
    refused = fleet.run([BIN / "rollq", "gateway", "--redis", fleet.url, "--host", "0.0.0.0"])
    assert await refused.exit_status() == 2 and "needs an API key" in refused.log
