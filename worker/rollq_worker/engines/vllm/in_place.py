"""Writes a delta's changed values into one rank's running model. The result equals a fresh load, bit for bit.

The changes are decoded and sent through the moves of the first load while the engine serves, so that it stands still
only for the writes. A change that meets anything but a move needs the checked reload. The moves are proven once, with
some values of every tensor of the starting checkpoint.
"""

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.text import describe
from rollq_schemas.weights import cores, delta
from rollq_schemas.weights.delta import Bits
from rollq_worker.engines.vllm import rank_patches
from rollq_worker.engines.vllm.layout import Layout, Translation
from rollq_worker.engines.vllm.tracing import Node, Positions, Trace, storage_of

# Prepared changes take three times the memory of their values. Beyond this share of all values, a reload is cheaper.
_MOST_CHANGED = 0.25
# So many changes go to the device at a time, because the KV cache leaves little of its memory free.
_CHANGES_AT_ONCE = 1 << 20
# Every rank of a node decodes, and Python's own part does not gain from more threads.
_MOST_THREADS = 8
# The proof takes the values at these shares of each tensor.
_SAMPLE = np.random.default_rng(0).random(32)


class NeedsReload(Exception):
    """Its message completes "the engine reloads, because"."""


class Changes(NamedTuple):
    """Values of a tensor that have changed, and the dtypes that they have and then pass through."""

    positions: Positions
    bits: Bits
    dtypes: tuple[Any, ...]


Writes = dict[Node, list[tuple[Any, Any]]]
"""For a storage of the model, positions in it with their new values."""
Stored = dict[str, tuple[Any, tuple[int, ...]]]
"""The dtype and the shape of each tensor of a checkpoint."""


class Placement:
    """The tensors of the model that hold the values of the first load, or why they are not known."""

    def __init__(self, model: Any, trace: Trace, samples: dict[str, Changes]) -> None:
        self.model, self.roots, self.problem = model, trace.roots, trace.problem
        self._slots: dict[Node, list[tuple[Any, str, object]]] = defaultdict(list)
        for module in model.modules():
            for name, tensor in rank_patches.tensors_of(module):
                if node := trace.nodes.get(storage_of(tensor)):
                    self._slots[node].append((module, name, _form(tensor)))
        gc.collect()
        # Values that live on in no tensor of a module, or that were loaded into one that is gone, are out of reach.
        self._lost = {
            node
            for node in trace.nodes.values()
            if node not in self._slots and (not node.storage.expired() or (node.is_loaded_into and not node.moves))
        }
        self.problem = self.problem or self._disproven(samples)

    def writes(self, arrivals: Iterable[tuple[Node, Changes]]) -> Writes:
        found: dict[tuple[Node, tuple[Any, ...]], list[Changes]] = defaultdict(list)
        for node, changes in arrivals:
            found[node, changes.dtypes].append(changes)
        writes: Writes = defaultdict(list)
        for (node, (dtype, *casts)), parts in found.items():
            positions = np.concatenate([one.positions for one in parts], dtype="i4" if node.size < 2**31 else "i8")
            values = torch.from_numpy(np.concatenate([one.bits for one in parts]).view(np.uint8)).view(dtype)
            for cast in (*casts, node.dtype):
                values = values.to(cast)
            writes[node].append((torch.from_numpy(positions), values))
        return writes

    def storages(self, node: Node) -> list[Any]:
        """Each as a flat tensor. A reload may have given a slot another tensor, so they are looked up anew."""
        found = {}
        for module, name, form in self._slots[node]:
            tensor: Any = getattr(module, name, None)
            if not torch.is_tensor(tensor) or _form(tensor) != form:
                raise NeedsReload(f"a reload has changed the form of a {type(module).__name__}'s {name}")
            found[storage_of(tensor)] = tensor.data.as_strided((node.size,), (1,), 0)
        return list(found.values())

    def modules(self, nodes: Iterable[Node]) -> set[Any]:
        return {module for node in nodes for module, _, _ in self._slots[node]}

    def follow(self, name: str, node: Node, changes: Changes) -> Iterator[tuple[Node, Changes]]:
        """The storages of the model in which these changes of the tensor `name` arrive."""
        if node.is_computed_with or node in self._lost or any(move.axes is None for move in node.moves):
            raise NeedsReload(f"vLLM does more with {name} than copy it")
        if node in self._slots:
            yield node, changes
        positions, bits, dtypes = changes
        # A fused tensor has a move for each expert, and a piece of it meets only a few.
        first, last = (positions.min(), positions.max()) if len(node.moves) > 1 else (0, math.inf)
        for move in node.moves:
            if move.start <= last and first < move.end:
                moved, taken = move.carry(positions)
                if len(moved):
                    casts = dtypes if move.cast in (None, dtypes[-1]) else (*dtypes, move.cast)
                    yield from self.follow(name, move.to, Changes(moved, bits[taken], casts))

    def _disproven(self, samples: dict[str, Changes]) -> str | None:
        """This catches what the trace cannot see, such as a kernel that changes a tensor behind torch's back."""
        arrivals: list[tuple[Node, Changes]] = []
        for name, sample in samples.items():
            with contextlib.suppress(NeedsReload):
                arrivals += list(self.follow(name, self.roots[name], sample))
        for node, writes in self.writes(arrivals).items():
            for storage, (positions, values) in itertools.product(self.storages(node), writes):
                held = storage[positions.to(storage.device)].cpu()
                if not torch.equal(held.view(torch.uint8), values.view(torch.uint8)):
                    module, name, _ = self._slots[node][0]
                    return f"a {type(module).__name__}'s {name} does not hold what was copied into it"
        return None


class Patcher:
    """For deltas of the checkpoint that the rank has loaded last, whose tensors may have other names than the first."""

    def __init__(self, placement: Placement, layout: Layout, stored: Stored) -> None:
        self._placement, self._layout, self._stored = placement, layout, stored
        self._files: list[Path] = []
        self._prepared: Future[list[Writes] | str] = Future()

    def begin(self, files: list[Path]) -> None:
        """Prepare these deltas on a thread, in the place of any others."""
        self._files = files
        self._prepared = on_a_thread(self._writes_or_reason, files)

    def outcome(self) -> str | None:
        """None while the thread works, and then why a reload is needed, or the empty string."""
        if not self._prepared.done():
            return None
        return reason if isinstance(reason := self._prepared.result(), str) else ""

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def apply(self) -> None:
        prepared, self._prepared = self._prepared.result(0), Future()
        assert not isinstance(prepared, str), prepared
        for writes in prepared:
            for node, parts in writes.items():
                for storage, (positions, values) in itertools.product(self._placement.storages(node), parts):
                    storage.index_put_((positions.to(storage.device),), values.to(storage.device))
        rank_patches.repack_cpu_linears(self._placement.modules({node for writes in prepared for node in writes}))
        rank_patches.refresh_lazy_copies(self._placement.model)

    def _writes_or_reason(self, files: list[Path]) -> list[Writes] | str:
        """An exception in the future would keep its frames, and all the changes in them, during the reload."""
        try:
            return self._prepare(files)
        except Exception as error:
            return str(error) if isinstance(error, NeedsReload) else describe(error)

    def _prepare(self, files: list[Path]) -> list[Writes]:
        """The writes of each delta. It touches no device."""
        placement, roots = self._placement, self._roots
        room = _MOST_CHANGED * sum(math.prod(shape) for _, shape in self._stored.values())
        tied = [name for name in self._stored if self._layout.is_tied_head(name)]
        tied += [self._embedding] if tied else []

        def prepare_piece(patch: delta.Patch) -> tuple[Writes, int]:
            if files is not self._files:
                raise NeedsReload("a newer update has come")
            changed = list(self._changes(patch))
            for name, changes in changed:
                if name in tied:
                    of_tied[name].append(changes)
            arrivals = (one for name, changes in changed for one in placement.follow(name, roots[name], changes))
            return placement.writes(arrivals), sum(len(changes.bits) for _, changes in changed)

        prepared: list[Writes] = []
        for file in files:
            of_tied: dict[str, list[Changes]] = {name: [] for name in tied}
            prepared.append(defaultdict(list))
            with delta.reading([file]) as pieces, ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as threads:
                for writes, count in threads.map(prepare_piece, (piece for piece in pieces if piece.frame)):
                    if (room := room - count) < 0:
                        threads.shutdown(cancel_futures=True)
                        raise NeedsReload("more than a quarter of the values have changed")
                    for node, parts in writes.items():
                        prepared[-1][node] += parts
            if len({_content(parts) for parts in of_tied.values()}) > 1:
                raise NeedsReload("the output head has parted from the embedding")
        for node in {node for writes in prepared for node in writes}:
            placement.storages(node)
        return [{node: list(_batches(parts)) for node, parts in writes.items()} for writes in prepared]

    def _changes(self, patch: delta.Patch) -> Iterator[tuple[str, Changes]]:
        assert patch.frame is not None
        positions, bits = delta.decode(patch.frame(), self._stored[patch.spans[0][0]][0].itemsize)
        lengths = [min(length, math.prod(self._stored[name][1]) - start) for name, start, length in patch.spans]
        begins = [0, *itertools.accumulate(lengths)]
        cuts = np.searchsorted(positions, begins).tolist()
        if cuts[-1] != len(positions) or min(lengths) < 0:
            raise IndexError("a change lies outside its piece")
        values = torch.from_numpy(bits.view(np.uint8).copy())
        has_nan = {one: values.view(one).isnan() for one in {self._stored[name][0] for name, _, _ in patch.spans}}
        suspects = {dtype: is_nan for dtype, is_nan in has_nan.items() if is_nan.any()}
        for (name, start, _), begin, first, last in zip(patch.spans, begins, cuts, cuts[1:], strict=False):
            if (dtype := self._stored[name][0]) in suspects and suspects[dtype][first:last].any():
                raise NeedsReload(f"{name} holds NaN")
            if first < last:
                yield name, Changes(positions[first:last] + (start - begin), bits[first:last], (dtype,))

    @cached_property
    def _roots(self) -> dict[str, Node]:
        """The translation into the starting checkpoint's tensors is traced too, on tensors without memory."""
        placement, layout, trace = self._placement, self._layout, Trace()
        if placement.problem:
            raise NeedsReload(placement.problem)
        tables = [one for one in placement.model.modules() if isinstance(one, VocabParallelEmbedding)]
        heads = {storage_of(one.weight) for one in tables if isinstance(one, ParallelLMHead)}
        if layout.tied and heads - {storage_of(one.weight) for one in tables if not isinstance(one, ParallelLMHead)}:
            raise NeedsReload("the output head has parted from the embedding")
        empty = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (dtype, shape) in self._stored.items()}
        for name, tensor in empty.items():
            trace.enter(name, tensor)
        translation = Translation(layout, in_memory=False, dry_run=True)
        with trace:
            translated = list(translation.of(empty.items()))
        for name, tensor in translated:
            if name in placement.roots:
                trace.add_move(tensor, torch.empty(tensor.shape, device="meta"), into=placement.roots[name])
            elif not layout.is_unused(name):
                raise NeedsReload(f"vLLM did not start from the tensor {name}")
        if trace.problem:
            raise NeedsReload(trace.problem)
        self._embedding = next((name for name, tensor in empty.items() if tensor is translation.embedding), "")
        return trace.roots


def sample(tensor: Any) -> Changes:
    """Some of its values, from all over it."""
    positions = np.unique((_SAMPLE * tensor.numel()).astype(np.intp))[: tensor.numel()]
    values = tensor.detach().reshape(-1)[torch.from_numpy(positions)].cpu()
    return Changes(positions, values.view(torch.uint8).numpy().view(f"<u{tensor.element_size()}"), (tensor.dtype,))


def _batches(parts: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """It empties `parts`, so that no more than one tensor's changes are in memory twice."""
    positions, values = (torch.cat(column).split(_CHANGES_AT_ONCE) for column in zip(*parts, strict=True))
    parts.clear()
    return zip(positions, values, strict=True)


def _content(parts: list[Changes]) -> tuple[bytes, ...]:
    """Equal for equal changes, however they were cut into pieces."""
    parts = sorted(parts, key=lambda one: one.positions[0])
    return b"".join(one.positions.tobytes() for one in parts), b"".join(one.bits.tobytes() for one in parts)


def _form(tensor: Any) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
