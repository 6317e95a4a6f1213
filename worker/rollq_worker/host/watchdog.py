"""Judges an engine by its progress, because a hung one still passes vLLM's health check."""

import asyncio
import time

from rollq_schemas.jobs import is_streamed
from rollq_worker.engines.base import Engine
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

_STREAM_SECONDS = 0.05


class Watchdog:
    def __init__(self, engine: Engine, runner: Runner, settings: Settings) -> None:
        self.tokens_per_second = 0.0
        self._engine = engine
        self._runner = runner
        self._limit = settings.stall_timeout
        self._tick = min(1.0, settings.stall_timeout / 4, settings.checkpoint_interval / 2)

    async def run(self) -> None:
        """Also prompts the checkpoints, which follow the same clock."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._flush_streams())
            await self._watch()

    async def _watch(self) -> None:
        runner, quiet, tokens = self._runner, 0.0, 0
        while True:
            began = time.monotonic()
            await asyncio.sleep(self._tick)
            before, tokens = tokens, runner.tokens()
            rate = max(0, tokens - before) / (time.monotonic() - began)
            self.tokens_per_second += (rate - self.tokens_per_second) * self._tick / 3
            # Ticks are counted, not seconds, so that a halt of this very process is no stall.
            quiet = quiet + self._tick if runner.running and not runner.frozen and tokens == before else 0.0
            if failure := self._engine.failure():
                runner.report_death(failure)
            elif quiet >= self._limit:
                runner.report_death(f"the engine made no token for {self._limit:g} s (--stall-timeout)")
            else:
                runner.checkpoint_due_jobs()

    async def _flush_streams(self) -> None:
        runner = self._runner
        while True:
            await runner.streams_started.wait()
            await asyncio.sleep(_STREAM_SECONDS)
            runner.checkpoint_due_jobs()
            if not any(is_streamed(held.job) for held in runner.in_engine()):
                runner.streams_started.clear()
