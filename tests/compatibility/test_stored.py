"""What a release left in Redis and on disk is taken up by the present code."""

import json
import pickle

import pyarrow.parquet
import pytest

from rollq import Job, RolloutStream, Sampling
from tests.support.audit import audit, own_folder, versions
from tests.support.waiting import until, until_status

FIRST_DAY = """
import asyncio, pickle, sys
from rollq import Client, Job, Sampling

async with Client() as client:
    await client.configure(max_queued=77)
    await client.update_weights(3, "version0")
    await client.load_adapter("a", 5, "version0")
    short = Sampling(max_tokens=8, seed=1)
    ended = await client.submit([Job(id=f"ended{i}", prompt=[i], sampling=short) for i in range(3)])
    results = await ended.results(30)
    group = client.consume("trainer")
    await client.ack("trainer", (await anext(group)).id)
    await anext(group)
    await client.submit(Job(id="begun", prompt=[1], sampling=Sampling(max_tokens=2000, seed=1), n=2))
    while (await client.jobs("begun"))[0].tokens == 0:
        await asyncio.sleep(0.01)
    await client.pause("handback")
    await client.submit([
        Job(id="waiting", prompt=range(20_000), sampling=short, min_version=4, tag="t", session="s"),
        Job(id="tuned", prompt="hi", adapter="a", sampling=Sampling(max_tokens=8)),
    ])
    sys.stdout.buffer.write(pickle.dumps(results))
"""


async def test_a_queue_is_taken_up_where_a_release_left_it(release, client, fleet, tmp_path):
    empty, options = own_folder(tmp_path, 0), {"sim_step_ms": 1, "sim_experts": "2x2x8", "checkpoint_interval": 0.05}
    old = await fleet.spawn(client, environment=release.environment, **options)
    ended = pickle.loads(await release.run(FIRST_DAY))
    old.stop()

    status = await client.status()
    assert (status.paused, status.version, status.adapters, status.settings.max_queued) == (True, 3, {"a": 5}, 77)
    assert (status.done, status.queued, status.groups) == (3, 3, ["trainer"])
    assert await client.attach(result.id for result in ended).results(30) == ended
    assert [job.id for job in await client.jobs(version=3)] == [result.id for result in ended]
    await client.submit(Job(id="newer", prompt=[1], session="s", min_version=99))
    for _ in range(2):
        assert [job.id for job in await client.jobs(session="s")] == ["waiting", "newer"]
    # The same job under the same id must count as known, and not as a conflict.
    await client.submit(Job(id="begun", prompt=[1], sampling=Sampling(max_tokens=2000, seed=1), n=2))

    await fleet.start(**options)
    await client.resume()
    begun, tuned = await client.attach(["begun", "tuned"]).results(30)
    assert [(r.continued, r.restarted, versions(r)) for r in begun.rollouts] == [(1, 0, [3])] * 2
    assert (tuned.status, tuned.adapter_version) == ("done", 5)
    await client.update_weights(4, empty)
    waiting = await client.result("waiting", timeout=30)
    assert (waiting.tag, versions(waiting.rollouts[0])) == ("t", [4])
    for result in (*ended, begun, waiting):
        audit(result, seed=1, experts=8, folder_of=lambda _: empty)
    group = client.consume("trainer", timeout=30)
    assert {(await anext(group)).id for _ in range(5)} == {"ended1", "ended2", "begun", "tuned", "waiting"}


async def test_a_stream_goes_on_from_the_state_that_a_release_saved(release, client, fleet):
    await fleet.start()
    saved = await release.run("""
import json
from rollq import Client, Job, RolloutStream, Sampling

async with Client() as client:
    jobs = (Job(prompt=[i], sampling=Sampling(max_tokens=4), meta=i) for i in range(16))
    stream = RolloutStream(client, jobs, batch_size=4, max_staleness=1, timeout=30)
    print(json.dumps([[result.meta for result in await anext(stream)], stream.state_dict()]))
""")
    seen, state = json.loads(saved)
    jobs = (Job(prompt=[index], sampling=Sampling(max_tokens=4), meta=index) for index in range(16))
    stream = RolloutStream(client, jobs, batch_size=4, max_staleness=1, timeout=30)
    stream.load_state_dict(state)
    seen += [result.meta async for groups in stream for result in groups]
    assert sorted(seen) == list(range(16))
    assert (await client.status()).done == 16


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_rows(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return pyarrow.parquet.read_table(path).to_pylist()


@pytest.mark.parametrize("output", ["out.jsonl", "out/"])
async def test_a_run_goes_on_in_the_output_that_a_release_began(release, present, client, fleet, tmp_path, output):
    await fleet.start()
    prompts = [{"id": index, "prompt": f"question {index}", "gold": index} for index in range(8)]
    write_lines(tmp_path / "prompts.jsonl", prompts[:5])
    await release.rollq("run", "prompts.jsonl", "-o", output, "--max-tokens", 4)
    before = read_rows(tmp_path / output)
    await client.purge()
    write_lines(tmp_path / "prompts.jsonl", prompts)
    await present.rollq("run", "prompts.jsonl", "-o", output, "--max-tokens", 4)
    after = read_rows(tmp_path / output)
    assert len(before) == 5 and all(row in after for row in before)
    assert sorted(int(row["id"]) for row in after) == list(range(8))


async def test_a_batch_file_that_a_release_submitted_is_collected_whole(release, present, fleet, tmp_path):
    await fleet.start()
    line = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "hi"}}
    write_lines(
        tmp_path / "batch.jsonl", [line | {"custom_id": "good"}, line | {"custom_id": "bad", "url": "/nowhere"}]
    )
    rows = []
    for code, output in ((release, tmp_path / "old.jsonl"), (present, tmp_path / "new.jsonl")):
        await code.rollq("submit", "batch.jsonl", "--tag", "batch")
        await code.rollq("collect", "batch", "-o", output, status=1)
        rows.append({row["custom_id"]: row["error"] for row in read_rows(output)})
    assert rows[0] == rows[1] and "/nowhere" in rows[1]["bad"]["message"]


@pytest.mark.parametrize("first", ["release", "present"])
async def test_files_in_a_store_pass_between_a_release_and_the_present(
    release, present, client, fleet, tmp_path, first
):
    writer, taker = (release, present) if first == "release" else (present, release)
    empty, store = own_folder(tmp_path, 0), tmp_path / "store"
    options = {"sim_step_ms": 1, "sim_experts": "2x2x8", "store": store, "store_above": 0, "checkpoint_interval": 0.05}
    worker = await fleet.spawn(client, environment=writer.environment, grace=0, **options)
    await client.submit(Job(id="ended", prompt=[1], sampling=Sampling(max_tokens=8, seed=1)))
    await until_status(client, lambda status: status.done)
    await client.submit(Job(id="begun", prompt=[2], sampling=Sampling(max_tokens=3000, seed=1), n=2))

    async def has_begun():
        return (await client.jobs("begun"))[0].tokens

    await until(has_begun)
    worker.stop()
    assert len([path for path in store.rglob("*") if path.is_file()]) >= 2

    await fleet.spawn(client, environment=taker.environment, **options)
    ended, begun = pickle.loads(
        await taker.run("""
import pickle, sys
from rollq import Client

async with Client() as client:
    sys.stdout.buffer.write(pickle.dumps(await client.attach(["ended", "begun"]).results(30)))
""")
    )
    assert [(rollout.continued, rollout.restarted) for rollout in begun.rollouts] == [(1, 0)] * 2
    for result in (ended, begun):
        audit(result, seed=1, experts=8, folder_of=lambda _: empty)
