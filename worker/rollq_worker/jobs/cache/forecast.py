"""What a worker has measured of its conversations, and what follows from it for the cache."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Later turns share the statistics of the last one here, and a forecast looks this many turns ahead.
_TURNS, _HORIZON = 32, 16
_AHEAD = np.minimum(np.add.outer(np.arange(_TURNS), np.arange(_HORIZON)), _TURNS - 1)
# Until it has seen otherwise, a worker assumes that a conversation goes on. The belief weighs as much as two cases.
_PRIOR_CHANCE, _PRIOR_WEIGHT, _MOST_CASES = 0.93, 2, 200
# Many trainers name a session for jobs of one turn too, so little growth is assumed before any has been seen.
_PRIOR_GROWTH = 0.25
_PRIOR_PREFILL_SECONDS = 5e-5
_SMOOTHING = 0.1
_FIRST_JOBS = 8
# A short prefill says more about the time of a step than about that of a token.
_SHORTEST_TIMED_PREFILL = 128
# A pause may be this much longer than any before it, and longer by this share of break-even, and still be waited for.
_PAUSE_SLACK, _GRACE = 1.25, 0.005
# The short pauses are the first to end, so a few say little. Until there are more, this share of break-even stands in.
_FIRST_PAUSE, _ENOUGH_PAUSES = 0.125, 16


class Mean:
    """A moving average."""

    def __init__(self) -> None:
        self.value: float | None = None

    def add(self, sample: float) -> None:
        self.value = sample if self.value is None else self.value + _SMOOTHING * (sample - self.value)


class Forecast:
    def __init__(self, capacity: int) -> None:
        self.first_tokens, self.growth, self.prompt_tokens = Mean(), Mean(), Mean()
        self._capacity = capacity
        self._prefills: deque[float] = deque(maxlen=32)
        self._pauses: deque[float] = deque(maxlen=256)
        self._returned, self._gone = np.zeros(_TURNS), np.zeros(_TURNS)
        self._in_time = np.ones(_TURNS)
        """For each turn, the share of pauses for which room is kept. Only those have any use for a reserve."""

    @property
    def newcomer_tokens(self) -> float:
        """What a new job will add to the cache. With no job to go by, a worker begins with a few."""
        return max(1.0, self.first_tokens.value or self._capacity / _FIRST_JOBS)

    @property
    def turn_tokens(self) -> float:
        return _PRIOR_GROWTH * self.newcomer_tokens if self.growth.value is None else self.growth.value

    @property
    def recompute_seconds(self) -> float:
        """What it costs the engine to compute a typical prompt again."""
        return self._token_seconds * (self.prompt_tokens.value or 0)

    @property
    def longest_pause(self) -> float:
        """A conversation that has been away for longer has probably ended."""
        return _PAUSE_SLACK * max([*self._pauses, _FIRST_PAUSE * self._break_even])

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _SHORTEST_TIMED_PREFILL and seconds > 0:
            self._prefills.append(seconds / tokens)

    def note_gone(self, turn: int) -> None:
        self._count(self._gone, turn, 1)

    def note_return(self, turn: int, pause: float, *, was_gone: bool) -> None:
        self._pauses.append(pause)
        self._count(self._gone, turn, -was_gone)
        self._count(self._returned, turn, 1)

    def hold_seconds(self, turn: int) -> float:
        """How long to keep room for a conversation after this turn: the time that has gained most so far."""
        chance = self._chances()[at := min(turn, _TURNS - 1)]
        assumed = [_FIRST_PAUSE * self._break_even] * (_ENOUGH_PAUSES - len(self._pauses))
        pauses = np.sort([*self._pauses, *assumed]) * _PAUSE_SLACK + _GRACE * self._break_even
        back = np.arange(1, len(pauses) + 1) / len(pauses)
        waited = chance * (np.cumsum(pauses) / len(pauses) + (1 - back) * pauses) + (1 - chance) * pauses
        gains = chance * back * self._break_even - waited
        best = gains.argmax()
        self._in_time[at] = back[best] if gains[best] > 0 else 0
        return float(pauses[best]) if gains[best] > 0 else 0.0

    def reserve(self, turns: Sequence[int], tokens: Sequence[int]) -> float:
        """How far these conversations are expected to outgrow their present size, before enough of them have ended."""
        at = np.minimum(turns, _TURNS - 1)
        alive = (self._chances() * self._in_time)[_AHEAD].cumprod(axis=1)
        sizes = np.bincount(at, tokens, _TURNS) @ alive
        grown = np.bincount(at, minlength=_TURNS) @ alive * np.arange(1, _HORIZON + 1) * self.turn_tokens
        return max(0.0, float((sizes + grown).max()) - sum(tokens))

    def most_reserve(self, conversations: int) -> float:
        return conversations * _HORIZON * self.turn_tokens

    @property
    def _token_seconds(self) -> float:
        # A prefill that shared its step with others seems slower than it is, so the faster ones count.
        return sorted(self._prefills)[len(self._prefills) // 4] if self._prefills else _PRIOR_PREFILL_SECONDS

    @property
    def _break_even(self) -> float:
        """The pause from which it is cheaper to compute a conversation again than to keep it.

        Room that is kept costs its share of the engine's time, and losing it costs its prefill. Both grow with the
        size, so they meet at the time to prefill the whole cache. A prefill also stalls the others, so it counts twice.
        """
        return 2 * self._token_seconds * self._capacity

    def _chances(self) -> NDArray[np.float64]:
        """For each turn, the chance that another follows."""
        return (self._returned + _PRIOR_CHANCE * _PRIOR_WEIGHT) / (self._returned + self._gone + _PRIOR_WEIGHT)

    def _count(self, cases: NDArray[np.float64], turn: int, change: int) -> None:
        at = min(turn, _TURNS - 1)
        cases[at] = max(0, cases[at] + change)
        if self._returned[at] + self._gone[at] > _MOST_CASES:
            self._returned[at] /= 2
            self._gone[at] /= 2
