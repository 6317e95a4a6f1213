"""Large records kept in an fsspec store, with a pointer to them in Redis."""

import contextlib
import hashlib
import os
from typing import Any

import msgspec
import numpy as np

from rollq_schemas.codec.envelope import seal, unseal
from rollq_schemas.codec.parts import Buffer, Payload, chunks
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import redact

SILENCE_SECONDS = 20.0
# Files move a piece at a time, so that no library copies a whole record. S3 takes no parts under 5 MiB.
_CHUNK_BYTES = 8 * 1024 * 1024


class Pointer(msgspec.Struct):
    url: str
    size: int
    sha256: str


_POINTER_START = seal("pointer", None)[:-1]


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it."""
    import fsspec

    # In a plain path, fsspec would take `::` for a chain of URLs.
    if os.path.isabs(url) and "://" not in url:
        return fsspec.filesystem("file"), url
    system, path = fsspec.core.url_to_fs(url)
    return system, path


def list_names(folder: str) -> list[str]:
    """What is in the folder now, whatever fsspec remembers of it. It blocks."""
    system, path = filesystem(folder)
    system.invalidate_cache(path)
    try:
        return [entry.rstrip("/").rpartition("/")[2] for entry in system.ls(path, detail=False)]
    finally:
        system.invalidate_cache(path)


def is_pointer(payload: Buffer) -> bool:
    return payload[: len(_POINTER_START)] == _POINTER_START


def decode_pointer(payload: Buffer) -> Pointer:
    return unseal("pointer", payload, msgspec.msgpack.Decoder(Pointer).decode)


def is_within(url: str, folder: str) -> bool:
    """Whether `url` names a file that a worker would have written directly in `folder`."""
    parent, _, name = url.rpartition("/")
    return parent == folder and name.isalnum()


async def write(url: str, payload: Payload, pulse: Pulse, *, make_folder: bool) -> bytes:
    """One try, which returns the encoded pointer. Each of fsspec's file systems has exceptions of its own."""
    return await pulse.watch(SILENCE_SECONDS, _write, url, payload, pulse, make_folder)


async def read(pointer: Pointer, pulse: Pulse, silence: float = SILENCE_SECONDS) -> Buffer:
    """One try. Raises `CorruptRecord` if the file is not the one that was written."""
    return await pulse.watch(silence, _read, pointer, pulse)


async def remove(url: str) -> None:
    await Pulse().watch(SILENCE_SECONDS, _remove, url)


async def names_in(folder: str, timeout: float) -> list[str]:
    try:
        return await Pulse().watch(timeout, list_names, folder)
    except FileNotFoundError:
        return []


async def has_place_for(url: str) -> bool:
    """Whether this process sees the folder or the bucket of `url`, be the file there or not."""
    return await Pulse().watch(SILENCE_SECONDS, _has_place_for, url)


async def is_readable(url: str) -> bool:
    system, path = filesystem(url)
    return bool(await Pulse().watch(SILENCE_SECONDS, lambda: system.cat_file(path, start=0, end=1)))


def _write(url: str, payload: Payload, pulse: Pulse, make_folder: bool) -> bytes:
    system, path = filesystem(url)
    if make_folder:
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    if len(payload) <= _CHUNK_BYTES:
        digest = hashlib.sha256(data := bytes(payload))
        system.pipe_file(path, data)
    else:
        digest = hashlib.sha256()
        with system.open(path, "wb", block_size=_CHUNK_BYTES) as file:
            for chunk in chunks(payload, _CHUNK_BYTES):
                digest.update(chunk)
                file.write(chunk)
                pulse.beat()
    return seal("pointer", Pointer(url, len(payload), digest.hexdigest()))


def _read(pointer: Pointer, pulse: Pulse) -> Buffer:
    system, path = filesystem(pointer.url)
    record, digest = np.empty(pointer.size, np.uint8), hashlib.sha256()
    for start in range(0, pointer.size, _CHUNK_BYTES):
        end = min(start + _CHUNK_BYTES, pointer.size)
        if len(chunk := system.cat_file(path, start=start, end=end)) != end - start:
            break
        digest.update(chunk)
        record[start:end] = np.frombuffer(chunk, np.uint8)
        pulse.beat()
    if digest.hexdigest() != pointer.sha256:
        raise CorruptRecord(f"{redact(pointer.url)} is not the record that was written there")
    return record.data.toreadonly()


def _remove(url: str) -> None:
    system, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)


def _has_place_for(url: str) -> bool:
    system, path = filesystem(url)
    # A folder in a bucket exists only while it has files.
    folder, bucket = path.rpartition("/")[0], path.partition("/")[0]
    return bool(system.exists(bucket or folder))
