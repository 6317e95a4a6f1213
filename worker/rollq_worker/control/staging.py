"""A node's local copy of the base weights, which is downloaded, patched and checked while the engines serve.

Several workers may share it. One changes it under an exclusive lock, and each reads it under a shared one.
"""

import asyncio
import contextlib
import fcntl
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from rollq_schemas.control import Chain, Link, Publication
from rollq_schemas.errors import RollqError
from rollq_schemas.runtime.tasks import Pulse, to_its_end
from rollq_schemas.text import describe, redact
from rollq_schemas.weights import delta
from rollq_schemas.weights.files import SILENCE_SECONDS, UPDATE_FILES, checksum_of, hash_file
from rollq_worker.control.downloads import Meter, download, download_matching
from rollq_worker.control.sources import LocalCopy, check_checksum
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import extents, stamp_of
from rollq_worker.settings import StartupError

log = logging.getLogger("rollq")

_POLL_SECONDS = 0.01
_GLANCE_SECONDS = 1.0


class MovedOn(RollqError):
    """The copy no longer holds what was staged, so it has to be staged again."""


class _State(msgspec.Struct):
    """What the copy is taken to hold. No worker loads it before it has checked that."""

    mark: str = ""
    epoch: int = 0
    """Of the control record that asked for it. A worker that has not seen this record yet leaves the copy alone."""
    checksum: str = ""
    hashes: dict[str, str] | None = None
    """After a delta, these take the place of the checksum."""
    source: str | None = None
    """Of a whole checkpoint. One with the same checksum may still have another tokenizer or generation config."""

    def holds(self, publication: Publication) -> bool:
        return self.mark == _mark(publication) and publication.source in (None, self.source)


def is_staged(publication: Publication) -> bool:
    return publication.chain is not None or "://" in (publication.source or "")


def _mark(publication: Publication) -> str:
    chain = publication.chain
    return chain.deltas[-1].checksum if chain else publication.checksum or publication.weights_id


class Stage:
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
        self, publication: Publication, wanted_at: Callable[[], int], meter: Meter, inspect: Callable[[Path], LocalCopy]
    ) -> LocalCopy:
        """`wanted_at` gives the epoch of a record that asks for this publication, or -1."""
        while True:
            with self._lock(fcntl.LOCK_SH) as is_locked:
                if is_locked and (state := self._state()).holds(publication):
                    return await to_its_end(self._checked, state, inspect)
            with self._lock(fcntl.LOCK_EX) as is_locked:
                if is_locked and not (state := self._state()).holds(publication) and state.epoch <= wanted_at():
                    new = _State(_mark(publication), wanted_at(), source=publication.source)
                    await self._advance(publication, state, new, meter)
                    continue
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def holding(self, publication: Publication, local: LocalCopy) -> AsyncIterator[None]:
        """Keep the copy as it is for a load. The engine stands still, so this does not wait for another's patch."""
        deadline = time.monotonic() + _GLANCE_SECONDS
        while time.monotonic() < deadline:
            with self._lock(fcntl.LOCK_SH) as is_locked:
                if is_locked:
                    if not self._state().holds(publication) or stamp_of(self._copy) != local.stamp:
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

    def _state(self) -> _State:
        try:
            return msgspec.json.decode(self._state_file.read_bytes(), type=_State)
        except (FileNotFoundError, msgspec.MsgspecError):
            return _State()

    def _checked(self, state: _State, inspect: Callable[[Path], LocalCopy]) -> LocalCopy:
        """Every worker reads the whole copy, whoever made it. That also puts it into the page cache for the load."""
        try:
            stamp = stamp_of(self._copy)
            if state.hashes is None:
                check_checksum(self._copy, state.checksum, f"the local copy {self._copy}")
            else:
                delta.check(extents(self._copy), state.hashes)
        except Exception:
            self._state_file.unlink(missing_ok=True)
            raise
        try:
            # Any write since before the hashing then shows at the load.
            return inspect(self._copy)._replace(stamp=stamp)
        except Exception:
            self.doubt()
            raise

    async def _advance(self, publication: Publication, old: _State, new: _State, meter: Meter) -> None:
        if (chain := publication.chain) is None:
            assert publication.source is not None
            await self._replace(publication.source, publication.checksum, new, meter)
            return
        marks = [chain.origin, *(link.checksum for link in chain.deltas)]
        if old.mark in marks:
            applied = marks.index(old.mark)
            try:
                await self._patch(chain, chain.deltas[applied:], new, meter)
                return
            except RollqError as error:
                if applied >= chain.included:
                    raise
                log.warning("taking the whole checkpoint instead of the deltas before it: %s", describe(error))
        whole = _State(marks[chain.included], new.epoch)
        await self._replace(f"{chain.folder}/{chain.whole.name}", chain.whole.checksum, whole, meter)
        if later := chain.deltas[chain.included :]:
            await self._patch(chain, later, new, meter)

    async def _replace(self, url: str, checksum: str | None, state: _State, meter: Meter) -> None:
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
        await _watched(download_matching, url, UPDATE_FILES, into, meter=meter)
        await to_its_end(swap)

    async def _patch(self, chain: Chain, links: list[Link], state: _State, meter: Meter) -> None:
        into = self._incoming / "deltas"

        def apply() -> None:
            # No byte of the copy changes until every delta is known to be whole.
            for link in links:
                if hash_file(into / link.name) != link.checksum:
                    (into / link.name).unlink()
                    raise Refused(f"{redact(chain.folder)}/{link.name} is damaged or cut short; publish again")
            # After a crash here the same deltas are applied again, which is harmless because they overwrite.
            state.hashes = delta.apply([into / link.name for link in links], extents(self._copy))
            self._state_file.write_bytes(msgspec.json.encode(state))
            shutil.rmtree(self._incoming)

        await _watched(download, chain.folder, [link.name for link in links], into, meter=meter)
        await to_its_end(apply)


async def _watched(work: Callable[..., None], url: str, *args: Any, meter: Meter) -> None:
    pulse = Pulse()
    try:
        await pulse.watch(SILENCE_SECONDS, work, url, *args, pulse, meter)
    except TimeoutError as error:
        raise Refused(f"cannot download {redact(url)} ({error})") from None
