"""Slow tasks are trained on as often as they are given."""

import asyncio
import itertools
import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq import Client, RollqError, WaitTimeout
from rollq.training.mix import choose
from tests.support.streams import both_kinds, ids, numbered, results_of, stream_over, task_of, versions_of
from tests.support.waiting import until, until_job, until_status


def fast_and_slow():
    for index in itertools.count():
        yield {"id": index, "env": "slow", "tokens": 60} if index % 2 else {"id": index, "env": "fast"}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 4), st.integers(0, 5), st.randoms(use_true_random=True))
def test_whatever_ends_first_no_group_outlasts_its_turns(size, bound, random):
    names, began, ready = map(str, itertools.count()), {}, set()
    for step in range(20):
        began |= dict.fromkeys(itertools.islice(names, (bound + 1) * size - len(began)), step)
        turns_left = {id: bound - (step - at) for id, at in began.items()}
        assert min(turns_left.values()) >= 0
        while not (choice := choose(turns_left, ready, size, bound * size, waits=True)):
            ready.add(random.choice(sorted(began.keys() - ready)))
        assert len(choice.batch) == size and choice.batch <= ready and not choice.surplus
        began = {id: at for id, at in began.items() if id not in choice.batch}


@both_kinds
@pytest.mark.parametrize(("bound", "pace"), [(1, 1), (4, 1), (4, 2)])
async def test_slow_tasks_keep_their_share_and_none_is_stale(client, fleet, checkpoint, kind, bound, pace):
    await fleet.start(slots=64, sim_step_ms=2)
    stream, seen = stream_over(kind, client, fast_and_slow(), max_staleness=bound), []
    for step in range(10):
        groups = await anext(stream)
        assert min(versions_of(groups)) >= step * pace - bound
        seen += ids(groups)
        await client.update_weights((step + 1) * pace, checkpoint, mode="interrupt")
    await stream.close()
    assert sorted(seen) == list(range(20)) and not stream.dropped
    assert pace > 1 or stream.metrics()["rollq/reruns"] == 0


@both_kinds
async def test_a_slow_group_is_waited_for_only_when_its_last_turn_has_come(client, fleet, checkpoint, kind):
    await fleet.start(slots=32, sim_step_ms=1)
    tasks = [{"id": 0, "tokens": 100_000}, *numbered(20)[1:]]
    stream = stream_over(kind, client, tasks, batch_size=1, max_staleness=2)
    for version in (0, 0, 1, 2):
        assert ids(await anext(stream)) != [0]
        if version:
            await client.update_weights(version, checkpoint, mode="interrupt")
    stream._options.timeout = 1
    with pytest.raises(WaitTimeout, match="waited for a group that the next update would make stale"):
        await anext(stream)
    await stream.close()


@both_kinds
async def test_a_group_that_a_leap_has_made_stale_runs_again_and_goes_first(client, fleet, checkpoint, kind):
    await fleet.start()
    stream = stream_over(kind, client, numbered(8))
    first = ids(await anext(stream))
    await until_status(client, lambda status: status.done == (4 if kind == "jobs" else 8))
    await client.update_weights(5, checkpoint)
    second = await anext(stream)
    assert sorted(first + ids(second)) == [0, 1, 2, 3] and versions_of(second) == {5}
    assert not stream.dropped and stream.metrics()["rollq/reruns"] == 2


async def test_a_group_that_others_keep_making_stale_fails_with_the_cause(client, fleet, checkpoint):
    await fleet.start(sim_step_ms=1, checkpoint_interval=0.02)
    stream = stream_over("jobs", client, [{"id": 0, "tokens": 100_000}], batch_size=1, max_staleness=0)
    reading = asyncio.create_task(anext(stream))
    for version in range(1, 6):
        await until(lambda version=version: stream.metrics()["rollq/reruns"] == version - 1)
        await until_job(client, f"{stream.state_dict()['stream']}-0", lambda job: job.tokens)
        await client.update_weights(version, checkpoint, mode="interrupt")
    with pytest.raises(RollqError, match="turned stale 5 times"):
        await reading


@both_kinds
async def test_environments_split_the_metrics_the_drops_and_the_archive(client, fleet, tmp_path, kind):
    await fleet.start()

    def stream():
        return stream_over(
            kind,
            client,
            [{"id": index, "env": ("math", "code", "lost")[index % 3], "tokens": 1 + index % 3} for index in range(6)],
            batch_size=2,
            max_staleness=0,
            environment=lambda task: task["env"],
            reward=lambda group: [task_of(group)["tokens"]] * 2,
            keep=lambda group: task_of(group)["env"] != "lost",
            archive=tmp_path / "archive",
        )

    first = stream()
    await anext(first), await anext(first)
    (second := stream()).load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [groups async for groups in second] == [] and second.metrics()["rollq/env/lost/dropped/filtered"] == 2
    await first.close()
    figures = {name.removeprefix("rollq/env/"): value for name, value in first.metrics().items()}
    assert [figures[f"{name}/share"] for name in ("math", "code", "lost")] == [0.5, 0.5, 0]
    assert (figures["math/reward/mean"], figures["code/reward/mean"], figures["code/tokens"]) == (1, 2, 4)
    assert (figures["lost/dropped/filtered"], figures["math/dropped/filtered"]) == (1, 0)
    rows = pyarrow.parquet.read_table(tmp_path / "archive").to_pylist()
    assert {(row["environment"], row["reward"]) for row in rows} == {("math", 1), ("code", 2)}


@both_kinds
async def test_other_ranks_find_the_latest_batches_whatever_the_budget(client, fleet, server, queue, kind):
    await fleet.start()
    await client.configure(result_budget=1)
    options = {"batch_size": 1, "keep": lambda group: task_of(group)["id"] % 2}
    streams = [stream_over(kind, client, numbered(10), **options) for _ in range(2)]
    batches = [[result.id for result in results_of(group)] for stream in streams async for (group,) in stream]
    # Ten seconds pass for whatever is not held.
    key = f"rollq:{{{queue}}}:read"
    for id, _ in server.admin.zrange(key, 0, -1, withscores=True):
        server.admin.zincrby(key, -10_000, id)
    await until(lambda: len(server.admin.keys(f"rollq:{{{queue}}}:result:*")) == 8 * len(batches[0]))
    async with Client(server.url, queue) as rank:
        held = await rank.attach(itertools.chain(*batches[2:])).results(30)
    assert {result.status for result in held} == {"done"}
    for stream in streams:
        await stream.ack(stream.state_dict())
    assert (await client.status()).stored_bytes == 0
