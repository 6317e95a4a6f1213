"""Loading and unloading LoRA adapters as vLLM's server does: a request that was accepted outlives an unload."""

import asyncio
import logging

from msgspec.structs import replace

from rollq import convergence
from rollq.client.weight_calls import without_adapter
from rollq.gateway.errors import VllmError
from rollq.gateway.queues import Served, as_field, live_adapters
from rollq_schemas.errors import ControlError, ControlTimeout
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.runtime.tasks import Supervisor
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

# Other gateways learn of an unload within a second, and may accept requests for the adapter until then.
_LOOK_SECONDS = 2.0


def _recorded(seen: Snapshot) -> dict[str, str]:
    return {name: id for name, id in seen.control.gateway.retired.items() if name in seen.control.adapters}


def _retired(seen: Snapshot) -> dict[str, str]:
    """An adapter that has been replaced since is not among these, unless its replacement is refused."""
    return {name: id for name, id in _recorded(seen).items() if seen.control.adapters[name].weights_id == id}


class Adapters:
    def __init__(self, served: Served, timeout: float) -> None:
        self._served, self._timeout = served, timeout
        self._removals = Supervisor(lambda error: log.warning("cannot remove an adapter: %s", describe(error)))

    async def load(self, name: str, path: str, *, replaces: bool) -> None:
        self._sweep()
        seen = await self._served.look(0)
        if name in self._served.names:
            raise VllmError(400, f"'{name}' is the base model's name; give the adapter another")
        if name in live_adapters(seen) and not replaces:
            remedy = "If you want to load the adapter in place, set 'load_inplace' to True."
            raise VllmError(400, f"The lora adapter '{name}' has already been loaded. {remedy}")
        # Some trainers give each step's adapter a new name, so the versions count across names.
        versions = [*seen.status.adapters.values(), *(one.version for one in seen.status.publications if one.adapter)]
        try:
            await self._served.client.load_adapter(name, max(versions, default=0) + 1, path, timeout=self._timeout)
        except ControlError as error:
            # TRL takes vLLM's 404 for a missing route, and would hide the reason.
            raise error if isinstance(error, ControlTimeout) else VllmError(400, str(error)) from None

    async def unload(self, name: str) -> None:
        """New requests are refused at once. The adapter goes when no unfinished job names it."""
        if name not in live_adapters(seen := await self._served.look(0)):
            raise VllmError(404, f"The lora adapter '{name}' cannot be found.")
        weights_id = seen.control.adapters[name].weights_id
        await self._served.remember(lambda now: {"retired": _recorded(now) | {name: weights_id}})
        self._sweep()

    def _sweep(self) -> None:
        if not self._removals.is_busy:
            self._removals.spawn(self._remove_when_unused())

    async def _remove_when_unused(self) -> None:
        """This also sees to those that a gateway which has died had retired."""
        while due := _retired(await self._served.look(0)):
            await asyncio.sleep(_LOOK_SECONDS)
            in_use = await self._served.queue.control.adapters_in_use(list(due))
            await self._remove({(name, id) for name, id in due.items() if name not in in_use})

    async def _remove(self, unused: set[tuple[str, str]]) -> None:
        def plan(seen: Snapshot) -> Change | None:
            if not (going := dict(unused.intersection(_retired(seen).items()))):
                return None
            state = replace(seen.control.gateway, retired=dict(_recorded(seen).items() - going.items()))
            fields = {field: value for name in going for field, value in without_adapter(name).items()}
            return Change(fields | as_field(state))

        await convergence.change(self._served.queue, plan)
