"""Episodes through `rollq gateway`: any id, the SDK's retries, and what an untrusted agent can reach."""

import asyncio

import httpx
import openai
import pytest

from rollq import collate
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
from tests.support.gateway import gateway
from tests.support.waiting import until

CHAT = {"messages": [user("hi")], "max_tokens": 3}


def root(api):
    return str(api.base_url).removesuffix("/v1/")


async def test_a_url_makes_an_episode_and_a_post_ends_it(client, fleet):
    await fleet.start()
    async with gateway(fleet) as api, httpx.AsyncClient(base_url=root(api)) as http:
        url = f"{root(api)}/episodes/run 1:é/v1"
        messages = [*await converse(through_sdk(url), 0), user("stream it")]
        options = {"model": "any", "messages": messages, "stream_options": {"include_usage": True}}
        async with sdk(url).chat.completions.stream(**options) as events:
            streamed = await events.get_final_completion()
        assert [model.id async for model in sdk(url).models.list()] == ["simulated"]

        finish = "/episodes/run 1:é/finish"
        for bad in ({}, {"reward": "1"}, {"reward": True}, {"reward": 1, "rewrad": 1}, {"reward": 1e39}):
            assert (await http.post(finish, json=bad)).status_code == 400
        answers = [await http.post(finish, json={"reward": reward}) for reward in (1, 1, 0)]
        assert [answer.status_code for answer in answers] == [200, 200, 410]
        assert (await http.post("/episodes/typo/finish", json={"reward": 1})).status_code == 404
        with pytest.raises(openai.APIStatusError, match="has ended"):
            await through_sdk(url)(messages)

    episode = await client.episode("run 1:é")
    (branch,) = episode.branches
    assert text_of(branch.token_ids) == transcript([*messages, streamed.choices[0].message.model_dump()])
    assert (episode.reward, streamed.usage.total_tokens) == (1, len(branch.token_ids))


async def test_only_the_answer_counts_when_the_sdk_times_out_and_retries(client, fleet):
    await fleet.start(engine := counting_engine())
    await client.pause()
    async with gateway(fleet) as api:
        url = f"{root(api)}/episodes/slow/v1"
        asking = asyncio.create_task(through_sdk(url, timeout=0.5, max_retries=50)(**CHAT))

        async def has_been_retried():
            return any(job.run > 1 for job in await client.jobs(session="slow"))

        await until(has_been_retried)
        await client.resume()
        reply = await asking
        # This is what the SDK sends if the answer is lost on its way.
        assert await through_sdk(url)(**CHAT, extra_headers={"x-stainless-retry-count": "1"}) == reply
    batch = collate([await client.episode("slow")], pad_id=0)
    assert text_of(batch.input_ids[batch.loss_mask]) == reply["content"] and len(engine.requests) == 1


async def test_with_a_key_an_agent_reaches_its_own_episode_and_nothing_else(client, fleet):
    await fleet.start()
    mine, named = await client.episode(sampling=SHORT), await client.episode("guessable", sampling=SHORT)
    async with gateway(fleet, "--api-key", "secret") as api, httpx.AsyncClient(base_url=root(api)) as http:
        assert (await http.post(f"/episodes/{mine.id}/v1/chat/completions", json=CHAT)).status_code == 200
        for path in (
            f"/episodes/{mine.id}/finish",
            f"/episodes/{mine.id}/runs/1/finish",
            f"/episodes/{named.id}/v1/chat/completions",
            "/episodes/new/v1/chat/completions",
            "/v1/chat/completions",
        ):
            assert (await http.post(path, json=CHAT | {"reward": 1})).status_code == 401, path
        key = {"authorization": "Bearer secret"}
        assert (await http.post(f"/episodes/{mine.id}/finish", json={"reward": 1}, headers=key)).json()["reward"] == 1
    assert len(await client.jobs()) == 1


async def test_a_streams_gateway_serves_its_running_episodes_alone_and_solve_has_the_last_word(client, fleet):
    await fleet.start()
    other = await client.episode(sampling=SHORT)

    async def agent(episode, task):
        base = episode.base_url.partition("/episodes/")[0]
        async with httpx.AsyncClient(base_url=base) as http:
            paths = [f"/episodes/{other.id}/v1/chat/completions", "/episodes/new/v1/responses", "/v1/chat/completions"]
            assert [(await http.post(path, json=CHAT)).status_code for path in paths] == [410, 410, 404]
            await episode.chat([user("hi")])
            await http.post(f"/episodes/{episode.id}/finish", json={"reward": 100})
        return task

    (groups,) = [groups async for groups in stream_of(client, [None, 0.5], agent, batch_size=2, group_size=1)]
    assert [episode.reward for (episode,) in groups] == [100, 0.5]
