"""Small steps of a model, and a simulated engine that shows which tensors it was given."""

import torch
from safetensors.torch import load, load_file

from rollq.weights.export import Export
from rollq.weights.served import ServedCopy
from rollq_worker.engines.sim.engine import SimEngine


def nudge(model, seed, share=0.01):
    """Change a few values of every parameter, as an RL step does in half precision."""
    chance = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            chosen = torch.rand(parameter.shape, generator=chance) < share
            parameter += chosen * torch.randn(parameter.shape, generator=chance) * 0.02
    return model


def read_checkpoint(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def stored_tensors(model, rounding):
    """What `publish_model` would write."""
    copy = ServedCopy()
    copy.update(Export(model, as_adapter=False), rounding, as_delta=False)
    return load(b"".join(copy.files({})["model.safetensors"]()))


def as_bits(tensors):
    return {
        name: (t.dtype, t.shape, t.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


def assert_same_bits(tensors, expected):
    found, wanted = as_bits(tensors), as_bits(expected)
    assert sorted(name for name, _ in found.items() ^ wanted.items()) == []


def in_bfloat16(model):
    """A dense model's checkpoint, which stores a tied head once."""
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


class Reading(SimEngine):
    tensors = None

    async def load_weights(self, folder, publication):
        self.tensors = read_checkpoint(folder)
        await super().load_weights(folder, publication)
