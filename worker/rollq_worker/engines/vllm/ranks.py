"""Keeps a group or a session on one data-parallel rank, because each rank has a prefix cache of its own."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from rollq_worker.engines.vllm.generation import VllmGeneration

_REMEMBERED = 65_536


class Ranks:
    def __init__(self, count: int) -> None:
        self._count = count
        self._homes: OrderedDict[str, int] = OrderedDict()

    def choose(self, affinity: str | None, generations: Iterable[VllmGeneration]) -> int | None:
        """An affinity that is new gets the least busy rank. Returning None leaves the choice to vLLM."""
        if self._count == 1 or affinity is None:
            return None
        if affinity not in self._homes:
            busy = Counter(generation.rank for generation in generations if generation.is_running)
            first = hash(affinity)
            ranks = ((first + step) % self._count for step in range(self._count))
            self._homes[affinity] = min(ranks, key=busy.__getitem__)
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        self._homes.move_to_end(affinity)
        return self._homes[affinity]
