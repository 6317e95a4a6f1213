"""A model as `save_pretrained` would store it, but a tensor at a time and in the served dtype. Imports torch."""

import copy
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from rollq.weights.buckets import TensorSource
from rollq.weights.precision import Rounding, kept_in_float32

_LAYER = re.compile(r".*?\.\d+\.")


def config_files(model: Any, dtype: Any) -> dict[str, bytes]:
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    config.dtype = dtype or getattr(model, "dtype", None)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    return {name: content.to_json_string().encode() for name, content in configs.items() if content is not None}


def stored_tensors(model: Any, source: TensorSource, rounding: Rounding) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor under its name on disk, and the dtype to round it to."""
    tied = set(getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ())
    shared = {name for pair in source.aliases.items() if not tied.issuperset(pair) for name in pair}
    left_out = tied & shared
    tensors = ((name, tensor) for name, tensor in source.gathered() if name not in left_out)
    is_kept = kept_in_float32(model, rounding.dtype)
    for name, stored_name, tensor in _renamed(model, tensors):
        is_cast = rounding.applies_to(tensor, name, stored_name) and not is_kept(name)
        yield stored_name, tensor, rounding.dtype if is_cast else tensor.dtype


def _renamed(model: Any, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    """From release 5, transformers holds some tensors under other names, or fused, and undoes that as it saves."""
    loading = sys.modules.get("transformers.core_model_loading")
    is_as_stored = getattr(model, "_weight_conversions", None) == []
    if loading is None or is_as_stored or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        yield from ((name, name, tensor) for name, tensor in tensors)
        return
    # What is converted together lies in one layer, so no more than a layer is ever gathered or copied.
    for _, layer in itertools.groupby(tensors, lambda item: (_LAYER.match(item[0]) or [""])[0]):
        state = dict(layer)
        names = {id(tensor): name for name, tensor in state.items()}
        with torch.no_grad():
            stored = loading.revert_weight_conversion(model, state)
        yield from ((names.get(id(tensor), name), name, tensor) for name, tensor in stored.items())
