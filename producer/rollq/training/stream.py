"""Asynchronous RL: batches of whole groups, made while the trainer steps.

Job i of the source always has the id STREAM-i, and submitting a known id adds nothing. So a position
and the indices still open are all the state there is: a restore submits the same jobs again.
"""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from rollq.client import Client
from rollq.client.batch import encode_all
from rollq.client.sync import SyncClient
from rollq_schemas.control import Publication
from rollq_schemas.errors import InvalidJob, JobConflict, RollqError, UnknownJob, WaitTimeout
from rollq_schemas.jobs import Job, new_id
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.results import Result

log = logging.getLogger("rollq")

_ROOM_SECONDS = 60.0
_BASE = ""
"""Stands for the base weights among the names of adapters."""


class _State(msgspec.Struct, forbid_unknown_fields=True):
    stream: str
    position: int
    open: list[int]
    versions: dict[str, int]
    dropped: dict[str, int]


class RolloutStream:
    """Yields lists of `batch_size` results, each a whole group at most `max_staleness` versions old.

    It keeps `max_staleness + 1` batches under way, and `oversample` more groups, which it cancels once
    a batch is full. `keep` filters groups, on a thread. `on_drop` hears of each job that is not yielded,
    with the reason. `timeout` bounds the wait for one batch.
    """

    def __init__(
        self,
        client: Client,
        jobs: Iterable[Job],
        *,
        batch_size: int,
        max_staleness: int,
        oversample: int = 0,
        keep: Callable[[Result], bool] | None = None,
        on_drop: Callable[[Job, str], object] | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError("RolloutStream takes a Client, and SyncRolloutStream a SyncClient")
        counts = ("batch_size", batch_size, 1), ("max_staleness", max_staleness, 0), ("oversample", oversample, 0)
        for name, value, least in counts:
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        self.dropped: Counter[str] = Counter()
        """Groups by reason: `filtered`, `stale`, `surplus`, `failed`, `expired` or `cancelled`."""
        self._client, self._queue, self._source = client, client._queue, iter(jobs)
        self._batch_size, self._max_staleness, self._oversample = batch_size, max_staleness, oversample
        self._keep, self._on_drop, self._timeout = keep, on_drop, timeout
        self._name = new_id()[:16]
        self._position = self._acked_below = self._failures_in_a_row = 0
        self._versions: dict[str, int] = {}
        self._published: dict[str, Publication] = {}
        # A job is open until it is yielded or dropped. Some open ones have yet to be submitted, and some are ready.
        self._open: dict[str, Job] = {}
        self._unsent: set[str] = set()
        self._ready: dict[str, Result] = {}
        # Until a state is saved, nobody could ever restore this stream, so its jobs end with its process.
        self._readers = self._queue.results.readers
        self._reader = self._readers.new()
        self._tracker = Tracker(self._queue, self._reader, resumed=True)
        self._saved_versions: dict[str, int] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Result]:
        before = self.dropped.copy()
        try:
            async with asyncio.timeout(self._timeout) as limit:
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
        chosen = set(sorted(self._ready, key=lambda id: -self._lag(self._ready[id]))[: self._batch_size])
        rest = sorted((id for id in self._open if id not in chosen), key=lambda id: id not in self._ready)
        surplus = rest[self._max_staleness * self._batch_size :]
        await self._client.cancel(surplus)
        await self._tracker.mark_read(surplus)
        for id in surplus:
            self._drop(id, "surplus")
        batch = [self._ready[id] for id in self._open if id in chosen]
        for result in batch:
            self._close(result.id)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Plain data that covers every batch yielded so far. Save it with the trainer's checkpoint."""
        self._readers.disown(self._reader)
        indices = [int(id.rpartition("-")[2]) for id in self._open]
        state = _State(self._name, self._position, indices, dict(self._versions), dict(self.dropped))
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. The source must give the same jobs again, from its first."""
        saved = _parse(state)
        if self._position:
            raise RollqError("this stream has begun; load the state into a new one")
        self._readers.disown(self._reader)
        self._tracker.reader = None
        self._name, self.dropped = saved.stream, Counter(saved.dropped)
        self._versions = self._saved_versions = saved.versions
        self._acked_below = min(saved.open, default=saved.position)
        still_open = set(saved.open)
        for job in itertools.islice(self._source, saved.position):
            if self._position in still_open:
                self._admit(job)
            self._position += 1
        if self._position < saved.position:
            raise RollqError(
                f"the state is at job {saved.position:,}, but the source has only {self._position:,}; "
                "give the stream the same jobs again, from the first"
            )

    async def ack(self, state: Mapping[str, Any]) -> int:
        """Purge the results that `state` covers, once it is safely stored. Returns how many.

        Those that a consumer group has yet to acknowledge stay for it.
        """
        saved = _parse(state)
        if saved.stream != self._name:
            raise ValueError("this state is another stream's; give one from this stream's state_dict()")
        covered = set(range(self._acked_below, saved.position)) - set(saved.open)
        purged = await (await self._queue.ready()).jobs.purge(map(self._id, covered), unless_held=True)
        self._acked_below = min(saved.open, default=saved.position)
        return purged

    async def close(self) -> None:
        """Cancel the jobs under way. A stream restored from a saved state runs them again."""
        await self._client.cancel(list(self._open))
        await self._readers.abandon(self._reader)

    async def _fill_batch(self) -> None:
        await self._queue.ready()
        dropped_before, warn_at = self.dropped.total(), 10 * self._batch_size
        with self._tracker:
            while True:
                await self._read_versions()
                try:
                    await self._top_up()
                    # The fleet must have its next jobs before the trainer goes off to step.
                    await self._tracker.send()
                    if len(self._ready) >= self._batch_size or not self._tracker:
                        return
                    # Reading results may be what makes room, so only a wait in which none has come is given up.
                    if self._tracker.unsent and time.monotonic() - self._tracker.moved_at > _ROOM_SECONDS:
                        await self._tracker.submit(_ROOM_SECONDS, self._tracker.moved_at)
                    results = await self._tracker.next("a batch")
                except UnknownJob as dropped:
                    await self._run_again(dropped.ids)
                    continue
                except JobConflict as error:
                    self._unsent.update(error.ids)
                    raise JobConflict(
                        f"job {error.ids[0]} is not the one from before the restore; give the stream the same "
                        "max_staleness and the same jobs in the same order, or start without the state",
                        error.ids,
                    ) from None
                await self._judge_all(results)
                if self.dropped.total() - dropped_before >= warn_at:
                    log.warning("%d groups were dropped for one batch; so far: %s", warn_at, dict(self.dropped))
                    warn_at *= 2

    async def _read_versions(self) -> None:
        control = await self._queue.control.read()
        self._published = control.adapters | ({_BASE: control.weights} if control.weights else {})
        self._versions = {_BASE: 0} | {name: weights.version for name, weights in self._published.items()}
        stale = [id for id, result in self._ready.items() if self._lag(result) > self._max_staleness]
        await self._run_again([id for id in stale if self._is_inherited(id)])
        for id in stale:
            if id in self._ready:
                self._drop(id, "stale")

    async def _top_up(self) -> None:
        # At one version a batch, a job that starts now can serve this batch and the next max_staleness.
        window = (self._max_staleness + 1) * self._batch_size + self._oversample
        for job in itertools.islice(self._source, max(0, window - len(self._open))):
            self._admit(job)
            self._position += 1
        self._tracker.add(await encode_all([job for id, job in self._open.items() if id in self._unsent]))
        self._unsent.clear()

    def _admit(self, job: Job) -> None:
        if not isinstance(job, Job):
            raise InvalidJob(f"the source gave a {type(job).__name__}; wrap each prompt as Job(prompt=..., n=...)")
        id = self._id(self._position)
        self._open[id] = replace(job, id=id, max_staleness=self._max_staleness)
        self._unsent.add(id)

    async def _judge_all(self, results: list[Result]) -> None:
        try:
            for result in results:
                await self._judge(result)
        finally:
            # After a timeout or an error in `keep`, the next call must fetch again what was not judged.
            self._tracker.attach({r.id for r in results if r.id in self._open} - self._ready.keys() - self._unsent)
        await self._tracker.mark_read(result.id for result in results)

    async def _judge(self, result: Result) -> None:
        if self._is_inherited(result.id) and not self._survives_restore(result):
            await self._run_again([result.id])
        elif result.status == "failed":
            self._fail(result)
        elif result.status != "done":
            self._drop(result.id, "stale" if result.error and result.error.code == "stale" else result.status)
        else:
            self._failures_in_a_row = 0
            if self._keep is None or await asyncio.to_thread(self._keep, result):
                self._ready[result.id] = result
            else:
                self._drop(result.id, "filtered")

    def _is_inherited(self, id: str) -> bool:
        """Whether the job was submitted before the restore."""
        return self._saved_versions is not None and id in self._tracker.already_there

    def _survives_restore(self, result: Result) -> bool:
        """Weights newer than the saved state come from steps that the restore undid."""
        saved = self._saved_versions or {}
        return result.status == "done" and all(version <= saved.get(name, 0) for name, version, _ in _made_by(result))

    def _lag(self, result: Result) -> float:
        """Weights that a rollback has undone are stale, whatever their number."""
        made_by = _made_by(result)
        if any(name in self._published and self._published[name].undoes(version, id) for name, version, id in made_by):
            return math.inf
        return max((self._versions.get(name, 0) - version for name, version, _ in made_by), default=0)

    async def _run_again(self, ids: list[str]) -> None:
        self._unsent.update(ids)
        for id in ids:
            self._ready.pop(id, None)
            self._tracker.already_there.pop(id, None)
        await self._client.purge(ids)

    def _fail(self, result: Result) -> None:
        cause = f"{result.error.code}: {result.error.message}" if result.error else "no reason given"
        log.warning("job %s failed and is dropped: %s", result.id, cause)
        self._drop(result.id, "failed")
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self._batch_size:
            self._failures_in_a_row = 0
            raise RollqError(f"{self._batch_size} jobs in a row failed, the last with {cause}")

    def _drop(self, id: str, reason: str) -> None:
        job = self._close(id)
        self.dropped[reason] += 1
        if self._on_drop is not None:
            self._on_drop(job, reason)

    def _close(self, id: str) -> Job:
        self._ready.pop(id, None)
        self._unsent.discard(id)
        self._tracker.discard([id])
        self._tracker.already_there.pop(id, None)
        return self._open.pop(id)

    def _id(self, index: int) -> str:
        return f"{self._name}-{index}"


def _made_by(result: Result) -> set[tuple[str, int, str]]:
    made_by = {(_BASE, span.version, span.weights_id) for rollout in result.rollouts for span in rollout.versions}
    if result.adapter:
        made_by.add((result.adapter, result.adapter_version or 0, result.adapter_weights_id or ""))
    return made_by


def _parse(state: Mapping[str, Any]) -> _State:
    try:
        return msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not what a stream's state_dict() returned: {error}") from None


class SyncRolloutStream:
    """`RolloutStream`, without await. The source and `on_drop` run on the client's thread and must not call it."""

    def __init__(self, client: SyncClient, jobs: Iterable[Job], **options: Any) -> None:
        if not isinstance(client, SyncClient):
            raise TypeError("SyncRolloutStream takes a SyncClient, and RolloutStream a Client")
        self._stream, self._thread = RolloutStream(client._client, jobs, **options), client._thread
        self.state_dict, self.load_state_dict = self._stream.state_dict, self._stream.load_state_dict

    @property
    def dropped(self) -> Counter[str]:
        return self._stream.dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Result]:
        try:
            return self._thread.run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def ack(self, state: Mapping[str, Any]) -> int:
        return self._thread.run(self._stream.ack(state))

    def close(self) -> None:
        self._thread.run(self._stream.close())
