"""Which dtype a trainer's tensors leave in. Imports torch.

Rounding on the trainer must give the engine the bits that it would make of the unrounded values. Each engine therefore
reports the tensors that it does anything else with than round them.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rollq_schemas.queue.control import Snapshot
from rollq_schemas.weights.files import UNROUNDED_TRAIT, kind_of
from rollq_schemas.weights.transfer import dtype_name

_SERVED = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OFTEN_IN_FLOAT32 = re.compile(r"\b(gate|router|A_log)\b|scale")


class Rounding(NamedTuple):
    dtype: Any
    """None leaves every tensor as it is."""
    unrounded: frozenset[str] | None = frozenset()
    """The kinds of tensor that the engines need as they are, or None while no engine has said."""

    def applies_to(self, tensor: Any, *names: str) -> bool:
        if self.dtype is None or not tensor.is_floating_point() or tensor.element_size() == 1:
            return False
        if self.unrounded is None:
            return tensor.ndim > 1 and not any(map(_OFTEN_IN_FLOAT32.search, names))
        return self.unrounded.isdisjoint(map(kind_of, names))


def fleet_rounding(seen: Snapshot) -> Rounding:
    """To the half precision that the fleet runs in, if it does."""
    traits = [seen.control.traits, *(worker.traits for worker in seen.status.workers)]
    dtype = _SERVED.get(seen.control.traits.get("--dtype", ""))
    if seen.control.traits and (dtype is None or dtype.itemsize > 2):
        return Rounding(None)
    reports = [one[UNROUNDED_TRAIT] for one in traits if UNROUNDED_TRAIT in one]
    return Rounding(dtype, frozenset(" ".join(reports).split()) if reports else None)


def chosen_rounding(model: Any, asked: Any, seen: Snapshot) -> Rounding:
    """To the dtype that was asked for, or else to the fleet's."""
    is_quantised = getattr(model, "hf_quantizer", None) is not None
    if asked is None:
        return Rounding(None) if is_quantised else fleet_rounding(seen)
    if (dtype := _SERVED.get(dtype_name(asked))) is None:
        raise ValueError(f"dtype must be 'bfloat16', 'float16' or 'float32', not {asked!r}")
    if is_quantised:
        raise ValueError("rounding would spoil this quantised model's scales; leave out `dtype`")
    return fleet_rounding(seen)._replace(dtype=dtype)


def kept_in_float32(model: Any, dtype: Any) -> Callable[[str], bool]:
    """For a tensor's name, whether transformers would keep it in float32 in a model of `dtype`."""
    parts = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    parts += (getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    return lambda name: any(re.search(part.replace("*", ".*"), name) for part in parts)
