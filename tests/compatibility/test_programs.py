"""A program that was written against a release keeps working, and releases can share a fleet."""

import json
import pickle
import re
from pathlib import Path

import msgspec
import pytest

from rollq import ControlError, Job, JobConflict, Reached, Sampling, Session, collate
from rollq_schemas.codec.jobs import encode_job
from rollq_schemas.limits import FORMAT
from rollq_schemas.queue import Queue
from tests.support import samples
from tests.support.audit import audit, own_folder
from tests.support.models import make_model
from tests.support.training import nudge
from tests.support.waiting import until_status

SURFACE = Path(__file__).with_name("surface.py")
SHORT = Sampling(max_tokens=8, seed=1)
# This decides only where a record lies, and a release reads records from either place.
RETUNED = ["rollq worker has store_above=1048576"]


async def test_every_name_argument_flag_and_route_is_still_there(release, present):
    old, new = [set(json.loads(await code.python(SURFACE))) for code in (release, present)]
    assert {
        "rollq.Client.generate takes n by name",
        "rollq run requires --output",
        "the gateway serves GET /v1/models",
    } < old
    assert sorted(fact for fact in old - new if " requires " not in fact) == RETUNED
    demands = [fact for fact in new - old if " requires " in fact]
    assert [fact for fact in demands if f"{fact.partition(' requires ')[0]} exists" in old] == []


async def test_what_a_release_pickled_still_loads(release, client, fleet, server, queue):
    await fleet.start()
    pickled = await release.run(f"""
import pickle, sys
from rollq import Client, JobConflict, Probe, Reached, Sampling, Session, collate
from rollq.integrations.skyrl import InferenceEngine
from tests.support import samples

async with Client() as client:
    session = Session([1, 2])
    await session.generate(client, Sampling(max_tokens=4), timeout=30)
    sys.stdout.buffer.write(pickle.dumps({{
        "records": [samples.TEXT_JOB, samples.CHAT_JOB, samples.API_JOB, samples.TOKEN_JOB, samples.RESULT],
        "session": session,
        "tensors": collate([session], pad_id=0),
        "status": await client.status(),
        "jobs": await client.jobs(),
        "reached": Reached(["a"]),
        "probe": Probe(token_ids=[[1, 2]], logprobs=[[-1.0]]),
        "error": JobConflict("taken", ["a"]),
        "engine": InferenceEngine({server.url!r}, {queue!r}, model_name="policy"),
    }}))
""")
    loaded = pickle.loads(pickled)
    assert loaded["records"] == [samples.TEXT_JOB, samples.CHAT_JOB, samples.API_JOB, samples.TOKEN_JOB, samples.RESULT]
    assert (loaded["reached"], loaded["probe"].logprobs, loaded["jobs"]) == (
        Reached(["a"]),
        [[-1.0]],
        await client.jobs(),
    )
    assert (loaded["status"].done, loaded["status"].workers[0].unfit) == (1, None)
    assert isinstance(loaded["error"], JobConflict) and loaded["error"].ids == ["a"]
    session = loaded["session"]
    assert isinstance(session, Session)
    assert collate([session], pad_id=0).input_ids.tolist() == loaded["tensors"].input_ids.tolist()
    await session.generate(client, Sampling(max_tokens=4), timeout=30)
    assert collate([session], pad_id=0).loss_mask.sum() == 8
    output = await loaded["engine"].generate({"prompt_token_ids": [[1]], "sampling_params": {"max_tokens": 3}})
    assert len(output["response_ids"][0]) == 3
    await loaded["engine"].teardown()


async def test_the_manual_of_a_release_runs_with_its_client_on_new_workers(release, client, fleet, tmp_path):
    (tmp_path / "checkpoints" / "1").mkdir(parents=True)
    await fleet.start()
    pages = sorted([*release.folder.glob("*.md"), *release.folder.glob("docs/*.md")])
    examples = [code for page in pages for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)]
    for example in examples:
        await client.update_weights(0, own_folder(tmp_path, 0), rollback=True, wake=True)
        await release.run(example)
    assert len(examples) > 5 and (await client.status()).failed == 0


async def test_a_new_client_controls_a_fleet_of_old_and_new_workers(release, client, fleet, tmp_path):
    old = await fleet.spawn(client, environment=release.environment, slots=2, sim_step_ms=1)
    new = await fleet.start(slots=2, sim_step_ms=1)
    # The release's simulated engine ignores the files of a checkpoint, so both agree only on an empty one.
    empty = own_folder(tmp_path, 0)
    batch = await client.submit([Job(prompt=[index], sampling=Sampling(max_tokens=200, seed=1)) for index in range(16)])
    assert set((await client.update_weights(1, empty, mode="interrupt")).workers) == {old.id, new.id}
    await client.sleep(2, mode="handback")
    await client.wake()
    results = await batch.results(60)
    assert {(result.status, result.worker) for result in results} == {("done", old.id), ("done", new.id)}
    for result in results:
        audit(result, seed=1, folder_of=lambda _: empty)


async def test_a_session_goes_on_with_a_released_worker(release, client, fleet):
    await fleet.spawn(client, environment=release.environment)
    session = Session([1], max_staleness=1)
    for _ in range(3):
        await session.generate(client, SHORT, timeout=30)
    assert len(session.turns) == 3 and (await client.status()).failed == 1


async def test_a_released_worker_never_serves_a_delta(release, client, fleet, tmp_path):
    model, new = make_model("dense", 0), await fleet.start()
    for seed in range(2):
        await client.publish_model(nudge(model, seed), tmp_path, delta=True)
    old = await fleet.spawn(client, environment=release.environment)
    await until_status(client, lambda status: "needs_weights" in {worker.state for worker in status.workers})
    assert {result.worker for result in await client.generate([[1]] * 20, SHORT, timeout=30)} == {new.id}
    for options in ({"delta": True}, {"mode": "interrupt", "keep_cache": True}):
        with pytest.raises(ControlError, match=f"{old.id} cannot take deltas or keep the cache"):
            await client.publish_model(model, tmp_path, **options)
    await client.publish_model(model, tmp_path, dtype="bfloat16")
    assert {worker.version for worker in (await client.status()).workers} == {3}


@pytest.mark.parametrize(
    ("format", "fields", "cause"),
    [
        (FORMAT + 1, {}, "upgrade rollq"),
        (1, {"new_option": 1}, "new_option"),
        (1, {"sampling": {"max_tokens": 8, "new_option": 1}}, "new_option"),
        (1, {"sampling": {"structured_outputs": {"regex": "a", "new_option": 1}}}, "new_option"),
        (1, {"request": {"path": "/v1/new_route", "body": {}}}, "new_route"),
    ],
)
async def test_a_released_worker_refuses_a_job_that_needs_something_newer(
    release, client, fleet, format, fields, cause
):
    known = encode_job(Job(id="newer", prompt="hi", sampling=SHORT))
    _, kind, body = msgspec.msgpack.decode(known.payload)
    queue = Queue(fleet.url, fleet.queue, 5)
    await queue.jobs.submit([known._replace(payload=msgspec.msgpack.encode((format, kind, body | fields)))])
    await queue.close()
    await fleet.spawn(client, environment=release.environment)
    result = await client.result("newer", timeout=30)
    assert (result.status, result.rollouts) == ("failed", []) and cause in result.error.message
    assert (await client.generate([[1]], SHORT, timeout=30))[0].status == "done"
