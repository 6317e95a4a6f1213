"""The stream: batches of whole groups, within a bound on staleness, from a source that runs the groups.

A group is open from when it is taken from the user's items until it is yielded or dropped. The source runs it until it
has ended. The stream then judges it, and if it passes, it is ready for a batch.

Group i always has the id STREAM-i, and beginning a known id again adds nothing. So a position and the indices still
open are all the state there is: a restore begins the same groups again, and inherits what Redis still has of them.
"""

import asyncio
import inspect
import itertools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from rollq.client import Client
from rollq.training.archive import Archive, Rewardable, batch_metrics, with_rewards
from rollq_schemas.control import WeightVersion, adapter_of, staleness
from rollq_schemas.episodes import BASE, MadeBy
from rollq_schemas.errors import RollqError, WaitTimeout
from rollq_schemas.jobs import new_id
from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

Group = TypeVar("Group")
Reusable = Callable[[set[MadeBy]], bool]

_DROP_REASONS = ("filtered", "stale", "surplus", "failed", "expired", "cancelled")


class EndedGroup(NamedTuple):
    value: Any = None
    """What the stream yields."""
    samples: Sequence[Rewardable] = ()
    drop: str | None = None
    """The reason, if the group is of no use."""
    error: Failure | None = None
    is_inherited: bool = False
    """It was begun before the restore. If it is stale, it runs again instead of being dropped."""


class GroupSource(Protocol):
    """Runs the groups of one stream."""

    noun: str
    """What messages call one of the user's items."""
    is_local: bool
    """Whether its work runs in this process, and so must end before the client is closed."""
    listening: AbstractAsyncContextManager[Any]
    """The stream is inside this block while it waits for a batch."""
    ended: dict[str, EndedGroup]
    """The source puts each group here as it ends, and the stream takes it out once it is judged."""

    def admit(self, id: str, item: Any) -> Any:
        """Check one of the user's items, and return it in the form that `run` and `on_drop` get."""

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        """Begin those that are not under way. After a restore, `reusable` says which earlier tokens still count."""

    async def wait(self) -> None:
        """Return once a group has ended, or after about a second."""

    async def release(self, ids: list[str]) -> None:
        """These groups are yielded or dropped. Stop what still runs, and let Redis drop their results."""

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        """Purge these groups' jobs, and return how many. `unless_held` spares those that a consumer group holds."""

    async def cancel(self, open_ids: list[str]) -> None:
        """Stop all work, because the stream is closed."""

    def persist(self) -> None:
        """A saved state names the groups from now on. Until then, they are of no use without this process."""


class _State(msgspec.Struct, forbid_unknown_fields=True):
    stream: str
    position: int
    open: list[int]
    versions: dict[str, int]
    dropped: dict[str, int]


class GroupStream(Generic[Group]):
    """`RolloutStream` and `EpisodeStream` construct it, and describe its options."""

    def __init__(
        self,
        client: Client,
        items: Iterable[Any],
        source: GroupSource,
        *,
        batch_size: int,
        max_staleness: int,
        oversample: int,
        keep: Callable[[Group], bool] | None,
        on_drop: Callable[[Any, str], object] | None,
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
        self._client, self._queue, self._items, self._source = client, client._queue, iter(items), source
        self._batch_size, self._max_staleness, self._oversample = batch_size, max_staleness, oversample
        self._keep, self._on_drop, self._timeout = keep, on_drop, timeout
        self._name, self._archive = new_id()[:16], None if archive is None else Archive(archive)
        if self._archive is not None:
            client._closers.add(self._archive.flush)
        self._position = self._acked_below = self._failures_in_a_row = self._step = 0
        self._open: dict[str, Any] = {}
        self._ready: dict[str, EndedGroup] = {}
        self._unreleased: set[str] = set()
        # These are by adapter, with `BASE` for the base weights, and as of the last look at the queue.
        self._weights: dict[str, WeightVersion] = {}
        self._versions: dict[str, int] = {}
        self._saved_versions: dict[str, int] | None = None
        self._published_before = dict(self._queue.control.published)
        self._samples: list[Rewardable] = []
        self._first_asked_at = self._waited = self._waited_by_last_batch = self._last_wait = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        began = time.monotonic()
        self._first_asked_at = self._first_asked_at or began
        try:
            batch = await self._next_batch()
        finally:
            self._waited += time.monotonic() - began
        # A wait that ended in a timeout counts toward the batch that comes after it.
        self._last_wait, self._waited_by_last_batch = self._waited - self._waited_by_last_batch, self._waited
        return batch

    async def close(self) -> None:
        """Stop the groups under way. A stream restored from a saved state takes them up again."""
        self._client._closers.discard(self.close)
        await self._source.cancel(list(self._open))
        if self._archive is not None:
            await self._archive.flush()

    def metrics(self) -> dict[str, float]:
        """Figures of the last batch, and the drops and waits so far, as a flat dict for W&B or TensorBoard."""
        figures = {"step": self._step, **batch_metrics(self._samples), "wait/seconds": self._last_wait}
        figures["wait/share"] = self._waited / (time.monotonic() - self._first_asked_at) if self._waited else 0.0
        figures |= {f"dropped/{reason}": self.dropped[reason] for reason in _DROP_REASONS}
        if self._archive is not None:
            figures["archive_errors"] = self._archive.errors
        return {f"rollq/{name}": value for name, value in figures.items()}

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        """Note the last batch's rewards for the archive and the metrics: one for each rollout or episode, in order."""
        if not self._samples:
            raise RollqError("rewards are for the last batch, and this stream has yielded none yet")
        self._samples = with_rewards(self._samples, rewards)
        if self._archive is not None:
            self._archive.write(self._samples)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that covers every batch yielded so far. Save it with the trainer's checkpoint."""
        self._source.persist()
        # What this trainer has published since the last batch is in the checkpoint that the state is saved with.
        versions = dict(self._versions)
        for slot, own in dict(self._queue.control.published).items():
            if own is not self._published_before.get(slot):
                versions[adapter_of(slot)] = own.version
        state = _State(self._name, self._position, list(map(index_of, self._open)), versions, dict(self.dropped))
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. The iterable must give the same items again, from its first."""
        saved, noun = _parse(state), self._source.noun
        if self._position:
            raise RollqError("this stream has begun; load the state into a new one")
        self._source.persist()
        self._name, self.dropped = saved.stream, Counter(saved.dropped)
        self._versions = self._saved_versions = saved.versions
        self._acked_below = min(saved.open, default=saved.position)
        self._step = math.ceil((saved.position - len(saved.open) - self.dropped.total()) / self._batch_size)
        still_open = set(saved.open)
        for item in itertools.islice(self._items, saved.position):
            if self._position in still_open:
                self._admit(item)
            else:
                self._position += 1
        if self._position < saved.position:
            raise RollqError(
                f"the state is at {noun} {saved.position:,}, but the source has only {self._position:,}; "
                f"give the stream the same {noun}s again, from the first"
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
        await self._release()
        purged = await self._source.forget(list(map(self._id, covered)), unless_held=True)
        self._acked_below = min(saved.open, default=saved.position)
        return purged

    async def _next_batch(self) -> list[Group]:
        if self._archive is not None:
            await self._archive.flush()
        if self._source.is_local:
            self._client._closers.add(self.close)
        before = self.dropped.copy()
        try:
            async with asyncio.timeout(self._timeout) as limit, self._source.listening:
                await self._queue.ready()
                await self._fill()
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(
                f"{len(self._ready)} of {self._batch_size} groups were ready after {self._timeout:g} s, "
                f"with {dict(self.dropped - before) or 'none'} dropped{await self._queue.explanation()}",
                list(self._under_way()),
            ) from None
        if not self._ready:
            if self._source.is_local:
                await self.close()
            raise StopAsyncIteration
        return await self._take_batch()

    async def _fill(self) -> None:
        """Return once a batch is ready, or no group is under way."""
        dropped_before, warn_at = self.dropped.total(), 10 * self._batch_size
        # At one version a batch, a group that starts now can serve this batch and the next max_staleness.
        window = (self._max_staleness + 1) * self._batch_size + self._oversample
        while True:
            for id, group in list(self._source.ended.items()):
                await self._judge(id, group)
                self._source.ended.pop(id, None)
            await self._discard_stale()
            await self._release()
            if self.dropped.total() - dropped_before >= warn_at:
                log.warning("%d groups were dropped for one batch; so far: %s", warn_at, dict(self.dropped))
                warn_at *= 2
            for item in itertools.islice(self._items, max(0, window - len(self._open))):
                self._admit(item)
            # The fleet must have its next groups before the trainer goes off to step.
            await self._source.run(self._under_way(), None if self._saved_versions is None else self._is_reusable)
            if len(self._ready) >= min(self._batch_size, len(self._open)):
                return
            await self._source.wait()

    def _admit(self, item: Any) -> None:
        # An invalid item raises once and is skipped. It keeps its index, so that a restore finds the later ones.
        id, self._position = self._id(self._position), self._position + 1
        self._open[id] = self._source.admit(id, item)

    async def _judge(self, id: str, group: EndedGroup) -> None:
        """A group that is interrupted here, by a timeout or an error in `keep`, is judged again at the next call."""
        if id not in self._open:
            return
        if group.drop == "stale" and group.is_inherited:
            await self._source.forget([id], unless_held=False)
        elif group.drop == "failed":
            self._fail(id, group.error)
        elif group.drop is not None:
            self._drop(id, group.drop)
        else:
            self._failures_in_a_row = 0
            if self._keep is None or await asyncio.to_thread(self._keep, group.value):
                self._ready[id] = group
            else:
                self._drop(id, "filtered")

    async def _discard_stale(self) -> None:
        self._published_before = dict(self._queue.control.published)
        control = await self._queue.control.read_checked()
        self._weights = control.adapters | ({BASE: control.weights} if control.weights else {})
        self._versions = {BASE: 0} | {name: weights.version for name, weights in self._weights.items()}
        for id in [id for id, group in self._ready.items() if self._age(group) > self._max_staleness]:
            await self._judge(id, self._ready[id]._replace(drop="stale"))
            self._ready.pop(id, None)

    async def _take_batch(self) -> list[Group]:
        # The oldest go first, because they are the next to turn stale.
        chosen = set(sorted(self._ready, key=lambda id: -self._age(self._ready[id]))[: self._batch_size])
        rest = sorted((id for id in self._open if id not in chosen), key=lambda id: id not in self._ready)
        for id in rest[self._max_staleness * self._batch_size :]:
            self._drop(id, "surplus")
        # Nothing is awaited after this, so a call that is interrupted loses no batch.
        await self._release(chosen)
        batch = [self._ready.pop(id) for id in self._open if id in chosen]
        self._open = {id: item for id, item in self._open.items() if id not in chosen}
        self._step += 1
        self._samples = [
            sample._replace(staleness=int(self._staleness(sample.made_by))) for one in batch for sample in one.samples
        ]
        if self._archive is not None:
            self._samples = self._archive.add(self._name, self._step, self._samples)
        return [group.value for group in batch]

    async def _release(self, yielded: Iterable[str] = ()) -> None:
        await self._source.release(ids := [*self._unreleased, *yielded])
        self._unreleased.difference_update(ids)

    def _fail(self, id: str, error: Failure | None) -> None:
        cause = f"{error.code}: {error.message}" if error else "no reason given"
        log.warning("%s %s failed and is dropped: %s", self._source.noun, id, cause)
        self._drop(id, "failed")
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self._batch_size:
            self._failures_in_a_row = 0
            raise RollqError(f"{self._batch_size} {self._source.noun}s in a row failed, the last with {cause}")

    def _drop(self, id: str, reason: str) -> None:
        item = self._open.pop(id)
        self._ready.pop(id, None)
        self._unreleased.add(id)
        self.dropped[reason] += 1
        if self._on_drop is not None:
            self._on_drop(item, reason)

    def _is_reusable(self, made_by: set[MadeBy]) -> bool:
        """Weights newer than the saved state come from steps that the restore undid."""
        saved = self._saved_versions or {}
        is_undone = any(version > saved.get(name, 0) for name, version, _ in made_by)
        return not is_undone and self._staleness(made_by) <= self._max_staleness

    def _age(self, group: EndedGroup) -> float:
        return self._staleness({weights for sample in group.samples for weights in sample.made_by})

    def _staleness(self, made_by: set[MadeBy]) -> float:
        return max((staleness([(version, id)], self._weights.get(name)) for name, version, id in made_by), default=0)

    def _under_way(self) -> dict[str, Any]:
        return {id: item for id, item in self._open.items() if id not in self._ready}

    def _id(self, index: int) -> str:
        return f"{self._name}-{index}"


def index_of(id: str) -> int:
    return int(id.rpartition("-")[2])


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _parse(state: Mapping[str, Any]) -> _State:
    try:
        return msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not what a stream's state_dict() returned: {error}") from None
