"""A worker's part in a direct transfer. It follows the calls that `send_weights` or a gateway appends to a list.

They cannot come as commands, because a command waits for the step that is under way, which is this transfer.
"""

import asyncio
import contextlib
import time
from collections import deque

from rollq_schemas.control import Reply, TransferCall, WeightVersion
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Control
from rollq_schemas.text import describe
from rollq_schemas.weights.transfer import LEFT_OUT, GroupBroken
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, Refused

# A transfer is watched this often. The trainer's next call usually follows at once, so that wait begins shorter.
_LOOK_SECONDS, _FIRST_LOOK_SECONDS = 0.05, 0.001
# An engine has this long to leave a transfer that has failed. After that it is replaced.
_LETTING_GO_SECONDS = 15.0
# `send_weights` gives a sign of life many times in this period. A gateway's trainer gives none between its calls.
SILENCE_SECONDS = 30.0


class TransferMember:
    def __init__(self, engine: Engine, control: Control, view: ControlView, weights: WeightVersion) -> None:
        assert weights.transfer is not None
        self._engine, self._control, self._view, self._weights = engine, control, view, weights
        self._transfer = weights.transfer
        self._read, self._heard_at = 0, time.monotonic()
        self._seen: set[str] = set()
        self._waiting: deque[TransferCall] = deque()

    async def receive(self) -> int:
        """Raises as a load does. Returns the bytes that came."""
        self._view.tried_transfers.append(self._weights.weights_id)
        failure, call = None, None
        try:
            while (call := await self._next_call()).name != "finish":
                await self._control.send_reply(self._view.worker, "", call.id, Reply(await self._answer(call)))
        except EngineDead:
            raise
        except Exception as error:
            failure = describe(error)
        if failure and call:
            with contextlib.suppress(RollqError):
                await self._control.send_reply(self._view.worker, "", call.id, Reply(error=failure))
        try:
            async with asyncio.timeout(_LETTING_GO_SECONDS + (0 if failure else self._transfer.timeout)):
                return await self._engine.end_update(self._weights, failure)
        except TimeoutError:
            raise EngineDead(f"it hangs in a weight transfer that has ended: {failure or 'all was sent'}") from None

    async def _next_call(self) -> TransferCall:
        self._heard_at, pause = time.monotonic(), _FIRST_LOOK_SECONDS
        await self._look()
        while not self._waiting:
            await asyncio.sleep(pause := min(1.2 * pause, _LOOK_SECONDS))
            await self._look()
        return self._waiting.popleft()

    async def _answer(self, call: TransferCall) -> object:
        """A member whose group has broken says why, and stays for the next group."""
        info = call.info[self._view.worker] if call.name == "join" else call.info
        step = asyncio.ensure_future(self._engine.follow_trainer(call.name, info, is_native=self._transfer.is_native))
        try:
            while not (await asyncio.wait([step], timeout=_LOOK_SECONDS))[0]:
                await self._look()
                if any(later.name == "leave" for later in self._waiting):
                    raise GroupBroken("the trainer has given it up")
            return step.result()
        except GroupBroken as error:
            return describe(error)
        finally:
            step.cancel()

    async def _look(self) -> None:
        """Read the new calls. Raises `Refused` if the transfer is over for this worker."""
        id = self._weights.weights_id
        for call in await self._control.transfer_calls(id, self._read):
            self._read, self._heard_at = self._read + 1, time.monotonic()
            if call.name == "abort":
                raise Refused(f"the transfer was given up: {call.info}")
            if call.name == "join" and self._view.worker not in call.info:
                raise Refused(LEFT_OUT)
            if call.name != "alive" and call.id not in self._seen:
                self._seen.add(call.id)
                self._waiting.append(call)
        if (wanted := self._view.control.weights) is None or wanted.weights_id != id:
            raise Refused("a newer update took its place")
        patience = self._transfer.timeout if self._transfer.is_native else SILENCE_SECONDS
        if time.monotonic() - self._heard_at > patience:
            raise Refused(f"the trainer went silent for {patience:g} s")
