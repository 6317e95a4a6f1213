"""The part of the KV cache that a worker means to keep. The engine does not say whose blocks are whose."""

from collections import Counter
from dataclasses import dataclass, field

from rollq_worker.engines.base import CacheSize

# Tokens are counted in chunks of several blocks, so that a large cache is no more work than a small one.
_MOST_CHUNKS = 4096


@dataclass(eq=False)
class Context:
    """The tokens of a job, or of a conversation that waits between two turns."""

    session: str | None
    tag: str
    priority: int
    salt: int
    arrival: int
    """A later turn keeps the number of the first, so that the oldest conversation is the last to lose its place."""
    turn: int = 0
    prompt_tokens: int = 0
    chunks: list[int] = field(default_factory=list)
    rest: int = 0
    """Its tokens outside `chunks`, which it shares with nobody."""
    borrowed: int = 0
    """The tokens of `chunks` that others had brought in before it."""
    is_provisional: bool = False
    """It came before the worker had seen any conversation grow, so its next turn has to be admitted anew."""
    is_running: bool = False
    idle_since: float | None = None


class WorkingSet:
    def __init__(self, size: CacheSize) -> None:
        self.chunk = size.block * -(-size.tokens // (size.block * _MOST_CHUNKS))
        self.members: dict[Context, None] = {}
        self.tags = Counter[str]()
        self.conversations = 0
        self._users = Counter[int]()
        self._rest = 0

    @property
    def tokens(self) -> int:
        return self.chunk * len(self._users) + self._rest

    def own_tokens(self, context: Context) -> int:
        return self.chunk * len(context.chunks) - context.borrowed + context.rest

    def overlap(self, chunks: list[int]) -> int:
        return self.chunk * sum(name in self._users for name in chunks)

    def add(self, context: Context) -> None:
        context.borrowed = self.overlap(context.chunks)
        self.members[context] = None
        self._users.update(context.chunks)
        self._count(context, 1)

    def discard(self, context: Context) -> bool:
        """Returns whether it was a member."""
        if context not in self.members:
            return False
        del self.members[context]
        for name in context.chunks:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
        self._count(context, -1)
        return True

    def set_rest(self, context: Context, rest: int) -> None:
        if context in self.members:
            self._rest += rest - context.rest
        context.rest = rest

    def set_chunks(self, context: Context, chunks: list[int]) -> None:
        was_member = self.discard(context)
        context.chunks = chunks
        if was_member:
            self.add(context)

    def _count(self, context: Context, sign: int) -> None:
        self._rest += sign * context.rest
        self.conversations += sign * (context.session is not None)
        self.tags[context.tag] += sign
        if not self.tags[context.tag]:
            del self.tags[context.tag]
