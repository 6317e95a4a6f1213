"""A trainer's model as a checkpoint or an adapter: saved whole, or rounded and a tensor at a time. Imports torch.

Rounding on the trainer must give the engine the bits that it would make of the unrounded values. Each engine therefore
reports the tensors that it does anything else with than round them.
"""

import copy
import inspect
import itertools
import math
import re
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from rollq.weights.layout import Part, Run, converted, find_runs
from rollq.weights.models import plain_state, unwrap, without_peft
from rollq.weights.saving import SHARD_BYTES
from rollq.weights.tensors import TensorSource, is_first_rank, tuned_layers
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.text import listing
from rollq_schemas.weights import BASE_PREFIX, kind_of
from rollq_schemas.weights.tensors import dtype_name

_SERVED = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OFTEN_IN_FLOAT32 = re.compile(r"\b(gate|router|A_log)\b|scale")
_LAYER = re.compile(r".*?\.\d+\.")

# For each model, the runs of its layers. Finding them takes longer than a comparison.
_layouts: "weakref.WeakKeyDictionary[Any, dict[object, dict[str, list[Run]]]]" = weakref.WeakKeyDictionary()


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
    fleet = seen.control.engine_config
    if fleet and fleet.dtype not in ("bfloat16", "float16"):
        return Rounding(None)
    configs = filter(None, [fleet, *(worker.engine_config for worker in seen.status.workers)])
    reports = [config.unrounded for config in configs if config.unrounded is not None]
    return Rounding(fleet and _SERVED[str(fleet.dtype)], frozenset().union(*reports) if reports else None)


def choose_rounding(asked: Any, seen: Snapshot, *, is_quantised: bool) -> Rounding:
    """To the dtype that was asked for, or else to the fleet's."""
    if asked is None:
        return Rounding(None) if is_quantised else fleet_rounding(seen)
    if (dtype := _SERVED.get(dtype_name(asked))) is None:
        raise ValueError(f"dtype must be 'bfloat16', 'float16' or 'float32', not {asked!r}")
    if is_quantised:
        raise ValueError("rounding would spoil this quantised model's scales; leave out `dtype`")
    return fleet_rounding(seen)._replace(dtype=dtype)


def config_files(model: Any, dtype: Any) -> dict[str, bytes]:
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    config.dtype = dtype or getattr(model, "dtype", None)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    return {name: content.to_json_string().encode() for name, content in configs.items() if content is not None}


def beyond_one_adapter(model: Any) -> str | None:
    """What a peft model has beside its base model and one adapter, or None."""
    without_peft(model, {})  # This refuses the kinds that merging would not help.
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        return f"it has {len(active)} active adapters"
    for name, config in model.peft_config.items():
        start = getattr(config, "init_lora_weights", True)
        if name not in active and isinstance(start, str) and start != "gaussian":
            return f"its adapter {name!r} may have changed the base weights as it began"
    for path, layer in tuned_layers(model).items():
        if (
            layer.disable_adapters
            or set(getattr(layer, "merged_adapters", ())) - set(active)
            or _is_rescaled(layer, active[0])
        ):
            return f"{path} was disabled, rescaled or merged with another adapter"
    trained = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    if others := [name for name in trained if not model.peft_config.keys() & name.split(".")]:
        return f"it also trains {listing(others, 2)}"
    return None


def _is_rescaled(layer: Any, adapter: str) -> bool:
    if adapter not in getattr(layer, "use_rslora", ()):
        return False
    rank = layer.r[adapter] ** 0.5 if layer.use_rslora[adapter] else layer.r[adapter]
    return not math.isclose(layer.scaling[adapter], layer.lora_alpha[adapter] / rank)


class Export:
    def __init__(
        self, model: Any, *, as_adapter: bool, state: Mapping[str, Any] | None = None, without: Collection[str] = ()
    ) -> None:
        """`state` is the state dict, where a framework has gathered that already. `without` names configs to omit."""
        self._without = {prefix + name for name in without for prefix in ("", BASE_PREFIX)}
        self._model = unwrap(model)
        is_peft = hasattr(self._model, "peft_config")
        self._as_adapter = as_adapter and is_peft
        if self._as_adapter and (what := beyond_one_adapter(self._model)):
            raise ValueError(
                f"an adapter alone would not give this model: {what}; leave out `adapter` to publish it merged"
            )
        given = model.state_dict() if state is None else state
        self._state = plain_state(given)
        self._is_own_state = state is None and list(given) == list(self._state)
        if self._as_adapter:
            names = self._model.peft_config.keys()
            self.tensors = TensorSource({name: t for name, t in self._state.items() if names & name.split(".")})
        else:
            self.tensors = TensorSource(model, given)
            self._model = self.tensors.model
        self.tensors.sharded = any(isinstance(tensor, DTensor) for tensor in given.values())
        self._is_merged = not self._as_adapter and bool(is_peft or tuned_layers(model))
        self.is_own = not self.tensors.sharded and (is_first_rank() or not isinstance(model, DistributedDataParallel))
        """Whether this rank publishes it alone. Any rank may do so with a model that only its own process has."""
        self.is_quantised = getattr(self._model, "hf_quantizer", None) is not None
        self.saves_itself = self._as_adapter or self.is_quantised or not self.tensors.sharded
        """False if `save_pretrained` would need the whole model on one rank, and `parts` can stand in for it."""

    def parts(self, rounding: Rounding) -> Iterator[Part]:
        """This rank's share of the tensors that `save_pretrained` would write."""
        model, source = self._model, self.tensors
        tied = set(getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ())
        left_out = tied & {name for pair in source.aliases.items() if not tied.issuperset(pair) for name in pair}
        tensors = ((name, tensor) for name, tensor in source.gathered(keep_shards=True) if name not in left_out)
        # transformers keeps the tensors with these patterns in float32, in a model of that dtype.
        kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        kept += (getattr(model, "_keep_in_fp32_modules", None) or ()) if rounding.dtype == torch.float16 else ()

        def served(name: str, stored_name: str, tensor: Any) -> Any:
            is_kept = any(re.search(part.replace("*", ".*"), name) for part in kept)
            return rounding.dtype if rounding.applies_to(tensor, name, stored_name) and not is_kept else tensor.dtype

        layouts = _layouts.setdefault(model, {})
        # What is converted together lies in one layer, so no more than a layer is ever gathered or copied.
        for _, items in itertools.groupby(tensors, lambda item: (_LAYER.match(item[0]) or [""])[0]):
            layer = dict(items)
            if (key := (rounding, *((name, t.shape, t.dtype) for name, t in layer.items()))) not in layouts:
                layouts[key] = find_runs(model, layer, served)
            for name, runs in layouts[key].items():
                yield from source.parts(layer.pop(name), runs)
            for name, stored_name, tensor in converted(model, {name: source.whole(t) for name, t in layer.items()}):
                run = Run.of(stored_name, tensor, served(name, stored_name, tensor))
                yield from source.parts(tensor, [run], is_lent=True)

    def config_files(self, dtype: Any) -> dict[str, bytes]:
        return {name: text for name, text in config_files(self._model, dtype).items() if name not in self._without}

    def save_pretrained(self, folder: Path) -> None:
        # Given no state, transformers also saves what accelerate has offloaded.
        model, options = self._model, {} if self._is_own_state else {"state_dict": self._state}
        if self.tensors.sharded or self._is_merged:
            gathered = {name: tensor.cpu() for name, tensor in self.tensors.gathered()}
            options = {"state_dict": self._state | gathered if self._as_adapter else gathered}
        if self._as_adapter:
            _save_adapter(model, folder, options)
        elif vars(model).get("_hf_peft_config_loaded"):
            # transformers would save only the adapter that was added to this model.
            model._hf_peft_config_loaded = False
            try:
                model.save_pretrained(folder, max_shard_size=SHARD_BYTES, **options)
            finally:
                model._hf_peft_config_loaded = True
        else:
            takes_size = "max_shard_size" in inspect.signature(model.save_pretrained).parameters
            model.save_pretrained(folder, **options, **{"max_shard_size": SHARD_BYTES} if takes_size else {})
        for name in self._without:
            (folder / name).unlink(missing_ok=True)


def _save_adapter(model: Any, folder: Path, options: Mapping[str, Any]) -> None:
    """The base model's configs go beside it, so that workers can tell what it was trained on."""
    if callable(model.active_adapters):
        model.save_pretrained(folder, **options)
    else:
        (name,) = model.active_adapters
        model.save_pretrained(folder, selected_adapters=[name], **options)
        # peft puts an adapter of any name but `default` into a subfolder.
        for file in (folder / name).iterdir() if name != "default" else ():
            file.rename(folder / file.name)
    for name, text in config_files(without_peft(model, {})[0], None).items():
        (folder / f"{BASE_PREFIX}{name}").write_bytes(text)
