"""How long this worker's engine takes for a step, and whether that makes it slow beside the others.

A step takes longer with more samples and longer contexts, but never more than in proportion to either. So a peer's step
at any load bounds what a sound engine would take at this one's. A worker is slow if even its best recent step is far
above that bound for most of its peers. A prefill explains any delay, so only steps without one count against a worker.

A slow worker gets little work, and so few new measurements. So it is put on trial again from time to time.
"""

import math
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
    clean_seconds: float
    """Its length, or 0 if a job began or stood still in it, as one does during a prefill."""
    seconds: float


def expected_step(loads: Sequence[StepTime], peers: Sequence[PeerSpeed]) -> float:
    """The most that a step would take most of the peers, at the lightest of these loads.

    Work piles up on a slow worker, and a heavier load would explain too much.
    """

    def bound(mine: StepTime, peer: PeerSpeed) -> float:
        return min(one.seconds * max(1, mine.samples / one.samples, mine.context / one.context) for one in peer.steps)

    if all(peer.is_slow for peer in peers):
        return math.inf
    return min(statistics.median_low(bound(mine, peer) for peer in peers) for mine in loads)


class Speedometer:
    """It follows one running sample at a time, from one of its tokens to a later one."""

    def __init__(self, slots: Slots) -> None:
        self.slowness: float | None = None
        """At least how many times longer its steps take, from when it is found slow until it is found sound."""
        self.slow_step: float | None = None
        """The seconds of a step, while it is slow and not on trial. It then gives way to the others."""
        self._slots, self._proof = slots, list[StepTime]()
        self._recent, self._measured_at, self._rest = deque[_Window](), 0.0, _FIRST_REST_SECONDS
        self._by_load: dict[int, tuple[float, deque[StepTime]]] = {}
        self._watched: Generation | None = None
        self._count, self._start, self._tokens_at_start = 0, (0.0, 0), dict[HeldJob, int]()
        self._has_prefilled = False

    @property
    def wants_peers(self) -> bool:
        return bool(self.slowness or (len(self._recent) > 1 and self._evidence))

    def report(self) -> PeerSpeed:
        since = time.monotonic() - _KEPT_SECONDS
        best = [min(steps, key=lambda one: one.seconds) for at, steps in self._by_load.values() if at > since]
        return PeerSpeed(self.slow_step is not None, best)

    def look(self, now: float, *, is_frozen: bool) -> bool:
        """Call it at every tick. Returns whether there is news that should not wait for the next heartbeat."""
        jobs = [] if is_frozen else self._slots.in_engine()
        if self._watched is None or not any(self._watched in held.generations() for held in jobs):
            begun = ((held, one) for held in jobs for one in held.generations() if one.count())
            held, self._watched = next(begun, (None, None))
            self._begin(now, jobs)
            if held and not self._recent:
                # The wait for the first tokens holds a prefill, so it can only speak for the worker.
                self._add(_Window(self._step((now - held.started_at) / self._count), 0, 0), now)
            return False
        before, self._count = self._count, self._watched.count()
        seconds, tokens = now - self._start[0], self._count - self._start[1]
        if self._count == before or seconds < _WINDOW_SECONDS or tokens < 1:
            return False
        step, is_new_load = self._note(seconds / tokens, now)
        self._add(_Window(step, seconds if self._is_clean(jobs) else 0, seconds), now)
        self._begin(now, jobs)
        return is_new_load or bool(self._recent[-1].clean_seconds and self._evidence < _EVIDENCE_SECONDS / 4)

    def note_ending(self, held: HeldJob, rollouts: Sequence[Rollout]) -> bool:
        """On a fast worker, samples may end before they have been followed for long enough. Returns as `look` does."""
        self._has_prefilled |= not self._tokens_at_start.get(held)
        now, noted_at = time.monotonic(), self._by_load.get(self._slots.running.bit_length(), (0.0,))[0]
        if now - noted_at < _WINDOW_SECONDS or not rollouts or held.job.scoring:
            return False
        timing, tokens = rollouts[0].timing, rollouts[0].token_count
        if tokens < 4 or rollouts[0].continued or not timing.total:
            return False
        return self._note((timing.total - (timing.first_token or 0)) / (tokens - 1), now)[1]

    def judge(self, peers: Sequence[PeerSpeed]) -> None:
        if time.monotonic() - self._measured_at > self._rest + _EVIDENCE_SECONDS and self._recent:
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS) if self.slow_step else self._rest
            self._recent.clear()
            self.slow_step = None
        clean = [window.step for window in self._recent if window.clean_seconds]
        if len(self._recent) < 2 or not (loads := clean or (self._proof if self.slow_step else [])):
            self.slowness = self.slowness if peers else None
            return
        best = min(window.step.seconds for window in self._recent)
        factor = best / expected_step(loads, peers)
        if factor > _SLOW_FACTOR + (0 if self.slowness else _DOUBT_SECONDS / self._evidence):
            self.slowness, self.slow_step, self._proof = factor, best, loads
        else:
            self.slowness, self.slow_step, self._rest = None, None, _FIRST_REST_SECONDS

    @property
    def _evidence(self) -> float:
        return sum(window.clean_seconds for window in self._recent)

    def _is_clean(self, jobs: list[HeldJob]) -> bool:
        """Prefetched samples stand still too, while they wait in the engine for a slot."""
        gains = [(held, self._tokens_at_start.get(held, 0), held.tokens_made()) for held in jobs]
        has_begun = self._has_prefilled or any(after and not before for _, before, after in gains)
        still = sum(held.slots for held, before, after in gains if before == after)
        return not has_begun and still <= max(0, self._slots.running - self._slots.capacity)

    def _begin(self, now: float, jobs: list[HeldJob]) -> None:
        self._count, self._has_prefilled = self._watched.count() if self._watched else 0, False
        self._start, self._tokens_at_start = (now, self._count), {held: held.tokens_made() for held in jobs}

    def _add(self, window: _Window, now: float) -> None:
        self._recent.append(window)
        self._measured_at = now
        while len(self._recent) > 2 and sum(one.seconds for one in self._recent) > _EVIDENCE_SECONDS:
            self._recent.popleft()

    def _step(self, seconds: float) -> StepTime:
        jobs = self._slots.in_engine()
        prompts = sum(held.slots * len(held.prompt) for held in jobs if held.prompt is not None)
        context = prompts + sum(held.tokens_made() for held in jobs)
        return StepTime(round(max(seconds, _SHORTEST_STEP), 4), max(1, self._slots.running), max(1, context))

    def _note(self, seconds: float, now: float) -> tuple[StepTime, bool]:
        """Also returns whether peers have yet to hear of a step at such a load."""
        samples = (step := self._step(seconds)).samples
        at, steps = self._by_load.get(samples.bit_length()) or (0.0, deque(maxlen=_KEPT_STEPS))
        if is_new := now - at > _KEPT_SECONDS:
            steps.clear()
        steps.append(step)
        self._by_load[samples.bit_length()] = now, steps
        return step, is_new
