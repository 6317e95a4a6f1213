"""A model's tensors, gathered one at a time and packed into buckets. Imports torch."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rollq_schemas.transfer import ALIGNMENT, Header, TensorInfo, dtype_name

# What DDP, torch.compile and activation checkpointing add to names.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


def _plain_name(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("module.")


class Tensors:
    """Can be walked once. Every rank of a sharded model must walk it, because gathering is collective."""

    def __init__(self, source: Any) -> None:
        source = source.state_dict() if isinstance(source, torch.nn.Module) else source
        self.manifest: list[TensorInfo] | None = None
        self.sharded = False
        self.device = torch.device("cpu")
        if isinstance(source, Mapping):
            self.manifest = [TensorInfo(_plain_name(k), dtype_name(v), tuple(v.shape)) for k, v in source.items()]
            source = source.items()
        self._items = iter(source)

    def buckets(self, limit: int) -> Iterator[tuple[Header, Any]]:
        pending: list[tuple[TensorInfo, Any]] = []
        size = 0
        for name, tensor in self._gathered():
            if pending and size + tensor.nbytes > limit:
                yield self._pack(pending, size)
                pending, size = [], 0
            # A copy, because an iterator may reuse its memory for the next tensor.
            data = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
            pending.append((TensorInfo(_plain_name(name), dtype_name(tensor), tuple(tensor.shape), size), data))
            size += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        if pending:
            yield self._pack(pending, size)

    def skip_rest(self) -> None:
        for _ in self._gathered():
            pass

    def _gathered(self) -> Iterator[tuple[str, Any]]:
        for name, tensor in self._items:
            self.device = tensor.device
            if isinstance(tensor, DTensor):
                self.sharded = True
                with self.on_device(), torch.no_grad():
                    tensor = tensor.full_tensor()
            yield name, tensor.detach()

    def on_device(self) -> Any:
        """The current GPU is a setting of each thread."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def _pack(self, pending: list[tuple[TensorInfo, Any]], size: int) -> tuple[Header, Any]:
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        for info, data in pending:
            bucket[info.offset : info.offset + len(data)] = data
        return Header([info for info, _ in pending], size), bucket
