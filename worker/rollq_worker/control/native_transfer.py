"""Following a trainer's calls of vLLM's own weight transfer, which a gateway has put into Redis."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable

from rollq_schemas.control import Publication, TransferCall
from rollq_schemas.queue.control import Control
from rollq_schemas.text import describe
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import EngineDead, NativeTransfer, Refused

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.05
# An engine has this long to leave a transfer of either kind that has ended.
LETTING_GO_SECONDS = 15.0


class NativeReceiver:
    def __init__(self, engine: NativeTransfer, control: Control, view: ControlView, publication: Publication) -> None:
        assert publication.transfer is not None
        self._engine, self._control, self._view, self._publication = engine, control, view, publication
        self._patience = publication.transfer.timeout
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
        async with asyncio.timeout(max(self._patience, LETTING_GO_SECONDS)):
            return await self._engine.end_update(self._publication, failure)

    async def _next_call(self) -> TransferCall:
        began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        await self._look(began)
        while not self._waiting:
            await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
            await self._look(began)
        return self._waiting.popleft()

    async def _watch(self, step: Awaitable[None]) -> None:
        """Nothing can call off a collective, so an engine that stays in one is replaced."""
        began, task = time.monotonic(), asyncio.ensure_future(step)
        try:
            while not (await asyncio.wait([task], timeout=_LONGEST_PAUSE_SECONDS))[0]:
                await self._look(began)
        except Refused as error:
            if not (await asyncio.wait([task], timeout=LETTING_GO_SECONDS))[0]:
                raise EngineDead(f"it hangs in a weight transfer that has ended: {error}") from None
            task.result()
            raise
        finally:
            task.cancel()
        task.result()

    async def _look(self, since: float) -> None:
        """Read the new calls. Raises `Refused` if the transfer is over."""
        id = self._publication.weights_id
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
        if not calls and time.monotonic() - since > self._patience:
            raise Refused(f"the trainer went silent for {self._patience:g} s")
