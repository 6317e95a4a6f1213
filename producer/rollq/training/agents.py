"""Running the user's agent for one episode, so that whatever it does ends that episode alone.

An agent may hide a failed call behind any error or reward. So if its gateway was down and no call has been answered
since, its outcome does not count, and it runs again.
"""

import asyncio
import contextlib
import http.client
import importlib.util
import inspect
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollq.episodes.calls import episode_over
from rollq.episodes.episode import Episode, as_reward
from rollq.episodes.log import EpisodeLog
from rollq_schemas.errors import QueueFull, RedisUnavailable, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import in_background, on_a_thread
from rollq_schemas.text import describe, printable, redact

if TYPE_CHECKING:
    from rollq.gateway.server import Embedded

log = logging.getLogger("rollq")

Solve = Callable[[Episode, Any], Any]

# An agent's time is counted in ticks, so that a step that blocks the event loop costs it at most one.
_TICK_SECONDS = 0.25
# An agent that ignores its cancellation is left behind after this long.
_CLEAN_UP_SECONDS = 5.0
# A gateway is probed often enough to notice a quick restart, and a busy one has long to answer.
_PROBE_SECONDS, _ANSWER_SECONDS = 0.1, 30.0


class AgentGateway:
    """Where agents send their HTTP calls. Without a `url`, it is a server in this process, which is never down.

    A thread probes a `url`, because agents elsewhere may meet an outage while the trainer's event loop is blocked.
    The server or the thread starts when an agent first asks for its URL.
    """

    def __init__(self, queue: Queue, url: str | None) -> None:
        self.logs: dict[str, EpisodeLog] = {}
        """Those of the agents that are running. The server answers no others."""
        self.misses = 0
        """This rises for as long as the gateway is down."""
        self._queue, self._url = queue, (url or "").rstrip("/").removesuffix("/v1")
        self._parts = parts = urlsplit(self._url)
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError(f"gateway must be a URL such as http://HOST:8000, not {printable(redact(url))!r}")
        self._address = (parts.hostname or "", parts.port)
        self._server: Embedded | None = None
        self._stop_probing: threading.Event | None = None
        self._probes, self._is_up, self._starting = 0, True, threading.Lock()

    def base_url(self, record: EpisodeLog) -> str:
        with self._starting:
            if not self._url:
                self._server = self._server or self._serve()
                return f"{self._server.url}/episodes/{record.id}/v1"
            if self._stop_probing is None:
                self._stop_probing = threading.Event()
                on_a_thread(self._keep_probing, self._stop_probing)
        # An agent of an earlier run may outlive its trainer, and must not mix its calls with those of this one.
        return f"{self._url}/episodes/{record.id}/runs/{record.state.token}/v1"

    async def until_up(self) -> None:
        """Afterwards `misses` counts every outage that had begun before this call."""
        # The probe that is under way may have had its answer before now.
        fresh = self._probes + 2
        while self._stop_probing is not None and (self._probes < fresh or not self._is_up):
            if not self._is_up:
                self._queue.notify(logging.WARNING, "the gateway", f"{redact(self._url)} does not answer; start it")
            await asyncio.sleep(_PROBE_SECONDS / 2)

    async def close(self) -> None:
        server, stop_probing = self._server, self._stop_probing
        self._server = self._stop_probing = None
        if stop_probing is not None:
            stop_probing.set()
        if server is not None:
            await server.close()

    def _serve(self) -> "Embedded":
        if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
            raise RollqError("an episode's base_url needs rollq's `gateway` extra")
        from rollq.gateway.server import Embedded

        return Embedded(self._queue, self.logs)

    def _keep_probing(self, stop: threading.Event) -> None:
        """The gateway has no such route, so a probe costs it nothing. A proxy with no gateway behind it says 502."""
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        while not stop.is_set():
            try:
                with contextlib.closing(kind(*self._address, timeout=_ANSWER_SECONDS)) as connection:
                    connection.request("HEAD", f"{self._parts.path}/episodes")
                    self._is_up = connection.getresponse().status < 500
            except (OSError, http.client.HTTPException):
                self._is_up = False
            self.misses += not self._is_up
            self._probes += 1
            stop.wait(_PROBE_SECONDS)


class Attempt:
    """One agent at work on one open episode."""

    def __init__(self, queue: Queue, record: EpisodeLog, task: Any, gateway: AgentGateway) -> None:
        self._queue, self._log, self._gateway = queue, record, gateway
        self.episode = Episode(queue, record, task, self._base_url)
        self._misses: int | None = None
        """What the gateway had missed at the last look. It is None while the agent has not asked for its URL."""
        self._turns_at_outage: int | None = None

    async def run(self, solve: Solve, seconds: float) -> None:
        """Raises only for trouble that is not the agent's, and then the episode stays open."""
        self._gateway.logs[self._log.id] = self._log
        agent = asyncio.create_task(self._until_solved(solve))
        try:
            left = seconds
            while left > 0 and not agent.done():
                await asyncio.wait([agent], timeout=min(left, _TICK_SECONDS))
                left -= _TICK_SECONDS
                await self._note_outage()
            outcome = Failure("timeout", f"the agent had not returned after the episode_timeout of {seconds:g} s")
            await self._end(agent.result() if agent.done() else outcome)
        finally:
            self.episode._is_stopped = True
            del self._gateway.logs[self._log.id]
            if agent.cancel():
                await asyncio.wait([agent], timeout=_CLEAN_UP_SECONDS)

    def _base_url(self) -> str:
        if self.episode._is_stopped:
            raise episode_over(self.episode.id)
        if self._misses is None:
            self._misses = self._gateway.misses
        return self._gateway.base_url(self._log)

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
            await self._log.open(self._queue, self._log.settings, again=True)

    async def _note_outage(self) -> None:
        if self._misses not in (None, misses := self._gateway.misses):
            await self._log.refresh(self._queue)
            self._misses, self._turns_at_outage = misses, len(self._log.turns)

    async def _may_have_been_cut_off(self) -> bool:
        if self._misses is None:
            return False
        await self._gateway.until_up()
        await self._note_outage()
        if self._turns_at_outage is None or not await self._log.refresh(self._queue):
            return False
        return self._log.state.state == "open" and len(self._log.turns) == self._turns_at_outage

    async def _end(self, outcome: object) -> None:
        self.episode._is_stopped = True
        try:
            verdict = outcome if isinstance(outcome, Failure) else as_reward(outcome)
        except ValueError as error:
            verdict = Failure("bad_reward", f"solve must return the reward, but {error}")
        # An agent's harness may have posted the reward, and then `solve` need not return one.
        await self._queue.episodes.end(self._log.id, verdict, in_run=self._log.state.run, overrides=outcome is not None)
        await self._queue.episodes.cancel_calls(self._log.id)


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
