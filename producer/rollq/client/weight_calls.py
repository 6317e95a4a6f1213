"""The calls of `Client` that change weights and adapters."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from rollq import convergence
from rollq.client.controls import ControlCalls, checked_name
from rollq.client.watching import watch
from rollq.convergence import Goal, Reached
from rollq.weights.models import unwrap
from rollq.weights.publishing import Update, await_loading, publish, publish_files
from rollq.weights.saving import CheckpointFolder
from rollq_schemas.control import WEIGHTS_SLOT, Probe, UpdateMode, adapter_pause_field, adapter_slot
from rollq_schemas.errors import ControlError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.runtime.tasks import cancel_all

if TYPE_CHECKING:
    from rollq.weights.chain import ChainWriter

Location = str | os.PathLike[str]


def without_adapter(name: str) -> dict[str, str]:
    """The change of the control record that unloads it."""
    return dict.fromkeys((adapter_slot(name), f"rejected:{adapter_slot(name)}", adapter_pause_field(name)), "")


class WeightCalls(ControlCalls):
    _chain: "ChainWriter | None" = None
    """It keeps what this client last published as a delta."""
    _watching: asyncio.Task[None] | None = None

    def _watched_queue(self) -> Queue:
        """The queue, for a call that publishes. From then on, this client looks after what it has published."""
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(watch(self._queue, weakref.ref(self)))
        return self._queue

    async def _stop_publishing(self) -> None:
        await cancel_all(filter(None, [self._watching]))
        if self._chain is not None:
            await self._chain.close()
            self._chain = None

    @cached_property
    def _publisher(self) -> str:
        """The id that marks this client's files."""
        return os.urandom(6).hex()

    async def update_weights(
        self,
        version: int,
        source: Location,
        *,
        mode: UpdateMode = "drain",
        keep_cache: bool = False,
        probe: Probe | None = None,
        rollback: bool = False,
        wake: bool = False,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Move the fleet to a checkpoint: a folder as the workers see it, a Hub id or an fsspec URL.

        With `drain`, running rollouts finish on the old weights; with `interrupt` they go on under the
        new ones, and with `keep_cache` over their old KV cache. `wake` ends a sleep in the same step, so
        that the old weights are never restored.
        """
        path = os.fspath(source)
        update = Update(
            version=version, source=path, mode=mode, keep_cache=keep_cache, probe=probe, rollback=rollback, wake=wake
        )
        return await self._publish(update, timeout, wait)

    async def send_weights(
        self,
        version: int,
        tensors: Any,
        *,
        mode: UpdateMode = "drain",
        keep_cache: bool = False,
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
        from rollq.weights.tensors import TensorSource

        update = Update(
            version=version,
            source=checkpoint,
            mode=mode,
            keep_cache=keep_cache,
            probe=probe,
            rollback=rollback,
            wake=wake,
        )
        source = TensorSource(tensors)
        work = partial(send, self._watched_queue(), update, source, host, port, bucket_bytes, timeout)
        return await source.on_first_rank("send_weights", work)

    async def publish_model(
        self,
        model: Any,
        folder: Location,
        *,
        version: int | None = None,
        config: Any = None,
        adapter: str | None = None,
        delta: bool = False,
        dtype: Any = None,
        mode: UpdateMode = "drain",
        keep_cache: bool = False,
        probe: Probe | None = None,
        rollback: bool = False,
        wake: bool = False,
        keep: int = 2,
        timeout: float = 600,
        wait: bool = True,
    ) -> int:
        """Save `model` under `folder`, a path or an fsspec URL, move the fleet to it, and prune what no worker needs.

        With `delta`, only the values that have changed since this client last published are written. `dtype`
        is what they are rounded to; for deltas it defaults to the fleet's. `version` defaults to the next one, and
        is returned. A peft model is published as the LoRA `adapter` or, without that, merged into base weights.
        `model` may also be (name, tensor) pairs or a state dict, with the transformers or peft `config` of their model.
        Call it on every rank if the model is sharded, or if an iterator gathers it.
        """
        if not hasattr(unwrap(model), "save_pretrained"):
            from rollq.weights.pairs import Pairs

            model = Pairs(model, config, as_adapter=adapter is not None)
        elif config is not None:
            raise ValueError("a model brings its own config; `config` is for (name, tensor) pairs")
        if adapter is not None and probe is not None:
            raise ValueError("a probe checks base weights; leave it out for an adapter")
        by_tensor = delta or dtype is not None
        has_tensors = hasattr(model, "named_modules") or hasattr(model, "saves_itself")
        if by_tensor and (adapter is not None or not has_tensors):
            raise ValueError("delta and dtype are for the base weights of a torch model; an adapter is published whole")
        if not isinstance(timeout, int | float):
            raise ValueError(f"timeout must be a number of seconds, not {timeout!r}")
        slot = WEIGHTS_SLOT if adapter is None else adapter_slot(checked_name("adapter", adapter))
        work = partial(
            publish_files,
            self._watched_queue(),
            Update(version=0, slot=slot, mode=mode, keep_cache=keep_cache, probe=probe, rollback=rollback, wake=wake),
            version=version,
            folder=CheckpointFolder(folder, self._publisher, slot),
            dtype=dtype,
            keep=keep,
            timeout=timeout,
            wait=wait,
        )
        if not has_tensors:
            return await work(model, writer=None)
        from rollq.weights.chain import ChainWriter, publish_on_ranks
        from rollq.weights.export import Export

        source = model if hasattr(model, "saves_itself") else Export(model, as_adapter=adapter is not None)
        if delta:
            self._chain = self._chain or ChainWriter(is_kept=True)
            return await publish_on_ranks(source, self._chain, work)
        writer = ChainWriter(is_kept=False) if by_tensor or not source.saves_itself else None
        return await publish_on_ranks(source, writer, work)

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
        update = Update(version=version, source=os.fspath(source), slot=slot, rollback=rollback)
        return await self._publish(update, timeout, wait)

    async def unload_adapter(self, name: str, *, timeout: float = 600, wait: bool = True) -> Reached:
        """Its running jobs finish, and its waiting jobs fail."""
        tried = False

        def plan(seen: Snapshot) -> Change:
            nonlocal tried
            if name not in seen.control.adapters and not tried:
                raise ControlError(f"the queue has no adapter {name!r}; status() lists those that it has")
            tried = True
            return Change(without_adapter(name))

        goal = Goal(f"unloading {name!r}", lambda c: name not in c.adapters, lambda w: name not in w.busy_adapters)
        return await convergence.reach(self._queue, plan, goal, timeout, wait)

    async def _publish(self, update: Update, timeout: float, wait: bool) -> Reached:
        before, weights = await publish(self._watched_queue(), update, will_wait=wait)
        return await await_loading(self._queue, update, before, weights, timeout) if wait else Reached()
