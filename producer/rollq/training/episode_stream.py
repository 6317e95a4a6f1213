"""Asynchronous RL for agents: batches of whole groups of episodes."""

import asyncio
import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.client import Client
from rollq.client.episodes.episode import Episode, checked_settings
from rollq.client.episodes.ledger import Ledger
from rollq.client.episodes.messages import added_messages
from rollq.client.episodes.placing import digest
from rollq.training.attempts import Attempt, Solve
from rollq.training.gateways import Gateway, OwnGateway, RemoteGateway
from rollq.training.groups import GroupStream, check_count, index_of
from rollq.training.samples import Sample, turns_of
from rollq_schemas.episodes import Entry, EpisodeSettings, MadeBy
from rollq_schemas.errors import InvalidJob, JobConflict, RollqError, UnknownJob
from rollq_schemas.jobs import Sampling
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import Supervisor, wait_for_event

log = logging.getLogger("rollq")

_JOB_FIELDS = ("adapter", "tag", "priority", "experts")
_TICK_SECONDS, _GOODBYE_SECONDS = 1.0, 10.0
_UNKNOWN_TASK = "-"
_DROPPED = Failure("dropped", "its stream stopped it, because its group was dropped or the stream was closed")
_MASK_THEM = "such logprobs match no plain forward pass, so mask those tokens with collate's `constrained`"


class EpisodeStream(GroupStream[Any, list[Episode]]):
    """Runs `solve(episode, task)` `group_size` times for each task, and yields lists of `batch_size` such groups.

    `solve` returns the reward. Batches, staleness, `oversample`, `keep`, `on_drop`, `timeout` and `archive` are as in
    `RolloutStream`. At most `concurrency` agents run at once, each within `max_turns` calls, `max_tokens` sampled
    tokens and `episode_timeout` seconds. `gateway` is the URL of a `rollq gateway`, for agents on other machines.
    `adapter`, `tag`, `priority` and `experts` apply to every turn's job.
    """

    _ITEM = "task"

    def __init__(
        self,
        client: Client,
        tasks: Iterable[Any],
        solve: Solve,
        *,
        group_size: int,
        batch_size: int,
        max_staleness: int,
        sampling: Sampling | None = None,
        oversample: int = 0,
        keep: Callable[[list[Episode]], bool] | None = None,
        on_drop: Callable[[Any, str], object] | None = None,
        timeout: float | None = None,
        concurrency: int = 1024,
        max_turns: int = 1000,
        max_tokens: int | None = None,
        episode_timeout: float = 3600,
        gateway: str | None = None,
        archive: str | os.PathLike[str] | None = None,
        **job_fields: Any,
    ) -> None:
        if not isinstance(client, Client) or not callable(solve):
            raise TypeError("EpisodeStream takes a Client, the tasks, and a function solve(episode, task)")
        super().__init__(client, tasks, batch_size, max_staleness, oversample, keep, on_drop, timeout, archive)
        for name, value in ("group_size", group_size), ("concurrency", concurrency), ("max_turns", max_turns):
            check_count(name, value, 1)
        check_count("max_tokens", 1 if max_tokens is None else max_tokens, 1)
        if max_turns > MAX_TURNS:
            raise ValueError(f"max_turns may be at most {MAX_TURNS:,}, not {max_turns:,}")
        if not (isinstance(episode_timeout, int | float) and episode_timeout > 0):
            raise ValueError(f"episode_timeout must be a number of seconds above 0, not {episode_timeout!r}")
        if unknown := sorted(job_fields.keys() - {*_JOB_FIELDS}):
            raise InvalidJob(f"EpisodeStream has no option {unknown[0]!r}; sampling settings go in Sampling(...)")
        settings = EpisodeSettings(
            sampling=Sampling() if sampling is None else sampling,
            job_fields=job_fields | {"max_staleness": max_staleness},
            max_turns=max_turns,
            max_tokens=max_tokens,
            has_trainer=True,
            is_secret=True,
        )
        self._settings = checked_settings(settings)
        self._solve, self._group_size, self._episode_timeout = solve, group_size, episode_timeout
        self._room = asyncio.Semaphore(concurrency)
        self._ledgers: dict[str, Ledger] = {}
        """Those of the agents that are running."""
        self._gateway: Gateway = (
            OwnGateway(self._queue, self._ledgers) if gateway is None else RemoteGateway(gateway, self._queue)
        )
        self._running: dict[str, asyncio.Task[list[Episode] | None]] = {}
        self._inherited: set[str] = set()
        self._digests: dict[str, str] = {}
        self._is_saved = False
        self._has_warned = self._settings.sampling.structured_outputs is not None
        self._news = asyncio.Event()
        self._chores = Supervisor(lambda error: log.warning("cannot let go of an episode: %s", error))

    async def __anext__(self) -> list[list[Episode]]:
        try:
            return await super().__anext__()
        except StopAsyncIteration:
            await self.close()
            raise

    async def close(self) -> None:
        """Stop the agents. A stream restored from a saved state takes their episodes up again."""
        self._client._closers.discard(self.close)
        unfinished = list(self._ledgers.values()) if self._is_saved else []
        await self._give_up(list(self._running))
        await self._gateway.close()
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self._chores.join()
                # A new run shuts out the agents that live on in other processes, and keeps the record.
                await asyncio.gather(
                    *(self._queue.episodes.open(one.id, one.settings, again=True) for one in unfinished)
                )
                await asyncio.gather(*(self._let_go(id, unpins=not self._is_saved) for id in self._open))
        await self._chores.cancel()
        await self._record.flush()

    async def _fill_batch(self) -> None:
        self._client._closers.add(self.close)
        quiet_since = time.monotonic()
        while True:
            self._news.clear()
            for id in [id for id, task in self._running.items() if task.done()]:
                await self._judge(id)
                quiet_since = time.monotonic()
            await self._read_versions()
            self._warn_of_many_drops()
            self._top_up()
            for id in sorted(self._unsent, key=index_of):
                self._running[id] = asyncio.create_task(self._run_group(id))
                self._running[id].add_done_callback(lambda _: self._news.set())
            self._unsent.clear()
            if len(self._ready) >= self._batch_size or not self._running:
                return
            await wait_for_event(self._news, _TICK_SECONDS)
            await self._queue.still_waiting("a batch of episodes", quiet_since)

    async def _judge(self, id: str) -> None:
        try:
            group = self._running[id].result()
        except Exception:
            # The trouble was not the agents', so the next call takes their episodes up again.
            del self._running[id]
            self._unsent.add(id)
            raise
        if group is None and self._is_inherited(id):
            await self._run_again([id])
        elif group is None:
            self._drop(id, "stale")
        elif all(episode.error for episode in group):
            self._fail(id, group[-1].error)
        else:
            await self._accept(id, group)
            self._running.pop(id, None)

    async def _run_group(self, id: str) -> list[Episode] | None:
        """Returns None as soon as one episode has turned stale, since the others are then of no use."""
        attempts = [asyncio.create_task(self._run_episode(id, number)) for number in range(self._group_size)]
        try:
            for attempt in asyncio.as_completed(attempts):
                if (error := (await attempt).error) and error.code == "stale":
                    return None
            return [attempt.result() for attempt in attempts]
        finally:
            await _cancel(attempts)

    async def _run_episode(self, id: str, number: int) -> Episode:
        async with self._room:
            ledger = await self._open_episode(id, number)
            attempt = Attempt(self._queue, ledger, self._open[id], self._gateway)
            if ledger.state.state == "open":
                self._ledgers[ledger.id] = ledger
                try:
                    await attempt.run(self._solve, self._episode_timeout)
                finally:
                    del self._ledgers[ledger.id]
            episode = attempt.episode
            try:
                if not await ledger.refresh(self._queue):
                    raise UnknownJob(f"Redis has lost episode {ledger.id}")
                await episode._load()
            except UnknownJob as error:
                episode.status, episode.reward, episode.error = "failed", None, Failure("lost_turn", str(error))
        if not self._has_warned and any(result.constrained for result in ledger.results.values()):
            self._has_warned = True
            log.warning("a grammar has constrained a turn of episode %s; %s", episode.id, _MASK_THEM)
        if episode.error and episode.error.code != "stale":
            log.warning("episode %s failed: %s: %s", episode.id, episode.error.code, episode.error.message)
        return episode

    async def _open_episode(self, id: str, number: int) -> Ledger:
        name, settings, episodes = self._episode_ids(id)[number], self._settings_for(id, number), self._queue.episodes
        earlier = Ledger(name, keeps_results=True)
        if self._saved_versions is not None and await earlier.refresh(self._queue):
            if earlier.settings.task != settings.task:
                raise JobConflict(
                    f"task {index_of(id):,} is not the one from before the restore; give the stream the same tasks "
                    "in the same order, or start without the state",
                    [name],
                )
            if earlier.settings == settings and await self._is_of_use(earlier):
                self._inherited.add(id)
            else:
                await episodes.forget(name)
        await episodes.open(name, settings, again=True)
        while not await earlier.refresh(self._queue):
            await episodes.open(name, settings)
        return earlier

    async def _is_of_use(self, earlier: Ledger) -> bool:
        recorded = [*earlier.turns, *earlier.unreplayed]
        made_by = _weights_of(recorded)
        if earlier.state.error_code in ("stale", _DROPPED.code):
            return False
        if not self._survives_restore(made_by) or self._lag(made_by) > self._max_staleness:
            return False
        try:
            await earlier.fetch_results(self._queue, recorded)
        except UnknownJob:
            return False
        return True

    def _settings_for(self, id: str, number: int) -> EpisodeSettings:
        sampling = self._settings.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=int(digest(sampling.seed, index_of(id), number), 16) >> 1)
        return replace(self._settings, sampling=sampling, task=self._digests.get(id, _UNKNOWN_TASK))

    def _admit(self, item: Any) -> None:
        # This comes before any agent, which may change its task.
        with contextlib.suppress(TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
            self._digests[self._id(self._position)] = digest(msgspec.msgpack.encode(item, order="deterministic"))
        super()._admit(item)

    def _episode_ids(self, id: str) -> list[str]:
        """An agent learns its own episode's id, and must not be able to work out another's from it."""
        hashes = (hashlib.sha256(f"{id} {number}".encode()).hexdigest()[:20] for number in range(self._group_size))
        return [f"{index_of(id)}-{number}-{secret}" for number, secret in enumerate(hashes)]

    async def _samples(self, batch: dict[str, list[Episode]]) -> list[Sample]:
        samples = []
        for id, group in batch.items():
            entries = [entry for episode in group for entry in episode._entries]
            messages = await added_messages(self._queue, entries) if self._record.archive else None
            for number, one in enumerate(group):
                staleness, turns = self._age(_weights_of(one._entries)), turns_of(one, messages)
                samples.append(Sample(id, number, one.task, staleness, turns, one.id, one.reward, one.error))
        return samples

    def _made_by(self, group: list[Episode]) -> set[MadeBy]:
        return _weights_of(entry for episode in group for entry in episode._entries)

    def _is_inherited(self, id: str) -> bool:
        return id in self._inherited

    def _outlive_the_process(self) -> None:
        self._is_saved = True

    async def _run_again(self, ids: list[str]) -> None:
        for id in ids:
            await asyncio.gather(*map(self._queue.episodes.forget, self._episode_ids(id)))
            self._running.pop(id, None)
            self._ready.pop(id, None)
            self._inherited.discard(id)
            self._unsent.add(id)

    async def _give_up(self, ids: list[str]) -> None:
        # The step may block the event loop, so the agents are stopped before it.
        self._unsent.update(stopped := [id for id in ids if id in self._running])
        await _cancel([self._running.pop(id) for id in stopped])

    async def _hand_over(self, ids: list[str]) -> None:
        await asyncio.gather(*(self._queue.episodes.unpin(name) for id in ids for name in self._episode_ids(id)))
        await self._chores.join()

    async def _purge(self, ids: list[str]) -> int:
        await self._chores.join()
        names = [name for id in ids for name in self._episode_ids(id)]
        return sum(await asyncio.gather(*(self._queue.episodes.forget(name, unless_held=True) for name in names)))

    def _close(self, id: str) -> Any:
        self._inherited.discard(id)
        self._digests.pop(id, None)
        self._running.pop(id, None)
        return super()._close(id)

    def _drop(self, id: str, reason: str) -> None:
        self._chores.spawn(self._let_go(id, unpins=True))
        super()._drop(id, reason)

    async def _let_go(self, id: str, *, unpins: bool) -> None:
        for name in self._episode_ids(id):
            if unpins:
                await self._queue.episodes.end(name, _DROPPED)
            await self._queue.episodes.cancel_calls(name)
            if unpins:
                await self._queue.episodes.unpin(name)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _weights_of(entries: Iterable[Entry]) -> set[MadeBy]:
    return {weights for entry in entries for weights in entry.made_by}
