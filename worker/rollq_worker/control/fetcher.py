"""Getting weight versions ready to load, checked, while the worker goes on serving.

Deltas that follow the engine's weights go to the engine, if it can take them in place. Other base weights that come as
deltas or from a URL are staged in the node's cache. A folder or a Hub id is loaded from where it lies.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollq_schemas.control import WeightVersion
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Supervisor, in_background
from rollq_schemas.status import UpdateCost
from rollq_schemas.text import describe, redact
from rollq_schemas.weights import UPDATE_FILES
from rollq_worker.control import sources
from rollq_worker.control.cache import Entry, WeightCache
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.staging import Staging, key_of, steps_of
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import InPlace, Refused
from rollq_worker.engines.shards import stamp_of
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

# The pause between two tries is as long as they have been failing, within these bounds.
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.1, 1.0
# Even refused weights are fetched again, because a store may come back. The rest before that grows in the same way, but
# only to a multiple of what the fetch took. So a missing file is looked for often, and a damaged one downloaded seldom.
_LEAST_REST_SECONDS, _MOST_REST_SECONDS, _REST_FACTOR = 5.0, 300.0, 10
# So many failing weights ids are remembered, which is far more than a record can revert through.
_REMEMBERED = 256

Check = Callable[[Path], None]


class Base(NamedTuple):
    """An engine that may take deltas in place, and the key of the weights that it has loaded."""

    engine: InPlace
    key: str


@dataclass
class Arrival:
    """How a weight version came to this worker."""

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


@dataclass
class Fetched(Arrival):
    ready: LocalCopy | Base
    """A checkpoint, or the weights for which the engine has prepared the changes."""
    entry: Entry | None = None
    """Until the load, it keeps other workers from patching or removing a checkpoint in the cache."""


class _Unloadable(Refused):
    """The files are those that were published, so waiting for them would change nothing."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(describe(cause))
        self.code = cause.code if isinstance(cause, Refused) else None


class Fetcher:
    def __init__(
        self, queue: Queue, view: ControlView, scratch: Path, cache: WeightCache, settings: Settings, tasks: Supervisor
    ) -> None:
        self._queue, self._view, self._scratch, self._cache, self._spawn = queue, view, scratch, cache, tasks.spawn
        self._timeout, self._retry_for = settings.load_timeout, settings.fetch_patience
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._ready: dict[str, Fetched] = {}
        self._asked: WeightVersion | None = None
        self._failing_since: dict[str, float] = {}
        """This outlasts `forget`, or a record that reverts through several bad versions would wait for each anew."""
        self._why_reloads: str | None = None

    def get(
        self, weights: WeightVersion, check: Check, base: Base | None = None, *, is_adapter: bool = False
    ) -> Fetched | None:
        """The weights if they are ready. Otherwise they are fetched, and the view hears how that ends."""
        fetched = self._ready.get(id := weights.weights_id)
        if fetched and isinstance(fetched.ready, Base) and fetched.ready != base:
            self.forget(id)
        if not is_adapter:
            if self._asked and self._asked.weights_id == id and self._asked.locations() != weights.locations():
                # The publisher has written lost files anew, so what went wrong with the old ones no longer counts.
                self.forget(id)
                for notes in (self._view.refused, self._failing_since):
                    notes.pop(id, None)
            self._asked = weights
        if id not in self._ready and id not in self._tasks:
            self._tasks[id] = self._spawn(self._fetch(weights, check, base, is_adapter))
        return self._ready.get(id)

    def forget(self, weights_id: str) -> None:
        if task := self._tasks.pop(weights_id, None):
            task.cancel()
        if (fetched := self._ready.pop(weights_id, None)) and fetched.entry:
            fetched.entry.lock.close()
        self._view.retrying.pop(weights_id, None)
        if (folder := self._scratch / weights_id).exists():
            # The folder is renamed at once, because the same id may be fetched again before the files are gone.
            old = folder.rename(self._scratch / f"old-{time.monotonic_ns()}")
            self._spawn(asyncio.to_thread(shutil.rmtree, old, True))

    def keep_only(self, ids: Collection[str]) -> None:
        for id in {*self._tasks, *self._ready}.difference(ids):
            self.forget(id)

    async def _fetch(self, weights: WeightVersion, check: Check, base: Base | None, is_adapter: bool) -> None:
        """After a refusal this waits before it ends, because the next `get` begins again."""
        id, view, began = weights.weights_id, self._view, time.monotonic()
        try:
            async with asyncio.timeout(self._timeout) as limit:
                fetched = await self._with_retries(weights, check, base, is_adapter)
        except Exception as error:
            late = Refused(f"fetching it took longer than --load-timeout ({self._timeout:g} s)")
            view.refuse(id, late if limit.expired() else error, final=False)
            now = time.monotonic()
            rest = min(now - self._failing_since.get(id, began), _REST_FACTOR * (now - began), _MOST_REST_SECONDS)
            await asyncio.sleep(max(_LEAST_REST_SECONDS, rest))
        else:
            self._ready[id] = fetched
            for notes in (view.refused, view.retrying, self._failing_since):
                notes.pop(id, None)
        del self._tasks[id]
        view.changed.set()

    async def _with_retries(self, weights: WeightVersion, check: Check, base: Base | None, is_adapter: bool) -> Fetched:
        """On a network file system a file may appear late or grow for a while, and a store may fail for a moment."""
        id, began, staging = weights.weights_id, time.monotonic(), Staging(self._cache, weights)
        while True:
            try:
                if base and await self._prepare_in_place(weights, base, staging):
                    return Fetched(sum(staging.arrived), began, time.monotonic(), base)
                local, entry = await self._checkpoint(weights, check, is_adapter, staging)
                # A folder is read from where it lies, which on a network file system is as much traffic as a download.
                size = sum(staging.arrived) if entry else sum(size for _, size, _ in local.stamp)
                return Fetched(size, began, time.monotonic(), local, entry)
            except Exception as error:
                failing = time.monotonic() - self._failing_since.setdefault(id, time.monotonic())
                if len(self._failing_since) > _REMEMBERED:
                    del self._failing_since[next(iter(self._failing_since))]
                if isinstance(error, _Unloadable) or failing >= self._retry_for:
                    raise
                self._view.note_retry(id, error)
            await asyncio.sleep(min(max(_LEAST_PAUSE_SECONDS, failing), _MOST_PAUSE_SECONDS))

    async def _prepare_in_place(self, weights: WeightVersion, base: Base, staging: Staging) -> bool:
        if (chain := weights.chain) is None or (applied := steps_of(chain).get(base.key)) is None:
            return False
        with contextlib.ExitStack() as held:
            if (files := await staging.deltas(chain, applied, held)) is None:
                return False
            if (reason := await base.engine.prepare_deltas(files)) is None:
                await staging.tidy()
            elif reason != self._why_reloads:
                log.info("the engine reloads all weights for a delta, because %s", reason)
        self._why_reloads = reason
        return reason is None

    async def _checkpoint(
        self, weights: WeightVersion, check: Check, is_adapter: bool, staging: Staging
    ) -> tuple[LocalCopy, Entry | None]:
        if is_adapter or (weights.chain is None and "://" not in (weights.source or "")):
            identity = self._view.control.fingerprints.get(weights.weights_id)
            local = await self._from_source(weights, identity, is_adapter)
            if weights.checksum is not None and not is_adapter:
                await staging.verify(local, weights.checksum)
                await staging.tidy()
            return await self._checked(weights, local, check, is_adapter), None
        await staging.tidy(only_turns=True)
        entry = await staging.checkpoint()
        try:
            await staging.tidy()
            # A chain's checksums and hashes have judged its copy, so that needs no fingerprint.
            local = LocalCopy(entry.folder, "", stamp_of(entry.folder))
            local = local if weights.chain else await in_background(sources.inspect, entry.folder)
            return await self._checked(weights, local, check, False), entry
        except BaseException as error:
            entry.lock.close()
            # Nothing says that a foreign checkpoint was whole when it came, so the next try downloads it again.
            if isinstance(error, Exception) and not (weights.checksum or weights.chain):
                await in_background(self._cache.discard, key_of(weights))
            raise

    async def _from_source(self, weights: WeightVersion, identity: str | None, is_adapter: bool) -> LocalCopy:
        """An adapter's files are copied, because its folder may go while it is still needed."""
        source = weights.source or ""
        if not is_adapter or ("://" not in source and sources.needs_download(source)):
            return await in_background(sources.fetch, source, identity, UPDATE_FILES)
        url = source if "://" in source else str(Path(source).expanduser().absolute())
        into = self._scratch / weights.weights_id
        await in_background(shutil.rmtree, into, True)
        # The engine judges an empty folder, and the simulated one takes it.
        names = await sources.list_files(url, UPDATE_FILES, may_be_empty="://" not in source)
        await sources.download(url, names, into, [])
        if weights.checksum is not None:
            await in_background(sources.check_checksum, into, weights.checksum, redact(source))
        return await in_background(sources.inspect, into)

    async def _checked(self, weights: WeightVersion, local: LocalCopy, check: Check, is_adapter: bool) -> LocalCopy:
        try:
            await in_background(check, local.folder)
        except Exception as error:
            raise (_Unloadable(error) if weights.checksum or weights.chain else error) from None
        if weights.chain is not None:
            return local
        identity = await self._queue.control.record_fingerprint(weights.weights_id, local.identity)
        if identity != local.identity and "@" in identity:
            # The Hub branch has moved since another worker's download, so fetch the commit that it got.
            local = await self._from_source(weights, identity, is_adapter)
        if local.fingerprint != identity.partition("@")[0]:
            raise Refused(
                f"{redact(weights.source or '')} has changed since version {weights.version} was published from it; "
                "give each version its own folder"
            )
        return local
