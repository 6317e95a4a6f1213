"""Requests that a trainer ends with their tokens so far, and AReaL's routes, on the simulated engine."""

import asyncio
import base64
import io
import shutil
import signal

import httpx
import numpy as np
import pytest
import redis

from rollq import Job, Sampling
from rollq.gateway.app import main_app
from rollq.gateway.queues import Gateway
from tests.control.test_named_adapters import save
from tests.support.audit import audit, own_folder
from tests.support.gateway import AS_TRAINER, CONTROL_KEY, TOKENS, ok, tokens_request
from tests.support.resuming import events_of
from tests.support.waiting import until_job

ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "logprobs": 0, "seed": 1}
SLOWLY = {"sim_step_ms": 5, "checkpoint_interval": 0.02}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 200}


@pytest.fixture
async def gateways(client):
    """Two gateways in this process, which know of each other only through Redis."""
    apps = [main_app(Gateway([client], None, 30, control_key=CONTROL_KEY), with_control=True) for _ in range(2)]
    transports = [httpx.ASGITransport(app) for app in apps]
    return [httpx.AsyncClient(transport=one, base_url="http://localhost", headers=AS_TRAINER) for one in transports]


async def ask(client, http, id, *, until_tokens=0, stream=False, **sampling):
    body = tokens_request(**ENDLESS | sampling) | {"request_id": id, "stream": stream}
    asking = asyncio.create_task(http.post(TOKENS, json=body))
    await until_job(client, id, lambda job: job.tokens >= until_tokens)
    return asking


def samples_of(response):
    """Each sample's tokens and its last choice, whether or not the answer was streamed."""
    answer = ok(response)
    choices = [
        one for event in (events_of(answer) if isinstance(answer, str) else [answer]) for one in event["choices"]
    ]
    by_index = [[one for one in choices if one["index"] == index] for index in sorted({c["index"] for c in choices})]
    assert all([one["finish_reason"] for one in own] == [None] * (len(own) - 1) + ["abort"] for own in by_index)
    return [([token for one in own for token in one["token_ids"]], own[-1]) for own in by_index]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_pause_ends_running_and_waiting_requests_and_holds_new_ones(client, fleet, gateways, stream):
    await fleet.start(slots=2, sim_experts="3x2x8", **SLOWLY)
    one, other = gateways
    running = await ask(client, other, "running", n=2, stream=stream, until_tokens=10)
    waiting = [await ask(client, other, f"waiting{index}", n=2, stream=stream) for index in range(70)]
    ok(await one.post("/pause"))
    assert {job.state for job in await client.jobs()} == {"expired"}

    result = await client.result("running")
    audit(result, 1, experts=8)
    assert result.error.code == "aborted"
    for (tokens, last), rollout in zip(samples_of(await running), result.rollouts, strict=True):
        assert tokens == rollout.token_ids.tolist() != []
        assert last["weight_versions"] == [{"version": "0", "start": 0, "end": len(tokens)}]
        assert np.array_equal(np.load(io.BytesIO(base64.b64decode(last["routed_experts"]))), rollout.experts)
    for response in await asyncio.gather(*waiting):
        assert ("event-stream" in response.headers["content-type"]) == stream
        assert [tokens for tokens, _ in samples_of(response)] == [[], []]

    held = await ask(client, one, "held", max_tokens=3)
    ok(await other.post("/resume"))
    assert ok(await held)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("is_published", [True, False])
async def test_an_adapters_requeued_request_keeps_its_tokens_and_frees_its_share(
    client, fleet, gateways, checkpoint, is_published
):
    await fleet.start(adapters=str(checkpoint.parent), **SLOWLY)
    save(checkpoint.with_name("a"), 1)
    if is_published:
        await client.load_adapter("a", 1, checkpoint)
    body = tokens_request(**ENDLESS) | {"model": "a", "request_id": "cut"}
    asking = asyncio.create_task(gateways[0].post(TOKENS, json=body))
    await until_job(client, "cut", lambda job: job.tokens >= 10)
    await client.pause("handback")
    ok(await gateways[0].post("/pause"))
    assert len(samples_of(await asking)[0][0]) >= 10
    with redis.Redis.from_url(fleet.url) as raw:
        assert not any(map(int, raw.hvals(f"rollq:{{{fleet.queue}}}:busy")))


async def test_the_jobs_and_episodes_of_other_clients_are_never_cut(client, fleet, gateways):
    await fleet.start(**SLOWLY)
    http, _ = gateways
    batch = await client.submit(Job(id="own", prompt=[1], sampling=Sampling(max_tokens=200, ignore_eos=True, seed=1)))
    call = asyncio.create_task(http.post("/episodes/one/v1/chat/completions", json=CHAT, headers={"authorization": ""}))
    await fleet.until_running(2)
    assert ok(await http.post("/abort_requests", json={"request_ids": ["own"]}))["aborted"] == 0
    ok(await http.post("/pause"))
    assert [job.state for job in await client.jobs()] == ["running"] * 2
    ok(await http.post("/resume"))
    (result,) = await batch.results(30)
    audit(result, 1)
    assert (result.status, result.rollouts[0].token_count) == ("done", 200)
    assert ok(await call)["choices"][0]["finish_reason"] != "abort"


async def test_a_session_with_an_aborted_turn_gets_no_reward(client, fleet, gateways):
    await fleet.start(**SLOWLY)
    http, session = gateways[0], {"x-session-id": "s"}
    ok(await http.post("/v1/chat/completions", json=CHAT | {"max_tokens": 2}, headers=session))
    body = {"messages": [{"role": "user", "content": "more"}], "max_tokens": 4000}
    call = asyncio.create_task(http.post("/v1/chat/completions", json=body, headers=session))
    await fleet.until_running(1)
    ok(await http.post("/pause"))
    assert ok(await call)["choices"][0]["finish_reason"] == "abort"
    await http.post("/episodes/s/finish", json={"reward": 1})
    episode = await client.episode("s")
    assert (len(episode.turns), episode.reward, episode.error.code) == (1, None, "aborted")


async def test_the_request_of_a_dead_worker_ends_with_its_stored_tokens(client, fleet, gateways):
    doomed = await fleet.spawn(client, lease=1, **SLOWLY)
    asking = await ask(client, gateways[0], "orphan", until_tokens=10)
    doomed.signal(signal.SIGKILL)
    ok(await gateways[1].post("/pause"))
    await fleet.start(lease=1)
    ((tokens, _),) = samples_of(await asking)
    audit(result := await client.result("orphan"), 1)
    assert tokens == result.rollouts[0].token_ids.tolist() and len(tokens) >= 10


async def test_requests_are_aborted_by_id_or_by_a_sleep(client, fleet, gateways):
    await fleet.start(**SLOWLY)
    http, _ = gateways
    named, by_answer, spared = [await ask(client, http, id, until_tokens=1) for id in ("a", "c-7", "c")]
    texts = asyncio.create_task(http.post("/generate", json={"prompts": ["x", "y"], "ignore_eos": True}))
    await fleet.until_running(5)
    wanted = {"request_ids": ["a", "cmpl-c-7", "unknown"]}
    assert ok(await http.post("/abort_requests", json=wanted)) == {"status": "aborted", "aborted": 2}
    assert samples_of(await named) and samples_of(await by_answer) and not spared.done()
    ok(await http.post("/sleep"))
    assert samples_of(await spared)[0][0]
    for (output,) in (group["outputs"] for group in ok(await texts)["results"]):
        assert output["finish_reason"] == "abort" and isinstance(output["text"], str)

    held, asleep = await ask(client, http, "held", max_tokens=3), await ask(client, http, "asleep")
    ok(await http.post("/abort_requests", json={"request_ids": ["asleep"]}))
    assert samples_of(await asleep)[0][0] == []
    ok(await http.post("/wake_up"))
    assert ok(await held)["choices"][0]["finish_reason"] == "length"


async def test_areals_updates_outlive_their_folders_and_are_loaded_once(client, fleet, gateways, tmp_path):
    first = await fleet.start(**SLOWLY)
    (saved := tmp_path / "saved").mkdir()
    for version in (1, 2):
        running = await ask(client, gateways[0], f"running{version}", until_tokens=1)
        # AReaL sends each call to all its addresses at once.
        await to_all(gateways, "/areal_pause_generation")
        assert samples_of(await running)[0][0]
        held = await ask(client, gateways[1], f"held{version}", max_tokens=3)
        folder = shutil.copytree(own_folder(tmp_path, version), saved / f"trial{version}" / "weight_update")
        await to_all(gateways, "/areal_update_weights", model_path=str(folder))
        shutil.rmtree(folder)
        await to_all(gateways, "/areal_continue_generation")
        assert ok(await held)["choices"][0]["weight_versions"] == [{"version": str(version), "start": 0, "end": 3}]
    assert len([*saved.glob("*/*")]) == 1

    await fleet.stop(first)
    await fleet.start()
    ok(await (await ask(client, gateways[0], "late", max_tokens=3)))
    audit(result := await client.result("late"), 1, folder_of=lambda version: own_folder(tmp_path, version))
    assert result.rollouts[0].versions[0].version == 2

    absent = await gateways[0].post("/areal_update_weights", json={"model_path": str(tmp_path / "absent")})
    assert absent.status_code == 500 and "no folder" in absent.text
    broadcast = await gateways[0].post("/areal_init_weights_update_group", json={})
    assert broadcast.status_code == 501 and "weight_update_mode=disk" in broadcast.text


async def test_areals_update_without_a_pause_never_gives_an_answer_two_versions(client, fleet, gateways, tmp_path):
    await fleet.start(sim_load_ms=50, **SLOWLY)
    running = await ask(client, gateways[0], "first", until_tokens=1)
    updating = asyncio.create_task(to_all(gateways, "/areal_update_weights", model_path=str(own_folder(tmp_path, 1))))
    assert samples_of(await running)
    while (
        choice := ok(await gateways[0].post(TOKENS, json=tokens_request(**ENDLESS | {"max_tokens": 60})))["choices"][0]
    )["finish_reason"] == "abort":
        pass
    await updating
    assert [span["version"] for span in choice["weight_versions"]] == ["1"]


async def to_all(gateways, path, **body):
    assert all(ok(one)["success"] for one in await asyncio.gather(*(http.post(path, json=body) for http in gateways)))
