"""The routes that become ordinary jobs, on the simulated engine."""

import asyncio
import base64
import io
import itertools
import json
import signal

import numpy as np
import pytest

from rollq import Job
from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request
from tests.support.resuming import events_of
from tests.support.waiting import until, until_job, until_status


async def test_an_answer_is_its_jobs_result_in_the_form_that_was_asked_for(client, fleet):
    await fleet.start(sim_experts="3x2x300")
    body = tokens_request(n=2, logprobs=1, stop_token_ids=[], skip_special_tokens=False, routed_experts_prompt_start=1)
    body |= {
        "model": (await client.status()).model,
        "return_token_ids": True,
        "features": None,
        "cache_salt": "mine",
        "priority": -2,
    }
    async with http_gateway(fleet) as http:
        calls = {
            "vllm": (TOKENS, {"user-agent": "AsyncOpenAI/Python 2.54.0"}),
            "verifiers": (TOKENS, {"x-rollq-experts": "packed"}),
            "skyrl": ("/skyrl/v1/generate", {}),
        }
        for dialect, (path, headers) in calls.items():
            answer = ok(
                await http.post(path, json=body, headers=headers | {"x-request-id": dialect, "x-session-id": "s"})
            )
            result = await client.result(dialect)
            assert (answer["request_id"], answer["prompt_token_ids"]) == (f"generate-tokens-{dialect}", [1, 2, 3])
            assert result.response is None and (result.session, result.experts_start) == ("s", 1)
            for choice, rollout in zip(answer["choices"], result.rollouts, strict=True):
                entries, packed = choice["logprobs"]["content"], choice["routed_experts"]
                assert choice["token_ids"] == rollout.token_ids.tolist() == [entry["token_id"] for entry in entries]
                assert np.array_equal(np.float32([entry["logprob"] for entry in entries]), rollout.logprobs)
                assert all(entry["top_logprobs"][0]["token"] == f"token_id:{entry['token_id']}" for entry in entries)
                if dialect == "vllm":
                    experts = np.load(io.BytesIO(base64.b64decode(packed)))
                else:
                    experts = np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])
                    assert packed.get("start") == (1 if dialect == "verifiers" else None)
                assert np.array_equal(experts, rollout.experts)
        assert ok(await http.post(TOKENS, json=tokens_request()))["choices"][0]["logprobs"] is None
        unknown = await http.post(TOKENS, json=body, headers={"x-rollq-experts": "json"})
        assert unknown.status_code == 400 and "must be `packed`" in unknown.text
    assert {job.priority for job in await client.jobs(list(calls))} == {-2}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_goes_on_when_its_worker_is_killed(client, fleet, stream):
    doomed = await fleet.spawn(client, sim_step_ms=5, checkpoint_interval=0.05, lease=1)
    body = tokens_request(n=2, max_tokens=400, ignore_eos=True, logprobs=0) | {"request_id": "long", "stream": stream}
    async with http_gateway(fleet) as http:
        asking = asyncio.create_task(http.post(TOKENS, json=body))
        await until_job(client, "long", lambda job: job.tokens > 20)
        doomed.signal(signal.SIGKILL)
        await fleet.start()
        text = (await asking).text
    result = await client.result("long")
    choices = [choice for one in (events_of(text) if stream else [json.loads(text)]) for choice in one["choices"]]
    for index, rollout in enumerate(result.rollouts):
        own = [choice for choice in choices if choice["index"] == index]
        assert [token for choice in own for token in choice["token_ids"]] == rollout.token_ids.tolist()
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["length"]
        assert (rollout.continued, own[-1]["weight_versions"]) == (1, [{"version": "0", "start": 0, "end": 400}])


async def test_requests_may_share_the_id_in_their_body_and_are_sampled_anew(client, fleet):
    await fleet.start()
    async with http_gateway(fleet) as http:
        for id in ("same", "same", "line\nbreak", "名前"):
            answer = ok(await http.post(TOKENS, json=tokens_request() | {"request_id": id}))
            assert answer["request_id"] == f"generate-tokens-{id}"
    assert len(ids := [job.id for job in await client.jobs()]) == 4 and {"same", "名前"} < set(ids)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_its_own_job_only_and_leaves_nothing_in_its_session(client, fleet, stream):
    await fleet.start(sim_step_ms=20, checkpoint_interval=0.02)
    await client.submit(Job(id="taken", prompt="x", min_version=1))
    body = tokens_request(max_tokens=4000, ignore_eos=True) | {"stream": stream}
    async with http_gateway(fleet) as http:
        fields = ({"request_id": "free"}, {"request_id": "taken"}, {"request_id": "turn", "session_id": "s"})
        asking = [asyncio.create_task(http.post(TOKENS, json=body | own)) for own in fields]
        await until_status(client, lambda status: status.running == 3)
        await until_job(client, "turn", lambda job: job.tokens > 5)
        for task in asking:
            task.cancel()
        await until_status(client, lambda status: (status.running, status.cancelled) == (0, 2))
    assert [job.state for job in await client.jobs(["taken", "free", "turn"])] == ["queued", "cancelled"]


async def test_a_wrong_request_gets_a_400_that_names_the_cause(fleet):
    await fleet.start()
    wrong = {
        "token_ids": {"sampling_params": {}},
        "negative": tokens_request([-1]),
        "empty": tokens_request([]),
        "temperature": tokens_request(temperature=-1),
        "temprature": tokens_request(temprature=1),
        "vocabulary": tokens_request([2**30]),
        "n": tokens_request(n=0),
    }
    async with http_gateway(fleet) as http:
        for (cause, body), has_an_id in itertools.product(wrong.items(), (False, True)):
            response = await http.post(TOKENS, json=body, headers={"x-request-id": cause} if has_an_id else {})
            error = response.json()["error"]
            assert (response.status_code, error["code"], error["type"]) == (400, 400, "BadRequestError")
            assert cause in error["message"]
        assert (await http.post(TOKENS, json=tokens_request() | {"model": "other"})).status_code == 404
        assert (await http.post(TOKENS, json=tokens_request(), headers={"x-request-id": "a"})).status_code == 200
        assert (await http.post(TOKENS, json=tokens_request([9]), headers={"x-request-id": "a"})).status_code == 409


async def test_an_adapter_that_goes_while_a_request_waits_is_a_missing_model(client, fleet, checkpoint):
    await fleet.start()
    await client.load_adapter("brief", 1, checkpoint)
    await client.pause()
    async with http_gateway(fleet) as http:
        asking = asyncio.create_task(http.post(TOKENS, json=tokens_request() | {"model": "brief"}))
        await until_status(client, lambda status: status.queued)
        await client.unload_adapter("brief")
        await client.resume()
        error = (await asking).json()["error"]
    assert (error["code"], error["type"], error["param"]) == (404, "NotFoundError", "model")


async def test_a_request_may_come_before_the_first_worker(client, fleet):
    async with http_gateway(fleet) as http:
        asking = asyncio.create_task(http.post(TOKENS, json=tokens_request() | {"model": "simulated"}))
        assert (await http.get("/health")).status_code == 503
        await fleet.start()
        assert ok(await asking)["usage"]["completion_tokens"] == 4
        await until(lambda: _is_healthy(http))


async def _is_healthy(http):
    return (await http.get("/health")).status_code == 200


async def test_generate_takes_what_maxent_grpo_sends(client, fleet):
    await fleet.start()
    settings = {"temperature": 0.7, "top_p": 0.9, "n": 3, "max_tokens": 5}
    body = {"prompts": ["one", "two"], "stream": False, "request_id": "r", "return_logprobs": True, "logprobs": 1}
    body |= settings | {
        "sampling_params": settings | {"frequency_penalty": None, "logprobs": 1},
        "client_tag": "rank-0",
    }
    body |= {"logit_bias": {"5": -1.0}}
    headers = {"x-vllm-group-request-id": "group", "x-vllm-client-tag": "rank-0"}
    async with http_gateway(fleet) as http:
        groups = ok(await http.post("/generate", json=body, headers=headers))["results"]
        results = await client.attach(job.id for job in await client.jobs(tag="rank-0")).results(10)
        by_prompt = {bytes(result.prompt_ids.tolist()).decode(): result for result in results}
        for prompt, group in zip(body["prompts"], groups, strict=True):
            result = by_prompt[prompt]
            assert (result.sampling.temperature, result.meta["group_request_id"]) == (0.7, "group")
            assert [(one["text"], one["token_ids"], one["logprob_sum"]) for one in group["outputs"]] == [
                (one.text, one.token_ids.tolist(), one.logprob_sum) for one in result.rollouts
            ]
            assert len(group["outputs"]) == 3 and len(group["outputs"][0]["token_logprobs"]) == 5
        lines = (await http.post("/generate", json={"prompts": ["a", "b"], "stream": True})).text.splitlines()
        assert [json.loads(line)["prompt_index"] for line in lines] == [0, 1]
        for bad in ({"prompts": []}, {"prompts": ["a"], "beams": 2}, {"prompts": ["a"], "n": 2, "stream": True}):
            assert (await http.post("/generate", json=bad)).status_code == 400
        overflow = await http.post("/generate", json={"prompts": ["x" * 140_000]})
        assert (overflow.status_code, overflow.json()["error"]["code"]) == (400, "context_length")

        await client.pause()
        leaving = asyncio.create_task(http.post("/generate", json={"prompts": ["a", "b", "c"]}))
        await until_status(client, lambda status: status.queued == 3)
        leaving.cancel()
        await until_status(client, lambda status: status.cancelled == 3)
