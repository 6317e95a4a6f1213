"""Adapters that workers load from `--adapters` when a job names one. The simulated tokens show which files ran."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile

import fsspec
import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

import rollq
from rollq import Client, Job, Sampling
from rollq_schemas.weights import checksum_of
from rollq_worker.engines.base import EngineDead, Refused
from rollq_worker.engines.sim import model
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import StartupError
from tests.support.engines import gated
from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request
from tests.support.stores import BUCKET, S3Server
from tests.support.waiting import until, until_job, until_status
from tests.support.workers import Fleet

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "adapters").mkdir()
    return folder


def save(folder, number):
    folder.mkdir(exist_ok=True)
    save_file({"lora_A": np.full(64, number, np.float32)}, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text('{"r": 8}')
    return folder


def job(adapter, tokens=4):
    return Job(prompt=[1, 2, 3], sampling=Sampling(max_tokens=tokens, seed=7, ignore_eos=True), adapter=adapter)


async def run(client, *adapters):
    return await (await client.submit([job(name) for name in adapters])).results(30)


def tokens_of(folder, count=4, version=0):
    key = model.stream(np.array([1, 2, 3], np.int32), 7, 0, model.weights(version, folder))
    return model.sample(key, 0, count)[0].tolist()


def assert_made_by(result, folder):
    assert result.status == "done", result.error
    assert (result.adapter_version, result.adapter_weights_id) == (0, checksum_of(folder))
    assert result.rollouts[0].token_ids.tolist() == tokens_of(folder, result.rollouts[0].token_count)


async def test_a_job_gets_the_folder_that_it_names_as_that_is_now(client, fleet, root):
    await fleet.start(adapters=str(root), sim_cache_tokens=1024)
    (root / "latest").symlink_to(save(root / "run: 1 é", 1))
    results = await run(client, "run: 1 é", "latest", save(root / "b", 2).name)
    for result, name in zip(results, ("run: 1 é", "latest", "b"), strict=True):
        assert result.adapter == name
        assert_made_by(result, root / name)

    # As after unpacking an archive, neither the size nor the time of modification gives the change away.
    before = (root / "b" / WEIGHTS).stat()
    with (root / "b" / WEIGHTS).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    os.utime(root / "b" / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_made_by(*await run(client, "b"), root / "b")
    shutil.rmtree(root / "b")
    assert (await run(client, "b"))[0].error.code == "unknown_adapter"


async def test_a_published_adapter_goes_before_a_folder_of_its_name(client, fleet, root, tmp_path):
    await fleet.start(adapters=str(root))
    assert_made_by(*await run(client, save(root / "a", 1).name), root / "a")
    await client.load_adapter("a", 3, published := save(tmp_path / "published", 2))
    (result,) = await run(client, "a")
    assert (result.adapter_version, result.rollouts[0].token_ids.tolist()) == (3, tokens_of(published, version=3))
    await client.unload_adapter("a")
    assert_made_by(*await run(client, "a"), root / "a")


async def test_a_name_is_only_ever_a_child_of_the_folder(client, fleet, root, tmp_path):
    service = await fleet.start(adapters=f"file://{root}/", fetch_patience=600)
    outside = save(tmp_path / "outside", 1)
    for folder in (tmp_path, root, save(root / "a", 2) / "inner", root / ".unfinished"):
        save(folder, 3)
    (root / "link").symlink_to(outside)
    (root / "itself").symlink_to(root)
    (save(root / "half", 4) / WEIGHTS).unlink()
    (root / "half" / WEIGHTS).symlink_to(outside / WEIGHTS)
    names = ["typo", "..", ".", "../outside", str(outside), "a/inner", "a/", "a\\inner", "%2e%2e", "a::memory"]
    names += ["link", "itself", "half", ".unfinished", WEIGHTS, "x" * 256, "*", "~"]
    for name, result in zip(names, await run(client, *names), strict=True):
        assert (result.error.code, result.rollouts) == ("unknown_adapter", []), name
    assert not service.host.engine.adapters


async def test_a_half_written_folder_is_waited_for_while_other_jobs_run(client, fleet, root):
    await fleet.start(adapters=str(root), slots=2, fetch_patience=600)
    os.truncate(save(root / "a", 1) / WEIGHTS, 100)
    waiting = await client.submit([job("a") for _ in range(20)])
    assert [result.status for result in await run(client, None, save(root / "b", 2).name)] == ["done"] * 2
    save(root / "a", 1)
    for result in await waiting.results(30):
        assert_made_by(result, root / "a")
        assert result.attempts == 1


async def test_many_half_written_folders_do_not_hide_the_jobs_behind_them(client, fleet, root):
    await fleet.start(adapters=str(root), slots=128, fetch_patience=600)
    for number in range(100):
        (root / f"empty{number}").mkdir()
    await client.submit([replace(job(f"empty{number}"), priority=-1) for number in range(100)])
    await until(lambda: len(fleet.services[0].host._executor._named.loading) >= 32)
    assert [result.status for result in await run(client, None)] == ["done"]


async def test_a_job_that_starts_after_its_folder_has_come_gets_no_earlier_refusal(client, fleet, root, checkpoint):
    await fleet.start(adapters=str(root), sim_load_ms=1100)
    later = await client.submit(replace(job("a"), min_version=1))
    assert [result.error.code for result in await run(client, "a")] == ["unknown_adapter"]
    save(root / "a", 1)
    await client.update_weights(1, checkpoint)
    assert [result.adapter_weights_id for result in await later.results(30)] == [checksum_of(root / "a")]


async def test_a_bad_folder_is_refused_with_the_cause_until_it_is_mended(client, fleet, root):
    class Engine(SimEngine):
        def check_adapter(self, folder):
            if "use_dora" in (folder / "adapter_config.json").read_text():
                raise Refused("the adapter uses DoRA")

    await fleet.start(Engine, adapters=str(root))
    causes = {"empty": "no adapter_config.json", "short": "not as long", "config": "cannot read", "dora": "DoRA"}
    (root / "empty").mkdir()
    os.truncate(save(root / "short", 1) / WEIGHTS, 200)
    (save(root / "config", 2) / "adapter_config.json").write_text('{"r"')
    (save(root / "dora", 3) / "adapter_config.json").write_text('{"use_dora": true}')
    for cause, result in zip(causes.values(), await run(client, *causes), strict=True):
        assert result.error.code == "bad_adapter" and cause in result.error.message
    for name in causes:
        save(root / name, len(name))
    for result in await run(client, *causes):
        assert_made_by(result, root / result.adapter)


async def test_unused_adapters_are_evicted_and_one_in_use_is_not(client, fleet, root, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("rollq_worker.control.adapters._AWAITED_SECONDS", 0)
    service = await fleet.start(adapters=str(root), sim_step_ms=1)
    loaded = service.host.engine.adapters
    (id,) = (await client.submit([job(save(root / "long", 0).name, 100_000)])).ids
    await until_job(client, id, lambda job: job.state == "running" and loaded)
    save(root / "often", 100)
    for first in range(1, 17, 4):
        for result in await run(client, "often", *(save(root / f"s{n}", n).name for n in range(first, first + 4))):
            assert_made_by(result, root / result.adapter)
    await until(lambda: service._view.changed.set() or len(loaded) == 1 + 8)
    assert {checksum_of(root / name) for name in ("long", "often", "s16")} <= loaded.keys()
    assert checksum_of(root / "s1") not in loaded and not list(tmp_path.glob("rollq-adapter-*"))
    assert_made_by(*await run(client, "s1"), root / "s1")


@pytest.mark.parametrize("is_rewritten", [False, True])
async def test_a_requeued_job_goes_on_only_under_the_same_files(client, fleet, root, is_rewritten):
    first = await fleet.start(adapters=str(root), sim_step_ms=5, checkpoint_interval=0.01)
    batch = await client.submit([job(save(root / "a", 1).name, 5000)])
    await until_job(client, batch.ids[0], lambda job: job.tokens > 3)
    await fleet.stop(first)
    save(root / "a", 1 + is_rewritten)
    starts = []

    class Engine(SimEngine):
        async def start(self, request):
            starts.append(len(request.earlier))
            return await super().start(request)

    await fleet.start(Engine, adapters=str(root))
    assert_made_by(*await batch.results(30), root / "a")
    assert (starts[-1] == 0) == is_rewritten


async def test_a_slow_load_holds_no_slot(client, fleet, root):
    engine = gated("add_adapter")
    await fleet.start(engine, adapters=str(root), slots=1)
    waiting = await client.submit([job(save(root / "a", 1).name)])
    await engine.arrived.wait()
    assert (await run(client, None))[0].status == "done"
    engine.gate.set()
    assert_made_by(*await waiting.results(30), root / "a")


async def test_an_adapter_that_kills_engines_fails_its_jobs(client, fleet, root):
    class Engine(SimEngine):
        async def add_adapter(self, folder, update):
            raise EngineDead("out of memory")

    await fleet.start(Engine, adapters=str(root))
    (result,) = await run(client, save(root / "a", 1).name)
    assert result.error.code == "bad_adapter" and "died" in result.error.message
    assert (await run(client, None))[0].status == "done"


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.extra_models)])
def url(request, queue, tmp_path):
    with S3Server(tmp_path / "s3") if request.param == "s3" else contextlib.nullcontext():
        yield f"{request.param}://{BUCKET}/{queue}"


async def test_the_folder_may_be_in_a_store(client, fleet, root, url, monkeypatch):
    store, path = fsspec.core.url_to_fs(url)
    store.makedirs(path, exist_ok=True)
    await fleet.start(adapters=url)
    for number in (1, 2):
        for file in save(root / "a", number).iterdir():
            store.pipe_file(f"{path}/a/{file.name}", file.read_bytes())
        found, missing = await run(client, "a", "b")
        assert_made_by(found, root / "a")
        assert missing.error.code == "unknown_adapter"

    # A store that is down says nothing about the name, so this is a fault and no refusal.
    monkeypatch.setattr("rollq_schemas.blobs.list_entries", lambda _: 1 / 0)
    (result,) = await run(client, "a")
    assert (result.error.code, result.attempts) == ("engine_error", 3) and "ZeroDivision" in result.error.message


async def test_the_workers_of_a_queue_share_one_folder(client, fleet, root, tmp_path):
    await fleet.stop(await fleet.start())
    await fleet.start(adapters=str(root))
    others = [await fleet.start(), await fleet.start(adapters=str(tmp_path))]
    status = await until_status(client, lambda status: sum(bool(worker.unfit) for worker in status.workers) == 2)
    assert {worker.id for worker in status.workers if "--adapters" in (worker.unfit or "")} == {w.id for w in others}
    for result in await run(client, *[save(root / "a", 1).name] * 8):
        assert_made_by(result, root / "a")
    with pytest.raises(StartupError, match="cannot read --adapters"):
        await fleet.start(adapters=str(root / "typo"))


async def test_a_request_names_one_as_its_model(fleet, root, server, tmp_path):
    await fleet.start(adapters=str(root))
    save(root / "a", 1)
    (root / "empty").mkdir()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    async with http_gateway(fleet) as http:
        answer = await http.post(TOKENS, json=tokens_request(seed=7) | {"model": "a"})
        assert ok(answer)["choices"][0]["token_ids"] == tokens_of(root / "a")
        assert answer.headers["x-rollq-adapter-version"] == "0"
        assert [card["id"] for card in ok(await http.get("/v1/models"))["data"]] == ["simulated"]
        for model_name, status in {"typo": 404, "../a": 404, "empty": 400}.items():
            for path, body in {TOKENS: tokens_request(), "/v1/chat/completions": chat}.items():
                assert (await http.post(path, json=body | {"model": model_name})).status_code == status
        for id, (model_name, status) in enumerate({"a": 200, "simulated": 200, "typo": 404}.items()):
            answer = await http.post(f"/episodes/e{id}/v1/chat/completions", json=chat | {"model": model_name})
            assert answer.status_code == status, answer.text
    async with Client(server.url, fleet.queue) as client:
        for id, adapter in enumerate(["a", None]):
            assert [turn.adapter for turn in (await client.episode(f"e{id}")).turns] == [adapter]

    async with Fleet(server.url, f"{fleet.queue}-2", tmp_path) as other:
        await other.start(adapters=str(root), model="other")
        async with http_gateway(fleet, "--queue", other.queue) as http:
            answer = await http.post(TOKENS, json=tokens_request() | {"model": "a"})
            assert answer.status_code == 404 and "several" in answer.text


async def test_a_run_under_one_is_resumed(fleet, root, tmp_path):
    await fleet.start(adapters=str(root))
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "rows.jsonl"
    prompts.write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    options = {"redis": fleet.url, "queue": fleet.queue, "sampling": Sampling(max_tokens=4), "adapter": "a"}
    first = checksum_of(save(root / "a", 1))
    await asyncio.to_thread(rollq.run, prompts, output, **options)
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    # The queue still has the second row's result, which the folder's earlier files made.
    second = checksum_of(save(root / "a", 2))
    await asyncio.to_thread(rollq.run, prompts, output, **options)
    assert [json.loads(row)["adapter_weights_id"] for row in output.read_text().splitlines()] == [first, second]
