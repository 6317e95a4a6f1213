"""Several runs publish into one folder, and each deletes only what it wrote."""

import contextlib
import hashlib
import shutil

import pytest

from rollq import Client
from rollq_schemas.blobs import filesystem
from tests.support.models import make_model
from tests.support.servers import RedisServer
from tests.support.stores import BUCKET, S3Server
from tests.support.training import Reading, assert_same_bits, nudge, read_checkpoint
from tests.support.workers import Fleet

DURABLE = ("--save", "", "--appendonly", "yes", "--appendfsync", "no")


@pytest.fixture
def other_server(tmp_path):
    with RedisServer(tmp_path / "redis", *DURABLE) as server:
        yield server


@pytest.fixture
def shelf(tmp_path):
    return str(tmp_path / "checkpoints")


def names_in(shelf):
    """A store may go on listing a folder that it has emptied."""
    system, path = filesystem(shelf)
    system.invalidate_cache()
    return {file.removeprefix(f"{path}/").partition("/")[0] for file in system.find(path)}


async def train(server, queue, shelf, steps, **options):
    """One life of a trainer and its worker. Returns the names that it has added to the folder."""
    before, model = names_in(shelf), make_model("dense", 0)
    async with Client(server.url, queue) as client, Fleet(server.url, queue, server.folder) as fleet:
        await fleet.start()
        for step in range(steps):
            await client.publish_model(nudge(model, step), shelf, keep=1, timeout=30, **options)
    return names_in(shelf) - before


@pytest.mark.parametrize(
    ("place", "delta"), [("folder", False), ("folder", True), pytest.param("s3", False, marks=pytest.mark.extra_models)]
)
async def test_runs_on_two_servers_delete_only_their_own_files(server, other_server, queue, shelf, place, delta):
    with S3Server(other_server.folder / "s3") if place == "s3" else contextlib.nullcontext():
        shelf = f"s3://{BUCKET}/checkpoints" if place == "s3" else shelf
        first = await train(server, queue, shelf, 3, delta=delta)
        second = await train(other_server, queue, shelf, 3, delta=delta)
        assert names_in(shelf) == first | second and len(first) == len(second) == (3 if delta else 1)
        restarted = await train(server, queue, shelf, 1, delta=delta)
        assert names_in(shelf) == restarted | second


async def test_a_run_on_an_emptied_redis_leaves_the_files_of_the_run_before(other_server, queue, shelf):
    first = await train(other_server, queue, shelf, 2)
    other_server.admin.flushall()
    second = await train(other_server, queue, shelf, 2)
    assert names_in(shelf) == first | second and len(first | second) == 2


async def test_a_trainer_that_outlives_its_redis_data_still_deletes_its_own_files(other_server, queue, shelf):
    model = make_model("dense", 0)
    async with Client(other_server.url, queue) as client:
        await client.publish_model(model, shelf, keep=1, wait=False)
        other_server.admin.flushall()
        # Otherwise the trainer would put its first version back, and keep those files for the workers to go back to.
        async with Client(other_server.url, queue) as other:
            await other.update_weights(2, "lab/policy", wait=False)
        await client.publish_model(model, shelf, keep=1, wait=False)
    assert [name.partition("-")[0] for name in names_in(shelf)] == ["v3"]


async def test_runs_that_go_on_from_copies_of_one_redis_delete_only_their_own_files(other_server, queue, shelf):
    await train(other_server, queue, shelf, 1)
    other_server.admin.close()
    shutil.copytree(other_server.folder, copy := other_server.folder.with_name("copy"))
    with RedisServer(copy, *DURABLE) as twin:
        first, second = [await train(one, queue, shelf, 2) for one in (other_server, twin)]
    assert names_in(shelf) == first | second and len(first | second) == 2


async def test_a_folder_that_a_release_wrote_loads_and_is_never_deleted(client, fleet, queue, tmp_path):
    mark, model = hashlib.sha256(f"{queue} weights".encode()).hexdigest()[:6], make_model("dense", 0)
    released = [tmp_path / "shelf" / f"v7-{mark}{tail}" for tail in ("a1b2c3", "0006400000000a")]
    worker = await fleet.start(Reading)
    for version, folder in enumerate(released, 1):
        nudge(model, version).save_pretrained(folder)
        await client.update_weights(version, folder)
        assert_same_bits(worker.host.engine.tensors, read_checkpoint(folder))
    for _ in range(2):
        await client.publish_model(model, tmp_path / "shelf", keep=1)
    assert all(folder.is_dir() for folder in released) and len(names_in(str(tmp_path / "shelf"))) == 3
