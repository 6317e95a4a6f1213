import contextlib

import openai

from tests.support.servers import free_port
from tests.support.waiting import until
from tests.support.workers import BIN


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
    assert "Traceback" not in process.log, process.log
