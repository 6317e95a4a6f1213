"""The frame around every stored record: a MessagePack array of format, kind and body.

Copying a large record would stall the event loop. So it is encoded as `Parts`, a small outline with references to its
arrays, and written a piece at a time. It is read into one buffer, of which the decoded arrays are views.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from rollq_schemas.errors import CorruptRecord
from rollq_schemas.limits import FORMAT
from rollq_schemas.text import printable

T = TypeVar("T")

# This stands for a bulk array while a record is encoded. It never leaves the process, so no other data can hold it.
_MARK = os.urandom(16)
_BIN8, _BIN32 = b"\xc4", b"\xc6"


class Parts:
    """A record as the buffers that make it up."""

    def __init__(self, buffers: list[bytes | memoryview]) -> None:
        self.buffers = buffers
        self._size = sum(map(len, buffers))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.buffers)


Payload = bytes | Parts
Buffer = bytes | memoryview


def chunks(payload: Payload, size: int) -> Iterator[bytes]:
    """The payload in pieces of `size` bytes. The last may be shorter."""
    pieces: list[memoryview] = []
    room = size
    for buffer in payload.buffers if isinstance(payload, Parts) else [payload]:
        rest = memoryview(buffer)
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, rest, room = [], rest[room:], size
        pieces.append(rest)
        room -= len(rest)
    if room < size:
        yield b"".join(pieces)


class Bulk:
    """The bytes of an array that `seal_in_parts` leaves where they are."""

    def __init__(self, data: memoryview) -> None:
        self.data = data


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    # pandas has types of its own for a column of times.
    for conversion in ("to_pydatetime", "to_pytimedelta"):
        if hasattr(value, conversion) and type(value).__name__ != "NaTType":
            return getattr(value, conversion)()
    raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text, bytes, lists and dicts")


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode_frame = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw]).decode


def seal(kind: str, body: object) -> bytes:
    return encode((FORMAT, kind, body))


def seal_in_parts(kind: str, body: object) -> Payload:
    """The record that `seal` would make, for a body that may hold `Bulk` arrays."""
    arrays: list[memoryview] = []

    def mark(value: object) -> Any:
        if not isinstance(value, Bulk):
            return _plain(value)
        arrays.append(value.data)
        return _MARK

    outline = msgspec.msgpack.encode((FORMAT, kind, body), enc_hook=mark)
    if not arrays:
        return outline
    # MessagePack counts the items of a container and not its bytes, so one value can be swapped for a longer one.
    *before, last = outline.split(_BIN8 + bytes([len(_MARK)]) + _MARK)
    buffers: list[Buffer] = []
    for text, array in zip(before, arrays, strict=True):
        buffers += (text + _BIN32 + len(array).to_bytes(4), array)
    return Parts([*buffers, last])


def kind_of(data: Buffer) -> str | None:
    """None stands for bytes that are no record."""
    try:
        return _decode_frame(data)[1]
    except msgspec.MsgspecError:
        return None


def unseal(kind: str, data: Buffer, decode_body: Callable[[msgspec.Raw], T]) -> T:
    """Decode a record of `kind`. Whatever is wrong with it becomes a `CorruptRecord`."""
    try:
        version, found, body = _decode_frame(data)
        if version > FORMAT:
            raise ValueError(f"it has format {version} and this rollq reads up to {FORMAT}; upgrade rollq")
        if version < 1 or found != kind:
            raise ValueError(f"it is a {found[:40]!r} record of format {version}")
        return decode_body(body)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise CorruptRecord(f"the stored {kind} does not decode: {printable(str(error))}") from error
