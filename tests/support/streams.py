"""The two kinds of stream behind one face, for what must hold for both. A task is a dict with `id` and `tokens`."""

import pytest

from rollq import EpisodeStream, Job, Result, RolloutStream, Sampling
from tests.support.agents import user

both_kinds = pytest.mark.parametrize("kind", ["jobs", "episodes"])


async def _solve(episode, task):
    await episode.chat([user(f"task {task['id']}")], max_tokens=task.get("tokens", 3))
    return task.get("reward", 0.0)


def stream_over(kind, client, tasks, **options):
    options = {"batch_size": 2, "max_staleness": 1, "timeout": 60} | options
    if kind == "episodes":
        return EpisodeStream(client, tasks, _solve, group_size=2, **options)
    jobs = (
        Job(prompt=f"task {task['id']}", n=2, sampling=Sampling(max_tokens=task.get("tokens", 3)), meta=task)
        for task in tasks
    )
    return RolloutStream(client, jobs, **options)


def numbered(count, **fields):
    return [{"id": index, **fields} for index in range(count)]


def task_of(group):
    return group.meta if isinstance(group, Result) else group[0].task


def ids(groups):
    return [task_of(group)["id"] for group in groups]


def results_of(group):
    return [group] if isinstance(group, Result) else [turn for episode in group for turn in episode.turns]


def versions_of(groups):
    results = [result for group in groups for result in results_of(group)]
    return {span.version for result in results for rollout in result.rollouts for span in rollout.versions}
