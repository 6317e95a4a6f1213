"""The calls of `Client` that change weights and adapters."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

from rollq.client.controls import ControlCalls, checked_name
from rollq.convergence import Reached
from rollq.weights.publishing import Update, await_loading, publish
from rollq.weights.saving import CheckpointFolder
from rollq.weights.wrappers import unwrap
from rollq_schemas.control import WEIGHTS_SLOT, Probe, UpdateMode, adapter_pause_field, adapter_slot
from rollq_schemas.errors import ControlError
from rollq_schemas.queue.control import Change, Snapshot

Location = str | os.PathLike[str]


class WeightCalls(ControlCalls):
    async def update_weights(
        self,
        version: int,
        source: Location,
        *,
        mode: UpdateMode = "drain",
        probe: Probe | None = None,
        rollback: bool = False,
        wake: bool = False,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Move the fleet to a checkpoint: a folder as the workers see it, a Hub id or an fsspec URL.

        With `drain`, running rollouts finish on the old weights; with `interrupt` they go on under the
        new ones. `wake` ends a sleep in the same step, so that the old weights are never restored.
        """
        update = Update(version=version, source=os.fspath(source), mode=mode, probe=probe, rollback=rollback, wake=wake)
        return await self._publish(update, timeout, wait)

    async def send_weights(
        self,
        version: int,
        tensors: Any,
        *,
        mode: UpdateMode = "drain",
        checkpoint: Location | None = None,
        probe: Probe | None = None,
        rollback: bool = False,
        wake: bool = False,
        host: str | None = None,
        port: int = 0,
        bucket_bytes: int = 256 * 1024 * 1024,
        timeout: float = 600,
    ) -> Reached:
        """Send a model, a state dict or (name, tensor) pairs from memory to the workers that are live now.

        A peft model goes merged. Call it on every rank if the tensors are sharded, otherwise on rank 0 alone.
        Workers reach the trainer at `host`. Those that miss the transfer load `checkpoint`, or wait for the
        next version.
        """
        from rollq.weights.sending import send

        update = Update(version=version, source=checkpoint, mode=mode, probe=probe, rollback=rollback, wake=wake)
        return await send(self._queue, update, tensors, (host, port), bucket_bytes, timeout)

    async def publish_model(
        self,
        model: Any,
        folder: Location,
        *,
        version: int | None = None,
        adapter: str | None = None,
        mode: UpdateMode = "drain",
        probe: Probe | None = None,
        wake: bool = False,
        keep: int = 2,
        timeout: float = 600,
    ) -> int:
        """Save `model` atomically under `folder`, move the fleet to it, and prune what no worker needs.

        `version` defaults to the next one, and is returned. A peft model is published as the LoRA `adapter` or,
        without that, merged into base weights. Call it on every rank if the model is sharded.
        """
        if not hasattr(unwrap(model), "save_pretrained"):
            raise TypeError(
                f"publish_model takes a transformers or peft model first, not a {type(model).__name__}; "
                "for tensors alone, use send_weights"
            )
        if adapter is not None and probe is not None:
            raise ValueError("a probe checks base weights; leave it out for an adapter")
        slot = WEIGHTS_SLOT if adapter is None else adapter_slot(checked_name("adapter", adapter))

        async def save_and_publish(saveable: Any) -> int:
            queue, number = await self._queue.ready(), version
            if number is None:
                current = (await queue.control.read()).published(slot)
                number = (current.version if current else 0) + 1
            checkpoints = CheckpointFolder(folder, queue.name, slot)
            saved = await asyncio.to_thread(checkpoints.save, saveable, number)
            update = Update(version=number, source=saved, slot=slot, mode=mode, probe=probe, wake=wake)
            await self._publish(update, timeout, wait=True)
            await asyncio.to_thread(checkpoints.prune, await queue.control.snapshot(), keep)
            return number

        if not hasattr(model, "named_modules"):
            return await save_and_publish(model)
        from rollq.weights.export import Export

        return await Export(model, as_adapter=adapter is not None).publish(save_and_publish)

    @contextlib.asynccontextmanager
    async def sharing_gpus(self, model: Any, folder: Location, *, timeout: float = 600) -> AsyncIterator[None]:
        """Free the GPUs for the block. Afterwards the fleet wakes straight into `model`'s new weights.

        If the block raises, the fleet stays asleep, because the trainer may still hold the memory.
        """
        await self.sleep(2, timeout=timeout)
        yield
        await self.publish_model(model, folder, wake=True, timeout=timeout)

    async def load_adapter(
        self,
        name: str,
        version: int,
        source: Location,
        *,
        rollback: bool = False,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Load a LoRA adapter saved by peft, or replace it. Running jobs finish on the one they began with."""
        slot = adapter_slot(checked_name("adapter", name))
        return await self._publish(
            Update(version=version, source=os.fspath(source), slot=slot, rollback=rollback), timeout, wait
        )

    async def unload_adapter(self, name: str, *, timeout: float = 600, wait: bool = True) -> Reached:
        """Its running jobs finish, and its waiting jobs fail."""
        slot, tried = adapter_slot(name), False

        def plan(seen: Snapshot) -> Change:
            nonlocal tried
            if name not in seen.control.adapters and not tried:
                raise ControlError(f"the queue has no adapter {name!r}; status() lists those that it has")
            tried = True
            return Change({slot: "", f"rejected:{slot}": "", adapter_pause_field(name): ""})

        return await self._follow(
            f"unloading {name!r}", plan, lambda w: name not in w.busy_adapters, None, timeout, wait
        )

    async def _publish(self, update: Update, timeout: float, wait: bool) -> Reached:
        before, publication = await publish(self._queue, update, will_wait=wait)
        return await await_loading(self._queue, update, before, publication, timeout) if wait else Reached()
