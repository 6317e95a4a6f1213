"""Sends a request to the data-parallel rank that has its prefix, because each rank has a cache of its own."""

import contextlib
import weakref
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import numpy as np

from rollq_schemas.results import Tokens

_REMEMBERED = 65_536
_SHORTEST_PREFIX = 1024
# A prefix that all jobs share, such as a system prompt, must not draw them all to one rank.
_PREFIX_IMBALANCE = 16


class _Placed(Protocol):
    rank: int | None

    @property
    def is_running(self) -> bool: ...


class Ranks:
    def __init__(self, count: int) -> None:
        self._count = count
        self._homes: OrderedDict[str | int, int] = OrderedDict()
        self._generations: weakref.WeakSet[_Placed] = weakref.WeakSet()
        self._api_samples = Counter[int | None]()

    def choose(self, affinity: str | None, prompt: Tokens | Sequence[int]) -> int | None:
        """A group or a session stays where it began. Returning None leaves the choice to vLLM."""
        keys: list[str | int] = [*filter(None, [affinity]), *_prefixes(prompt)] if self._count > 1 else []
        if not keys:
            return None
        if affinity is not None and affinity in self._homes:
            rank = self._homes[affinity]
        else:
            busy = self._api_samples + Counter(one.rank for one in self._generations if one.is_running)
            first = hash(keys[0])
            least = min(((first + step) % self._count for step in range(self._count)), key=busy.__getitem__)
            holders = (self._homes[key] for key in keys if key in self._homes)
            rank = next((one for one in holders if busy[one] < busy[least] + _PREFIX_IMBALANCE), least)
        for key in keys:
            self._homes[key] = rank
            self._homes.move_to_end(key)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return rank

    def track(self, generation: _Placed) -> None:
        if generation.rank is not None:
            self._generations.add(generation)

    @contextlib.asynccontextmanager
    async def occupied(self, rank: int | None, samples: int) -> AsyncIterator[None]:
        self._api_samples[rank] += samples
        try:
            yield
        finally:
            self._api_samples[rank] -= samples


def _prefixes(prompt: Tokens | Sequence[int]) -> list[int]:
    """Hashes of the whole prompt and of its beginnings up to each power of two, longest first."""
    if len(prompt) < _SHORTEST_PREFIX:
        return []
    tokens = np.asarray(prompt, np.int32)
    ends = [len(tokens), *(1 << bits for bits in reversed(range(len(tokens).bit_length())))]
    return [hash(tokens[:end].tobytes()) for end in ends if end >= _SHORTEST_PREFIX]
