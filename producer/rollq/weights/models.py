"""From a trainer's model to a publication: write it, publish it, wait for it, and prune what it has replaced."""

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rollq import convergence
from rollq.weights.publishing import Update, await_loading, check, publish
from rollq.weights.saving import CheckpointFolder
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot

if TYPE_CHECKING:
    from rollq.weights.chain import ChainWriter

_MOST_PUBLISHERS = 256


@dataclass(kw_only=True)
class Publishing:
    """One call of `publish_model`. Without a `version`, it takes the next."""

    update: Update
    version: int | None
    folder: CheckpointFolder
    dtype: Any
    chain: "ChainWriter | None"
    keep: int
    timeout: float
    wait: bool

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float):
            raise ValueError(f"timeout must be a number of seconds, not {self.timeout!r}")

    async def lead(self, queue: Queue, model: Any) -> int:
        """Rank 0's part."""
        async with self.chain.turn if self.chain else contextlib.nullcontext():
            return await self._lead(await queue.ready(), model)

    def _enlist(self, seen: Snapshot) -> Change | None:
        """This comes before the first write, so that a successor also deletes what a crash has left half written."""
        publisher, known = self.folder.publisher, seen.control.publishers
        return None if publisher in known else Change({"publishers": " ".join([publisher, *known][:_MOST_PUBLISHERS])})

    async def _lead(self, queue: Queue, model: Any) -> int:
        seen, folder, chain = await convergence.change(queue, self._enlist), self.folder, self.chain
        current = seen.control.published(self.update.slot)
        version = (current.version if current else 0) + 1 if self.version is None else self.version
        update, name = replace(self.update, version=version), folder.new_name(version)
        # What would be refused is refused before the model is written.
        check(update, seen, will_wait=self.wait)
        if chain is None:
            whole = await folder.save(model, name)
            update.stamp = whole.checksum
        else:
            from rollq.weights.precision import chosen_rounding

            written = await chain.write(model, chosen_rounding(model.model, self.dtype, seen), folder, name, seen)
            update.stamp = chain.stamp
            update.chain, whole = written if written.deltas else None, written.whole
        if update.chain is None:
            update.source, update.checksum = f"{folder.url}/{whole.name}", whole.checksum
        before, publication = await publish(queue, update, will_wait=self.wait)
        if chain is not None:
            chain.note_published(publication)
        try:
            if self.wait:
                await await_loading(queue, update, before, publication, self.timeout)
        finally:
            # This comes after the wait, so that it does not share the link with the workers' download of the delta.
            if chain is not None:
                chain.begin_whole_if_due(folder, name)
        await folder.prune(await queue.control.snapshot(), self.keep, chain.unfinished() if chain else ())
        return version
