"""The frame around every stored record: a MessagePack array of format, kind and body."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from rollq_schemas.errors import CorruptRecord
from rollq_schemas.limits import FORMAT
from rollq_schemas.text import printable

T = TypeVar("T")


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text, bytes, lists and dicts")


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode_frame = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw]).decode


def seal(kind: str, body: object) -> bytes:
    return encode((FORMAT, kind, body))


def unseal(kind: str, data: bytes, decode_body: Callable[[msgspec.Raw], T]) -> T:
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
