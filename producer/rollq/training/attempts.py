"""Running the user's agent for one episode, so that whatever it does ends that episode alone."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from typing import Any

from rollq.client.episodes.episode import Episode, as_reward
from rollq.client.episodes.ledger import Ledger
from rollq.training.gateways import Gateway
from rollq_schemas.errors import QueueFull, RedisUnavailable
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Solve = Callable[[Episode, Any], Any]

_TICK_SECONDS = 0.25
_CLEAN_UP_SECONDS = 5.0


class Attempt:
    def __init__(self, queue: Queue, ledger: Ledger, task: Any, gateway: Gateway) -> None:
        self._queue, self._ledger, self._gateway = queue, ledger, gateway
        self.episode = Episode(queue, ledger, task, lambda: gateway.base_url(ledger))

    async def run(self, solve: Solve, seconds: float) -> None:
        """Raises only for trouble that is not the agent's, and then the episode stays open."""
        agent = asyncio.create_task(self._until_solved(solve))
        try:
            # While the trainer's step blocks the event loop the agent stands still, so that time is not counted.
            left = seconds
            while left > 0 and not agent.done():
                await asyncio.wait([agent], timeout=min(left, _TICK_SECONDS))
                left -= _TICK_SECONDS
            outcome = Failure("timeout", f"the agent had not returned after the episode_timeout of {seconds:g} s")
            await self._end(agent.result() if agent.done() else outcome)
        finally:
            if agent.cancel():
                await asyncio.wait([agent], timeout=_CLEAN_UP_SECONDS)

    async def _until_solved(self, solve: Solve) -> object:
        while True:
            try:
                return await _call(solve, self.episode)
            except (RedisUnavailable, QueueFull):
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    return Failure("cancelled", "the stream has stopped the agent")
                if not await self._gateway.outlast_outage():
                    log.debug("the agent of episode %s raised", self.episode.id, exc_info=True)
                    return Failure("agent_error", describe(error))
            await self._queue.episodes.open(self.episode.id, self._ledger.settings, again=True)
            await self._ledger.refresh(self._queue)

    async def _end(self, outcome: object) -> None:
        queue, ledger, run = self._queue, self._ledger, self._ledger.state.run
        try:
            ending = outcome if isinstance(outcome, Failure) else as_reward(outcome)
        except ValueError as error:
            ending = Failure("bad_reward", f"solve must return the reward, but {error}")
        # An agent's harness may have posted the reward, and then `solve` need not return one.
        await queue.episodes.end(ledger.id, ending, in_run=run, overrides=outcome is not None)
        await queue.episodes.cancel_calls(ledger.id)


async def _call(solve: Solve, episode: Episode) -> object:
    if inspect.iscoroutinefunction(solve):
        return await solve(episode, episode.task)
    outcome = await in_background(solve, episode, episode.task)
    return await outcome if inspect.isawaitable(outcome) else outcome
