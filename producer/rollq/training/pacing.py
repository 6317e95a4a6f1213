"""Starting a stream's agents only as fast as the fleet and Redis have room for them.

An agent that starts too early holds its sandbox while its first call waits, and its own timeouts run. So only a window
of agents may be new at once. An agent is new until a worker has taken its first call, and each that gets so far widens
the window. While a first call is queued only a few may start, and after a long wait the window begins anew.

Redis admits an episode by the bytes that it expects. It learns those as episodes end, and until then takes each to fill
the model's context. The episodes of the next batch need no room, since nothing is freed before that batch is whole.
"""

import asyncio
import bisect
import contextlib
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from rollq_schemas.queue import Queue, Witness
from rollq_schemas.runtime.tasks import raise_descriptor_limit, wait_for_event

log = logging.getLogger("rollq")

Rank = tuple[bool, int]

_LOOK_SECONDS = 0.1
# A first call that has been queued for longer than this has found no room.
_CROWDED_SECONDS = 1.0
# An agent that has made no call after this long may be starting a sandbox, and must not hold up the others.
_SETTING_UP_SECONDS = 2.0
# One look at Redis covers at most this many agents.
_AGENTS_A_LOOK = 64
# The window begins at this share of the fleet's slots, and while there is no room it is this share of the agents.
_OF_SLOTS, _OF_AGENTS, _LEAST = 1 / 4, 1 / 8, 4
# These are left for the gateway's own use and the probe for spare ones, and for the connections of two event loops.
_OTHER_DESCRIPTORS, _REDIS_DESCRIPTORS = 32, 128


def _affordable(concurrency: int) -> int:
    """An agent takes a descriptor at each end of its connection. The first few also open connections to Redis."""
    free = (limit := raise_descriptor_limit()) - _OTHER_DESCRIPTORS
    with contextlib.suppress(OSError):
        free -= len(os.listdir("/dev/fd"))
    if (most := max(1, free // 5, (free - _REDIS_DESCRIPTORS) // 2)) < concurrency:
        log.warning("with %d file descriptors, at most %d agents run at once; raise `ulimit -Hn`", limit, most)
    return min(most, concurrency)


class Pacer:
    def __init__(self, queue: Queue, concurrency: int, witness: Witness) -> None:
        self._queue, self._most, self._witness = queue, _affordable(concurrency), witness
        self._line: list[tuple[Rank, int, asyncio.Event]] = []
        """Only the first of these looks for room. Its event is set when it gets there, and when an agent ends."""
        self._arrivals, self._running, self._window = itertools.count(), 0, 0.0
        self._guess: int | None = None
        self._unseen: deque[str] = deque()
        """The agents of which no worker has had a call, with the next to look at first."""
        self._new: dict[str, float] = {}
        """Those of them that count toward the window, and since when."""
        self._queued_since: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def place(self, id: str, rank: Rank, is_urgent: Callable[[], bool]) -> AsyncIterator[None]:
        """The episode's agent runs inside this block. The lowest rank goes first."""
        bisect.insort(self._line, entry := (rank, next(self._arrivals), asyncio.Event()))
        try:
            while not (self._line[0] is entry and await self._has_room(id, is_urgent)):
                entry[2].clear()
                is_looking = self._line[0] is entry and self._running < self._most
                await (wait_for_event(entry[2], _LOOK_SECONDS) if is_looking else entry[2].wait())
            self._new[id], self._running = time.monotonic(), self._running + 1
        finally:
            del self._line[bisect.bisect_left(self._line, entry)]
            self._call_the_next()
        self._unseen.append(id)
        # The next burst begins with a narrow window again.
        self._window *= bool(self._line)
        try:
            yield
        finally:
            self._running -= 1
            self._let_pass(id)
            self._call_the_next()

    def _call_the_next(self) -> None:
        if self._line:
            self._line[0][2].set()
        else:
            self._witness.waiting = 0

    async def _has_room(self, id: str, is_urgent: Callable[[], bool]) -> bool:
        # These would start if the fleet were larger, as long as some first call is queued.
        self._witness.waiting = min(len(self._line), max(0, self._most - self._running)) * bool(self._queued_since)
        if self._running >= self._most:
            return False
        if self._guess is None or len(self._new) >= self._width():
            seen = await self._queue.control.snapshot()
            self._guess = config.longest_rollout_bytes if (config := seen.control.engine_config) else None
            self._window = max(self._window, _OF_SLOTS * sum(worker.slots for worker in seen.status.workers))
            # If no job can start at all, waiting says nothing about room.
            await self._look(is_blocked=seen.status.obstacle is not None)
        if len(self._new) >= self._width():
            return False
        return await self._queue.episodes.admit(id, self._guess, has_stream=True, is_urgent=is_urgent())

    def _width(self) -> float:
        is_crowded = time.monotonic() - min(self._queued_since.values(), default=time.monotonic()) > _CROWDED_SECONDS
        self._window *= not is_crowded
        return max(_LEAST, _OF_AGENTS * self._running, 0 if self._queued_since else self._window)

    async def _look(self, *, is_blocked: bool) -> None:
        async def states(id: str) -> set[str]:
            return {job.state for job in await self._queue.jobs.statuses(await self._queue.jobs.of_session(id))}

        self._unseen.rotate(-(count := min(_AGENTS_A_LOOK, len(self._unseen))))
        ids, now = list(self._unseen)[len(self._unseen) - count :], time.monotonic()
        for id, found in zip(ids, await asyncio.gather(*map(states, ids)), strict=True):
            if found - {"queued"} or (found and is_blocked):
                self._let_pass(id)
            elif found and id in self._unseen:
                self._new[id] = self._queued_since.setdefault(id, now)
        for id, since in list(self._new.items()):
            if now - since > _SETTING_UP_SECONDS and id not in self._queued_since:
                del self._new[id]
                self._window += 1

    def _let_pass(self, id: str) -> None:
        with contextlib.suppress(ValueError):
            self._unseen.remove(id)
        self._window += self._new.pop(id, None) is not None
        self._queued_since.pop(id, None)
