"""The stream: batches of whole groups, within a bound on staleness, from a source that runs the groups.

A group is open from when it is taken from the user's items until it is yielded or dropped. The source runs it until it
has ended. The stream then judges it, and if it passes, it is ready for a batch.

Group i always has the id STREAM-i, and beginning a known id again adds nothing. So a position and the items still open
are all the state there is: a restore begins the same groups again, and inherits what Redis still has of them.
"""

import asyncio
import inspect
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from rollq.client import Client
from rollq.training.mix import Choice, Clock, choose
from rollq.training.record import RunRecord
from rollq.training.source import EndedGroup, GroupSource
from rollq.training.state import MOST_TASK_BYTES, State, open_items, parse_state
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.control import WeightVersion, adapter_of, staleness
from rollq_schemas.episodes import BASE, MadeBy
from rollq_schemas.errors import RollqError, WaitTimeout
from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

Group = TypeVar("Group")
OnStale = Literal["wait", "drop"]

# The stream waits for a group that runs again, so only weights from another process can make it stale so often.
_MOST_RUNS = 5
_UNSAVED = (
    f"the state lacks %s %d, which is over {MOST_TASK_BYTES >> 20} MiB or holds more than data, so a restore needs the "
    "source to give it again; for a curriculum, keep tasks to plain values and name large files by their paths"
)


@dataclass(eq=False)
class _Open:
    item: Any
    data: Any
    """The item as a state holds it, or None."""
    environment: str | None
    began: int
    """The stream's clock when it began."""
    runs: int = 1


@dataclass
class Options:
    """What both kinds of stream take. `RolloutStream` describes each."""

    batch_size: int
    max_staleness: int
    oversample: int
    keep: Callable[[Any], bool] | None
    on_drop: Callable[[Any, str], object] | None
    timeout: float | None
    archive: str | os.PathLike[str] | None
    on_stale: OnStale
    environment: Callable[[Any], str] | None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1)
        check_count("max_staleness", self.max_staleness, 0)
        check_count("oversample", self.oversample, 0)
        if self.on_stale not in ("wait", "drop"):
            raise ValueError(f"on_stale must be 'wait' or 'drop', not {self.on_stale!r}")
        for name, function in ("keep", self.keep), ("on_drop", self.on_drop), ("environment", self.environment):
            if inspect.iscoroutinefunction(function) or not (function is None or callable(function)):
                raise TypeError(f"{name} is called and never awaited; give a plain function")


class GroupStream(Generic[Group]):
    """`RolloutStream` and `EpisodeStream` construct it."""

    def __init__(self, client: Client, items: Iterable[Any], source: GroupSource, options: Options) -> None:
        self._client, self._queue, self._items, self._source = client, client._queue, iter(items), source
        self._batch_size, self._max_staleness = options.batch_size, options.max_staleness
        self._options, self._waits = options, options.on_stale == "wait"
        self._record = RunRecord(options.archive)
        self.dropped = self._record.dropped
        """Groups by reason: `filtered`, `stale`, `surplus`, `failed`, `expired` or `cancelled`."""
        if options.archive is not None:
            client._closers.add(self._record.flush)
        self._position = self._acked_below = 0
        self._open: dict[str, _Open] = {}
        self._ready: dict[str, EndedGroup] = {}
        self._has_warned = False
        self._failed: set[int] = set()
        self._unreleased: set[str] = set()
        self._clock = Clock()
        # These are by adapter, with `BASE` for the base weights, and as of the last look at the queue.
        self._weights: dict[str, WeightVersion] = {}
        self._saved_versions: dict[str, int] | None = None
        self._published_before = dict(self._queue.control.published)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        with self._record.waiting():
            batch = await self._next_batch()
        self._record.note_batch([sample for group in batch for sample in group.samples])
        return [group.value for group in batch]

    async def close(self) -> None:
        """Stop the groups under way. A stream restored from a saved state takes them up again."""
        self._client._closers.discard(self.close)
        await self._source.cancel(list(self._open))
        await self._record.flush()

    def metrics(self) -> dict[str, float]:
        """Figures of the last step, and the drops and waits so far, as a flat dict for W&B or TensorBoard."""
        return self._record.metrics()

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        """Note the last batch's rewards for the archive and the metrics: one for each rollout or episode, in order."""
        self._record.set_rewards(rewards)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that covers every batch yielded so far. Save it with the trainer's checkpoint."""
        self._source.persist()
        # What this trainer has published since the last batch is in the checkpoint that the state is saved with.
        versions = dict(self._clock.versions or self._saved_versions or {})
        for slot, own in dict(self._queue.control.published).items():
            if own is not self._published_before.get(slot):
                versions[adapter_of(slot)] = own.version
        indices = {index_of(id): group for id, group in self._open.items()}
        tasks = {str(index): group.data for index, group in indices.items() if group.data is not None}
        if len(tasks) < len(indices) and not self._has_warned:
            self._has_warned = True
            log.warning(_UNSAVED, self._source.noun, min(at for at in indices if str(at) not in tasks))
        record = self._record
        drops = {name: dict(dropped) for name, dropped in record.dropped_in.items()}
        state = State(record.name, self._position, [*indices], versions, dict(self.dropped), record.step, tasks, drops)
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any], *, skip: bool = True) -> None:
        """Go on from a saved state, with the open tasks that it holds.

        The stream skips as many items of its iterable as it had taken. Pass `skip=False` for one that goes on by itself
        from where it was, as a curriculum with a saved state of its own does.
        """
        saved = parse_state(state)
        if self._position:
            raise RollqError("this stream has begun; load the state into a new one")
        items = open_items(saved, self._source, self._items if skip else None)
        self._source.persist()
        self._record.name = saved.stream
        self.dropped.update(saved.dropped)
        self._record.dropped_in = {name: Counter(dropped) for name, dropped in saved.environments.items()}
        self._saved_versions, self._position = saved.versions, saved.position
        self._acked_below = min(saved.open, default=saved.position)
        yielded = saved.position - len(saved.open) - self.dropped.total()
        self._record.step = math.ceil(yielded / self._batch_size) if saved.step is None else saved.step
        for place, index in enumerate(sorted(items)):
            # Nobody knows how old their tokens are, but they are sure to be in time if they go in their order.
            self._admit(index, items[index], min(0, place // self._batch_size - self._max_staleness))

    async def ack(self, state: Mapping[str, Any]) -> int:
        """Purge the results that `state` covers, once it is safely stored. Returns how many.

        Those that a consumer group has yet to acknowledge stay for it.
        """
        saved = parse_state(state)
        if saved.stream != self._record.name:
            raise ValueError("this state is another stream's; give one from this stream's state_dict()")
        covered = set(range(self._acked_below, saved.position)) - set(saved.open)
        await self._queue.ready()
        await self._release()
        purged = await self._source.forget(list(map(self._id, covered)), unless_held=True)
        self._acked_below = min(saved.open, default=saved.position)
        return purged

    async def _next_batch(self) -> list[EndedGroup]:
        await self._record.flush()
        if self._source.is_local:
            self._client._closers.add(self.close)
        before = self.dropped.copy()
        try:
            async with asyncio.timeout(self._options.timeout) as limit, self._source.listening:
                await self._queue.ready()
                choice = await self._fill()
        except TimeoutError:
            if not limit.expired():
                raise
            ready = f"{len(self._ready)} of {self._batch_size} groups were ready"
            if len(self._ready) >= self._batch_size:
                ready = "the batch still waited for a group that the next update would make stale"
            raise WaitTimeout(
                f"{ready} after {self._options.timeout:g} s, "
                f"with {dict(self.dropped - before) or 'none'} dropped{await self._source.explanation()}",
                list(self._under_way()),
            ) from None
        if not self._ready:
            await (self.close() if self._source.is_local else self._record.flush())
            raise StopAsyncIteration
        return await self._take_batch(choice)

    async def _fill(self) -> Choice:
        """Return once a batch is ready, or no group is under way."""
        dropped_before, warn_at = self.dropped.total(), 10 * self._batch_size
        while True:
            for id, group in list(self._source.ended.items()):
                await self._judge(id, group)
                self._source.ended.pop(id, None)
            await self._discard_stale()
            await self._release()
            if self.dropped.total() - dropped_before >= warn_at:
                log.warning("%d groups were dropped for one batch; so far: %s", warn_at, dict(self.dropped))
                warn_at *= 2
            # A group that starts now can serve this batch and so many more.
            pace = self._clock.pace if self._waits else 1
            window = (self._max_staleness // pace + 1) * self._batch_size + self._options.oversample
            for item in itertools.islice(self._items, max(0, window - len(self._open))):
                # An invalid item raises once and is skipped. It keeps its index, so a restore finds the later ones.
                self._position += 1
                self._admit(self._position - 1, item, self._clock.now)
            # The fleet must have its next groups before the trainer goes off to step.
            await self._source.run(self._under_way(), None if self._saved_versions is None else self._is_reusable)
            if len(self._ready) >= min(self._batch_size, len(self._open)):
                turns_left = {id: (self._max_staleness - self._age(id)) // pace for id in self._open}
                # After a restore with smaller settings, more groups are open than the window has room for.
                size = self._batch_size
                room = max(self._max_staleness * size, len(self._open) - size - self._options.oversample)
                if choice := choose(turns_left, self._ready, size, room, waits=self._waits):
                    return choice
            await self._source.wait()

    def _admit(self, index: int, item: Any, began: int) -> None:
        item, data = self._source.admit(self._id(index), item)
        name = None
        if self._options.environment is not None:
            check_name("what environment returns", name := self._options.environment(item))
            self._record.dropped_in.setdefault(name := str(name), Counter())
        self._open[self._id(index)] = _Open(item, data, name, began)

    async def _judge(self, id: str, group: EndedGroup) -> None:
        """A group that is interrupted here, by a timeout or an error in `keep`, is judged again at the next call."""
        if id not in self._open:
            return
        if group.drop == "stale" and (self._waits or group.is_inherited):
            await self._run_again(id, is_overdue=not group.is_inherited)
        elif group.drop == "failed":
            self._fail(id, group)
        elif group.drop is not None:
            self._drop(id, group.drop, group)
        else:
            self._clock.followed.update(name for name, _, _ in _made_by(group))
            if self._options.keep is None or await asyncio.to_thread(self._options.keep, group.value):
                self._ready[id] = group
            else:
                self._drop(id, "filtered", group)

    async def _run_again(self, id: str, *, is_overdue: bool) -> None:
        group = self._open[id]
        if group.runs == _MOST_RUNS:
            why = f"it turned stale {_MOST_RUNS} times; publish less often, or raise max_staleness"
            self._fail(id, EndedGroup(error=Failure("stale", why)))
            return
        await self._source.forget([id], unless_held=False)
        if is_overdue:
            # It goes before all others, so the trainer makes no new weights while it runs.
            group.began = self._clock.now - self._max_staleness - 1
            group.runs, self._record.reruns = group.runs + 1, self._record.reruns + 1

    async def _discard_stale(self) -> None:
        self._published_before = dict(self._queue.control.published)
        control = await self._queue.control.read_checked()
        self._weights = control.adapters | ({BASE: control.weights} if control.weights else {})
        self._clock.advance({BASE: 0} | {name: weights.version for name, weights in self._weights.items()})
        for id, group in list(self._ready.items()):
            if self._staleness(_made_by(group)) > self._max_staleness:
                await self._judge(id, group._replace(drop="stale"))
                self._ready.pop(id, None)

    async def _take_batch(self, choice: Choice) -> list[EndedGroup]:
        for id in choice.surplus:
            self._drop(id, "surplus", self._ready.get(id, EndedGroup()))
        jobs = [job for id in choice.batch for job in self._ready[id].jobs]
        await self._release(choice.batch)
        # Nothing is awaited after this, so a call that is interrupted loses no batch.
        await self._queue.results.hold_batch(jobs)
        self._clock.note_batch()
        return [self._take(id) for id in sorted(choice.batch, key=index_of)]

    def _take(self, id: str) -> EndedGroup:
        ended, environment = self._ready.pop(id), self._open.pop(id).environment
        samples = [
            sample._replace(staleness=int(self._staleness(sample.made_by)), environment=environment)
            for sample in ended.samples
        ]
        return ended._replace(samples=samples)

    async def _release(self, yielded: Iterable[str] = ()) -> None:
        await self._source.release(ids := [*self._unreleased, *yielded])
        self._unreleased.difference_update(ids)

    def _fail(self, id: str, ended: EndedGroup) -> None:
        cause = f"{ended.error.code}: {ended.error.message}" if ended.error else "no reason given"
        log.warning("%s %s failed and is dropped: %s", self._source.noun, id, cause)
        self._drop(id, "failed", ended)
        # Failures end sooner than other groups, so what counts is their order in the source.
        self._failed.add(first := (last := index_of(id)))
        while first - 1 in self._failed:
            first -= 1
        while last + 1 in self._failed:
            last += 1
        if last - first + 1 >= self._batch_size:
            self._failed.difference_update(range(first, last + 1))
            raise RollqError(f"{self._batch_size} {self._source.noun}s in a row failed, the last with {cause}")

    def _drop(self, id: str, reason: str, ended: EndedGroup) -> None:
        group = self._open.pop(id)
        self._ready.pop(id, None)
        self._unreleased.add(id)
        self._record.note_drop(id, group.item, group.environment, reason, ended)
        if self._options.on_drop is not None:
            self._options.on_drop(group.item, reason)

    def _is_reusable(self, made_by: set[MadeBy]) -> bool:
        """Weights newer than the saved state come from steps that the restore undid."""
        saved = self._saved_versions or {}
        is_undone = any(version > saved.get(name, 0) for name, version, _ in made_by)
        return not is_undone and self._staleness(made_by) <= self._max_staleness

    def _age(self, id: str) -> int:
        """A group that is under way may have begun at once, so its age is that of its place in the stream."""
        known = int(self._staleness(_made_by(self._ready[id]))) if id in self._ready else 0
        return max(known, self._clock.now - self._open[id].began) if self._waits else known

    def _staleness(self, made_by: set[MadeBy]) -> float:
        return max((staleness([(version, id)], self._weights.get(name)) for name, version, id in made_by), default=0)

    def _under_way(self) -> dict[str, Any]:
        return {id: group.item for id, group in self._open.items() if id not in self._ready}

    def _id(self, index: int) -> str:
        return f"{self._record.name}-{index}"


def index_of(id: str) -> int:
    return int(id.rpartition("-")[2])


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _made_by(group: EndedGroup) -> set[MadeBy]:
    return {weights for sample in group.samples for weights in sample.made_by}
