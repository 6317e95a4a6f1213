"""What a release left in Redis and on disk opens whole. writers.py shows how each sample came about."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file

import rollq
from rollq import EpisodeStream, Job, RolloutStream, collate
from rollq_worker.engines.base import derive_seed
from rollq_worker.engines.sim import model
from tests.compatibility import redis_dump, writers
from tests.compatibility.make_samples import SAMPLES, names_of
from tests.compatibility.writers import BEGUN, EXPERTS, SHORT, user
from tests.support.agents import text_of, transcript
from tests.support.audit import audit, own_folder, versions
from tests.support.manuals import connect
from tests.support.releases import RELEASES
from tests.support.servers import RedisServer
from tests.support.tools import TOOLS, require

OTHER_SERVERS = {"redis8": "redis8/bin/redis-server", "valkey": "valkey/bin/valkey-server"}


def sample(name):
    """Runs a test on that sample of each release that has one."""
    paths = [f"{release}/{name}" for release in RELEASES if name in names_of(release)]
    return pytest.mark.parametrize("restored", paths, indirect=True)


@pytest.fixture
def queue():
    return "default"


@pytest.fixture
def server(request, tmp_path_factory):
    """The samples all have the same queue, so each test needs a Redis of its own."""
    other = OTHER_SERVERS.get(getattr(request, "param", None))
    program = require(TOOLS / other) if other else "redis-server"
    options = ("--save", "", "--appendonly", "yes", "--appendfsync", "no")
    with RedisServer(tmp_path_factory.mktemp("redis"), *options, program=program) as server:
        yield server


@pytest.fixture(autouse=True)
def restored(request, server, tmp_path, monkeypatch):
    """The sample's files are in the working folder, and its keys in Redis."""
    shutil.copytree(SAMPLES / request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    redis_dump.load(server.url, Path("redis.jsonl").read_text(), tmp_path)


def read_json(name):
    return json.loads(Path(name).read_text())


def read_rows(name):
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in Path(name).read_text().splitlines()]
    return pyarrow.parquet.read_table(name).to_pylist()


def audit_without_files(result, experts=None, seed=1):
    assert result.status == "done" and result.rollouts
    assert all((rollout.experts is not None) == bool(experts) for rollout in result.rollouts)
    audit(result, seed=seed, experts=experts, folder_of=lambda _: None)


def audit_row(prompt_ids, row, sample=0):
    """The same check for a rollout in a file, which was made with `SHORT` under version 0."""
    key = model.stream(np.array(prompt_ids, np.int32), derive_seed(SHORT.seed, sample, "sample"), 0)
    tokens, logprobs = model.sample(key, 0, SHORT.max_tokens)
    assert (row["token_ids"], row["logprobs"]) == (tokens.tolist(), logprobs.tolist())
    assert [span["version"] for span in row["versions"]] == [0]


def audit_output(rows, count):
    assert sorted(int(row["id"]) for row in rows) == list(range(count))
    for row in rows:
        assert bytes(row["prompt_ids"]).decode() == f"question {row['id']}"
        audit_row(row["prompt_ids"], *row["rollouts"])


def audit_episode(episode, turns, experts=None):
    assert (len(episode.turns), len(episode.branches)) == (turns, 1)
    batch = collate([episode], pad_id=0)
    rollouts = [turn.rollouts[0] for turn in episode.turns]
    assert np.array_equal(batch.input_ids[batch.loss_mask], np.concatenate([one.token_ids for one in rollouts]))
    assert np.array_equal(batch.logprobs[batch.loss_mask], np.concatenate([one.logprobs for one in rollouts]))
    assert not experts or batch.experts_mask[0, :-1].all()
    for turn in episode.turns:
        audit(turn, seed=turn.sampling.seed, folder_of=lambda _: None)
    return batch


@sample("queue")
@pytest.mark.parametrize("server", ["usual", *OTHER_SERVERS], indirect=True)
async def test_a_queue_is_taken_up_where_a_release_left_it(client, fleet, tmp_path):
    empty = own_folder(tmp_path, 0)
    status = await client.status()
    assert (status.paused, status.version, status.adapters, status.settings.max_queued) == (True, 3, {"a": 5}, 77)
    assert (status.done, status.queued, status.cancelled, status.groups) == (4, 5, 1, ["trainer"])
    ended = await client.attach(["ended0", "ended1", "ended2", "unread"]).results(30)
    assert [versions(result.rollouts[0]) for result in ended] == [[3]] * 4
    assert [job.id for job in await client.jobs(version=3)] == [result.id for result in ended]
    await client.submit(Job(id="newer", prompt=[1], session="s", min_version=99))
    # Jobs are listed by their time, and this machine's clock may be behind that of the sample.
    for _ in range(2):
        assert sorted(job.id for job in await client.jobs(session="s")) == ["newer", "waiting"]
    # The same job under the same id must count as known, and not as a conflict.
    await client.submit([BEGUN, *writers.KINDS_OF_JOB])
    await client.retry(["cancelled"])

    # The adapter had no files, and git keeps no empty folder.
    Path("adapter").mkdir()
    await fleet.start(sim_experts=EXPERTS)
    await client.resume()
    begun, tuned, text, chat, retried = await client.attach(["begun", "tuned", "text", "chat", "cancelled"]).results(30)
    assert [(r.continued, r.restarted, versions(r), r.token_count) for r in begun.rollouts] == [(1, 0, [3], 2000)] * 2
    assert (tuned.status, tuned.adapter, tuned.adapter_version) == ("done", "a", 5)
    assert (text_of(text.prompt_ids), text.meta, len(chat.rollouts)) == ("é", {"gold": [1, None]}, 2)
    await client.update_weights(4, empty)
    waiting = await client.result("waiting", timeout=30)
    assert (waiting.tag, versions(waiting.rollouts[0]), waiting.prompt_ids.tolist()) == ("t", [4], [7] * 20_000)
    for result in (*ended, begun, text, chat, retried, waiting):
        audit_without_files(result, experts=8)
    group = client.consume("trainer", timeout=30)
    unacknowledged = {"ended1", "ended2", "unread", "begun", "tuned", "text", "chat", "cancelled", "waiting"}
    assert {(await anext(group)).id for _ in unacknowledged} == unacknowledged


@sample("queue")
async def test_pickled_results_and_jobs_load(client):
    results, jobs = [pickle.loads(Path(name).read_bytes()) for name in ("results.pickle", "jobs.pickle")]
    assert jobs == writers.KINDS_OF_JOB
    assert results == await client.attach(["ended0", "ended1", "ended2"]).results(30)
    for result in results:
        audit_without_files(result, experts=8)
    assert collate(results, pad_id=0).loss_mask.sum() == 24


@sample("store")
async def test_results_and_checkpoints_in_a_store_are_read(client, fleet):
    assert len([path for path in Path("store").rglob("*") if path.is_file()]) >= 2
    await fleet.start(sim_experts=EXPERTS, store=writers.STORE, store_above=0)
    ended, begun = await client.attach(["ended", "begun"]).results(30)
    assert [(rollout.continued, rollout.restarted) for rollout in begun.rollouts] == [(1, 0)] * 2
    for result in (ended, begun):
        audit_without_files(result, experts=8)


@sample("rollout_stream")
async def test_a_stream_goes_on_from_its_saved_state_and_adds_to_its_archive(client, fleet):
    await fleet.start()
    saved, had_archive = read_json("saved.json"), Path("archive").exists()
    stream = RolloutStream(client, writers.stream_jobs(), archive="archive", **writers.ROLLOUT_STREAM)
    stream.load_state_dict(saved["state"])
    results = [result async for groups in stream for result in groups]
    await stream.close()
    assert sorted([*saved["seen"], *(result.meta for result in results)]) == list(range(16))
    assert sorted(result.meta for result in results if result.worker.startswith("old-")) == [4, 5, 6, 7]
    assert (await client.status()).done == 16
    for result in results:
        audit_without_files(result)

    rows = read_rows("archive")
    assert sorted(row["step"] for row in rows) == sorted([1] * 8 * had_archive + [2, 3, 4] * 8)
    for row in rows:
        audit_row(row["prompt_ids"], row, row["sample"])
        assert row["reward"] == (int(row["meta"]) + row["sample"] / 2 if row["step"] == 1 else None)


def assert_holds_the_expected_tensors(folder):
    found, expected = load_file(folder / "model.safetensors"), load_file("expected.safetensors")
    assert {name: tensor.tobytes() for name, tensor in found.items()} == {
        name: tensor.tobytes() for name, tensor in expected.items()
    }


@sample("whole_weights")
async def test_a_new_worker_loads_a_published_checkpoint(client, fleet):
    await fleet.start()
    (result,) = await client.generate([[1]], SHORT, timeout=30)
    (published,) = Path("weights").glob("v2-*")
    assert_holds_the_expected_tensors(published)
    assert versions(result.rollouts[0]) == [2]
    audit(result, seed=1, folder_of=lambda _: published)


@sample("delta_weights")
async def test_a_new_worker_follows_a_chain_of_deltas(client, fleet, tmp_path):
    await fleet.start(weights_dir=str(tmp_path / "local"))
    (result,) = await client.generate([[1]], SHORT, timeout=30)
    assert [(one.version, one.kind) for one in (await client.status()).publications[:2]] == [(3, "delta"), (2, "delta")]
    (patched,) = (tmp_path / "local").rglob("model.safetensors")
    assert_holds_the_expected_tensors(patched.parent)
    assert versions(result.rollouts[0]) == [3]
    audit(result, seed=1, folder_of=lambda _: patched.parent)


@sample("outputs")
@pytest.mark.parametrize("output", writers.OUTPUTS)
async def test_a_run_goes_on_in_the_output_that_a_release_began(client, fleet, output):
    await fleet.start()
    before = read_rows(output)
    writers.write_prompts(8)
    # The second run reads the rows as the first has rewritten them.
    for _ in range(2):
        await asyncio.to_thread(rollq.run, "prompts.jsonl", output, SHORT, redis=fleet.url)
    after = read_rows(output)
    audit_output(after, 8)
    assert (len(before), (await client.status()).done) == (5, 3)
    by_id = {row["id"]: row for row in after}
    for row in before:
        assert_contains(by_id[row["id"]], row)


def assert_contains(new, old):
    """A Parquet file that is written again may gain the columns of a later release."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_contains(new[name], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_contains(*pair)
    else:
        assert new == old


@sample("submitted")
async def test_submitted_rows_are_collected_into_the_output_that_a_release_began(client, fleet, monkeypatch):
    connect(fleet, monkeypatch)
    await fleet.start()
    before = read_rows("rows.jsonl")
    await asyncio.to_thread(writers.command, "collect", "rows", "-o", "rows.jsonl")
    assert len(before) == 2 and read_rows("rows.jsonl")[:2] == before
    audit_output(read_rows("rows.jsonl"), 4)


@sample("submitted")
async def test_a_submitted_batch_file_is_known_again_and_collected_whole(client, fleet, monkeypatch):
    connect(fleet, monkeypatch)
    await asyncio.to_thread(writers.command, "collect", "batch", "-o", "new.jsonl", status=1)
    old, new = [{row["custom_id"]: row["error"] for row in read_rows(n)} for n in ("collected.jsonl", "new.jsonl")]
    assert old == new and "/nowhere" in new["bad"]["message"]
    report = await asyncio.to_thread(writers.command, "submit", "batch.jsonl", "--tag", "batch", "--json")
    assert (json.loads(report)["new"], json.loads(report)["already_there"]) == (0, 2)


@sample("episodes")
async def test_an_ended_episode_is_read_and_an_open_one_goes_on_in_the_same_row(client, fleet):
    transcripts = read_json("transcripts.json")
    ended = await client.episode("ended")
    batch = audit_episode(ended, turns=2, experts=True)
    assert (ended.status, batch.reward.tolist()) == ("done", [0.75])
    assert text_of(batch.input_ids[0]) == transcript(transcripts["ended"][:-1])

    await fleet.start(sim_experts=EXPERTS)
    episode = await client.episode("open")
    assert (episode.status, len(episode.turns)) == ("open", 2)
    reply = await episode.chat(transcripts["open"])
    await episode.finish(0.25)
    batch = audit_episode(episode, turns=3, experts=True)
    assert (text_of(batch.input_ids[0]), batch.reward.tolist()) == (transcript([*transcripts["open"], reply]), [0.25])


@sample("episode_stream")
async def test_an_episode_stream_keeps_its_ended_episodes_and_replays_the_others(client, fleet):
    await fleet.start()
    saved, solved = read_json("saved.json"), []

    async def solve(episode, task):
        solved.append(task)
        await episode.chat([user(task), await episode.chat([user(task)]), user("go on")])
        return 9.0

    stream = EpisodeStream(client, writers.TASKS, solve, archive="archive", **writers.EPISODE_STREAM)
    stream.load_state_dict(saved["state"])
    episodes = [episode async for groups in stream for group in groups for episode in group]
    assert sorted((episode.task, episode.reward) for episode in episodes) == [("b", 1.5)] * 2 + [("c", 9.0)] * 2
    assert solved == ["c", "c"]
    for episode in episodes:
        audit_episode(episode, turns=2)
        assert text_of(episode.turns[0].rollouts[0].token_ids) == saved["first_replies"][episode.id]
        assert [turn.worker.startswith("old-") for turn in episode.turns] == [True, episode.task == "b"]

    rows = [row for row in read_rows("archive") if row["turn"] == 0]
    assert {row["episode"]: bytes(row["token_ids"]).decode() for row in rows} == saved["first_replies"]
    assert {(json.loads(row["meta"]), row["reward"]) for row in rows} == {("a", 0.5), ("b", 1.5), ("c", 9.0)}
