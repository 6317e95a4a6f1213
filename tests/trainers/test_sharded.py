"""Two FSDP2 ranks with uneven shards publish, each from its own share. Every check runs in those two processes."""

import asyncio
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from rollq import ControlError, Sampling, SyncClient
from rollq.weights import chain
from rollq.weights.share import Share
from rollq_schemas.weights import delta
from rollq_worker.engines.shards import extents
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub, stored_otherwise
from tests.support.models import adapted
from tests.support.training import Reading, assert_same_bits, nudge, read_checkpoint
from tests.support.workers import Fleet

DELTA = {"delta": True, "dtype": "bfloat16", "wait": False}


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_two_ranks_publish_what_transformers_saves(server, tmp_path):
    command = [sys.executable, "-m", "tests.trainers.test_sharded", server.url, tmp_path]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [await asyncio.create_subprocess_exec(*command, rank, **options) for rank in "01"]
    try:
        assert await asyncio.gather(*(rank.wait() for rank in ranks)) == [0, 0]
    finally:
        for rank in ranks:
            if rank.returncode is None:
                rank.kill()


def save_uneven(family, folder):
    """With odd numbers of tokens and of experts, the two shards of those tensors differ in size."""
    experts = {name: 5 for name in ("num_experts", "num_local_experts") if f"'{name}'" in str(FAMILIES[family])}
    save_as_on_the_hub(family, make_family(family, 0, vocab_size=321, **experts), folder / family)


def uneven(family, step=0):
    return nudge(getattr(transformers, FAMILIES[family][0]).from_pretrained(family), step)


def sharded(model, **options):
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    for module in (*layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return read_checkpoint(Path(folder))


def assert_published(client, expected, kind="delta"):
    """The record's files give these tensors, rounded where the trainer has rounded them."""
    if dist.get_rank() == 0:
        assert client.status().publications[0].kind == kind
        whole, *deltas = map(Path, client._thread.run(client._client._queue.control.read()).weights.locations())
        with tempfile.TemporaryDirectory() as scratch:
            delta.apply(deltas, extents(local := shutil.copytree(whole, Path(scratch, "copy"))))
            found = read_checkpoint(local)
        assert_same_bits(found, {name: tensor.to(found[name].dtype) for name, tensor in expected.items()})
    dist.barrier()


def assert_keeps_its_share(model, most):
    gc.collect()
    held = sum(one.bits.size for share in gc.get_objects() if type(share) is Share for one in share._held.values())
    assert 1 - most < held / model.num_parameters() < most


def check_families(connect, folder):
    for family in FAMILIES:
        with connect(family) as client, mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError):
            for step in range(2):
                client.publish_model(sharded(uneven(family, step)), folder, **DELTA)
            assert_published(client, saved(uneven(family, 1)))


def check_forms(connect, folder):
    model = uneven("qwen3-moe", 1)
    with connect("share") as client:
        client.publish_model(sharded(uneven("qwen3-moe", 1)), folder, wait=False)
        assert_published(client, saved(model), "checkpoint")
        client.publish_model(sharded(uneven("qwen3-moe")), folder, **DELTA)
        assert_keeps_its_share(model, 0.6)
        with pytest.raises(ControlError, match="is not above"):
            client.publish_model(sharded(uneven("qwen3-moe")), folder, version=1, **DELTA)

    def by_columns(model):
        return sharded(model, shard_placement_fn=lambda tensor: Shard(1) if tensor.ndim > 1 else None)

    def replicated(model):
        mesh = init_device_mesh("cpu", (2, 1))
        return {name: distribute_tensor(t, mesh, [Replicate(), Shard(0)]) for name, t in model.state_dict().items()}

    pairs = {"config": model.config}
    forms = {
        "columns": (by_columns, {}, saved(model)),
        "pairs": (lambda model: sharded(model).named_parameters(), pairs, model.state_dict()),
        "replicas": (replicated, pairs, model.state_dict()),
    }
    for name, (form, options, expected) in forms.items():
        with connect(name) as client:
            for step in range(2):
                client.publish_model(form(uneven("qwen3-moe", step)), folder, **DELTA, **options)
            assert_published(client, expected)


def check_what_must_be_gathered(connect, folder):
    with connect("converted") as client:
        for step in range(2):
            client.publish_model(sharded(stored_otherwise(uneven("llama", step))), folder, **DELTA)
        assert_published(client, saved(stored_otherwise(uneven("llama", 1))))

    def tuned(step):
        return nudge(adapted(uneven("llama"), 1), step)

    with connect("merged") as client:
        for step in range(2):
            client.publish_model(sharded(nudge(tuned(0), step, 1e-4)), folder, **DELTA)
        assert_published(client, saved(nudge(tuned(0), 1, 1e-4).merge_and_unload()))
        assert_keeps_its_share(uneven("llama"), 0.8)


def check_a_checkpoint_between_calls(connect, folder):
    with connect("long") as client, mock.patch.object(chain, "LONGEST_CHAIN", 2):
        for step in range(4):
            # The third call begins a whole checkpoint, from which the fourth one's chain starts.
            client.publish_model(sharded(uneven("llama", step)), folder / "long", **DELTA)
            dist.barrier()
        assert_published(client, saved(uneven("llama", 3)))
        assert len(list((folder / "long").glob("v3-*/model.safetensors"))) == 1


def check_a_lost_delta_while_the_other_rank_waits(connect, folder):
    async def late_workers_tensors(client):
        async with Fleet(client._client._queue._url, client.queue, folder) as fleet:
            await fleet.start()
            await asyncio.to_thread(client.wait_for_workers, timeout=60)
            await fleet.stop(*fleet.services)
            next((folder / "lost").glob("*.delta.safetensors")).unlink()
            late = await fleet.start(Reading)
            await asyncio.to_thread(client.generate, [[1]], Sampling(max_tokens=1), timeout=60)
            return late.host.engine.tensors

    with connect("lost") as client:
        for step in range(2):
            client.publish_model(sharded(uneven("llama", step)), folder / "lost", **DELTA)
        expected = saved(uneven("llama", 1))
        if dist.get_rank() == 0:
            found = asyncio.run(late_workers_tensors(client))
            assert_same_bits(found, {name: tensor.to(found[name].dtype) for name, tensor in expected.items()})
        dist.barrier()


def check_a_rank_that_fails_or_has_lost_its_share(connect, folder):
    with connect("failing") as client:
        client.publish_model(sharded(uneven("llama")), folder, **DELTA)
        broken = (
            mock.patch.object(Share, "_rounded", side_effect=OSError("no memory"))
            if dist.get_rank()
            else mock.MagicMock()
        )
        with broken, pytest.raises(OSError if dist.get_rank() else ControlError, match="no memory"):
            client.publish_model(sharded(uneven("llama", 1)), folder, **DELTA)
        client.publish_model(sharded(uneven("llama", 2)), folder, **DELTA)
        with connect("failing") as other:
            (other if dist.get_rank() else client).publish_model(sharded(uneven("llama", 3)), folder, **DELTA)
            assert_published(client, saved(uneven("llama", 3)), "checkpoint")


def main(url, folder, rank):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    (starts := Path(folder, f"starts-{rank}")).mkdir()
    os.chdir(starts)
    for family in FAMILIES:
        save_uneven(family, starts)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=int(rank), world_size=2)
    for check in [check for name, check in globals().items() if name.startswith("check_")]:
        check(lambda name: SyncClient(url, f"{Path(folder).name[-20:]}-{name.replace('.', '')}"), Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
