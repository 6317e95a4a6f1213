"""A model's tensors, gathered one at a time and packed into buckets. Imports torch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.distributed.tensor import DTensor

from rollq.weights.merging import layer_of, merged, tuned_layers
from rollq.weights.precision import Rounding
from rollq.weights.wrappers import plain_name, plain_state, without_peft
from rollq_schemas.weights.transfer import ALIGNMENT, Header, TensorInfo, dtype_name, on_device


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class TensorSource:
    """It can be walked once. Every rank of a sharded model must walk it, because gathering is collective."""

    def __init__(self, source: Any, state: Mapping[str, Any] | None = None) -> None:
        """A peft model's adapters are merged on the way. `state` stands in for a model's own state dict."""
        self.manifest: list[TensorInfo] | None = None
        self.sharded = False
        self.device = torch.device("cpu")
        self.aliases: dict[str, str] = {}
        """For each further name of a shared tensor, its first."""
        self.model: Any = None
        """The model inside the wrappers, if the source is one."""
        if isinstance(source, torch.nn.Module):
            parameters = without_peft(source, plain_state(dict(source.named_parameters(remove_duplicate=False))))[1]
            state = plain_state(source.state_dict() if state is None else state)
            model, state = without_peft(source, state)
            self.model, layers = model, tuned_layers(model)
            # A tensor that an adapter is merged into is shared no longer.
            plain = (name for name in state if name in parameters and layer_of(name, layers) is None)
            self.aliases = _aliases((name, id(parameters[name])) for name in plain)
            source = merged(model, state, self._whole) if layers else state
        elif isinstance(source, Mapping):
            # Ranks might not agree on which shards are the same, and they must gather alike.
            local = ((name, t) for name, t in source.items() if not isinstance(t, DTensor) and t.data_ptr())
            self.aliases = _aliases(
                (plain_name(n), (t.device, t.data_ptr(), t.dtype, t.shape, t.stride())) for n, t in local
            )
        if isinstance(source, Mapping):
            self.manifest = [TensorInfo(plain_name(k), dtype_name(v.dtype), tuple(v.shape)) for k, v in source.items()]
            source = source.items()
        self._items = iter(source)

    def buckets(self, limit: int, rounding: Rounding) -> Iterator[tuple[Header, Any]]:
        pending: list[tuple[TensorInfo, Any]] = []
        size = 0
        for name, tensor in self.gathered():
            if name in self.aliases:
                # It follows its first name at once, and points at the same bytes.
                pending.append((replace(pending[-1][0], name=name), None))
                continue
            # Rounding vectors would save next to nothing.
            if tensor.ndim > 1 and rounding.applies_to(tensor, name):
                tensor = tensor.to(rounding.dtype)
            if pending and size + tensor.nbytes > limit:
                yield self._pack(pending, size)
                pending, size = [], 0
            # The tensor is copied, because an iterator may reuse its memory for the next tensor.
            data = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
            pending.append((TensorInfo(name, dtype_name(tensor.dtype), tuple(tensor.shape), size), data))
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
            if (name := plain_name(name)) not in self.aliases:
                whole = self._whole(tensor)
                yield from ((one, whole) for one in (name, *(a for a, first in self.aliases.items() if first == name)))

    def _whole(self, tensor: Any) -> Any:
        self.device = tensor.device
        if isinstance(tensor, DTensor):
            self.sharded = True
            with self.on_device(), torch.no_grad():
                tensor = tensor.full_tensor()
        return tensor.detach()

    def on_device(self) -> Any:
        return on_device(self.device)

    def _pack(self, pending: list[tuple[TensorInfo, Any]], size: int) -> tuple[Header, Any]:
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        for info, data in pending:
            if data is not None:
                bucket[info.offset : info.offset + len(data)] = data
        return Header([info for info, _ in pending], size), bucket


def _aliases(identities: Iterable[tuple[str, object]]) -> dict[str, str]:
    first: dict[object, str] = {}
    return {name: first[identity] for name, identity in identities if first.setdefault(identity, name) != name}
