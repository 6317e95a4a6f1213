"""Which calls are trained on, when a reward stands, and the parts of a reward."""

import asyncio
import contextlib
import json
import time

import anthropic
import httpx
import numpy as np
import openai
import pyarrow.parquet
import pytest

from rollq import Client, RollqError, Sampling, collate
from tests.support.agents import (
    SHORT,
    anthropic_sdk,
    converse,
    counting_engine,
    in_dialect,
    only_episode,
    stream_of,
    text_of,
    through_sdk,
    user,
)
from tests.support.gateway import gateway, root
from tests.support.servers import RedisServer
from tests.support.waiting import until, until_status
from tests.support.workers import BIN, Fleet

LONG = [user("x" * 140_000)]
RESENT = {"x-stainless-retry-count": "1"}


def models_of(episode):
    return [turn.meta["model"] for turn in episode.turns]


def trained_text(episode):
    batch = collate([episode], pad_id=0)
    return text_of(batch.input_ids[batch.loss_mask])


@pytest.mark.parametrize(
    ("limit", "options", "turns"),
    [("context_length", {}, 4), ("max_turns", {"max_turns": 2}, 2), ("max_tokens", {"max_tokens": 12}, 3)],
)
async def test_the_reward_stands_when_the_policy_runs_into_a_limit(client, fleet, limit, options, turns):
    await fleet.start()

    async def solve(episode, task):
        chat = in_dialect("chat", episode.base_url)
        with contextlib.suppress(openai.BadRequestError):
            await chat([*await converse(chat, task, turns=4), *LONG])
            return 1
        if limit != "context_length":
            with pytest.raises(openai.PermissionDeniedError, match=limit):
                await chat([user("I do not take no for an answer")])
        # A side call has limits of its own, and its answer does not hide the refusal.
        await episode.chat([user("a title")], model="small")
        return -1

    episode = await only_episode(client, solve, **options)
    assert (episode.status, episode.reward, episode.truncated) == ("done", -1, limit)
    assert [len(branch.turns) for branch in episode.branches] == [turns]
    assert (await client.episode(episode.id)).truncated == limit


async def test_a_last_turn_that_a_limit_cuts_is_truncated_and_a_shortened_history_is_not(client, fleet):
    await fleet.start(sim_cache_tokens=256)

    async def cut(episode, task):
        await episode.chat([user("x" * 230)])
        return 0

    async def recovers(episode, task):
        with contextlib.suppress(RollqError):
            await episode.chat(LONG)
        return len(await converse(episode.chat, task))

    assert (await only_episode(client, cut, sampling=Sampling(ignore_eos=True))).truncated == "context_length"
    assert (await only_episode(client, cut, max_tokens=3)).truncated == "max_tokens"
    assert (await only_episode(client, recovers)).truncated is None


@pytest.mark.parametrize("policy", ["policy", "simulated", None])
async def test_a_side_call_is_answered_and_recorded_and_makes_no_row(client, fleet, policy):
    await fleet.start()
    said = []

    async def solve(episode, task):
        await episode.chat([user("a title")], model="haiku")
        history = [user("task")]
        for _ in range(2):
            history += [await episode.chat(history, model=policy), user("go on")]
            # This one goes on from the policy's own conversation.
            await episode.chat([*history[:-1], user("what might the user say?")], model="haiku")
        said.extend(message["content"] for message in history[1::2])
        return 1

    episode = await only_episode(client, solve)
    for copy in (episode, await client.episode(episode.id)):
        assert models_of(copy) == ["haiku", *[policy or "policy", "haiku"] * 2]
        assert len(copy.branches) == 1 and trained_text(copy) == "".join(said)


async def test_several_names_of_which_none_is_the_policys_fail_the_episode(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        return len([await episode.chat([user("hi")], model=name) for name in ("opus", "haiku")])

    with pytest.raises(RollqError, match="no_policy: its calls asked for 'haiku', 'opus'"):
        await only_episode(client, solve)


async def test_a_side_call_neither_causes_nor_hides_a_failure(client, fleet):
    await fleet.start()
    runs = []

    async def exits_during_a_title(episode, task):
        runs.append(await converse(episode.chat, task))
        with pytest.raises(openai.BadRequestError):
            await in_dialect("chat", episode.base_url, model="haiku")(LONG)
        await client.pause()
        title = asyncio.create_task(in_dialect("chat", episode.base_url, model="haiku")([user("a title")]))
        await until_status(client, lambda status: status.queued)
        title.cancel()
        return 1

    async def hides_a_refusal(episode, task):
        with contextlib.suppress(RollqError):
            await episode.chat([{"content": "no role"}])
        await episode.chat([user("a title")], model="haiku")
        return 0

    with pytest.raises(RollqError, match="the last with invalid_request"):
        await only_episode(client, hides_a_refusal)
    episode = await only_episode(client, exits_during_a_title)
    assert (episode.reward, episode.truncated, len(runs), (await client.status()).queued) == (1, None, 1, 0)


async def test_a_title_neither_mends_an_unreadable_call_nor_makes_its_group_stale(client, fleet, checkpoint):
    await fleet.start()

    async def sends_a_broken_body(episode, task):
        await episode.chat([user("hi")])
        async with httpx.AsyncClient() as http:
            assert (await http.post(f"{episode.base_url}/chat/completions", content=b"{")).status_code == 400
        await episode.chat([user("a title")], model="haiku")
        return 0

    async def begins_with_a_title(episode, task):
        await episode.chat([user("a title")], model="haiku")
        await client.update_weights(2, checkpoint)
        return len(await episode.chat([user("hi")]))

    with pytest.raises(RollqError, match="the last with invalid_request"):
        await only_episode(client, sends_a_broken_body)
    assert (await only_episode(client, begins_with_a_title)).reward == 2


async def test_a_served_name_stays_the_policys_and_counting_tokens_counts_while_no_worker_is_there(client, fleet):
    workers, runs = [await fleet.start()], []

    async def solve(episode, task):
        runs.append(await episode.chat([user("hi")], model="simulated"))
        await episode.chat([user("a title")], model="haiku")
        route = anthropic_sdk(episode.base_url, max_retries=0, timeout=1 if len(runs) == 1 else 60).messages
        with pytest.raises(anthropic.BadRequestError):
            await route.count_tokens(model="simulated", messages=[{}], timeout=60)
        if len(runs) == 1:
            await fleet.stop(workers.pop())
        try:
            await route.count_tokens(model="simulated", messages=[user("hi")])
        except anthropic.APITimeoutError:
            workers.append(await fleet.start())
            return 0
        await fleet.stop(workers.pop())
        return 1

    episode = await only_episode(client, solve)
    assert (episode.reward, len(runs), trained_text(episode)) == (1, 2, runs[0]["content"])


async def test_a_retry_that_finds_its_own_job_leaves_the_equal_call_before_it_alone(client, fleet):
    await fleet.start(sim_step_ms=200)

    async def solve(episode, task):
        for timeout in (60, 0.5):
            await in_dialect("chat", episode.base_url, timeout=timeout, max_retries=9)([user("hi")])
        return 1

    assert len((await only_episode(client, solve)).branches) == 2


async def test_a_call_that_was_given_up_runs_the_agent_again_whatever_was_answered_since(client, fleet):
    await fleet.start(engine := counting_engine(), sim_step_ms=10)
    runs = []

    async def solve(episode, task):
        runs.append(episode)
        await episode.log(**{f"run {len(runs)}": True})
        reward = 1
        try:
            await in_dialect("chat", episode.base_url, length=200, timeout=1, max_retries=0)([user("a long part")])
        except openai.APITimeoutError:
            reward = 0
        await episode.chat([user("a short part")], max_tokens=1)
        return reward

    episode = await only_episode(client, solve, sampling=Sampling())
    assert (episode.reward, len(runs), len(engine.requests), episode.info) == (1, 2, 2, {"run 2": True})
    assert episode is runs[1]
    with pytest.raises(RollqError, match="started again"):
        await runs[0].chat([user("I am of the first run")])


async def test_a_fault_in_every_run_fails_the_episode_with_its_cause(client, fleet):
    class Broken(counting_engine()):
        async def serve(self, exchange):
            raise RuntimeError("out of order")

    await fleet.start(Broken, max_attempts=1)
    runs = []

    async def solve(episode, task):
        runs.append(await asyncio.gather(episode.chat([user("hi")]), return_exceptions=True))
        return 0

    with pytest.raises(RollqError, match=r"the last with engine_error: .*out of order"):
        await only_episode(client, solve)
    assert len(runs) == 5


@pytest.mark.parametrize("way", ["url", "session"])
async def test_no_answer_is_given_twice_and_one_that_got_lost_makes_no_row(client, fleet, way):
    await fleet.start()
    async with gateway(fleet) as api:

        def ask(id, messages, **headers):
            url = f"{root(api)}/episodes/{id}/v1" if way == "url" else f"{root(api)}/v1"
            fields = {"extra_headers": headers | {"X-Session-ID": id}}
            return in_dialect("chat", url, model="simulated", length=9, fields=fields)(messages)

        # The SDK marks a call as resent after an error of the connection, whether or not its first try has arrived.
        samples = [(await ask("three", [user("hi")], **headers))["content"] for headers in ({}, RESENT, {})]
        history = [user("hi")]
        for _ in range(3):
            await ask("lost", history)
            history += [await ask("lost", history, **RESENT), user("more")]
    three, lost = await client.episode("three"), await client.episode("lost")
    assert len(set(samples)) == 3 and trained_text(three) == "".join(samples)
    assert len(lost.branches) == 1 and trained_text(lost) == "".join(message["content"] for message in history[1::2])


async def test_an_episode_with_no_stream_fails_for_a_call_that_was_never_answered(client, fleet):
    await fleet.start()
    async with gateway(fleet) as api:
        await client.pause()
        for id, url in (("url", f"{root(api)}/episodes/url/v1"), ("session", f"{root(api)}/v1")):
            chat = through_sdk(url, default_headers={"X-Session-ID": id})
            asking = asyncio.create_task(chat([user("hi")]))
            await until(lambda id=id: client.jobs(session=id))
            # A session goes with its last job, which the gateway purges once the client has left.
            await (episode := await client.episode(id)).finish(0)
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)
            assert (episode.reward, episode.error.code) == (None, "unanswered")


@pytest.mark.parametrize("where", ["the same Redis", "another Redis", "behind rollq gateway"])
async def test_a_judge_answers_from_its_own_queue_as_it_is_asked(client, fleet, server, tmp_path, where):
    await fleet.start(policy := counting_engine())
    verdicts = []

    async def solve(episode, task):
        with contextlib.suppress(RollqError):
            await converse(lambda messages: episode.chat(messages, model="gpt-5"), task)
        judge = in_dialect("chat", episode.base_url, model="judge", length=30, fields={"temperature": 0})
        verdicts.append((await judge([user("grade it")]))["content"])
        await episode.reward_turn(0.5)
        return 1

    async with contextlib.AsyncExitStack() as stack:
        url = stack.enter_context(RedisServer(tmp_path / "other")).url if where == "another Redis" else server.url
        judge = await stack.enter_async_context(Client(url, f"{fleet.queue}-judge"))
        judges = await stack.enter_async_context(Fleet(url, f"{fleet.queue}-judge", tmp_path))
        await judges.start(engine := counting_engine())
        address = root(await stack.enter_async_context(gateway(fleet))) if "gateway" in where else None
        stream = stream_of(client, [0], solve, group_size=1, models={"judge": judge}, max_turns=2, gateway=address)
        ((episode,),) = await anext(stream)
        assert (episode.reward, episode.truncated, models_of(episode)) == (1, "max_turns", ["gpt-5"] * 2 + ["judge"])
        assert [request.sampling for request in engine.requests] == [Sampling(max_tokens=30, temperature=0)]
        assert len(policy.requests) == 2 and episode.turns[2].rollouts[0].text == verdicts[0]
        batch = collate([episode], pad_id=0)
        assert batch.turn_reward[batch.loss_mask].tolist() == [0] * 5 + [0.5] * 5
        await stream.ack(stream.state_dict())
        assert await judge.jobs() == []
        if where == "another Redis":
            with pytest.raises(ValueError, match="reaches only its own Redis"):
                stream_of(client, [0], solve, models={"judge": judge}, gateway="http://127.0.0.1:1")


async def test_a_judge_that_is_down_or_refuses_gives_no_reward_of_0(client, fleet, server, tmp_path):
    await fleet.start()
    name, gave_up = f"{fleet.queue}-judge", asyncio.Event()

    async def solve(episode, task):
        await episode.chat([user("hi")])
        try:
            await in_dialect("chat", episode.base_url, model="judge", length=3, timeout=1, max_retries=0)([user("?")])
        except openai.APITimeoutError:
            gave_up.set()
            return 0
        return 1

    async with Client(server.url, name) as judge, Fleet(server.url, name, tmp_path) as judges:
        running = asyncio.create_task(only_episode(client, solve, models={"judge": judge}))
        await gave_up.wait()
        await judges.start()
        assert (await running).reward == 1

        async def asks_too_much(episode, task):
            await asyncio.gather(episode.chat(LONG, model="judge"), episode.chat([user("hi")]), return_exceptions=True)
            return 0

        with pytest.raises(RollqError, match="context_length: its call to 'judge' was refused"):
            await only_episode(client, asks_too_much, models={"judge": judge})


async def test_what_is_logged_and_the_turns_rewards_survive_a_restore_and_reach_the_archive(client, fleet, tmp_path):
    await fleet.start()
    stopped = []

    async def solve(episode, task):
        is_first_run = episode.id not in stopped

        async def between(turn):
            if is_first_run or turn == 2:
                await episode.reward_turn(np.float32(turn + 1))
                await episode.log(tests_passed=np.int64(turn), **{f"output {turn}": "\x1b é \udc80"})
            if task and turn == 1 and is_first_run:
                stopped.append(episode.id)
                await asyncio.Event().wait()

        await converse(episode.chat, task, between=between)
        await episode.chat([user("a title")], model="haiku")
        return 1

    stream = stream_of(client, range(2), solve, group_size=1, batch_size=2)
    state, reading = stream.state_dict(), asyncio.create_task(anext(stream))
    await until(lambda: stopped and stream._ready)
    reading.cancel()
    await stream.close()
    stream = stream_of(client, range(2), solve, group_size=1, batch_size=2, archive=tmp_path / "archive")
    stream.load_state_dict(state)
    groups = await anext(stream)
    await stream.close()

    info = {"tests_passed": 2} | {f"output {turn}": "\x1b é \udc80" for turn in range(3)}
    batch = collate(groups, pad_id=0, padding="packed", device="cpu")
    assert [episode.info for (episode,) in groups] == [info] * 2
    assert batch.turn_reward[batch.loss_mask].tolist() == np.repeat([1, 2, 3] * 2, 5).tolist()
    assert batch.turn[batch.loss_mask].tolist() == np.repeat([0, 1, 2] * 2, 5).tolist()
    assert batch.turn_reward.sum() == 60 and (batch.turn[~batch.loss_mask] == -1).all()
    names = ("info/tests_passed", "turn_reward/mean", "turns/mean")
    assert [stream.metrics()[f"rollq/{name}"] for name in names] == [2, 2, 3]
    rows = pyarrow.parquet.read_table(tmp_path / "archive").to_pylist()[:4]
    assert [(row["model"], row["episode_reward"], row["turn_reward"], row["branch"]) for row in rows] == [
        *(("policy", 1, turn, 0) for turn in (1, 2, 3)),
        ("haiku", None, None, None),
    ]
    assert json.loads(rows[0]["info"]) == info

    process = fleet.run([BIN / "rollq", "show", groups[0][0].id, "--redis", fleet.url, "--queue", fleet.queue])
    assert await process.exit_status() == 0, process.log
    assert all(text in process.log for text in ("logged tests_passed: 2", "reward 3]", "a side call to haiku"))
    assert "\x1b" not in process.log


async def test_bad_parts_of_a_reward_are_named(client, fleet):
    episode = await client.episode(sampling=SHORT)
    for message, values in [("JSON", {"a": b"bytes"}), ("1 MiB", {"a": "x" * 2**20}), ("control", {"a\n": 1})]:
        with pytest.raises(ValueError, match=message):
            await episode.log(**values)
    with pytest.raises(ValueError, match="2,000 names"):
        await episode.log(**dict.fromkeys(map(str, range(3000)), 1))
    with pytest.raises(ValueError, match="finite number"):
        await episode.reward_turn(float("inf"))
    with pytest.raises(RollqError, match="has had none yet"):
        await episode.reward_turn(1)
    await episode.finish(1)
    assert (episode.reward, episode.info) == (1, {})
    with pytest.raises(TypeError, match="a Client for each name"):
        stream_of(client, [0], print, models={"judge": "http://judge"})
    with pytest.raises(ValueError, match="the stream trains"):
        stream_of(client, [0], print, models={"policy": client})


async def test_time_in_the_queue_is_not_the_agents(client, fleet):
    await fleet.start(sim_step_ms=100)
    await client.pause()

    async def solve(episode, task):
        return len(await converse(episode.chat, task))

    running = asyncio.create_task(only_episode(client, solve, episode_timeout=1))
    await until(lambda: running.done() or queued_for(client, 2))
    await client.resume()
    assert (await running).reward == 6


async def queued_for(client, seconds):
    return any(time.time() - job.submitted_at > seconds for job in await client.jobs(state="queued"))


async def test_agents_start_as_the_fleet_has_room(client, fleet):
    await fleet.start(sim_cache_tokens=8192, sim_step_ms=10, sim_prefill_ms=0.02)
    running, most = set(), [0]

    async def solve(episode, task):
        running.add(episode)
        most.append(len(running))
        await converse(episode.chat, f"{episode.id} " * 80, turns=4)
        running.remove(episode)
        return 1

    (group,) = await anext(stream_of(client, [0], solve, group_size=48, episode_timeout=2))
    assert [episode.reward for episode in group] == [1] * 48 and max(most) < 32
