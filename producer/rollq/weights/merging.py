"""A peft model's weights with its adapters merged in, by peft's own code. Imports torch.

Merging in place and undoing it would round the trainer's base weights at every step, so each layer is merged in a copy.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from rollq.weights.wrappers import plain_name
from rollq_schemas.text import describe


def tuned_layers(model: Any) -> dict[str, Any]:
    """The outermost layers that peft has wrapped, by name."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers: dict[str, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and layer_of(path, layers) is None:
            layers[plain_name(path)] = module
    return layers


def layer_of(name: str, layers: Mapping[str, Any]) -> str | None:
    name = plain_name(name)
    while name := name.rpartition(".")[0]:
        if name in layers:
            return name
    return None


def merged(model: Any, state: Mapping[str, Any], whole: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    """`whole` gathers a sharded tensor."""
    layers, done = tuned_layers(model), set()
    for name, tensor in state.items():
        if (path := layer_of(name, layers)) is None:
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
