"""A model's tensors, gathered one at a time and packed into buckets. Imports torch."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rollq.weights.merging import merged, tuned_layers
from rollq.weights.wrappers import plain_name, plain_state, without_peft
from rollq_schemas.weights.transfer import ALIGNMENT, Header, TensorInfo, dtype_name


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class TensorSource:
    """It can be walked once. Every rank of a sharded model must walk it, because gathering is collective."""

    def __init__(self, source: Any, state: Mapping[str, Any] | None = None) -> None:
        """A peft model's adapters are merged on the way. `state` stands in for a model's own state dict."""
        self.manifest: list[TensorInfo] | None = None
        self.sharded = False
        self.device = torch.device("cpu")
        if isinstance(source, torch.nn.Module):
            state = plain_state(source.state_dict() if state is None else state)
            model, state = without_peft(source, state)
            source = merged(model, state, self._whole) if tuned_layers(model) else state
        if isinstance(source, Mapping):
            self.manifest = [TensorInfo(plain_name(k), dtype_name(v), tuple(v.shape)) for k, v in source.items()]
            source = source.items()
        self._items = iter(source)

    def buckets(self, limit: int) -> Iterator[tuple[Header, Any]]:
        pending: list[tuple[TensorInfo, Any]] = []
        size = 0
        for name, tensor in self.gathered():
            if pending and size + tensor.nbytes > limit:
                yield self._pack(pending, size)
                pending, size = [], 0
            # The tensor is copied, because an iterator may reuse its memory for the next tensor.
            data = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
            pending.append((TensorInfo(name, dtype_name(tensor), tuple(tensor.shape), size), data))
            size += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        if pending:
            yield self._pack(pending, size)

    def agree(self, outcome: object) -> Any:
        """Finish the gathers, and give every rank the outcome that rank 0 has."""
        shared = [outcome]
        try:
            for _ in self.gathered():
                pass
        finally:
            # A merge that fails does so on every rank, and rank 0 then comes here to say why.
            if self.sharded:
                with self.on_device():
                    dist.broadcast_object_list(shared, src=0)
        return shared[0]

    def gathered(self) -> Iterator[tuple[str, Any]]:
        for name, tensor in self._items:
            yield plain_name(name), self._whole(tensor)

    def _whole(self, tensor: Any) -> Any:
        self.device = tensor.device
        if isinstance(tensor, DTensor):
            self.sharded = True
            with self.on_device(), torch.no_grad():
                tensor = tensor.full_tensor()
        return tensor.detach()

    def on_device(self) -> Any:
        """The current GPU is a setting of each thread."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def _pack(self, pending: list[tuple[TensorInfo, Any]], size: int) -> tuple[Header, Any]:
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        for info, data in pending:
            bucket[info.offset : info.offset + len(data)] = data
        return Header([info for info, _ in pending], size), bucket
