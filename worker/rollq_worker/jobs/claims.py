"""The loop that renews leases and claims jobs. One loop does both, so their answers never cross."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from rollq_schemas.queue import leases, submission
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.leases import Pulse
from rollq_schemas.status import WorkerStatus
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

_BLOCK_SECONDS = 4.0
_SHORTEST_BEAT = 0.1
_SWEEPS_PER_BEAT = 16


class Claims:
    def __init__(
        self,
        connection: Connection,
        worker: str,
        settings: Settings,
        outbox: Outbox,
        report: Callable[[], WorkerStatus],
        on_pulse: Callable[[Pulse], Awaitable[None]],
    ) -> None:
        self.runner: Runner | None = None
        self._connection = connection
        self._worker = worker
        self._settings = settings
        self._outbox = outbox
        self._report = report
        self._on_pulse = on_pulse
        self._interval = min(1.0, settings.lease / 5)
        self._next_beat = 0.0
        self._nudged = asyncio.Event()
        self._worth_claiming = False
        self._listed_under: leases.Terms | None = None
        """Set while Redis has promised to wake this worker when there is work."""

    def beat_now(self) -> None:
        self._next_beat = 0.0
        self._nudged.set()

    def room_changed(self) -> None:
        offer = self.runner and self.runner.offer
        if offer and offer.terms != self._listed_under:
            self._worth_claiming = True
        self._nudged.set()

    async def listen(self) -> None:
        while True:
            message = await leases.next_wake(self._connection, self._worker, _BLOCK_SECONDS)
            if message == b"work":
                self._listed_under, self._worth_claiming = None, True
                self._nudged.set()
            elif message is not None:
                self.beat_now()

    async def run(self) -> None:
        interruptions = self._connection.interruptions
        while True:
            self._nudged.clear()
            # A lost reply may have hidden a claim, which the heartbeat puts right.
            if time.monotonic() >= self._next_beat or interruptions != self._connection.interruptions:
                interruptions = self._connection.interruptions
                await self._beat()
            if self._worth_claiming and any(self._room()):
                await self._claim()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._next_beat - time.monotonic()):
                    await self._nudged.wait()

    def _room(self) -> tuple[int, int]:
        return (0, 0) if self.runner is None or self._outbox.is_congested else self.runner.room()

    async def _claim(self) -> None:
        runner = self.runner
        assert runner is not None and runner.offer is not None
        terms, (free, spare) = runner.offer.terms, self._room()
        self._worth_claiming, self._listed_under = False, terms
        outcome, claims = await leases.claim(
            self._connection, self._worker, terms, free=free, spare=spare, load=len(runner.jobs)
        )
        # A wake-up that came meanwhile has cleared the promise already.
        if outcome != "listed":
            self._listed_under = None
        if outcome == "more" or (outcome == "none" and self._room()[0] > free):
            self._worth_claiming = True
        if outcome == "behind":
            self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
        runner.add(claims, terms)

    async def _beat(self) -> None:
        runner, settings = self.runner, self._settings
        self._next_beat = time.monotonic() + self._interval
        pulse = await leases.heartbeat(
            self._connection,
            self._report(),
            lease=settings.lease,
            max_attempts=settings.max_attempts,
            held=[*(runner.jobs if runner else ()), *self._outbox.held_ids()],
            hungry=self._room()[0] > 0,
        )
        if not pulse.listed:
            self._listed_under = None
        if pulse.work_ready or (not pulse.listed and self._room()[0]):
            self._worth_claiming = True
        if runner is not None:
            runner.drop(pulse.lost)
            if pulse.idle_others and not pulse.work_ready:
                runner.return_stuck_prefetch()
        await self._on_pulse(pulse)
        if pulse.sweep_in > 0:
            self._next_beat = min(self._next_beat, time.monotonic() + max(pulse.sweep_in, _SHORTEST_BEAT))
            return
        for _ in range(_SWEEPS_PER_BEAT):
            if not await submission.sweep(self._connection, self._worker):
                return
        self._next_beat = min(self._next_beat, time.monotonic() + _SHORTEST_BEAT)
