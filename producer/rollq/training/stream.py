"""Asynchronous RL: batches of whole groups of rollouts, made while the trainer steps. A group is one job."""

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
from rollq.client.ordering import encode_all, longest_first
from rollq.client.sync import SyncClient
from rollq.training.archive import Generated, Rewardable
from rollq.training.groups import EndedGroup, GroupStream, Reusable
from rollq_schemas.codec.jobs import plain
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
    with the reason. `timeout` bounds the wait for one batch. `archive` is a folder or a URL where each batch
    is kept as Parquet.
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
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError("RolloutStream takes a Client, and SyncRolloutStream a SyncClient")
        # With more groups under way than a batch takes, their order would decide which of them the trainer gets.
        sorts = not (max_staleness or oversample)
        super().__init__(
            client,
            jobs,
            _JobSource(client._queue, max_staleness, sorts=sorts, is_archived=archive is not None),
            batch_size=batch_size,
            max_staleness=max_staleness,
            oversample=oversample,
            keep=keep,
            on_drop=on_drop,
            timeout=timeout,
            archive=archive,
        )


class _JobSource:
    """The `GroupSource` of jobs. They are private to this process until a state is saved."""

    noun, is_local = "job", False

    def __init__(self, queue: Queue, max_staleness: int, *, sorts: bool, is_archived: bool) -> None:
        self._queue, self._max_staleness, self._sorts, self._is_archived = queue, max_staleness, sorts, is_archived
        self._reader = queue.results.readers.new()
        self._batch = Batch(queue, reader=self._reader)
        self.listening: AbstractAsyncContextManager[Any] = self._batch
        self.ended: dict[str, EndedGroup] = {}
        self._jobs: dict[str, Job] = {}
        self._reusable: Reusable | None = None
        self._unread: list[str] = []
        self._has_warned = False

    def admit(self, id: str, item: object) -> Job:
        if not isinstance(item, Job):
            raise InvalidJob(f"the source gave a {type(item).__name__}; wrap each prompt as Job(prompt=..., n=...)")
        if item.max_staleness is not None and item.max_staleness < self._max_staleness:
            raise InvalidJob("a job has a lower max_staleness than its stream; set it on the stream alone")
        return replace(item, id=id, max_staleness=self._max_staleness)

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        self._jobs, self._reusable = items, reusable
        await self._batch.mark_read(self._unread)
        self._unread = []
        new = await encode_all(job for id, job in items.items() if id not in self._batch.pending)
        self._batch.add(await longest_first(self._queue, new) if self._sorts else new)
        try:
            await self._batch.send()
        except JobConflict as error:
            raise JobConflict(
                f"job {error.ids[0]} is not the one from before the restore; give the stream the same "
                "max_staleness and the same jobs in the same order, or start without the state",
                error.ids,
            ) from None

    async def wait(self) -> None:
        # Reading results may be what makes room, so only a wait in which none has come is given up.
        if self._batch.unsent and time.monotonic() - self._batch.moved_at > _ROOM_SECONDS:
            await self._batch.submit(_ROOM_SECONDS, self._batch.moved_at)
        for result in await self._batch.next("a batch"):
            self.ended[result.id] = self._group_of(result)
            self._batch.known.pop(result.id, None)
            self._unread.append(result.id)

    async def release(self, ids: list[str]) -> None:
        await self._batch.cancel([id for id in ids if id in self._batch.pending])

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        return await self._queue.jobs.purge(ids, unless_held=unless_held)

    async def cancel(self, open_ids: list[str]) -> None:
        await self._queue.jobs.cancel({*open_ids, *self._batch.pending})
        # If a state was saved, this does nothing, and the unread results stay for the restored stream.
        await self._queue.results.readers.abandon(self._reader)

    def persist(self) -> None:
        self._queue.results.readers.disown(self._reader)

    def _group_of(self, result: Result) -> EndedGroup:
        reusable = self._reusable if result.id in self._batch.known else None
        if reusable is not None and not (result.status == "done" and reusable(made_by(result))):
            return EndedGroup(drop="stale", is_inherited=True)
        if result.status != "done":
            is_stale = result.error is not None and result.error.code == "stale"
            return EndedGroup(drop="stale" if is_stale else result.status, error=result.error)
        prompt = _readable_prompt(self._jobs[result.id], result) if self._is_archived else None
        samples = []
        for number, rollout in enumerate(result.rollouts):
            weights = made_by(replace(result, rollouts=[rollout]))
            samples.append(Rewardable(result.id, number, result.meta, weights, [Generated(result, rollout, prompt)]))
        if self._is_archived and not self._has_warned and any(rollout.text is None for rollout in result.rollouts):
            self._has_warned = True
            log.warning("the archive gets token ids and no text; to have both, sample with Sampling(detokenize=True)")
        return EndedGroup(result, samples, is_inherited=reusable is not None)


def _readable_prompt(job: Job, result: Result) -> Any:
    if result.prompt_text is not None:
        return result.prompt_text
    if job.request is not None:
        return job.request.body if isinstance(job.request.body, dict) else None
    prompt = plain(job.prompt)
    return prompt if isinstance(prompt, str) or (prompt and isinstance(prompt[0], dict)) else None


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
