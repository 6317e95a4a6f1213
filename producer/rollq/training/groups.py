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
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from rollq.client import Client
from rollq.training.archive import Archive
from rollq.training.metrics import Measured, measure, step_metrics
from rollq.training.mix import Choice, Clock, choose
from rollq.training.samples import Rewardable, whole_group, with_rewards
from rollq.training.source import EndedGroup, GroupSource
from rollq.training.state import MOST_TASK_BYTES, State, open_items, parse_state
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.control import WeightVersion, adapter_of, staleness
from rollq_schemas.episodes import BASE, MadeBy
from rollq_schemas.errors import RollqError, WaitTimeout
from rollq_schemas.jobs import new_id
from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

Group = TypeVar("Group")
OnStale = Literal["wait", "drop"]

_DROP_REASONS = ("filtered", "stale", "surplus", "failed", "expired", "cancelled")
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
        environment: Callable[[Any], str] | None,
        on_stale: OnStale,
    ) -> None:
        check_count("batch_size", batch_size, 1)
        check_count("max_staleness", max_staleness, 0)
        check_count("oversample", oversample, 0)
        if on_stale not in ("wait", "drop"):
            raise ValueError(f"on_stale must be 'wait' or 'drop', not {on_stale!r}")
        for name, function in ("keep", keep), ("on_drop", on_drop), ("environment", environment):
            if inspect.iscoroutinefunction(function) or not (function is None or callable(function)):
                raise TypeError(f"{name} is called and never awaited; give a plain function")
        self.dropped: Counter[str] = Counter()
        """Groups by reason: `filtered`, `stale`, `surplus`, `failed`, `expired` or `cancelled`."""
        self._client, self._queue, self._items, self._source = client, client._queue, iter(items), source
        self._batch_size, self._max_staleness, self._oversample = batch_size, max_staleness, oversample
        self._keep, self._on_drop, self._timeout = keep, on_drop, timeout
        self._environment, self._waits = environment, on_stale == "wait"
        self._dropped_in: dict[str, Counter[str]] = {}
        self._name, self._archive = new_id()[:16], None if archive is None else Archive(archive)
        if self._archive is not None:
            client._closers.add(self._archive.flush)
        self._position = self._acked_below = self._step = self._reruns = 0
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
        self._samples: list[Rewardable] = []
        self._dropped_for_last: list[Measured] = []
        self._dropped_for_next: list[Measured] = []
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
            # Groups that fail may be why the stream raises, and then the trainer may never ask again.
            if self._archive is not None:
                self._archive.write_dropped()
        # A wait that ended in a timeout counts toward the batch that comes after it.
        self._last_wait, self._waited_by_last_batch = self._waited - self._waited_by_last_batch, self._waited
        if self._archive is not None:
            self._archive.add(self._name, self._step, self._samples, self._last_wait)
        return batch

    async def close(self) -> None:
        """Stop the groups under way. A stream restored from a saved state takes them up again."""
        self._client._closers.discard(self.close)
        await self._source.cancel(list(self._open))
        await self._flush()

    def metrics(self) -> dict[str, float]:
        """Figures of the last step, and the drops and waits so far, as a flat dict for W&B or TensorBoard."""
        ended = [*map(measure, self._samples), *self._dropped_for_last]
        figures = {"step": self._step, **step_metrics(ended), "wait/seconds": self._last_wait}
        figures["wait/share"] = self._waited / (time.monotonic() - self._first_asked_at) if self._waited else 0.0
        figures |= _drop_metrics(self.dropped) | {"reruns": self._reruns}
        for name, dropped in self._dropped_in.items():
            own = {"samples": 0, **step_metrics([one for one in ended if one.environment == name])}
            own |= _drop_metrics(dropped) | {"share": own["samples"] / max(1, len(self._samples))}
            figures |= {f"env/{name}/{figure}": value for figure, value in own.items()}
        if self._archive is not None:
            figures["archive_errors"] = self._archive.errors
        return {f"rollq/{name}": value for name, value in figures.items()}

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        """Note the last batch's rewards for the archive and the metrics: one for each rollout or episode, in order."""
        if not self._samples:
            raise RollqError("rewards are for the last batch, and this stream has yielded none yet")
        self._samples = with_rewards(self._samples, rewards)
        if self._archive is not None:
            self._archive.set_rewards([sample.reward for sample in self._samples])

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
        drops = {name: dict(dropped) for name, dropped in self._dropped_in.items()}
        state = State(self._name, self._position, list(indices), versions, dict(self.dropped), self._step, tasks, drops)
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any], *, skip: bool = True) -> None:
        """Go on from a saved state, with the open tasks that it holds.

        The stream skips as many items of its iterable as it had taken. Pass `skip=False` for one that goes on by itself
        from where it was, as a curriculum with a saved state of its own does.
        """
        saved = parse_state(state)
        if self._position:
            raise RollqError("this stream has begun; load the state into a new one")
        self._name, self.dropped = saved.stream, Counter(saved.dropped)
        items = open_items(saved, self._source, self._items if skip else None)
        self._source.persist()
        self._dropped_in = {name: Counter(dropped) for name, dropped in saved.environments.items()}
        self._saved_versions, self._position = saved.versions, saved.position
        self._acked_below = min(saved.open, default=saved.position)
        yielded = saved.position - len(saved.open) - self.dropped.total()
        self._step = math.ceil(yielded / self._batch_size) if saved.step is None else saved.step
        for place, index in enumerate(sorted(items)):
            # Nobody knows how old their tokens are, but they are sure to be in time if they go in their order.
            self._admit(index, items[index], min(0, place // self._batch_size - self._max_staleness))

    async def ack(self, state: Mapping[str, Any]) -> int:
        """Purge the results that `state` covers, once it is safely stored. Returns how many.

        Those that a consumer group has yet to acknowledge stay for it.
        """
        saved = parse_state(state)
        if saved.stream != self._name:
            raise ValueError("this state is another stream's; give one from this stream's state_dict()")
        covered = set(range(self._acked_below, saved.position)) - set(saved.open)
        await self._queue.ready()
        await self._release()
        purged = await self._source.forget(list(map(self._id, covered)), unless_held=True)
        self._acked_below = min(saved.open, default=saved.position)
        return purged

    async def _flush(self) -> None:
        if self._archive is not None:
            await self._archive.flush()

    async def _next_batch(self) -> list[Group]:
        await self._flush()
        if self._source.is_local:
            self._client._closers.add(self.close)
        before = self.dropped.copy()
        try:
            async with asyncio.timeout(self._timeout) as limit, self._source.listening:
                await self._queue.ready()
                choice = await self._fill()
        except TimeoutError:
            if not limit.expired():
                raise
            ready = f"{len(self._ready)} of {self._batch_size} groups were ready"
            if len(self._ready) >= self._batch_size:
                ready = "the batch still waited for a group that the next update would make stale"
            raise WaitTimeout(
                f"{ready} after {self._timeout:g} s, "
                f"with {dict(self.dropped - before) or 'none'} dropped{await self._source.explanation()}",
                list(self._under_way()),
            ) from None
        if not self._ready:
            await (self.close() if self._source.is_local else self._flush())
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
            window = (self._max_staleness // pace + 1) * self._batch_size + self._oversample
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
                room = max(self._max_staleness * size, len(self._open) - size - self._oversample)
                if choice := choose(turns_left, self._ready, size, room, waits=self._waits):
                    return choice
            await self._source.wait()

    def _admit(self, index: int, item: Any, began: int) -> None:
        item, data = self._source.admit(self._id(index), item)
        name = None
        if self._environment is not None:
            check_name("what environment returns", name := self._environment(item))
            self._dropped_in.setdefault(name := str(name), Counter())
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
            if self._keep is None or await asyncio.to_thread(self._keep, group.value):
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
            group.runs, self._reruns = group.runs + 1, self._reruns + 1

    async def _discard_stale(self) -> None:
        self._published_before = dict(self._queue.control.published)
        control = await self._queue.control.read_checked()
        self._weights = control.adapters | ({BASE: control.weights} if control.weights else {})
        self._clock.advance({BASE: 0} | {name: weights.version for name, weights in self._weights.items()})
        for id, group in list(self._ready.items()):
            if self._staleness(_made_by(group)) > self._max_staleness:
                await self._judge(id, group._replace(drop="stale"))
                self._ready.pop(id, None)

    async def _take_batch(self, choice: Choice) -> list[Group]:
        for id in choice.surplus:
            self._drop(id, "surplus", self._ready.get(id, EndedGroup()))
        jobs = [job for id in choice.batch for job in self._ready[id].jobs]
        await self._release(choice.batch)
        # Nothing is awaited after this, so a call that is interrupted loses no batch.
        await self._queue.results.hold_batch(jobs)
        self._clock.note_batch()
        self._step += 1
        batch = [(self._ready.pop(id), self._open.pop(id)) for id in sorted(choice.batch, key=index_of)]
        self._samples = [
            sample._replace(staleness=int(self._staleness(sample.made_by)), environment=group.environment)
            for ended, group in batch
            for sample in ended.samples
        ]
        self._dropped_for_last, self._dropped_for_next = self._dropped_for_next, []
        return [ended.value for ended, _ in batch]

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
        self.dropped[reason] += 1
        if group.environment is not None:
            self._dropped_in[group.environment][reason] += 1
        samples = [
            sample._replace(environment=group.environment, dropped=reason)
            for sample in ended.samples or [whole_group(id, group.item, ended.error)]
        ]
        self._dropped_for_next += (measure(sample) for sample in samples if sample.number is not None)
        if self._archive is not None:
            self._archive.drop(self._name, self._step + 1, samples)
        if self._on_drop is not None:
            self._on_drop(group.item, reason)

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
        return f"{self._name}-{index}"


def index_of(id: str) -> int:
    return int(id.rpartition("-")[2])


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _made_by(group: EndedGroup) -> set[MadeBy]:
    return {weights for sample in group.samples for weights in sample.made_by}


def _drop_metrics(dropped: Counter[str]) -> dict[str, float]:
    return {f"dropped/{reason}": dropped[reason] for reason in _DROP_REASONS}
