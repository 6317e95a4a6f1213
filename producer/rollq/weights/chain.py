"""Writes a model's rounded weights as a chain: a whole checkpoint, and deltas that follow it. Imports torch.

The trainer keeps one copy of what it last published, and compares the model with it. A delta is written if the fleet
still serves this chain, and the configs and the set of tensors are the same. Otherwise a new chain begins. Each weight
version lists its whole chain, so a worker needs neither a listing of the store nor earlier control records.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollq import convergence
from rollq.weights.export import Export, Rounding, choose_rounding
from rollq.weights.pairs import Pairs
from rollq.weights.publishing import Update, publish
from rollq.weights.saving import CheckpointFolder
from rollq.weights.served import ServedCopy
from rollq.weights.tensors import is_first_rank
from rollq_schemas.control import WEIGHTS_SLOT, Chain, Link, WeightVersion
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot, as_json
from rollq_schemas.runtime.tasks import in_background, to_its_end
from rollq_schemas.weights import DELTA_SUFFIX

log = logging.getLogger("rollq")

# A new worker downloads the whole chain, so a checkpoint follows after this many deltas, or once they are as large.
LONGEST_CHAIN = 32
# This many deltas stay from before a whole checkpoint, for workers that are a little behind.
_OVERLAP = 8
# A new checkpoint would restart a download of the last one, so meanwhile the chain may grow so many times as long.
_STRETCH = 8


async def publish_on_ranks(
    source: Export | Pairs, writer: "ChainWriter | None", work: Callable[..., Awaitable[int]]
) -> int:
    """Have rank 0 do the `work` of publishing. With a writer, each rank of a sharded model keeps its own share."""
    work = partial(work, source, writer=writer)
    if writer is None or not await in_background(source.tensors.spread):
        return await (work() if source.is_own else source.tensors.on_first_rank("publish_model", work))
    if is_first_rank():
        return await writer.copy.with_all_ranks(work)
    return await asyncio.to_thread(writer.copy.follow, source)


class ChainWriter:
    """One trainer's chain. Hold `turn` from `write` until `shorten`."""

    def __init__(self, *, is_kept: bool) -> None:
        """One that is not kept has nothing to compare with. It writes a whole checkpoint, rounded only if asked."""
        self.turn, self._is_kept = asyncio.Lock(), is_kept
        self.copy, self._configs = ServedCopy(), dict[str, bytes]()
        self._chain: Chain | None = None
        """It leads to the weights in the copy."""
        self._folder: CheckpointFolder | None = None
        self._recent: deque[str] = deque(maxlen=_STRETCH * LONGEST_CHAIN)
        """The ids of the weights from which a worker can go on with deltas alone."""
        self._delta_bytes = 0
        self._failing: set[str] = set()
        """The workers that could not fetch their weights at the last write."""
        self._is_too_long = False
        self._whole: asyncio.Task[Link] | None = None
        """A checkpoint that is being written beside the last delta. Only the next write waits for it."""

    async def write(
        self, export: Export | Pairs, dtype: Any, folder: CheckpointFolder, name: str, seen: Snapshot
    ) -> tuple[Chain, str]:
        """The chain that leads to the model's weights, and a stamp that depends only on those weights."""
        is_rounded = self._is_kept or dtype is not None
        rounding = choose_rounding(dtype, seen, is_quantised=export.is_quantised) if is_rounded else Rounding(None)
        chain = await self._served_chain(folder, seen)
        configs, self._configs, self._chain = self._configs, export.config_files(rounding.dtype), None
        update = partial(self.copy.update, export, rounding, as_delta=chain is not None and configs == self._configs)
        async with self.copy.reading():
            # After Ctrl-C, the next write must not find the copy still changing.
            is_delta = await to_its_end(update)
            size, whole = self.copy.delta_size, self.copy.size
            self._delta_bytes += size
            if chain and is_delta and (self._delta_bytes <= whole or size <= whole / 2):
                link = await folder.write_file(name + DELTA_SUFFIX, self.copy.delta)
                chain = replace(chain, deltas=[*chain.deltas, link])
            else:
                chain, self._delta_bytes = Chain(folder=folder.url, whole=await self._write_whole(folder, name)), 0
                self._recent.clear()
        # A worker that cannot fetch may have met a lost or damaged delta, which a whole checkpoint gets it past.
        failing = {w.id for w in seen.status.workers if w.detail and w.state in ("fetching", "needs_weights")}
        if chain.deltas and failing - self._failing:
            chain = self._rebased(chain, await self._write_whole(folder, name))
        is_downloading = any(w.state == "fetching" and w.weights_id not in self._recent for w in seen.status.workers)
        stretch, length = _STRETCH if is_downloading else 1, len(chain.deltas) - chain.included
        self._is_too_long = length >= stretch * LONGEST_CHAIN or self._delta_bytes > stretch * whole
        self._chain, self._folder, self._failing = chain, folder, failing
        return chain, self.copy.stamp

    def shorten(self, folder: CheckpointFolder, name: str) -> None:
        """If the chain has grown too long, begin a whole checkpoint beside its last delta."""
        if self._is_too_long:
            self._whole = asyncio.create_task(self._write_whole(folder, name))

    async def rewrite(self, queue: Queue, lost: WeightVersion) -> bool:
        """Give a version a new whole checkpoint, if the copy holds it. It keeps its id, so its tokens stay valid."""
        async with self.turn:
            if (chain := await self._with_new_checkpoint(lost)) is None:
                # The copy may hold a later delta instead, which the workers have refused.
                return await self.repeat_as_checkpoint(queue) is not None
            files = {"chain": chain} if chain.deltas else {"source": chain.locations()[0]}

            def plan(seen: Snapshot) -> Change | None:
                if (current := seen.control.weights) is None or current.locations() != lost.locations():
                    return None
                return Change({WEIGHTS_SLOT: as_json(replace(current, **files))})

            await convergence.change(queue, plan)
        log.warning("no worker could fetch version %d, so this client has written it again", lost.version)
        return True

    async def repeat_as_checkpoint(
        self, queue: Queue, had: Collection[str] = ()
    ) -> tuple[Snapshot, WeightVersion] | None:
        """Publish a refused delta again, unless a worker has or `had` the weights before it. Hold `turn`.

        The likely cause is a lost file in the chain, which a new whole checkpoint gets them past.
        """
        seen, delta = await queue.control.snapshot(), queue.control.published.get(WEIGHTS_SLOT)
        current, rejection = seen.control.weights, seen.control.rejections.get(WEIGHTS_SLOT)
        if not (current and delta and delta.chain and rejection and rejection.weights_id == delta.weights_id):
            return None
        is_served = any(w.weights_id == current.weights_id or w.id in had for w in convergence.able(seen))
        if is_served or delta.chain.included == len(delta.chain.deltas):
            return None
        if (chain := await self._with_new_checkpoint(delta)) is None:
            return None
        version, goes_back = delta.version, delta.version <= current.version
        log.warning("no worker could fetch version %d, so this client publishes it again as a checkpoint", version)
        update = Update(version=version, probe=delta.probe, rollback=goes_back, stamp=delta.stamp, chain=chain)
        return await publish(queue, update, will_wait=True)

    async def _with_new_checkpoint(self, weights: WeightVersion) -> Chain | None:
        """The chain of these weights from a new whole checkpoint, or None unless the copy holds them. Hold `turn`."""
        if not (self._chain and self._folder and self._chain.locations() == weights.locations()):
            return None
        await self.close()
        whole = await self._write_whole(self._folder, self._folder.new_name(weights.version))
        self._chain = self._rebased(self._chain, whole)
        return self._chain

    async def close(self) -> None:
        if self._whole is not None:
            self._whole.cancel()
            await asyncio.gather(self._whole, return_exceptions=True)
            self._whole = None

    async def _served_chain(self, folder: CheckpointFolder, seen: Snapshot) -> Chain | None:
        """None if the last version was refused or replaced, since its files may then be damaged or pruned."""
        chain, current = self._chain, seen.control.weights
        if chain and current and chain.folder == folder.url and current.locations() == chain.locations():
            self._recent.append(current.weights_id)
        else:
            chain = None
        if self._whole is not None:
            try:
                whole = await asyncio.shield(self._whole)
                chain = chain and self._rebased(chain, whole)
            except RollqError as error:
                log.warning("the deltas go on without a new whole checkpoint, until the next try: %s", error)
            self._whole = None
        return chain

    async def _write_whole(self, folder: CheckpointFolder, name: str) -> Link:
        async with self.copy.reading():
            return await folder.write_checkpoint(name, await in_background(self.copy.files, self._configs))

    def _rebased(self, chain: Chain, whole: Link) -> Chain:
        """The chain from `whole`, which equals the result of its last delta."""
        self._delta_bytes = 0
        while len(self._recent) > _OVERLAP + 1:
            self._recent.popleft()
        deltas = chain.deltas[-_OVERLAP:]
        return replace(chain, whole=whole, deltas=deltas, included=len(deltas))
