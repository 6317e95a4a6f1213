"""What the gateway makes of vLLM's descriptions of itself. A simulated worker gives them in vLLM's form."""

import asyncio
import json

from rollq_schemas.queue.control import Control
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request

BODY = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/GenerateRequest"}}}}
SETTINGS = {"properties": {"max_tokens": {}, "thinking_token_budget": {}}}
ANSWERS = {
    "/openapi.json": {
        "paths": {TOKENS: {"post": {"requestBody": BODY}}},
        "components": {"schemas": {"GenerateRequest": {"properties": {"sampling_params": SETTINGS}}}},
    },
    "/server_info": {
        "vllm_config": "model='m'",
        "system_env": {"torch_version": "2", "env_vars": "AZURE_STORAGE_ACCOUNT_KEY=hunter2\n"},
    },
}


class Describing(SimEngine):
    async def answer_at_once(self, path, query, body):
        return 200, json.dumps(ANSWERS[path])


async def test_a_sampling_setting_that_vllm_would_ignore_is_refused_before_anything_runs(client, fleet):
    async with http_gateway(fleet) as http:
        early = asyncio.create_task(http.post(TOKENS, json=tokens_request(max_new_tokens=2)))
        assert (await http.get("/health")).status_code == 503
        await fleet.start(Describing)
        streamed = await http.post(TOKENS, json=tokens_request(max_new_tokens=2) | {"stream": True})
        for response in (await early, streamed):
            assert response.status_code == 400 and "no sampling setting max_new_tokens" in response.text
        assert await client.jobs() == []

        ok(await http.post(TOKENS, json=tokens_request(max_new_tokens=None)))
        await http.post(TOKENS, json=tokens_request(thinking_token_budget=2))
    # The setting that vLLM knows went on to the worker.
    assert len(await client.jobs()) == 2


async def test_server_info_does_not_show_the_workers_environment(fleet):
    await fleet.start(Describing)
    async with http_gateway(fleet) as http:
        assert ok(await http.get("/server_info")) == {"vllm_config": "model='m'", "system_env": {"torch_version": "2"}}


async def test_the_workers_environment_does_not_reach_redis(fleet, monkeypatch):
    sent, send_reply = [], Control.send_reply

    async def recording(self, *arguments):
        sent.append(repr(arguments))
        await send_reply(self, *arguments)

    monkeypatch.setattr(Control, "send_reply", recording)
    await fleet.start(Describing)
    async with http_gateway(fleet) as http:
        ok(await http.get("/server_info"))
    (reply,) = sent
    assert "torch_version" in reply and "hunter2" not in reply
