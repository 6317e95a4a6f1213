"""Episodes through `rollq gateway`: any id, the SDK's retries, and what an untrusted agent can reach."""

import asyncio

import httpx
import openai
import pytest

from rollq import RollqError, Sampling
from tests.support.agents import (
    SHORT,
    converse,
    counting_engine,
    sdk,
    stream_of,
    text_of,
    through_sdk,
    transcript,
    user,
)
from tests.support.gateway import AS_TRAINER, CONTROL_KEY, gateway, root
from tests.support.servers import free_port
from tests.support.waiting import until
from tests.support.workers import BIN

CHAT = {"messages": [user("hi")], "max_tokens": 3}


async def test_a_url_makes_an_episode_and_a_post_ends_it(client, fleet):
    await fleet.start()
    async with (
        gateway(fleet, "--control-key", CONTROL_KEY) as api,
        httpx.AsyncClient(base_url=root(api), headers=AS_TRAINER) as http,
    ):
        url = f"{root(api)}/episodes/run/1: é/v1"
        messages = [*await converse(through_sdk(url), 0), user("stream it")]
        options = {"model": "any", "messages": messages, "stream_options": {"include_usage": True}}
        async with sdk(url).chat.completions.stream(**options) as events:
            streamed = await events.get_final_completion()
        assert [model.id async for model in sdk(url).models.list()] == ["simulated", "policy"]

        finish = "/episodes/run/1: é/finish"
        for bad in ({}, {"reward": "1"}, {"reward": True}, {"reward": 1, "rewrad": 1}, {"reward": 1e39}):
            assert (await http.post(finish, json=bad)).status_code == 400
        answers = [await http.post(finish, json={"reward": reward}) for reward in (1, 1, 0)]
        assert [answer.status_code for answer in answers] == [200, 200, 410]
        assert (await http.post("/episodes/typo/finish", json={"reward": 1})).status_code == 404
        with pytest.raises(openai.APIStatusError, match="has ended"):
            await through_sdk(url)(messages)

    episode = await client.episode("run/1: é")
    (branch,) = episode.branches
    assert text_of(branch.token_ids) == transcript([*messages, streamed.choices[0].message.model_dump()])
    assert (episode.reward, streamed.usage.total_tokens) == (1, len(branch.token_ids))


async def test_the_session_header_and_an_episodes_url_do_not_share_an_id(client, fleet):
    await fleet.start()
    taken = await client.episode(sampling=SHORT)
    async with gateway(fleet) as api:
        chat = through_sdk(f"{root(api)}/v1", max_retries=0)
        with pytest.raises(openai.ConflictError, match="is an episode's id"):
            await chat(**CHAT, extra_headers={"X-Session-ID": taken.id})
        await through_sdk(f"{root(api)}/v1")(**CHAT, extra_headers={"X-Session-ID": "s"})
        with pytest.raises(openai.ConflictError, match="is a session's"):
            await through_sdk(f"{root(api)}/episodes/s/v1", max_retries=0)(**CHAT)
    assert (await client.episode("s")).status == "open"


async def test_only_the_answer_counts_when_the_sdk_times_out_and_retries(client, fleet):
    await fleet.start(engine := counting_engine())
    tries = []

    async def note(request):
        tries.append(request)

    async with gateway(fleet) as api, openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]}) as http:
        chat = through_sdk(f"{root(api)}/episodes/slow/v1", timeout=0.5, max_retries=50, http_client=http)
        # The agent wants a second answer, and that call times out too.
        for count in (1, 2):
            await client.pause()
            tries.clear()
            asking = asyncio.create_task(chat(**CHAT))
            await until(lambda: len(tries) > 1)
            await client.resume()
            reply = await asking
            assert len(await client.jobs()) == len(engine.requests) == count
    await (episode := await client.episode("slow")).finish(1)
    assert (episode.reward, episode.turns[-1].rollouts[0].text) == (1, reply["content"])


async def test_a_refused_call_that_the_agent_hides_is_no_reward_of_0(client, fleet):
    await fleet.start()

    async def agent(episode, task):
        await episode.chat([user("hi")])
        async with httpx.AsyncClient() as http:
            body = b'{"messages": "\\ud83d"}' if task == "invalid_request" else b"[" * 100
            assert (await http.post(f"{episode.base_url}/chat/completions", content=body)).is_client_error
        return 0

    for task in ("invalid_request", "request_too_large"):
        with pytest.raises(RollqError, match=f"the last with {task}"):
            await anext(stream_of(client, [task], agent, group_size=1))


async def test_an_agent_that_hides_an_outage_of_the_gateway_runs_again(client, fleet):
    await fleet.start(engine := counting_engine())
    port, gateways, runs = free_port(), [], []

    async def start_gateway():
        gateways.append(
            fleet.run([BIN / "rollq", "gateway", "--redis", fleet.url, "--queue", fleet.queue, "--port", port])
        )
        await until(lambda: "serving" in gateways[-1].log, 60)

    async def agent(episode, task):
        runs.append(chat := through_sdk(episode.base_url, max_retries=0))
        messages = [user("hi"), await chat([user("hi")]), user("more")]
        if len(runs) == 1:
            gateways[0].process.kill()
            await gateways[0].exit_status()
        try:
            await chat(messages)
        except openai.APIConnectionError:
            await start_gateway()
            return 0
        return 1

    await start_gateway()
    ((episode,),) = await anext(stream_of(client, [0], agent, group_size=1, gateway=f"http://127.0.0.1:{port}"))
    assert (episode.reward, len(episode.turns), len(runs), len(engine.requests)) == (1, 2, 2, 2)


async def test_the_url_of_a_stopped_agent_serves_no_later_run(client, fleet):
    await fleet.start()
    urls = []

    async def agent(episode, task):
        urls.append(episode.base_url)
        await through_sdk(episode.base_url)([user("hi")])
        await asyncio.Event().wait()

    async with gateway(fleet) as api:
        state = None
        # Under other settings the episode starts from nothing, so the number of its run is 1 again.
        for length in (1, 2):
            stream = stream_of(
                client, [0], agent, group_size=1, gateway=root(api), sampling=Sampling(max_tokens=length)
            )
            stream.load_state_dict(state := state or stream.state_dict())
            reading = asyncio.create_task(anext(stream))
            await until(lambda length=length: len(urls) == length)
            if length == 1:
                reading.cancel()
                await stream.close()
            with pytest.raises(openai.APIStatusError, match="started again"):
                await through_sdk(urls[0])([user("I am still here")])
        reading.cancel()
        await stream.close()


async def test_with_a_key_an_agent_reaches_its_own_episode_and_nothing_else(client, fleet):
    await fleet.start()
    mine, named = await client.episode(sampling=SHORT), await client.episode("guessable", sampling=SHORT)
    keys = "--api-key", "secret", "--control-key", CONTROL_KEY
    async with gateway(fleet, *keys) as api, httpx.AsyncClient(base_url=root(api)) as http:
        assert (await http.post(f"/episodes/{mine.id}/v1/chat/completions", json=CHAT)).status_code == 200
        for path in (
            f"/episodes/{mine.id}/finish",
            f"/episodes/{mine.id}/runs/{mine._log.state.token}/finish",
            f"/episodes/{named.id}/v1/chat/completions",
            "/episodes/new/v1/chat/completions",
            "/v1/chat/completions",
        ):
            assert (await http.post(path, json=CHAT | {"reward": 1})).status_code == 401, path
        key = AS_TRAINER
        assert (await http.post(f"/episodes/{mine.id}/finish", json={"reward": 1}, headers=key)).json()["reward"] == 1
    assert len(await client.jobs()) == 1


async def test_a_streams_gateway_serves_its_running_episodes_alone_and_solve_has_the_last_word(
    client, fleet, monkeypatch
):
    monkeypatch.setenv("ROLLQ_CONTROL_KEY", CONTROL_KEY)
    await fleet.start()
    other = await client.episode(sampling=SHORT)

    async def agent(episode, task):
        base = episode.base_url.partition("/episodes/")[0]
        async with httpx.AsyncClient(base_url=base) as http:
            paths = [f"/episodes/{other.id}/v1/chat/completions", "/episodes/new/v1/responses", "/v1/chat/completions"]
            # An id shows in logs and in the ids of jobs, so it opens nothing without the token of the run.
            paths += [f"/episodes/{episode.id}{run}/v1/chat/completions" for run in ("", f"/runs/{'0' * 12}")]
            assert [(await http.post(path, json=CHAT)).status_code for path in paths] == [410, 410, 404, 403, 410]
            await episode.chat([user("hi")])
            await http.post(f"/episodes/{episode.id}/finish", json={"reward": 100}, headers=AS_TRAINER)
        return task

    (groups,) = [groups async for groups in stream_of(client, [None, 0.5], agent, batch_size=2, group_size=1)]
    assert [episode.reward for (episode,) in groups] == [100, 0.5]
