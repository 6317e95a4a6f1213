"""The loop that renews leases and claims jobs. One loop does both, so that their answers never cross.

A heartbeat lists the jobs that the worker holds, and Redis answers with those that it has lost. A worker with room
claims until Redis has nothing for it. Redis then lists it as idle, and wakes it when there is work.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from rollq_schemas.queue.leases import Heartbeat, HeartbeatReply, PeerSpeed
from rollq_schemas.queue.routing import Claimant, ClaimFilter
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_schemas.status import WorkerStatus
from rollq_worker.control.view import ControlView
from rollq_worker.jobs import WorkerContext
from rollq_worker.jobs.events import Aborted, Claimed, Lost, RequeuePrefetch
from rollq_worker.jobs.runner import Runner
from rollq_worker.jobs.store import Janitor

# A blocking call returns this often, so that a dead connection is noticed.
_BLOCK_SECONDS = 4.0
# A worker that is slow or behind the control record, has more to sweep or knows of aborted jobs beats this often.
_SHORTEST_BEAT = 0.1
# A long sweep is spread over beats, so that leases are renewed in between.
_SWEEPS_PER_BEAT = 16


class Claims:
    def __init__(
        self,
        worker: WorkerContext,
        view: ControlView,
        report: Callable[[], WorkerStatus],
        on_heartbeat: Callable[[HeartbeatReply], Awaitable[None]],
    ) -> None:
        self.runner: Runner | None = None
        self.janitor = Janitor(worker.queue, worker.store)
        self._worker, self._queue, self._view = worker, worker.queue, view
        self._report, self._on_heartbeat = report, on_heartbeat
        self._interval = min(1.0, worker.settings.lease / 5)
        self._next_beat, self._next_claim = 0.0, math.inf
        self._nudged = asyncio.Event()
        self._worth_claiming = self._some_are_aborted = False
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
            message = await self._queue.leases.next_wake(self._worker.id, _BLOCK_SECONDS)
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
            if self._some_are_aborted and self.runner and not self.runner.aborts.held:
                await self._claim_aborted(self.runner)
            if time.monotonic() >= self._next_claim:
                self._worth_claiming, self._next_claim = True, math.inf
            if self._worth_claiming and any(self._room()):
                await self._claim()
                continue
            await wait_for_event(self._nudged, min(self._next_beat, self._next_claim) - time.monotonic())

    def _room(self) -> tuple[int, int]:
        runner = self.runner
        if runner is None or runner.config is None or self._worker.outbox.is_congested(runner.slots.capacity):
            return 0, 0
        free, spare = runner.slots.room()
        return free, 0 if runner.speed.slow_step else spare

    def _has_room(self) -> bool:
        cache = self.runner.slots.cache_room() if self.runner else None
        is_slow = self.runner is not None and self.runner.speed.slow_step is not None
        return self._room()[0] > 0 and (cache is None or cache.new_jobs > 0) and not is_slow

    async def _claim(self) -> None:
        runner = self.runner
        assert runner is not None and runner.config is not None
        allowed, (free, spare) = runner.config.claim_filter, self._room()
        self._worth_claiming, self._listed_under = False, allowed
        load, cache, slow_step = len(runner.slots.jobs), runner.slots.cache_room(), runner.speed.slow_step
        me = Claimant(self._worker.id, allowed, free, spare, load, cache, slow_step)
        outcome, claims, retry_in = await self._queue.leases.claim(me)
        self._next_claim = time.monotonic() + retry_in
        # The promise was noted before the call, so that a wake-up during the call can clear it.
        if outcome != "listed":
            self._listed_under = None
        if outcome == "more" or (outcome == "none" and self._room()[0] > free):
            self._worth_claiming = True
        if outcome == "behind":
            self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
        if claims:
            await runner.send(Claimed(claims, allowed))

    async def _claim_aborted(self, runner: Runner) -> None:
        claims = await self._queue.leases.claim_aborted(self._worker.id, self._view.control.pin)
        self._some_are_aborted = bool(claims)
        # Any claim takes a worker off the list of idle ones.
        self._listed_under, self._worth_claiming = None, True
        if runner is self.runner:
            runner.aborts.answer(claims, self._view.control)

    def _mind_the_speed(self, runner: Runner, reply: HeartbeatReply) -> None:
        was_slow = runner.speed.slow_step is not None
        runner.speed.judge(reply.peers)
        if (is_slow := runner.speed.slow_step is not None) != was_slow:
            # Redis must know before any job leaves, or the next turns would still prefer this worker.
            self.beat_now()
        elif is_slow and runner.slots.jobs:
            if reply.idle_others:
                runner.pass_on()
            self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)

    async def _beat(self) -> None:
        runner, settings, costs = self.runner, self._worker.settings, list(self._view.unreported)
        self._next_beat = time.monotonic() + self._interval
        beat = Heartbeat(
            lease_ms=int(settings.lease * 1000),
            max_attempts=settings.max_attempts,
            held=[*([*runner.slots.jobs, *runner.aborts.held] if runner else ()), *self._worker.outbox.held_ids()],
            has_room=self._has_room(),
            own_fields=self._view.control.fields_of(self._worker.id),
            costs=costs,
            uploads=self._worker.store.oldest_upload,
            takes_trash=self.janitor.volunteer(),
            speed=runner.speed.report() if runner else PeerSpeed(False, []),
            wants_peers=runner is not None and runner.speed.wants_peers,
        )
        reply = await self._queue.leases.heartbeat(self._report(), beat)
        del self._view.unreported[: len(costs)]
        self.janitor.assign(reply.trash, bool(reply.sweeps_store))
        if not reply.listed:
            self._listed_under = None
        if reply.work_ready or (not reply.listed and self._has_room()):
            self._worth_claiming = True
        self._some_are_aborted = reply.all_aborted > len(reply.aborted) and self._view.control.weights is not None
        if runner is not None:
            runner.post(Lost(reply.lost))
            if reply.all_aborted:
                runner.post(Aborted(reply.aborted))
                self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
            if reply.idle_others and not reply.work_ready:
                # Another worker has empty slots, so jobs should not wait for one here.
                runner.post(RequeuePrefetch(closing=False))
            self._mind_the_speed(runner, reply)
        await self._on_heartbeat(reply)
        if reply.sweep_in > 0:
            self._next_beat = min(self._next_beat, time.monotonic() + max(reply.sweep_in, _SHORTEST_BEAT))
            return
        for _ in range(_SWEEPS_PER_BEAT):
            if not await self._queue.jobs.sweep(self._worker.id):
                return
        self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
