"""A worker's part in a direct transfer of weights."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable

from rollq_schemas.control import TransferCall, WeightVersion
from rollq_schemas.queue.control import Control
from rollq_schemas.text import describe
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, NativeTransfer, Refused

# A transfer is watched this often. The trainer's next call usually follows at once, so that wait begins shorter.
_LOOK_SECONDS, _FIRST_LOOK_SECONDS = 0.05, 0.002
# An engine has this long to leave a transfer that has ended. After that it is replaced.
_LETTING_GO_SECONDS = 15.0


async def receive(engine: Engine, control: Control, view: ControlView, weights: WeightVersion) -> int:
    """Returns the bytes that came. A newer update calls it off, so a trainer that hangs cannot hold the fleet."""
    id = weights.weights_id
    assert weights.transfer is not None
    view.tried_transfers.append(id)
    if weights.transfer.is_native:
        if not isinstance(engine, NativeTransfer):
            raise Refused("this worker's engine has no weight transfer of vLLM's; publish a checkpoint")
        return await _NativeReceiver(engine, control, view, weights).run()
    if view.epoch_if_wanted(id) < 0:
        raise Refused("a newer update took its place")
    receiving = asyncio.ensure_future(engine.receive_weights(weights, view.worker))
    try:
        async with asyncio.timeout(weights.transfer.timeout + 30):
            while not receiving.done() and view.epoch_if_wanted(id) >= 0:
                await asyncio.wait([receiving], timeout=_LOOK_SECONDS)
        if not receiving.done():
            engine.call_off_transfer()
        return await asyncio.wait_for(receiving, _LETTING_GO_SECONDS)
    finally:
        receiving.cancel()


class _NativeReceiver:
    """Follows a trainer's calls of vLLM's own weight transfer, which a gateway appends to a list in Redis.

    They cannot come as commands, because a command waits for the step that is under way, which is this transfer.
    """

    def __init__(self, engine: NativeTransfer, control: Control, view: ControlView, weights: WeightVersion) -> None:
        assert weights.transfer is not None
        self._engine, self._control, self._view, self._weights = engine, control, view, weights
        self._timeout = weights.transfer.timeout
        self._read = 0
        self._seen: set[str] = set()
        self._waiting: deque[TransferCall] = deque()

    async def run(self) -> int:
        """Raises as a load does. Returns the bytes that came."""
        failure = None
        try:
            while (call := await self._next_call()).name != "finish":
                is_start = call.name == "start"
                await self._watch(self._engine.begin_update() if is_start else self._engine.take_update(call.info))
                await self._control.acknowledge(self._view.worker, call)
        except EngineDead:
            raise
        except Exception as error:
            failure = describe(error)
        async with asyncio.timeout(max(self._timeout, _LETTING_GO_SECONDS)):
            return await self._engine.end_update(self._weights, failure)

    async def _next_call(self) -> TransferCall:
        began, pause = time.monotonic(), _FIRST_LOOK_SECONDS
        await self._look(began)
        while not self._waiting:
            await asyncio.sleep(pause := min(1.5 * pause, _LOOK_SECONDS))
            await self._look(began)
        return self._waiting.popleft()

    async def _watch(self, step: Awaitable[None]) -> None:
        """Nothing can call off a collective, so an engine that stays in one is replaced."""
        began, task = time.monotonic(), asyncio.ensure_future(step)
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
                await self._look(began)
        except Refused as error:
            if not (await asyncio.wait([task], timeout=_LETTING_GO_SECONDS))[0]:
                raise EngineDead(f"it hangs in a weight transfer that has ended: {error}") from None
            task.result()
            raise
        finally:
            task.cancel()
        task.result()

    async def _look(self, since: float) -> None:
        """Read the new calls. Raises `Refused` if the transfer is over."""
        id = self._weights.weights_id
        calls = await self._control.transfer_calls(id, self._read)
        self._read += len(calls)
        for call in calls:
            if call.name == "abort":
                raise Refused(f"the transfer was given up: {call.info}")
            if call.id not in self._seen:
                self._seen.add(call.id)
                self._waiting.append(call)
        if self._view.epoch_if_wanted(id) < 0:
            raise Refused("a newer update took its place")
        if not calls and time.monotonic() - since > self._timeout:
            raise Refused(f"the trainer went silent for {self._timeout:g} s")
