"""`EpisodeStream`: groups, limits, staleness and restoring."""

import asyncio
import sys
import threading
import time
from types import SimpleNamespace

import openai
import pytest

from rollq import Client, InvalidJob, RollqError, Sampling, UnknownJob, WaitTimeout, collate
from tests.support.agents import converse, counting_engine, stream_of, text_of, through_sdk, transcript, user
from tests.support.waiting import until


async def solve(episode, task):
    await converse(episode.chat, task)
    return task


def versions(group):
    return {span.version for episode in group for turn in episode.turns for span in turn.rollouts[0].versions}


async def test_agents_that_append_to_their_tasks_messages_do_not_see_each_other(client, fleet):
    async def solve(episode, task):
        task["messages"].append(await episode.chat(task["messages"]))
        return len(task["messages"])

    await fleet.start()
    task = {"messages": [user("hello")]}
    ((group,),) = [groups async for groups in stream_of(client, [task], solve, group_size=3)]
    assert [episode.reward for episode in group] == [2, 2, 2]
    assert group[0].task is task and task == {"messages": [user("hello")]}


async def test_whole_groups_come_with_their_rewards_and_an_ack_frees_redis(client, fleet):
    await fleet.start()
    stream = stream_of(client, range(5), solve, group_size=3, batch_size=2, max_staleness=1, tag="agents")
    batches = [groups async for groups in stream]
    assert [len(groups) for groups in batches] == [2, 2, 1]
    groups = sorted((group for groups in batches for group in groups), key=lambda group: group[0].task)
    batch = collate(groups, pad_id=0, device="cpu")
    assert batch.reward.tolist() == batch.group.tolist() == [task for task in range(5) for _ in range(3)]
    assert batch.episode.tolist() == list(range(15)) and set(batch.token_count.tolist()) == {15}
    assert len(await client.jobs(tag="agents")) == 45
    assert await stream.ack(stream.state_dict()) == 45
    assert await client.jobs() == [] and (await client.status()).stored_bytes == 0
    with pytest.raises(UnknownJob):
        await client.episode(groups[0][0].id)


async def test_agents_of_any_make_reach_the_streams_own_gateway(client, fleet):
    await fleet.start()
    said = {}

    async def blocking(episode, task):
        api = openai.OpenAI(base_url=episode.base_url, api_key="unused", timeout=30)
        await episode.chat([user("first")])
        return len(api.chat.completions.create(model="gpt-5", messages=[user("hi")]).choices[0].message.content)

    def plain(episode, task):
        said[episode.id] = asyncio.run(converse(episode.chat, task))
        return 5

    async def elsewhere(episode, task):
        code = "import openai; openai.chat.completions.create(model='m', messages=[{'role': 'user', 'content': 'x'}])"
        variables = {"OPENAI_BASE_URL": episode.base_url, "OPENAI_API_KEY": "unused"}
        return 5 + await (await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=variables)).wait()

    await fleet.stop(fleet.services[0])
    await fleet.spawn(client)
    for agent, turns in ((blocking, 2), (plain, 3), (elsewhere, 1), (lambda episode, task: solve(episode, 5), 3)):
        ((group,),) = [groups async for groups in stream_of(client, [0], agent)]
        assert [(episode.reward, len(episode.turns)) for episode in group] == [(5, turns)] * 2
        if agent is plain:
            assert text_of(group[0].branches[0].token_ids) == transcript(said[group[0].id])


async def test_an_agent_that_goes_wrong_ends_its_own_episode_with_the_cause(client, fleet):
    await fleet.start()

    async def raises(episode):
        await episode.chat([user("hi")])
        raise KeyError("tool")

    async def exits(episode):
        sys.exit(3)

    async def cancels_itself(episode):
        raise asyncio.CancelledError

    async def talks_too_much(episode):
        for _ in range(4):
            await episode.chat([user("hi")])

    async def has_a_failing_tool(episode):
        async with asyncio.TaskGroup() as tools:
            tools.create_task(raises(episode))

    agents = [
        (None, lambda episode: solve(episode, 0)),
        ("agent_error", raises),
        ("agent_error", exits),
        ("agent_error", cancels_itself),
        ("timeout", lambda episode: asyncio.Event().wait()),
        ("context_length", lambda episode: through_sdk(episode.base_url)([user("x" * 140_000)])),
        ("max_turns", lambda episode: converse(lambda m: episode.chat(m, max_tokens=1), 0, turns=99)),
        ("max_tokens", talks_too_much),
        ("bad_reward", lambda episode: asyncio.sleep(0)),
        ("bad_reward", lambda episode: asyncio.sleep(0, float("nan"))),
        ("bad_reward", lambda episode: asyncio.sleep(0, SimpleNamespace(item=1))),
        ("agent_error", has_a_failing_tool),
    ]

    async def agent(episode, task):
        return await agents[int(episode.id.split("-")[1])][1](episode)

    limits = {"max_turns": 4, "max_tokens": 15, "episode_timeout": 3}
    ((group,),) = [groups async for groups in stream_of(client, [0], agent, group_size=len(agents), **limits)]
    assert [episode.error and episode.error.code for episode in group] == [code for code, _ in agents]
    assert [episode.reward for episode in group] == [0] + [None] * (len(agents) - 1)
    assert (await client.episode(group[1].id)).error.message == group[-1].error.message == "KeyError: 'tool'"
    assert len(group[6].turns) == 4 and collate([group], pad_id=0).episode.tolist() == [0]


async def test_a_step_that_blocks_the_loop_is_not_the_agents_time(client, fleet):
    await fleet.start()
    began, stepped = asyncio.Event(), asyncio.Event()

    async def agent(episode, task):
        if task:
            began.set()
            await stepped.wait()
        await began.wait()
        return await solve(episode, task)

    stream = stream_of(client, [0, 1], agent, max_staleness=1, episode_timeout=3)
    await anext(stream)
    time.sleep(3.1)
    stepped.set()
    assert [episode.reward for episode in (await anext(stream))[0]] == [1, 1]


async def test_groups_that_all_fail_are_dropped_and_a_run_of_them_raises(client, fleet):
    dropped = []
    stream = stream_of(
        client, range(9), lambda episode, task: next(iter(())), batch_size=2, on_drop=lambda *a: dropped.append(a)
    )
    with pytest.raises(RollqError, match=r"2 tasks in a row failed, the last with agent_error: .*StopIteration"):
        await anext(stream)
    assert [reason for _, reason in dropped] == ["failed"] * 2


async def test_filtering_oversampling_and_concurrency(client, fleet):
    await fleet.start()
    running, most, stopped = set(), [0], []

    async def agent(episode, task):
        running.add(episode)
        most.append(len(running))
        try:
            await (asyncio.Event().wait() if task == 0 else converse(episode.chat, task))
        except asyncio.CancelledError:
            stopped.append(task)
            raise
        finally:
            running.discard(episode)
        return task % 2

    stream = stream_of(client, range(99), agent, oversample=1, concurrency=3, keep=lambda group: not group[0].reward)
    (group,) = await anext(stream)
    assert (group[0].task, stream.dropped, max(most), stopped) == (2, {"filtered": 1, "surplus": 1}, 3, [0, 0])


async def test_an_episode_is_as_stale_as_its_oldest_token(client, fleet, checkpoint):
    await fleet.start(engine := counting_engine())
    waiting, go_on = [], asyncio.Event()

    async def agent(episode, task):
        async def between(turn):
            if task < 2 and turn == 0:
                waiting.append(episode)
                await go_on.wait()

        await converse(episode.chat, task, between=between)
        return 1

    stream = stream_of(client, range(3), agent, max_staleness=1, on_stale="drop")
    first = asyncio.create_task(anext(stream))
    await until(lambda: len(waiting) == 4)
    await client.update_weights(2, checkpoint)
    go_on.set()
    (group,) = await first
    assert (group[0].task, versions(group), stream.dropped["stale"]) == (2, {2}, 2)
    assert len(engine.requests) == 4 + 6


async def test_a_seed_repeats_a_run_and_its_attempts_differ(client, fleet):
    await fleet.start()
    runs = []
    for _ in range(2):
        (group,) = await anext(stream_of(client, [0], solve, sampling=Sampling(max_tokens=9, seed=7)))
        runs.append([text_of(episode.branches[0].token_ids) for episode in group])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


class Interruptible:
    """Task 0 finishes. The others stop after two turns for as long as `stops` is set."""

    def __init__(self):
        self.stops, self.stopped, self.runs, self.replies, self.word = True, 0, [], {}, "same"

    async def __call__(self, episode, task):
        self.runs.append(task)
        messages = [user(f"task {task}")]
        for turn in range(4):
            messages += [await episode.chat(messages), user(self.word if turn == 0 else "more")]
            self.replies.setdefault((episode.id, turn), []).append(messages[-2]["content"])
            if task and turn == 1 and self.stops:
                await episode.log(stopped=True)
                self.stopped += 1
                await asyncio.Event().wait()
        return 1


async def interrupted(fleet, agent):
    async with Client(fleet.url, fleet.queue) as client:
        stream = stream_of(client, range(2), agent, batch_size=2)
        state, reading = stream.state_dict(), asyncio.create_task(anext(stream))
        await until(lambda: agent.stopped == 2 and stream._ready)
        reading.cancel()
    agent.stops, agent.runs = False, []
    return state


async def restored(client, agent, state, tasks=range(2), **options):
    stream = stream_of(client, tasks, agent, batch_size=2, **options)
    stream.load_state_dict(state)
    return await anext(stream)


async def test_after_a_restore_the_agent_runs_again_and_the_model_does_not(client, fleet):
    await fleet.start(engine := counting_engine())
    state = await interrupted(fleet, agent := Interruptible())
    groups = await restored(client, agent, state)
    assert agent.runs == [1, 1] and len(engine.requests) == 16
    assert all(len(set(replies)) == 1 for replies in agent.replies.values())
    assert collate(groups, pad_id=0).token_count.tolist() == [20] * 4


async def test_the_first_call_that_differs_drops_the_records_later_turns(client, fleet):
    await fleet.start(engine := counting_engine())
    state = await interrupted(fleet, agent := Interruptible())
    agent.word = "other"
    _, group = await restored(client, agent, state)
    assert len(engine.requests) == 16 + 2
    for episode in group:
        (branch,) = episode.branches
        assert len(branch.turns) == 4 and "other" in text_of(branch.token_ids) and not episode.info
        assert [len(set(agent.replies[episode.id, turn])) for turn in range(2)] == [1, 2]


async def test_a_parallel_part_that_runs_ahead_does_not_end_the_replay(client, fleet):
    await fleet.start(engine := counting_engine())
    stopped = asyncio.Event()

    async def agent(episode, task):
        await converse(episode.chat, "one part", turns=3 if stopped.is_set() else 2)
        await converse(episode.chat, "the other", turns=2)
        if not stopped.is_set():
            stopped.set()
            await asyncio.Event().wait()
        return 1

    stream = stream_of(client, [0], agent, group_size=1)
    state, reading = stream.state_dict(), asyncio.create_task(anext(stream))
    await stopped.wait()
    reading.cancel()
    await stream.close()
    ((episode,),) = await restored(client, agent, state, [0], group_size=1)
    assert [len(branch.turns) for branch in episode.branches] == [3, 2] and len(engine.requests) == 5


async def test_a_restore_keeps_nothing_of_other_weights_or_settings(client, fleet, checkpoint):
    await fleet.start()
    await client.update_weights(3, checkpoint)
    agent = Interruptible()
    state = await interrupted(fleet, agent) | {"versions": {"": 3}}
    await client.update_weights(2, checkpoint, rollback=True)
    assert [versions(group) for group in await restored(client, agent, state)] == [{2}, {2}]
    groups = await restored(client, agent, state, sampling=Sampling(max_tokens=2))
    assert collate(groups, pad_id=0).token_count.tolist() == [8] * 4


async def test_a_state_covers_what_the_trainer_has_published_and_the_tasks_as_they_came(client, fleet, checkpoint):
    await fleet.start(engine := counting_engine())

    async def agent(episode, task):
        task.append("a note of the agent's")
        return await solve(episode, 1)

    stream = stream_of(client, [[], []], agent, concurrency=1)
    await anext(stream)
    await client.update_weights(1, checkpoint)
    state = stream.state_dict()
    (lost,) = await anext(stream)
    stream = stream_of(client, [[], []], agent)
    stream.load_state_dict(state)
    (group,) = await anext(stream)
    assert [episode.turns for episode in group] == [episode.turns for episode in lost] and len(engine.requests) == 12


async def test_an_agent_on_a_thread_gets_no_more_answers_once_it_is_dropped(client, fleet):
    await fleet.start()
    began, dropped, errors = threading.Event(), threading.Event(), []

    def agent(episode, task):
        asyncio.run(episode.chat([user("hi")]))
        if task:
            return began.wait(30)
        began.set()
        dropped.wait(30)
        try:
            asyncio.run(episode.chat([user("more")]))
        except RollqError as error:
            errors.append((episode.id, str(error)))

    stream = stream_of(client, [0, 1], agent, group_size=1, oversample=1)
    await anext(stream)
    dropped.set()
    ((id, message),) = await until(lambda: errors)
    await stream.close()
    assert "has ended" in message and (await client.episode(id)).error.code == "dropped"


async def test_a_wait_says_why_and_closing_the_client_stops_the_agents(fleet):
    async with Client(fleet.url, fleet.queue) as client:
        with pytest.raises(WaitTimeout, match=r"0 of 1 groups .* no live worker"):
            await anext(stream_of(client, [0], solve, timeout=1))
    async with Client(fleet.url, fleet.queue) as client:
        assert [job.state for job in await client.jobs()] == ["cancelled"] * 2


async def test_bad_options_are_named(client):
    for error, message, options in [
        (ValueError, "group_size must be", {"group_size": 0}),
        (ValueError, "episode_timeout must be", {"episode_timeout": None}),
        (ValueError, "gateway must be a URL", {"gateway": "host:8000"}),
        (InvalidJob, "no option 'temperature'", {"temperature": 1}),
        (TypeError, "never awaited", {"keep": solve}),
        (InvalidJob, "^an episode's settings: .*temperature", {"sampling": Sampling(temperature=9)}),
    ]:
        with pytest.raises(error, match=message):
            stream_of(client, [0], solve, **options)
