"""One rank of a two-process trainer that publishes its model in one wrapper after another."""

import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollq import ControlError, Sampling, SyncClient, make_probe
from tests.support.models import adapted, assert_matches, long_prompt, make_model
from tests.support.updates import served


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    # As accelerate does for peft, trainable leaves are sharded on their own.
    leaves = [module for path, module in model.named_modules() if path.endswith(("lora_A.default", "lora_B.default"))]
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    for module in (*leaves, *layers, model):
        fully_shard(module, mesh=mesh)
    return model


def checkpointed(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    return model


def compiled_ddp(model):
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")


def check(client, name, model, adapter=None):
    if dist.get_rank() == 0:
        (result,) = client.generate([long_prompt(0)], Sampling(max_tokens=8), adapter=adapter, timeout=120)
        assert_matches(result, {client.status().version: model})
        print(name)
    dist.barrier()


def main(rank, rendezvous, url, queue, kind, folder):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    seeds = iter(range(100, 200))
    with SyncClient(url, queue) as client:
        for wrap in (compiled_ddp, checkpointed):
            model = wrap(make_model(kind, seed := next(seeds)))
            if dist.get_rank() == 0:
                client.publish_model(model, folder, probe=make_probe(model))
            check(client, wrap.__name__, make_model(kind, seed))

        model = sharded(make_model(kind, seed := next(seeds)))
        version = client.publish_model(model, folder, probe=make_probe(model))
        assert version == client.status().version
        check(client, "sharded", base := make_model(kind, seed))
        with pytest.raises(ControlError, match="is not above"):
            client.publish_model(model, folder, version=version)

        for _ in range(2):
            client.publish_model(sharded(make_model(kind, seed := next(seeds))), folder, delta=True, dtype="bfloat16")
        assert client.status().publications[0].kind == "delta"
        check(client, "sharded delta", served(make_model(kind, seed)))

        # Pairs may gather, be sharded or be whole. The last call is rank 0's alone.
        other = sharded(make_model(kind, seed := next(seeds)))
        gathering = ((name, tensor.full_tensor()) for name, tensor in other.state_dict().items())
        assert client.publish_model(gathering, folder, config=other.config) == client.status().version
        check(client, "gathered pairs", make_model(kind, seed))
        with pytest.raises(ControlError, match="is not above"):
            client.publish_model(other.named_parameters(), folder, config=other.config, version=version)
        assert client.publish_model(base.state_dict().items(), folder, config=base.config) == client.status().version
        client.publish_model(model.state_dict(), folder, config=model.config)
        check(client, "sharded pairs", base)
        if dist.get_rank() == 0:
            client.publish_model(base.named_parameters(), folder, config=base.config)
        dist.barrier()

        unmergeable = adapted(base, 1, target_modules=["q_proj"], alora_invocation_tokens=[1], task_type="CAUSAL_LM")
        with pytest.raises(ValueError, match="cannot merge"):
            client.publish_model(sharded(unmergeable), folder)

        modules = {"target_modules": ["q_proj", "v_proj"]}
        if kind == "dense":
            client.publish_model(sharded(adapted(base, 1, **modules)), folder, adapter="sharded")
            check(client, "sharded adapter", adapted(base, 1, **modules), "sharded")
        else:
            modules["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        client.publish_model(sharded(adapted(base, 2, **modules)), folder)
        check(client, "sharded and merged", adapted(base, 2, **modules))
        client.send_weights(client.status().version + 1, sharded(adapted(base, 3, **modules)), host="127.0.0.1")
        check(client, "sharded, merged and sent", adapted(base, 3, **modules))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
