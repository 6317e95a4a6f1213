"""The loop that renews leases and claims jobs. One loop does both, so their answers never cross."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from rollq_schemas.control import ControlRecord
from rollq_schemas.queue import Queue
from rollq_schemas.queue.leases import ClaimFilter, HeartbeatReply
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.status import UpdateCost, WorkerStatus
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.janitor import Janitor
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

_BLOCK_SECONDS = 4.0
_SHORTEST_BEAT = 0.1
_SWEEPS_PER_BEAT = 16


class Claims:
    def __init__(
        self,
        queue: Queue,
        worker: str,
        settings: Settings,
        outbox: Outbox,
        files: FileStore,
        janitor: Janitor,
        control: Callable[[], ControlRecord],
        costs: list[tuple[str, UpdateCost]],
        report: Callable[[], WorkerStatus],
        on_heartbeat: Callable[[HeartbeatReply], Awaitable[None]],
    ) -> None:
        self.runner: Runner | None = None
        self._queue, self._worker, self._settings, self._outbox = queue, worker, settings, outbox
        self._files, self._janitor, self._control = files, janitor, control
        self._costs, self._report, self._on_heartbeat = costs, report, on_heartbeat
        self._interval = min(1.0, settings.lease / 5)
        self._next_beat, self._next_claim = 0.0, math.inf
        self._nudged = asyncio.Event()
        self._worth_claiming = False
        self._listed_under: ClaimFilter | None = None
        """This is set while Redis has promised to wake this worker when there is work."""

    def beat_now(self) -> None:
        self._next_beat = 0.0
        self._nudged.set()

    def room_changed(self) -> None:
        config = self.runner and self.runner.config
        if config and config.claim_filter != self._listed_under:
            self._worth_claiming = True
        self._nudged.set()

    async def listen(self) -> None:
        while True:
            message = await self._queue.leases.next_wake(self._worker, _BLOCK_SECONDS)
            if message == b"work":
                self._listed_under, self._worth_claiming = None, True
                self._nudged.set()
            elif message is not None:
                self.beat_now()

    async def run(self) -> None:
        interruptions = self._queue.interruptions
        while True:
            self._nudged.clear()
            # If a claim's reply was lost, Redis thinks that this worker holds those jobs. A heartbeat frees them.
            if time.monotonic() >= self._next_beat or interruptions != self._queue.interruptions:
                interruptions = self._queue.interruptions
                await self._beat()
            if time.monotonic() >= self._next_claim:
                self._worth_claiming, self._next_claim = True, math.inf
            if self._worth_claiming and any(self._room()):
                await self._claim()
                continue
            await wait_for_event(self._nudged, min(self._next_beat, self._next_claim) - time.monotonic())

    def _room(self) -> tuple[int, int]:
        runner = self.runner
        if runner is None or runner.config is None or self._outbox.is_congested(runner.slots.capacity):
            return 0, 0
        return runner.slots.room()

    def _is_hungry(self) -> bool:
        cache = self.runner.slots.cache_room() if self.runner else None
        return self._room()[0] > 0 and (cache is None or cache.newcomers > 0)

    async def _claim(self) -> None:
        runner = self.runner
        assert runner is not None and runner.config is not None
        allowed, (free, spare) = runner.config.claim_filter, self._room()
        self._worth_claiming, self._listed_under = False, allowed
        load = len(runner.slots.jobs)
        outcome, claims, retry_in = await self._queue.leases.claim(
            self._worker, allowed, free=free, spare=spare, load=load, cache=runner.slots.cache_room()
        )
        self._next_claim = time.monotonic() + retry_in
        # The promise was noted before the call, so that a wake-up during the call can clear it.
        if outcome != "listed":
            self._listed_under = None
        if outcome == "more" or (outcome == "none" and self._room()[0] > free):
            self._worth_claiming = True
        if outcome == "behind":
            self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
        runner.add(claims, allowed)

    async def _beat(self) -> None:
        runner, settings, costs = self.runner, self._settings, list(self._costs)
        self._next_beat = time.monotonic() + self._interval
        reply = await self._queue.leases.heartbeat(
            self._report(),
            lease=settings.lease,
            max_attempts=settings.max_attempts,
            held=[*(runner.slots.jobs if runner else ()), *self._outbox.held_ids()],
            hungry=self._is_hungry(),
            own_fields=self._control().fields_of(self._worker),
            costs=costs,
            uploads=self._files.oldest_upload,
            takes_trash=self._janitor.volunteer(),
        )
        del self._costs[: len(costs)]
        self._janitor.assign(reply.trash, bool(reply.sweeps_store))
        if not reply.listed:
            self._listed_under = None
        if reply.work_ready or (not reply.listed and self._is_hungry()):
            self._worth_claiming = True
        if runner is not None:
            runner.drop(reply.lost)
            if reply.idle_others and not reply.work_ready:
                # Another worker has empty slots, so jobs should not wait for one here.
                runner.return_prefetch(runner.slots.waiting_for_a_slot())
        await self._on_heartbeat(reply)
        if reply.sweep_in > 0:
            self._next_beat = min(self._next_beat, time.monotonic() + max(reply.sweep_in, _SHORTEST_BEAT))
            return
        for _ in range(_SWEEPS_PER_BEAT):
            if not await self._queue.jobs.sweep(self._worker):
                return
        self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
