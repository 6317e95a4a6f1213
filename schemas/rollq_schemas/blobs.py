"""Files in an fsspec store: copying them, and keeping large records there with a pointer to them in Redis.

Records and weights both move through `read_blocks` and `write_blocks`. Each block beats a `Pulse`, so a transfer may
take any time, and fails only when it stands still. fsspec's own copies cannot tell the two apart.
"""

import contextlib
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec
import numpy as np

from rollq_schemas.codec.envelope import Buffer, Payload, chunks, seal, unseal
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.runtime.tasks import Pulse, on_a_thread
from rollq_schemas.text import redact

# A record whose transfer stands still for this long counts as failed, since a job is waiting for it.
SILENCE_SECONDS = 20.0
# Files move a block at a time, so that no library copies a whole one. S3 takes no parts under 5 MiB.
BLOCK_BYTES = 8 * 1024 * 1024
# botocore's own limit is 10, and all files that move side by side share it.
_S3_CONFIG = {"max_pool_connections": 64}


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
    options = {}
    if url.startswith(("s3://", "s3a://")):
        options["config_kwargs"] = _S3_CONFIG | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def list_names(folder: str) -> list[str]:
    return [_last_part(path) for path in _listing(folder, detail=False)]


def list_entries(folder: str) -> dict[str, dict[str, Any]]:
    """By name, what the store says of each."""
    return {_last_part(entry["name"]): entry for entry in _listing(folder, detail=True)}


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _listing(folder: str, *, detail: bool) -> list[Any]:
    """What is in the folder now, whatever fsspec remembers of it. It blocks."""
    system, path = filesystem(folder)
    system.invalidate_cache(path)
    try:
        return list(system.ls(path, detail=detail))
    finally:
        system.invalidate_cache(path)


def read_blocks(system: Any, path: str, starts: range, pulse: Pulse, at_once: int = 1) -> Iterator[bytes]:
    """A block from each of `starts`, in one request each and `at_once` side by side. It ends early if the file does."""

    def ask(start: int) -> tuple[int, Future[bytes]]:
        end = min(start + starts.step, starts.stop)
        return end - start, on_a_thread(partial(system.cat_file, path, start=start, end=end))

    requests = map(ask, starts)
    under_way = deque(itertools.islice(requests, at_once))
    while under_way:
        size, answer = under_way.popleft()
        block = answer.result()
        pulse.beat()
        if len(block) != size:
            return
        under_way.extend(itertools.islice(requests, 1))
        yield block


def write_blocks(system: Any, path: str, blocks: Iterable[Buffer], digest: Any, pulse: Pulse) -> str:
    """Write a file, and return its hash by `digest`."""
    with system.open(path, "wb", block_size=BLOCK_BYTES) as file:
        for block in blocks:
            pulse.beat()
            digest.update(block)
            file.write(block)
    return str(digest.hexdigest())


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

    def work() -> str:
        system, path = filesystem(url)
        if make_folder:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if len(payload) > BLOCK_BYTES:
            return write_blocks(system, path, chunks(payload, BLOCK_BYTES), hashlib.sha256(), pulse)
        # Some stores take two requests to write an opened file, and one for this.
        system.pipe_file(path, data := bytes(payload))
        return hashlib.sha256(data).hexdigest()

    return seal("pointer", Pointer(url, len(payload), await pulse.watch(SILENCE_SECONDS, work)))


async def read(pointer: Pointer, pulse: Pulse, silence: float = SILENCE_SECONDS) -> Buffer:
    """One try. Raises `CorruptRecord` if the file is not the one that was written."""

    def work() -> Buffer:
        record, digest, starts = np.empty(pointer.size, np.uint8), hashlib.sha256(), range(0, pointer.size, BLOCK_BYTES)
        for start, block in zip(starts, read_blocks(*filesystem(pointer.url), starts, pulse), strict=False):
            digest.update(block)
            record[start : start + len(block)] = np.frombuffer(block, np.uint8)
        if digest.hexdigest() != pointer.sha256:
            raise CorruptRecord(f"{redact(pointer.url)} is not the record that was written there")
        return record.data.toreadonly()

    return await pulse.watch(silence, work)


async def remove(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        await _ask(url, lambda system, path: system.rm_file(path))


async def names_in(folder: str, timeout: float) -> list[str]:
    try:
        return await Pulse().watch(timeout, list_names, folder)
    except FileNotFoundError:
        return []


async def has_place_for(url: str) -> bool:
    """Whether this process sees the folder or the bucket of `url`, be the file there or not."""
    # A folder in a bucket exists only while it has files, so the bucket stands for it.
    return bool(await _ask(url, lambda system, path: system.exists(path.partition("/")[0] or path.rpartition("/")[0])))


async def is_readable(url: str) -> bool:
    return bool(await _ask(url, lambda system, path: system.cat_file(path, start=0, end=1)))


async def _ask(url: str, request: Callable[[Any, str], object]) -> object:
    """Make one request of a store, on a thread and with a deadline."""
    return await Pulse().watch(SILENCE_SECONDS, lambda: request(*filesystem(url)))
