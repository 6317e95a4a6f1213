"""Which dtype a trainer's tensors leave in. Imports torch."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rollq_schemas.weights.transfer import dtype_name

_SERVED = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OFTEN_IN_FLOAT32 = re.compile(r"\b(gate|router|A_log)\b|scale")


def chosen_dtype(model: Any, asked: Any, traits: Mapping[str, str]) -> Any:
    """What was asked for, or else the fleet's half precision. None leaves every tensor as it is."""
    is_quantised = getattr(model, "hf_quantizer", None) is not None
    if asked is None:
        return None if is_quantised else half_precision_of(traits)
    if (dtype := _SERVED.get(dtype_name(asked))) is None:
        raise ValueError(f"dtype must be 'bfloat16', 'float16' or 'float32', not {asked!r}")
    if is_quantised:
        raise ValueError("rounding would spoil this quantised model's scales; leave out `dtype`")
    return dtype


def half_precision_of(traits: Mapping[str, str]) -> Any:
    dtype = _SERVED.get(traits.get("--dtype", ""))
    return dtype if dtype is not None and dtype.itemsize == 2 else None


def is_castable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.element_size() > 1)


def kept_in_float32(model: Any, dtype: Any) -> Callable[[str], bool]:
    """For a tensor's name, whether transformers would keep it in float32 in a model of `dtype`."""
    parts = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    parts += (getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    return lambda name: any(re.search(part.replace("*", ".*"), name) for part in parts)


def is_rounded_by_the_engine(name: str, tensor: Any) -> bool:
    """vLLM keeps some vectors, routers, decays and scales in float32. They are small, so all travel as they are."""
    is_small = tensor.ndim < 2 or _OFTEN_IN_FLOAT32.search(name)
    return is_castable(tensor) and tensor.element_size() > 2 and not is_small
