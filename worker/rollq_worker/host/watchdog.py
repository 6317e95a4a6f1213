"""Judges an engine by its progress, because a hung one still passes vLLM's health check."""

import asyncio
import time

from rollq_schemas.routes import TOKENIZER_ROUTES
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.runner import Runner


def _waits_for_the_core(held: HeldJob, has_lingered: bool) -> bool:
    """An embedding has no sample, and neither has a request that is about to be refused, but that one leaves soon."""
    is_tokenizing = held.job.request is not None and held.job.request.path in TOKENIZER_ROUTES
    return any(held.generations()) or (has_lingered and not is_tokenizing)


class Watchdog:
    def __init__(self, engine: Engine, runner: Runner, stall_timeout: float) -> None:
        self.tokens_per_second = 0.0
        self._engine, self._runner, self._limit = engine, runner, stall_timeout

    async def run(self) -> None:
        """Raises `EngineDead` once the engine has died or stalled."""
        runner, tick, quiet, tokens = self._runner, min(1.0, self._limit / 4), 0.0, self._runner.tokens()
        waits: dict[HeldJob, float] = {}
        while max([quiet, *waits.values()]) < self._limit:
            began = time.monotonic()
            await asyncio.sleep(tick)
            if failure := self._engine.failure():
                raise EngineDead(failure)
            runner.clear_suspects()
            before, tokens = tokens, runner.tokens()
            rate = max(0, tokens - before) / (time.monotonic() - began)
            self.tokens_per_second += (rate - self.tokens_per_second) * tick / 3
            # It counts ticks and not seconds, so that a halt of this very process is not taken for a stall.
            if tokens > before or runner.frozen:
                quiet, waits = 0.0, {}
                continue
            # Jobs that give up one after another add up to a stall. One that needs no engine core counts only if it
            # waits for the whole time itself.
            waits = {held: waits.get(held, 0.0) + tick for held in runner.slots.in_engine() if held.slots}
            quiet += tick if any(_waits_for_the_core(held, wait > tick) for held, wait in waits.items()) else 0.0
        raise EngineDead(f"the engine made no token for {self._limit:g} s (--stall-timeout)")
