"""Asynchronous RL: batches of whole groups of rollouts, made while the trainer steps. A group is one job."""

import base64
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from msgspec.structs import replace

from rollq.client import Client
from rollq.client.batch import Batch
from rollq.client.ordering import longest_first
from rollq.client.sync import SyncClient
from rollq.training.groups import GroupStream, OnStale, Options
from rollq.training.samples import Generated, Rewardable, readable_prompt
from rollq.training.source import EndedGroup, GroupSource, Reusable
from rollq.training.staged import Staged, on_a_thread
from rollq.training.stages import Stages, Teachers
from rollq.training.state import MOST_TASK_BYTES
from rollq_schemas.codec.jobs import EncodedJob, decode_job, encode_job
from rollq_schemas.episodes import made_by
from rollq_schemas.errors import InvalidJob, JobConflict
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.results import Result

log = logging.getLogger("rollq")

# A stream waits for room in a full queue for as long as `Client.submit` does.
_ROOM_SECONDS = 60.0


class RolloutStream(GroupStream[Result]):
    """Yields lists of `batch_size` results, each a whole group at most `max_staleness` versions old.

    It keeps `max_staleness + 1` batches under way, and `oversample` more groups, which it cancels once
    a batch is full. `keep` filters groups, on a thread. `on_drop` hears of each job that is not yielded,
    with the reason. `timeout` bounds the wait for one batch. `archive` is a folder or a URL where every group
    is kept as Parquet.

    The stream waits for a group that would otherwise go stale, unless `on_stale` is "drop". As each group ends,
    `reward` grades it within `reward_timeout` seconds, and each model of `score` scores it. `environment` gives a
    job's kind, by which the metrics and the archive are split.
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
        archive: str | os.PathLike[str] | None = None,
        on_stale: OnStale = "wait",
        reward: Callable[[Result], Any] | None = None,
        reward_timeout: float = 600,
        score: Teachers | None = None,
        environment: Callable[[Job], str] | None = None,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError("RolloutStream takes a Client, and SyncRolloutStream a SyncClient")
        options = Options(batch_size, max_staleness, oversample, keep, on_drop, timeout, archive, on_stale, environment)
        # With more groups under way than a batch takes, their order would decide which of them the trainer gets.
        sorts = not (max_staleness or oversample)
        stages = Stages(reward, reward_timeout, score)
        queue, thread = on_a_thread(client) if stages else (client._queue, None)
        source: GroupSource = _JobSource(queue, max_staleness, sorts=sorts, is_archived=archive is not None)
        super().__init__(client, jobs, Staged(source, stages, queue, thread) if stages else source, options)


class _JobSource:
    """The `GroupSource` of jobs. They are private to this process until a state is saved."""

    noun, is_local = "job", False

    def __init__(self, queue: Queue, max_staleness: int, *, sorts: bool, is_archived: bool) -> None:
        self._queue, self._max_staleness, self._sorts, self._is_archived = queue, max_staleness, sorts, is_archived
        self._reader = queue.results.readers.new()
        self._batch = Batch(queue, reader=self._reader)
        self.listening: AbstractAsyncContextManager[Any] = self._batch
        self.ended: dict[str, EndedGroup] = {}
        self._jobs: dict[str, EncodedJob] = {}
        self._reusable: Reusable | None = None
        self._unread: list[str] = []
        self._has_warned = False

    def admit(self, id: str, item: object) -> tuple[Job, Any]:
        if not isinstance(item, Job):
            raise InvalidJob(f"the source gave a {type(item).__name__}; wrap each prompt as Job(prompt=..., n=...)")
        if item.max_staleness is not None and item.max_staleness < self._max_staleness:
            raise InvalidJob("a job has a lower max_staleness than its stream; set it on the stream alone")
        job = replace(item, id=id, max_staleness=self._max_staleness)
        self._jobs[id] = encoded = encode_job(job)
        return job, base64.b64encode(encoded.payload).decode() if len(encoded.payload) <= MOST_TASK_BYTES else None

    def revive(self, data: Any) -> Job:
        return replace(decode_job(base64.b64decode(data)), max_staleness=None)

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        self._reusable = reusable
        await self._mark_read()
        # A call that was interrupted may have released a group without yielding it.
        for id in items.keys() - self._jobs.keys():
            self.admit(id, items[id])
        new = [self._jobs[id] for id in items if id not in self._batch.pending]
        self._batch.add(await longest_first(self._queue, new) if self._sorts else new)
        try:
            await self._batch.send()
        except JobConflict as error:
            # Before a restore, the source gave other jobs at these places, and no state names those.
            await self._batch.run_again([self._jobs[id] for id in error.ids])
            await self._batch.send()

    async def wait(self) -> None:
        # Reading results may be what makes room, so only a wait in which none has come is given up.
        if self._batch.unsent and time.monotonic() - self._batch.moved_at > _ROOM_SECONDS:
            await self._batch.submit(_ROOM_SECONDS, self._batch.moved_at)
        for result in await self._batch.next("a batch"):
            self.ended[result.id] = self._group_of(result)
            self._batch.known.pop(result.id, None)
            self._unread.append(result.id)

    def wake(self) -> None:
        self._batch.wake()

    async def explanation(self) -> str:
        return await self._queue.explanation()

    async def release(self, ids: list[str]) -> None:
        await self._batch.cancel([id for id in ids if id in self._batch.pending])
        await self._mark_read()
        await self._queue.results.hold(ids, keeps=False)
        for id in ids:
            self._jobs.pop(id, None)

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        return await self._queue.jobs.purge(ids, unless_held=unless_held)

    async def cancel(self, open_ids: list[str]) -> None:
        await self._queue.jobs.cancel({*open_ids, *self._batch.pending})
        await self._queue.results.hold(open_ids, keeps=False)
        # If a state was saved, this does nothing, and the unread results stay for the restored stream.
        await self._queue.results.readers.abandon(self._reader)

    def persist(self) -> None:
        self._queue.results.readers.disown(self._reader)

    async def _mark_read(self) -> None:
        await self._batch.mark_read(self._unread)
        await self._queue.results.hold(self._unread)
        self._unread = []

    def _group_of(self, result: Result) -> EndedGroup:
        reusable = self._reusable if result.id in self._batch.known else None
        if reusable is not None and not (result.status == "done" and reusable(made_by(result))):
            return EndedGroup(drop="stale", is_inherited=True)
        if result.status != "done":
            is_stale = result.error is not None and result.error.code == "stale"
            return EndedGroup(drop="stale" if is_stale else result.status, error=result.error)
        prompt = result.prompt_text or readable_prompt(self._jobs[result.id].job) if self._is_archived else None
        samples = []
        for number, rollout in enumerate(result.rollouts):
            weights = made_by(replace(result, rollouts=[rollout]))
            samples.append(Rewardable(result.id, number, result.meta, weights, [Generated(result, rollout, prompt)]))
        if self._is_archived and not self._has_warned and any(rollout.text is None for rollout in result.rollouts):
            self._has_warned = True
            log.warning("the archive gets token ids and no text; to have both, sample with Sampling(detokenize=True)")
        return EndedGroup(result, samples, is_inherited=reusable is not None, jobs=[result.id])


class SyncRolloutStream:
    """`RolloutStream`, without await. The source and `on_drop` run on the client's thread and must not call it."""

    def __init__(self, client: SyncClient, jobs: Iterable[Job], **options: Any) -> None:
        if not isinstance(client, SyncClient):
            raise TypeError("SyncRolloutStream takes a SyncClient, and RolloutStream a Client")
        self._stream, self._thread = RolloutStream(client._client, jobs, **options), client._thread
        self.state_dict, self.load_state_dict = self._stream.state_dict, self._stream.load_state_dict
        self.metrics, self.set_rewards = self._stream.metrics, self._stream.set_rewards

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
