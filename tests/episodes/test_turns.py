"""One episode: how its turns are joined, when a branch starts, and what Redis holds."""

import asyncio
import json
import pickle

import numpy as np
import pytest
from msgspec.structs import replace

from rollq import Client, InvalidJob, Result, Rollout, RollqError, Sampling, Span, SyncClient, UnknownJob, collate
from rollq.client.batch import Batch
from rollq.episodes.rows import NOT_SAMPLED, branches_of, trajectories_of
from rollq_schemas.errors import RedisUnavailable
from rollq_schemas.results import Join
from tests.support.agents import SHORT, converse, counting_engine, text_of, transcript, user
from tests.support.waiting import until
from tests.support.workers import BIN


def stored_turn(id, after, omitted, new, reply, rewritten=None):
    new, reply = (np.array(list(text.encode()), np.int32) for text in (new, reply))
    rollout = Rollout(token_ids=reply, logprobs=np.full(1, -1, np.float32), versions=[Span(0, "", 0, 1)])
    join = Join(after=after and (after, ""), omitted=omitted, rewritten=rewritten)
    return Result(id=id, status="done", prompt_ids=new, rollouts=[rollout], join=join)


def test_the_worked_example_of_the_rule_for_rows():
    turns = [
        stored_turn("1", None, 0, "A", "a"),
        stored_turn("2", "1", 2, "B", "b"),
        stored_turn("3", "1", 2, "C", "c"),
        stored_turn("4", "2", 1, "BbD", "d", rewritten="the template dropped a reply"),
    ]
    rows = trajectories_of(branches_of(turns))
    assert [text_of(row.token_ids) for row in rows] == ["AaBb", "AaCc", "ABbDd"]
    assert [text_of(row.token_ids[row.versions != NOT_SAMPLED]) for row in rows] == ["ab", "c", "d"]


def test_each_rollout_of_a_request_with_several_prompts_follows_its_own():
    first, second = stored_turn("1", None, 0, "A", "a"), stored_turn("1", None, 0, "BB", "b")
    result = replace(first, rollouts=[*first.rollouts, replace(second.rollouts[0], prompt_ids=second.prompt_ids)])
    batch = collate([result], pad_id=ord("."))
    assert [text_of(row) for row in batch.input_ids] == ["Aa.", "BBb"]
    assert batch.loss_mask.tolist() == [[0, 1, 0], [0, 0, 1]]


async def test_a_conversation_that_only_grows_is_one_row(client, fleet, checkpoint):
    await fleet.start(sim_experts="2x2x8")
    episode = await client.episode(sampling=SHORT)

    async def update(turn):
        await client.update_weights(turn + 1, checkpoint)

    messages = await converse(episode.chat, "é", between=update)
    await episode.finish(np.float32(0.5))
    async with Client(fleet.url, fleet.queue) as other:
        copies = [await other.episode(episode.id), pickle.loads(pickle.dumps(episode))]

    batch = collate([episode, copies], pad_id=0)
    assert (batch.group.tolist(), batch.episode.tolist(), batch.reward.tolist()) == ([0, 1, 1], [0, 1, 2], [0.5] * 3)
    rollouts = [turn.rollouts[0] for turn in episode.turns]
    for row in range(3):
        sampled = batch.loss_mask[row]
        assert text_of(batch.input_ids[row]) == transcript(messages)
        assert text_of(batch.input_ids[row][sampled]) == "".join(message["content"] for message in messages[1::2])
        assert batch.versions[row][sampled].tolist() == [0] * 5 + [1] * 5 + [2] * 5
        assert batch.logprobs[row][sampled].tolist() == [value for one in rollouts for value in one.logprobs]
        assert np.array_equal(batch.experts[row, :-1], np.concatenate([one.experts for one in rollouts]))
        assert batch.experts_mask[row].tolist() == [True] * (len(sampled) - 1) + [False]


async def test_each_rewriting_starts_a_branch_that_says_why(client, fleet):
    await fleet.start(sim_experts="2x2x8")
    episode = await client.episode(sampling=SHORT)
    first = [user("one")]
    second = [*first, await episode.chat(first), user("two")]
    kept, _ = await episode.chat(second), await episode.chat(second)
    await episode.chat([*second, kept, user("three")])
    await episode.chat([user("a summary")])
    await episode.chat([*second[:2], user("another way")])
    await episode.chat([*first, {"role": "assistant", "content": "words put in its mouth"}, user("two")])

    numbers = {turn.id: number for number, turn in enumerate(episode.turns, 1)}
    assert [([numbers[turn.id] for turn in branch.turns], branch.reason) for branch in episode.branches] == [
        ([1, 2, 4], None),
        ([3], "a retry: the agent sent the messages of turn 2 again"),
        ([5], "the agent began a new conversation, or changed the messages that it began with"),
        ([6], "the agent went back to turn 1, and changed what follows it"),
        ([7], "the agent changed the reply of turn 1"),
    ]
    batch = collate([episode], pad_id=0)
    assert batch.token_count.tolist() == [15, 5, 5, 5, 5] and batch.reward is None
    assert text_of(episode.turns[6].prompt_ids).startswith("user: one\nassistant: words put in its mouth\nuser: two")
    assert (batch.experts_mask.sum(1) == batch.attention_mask.sum(1) - 1).all()
    shared = len(episode.turns[0].prompt_ids) + 4
    assert np.array_equal(batch.experts[1, :shared], batch.experts[0, :shared])


async def test_a_new_branch_takes_no_experts_from_other_weights(client, fleet, checkpoint):
    await fleet.start(sim_experts="2x2x8", sim_step_ms=5, checkpoint_interval=0.02)
    episode, system = await client.episode(sampling=Sampling()), {"role": "system", "content": "x" * 100}

    async def ask(name, length=2):
        await episode.chat([system, user(name)], max_tokens=length)
        return episode.turns[-1].experts_start

    assert [await ask("a"), await ask("b")] == [0, 115]
    await client.update_weights(1, checkpoint)
    assert await ask("c") == 0
    asking = asyncio.create_task(ask("d", 400))
    await until(lambda: has_stored_tokens(client))
    await client.pause("handback")
    await client.update_weights(2, checkpoint)
    await client.resume()
    assert (await asking, episode.turns[-1].rollouts[0].restarted, await ask("e")) == (0, 1, 115)
    batch = collate([episode], pad_id=0)
    assert (batch.experts_mask.sum(1) == batch.attention_mask.sum(1) - 1).all()


async def test_a_retry_takes_no_experts_from_other_weights(client, fleet, checkpoint):
    await fleet.start(sim_experts="2x2x8")
    episode = await client.episode(sampling=SHORT)
    messages = [user("a"), await episode.chat([user("a")]), user("b")]
    for _ in range(2):
        await episode.chat(messages)
    await client.update_weights(1, checkpoint)
    await episode.chat(messages)
    assert [turn.experts_start > 0 for turn in episode.turns] == [False, True, True, False]
    batch = collate([episode], pad_id=0)
    assert batch.experts_mask.sum(1).tolist() == [batch.input_ids.shape[1] - 1] * 3


async def has_stored_tokens(client):
    return any(job.tokens > 5 for job in await client.jobs(state="running"))


async def test_equal_calls_at_once_get_answers_of_their_own(client, fleet):
    await fleet.start()
    episode = await client.episode(sampling=Sampling(max_tokens=20, seed=1))
    handles = [episode, await client.episode(episode.id)]

    async def ask(handle):
        return [(await handle.chat([user("hi")]))["content"] for _ in range(4)]

    replies = [reply for some in await asyncio.gather(*map(ask, handles * 2)) for reply in some]
    assert len(set(replies)) == len({turn.id for turn in (await client.episode(episode.id)).turns}) == 16


async def test_the_trainers_settings_hold_and_are_recorded(client, fleet):
    await fleet.start(engine := counting_engine())
    episode = await client.episode("mine", sampling=Sampling(temperature=0.7, max_tokens=6))
    await episode.chat([user("a")], temperature=0, top_k=1, max_tokens=1000, priority=-5)
    await episode.chat([user("b")], max_completion_tokens=2, stop="\n")
    assert [request.sampling for request in engine.requests] == [turn.sampling for turn in episode.turns]
    assert [turn.sampling for turn in episode.turns] == [
        Sampling(temperature=0.7, max_tokens=6),
        Sampling(temperature=0.7, max_tokens=2, stop=["\n"]),
    ]
    assert engine.requests[0].priority == 0
    with pytest.raises(InvalidJob, match="other sampling settings"):
        await client.episode("mine", sampling=SHORT)


async def test_any_worker_can_take_the_next_turn_and_any_reader_gets_whole_prompts(client, fleet):
    workers = [await fleet.start()]
    episode = await client.episode(sampling=SHORT)

    async def replace_worker(_):
        await fleet.stop(workers.pop())
        workers.append(await fleet.start())

    messages = await converse(episode.chat, 1, between=replace_worker)
    assert text_of(episode.branches[0].token_ids) == transcript(messages)
    assert len({turn.worker for turn in episode.turns}) == 3
    async with Client(fleet.url, fleet.queue) as other:
        assert await other.result(episode.turns[2].id, timeout=30) == episode.turns[2]
    consumed = client.consume("archive", timeout=30)
    assert [await anext(consumed) for _ in range(3)] == episode.turns
    await consumed.aclose()


async def test_a_turn_whose_history_was_purged_fails_and_says_so(client, fleet):
    worker = await fleet.start()
    episode = await client.episode(sampling=SHORT)
    messages = await converse(episode.chat, 1, turns=2)
    await fleet.stop(worker)
    await client.purge([episode.turns[0].id])
    await fleet.start()
    with pytest.raises(RollqError, match=r"lost_turn: it goes on from job .* no longer holds"):
        await episode.chat([*messages, user("more")])
    with pytest.raises(UnknownJob, match="has lost the result"):
        await client.episode(episode.id)


async def test_a_refused_last_call_fails_the_episode_and_a_later_answer_mends_it(client, fleet):
    await fleet.start()
    episodes = [await client.episode(sampling=SHORT) for _ in range(2)]
    for episode in episodes:
        await episode.chat([user("hi")])
        with pytest.raises(RollqError, match="needs a role"):
            await episode.chat([{"content": "hi"}])
    failed, mended = episodes
    await mended.chat([user("mended")])
    for episode in episodes:
        await episode.finish(0)
    assert (failed.status, failed.reward, failed.error.code) == ("failed", None, "invalid_request")
    assert (mended.status, mended.reward, mended.error) == ("done", 0, None)
    assert collate([episodes], pad_id=0).episode.tolist() == [1, 1]
    failed.reward = -1
    assert collate([episodes], pad_id=0).reward.tolist() == [-1, 0, 0]
    with pytest.raises(RollqError, match="has ended"):
        await mended.chat([user("late")])


async def test_a_call_that_an_outage_ends_leaves_its_job_to_the_retry(client, fleet, monkeypatch):
    async def outage(*_, **__):
        raise RedisUnavailable("Redis is down")

    episode = await client.episode(sampling=SHORT)
    with monkeypatch.context() as patch, pytest.raises(RedisUnavailable):
        patch.setattr(Batch, "next", outage)
        await episode.chat([user("hi")])
    (job,) = await client.jobs()
    assert job.state == "queued"
    await fleet.start()
    await episode.chat([user("hi")])
    assert [turn.id for turn in episode.turns] == [job.id]


async def test_bad_input_is_named(client, fleet):
    await fleet.start()
    episode = await client.episode(sampling=SHORT)
    bad_calls = [
        ("list of messages", "hi", {}),
        ("at least one message", [], {}),
        ("one answer", [user("a")], {"n": 2}),
        ("positive integer", [user("a")], {"max_tokens": 1.5}),
        ("cannot be part of a call", [user(object())], {}),
        ("kv_transfer_params", [user("a")], {"kv_transfer_params": {"remote_host": "elsewhere"}}),
        ("in UTF-8", [user("\ud83d")], {}),
        ("needs a role", [{"content": "a"}], {}),
        ("whole message", [user("a")], {"stream": True}),
    ]
    for message, messages, fields in bad_calls:
        with pytest.raises(RollqError, match=message):
            await episode.chat(messages, **fields)
    for reward in (float("nan"), "1", None, [1.0], np.ones(2)):
        with pytest.raises(ValueError, match="finite number"):
            await episode.finish(reward)
    with pytest.raises(UnknownJob, match="no episode 'typo'"):
        await client.episode("typo")
    with pytest.raises(InvalidJob, match=r"^an episode's settings: (?!job).*temperature"):
        await client.episode(sampling=Sampling(temperature=9))
    with pytest.raises(InvalidJob, match="takes no prompt_logprobs"):
        await client.episode(sampling=Sampling(prompt_logprobs=2))
    with pytest.raises(RollqError, match="only a stream knows its gateway"):
        episode.base_url  # noqa: B018


async def test_an_episode_outlasts_the_budget_until_its_trainer_has_had_it(client, fleet, server):
    await fleet.start()
    await client.configure(result_budget=1, max_retained=1)
    episode = await client.episode(sampling=SHORT)
    await converse(episode.chat, 1)
    with pytest.raises(RollqError, match="context_length"):
        await episode.chat([user("x" * 140_000)])
    while await client._queue.jobs.sweep(starved=True):
        pass
    assert len((await client.episode(episode.id)).turns) == 3 and (await client.status()).stored_bytes < 20_000

    await episode.finish(1)
    await client.generate([[1]], SHORT, timeout=30)
    for _ in range(5):
        await client._queue.jobs.sweep(starved=True)
    with pytest.raises(UnknownJob, match="no episode"):
        await client.episode(episode.id)
    assert await client.jobs(session=episode.id) == []


async def test_a_sync_client_gives_episodes_too(fleet):
    await fleet.start()

    def use():
        with SyncClient(fleet.url, fleet.queue) as client:
            episode = client.episode(sampling=SHORT)
            reply = asyncio.run(episode.chat([user("hi")]))
            return reply["content"], client.episode(episode.id).turns[0].rollouts[0].text

    said, stored = await asyncio.to_thread(use)
    assert said == stored and len(said) == 5


async def test_show_prints_a_transcript_in_which_text_stays_text(client, fleet):
    await fleet.start()
    episode = await client.episode("look", sampling=SHORT)
    messages = await converse(episode.chat, "\x1b[2J\nbranch 9", turns=2)
    await episode.chat(messages[:1])
    await episode.finish(0.25)

    async def show(*options):
        process = fleet.run([BIN / "rollq", "show", "look", "--redis", fleet.url, "--queue", fleet.queue, *options])
        assert await process.exit_status() == 0, process.log
        return process.log

    lines = (await show()).splitlines()
    assert lines[:9] == [
        "episode look: done, reward 0.25, 3 turns in 2 branches",
        "",
        "branch 1",
        "       user | task \\x1b[2J",
        "            | branch 9",
        "  [turn 1, version 0, 5 tokens, length]",
        f"  assistant | {messages[1]['content'].strip()}",
        "       user | go on 0",
        "  [turn 2, version 0, 5 tokens, length]",
    ]
    assert "branch 2: a retry: the agent sent the messages of turn 1 again" in lines
    shown = json.loads(await show("--json"))
    assert shown["reward"] == 0.25 and shown["branches"][0]["turns"][1]["reply"][0]["content"] == messages[3]["content"]
