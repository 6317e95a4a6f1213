"""What all streams share: which groups are under way, which are too stale, and the state that a restore needs.

Group i of the source always has the id STREAM-i, and beginning a known id again adds nothing. So a position and the
indices still open are all the state there is: a restore begins the same groups again.
"""

import asyncio
import inspect
import itertools
import logging
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

import msgspec

from rollq.client import Client
from rollq.training.record import RunRecord
from rollq.training.samples import Sample
from rollq_schemas.control import WEIGHTS_SLOT, Publication, adapter_slot
from rollq_schemas.episodes import BASE, MadeBy
from rollq_schemas.errors import RollqError, WaitTimeout
from rollq_schemas.jobs import new_id
from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

Item = TypeVar("Item")
Group = TypeVar("Group")


class _State(msgspec.Struct, forbid_unknown_fields=True):
    stream: str
    position: int
    open: list[int]
    versions: dict[str, int]
    dropped: dict[str, int]


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


class GroupStream(ABC, Generic[Item, Group]):
    _ITEM: str
    """What messages call an item of the source."""

    def __init__(
        self,
        client: Client,
        source: Iterable[Item],
        batch_size: int,
        max_staleness: int,
        oversample: int,
        keep: Callable[[Group], bool] | None,
        on_drop: Callable[[Item, str], object] | None,
        timeout: float | None,
        archive: str | os.PathLike[str] | None,
    ) -> None:
        check_count("batch_size", batch_size, 1)
        check_count("max_staleness", max_staleness, 0)
        check_count("oversample", oversample, 0)
        if inspect.iscoroutinefunction(keep) or inspect.iscoroutinefunction(on_drop):
            raise TypeError("keep and on_drop are never awaited; give plain functions")
        self.dropped: Counter[str] = Counter()
        """Groups by reason: `filtered`, `stale`, `surplus`, `failed`, `expired` or `cancelled`."""
        self._client, self._queue, self._source = client, client._queue, iter(source)
        self._batch_size, self._max_staleness, self._oversample = batch_size, max_staleness, oversample
        self._keep, self._on_drop, self._timeout = keep, on_drop, timeout
        self._name, self._record = new_id()[:16], RunRecord(archive)
        if archive is not None:
            client._closers.add(self._record.flush)
        self._position = self._acked_below = self._failures_in_a_row = 0
        self._dropped_before = self._warn_at = 0
        self._versions: dict[str, int] = {}
        self._saved_versions: dict[str, int] | None = None
        self._published: dict[str, Publication] = {}
        self._own_before = dict(self._queue.control.published)
        # A group is open until it is yielded or dropped. Some open ones have yet to be begun, and some are ready.
        self._open: dict[str, Item] = {}
        self._unsent: set[str] = set()
        self._ready: dict[str, Group] = {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        with self._record.waiting():
            await self._record.flush()
            return await self._next_batch()

    def metrics(self) -> dict[str, float]:
        """Figures of the last batch, and the drops and waits so far, as a flat dict for W&B or TensorBoard."""
        return self._record.metrics(self.dropped)

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        """Note the last batch's rewards for the archive and the metrics: one for each rollout or episode, in order."""
        self._record.set_rewards(rewards)

    async def _next_batch(self) -> list[Group]:
        before = self.dropped.copy()
        self._dropped_before, self._warn_at = before.total(), 10 * self._batch_size
        try:
            async with asyncio.timeout(self._timeout) as limit:
                await self._queue.ready()
                await self._fill_batch()
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(
                f"{len(self._ready)} of {self._batch_size} groups were ready after {self._timeout:g} s, "
                f"with {dict(self.dropped - before) or 'none'} dropped{await self._queue.explanation()}",
                [id for id in self._open if id not in self._ready],
            ) from None
        if not self._ready:
            raise StopAsyncIteration
        # The oldest go first, because they are the next to turn stale.
        by_age = sorted(self._ready, key=lambda id: -self._lag(self._made_by(self._ready[id])))
        chosen = set(by_age[: self._batch_size])
        rest = sorted((id for id in self._open if id not in chosen), key=lambda id: id not in self._ready)
        surplus = rest[self._max_staleness * self._batch_size :]
        await self._give_up(surplus)
        for id in surplus:
            self._drop(id, "surplus")
        batch = {id: self._ready[id] for id in self._open if id in chosen}
        samples = await self._samples(batch)
        await self._hand_over(list(chosen))
        for id in batch:
            self._close(id)
        self._record.add(self._name, samples)
        return list(batch.values())

    def state_dict(self) -> dict[str, Any]:
        """Plain data that covers every batch yielded so far. Save it with the trainer's checkpoint."""
        self._outlive_the_process()
        indices = [index_of(id) for id in self._open]
        # What this trainer has published since the last batch is in the checkpoint that the state is saved with.
        versions = dict(self._versions)
        for slot, own in dict(self._queue.control.published).items():
            if own is not self._own_before.get(slot):
                versions[BASE if slot == WEIGHTS_SLOT else slot.removeprefix(adapter_slot(""))] = own.version
        state = _State(self._name, self._position, indices, versions, dict(self.dropped))
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. The source must give the same items again, from its first."""
        saved = _parse(state)
        if self._position:
            raise RollqError("this stream has begun; load the state into a new one")
        self._name, self.dropped = saved.stream, Counter(saved.dropped)
        self._versions = self._saved_versions = saved.versions
        self._outlive_the_process()
        self._acked_below = min(saved.open, default=saved.position)
        yielded = saved.position - len(saved.open) - self.dropped.total()
        self._record.step = math.ceil(yielded / self._batch_size)
        still_open = set(saved.open)
        for item in itertools.islice(self._source, saved.position):
            if self._position in still_open:
                self._admit(item)
            self._position += 1
        if self._position < saved.position:
            raise RollqError(
                f"the state is at {self._ITEM} {saved.position:,}, but the source has only {self._position:,}; "
                f"give the stream the same {self._ITEM}s again, from the first"
            )

    async def ack(self, state: Mapping[str, Any]) -> int:
        """Purge the results that `state` covers, once it is safely stored. Returns how many.

        Those that a consumer group has yet to acknowledge stay for it.
        """
        saved = _parse(state)
        if saved.stream != self._name:
            raise ValueError("this state is another stream's; give one from this stream's state_dict()")
        covered = set(range(self._acked_below, saved.position)) - set(saved.open)
        await self._queue.ready()
        purged = await self._purge(list(map(self._id, covered)))
        self._acked_below = min(saved.open, default=saved.position)
        return purged

    @abstractmethod
    async def _fill_batch(self) -> None:
        """Return once a batch is ready, or no group is under way."""

    @abstractmethod
    async def _samples(self, batch: dict[str, Group]) -> list[Sample]: ...

    @abstractmethod
    def _made_by(self, group: Group) -> set[MadeBy]: ...

    @abstractmethod
    def _is_inherited(self, id: str) -> bool:
        """Whether the group was begun before the restore."""

    @abstractmethod
    def _outlive_the_process(self) -> None:
        """Until a state is saved, nobody could ever restore this stream, so its work is of no use without it."""

    @abstractmethod
    async def _run_again(self, ids: list[str]) -> None:
        """Begin these groups from nothing."""

    @abstractmethod
    async def _give_up(self, ids: list[str]) -> None: ...

    @abstractmethod
    async def _hand_over(self, ids: list[str]) -> None:
        """These groups are about to be yielded, so Redis may drop their results."""

    @abstractmethod
    async def _purge(self, ids: list[str]) -> int: ...

    async def _read_versions(self) -> None:
        self._own_before = dict(self._queue.control.published)
        control = await self._queue.control.read_checked()
        self._published = control.adapters | ({BASE: control.weights} if control.weights else {})
        self._versions = {BASE: 0} | {name: weights.version for name, weights in self._published.items()}
        stale = [id for id, group in self._ready.items() if self._lag(self._made_by(group)) > self._max_staleness]
        await self._run_again([id for id in stale if self._is_inherited(id)])
        for id in stale:
            if id in self._ready:
                self._drop(id, "stale")

    def _top_up(self) -> None:
        # At one version a batch, a group that starts now can serve this batch and the next max_staleness.
        window = (self._max_staleness + 1) * self._batch_size + self._oversample
        for item in itertools.islice(self._source, max(0, window - len(self._open))):
            self._admit(item)
            self._position += 1

    def _admit(self, item: Item) -> None:
        id = self._id(self._position)
        self._open[id] = item
        self._unsent.add(id)

    async def _accept(self, id: str, group: Group) -> None:
        self._failures_in_a_row = 0
        if self._keep is None or await asyncio.to_thread(self._keep, group):
            self._ready[id] = group
        else:
            self._drop(id, "filtered")

    def _survives_restore(self, made_by: set[MadeBy]) -> bool:
        """Weights newer than the saved state come from steps that the restore undid."""
        saved = self._saved_versions or {}
        return all(version <= saved.get(name, 0) for name, version, _ in made_by)

    def _lag(self, made_by: set[MadeBy]) -> float:
        """Weights that a rollback has undone are stale, whatever their number."""
        if any(name in self._published and self._published[name].undoes(version, id) for name, version, id in made_by):
            return math.inf
        return self._age(made_by)

    def _age(self, made_by: set[MadeBy]) -> int:
        return max((self._versions.get(name, 0) - version for name, version, _ in made_by), default=0)

    def _fail(self, id: str, error: Failure | None) -> None:
        cause = f"{error.code}: {error.message}" if error else "no reason given"
        log.warning("%s %s failed and is dropped: %s", self._ITEM, id, cause)
        self._drop(id, "failed")
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self._batch_size:
            self._failures_in_a_row = 0
            raise RollqError(f"{self._batch_size} {self._ITEM}s in a row failed, the last with {cause}")

    def _warn_of_many_drops(self) -> None:
        if self.dropped.total() - self._dropped_before >= self._warn_at:
            log.warning("%d groups were dropped for one batch; so far: %s", self._warn_at, dict(self.dropped))
            self._warn_at *= 2

    def _drop(self, id: str, reason: str) -> None:
        item = self._close(id)
        self.dropped[reason] += 1
        if self._on_drop is not None:
            self._on_drop(item, reason)

    def _close(self, id: str) -> Item:
        self._ready.pop(id, None)
        self._unsent.discard(id)
        return self._open.pop(id)

    def _id(self, index: int) -> str:
        return f"{self._name}-{index}"


def index_of(id: str) -> int:
    return int(id.rpartition("-")[2])


def _parse(state: Mapping[str, Any]) -> _State:
    try:
        return msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not what a stream's state_dict() returned: {error}") from None
