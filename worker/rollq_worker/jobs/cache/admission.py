"""Which jobs may enter the engine, so that conversations that have begun end before new ones evict them."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator

from rollq_schemas.queue.leases import CacheRoom
from rollq_schemas.status import CacheStatus
from rollq_worker.engines.base import CacheSize
from rollq_worker.jobs.cache.footprint import Footprint, Prefills
from rollq_worker.jobs.cache.forecast import Forecast
from rollq_worker.jobs.cache.pauses import Pauses
from rollq_worker.jobs.cache.working_set import Context, WorkingSet
from rollq_worker.jobs.held_job import HeldJob

_REFRESH_SECONDS = 0.1
_SHORTEST_TICK, _LONGEST_TICK = 0.05, 0.25
_SHORTEST_IDLE, _LONGEST_PATIENCE = 0.1, 10.0
# Forecasts err, and the engine evicts by age, so it may prefer an ended conversation to one that waits. New jobs leave
# a margin for that. It grows with each miss and shrinks with each hit, and rests where one token in forty is lost.
_FIRST_MARGIN, _MARGIN_PER_MISS, _MARGIN_PER_HIT, _WIDEST_MARGIN = 0.1, 0.15, 0.004, 0.5


class Admission:
    def __init__(self, size: CacheSize) -> None:
        self.blocked: dict[HeldJob, Footprint] = {}
        """The jobs that wait for room in the cache."""
        self.is_tight = asyncio.Event()
        """This is set while the cache holds work back, so that the passing of time can make a difference."""
        self._size, self._margin = size, _FIRST_MARGIN
        self._set, self._forecast, self._prefills = WorkingSet(size), Forecast(size.tokens), Prefills()
        self._pauses = Pauses(self._set, self._forecast)
        self._jobs: dict[HeldJob, Footprint] = {}
        self._unrendered: set[Footprint] = set()
        self._arrivals = itertools.count()
        self._running = 0
        self._refreshed_at = self._idle_seconds = 0.0
        self._idle_since: float | None = None

    @property
    def tick_seconds(self) -> float:
        """How often to look for room that time has freed. A delay matters little if a prefill takes far longer."""
        return min(_LONGEST_TICK, max(_SHORTEST_TICK, self._forecast.recompute_seconds / 4))

    def arrive(self, held: HeldJob, weights_id: str) -> None:
        job = held.job
        # Prompts with different images have the same tokens.
        salt = hash((weights_id, job.cache_salt, job.adapter, held.has_media and job.id))
        context = Context(job.session, job.tag or "", job.priority, salt, next(self._arrivals))
        footprint = Footprint(held, context, self._size.block, self._set, self._forecast, self._prefills)
        footprint.follow(self._pauses.end(context, time.monotonic()))
        self._jobs[held] = footprint
        if not footprint.was_awaited:
            self.blocked[held] = footprint

    def start(self, held: HeldJob) -> None:
        footprint = self._jobs[held]
        footprint.start()
        self._running, self._idle_since = self._running + 1, None
        if footprint.is_guessed:
            self._unrendered.add(footprint)

    def leave(self, held: HeldJob) -> None:
        if (footprint := self._jobs.pop(held, None)) is None:
            return None
        context, now = footprint.context, time.monotonic()
        self.blocked.pop(held, None)
        self._unrendered.discard(footprint)
        has_run, context.is_running = context.is_running, False
        self._running -= has_run
        is_done = has_run and held.state == "finished"
        if is_done:
            hits, misses = footprint.finish()
            if footprint.was_awaited:
                change = (_MARGIN_PER_MISS * misses - _MARGIN_PER_HIT * hits) / self._size.tokens
                self._margin = min(_WIDEST_MARGIN, max(0.0, self._margin + change))
        if is_done and context.session is not None and not footprint.is_guessed:
            return self._pauses.begin(context, now)
        self._set.discard(context)
        if footprint.after is not None:
            # The turn may come again, as it does after a weight update, and then has its old place.
            self._pauses.remember(footprint.after)
        return None

    def review(self) -> None:
        """Bring `blocked` up to date."""
        now = time.monotonic()
        self._refresh(now)
        self._idle_seconds += 0 if self._idle_since is None else now - self._idle_since
        self._idle_since = None
        if (excess := self._excess()) > 0 and len(self._set.members) > self._running:
            self._shed(sorted(self._set.members, key=self._rank, reverse=True)[:-1], excess)
        while self.blocked:
            first = min(self.blocked.values(), key=lambda footprint: self._rank(footprint.context))
            if not self._let_in(first.context):
                self._idle_since = None if self._running else now
                return self.is_tight.set()
            del self.blocked[first.held]
        return None

    def room(self, wanted: int, preparing: int, running: int) -> CacheRoom:
        """What to tell Redis at a claim for `wanted` samples. The `preparing` jobs have been claimed already."""
        forecast, members = self._forecast, self._set.members
        self._refresh(time.monotonic())
        newcomers = 0
        if not self.blocked and forecast.first_tokens.value is None:
            # What proves too much goes back to the queue as soon as another worker has room.
            newcomers = wanted + 1
        elif not self.blocked:
            reserve = self._reserve(wanted * forecast.newcomer_tokens)
            each = forecast.newcomer_tokens + reserve / max(1, len(members))
            newcomers = max(0, math.ceil((-self._excess() - reserve) / each) - preparing)
        (self.is_tight.clear if newcomers else self.is_tight.set)()
        waiting: dict[str, int] = {}
        for footprint in self.blocked.values():
            tag, priority = footprint.context.tag, footprint.context.priority
            waiting[tag] = min(priority, waiting.get(tag, priority))
        # A prefill here would stall every sample that is running.
        patience = min(_LONGEST_PATIENCE, forecast.recompute_seconds * (1 + running))
        return CacheRoom(newcomers, patience, None if preparing else waiting)

    def status(self, preempted_tokens: int) -> CacheStatus:
        self._refresh(time.monotonic())
        return CacheStatus(
            capacity=self._size.tokens,
            held=self._set.tokens,
            waiting=len(self.blocked),
            prefill_tokens=self._prefills.computed + preempted_tokens,
            recomputed_tokens=self._prefills.recomputed + preempted_tokens,
        )

    def _refresh(self, now: float) -> None:
        self._pauses.expire(now)
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            due = [footprint for footprint in self._jobs.values() if footprint.context.is_running]
        else:
            due = [footprint for footprint in self._unrendered if footprint.held.samples]
        for footprint in due:
            footprint.refresh()
            if not footprint.is_guessed:
                self._unrendered.discard(footprint)

    def _excess(self) -> float:
        return self._set.tokens - self._size.tokens

    def _reserve(self, more: float = 0) -> float:
        """Room for the turns to come. It is not worked out if the cache has plenty, even with `more` tokens."""
        count, margin = self._set.conversations, self._margin * self._size.tokens
        if not count or self._excess() + more + margin + self._forecast.most_reserve(count) < 0:
            return 0.0
        talks = [context for context in self._set.members if context.session is not None]
        return margin + self._forecast.reserve([one.turn for one in talks], [*map(self._set.own_tokens, talks)])

    def _rank(self, context: Context) -> tuple[int, int, int]:
        return context.priority, self._set.tags[context.tag], context.arrival

    def _let_in(self, context: Context) -> bool:
        members = self._set.members
        # With no conversation to protect, the last job may wait in the engine, which starts each sample that fits.
        may_overflow = not members or (not self._set.conversations and self._excess() < 0)
        self._set.add(context)
        if may_overflow or self._has_room_for(context):
            return True
        outranked = list(self._outranked_by(context))
        if outranked and sum(map(self._set.own_tokens, outranked)) >= self._excess():
            self._shed(outranked, self._excess())
            return True
        # Time for which the engine has stood idle, while jobs waited, is better spent on computing a prompt again.
        if not self._running and self._idle_seconds >= max(_SHORTEST_IDLE, self._forecast.recompute_seconds):
            self._idle_seconds = 0.0
            paused = [member for member in members if member.idle_since is not None]
            self._shed(sorted(paused, key=lambda member: member.idle_since or 0), self._excess())
            return True
        self._set.discard(context)
        return False

    def _has_room_for(self, member: Context) -> bool:
        if (free := -self._excess()) < 0:
            return False
        # A single turn is gone before the conversations have grown far.
        one_turn = self._margin * self._size.tokens + self._set.conversations * self._forecast.turn_tokens
        return (member.session is None and one_turn <= free) or self._reserve() <= free

    def _outranked_by(self, context: Context) -> Iterator[Context]:
        """Those that are less urgent, or whose tag has more than its share, with the first to give way first."""
        tags, given_up = self._set.tags, Counter[str]()
        rivals = (one for one in self._set.members if one.priority != context.priority or one.tag != context.tag)
        for other in sorted(rivals, key=self._rank, reverse=True):
            is_over_its_share = 2 * given_up[other.tag] < tags[other.tag] - tags[context.tag]
            if other.priority > context.priority or (other.priority == context.priority and is_over_its_share):
                given_up[other.tag] += 1
                yield other

    def _shed(self, contexts: list[Context], excess: float) -> None:
        """Give up the room of the first of these. A running job is never cut short, so its room comes free later."""
        for context in contexts:
            if excess <= 0:
                break
            excess -= self._set.own_tokens(context)
            if not context.is_running:
                self._set.discard(context)
        for held, footprint in self._jobs.items():
            if footprint.context not in self._set.members:
                self.blocked[held] = footprint
