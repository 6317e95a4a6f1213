"""Keeps the store tidy: it deletes the files of forgotten jobs, and files that no job ever came to own."""

import asyncio
import contextlib
import logging

from rollq_schemas import blobs
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.text import describe
from rollq_worker.jobs.files import COUNT_DIGITS, PREFIX_DIGITS, TAG_DIGITS, FileStore

log = logging.getLogger("rollq")

_DELETIONS_AT_ONCE = 8
_PROBE_SECONDS = 2.0
_LISTING_SECONDS = 300.0
_WORKER_DIGITS = PREFIX_DIGITS + TAG_DIGITS


class Janitor:
    """Heartbeats hand each chore to one worker of the fleet."""

    def __init__(self, queue: Queue, files: FileStore) -> None:
        self._queue, self._files = queue, files
        self._trash: list[str] = []
        self._should_sweep = self._awaits_chores = False
        self._called = asyncio.Event()

    def volunteer(self) -> bool:
        """Whether the next heartbeat should ask for chores. `assign` takes its answer."""
        self._awaits_chores = bool(self._files.folder) and self._files.failure is None and not self._called.is_set()
        return self._awaits_chores

    def assign(self, trash: list[bytes], sweep: bool) -> None:
        self._awaits_chores = False
        if trash or sweep:
            self._trash, self._should_sweep = [url.decode(errors="replace") for url in trash], sweep
            self._called.set()

    async def run(self) -> None:
        while self._files.folder:
            await wait_for_event(self._called, _PROBE_SECONDS)
            if self._files.failure is not None:
                # `failure` has the cause already.
                with contextlib.suppress(Exception):
                    await self._files.probe()
            if self._called.is_set():
                await self._queue.files.return_to_trash(await self._delete(self._trash))
                self._trash = []
                if self._should_sweep:
                    await self._delete(await self._orphans())
                self._called.clear()

    async def last_round(self, seconds: float) -> None:
        """Empty the trash before leaving, since no worker may come after this one."""
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(seconds if self._files.failure is None else 0):
                await self._delete(self._trash)
                while self._files.folder and (urls := await self._queue.files.peek_at_trash()):
                    if not (deleted := {*urls}.difference(await self._delete(urls))):
                        break
                    await self._queue.files.forget_trash(list(deleted))
                # A heartbeat that was cut short may have taken files off the list, and only a search finds those.
                if self._awaits_chores:
                    await self._delete(await self._orphans())

    async def _delete(self, urls: list[str]) -> list[str]:
        """Returns those that are still there."""
        left = []
        for start in range(0, len(urls), _DELETIONS_AT_ONCE):
            some = urls[start : start + _DELETIONS_AT_ONCE]
            outcomes = await asyncio.gather(*map(self._files.delete, some))
            left += [url for url, is_deleted in zip(some, outcomes, strict=True) if not is_deleted]
        return left

    async def _orphans(self) -> list[str]:
        """The three looks must come in this order, so that a file which is recorded meanwhile is seen to be owned."""
        folder, prefix = self._files.folder, self._files.prefix
        # If Redis has lost the prefix, this gives it back, and with it the files that were written under it.
        await self._queue.files.prefix(prefix)
        try:
            names = await blobs.names_in(folder, _LISTING_SECONDS)
        except Exception as error:
            log.warning("cannot list the store, so files that nobody owns stay there: %s", describe(error))
            return []
        oldest = {name[:_WORKER_DIGITS]: name for name in await self._queue.files.uploads()}
        ours = (name for name in names if name.startswith(prefix) and len(name) == _WORKER_DIGITS + COUNT_DIGITS)
        settled = [name for name in ours if name[:_WORKER_DIGITS] not in oldest or name < oldest[name[:_WORKER_DIGITS]]]
        return await self._queue.files.unrecorded([f"{folder}/{name}" for name in settled])
