"""Getting weight versions onto local disk, checked, while the worker goes on serving.

Base weights that come as deltas or from a URL go into the node's `Stage`. All others come through `sources.fetch`.
A delta is applied to files and not to the running engine, so it needs no code for particular models or kernels, and
goes through the same checked load as any checkpoint.
"""

import asyncio
import contextlib
import fcntl
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from rollq_schemas.control import Chain, Link, WeightVersion
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import Pulse, Supervisor, in_background, to_its_end
from rollq_schemas.status import UpdateCost
from rollq_schemas.text import describe, redact
from rollq_schemas.weights import SILENCE_SECONDS, UPDATE_FILES, checksum_of, delta, hash_file
from rollq_worker.control import sources
from rollq_worker.control.sources import LocalCopy, check_checksum
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import extents, stamp_of
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

# The pause between two tries is as long as they have been failing, within these bounds.
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.1, 1.0
# Even refused weights are fetched again, because a store may come back. The rest before that grows in the same way, but
# only to a multiple of what the fetch took. So a missing file is looked for often, and a damaged one downloaded seldom.
_LEAST_REST_SECONDS, _MOST_REST_SECONDS, _REST_FACTOR = 5.0, 300.0, 10
# So many failing weights ids are remembered, which is far more than a record can revert through.
_REMEMBERED = 256
# A file lock cannot be awaited, so it is tried this often. An engine that stands still waits for it only briefly.
_POLL_SECONDS, _LOAD_LOCK_SECONDS = 0.01, 1.0

Check = Callable[[Path], None]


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
    local: LocalCopy


class MovedOn(RollqError):
    """The stage no longer holds what was fetched, so it has to be fetched again."""


class _Unloadable(Refused):
    """The files are those that were published, so waiting for them would change nothing."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(describe(cause))
        self.code = cause.code if isinstance(cause, Refused) else None


class Fetcher:
    def __init__(
        self, queue: Queue, view: ControlView, scratch: Path, stage: "Stage", settings: Settings, tasks: Supervisor
    ) -> None:
        self._queue, self._view, self._scratch, self._stage, self._spawn = queue, view, scratch, stage, tasks.spawn
        self._timeout, self._retry_for = settings.load_timeout, settings.fetch_patience
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._ready: dict[str, Fetched] = {}
        self._failing_since: dict[str, float] = {}
        """This outlasts `forget`, or a record that reverts through several bad versions would wait for each anew."""

    def get(self, weights: WeightVersion, check: Check, *, is_adapter: bool = False) -> Fetched | None:
        """The local copy if it is ready. Otherwise it is fetched, and the view hears how that ends."""
        if (id := weights.weights_id) not in self._ready and id not in self._tasks:
            self._tasks[id] = self._spawn(self._fetch(weights, check, is_adapter))
        return self._ready.get(id)

    def holding(self, weights: WeightVersion, local: LocalCopy) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep other workers from patching these base weights during their load. It may raise `MovedOn`."""
        return self._stage.holding(weights, local) if _is_staged(weights) else contextlib.nullcontext()

    def forget(self, weights_id: str) -> None:
        if task := self._tasks.pop(weights_id, None):
            task.cancel()
        self._ready.pop(weights_id, None)
        self._view.retrying.pop(weights_id, None)
        if (folder := self._scratch / weights_id).exists():
            # The folder is renamed at once, because the same id may be fetched again before the files are gone.
            old = folder.rename(self._scratch / f"old-{time.monotonic_ns()}")
            self._spawn(asyncio.to_thread(shutil.rmtree, old, True))

    def keep_only(self, ids: Collection[str]) -> None:
        for id in {*self._tasks, *self._ready}.difference(ids):
            self.forget(id)

    async def _fetch(self, weights: WeightVersion, check: Check, is_adapter: bool) -> None:
        """After a refusal this waits before it ends, because the next `get` begins again."""
        id, view, began = weights.weights_id, self._view, time.monotonic()
        try:
            async with asyncio.timeout(self._timeout) as limit:
                local, size = await self._with_retries(weights, check, is_adapter)
        except Exception as error:
            late = Refused(f"fetching it took longer than --load-timeout ({self._timeout:g} s)")
            view.refuse(id, late if limit.expired() else error, final=False)
            now = time.monotonic()
            rest = min(now - self._failing_since.get(id, began), _REST_FACTOR * (now - began), _MOST_REST_SECONDS)
            await asyncio.sleep(max(_LEAST_REST_SECONDS, rest))
        else:
            self._ready[id] = Fetched(size, began, time.monotonic(), local)
            for notes in (view.refused, view.retrying, self._failing_since):
                notes.pop(id, None)
        del self._tasks[id]
        view.changed.set()

    async def _with_retries(self, weights: WeightVersion, check: Check, is_adapter: bool) -> tuple[LocalCopy, int]:
        """On a network file system a file may appear late or grow for a while, and a store may fail for a moment."""
        id, arrived = weights.weights_id, list[int]()
        while True:
            try:
                return await self._try(weights, check, is_adapter, arrived)
            except Exception as error:
                failing = time.monotonic() - self._failing_since.setdefault(id, time.monotonic())
                if len(self._failing_since) > _REMEMBERED:
                    del self._failing_since[next(iter(self._failing_since))]
                if isinstance(error, _Unloadable) or failing >= self._retry_for:
                    raise
                self._view.note_retry(id, error)
            await asyncio.sleep(min(max(_LEAST_PAUSE_SECONDS, failing), _MOST_PAUSE_SECONDS))

    async def _try(
        self, weights: WeightVersion, check: Check, is_adapter: bool, arrived: list[int]
    ) -> tuple[LocalCopy, int]:
        """Returns the checked copy, and the bytes that have moved for it."""
        id, source = weights.weights_id, weights.source or ""

        def checked(folder: Path) -> None:
            try:
                check(folder)
            except Exception as error:
                raise (_Unloadable(error) if weights.checksum or weights.chain else error) from None

        fetch = partial(sources.fetch, source, into=self._scratch / id, files=UPDATE_FILES, copy=is_adapter)
        if uses_stage := _is_staged(weights) and not is_adapter:
            local = await self._stage.fetch(weights, partial(self._view.epoch_if_wanted, id), arrived, checked)
        else:
            local = await in_background(fetch, self._view.control.fingerprints.get(id))
            if weights.checksum is not None:
                # The pulse ends the reading once a newer version has made it useless.
                pulse, what = Pulse(), (local.folder, weights.checksum, redact(source))
                await pulse.watch(self._timeout, check_checksum, *what, pulse.beat)
            await in_background(checked, local.folder)
        pin = await self._queue.control.record_fingerprint(id, local.pin)
        if pin != local.pin and "@" in pin:
            # The Hub branch has moved since another worker's download, so fetch the commit that it got.
            local = await in_background(fetch, pin)
        if local.fingerprint != pin.partition("@")[0]:
            if uses_stage:
                self._stage.doubt()
            raise Refused(
                f"{redact(source)} has changed since version {weights.version} was published from it; "
                "give each version its own folder"
            )
        # A folder is read from where it lies, which on a network file system is as much traffic as a download.
        return local, sum(arrived) if uses_stage else sum(size for _, size, _ in local.stamp)


def _is_staged(weights: WeightVersion) -> bool:
    return weights.chain is not None or "://" in (weights.source or "")


def _mark(weights: WeightVersion) -> str:
    """What names these weights in the stage: the checksum of their last file, if rollq wrote them."""
    return weights.chain.marks[-1] if weights.chain else weights.checksum or weights.weights_id


class _Contents(msgspec.Struct):
    """What the copy is taken to hold. No worker loads it before it has checked that."""

    mark: str = ""
    epoch: int = 0
    """Of the control record that asked for it. A worker that has not seen this record yet leaves the copy alone."""
    checksum: str = ""
    hashes: dict[str, str] | None = None
    """After a delta, these take the place of the checksum."""
    source: str | None = None
    """Of a whole checkpoint. One with the same checksum may still have another tokenizer or generation config."""

    def holds(self, weights: WeightVersion) -> bool:
        return self.mark == _mark(weights) and weights.source in (None, self.source)


class Stage:
    """A node's copy of the base weights. Workers change it under an exclusive lock, and read it under a shared one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copy, self._incoming, self._state_file = folder / "weights", folder / "incoming", folder / "state.json"

    def check_writable(self) -> None:
        try:
            with self._lock(fcntl.LOCK_SH):
                pass
        except OSError as error:
            raise StartupError(f"cannot keep weights in {self._folder} ({error}); give another --weights-dir") from None

    async def fetch(
        self, weights: WeightVersion, wanted_at: Callable[[], int], arrived: list[int], check: Check
    ) -> LocalCopy:
        """`wanted_at` gives the epoch of a record that asks for these weights, or -1."""
        while True:
            with self._lock(fcntl.LOCK_SH) as is_locked:
                if is_locked and (state := self._state()).holds(weights):
                    return await to_its_end(self._checked, state, check)
            with self._lock(fcntl.LOCK_EX) as is_locked:
                if is_locked and not (state := self._state()).holds(weights) and state.epoch <= wanted_at():
                    new = _Contents(_mark(weights), wanted_at(), source=weights.source)
                    await self._advance(weights, state, new, arrived)
                    continue
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def holding(self, weights: WeightVersion, local: LocalCopy) -> AsyncIterator[None]:
        """Keep the copy as it is for a load. The engine stands still, so this does not wait for another's patch."""
        deadline = time.monotonic() + _LOAD_LOCK_SECONDS
        while time.monotonic() < deadline:
            with self._lock(fcntl.LOCK_SH) as is_locked:
                if is_locked:
                    if not self._state().holds(weights) or stamp_of(self._copy) != local.stamp:
                        break
                    yield
                    return
            await asyncio.sleep(_POLL_SECONDS)
        raise MovedOn

    def doubt(self) -> None:
        """Nothing says that a foreign checkpoint was whole when it came, so the next try downloads it again."""
        if (state := self._state()).hashes is None and state.mark != state.checksum:
            self._state_file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _lock(self, kind: int) -> Iterator[bool]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a+b") as file:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                is_locked = False
            else:
                is_locked = True
            yield is_locked

    def _state(self) -> _Contents:
        try:
            return msgspec.json.decode(self._state_file.read_bytes(), type=_Contents)
        except (FileNotFoundError, msgspec.MsgspecError):
            return _Contents()

    def _checked(self, state: _Contents, check: Check) -> LocalCopy:
        """Every worker reads the whole copy, whoever made it. That also puts it into the page cache for the load."""
        try:
            stamp = stamp_of(self._copy)
            if state.hashes is None:
                check_checksum(self._copy, state.checksum, f"the local copy {self._copy}")
        except Exception:
            self._state_file.unlink(missing_ok=True)
            raise
        try:
            check(self._copy)
            # Any write since before the hashing then shows at the load.
            return sources.inspect(self._copy)._replace(stamp=stamp)
        except Exception:
            self.doubt()
            raise

    async def _advance(self, weights: WeightVersion, old: _Contents, new: _Contents, arrived: list[int]) -> None:
        if (chain := weights.chain) is None:
            assert weights.source is not None
            await self._replace(weights.source, weights.checksum, new, arrived)
            return
        if old.mark in (marks := chain.marks):
            applied = marks.index(old.mark)
            try:
                await self._patch(chain, chain.deltas[applied:], new, arrived)
                return
            except RollqError as error:
                if applied >= chain.included:
                    raise
                log.warning("taking the whole checkpoint instead of the deltas before it: %s", describe(error))
        whole = _Contents(marks[chain.included], new.epoch)
        await self._replace(chain.locations()[0], chain.whole.checksum, whole, arrived)
        if later := chain.deltas[chain.included :]:
            await self._patch(chain, later, new, arrived)

    async def _replace(self, url: str, checksum: str | None, state: _Contents, arrived: list[int]) -> None:
        """The old copy stays until the new one is whole. With a checksum, a download goes on where the last ended."""
        into = self._incoming / (checksum or "unchecked")

        def make_room() -> None:
            for other in self._incoming.glob("*"):
                if other != into or checksum is None:
                    shutil.rmtree(other)

        def swap() -> None:
            state.checksum = checksum or checksum_of(into)
            try:
                if checksum is not None:
                    check_checksum(into, checksum, redact(url))
            except Refused:
                shutil.rmtree(into)
                raise
            self._state_file.unlink(missing_ok=True)
            shutil.rmtree(self._copy, ignore_errors=True)
            into.rename(self._copy)
            self._state_file.write_bytes(msgspec.json.encode(state))

        await to_its_end(make_room)
        await download(url, None, into, arrived)
        await to_its_end(swap)

    async def _patch(self, chain: Chain, links: list[Link], state: _Contents, arrived: list[int]) -> None:
        into = self._incoming / "deltas"

        def apply() -> None:
            # No byte of the copy changes until every delta is known to be whole.
            for link in links:
                if hash_file(into / link.name) != link.checksum:
                    (into / link.name).unlink()
                    raise Refused(f"{redact(chain.folder)}/{link.name} is damaged or cut short; publish again")
            # After a crash here the same deltas are applied again, which is harmless because they overwrite.
            try:
                delta.apply([into / link.name for link in links], extents(self._copy))
            except RollqError:
                self._state_file.unlink(missing_ok=True)
                raise
            state.hashes = {}
            self._state_file.write_bytes(msgspec.json.encode(state))
            shutil.rmtree(self._incoming)

        await download(chain.folder, [link.name for link in links], into, arrived)
        await to_its_end(apply)


async def download(url: str, names: list[str] | None, into: Path, arrived: list[int]) -> None:
    """Without `names`, it takes all files of the checkpoint."""

    def work() -> None:
        sources.download(url, names or sources.list_files(url, UPDATE_FILES), into, pulse, arrived)

    try:
        await (pulse := Pulse()).watch(SILENCE_SECONDS, work)
    except TimeoutError as error:
        raise Refused(f"cannot download {redact(url)} ({error})") from None
