"""Conversations between two turns. Nobody tells a worker that one has ended, so its room is kept for a while only."""

import heapq
import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass

from rollq_worker.jobs.cache.forecast import Forecast
from rollq_worker.jobs.cache.working_set import Context, WorkingSet

_MOST_SESSIONS, _MOST_OF_A_SESSION = 16_384, 64


@dataclass(eq=False)
class Pause:
    context: Context
    tip: tuple[int, int] | None
    """The index and the hash of its last chunk, by which the next turn is known."""
    is_gone: bool = False


class Pauses:
    def __init__(self, working_set: WorkingSet, forecast: Forecast) -> None:
        self._set, self._forecast = working_set, forecast
        self._by_session: OrderedDict[str, list[Pause]] = OrderedDict()
        self._awaited: deque[Pause] = deque(maxlen=_MOST_SESSIONS)
        self._expiries: list[tuple[float, int, Context]] = []
        self._order = itertools.count()

    def begin(self, context: Context, now: float) -> None:
        context.idle_since = now
        pause = Pause(context, (len(context.chunks) - 1, context.chunks[-1]) if context.chunks else None)
        self.remember(pause)
        self._awaited.append(pause)
        heapq.heappush(self._expiries, (now + self._forecast.hold_seconds(context.turn), next(self._order), context))

    def remember(self, pause: Pause) -> None:
        session = pause.context.session
        assert session is not None
        self._by_session[session] = [*self._by_session.pop(session, [])[1 - _MOST_OF_A_SESSION :], pause]
        if len(self._by_session) > _MOST_SESSIONS:
            self._by_session.popitem(last=False)

    def end(self, turn: Context, now: float) -> Pause | None:
        """The pause that this turn ends. Its prompt has no tokens yet if the engine is to render it."""

        def likeness(pause: Pause) -> tuple[bool, float]:
            at, name = pause.tip or (0, None)
            return turn.chunks[at : at + 1] == [name], pause.context.idle_since or 0

        # Several conversations may share the name of a session.
        known = self._by_session.get(turn.session or "", [])
        shorter = (one for one in known if not turn.prompt_tokens or one.context.prompt_tokens < turn.prompt_tokens)
        if (pause := max(shorter, key=likeness, default=None)) is None:
            return None
        known.remove(pause)
        earlier = pause.context
        if earlier.idle_since is not None:
            self._forecast.note_return(earlier.turn, now - earlier.idle_since, was_gone=pause.is_gone)
            earlier.idle_since = None
        return pause

    def expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            context = heapq.heappop(self._expiries)[2]
            self._set.discard(context)
            context.chunks = []
        long_ago = now - self._forecast.longest_pause
        while self._awaited and (self._awaited[0].context.idle_since or long_ago) <= long_ago:
            pause = self._awaited.popleft()
            if pause.context.idle_since is not None:
                pause.is_gone = True
                self._forecast.note_gone(pause.context.turn)
