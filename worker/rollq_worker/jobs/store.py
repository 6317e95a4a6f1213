"""The worker's side of the fsspec store: it writes large records there, reads checkpoints back, and keeps it tidy.

A file's name holds the queue's prefix, a tag of its worker, and that worker's count of files. Heartbeats report each
worker's oldest upload that is still under way, so any worker can tell which files will never be recorded in Redis.
"""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path
from urllib.parse import quote

from rollq_schemas import blobs
from rollq_schemas.codec.envelope import Buffer, Payload
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Pulse, wait_for_event
from rollq_schemas.text import describe, redact
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

# These are the hexadecimal digits of the three parts of a file's name.
_PREFIX_DIGITS, _TAG_DIGITS, _COUNT_DIGITS = 10, 12, 10
_WORKER_DIGITS = _PREFIX_DIGITS + _TAG_DIGITS
# Stores are slow for one request and fast for several, and each transfer holds a record in memory.
_TRANSFERS_AT_ONCE = 8
_PAUSES_BETWEEN_TRIES = (0.1, 0.5, 1.5)
# Status names a store that has been silent for this long, well before the transfer times out.
_SUSPECT_SECONDS = 5.0
_PROBE_SECONDS, _LISTING_SECONDS = 2.0, 300.0


def _folder(store: str, queue: str) -> str:
    root = store.removeprefix("file://").rstrip("/")
    root = root if "://" in root or not root else f"file://{Path(root).expanduser().absolute()}"
    # The names . and .. would lead out of a folder of their own.
    name = queue.replace(".", "%2E") if queue in (".", "..") else quote(queue, safe="")
    return root and f"{root}/{name.replace('%', '_')}"


class FileStore:
    def __init__(self, settings: Settings) -> None:
        self.folder = _folder(settings.store, settings.queue)
        self.prefix, self._tag = os.urandom(_PREFIX_DIGITS // 2).hex(), os.urandom(_TAG_DIGITS // 2).hex()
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
        return f"{self.folder}/{self.prefix}{self._tag}{count:0{_COUNT_DIGITS}x}"


class Janitor:
    """Deletes the files of forgotten jobs, and those that no job came to own. Heartbeats share out the chores."""

    def __init__(self, queue: Queue, store: FileStore) -> None:
        self._queue, self._store = queue, store
        self._trash: list[str] = []
        self._should_sweep = self._awaits_chores = False
        self._called = asyncio.Event()

    def volunteer(self) -> bool:
        """Whether the next heartbeat should ask for chores. `assign` takes its answer."""
        self._awaits_chores = bool(self._store.folder) and self._store.failure is None and not self._called.is_set()
        return self._awaits_chores

    def assign(self, trash: list[bytes], sweep: bool) -> None:
        self._awaits_chores = False
        if trash or sweep:
            self._trash, self._should_sweep = [url.decode(errors="replace") for url in trash], sweep
            self._called.set()

    async def run(self) -> None:
        while self._store.folder:
            await wait_for_event(self._called, _PROBE_SECONDS)
            if self._store.failure is not None:
                # `failure` has the cause already.
                with contextlib.suppress(Exception):
                    await self._store.probe()
            if self._called.is_set():
                await self._queue.files.return_to_trash(await self._delete(self._trash))
                self._trash = []
                if self._should_sweep:
                    await self._delete(await self._orphans())
                self._called.clear()

    async def last_round(self, seconds: float) -> None:
        """Empty the trash before leaving, since no worker may come after this one."""
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(seconds if self._store.failure is None else 0):
                await self._delete(self._trash)
                while self._store.folder and (urls := await self._queue.files.peek_at_trash()):
                    if not (deleted := {*urls}.difference(await self._delete(urls))):
                        break
                    await self._queue.files.forget_trash(list(deleted))
                # A heartbeat that was cut short may have taken files off the list, and only a search finds those.
                if self._awaits_chores:
                    await self._delete(await self._orphans())

    async def _delete(self, urls: list[str]) -> list[str]:
        """Returns those that are still there."""
        left = []
        for start in range(0, len(urls), _TRANSFERS_AT_ONCE):
            some = urls[start : start + _TRANSFERS_AT_ONCE]
            outcomes = await asyncio.gather(*map(self._store.delete, some))
            left += [url for url, is_deleted in zip(some, outcomes, strict=True) if not is_deleted]
        return left

    async def _orphans(self) -> list[str]:
        """The three looks must come in this order, so that a file which is recorded meanwhile is seen to be owned."""
        folder, prefix = self._store.folder, self._store.prefix
        # If Redis has lost the prefix, this gives it back, and with it the files that were written under it.
        await self._queue.files.prefix(prefix)
        try:
            names = await blobs.names_in(folder, _LISTING_SECONDS)
        except Exception as error:
            log.warning("cannot list the store, so files that nobody owns stay there: %s", describe(error))
            return []
        oldest = {name[:_WORKER_DIGITS]: name for name in await self._queue.files.uploads()}
        ours = (name for name in names if name.startswith(prefix) and len(name) == _WORKER_DIGITS + _COUNT_DIGITS)
        settled = [name for name in ours if name[:_WORKER_DIGITS] not in oldest or name < oldest[name[:_WORKER_DIGITS]]]
        return await self._queue.files.unrecorded([f"{folder}/{name}" for name in settled])
