"""From a weight version's published files to checked ones in the node's cache, each fetched once for the node.

An engine that takes deltas in place needs only those. For any other load, the newest checkpoint of the chain that the
cache has is patched, or else the chain's whole checkpoint.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial
from pathlib import Path

from rollq_schemas.control import Chain, WeightVersion, sequence_of
from rollq_schemas.errors import RollqError
from rollq_schemas.runtime.tasks import Pulse, in_background, to_its_end
from rollq_schemas.text import describe, redact
from rollq_schemas.weights import SILENCE_SECONDS, UPDATE_FILES, delta, hash_file, new_hash
from rollq_worker.control import sources
from rollq_worker.control.cache import Entry, Finish, WeightCache, empty
from rollq_worker.control.sources import LocalCopy
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import extents

log = logging.getLogger("rollq")

# The readers of an older checkpoint let go of it as they learn of the next. After this long it is copied instead.
_LETTING_GO_SECONDS = 1.0


def key_of(weights: WeightVersion) -> str:
    """It names these weights, in the cache and in an engine."""
    checksum = weights.chain.deltas[-1].checksum if weights.chain else weights.checksum or weights.weights_id
    return _key(weights.locations()[-1], checksum)


def steps_of(chain: Chain) -> dict[str, int]:
    """For the key of each set of weights along a chain, how many of its deltas they include."""
    links, counts = (chain.whole, *chain.deltas), (chain.included, *range(1, len(chain.deltas) + 1))
    return {_key(at, link.checksum): count for at, link, count in zip(chain.locations(), links, counts, strict=True)}


def _newest_first(steps: dict[str, int]) -> list[str]:
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _key(*facts: object) -> str:
    """Two deltas that change the same values are equal files, so a checksum alone does not name weights."""
    return new_hash(ascii(facts).encode()).hexdigest()


class Staging:
    """The fetch of one weight version."""

    def __init__(self, cache: WeightCache, weights: WeightVersion) -> None:
        self.arrived: list[int] = []
        """The size of each block that this worker has downloaded."""
        self._cache, self._weights, self._sequence = cache, weights, sequence_of(weights.weights_id)

    async def tidy(self, *, only_turns: bool = False) -> None:
        chain = self._weights.chain
        keep = steps_of(chain) if chain else [key_of(self._weights)]
        await in_background(partial(self._cache.tidy, keep, self._sequence, only_turns=only_turns))
        if chain and not only_turns:
            # A checkpoint that was being read when its successor was due has been copied, and would stay.
            await in_background(self._cache.keep_first, _newest_first(steps_of(chain)))

    async def verify(self, local: LocalCopy, checksum: str) -> None:
        """Check a checkpoint that is loaded from where it was published."""

        async def build(into: Path) -> Finish:
            into.mkdir(exist_ok=True)
            check = partial(sources.check_checksum, local.folder, checksum, redact(str(local.folder)))
            await (pulse := Pulse()).watch(SILENCE_SECONDS, check, pulse.beat)
            return None

        key = f"{key_of(self._weights)}.{_key(local.stamp)}"
        (await self._cache.obtain(key, self._sequence, build, key)).lock.close()

    async def checkpoint(self) -> Entry:
        weights, key = self._weights, key_of(self._weights)
        if (chain := weights.chain) is None:
            return await self._whole(key, weights.locations()[0], weights.checksum)
        # All versions of a chain share a turn, so that the next patch waits for the checkpoint that this one makes.
        with contextlib.ExitStack() as held:
            build = partial(self._patch, chain, held)
            return await self._cache.obtain(key, self._sequence, build, f"{next(iter(steps_of(chain)))}.patched")

    async def deltas(self, chain: Chain, applied: int, held: contextlib.ExitStack) -> list[Path] | None:
        """The files after the first `applied`, which stay until `held` closes.

        It returns None if they are lost, and the whole checkpoint has them.
        """

        async def build(name: str, checksum: str, into: Path) -> Finish:
            def check() -> None:
                if hash_file(into / name) != checksum:
                    raise Refused(f"{redact(chain.folder)}/{name} is damaged or cut short; publish again")

            await sources.download(chain.folder, [name], into, self.arrived)
            return check

        files = []
        for number, link in enumerate(chain.deltas[applied:], applied + 1):
            key = f"{_key(chain.locations()[number], link.checksum)}.delta"
            try:
                entry = await self._cache.obtain(key, self._sequence, partial(build, link.name, link.checksum), key)
            except RollqError as error:
                if number > chain.included:
                    raise
                log.warning("taking the whole checkpoint instead of the deltas before it: %s", describe(error))
                return None
            held.enter_context(entry.lock)
            files.append(entry.folder / link.name)
        return files

    async def _whole(self, key: str, url: str, checksum: str | None) -> Entry:
        async def build(into: Path) -> Finish:
            # Only a checksum could tell whether the rest of an earlier try belongs to the same files.
            if checksum is None:
                await to_its_end(empty, into)
            await self._copy(url, into, self.arrived)
            return None if checksum is None else partial(sources.check_checksum, into, checksum, redact(url))

        return await self._cache.obtain(key, self._sequence, build, key)

    async def _copy(self, url: str, into: Path, arrived: list[int]) -> None:
        files = await sources.list_files(url, UPDATE_FILES)
        self._cache.make_folder(into, sum(int(file.get("size") or 0) for file in files.values()))
        await sources.download(url, files, into, arrived)

    async def _patch(self, chain: Chain, held: contextlib.ExitStack, into: Path) -> Finish:
        steps, files, base = steps_of(chain), None, None
        for key in _newest_first(steps):
            if base := self._cache.find(key):
                held.enter_context(base.lock)
                files = await self.deltas(chain, steps[key], held)
                break
        if base is None or files is None:
            key, files = next(iter(steps)), await self.deltas(chain, chain.included, held)
            base = await self._whole(key, chain.locations()[0], chain.whole.checksum)
        base.lock.close()
        deadline = time.monotonic() + _LETTING_GO_SECONDS
        while not self._cache.take(key, into):
            if time.monotonic() > deadline:
                if (base := self._cache.find(key)) is None:
                    return await self._patch(chain, held, into)
                with base.lock:
                    await to_its_end(empty, into)
                    await self._copy(str(base.folder), into, [])
                break
            await asyncio.sleep(0.01)
        return lambda: delta.apply(files or [], extents(into))


async def starting_model(cache: WeightCache, url: str, patterns: tuple[str, ...]) -> Entry:
    """No checksum says whether these files have changed, so they are shared only while a worker still holds them."""

    async def build(into: Path) -> Finish:
        await to_its_end(empty, into)
        await sources.download(url, files, into, [])
        return None

    files = await sources.list_files(url, patterns)
    cache.discard(key := _key(url, sorted((name, sources.signs_of(file)) for name, file in files.items())))
    return await cache.obtain(key, 0, build, key)
