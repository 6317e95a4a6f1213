"""The jobs that a worker holds, and the arithmetic of its slots: what to claim, start and give back."""

import asyncio
import math

from rollq_schemas.queue.leases import CacheRoom
from rollq_worker.engines.base import CacheSize
from rollq_worker.jobs.cache.admission import Admission
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.states import TRANSITIONS, UNSTARTED, State

_SLOTS_PER_PREFETCHED_SAMPLE = 8
# A suspect is cleared once it has made tokens for this long. Each further suspicion multiplies the time.
_PROBATION_SECONDS, _PROBATION_FACTOR = 1.0, 4


class Slots:
    def __init__(self, slots: int, cache: CacheSize | None) -> None:
        self.jobs: dict[str, HeldJob] = {}
        self.admission = None if cache is None else Admission(cache)
        self.running = 0
        """The number of samples in the engine."""
        self.none_starting = asyncio.Event()
        self.none_starting.set()
        self.capacity = slots
        self._prefetch = slots // _SLOTS_PER_PREFETCHED_SAMPLE
        self._unstarted: dict[str, HeldJob] = {}
        self._unstarted_samples = self._starting = 0
        self._waiting: list[HeldJob] = []
        self._crowds: dict[str, int] = {}
        """For each job that may have killed an engine, how many jobs may run with it."""
        self._cleared: set[str] = set()

    def add(self, held: HeldJob) -> None:
        claim = held.claim
        self.jobs[claim.id] = self._unstarted[claim.id] = held
        self._unstarted_samples += claim.n
        if claim.crowd:
            self._crowds[claim.id] = claim.crowd

    def move(self, held: HeldJob, state: State) -> None:
        """Every change of a job's state goes through here, so that the counts cannot drift from the states."""
        before, claim = held.state, held.claim
        if state not in TRANSITIONS.get(before, ()):
            raise RuntimeError(f"the job {claim.id!r} cannot go from {before} to {state}")
        held.state = state
        if state == "waiting":
            self._waiting.append(held)
        elif before == "waiting":
            self._waiting.remove(held)
        if before in UNSTARTED and state not in UNSTARTED:
            del self._unstarted[claim.id]
            self._unstarted_samples -= claim.n
        self._starting += (state == "starting") - (before == "starting")
        (self.none_starting.clear if self._starting else self.none_starting.set)()
        if self.admission and state == "starting":
            self.admission.start(held)
        if self.admission and held.is_gone:
            self.admission.leave(held)
        if held.is_gone:
            del self.jobs[claim.id]
            self._crowds.pop(claim.id, None)
            self._cleared.discard(claim.id)
            self.occupy(held, 0)

    def occupy(self, held: HeldJob, slots: int) -> None:
        self.running += slots - held.slots
        held.slots = slots

    def in_engine(self) -> list[HeldJob]:
        return [held for held in self.jobs.values() if held.state not in UNSTARTED]

    def unstarted(self) -> list[HeldJob]:
        return list(self._unstarted.values())

    def waiting_for_a_slot(self) -> list[HeldJob]:
        return [held for held in self._waiting if not held.claim.crowd]

    def waits_for_cache(self, held: HeldJob) -> bool:
        return self.admission is not None and held in self.admission.blocked

    def cache_room(self) -> CacheRoom | None:
        preparing = len(self._unstarted) - len(self._waiting)
        return self.admission.room(sum(self.room()), preparing, self.running) if self.admission else None

    def room(self) -> tuple[int, int]:
        """How many samples to claim for empty slots, and how many more to prefetch."""
        free = self.capacity - self.running - self._unstarted_samples
        if self.admission:
            # Jobs that wait for the cache must not keep out the turns that will make room in it.
            free += min(self.capacity, sum(held.claim.n for held in self.admission.blocked))
        if self._crowds:
            return max(0, min(free, min(self._crowds.values()) - self._company(len(self.jobs)))), 0
        spare = self._prefetch + min(0, free)
        # A claim costs Redis more than a job in it does, so the prefetch is refilled only when half of it is gone.
        return max(0, free), spare if 2 * spare >= self._prefetch else 0

    @property
    def isolation(self) -> str | None:
        if not self._crowds:
            return None
        return (
            f"it tries {len(self._crowds)} jobs that were in a crash, {min(self._crowds.values())} at a time, "
            "until each has run for a while; this ends by itself"
        )

    def is_cleared(self, held: HeldJob) -> bool:
        return held.claim.id in self._cleared

    def clear_suspects(self, now: float) -> bool:
        """Returns whether any has passed its probation."""
        passed = [id for id in self._crowds if _has_passed(self.jobs[id], now)]
        for id in passed:
            del self._crowds[id]
        self._cleared.update(passed)
        return bool(passed)

    def _company(self, jobs: int) -> int:
        """Cleared jobs do not count, unless a suspect must be alone, as it must be before it can be failed."""
        return jobs if min(self._crowds.values()) == 1 else jobs - len(self._cleared)

    def crowded_out(self) -> list[HeldJob]:
        """A job that may have killed an engine runs in a small crowd only. These jobs would be too many for it."""
        if not self._crowds:
            return []
        by_suspicion = sorted(self._unstarted.values(), key=lambda held: held.claim.crowd or math.inf)
        return by_suspicion[min(self._crowds.values()) :]

    def surplus(self) -> list[HeldJob]:
        """The jobs that wait inside the engine because it has had no slot for them, newest first."""
        excess, found = self.running - self.capacity, []
        for held in reversed(self.in_engine()):
            untouched = held.call is None and not any(generation.count() for generation in held.generations())
            if untouched and 0 < held.slots <= excess:
                found.append(held)
                excess -= held.slots
        return found

    def next_to_start(self) -> HeldJob | None:
        """Prefetched jobs wait inside the engine, which can then refill a slot in the very step that frees it."""
        if not self._waiting or self.running >= self.capacity + self._prefetch:
            return None
        if self._crowds and self._company(len(self.jobs) - len(self._unstarted)) >= min(self._crowds.values()):
            return None
        ready = (held for held in self._waiting if not self.waits_for_cache(held))
        if (held := min(ready, key=lambda held: held.job.priority, default=None)) is None:
            return None
        # An API request could not be taken back from the engine unnoticed, so it waits here for a real slot.
        return None if held.call is not None and self.running >= self.capacity else held


def _has_passed(held: HeldJob, now: float) -> bool:
    if held.state != "running" or not all(generation.count() for generation in held.generations()):
        held.proving_since = now
    probation = _PROBATION_SECONDS * _PROBATION_FACTOR ** min(held.claim.suspicions - 1, 10)
    return bool(now - max(held.proving_since, held.started_at) >= probation)
