"""Where a checkpoint's tensors lie in a transformers model's memory. Imports torch.

From release 5, transformers holds some tensors under other names, or fused, and undoes that as it saves. For a MoE that
makes thousands of copies. So the conversion runs once, on tensors without values, and shows which stored tensors are
plain stretches of the model's own. Only the others have to be converted at every step.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode


class Stored(NamedTuple):
    """A tensor of the checkpoint, whose values are those from `start` to `end` of a tensor in memory."""

    name: str
    shape: tuple[int, ...]
    start: int
    end: int


class Run(NamedTuple):
    """Stored tensors that lie end to end in one tensor, and the dtype that they are served in."""

    stored: tuple[Stored, ...]
    dtype: Any

    @classmethod
    def of(cls, name: str, tensor: Any, dtype: Any) -> "Run":
        return cls((Stored(name, tuple(tensor.shape), 0, tensor.numel()),), dtype)


class Part(NamedTuple):
    """The values that this rank has of a run, which may be none. They begin at `start` of the run's tensor."""

    run: Run
    start: int
    values: Any
    is_lent: bool = False
    """Whether their memory must be given back before the next part is taken."""


class _WithoutCopies(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


def converted(model: Any, state: Mapping[str, Any]) -> Iterable[tuple[str, str, Any]]:
    """The tensors as `save_pretrained` stores them, each after its name in the model, if it has one, and its own."""
    loading, stored = sys.modules.get("transformers.core_model_loading"), state
    is_as_stored = getattr(model, "_weight_conversions", None) == []
    if state and loading and not is_as_stored and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        with torch.no_grad():
            stored = loading.revert_weight_conversion(model, dict(state))
    names = {id(tensor): name for name, tensor in state.items()}
    return [(name if name in state else names.get(id(t), name), name, t) for name, t in stored.items()]


def find_runs(model: Any, state: Mapping[str, Any], served: Callable[[str, str, Any], Any]) -> dict[str, list[Run]]:
    """By name, the runs of the tensors that consist of runs alone. `served` gives each converted tensor's dtype."""
    blanks = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items()}
    try:
        with _WithoutCopies():
            results = converted(model, blanks)
    except (RuntimeError, NotImplementedError):
        return {}  # The conversion needs the values, or its copies.
    views = defaultdict(list)
    for result in results:
        views[id(result[2] if result[2]._base is None else result[2]._base)].append(result)
    runs = {}
    for name, blank in blanks.items():
        found = sorted(views[id(blank)], key=lambda result: result[2].storage_offset())
        stored = [Stored(n, tuple(t.shape), at := t.storage_offset(), at + t.numel()) for _, n, t in found]
        is_covered = [0, *(one.end for one in stored)] == [*(one.start for one in stored), blank.numel()]
        if found and is_covered and all(t.is_contiguous() and t.dtype == blank.dtype for *_, t in found):
            groups = itertools.groupby(zip(stored, found, strict=True), lambda pair: served(*pair[1]))
            runs[name] = [Run(tuple(one for one, _ in group), dtype) for dtype, group in groups]
    return runs
