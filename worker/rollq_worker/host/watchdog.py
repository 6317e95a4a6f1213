"""Judges an engine by its progress, because a hung one still passes vLLM's health check."""

import asyncio
import logging
import time

from rollq_schemas.routes import TOKENIZER_ROUTES
from rollq_schemas.text import printable
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")


def _waits_for_the_core(held: HeldJob, has_lingered: bool) -> bool:
    """An embedding has no sample, and neither has a request that is about to be refused, but that one leaves soon."""
    is_tokenizing = held.job.request is not None and held.job.request.path in TOKENIZER_ROUTES
    return any(held.generations()) or (has_lingered and not is_tokenizing)


class Watchdog:
    def __init__(self, engine: Engine, runner: Runner, settings: Settings) -> None:
        self.tokens_per_second = 0.0
        self._engine, self._runner, self._limit = engine, runner, settings.stall_timeout
        self._slow_after = settings.slow_job
        self._slow: set[HeldJob] = set()

    async def run(self) -> None:
        """Raises `EngineDead` once the engine has died or stalled."""
        runner, tick, quiet, tokens = self._runner, min(1.0, self._limit / 4), 0.0, self._runner.tokens()
        waits: dict[HeldJob, float] = {}
        while max([quiet, *waits.values()]) < self._limit:
            began = time.monotonic()
            await asyncio.sleep(tick)
            if failure := self._engine.failure():
                raise EngineDead(failure)
            self._log_slow_jobs()
            before, tokens = tokens, runner.tokens()
            rate = max(0, tokens - before) / (time.monotonic() - began)
            self.tokens_per_second += (rate - self.tokens_per_second) * tick / 3
            # It counts ticks and not seconds, so that a halt of this very process is not taken for a stall.
            if tokens > before or runner.frozen:
                quiet, waits = 0.0, {}
                continue
            # Jobs that give up one after another add up to a stall. One that needs no engine core counts only if it
            # waits for the whole time itself.
            waits = {held: waits.get(held, 0.0) + tick for held in runner.slots.in_engine()}
            quiet += tick if any(_waits_for_the_core(held, wait > tick) for held, wait in waits.items()) else 0.0
        raise EngineDead(f"the engine made no token for {self._limit:g} s (--stall-timeout)")

    def _log_slow_jobs(self) -> None:
        now = time.monotonic()
        slow = {held for held in self._runner.slots.in_engine() if now - held.started_at > self._slow_after}
        for held in slow - self._slow:
            id, tokens = printable(held.claim.id), sum(sample.count() for sample in held.samples.values())
            log.warning("job %s has run for %.0f s and has %d tokens so far", id, now - held.started_at, tokens)
        self._slow = slow
