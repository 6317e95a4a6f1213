"""A worker's own count of its KV cache, since the engine does not say whose blocks are whose.

The working set has the tokens of the jobs that were admitted, and those of idle sessions, which are between two turns.
A prompt is counted in chunks that are named by the hash of their prefix, so a shared prefix counts once.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat, takewhile
from typing import TypeVar

from rollq_schemas.codec.prompts import block_hashes
from rollq_schemas.results import Rollout, Tokens
from rollq_worker.engines.base import CacheSize

T = TypeVar("T")

# A chunk has several blocks where that keeps a large cache from being more work than a small one.
_MOST_CHUNKS = 4096
# This is sixteen caches' worth. A prefix that is computed again after longer counts as new.
_REMEMBERED_CHUNKS = 65_536
# A shorter prefill says more about the time of a step than about that of a token.
_SHORTEST_TIMED_PREFILL = 128


@dataclass(eq=False)
class Context:
    """The tokens of a job, and afterwards of its idle session."""

    session: str | None
    tag: str
    priority: int
    salt: object
    samples: int
    arrival: int
    """A later turn keeps the number of the first, so that the oldest session is the last to lose its room."""
    is_provisional: bool
    """It came before the worker had seen any session grow, so its next turn has to be admitted anew."""
    is_guessed: bool = True
    """Its prompt is not rendered yet, as that of an API request is only once it has started."""
    prompt_tokens: int = 0
    chunks: list[int] = field(default_factory=list)
    private: int = 0
    """Its tokens outside `chunks`, which it shares with nobody."""
    previous: "Context | None" = None
    is_running: bool = False
    stored: Sequence[int | None] = ()
    """Each sample's tokens from another engine. None stands for a sample that ended there."""
    seen_tokens: int = 0
    """How much of its prompt this engine had computed before."""
    idle_since: float | None = None


class WorkingSet:
    def __init__(self, size: CacheSize) -> None:
        self.members: dict[Context, int] = {}
        """For each member, the tokens that it has added."""
        self.tags = Counter[str]()
        self.sessions = self.computed_tokens = self.recomputed_tokens = 0
        self.seconds_per_token = deque[float](maxlen=32)
        """The speeds of recent prefills."""
        self._block, self._chunk = size.block, size.block * math.ceil(size.tokens / (size.block * _MOST_CHUNKS))
        self._users, self._private = Counter[int](), 0
        self._seen: OrderedDict[int, None] = OrderedDict()

    @property
    def tokens(self) -> int:
        return self._chunk * len(self._users) + self._private

    def cost(self, context: Context) -> int:
        """The tokens that it would add, or has added."""
        absent = sum(name not in self._users for name in context.chunks)
        return self.members.get(context) or context.private + self._chunk * absent

    def add(self, context: Context) -> None:
        self.members[context] = self.cost(context)
        self._count(context, 1)

    def discard(self, context: Context) -> bool:
        """Returns whether it was a member."""
        if was_member := self.members.pop(context, None) is not None:
            self._count(context, -1)
        return was_member

    def set_prompt(self, context: Context, tokens: Tokens) -> None:
        was_member = self.discard(context)
        context.chunks, context.private = block_hashes(tokens, self._chunk, context.salt), len(tokens) % self._chunk
        if was_member:
            self.add(context)

    def set_output(self, context: Context, counts: Sequence[int | None]) -> None:
        """Each sample that has not ended takes the end of the prompt, its output, and a block to grow into."""
        tail = max(0, context.prompt_tokens - self._chunk * len(context.chunks))
        private = sum(self._whole_blocks(tail + count) + self._block for count in counts if count is not None)
        if context in self.members:
            self._private += private - context.private
            self.members[context] += private - context.private
        context.private = private

    def note_computed(self, context: Context) -> int:
        """The engine computes the context's chunks. Returns the leading tokens that it had computed before."""
        known = len([*takewhile(self._seen.__contains__, context.chunks)])
        for name in reversed(context.chunks):
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > _REMEMBERED_CHUNKS:
            self._seen.popitem(last=False)
        return known * self._chunk

    def count_prefill(self, context: Context, rollouts: Sequence[Rollout], shared_tokens: int) -> None:
        # An earlier turn may have run on another worker. Its last token was never computed.
        known = max(context.seen_tokens, shared_tokens - 1)
        for stored, rollout in zip(chain(context.stored, repeat(0)), rollouts, strict=False):
            if stored is None or not len(rollout.token_ids):
                continue
            given, cached, timing = context.prompt_tokens + stored, rollout.cached_tokens, rollout.timing
            reusable = self._whole_blocks(given - 1 if stored else min(known, given - 1))
            self.computed_tokens += max(0, given - cached)
            self.recomputed_tokens += max(0, reusable - cached)
            # The further samples of a group can find the whole prompt.
            known = given
            seconds = 0 if timing.engine_queue is None else (timing.first_token or 0) - timing.engine_queue
            if given - cached >= _SHORTEST_TIMED_PREFILL and seconds > 0:
                self.seconds_per_token.append(seconds / (given - cached))

    def _count(self, context: Context, sign: int) -> None:
        self._private += sign * context.private
        self.sessions += sign * (context.session is not None)
        _tally(self._users, context.chunks, sign)
        _tally(self.tags, [context.tag], sign)

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._block


def _tally(counts: Counter[T], keys: list[T], sign: int) -> None:
    """A key leaves at 0, so that the length of `counts` is that of the keys in use."""
    if sign > 0:
        return counts.update(keys)
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
    return None
