"""Turns an update's tensors into those of the checkpoint that the engine started from.

vLLM is known to load that checkpoint, whatever its author's names and shapes. An update may be named as a trainer holds
it, or as another release of transformers saves it. So it is translated with transformers' own mapping, and then ticked
off against the starting checkpoint. A dry run on empty tensors refuses a bad update before the engine is touched.
"""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from rollq_schemas.text import describe, listing
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import read_json, read_tensors, stamp_of, weight_files
from rollq_worker.engines.vllm.names import LoadTarget, Names

log = logging.getLogger("rollq")

Item = tuple[str, Any]

_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")
# `send_weights` sends a stack of matrices one by one, each under a name such as `experts.down_proj[3/8]`.
_MATRIX = re.compile(r"(.+)\[(\d+)/(\d+)\]")
_QUANTISED_START = (
    ". The workers started from a quantised checkpoint; to take unquantised updates, start them from an unquantised "
    "one with vLLM's --quantization"
)


def read_files(folder: Path, names: set[str] | None = None) -> Iterator[Item]:
    for file in weight_files(folder):
        with safe_open(str(file), framework="pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (it is no dict)
                if names is None or name in names:
                    yield name, shard.get_tensor(name)


def _is_float(tensor: Any) -> bool:
    return str(tensor.dtype).removeprefix("torch.") in _FLOATS


def _empty(dtype: str, shape: tuple[int, ...]) -> Any:
    return torch.empty(shape, dtype=torch.float32 if dtype in _FLOATS else torch.uint8, device="meta")


class TensorGroup(NamedTuple):
    """Tensors of the starting checkpoint, and the ones in memory that transformers makes of them."""

    targets: dict[str, LoadTarget]
    keys: list[str]
    is_converted: bool


class Layout:
    """The starting checkpoint."""

    def __init__(self, folder: Path, text_config: Any, *, tied: bool) -> None:
        self.folder = folder
        self.tensors = dict(read_tensors(folder))
        self.stamp = stamp_of(folder)
        self.tied = tied
        self.names: Names | None = None
        self.groups: dict[str, TensorGroup] = {}
        """The groups are keyed by their name in memory."""
        self._layers = getattr(text_config, "num_hidden_layers", 0)
        self._draft_layers = getattr(text_config, "num_nextn_predict_layers", 0) or 0
        self.is_quantised = False
        try:
            self.is_quantised = "quantization_config" in read_json(folder / "config.json")
            self.names = Names(folder)
            self._group(self.names)
        except Exception as error:
            self.names, self.groups = None, {}
            log.warning("updates must name their tensors as the starting checkpoint does: %s", describe(error))
        self.keys = {name: key for key, group in self.groups.items() for name in group.targets}
        """A name in memory for each stored tensor that has one."""
        self.head = self.stored_name(self.names.head) if self.names else None
        self.embedding = self.stored_name(self.names.embedding) if self.names else None
        self.embedding = self.embedding or next((n for n in self.tensors if n.endswith("embed_tokens.weight")), None)

    def _group(self, names: Names) -> None:
        by_key: dict[str, dict[str, LoadTarget]] = defaultdict(dict)
        for name in self.tensors:
            if target := names.target(name):
                by_key[target.key][name] = target
        for key, targets in by_key.items():
            if not any(target.pattern for target in targets.values()):
                self.groups[key] = TensorGroup(targets, [key], False)
                continue
            stored = {name: _empty(*self.tensors[name][:2]) for name in targets}
            # A quantised checkpoint's tensors may match a pattern and yet not convert.
            with contextlib.suppress(RuntimeError, ValueError):
                converted = names.to_memory(targets, stored)
                is_same = [id(tensor) for tensor in converted.values()] == [id(tensor) for tensor in stored.values()]
                self.groups |= dict.fromkeys(converted, TensorGroup(targets, list(converted), not is_same))

    def stored_name(self, name: str) -> str | None:
        """What the starting checkpoint calls this tensor, if it holds it as it is."""
        key = self.names and (self.names.in_memory(name) or (self.names.target(name) or [None])[0])
        group = self.groups.get(key or "")
        if group is not None and not group.is_converted:
            return next(iter(group.targets))
        return name if name in self.tensors else None

    def tower(self, stored_name: str) -> str | None:
        return self.names.tower(self.keys[stored_name]) if self.names and stored_name in self.keys else None

    def check(self, tensors: Iterable[tuple[str, str, tuple[int, ...]]], *, in_memory: bool) -> None:
        """Raise `Refused` unless tensors of these names, dtypes and shapes make a whole update."""
        empty = ((name, _empty(dtype, shape)) for name, dtype, shape in tensors)
        for _ in Translation(self, in_memory=in_memory, dry_run=True).of(empty):
            pass

    def check_folder(self, folder: Path) -> None:
        if not (tensors := read_tensors(folder)):
            raise Refused(f"{folder} has no safetensors files; save the model with save_pretrained")
        self.check(((name, tensor.dtype, tensor.shape) for name, tensor in tensors), in_memory=False)

    def is_tied_head(self, name: str) -> bool:
        is_head = name == self.head or name.endswith("lm_head.weight") or (self.names and name == self.names.head)
        return self.tied and bool(is_head)

    def is_unused(self, name: str) -> bool:
        """Rotary tables and draft layers, which trainers may or may not save."""
        layer = _LAYER.match(name)
        return (
            name.endswith("rotary_emb.inv_freq")
            or name.startswith(("mtp.", "model.mtp."))
            or (layer is not None and 0 <= int(layer[1]) - self._layers < self._draft_layers)
        )

    def untrained(self, seen: set[str]) -> set[str]:
        """What an update with these tensors may leave out: whole towers, and what transformers does not load."""
        if self.names is None:
            return set()
        trained = {None, *map(self.tower, seen)}
        towers = {name for name in self.tensors if self.tower(name) not in trained}
        is_understood = not self.is_quantised and self.names.parameters <= self.groups.keys()
        return towers | (self.tensors.keys() - self.keys.keys() if is_understood else set())


def starting_layout(folder: Path, model_config: Any) -> Layout:
    text_config = model_config.hf_text_config
    layout = Layout(folder, text_config, tied=False)
    # vLLM clears `tie_word_embeddings` for a tied checkpoint that stores its head as well, so both are asked.
    tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    # A multimodal model's text config may say that it is tied when the whole is not.
    has_head = layout.head is not None or any(name.endswith("lm_head.weight") for name in layout.tensors)
    tied = tied or (getattr(text_config, "tie_word_embeddings", False) and not has_head)
    layout.tied = bool(tied or model_config.word_embeddings_untied_by_checkpoint)
    return layout


class Translation:
    """One update on its way. With `in_memory`, a name that could be of either kind is taken for a model's own."""

    def __init__(self, layout: Layout, *, in_memory: bool, dry_run: bool = False) -> None:
        self.head: Any = None
        self.embedding: Any = None
        """These two are set only for a tied model, whose head is the embedding unless the update has its own."""
        self._layout = layout
        self._in_memory = in_memory
        self._dry_run = dry_run
        self._seen: set[str] = set()
        self._stored: dict[str, dict[str, tuple[LoadTarget, Any]]] = defaultdict(dict)
        self._stored_sizes: dict[str, int] = defaultdict(int)
        self._converted: dict[str, Any] = {}
        self._proven: set[str | None] = set()
        self._stacks: dict[str, list[Any]] = defaultdict(list)
        self._orders: dict[str, list[str]] = {}

    def of(self, tensors: Iterable[Item]) -> Iterator[Item]:
        layout = self._layout
        try:
            for name, tensor in tensors:
                part = _MATRIX.fullmatch(name)
                for item in self._from_stack(part, tensor) if part else self._translate(name, tensor):
                    yield from self._tick_off(*item)
            for parts in self._stored.values():
                raise Refused(f"the tensors that go with {listing(parts, 2)} are missing, or have other shapes")
            absent = [name for name in layout.tensors if name not in self._seen and not layout.is_unused(name)]
            absent = [name for name in absent if not layout.is_tied_head(name)]
            untrained = layout.untrained(self._seen).intersection(absent) if absent else set()
            if missing := [name for name in absent if name not in untrained]:
                raise Refused(f"the weights lack the tensor {listing(missing, 5)}; an update must hold all of them")
        except Refused as error:
            raise Refused(f"{error}{_QUANTISED_START if layout.is_quantised else ''}") from None
        if untrained and (not layout.folder.is_dir() or stamp_of(layout.folder) != layout.stamp):
            raise Refused(
                f"the weights lack {listing(sorted(untrained), 2)}, and {layout.folder} is no longer as it was"
            )
        if untrained and not self._dry_run:
            yield from read_files(layout.folder, untrained)

    def _translate(self, name: str, tensor: Any) -> Iterator[Item]:
        layout, names = self._layout, self._layout.names
        key = names.in_memory(name) if names else None
        fits_memory = names is not None and key is not None and names.state[key].shape == tensor.shape
        fits_disk = name in layout.tensors and layout.tensors[name].shape == tuple(tensor.shape)
        if names is None or layout.is_tied_head(name) or (fits_disk and not (fits_memory and self._in_memory)):
            yield name, tensor
        elif key and fits_memory:
            yield from self._from_memory(names, key, tensor)
        elif (target := names.target(name)) is None or target.key not in layout.groups:
            yield name, tensor
        elif target.pattern is None:
            yield from self._from_memory(names, target.key, tensor)
        elif name in layout.tensors:
            yield name, tensor
        else:
            yield from self._from_another_layout(names, name, target, tensor)

    def _from_stack(self, part: re.Match[str], matrix: Any) -> Iterator[Item]:
        """An expert that is stored by itself goes on at once. Any other stack is put together in host memory."""
        names, name, place, count = self._layout.names, part[1], int(part[2]), int(part[3])
        group = self._layout.groups.get(key := (names and names.in_memory(name)) or "")
        if names and group and key not in self._orders:
            is_apart = group.keys == [key] and all("*" in str(target.pattern) for target in group.targets.values())
            fits = names.state[key].shape == (count, *matrix.shape)
            self._orders[key] = names.ordered(group.targets) if is_apart and fits else []
        if names and group and (own := self._orders[key][place::count]):
            group = group._replace(targets={one: group.targets[one] for one in own})
            stored = names.to_disk(group.targets, [matrix[None]])
            self._prove(names, group, stored, [matrix[None]])
            yield from stored.items()
            return
        self._stacks[name].append(matrix.cpu())
        if len(self._stacks[name]) == count:
            yield from self._translate(name, torch.stack(self._stacks.pop(name)))

    def _from_another_layout(self, names: Names, name: str, target: LoadTarget, tensor: Any) -> Iterator[Item]:
        parts = self._stored[target.key]
        if name in parts:
            raise Refused(f"{name} comes twice; remove the files of the older checkpoint")
        parts[name] = target, tensor
        self._stored_sizes[target.key] += tensor.numel()
        if names.is_whole({name: target}, self._stored_sizes[target.key]):
            del self._stored[target.key]
            try:
                converted = names.to_memory(
                    {n: p for n, (p, _) in parts.items()}, {n: t for n, (_, t) in parts.items()}
                )
            except (RuntimeError, ValueError) as error:
                raise Refused(
                    f"{name} has shape {list(tensor.shape)}, which does not fit ({describe(error)})"
                ) from None
            for key, whole in converted.items():
                yield from self._from_memory(names, key, whole)

    def _from_memory(self, names: Names, key: str, tensor: Any) -> Iterator[Item]:
        if (group := self._layout.groups.get(key)) is None:
            # Authors leave out buffers that a model can compute, and the second name of a shared tensor.
            if key in names.parameters:
                yield key, tensor
            return
        if not group.is_converted:
            yield next(iter(group.targets)), tensor
            return
        if tensor.shape != (shape := names.state[key].shape):
            raise Refused(f"{key} has shape {list(tensor.shape)}, but the model's is {list(shape)}")
        self._converted[key] = tensor
        if all(key in self._converted for key in group.keys):
            tensors = [self._converted.pop(key) for key in group.keys]
            stored = names.to_disk(group.targets, tensors)
            self._prove(names, group, stored, tensors)
            yield from stored.items()

    def _prove(self, names: Names, group: TensorGroup, stored: dict[str, Any], tensors: list[Any]) -> None:
        """Parts of one shape could be swapped unnoticed, so the first result of each converter is converted back."""
        pattern = next(iter(group.targets.values())).pattern
        if self._dry_run or pattern in self._proven:
            return
        self._proven.add(pattern)
        again = names.to_memory(group.targets, stored).values()
        if not all(torch.equal(one, other) or one.isnan().any() for one, other in zip(tensors, again, strict=True)):
            raise Refused(f"transformers cannot convert {group.keys[0]} back; name it as the starting checkpoint does")

    def _tick_off(self, name: str, tensor: Any) -> Iterator[Item]:
        layout = self._layout
        is_head = layout.is_tied_head(name)
        expected = layout.tensors.get(layout.embedding or name if is_head else name)
        if expected is None:
            if is_head or layout.is_unused(name):
                return
            remedy = "pass a peft model itself, which is merged" if "lora_" in name else "it must be the same model"
            raise Refused(f"the model has no tensor {name}; {remedy}")
        if tuple(tensor.shape) != expected.shape:
            raise Refused(f"{name} has shape {list(tensor.shape)}, but the model's is {list(expected.shape)}")
        if _is_float(tensor) != (expected.dtype in _FLOATS):
            raise Refused(f"{name} is {expected.dtype} in the model, and not in the update; quantise both alike")
        if name in self._seen:
            raise Refused(f"{name} comes twice; remove the files of the older checkpoint")
        self._seen.add(name)
        if layout.tied and name == layout.embedding:
            self.embedding = tensor
        if is_head or (self.embedding is tensor and self.head is None):
            self.head = tensor
        if not is_head:
            yield name, tensor
