"""How long this worker's engine takes for a step, and whether that makes it slow beside the others.

A step takes longer with more samples and longer contexts, but never more than in proportion to either. So a peer's step
at any load bounds what a sound engine would take at this one's. A worker is slow if even its best recent step is far
above that bound for most of its peers. The best step counts because a prefill or a hiccup spoils single ones.

A slow worker gets little work, and so few new measurements. Its verdict therefore lapses, later each time.
"""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rollq_schemas.queue.leases import PeerSpeed, StepTime
from rollq_schemas.results import Rollout
from rollq_worker.engines.base import Generation
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.slots import Slots

# A measurement lasts at least the first figure, and a verdict rests on those of about the second.
_WINDOW_SECONDS, _EVIDENCE_SECONDS = 0.1, 2.0
# Below half the speed of most others, a fair share of a batch takes a worker longer than they would need for all of it.
# The factor is higher by the second figure over the seconds of evidence.
_SLOW_FACTOR, _DOUBT_SECONDS = 2.0, 0.8
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 120.0
# For each power of two of samples, peers get the best of so many steps, for this long.
_KEPT_STEPS, _KEPT_SECONDS = 8, 300.0
# Timers cannot tell shorter steps apart.
_SHORTEST_STEP = 0.001


class _Window(NamedTuple):
    step: StepTime
    seconds: float
    is_clean: bool
    """No job waited through all of it for its first token, as one does during a long prefill."""


def slowness(steps: Sequence[StepTime], peers: Sequence[PeerSpeed]) -> float:
    """At least how many times longer a step takes here than on most of the peers. It is 1 without a sound one."""
    if not steps or all(peer.is_slow for peer in peers):
        return 1.0

    def bound(mine: StepTime, peer: PeerSpeed) -> float:
        return min(one.seconds * max(1, mine.samples / one.samples, mine.context / one.context) for one in peer.steps)

    return min(mine.seconds / statistics.median_low(bound(mine, peer) for peer in peers) for mine in steps)


class Speedometer:
    """It follows one running sample at a time, from one of its tokens to a later one."""

    def __init__(self, slots: Slots) -> None:
        self.slowness: float | None = None
        """This is set while the worker is slow."""
        self._slots = slots
        self._recent, self._measured_at, self._rest = deque[_Window](), 0.0, _FIRST_REST_SECONDS
        self._by_load: dict[int, tuple[float, deque[StepTime]]] = {}
        self._watched: Generation | None = None
        self._count, self._start, self._prefilling = 0, (0.0, 0), list[HeldJob]()

    @property
    def has_evidence(self) -> bool:
        return sum(window.is_clean for window in self._recent) >= 2

    @property
    def slow_step(self) -> float | None:
        """The seconds of a step, if the worker is slow."""
        return min(window.step.seconds for window in self._recent) if self.slowness else None

    def steps(self) -> list[StepTime]:
        since = time.monotonic() - _KEPT_SECONDS
        return [min(steps, key=lambda one: one.seconds) for at, steps in self._by_load.values() if at > since]

    def look(self, now: float, *, is_frozen: bool) -> bool:
        """Call it at every tick. Returns whether there is news that should not wait for the next heartbeat."""
        jobs = [] if is_frozen else self._slots.in_engine()
        if not any(self._watched in held.generations() for held in jobs):
            self._watched = next((one for held in jobs for one in held.generations() if one.count()), None)
            self._begin(now, jobs)
            return False
        assert self._watched is not None
        before, self._count = self._count, self._watched.count()
        seconds, tokens = now - self._start[0], self._count - self._start[1]
        if self._count == before or seconds < _WINDOW_SECONDS or tokens < 1:
            return False
        stuck = sum(held.slots for held in self._prefilling if not held.tokens_made())
        is_clean = stuck <= max(0, self._slots.running - self._slots.capacity)
        step, is_new_load = self._note(seconds / tokens, now)
        self._recent.append(_Window(step, seconds, is_clean))
        self._measured_at = now
        while len(self._recent) > 2 and sum(one.seconds for one in self._recent) > _EVIDENCE_SECONDS:
            self._recent.popleft()
        self._begin(now, jobs)
        return is_new_load or (1 < len(self._recent) <= 5 and self._evidence < _EVIDENCE_SECONDS / 2)

    def note_ending(self, rollouts: Sequence[Rollout]) -> bool:
        """On a fast worker, samples may end before they have been followed for long enough. Returns as `look` does."""
        now, noted_at = time.monotonic(), self._by_load.get(self._slots.running.bit_length(), (0.0,))[0]
        if now - noted_at < _WINDOW_SECONDS or not rollouts:
            return False
        timing, tokens = rollouts[0].timing, rollouts[0].token_count
        if tokens < 4 or rollouts[0].continued or not (timing.total and timing.first_token):
            return False
        return self._note((timing.total - timing.first_token) / (tokens - 1), now)[1]

    def judge(self, peers: Sequence[PeerSpeed]) -> None:
        if time.monotonic() - self._measured_at > self._rest + self._evidence:
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS) if self.slowness else self._rest
            self._recent.clear()
        factor = slowness([window.step for window in self._recent], peers) if self.has_evidence else 1.0
        is_slow = factor > _SLOW_FACTOR + (0 if self.slowness else _DOUBT_SECONDS / max(self._evidence, 1e-3))
        self.slowness = factor if is_slow else None
        if not is_slow and self._evidence > _EVIDENCE_SECONDS / 2:
            self._rest = _FIRST_REST_SECONDS

    @property
    def _evidence(self) -> float:
        return sum(window.seconds for window in self._recent if window.is_clean)

    def _begin(self, now: float, jobs: list[HeldJob]) -> None:
        self._count = self._watched.count() if self._watched else 0
        self._start, self._prefilling = (now, self._count), [held for held in jobs if not held.tokens_made()]

    def _note(self, seconds: float, now: float) -> tuple[StepTime, bool]:
        jobs, samples = self._slots.in_engine(), max(1, self._slots.running)
        context = sum(
            held.tokens_made() + held.slots * (0 if held.prompt is None else len(held.prompt)) for held in jobs
        )
        step = StepTime(round(max(seconds, _SHORTEST_STEP), 4), samples, max(1, context))
        at, steps = self._by_load.get(samples.bit_length()) or (0.0, deque(maxlen=_KEPT_STEPS))
        if is_new := now - at > _KEPT_SECONDS:
            steps.clear()
        steps.append(step)
        self._by_load[samples.bit_length()] = now, steps
        return step, is_new
