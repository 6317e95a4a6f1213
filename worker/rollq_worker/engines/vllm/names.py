"""How transformers names a model's tensors on disk and in memory, and how it converts them from one to the other."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollq_worker.engines.shards import read_json


class LoadTarget(NamedTuple):
    """Where transformers loads a stored tensor."""

    key: str
    """Its name in memory. Tensors that are converted together share one name."""
    pattern: str | None
    """The converter's pattern that the tensor matches, or None if it is only renamed."""


def _empty_model(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    names = [*(config.get("architectures") or ()), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type"), "")]
    known = [model_class for name in names if (model_class := getattr(transformers, name, None))]
    if not known:
        raise LookupError(f"transformers {transformers.__version__} has no class for {names[0]}")
    with torch.device("meta"):
        return known[0]._from_config(known[0].config_class.from_pretrained(folder))


class Names:
    """transformers' mapping between tensors on disk and in memory. It raises if transformers cannot build the model."""

    def __init__(self, folder: Path) -> None:
        model = self._model = _empty_model(folder)
        self.state: dict[str, Any] = model.state_dict()
        self.aliases: set[str] = set(model.all_tied_weights_keys)
        self.parameters: set[str] = {name for name, _ in model.named_parameters()} - self.aliases
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}
        paths = {module: path for path, module in model.named_modules()}
        self.embedding = f"{paths.get(model.get_input_embeddings())}.weight"
        self.head = f"{paths.get(model.get_output_embeddings(), 'lm_head')}.weight"
        has_towers = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
        self._decoder = paths.get(model.get_decoder()) if has_towers else None

    def in_memory(self, name: str) -> str | None:
        """The whole model's name for a tensor that is named as in that model, or as in its text model alone."""
        return next((key for key in self._candidates(name) if key in self.state), None)

    def _candidates(self, name: str) -> tuple[str, ...]:
        if self._decoder is None:
            return (name,)
        return name, f"{self._decoder}.{name.removeprefix('model.')}", f"{self._decoder}.{name}"

    def target(self, name: str) -> LoadTarget | None:
        """Returns None for a tensor that transformers would not load."""
        prefix = self._model.base_model_prefix
        for candidate in self._candidates(name):
            key, pattern = rename_source_key(candidate, self._renamings, self._converters, prefix, self.state)
            if key in self.state:
                return LoadTarget(key, pattern)
        return LoadTarget(name, None) if name in self.state else None

    def tower(self, key: str) -> str | None:
        """The part outside the language model, such as an image encoder, that a name in memory belongs to."""
        if not self._decoder or key == self.head or key.startswith(f"{self._decoder}."):
            return None
        return key.removeprefix(f"{self._model.base_model_prefix}.").partition(".")[0]

    def ordered(self, targets: Mapping[str, LoadTarget]) -> list[str]:
        """The stored names of one conversion, in the order in which `to_disk` gives their tensors."""

        def order(name: str) -> Any:
            pattern = targets[name].pattern
            return self._by_pattern[pattern].source_patterns.index(pattern) if pattern else 0, dot_natural_key(name)

        return sorted(targets, key=order)

    def to_memory(self, targets: Mapping[str, LoadTarget], tensors: Mapping[str, Any]) -> dict[str, Any]:
        key, pattern = next(iter(targets.values()))
        converter = copy.deepcopy(self._by_pattern[pattern])
        for name in self.ordered(targets):
            converter.add_tensor(key, name, targets[name].pattern, tensors[name])
        converted = converter.convert(key, model=self._model, config=self._model.config)
        return {name: _single(tensor) for name, tensor in converted.items()}

    def to_disk(self, targets: Mapping[str, LoadTarget], tensors: list[Any]) -> dict[str, Any]:
        """Undoes `to_memory`, whose results `tensors` stand for."""
        reverse = self._by_pattern[next(iter(targets.values())).pattern].reverse_transform()
        patterns = reverse.source_patterns * (len(tensors) if len(reverse.source_patterns) == 1 else 1)
        for pattern, tensor in zip(patterns, tensors, strict=True):
            reverse.add_tensor("", pattern, pattern, tensor)
        for operation in reverse.operations:
            # With this check on, a step skips tensors that have the shape in memory, and here they all have it.
            operation.check_dims = False
        converted = reverse.convert("", model=self._model, config=self._model.config)
        return dict(zip(self.ordered(targets), map(_single, converted.values()), strict=True))

    def is_whole(self, targets: Mapping[str, LoadTarget], size: int) -> bool:
        """Whether these tensors, of `size` values together, are all that their conversion needs."""
        key, pattern = next(iter(targets.values()))
        splits = len(self._by_pattern[pattern].source_patterns) == 1 and "*" not in str(pattern)
        return splits or size >= int(self.state[key].numel())


def _single(tensor: Any) -> Any:
    return tensor[0] if isinstance(tensor, list) else tensor
