"""Running the user's agent for one episode, so that whatever it does ends that episode alone."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from typing import Any

from rollq.client.episodes.calls import over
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
        self.episode = Episode(queue, ledger, task, self._base_url)
        self._misses: int | None = None
        """What the gateway had missed at the last look. It is None while the agent has not asked for its URL."""
        self._turns_at_outage: int | None = None

    async def run(self, solve: Solve, seconds: float) -> None:
        """Raises only for trouble that is not the agent's, and then the episode stays open."""
        agent = asyncio.create_task(self._until_solved(solve))
        try:
            # While the trainer's step blocks the event loop the agent stands still, so that time is not counted.
            left = seconds
            while left > 0 and not agent.done():
                await asyncio.wait([agent], timeout=min(left, _TICK_SECONDS))
                left -= _TICK_SECONDS
                await self._note_outage()
            outcome = Failure("timeout", f"the agent had not returned after the episode_timeout of {seconds:g} s")
            await self._end(agent.result() if agent.done() else outcome)
        finally:
            self.episode._is_stopped = True
            if agent.cancel():
                await asyncio.wait([agent], timeout=_CLEAN_UP_SECONDS)

    def _base_url(self) -> str:
        if self.episode._is_stopped:
            raise over(self.episode.id)
        if self._misses is None:
            self._misses = self._gateway.misses
        return self._gateway.base_url(self._ledger)

    async def _until_solved(self, solve: Solve) -> object:
        while True:
            try:
                outcome = await _call(solve, self.episode)
            except (RedisUnavailable, QueueFull):
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                log.debug("the agent of episode %s raised", self.episode.id, exc_info=True)
                outcome = Failure("agent_error", _described(error))
            if self.episode._is_stopped or not await self._may_have_been_cut_off():
                return outcome
            self._misses = self._turns_at_outage = None
            await self._queue.episodes.open(self.episode.id, self._ledger.settings, again=True)
            await self._ledger.refresh(self._queue)

    async def _note_outage(self) -> None:
        if self._misses not in (None, misses := self._gateway.misses):
            await self._ledger.refresh(self._queue)
            self._misses, self._turns_at_outage = misses, len(self._ledger.turns)

    async def _may_have_been_cut_off(self) -> bool:
        """An agent may hide a failed call behind any error or reward. Only an answer since the outage clears it."""
        if self._misses is None:
            return False
        await self._gateway.until_up()
        await self._note_outage()
        if self._turns_at_outage is None or not await self._ledger.refresh(self._queue):
            return False
        return self._ledger.state.state == "open" and len(self._ledger.turns) == self._turns_at_outage

    async def _end(self, outcome: object) -> None:
        self.episode._is_stopped = True
        queue, ledger, run = self._queue, self._ledger, self._ledger.state.run
        try:
            ending = outcome if isinstance(outcome, Failure) else as_reward(outcome)
        except ValueError as error:
            ending = Failure("bad_reward", f"solve must return the reward, but {error}")
        # An agent's harness may have posted the reward, and then `solve` need not return one.
        await queue.episodes.end(ledger.id, ending, in_run=run, overrides=outcome is not None)
        await queue.episodes.cancel_calls(ledger.id)


async def _call(solve: Solve, episode: Episode) -> object:
    task = _own_copy(episode.task)
    if inspect.iscoroutinefunction(solve):
        return await solve(episode, task)
    outcome = await in_background(solve, episode, task)
    return await outcome if inspect.isawaitable(outcome) else outcome


def _own_copy(task: Any) -> Any:
    """An agent that appends to the task's messages must not reach its group. Other objects may be meant for sharing."""
    if type(task) is dict:
        return {key: _own_copy(value) for key, value in task.items()}
    return type(task)(map(_own_copy, task)) if type(task) in (list, tuple) else task


def _described(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)
