import asyncio
import json
import re
import shlex
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollq import Client, Job, Sampling
from rollq_worker.settings import StartupError, load_settings
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import until, until_status
from tests.support.workers import Fleet

ROOT = Path(__file__).parents[2]
MANUAL = "".join((ROOT / "docs/reference" / page).read_text() for page in ("metrics.md", "redis.md"))


def get(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}"
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(s.name, s.labels.get("state")): s.value for family in families for s in family.samples}


async def test_metrics_and_probes(tmp_path, queue, checkpoint):
    port = free_port()
    with RedisServer(tmp_path / "redis") as server:
        async with Client(server.url, queue) as client, Fleet(server.url, queue, tmp_path) as fleet:
            await fleet.spawn(client, metrics=port, sim_cache_tokens=4096)
            await client.generate(["a", "b"], Sampling(max_tokens=5), timeout=30)
            await client.submit(Job(prompt="later", min_version=1))
            metrics = scrape(port)
            assert metrics["rollq_queue_jobs", "done"] == 2
            assert metrics["rollq_queue_tokens_total", None] == 10
            assert metrics["rollq_queue_backlog_jobs", None] == metrics["rollq_worker_state", "serving"] == 1
            assert ("python_info", None) in metrics, "the default registry, which holds vLLM's metrics"

            names = {name for name, _ in metrics if name.startswith("rollq_")}
            assert set(re.findall(r"`(rollq_(?:queue|worker)_\w+)", MANUAL)) == {*names, "rollq_queue_lagging_worker"}
            dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
            queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
            assert set() < set(re.findall(r"rollq_\w+", queries)) <= names

            await client.update_weights(1, f"file://{checkpoint}")
            metrics = scrape(port)
            assert metrics["rollq_worker_update_bytes", None] == (checkpoint / "config.json").stat().st_size
            assert metrics["rollq_worker_update_load_seconds", None] > 0 == metrics["rollq_queue_update_refused", None]

            await until_status(client, lambda status: status.done == 3)
            await client.pause()
            await client.submit(Job(prompt="held"))
            assert scrape(port)["rollq_queue_backlog_jobs", None] == 0
            assert (get(port, "/readyz"), get(port, "/")[0]) == ((200, "paused\n"), 404)
            server.kill()
            assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
            assert scrape(port)["rollq_worker_redis_up", None] == 0
            server.start()


def test_metrics_are_on_loopback_with_a_port_for_each_replica():
    assert load_settings(["--metrics", "9400"], {}).metrics_address == ("127.0.0.1", range(9400, 9401))
    assert load_settings(["--metrics", "[::]:9400-9401"], {}).metrics_address == ("::", range(9400, 9402))
    with pytest.raises(StartupError, match="for each replica"):
        load_settings(["--metrics", "9400", "--replicas", "2"], {})


async def test_json_logs_name_jobs_and_hold_prompts_on_request(client, fleet):
    worker = await fleet.spawn(client, log_format="json", log_prompts=12, slow_job=0.1, sim_step_ms=1000)
    await client.submit([Job(id="slow", prompt="\x1b[2Jsecret and more", n=2), Job(id="bad", prompt=[999_999])])
    await until(lambda: "has run for" in worker.log and "failed" in worker.log)
    lines = [json.loads(line) for line in worker.log.splitlines()]
    prompt, slow = (line["message"] for line in lines if line.get("job") == "slow")
    assert prompt.endswith(r"prompt: \x1b[2Jsecr…")
    assert "has run for" in slow
    assert [line["level"] for line in lines if line.get("job") == "bad"] == ["warning"]


async def test_logs_are_quiet_and_other_output_can_go_to_a_file(client, fleet, tmp_path):
    # Writes to the descriptors, as vLLM's processes do.
    noise = "import atexit, os; atexit.register(lambda: (os.write(1, b'out'), os.write(2, b'err')))"
    (tmp_path / "sitecustomize.py").write_text(noise)
    worker = await fleet.spawn(client, engine_log=tmp_path / "engine.log", environment={"PYTHONPATH": str(tmp_path)})
    await client.generate(["secret"] * 20, timeout=30)
    worker.stop()
    # The reaper ends first. It has no standard output, so it adds only to the errors.
    assert (tmp_path / "engine.log").read_text() == "err" + "outerr"
    (line,) = worker.log.splitlines()
    assert "serves simulated" in line


async def test_every_redis_cli_recipe(server, client, fleet, queue):
    recipes = dict(re.findall(r"^# (.+)\n(redis-cli .+)", MANUAL, re.MULTILINE))

    async def run(title):
        _, *arguments = shlex.split(
            recipes.pop(title).replace("{default}", f"{{{queue}}}").replace("WORKER", worker.id)
        )
        command = ["redis-cli", "-u", server.url, *arguments]
        return (await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=30)).splitlines()

    worker = await fleet.start()
    await run("Pause")
    await until_status(client, lambda status: status.paused and status.workers[0].state == "paused")
    batch = await client.submit(Job(id="my-job", prompt="x", sampling=Sampling(max_tokens=3)))
    assert (await run("Count jobs by state"))[:2] == ["1", ""]
    assert (await run("Follow one job"))[0] == "queued"
    assert json.loads((await run("Read a job's settings as JSON"))[0]) == {"max_tokens": 3}
    assert await run("List workers") == [worker.id]
    assert json.loads((await run("Read a worker's last report as JSON"))[0])["state"] == "paused"
    await run("Resume")
    assert (await batch.results(30))[0].status == "done"
    assert "my-job" in await run("See the latest endings")
    assert not recipes
