"""The copy of the weights that were last published, over all ranks, and the files that it gives. Imports torch."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from rollq.weights.export import Export, Rounding
from rollq.weights.pairs import Pairs
from rollq.weights.ranks import Ranks
from rollq.weights.saving import SHARD_BYTES, Content
from rollq.weights.share import FRAMES, Report, Share
from rollq_schemas.blobs import BLOCK_BYTES
from rollq_schemas.errors import ControlError
from rollq_schemas.runtime.tasks import in_background, to_its_end
from rollq_schemas.text import describe
from rollq_schemas.weights import INDEX, TensorEntry, delta, header, new_hash
from rollq_schemas.weights.tensors import dtype_name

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
    "uint64": "U64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


class _Order(NamedTuple):
    """Rank 0 has every rank take on the model as the weights `id`, and compare it with the weights `since`."""

    rounding: Rounding
    id: int
    since: int | None


class ServedCopy:
    """The model in host memory, with the names and the dtypes that its checkpoint has. Rank 0 reads all shares."""

    def __init__(self) -> None:
        self._share, self._pieces = Share(), list[list[delta.Piece]]()
        self._ranks: Ranks | None = None

    @property
    def size(self) -> int:
        return sum((run.stored[-1].end - run.stored[0].start) * run.dtype.itemsize for run in self._share.runs)

    @property
    def delta_size(self) -> int:
        return sum(piece.frame_bytes for pieces in self._pieces for piece in pieces)

    @property
    def stamp(self) -> str:
        """It is the same for the same weights, if they are sharded in the same way."""
        return new_hash("".join(piece.hash for pieces in self._pieces for piece in pieces).encode()).hexdigest()

    async def with_all_ranks(self, work: Callable[[], Awaitable[int]]) -> int:
        """Rank 0 does the work, in which the others `follow` it."""
        ranks = await in_background(Ranks.of_this_world)
        outcome: int | str = "the call was interrupted on rank 0"
        try:
            return (outcome := await work())
        except Exception as error:
            outcome = describe(error)
            raise
        finally:
            await to_its_end(ranks.from_first, outcome)

    def follow(self, source: Export | Pairs) -> int:
        """On any other rank than 0, compare when that one does, and then take its outcome."""
        ranks, own = Ranks.of_this_world(), None
        while isinstance(message := ranks.from_first(), _Order):
            ranks.shares.pop(self._share.id, None)
            ranks.shares[message.id] = self._share
            own = self._compare(source, message, ranks)
            ranks.to_first(describe(own) if isinstance(own, Exception) else own)
        if isinstance(message, str):
            raise own if isinstance(own, Exception) else ControlError(message)
        return int(message)

    def update(self, source: Export | Pairs, rounding: Rounding, *, as_delta: bool) -> bool:
        """Take on the model. Returns whether `delta` has all that has changed."""
        order = _Order(rounding, 1 + int.from_bytes(os.urandom(7)), (as_delta and self._share.id) or None)
        self._ranks = ranks = Ranks.of_this_world() if source.tensors.is_spread else None
        if ranks:
            ranks.begin_reading()
            ranks.from_first(order)
        own = self._compare(source, order, ranks)
        reports: list[Any] = [own, *(ranks.to_first(None)[1:] if ranks else ())]
        if isinstance(own, Exception):
            raise own
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                raise ControlError(f"rank {rank} could not read its share of the model: {report}")
        self._pieces = [report.pieces for report in reports]
        return all(report.is_delta for report in reports)

    def _compare(self, source: Export | Pairs, order: _Order, ranks: Ranks | None) -> Report | Exception:
        parts = source.parts(order.rounding)
        try:
            return self._share.update(parts, order.id, order.since)
        except Exception as error:
            # The other ranks may still have tensors to gather with this one.
            with contextlib.suppress(Exception):
                for _ in parts if ranks else ():
                    pass
            return error

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Whatever updates this copy or reads its files does so within this."""
        try:
            if self._ranks:
                await to_its_end(self._ranks.begin_reading)
            yield
        finally:
            if self._ranks:
                await to_its_end(self._ranks.end_reading)

    def delta(self) -> Iterator[bytes | memoryview]:
        """The file of the last update."""
        yield delta.beginning([piece for pieces in self._pieces for piece in pieces if piece.frame_bytes])
        for rank, pieces in enumerate(self._pieces):
            size = sum(piece.frame_bytes for piece in pieces)
            yield from (self._read(rank, FRAMES, at, min(BLOCK_BYTES, size - at)) for at in range(0, size, BLOCK_BYTES))

    def files(self, configs: Mapping[str, bytes]) -> dict[str, Content]:
        """The whole checkpoint. This copy must not change until it is written."""
        entries, places = self._directory()
        shards: list[list[str]] = [[]]
        size = 0
        for name, entry in entries.items():
            if shards[-1] and size + entry.size > SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += entry.size

        def shard(names: list[str]) -> Iterator[bytes | memoryview]:
            yield header({name: entries[name] for name in names}, {"format": "pt"})
            yield from (self._read(*place) for name in names for place in places[name])

        named, texts = {"model.safetensors": shards[0]}, dict(configs)
        if len(shards) > 1:
            named = {f"model-{number:05}-of-{len(shards):05}.safetensors": s for number, s in enumerate(shards, 1)}
            weight_map = {name: file for file, names in named.items() for name in names}
            texts[INDEX] = json.dumps({"metadata": {"total_size": self.size}, "weight_map": weight_map}).encode()
        files: dict[str, Content] = {file: partial(shard, names) for file, names in named.items()}
        return files | {file: partial(list, [text]) for file, text in texts.items()}

    def _directory(self) -> tuple[dict[str, TensorEntry], dict[str, list[tuple[int, int, int, int]]]]:
        """Each tensor's entry, and the arguments of `_read` that give its bytes in order."""
        found = defaultdict(list)
        for rank, pieces in enumerate(self._pieces):
            for number, piece in enumerate(pieces):
                at = 0
                for name, first, count in piece.spans:
                    found[name].append((first, count, rank, number, at))
                    at += count
        entries, places = {}, {}
        # The widest come first, so that every tensor is aligned.
        for run in sorted(self._share.runs, key=lambda run: -run.dtype.itemsize):
            kind, width = _SAFETENSORS_NAMES.get(dtype_name(run.dtype)), run.dtype.itemsize
            for name, shape, start, end in run.stored:
                if kind is None:
                    raise ValueError(f"{name} is a tensor of {run.dtype}; save the model, and use update_weights")
                spans = sorted(found.pop(name, ()))
                if [0, *(first + count for first, count, *_ in spans)] != [*(span[0] for span in spans), end - start]:
                    raise ValueError(f"the ranks' shards do not make up {name}; give every rank the same model")
                entries[name] = TensorEntry(kind, shape, (end - start) * width)
                places[name] = [(rank, number, at * width, count * width) for _, count, rank, number, at in spans]
        if found:
            raise ValueError(f"rank 0 has no tensor {min(found)}; give every rank the same model")
        return entries, places

    def _read(self, rank: int, piece: int, start: int, size: int) -> memoryview:
        if rank and self._ranks:
            return self._ranks.read(rank, self._share.id, piece, start, size)
        return self._share.read(piece, start, size)
