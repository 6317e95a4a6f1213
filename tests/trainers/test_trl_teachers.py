"""TRL's own clients find a student and its teachers behind one gateway. The workers are simulated."""

import asyncio

import pytest
from trl.generation.vllm_client import VLLMClient

from rollq import Client
from tests.support.gateway import CONTROL_KEY, TOKENS, ok, tokens_request, trainers_gateway, url_of

pytestmark = pytest.mark.vllm


async def test_each_queue_is_a_server_of_its_own_under_its_url(server, client, fleet, checkpoint):
    await fleet.start(model="student")
    name = f"teachers/{fleet.queue}"
    async with Client(server.url, name) as teacher, trainers_gateway(fleet, "--queue", name) as http:
        root = f"/queues/{name}"
        # TRL's asynchronous trainer retries a 503 here, and would fail on an empty list.
        assert (await http.get(f"{root}/v1/models")).status_code == 503
        ok(await http.get(f"/queues/{fleet.queue}/health"))
        await fleet.start(queue=name, model="teacher")
        theirs = await asyncio.to_thread(VLLMClient, url_of(http) + root)
        assert theirs.model == "simulated:teacher"
        await asyncio.to_thread(theirs.load_lora_adapter, "strict", str(checkpoint))
        ok(await http.post(f"{root}{TOKENS}", json=tokens_request()))
        assert [list((await one.status()).adapters) for one in (client, teacher)] == [[], ["strict"]]
        assert [len(await one.jobs()) for one in (client, teacher)] == [0, 1]

        student = tokens_request() | {"model": "simulated:student"}
        assert (await http.post(f"{root}{TOKENS}", json=student)).status_code == 404
        assert "no such queue" in (await http.get("/queues/typo/health")).text
        for key, status in (("", 401), ("/not-the-key-at-all", 401), (f"/{CONTROL_KEY}", 200)):
            url = f"{url_of(http).removesuffix(f'/{CONTROL_KEY}')}{key}{root}/resume"
            assert (await http.post(url, headers={"authorization": "Bearer agents"})).status_code == status


async def test_scores_at_a_temperature_are_refused_since_vllm_would_ignore_it(client, fleet):
    await fleet.start()
    async with trainers_gateway(fleet) as http:
        teacher = await asyncio.to_thread(VLLMClient, url_of(http))
        with pytest.raises(Exception, match=r"400.*cannot apply a temperature"):
            await asyncio.to_thread(teacher.get_sequence_logprobs, [[1, 2, 3]], [1], 2, temperature=2.0)
        scoring = {"prompt_logprobs": 0, "temperature": 0.7}
        chat = scoring | {"messages": [{"role": "user", "content": "x"}], "max_completion_tokens": 1}
        for path, body in {TOKENS: tokens_request(max_tokens=1, **scoring), "/v1/chat/completions": chat}.items():
            assert "cannot apply a temperature" in (await http.post(path, json=body)).text
        assert not await client.jobs()
        for allowed in ({"max_tokens": 2}, {"temperature": 0}, {"temperature": 1.0}, {"prompt_logprobs": None}):
            await http.post("/v1/completions", json={"prompt": "x", "max_tokens": 1} | scoring | allowed)
        assert len(await client.jobs()) == 4
