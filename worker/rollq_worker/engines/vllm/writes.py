"""Checks that a reload has written all that the first load wrote.

vLLM reloads a model by putting its layers on the meta device and recording the calls of their weight loaders. A
loader that skips a tensor, or copies into it directly, raises nothing and leaves the old values in place.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.reload import layerwise

from rollq_schemas.text import listing

Slot = tuple[Any, str]
"""A module, and the name of one of its own tensors."""

_initialize_model = base_loader.initialize_model
_get_numel_loaded = layerwise.get_numel_loaded


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class Writes(TorchDispatchMode):  # type: ignore[misc]
    """Counts the values that are copied into each of a model's tensors."""

    in_a_weight_loader = False

    def __init__(self, model: Any) -> None:
        super().__init__()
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
        return func(*args, **(kwargs or {}))

    def between(self, tensors: Iterable[Any]) -> Iterator[Any]:
        items = iter(tensors)
        while True:
            # Reading a tensor takes many operations, none of which writes to the model, and each is slow to watch.
            with _disable_current_modes():
                item = next(items, None)
            if item is None:
                return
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
        self._model = model
        self._load_weights = model.load_weights
        self._needs: list[tuple[list[Slot], int, bool]] | None = None
        # vLLM may wrap `load_weights` in turn, so the watch is also kept under a name of its own.
        model.load_weights = model.rollq_load_watch = self

    def __call__(self, weights: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        writes = Writes(self._model)
        with writes:
            loaded = self._load_weights(writes.between(weights), *args, **kwargs)
        writes.redo_direct_copies()
        self.latest = writes.counts
        if self._needs is None:
            self._needs = writes.needs()
        return loaded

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
    # Some kernels keep their weights as packed bytes.
    is_plain = torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
    return bool(is_plain and tensor.max().isnan())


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
