"""The jobs that a worker holds, and the arithmetic of its slots: how much to claim, and what to start or requeue.

A job that was in an engine when it crashed is a suspect. Redis then limits how many jobs may be co-scheduled with it,
more tightly after each crash, until the job that kills engines runs alone.
"""

import asyncio
import bisect
import math
import time

from rollq_schemas.queue.routing import CacheRoom
from rollq_schemas.results import Tokens
from rollq_worker.engines.base import CacheSize
from rollq_worker.jobs.admission import Admission
from rollq_worker.jobs.held_job import HeldJob, State

# Prefetched samples wait inside the engine, which can then refill a slot in the very step that frees it.
_SLOTS_PER_PREFETCHED_SAMPLE = 8
# A suspect is cleared once it has made tokens for this long. Each further crash multiplies the time.
_PROBATION_SECONDS, _PROBATION_FACTOR = 1.0, 4
# A Redis call costs more than a record in it, so a busy worker's result waits for others for a share of its own time.
_LINGER_SHARE, _LONGEST_LINGER = 0.05, 1.0


class Slots:
    def __init__(self, slots: int, cache: CacheSize | None) -> None:
        self.jobs: dict[str, HeldJob] = {}
        self.unstarted: dict[str, HeldJob] = {}
        self.admission = None if cache is None else Admission(cache, self._progress)
        self.capacity, self._prefetch = slots, slots // _SLOTS_PER_PREFETCHED_SAMPLE
        self.running = 0
        """The number of samples in the engine."""
        self.none_starting = asyncio.Event()
        self.none_starting.set()
        self._unstarted_samples = self._starting = 0
        self._waiting: list[HeldJob] = []
        """These are in the order of their priority, and then of their arrival."""
        self._suspects: dict[str, int] = {}
        """For each suspect, how many jobs may be co-scheduled with it."""

    # Only the runner's loop calls the methods below, which keep the counts in step with the states.

    def add(self, held: HeldJob) -> None:
        claim = held.claim
        self.jobs[claim.id] = self.unstarted[claim.id] = held
        self._unstarted_samples += claim.n
        if claim.max_co_scheduled:
            self._suspects[claim.id] = claim.max_co_scheduled

    def wait(self, held: HeldJob, weights_id: str) -> None:
        self.move(held, "waiting")
        bisect.insort(self._waiting, held, key=lambda held: held.job.priority)
        if self.admission:
            self.admission.arrive(held.job, held.prompt, held.claim.n, weights_id, held.has_media)

    def move(self, held: HeldJob, state: State) -> None:
        before, held.state = held.state, state
        if before == "waiting":
            self._waiting.remove(held)
        if state != "waiting" and self.unstarted.pop(held.claim.id, None) is not None:
            self._unstarted_samples -= held.claim.n
        if "starting" in (before, state):
            self._starting += 1 if state == "starting" else -1
            (self.none_starting.clear if self._starting else self.none_starting.set)()
        if self.admission and state == "starting":
            self.admission.start(held.claim.id)
        self.recount(held)

    def recount(self, held: HeldJob) -> None:
        """A started job keeps one slot until it is gone, as an API request may open further samples."""
        slots = 0 if held.state in ("waiting", "gone") else max(1, held.claim.n - held.ended_samples)
        self.running += slots - held.slots
        held.slots = slots

    def remove(self, held: HeldJob, *, is_done: bool) -> None:
        id = held.claim.id
        if self.admission:
            rollouts = [sample.kept for sample in held.open_samples()] if is_done else None
            self.admission.leave(id, rollouts, held.continuation.shared if held.continuation else 0)
        self.move(held, "gone")
        del self.jobs[id]
        self._suspects.pop(id, None)

    def has_gained_room(self, now: float) -> bool:
        """Time clears suspects, and the cache reservations of idle sessions expire."""
        passed = [id for id in self._suspects if _has_passed_probation(self.jobs[id], now)]
        for id in passed:
            del self._suspects[id]
        if passed or self.admission is None or self.admission.review_in == math.inf:
            return bool(passed)
        blocked = len(self.admission.blocked)
        self.admission.review()
        return len(self.admission.blocked) < blocked or bool((room := self.cache_room()) and room.new_jobs)

    # The methods below change nothing.

    def in_engine(self) -> list[HeldJob]:
        return [held for held in self.jobs.values() if held.slots]

    def waits_for_cache(self, held: HeldJob) -> bool:
        return self.admission is not None and held.claim.id in self.admission.blocked

    def cache_room(self) -> CacheRoom | None:
        preparing = len(self.unstarted) - len(self._waiting)
        return self.admission.room(sum(self.room()), preparing, self.running) if self.admission else None

    def room(self) -> tuple[int, int]:
        """How many samples to claim for empty slots, and how many more to prefetch."""
        free = self.capacity - self.running - self._unstarted_samples
        if self.admission:
            # Jobs that wait for the cache must not keep out the turns that will make room in it.
            free += min(self.capacity, sum(self.admission.blocked.values()))
        if self._suspects:
            return max(0, min(free, self._room_beside_suspects(len(self.jobs)))), 0
        spare = self._prefetch + min(0, free)
        # A claim costs Redis more than a job in it does, so the prefetch is refilled only when half of it is gone.
        return max(0, free), spare if 2 * spare >= self._prefetch else 0

    def next_to_start(self) -> HeldJob | None:
        if not self._waiting or self.running >= self.capacity + self._prefetch:
            return None
        if self._suspects and self._room_beside_suspects(len(self.jobs) - len(self.unstarted)) <= 0:
            return None
        held = next((held for held in self._waiting if not self.waits_for_cache(held)), None)
        # A job that could not be taken out of the engine again waits here for a real slot.
        return held if held and (held.can_be_cut or self.running < self.capacity) else None

    def prefetched(self, *, with_all_unstarted: bool) -> list[HeldJob]:
        """The jobs that wait for a slot, here or inside the engine, where the newest are the ones without one."""
        waiting = (held for held in self._waiting if not held.claim.max_co_scheduled)
        found, excess = [*(self.unstarted.values() if with_all_unstarted else waiting)], self.running - self.capacity
        for held in reversed(self.in_engine()):
            if held.slots <= excess and held.can_be_cut and not held.tokens_made():
                found.append(held)
                excess -= held.slots
        return found

    def too_many_for_suspects(self) -> list[HeldJob]:
        if not self._suspects:
            return []
        by_suspicion = sorted(self.unstarted.values(), key=lambda held: held.claim.max_co_scheduled or math.inf)
        return by_suspicion[min(self._suspects.values()) :]

    def linger(self, held: HeldJob) -> float:
        """The seconds for which the job's result may wait to be written."""
        is_busy = self.running >= self.capacity and not held.is_streamed
        return min(_LONGEST_LINGER, _LINGER_SHARE * (time.monotonic() - held.started_at)) if is_busy else 0

    def is_cleared(self, held: HeldJob) -> bool:
        return bool(held.claim.max_co_scheduled) and held.claim.id not in self._suspects

    @property
    def isolation(self) -> str | None:
        if not self._suspects:
            return None
        return (
            f"it tries {len(self._suspects)} jobs that were in a crash, {min(self._suspects.values())} at a time, "
            "until each has run for a while; this ends by itself"
        )

    def _room_beside_suspects(self, jobs: int) -> int:
        """Cleared jobs do not count, unless a suspect must be alone, as it must be before it can be failed."""
        limit = min(self._suspects.values())
        return limit - (jobs if limit == 1 else jobs - sum(map(self.is_cleared, self.jobs.values())))

    def _progress(self, id: str) -> tuple[Tokens | None, list[int | None]]:
        held = self.jobs[id]
        return held.prompt, [None if one.is_finished else one.count() for _, one in sorted(held.samples.items())]


def _has_passed_probation(held: HeldJob, now: float) -> bool:
    if held.state != "running" or not all(generation.count() for generation in held.generations()):
        held.proving_since = now
    probation = _PROBATION_SECONDS * _PROBATION_FACTOR ** min(held.claim.crash_count - 1, 10)
    return bool(now - max(held.proving_since, held.started_at) >= probation)
