"""A process's copy of an episode's record. A stream shares it with the thread of its gateway."""

import asyncio
import threading

from rollq_schemas.episodes import Entry, EpisodeSettings, EpisodeState
from rollq_schemas.errors import UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Addition
from rollq_schemas.results import Result

_RESULTS_AT_ONCE = 16


class Ledger:
    settings: EpisodeSettings
    state: EpisodeState

    def __init__(self, id: str, *, keeps_results: bool) -> None:
        self.id = id
        self.results: dict[str, Result] = {}
        """The results as they are stored, by job."""
        self._keeps_results = keeps_results
        self._born: str | None = None
        self._entries: list[Entry] = []
        self._under_way: set[str] = set()
        self._lock = threading.Lock()

    @property
    def turns(self) -> list[Entry]:
        """The calls that the agent's present run has had answered."""
        return [entry for entry in self._entries if entry.run == self.state.run]

    @property
    def unreplayed(self) -> list[Entry]:
        """What earlier runs have recorded, and the present one may still ask for."""
        since, run, replayed = self.state.since, self.state.run, {entry.job for entry in self.turns}
        return list({e.job: e for e in self._entries if since <= e.run < run and e.job not in replayed}.values())

    async def refresh(self, queue: Queue) -> bool:
        """Returns whether the episode exists."""
        while True:
            born, known = self._born, len(self._entries)
            if (found := await queue.episodes.read(self.id, known, with_settings=born is None)) is None:
                return False
            state, settings, entries = found
            with self._lock:
                if settings is not None and self._born is None:
                    self.settings, self._born = settings, state.born
                if state.born == self._born:
                    self._note(known, entries)
                    self.state = state
                    return True
                self._born, self._entries, self.results = None, [], {}

    def reserve(self, job: str) -> bool:
        """Two equal calls must not get one answer, so each job serves one call."""
        with self._lock:
            is_free = job not in self._under_way and all(entry.job != job for entry in self.turns)
            if is_free:
                self._under_way.add(job)
            return is_free

    def release(self, job: str) -> None:
        self._under_way.discard(job)

    async def add(self, queue: Queue, state: EpisodeState, entry: Entry, result: Result, *, departs: bool) -> Addition:
        """`state` is the one in which the call began."""
        with self._lock:
            # Redis looks for this job only among the entries that are new to this process.
            if any((other.job, other.run) == (entry.job, entry.run) for other in self._entries):
                return "taken"
            known = len(self._entries)
        outcome, entries = await queue.episodes.add(self.id, state.born, self.settings, known, entry, departs=departs)
        with self._lock:
            if state.born == self._born:
                self._note(known, entries)
            if outcome == "added" and self._keeps_results:
                self.results[result.id] = result
        return outcome

    async def result(self, queue: Queue, entry: Entry) -> Result | None:
        result = self.results.get(entry.job) or await queue.results.peek(entry.job)
        return result if result and result.status == "done" else None

    async def fetch_results(self, queue: Queue, turns: list[Entry]) -> None:
        missing = [entry for entry in turns if entry.job not in self.results]
        for start in range(0, len(missing), _RESULTS_AT_ONCE):
            batch = missing[start : start + _RESULTS_AT_ONCE]
            for entry, result in zip(batch, await asyncio.gather(*(self.result(queue, e) for e in batch)), strict=True):
                if result is None:
                    raise UnknownJob(
                        f"episode {self.id!r} has lost the result of its job {entry.job!r}: it was purged, is past the "
                        "retention, or was dropped after it was read; raise result_budget with configure",
                        [entry.job],
                    )
                self.results[entry.job] = result

    def _note(self, known: int, entries: list[Entry]) -> None:
        # The list only grows, so replies that overlap or come out of order agree.
        if known <= len(self._entries):
            self._entries += entries[len(self._entries) - known :]
