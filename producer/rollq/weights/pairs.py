"""Tensors without a model, as a checkpoint or an adapter. It stands where an `Export` does. Imports torch."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rollq.weights.export import Rounding
from rollq.weights.layout import Part, Run
from rollq.weights.tensors import TensorSource
from rollq_schemas.weights.tensors import dtype_name


class Pairs:
    def __init__(self, tensors: Any, config: Any, *, as_adapter: bool) -> None:
        """`tensors` are (name, tensor) pairs or a state dict. `config` is transformers', or for an adapter peft's."""
        if isinstance(tensors, str | bytes) or not isinstance(tensors, Iterable):
            raise TypeError(
                "publish_model takes a transformers or peft model first, or (name, tensor) pairs, not a "
                f"{type(tensors).__name__}; for a checkpoint that is already saved, use update_weights"
            )
        if hasattr(config, "to_json_string"):
            config = json.loads(config.to_json_string())
        elif hasattr(config, "to_dict"):
            config = config.to_dict()
        key = "peft_type" if as_adapter else "model_type"
        if not isinstance(config, Mapping) or key not in config:
            kind = "the adapter's peft config" if as_adapter else "the model's transformers config"
            raise TypeError(f"tensors need {kind} as `config`, or its whole dict, which has {key!r}")
        self.tensors, self._config, self._as_adapter = TensorSource(tensors), dict(config), as_adapter
        self.tensors.may_be_joint = True
        self.saves_itself, self.is_own = as_adapter, False
        self.is_quantised = bool(config.get("quantization_config"))

    def parts(self, rounding: Rounding) -> Iterator[Part]:
        for name, tensor in self._checked():
            dtype = rounding.dtype if rounding.applies_to(tensor, name) else tensor.dtype
            yield from self.tensors.parts(tensor, [Run.of(name, tensor, dtype)])

    def _checked(self) -> Iterator[tuple[str, Any]]:
        seen = set()
        for name, tensor in self.tensors.gathered(keep_shards=self.tensors.is_spread):
            if name in seen:
                raise ValueError(f"{name} comes twice; give each tensor once, and whole")
            if tensor.is_meta:
                raise ValueError(f"{name} is offloaded, and not in memory; load each tensor before you give it")
            if self._as_adapter and re.search(r"\.lora_[AB]\.\w+\.weight$", name):
                raise ValueError(f"{name} is not named as in an adapter's file; use peft's get_peft_model_state_dict")
            seen.add(name)
            yield name, tensor
        if not seen:
            raise ValueError("there are no tensors; an iterator can be walked only once, so make a new one each time")

    def config_files(self, dtype: Any) -> dict[str, bytes]:
        config = self._config | ({} if dtype is None else {"dtype": dtype_name(dtype)})
        # peft keeps the names of its target modules in a set.
        text = json.dumps(config, indent=2, default=sorted)
        return {"adapter_config.json" if self._as_adapter else "config.json": text.encode()}

    def save_pretrained(self, folder: Path) -> None:
        from safetensors.torch import save_file

        # Each is copied, because an iterator may reuse its memory for the next tensor.
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in self._checked()
        }
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        for name, text in self.config_files(None).items():
            (folder / name).write_bytes(text)
