"""Chat requests with a session's name, as the turns of an episode of that name.

Their jobs and results stay whole and are sampled as the request says, because programs read them one by one.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Self

from msgspec.structs import replace

from rollq.client.episodes.ledger import Ledger
from rollq.client.episodes.placing import Place, place
from rollq.gateway.errors import ApiError
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.episodes import MESSAGES_FIELD, EpisodeSettings
from rollq_schemas.jobs import Job, sample_count
from rollq_schemas.queue import Queue
from rollq_schemas.results import Delta, Failure, Result
from rollq_schemas.runtime.tasks import off_loop

_LAST_EVENTS = (b"data: [DONE]\n", b"event: response.completed\n")


class SessionTurn:
    def __init__(self, queue: Queue, ledger: Ledger, found: Place, job: Job) -> None:
        self._queue, self._ledger, self._state, self._place = queue, ledger, ledger.state, found
        self.job = replace(job, turn=found.turn(whole=True))

    @classmethod
    async def of(cls, job: Job, size: int, queue: Queue, ledger_of: Callable[[str], Ledger]) -> Self | None:
        """None stands for a request that is no turn: one with no session, no conversation or several answers."""
        request = job.request
        if job.session is None or request is None or request.path not in MESSAGES_FIELD:
            return None
        if not isinstance(request.body, dict) or sample_count(job) > 1 or request.body.get("use_beam_search"):
            return None
        try:
            check_name("session", job.session)
            ledger = ledger_of(job.session)
            if not await ledger.refresh(queue):
                await queue.episodes.open(job.session, EpisodeSettings(is_session=True))
                if not await ledger.refresh(queue):
                    return None
            if not ledger.settings.is_session:
                raise ApiError(409, "id_in_use", "this session's name is an episode's id; use /episodes/ID/v1")
            return cls(queue, ledger, await off_loop(size, place, request.path, request.body, ledger.turns), job)
        except ValueError:
            # The checks of any job, or vLLM's, will say what is wrong with it.
            return None

    async def recording(self, items: AsyncGenerator[Delta | Result, None]) -> AsyncGenerator[Delta | Result, None]:
        """The end of the answer waits until the turn is recorded, since the agent's next call may follow at once."""
        held: list[Delta | Result] = []
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Result):
                    await self._record(item)
                if held or isinstance(item, Result) or any(event in item.data for event in _LAST_EVENTS):
                    held.append(item)
                else:
                    yield item
        for item in held:
            yield item

    async def _record(self, result: Result) -> None:
        if result.status != "done" or len(result.rollouts) != 1:
            return
        assert result.response is not None
        entry = await off_loop(len(result.response.body), self._place.entry, self._state.run, result)
        if await self._ledger.add(self._queue, self._state, entry, result, departs=False) == "max_turns":
            limit = Failure("max_turns", f"only its first {self._ledger.settings.max_turns:,} turns are recorded")
            await self._queue.episodes.end(self._ledger.id, limit, in_run=self._state.run)
