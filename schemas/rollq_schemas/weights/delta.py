"""The delta format: the values of a checkpoint that have changed, bit for bit. docs/weights.md describes the file.

Values are handled as unsigned integers of their width, so NaNs and the two zeros need no care.
"""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from rollq_schemas.errors import CorruptRecord
from rollq_schemas.text import describe, listing
from rollq_schemas.weights import TensorEntry, cores, header, new_hash

# Values are compared and patched a piece at a time. That bounds memory, and a position in a piece fits 32 bits.
PIECE_VALUES = 1 << 21

_FORMAT = "2"
_TABLE = "pieces"
# Changes hardly repeat, so the search for repeats is the least there is. That is three times as fast as level 1.
_COMPRESSION = zstandard.ZstdCompressionParameters(compression_level=1, min_match=7, hash_log=6, write_checksum=True)
_GAP = np.dtype("<u4")

Bits = NDArray[np.unsignedinteger[Any]]
Span = tuple[str, int, int]
"""A tensor's name, and the first and the number of some of its values. It ends early if the tensor does."""


class Piece(NamedTuple):
    """What a trainer knows of one piece."""

    spans: list[Span]
    hash: str
    frame_bytes: int
    """It is 0 if the piece has not changed."""


class Patch(NamedTuple):
    """What a delta says of one piece. A piece is spans of one width, and its positions count through them."""

    spans: tuple[Span, ...]
    hash: str | None
    """Of the piece's new bytes."""
    frame: Callable[[], Any] | None


class Extent(NamedTuple):
    """Where a tensor of a local checkpoint lies."""

    file: Path
    start: int
    end: int
    width: int


def _from_planes(planes: NDArray[np.uint8]) -> Bits:
    return np.ascontiguousarray(planes.T).view(f"<u{len(planes)}")[:, 0]


def differences(old: Bits, new: Bits) -> NDArray[np.intp]:
    """Few values differ, so they are looked for eight at a time first. That takes half as long."""
    differs = np.empty(len(old) + -len(old) % 8, bool)
    differs[len(old) :] = False
    np.not_equal(old, new, out=differs[: len(old)])
    eights = np.flatnonzero(differs.view(np.uint64) != 0)
    within = np.flatnonzero(differs.view(np.uint64).take(eights).view(bool))
    positions: NDArray[np.intp] = eights.take(within >> 3) * 8 + (within & 7)
    return positions


def encode(positions: NDArray[np.intp], values: Bits) -> bytes:
    """The frame for these ascending positions of a piece."""
    gaps = positions.astype(_GAP)
    gaps[1:] -= gaps[:-1].copy()
    frame = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compressobj(gaps.nbytes + values.nbytes)
    # Bytes of equal significance resemble each other, and each block of a frame has a code table of its own.
    planes = (plane for some in (gaps, values) for plane in some.view(np.uint8).reshape(len(some), -1).T.copy())
    blocks = [frame.compress(plane.data) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes]
    return b"".join([*blocks, frame.flush()])


def decode(frame: Any, width: int) -> tuple[NDArray[np.intp], Bits]:
    if not 0 < zstandard.frame_content_size(frame) <= PIECE_VALUES * (_GAP.itemsize + width):
        raise ValueError("a patch is larger than a piece")
    planes = np.frombuffer(zstandard.decompress(frame), np.uint8).reshape(_GAP.itemsize + width, -1)
    return np.cumsum(_from_planes(planes[: _GAP.itemsize]), dtype=np.intp), _from_planes(planes[_GAP.itemsize :])


def beginning(pieces: Sequence[Piece]) -> bytes:
    """A delta up to the frames of these changed pieces. All deltas of a chain must cut the tensors in the same way."""
    table = zstandard.compress(msgspec.json.encode([piece[:2] for piece in pieces]), 1)
    sizes = {_TABLE: len(table)} | {str(number): piece.frame_bytes for number, piece in enumerate(pieces)}
    entries = {name: TensorEntry("U8", (size,), size) for name, size in sizes.items()}
    return header(entries, {"rollq_delta": _FORMAT}) + table


@contextlib.contextmanager
def reading(deltas: Sequence[Path]) -> Iterator[list[Patch]]:
    """The patches of these files, oldest first. Whatever does not fit while they are used is a `CorruptRecord`."""
    from safetensors import SafetensorError, safe_open

    try:
        with contextlib.ExitStack() as opened:
            files = [opened.enter_context(safe_open(path, framework="numpy")) for path in deltas]
            yield [patch for file in files for patch in _patches(file, is_last=file is files[-1])]
    except (SafetensorError, zstandard.ZstdError, msgspec.MsgspecError, ValueError, LookupError) as error:
        raise CorruptRecord(f"a delta is damaged, or is for another model ({describe(error)})") from error


def _patches(file: Any, *, is_last: bool) -> Iterator[Patch]:
    metadata = file.metadata() or {}
    if metadata.get("rollq_delta") == _FORMAT:
        table = zstandard.ZstdDecompressor().decompressobj().decompress(file.get_tensor(_TABLE))
        for number, (spans, hash) in enumerate(msgspec.json.decode(table, type=list[tuple[tuple[Span, ...], str]])):
            yield Patch(spans, hash, partial(file.get_tensor, str(number)))
    elif metadata.get("rollq_delta") == "1":
        # This format has a piece for each 2^21 values of a tensor, and a hash for each whole tensor.
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            name, _, number = key.rpartition("@")
            yield Patch(((name, int(number) << 21, 1 << 21),), None, partial(file.get_tensor, key))
        hashes = msgspec.json.decode(metadata["hashes"], type=dict[str, str]) if is_last else {}
        yield from (Patch(((name, 0, 1 << 62),), hash, None) for name, hash in hashes.items())
    else:
        raise CorruptRecord(f"a delta has a format other than 1 and {_FORMAT}; upgrade rollq")


def apply(deltas: Sequence[Path], tensors: Mapping[str, Extent]) -> None:
    """Patch a checkpoint in place, oldest delta first. However many there are, a changed piece is hashed once."""
    files = {file: _mapped(file) for file in {tensor.file for tensor in tensors.values()}}

    def values_of(name: str, start: int, length: int) -> Bits:
        tensor = tensors[name]
        return files[tensor.file][tensor.start : tensor.end].view(f"<u{tensor.width or 1}")[start : start + length]

    def patch(patches: list[Patch]) -> str | None:
        parts = [values_of(*span) for span in patches[0].spans]
        starts = np.cumsum([0, *map(len, parts)])
        for frame in filter(None, (patch.frame for patch in patches)):
            positions, values = decode(frame(), parts[0].itemsize)
            if positions[-1] >= starts[-1]:
                raise IndexError("a change lies outside its piece")
            cuts = np.searchsorted(positions, starts)
            for part, start, first, last in zip(parts, starts, cuts, cuts[1:], strict=False):
                part[positions[first:last] - start] = values[first:last]
        if patches[-1].hash is None:
            return None
        digest = new_hash()
        for part in parts:
            digest.update(part.data)
        return None if digest.hexdigest() == patches[-1].hash else patches[0].spans[0][0]

    with reading(deltas) as patches, ThreadPoolExecutor(cores()) as threads:
        pieces = defaultdict(list)
        for one in patches:
            pieces[one.spans].append(one)
        # A hash without a frame covers other pieces, so it waits for them.
        rounds = ([one for one in pieces.values() if bool(one[0].frame) is has_frame] for has_frame in (True, False))
        wrong = [name for work in rounds for name in threads.map(patch, work) if name is not None]
    if wrong:
        raise CorruptRecord(f"after patching, the piece that begins in {listing(wrong, 3)} lacks the trainer's hash")


def _mapped(path: Path) -> NDArray[np.uint8]:
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
