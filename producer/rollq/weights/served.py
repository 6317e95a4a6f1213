"""The one copy of a model in host memory, with the names and the dtype that its checkpoint has. Imports torch."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from rollq.weights.saving import Content
from rollq_schemas.weights.delta import PIECE_VALUES, Bits, DeltaWriter
from rollq_schemas.weights.files import BLOCK_BYTES, INDEX, Entry, header, new_hash
from rollq_schemas.weights.transfer import dtype_name

_SHARD_BYTES = 1024**3
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAFETENSORS_NAMES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint16": "U16",
    "uint32": "U32",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


@dataclass
class _Held:
    entry: Entry
    bits: Bits
    hash: str = ""


class ServedCopy:
    def __init__(self) -> None:
        self._tensors: dict[str, _Held] = {}

    @property
    def size(self) -> int:
        return sum(held.entry.size for held in self._tensors.values())

    @property
    def hashes(self) -> dict[str, str]:
        return {name: held.hash for name, held in self._tensors.items()}

    def update(self, tensors: Iterable[tuple[str, Any, Any]], delta: DeltaWriter | None) -> bool:
        """Take on each (name, tensor, dtype to serve it in). Returns whether `delta` has all that has changed."""
        gone = set(self._tensors)
        for name, tensor, dtype in tensors:
            gone.discard(name)
            entry = _entry(name, tensor, dtype)
            if name not in self._tensors or self._tensors[name].entry != entry:
                self._tensors[name], delta = _Held(entry, np.empty(tensor.numel(), f"<u{dtype.itemsize}")), None
            _take_on(self._tensors[name], name, tensor.reshape(-1), dtype, delta)
        for name in gone:
            del self._tensors[name]
        return delta is not None and not gone

    def files(self, configs: Mapping[str, bytes]) -> dict[str, Content]:
        """The whole checkpoint. Its blocks are views of this copy, which must not change until they are written."""
        shards: list[list[str]] = [[]]
        size = 0
        for name, held in self._tensors.items():
            if shards[-1] and size + held.entry.size > _SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += held.entry.size
        named = {f"model-{number:05}-of-{len(shards):05}.safetensors": s for number, s in enumerate(shards, 1)}
        texts = dict(configs)
        if len(shards) == 1:
            named = {"model.safetensors": shards[0]}
        else:
            places = {name: file for file, names in named.items() for name in names}
            texts[INDEX] = json.dumps({"metadata": {"total_size": self.size}, "weight_map": places}).encode()
        files: dict[str, Content] = {file: partial(self._shard, names) for file, names in named.items()}
        return files | {file: partial(list, [text]) for file, text in texts.items()}

    def _shard(self, names: list[str]) -> Iterator[bytes | memoryview]:
        # The widest come first, so that every tensor is aligned.
        names = sorted(names, key=lambda name: -self._tensors[name].bits.itemsize)
        yield header({name: self._tensors[name].entry for name in names}, {"format": "pt"})
        for name in names:
            data = self._tensors[name].bits.view(np.uint8)
            yield from (data[at : at + BLOCK_BYTES].data for at in range(0, len(data), BLOCK_BYTES))


def _entry(name: str, tensor: Any, dtype: Any) -> Entry:
    if tensor.is_meta:
        raise ValueError(f"{name} is offloaded, and not in memory; publish this model without `delta` and `dtype`")
    if (kind := _SAFETENSORS_NAMES.get(dtype_name(dtype))) is None:
        raise ValueError(f"{name} is a tensor of {dtype}; publish this model without `delta` and `dtype`")
    return Entry(kind, tuple(tensor.shape), tensor.numel() * dtype.itemsize)


def _take_on(held: _Held, name: str, values: Any, dtype: Any, delta: DeltaWriter | None) -> None:
    digest = new_hash()
    for piece, start in enumerate(range(0, len(values), PIECE_VALUES)):
        # It is rounded where it lies, so only the served bytes leave a GPU.
        rounded = values[start : start + PIECE_VALUES].to(dtype).contiguous().cpu()
        new = rounded.view(_INTEGERS[dtype.itemsize]).numpy().view(held.bits.dtype)
        old = held.bits[start : start + PIECE_VALUES]
        if delta is None:
            old[:] = new
        else:
            delta.update(name, piece, old, new)
        # The hash is of the model's own values, so it would also catch a fault in the delta or in this copy.
        digest.update(new.data)
    held.hash = digest.hexdigest()
