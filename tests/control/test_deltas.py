"""Publishing to a store, and staging from it, on a real Redis, a real S3 server and the simulated engine."""

import copy
import dataclasses
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from rollq import Client, ControlError, Job, Probe, RollqError, Sampling
from rollq.weights.chain import LONGEST_CHAIN
from rollq_worker.host import worker as worker_module
from rollq_worker.settings import StartupError
from tests.support.audit import versions
from tests.support.models import adapted, make_model
from tests.support.stores import BUCKET, FlakyFileSystem, S3Server
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge, read_checkpoint
from tests.support.waiting import until, until_status

DELTA = {"delta": True, "dtype": "bfloat16", "timeout": 30}
SHORT = Sampling(max_tokens=4)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def model():
    return make_model("dense", 0)


@pytest.fixture
def shelf(tmp_path):
    return tmp_path / "run [1] é"


@pytest.fixture
def flaky(monkeypatch):
    return lambda before: monkeypatch.setattr(FlakyFileSystem, "before", staticmethod(before))


async def steps(client, model, folder, count, **options):
    for _ in range(count):
        version = await client.publish_model(nudge(model, int(torch.randint(2**30, ()))), folder, **DELTA | options)
    return version


async def assert_holds(worker, client, model):
    wanted = (await client.status()).weights_id
    await until(lambda: worker.status().weights_id == wanted)
    assert_same_bits(worker.host.engine.tensors, in_bfloat16(model))


async def kinds(client, count):
    return [entry.kind for entry in (await client.status()).publications[:count]][::-1]


def newest_delta(shelf):
    return max(shelf.glob("*.delta.safetensors"), key=lambda path: path.name.partition("-")[2])


@pytest.mark.parametrize("place", [pytest.param("s3", marks=pytest.mark.slow), "folder", "file"])
async def test_workers_that_follow_come_late_or_were_away_hold_the_trainers_bits(
    request, client, fleet, model, shelf, queue, place
):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    folder = {"s3": f"s3://{BUCKET}/{queue}/", "folder": shelf / "a::b", "file": f"file://{shelf}"}
    steady, absent = await fleet.start(Reading), await fleet.start(Reading)
    await steps(client, model, folder[place], 2)
    whole = (await client.status()).publications[1].bytes / 2
    await client.sleep(worker=absent.id)
    async with absent.host._executor.stepping:
        for _ in range(LONGEST_CHAIN + 12):
            await steps(client, model, folder[place], 1, keep=1)
            await assert_holds(steady, client, model)
            assert steady.status().last_update.bytes < whole / 15
    assert set(await kinds(client, 32)) == {"delta"}
    late = await fleet.start(Reading)
    await client.wake(worker=absent.id)
    for worker in (late, absent):
        await assert_holds(worker, client, model)
        assert whole < worker.status().last_update.bytes < 2 * whole
    files = s3.names(queue) if s3 else [str(path) for path in shelf.rglob("*") if path.is_file()]
    assert sum(name.endswith("model.safetensors") for name in files) == 1
    assert sum(name.endswith(".delta.safetensors") for name in files) == 8 + 13
    assert not Path("file:").exists()


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"adapter": "a"}], ids=["own", "rounded", "lora"])
@pytest.mark.slow
async def test_a_whole_checkpoint_goes_to_a_url_and_is_pruned_there(client, fleet, model, s3, queue, options):
    worker, is_adapter = await fleet.start(Reading), "adapter" in options
    for seed in range(4):
        published = adapted(model, seed) if is_adapter else nudge(model, seed)
        assert await client.publish_model(published, f"s3://{BUCKET}/{queue}", **options) == seed + 1
    assert sorted({name.split("/")[2].partition("-")[0] for name in s3.names(queue)}) == ["v3", "v4"]
    if is_adapter:
        assert (await client.generate([[1]], SHORT, adapter="a", timeout=30))[0].adapter_version == 4
    else:
        expected = {name: p.detach().to(options.get("dtype")) for name, p in model.named_parameters()}
        assert_same_bits(worker.host.engine.tensors, expected)


def keeping(kind):
    class InHalfPrecision(Reading):
        def __init__(self, settings):
            super().__init__(settings)
            self.info = dataclasses.replace(self.info, dtype="bfloat16", unrounded=frozenset([kind]))

    return InHalfPrecision


@pytest.mark.parametrize("options", [{"delta": True}, {"dtype": "bfloat16"}], ids=["delta", "dtype"])
async def test_what_any_engine_keeps_in_float32_is_not_rounded(client, fleet, model, shelf, options):
    kinds = ("mlp.up_proj.weight", "norm.weight")
    workers = [await fleet.start(keeping(kind)) for kind in kinds]
    await until_status(client, lambda status: [worker.state for worker in status.workers] == ["serving"] * 2)
    for seed in range(2):
        await client.publish_model(nudge(model, seed), shelf, **options)
    kept = {name: p.detach() for name, p in model.named_parameters() if "up_proj" in name or "model.norm" in name}
    for worker in workers:
        assert_same_bits(worker.host.engine.tensors, in_bfloat16(model) | kept)


async def test_a_router_is_not_rounded_before_any_engine_has_said_what_it_keeps(client, shelf):
    await client.publish_model(make_model("moe", 0), shelf, dtype="bfloat16", wait=False)
    tensors = read_checkpoint(next(shelf.iterdir()))
    assert tensors["model.layers.0.mlp.gate.weight"].dtype == torch.float32
    assert tensors["model.layers.0.mlp.experts.0.gate_proj.weight"].dtype == torch.bfloat16


async def test_a_worker_that_is_a_little_behind_a_whole_checkpoint_takes_the_deltas(client, fleet, model, shelf):
    worker, _ = await fleet.start(Reading), await fleet.start()
    await steps(client, model, f"file://{shelf}", LONGEST_CHAIN - 1)
    await client.sleep(worker=worker.id)
    async with worker.host._executor.stepping:
        await steps(client, model, f"file://{shelf}", 4)
    await client.wake(worker=worker.id)
    await assert_holds(worker, client, model)
    assert 3 < worker.status().last_update.bytes / newest_delta(shelf).stat().st_size < 5


async def test_a_worker_serves_while_it_fetches_and_reports_where_the_time_went(client, fleet, model, shelf, flaky):
    worker, release = await fleet.start(Reading, slots=1, sim_step_ms=1, sim_load_ms=50), threading.Event()
    await steps(client, model, f"flaky://{shelf}", 1)
    flaky(lambda operation, _: operation == "read" and release.wait(30))
    await client.submit(Job(id="in the way", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    older = await client.submit(Job(prompt=[1], sampling=SHORT))
    await steps(client, model, f"flaky://{shelf}", 1, wait=False)
    await until_status(client, lambda status: status.workers[0].state == "fetching")
    await client.cancel("in the way")
    assert versions((await older.results(30))[0].rollouts[0]) == [1]
    assert [entry.fate for entry in (await client.status()).publications] == ["pending", "in_force", "replaced"]
    release.set()
    await assert_holds(worker, client, model)
    entry = (await until_status(client, lambda status: status.publications[0].workers)).publications[0]
    assert (entry.fate, entry.bytes, entry.workers) == ("in_force", newest_delta(shelf).stat().st_size, 1)
    assert entry.load_seconds >= 0.05 and entry.fetch_seconds == pytest.approx(
        worker.status().last_update.fetch_seconds
    )


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


DAMAGE = {"missing": Path.unlink, "truncated": lambda path: os.truncate(path, 2000), "corrupted": flip_a_bit}


@pytest.mark.parametrize("is_mended", [False, True], ids=["for good", "for a while"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("what", ["delta", "checkpoint at a URL", "checkpoint in a folder"])
async def test_a_bad_file_is_retried_and_then_refused(client, fleet, model, shelf, what, damage, is_mended):
    folder, options = shelf if "folder" in what else f"file://{shelf}", {"delta": what == "delta"}
    worker = await fleet.start(Reading, fetch_patience=30 if is_mended else 0.2)
    await steps(client, model, folder, 2, **options)
    served = in_bfloat16(model)
    # The worker is kept from the record until the file has been damaged.
    async with worker.host._executor.stepping:
        await steps(client, model, folder, 1, wait=False, **options)
        file = newest_delta(shelf) if what == "delta" else next(shelf.glob("v3-*/model.safetensors"))
        content = file.read_bytes()
        DAMAGE[damage](file)
    if is_mended:
        await until_status(client, lambda status: "trying again" in (status.workers[0].detail or ""))
        file.write_bytes(content)
    else:
        status = await until_status(client, lambda status: status.refusal)
        assert "refused version 3" in status.refusal and "v3-" in status.refusal and status.version == 2
        assert versions((await client.generate([[1]], SHORT, timeout=30))[0].rollouts[0]) == [2]
        assert_same_bits(worker.host.engine.tensors, served)
        await steps(client, model, folder, 1, **options)
    await assert_holds(worker, client, model)
    assert (await client.status()).refusal is None


async def test_a_foreign_checkpoint_that_came_other_than_to_the_rest_is_downloaded_again(client, fleet, model, shelf):
    model.bfloat16().save_pretrained(shelf)
    await fleet.start()
    await client.update_weights(1, f"file://{shelf}")
    flip_a_bit(shelf / "model.safetensors")
    late = await fleet.start(Reading, fetch_patience=0.2)
    await until(lambda: "has changed since version 1" in (late.status().detail or ""))
    flip_a_bit(shelf / "model.safetensors")
    await assert_holds(late, client, model)


async def test_a_lost_delta_that_a_late_worker_needs_brings_a_whole_checkpoint(client, fleet, model, shelf):
    await fleet.start()
    await steps(client, model, shelf, 3)
    newest_delta(shelf).unlink()
    late = await fleet.start(Reading)
    await until_status(client, lambda status: "needs_weights" in {worker.state for worker in status.workers})
    assert "cannot download" in (await client.health())[late.id]
    await steps(client, model, shelf, 1)
    await assert_holds(late, client, model)
    assert await kinds(client, 1) == ["delta"]


async def test_a_slow_download_of_a_whole_checkpoint_is_not_overtaken_by_the_next(client, fleet, model, shelf, flaky):
    url, release = f"flaky://{shelf}", threading.Event()
    await fleet.start()
    await steps(client, model, url, 1)
    (first,) = shelf.iterdir()
    flaky(lambda operation, path: operation == "read" and path.endswith("model.safetensors") and release.wait(60))
    late = await fleet.start(Reading)
    await until_status(client, lambda status: "fetching" in {worker.state for worker in status.workers})
    await steps(client, model, url, LONGEST_CHAIN + 3, wait=False)
    assert [path for path in shelf.iterdir() if path.is_dir()] == [first]
    release.set()
    await assert_holds(late, client, model)


async def test_the_weights_before_a_delta_come_back_when_it_fails_its_probe(client, fleet, model, shelf):
    worker = await fleet.start(Reading)
    await steps(client, model, shelf, 3, keep=0)
    served = in_bfloat16(model)
    with pytest.raises(ControlError, match=r"stays at version 3.*the probe failed"):
        await steps(client, model, shelf, 1, probe=Probe(token_ids=[[1, 2]], logprobs=[[-50.0]]))
    assert versions((await client.generate([[1]], SHORT, timeout=30))[0].rollouts[0]) == [3]
    assert_same_bits(worker.host.engine.tensors, served)


async def test_a_restarted_trainer_goes_on_and_prunes_its_earlier_files(client, fleet, model, shelf, server, queue):
    worker = await fleet.start(Reading)
    await steps(client, model, shelf, 3)
    async with Client(server.url, queue) as restarted:
        assert await steps(restarted, model, shelf, 2, keep=1) == 5
    assert sorted(path.name.partition("-")[0] for path in shelf.iterdir()) == ["v4", "v5"]
    # The first one's chain is gone now, so it has to begin a new one too.
    await steps(client, model, shelf, 2)
    assert await kinds(client, 7) == ["checkpoint", "delta", "delta", *["checkpoint", "delta"] * 2]
    await assert_holds(worker, client, model)


async def test_a_failed_write_publishes_nothing_and_the_next_one_is_right(client, fleet, model, shelf, flaky):
    def full(operation, _):
        if operation == "write":
            raise OSError("no space left")

    worker = await fleet.start(Reading)
    await steps(client, model, f"flaky://{shelf}", 2)
    flaky(full)
    with pytest.raises(RollqError, match=r"cannot write .*v3-.*no space left"):
        await steps(client, model, f"flaky://{shelf}", 1)
    flaky(lambda *_: None)
    assert await steps(client, model, f"flaky://{shelf}", 2) == 4
    await assert_holds(worker, client, model)


async def test_a_url_that_cannot_work_is_named(client, model):
    with pytest.raises(RollqError, match="cannot publish to nowhere://"):
        await steps(client, model, "nowhere://run", 1)
    urls = {"nowhere://key:secret@bucket/run": "holds a secret", Path("nowhere://bucket"): "lost a slash"}
    urls |= dict.fromkeys(["nowhere://", "nowhere://a//b", "nowhere://a/../b", "file://run"], "absolute path")
    for url, message in urls.items():
        with pytest.raises(ValueError, match=message):
            await steps(client, model, url, 1)


@pytest.mark.parametrize("way", ["the model", "its checkpoint"])
async def test_going_back_to_the_same_weights_does_not_undo_them(client, fleet, model, shelf, way):
    await fleet.start()
    version = await steps(client, model, shelf, 2 if way == "the model" else 1)
    restored, source = copy.deepcopy(model), (await client.status()).publications[0].source
    await steps(client, model, shelf, 1)
    if way == "the model":
        with pytest.raises(ValueError, match="a delta alone is no checkpoint"):
            await client.update_weights(version, source, rollback=True)
        await client.publish_model(restored, shelf, version=version, rollback=True, **DELTA)
    else:
        await client.update_weights(version, source, rollback=True)
    assert [entry.fate for entry in (await client.status()).publications[:3]] == ["in_force", "undone", "replaced"]


async def test_steps_that_change_everything_never_cost_more_than_a_checkpoint(client, fleet, shelf):
    worker = await fleet.start(Reading)
    for seed in range(5):
        await client.publish_model(model := make_model("dense", seed), f"file://{shelf}", **DELTA)
        await assert_holds(worker, client, model)
    assert await kinds(client, 5) == ["checkpoint", "delta", "checkpoint", "delta", "checkpoint"]


async def test_the_checkpoint_that_a_worker_started_from_is_not_pruned(client, fleet, model, shelf, monkeypatch):
    async def from_a_checkpoint(*arguments):
        model = await fetch_model(*arguments)
        return type(model)(model.name, str(start), model.local)

    await fleet.start()
    await client.publish_model(model, shelf)
    (start,), fetch_model = shelf.iterdir(), worker_module.fetch_model
    monkeypatch.setattr(worker_module, "fetch_model", from_a_checkpoint)
    await fleet.start()
    await steps(client, model, shelf, 3, delta=False, keep=1)
    assert sorted(path.name.partition("-")[0] for path in shelf.iterdir()) == ["v1", "v4"]


async def test_options_that_cannot_work_are_refused_before_anything_is_written(client, fleet, model, shelf, tmp_path):
    cases = {
        "dtype must be": {"dtype": "int8"},
        "an adapter is published whole": {"delta": True, "adapter": "a"},
        "mode='interrupt'": {"keep_cache": True},
        "must be an integer": {"version": 1.5},
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            await client.publish_model(model, shelf, **options)
    with pytest.raises(ControlError, match="not above"):
        await client.publish_model(model, shelf, version=-1)
    assert not shelf.exists()
    shutil.copy(__file__, tmp_path / "file")
    with pytest.raises(StartupError, match="another --weights-dir"):
        await fleet.start(weights_dir=str(tmp_path / "file"))
