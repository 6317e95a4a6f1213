"""Checks that a reload has written all that the first load wrote.

vLLM reloads a model by putting its layers on the meta device and recording the calls of their weight loaders. A
loader that skips a tensor, or copies into it directly, raises nothing and leaves the old values in place. From 0.35
vLLM can also reload in place, which it calls direct. The same count holds there.

The first load also shows which tensors of a checkpoint a trainer may round without changing the engine's bits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.reload import layerwise

from rollq_schemas.text import listing

Slot = tuple[Any, str]
"""A module, and the name of one of its own tensors."""

_initialize_model = base_loader.initialize_model
_get_numel_loaded = layerwise.get_numel_loaded
# Like views, these operations only move values, so it does not matter whether those are rounded before or after.
_MOVES = {"copy_", "_to_copy", "clone", "cat", "stack", "index", "index_select", "constant_pad_nd", "_unsafe_view"}


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _storages(values: Any) -> list[int]:
    return [_storage(leaf) for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.layout == torch.strided]


class Trace:
    """Follows a checkpoint's tensors through the first load, up to where they are copied into the model."""

    def __init__(self) -> None:
        self.unrounded: set[str] = set()
        """The names of those that end in a wider dtype than half precision, or are computed with on the way."""
        self.rounded: dict[str, Any] = {}
        """The dtype that each of the others ends in."""
        self.names: dict[int, set[str]] = {}
        """For each storage, the tensors whose values it holds."""

    def follow(self, func: Any, args: Any, result: Any) -> None:
        names = {name for storage in _storages(args) for name in self.names.get(storage, ())}
        is_copy = func is torch.ops.aten.copy_.default
        if not (func.is_view or func.overloadpacket.__name__ in _MOVES) or (is_copy and result.element_size() != 2):
            self.unrounded |= names
        elif is_copy:
            self.rounded |= dict.fromkeys(names, result.dtype)
        if not (func.is_view or is_copy):
            self.names |= dict.fromkeys(_storages(result), names)


class Writes(TorchDispatchMode):  # type: ignore[misc]
    """Counts the values that are copied into each of a model's tensors."""

    in_a_weight_loader = False

    def __init__(self, model: Any, trace: Trace | None) -> None:
        super().__init__()
        self._trace = trace
        self.counts: Counter[Slot] = Counter()
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        """The slots by their storage. Several have the same one if they share a tensor."""
        self._tensors: dict[Slot, Any] = {}
        self._direct: list[tuple[Slot, Any, Any]] = []
        for module in model.modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    self._tensors[module, name] = tensor
                    self.slots[_storage(tensor)].append((module, name))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and (slots := self.slots.get(_storage(args[0]))):
            self.counts[slots[0]] += args[0].numel()
            if args[0].is_meta and not args[1].is_meta and not Writes.in_a_weight_loader:
                self._direct.append((slots[0], args[0], args[1]))
        result = func(*args, **(kwargs or {}))
        if self._trace is not None:
            self._trace.follow(func, args, result)
        return result

    def between(self, tensors: Iterable[Any]) -> Iterator[Any]:
        items = iter(tensors)
        while True:
            # Reading a tensor takes many operations, none of which writes to the model, and each is slow to watch.
            with _disable_current_modes():
                item = next(items, None)
            if item is None:
                return
            if self._trace is not None:
                self._trace.names[_storage(item[1])] = {item[0]}
            yield item
            self.redo_direct_copies()

    def redo_direct_copies(self) -> None:
        """Give a layer memory, repeat there what was copied to the meta device, and count it as vLLM would."""
        while self._direct:
            (module, name), view, values = self._direct.pop(0)
            reloading = layerwise.get_layerwise_info(module)
            if not reloading.can_load():
                self.counts[module, name] -= view.numel()
                continue
            absent = [key for key, tensor in module._parameters.items() if tensor is not None and tensor.is_meta]
            layerwise.materialize_layer(module, reloading)
            for key in absent:
                getattr(module, key).data.zero_()
            getattr(module, name).data.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(values)
            reloading.load_numel += view.numel()
            if reloading.load_numel >= reloading.load_numel_total:
                layerwise._layerwise_process(module, reloading)

    def needs(self) -> list[tuple[list[Slot], int, bool]]:
        """The slots of each tensor that was written, how many values it took, and whether that was all of it."""
        sizes = ((slots, self.counts[slots[0]], self._tensors[slots[0]].numel()) for slots in self.slots.values())
        return [(slots, min(count, size), count >= size) for slots, count, size in sizes if count]


class LoadWatch:
    """It takes the place of a model's `load_weights`, to count what each load writes."""

    def __init__(self, model: Any) -> None:
        self.latest: Counter[Slot] = Counter()
        self.unrounded: set[str] | None = None
        self._rounded: dict[str, Any] = {}
        self.is_judge = False
        """Whether the caller will ask for the `problem` of the next load."""
        self._model = model
        self._load_weights = model.load_weights
        self._needs: list[tuple[list[Slot], int, bool]] | None = None
        # vLLM may wrap `load_weights` in turn, so the watch is also kept under a name of its own.
        model.load_weights = model.rollq_load_watch = self

    def __call__(self, weights: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        trace = Trace() if self._needs is None and not self.is_judge else None
        writes = Writes(self._model, trace)
        with writes:
            loaded = self._load_weights(writes.between(map(self._as_at_first, weights)), *args, **kwargs)
        writes.redo_direct_copies()
        self.latest = writes.counts
        if self._needs is None:
            self._needs = writes.needs()
        if trace is not None:
            self.unrounded = trace.unrounded
            self._rounded = {name: dtype for name, dtype in trace.rounded.items() if name not in trace.unrounded}
        # Given the names of an incomplete load, a direct reload raises before it has made the model runnable again.
        return None if self.is_judge else loaded

    def _as_at_first(self, item: Any) -> Any:
        """A kernel may widen a bias after the first load has rounded it, and a reload would then not round it."""
        dtype = self._rounded.get(item[0])
        return (item[0], item[1].to(dtype)) if dtype is not None and item[1].ndim < 2 else item

    def problem(self, skipped: Any) -> str | None:
        """What is wrong with the model after its latest load, leaving out the module `skipped`."""
        if not self.latest:
            return "vLLM wrote none of the model's tensors"
        paths = {module: path for path, module in self._model.named_modules()}
        short, invalid = [], []
        for slots, count, is_whole in self._needs or ():
            module, name = slots[0]
            tensor, label = getattr(module, name, None), f"{paths.get(module)}.{name}"
            if module is not skipped and sum(self.latest[slot] for slot in slots) < count:
                short.append(label)
            # Padding may hold anything, so only a tensor that was written whole is looked at.
            elif is_whole and _holds_nan(tensor):
                invalid.append(label)
        if short:
            return f"vLLM did not load all of {listing(short, 3)}, as it had at its start; try another release of vLLM"
        return f"{listing(invalid, 3)} holds NaN; check the trainer's loss and gradients" if invalid else None


def _holds_nan(tensor: Any) -> bool:
    # Some kernels keep their weights as packed bytes, and some leave an empty tensor in their place.
    is_plain = torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
    return bool(is_plain and tensor.numel() and tensor.max().isnan())


def watch_loads() -> None:
    """Call this before the model is built."""

    def initialize_model(*args: Any, **kwargs: Any) -> Any:
        model = _initialize_model(*args, **kwargs)
        LoadWatch(model)
        for parameter in model.parameters():
            # A reload asks each weight loader for its name, and some models' loaders have none.
            if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
                vars(loader).setdefault("__name__", "weight_loader")
        return model

    def get_numel_loaded(*args: Any) -> Any:
        Writes.in_a_weight_loader = True
        try:
            return _get_numel_loaded(*args)
        finally:
            Writes.in_a_weight_loader = False

    base_loader.initialize_model = initialize_model
    layerwise.get_numel_loaded = get_numel_loaded
