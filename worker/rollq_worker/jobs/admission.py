"""Which jobs may enter the engine, so that sessions that have begun end before new ones evict them from the KV cache.

1. A job is admitted if the working set (working_set.py) then still fits in the cache.
2. A session grows with each turn, so a new one must also stay within a limit on the number of sessions. The limit
   begins at what the cache holds after a few turns' growth. Feedback then tunes it after every turn: quickly down while
   the working set is over its target size, and slowly up while the limit keeps the working set below that.
3. Nobody tells a worker that a session has ended. An idle session keeps its room for as long as most recent pauses
   have lasted, unless computing it again costs less. Within that time its next turn needs no admission.
4. If the working set outgrows the cache, the lowest in rank give up their room: by priority, then by their tag's share,
   then the youngest. A more urgent job, or one whose tag is short of its share, displaces others in the same way.
   A running job is never stopped.
5. While jobs wait, the engine stands idle for no longer than a prefill would take. The limit then rises too.
"""

import itertools
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from statistics import fmean

import numpy as np

from rollq_schemas.jobs import Job
from rollq_schemas.queue.routing import CacheRoom
from rollq_schemas.results import Rollout, Tokens
from rollq_schemas.status import CacheStatus
from rollq_worker.engines.base import CacheSize
from rollq_worker.jobs.working_set import Context, WorkingSet

Progress = Callable[[str], tuple[Tokens | None, list[int | None]]]
"""For a started job's id: its prompt, if that is rendered, and each sample's output tokens, or None if it has ended."""

# The rest of the cache is left for the next turns, and for ended sessions, which the engine keeps as long as idle ones.
_TARGET_SHARE = 0.9
# These are the shares of the error that are corrected while every session takes one turn. An overflow costs prefill at
# once. A new session takes several turns to show its full size, so a fast rise would overshoot.
_GAIN_DOWN, _GAIN_UP = 10, 0.05
# The first limit leaves room for this many turns. With fewer, sessions that begin together overflow the cache together.
_TURNS_AHEAD = 7
# Many trainers name a session for jobs of one turn too. So until a session has grown, a turn is taken to add only this
# share of a first prompt, which reserves about twice that prompt.
_FIRST_GROWTH = 0.25
# An idle session is waited for as long as this share of recent pauses has lasted, and a quarter longer.
_RECENT_PAUSES, _PAUSE_QUANTILE, _PAUSE_SLACK = 256, 0.9, 1.25
# No room is kept unless this share of turns is followed by another in time. Sessions of two turns reach a half.
_LEAST_RETURNING = 1 / 3
# Short pauses are the first to end, so a few say little. Until there are enough, this share of break-even stands in.
_ENOUGH_PAUSES, _FIRST_PAUSE = 16, 0.125
# Where tools take no time, this further share of break-even allows for a hiccup of the trainer.
_GRACE = 0.005
# This stands in until a prefill has been timed. It is of the order of a small model on a GPU.
_FIRST_SECONDS_PER_TOKEN = 5e-5
# A job waits no longer than this for another worker, whatever that would save.
_LONGEST_AFFINITY_TIMEOUT = 10.0
# Running samples are counted again only this often, since that takes time for each one.
_REFRESH_SECONDS = 0.1
# These bound the memory for sessions that never come back.
_MOST_SESSIONS, _MOST_OF_A_SESSION = 16_384, 64


def idle_timeout(pauses: Collection[float], break_even: float) -> float:
    """How long to keep an idle session's room. Computing it again is cheaper than a wait of `break_even` seconds."""
    assumed = [_FIRST_PAUSE * break_even] * (_ENOUGH_PAUSES - len(pauses))
    short = sorted(pause for pause in (*pauses, *assumed) if pause <= break_even)
    if len(short) < _LEAST_RETURNING * (len(pauses) + len(assumed)):
        return 0.0
    return min(break_even, _PAUSE_SLACK * short[int(_PAUSE_QUANTILE * len(short))] + _GRACE * break_even)


class Admission:
    def __init__(self, size: CacheSize, progress: Progress) -> None:
        self.blocked: dict[str, int] = {}
        """The ids of the jobs that wait for room in the cache, and their numbers of samples."""
        self.review_in = math.inf
        """While the cache holds work back, the seconds after which idle sessions may have given up their room."""
        self._size, self._progress, self._set = size, progress, WorkingSet(size)
        self._jobs: dict[str, Context] = {}
        self._arrivals, self._running = itertools.count(), 0
        self._last_turns: OrderedDict[str, list[Context]] = OrderedDict()
        self._idle: OrderedDict[Context, float] = OrderedDict()
        """The sessions whose room is kept, and since when."""
        self._first_sizes, self._prompt_sizes, self._growths = (deque[int](maxlen=64) for _ in range(3))
        self._pauses: OrderedDict[Context, float] = OrderedDict()
        """How long recent sessions were idle. For one that has lost its room and is not back, that is infinite."""
        self._limit_factor, self._gets_sessions = 1.0, False
        self._idle_timeout = self._refreshed_at = self._stalled_seconds = 0.0
        self._stalled_since: float | None = None

    def arrive(self, job: Job, prompt: Tokens | None, samples: int, weights_id: str, has_media: bool = False) -> None:
        # Prompts with different images have the same tokens.
        salt = weights_id, job.cache_salt, job.adapter, has_media and job.id
        share = job.tag or job.adapter or ""
        context = Context(job.session, share, job.priority, salt, samples, next(self._arrivals), False)
        self._jobs[job.id] = context
        if prompt is not None:
            self._set.set_prompt(context, prompt)
            context.prompt_tokens = len(prompt)
        context.previous = previous = self._end_pause(context)
        if previous is not None:
            context.arrival = previous.arrival
        if prompt is None and previous is not None:
            context.chunks, context.prompt_tokens = previous.chunks, previous.prompt_tokens + int(self._growth)
        elif prompt is None:
            context.prompt_tokens = int(self._first_size)
        self._set.set_output(context, [0] * samples)
        if prompt is not None:
            self._learn_size(context)
        context.is_provisional = not self._growths
        if previous is not None and self._set.discard(previous) and not previous.is_provisional:
            self._set.add(context)
        else:
            self.blocked[job.id] = samples

    def start(self, id: str) -> None:
        context = self._jobs[id]
        context.is_running, context.stored = True, self._progress(id)[1]
        self._running, self._stalled_since = self._running + 1, None
        if not context.is_guessed:
            context.seen_tokens = self._set.note_computed(context)

    def leave(self, id: str, rollouts: Sequence[Rollout] | None = None, shared_tokens: int = 0) -> None:
        """A finished job has `rollouts`. `shared_tokens` of its prompt are from its session's earlier turn."""
        if (context := self._jobs.pop(id, None)) is None:
            return
        self.blocked.pop(id, None)
        prompt = self._measure(id, context) if context.is_running else None
        self._running, context.is_running = self._running - context.is_running, False
        if rollouts and prompt is not None:
            self._set.count_prefill(context, rollouts, shared_tokens)
            self._set.set_prompt(context, np.concatenate([prompt, rollouts[0].token_ids[:-1]]))
            self._set.note_computed(context)
            if context.session is not None:
                self._tune_limit()
                self._begin_pause(context)
                return
        elif rollouts is not None and context.is_guessed:
            # It was refused, or makes no tokens. Without this, such requests would always seem large.
            self._first_sizes.append(self._size.block)
        self._set.discard(context)
        if context.previous is not None:
            # The turn may come again, as it does after a weight update, and then keeps its rank.
            self._remember(context.previous)

    def review(self) -> None:
        """Bring `blocked` up to date."""
        now = self._refresh()
        self._stalled_seconds += 0 if self._stalled_since is None else now - self._stalled_since
        self._stalled_since = None
        if self._free < 0 and len(self._set.members) > self._running:
            self._displace(sorted(self._set.members, key=self._rank, reverse=True)[:-1])
        while self.blocked:
            id = min(self.blocked, key=lambda id: self._rank(self._jobs[id]))
            if not self._admit(self._jobs[id]):
                self._stalled_since, self.review_in = None if self._running else now, self._tick_seconds
                return
            del self.blocked[id]

    def room(self, wanted: int, preparing: int, running: int) -> CacheRoom:
        """What to tell Redis at a claim for `wanted` samples. The `preparing` jobs have been claimed already."""
        self._refresh()
        if self.blocked:
            new_jobs = 0
        elif not self._first_sizes:
            # What proves too much goes back to the queue as soon as another worker has room.
            new_jobs = wanted + 1
        else:
            sessions_left = self._limit - self._set.sessions if self._gets_sessions else math.inf
            new_jobs = max(0, math.ceil(min(self._unreserved / self._first_size, sessions_left)) - preparing)
        self.review_in = math.inf if new_jobs else self._tick_seconds
        blocked: dict[str, int] = {}
        for context in map(self._jobs.__getitem__, self.blocked):
            blocked[context.tag] = min(context.priority, blocked.get(context.tag, context.priority))
        # A prefill here would stall every sample that is running.
        timeout = min(_LONGEST_AFFINITY_TIMEOUT, self._prefill_seconds * (1 + running))
        return CacheRoom(new_jobs, timeout, None if preparing else blocked)

    def status(self, preempted_tokens: int) -> CacheStatus:
        self._refresh()
        return CacheStatus(
            capacity=self._size.tokens,
            held=self._set.tokens,
            waiting=len(self.blocked),
            sessions=self._set.sessions,
            prefill_tokens=self._set.computed_tokens + preempted_tokens,
            recomputed_tokens=self._set.recomputed_tokens + preempted_tokens,
        )

    # These methods decide who gets room.

    @property
    def _free(self) -> int:
        return self._size.tokens - self._set.tokens

    @property
    def _unreserved(self) -> float:
        """The room for new jobs. Beside sessions, they may fill the working set only to its target size."""
        return self._free - (1 - _TARGET_SHARE) * self._size.tokens * bool(self._set.sessions)

    @property
    def _limit(self) -> float:
        return self._limit_factor * self._size.tokens / (self._first_size + _TURNS_AHEAD * self._growth)

    def _tune_limit(self) -> None:
        sessions, limit = max(1, self._set.sessions), self._limit
        ideal = max(1, sessions * _TARGET_SHARE * self._size.tokens / max(1, self._set.tokens))
        # Spare room says nothing of the limit unless the sessions have reached it.
        if ideal < limit or sessions >= limit - 1:
            self._limit_factor *= (ideal / limit) ** min(1, (_GAIN_DOWN if ideal < limit else _GAIN_UP) / sessions)

    def _rank(self, context: Context) -> tuple[int, int, int]:
        return context.priority, self._set.tags[context.tag], context.arrival

    def _admit(self, context: Context) -> bool:
        # With no session to protect, the last job may wait in the engine, which starts each sample that fits.
        may_overflow = not self._set.members or (not self._set.sessions and self._free > 0)
        is_within_limit = context.session is None or self._set.sessions < self._limit
        self._set.add(context)
        if may_overflow or (is_within_limit and self._unreserved >= 0):
            return True
        outranked = list(self._outranked_by(context))
        if outranked and self._free + sum(self._set.members[one] for one in outranked) >= 0:
            self._displace(outranked)
            return True
        if not self._running and self._stalled_seconds >= max(_REFRESH_SECONDS, self._prefill_seconds):
            self._stalled_seconds = 0.0
            self._limit_factor *= max(1, self._set.sessions / self._limit)
            self._displace([one for one in self._idle if one in self._set.members])
            return True
        self._set.discard(context)
        return False

    def _outranked_by(self, context: Context) -> Iterator[Context]:
        """Those that are less urgent, or whose tag has more than its share, with the first to give way first."""
        tags, given_up = self._set.tags, Counter[str]()
        rivals = (one for one in self._set.members if one.priority != context.priority or one.tag != context.tag)
        for other in sorted(rivals, key=self._rank, reverse=True):
            is_over_its_share = 2 * given_up[other.tag] < tags[other.tag] - tags[context.tag]
            if other.priority > context.priority or (other.priority == context.priority and is_over_its_share):
                given_up[other.tag] += 1
                yield other

    def _displace(self, contexts: list[Context]) -> None:
        """Take the room of the first of these, until the rest fit. That of a running job comes free later."""
        excess = -self._free
        for context in contexts:
            if excess <= 0:
                break
            excess -= self._set.members[context]
            if not context.is_running:
                self._set.discard(context)
        self.blocked |= {id: one.samples for id, one in self._jobs.items() if one not in self._set.members}

    # These methods follow sessions between their turns.

    def _begin_pause(self, context: Context) -> None:
        context.previous = None
        context.idle_since = self._idle[context] = time.monotonic()
        self._remember(context)
        # Room that is kept costs its share of the engine's time, and losing it costs its prefill. Both grow with the
        # size, so they break even at the time to prefill the whole cache. A prefill stalls others, so it counts twice.
        break_even = 2 * self._seconds_per_token * self._size.tokens
        self._idle_timeout = idle_timeout(self._pauses.values(), break_even)

    def _remember(self, context: Context) -> None:
        session = context.session or ""
        self._last_turns[session] = [*self._last_turns.pop(session, [])[1 - _MOST_OF_A_SESSION :], context]
        if len(self._last_turns) > _MOST_SESSIONS:
            self._last_turns.popitem(last=False)

    def _end_pause(self, turn: Context) -> Context | None:
        """The context that this turn continues. Several conversations may share the name of a session."""
        known = self._last_turns.get(turn.session or "", [])
        shorter = [one for one in reversed(known) if not turn.prompt_tokens or one.prompt_tokens < turn.prompt_tokens]
        if not shorter:
            return None
        chunks = set(turn.chunks)
        previous = next((one for one in shorter if one.chunks and one.chunks[-1] in chunks), shorter[0])
        known.remove(previous)
        self._idle.pop(previous, None)
        if previous.idle_since is not None:
            self._note_pause(previous, time.monotonic() - previous.idle_since)
            previous.idle_since = None
        return previous

    def _note_pause(self, context: Context, seconds: float) -> None:
        self._pauses.pop(context, None)
        self._pauses[context] = seconds
        if len(self._pauses) > _RECENT_PAUSES:
            self._pauses.popitem(last=False)

    # These methods measure.

    @property
    def _first_size(self) -> float:
        """What a new job adds to the cache. With no job to go by, a worker begins with a few."""
        return max(1, fmean(self._first_sizes or [self._size.tokens / 8]))

    @property
    def _growth(self) -> float:
        """What a turn adds to its session."""
        return fmean(self._growths or [_FIRST_GROWTH * self._first_size])

    @property
    def _seconds_per_token(self) -> float:
        # A prefill that shared its step with others seems slower than it is, so the faster ones count.
        speeds = sorted(self._set.seconds_per_token)
        return speeds[len(speeds) // 4] if speeds else _FIRST_SECONDS_PER_TOKEN

    @property
    def _prefill_seconds(self) -> float:
        """What it costs the engine to compute a typical prompt again."""
        return self._seconds_per_token * fmean(self._prompt_sizes or [0])

    @property
    def _tick_seconds(self) -> float:
        """A delay matters little if a prefill takes far longer."""
        return min(0.25, max(0.05, self._prefill_seconds / 4))

    def _refresh(self) -> float:
        """Let idle sessions expire, and count what running jobs have generated. Returns the time."""
        now = time.monotonic()
        while self._idle and next(iter(self._idle.values())) + self._idle_timeout <= now:
            self._set.discard(context := self._idle.popitem(last=False)[0])
            context.chunks = []
            self._note_pause(context, math.inf)
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            for id, context in self._jobs.items():
                if context.is_running:
                    self._measure(id, context)
        return now

    def _measure(self, id: str, context: Context) -> Tokens | None:
        """Bring a running job's size up to date. Returns its prompt, if that is rendered."""
        prompt, counts = self._progress(id)
        if prompt is None:
            return None
        if context.is_guessed:
            self._set.set_prompt(context, prompt)
            context.prompt_tokens, context.seen_tokens = len(prompt), self._set.note_computed(context)
            self._set.set_output(context, [0] * context.samples)
            self._learn_size(context)
        self._set.set_output(context, counts)
        return prompt

    def _learn_size(self, context: Context) -> None:
        context.is_guessed = False
        self._prompt_sizes.append(context.prompt_tokens)
        if context.previous is None:
            self._first_sizes.append(self._set.cost(context))
            self._gets_sessions = context.session is not None
        else:
            self._growths.append(max(0, context.prompt_tokens - context.previous.prompt_tokens))
