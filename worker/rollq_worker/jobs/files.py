"""The worker's side of the fsspec store: writing large records there, and reading checkpoints back."""

import asyncio
import logging
import os
import time
from pathlib import Path
from urllib.parse import quote

from rollq_schemas import blobs
from rollq_schemas.codec.parts import Buffer, Payload
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import describe, redact
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

# A file's name is in hexadecimal digits: the queue's prefix, a tag of its worker, and that worker's count of files.
PREFIX_DIGITS, TAG_DIGITS, COUNT_DIGITS = 10, 12, 10
_TRANSFERS_AT_ONCE = 8
_PAUSES_BETWEEN_TRIES = (0.1, 0.5, 1.5)
_SUSPECT_SECONDS = 5.0


def _folder(store: str, queue: str) -> str:
    root = store.removeprefix("file://").rstrip("/")
    root = root if "://" in root or not root else f"file://{Path(root).expanduser().absolute()}"
    # The names . and .. would lead out of a folder of their own.
    name = queue.replace(".", "%2E") if queue in (".", "..") else quote(queue, safe="")
    return root and f"{root}/{name.replace('%', '_')}"


class FileStore:
    def __init__(self, settings: Settings) -> None:
        self.folder = _folder(settings.store, settings.queue)
        self.prefix, self._tag = os.urandom(PREFIX_DIGITS // 2).hex(), os.urandom(TAG_DIGITS // 2).hex()
        self.failure: str | None = None
        """Why the store cannot be written. Records go to Redis until `probe` has succeeded."""
        self._threshold = settings.store_above
        self._count = 0
        self._unsettled: dict[str, None] = {}
        self._writing: set[Pulse] = set()
        self._room = asyncio.Semaphore(_TRANSFERS_AT_ONCE)

    @property
    def problem(self) -> str | None:
        if self.failure is not None:
            cause = f"fails ({self.failure}), so large records go through Redis"
        elif any(time.monotonic() - pulse.at > _SUSPECT_SECONDS for pulse in self._writing):
            cause = "does not answer, so large records wait"
        else:
            return None
        return f"its store {redact(self.folder)} {cause}; check the store and its credentials"

    @property
    def oldest_upload(self) -> str:
        """Every earlier file of this worker is recorded in Redis, or never will be."""
        return next(iter(self._unsettled), self._url(self._count)).rpartition("/")[2] if self.folder else ""

    def takes(self, size: int) -> bool:
        return bool(self.folder) and size >= self._threshold

    async def check(self, queue: Queue) -> None:
        if self.folder:
            self.prefix = await queue.files.prefix(self.prefix)
            try:
                await self.probe()
            except Exception as error:
                raise StartupError(f"cannot write to --store {redact(self.folder)}: {describe(error)}") from error

    async def probe(self) -> None:
        _, url = await self._write(b"rollq", make_folder=True)
        if self.failure is not None:
            log.warning("the store works again")
        self.failure = None
        await self.delete(url)

    async def offload(self, payload: Payload) -> tuple[Payload, str | None]:
        """A pointer and its file, to `settle` or `delete` later. If the store fails, the payload itself and None."""
        if not self.takes(len(payload)):
            return payload, None
        async with self._room:
            for tries, pause in enumerate([*_PAUSES_BETWEEN_TRIES, None]):
                if self.failure is not None:
                    break
                try:
                    return await self._write(payload, make_folder=tries > 0)
                except Exception as error:
                    if pause is not None and not isinstance(error, TimeoutError):
                        await asyncio.sleep(pause)
                    elif self.failure is None:
                        self.failure = describe(error)
                        log.warning("%s", self.problem)
        return payload, None

    def settle(self, url: str | None) -> None:
        self._unsettled.pop(url or "", None)

    async def delete(self, url: str) -> bool:
        """Anyone can write to Redis, so a worker deletes only what a worker could have written."""
        self.settle(url)
        if not blobs.is_within(url, self.folder):
            return False
        try:
            await blobs.remove(url)
        except Exception as error:
            log.warning("cannot delete %s: %s", redact(url), describe(error))
            return False
        return True

    async def resolve(self, payload: Buffer) -> Buffer:
        if not blobs.is_pointer(payload):
            return payload
        pointer = blobs.decode_pointer(payload)
        if not blobs.is_within(pointer.url, self.folder):
            raise CorruptRecord(f"{redact(pointer.url)} is outside this worker's --store")
        async with self._room:
            for pause in _PAUSES_BETWEEN_TRIES:
                try:
                    return await blobs.read(pointer, Pulse())
                except RollqError:
                    raise
                except Exception as error:
                    cause = describe(error)
                    if isinstance(error, TimeoutError):
                        break
                await asyncio.sleep(pause)
        raise RollqError(f"cannot read {redact(pointer.url)} ({cause})")

    async def _write(self, payload: Payload, *, make_folder: bool) -> tuple[bytes, str]:
        # Each try has a new name, because one that timed out may still be writing.
        url, self._count = self._url(self._count), self._count + 1
        self._unsettled[url] = None
        self._writing.add(pulse := Pulse())
        try:
            return await blobs.write(url, payload, pulse, make_folder=make_folder), url
        except BaseException:
            self.settle(url)
            raise
        finally:
            self._writing.remove(pulse)

    def _url(self, count: int) -> str:
        return f"{self.folder}/{self.prefix}{self._tag}{count:0{COUNT_DIGITS}x}"
