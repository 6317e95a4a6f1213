"""Which jobs may enter the engine, so that sessions that have begun end before new ones evict them from the KV cache.

The engine does not say whose blocks are whose, so the worker keeps its own count, the working set. It has the tokens of
the jobs that were admitted, and those of idle sessions, which are between two turns. Shared prefixes count once.

1. A job is admitted if it fits in the cache beside the working set.
2. A session grows with each turn, so a new one must also stay within a limit on the number of sessions. Feedback tunes
   that limit: each finished turn moves it toward the number at which the working set is at its target size.
3. Nobody tells a worker that a session has ended. An idle session keeps its room for as long as nearly all recent
   pauses have lasted, unless computing it again costs less. Its next turn needs no admission within that time.
4. If the working set outgrows the cache, the lowest in rank give up their room: by priority, then by the size of their
   tag's share, then the youngest session. A running job is never stopped. A job of higher rank displaces others so too.
5. An engine does not stand idle for longer than a prefill would take.
"""

import itertools
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollq_schemas.codec.prompts import block_hashes
from rollq_schemas.jobs import Job
from rollq_schemas.queue.leases import CacheRoom
from rollq_schemas.results import Rollout, Tokens
from rollq_schemas.status import CacheStatus
from rollq_worker.engines.base import CacheSize

Progress = Callable[[str], tuple[Tokens | None, list[int | None]]]
"""For a started job's id: its prompt, if that is rendered, and each sample's output tokens, or None if it has ended."""

# The rest of the cache is left for growth, and for ended sessions, which the engine may keep in place of idle ones.
_TARGET_SHARE = 0.6
# This share of the error is corrected while every session takes one turn. A new session takes several turns to show
# its full size, so a faster correction overshoots.
_GAIN = 0.2
# Until feedback says otherwise, sessions are taken to average this many times the size of their first turn.
_FIRST_GROWTH = 5
# An idle session is waited for as long as this share of recent pauses has lasted, times the slack.
_PAUSE_QUANTILE, _PAUSE_SLACK = 0.95, 1.25
# Short pauses are the first to end, so a few say little. Until there are enough, this share of break-even stands in.
_ENOUGH_PAUSES, _FIRST_PAUSE = 16, 0.125
_GRACE = 0.005
# This is about a 7B model's speed on one GPU. It stands in until a prefill has been timed.
_FIRST_SECONDS_PER_TOKEN = 5e-5
# A shorter prefill says more about the time of a step than about that of a token.
_SHORTEST_TIMED_PREFILL = 128
# A job waits no longer than this for another worker, whatever that would save.
_LONGEST_AFFINITY_TIMEOUT = 10.0
# Running samples are counted again this often, since that takes time for each one.
_REFRESH_SECONDS = 0.1
# These bound the worker's memory and time. A large cache is counted in chunks of several blocks.
_MOST_CHUNKS, _REMEMBERED_CHUNKS, _REMEMBERED_SESSIONS, _MOST_OF_A_SESSION = 4096, 65_536, 16_384, 64


@dataclass(eq=False)
class _Context:
    """The tokens of a job, and afterwards of its idle session."""

    session: str | None
    tag: str
    priority: int
    salt: object
    arrival: int
    """A later turn keeps the number of the first, so that the oldest session is the last to lose its room."""
    samples: int
    prompt_tokens: int = 0
    chunks: list[int] = field(default_factory=list)
    private: int = 0
    """Its tokens outside `chunks`, which it shares with nobody."""
    is_guessed: bool = True
    """An API request's prompt is known only once the engine has rendered it."""
    previous: "_Context | None" = None
    stored: list[int | None] | None = None
    """Once it has started, each sample's tokens from another engine. None stands for a sample that ended there."""
    seen_tokens: int = 0
    """How much of its prompt this engine had computed before."""
    idle_since: float | None = None

    @property
    def is_running(self) -> bool:
        return self.stored is not None and self.idle_since is None


class _WorkingSet:
    def __init__(self, size: CacheSize) -> None:
        self.chunk = size.block * math.ceil(size.tokens / (size.block * _MOST_CHUNKS))
        self.members: dict[_Context, int] = {}
        """For each member, the tokens that it added."""
        self.tags = Counter[str]()
        self.sessions = self._private = 0
        self._users = Counter[int]()

    @property
    def tokens(self) -> int:
        return self.chunk * len(self._users) + self._private

    def cost(self, context: _Context) -> int:
        return context.private + self.chunk * sum(name not in self._users for name in context.chunks)

    def add(self, context: _Context) -> None:
        self.members[context] = self.cost(context)
        self._users.update(context.chunks)
        self._count(context, 1)

    def discard(self, context: _Context) -> bool:
        """Returns whether it was a member."""
        if self.members.pop(context, None) is None:
            return False
        for name in context.chunks:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
        self._count(context, -1)
        return True

    def resize(self, context: _Context, private: int, chunks: list[int] | None = None) -> None:
        is_readded = chunks is not None and self.discard(context)
        if context in self.members:
            self._private += private - context.private
            self.members[context] += private - context.private
        context.private, context.chunks = private, context.chunks if chunks is None else chunks
        if is_readded:
            self.add(context)

    def _count(self, context: _Context, sign: int) -> None:
        self._private += sign * context.private
        self.sessions += sign * (context.session is not None)
        self.tags[context.tag] += sign
        if not self.tags[context.tag]:
            del self.tags[context.tag]


def _quantile(values: Iterable[float], share: float, default: float) -> float:
    ordered = sorted(values)
    return ordered[int(share * len(ordered))] if ordered else default


class Admission:
    def __init__(self, size: CacheSize, progress: Progress) -> None:
        self.blocked: dict[str, int] = {}
        """The ids of the jobs that wait for room in the cache, and their numbers of samples."""
        self.review_in = math.inf
        """While the cache holds work back, the seconds after which idle sessions may have given up their room."""
        self._size, self._progress, self._set = size, progress, _WorkingSet(size)
        self._jobs: dict[str, _Context] = {}
        self._idle: OrderedDict[str, list[_Context]] = OrderedDict()
        self._awaited: deque[_Context] = deque()
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._arrivals = itertools.count()
        self._limit: float | None = None
        self._new_sizes, self._prompt_sizes = deque[int](maxlen=16), deque[int](maxlen=16)
        self._pauses, self._prefill_speeds = deque[float](maxlen=256), deque[float](maxlen=32)
        self._computed = self._recomputed = self._running = 0
        self._refreshed_at = self._stalled_seconds = 0.0
        self._stalled_since: float | None = None
        self._hold_seconds = _FIRST_PAUSE * self._break_even
        self._new_sessions = False

    def arrive(self, job: Job, prompt: Tokens | None, samples: int, weights_id: str, has_media: bool = False) -> None:
        # Prompts with different images have the same tokens.
        salt = weights_id, job.cache_salt, job.adapter, has_media and job.id
        context = _Context(job.session, job.tag or "", job.priority, salt, next(self._arrivals), samples)
        self._jobs[job.id] = context
        if prompt is not None:
            self._read(context, prompt)
        context.previous = previous = self._end_pause(context)
        if previous is not None:
            context.arrival = previous.arrival
        if prompt is None:
            context.chunks = previous.chunks if previous else []
            context.prompt_tokens = (previous.prompt_tokens if previous else 0) + int(self._new_size)
        self._resize(context, [0] * samples)
        if prompt is not None:
            self._learn_size(context, self._set.cost(context))
        if previous is not None and self._set.discard(previous):
            self._set.add(context)
        else:
            self.blocked[job.id] = samples

    def start(self, id: str) -> None:
        context = self._jobs[id]
        context.stored, context.seen_tokens = (
            self._progress(id)[1],
            self._see(context.chunks) * (not context.is_guessed),
        )
        self._running, self._stalled_since = self._running + 1, None

    def leave(self, id: str, rollouts: Sequence[Rollout] | None = None, shared_tokens: int = 0) -> None:
        """A finished job has `rollouts`. `shared_tokens` of its prompt are from its session's earlier turn."""
        if (context := self._jobs.pop(id, None)) is None:
            return
        self.blocked.pop(id, None)
        self._running -= context.is_running
        prompt = self._refresh_job(id, context) if context.is_running else None
        if rollouts and prompt is not None:
            self._count_prefill(context, rollouts, shared_tokens)
            tokens = np.concatenate([prompt, rollouts[0].token_ids[:-1]])
            self._see(chunks := block_hashes(tokens, self._set.chunk, context.salt))
            if context.session is not None:
                self._tune_limit()
                self._set.resize(context, len(tokens) % self._set.chunk, chunks)
                context.previous, context.idle_since = None, time.monotonic()
                self._awaited.append(context)
                self._remember(context.session, context)
                return
        elif rollouts is not None and context.is_guessed:
            # It was refused, or makes no tokens. Without this, such requests would always seem large.
            self._new_sizes.append(self._size.block)
        self._set.discard(context)
        if context.session is not None and context.previous is not None:
            # The turn may come again, as it does after a weight update, and then keeps its rank.
            self._remember(context.session, context.previous)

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
        elif not self._new_sizes:
            # What proves too much goes back to the queue as soon as another worker has room.
            new_jobs = wanted + 1
        else:
            fitting = min(self._free / self._new_size, self._sessions_left if self._new_sessions else math.inf)
            new_jobs = max(0, math.ceil(fitting) - preparing)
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
            prefill_tokens=self._computed + preempted_tokens,
            recomputed_tokens=self._recomputed + preempted_tokens,
        )

    # These methods decide who gets room.

    @property
    def _free(self) -> int:
        return self._size.tokens - self._set.tokens

    @property
    def _sessions_left(self) -> float:
        return (self._limit or self._size.tokens / (_FIRST_GROWTH * self._new_size)) - self._set.sessions

    def _tune_limit(self) -> None:
        sessions = max(1, self._set.sessions)
        limit, ideal = (
            self._sessions_left + self._set.sessions,
            sessions * _TARGET_SHARE * self._size.tokens / max(1, self._set.tokens),
        )
        if ideal < limit or sessions >= limit - 1:
            self._limit = max(1.0, limit + _GAIN * (ideal - limit) / sessions)

    def _rank(self, context: _Context) -> tuple[int, int, int]:
        return context.priority, self._set.tags[context.tag], context.arrival

    def _admit(self, context: _Context) -> bool:
        # With no session to protect, the last job may wait in the engine, which starts each sample that fits.
        may_overflow = not self._set.members or (not self._set.sessions and self._free > 0)
        is_within_limit = context.session is None or self._sessions_left > 0
        self._set.add(context)
        if may_overflow or (is_within_limit and self._free >= 0):
            return True
        outranked = list(self._outranked_by(context))
        if outranked and self._free + sum(self._set.members[one] for one in outranked) >= 0:
            self._displace(outranked)
            return True
        if not self._running and self._stalled_seconds >= max(_REFRESH_SECONDS, self._prefill_seconds):
            self._stalled_seconds = 0.0
            self._displace([one for one in self._awaited if one in self._set.members])
            return True
        self._set.discard(context)
        return False

    def _outranked_by(self, context: _Context) -> Iterator[_Context]:
        """Those that are less urgent, or whose tag has more than its share, with the first to give way first."""
        tags, given_up = self._set.tags, Counter[str]()
        rivals = (one for one in self._set.members if one.priority != context.priority or one.tag != context.tag)
        for other in sorted(rivals, key=self._rank, reverse=True):
            is_over_its_share = 2 * given_up[other.tag] < tags[other.tag] - tags[context.tag]
            if other.priority > context.priority or (other.priority == context.priority and is_over_its_share):
                given_up[other.tag] += 1
                yield other

    def _displace(self, contexts: list[_Context]) -> None:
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

    def _remember(self, session: str, context: _Context) -> None:
        self._idle[session] = [*self._idle.pop(session, [])[1 - _MOST_OF_A_SESSION :], context]
        if len(self._idle) > _REMEMBERED_SESSIONS:
            self._idle.popitem(last=False)

    def _end_pause(self, turn: _Context) -> _Context | None:
        """The idle context that this turn continues. Several conversations may share the name of a session."""
        known = self._idle.get(turn.session or "", [])
        shorter = [one for one in reversed(known) if turn.is_guessed or one.prompt_tokens < turn.prompt_tokens]
        if not shorter:
            return None
        previous = next((one for one in shorter if one.chunks and one.chunks[-1] in turn.chunks), shorter[0])
        known.remove(previous)
        if previous.idle_since:
            self._pauses.append(time.monotonic() - previous.idle_since)
            previous.idle_since = 0
            self._hold_seconds = self._hold()
        return previous

    def _hold(self) -> float:
        assumed = [_FIRST_PAUSE * self._break_even] * (_ENOUGH_PAUSES - len(self._pauses))
        short = [pause for pause in [*self._pauses, *assumed] if pause <= self._break_even]
        if 2 * len(short) < len(self._pauses):
            return 0.0
        return _PAUSE_SLACK * _quantile(short, _PAUSE_QUANTILE, 0) + _GRACE * self._break_even

    # These methods measure.

    @property
    def _new_size(self) -> float:
        """What a new job adds to the cache. With no job to go by, a worker begins with eight."""
        return max(1, sum(self._new_sizes) / len(self._new_sizes)) if self._new_sizes else self._size.tokens / 8

    @property
    def _seconds_per_token(self) -> float:
        # A prefill that shared its step with others seems slower than it is, so the faster ones count.
        return _quantile(self._prefill_speeds, 0.25, _FIRST_SECONDS_PER_TOKEN)

    @property
    def _prefill_seconds(self) -> float:
        """What it costs the engine to compute a typical prompt again."""
        return self._seconds_per_token * sum(self._prompt_sizes) / max(1, len(self._prompt_sizes))

    @property
    def _break_even(self) -> float:
        """The pause from which it is cheaper to compute a session again than to keep it.

        Room that is kept costs its share of the engine's time, and losing it costs its prefill. Both grow with the
        size, so they meet at the time to prefill the whole cache. A prefill also stalls the others, so it counts twice.
        """
        return 2 * self._seconds_per_token * self._size.tokens

    @property
    def _tick_seconds(self) -> float:
        """A delay matters little if a prefill takes far longer."""
        return min(0.25, max(0.05, self._prefill_seconds / 4))

    def _refresh(self) -> float:
        now = time.monotonic()
        while self._awaited and (self._awaited[0].idle_since or -math.inf) + self._hold_seconds <= now:
            self._set.discard(context := self._awaited.popleft())
            context.chunks = context.chunks[-1:]
        is_due = now - self._refreshed_at >= _REFRESH_SECONDS
        if is_due:
            self._refreshed_at = now
            for id, context in self._jobs.items():
                if context.is_running:
                    self._refresh_job(id, context)
        return now

    def _refresh_job(self, id: str, context: _Context) -> Tokens | None:
        prompt, counts = self._progress(id)
        if prompt is not None and context.is_guessed:
            self._read(context, prompt)
            context.seen_tokens = self._see(context.chunks)
            self._resize(context, counts)
            self._learn_size(context, self._set.members[context])
        elif prompt is not None:
            self._resize(context, counts)
        return prompt

    def _read(self, context: _Context, prompt: Tokens) -> None:
        context.prompt_tokens, context.is_guessed = len(prompt), False
        self._set.resize(context, context.private, block_hashes(prompt, self._set.chunk, context.salt))

    def _resize(self, context: _Context, counts: Sequence[int | None]) -> None:
        tail = max(0, context.prompt_tokens - self._set.chunk * len(context.chunks))
        sizes = (self._whole_blocks(tail + count) + self._size.block for count in counts if count is not None)
        self._set.resize(context, sum(sizes))

    def _learn_size(self, context: _Context, added_tokens: int) -> None:
        self._prompt_sizes.append(context.prompt_tokens)
        if context.previous is None:
            self._new_sizes.append(added_tokens)
            self._new_sessions = context.session is not None

    def _see(self, chunks: list[int]) -> int:
        """Note that the engine computes these chunks. Returns the leading tokens that it had computed before."""
        known = len([*itertools.takewhile(self._seen.__contains__, chunks)])
        for name in reversed(chunks):
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > _REMEMBERED_CHUNKS:
            self._seen.popitem(last=False)
        return known * self._set.chunk

    def _count_prefill(self, context: _Context, rollouts: Sequence[Rollout], shared_tokens: int) -> None:
        # An earlier turn may have run on another worker. Its last token was never computed.
        known = max(context.seen_tokens, shared_tokens - 1)
        for stored, rollout in zip(itertools.chain(context.stored or (), itertools.repeat(0)), rollouts, strict=False):
            if stored is None or not len(rollout.token_ids):
                continue
            given, cached, timing = context.prompt_tokens + stored, rollout.cached_tokens, rollout.timing
            self._computed += max(0, given - cached)
            self._recomputed += max(0, self._whole_blocks(given - 1 if stored else min(known, given - 1)) - cached)
            # The further samples of a group can find the whole prompt.
            known = given
            if given - cached >= _SHORTEST_TIMED_PREFILL and timing.first_token and timing.engine_queue is not None:
                self._prefill_speeds.append((timing.first_token - timing.engine_queue) / (given - cached))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._size.block
