"""The routes that change the fleet, and several queues and gateways, on the simulated engine."""

import asyncio
import shutil

import httpx
import pytest

from rollq import Client
from tests.support.gateway import AS_TRAINER, CONTROL_KEY, TOKENS, http_gateway, ok, tokens_request
from tests.support.servers import free_port
from tests.support.waiting import until_job, until_status
from tests.support.workers import BIN

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
LONG = tokens_request(max_tokens=300, ignore_eos=True) | {"request_id": "long"}


async def test_control_is_off_by_default_and_can_have_an_address_of_its_own(client, fleet):
    await fleet.start()
    async with http_gateway(fleet) as http:
        refused = await http.post("/pause")
        assert refused.status_code == 404 and "--control" in refused.text
    port = free_port()
    async with (
        http_gateway(fleet, "--api-key", "secret", "--control", "--control-port", port) as agents,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as trainer,
    ):
        assert (await agents.post("/pause", headers={"authorization": "Bearer secret"})).status_code == 404
        assert [(await agents.get(path)).status_code for path in ("/health", "/server_info")] == [200, 401]
        assert (await trainer.post("/pause", headers={"origin": "https://example.com"})).status_code == 403
        assert not (await client.status()).paused
        ok(await trainer.post(TOKENS, json=tokens_request()))
        assert ok(await trainer.post("/pause")) == {"status": "paused"} and (await client.status()).paused


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--control-port", 0], "add --control"),
        (["--control", "--api-key", "secret"], "needs a control key"),
        # Like many a machine's own name, this one is no loopback address as written.
        (["--control", "--control-host", "127.1"], "needs a control key"),
        (["--control-key", "hunter2"], "16 or more"),
        (["--control-key", "hunter2/hunter2/hunter2"], "16 or more"),
        (["--control-key", "hunter2" * 3, "--api-key", "hunter2" * 3], "must differ"),
    ],
)
async def test_a_gateway_does_not_start_with_control_that_agents_could_use(fleet, options, remedy):
    refused = fleet.run([BIN / "rollq", "gateway", "--redis", fleet.url, "--port", 0, *options])
    assert await refused.exit_status() == 2 and remedy in refused.log and "hunter2" not in refused.log


async def test_the_control_key_is_a_bearer_token_or_the_start_of_the_path(client, fleet):
    await fleet.start()
    async with http_gateway(fleet, "--control", "--control-key", CONTROL_KEY) as http:
        for path in ("/pause", f"/{CONTROL_KEY}x/pause", f"/{CONTROL_KEY[:-1]}/pause"):
            refused = await http.post(path)
            assert refused.status_code == 401 and "ROLLQ_CONTROL_KEY" in refused.text
        assert not (await client.status()).paused
        ok(await http.post("/pause", headers=AS_TRAINER))
        assert (await client.status()).paused
        ok(await http.post(f"/{CONTROL_KEY}/resume/"))
        ok(await http.post(f"/{CONTROL_KEY}{TOKENS}", json=tokens_request()))
        ok(await http.post("/episodes/one/v1/chat/completions", json=CHAT))
        leaked = await http.post(f"/{CONTROL_KEY}/episodes/one/v1/chat/completions", json=CHAT)
        assert leaked.status_code == 403 and "change the key" in leaked.text
        assert ok(await http.post(f"/{CONTROL_KEY}/episodes/one/finish", json={"reward": 1}))["reward"] == 1
        for path in ("", "/", "/openapi.json", "/server_info/", "/typo", "/typo/", "/pause", "/docs"):
            answer = await http.get(f"/{CONTROL_KEY}{path}")
            assert CONTROL_KEY not in f"{answer.headers} {answer.text}"
    apart = [
        "--control",
        "--control-key",
        CONTROL_KEY,
        "--control-host",
        "127.1",
        "--control-port",
        port := free_port(),
    ]
    async with http_gateway(fleet, *apart) as http, httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as trainer:
        assert (await http.post("/pause", headers=AS_TRAINER)).status_code == 404
        assert [(await trainer.post(path)).status_code for path in ("/resume", TOKENS)] == [401, 401]
        ok(await trainer.post(f"/{CONTROL_KEY}/resume"))


async def test_without_a_control_key_an_address_with_control_serves_no_episodes(client, fleet):
    await fleet.start()
    async with http_gateway(fleet, "--control") as http:
        for path in ("/episodes/one/v1/chat/completions", "/episodes/one/finish"):
            refused = await http.post(path, json=CHAT)
            assert refused.status_code == 404 and "ROLLQ_CONTROL_KEY" in refused.text
    assert await client.jobs() == []


async def test_two_gateways_pause_update_and_resume_under_a_running_request(client, fleet, checkpoint):
    for _ in range(2):
        await fleet.start(sim_step_ms=10, checkpoint_interval=0.02)
    async with http_gateway(fleet, "--control") as one, http_gateway(fleet, "--control") as other:
        asking = asyncio.create_task(one.post(TOKENS, json=LONG))
        updates = [
            ("mode=keep&clear_cache=false", "/update_weights", {"weight_dir": str(checkpoint)}),
            (
                "mode=keep",
                "/collective_rpc",
                {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint)}},
            ),
        ]
        for version, (how, path, body) in enumerate(updates, 1):
            before = (await until_job(client, "long", bool)).tokens
            await until_job(client, "long", lambda job, before=before: job.tokens > before + 10)
            ok(await one.post(f"/pause?{how}"))
            assert ok(await other.get("/is_paused")) == {"is_paused": True}
            ok(await other.post(path, json=body))
            assert {worker.version for worker in (await client.status()).workers} == {version}
            ok(await other.post("/update_weight_version", json={"new_version": f"step {version}"}))
            ok(await one.post("/resume"))
        spans = ok(await asking)["choices"][0]["weight_versions"]
        assert [span["version"] for span in spans] == ["0", "step 1", "step 2"]
        assert ok(await one.get("/weight_info")) == {"weight_version": "step 2"}
    assert [span.get("stale_cache", False) for span in spans] == [False, True, False]


async def test_waking_ends_a_pause_as_in_vllm_and_wrong_calls_change_nothing(client, fleet, tmp_path):
    await fleet.start()
    async with http_gateway(fleet, "--control") as http:
        for path in ("/pause?mode=abort&clear_cache=false", "/sleep?level=2&mode=keep", "/wake_up?tags=weights"):
            ok(await http.post(path))
        assert ok(await http.get("/is_sleeping")) == {"is_sleeping": True}
        ok(await http.post("/wake_up?tags=kv_cache"))
        assert ok(await http.post("/reset_prefix_cache?reset_running_requests=true")) == {"success": True}

        wrong = [
            ("/pause?mode=kep", None, 400, "kep"),
            ("/pause?clear_cash=false", None, 400, "clear_cash"),
            ("/sleep?level=3", None, 400, "level"),
            ("/wake_up?tags=wieghts", None, 400, "wieghts"),
            ("/update_weights", {}, 400, "update_info"),
            ("/update_weights", {"weight_dir": str(tmp_path / "absent")}, 500, "no folder"),
            ("/update_weights", {"update_info": {}}, 500, "/start_weight_update"),
            ("/start_weight_update", None, 400, "/init_weight_transfer_engine"),
            (
                "/init_weight_transfer_engine",
                {"init_info": {"rank_offset": 1, "world_size": 3}},
                400,
                "/get_world_size",
            ),
            ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 2}}, 500, "checkpoint"),
            ("/collective_rpc", {"method": "shutdown"}, 500, "--allow-rpc"),
            ("/v1/load_lora_adapter", {"lora_name": "a\nb", "lora_path": "x"}, 400, "control character"),
            ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path / "absent")}, 400, "no folder"),
            ("/v1/load_lora_adapter", {"lora_name": "simulated", "lora_path": "x"}, 400, "base model"),
            ("/v1/unload_lora_adapter", {"lora_name": "a"}, 404, "cannot be found"),
            ("/fetch_weights", {}, 501, "checked load"),
        ]
        for path, body, status, cause in wrong:
            response = await http.post(path, json=body)
            assert response.status_code == status and cause in response.json()["error"]["message"], response.text
        assert (await http.post(TOKENS, json=tokens_request())).headers["x-rollq-versions"] == "0"


async def test_an_accepted_request_outlives_the_unloading_of_its_adapter(client, fleet, checkpoint):
    await fleet.start()
    async with http_gateway(fleet, "--control") as http, http_gateway(fleet) as other:
        for name in ("used", "idle"):
            ok(await http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(checkpoint)}))
        again = {"lora_name": "used", "lora_path": str(checkpoint)}
        ok(await http.post("/v1/load_lora_adapter", json=again))
        again["lora_path"] = str(shutil.copytree(checkpoint, checkpoint.with_name("another")))
        assert "already been loaded" in (await http.post("/v1/load_lora_adapter", json=again)).text
        ok(await http.post("/v1/load_lora_adapter", json=again | {"load_inplace": True}))
        ok(await http.post("/load_lora_adapter", json=again | {"lora_name": "idle"}))
        assert (await client.status()).adapters == {"idle": 5, "used": 4}

        ok(await http.post("/pause?mode=keep"))
        asking = asyncio.create_task(other.post(TOKENS, json=LONG | {"model": "used"}))
        await until_job(client, "long", bool)
        for name in ("used", "idle"):
            ok(await http.post("/v1/unload_lora_adapter", json={"lora_name": name}))
        for path in (TOKENS, "/v1/completions"):
            assert (await http.post(path, json=tokens_request() | {"model": "used"})).status_code == 404
        assert [card["id"] for card in ok(await other.get("/v1/models"))["data"]] == ["simulated"]
        assert (await until_status(client, lambda status: "idle" not in status.adapters)).adapters == {"used": 4}
        ok(await http.post("/resume"))
        answer = await asking
        assert (ok(answer)["model"], answer.headers["x-rollq-adapter-version"]) == ("used", "4")
        await until_status(client, lambda status: not status.adapters)


async def test_the_model_chooses_among_several_queues(server, client, fleet, checkpoint):
    await fleet.start(model="policy")
    name = f"judge-{fleet.queue}"
    async with Client(server.url, name) as judge, http_gateway(fleet, "--queue", name, "--control") as http:
        assert name in (await http.get("/health")).text
        await fleet.start(queue=name, model="judge")
        await judge.load_adapter("strict", 1, checkpoint)
        cards = ok(await http.get("/v1/models"))["data"]
        assert [card["id"] for card in cards] == ["simulated:policy", fleet.queue, "simulated:judge", name, "strict"]
        for model, queue in {
            None: client,
            "simulated:policy": client,
            "simulated:judge": judge,
            name: judge,
            "strict": judge,
        }.items():
            response = await http.post(TOKENS, json=tokens_request() | {"model": model})
            assert (await queue.result(response.headers["x-request-id"])).adapter == (
                model if model == "strict" else None
            )
        assert (await http.post("/v1/completions", json={"model": "neither", "prompt": "x"})).status_code == 404
        ok(await http.post("/pause"))
        ok(await http.post(TOKENS, json=tokens_request() | {"model": "simulated:judge"}))
        assert [(await one.status()).paused for one in (client, judge)] == [True, False]


async def test_a_request_waits_for_its_own_queue_where_a_later_one_has_the_same_model(client, fleet):
    await fleet.start(queue=(name := f"reference-{fleet.queue}"))
    async with http_gateway(fleet, "--queue", name) as http:
        asking = asyncio.create_task(http.post(TOKENS, json=LONG | {"model": "simulated"}))
        ok(await http.post(TOKENS, json=tokens_request() | {"model": name}))
        await fleet.start()
        ok(await asking)
    assert [job.id for job in await client.jobs()] == ["long"]
