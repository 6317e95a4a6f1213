"""Decides, for each publication of a model, between a delta and a whole checkpoint, and writes it. Imports torch."""

import asyncio
import logging
import tempfile
from collections import deque
from functools import partial

from msgspec.structs import replace

from rollq.weights.export import Export
from rollq.weights.precision import Rounding
from rollq.weights.saving import CheckpointFolder
from rollq.weights.served import ServedCopy
from rollq_schemas.control import Chain, Link, Publication
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.runtime.tasks import to_its_end
from rollq_schemas.weights.delta import DeltaWriter
from rollq_schemas.weights.files import DELTA_SUFFIX, new_hash

log = logging.getLogger("rollq")

# A whole checkpoint follows after this many deltas, or once they are as large as it is.
LONGEST_CHAIN = 32
# This many deltas stay from before a whole checkpoint, for workers that are a little behind.
_OVERLAP = 8
# For a worker that is catching up, the chain may grow so many times as long.
_PATIENCE = 8


class ChainWriter:
    """A trainer's line of publications. It keeps the served copy that the next one is compared with."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._copy, self._configs = ServedCopy(), dict[str, bytes]()
        self._chain: Chain | None = None
        self._weights_id: str | None = None
        """Of the publication that equals the copy."""
        self._ids: deque[str] = deque(maxlen=_PATIENCE * LONGEST_CHAIN)
        """Of the publications that a worker can go on from with deltas alone."""
        self._delta_bytes = 0
        self._troubled: set[str] = set()
        self._wants_whole = False
        self._whole: tuple[str, asyncio.Task[Link]] | None = None
        """A checkpoint that is being written beside the last delta. Nothing waits for it but the next publication."""

    async def write(
        self, export: Export, rounding: Rounding, folder: CheckpointFolder, name: str, seen: Snapshot
    ) -> Chain:
        """The chain that leads to the model's weights. Without deltas, it is a whole checkpoint."""
        await self._await_whole()
        # If the last one was refused, or someone else has published since, its files may be damaged or pruned.
        current = seen.control.weights
        goes_on = current is not None and current.weights_id == self._weights_id
        chain, self._chain, self._weights_id = self._chain, None, None
        configs, self._configs = self._configs, export.config_files(rounding.dtype)
        if chain and not (goes_on and chain.folder == folder.url and configs == self._configs):
            chain = None
        with tempfile.TemporaryFile() as spool:
            delta = DeltaWriter(spool)
            # After Ctrl-C, the next publication must not find the copy still changing.
            is_complete = await to_its_end(
                self._copy.update, export.stored_tensors(*rounding), delta if chain else None
            )
            size, whole = spool.tell(), self._copy.size
            self._delta_bytes += size
            if chain is None or not is_complete or (self._delta_bytes > whole and size > whole / 2):
                link = await folder.write_checkpoint(name, self._copy.files(self._configs))
                self._chain, self._delta_bytes = Chain(folder=folder.url, whole=link, origin=link.checksum), 0
                self._wants_whole = False
                self._ids.clear()
                return self._chain
            link = await folder.write_file(name + DELTA_SUFFIX, partial(delta.blocks, self._copy.hashes))
        self._chain = replace(chain, deltas=[*chain.deltas, link])
        if self._has_new_trouble(seen):
            self._adopt(await folder.write_checkpoint(name, self._copy.files(self._configs)))
        # A new whole checkpoint would make a worker that is still downloading the last one begin again.
        is_downloading = any(w.state == "fetching" and w.weights_id not in self._ids for w in seen.status.workers)
        patience = _PATIENCE if is_downloading else 1
        length = len(self._chain.deltas) - self._chain.included
        self._wants_whole = length >= patience * LONGEST_CHAIN or self._delta_bytes > patience * whole
        return self._chain

    @property
    def stamp(self) -> str:
        """It is the same for the same weights, whichever files they went in."""
        digest = new_hash()
        digest.update(repr(sorted(self._copy.hashes.items())).encode())
        return digest.hexdigest()

    def note_published(self, publication: Publication) -> None:
        self._weights_id = publication.weights_id
        self._ids.append(publication.weights_id)

    def begin_whole_if_due(self, folder: CheckpointFolder, name: str) -> None:
        if self._wants_whole:
            self._whole = name, asyncio.create_task(folder.write_checkpoint(name, self._copy.files(self._configs)))

    def unfinished(self) -> list[str]:
        """The names that no publication has yet, and pruning must spare."""
        return [self._whole[0]] if self._whole else []

    async def close(self) -> None:
        if self._whole is not None:
            self._whole[1].cancel()
            await asyncio.gather(self._whole[1], return_exceptions=True)

    async def _await_whole(self) -> None:
        if self._whole is None:
            return
        try:
            self._adopt(await asyncio.shield(self._whole[1]))
        except RollqError as error:
            log.warning("the deltas go on without a new whole checkpoint, until the next try: %s", error)
        self._whole = None

    def _adopt(self, whole: Link) -> None:
        """`whole` equals the result of the last delta."""
        assert self._chain is not None
        marks = [self._chain.origin, *(delta.checksum for delta in self._chain.deltas)]
        deltas = self._chain.deltas[-_OVERLAP:]
        origin = marks[-len(deltas) - 1]
        self._chain = replace(self._chain, whole=whole, deltas=deltas, included=len(deltas), origin=origin)
        self._delta_bytes = 0
        while len(self._ids) > _OVERLAP + 1:
            self._ids.popleft()

    def _has_new_trouble(self, seen: Snapshot) -> bool:
        """A worker that cannot fetch may have met a lost or damaged delta, which a whole checkpoint gets it past."""
        troubled = {w.id for w in seen.status.workers if w.detail and w.state in ("fetching", "needs_weights")}
        before, self._troubled = self._troubled, troubled
        return bool(troubled - before)
