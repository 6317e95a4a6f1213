"""The delta format: the values of a checkpoint that have changed, bit for bit. docs/weights.md describes the file.

Values are handled as unsigned integers of their width, so NaNs and the two zeros need no care.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from rollq_schemas.errors import CorruptRecord
from rollq_schemas.text import describe, listing
from rollq_schemas.weights import TensorEntry, hash_file, header

# A tensor is compared and patched a piece at a time. That bounds memory, and a position in a piece fits 32 bits.
PIECE_VALUES = 1 << 21

_FORMAT = "1"
# The file is handed on in blocks, so that it never has to fit in memory.
_BLOCK_BYTES = 1024 * 1024
_GAP = np.dtype("<u4")

Bits = NDArray[np.unsignedinteger[Any]]


class Extent(NamedTuple):
    """Where a tensor of a local checkpoint lies."""

    file: Path
    start: int
    end: int
    width: int


def _from_planes(planes: NDArray[np.uint8]) -> Bits:
    return np.ascontiguousarray(planes.T).view(f"<u{len(planes)}")[:, 0]


def _differences(old: Bits, new: Bits) -> NDArray[np.intp]:
    """Few values differ, so they are looked for eight at a time first. That takes half as long."""
    differs = np.zeros(len(old) + -len(old) % 8, bool)
    np.not_equal(old, new, out=differs[: len(old)])
    eights = np.flatnonzero(differs.view(np.uint64) != 0)
    within = np.flatnonzero(differs.view(np.uint64)[eights].view(bool))
    positions: NDArray[np.intp] = eights[within >> 3] * 8 + (within & 7)
    return positions


def _encode(positions: NDArray[np.intp], values: Bits) -> bytes:
    gaps = positions.astype(_GAP)
    gaps[1:] -= gaps[:-1].copy()
    frame = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj(gaps.nbytes + values.nbytes)
    # Bytes of equal significance resemble each other, and each block of a frame has a code table of its own.
    planes = (plane for numbers in (gaps, values) for plane in numbers.view(np.uint8).reshape(len(numbers), -1).T)
    blocks = [frame.compress(plane.tobytes()) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes]
    return b"".join([*blocks, frame.flush()])


class DeltaWriter:
    """The patches wait in `spool`, because a safetensors file begins with the size of all that follows."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._entries: dict[str, TensorEntry] = {}

    def update(self, name: str, piece: int, old: Bits, new: Bits) -> None:
        """Record where a piece of a tensor differs, and overwrite `old` there."""
        if len(positions := _differences(old, new)):
            old[positions] = values = new[positions]
            size = self._spool.write(_encode(positions, values))
            self._entries[f"{name}@{piece}"] = TensorEntry("U8", (size,), size)

    def blocks(self, hashes: Mapping[str, str]) -> Iterator[bytes]:
        """The file. `hashes` are those of all tensors of the resulting checkpoint."""
        yield header(self._entries, {"rollq_delta": _FORMAT, "hashes": msgspec.json.encode(hashes).decode()})
        self._spool.seek(0)
        while block := self._spool.read(_BLOCK_BYTES):
            yield block


def apply(deltas: Sequence[Path], tensors: Mapping[str, Extent]) -> dict[str, str]:
    """Patch a checkpoint in place, oldest delta first. Returns the hashes that its tensors should then have."""
    from safetensors import SafetensorError, safe_open

    patches: dict[str, list[Any]] = defaultdict(list)
    try:
        with contextlib.ExitStack() as opened:
            for path in deltas:
                delta = opened.enter_context(safe_open(path, framework="numpy"))
                if (metadata := delta.metadata() or {}).get("rollq_delta") != _FORMAT:
                    raise CorruptRecord(f"{path.name} is no delta of format {_FORMAT}; upgrade rollq")
                for key in delta.keys():  # noqa: SIM118 (it is no dict)
                    patches[key].append(delta)
            # However long the chain is, each piece is read and written once.
            for key, changing in patches.items():
                name, _, piece = key.rpartition("@")
                _patch(tensors[name], int(piece), (delta.get_tensor(key) for delta in changing))
        return msgspec.json.decode(metadata["hashes"], type=dict[str, str])
    except (SafetensorError, zstandard.ZstdError, msgspec.MsgspecError, ValueError, LookupError) as error:
        raise CorruptRecord(f"a delta is damaged, or is for another model ({describe(error)})") from error


def _patch(tensor: Extent, piece: int, frames: Iterator[NDArray[np.uint8]]) -> None:
    start = tensor.start + piece * PIECE_VALUES * tensor.width
    if not tensor.start <= start < tensor.end:
        raise IndexError(f"the tensor has no piece {piece}")
    values = np.empty(min(PIECE_VALUES, (tensor.end - start) // tensor.width), f"<u{tensor.width}")
    with tensor.file.open("r+b") as file:
        os.preadv(file.fileno(), [values.data], start)
        for frame in frames:
            if not 0 < zstandard.frame_content_size(frame.data) <= len(values) * (_GAP.itemsize + tensor.width):
                raise ValueError("a patch is larger than its piece")
            planes = np.frombuffer(zstandard.decompress(frame.data), np.uint8).reshape(_GAP.itemsize + tensor.width, -1)
            gaps = _from_planes(planes[: _GAP.itemsize])
            values[np.cumsum(gaps, dtype=np.intp)] = _from_planes(planes[_GAP.itemsize :])
        file.seek(start)
        file.write(values.data)


def check(tensors: Mapping[str, Extent], hashes: Mapping[str, str]) -> None:
    found = {name: hash_file(tensor.file, tensor.start, tensor.end) for name, tensor in tensors.items()}
    if wrong := sorted({name for name, _ in found.items() ^ hashes.items()}):
        raise CorruptRecord(f"after patching, {listing(wrong, 3)} does not have the hash that the trainer gave it")
