"""A process's copy of an episode's log.

The log in Redis only grows, so a refresh reads only the entries that are new. A stream shares its copies with the
thread of its gateway. That is why each method takes the caller's queue, and why a lock guards the entries.
"""

import asyncio
import threading

from rollq_schemas.episodes import EpisodeSettings, EpisodeState, LogEntry
from rollq_schemas.errors import UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Addition
from rollq_schemas.results import Result

# A result with expert rows can have many megabytes, so few are read at once.
_RESULTS_AT_ONCE = 16


class EpisodeLog:
    """`settings` and `state` exist once `refresh` has found the episode. A gateway has no use for `keeps_results`."""

    settings: EpisodeSettings
    state: EpisodeState

    def __init__(self, id: str, *, keeps_results: bool = True) -> None:
        self.id = id
        self.results: dict[str, Result] = {}
        """The results as they are stored, by job."""
        self._keeps_results = keeps_results
        self._born: str | None = None
        self._entries: list[LogEntry] = []
        self._reserved: set[str] = set()
        self._lock = threading.Lock()

    @property
    def turns(self) -> list[LogEntry]:
        """The answered calls of the agent's present run."""
        return [entry for entry in self._entries if entry.run == self.state.run]

    @property
    def unreplayed(self) -> list[LogEntry]:
        """The turns of earlier runs that the present run may still ask for."""
        since, run, replayed = self.state.since, self.state.run, {entry.job for entry in self.turns}
        return list({e.job: e for e in self._entries if since <= e.run < run and e.job not in replayed}.values())

    async def open(self, queue: Queue, settings: EpisodeSettings, *, again: bool = False) -> bool:
        """Begin the episode as `Episodes.open` does, and refresh. Returns False if it has been deleted already."""
        await queue.episodes.open(self.id, settings, again=again)
        return await self.refresh(queue)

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
                    self._append(known, entries)
                    self.state = state
                    return True
                # The id has been used for a new episode.
                self._born, self._entries, self.results = None, [], {}

    def reserve(self, job: str) -> bool:
        """Claim a job for one call, so that two equal calls never get the same answer."""
        with self._lock:
            is_free = job not in self._reserved and all(entry.job != job for entry in self.turns)
            if is_free:
                self._reserved.add(job)
            return is_free

    def release(self, job: str) -> None:
        self._reserved.discard(job)

    async def add(self, queue: Queue, born: str, entry: LogEntry, result: Result, *, departs: bool = False) -> Addition:
        """`born` is that of the state in which the call began. With `departs`, earlier runs are replayed no more."""
        with self._lock:
            # Redis looks for this job only among the entries that are new to this process.
            if any((other.job, other.run) == (entry.job, entry.run) for other in self._entries):
                return "taken"
            known = len(self._entries)
        outcome, entries = await queue.episodes.add(self.id, born, self.settings, known, entry, departs=departs)
        with self._lock:
            if born == self._born:
                self._append(known, entries)
            if outcome == "added" and self._keeps_results:
                self.results[result.id] = result
        return outcome

    async def result(self, queue: Queue, entry: LogEntry) -> Result | None:
        result = self.results.get(entry.job) or await queue.results.peek(entry.job)
        return result if result and result.status == "done" else None

    async def fetch_results(self, queue: Queue, turns: list[LogEntry]) -> None:
        missing = [entry for entry in turns if entry.job not in self.results]
        for start in range(0, len(missing), _RESULTS_AT_ONCE):
            await asyncio.gather(*(self._fetch(queue, entry) for entry in missing[start : start + _RESULTS_AT_ONCE]))

    async def _fetch(self, queue: Queue, entry: LogEntry) -> None:
        if (result := await self.result(queue, entry)) is None:
            raise UnknownJob(
                f"episode {self.id!r} has lost the result of its job {entry.job!r}: it was purged, is past the "
                "retention, or was dropped after it was read; raise result_budget with configure",
                [entry.job],
            )
        self.results[entry.job] = result

    def _append(self, known: int, entries: list[LogEntry]) -> None:
        # The log only grows, so replies that overlap or come out of order agree.
        if known <= len(self._entries):
            self._entries += entries[len(self._entries) - known :]
