"""Writes a model's rounded weights as a chain: a whole checkpoint, and deltas that follow it. Imports torch.

The trainer keeps one copy of what it last published, and compares the model with it. A delta is written if the fleet
still serves this chain, and the configs and the set of tensors are the same. Otherwise a new chain begins. Each weight
version lists its whole chain, so a worker needs neither a listing of the store nor earlier control records.
"""

import asyncio
import json
import logging
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from rollq.weights.export import Export
from rollq.weights.pairs import Pairs
from rollq.weights.saving import CheckpointFolder, Content
from rollq_schemas.blobs import BLOCK_BYTES
from rollq_schemas.control import Chain, Link
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.runtime.tasks import to_its_end
from rollq_schemas.weights import DELTA_SUFFIX, INDEX, TensorEntry, header, new_hash
from rollq_schemas.weights.delta import PIECE_VALUES, Bits, DeltaWriter, differences, encode
from rollq_schemas.weights.tensors import dtype_name

log = logging.getLogger("rollq")

# A new worker downloads the whole chain, so a checkpoint follows after this many deltas, or once they are as large.
LONGEST_CHAIN = 32
# This many deltas stay from before a whole checkpoint, for workers that are a little behind.
_OVERLAP = 8
# A new checkpoint would restart a download of the last one, so meanwhile the chain may grow so many times as long.
_STRETCH = 8
# Shards of this size let a large checkpoint move over several connections.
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
    entry: TensorEntry
    bits: Bits
    hash: str = ""


class ServedCopy:
    """The model in host memory, with the names and the dtypes that its checkpoint has."""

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
            if tensor.is_meta or (kind := _SAFETENSORS_NAMES.get(dtype_name(dtype))) is None:
                what = "offloaded, and not in memory" if tensor.is_meta else f"a tensor of {dtype}"
                raise ValueError(f"{name} is {what}; publish this model without `delta` and `dtype`")
            entry = TensorEntry(kind, tuple(tensor.shape), tensor.numel() * dtype.itemsize)
            if name not in self._tensors or self._tensors[name].entry != entry:
                self._tensors[name], delta = _Held(entry, np.empty(tensor.numel(), f"<u{dtype.itemsize}")), None
            self._take_on(name, tensor.reshape(-1), dtype, delta)
        for name in gone:
            del self._tensors[name]
        return delta is not None and not gone

    def _take_on(self, name: str, values: Any, dtype: Any, delta: DeltaWriter | None) -> None:
        held, digest = self._tensors[name], new_hash()
        for start in range(0, len(values), PIECE_VALUES):
            # It is rounded where it lies, so only the served bytes leave a GPU.
            rounded = values[start : start + PIECE_VALUES].to(dtype).contiguous().cpu()
            new = rounded.view(_INTEGERS[dtype.itemsize]).numpy().view(held.bits.dtype)
            old = held.bits[start : start + PIECE_VALUES]
            if delta is None:
                old[:] = new
            elif len(positions := differences(old, new)):
                old[positions] = changed = new[positions]
                delta.add([(name, start, len(new))], new_hash(new.data).hexdigest(), encode(positions, changed))
            # The hash is of the model's own values, so it would also catch a fault in the delta or in this copy.
            digest.update(new.data)
        held.hash = digest.hexdigest()

    def files(self, configs: Mapping[str, bytes]) -> dict[str, Content]:
        """The whole checkpoint. Its blocks are views of this copy, which must not change until they are written."""
        shards: list[list[str]] = [[]]
        size = 0
        for name, held in self._tensors.items():
            if shards[-1] and size + held.entry.size > _SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += held.entry.size
        named, texts = {"model.safetensors": shards[0]}, dict(configs)
        if len(shards) > 1:
            named = {f"model-{number:05}-of-{len(shards):05}.safetensors": s for number, s in enumerate(shards, 1)}
            weight_map = {name: file for file, names in named.items() for name in names}
            texts[INDEX] = json.dumps({"metadata": {"total_size": self.size}, "weight_map": weight_map}).encode()
        files: dict[str, Content] = {file: partial(self._shard, names) for file, names in named.items()}
        return files | {file: partial(list, [text]) for file, text in texts.items()}

    def _shard(self, names: list[str]) -> Iterator[bytes | memoryview]:
        # The widest come first, so that every tensor is aligned.
        names = sorted(names, key=lambda name: -self._tensors[name].bits.itemsize)
        yield header({name: self._tensors[name].entry for name in names}, {"format": "pt"})
        for name in names:
            data = self._tensors[name].bits.view(np.uint8)
            yield from (data[at : at + BLOCK_BYTES].data for at in range(0, len(data), BLOCK_BYTES))


class ChainWriter:
    """One trainer's chain. Hold `turn` from `write` until `shorten`."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._copy, self._configs = ServedCopy(), dict[str, bytes]()
        self._chain: Chain | None = None
        """It leads to the weights in the copy."""
        self._recent: deque[str] = deque(maxlen=_STRETCH * LONGEST_CHAIN)
        """The ids of the weights from which a worker can go on with deltas alone."""
        self._delta_bytes = 0
        self._failing: set[str] = set()
        """The workers that could not fetch their weights at the last write."""
        self._is_too_long = False
        self._whole: asyncio.Task[Link] | None = None
        """A checkpoint that is being written beside the last delta. Only the next write waits for it."""

    async def write(
        self, export: Export | Pairs, dtype: Any, folder: CheckpointFolder, name: str, seen: Snapshot
    ) -> tuple[Chain, str]:
        """The chain that leads to the model's weights, and a stamp that depends only on those weights."""
        rounding = export.rounding(dtype, seen)
        chain = await self._served_chain(folder, seen)
        configs, self._configs, self._chain = self._configs, export.config_files(rounding.dtype), None
        with tempfile.TemporaryFile() as spool:
            delta = DeltaWriter(spool) if chain and configs == self._configs else None
            # After Ctrl-C, the next write must not find the copy still changing.
            is_complete = await to_its_end(self._copy.update, export.stored_tensors(rounding), delta)
            size, whole = spool.tell(), self._copy.size
            self._delta_bytes += size
            if chain and delta and is_complete and (self._delta_bytes <= whole or size <= whole / 2):
                link = await folder.write_file(name + DELTA_SUFFIX, delta.blocks)
                chain = replace(chain, deltas=[*chain.deltas, link])
            else:
                chain, self._delta_bytes = folder.chain_of(await self._write_whole(folder, name)), 0
                self._recent.clear()
        # A worker that cannot fetch may have met a lost or damaged delta, which a whole checkpoint gets it past.
        failing = {w.id for w in seen.status.workers if w.detail and w.state in ("fetching", "needs_weights")}
        if chain.deltas and failing - self._failing:
            chain = self._rebased(chain, await self._write_whole(folder, name))
        is_downloading = any(w.state == "fetching" and w.weights_id not in self._recent for w in seen.status.workers)
        stretch, length = _STRETCH if is_downloading else 1, len(chain.deltas) - chain.included
        self._is_too_long = length >= stretch * LONGEST_CHAIN or self._delta_bytes > stretch * whole
        self._chain, self._failing = chain, failing
        return chain, new_hash(repr(sorted(self._copy.hashes.items())).encode()).hexdigest()

    def shorten(self, folder: CheckpointFolder, name: str) -> None:
        """If the chain has grown too long, begin a whole checkpoint beside its last delta."""
        if self._is_too_long:
            self._whole = asyncio.create_task(self._write_whole(folder, name))

    async def close(self) -> None:
        if self._whole is not None:
            self._whole.cancel()
            await asyncio.gather(self._whole, return_exceptions=True)

    async def _served_chain(self, folder: CheckpointFolder, seen: Snapshot) -> Chain | None:
        """None if the last version was refused or replaced, since its files may then be damaged or pruned."""
        chain, current = self._chain, seen.control.weights
        if chain and current and chain.folder == folder.url and current.locations() == chain.locations():
            self._recent.append(current.weights_id)
        else:
            chain = None
        if self._whole is not None:
            try:
                whole = await asyncio.shield(self._whole)
                chain = chain and self._rebased(chain, whole)
            except RollqError as error:
                log.warning("the deltas go on without a new whole checkpoint, until the next try: %s", error)
            self._whole = None
        return chain

    async def _write_whole(self, folder: CheckpointFolder, name: str) -> Link:
        return await folder.write_checkpoint(name, self._copy.files(self._configs))

    def _rebased(self, chain: Chain, whole: Link) -> Chain:
        """The chain from `whole`, which equals the result of its last delta."""
        self._delta_bytes = 0
        while len(self._recent) > _OVERLAP + 1:
            self._recent.popleft()
        deltas = chain.deltas[-_OVERLAP:]
        return replace(chain, whole=whole, deltas=deltas, included=len(deltas), origin=chain.marks[-len(deltas) - 1])
