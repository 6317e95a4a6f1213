"""Judges an engine by its progress, because a hung one still passes vLLM's health check."""

import asyncio
import time

from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.jobs.runner import Runner


class Watchdog:
    def __init__(self, engine: Engine, runner: Runner, stall_timeout: float) -> None:
        self.tokens_per_second = 0.0
        self._engine, self._runner, self._limit = engine, runner, stall_timeout

    async def run(self) -> None:
        """Raises `EngineDead` once the engine has died or stalled."""
        runner, tick, quiet, tokens = self._runner, min(1.0, self._limit / 4), 0.0, self._runner.tokens()
        while quiet < self._limit:
            began = time.monotonic()
            await asyncio.sleep(tick)
            if failure := self._engine.failure():
                raise EngineDead(failure)
            runner.clear_suspects()
            before, tokens = tokens, runner.tokens()
            rate = max(0, tokens - before) / (time.monotonic() - began)
            self.tokens_per_second += (rate - self.tokens_per_second) * tick / 3
            # It counts ticks and not seconds, so that a halt of this very process is not taken for a stall.
            quiet = quiet + tick if runner.slots.running and not runner.frozen and tokens == before else 0.0
        raise EngineDead(f"the engine made no token for {self._limit:g} s (--stall-timeout)")
