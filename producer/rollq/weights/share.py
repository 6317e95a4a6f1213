"""One rank's share of the weights that were last published, and its comparison with the model. Imports torch.

The share is in host memory, rounded as it is served, in the pieces that deltas have. Threads take a piece each. A GPU
is sent the old piece and returns only the values that differ, so it keeps nothing between two calls.
"""

import bisect
import contextlib
import ctypes
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from rollq.weights.layout import Part, Run
from rollq_schemas.weights import cores, new_hash
from rollq_schemas.weights.delta import PIECE_VALUES, Bits, Piece, Span, differences, encode
from rollq_schemas.weights.tensors import on_device

# This stands for a piece's number when the frames of the last comparison are read.
FRAMES = -1

# Each thread has buffers for a piece, so these limits bound the memory on the host and on a GPU.
_MOST_THREADS, _MOST_ON_A_GPU = 32, 4
# Fewer values than this share a piece with others. More are compared where they lie, without a copy.
_FEW_VALUES = PIECE_VALUES // 8
_HOST = "cpu"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Report(NamedTuple):
    pieces: list[Piece]
    is_delta: bool
    """Whether the frames hold all that has changed since the earlier weights."""


class _Held(NamedTuple):
    origin: list[tuple[Run, int, int]]
    bits: Bits
    piece: Piece


class Share:
    def __init__(self) -> None:
        self.id = 0
        """It names the weights that are held, and is 0 while those are not whole."""
        self.runs: list[Run] = []
        """Those of the whole model, whichever rank has their values."""
        self._held: dict[int, _Held] = {}
        self._frames: IO[bytes] | None = None
        self._buffers, self._gpu = threading.local(), threading.Semaphore(_MOST_ON_A_GPU)

    def update(self, parts: Iterable[Part], id: int, since: int | None) -> Report:
        """Take on these values as the weights `id`. Their frames are made if the weights `since` are held."""
        is_delta, self.id = self.id == since, 0
        runs, self.runs, pieces = self.runs, [], list[Piece]()
        self._drop_frames()
        self._frames = frames = tempfile.TemporaryFile()  # noqa: SIM115 (it is read after this call)
        count, running = min(cores(), _MOST_THREADS), deque[Future[tuple[Piece, bytes | None]]]()

        def collect(left: int) -> None:
            nonlocal is_delta
            # Waking for each piece would take the interpreter from the threads that often.
            wait(list(running)[: len(running) - left][-1:])
            while len(running) > left:
                piece, frame = running.popleft().result()
                pieces.append(piece)
                is_delta = is_delta and frame is not None
                frames.write(frame or b"")

        with ThreadPoolExecutor(count, "rollq", _compute_alone) as threads:
            for number, cut in enumerate(self._cut(parts)):
                running.append(threads.submit(self._take_on, number, cut, is_delta))
                if len(running) >= 4 * count:
                    collect(2 * count)
            collect(0)
        frames.flush()
        is_delta = is_delta and runs == self.runs and len(pieces) == len(self._held)
        self._held, self.id = {number: self._held[number] for number in range(len(pieces))}, id
        return Report(pieces, is_delta)

    def read(self, piece: int, start: int, size: int) -> memoryview:
        """Bytes of a piece. They are a view of this share, which must not change until they are written."""
        if piece == FRAMES:
            assert self._frames is not None
            os.preadv(self._frames.fileno(), [data := np.empty(size, np.uint8).data], start)
            return data
        return self._held[piece].bits.view(np.uint8)[start : start + size].data

    def _drop_frames(self) -> None:
        if self._frames is not None:
            self._frames.close()

    __del__ = _drop_frames

    def _cut(self, parts: Iterable[Part]) -> Iterator[list[Part]]:
        """The parts of each piece. The same runs are always cut in the same way."""
        waiting: dict[Any, tuple[list[Part], int]] = {}
        for run, start, values, is_lent in parts:
            self.runs.append(run)
            if values.is_meta:
                name = run.stored[0].name
                raise ValueError(f"{name} is offloaded, and not in memory; publish without `delta` and `dtype`")
            for at in range(0, count := values.numel(), PIECE_VALUES):
                some = values if count <= PIECE_VALUES else values[at : at + PIECE_VALUES]
                part = Part(run, start + at, some.to(run.dtype, copy=True) if is_lent else some)
                if some.numel() >= _FEW_VALUES:
                    yield [part]
                    continue
                few, size = waiting.pop(run.dtype, ([], 0))
                few.append(part)
                if (size := size + some.numel()) > PIECE_VALUES - _FEW_VALUES:
                    yield few
                else:
                    waiting[run.dtype] = few, size
        yield from (few for few, _ in waiting.values())

    def _take_on(self, number: int, parts: list[Part], is_delta: bool) -> tuple[Piece, bytes | None]:
        """The frame is None if the piece was not compared with an earlier one."""
        origin, held = [(part.run, part.start, part.values.numel()) for part in parts], self._held.get(number)
        count, width = sum(count for *_, count in origin), parts[0].run.dtype.itemsize
        if held is None or held.origin != origin:
            spans = [span for one in origin for span in _spans(*one)]
            held, is_delta = _Held(origin, np.empty(count, f"<u{width}"), Piece(spans, "", 0)), False
        old, device, hash, changes = held.bits, parts[0].values.device, None, None
        if device.type != _HOST:
            with self._gpu, on_device(device):
                changes = _on_device(old, self._rounded(parts, count).view(_INTEGERS[width]), is_delta)
        else:
            new = self._rounded(parts, count).view(_INTEGERS[width]).numpy().view(old.dtype)
            # Hashing first brings the values into the cache, and spares a frozen tensor the comparison.
            hash = new_hash(new.data).hexdigest()
            if not is_delta:
                old[:] = new
            elif hash != held.piece.hash:
                changes = (positions := differences(old, new)), new.take(positions)
        if is_delta and (changes is None or not len(changes[0])):
            return held.piece._replace(frame_bytes=0), b""
        frame = None
        if changes is not None:
            old[changes[0]], frame = changes[1], encode(*changes)
        piece = Piece(held.piece.spans, hash or new_hash(old.data).hexdigest(), len(frame or b""))
        self._held[number] = _Held(origin, old, piece)
        return piece, frame

    def _rounded(self, parts: list[Part], count: int) -> Any:
        first, dtype = parts[0].values, parts[0].run.dtype
        if len(parts) == 1 and first.dtype == dtype and type(first) is torch.Tensor:
            return first
        if first.device.type != _HOST:
            joined = torch.empty(count, dtype=dtype, device=first.device)
        else:
            # New memory costs more than the comparison, so a thread keeps its buffer, and touches only what it needs.
            if not hasattr(self._buffers, "bytes"):
                self._buffers.bytes = torch.empty(8 * PIECE_VALUES, dtype=torch.uint8, device=_HOST)
            joined = self._buffers.bytes[: count * dtype.itemsize].view(dtype)
        for place, part in zip(joined.split([part.values.numel() for part in parts]), parts, strict=True):
            place.copy_(part.values)
        return joined


def _on_device(old: Bits, new: Any, is_delta: bool) -> tuple[Any, Bits] | None:
    """The positions and the values that have changed. Without a delta, all values are copied instead."""
    earlier = torch.from_numpy(old.view(f"<i{old.itemsize}"))
    if not is_delta:
        earlier.copy_(new)
        return None
    # Pinning the whole share would lock a model's size of memory for good. torch reuses these few buffers.
    earlier = earlier.pin_memory().to(new.device, non_blocking=True) if new.is_cuda else earlier.to(new.device)
    positions = (earlier != new).nonzero().view(-1)
    return positions.cpu().numpy(), new[positions].cpu().numpy().view(old.dtype)


def _spans(run: Run, start: int, count: int) -> Iterator[Span]:
    first = bisect.bisect_right(run.stored, start, key=lambda one: one.end)
    last = bisect.bisect_left(run.stored, start + count, key=lambda one: one.start)
    for name, _, begins, ends in run.stored[first:last]:
        yield name, max(start, begins) - begins, min(start + count, ends) - max(start, begins)


def _compute_alone() -> None:
    """Else torch gives each of these threads a team of its own. `set_num_threads` would reach the trainer's too."""
    torch.get_num_threads()  # A thread's first call of torch sets its number, which would undo the next line.
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
