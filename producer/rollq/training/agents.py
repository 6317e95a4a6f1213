"""Running the user's agent for one episode, so that whatever it does ends that episode alone.

If a fault of the infrastructure may have touched what the agent returned, that does not count, and the agent runs
again. `episodes/outcome.py` knows the faults that have left a note. An outage that can leave none spoils the run unless
the policy has gone on with a conversation since, which shows that the agent has got over it. That says nothing of a
call to a judge, so with `models` every outage counts in which calls could not connect.

If Redis has lost writes during a run, a turn or a note may be missing, and that run does not count either.
"""

import asyncio
import errno
import functools
import inspect
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from rollq.episodes.episode import Episode, as_reward
from rollq.episodes.log import LOST_WRITES, EpisodeLog
from rollq.episodes.outcome import UNANSWERED, end, is_policys, judge, unanswered_calls
from rollq.training.outages import AgentGateway
from rollq.training.samples import Seconds
from rollq_schemas.episodes import Ending, EpisodeSettings
from rollq_schemas.errors import CorruptRecord, QueueFull, RedisUnavailable, RollqError, UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import CANCELLED
from rollq_schemas.queue.readers import Reader
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Solve = Callable[[Episode, Any], Any]

# An agent's time is counted in ticks, so that a step that blocks the event loop costs it at most one.
_TICK_SECONDS = 0.25
# An agent that ignores its cancellation is left behind after this long.
_CLEAN_UP_SECONDS = 5.0
# An episode fails once it has used up its chances. A fault costs a fifth of them, as the episode may be its cause.
# One during an outage costs far less, and a loss of writes nothing.
_CHANCES, _COST_OF_A_FAULT, _COST_IN_AN_OUTAGE = 25, 5, 1


class Agent(NamedTuple):
    """What is the same for all of a stream's episodes."""

    solve: Solve
    timeout: float
    gateway: AgentGateway
    is_graded: bool
    """The stream's `reward` grades the episode, so its agent need return nothing."""
    is_archived: bool


class Attempt:
    """One agent at work on one episode, until that has ended with a sound record."""

    def __init__(
        self, queue: Queue, agent: Agent, record: EpisodeLog, settings: EpisodeSettings, task: Any, reader: Reader
    ) -> None:
        self._queue, self._agent, self._gateway, self._reader = queue, agent, agent.gateway, reader
        self._log, self._settings, self._task = record, settings, task
        self.seconds = Seconds()
        self._misses, self._cuts, self._chances = 0, 0, _CHANCES
        self._losses = 0, 0
        """The counts of the witness and of the log, as the present run began."""
        self._turns_at_outage: int | None = None
        self._fault: Failure | None = None

    async def run(self, losses: int) -> Episode:
        """Returns the ended episode, loaded. Raises only if Redis stays away, and then the episode stays open."""
        await self._open(losses, voids=False)
        self._gateway.logs[self._log.id] = self._log
        try:
            while True:
                episode = Episode(self._queue, self._log, self._task)
                fault = await self._run_once(episode) if self._log.state.state == "open" else None
                damage = None if fault else await self._load(episode)
                if await self._has_lost_writes():
                    fault = LOST_WRITES
                elif damage and self._is_out_of_chances(_COST_OF_A_FAULT):
                    episode.status, episode.reward, episode.error = "failed", None, damage
                    return episode
                if (cause := fault or damage) is None:
                    return episode
                log.warning("episode %s runs again: %s: %s", self._log.id, cause.code, cause.message)
                losses = await self._gateway.witness.count_losses()
                for queue in () if damage is None else self._log.queues(self._queue):
                    await queue.episodes.forget(self._log.id)
                await self._open(losses, voids=True)
        finally:
            del self._gateway.logs[self._log.id]

    async def _run_once(self, episode: Episode) -> Failure | None:
        """Ends the episode, or else returns the fault for which it runs again."""
        self._misses, self._cuts = misses, _ = await self._gateway.until_up()
        self._turns_at_outage = self._fault = None
        began, at, returned = time.monotonic(), self._log.run, await self._solved(episode)
        if self._agent.is_archived:
            self.seconds = await self._own_time(began, has_graded=not isinstance(returned, Failure | None))
        ending, is_fault = await self._judged(returned)
        if self._log.state.failure == CANCELLED:
            return None
        if await self._has_lost_writes():
            return LOST_WRITES
        cost = _COST_OF_A_FAULT if misses == self._gateway.misses else _COST_IN_AN_OUTAGE
        if is_fault and not self._is_out_of_chances(cost):
            await self._until_answered(ending.policy or [])
            return cast(Failure, ending.outcome)
        # A trusted grader may have posted the reward, and then `solve` need not return one.
        await end(self._queue, self._log, at, ending, overrides=is_fault or returned is not None)
        return None

    def _is_out_of_chances(self, cost: int) -> bool:
        self._chances -= cost
        return self._chances <= 0

    async def _load(self, episode: Episode) -> Failure | None:
        """Returns what is wrong with its record, if anything is."""
        try:
            if not await self._log.refresh(self._queue, with_notes=True) or self._log.state.state == "open":
                return LOST_WRITES
            await episode._load()
            episode.branches  # noqa: B018 (This checks the turns against the log.)
        except (UnknownJob, CorruptRecord) as error:
            return Failure("lost_turn", str(error))
        return None

    async def _has_lost_writes(self) -> bool:
        is_noted = any(note.failure == LOST_WRITES for note in self._log.notes.calls)
        return self._losses != (await self._gateway.witness.count_losses(), self._log.losses) or is_noted

    async def _open(self, losses: int, *, voids: bool) -> None:
        """Begin a run. `losses` is the witness's count from before anything of the record was judged or deleted."""
        await self._log.open_again(self._queue, self._settings, self._reader, voids=voids)
        self._losses = losses, self._log.losses
        self._log.unnoted.clear()

    async def _solved(self, episode: Episode) -> object:
        """What the agent returns, or why it has failed. Time in which one of its calls is under way is not its own."""
        episode._base_url = functools.partial(self._base_url, self._log.state.token)
        seconds, taken = self._agent.timeout, self._gateway.witness.taken
        before = _covered(await self._busy_spans()) if self._log.state.run > 1 else 0
        agent, spent, allowed = asyncio.create_task(self._returned(episode)), 0.0, seconds
        try:
            while not (await asyncio.wait([agent], timeout=min(allowed - spent, _TICK_SECONDS)))[0]:
                if taken != self._gateway.witness.taken:
                    taken = self._gateway.witness.taken
                    if await self._log.refresh(self._queue) and self._log.state.failure == CANCELLED:
                        return CANCELLED
                if self._losses != (self._gateway.witness.losses, self._log.losses):
                    return LOST_WRITES
                await self._note_outage()
                if (spent := spent + _TICK_SECONDS) >= allowed:
                    allowed = seconds + _covered(await self._busy_spans()) - before
                if spent >= allowed and not agent.done():
                    return Failure("timeout", f"the agent had not returned after the episode_timeout of {seconds:g} s")
            return agent.result()
        finally:
            episode._is_stopped = True
            if agent.cancel():
                await asyncio.wait([agent], timeout=_CLEAN_UP_SECONDS)

    def _base_url(self, token: str) -> str:
        """It does not take the episode, since that cycle would keep the turns in memory until a full collection."""
        try:
            return self._gateway.base_url(self._log.id, token)
        except RollqError as error:
            self._fault = Failure("outage", str(error))
            raise

    async def _returned(self, episode: Episode) -> object:
        try:
            return await _call(self._agent.solve, episode)
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            log.debug("the agent of episode %s raised", episode.id, exc_info=True)
            error: BaseException = raised
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, RedisUnavailable | QueueFull) or getattr(error, "errno", None) == errno.EMFILE:
                self._fault = Failure("outage", describe(error))
            return Failure("agent_error", describe(error))
        finally:
            self._gateway.check_this_process()

    async def _busy_spans(self) -> list[tuple[float, float]]:
        queues = self._log.queues(self._queue)
        return [span for queue in queues for span in await queue.episodes.busy_spans(self._log.id)]

    async def _own_time(self, began: float, *, has_graded: bool) -> Seconds:
        """An agent that returns the reward is taken to have worked on that since its last answer."""
        ended, found = time.monotonic(), await self._busy_spans()
        first, last = began - time.monotonic(), ended - time.monotonic()
        spans = [(max(start, first), min(stop, last)) for start, stop in found if stop > first]
        grading = last - max((stop for _, stop in spans), default=last) if has_graded else 0
        return Seconds(tools=max(0, last - first - _covered(spans) - grading), grading=grading)

    async def _note_outage(self) -> None:
        if self._misses != (misses := self._gateway.misses):
            await self._log.refresh(self._queue)
            self._misses, self._turns_at_outage = misses, len(self._log.turns)

    async def _judged(self, returned: object) -> tuple[Ending, bool]:
        try:
            is_no_number = isinstance(returned, Failure) or (returned is None and self._agent.is_graded)
            given = cast(Failure | None, returned) if is_no_number else as_reward(returned)
        except ValueError as error:
            given = Failure("bad_reward", f"solve must return the reward, but {error}")
        await self._gateway.until_up(afresh=True)
        ending, is_fault = await judge(self._queue, self._log, given)
        if self._fault is None and await self._may_have_been_cut_off(ending.policy or []):
            self._fault = Failure("outage", self._gateway.last_outage)
        if self._fault is not None:
            return Ending(self._fault, None, ending.policy), True
        # An agent that has used up its own time may be cut off in the middle of a call, which is no fault.
        is_late = isinstance(given, Failure) and given.code == "timeout" and ending.outcome == UNANSWERED
        return (ending._replace(outcome=given), False) if is_late else (ending, is_fault)

    async def _may_have_been_cut_off(self, policy: list[str]) -> bool:
        self._gateway.check_this_process()
        await self._note_outage()
        if self._turns_at_outage is None:
            return False
        since = self._log.turns[self._turns_at_outage :]
        has_gone_on = any(turn.after and not turn.begins and is_policys(turn.model, policy) for turn in since)
        return not has_gone_on or (bool(self._log.settings.models) and self._cuts != self._gateway.cuts)

    async def _until_answered(self, policy: list[str]) -> None:
        """The jobs of the calls that were given up go on. Once they are done, the next run gets its answers at once."""
        began = time.monotonic()
        for note in unanswered_calls(self._log, policy):
            queue = self._log.queue_for(self._queue, note.model)
            while any(job.finished_at is None for job in await queue.jobs.statuses([note.job or ""])):
                await queue.still_waiting(f"a call that the agent of episode {self._log.id} has given up", began)
                await asyncio.sleep(_TICK_SECONDS)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time in which at least one of them was under way."""
    total, until = 0.0, -math.inf
    for start, stop in sorted(spans):
        total, until = total + max(0, stop - max(start, until)), max(until, stop)
    return total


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
