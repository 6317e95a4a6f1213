"""Every route of vLLM's server is served, or refused with a reason."""

import ast
import asyncio
import importlib.util
import json
from pathlib import Path

import httpx
import pytest

from rollq import Client
from rollq.gateway.app import ROUTES, main_app
from rollq.gateway.queues import Gateway
from rollq_schemas.limits import NEWEST_VLLM
from rollq_worker.engines.sim.engine import SimEngine
from scripts.official_vllm import folder_of
from tests.support.gateway import CONTROL_KEY, TOKENS, http_gateway, ok, tokens_request
from tests.support.servers import free_port
from tests.support.waiting import until, until_status
from tests.support.workers import BIN


def routes_of(package):
    """vLLM registers most routes only for some models and flags, so they are read from its source."""
    for file in (package / "entrypoints").rglob("*.py"):
        functions = (node for node in ast.walk(ast.parse(file.read_text())) if hasattr(node, "decorator_list"))
        for decorator in (one for function in functions for one in function.decorator_list):
            match decorator:
                case ast.Call(ast.Attribute(attr=method), [ast.Constant(str(path)), *_]) if path.startswith("/"):
                    yield {"websocket": "GET", "api_route": "GET"}.get(method, method.upper()), path


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_each_route_of_vllm_is_served_or_knowingly_refused(release):
    package = (
        Path(importlib.util.find_spec("vllm").origin).parent if release == "oldest" else folder_of(NEWEST_VLLM) / "vllm"
    )
    app = main_app(Gateway([Client()], None, 1), with_control=False)
    ours = {(method, route.path) for route in app.routes for method in route.methods}
    theirs = set(routes_of(package))
    assert len(theirs) > 55 and theirs - ours == set()


async def test_only_probes_answer_without_the_key(client):
    app, answering = main_app(Gateway([client], "secret", 1, control_key=CONTROL_KEY), with_control=True), set()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        for row in ROUTES:
            root = "/episodes/guessed" if row.access in ("agent", "reward") else ""
            for path in row.paths:
                if (await http.request(row.methods.split()[0], root + path)).status_code != 401:
                    answering.add(root + path)
    assert answering == {"/episodes", "/health", "/healthz", "/health_generate", "/ping", "/ready", "/readyz"}


class WithANewRoute(SimEngine):
    async def answer_at_once(self, path, query, body):
        status, text = await super().answer_at_once(path, query, body)
        return status, json.dumps(json.loads(text) | {"paths": {"/v9/novelty": {"post": {}}}})


async def test_what_the_gateway_tells_about_the_fleet_and_about_other_routes(client, fleet):
    for _ in range(2):
        await fleet.start(WithANewRoute)
    await client.pause()
    async with http_gateway(fleet) as http:
        (card,) = ok(await http.get("/v1/models"))["data"]
        info = ok(await http.get("/server_info?config_format=json"))
        assert card["max_model_len"] == info["vllm_config"]["model_config"]["max_model_len"] > 0
        assert ok(await http.get("/get_world_size/")) == {"world_size": 2}
        assert 'vllm:num_requests_waiting{engine="0"} 0' in ok(await http.get("/metrics"))
        paths = ok(await http.get("/openapi.json"))["paths"]
        assert TOKENS in paths and not {"/pause", "/v9/novelty", "/openapi.json"} & paths.keys()
        answers = {
            path: await http.post(path) for path in ("/v9/novelty", "/v9/typo", "/v1/models", "/scale_elastic_ep")
        }
        assert [answer.status_code for answer in answers.values()] == [501, 404, 405, 501]
        assert "upgrade rollq" in answers["/v9/novelty"].text and "start or stop" in answers["/scale_elastic_ep"].text


async def test_a_gateway_holds_more_requests_than_its_soft_limit_of_descriptors(client, fleet):
    command = [BIN / "rollq", "gateway", "--redis", fleet.url, "--queue", fleet.queue, "--port", port := free_port()]
    process = fleet.run(["sh", "-c", 'ulimit -Sn 40 && exec "$@"', "sh", *command])
    await until(lambda: "serving" in process.log, 60)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
        asking = asyncio.gather(*(http.post(TOKENS, json=tokens_request()) for _ in range(80)))
        await until_status(client, lambda status: status.queued == 80)
        await fleet.start()
        assert {answer.status_code for answer in await asking} == {200}
