"""A process's copy of an episode's log.

The log in Redis only grows, so a refresh reads only the entries that are new, and the last known one. If that one is
missing, Redis has lost writes. The copy then begins anew, and leaves a note that keeps the run's reward from counting.

A stream shares its copies with the thread of its gateway. That is why each method takes the caller's queue, and why a
lock guards the entries.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

from rollq_schemas.episodes import CallNote, EpisodeSettings, EpisodeState, LogEntry, Notes
from rollq_schemas.errors import UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.queue.conversations import LostTurn, lacks_images
from rollq_schemas.queue.episodes import Addition, Run
from rollq_schemas.queue.readers import Reader
from rollq_schemas.results import Failure, Result

Room = Callable[[list[LogEntry]], tuple[int, int | None]]
"""The turns and the tokens that are left for a call after the given turns."""

# A log, each of its entries, and each further digest in one take about this much memory.
_LOG_BYTES, _ENTRY_BYTES, _DIGEST_BYTES = 3000, 1200, 80

LOST_WRITES = Failure("lost_writes", "Redis has lost a part of its record, as it may in a failover")


def _progress(state: EpisodeState) -> tuple[int, bool, int]:
    return state.run, state.state != "open", state.since


def _if_of(entry: LogEntry, result: Result | None) -> Result | None:
    """A job whose end Redis has lost runs again, and then has other tokens than the entry's."""
    return (
        result
        if result and result.status == "done" and result.join and result.join.checksum == entry.checksum
        else None
    )


class EpisodeLog:
    """`settings` and `state` exist once `refresh` has found the episode. A gateway has no use for `keeps_results`."""

    settings: EpisodeSettings
    state: EpisodeState

    def __init__(self, id: str, *, keeps_results: bool = True, urls: Mapping[str, str] | None = None) -> None:
        """`urls` holds the Redis of each of the settings' `models`. Without it, they are on the episode's own."""
        self.id = id
        self.results: dict[str, Result] = {}
        """The results as they are stored, by job. `fetch_results` gives them all their images."""
        self.notes = Notes([], {}, {})
        """As of the last refresh that asked for them."""
        self.unnoted: dict[object, str | None] = {}
        """The models of this process's calls of which Redis knows nothing yet. One that stays here has met a fault."""
        self.losses = 0
        """How often a refresh has found that Redis lacks something that this copy had."""
        self.size = _LOG_BYTES
        self.served_names: set[str] = set()
        self._keeps_results, self._urls = keeps_results, urls or {}
        self._born: str | None = None
        self._entries: list[LogEntry] = []
        self._images: dict[str, bytes] = {}
        self._last_run = 0
        self._reserved: set[str] = set()
        self._lock = threading.Lock()

    @property
    def run(self) -> Run:
        return self.id, self.state.born, self.state.run

    @property
    def recorded(self) -> dict[str, LogEntry]:
        """The turns of all runs by job, in the order in which they were made."""
        return {entry.job: entry for entry in self._entries}

    @property
    def turns(self) -> list[LogEntry]:
        """The answered calls of the agent's present run."""
        return [entry for entry in self._entries if entry.run == self.state.run]

    @property
    def unreplayed(self) -> list[LogEntry]:
        """The turns of earlier runs that the present run may still ask for."""
        since, run, replayed = self.state.since, self.state.run, {entry.job for entry in self.turns}
        return list({e.job: e for e in self._entries if since <= e.run < run and e.job not in replayed}.values())

    def queue_for(self, queue: Queue, model: str | None) -> Queue:
        if model not in self.settings.models:
            return queue.under(self.settings.pin)
        return queue.sibling(self.settings.models[model], self._urls.get(model))

    def queues(self, queue: Queue) -> set[Queue]:
        """All that may hold jobs of this episode."""
        return {queue, *(self.queue_for(queue, model) for model in self.settings.models)}

    def with_earlier(self, turns: list[LogEntry]) -> list[LogEntry]:
        """These turns and all whose tokens they share, oldest first."""
        needed: set[str | None] = {entry.job for entry in turns}
        recorded = list(self.recorded.values())
        for entry in reversed(recorded):
            needed |= {entry.after} if entry.job in needed else set()
        return [entry for entry in recorded if entry.job in needed]

    async def open(self, queue: Queue, settings: EpisodeSettings) -> bool:
        """Begin the episode unless it exists, and refresh. Returns False if it has been deleted already."""
        await queue.episodes.open(self.id, settings)
        return await self.refresh(queue)

    async def open_again(self, queue: Queue, settings: EpisodeSettings, reader: Reader, *, voids: bool) -> None:
        """Begin a stream's run, as `Episodes.open` does. One that is deleted just then is opened once more."""
        exists = False
        while not exists:
            await queue.episodes.open(self.id, settings, again=True, voids=voids, after=self._last_run, reader=reader)
            exists = await self.refresh(queue, with_notes=True)

    async def refresh(self, queue: Queue, *, with_notes: bool = False) -> bool:
        """Returns whether the episode exists."""
        while True:
            # A call's note goes only after its turn has come, so in this order no call can be missed.
            if with_notes:
                self.notes = await queue.episodes.notes(self.id)
            with self._lock:
                before, last = self.state if self._born else None, self._entries[-1:]
                known = len(self._entries) - len(last)
            if (found := await queue.episodes.read(self.id, known, with_settings=before is None)) is None:
                self.losses += before is not None
                return False
            state, settings, entries = found
            is_behind = before is not None and (entries[: len(last)] != last or _progress(state) < _progress(before))
            if is_behind and before and state.token == before.token:
                note = CallNote(None, LOST_WRITES.code, LOST_WRITES)
                await queue.episodes.end_call((self.id, state.born, state.run), LOST_WRITES.code, note)
            with self._lock:
                if settings is not None and self._born is None:
                    self.settings, self.state, self._born = settings, state, state.born
                if state.born == self._born and not is_behind:
                    self._append(known, entries)
                    # The reply to another thread may have overtaken this one.
                    self.state = max(state, self.state, key=_progress)
                    self._last_run = max(self._last_run, state.run)
                    return True
                # Unless Redis has lost writes, the id has been used for a new episode.
                if self._born is not None:
                    self._born, self._entries, self.results, self._images = None, [], {}, {}
                    self.losses, self.size = self.losses + 1, _LOG_BYTES

    def reserve(self, key: str) -> bool:
        """Claim a key for one call, so that equal calls never get the same answer."""
        with self._lock:
            is_free = key not in self._reserved
            self._reserved.add(key)
            return is_free

    def release(self, key: str) -> None:
        self._reserved.discard(key)

    async def begin(self, queue: Queue, at: Run, key: str, note: CallNote, mends: list[str | None]) -> Addition:
        known = self._known_without(note.job, at)
        return "taken" if known is None else await queue.episodes.begin_call(at, key, note, known, mends)

    async def add(
        self, queue: Queue, at: Run, entry: LogEntry, result: Result, *, room: Room, departs: bool = False
    ) -> Addition:
        """With `departs`, earlier runs are replayed no more."""
        if (known := self._known_without(entry.job, at)) is None:
            return "taken"
        left = room([one for one in self._entries[:known] if one.run == entry.run])
        is_here = entry.model not in self.settings.models
        outcome, entries = await queue.episodes.add(at, known, entry, left, departs=departs, is_here=is_here)
        if outcome == "lost":
            self.results.pop(entry.job, None)
            return outcome if await self.refresh(queue) else "over"
        with self._lock:
            if at[1] == self._born:
                self._append(known, entries)
            if outcome == "added" and self._keeps_results:
                self.results[result.id] = result
        return outcome

    async def result(self, queue: Queue, entry: LogEntry) -> Result | None:
        result = self.results.get(entry.job) or await self.queue_for(queue, entry.model).results.peek(entry.job)
        return _if_of(entry, result)

    async def fetch_results(self, queue: Queue, turns: list[LogEntry]) -> None:
        """Another model's queue does not keep its results, so those may stay missing."""
        needed = self.with_earlier(turns)
        missing: dict[str | None, list[LogEntry]] = defaultdict(list)
        for entry in (entry for entry in needed if entry.job not in self.results):
            missing[entry.model].append(entry)
        for model, entries in missing.items():
            found = await self.queue_for(queue, model).results.peek_at_all(entry.job for entry in entries)
            for entry in entries:
                if result := _if_of(entry, found.get(entry.job)):
                    self.results[entry.job] = result
                else:
                    self._note_loss(entry)
        for entry in needed:
            if (result := self.results.get(entry.job)) and lacks_images(result):
                conversations = self.queue_for(queue, entry.model).conversations
                try:
                    self.results[entry.job] = await conversations.with_images(result, self._images)
                except LostTurn:
                    self._note_loss(entry)

    def _note_loss(self, entry: LogEntry) -> None:
        self.results.pop(entry.job, None)
        if entry.model not in self.settings.models:
            raise UnknownJob(
                f"episode {self.id!r} has lost the result of its job {entry.job!r}: it was purged, is past the "
                "retention, or was dropped after it was read; raise result_budget with configure",
                [entry.job],
            )

    def _known_without(self, job: str | None, at: Run) -> int | None:
        """How many entries it has, or None if the job is among them. Redis looks for it among the later ones."""
        with self._lock:
            is_taken = any((entry.job, entry.run) == (job, at[2]) for entry in self._entries)
            return None if is_taken else len(self._entries)

    def _append(self, known: int, entries: list[LogEntry]) -> None:
        # The log only grows, so replies that overlap or come out of order agree.
        if known <= len(self._entries):
            self._entries += (new := entries[len(self._entries) - known :])
            self.size += sum(_ENTRY_BYTES + _DIGEST_BYTES * (len(one.prefixes) + len(one.images)) for one in new)
