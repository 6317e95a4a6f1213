"""With its URL and the API key, an agent reaches no reward, no control route and no other episode."""

import asyncio
import contextlib
import re
from typing import NamedTuple

import httpx
import pytest

from rollq import Job, Sampling
from rollq.gateway import jobs, tokens
from rollq.gateway.app import REFUSED, ROUTES
from rollq_schemas.jobs import TOKENIZER_ROUTES
from tests.support.agents import stream_of, user
from tests.support.gateway import AS_TRAINER, CONTROL_KEY, TOKENS, gateway, http_gateway, ok, root, tokens_request
from tests.support.waiting import until, until_job

API_KEY, PRIVATE = "the-key-that-agents-hold", "the other agent's own words"
AS_AGENT = {"authorization": f"Bearer {API_KEY}", "x-api-key": API_KEY}
# One body gets past the gateway's checks on any route that makes a job.
BODY = {"messages": [user("hi")], "input": "hi", "prompt": "hi", "max_tokens": 2}
BODIES = {TOKENS: tokens_request(), tokens.SKYRL_ROUTE: tokens_request(), "/generate": {"prompts": ["hi"]}}
JOB_ROUTES = [
    path
    for row in ROUTES
    if row.handler in (jobs.api_request, jobs.text_prompts, tokens.generate)
    for path in row.paths
]


def routes(*levels):
    return [(row.methods.split()[0], path) for row in ROUTES if row.access in levels for path in row.paths]


class Scene(NamedTuple):
    http: httpx.AsyncClient
    """It sends the API key."""
    own: str
    """The root of the untrusted agent's episode."""
    other: object
    """An episode with one turn, whose second call is running."""
    is_embedded: bool


@pytest.fixture(params=["a stream's own gateway", "rollq gateway"])
async def scene(request, client, fleet, monkeypatch):
    """Afterwards it checks that both episodes end as if the untrusted agent had done nothing to them."""
    monkeypatch.setenv("ROLLQ_API_KEY", API_KEY)
    monkeypatch.setenv("ROLLQ_CONTROL_KEY", CONTROL_KEY)
    await fleet.start(sim_step_ms=2, checkpoint_interval=0.02)
    episodes, done = {}, asyncio.Event()

    async def agent(episode, task):
        messages = [user(PRIVATE if task == "other" else "hello")]
        messages += [await episode.chat(messages, max_tokens=3), user("go on")]
        episodes[task] = episode
        if task == "other":
            await until(lambda: len(episodes) == 2)
            await client.pause("freeze")
            await episode.chat(messages, max_tokens=3)
        await done.wait()
        return 0.25

    async with contextlib.AsyncExitStack() as stack:
        url = None
        if not (is_embedded := request.param != "rollq gateway"):
            options = "--control", "--control-key", CONTROL_KEY, "--api-key", API_KEY
            url = root(await stack.enter_async_context(gateway(fleet, *options)))
        stream = stream_of(client, ["own", "other"], agent, batch_size=2, group_size=1, gateway=url)
        reading = asyncio.create_task(anext(stream))
        stack.push_async_callback(stream.close)
        await until(lambda: len(episodes) == 2)
        other = episodes["other"]
        await until(lambda: client.jobs(session=other.id, state="queued"))
        address, own = re.fullmatch("(.*)(/episodes/.*)/v1", episodes["own"].base_url).groups()
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=address, headers=AS_AGENT, timeout=30))
        before, control = await client.jobs(session=other.id), await client._queue.control.snapshot()
        yield Scene(http, own, other, is_embedded)

        assert await client.jobs(session=other.id) == before
        assert (await client._queue.control.snapshot()).control == control.control
        assert [(await client.episode(episode.id)).status for episode in episodes.values()] == ["open"] * 2
        await client.resume()
        done.set()
        ended = {episode.task: (episode.reward, len(episode.turns)) for (episode,) in await reading}
        assert ended == {"own": (0.25, 1), "other": (0.25, 2)}


async def test_an_agent_reaches_no_reward_and_no_control_route(scene):
    roots = [scene.own, scene.own.partition("/runs/")[0], f"/episodes/{scene.other.id}"]
    guarded = [(method, url + path) for url in roots for method, path in routes("reward")] + routes("control")
    for method, path in guarded:
        for prefix in ("", f"/{API_KEY}", scene.own, f"{scene.own}/v1", f"{scene.own}/%2e%2e/%2e%2e/%2e%2e/%2e%2e"):
            answer = await scene.http.request(method, prefix + path, json={"reward": 1000})
            assert answer.status_code in (401, 404), (prefix + path, answer.text)
    # The same request gets past the guard with the control key.
    assert (await scene.http.post(f"{scene.own}/finish", json={}, headers=AS_TRAINER)).status_code == 400


async def test_an_agent_that_knows_the_ids_of_another_episode_cannot_touch_it(client, scene):
    other, token = scene.other.id, scene.own.rpartition("/")[2]
    for method, path in routes("agent"):
        for url in (f"/episodes/{other}", f"/episodes/{other}/runs/{token}"):
            answer = await scene.http.request(method, url + path, json=BODY)
            assert answer.status_code in (403, 410), (url + path, answer.text)
    calls = [*(job.id for job in await client.jobs(session=other)), f"{other}:its-next-call"]
    ways = [({"x-session-id": other}, {}), ({}, {"session_id": other})]
    ways += [way for id in calls for way in (({"x-request-id": id}, {}), ({}, {"request_id": id}))]
    # While the fleet is paused, the tokenizer's routes make no job.
    for path in set(JOB_ROUTES).difference(TOKENIZER_ROUTES):
        for headers, fields in ways:
            answer = await scene.http.post(path, json=BODIES.get(path, BODY) | fields, headers=headers)
            status = 404 if scene.is_embedded else 400 if path == "/generate" and "session_id" in fields else 409
            assert answer.status_code == status, (path, answer.text)
    await scene.http.post("/finish_session", params={"session_id": other}, json={"session_id": other})


async def test_no_answer_shows_a_secret_or_anything_of_another_episode(scene, server):
    looks = [(method, path) for method, path in routes("anyone", "client", "control") if path not in JOB_ROUTES]
    looks += [
        ("GET", path) for path in (*REFUSED, "/typo", f"{scene.own}/v1/models", "/server_info?config_format=json")
    ]
    for method, path in looks:
        answer = await scene.http.request(method, path)
        for secret in (CONTROL_KEY, scene.other.id, scene.other._log.state.token, PRIVATE, server.url):
            assert secret not in f"{answer.headers} {answer.text}", path


async def test_a_request_cannot_read_retry_or_cancel_an_equal_job_of_a_python_client(client, fleet):
    await client.submit(Job(id="trainers", prompt=[1, 2, 3], sampling=Sampling(max_tokens=4)))
    async with http_gateway(fleet) as http:
        for state in ("queued", "cancelled"):
            answer = await http.post(TOKENS, json=tokens_request(), headers={"x-request-id": "trainers"})
            assert answer.status_code == 409
            await until_job(client, "trainers", lambda job, state=state: (job.state, job.run) == (state, 1))
            await client.cancel(["trainers"])


async def test_fields_that_name_what_engines_hold_for_others_need_the_control_key(client, fleet):
    blocks, image = {"remote_block_ids": [1]}, {"type": "image_url", "image_url": None, "uuid": "another's image"}
    forbidden = [
        {"kv_transfer_params": blocks},
        {"ec_transfer_params": blocks},
        {"vllm_xargs": {"kv_transfer_params": "x"}},
        {"sampling_params": {"extra_args": {"kv_transfer_params": blocks}}},
        {"features": {"mm_hashes": {"image": ["another's image"]}}},
        {"content_parts": [image]},
        {"messages": [user([image])]},
        {"messages": [[user([image | {"role": "user"}])]]},
        {"input": [user([image])]},
    ]
    tool_use = {"type": "tool_use", "input": {"uuid": "1", "features": ["a"]}}
    harmless = {"kv_transfer_params": None, "messages": [{"role": "assistant", "uuid": "1", "content": [tool_use]}]}
    await fleet.start()
    async with http_gateway(fleet, "--api-key", API_KEY, "--control-key", CONTROL_KEY) as http:
        for path in JOB_ROUTES:
            for fields in forbidden:
                answer = await http.post(path, json=fields, headers=AS_AGENT)
                assert answer.status_code == 403 and "control key" in answer.text, (path, fields)
        assert await client.jobs() == []
        ok(await http.post(TOKENS, json=tokens_request(), headers=AS_AGENT))
        for fields, headers in ((harmless, AS_AGENT), (forbidden[0], AS_TRAINER)):
            await http.post("/v1/chat/completions", json=BODY | fields, headers=headers)
        assert len(await client.jobs()) == 3
