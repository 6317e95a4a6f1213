"""The node's cache of weights, and deltas that an engine takes in place, on a real Redis and the simulated engine."""

import asyncio
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from safetensors.torch import save_file

from rollq import ControlError, Probe
from rollq_schemas.weights import delta
from rollq_worker.control import cache, sources, staging
from rollq_worker.control.cache import WeightCache
from rollq_worker.engines.shards import extents
from tests.control.test_deltas import assert_holds, flaky, flip_a_bit, model, newest_delta, shelf, steps  # noqa: F401
from tests.support.training import Reading, assert_same_bits, in_bfloat16, read_checkpoint
from tests.support.waiting import until, until_status
from tests.support.workers import worker_command

# ruff: noqa: F811 (the fixtures come from the other module)


class Patching(Reading):
    """It takes deltas in place, unless it has a `reason` not to."""

    reason, loads = None, 0

    async def load_weights(self, folder, publication):
        self.loads += 1
        await super().load_weights(folder, publication)

    async def prepare_deltas(self, files):
        (folder := Path(self._settings.weights_dir).with_name(f"engine-{id(self)}")).mkdir(exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        delta.apply(files, extents(folder))
        self._prepared = folder
        return self.reason

    async def apply_deltas(self, publication):
        await super().load_weights(self._prepared, publication)


@pytest.fixture
def node(tmp_path):
    return {"weights_dir": str(tmp_path / "node")}


def checkpoints_in(folder):
    return list(Path(folder).glob("*/*/files/model.safetensors"))


async def test_an_engine_that_takes_deltas_in_place_needs_no_copy_until_it_reloads(client, fleet, model, shelf, node):
    engine = (worker := await fleet.start(Patching, **node)).host.engine
    await steps(client, model, shelf, 4)
    await assert_holds(worker, client, model)
    assert engine.loads == 1 and checkpoints_in(node["weights_dir"]) == []
    engine.reason = "it must"
    await steps(client, model, shelf, 1)
    await assert_holds(worker, client, model)
    engine.reason = None
    await steps(client, model, shelf, 2)
    await assert_holds(worker, client, model)
    assert engine.loads == 2 and len(checkpoints_in(node["weights_dir"])) == 1


async def test_an_engine_that_has_lost_its_weights_is_not_patched(client, fleet, model, shelf, node):
    engine = (worker := await fleet.start(Patching, **node)).host.engine
    await steps(client, model, shelf, 2)
    await client.pause()
    await client.sleep(2)
    engine.tensors = None
    await steps(client, model, shelf, 1, wake=True)
    await assert_holds(worker, client, model)
    await client.resume()
    served = in_bfloat16(model)
    with pytest.raises(ControlError, match="the probe failed"):
        await steps(client, model, shelf, 1, probe=Probe(token_ids=[[1, 2]], logprobs=[[-50.0]]))
    await until(lambda: worker.status().version == 3)
    assert_same_bits(engine.tensors, served)
    assert engine.loads == 3


async def test_equal_deltas_on_other_weights_are_told_apart(client, fleet, model, shelf, node):
    worker = await fleet.start(Reading, **node)
    for _ in range(2):
        await steps(client, model, shelf, 2)
        await client.publish_model(model, shelf, delta=True, dtype="bfloat16")
        await assert_holds(worker, client, model)


async def test_a_local_copy_that_was_damaged_is_fetched_anew(client, fleet, model, shelf, node):
    worker = await fleet.start(Reading, **node)
    await steps(client, model, shelf, 2)
    flip_a_bit(*checkpoints_in(node["weights_dir"]))
    await steps(client, model, shelf, 1)
    await assert_holds(worker, client, model)


async def test_a_cache_that_was_deleted_is_filled_anew(client, fleet, model, shelf, node):
    worker = await fleet.start(Reading, **node)
    await steps(client, model, shelf, 2)
    shutil.rmtree(node["weights_dir"])
    await steps(client, model, shelf, 1)
    await assert_holds(worker, client, model)


async def test_workers_that_share_a_folder_download_once_and_a_restarted_one_only_the_deltas(
    client, fleet, model, shelf, node
):
    workers = [await fleet.start(Reading, sim_load_ms=load_ms, **node) for load_ms in (0, 5, 40)]
    await steps(client, model, f"file://{shelf}", 1)
    await until_status(client, lambda status: status.publications[0].workers == 3)
    await steps(client, model, f"file://{shelf}", 1)
    second, first, *_ = (await until_status(client, lambda status: status.publications[0].workers == 3)).publications
    assert first.bytes == sum(file.stat().st_size for file in shelf.glob("v1-*/*"))
    assert second.bytes == newest_delta(shelf).stat().st_size
    await steps(client, model, f"file://{shelf}", 20, wait=False)
    for worker in workers:
        await assert_holds(worker, client, model)
        await fleet.stop(worker)
    await steps(client, model, f"file://{shelf}", 1, wait=False)
    await assert_holds(restarted := await fleet.start(Reading, **node), client, model)
    assert restarted.status().last_update.bytes == newest_delta(shelf).stat().st_size
    await until(lambda: len(checkpoints_in(node["weights_dir"])) == 1)


def test_an_unfinished_build_goes_once_its_chain_has_a_checkpoint(tmp_path):
    cache = WeightCache(tmp_path, "q")
    for name in ("old.patched.turn1", "old.turn0", "other.turn0"):
        (tmp_path / "q" / name).mkdir(parents=True)
        (tmp_path / "q" / name / "lock").touch()
    cache.keep_first(["new", "old"])
    assert len(list((tmp_path / "q").iterdir())) == 3
    (tmp_path / "q" / "new").mkdir()
    cache.keep_first(["new", "old"])
    assert sorted(place.name for place in (tmp_path / "q").iterdir()) == ["new", "other.turn0"]


async def test_checkpoints_that_were_copied_while_in_use_do_not_pile_up(client, fleet, model, shelf, node, monkeypatch):
    monkeypatch.setattr(staging, "_LETTING_GO_SECONDS", 0)
    monkeypatch.setattr(WeightCache, "take", lambda *_: False)
    worker = await fleet.start(Reading, **node)
    await steps(client, model, shelf, 6)
    await assert_holds(worker, client, model)
    assert len(checkpoints_in(node["weights_dir"])) <= 2


FREEZING = """
import os, signal, sys
from rollq_schemas.weights import delta
from rollq_worker.__main__ import main
from rollq_worker.engines.sim.engine import SimEngine

owner, name = {"patch": (delta, "apply"), "load": (SimEngine, "load_weights")}[sys.argv.pop(1)]
work, calls = getattr(owner, name), []

def freezing(*arguments):
    calls.append(arguments)
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    return work(*arguments)

setattr(owner, name, freezing)
main()
"""


@pytest.mark.parametrize("moment", ["patch", "load"])
async def test_a_frozen_worker_holds_up_no_sibling_and_spoils_nothing(client, fleet, model, shelf, node, moment):
    options = worker_command(fleet.url, fleet.queue, engine="sim", lease=60, **node)
    frozen = fleet.run([sys.executable, "-c", FREEZING, moment, *options[options.index("--redis") :]])
    await client.wait_for_workers(1, timeout=60)
    await steps(client, model, f"file://{shelf}", 2 if moment == "patch" else 1)
    await steps(client, model, f"file://{shelf}", 1, wait=False)
    await until(lambda: psutil.Process(frozen.process.pid).status() == psutil.STATUS_STOPPED)
    siblings = [await fleet.start(Reading, **node) for _ in range(2)]
    for step in range(4):
        version = await steps(client, model, f"file://{shelf}", 1, wait=False)
        for sibling in siblings:
            await assert_holds(sibling, client, model)
        if step == 1:
            frozen.signal(signal.SIGCONT)
    await until_status(client, lambda status: [worker.version for worker in status.workers] == [version] * 3)


async def test_replicas_stage_in_memory_and_leave_nothing(client, fleet, model, shelf, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = worker_command(fleet.url, fleet.queue, engine="sim", replicas=2, grace=0, lease=2)
    parent = fleet.run(command, {"TMPDIR": str(scratch)})
    await client.wait_for_workers(2, timeout=60)
    await steps(client, model, f"file://{shelf}", 2)
    next(c for c in psutil.Process(parent.process.pid).children() if "rollq_worker" in c.cmdline()).kill()
    await steps(client, model, f"file://{shelf}", 2)
    (copy,) = (file.resolve().parent for file in checkpoints_in(*scratch.glob("rollq-weights-*")))
    assert copy.is_relative_to("/dev/shm") and len(list(copy.parent.iterdir())) == 1
    assert_same_bits(read_checkpoint(copy), in_bfloat16(model))
    parent.signal(signal.SIGKILL)
    await until(lambda: not copy.parent.exists() and not any(scratch.iterdir()))


async def test_without_room_in_memory_the_weights_are_staged_on_disk(client, fleet, model, shelf, monkeypatch):
    monkeypatch.setattr(cache, "_room_in_cgroups", lambda: [sum(t.nbytes for t in in_bfloat16(model).values())])
    worker = await fleet.start(Reading)
    await steps(client, model, f"file://{shelf}", 2)
    await assert_holds(worker, client, model)
    assert [file.resolve().is_relative_to(worker.scratch) for file in checkpoints_in(worker.scratch)] == [True]


async def test_a_node_downloads_its_starting_model_once_and_a_changed_one_anew(model, shelf, tmp_path, flaky):
    def start():
        return staging.starting_model(WeightCache(tmp_path, "queue"), f"flaky://{shelf}", sources.MODEL_FILES)

    model.save_pretrained(shelf)
    reads = []
    flaky(lambda _, path: reads.append(Path(path).name))
    replicas = await asyncio.gather(*(start() for _ in range(8)))
    assert reads.count("model.safetensors") == 1 and len({entry.folder for entry in replicas}) == 1
    shutil.rmtree(shelf)
    model.bfloat16().save_pretrained(shelf)
    replicas.append(await start())
    assert_same_bits(read_checkpoint(replicas[-1].folder), read_checkpoint(shelf))
    for entry in replicas:
        entry.lock.close()


async def test_the_ranges_of_one_file_come_side_by_side(shelf, tmp_path, flaky, monkeypatch):
    shelf.mkdir()
    (shelf / "model.safetensors").write_bytes(content := bytes(range(250)) * 128)
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1000)
    together = threading.Barrier(16, timeout=30)
    flaky(lambda *_: together.wait())
    await sources.download(f"flaky://{shelf}", ["model.safetensors"], tmp_path / "copy", [])
    assert (tmp_path / "copy/model.safetensors").read_bytes() == content
