"""Which groups make the next batch, so that slow tasks are trained on as often as they are given.

Each open group can be passed over for some more batches before it is stale. The ready groups with the fewest such
turns left go first. A batch waits if taking them would leave more urgent groups than the coming batches have room for.
"""

from collections import deque
from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from rollq_schemas.episodes import BASE


class Clock:
    """Counts the versions by which the weights of a stream's groups have advanced. A rollback does not turn it back."""

    def __init__(self) -> None:
        self.now = 0
        self.followed = {BASE}
        """The adapters that the stream's groups have used. Another trainer's do not age them."""
        self.versions: dict[str, int] = {}
        self._at_batches: deque[int] = deque(maxlen=2)

    @property
    def pace(self) -> int:
        """The versions that the trainer publishes for each batch. A single leap soon stops counting."""
        return max(1, min((later - earlier for earlier, later in pairwise([*self._at_batches, self.now])), default=1))

    def advance(self, versions: dict[str, int]) -> None:
        before, self.versions = self.versions, versions
        names = self.followed & versions.keys() & before.keys()
        self.now += max([0, *(versions[name] - before[name] for name in names)])

    def note_batch(self) -> None:
        self._at_batches.append(self.now)


class Choice(NamedTuple):
    batch: set[str]
    surplus: list[str]


def choose(turns_left: dict[str, int], ready: Container[str], size: int, room: int, *, waits: bool) -> Choice | None:
    """The next batch, or None if the stream has to wait. `turns_left` has the open groups in their source's order.

    At most `room` groups stay open after the batch. Beyond that, the newest of those under way are surplus.
    """
    batch = set(sorted((id for id in turns_left if id in ready), key=turns_left.__getitem__)[:size])
    if len(batch) < min(size, len(turns_left)):
        return None
    rest = sorted((id for id in turns_left if id not in batch), key=lambda id: id not in ready)
    least_urgent = max((turns_left[id] for id in batch), default=0)
    for place, turns in enumerate(sorted(turns_left[id] for id in rest[:room])):
        # Waiting helps only if the batch holds a group that could give up its place.
        if waits and turns <= place // size and turns < least_urgent:
            return None
    return Choice(batch, rest[room:])
