"""A request with `X-Session-ID` is a turn of the episode with that id.

It is matched, noted and recorded as any call is. But it is sampled as it says and streams as usual, nothing is replayed
to it, and its job and result stay whole, because programs read them one by one.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Self

from msgspec.structs import replace

from rollq.episodes.calls import CallRefused, NotedCall, failure_of, model_of
from rollq.episodes.log import EpisodeLog
from rollq.episodes.matching import MatchedCall
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.episodes import MESSAGES_FIELD, Ending, EpisodeSettings, LogEntry
from rollq_schemas.jobs import Job, sample_count
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Addition
from rollq_schemas.results import Delta, Failure, Result
from rollq_schemas.runtime.tasks import off_loop

# An SDK takes a streamed answer for complete at one of these events.
_LAST_EVENTS = (b"data: [DONE]\n", b"event: response.completed\n", b"event: message_stop\n")


def _room(turns: list[LogEntry]) -> tuple[int, None]:
    return MAX_TURNS - len(turns), None


class SessionTurn(NotedCall):
    """The gateway runs `job` like any other, and passes its output to `recording`."""

    def __init__(self, queue: Queue, log: EpisodeLog, match: MatchedCall, job: Job, model: str, is_resent: bool):
        super().__init__(queue, log, model)
        self.accept()
        self._match, self._is_resent = match, is_resent
        self.job = replace(job, turn=match.turn(whole=True), meta={"model": model})

    @classmethod
    async def of(
        cls, job: Job, size: int, queue: Queue, log_of: Callable[[str], EpisodeLog], *, is_resent: bool = False
    ) -> Self | None:
        """None stands for a request that is no turn: one with no session, no conversation or several answers."""
        request = job.request
        if job.session is None or request is None or request.path not in MESSAGES_FIELD:
            return None
        if not isinstance(request.body, dict) or sample_count(job) > 1 or request.body.get("use_beam_search"):
            return None
        # If the request is malformed, the checks of any job, or vLLM's, will say what is wrong with it.
        with contextlib.suppress(ValueError):
            check_name("session", job.session)
            log, model = log_of(job.session), model_of(request.body)
            if not await log.refresh(queue) and not await log.open(queue, EpisodeSettings(is_session=True)):
                return None
            if not log.settings.is_session:
                raise CallRefused(Failure("id_in_use", "this session's name is an episode's id; use /episodes/ID/v1"))
            match = await off_loop(size, MatchedCall, request.path, request.body, log.turns, None)
            return cls(queue, log, match, job, model, is_resent)
        return None

    async def recording(self, items: AsyncGenerator[Delta | Result, None]) -> AsyncGenerator[Delta | Result, None]:
        """The end of the answer waits until the turn is in the log, since the agent's next call may follow at once."""
        held: list[Delta | Result] = []
        with contextlib.closing(self._numbers()) as numbers:
            number = next(numbers)
            await self._begin(self.job.id, [self._model])
            self.withdraw()
            async with contextlib.aclosing(items):
                async for item in items:
                    if isinstance(item, Result):
                        await self._record(item, number)
                    if held or isinstance(item, Result) or any(event in item.data for event in _LAST_EVENTS):
                        held.append(item)
                    else:
                        yield item
        for item in held:
            yield item

    async def _record(self, result: Result, number: int) -> None:
        if result.status != "done":
            await self.fail(failure_of(result))
            return
        if result.response is not None and len(result.rollouts) == 1:
            entry = await off_loop(len(result.response.body), self._match.entry, self._state.run, result)
            entry = replace(entry, model=self._model, number=number, is_resent=self._is_resent)
            added: Addition = "lost"
            while added == "lost":
                added = await self._log.add(self._queue, self._at, entry, result, room=_room)
            if added == "max_turns":
                limit = Failure("max_turns", f"only its first {MAX_TURNS:,} turns are recorded")
                await self._queue.episodes.end(self._log.id, Ending(limit), in_run=self._state.run)
        await self.delivered()
