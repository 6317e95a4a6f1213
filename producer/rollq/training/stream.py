"""Asynchronous RL: batches of whole groups of rollouts, made while the trainer steps. A group is one job."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from msgspec.structs import replace

from rollq.client import Client
from rollq.client.batch import encode_all
from rollq.client.ordering import longest_first
from rollq.client.sync import SyncClient
from rollq.training.groups import GroupStream
from rollq.training.samples import Generated, Sample
from rollq_schemas.codec.containers import plain
from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.episodes import MadeBy, made_by
from rollq_schemas.errors import InvalidJob, JobConflict, UnknownJob
from rollq_schemas.jobs import Job
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.results import Result

log = logging.getLogger("rollq")

_ROOM_SECONDS = 60.0


class RolloutStream(GroupStream[Job, Result]):
    """Yields lists of `batch_size` results, each a whole group at most `max_staleness` versions old.

    It keeps `max_staleness + 1` batches under way, and `oversample` more groups, which it cancels once
    a batch is full. `keep` filters groups, on a thread. `on_drop` hears of each job that is not yielded,
    with the reason. `timeout` bounds the wait for one batch. `archive` is a folder or a URL where each batch
    is kept as Parquet.
    """

    _ITEM = "job"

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
        super().__init__(client, jobs, batch_size, max_staleness, oversample, keep, on_drop, timeout, archive)
        self._readers = self._queue.results.readers
        self._reader = self._readers.new()
        self._tracker = Tracker(self._queue, self._reader, resumed=True)
        self._has_warned = archive is None

    async def close(self) -> None:
        """Cancel the jobs under way. A stream restored from a saved state runs them again."""
        await self._client.cancel(list(self._open))
        await self._readers.abandon(self._reader)
        await self._record.flush()

    async def _fill_batch(self) -> None:
        with self._tracker:
            while True:
                await self._read_versions()
                try:
                    self._top_up()
                    self._tracker.add(await self._unsent_jobs())
                    self._unsent.clear()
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
                self._warn_of_many_drops()

    async def _unsent_jobs(self) -> list[EncodedJob]:
        jobs = await encode_all([job for id, job in self._open.items() if id in self._unsent])
        # With more groups under way than a batch takes, their order would decide which of them the trainer gets.
        return jobs if self._max_staleness or self._oversample else await longest_first(self._queue, jobs)

    def _admit(self, item: Job) -> None:
        if not isinstance(item, Job):
            raise InvalidJob(f"the source gave a {type(item).__name__}; wrap each prompt as Job(prompt=..., n=...)")
        if item.max_staleness is not None and item.max_staleness < self._max_staleness:
            raise InvalidJob("a job has a lower max_staleness than its stream; set it on the stream alone")
        super()._admit(replace(item, id=self._id(self._position), max_staleness=self._max_staleness))

    async def _judge_all(self, results: list[Result]) -> None:
        try:
            for result in results:
                await self._judge(result)
        finally:
            # After a timeout or an error in `keep`, the next call must fetch again what was not judged.
            self._tracker.attach({r.id for r in results if r.id in self._open} - self._ready.keys() - self._unsent)
        await self._tracker.mark_read(result.id for result in results)

    async def _judge(self, result: Result) -> None:
        if self._is_inherited(result.id) and not (result.status == "done" and self._survives_restore(made_by(result))):
            await self._run_again([result.id])
        elif result.status == "failed":
            self._fail(result.id, result.error)
        elif result.status != "done":
            self._drop(result.id, "stale" if result.error and result.error.code == "stale" else result.status)
        else:
            await self._accept(result.id, result)

    async def _samples(self, batch: dict[str, Result]) -> list[Sample]:
        samples = []
        for id, result in batch.items():
            prompt = _readable_prompt(self._open[id], result) if self._record.archive else None
            for number, rollout in enumerate(result.rollouts):
                staleness = self._age(made_by(replace(result, rollouts=[rollout])))
                samples.append(Sample(id, number, result.meta, staleness, [Generated(result, rollout, prompt)]))
        if not self._has_warned and any(sample.parts[0].rollout.text is None for sample in samples):
            self._has_warned = True
            log.warning("the archive gets token ids and no text; to have both, sample with Sampling(detokenize=True)")
        return samples

    def _made_by(self, group: Result) -> set[MadeBy]:
        return made_by(group)

    def _is_inherited(self, id: str) -> bool:
        return self._saved_versions is not None and id in self._tracker.already_there

    def _outlive_the_process(self) -> None:
        self._readers.disown(self._reader)
        if self._saved_versions is not None:
            self._tracker.reader = None

    async def _run_again(self, ids: list[str]) -> None:
        self._unsent.update(ids)
        for id in ids:
            self._ready.pop(id, None)
            self._tracker.already_there.pop(id, None)
        await self._client.purge(ids)

    async def _give_up(self, ids: list[str]) -> None:
        await self._client.cancel(ids)
        await self._tracker.mark_read(ids)

    async def _hand_over(self, ids: list[str]) -> None:
        """A result has counted as read since it was judged."""

    async def _purge(self, ids: list[str]) -> int:
        return await self._queue.jobs.purge(ids, unless_held=True)

    def _close(self, id: str) -> Job:
        self._tracker.discard([id])
        self._tracker.already_there.pop(id, None)
        return super()._close(id)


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
