"""The trainer's side on a real GPU, with a real Redis and the simulated engine."""

import asyncio
import os
import sys

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from rollq import Sampling, SyncClient, collate, make_probe, pack
from rollq.weights.groups import NcclGroup, own_gpu
from rollq_schemas.weights.transfer import Connection, GroupBroken
from tests.support.batches import PADDINGS, logprobs_of
from tests.support.families import make_family
from tests.support.models import EOS, TOLERANCE, adapted, chosen, make_model, output_logits
from tests.support.training import Reading, assert_same_bits, in_bfloat16, nudge, read_checkpoint

pytestmark = [pytest.mark.extra_models, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")]

DELTA = {"delta": True, "dtype": "bfloat16", "timeout": 60}


def sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),)))
    return model


def gathering(model):
    """As verl's iterator does, this gathers on the current GPU."""
    return ((name, tensor.to("cuda").full_tensor()) for name, tensor in model.named_parameters())


@pytest.fixture
def nccl(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("form", ["model", "pairs"])
async def test_a_sharded_model_reaches_the_workers_bit_for_bit(client, fleet, tmp_path, nccl, form):
    worker = await fleet.start(Reading)
    for step in range(3):
        plain, model = (nudge(make_model("dense", 0), step) for _ in range(2))
        model = sharded(model.cuda())
        weights, options = (model, {}) if form == "model" else (gathering(model), {"config": model.config})
        await client.publish_model(weights, tmp_path / "run", **DELTA, **options)
        assert_same_bits(worker.host.engine.tensors, in_bfloat16(plain))
    assert (await client.status()).publications[0].kind == "delta"


@pytest.mark.parametrize("form", ["model", "pairs"])
async def test_a_sharded_model_is_sent_bit_for_bit_within_two_buckets(client, fleet, nccl, monkeypatch, form):
    def keeping(self, **info):
        for name, tensor in receive(self, **info):
            received.setdefault(name.partition("[")[0], []).append(tensor)
            yield name, tensor

    received, receive, bucket = {}, Connection.receive, 170_000
    monkeypatch.setattr(Connection, "receive", keeping)
    await fleet.start()
    plain, model = make_model("moe", 0), sharded(make_model("moe", 0).cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    await client.send_weights(1, model if form == "model" else gathering(model), host="127.0.0.1", bucket_bytes=bucket)
    # While a tensor is gathered, the one before it is still held.
    assert torch.cuda.max_memory_allocated() - before <= 2 * bucket + 2 * max(p.nbytes for p in plain.parameters())
    assert_same_bits({name: torch.stack(parts).squeeze(0) for name, parts in received.items()}, plain.state_dict())


async def test_nccls_library_takes_the_calls_of_a_group_of_one(nccl):
    """One GPU has room for no second rank, so this shows that the calls fit the library, and not that bytes arrive."""
    device = torch.device("cuda", 0)
    assert own_gpu(device).nccl // 10_000 == torch.cuda.nccl.version()[0]
    tensors = [torch.randn(64, 3, device=device).bfloat16(), torch.tensor(3, device=device), torch.randn(5)]
    copies, secrets = [tensor.clone() for tensor in tensors], set()
    for _ in range(2):
        await (group := NcclGroup(device, 1)).open()
        group.broadcast(tensors)
        group.close()
        secrets.add(group.secret)
        with pytest.raises(GroupBroken):
            group.broadcast(tensors)
    assert [len(secret) for secret in secrets] == [128, 128] and all(map(torch.equal, tensors, copies))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
async def test_a_gpu_finds_every_change_with_little_memory_and_keeps_none(client, fleet, tmp_path, dtype):
    """The experts fill several pieces, and the model leaves the GPU for one step."""
    worker, model = await fleet.start(Reading), make_family("qwen3-moe", 0, moe_intermediate_size=8200).to(dtype)
    for step, device in enumerate(["cuda", "cuda", "cpu", "cuda"]):
        nudge(model.cpu(), step).model.norm.weight.data[:2] = torch.tensor([0.0, -0.0]) * (-1) ** step
        model.save_pretrained(tmp_path / "saved")
        model.to(device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        await client.publish_model(model, tmp_path / "run", **DELTA)
        assert torch.cuda.memory_allocated() <= before and torch.cuda.max_memory_allocated() < before + 200e6
        expected = {name: tensor.bfloat16() for name, tensor in read_checkpoint(tmp_path / "saved").items()}
        assert_same_bits(worker.host.engine.tensors, expected)
    assert [entry.kind for entry in (await client.status()).publications[:4]] == [*["delta"] * 3, "checkpoint"]


async def test_a_step_that_still_runs_on_another_stream_is_waited_for(client, fleet, tmp_path):
    worker, model = await fleet.start(Reading), make_model("dense", 0).cuda()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            torch.cuda._sleep(3_000_000_000)
            for parameter in model.parameters():
                parameter.add_(1)
        await client.publish_model(model, tmp_path / "run", **DELTA)
        torch.cuda.synchronize()
        assert_same_bits(worker.host.engine.tensors, {name: t.cpu() for name, t in in_bfloat16(model).items()})


async def test_an_adapter_is_saved_alike_from_its_model_and_from_pairs(client, fleet, tmp_path):
    await fleet.start()
    model = adapted(make_model("dense", 0), 1).cuda()
    pairs = peft.get_peft_model_state_dict(model)
    await client.publish_model(model, tmp_path / "a", adapter="a")
    await client.publish_model(pairs.items(), tmp_path / "b", adapter="b", config=model.peft_config["default"])
    for name in "ab":
        assert_same_bits(read_checkpoint(*(tmp_path / name).iterdir()), {n: t.cpu() for n, t in pairs.items()})


def test_a_probe_from_a_gpu_is_that_from_a_cpu():
    on_a_cpu, on_a_gpu = (make_probe(make_model("moe", 0).to(device)) for device in ("cpu", "cuda"))
    assert (torch.tensor(on_a_cpu.logprobs) - torch.tensor(on_a_gpu.logprobs)).abs().max() < TOLERANCE


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
async def test_every_padding_gives_each_sequence_its_own_logprobs(client, fleet, attention):
    await fleet.start()
    sampling = Sampling(max_tokens=9, ignore_eos=True, allowed_token_ids=list(range(EOS)))
    results = await client.generate([[3] * 40, [4] * 17, [5] * 150], sampling, n=2, timeout=60)
    reference, model = make_model("dense", 0), make_model("dense", 0).cuda()
    model.set_attn_implementation(attention)
    alone = [chosen(output_logits(reference, one, rollout), rollout) for one in results for rollout in one.rollouts]
    expected = torch.cat([torch.tensor(row) for row in alone]).sort().values
    shares = [[collate(results, pad_id=EOS, padding=padding, device="cuda")] for padding in PADDINGS]
    for batches in (*shares, *pack(results, ranks=1, max_tokens=200, device="cuda")):
        with torch.no_grad():
            found = torch.cat([logprobs_of(model, batch)[batch.loss_mask[:, 1:]] for batch in batches])
        assert (found.sort().values.cpu() - expected).abs().max() < TOLERANCE


async def test_two_ranks_on_one_gpu_publish_what_they_gather(fleet, tmp_path):
    """NCCL refuses two ranks on one GPU, so these gather through gloo."""
    worker = await fleet.start(Reading)
    command = [sys.executable, "-m", "tests.trainers.test_gpu", fleet.url, fleet.queue, tmp_path]
    ranks = [await asyncio.create_subprocess_exec(*command, env=os.environ | {"RANK": rank}) for rank in "01"]
    assert [await rank.wait() for rank in ranks] == [0, 0]
    assert_same_bits(worker.host.engine.tensors, in_bfloat16(make_model("dense", 1)))


def _rank(url, queue, folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)

    def gathered(model):
        for name, tensor in model.named_parameters():
            parts = list(torch.empty_like(tensor).chunk(2))
            dist.all_gather(parts, tensor.detach().chunk(2)[rank])
            yield name, torch.cat(parts)

    with SyncClient(url, queue) as client:
        for step in range(2):
            model = make_model("dense", step).cuda()
            assert client.publish_model(gathered(model), folder, version=step, config=model.config, **DELTA) == step
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(*sys.argv[1:])
