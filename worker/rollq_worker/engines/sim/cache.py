"""The simulated engine's KV cache. Like vLLM's, it shares whole blocks and evicts the least recently used."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from rollq_schemas.codec.prompts import block_hashes
from rollq_schemas.results import Tokens

# This is the size of vLLM's blocks on a CPU, against which the simulation is checked.
BLOCK = 128


@dataclass
class Allocation:
    salt: int
    shared: list[int]
    private: int
    cached_tokens: int


class BlockCache:
    def __init__(self, tokens: int) -> None:
        self._blocks = tokens // BLOCK
        self._users = Counter[int]()
        self._private = 0
        self._unused: OrderedDict[int, None] = OrderedDict()

    @property
    def usage(self) -> float:
        return 1 - self._room() / self._blocks

    def allocate(self, tokens: Tokens, salt: int) -> Allocation | None:
        """Returns None if the running sequences leave no room for this one."""
        hashes = block_hashes(tokens, BLOCK, salt)
        private = -(-len(tokens) // BLOCK) - len(hashes)
        if private + sum(name not in self._users for name in hashes) > self._room():
            return None
        # The last token is always computed, because its logits are needed.
        reusable = hashes[: (len(tokens) - 1) // BLOCK]
        hits = len([*takewhile(lambda name: name in self._users or name in self._unused, reusable)])
        for name in hashes:
            self._unused.pop(name, None)
        self._users.update(hashes)
        self._private += private
        self._evict()
        return Allocation(salt, hashes, private, hits * BLOCK)

    def grow(self, allocation: Allocation, tokens: int) -> bool:
        """Returns whether the sequence now has room for so many tokens."""
        more = -(-tokens // BLOCK) - len(allocation.shared) - allocation.private
        if more > self._room():
            return False
        if more > 0:
            allocation.private += more
            self._private += more
            self._evict()
        return True

    def free(self, allocation: Allocation, computed: Tokens) -> None:
        self._private -= allocation.private
        for name in allocation.shared:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
        # A sequence's end is evicted before its beginning, which is of use without it.
        for name in reversed(block_hashes(computed, BLOCK, allocation.salt)):
            if name not in self._users:
                self._unused[name] = None
                self._unused.move_to_end(name)
        self._evict()

    def clear(self) -> None:
        self._unused.clear()

    def _room(self) -> int:
        return self._blocks - len(self._users) - self._private

    def _evict(self) -> None:
        while len(self._unused) > self._room():
            self._unused.popitem(last=False)
