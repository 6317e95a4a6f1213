"""Asynchronous RL for agents: batches of whole groups of episodes. A group is one task, and runs in this process."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from rollq.client import Client
from rollq.episodes.episode import Episode, checked_settings
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import digest
from rollq.episodes.outcome import POLICY
from rollq.training.agents import Agent, Attempt, Solve
from rollq.training.groups import GroupStream, OnStale, Options, check_count, index_of
from rollq.training.outages import AgentGateway
from rollq.training.pacing import Pacer
from rollq.training.samples import Generated, Rewardable, Seconds
from rollq.training.source import EndedGroup, GroupSource, GroupTasks, Reusable
from rollq.training.staged import Staged
from rollq.training.stages import Stages, Teachers
from rollq.training.state import task_as_data, task_from_data
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.episodes import Ending, EpisodeSettings, LogEntry, MadeBy
from rollq_schemas.errors import InvalidJob, RollqError, UnknownJob
from rollq_schemas.jobs import Sampling, new_id
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

_JOB_FIELDS = {"adapter", "tag", "priority", "experts"}
# Closing a stream does not wait out an outage of Redis. What it leaves open goes after the queue's retention.
_CLOSE_SECONDS = 10.0
# A failover loses the writes of seconds, in which no stream releases so many groups.
_REMEMBERED_GROUPS = 512
_DROPPED = Failure("dropped", "its stream stopped it, because its group was dropped or the stream was closed")


class EpisodeStream(GroupStream[list[Episode]]):
    """Runs `solve(episode, task)` `group_size` times for each task, and yields lists of `batch_size` such groups.

    `solve` returns the reward, unless `reward` gives it. The options that `RolloutStream` has mean the same here.
    At most `concurrency` agents run at once, and fewer if they would outgrow the queue's `result_budget`. Each stays
    within `max_turns` calls, `max_tokens` sampled tokens and `episode_timeout` seconds of its own.
    `gateway` is the URL of a `rollq gateway`, for agents on other machines.
    Calls that ask for a name in `models` go to that client's queue, and are not trained on.
    `adapter`, `tag`, `priority` and `experts` apply to every turn's job.
    """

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
        models: Mapping[str, Client] | None = None,
        archive: str | os.PathLike[str] | None = None,
        on_stale: OnStale = "wait",
        reward: Callable[[list[Episode]], Any] | None = None,
        reward_timeout: float = 600,
        score: Teachers | None = None,
        environment: Callable[[Any], str] | None = None,
        **job_fields: Any,
    ) -> None:
        if not isinstance(client, Client) or not callable(solve):
            raise TypeError("EpisodeStream takes a Client, the tasks, and a function solve(episode, task)")
        options = Options(batch_size, max_staleness, oversample, keep, on_drop, timeout, archive, on_stale, environment)
        for name, value in ("group_size", group_size), ("concurrency", concurrency), ("max_turns", max_turns):
            check_count(name, value, 1)
        check_count("max_tokens", 1 if max_tokens is None else max_tokens, 1)
        if max_turns > MAX_TURNS:
            raise ValueError(f"max_turns may be at most {MAX_TURNS:,}, not {max_turns:,}")
        if not (isinstance(episode_timeout, int | float) and episode_timeout > 0):
            raise ValueError(f"episode_timeout must be a number of seconds above 0, not {episode_timeout!r}")
        if unknown := sorted(job_fields.keys() - _JOB_FIELDS):
            raise InvalidJob(f"EpisodeStream has no option {unknown[0]!r}; sampling settings go in Sampling(...)")
        others = _checked_models(models or {}, client._queue, is_remote=gateway is not None)
        settings = EpisodeSettings(
            sampling=Sampling() if sampling is None else sampling,
            job_fields=job_fields | {"max_staleness": max_staleness},
            max_turns=max_turns,
            max_tokens=max_tokens,
            has_trainer=True,
            is_secret=True,
            models={name: queue.name for name, queue in others.items()},
            pin=client._queue.control.pin,
        )
        stages = Stages(reward, reward_timeout, score)
        agents = AgentGateway(client._queue, gateway)
        source: GroupSource = _EpisodeSource(
            client._queue,
            checked_settings(settings),
            Agent(solve, episode_timeout, agents, is_graded=reward is not None, is_archived=archive is not None),
            Pacer(client._queue, concurrency, agents.witness),
            {name: queue._url for name, queue in others.items()},
            group_size,
            batch_size,
        )
        super().__init__(client, tasks, Staged(source, stages, client._queue) if stages else source, options)


@dataclass(eq=False)
class _Group:
    id: str
    task: Any
    digest: str
    """This is taken before any agent runs, since an agent may change its task."""
    is_inherited: bool = False
    is_complete: bool = False
    """All of its episodes have ended."""
    runs_again: bool = False


@dataclass(eq=False)
class _EpisodeSource:
    """The `GroupSource` of episodes. Redis keeps an episode's turns until its group is released."""

    queue: Queue
    settings: EpisodeSettings
    agent: Agent
    pacer: Pacer
    urls: dict[str, str]
    """The Redis of each of the other models."""
    group_size: int
    batch_size: int

    def __post_init__(self) -> None:
        self.noun, self.is_local, self.gateway = "task", True, self.agent.gateway
        self.listening: contextlib.AbstractAsyncContextManager[Any] = contextlib.nullcontext()
        self._tasks = GroupTasks()
        self.ended, self.wake = self._tasks.ended, self._tasks.wake
        self._groups: dict[str, _Group] = {}
        others = (self.queue.sibling(name, self.urls[model]) for model, name in self.settings.models.items())
        self._queues = {self.queue, *others}
        self._is_saved, self._reader = False, self.queue.results.readers.new()
        self._let_go: deque[str] = deque(maxlen=_REMEMBERED_GROUPS)
        """The groups that were released last. After a loss of writes, Redis may hold them again."""
        self._losses = 0

    def admit(self, id: str, item: Any) -> tuple[Any, Any]:
        return item, task_as_data(item)

    def revive(self, data: Any) -> Any:
        return task_from_data(data)

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        self._tasks.raise_error()
        for id, task in items.items():
            if id not in self._groups:
                self._groups[id] = _Group(id, task, _digest_of(task))
            self._tasks.start(id, self._run_group, self._groups[id], reusable)

    async def wait(self) -> None:
        await self._tasks.wait()
        await self.queue.still_waiting("a batch of episodes", self._tasks.moved_at)

    async def explanation(self) -> str:
        return await self.queue.explanation()

    async def release(self, ids: list[str]) -> None:
        # The step may block the event loop, so the agents are stopped before it.
        await self._tasks.stop(ids)
        losses = self.gateway.witness.losses
        again = [id for id in self._let_go if id not in self._groups] if losses != self._losses else []
        await asyncio.gather(*(self._release(id, name) for id in [*ids, *again] for name in self._episode_ids(id)))
        self._losses = losses
        self._let_go += ids
        for id in ids:
            self._groups.pop(id, None)
            self._tasks.forget(id)

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        names = [name for id in ids for name in self._episode_ids(id)]
        forgotten = (queue.episodes.forget(name, unless_held=unless_held) for queue in self._queues for name in names)
        purged = await asyncio.gather(*forgotten)
        for group in filter(None, map(self._groups.get, ids)):
            group.runs_again = not group.is_inherited
            group.is_inherited = group.is_complete = False
            self._tasks.forget(group.id)
        return sum(purged)

    async def cancel(self, open_ids: list[str]) -> None:
        unfinished = list(self.gateway.logs.values()) if self._is_saved else []
        kept, episodes = set(open_ids if self._is_saved else ()), self.queue.episodes
        await self._tasks.stop(self._groups)
        await self.gateway.close()
        with contextlib.suppress(RollqError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.release([id for id in self._groups if id not in kept])
                # A new run shuts out the agents that live on in other processes, and keeps the record.
                await asyncio.gather(*(episodes.open(one.id, one.settings, again=True) for one in unfinished))
                names = [name for id in kept for name in self._episode_ids(id)]
                await asyncio.gather(*(queue.episodes.cancel_calls(name) for queue in self._queues for name in names))

    def persist(self) -> None:
        self._is_saved = True
        self.queue.results.readers.disown(self._reader)

    async def _release(self, id: str, name: str) -> None:
        if is_dropped := id not in self._groups or not self._groups[id].is_complete:
            await self.queue.episodes.end(name, Ending(_DROPPED))
        for queue in self._queues:
            if is_dropped:
                await queue.episodes.cancel_calls(name)
            await queue.episodes.release(name)

    async def _run_group(self, group: _Group, reusable: Reusable | None) -> EndedGroup:
        runs = [asyncio.create_task(self._run_episode(group, number, reusable)) for number in range(self.group_size)]
        try:
            for run in asyncio.as_completed(runs):
                # Once one episode has turned stale, the others are of no use.
                if (error := (await run)[0].error) and error.code == "stale":
                    return EndedGroup(drop="stale", is_inherited=group.is_inherited)
        finally:
            for run in runs:
                run.cancel()
            await asyncio.gather(*runs, return_exceptions=True)
        episodes, group.is_complete = [run.result()[0] for run in runs], True
        samples = [await self._sample(group, number, *run.result()) for number, run in enumerate(runs)]
        if all(episode.error for episode in episodes):
            return EndedGroup(None, samples, "failed", episodes[-1].error)
        jobs = [job for episode in episodes for job in episode._stored]
        return EndedGroup(episodes, samples, is_inherited=group.is_inherited, jobs=jobs)

    async def _sample(self, group: _Group, number: int, episode: Episode, seconds: Seconds) -> Rewardable:
        turns: list[Generated] = []
        # The record of an episode that has lost a turn cannot be put together.
        if episode.error is None or episode.error.code != "lost_turn":
            turns = await _archived_turns(episode) if self.agent.is_archived else _counted_turns(episode)
        sample = Rewardable(group.id, number, episode.task, _made_by(episode._trained), turns, episode.id)
        return sample._replace(
            reward=episode.reward,
            error=episode.error,
            truncated=episode.truncated,
            info=dict(episode.info),
            seconds=seconds,
        )

    async def _run_episode(self, group: _Group, number: int, reusable: Reusable | None) -> tuple[Episode, Seconds]:
        id, began = self._episode_ids(group.id)[number], time.monotonic()
        async with self.pacer.place(id, (not group.runs_again, index_of(group.id)), partial(self._is_urgent, group)):
            held_back, losses = time.monotonic() - began, await self.gateway.witness.count_losses()
            record, settings = EpisodeLog(id, urls=self.urls), self._settings_of(group, number)
            if reusable is not None and await record.refresh(self.queue):
                if record.settings == settings and await self._can_continue(record, reusable):
                    group.is_inherited = True
                else:
                    await asyncio.gather(*(queue.episodes.forget(id) for queue in self._queues))
            attempt = Attempt(self.queue, self.agent, record, settings, group.task, self._reader)
            episode = await attempt.run(losses)
        if episode.error and episode.error.code != "stale":
            log.warning("episode %s failed: %s: %s", episode.id, episode.error.code, episode.error.message)
        return episode, attempt.seconds._replace(held_back=held_back)

    def _is_urgent(self, group: _Group) -> bool:
        """Whether the next batch may wait for it. A group that runs again goes before all others."""
        return group.runs_again or group.id in itertools.islice(self._groups, self.batch_size)

    def _settings_of(self, group: _Group, number: int) -> EpisodeSettings:
        sampling = self.settings.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=int(digest(sampling.seed, index_of(group.id), number), 16) >> 1)
        return replace(self.settings, sampling=sampling, task=group.digest)

    async def _can_continue(self, record: EpisodeLog, reusable: Reusable) -> bool:
        recorded = [*record.turns, *record.unreplayed]
        if record.state.error_code in ("stale", _DROPPED.code) or not reusable(_made_by(recorded)):
            return False
        try:
            await record.fetch_results(self.queue, recorded)
        except UnknownJob:
            return False
        return True

    def _episode_ids(self, id: str) -> list[str]:
        """An agent learns its own episode's id, and must not be able to work out another's from it."""
        hashes = (hashlib.sha256(f"{id} {number}".encode()).hexdigest()[:20] for number in range(self.group_size))
        return [f"{index_of(id)}-{number}-{secret}" for number, secret in enumerate(hashes)]


def _digest_of(task: Any) -> str:
    """A restore reuses only what was made for an equal task. One that cannot be compared equals no other."""
    try:
        return digest(msgspec.msgpack.encode(task, order="deterministic"))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return new_id() if (data := task_as_data(task)) is None else digest(ascii(data))


def _made_by(entries: Iterable[LogEntry]) -> set[MadeBy]:
    return {weights for entry in entries for weights in entry.made_by}


def _checked_models(models: Mapping[str, Client], own: Queue, *, is_remote: bool) -> dict[str, Queue]:
    if not isinstance(models, Mapping) or not all(isinstance(one, Client) for one in models.values()):
        raise TypeError('models takes a Client for each name, as in {"judge": Client(queue="judge")}')
    for name, one in models.items():
        check_name("a name in models", name)
        if name == POLICY:
            raise ValueError(f"{POLICY!r} is the model that the stream trains; give the other one another name")
        if is_remote and (one._queue.address, one._queue.database) != (own.address, own.database):
            raise ValueError(f"a `gateway` reaches only its own Redis, so put the queue of {name!r} on that server")
    return {name: one._queue for name, one in models.items()}


def _counted_turns(episode: Episode) -> list[Generated]:
    """The metrics need only the policy's turns, and not their prompts, so those are not put together."""
    turns = (episode._stored[entry.job] for entry in episode._trained)
    return [Generated(turn, turn.rollouts[0], reward=episode._turn_rewards.get(turn.id)) for turn in turns]


async def _archived_turns(episode: Episode) -> list[Generated]:
    found = {turn.id: Generated(turn, turn.rollouts[0], is_side_call=True) for turn in episode.turns}
    for number, branch in enumerate(episode.branches):
        start = 0
        for turn in branch.turns:
            reward = episode._turn_rewards.get(turn.id)
            found[turn.id] = Generated(turn, turn.rollouts[0], None, start, number, reward)
            start = len(turn.prompt_ids) + turn.rollouts[0].token_count
    return [found[id]._replace(prompt=messages) for id, messages in (await episode._messages()).items()]
