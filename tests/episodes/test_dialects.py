"""The four dialects at an episode's URL, and the ways in which harnesses spell a conversation."""

import asyncio
import itertools
import os
import random

import anthropic
import httpx
import numpy as np
import openai
import pytest

from rollq import Sampling, collate
from rollq.episodes.matching import MatchedCall
from rollq_schemas.episodes import LogEntry
from tests.support.agents import (
    DIALECTS,
    SHORT,
    anthropic_sdk,
    converse,
    counting_engine,
    in_dialect,
    only_episode,
    sdk,
    text_of,
    transcript,
    user,
)
from tests.support.gateway import gateway, root

MARK = {"cache_control": {"type": "ephemeral"}}


def rows(episode):
    return [len(branch.turns) for branch in episode.branches]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_conversation_is_one_row_in_each_dialect(client, fleet, dialect, stream):
    await fleet.start()
    said = []

    async def solve(episode, task):
        said.extend(await converse(in_dialect(dialect, episode.base_url, stream=stream), "é" * 300, turns=4))
        return 1

    episode = await only_episode(client, solve)
    assert rows(episode) == [4] and text_of(episode.branches[0].token_ids) == transcript(said)


async def test_a_conversation_may_change_its_dialect_at_a_url_and_in_a_session(client, fleet):
    await fleet.start()
    async with gateway(fleet) as api:
        for id, url in (("url", f"{root(api)}/episodes/url/v1"), ("session", f"{root(api)}/v1")):
            options = {"model": "simulated", "length": 5, "default_headers": {"X-Session-ID": id}}
            ways = iter(["chat", "messages", "responses", "chat", "messages"])
            said = await converse(lambda m: in_dialect(next(ways), url, **options)(m), 0, turns=5)  # noqa: B023
            other = await converse(in_dialect("completions", url, **options), 1)
            texts = [text_of(branch.token_ids) for branch in (await client.episode(id)).branches]
            assert texts == [transcript(said), transcript(other)]


async def test_a_prompt_of_token_ids_stays_as_it_is(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        prompt = list(b"a" * 600)
        for _ in range(3):
            answer = await sdk(episode.base_url).completions.create(model="policy", prompt=[prompt])
            prompt += [*answer.choices[0].text.encode(), 33]
        await sdk(episode.base_url).completions.create(model="policy", prompt=[*prompt[:604], 32, *prompt[604:]])
        return 1

    episode = await only_episode(client, solve)
    assert rows(episode) == [3, 1] and episode.branches[1].token_ids[604] == 32


def marked(message):
    return message | {"content": [{"type": "text", "text": message["content"], **MARK}]}


def completed(message):
    return message | {"refusal": None, "annotations": [], "provider_specific_fields": {"at": random.random()}}


@pytest.mark.parametrize("dialect", ["chat", "messages"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda history: [*history[:-2], *map(marked, history[-2:])],
        lambda history: [marked(message) if random.random() < 0.5 else message for message in history],
        lambda history: list(map(completed, history)),
    ],
    ids=["the newest are marked", "any are marked", "all are completed anew"],
)
async def test_thirty_turns_are_one_row_however_they_are_spelled(client, fleet, dialect, spell):
    await fleet.start()
    random.seed(0)

    async def solve(episode, task):
        async def chat(history):
            billing = {"type": "text", "text": f"x-anthropic-billing-header: {len(history)}"}
            system = {"system": [billing, {"type": "text", "text": "Be brief.", **MARK}]}
            fields = {"metadata": {"user_id": str(len(history))}} | (system if dialect == "messages" else {})
            return await in_dialect(dialect, episode.base_url, fields=fields)(spell(history))

        await converse(chat, task, turns=30)
        return 1

    assert rows(await only_episode(client, solve)) == [30]


async def test_a_prefill_and_its_continuation_come_back_as_one_message(client, fleet):
    await fleet.start()
    episode, history = await client.episode(sampling=SHORT), [user("hi")]
    for _ in range(3):
        prefill = {"role": "assistant", "content": "Well: "}
        reply = await episode.chat([*history, prefill], continue_final_message=True)
        history += [prefill | {"content": "Well: " + reply["content"]}, user("more")]
    assert rows(episode) == [3] and text_of(episode.branches[0].token_ids) == transcript(history[:-1])


def test_a_tool_call_that_was_only_completed_is_still_the_reply():
    schema = {"properties": {"all": {"default": False}, "limit": {"default": 10}, "text": {}, "wait": {}}}
    first = {"messages": [user("hi")], "tools": [{"name": "edit", "input_schema": schema}]}

    def following(turns, **arguments):
        reply = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "edit", "input": arguments}]}
        return MatchedCall("/v1/messages", first | {"messages": [user("hi"), reply, user("done")]}, turns, None)

    call, said = MatchedCall("/v1/messages", first, [], None), {"text": "a  \nb", "wait": "5"}
    fields = {name: getattr(call, name) for name in ("call", "messages", "count", "preamble")}
    turn = LogEntry(
        job="1", run=1, checksum="", tokens=1, made_by=[], reply=following([], **said)._read.reply_at(1), **fields
    )
    for same in ({"all": False, "limit": 10, "note": None}, {"text": "a\nb"}, {"wait": 5}):
        assert following([turn], **said | same).echoes
    for other in ({"all": True}, {"limit": 0}, {"text": "a b"}, {"wait": 6}, {"note": "cut"}):
        assert following([turn], **said | other).edit == "changed the reply"


@pytest.mark.parametrize("experts", [None, "4x2x8"])
async def test_an_agent_that_masks_old_outputs_stores_each_prefix_once(client, fleet, server, queue, experts):
    await fleet.start(sim_experts=experts)
    episode, chance = await client.episode(sampling=Sampling(max_tokens=20)), random.Random(0)
    history, shown = [{"role": "system", "content": chance.randbytes(1000).hex()}, user("task")], []
    for _ in range(200):
        sent = [user("[masked]") if 1 < at < len(history) - 6 and at % 2 else one for at, one in enumerate(history)]
        history += [reply := await episode.chat(sent), user(chance.randbytes(250).hex())]
        shown.append(transcript([*sent, reply]))
    assert [text_of(turn.prompt_ids) + turn.rollouts[0].text for turn in episode.turns] == shown
    assert episode.branches[-1].reason == "the agent changed message 394 of turn 199"

    ordered = sorted(shown)
    shared = [len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ordered)]  # noqa: RUF071
    distinct = (sum(map(len, shown)) - sum(shared)) * (4 + 8 * bool(experts))
    stored = sum(server.admin.memory_usage(f"rollq:{{{queue}}}:{key}", 0) or 0 for key in server.keys(queue))
    print(f"{stored:,} bytes for prefixes of {distinct:,}")
    assert stored < 2 * distinct
    if experts:
        batch = collate([await client.episode(episode.id)], pad_id=0)
        assert (batch.experts_mask.sum(1) == batch.attention_mask.sum(1) - 1).all()
        assert np.array_equal(batch.experts[-1, :2000], batch.experts[0, :2000])


async def test_a_history_in_one_message_stores_its_tokens_once_and_a_sliding_window_says_what_it_drops(client, fleet):
    await fleet.start()
    episode, text = await client.episode(sampling=SHORT), "task"
    for _ in range(20):
        text += (await episode.chat([user(text)]))["content"] + "x" * 500
    assert sum(len(turn.prompt_ids) for turn in episode._stored.values()) < len(text) + 20 * 20

    episode = await client.episode(sampling=SHORT)
    await converse(lambda history: episode.chat([history[0], *history[1:][-4:]]), 0, turns=4)
    assert [branch.reason for branch in episode.branches] == [None, "the agent changed message 2 of turn 3"]


async def test_conversations_with_one_system_prompt_store_it_once(client, fleet):
    await fleet.start(sim_experts="2x2x8")
    system = {"role": "system", "content": "x" * 20_000}

    async def solve(episode, task):
        await episode.chat([system, user("a title")], model="small")
        await asyncio.gather(*(converse(lambda m: episode.chat([system, *m]), part) for part in range(3)))
        return 1

    episode = await only_episode(client, solve)
    assert rows(episode) == [3, 3, 3] and sum(len(turn.prompt_ids) for turn in episode._stored.values()) < 21_000
    assert {branch.reason[:34] for branch in episode.branches[1:]} == {"the agent began a new conversation"}
    batch = collate([episode], pad_id=0)
    assert batch.token_count.tolist() == [15] * 3 and batch.experts_mask[:, :-1].all()


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_stream_outlasts_its_clients_timeout_and_the_gateways(client, fleet, dialect):
    await fleet.start(engine := counting_engine(), sim_step_ms=20)
    async with gateway(fleet, "--timeout", 1) as api:
        url = f"{root(api)}/episodes/long/v1"
        reply = await in_dialect(dialect, url, stream=True, length=150, timeout=2, max_retries=0)([user("hi")])
    assert len(reply["content"]) == 150 and len(engine.requests) == 1


async def test_a_turn_that_outlasts_every_try_goes_on_from_its_tokens(client, fleet):
    await fleet.start(engine := counting_engine(), sim_step_ms=20)
    async with gateway(fleet, "--timeout", 1) as api:
        url = f"{root(api)}/episodes/long/v1"
        await in_dialect("chat", url, length=150, max_retries=0)([user("hi")])
        await in_dialect("chat", url, length=150, timeout=0.3, max_retries=9)([user("again")])
    assert [request.earlier.size for request in engine.requests] == [0, 0]


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_an_overflow_has_its_dialects_shape_before_and_within_a_stream(client, fleet, dialect):
    await fleet.start()
    long, errors = [user("x" * 140_000)], []

    async def solve(episode, task):
        for is_late in (False, True):
            await (client.pause() if is_late else client.resume())
            has_begun = asyncio.Event()

            async def note(response, has_begun=has_begun):
                has_begun.set()

            async with openai.DefaultAsyncHttpxClient(event_hooks={"response": [note]}) as http:
                options = {"stream": True, "timeout": 2 if is_late else 60, "http_client": http}
                asking = asyncio.create_task(in_dialect(dialect, episode.base_url, **options)(long))
                await has_begun.wait()
                await client.resume()
                errors.extend(await asyncio.gather(asking, return_exceptions=True))
        return -1

    episode = await only_episode(client, solve)
    assert (episode.reward, episode.truncated, errors[0].status_code) == (-1, "context_length", 400)
    for error in errors:
        if dialect == "messages":
            assert error.body["type"] == "error" and error.body["error"]["message"].startswith("prompt is too long")
        else:
            assert error.code == "context_length_exceeded"


async def test_bad_input_gets_its_dialects_error_and_harms_no_other_episode(client, fleet):
    await fleet.start()
    good = {"messages": [user("hi")], "input": "hi", "prompt": "hi", "max_tokens": 3}
    odd = [None, 7, -1.5, "", "x", [], [None], [[]], [{}], {}, [{"role": 1, "content": [3]}], ["a", "b"], [2**70]]
    fields = ("messages", "input", "prompt", "max_tokens", "model", "tools", "system", "stop", "stop_sequences", "n")
    async with gateway(fleet) as api, httpx.AsyncClient(base_url=f"{root(api)}/episodes") as http:
        for path in ("chat/completions", "completions", "responses", "messages", "messages/count_tokens"):
            for name in fields:
                bodies = [good | {name: value} for value in odd]
                for answer in await asyncio.gather(*(http.post(f"/bad/v1/{path}", json=body) for body in bodies)):
                    assert answer.status_code in (200, 400), (path, name, answer.text)
                    if answer.is_error:
                        assert answer.json()["error"]["message"]
                        assert (answer.json().get("type") == "error") == path.startswith("messages")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            await anthropic_sdk(f"{root(api)}/episodes/bad/v1").messages.batches.list()
        # Anthropic's SDK adds /v1 to whatever it is given.
        route = anthropic_sdk(f"{root(api)}/episodes/good/v1/v1").messages
        count = await route.count_tokens(model="policy", messages=[user("hi")])
        assert (await route.create(model="policy", messages=[user("hi")], max_tokens=3)).usage.input_tokens == 20
    await (episode := await client.episode("good")).finish(1)
    assert (episode.reward, rows(episode), count.input_tokens) == (1, [1], 20)
