"""Which sequences go into which micro-batch of which rank, from their lengths alone.

Ranks that share gradients run each micro-step together, so a step takes as long as its fullest micro-batch. The plan
therefore fills one step at a time, with all its micro-batches to one level, and the longest sequences first. The short
ones are left to fill gaps. Exchanges then even out what is left: first within each step, then between the ranks.

Finding the fewest steps is bin packing. The plan never has more than first-fit decreasing needs, and tries fewer.
"""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_Bin = list[int]
"""The lengths in one micro-batch."""
# A search for exchanges ends when the loads are this close.
_EVEN_ENOUGH = 0.002


def plan(lengths: Sequence[int], ranks: int, limit: int) -> list[list[list[int]]]:
    """By rank and micro-step, the indices of the sequences. No length may be above `limit`."""
    bins = sorted(_fewest_bins(lengths, ranks, limit), key=sum, reverse=True)
    shares: list[list[_Bin]] = [[] for _ in range(ranks)]
    for start in range(0, len(bins), ranks):
        step = bins[start : start + ranks]
        _level([[one] for one in step], limit)
        for share, one in zip(sorted(shares, key=_load), sorted(step, key=sum, reverse=True), strict=True):
            share.append(one)
    _level(shares, limit)
    by_length = defaultdict[int, list[int]](list)
    for index, length in enumerate(lengths):
        by_length[length].append(index)
    return [[sorted(by_length[length].pop() for length in one) for one in share] for share in shares]


def _fewest_bins(lengths: Sequence[int], ranks: int, limit: int) -> list[_Bin]:
    rest, best = sorted(lengths), list[_Bin]()
    while rest:
        best += _fill(rest, 1, limit)
    best += ([] for _ in range(-len(best) % ranks))
    for steps in range(len(best) // ranks, math.ceil(sum(lengths) / (ranks * limit)) - 1, -1):
        bins = _step_by_step(lengths, ranks, steps, limit)
        _level([[one] for one in bins], limit, until=limit)
        if max(map(sum, bins)) > limit:
            break
        best = bins
    return best


def _step_by_step(lengths: Sequence[int], ranks: int, steps: int, limit: int) -> list[_Bin]:
    """The last step takes all that is left, even if that is too much."""
    rest, bins = sorted(lengths), list[_Bin]()
    for left in range(steps, 1, -1):
        bins += _fill(rest, ranks, min(limit, max([math.ceil(sum(rest) / (ranks * left)), *rest[-1:]])))
    return bins + _fill(rest, ranks, sum(rest))


def _fill(rest: list[int], count: int, level: int) -> list[_Bin]:
    """The emptiest of `count` bins takes the longest of the sorted `rest` that fits under `level`, until none does."""
    bins: list[_Bin] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    while fitting := bisect.bisect_right(rest, level - loads[0][0]):
        load, number = loads[0]
        bins[number].append(length := rest.pop(fitting - 1))
        heapq.heapreplace(loads, (load + length, number))
    return bins


def _load(bins: list[_Bin]) -> int:
    return sum(map(sum, bins))


def _level(sides: list[list[_Bin]], limit: int, until: int | None = None) -> None:
    """Exchange sequences until the sides' loads are even, or none is above `until`, or no exchange helps."""
    while True:
        loaded = sorted(((_load(side), side) for side in sides), key=lambda pair: pair[0])
        (least, lightest), (most, heaviest) = loaded[0], loaded[-1]
        if most <= (until or least * (1 + _EVEN_ENOUGH)):
            return
        pairs = [(heaviest, side, most - load) for load, side in loaded[:-1]]
        if until is None:
            pairs += [(side, lightest, load - least) for load, side in reversed(loaded[1:-1])]
        if not any(_exchange(heavy, light, gap, limit) for heavy, light, gap in pairs):
            return


def _exchange(heavy: list[_Bin], light: list[_Bin], gap: int, limit: int) -> bool:
    """Make the move or the swap that narrows the gap most. It stays within one step, unless only another one helps."""
    given = np.array([(step, length) for step, one in enumerate(heavy) for length in sorted(set(one))], int)
    taken = np.array([(step, length) for step, one in enumerate(light) for length in sorted({0, *one})], int)
    if not len(given):
        return False
    moved = given[:, 1:] - taken[:, 1]
    room = limit - np.array([sum(one) for one in light])[taken[:, 0]]
    helps = (moved > 0) & (moved < gap) & (moved <= room)
    if not helps.any():
        return False
    cost = np.abs(gap - 2 * moved) + gap * (given[:, :1] != taken[:, 0])
    row, column = np.unravel_index(np.where(helps, cost, 2 * gap).argmin(), cost.shape)
    (source, length), (target, other) = given[row].tolist(), taken[column].tolist()
    heavy[source].remove(length)
    light[target].append(length)
    if other:
        light[target].remove(other)
        heavy[source].append(other)
    return True
