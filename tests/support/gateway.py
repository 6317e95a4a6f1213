import contextlib

import httpx
import openai

from tests.support.servers import free_port
from tests.support.waiting import until
from tests.support.workers import BIN

TOKENS = "/inference/v1/generate"
CONTROL_KEY = "the-trainers-own-key"
AS_TRAINER = {"authorization": f"Bearer {CONTROL_KEY}"}


@contextlib.asynccontextmanager
async def gateway(fleet, *options, api_key="unused"):
    """The official client, on a `rollq gateway` process in front of the fleet's queue."""
    port = free_port()
    process = fleet.run(
        [BIN / "rollq", "gateway", "--redis", fleet.url, "--queue", fleet.queue, "--port", port, *options]
    )
    await until(lambda: "serving" in process.log or process.process.poll() is not None, 60)
    async with openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key, max_retries=0, timeout=120
    ) as client:
        yield client
    process.stop()
    assert "Traceback" not in process.log and CONTROL_KEY not in process.log, process.log


def root(api):
    return str(api.base_url).removesuffix("/v1/")


@contextlib.asynccontextmanager
async def http_gateway(fleet, *options):
    """The same with a plain HTTP client."""
    async with gateway(fleet, *options) as api, httpx.AsyncClient(base_url=root(api), timeout=200) as http:
        yield http


@contextlib.asynccontextmanager
async def trainers_gateway(fleet, *options):
    """The same at the URL that a trainer gets, which holds the control key."""
    async with http_gateway(fleet, "--control", "--control-key", CONTROL_KEY, "--api-key", "agents", *options) as http:
        http.base_url = f"{url_of(http)}/{CONTROL_KEY}"
        yield http


def url_of(http):
    return str(http.base_url).rstrip("/")


def ok(response):
    assert response.status_code == 200, response.text
    return response.json() if "json" in response.headers.get("content-type", "") else response.text


def tokens_request(prompt=(1, 2, 3), **sampling):
    return {"token_ids": [int(token) for token in prompt], "sampling_params": {"max_tokens": 4} | sampling}
