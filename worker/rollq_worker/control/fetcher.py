"""Getting publications onto local disk, checked, while the worker goes on serving."""

import asyncio
import shutil
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from rollq_schemas.control import Publication
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Supervisor, in_background
from rollq_schemas.text import redact
from rollq_worker.control import sources
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import WEIGHT_FILES

# A failed fetch is tried again, because a store may be down for a moment or a checkpoint still on its way.
RETRY_SECONDS = 5.0


class Fetcher:
    def __init__(self, queue: Queue, view: ControlView, scratch: Path, timeout: float, tasks: Supervisor) -> None:
        self._queue, self._view, self._scratch, self._timeout, self._spawn = queue, view, scratch, timeout, tasks.spawn
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._ready: dict[str, LocalCopy] = {}
        self._failures: dict[str, tuple[int, float]] = {}

    def get(self, publication: Publication, check: Callable[[Path], None], *, copy: bool = False) -> LocalCopy | None:
        """The local copy if it is ready. Otherwise it is fetched, and the view hears how that ends."""
        id = publication.weights_id
        due = self._failures.get(id, (0, 0.0))[1] <= time.monotonic()
        if id not in self._ready and id not in self._tasks and due:
            self._tasks[id] = self._spawn(self._fetch(publication, check, copy))
        return self._ready.get(id)

    def forget(self, weights_id: str) -> None:
        if task := self._tasks.pop(weights_id, None):
            task.cancel()
        self._ready.pop(weights_id, None)
        self._failures.pop(weights_id, None)
        if (self._scratch / weights_id).exists():
            self._spawn(asyncio.to_thread(shutil.rmtree, self._discard(weights_id), True))

    def keep_only(self, ids: Collection[str]) -> None:
        for id in {*self._tasks, *self._ready, *self._failures}.difference(ids):
            self.forget(id)

    def _discard(self, weights_id: str) -> Path:
        # The folder is renamed at once, because the same id may be fetched again before the files are gone.
        return (self._scratch / weights_id).rename(self._scratch / f"old-{time.monotonic_ns()}")

    async def _fetch(self, publication: Publication, check: Callable[[Path], None], copy: bool) -> None:
        id = publication.weights_id
        try:
            async with asyncio.timeout(self._timeout):
                self._ready[id] = await self._pinned(publication, check, copy)
        except Exception as error:
            count = self._failures.get(id, (0, 0.0))[0]
            self._failures[id] = count + 1, time.monotonic() + RETRY_SECONDS * min(2**count, 60)
            late = Refused(f"fetching it took longer than --load-timeout ({self._timeout:g} s)")
            self._view.refuse(id, late if isinstance(error, TimeoutError) else error, final=False)
        else:
            self._view.refused.pop(id, None)
        self._tasks.pop(id, None)
        self._view.changed.set()

    async def _pinned(self, publication: Publication, check: Callable[[Path], None], copy: bool) -> LocalCopy:
        id, source = publication.weights_id, publication.source
        assert source is not None
        fetch = partial(sources.fetch, source, into=self._scratch / id, files=WEIGHT_FILES, copy=copy)
        local = await in_background(fetch, self._view.control.pins.get(id))
        await in_background(check, local.folder)
        pin = await self._queue.control.pin_source(id, local.pin)
        if pin != local.pin and "@" in pin:
            # The Hub branch has moved since another worker's download, so fetch the commit that it got.
            local = await in_background(fetch, pin)
        if local.fingerprint != pin.partition("@")[0]:
            raise Refused(
                f"{redact(source)} has changed since version {publication.version} was published from it; "
                "give each version its own folder"
            )
        return local
