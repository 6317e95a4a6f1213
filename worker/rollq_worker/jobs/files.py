"""The worker's side of the fsspec store: writing large records there, and deleting them in their time."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from rollq_schemas import blobs
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.queue import Queue
from rollq_schemas.queue.leases import Checkpoint, Finish
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe, redact
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

T = TypeVar("T")

_TIMEOUT = 120.0


class FileStore:
    def __init__(self, settings: Settings) -> None:
        root = settings.store.rstrip("/")
        root = root if "://" in root or not root else f"file://{Path(root).expanduser().absolute()}"
        self._folder = root and f"{root}/{quote(settings.queue, safe='').replace('%', '_')}"
        self._threshold = settings.store_above
        self.trash_waiting = asyncio.Event()

    async def check(self) -> None:
        if self._folder:
            url = self._new_url()
            try:
                await _bounded(partial(blobs.store, url, b"rollq"))
            except Exception as error:
                raise StartupError(f"cannot write to --store {redact(self._folder)}: {describe(error)}") from error
            await self.delete(url)

    async def offload(self, record: Checkpoint | Finish) -> None:
        """Swap a large payload for a pointer. If the store fails, the payload goes to Redis after all."""
        if self._folder and record.file is None and record.payload and len(record.payload) >= self._threshold:
            url = self._new_url()
            try:
                record.payload, record.file = await _bounded(partial(blobs.store, url, record.payload)), url
            except Exception as error:
                log.warning("cannot write to the store, so using Redis: %s", describe(error))

    async def resolve(self, payload: bytes) -> bytes:
        if not blobs.is_pointer(payload):
            return payload
        if not self._folder:
            raise CorruptRecord("a checkpoint is in a store, and this worker has no --store")
        return await _bounded(partial(blobs.load, payload, self._folder))

    async def delete(self, url: str | None) -> None:
        # Anyone can write to Redis, so a worker deletes only what a worker could have written.
        if url is not None and blobs.is_within(url, self._folder):
            try:
                await _bounded(partial(_remove, url))
            except Exception as error:
                log.warning("cannot delete %s: %s", redact(url), describe(error))

    async def empty_trash(self, queue: Queue) -> None:
        while True:
            await self.trash_waiting.wait()
            self.trash_waiting.clear()
            while self._folder and (
                mine := [url for url in await queue.leases.trashed_files() if blobs.is_within(url, self._folder)]
            ):
                for url in mine:
                    await self.delete(url)
                await queue.leases.forget_files(mine)

    def _new_url(self) -> str:
        return f"{self._folder}/{os.urandom(16).hex()}"


async def _bounded(work: Callable[[], T]) -> T:
    async with asyncio.timeout(_TIMEOUT):
        return await in_background(work)


def _remove(url: str) -> None:
    system, path = blobs.filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)
