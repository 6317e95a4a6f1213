"""Getting publications onto local disk, checked, while the worker goes on serving."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rollq_schemas.control import Publication
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Pulse, Supervisor, in_background
from rollq_schemas.status import UpdateCost
from rollq_schemas.text import describe, redact
from rollq_schemas.weights.files import UPDATE_FILES
from rollq_worker.control import sources
from rollq_worker.control.downloads import Meter
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.staging import Stage, is_staged
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Refused
from rollq_worker.settings import Settings

# Even a refused fetch is tried again from time to time, because a store may come back.
RETRY_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_REMEMBERED = 256

Check = Callable[[Path], None]


class Arrival(NamedTuple):
    """How a publication came to this worker."""

    bytes: int
    began: float
    ended: float

    def cost(self, load_began: float) -> UpdateCost:
        """Of the update, whose load has just ended."""
        return UpdateCost(
            bytes=self.bytes,
            fetch_seconds=self.ended - self.began,
            wait_seconds=max(0.0, load_began - self.ended),
            load_seconds=time.monotonic() - load_began,
        )


class Fetched(NamedTuple):
    local: LocalCopy
    arrival: Arrival


class _Misfit(Refused):
    """The files are those that were published, so waiting for them would change nothing."""


class Fetcher:
    def __init__(
        self, queue: Queue, view: ControlView, scratch: Path, stage: Stage, settings: Settings, tasks: Supervisor
    ) -> None:
        self._queue, self._view, self._scratch, self._stage, self._spawn = queue, view, scratch, stage, tasks.spawn
        self._timeout, self._patience = settings.load_timeout, settings.fetch_patience
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._ready: dict[str, Fetched] = {}
        self._failures: dict[str, tuple[int, float]] = {}
        self._failing_since: dict[str, float] = {}
        """This outlasts `forget`, or a record that reverts through several bad versions would wait for each anew."""

    def get(self, publication: Publication, check: Check, *, is_adapter: bool = False) -> Fetched | None:
        """The local copy if it is ready. Otherwise it is fetched, and the view hears how that ends."""
        id = publication.weights_id
        due = self._failures.get(id, (0, 0.0))[1] <= time.monotonic()
        if id not in self._ready and id not in self._tasks and due:
            self._tasks[id] = self._spawn(self._fetch(publication, check, is_adapter))
        return self._ready.get(id)

    def holding(self, publication: Publication, local: LocalCopy) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep other workers from patching these base weights during their load. It may raise `MovedOn`."""
        return self._stage.holding(publication, local) if is_staged(publication) else contextlib.nullcontext()

    def forget(self, weights_id: str) -> None:
        if task := self._tasks.pop(weights_id, None):
            task.cancel()
        self._ready.pop(weights_id, None)
        self._failures.pop(weights_id, None)
        self._view.retrying.pop(weights_id, None)
        if (self._scratch / weights_id).exists():
            self._spawn(asyncio.to_thread(shutil.rmtree, self._discard(weights_id), True))

    def keep_only(self, ids: Collection[str]) -> None:
        for id in {*self._tasks, *self._ready, *self._failures}.difference(ids):
            self.forget(id)

    def _discard(self, weights_id: str) -> Path:
        # The folder is renamed at once, because the same id may be fetched again before the files are gone.
        return (self._scratch / weights_id).rename(self._scratch / f"old-{time.monotonic_ns()}")

    async def _fetch(self, publication: Publication, check: Check, is_adapter: bool) -> None:
        id, began, meter = publication.weights_id, time.monotonic(), Meter()
        try:
            async with asyncio.timeout(self._timeout):
                local = await self._patiently(publication, check, is_adapter, meter)
        except Exception as error:
            count = self._failures.get(id, (0, 0.0))[0]
            self._failures[id] = count + 1, time.monotonic() + RETRY_SECONDS * min(2**count, 60)
            late = Refused(f"fetching it took longer than --load-timeout ({self._timeout:g} s)")
            self._view.refuse(id, late if isinstance(error, TimeoutError) else error, final=False)
        else:
            # What is not downloaded is read from where it lies, which is as much traffic on a network file system.
            size = sum(meter.blocks) if is_staged(publication) else sum(size for _, size, _ in local.stamp)
            self._ready[id] = Fetched(local, Arrival(size, began, time.monotonic()))
            self._view.refused.pop(id, None)
            self._failing_since.pop(id, None)
        self._view.retrying.pop(id, None)
        self._tasks.pop(id, None)
        self._view.changed.set()

    async def _patiently(self, publication: Publication, check: Check, is_adapter: bool, meter: Meter) -> LocalCopy:
        """On a network file system a file may appear late or grow for a while, and a store may fail for a moment."""
        id, pause = publication.weights_id, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._pinned(publication, check, is_adapter, meter)
            except Exception as error:
                since = self._failing_since.setdefault(id, time.monotonic())
                if len(self._failing_since) > _REMEMBERED:
                    del self._failing_since[next(iter(self._failing_since))]
                if isinstance(error, _Misfit) or time.monotonic() >= since + self._patience:
                    raise
                self._view.note_retry(id, error)
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))

    async def _pinned(self, publication: Publication, check: Check, is_adapter: bool, meter: Meter) -> LocalCopy:
        id, source = publication.weights_id, publication.source or ""
        is_vouched_for = publication.checksum is not None or publication.chain is not None

        def checked(local: LocalCopy) -> LocalCopy:
            try:
                check(local.folder)
            except Exception as error:
                raise (_Misfit(describe(error)) if is_vouched_for else error) from None
            return local

        fetch = partial(
            sources.fetch, source, into=self._scratch / id, files=UPDATE_FILES, copy=is_adapter, meter=meter
        )
        if uses_stage := is_staged(publication) and not is_adapter:
            wanted_at = partial(self._view.epoch_if_wanted, id)
            local = await self._stage.fetch(publication, wanted_at, meter, lambda copy: checked(sources.inspect(copy)))
        else:
            local = await in_background(fetch, self._view.control.pins.get(id))
            if publication.checksum is not None:
                # The pulse ends the reading once a newer publication has made it useless.
                pulse, what = Pulse(), (local.folder, publication.checksum, redact(source))
                await pulse.watch(self._timeout, sources.check_checksum, *what, pulse.beat)
            await in_background(checked, local)
        pin = await self._queue.control.pin_source(id, local.pin)
        if pin != local.pin and "@" in pin:
            # The Hub branch has moved since another worker's download, so fetch the commit that it got.
            local = await in_background(fetch, pin)
        if local.fingerprint != pin.partition("@")[0]:
            if uses_stage:
                self._stage.doubt()
            raise Refused(
                f"{redact(source)} has changed since version {publication.version} was published from it; "
                "give each version its own folder"
            )
        return local
