"""The jobs that a worker holds, and the arithmetic of its slots: what to claim, start and give back."""

import math

from rollq_worker.jobs.held_job import HeldJob

_SLOTS_PER_PREFETCHED_SAMPLE = 8


class Holdings:
    def __init__(self, slots: int) -> None:
        self.jobs: dict[str, HeldJob] = {}
        self.running = 0
        """Samples in the engine."""
        self._slots = slots
        self._prefetch = slots // _SLOTS_PER_PREFETCHED_SAMPLE
        self._unstarted: dict[str, HeldJob] = {}
        self._unstarted_samples = 0
        self._waiting: list[HeldJob] = []
        self._crowds: dict[str, int] = {}

    def __contains__(self, held: HeldJob) -> bool:
        return self.jobs.get(held.claim.id) is held

    def in_engine(self) -> list[HeldJob]:
        return [held for held in self.jobs.values() if held.phase == "running"]

    def unstarted(self) -> list[HeldJob]:
        return list(self._unstarted.values())

    def waiting_for_a_slot(self) -> list[HeldJob]:
        return [held for held in self._waiting if not held.claim.crowd]

    def room(self) -> tuple[int, int]:
        """Samples to claim for empty slots, and beyond those to prefetch."""
        free = self._slots - self.running - self._unstarted_samples
        if self._crowds:
            return max(0, min(free, min(self._crowds.values()) - len(self.jobs))), 0
        return max(0, free), max(0, self._prefetch + min(0, free))

    def crowded_out(self) -> list[HeldJob]:
        """A suspect waits until its company is small enough, and these jobs need not wait with it."""
        if not self._crowds:
            return []
        by_suspicion = sorted(self._unstarted.values(), key=lambda held: held.claim.crowd or math.inf)
        return by_suspicion[min(self._crowds.values()) :]

    def surplus(self) -> list[HeldJob]:
        """Jobs in the engine that it has had no slot for, newest first."""
        excess, found = self.running - self._slots, []
        for held in reversed(self.in_engine()):
            untouched = held.call is None and not any(generation.count() for generation in held.generations())
            if untouched and 0 < held.slots <= excess:
                found.append(held)
                excess -= held.slots
        return found

    def add(self, held: HeldJob) -> None:
        claim = held.claim
        self.jobs[claim.id] = self._unstarted[claim.id] = held
        self._unstarted_samples += claim.n
        if claim.crowd:
            self._crowds[claim.id] = claim.crowd

    def mark_prepared(self, held: HeldJob) -> None:
        held.phase = "waiting"
        self._waiting.append(held)

    def take_next(self) -> HeldJob | None:
        """The prefetch waits inside the engine, which then refills a slot in the very step that frees it."""
        if not self._waiting or self.running >= self._slots + self._prefetch:
            return None
        if self._crowds and len(self.jobs) - len(self._unstarted) >= min(self._crowds.values()):
            return None
        held = min(self._waiting, key=lambda held: held.job.priority)
        if held.call is not None and self.running >= self._slots:
            return None  # Once in the engine, a request could not be taken back unnoticed.
        self._waiting.remove(held)
        return held

    def mark_running(self, held: HeldJob, slots: int) -> None:
        self._leave_unstarted(held)
        held.phase, held.slots = "running", slots
        self.running += slots

    def free_slot(self, held: HeldJob) -> None:
        held.slots -= 1
        self.running -= 1

    def remove(self, held: HeldJob) -> None:
        del self.jobs[held.claim.id]
        self._crowds.pop(held.claim.id, None)
        self._leave_unstarted(held)
        if held.phase == "waiting" and held in self._waiting:
            self._waiting.remove(held)
        self.running -= held.slots

    def _leave_unstarted(self, held: HeldJob) -> None:
        if self._unstarted.pop(held.claim.id, None):
            self._unstarted_samples -= held.claim.n
