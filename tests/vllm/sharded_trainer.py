"""One rank of a two-process FSDP trainer that sends its model to the fleet."""

import sys

import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollq import SyncClient, make_probe

if __name__ == "__main__":
    rank, rendezvous, url, queue, version, folder = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    model, mesh = transformers.AutoModelForCausalLM.from_pretrained(folder), init_device_mesh("cpu", (2,))
    probe = make_probe(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert weight.to_local().numel() * 2 == weight.numel()
    with SyncClient(url, queue) as client:
        options = {"host": "127.0.0.1", "bucket_bytes": 200_000, "timeout": 120}
        reached = client.send_weights(int(version), model, mode="interrupt", probe=probe, **options)
    print(*reached.workers)
    dist.destroy_process_group()
