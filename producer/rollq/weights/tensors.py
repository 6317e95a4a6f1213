"""A trainer's tensors, whole and one at a time, however its model is wrapped, sharded or adapted. Imports torch.

Gathering is collective, so every rank of a sharded model walks the tensors, while rank 0 alone writes or sends them.
peft's own code merges the adapters, into a copy of each layer. Merging in place and undoing it would round the
trainer's base weights at every step.
"""

import asyncio
import copy
import itertools
import json
import math
import sys
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from rollq.weights.layout import Part, Run
from rollq.weights.models import plain_name, plain_state, without_peft
from rollq_schemas.errors import ControlError
from rollq_schemas.text import describe
from rollq_schemas.weights.tensors import on_device

T = TypeVar("T")

# Each rank counts its calls that may be joint ones, and so finds the outcome of each.
_joint_calls = itertools.count()


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class TensorSource:
    """A model, a state dict or (name, tensor) pairs. It can be walked once."""

    def __init__(self, source: Any, state: Mapping[str, Any] | None = None) -> None:
        """`state` stands in for a model's own state dict."""
        self.sharded = False
        self.is_spread = False
        """Whether each rank takes its own share of the values. Otherwise rank 0 takes all."""
        self.may_be_joint = False
        """Whether the other ranks may make the call too, though no tensor is sharded."""
        self.device = torch.device("cpu")
        # An iterator may gather its tensors as it goes, on the caller's GPU, and other threads will walk it.
        self._callers = torch.device(torch.cuda.current_device()) if torch.cuda.is_initialized() else self.device
        self._settled: set[Any] = set()
        self.aliases: dict[str, str] = {}
        """For each further name of a shared tensor, its first."""
        self.model: Any = None
        """The model inside the wrappers, if the source is one."""
        if isinstance(source, torch.nn.Module):
            parameters = without_peft(source, plain_state(dict(source.named_parameters(remove_duplicate=False))))[1]
            self.model, state = without_peft(source, plain_state(source.state_dict() if state is None else state))
            layers = tuned_layers(self.model)
            # A tensor that an adapter is merged into is shared no longer.
            plain = (name for name in state if name in parameters and _layer_of(name, layers) is None)
            self.aliases = _aliases((name, id(parameters[name])) for name in plain)
            source = _merged(layers, state, self.whole) if layers else state
        elif isinstance(source, Mapping):
            # Ranks might not agree on which shards are the same, and they must gather alike.
            tensors = ((name, t) for name, t in source.items() if isinstance(t, torch.Tensor))
            local = ((name, t) for name, t in tensors if not isinstance(t, DTensor) and t.data_ptr())
            self.aliases = _aliases(
                (plain_name(n), (t.device, t.data_ptr(), t.dtype, t.shape, t.stride())) for n, t in local
            )
        self.listed = source if isinstance(source, Mapping) else None
        """All the tensors by name, where they are known before the walk."""
        self._items = iter(source if self.listed is None else self.listed.items())

    def gathered(self, *, keep_shards: bool = False) -> Iterator[tuple[str, Any]]:
        """The further names of a shared tensor follow its first at once."""
        for name, tensor in iter(self._next_pair, None):
            if (name := plain_name(name)) not in self.aliases:
                whole = tensor if keep_shards else self.whole(tensor)
                yield from ((one, whole) for one in (name, *(a for a, first in self.aliases.items() if first == name)))

    def spread(self) -> bool:
        """If the tensors are sharded, let each rank take its own share. An iterator is judged by its first tensor."""
        pairs = list(self.listed.items() if self.listed is not None else filter(None, [self._next_pair()]))
        self._items = itertools.chain(pairs if self.listed is None else (), self._items)
        self.is_spread = self.sharded or any(isinstance(tensor, DTensor) for _, tensor in pairs)
        return self.is_spread

    def parts(self, tensor: Any, runs: list[Run], *, is_lent: bool = False) -> Iterator[Part]:
        """This rank's share of a tensor that consists of `runs`. It is gathered only if the shards are not rows."""
        if self.is_spread and isinstance(tensor, DTensor) and (rows := _own_rows(tensor)) is not None:
            first, own = rows
        else:
            first, own, is_lent = 0, self.whole(tensor), is_lent or isinstance(tensor, DTensor)
            # Any rank can keep a matrix that all have. Their buffers may differ, and those of rank 0 count.
            keeper = zlib.crc32(runs[0].stored[0].name.encode()) if own.ndim > 1 else 0
            if self.is_spread and keeper % dist.get_world_size() != dist.get_rank():
                own = own.new_empty(0)
        values, is_lent = own.reshape(-1), is_lent or self.listed is None or not own.is_contiguous()
        for run in runs:
            start, end = max(run.stored[0].start, first), max(run.stored[-1].end, first)
            yield Part(run, start, values[start - first : end - first], is_lent)

    def _next_pair(self) -> Any:
        self._settle(self._callers)
        with on_device(self._callers):
            pair = next(self._items, None)
        match pair:
            case None:
                return None
            case (str(), torch.Tensor() as tensor):
                self._settle(tensor.device)
                return pair
        raise TypeError(f"weights come as (name, tensor) pairs, such as named_parameters(), not as {pair!r:.60}")

    def _settle(self, device: Any) -> None:
        """The optimiser may still be writing on a stream that the reading threads know nothing of."""
        if device.type == "cuda" and device not in self._settled:
            self._settled.add(device)
            torch.cuda.synchronize(device)

    async def on_first_rank(self, call: str, work: Callable[[], Awaitable[T]]) -> T:
        """Rank 0 does the work of `call`. The other ranks gather with it, and then get its result or its error."""
        if not is_first_rank():
            outcome = await asyncio.to_thread(self._agree, None)
            if outcome is None or isinstance(outcome, str):
                raise ControlError(outcome or f"these weights are not sharded, so call {call} on rank 0 alone")
            return cast(T, outcome)
        try:
            result = await work()
        except Exception as error:
            if dist.is_initialized():
                await asyncio.to_thread(self._agree, describe(error))
            raise
        await asyncio.to_thread(self._agree, result)
        return result

    def _agree(self, outcome: object) -> object:
        """Finish the gathers, and give every rank the outcome that rank 0 has."""
        shared = [outcome]
        try:
            for _ in self.gathered():
                pass
        finally:
            # A merge that fails does so on every rank, and rank 0 then comes here to say why.
            if self.sharded:
                with on_device(self.device):
                    dist.broadcast_object_list(shared, src=0)
            elif self.may_be_joint and dist.is_initialized():
                # Unlike a broadcast, the store does not hold up rank 0 if it has made the call alone.
                store, key = dist.group.WORLD.get_group_store(), f"rollq/outcome/{next(_joint_calls)}"
                if is_first_rank():
                    store.set(key, json.dumps(outcome))
                shared = [json.loads(store.get(key))]
        return shared[0]

    def whole(self, tensor: Any) -> Any:
        self.device = tensor.device
        if isinstance(tensor, DTensor):
            self.sharded = True
            with on_device(self.device), torch.no_grad():
                tensor = tensor.full_tensor()
        return tensor.detach()


def _own_rows(tensor: Any) -> tuple[int, Any] | None:
    """Where this rank's shard begins among the tensor's values, and the shard. Of its replicas, only one counts."""
    mesh, cuts = tensor.device_mesh, [not placement.is_replicate() for placement in tensor.placements]
    if [(type(one), getattr(one, "dim", 0)) for one in itertools.compress(tensor.placements, cuts)] != [(Shard, 0)]:
        return None
    with torch.no_grad():
        shard, places, axis = tensor.to_local().detach(), mesh.get_coordinate(), cuts.index(True)
    if places is None or 0 not in mesh.mesh or sum(places) != places[axis]:
        return 0, shard.new_empty(0)
    return places[axis] * math.ceil(len(tensor) / mesh.size(axis)) * math.prod(tensor.shape[1:]), shard


def _aliases(identities: Iterable[tuple[str, object]]) -> dict[str, str]:
    first: dict[object, str] = {}
    return {name: first[identity] for name, identity in identities if first.setdefault(identity, name) != name}


def tuned_layers(model: Any) -> dict[str, Any]:
    """The outermost layers that peft has wrapped, by name."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers, kinds = dict[str, Any](), (BaseTunerLayer, AuxiliaryTrainingWrapper)
    for path, module in model.named_modules():
        if isinstance(module, kinds) and _layer_of(path, layers) is None:
            layers[plain_name(path)] = module
    return layers


def _layer_of(name: str, layers: Mapping[str, Any]) -> str | None:
    name = plain_name(name)
    while layers and (name := name.rpartition(".")[0]):
        if name in layers:
            return name
    return None


def _merged(
    layers: Mapping[str, Any], state: Mapping[str, Any], whole: Callable[[Any], Any]
) -> Iterator[tuple[str, Any]]:
    """The state with each tuned layer replaced by its merged tensors. `whole` gathers a sharded tensor."""
    done = set()
    for name, tensor in state.items():
        if (path := _layer_of(name, layers)) is None:
            yield name, tensor
        elif path not in done:
            done.add(path)
            try:
                with torch.no_grad():
                    plain = _merge(_copy(layers[path], path, state, whole))
            except (NotImplementedError, RuntimeError) as error:
                raise ValueError(f"peft cannot merge the adapter of {path} ({describe(error)}); use another") from error
            yield from plain.state_dict(prefix=f"{path}.").items()


def _merge(layer: Any) -> Any:
    is_on = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=is_on, safe_merge=False, adapter_names=None)
    if is_on and set(layer.active_adapters) - set(layer.merged_adapters):
        layer.merge()
    return layer.get_base_layer()


def _copy(module: Any, path: str, state: Mapping[str, Any], whole: Callable[[Any], Any]) -> Any:
    """Copy a module with whole tensors and without hooks. Sharded modules refuse `deepcopy`."""
    # FSDP2 gives a module a subclass of its own class.
    kind = type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)
    twin: Any = object.__new__(kind)
    for name, value in vars(module).items():
        is_container = isinstance(value, dict | list | set)
        vars(twin)[name] = type(value)() if name.endswith("_hooks") else copy.copy(value) if is_container else value
    vars(twin).pop("forward", None)
    for tensors in (twin._parameters, twin._buffers):
        for name, tensor in tensors.items():
            if tensor is not None:
                values = whole(state.get(f"{path}.{name}", tensor)).clone()
                tensors[name] = torch.nn.Parameter(values, False) if tensors is twin._parameters else values
    for name, child in twin._modules.items():
        twin._modules[name] = None if child is None else _copy(child, f"{path}.{name}", state, whole)
    return twin
