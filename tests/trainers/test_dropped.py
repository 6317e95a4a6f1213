"""What the archive and the metrics say of the groups that the trainer never got, and of where the time went."""

import asyncio
import json

import pandas
import pyarrow.parquet
import pytest

from rollq import Job, RolloutStream, RollqError, Sampling
from rollq.training import archive
from tests.support.agents import converse, in_dialect, only_episode, stream_of, user
from tests.support.streams import both_kinds, numbered, stream_over, task_of


def rows_in(folder):
    return pyarrow.parquet.read_table(sorted(map(str, folder.glob("*.parquet")))).to_pylist()


@both_kinds
async def test_the_metrics_count_the_groups_that_a_filter_removes(client, fleet, tmp_path, kind):
    await fleet.start()
    rewards = [[1, 1], [1, 1], [1, 1], [0, 1]]
    stream = stream_over(
        kind,
        client,
        numbered(4),
        batch_size=1,
        max_staleness=0,
        reward=lambda group: rewards[task_of(group)["id"]],
        keep=lambda group: task_of(group)["id"] == 3,
        environment=lambda task: "all",
        archive=tmp_path / "run",
    )
    await anext(stream)
    await stream.close()
    figures = {"reward/mean": 7 / 8, "reward/batch_mean": 0.5, "samples": 2, "ended_samples": 8, "tokens": 6}
    for prefix in ("rollq/", "rollq/env/all/"):
        assert {name: stream.metrics()[prefix + name] for name in figures} == figures
    assert pandas.read_parquet(tmp_path / "run")["reward"].tolist() == [0, 1]
    dropped = rows_in(tmp_path / "run" / "_dropped")
    assert [(row["step"], row["dropped"], row["reward"], row["tokens"]) for row in dropped] == [
        (1, "filtered", 1, 3)
    ] * 6


@both_kinds
@pytest.mark.parametrize("how", ["raises", "hangs"])
async def test_a_group_whose_grader_fails_keeps_its_text_and_gets_no_reward(client, fleet, tmp_path, kind, how):
    await fleet.start()

    async def grade(group):
        if task_of(group)["id"] == 2:
            await asyncio.sleep(60) if how == "hangs" else 1 / 0
        return [1, 1]

    tasks = numbered(3, reward=5.0)
    stream = stream_over(kind, client, tasks, reward=grade, reward_timeout=0.3, archive=tmp_path / "run")
    assert len([groups async for groups in stream]) == 1
    rows = rows_in(tmp_path / "run" / "_dropped")
    assert [(json.loads(row["meta"])["id"], row["reward"], row["episode_reward"]) for row in rows] == [
        (2, None, None)
    ] * 2
    for row in rows:
        assert row["error"].startswith("reward_timeout" if how == "hangs" else "reward_error: reward raised ZeroDiv")
        assert len(row["text"]) == 3 and row["grading_seconds"] >= (0.3 if how == "hangs" else 0)


async def test_the_failures_that_stop_a_stream_are_in_its_archive(client, fleet, tmp_path):
    await fleet.start()

    async def solve(episode, task):
        await episode.chat([user("run it")])
        await episode.log(sandbox="box-7")
        raise OSError("the sandbox is gone")

    stream = stream_of(client, range(2), solve, batch_size=2, archive=tmp_path / "run")
    with pytest.raises(RollqError, match="2 tasks in a row failed"):
        await anext(stream)
    await client.close()
    rows = rows_in(tmp_path / "run" / "_dropped")
    assert len(rows) == 4 and not [*(tmp_path / "run").glob("*.parquet")]
    assert {(row["step"], row["dropped"], row["error"], row["info"], row["tokens"]) for row in rows} == {
        (1, "failed", "agent_error: OSError: the sandbox is gone", '{"sandbox": "box-7"}', 5)
    }


async def test_failed_episodes_count_though_their_whole_group_is_dropped(client, fleet):
    await fleet.start()

    async def solve(episode, task):
        await episode.chat([user("a")])
        return 1 / task

    stream = stream_of(client, [1, 0, 1, 1, 1], solve, batch_size=2)
    await anext(stream)
    assert (stream.metrics()["rollq/failed_episodes"], stream.metrics()["rollq/reward/mean"]) == (2 / 6, 1)
    await anext(stream)
    assert stream.metrics()["rollq/failed_episodes"] == 0


@pytest.mark.parametrize(("dialect", "field"), [("messages", "system"), ("responses", "instructions")])
async def test_a_system_prompt_beside_the_messages_is_archived_once(client, fleet, tmp_path, dialect, field):
    await fleet.start()

    async def solve(episode, task):
        return len(await converse(in_dialect(dialect, episode.base_url, fields={field: "Be brief."}), task, 2))

    await only_episode(client, solve, archive=tmp_path / "run")
    rows = rows_in(tmp_path / "run")
    assert [[one["role"] for one in json.loads(row["prompt"])] for row in rows] == [["system", "user"], ["user"]]
    assert all(row["text"] in str(json.loads(row["reply"])[0]["content"][0]["text"]) for row in rows)


async def test_a_job_that_fails_has_a_row_with_its_prompt_and_its_cause(client, fleet, tmp_path):
    await fleet.start()
    short = Sampling(max_tokens=2)
    jobs = [
        Job(prompt="for a stranger", adapter="unknown", sampling=short, meta=0),
        *[Job(prompt="a", sampling=short)] * 2,
    ]
    stream = RolloutStream(client, jobs, batch_size=2, max_staleness=0, archive=tmp_path / "run", timeout=30)
    assert len([groups async for groups in stream]) == 1
    (row,) = rows_in(tmp_path / "run" / "_dropped")
    assert (row["prompt"], row["meta"], row["sample"], row["dropped"]) == ("for a stranger", "0", None, "failed")
    assert "unknown" in row["error"]


async def test_many_dropped_groups_do_not_wait_in_memory_for_a_batch(client, fleet, tmp_path, monkeypatch):
    await fleet.start()
    monkeypatch.setattr(archive, "_GROUPS_A_FILE", 4)
    stream = stream_over("jobs", client, numbered(20), max_staleness=0, keep=lambda _: False, archive=tmp_path / "run")
    assert [groups async for groups in stream] == []
    sizes = [pyarrow.parquet.read_metadata(file).num_rows for file in (tmp_path / "run" / "_dropped").iterdir()]
    assert sum(sizes) == 40 and max(sizes) == 8


@pytest.mark.parametrize("grader", ["solve", "reward"])
async def test_an_episodes_time_is_split_into_queue_generation_tools_and_grading(client, fleet, tmp_path, grader):
    started = asyncio.Event()

    async def solve(episode, task):
        started.set()
        await converse(episode.chat, task, 2, lambda turn: asyncio.sleep(0 if turn else 0.4))
        return await grade([episode]) and 1 if grader == "solve" else None

    async def grade(group):
        await asyncio.sleep(0.6)
        return [1]

    options = {"reward": grade} if grader == "reward" else {}
    stream = stream_of(client, [0], solve, group_size=1, archive=tmp_path / "run", **options)
    batch = asyncio.create_task(anext(stream))
    await started.wait()
    await asyncio.sleep(1)
    await fleet.start(sim_step_ms=20)
    await batch
    await stream.close()
    first, second = rows_in(tmp_path / "run")
    least = {"queue_seconds": 0.5, "generation_seconds": 0.15, "tool_seconds": 0.39, "grading_seconds": 0.59}
    assert all(first[name] >= seconds and second[name] is None for name, seconds in least.items()), first
    # A busy machine may stretch any part, but no second is counted twice.
    assert sum(first[name] for name in least) <= first["wait_seconds"] + 0.01
