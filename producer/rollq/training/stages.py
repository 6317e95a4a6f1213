"""A group's rewards and scores. Rewards are noted in Redis, and scores are jobs of fixed ids, so both last."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from rollq.client import Client
from rollq.client.batch import run_privately
from rollq.client.scoring import Score, score_jobs, with_scores
from rollq.client.sync import SyncClient
from rollq.episodes.episode import as_reward
from rollq.episodes.messages import digest
from rollq.training.samples import Rewardable, flattened
from rollq.training.source import EndedGroup
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import QueueFull, RedisUnavailable, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import cancel_all, in_background, on_loop
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

Grader = Callable[[Any], Any]
Teachers = Mapping[str, Client | SyncClient | Score]

# A grader's time is counted in ticks, so that a step that blocks the event loop costs it at most one.
_TICK_SECONDS = 1.0
# A trainer may never call `ack`. The scores of older groups are then left to the limits of their queue.
_REMEMBERED_GROUPS = 20_000


class _GroupFailed(Exception):
    """Its arguments are those of a `Failure`."""


class Stages:
    """What is computed for each group."""

    def __init__(self, reward: Grader | None, reward_timeout: float, score: Teachers | None) -> None:
        if not (reward is None or callable(reward)):
            raise TypeError("reward takes a function that gets a group, and returns a number for each rollout")
        if not (isinstance(reward_timeout, int | float) and 0 < reward_timeout < math.inf):
            raise ValueError(f"reward_timeout must be a number of seconds above 0, not {reward_timeout!r}")
        if not (score is None or isinstance(score, Mapping)):
            raise TypeError('score takes a Client or a Score for each name, as in {"teacher": Client(queue="teacher")}')
        for name in score or ():
            check_name("a name in score", name)
        self._grade, self._seconds = reward, reward_timeout
        self._scores = {name: one if isinstance(one, Score) else Score(one) for name, one in (score or {}).items()}
        self._score_jobs: dict[str, dict[Queue, set[str]]] = {}

    def __bool__(self) -> bool:
        return self._grade is not None or bool(self._scores)

    async def apply(self, queue: Queue, id: str, group: EndedGroup, loop: asyncio.AbstractEventLoop) -> EndedGroup:
        """Raises only for a fault that is not the group's. An asynchronous grader runs on `loop`."""
        if group.drop is not None:
            return group
        began = time.monotonic()
        group = await self._graded(queue, id, group, loop)
        took = time.monotonic() - began
        return group._replace(samples=[_graded_for(sample, took) for sample in group.samples])

    async def _graded(self, queue: Queue, id: str, group: EndedGroup, loop: asyncio.AbstractEventLoop) -> EndedGroup:
        grading = asyncio.create_task(self._rewards(queue, id, group, loop))
        scoring = {name: asyncio.create_task(self._scored(queue, id, group, name)) for name in self._scores}
        tasks: list[asyncio.Task[Any]] = [grading, *scoring.values()]
        try:
            await asyncio.gather(*tasks)
            for name, task in scoring.items():
                group = group._replace(value=with_scores(group.value, name, task.result()))
        except _GroupFailed as error:
            return _failed(group, Failure(*error.args))
        except (RedisUnavailable, QueueFull):
            raise
        except RollqError as error:
            return _failed(group, Failure("score_failed", str(error)))
        finally:
            await cancel_all(tasks)
        return group if (rewards := grading.result()) is None else _with_rewards(group, rewards)

    async def forget(self, queue: Queue, ids: list[str]) -> None:
        await queue.results.forget_rewards(ids if self._grade else [])
        for id in ids:
            for teacher, jobs in self._score_jobs.pop(id, {}).items():
                await teacher.jobs.purge(jobs, unless_held=True)

    async def explanation(self, queue: Queue) -> str:
        causes = {name: await self._teacher(queue, name).explanation() for name in self._scores}
        return "".join(f"; for {name!r}, {cause.removeprefix('; ')}" for name, cause in causes.items() if cause)

    def _teacher(self, queue: Queue, name: str) -> Queue:
        """The teacher's own client may belong to another event loop."""
        theirs = self._scores[name].client._queue
        return queue.sibling(theirs.name, theirs._url)

    async def _scored(self, queue: Queue, id: str, group: EndedGroup, name: str) -> list[Result]:
        teacher = self._teacher(queue, name)
        jobs = await score_jobs(self._scores[name], group.value, f"{id}:{name}{teacher.control.pin}")
        self._score_jobs.setdefault(id, {}).setdefault(teacher, set()).update(job.id for job in jobs)
        if len(self._score_jobs) > _REMEMBERED_GROUPS:
            del self._score_jobs[next(iter(self._score_jobs))]
        results = await run_privately(teacher, jobs, None)
        # A failure from before a restore is still known under its id, though its cause may be gone.
        if failed := [result.id for result in results if result.status != "done"]:
            await teacher.jobs.purge(failed)
            return await run_privately(teacher, jobs, None)
        return results

    async def _rewards(
        self, queue: Queue, id: str, group: EndedGroup, loop: asyncio.AbstractEventLoop
    ) -> list[float] | None:
        if self._grade is None:
            return None
        # A failed episode is not shown, so that a fault of the infrastructure cannot become a reward.
        sound = [sample for sample in group.samples if sample.error is None]
        shown = group.value if isinstance(group.value, Result) else [one for one in group.value if not one.error]
        mark = digest(
            repr(shown.meta) if isinstance(shown, Result) else [episode.reward for episode in shown],
            [(part.result.id, checksum(part.rollout.token_ids)) for one in sound for part in one.parts],
        )
        if group.is_inherited and (rewards := await queue.results.rewards(id, mark)) is not None:
            return rewards
        returned = await self._in_time(in_background(self._grade, shown))
        if inspect.isawaitable(returned):
            # What the grader uses, such as an HTTP client, may be bound to the trainer's event loop.
            returned = await on_loop(loop, self._in_time(returned))
        try:
            rewards = list(map(as_reward, flattened(returned)))
        except Exception as error:
            raise _GroupFailed("bad_reward", f"reward must return a list of numbers: {error}") from None
        if len(rewards) != len(sound):
            kind = "rollout" if isinstance(shown, Result) else "episode"
            raise _GroupFailed("bad_reward", f"reward gave {len(rewards)} numbers for {len(sound)} {kind}s")
        await queue.results.note_rewards(id, mark, rewards)
        return rewards

    async def _in_time(self, work: Awaitable[Any]) -> Any:
        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                return await work, None
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                log.debug("a grader raised", exc_info=True)
                return None, error

        task, left = asyncio.create_task(outcome()), self._seconds
        try:
            while not (await asyncio.wait([task], timeout=min(left, _TICK_SECONDS)))[0]:
                if (left := left - _TICK_SECONDS) <= 0:
                    late = f"reward had not returned after the reward_timeout of {self._seconds:g} s"
                    raise _GroupFailed("reward_timeout", late)
        finally:
            task.cancel()
        returned, error = task.result()
        if error is not None:
            raise _GroupFailed("reward_error", f"reward raised {describe(error)}")
        return returned


def _graded_for(sample: Rewardable, seconds: float) -> Rewardable:
    return sample._replace(seconds=sample.seconds._replace(grading=(sample.seconds.grading or 0) + seconds))


def _failed(group: EndedGroup, error: Failure) -> EndedGroup:
    samples = [sample._replace(reward=None, error=sample.error or error) for sample in group.samples]
    return EndedGroup(None, samples, "failed", error)


def _with_rewards(group: EndedGroup, rewards: list[float]) -> EndedGroup:
    given, value = iter(rewards), group.value
    samples = [sample if sample.error else sample._replace(reward=next(given)) for sample in group.samples]
    if isinstance(value, Result):
        rollouts = [replace(one, reward=reward) for one, reward in zip(value.rollouts, rewards, strict=True)]
        return group._replace(value=replace(value, rollouts=rollouts), samples=samples)
    for episode, sample in zip(value, samples, strict=True):
        episode.reward = sample.reward
    return group._replace(samples=samples)
