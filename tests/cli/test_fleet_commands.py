import json
import re
import signal

import pytest
from msgspec.structs import replace

from rollq import Job, Sampling
from rollq_schemas.control import Model
from rollq_schemas.queue import Queue
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.servers import RedisServer
from tests.support.waiting import until_status

pytestmark = pytest.mark.slow

NASTY = "[bold]x\x1b[2J\x1b]0;title\x07"


async def test_controls(rollq, client, fleet, checkpoint):
    first, second = await fleet.start(), await fleet.start()

    async def states():
        return {worker.id: worker.state for worker in (await client.status()).workers}

    assert (await rollq("pause", "--worker", first.id, "--json")).json["workers"] == [first.id]
    assert await states() == {first.id: "paused", second.id: "serving"}
    await rollq("resume", "--worker", first.id)
    await rollq("sleep", "--level", 2)
    assert set((await states()).values()) == {"asleep"}
    await rollq("wake")
    assert "version 3 on 2 workers" in (await rollq("update-weights", 3, checkpoint, "--mode", "interrupt")).out
    await rollq("adapter", "load", "math", 7, checkpoint)
    (result,) = await client.generate(["hi"], adapter="math", timeout=30)
    assert (result.rollouts[0].versions[0].version, result.adapter_version) == (3, 7)
    await rollq("adapter", "unload", "math")
    assert (await client.status()).adapters == {}
    assert "rollback" in (await rollq("update-weights", 2, checkpoint, status=2)).err
    assert (await rollq("health", "--json")).json == {first.id: None, second.id: None}
    assert "--allow-rpc" in (await rollq("rpc", "anything", "--args", "[1]", status=2)).err


async def test_status_shows_each_update_with_its_fate_and_its_cost(rollq, client, fleet, checkpoint):
    await fleet.start()
    await rollq("update-weights", 1, checkpoint, "--mode", "interrupt", "--keep-cache")
    assert (await client._queue.control.read()).weights.keep_cache
    await rollq("update-weights", 2, checkpoint / NASTY, "--no-wait")
    await until_status(client, lambda status: status.refusal)
    await client.submit(Job(prompt="x", min_version=2))
    await until_status(client, lambda status: status.held_back)
    shown = (await rollq("status")).out
    assert "for a version above 1\n" in shown and shown.count("every worker refused") == 1
    assert "every worker refused version 2: there is no folder" in shown and "\x1b" not in shown
    assert re.search(r"v2 +refused +checkpoint +0 .*\n *v1 +in force +checkpoint +1 +\d+ bytes( +\d\.\d\d s){3}", shown)
    # Nothing is folded in a pipe, though COLUMNS is 80.
    assert (await client.status()).refusal in shown.splitlines()
    report = (await rollq("status", "--json")).json
    assert [entry["fate"] for entry in report["publications"]] == ["refused", "in_force", "replaced"]


async def test_a_worker_of_an_older_release_is_named_and_is_not_healthy(rollq, client, fleet, monkeypatch):
    new, old = await fleet.start(), await fleet.start()
    honest = old._claims._report
    monkeypatch.setattr(old._claims, "_report", lambda: replace(honest(), release=0))
    await until_status(client, lambda status: status.outdated)
    assert await client.health() == {new.id: None, old.id: "it runs an older release of rollq than others; stop it"}
    assert f"{old.id} runs an older release" in (await rollq("status")).out


async def test_engine_commands_reach_the_worker_that_is_named(rollq, fleet):
    calls = []

    class Maintained(SimEngine):
        async def note(self, *arguments, **options):
            calls.append((arguments, options))

        reset_prefix_cache = profile = ping = rpc = note

    worker = await fleet.start(Maintained)
    for command in (["reset-prefix-cache"], ["profile", "start"], ["profile", "stop"]):
        await rollq(*command, "--worker", worker.id)
    assert len(calls) == 3


async def test_configure(rollq, client):
    limits = (await rollq("configure", "--result-budget", "1.5GiB", "--max-queued", 9, "--json")).json
    settings = (await client.status()).settings
    assert (settings.result_budget, settings.max_queued, limits["max_queued"]) == (3 * 2**29, 9, 9)


async def test_status_says_why_nothing_moves_and_then_how_long_it_takes(rollq, client, fleet):
    await client.submit(Job(prompt="x", sampling=Sampling(max_tokens=20), tag="[red]") for _ in range(500))
    shown = (await rollq("status")).out
    assert all(part in shown for part in ("500 queued", "no live worker", "[red]"))
    worker = await fleet.start(slots=2, sim_step_ms=10)
    top = await rollq.start("top", "--json", "--interval", 0.1)
    while (look := json.loads(await top.stdout.readline()))["seconds_left"] is None:
        assert look["queued"]
    assert look["tokens_per_second"] > 0
    lines = (await rollq("status")).out.splitlines()
    assert any(line.split()[:3] == [worker.id, "serving", "0"] for line in lines)
    top.send_signal(signal.SIGINT)
    assert (await rollq.finish(top)).status == 130


async def test_show_spells_out_escape_codes_and_leaves_the_result_unread(rollq, client, fleet):
    await client.submit(Job(id="a", prompt=NASTY, sampling=Sampling(max_tokens=2, allowed_token_ids=[27])))
    waiting = (await rollq("show", "a")).out
    await fleet.start()
    unread = (await until_status(client, lambda status: status.done)).unread_bytes
    shown = waiting + (await rollq("show", "a")).out
    assert r"[bold]x\x1b[2J\x1b]0;title\x07" in shown
    assert r"(2 tokens, length) \x1b\x1b" in shown
    assert "\x1b" not in shown
    job = (await rollq("show", "a", "--json")).json
    assert (job["prompt"], job["result"]["rollouts"][0]["token_ids"]) == (list(NASTY.encode()), [27, 27])
    assert (await client.status()).unread_bytes == unread > 0
    assert "has no job b" in (await rollq("show", "b", status=2)).err


async def test_cancel_retry_and_purge(rollq, client, fleet):
    await fleet.start(sim_step_ms=1000)
    await client.submit(Job(id=id, prompt="x", tag=id[0]) for id in ("a1", "a2", "b1"))
    await until_status(client, lambda status: status.running == 3)
    assert "say which jobs" in (await rollq("purge", status=2)).err
    assert (await rollq("cancel", "--tag", "a")).out == "2 jobs cancelled\n"
    assert [job["id"] for job in (await rollq("jobs", "--state", "cancelled", "--json")).json] == ["a1", "a2"]
    assert (await rollq("retry", "a1", "b1")).out.startswith("1 job retried; only failed")
    assert (await rollq("purge", "--all", "--json")).json == {"purged": 1}
    assert {job.id: job.run for job in await client.jobs()} == {"a1": 2, "b1": 1}


async def test_doctor_names_remedies_and_no_password(rollq, tmp_path):
    # A package of this name in the working folder stands in for a broken install, and imports at once.
    (tmp_path / "vllm.py").write_text("raise ImportError('libcuda is missing')")
    options = ("--appendonly", "no", "--maxmemory-policy", "allkeys-lru", "--requirepass", "hunter2")
    with RedisServer(tmp_path / "redis", *options) as server:
        url = server.url.replace("//", "//:hunter2@")
        outcome = await rollq.finish(await rollq.start("doctor", "--json", "--redis", url))
        status = await rollq("status", "--redis", url)
    assert "0 queued" in status.out and "set appendonly yes" in status.err
    checks = {check["message"]: check["level"] for check in outcome.json}
    remedies = ("set maxmemory-policy noeviction", "set appendonly yes", "start one with `rollq worker`")
    levels = [level for remedy in remedies for message, level in checks.items() if remedy in message]
    assert levels == ["problem", "problem", "warning"]
    assert any("libcuda is missing" in message or "not installed" in message for message in checks)
    gone = await rollq("doctor", "--redis", url, status=1)
    assert "cannot reach Redis" in gone.out
    assert "hunter2" not in outcome.out + outcome.err + gone.out + gone.err


async def test_no_command_shows_the_login_or_the_query_of_a_url(rollq, client, fleet):
    url = "https://SECRET@host.invalid/model?sig=SECRET"
    worker = await fleet.start(model=url)
    # A worker that starts from a URL records it, so that others can fetch version 0.
    await Queue(fleet.url, "other", 5).control.join(
        Model(url, "0" * 32, "simulated"), replace(worker._model.weights, source=url), "pin"
    )
    outcomes = [
        await rollq("status", "--json"),
        await rollq("status", "--json", "--queue", "other"),
        await rollq("status", url, status=2),
        await rollq("status", "--redis", fleet.url.replace("//", "//SECRET:SECRET SECRET@"), status=2),
    ]
    for outcome in outcomes:
        assert "***@" in outcome.out + outcome.err and "SECRET" not in outcome.out + outcome.err


async def test_help_loads_nothing_heavy_and_completion_knows_the_commands(rollq):
    imports = (await rollq("--help", PYTHONPROFILEIMPORTTIME="1")).err
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "vllm", "arq", "pyarrow", "fsspec", "rollq_worker"}
    assert "--slots" in (await rollq("worker", "--help")).out
    completing = {"_ROLLQ_COMPLETE": "complete_bash", "COMP_WORDS": "rollq re", "COMP_CWORD": "1"}
    assert set((await rollq(**completing)).out.split()) == {"resume", "retry", "reset-prefix-cache", "report"}
