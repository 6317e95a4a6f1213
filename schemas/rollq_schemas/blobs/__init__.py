"""Large records kept in an fsspec store, with a pointer to them in Redis."""

import hashlib
import importlib
from typing import Any

import msgspec

from rollq_schemas.codec.envelope import seal, unseal
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.text import describe, redact


class _Pointer(msgspec.Struct):
    url: str
    size: int
    sha256: str


_POINTER_START = seal("pointer", None)[:-1]


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it."""
    try:
        fsspec = importlib.import_module("fsspec")
    except ImportError:
        raise RollqError(f"{redact(url)} needs fsspec: install rollq with its `storage` extra") from None
    system, path = fsspec.core.url_to_fs(url)
    return system, path


def store(url: str, payload: bytes) -> bytes:
    """Write `payload` to `url` and return the pointer. This blocks."""
    system, path = filesystem(url)
    system.makedirs(path.rpartition("/")[0], exist_ok=True)
    system.pipe_file(path, payload)
    return seal("pointer", _Pointer(url, len(payload), hashlib.sha256(payload).hexdigest()))


def is_pointer(payload: bytes) -> bool:
    return payload.startswith(_POINTER_START)


def is_within(url: str, folder: str) -> bool:
    """Whether `url` names a file that a worker would have written directly in `folder`."""
    parent, _, name = url.rpartition("/")
    return parent == folder and name.isalnum()


def load(pointer: bytes, only_within: str | None = None) -> bytes:
    """The record that `pointer` stands for. This blocks."""
    target = unseal("pointer", pointer, msgspec.msgpack.Decoder(_Pointer).decode)
    if only_within is not None and not is_within(target.url, only_within):
        raise CorruptRecord(f"{redact(target.url)} is outside this worker's --store")
    try:
        system, path = filesystem(target.url)
        payload: bytes = system.cat_file(path, end=target.size)
    except Exception as error:
        raise RollqError(
            f"cannot read {redact(target.url)} ({describe(error)}); readers need access to the workers' --store"
        ) from error
    if hashlib.sha256(payload).hexdigest() != target.sha256:
        raise CorruptRecord(f"{redact(target.url)} is not the record that was written there")
    return payload
