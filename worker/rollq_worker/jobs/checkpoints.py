"""Stores what running jobs have generated, so that a crash costs little and a stream's reader sees it."""

import asyncio
import time

from rollq_schemas.jobs import is_streamed
from rollq_schemas.runtime.tasks import wait_for_event
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.outbox import Outbox
from rollq_worker.jobs.slots import Slots

_STREAM_SECONDS = 0.05


class Checkpointer:
    def __init__(self, slots: Slots, outbox: Outbox, trusted: asyncio.Event, interval: float) -> None:
        self.streaming = asyncio.Event()
        self._slots, self._outbox, self._trusted, self._interval = slots, outbox, trusted, interval

    async def run(self) -> None:
        while True:
            await wait_for_event(self.streaming, min(1.0, self._interval / 2))
            await asyncio.sleep(_STREAM_SECONDS if self.streaming.is_set() else 0)
            jobs, before = self._slots.in_engine(), time.monotonic() - self._interval
            due = (held for held in jobs if held.checkpointed_at <= before or is_streamed(held.job))
            jobs_to_save = [held for held in due if held.slots and self._outbox.takes_a_checkpoint(held.claim.id)]
            self.save(jobs_to_save, patience=min(1.0, self._interval / 5))
            if not any(is_streamed(held.job) for held in jobs):
                self.streaming.clear()

    def save(self, jobs: list[HeldJob], patience: float = 0.0) -> None:
        """Tokens of unproven weights, and of a job that has met an error, may be wrong. They are never stored."""
        for held in jobs:
            for unstored in held.checkpoints() if self._trusted.is_set() and held.state != "failing" else ():
                streams = is_streamed(held.job)
                self._outbox.checkpoint(held.claim, unstored, announce=streams, patience=0 if streams else patience)
