"""The gateway as a server: its start, its end, its probes, its metrics, and clients that do not read."""

import asyncio
import signal
import socket

import httpx
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agents import user
from tests.support.gateway import TOKENS, http_gateway, tokens_request
from tests.support.servers import Proxy, free_port
from tests.support.waiting import until, until_status
from tests.support.workers import BIN

pytestmark = pytest.mark.slow


async def metrics(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


async def statuses(http):
    return [(await http.get(path)).status_code for path in ("/healthz", "/readyz", "/health")]


async def test_it_waits_for_redis_and_its_probes_say_what_it_can_do(server, fleet, queue):
    async with Proxy(server.port) as link, httpx.AsyncClient(timeout=30) as http:
        link.is_down, port = True, free_port()
        process = fleet.run([BIN / "rollq", "gateway", "--redis", link.url, "--queue", queue, "--port", port])
        http.base_url = f"http://127.0.0.1:{port}"
        await until(lambda: "still trying" in process.log, 60)
        assert await statuses(http) == [200, 503, 503] and (await metrics(http))["rollq_gateway_redis_up",] == 0
        link.is_down = False
        await until(lambda: "serving" in process.log)
        assert await statuses(http) == [200, 200, 503]
        await fleet.start()

        async def is_healthy():
            return await statuses(http) == [200, 200, 200]

        await until(is_healthy)


async def test_sigterm_lets_the_requests_in_flight_finish(client, fleet):
    await fleet.start()
    await client.pause()
    async with http_gateway(fleet) as http:
        bodies = [(TOKENS, tokens_request())] * 10
        bodies += [(f"/episodes/{id}/v1/chat/completions", {"messages": [user("hi")]}) for id in range(10)]
        answers = asyncio.gather(*(http.post(path, json=body) for path, body in bodies))
        await until_status(client, lambda status: status.queued == 20)
        (process := fleet.processes[-1]).signal(signal.SIGTERM)
        await until(lambda: "waiting for 20 requests" in process.log)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", http.base_url.port))

        await until(is_closed)
        await client.resume()
        assert [answer.status_code for answer in await answers] == [200] * 20
        await process.exit_status()
    await (episode := await client.episode("3")).finish(1)
    assert episode.reward == 1


async def test_it_counts_requests_errors_and_time_without_a_strangers_labels(fleet, queue):
    await fleet.start()
    async with http_gateway(fleet, "--queue", "second") as http:
        await http.post(TOKENS, json=tokens_request())
        await http.post(TOKENS, content=b"{")
        await http.post("/episodes/secret/v1/chat/completions", json={"messages": [user("hi")]})
        await http.get("/secret")
        found = await metrics(http)
    requests = {key[1:]: value for key, value in found.items() if key[0] == "rollq_gateway_requests_total"}
    assert requests.items() >= {(TOKENS, "200"): 1, (TOKENS, "400"): 1}.items() and "secret" not in str(found)
    assert (
        requests["/episodes/ID/v1/chat/completions", "200"] == found["rollq_gateway_errors_total", "unknown_url"] == 1
    )
    assert found["rollq_gateway_request_seconds_count", TOKENS] == 2
    assert (found["rollq_queue_workers", queue], found["rollq_queue_workers", "second"]) == (1, 0)


async def test_a_client_that_never_reads_is_dropped_and_a_slow_one_is_not(fleet):
    await fleet.start(sim_experts="48x8x128")
    body = msgspec.json.encode(tokens_request(prompt=[1] * 30_000))
    request = f"POST {TOKENS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
    async with http_gateway(fleet, "--timeout", 2) as http:
        (_, idle), (reader, slow) = [await asyncio.open_connection("127.0.0.1", http.base_url.port) for _ in range(2)]
        for writer in (idle, slow):
            writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        size = int(head.partition(b"content-length: ")[2].split()[0])
        assert size > 10**7
        for _ in range(40):
            await reader.readexactly(size // 40)
            await asyncio.sleep(0.1)
        await until(lambda: "dropping a client" in fleet.processes[-1].log)
        assert (await metrics(http))["rollq_gateway_dropped_clients_total",] == 1
        idle.close()
        slow.close()
