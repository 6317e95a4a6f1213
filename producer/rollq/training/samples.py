"""A group as the archive and the metrics see it, whether it is a job's rollouts or a task's episodes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rollq_schemas.codec.jobs import plain
from rollq_schemas.episodes import MadeBy
from rollq_schemas.jobs import Job
from rollq_schemas.results import Failure, Result, Rollout


class Generated(NamedTuple):
    """One rollout, or one turn of an episode."""

    result: Result
    rollout: Rollout
    prompt: Any = None
    """Text or messages, where the stream has them."""
    prompt_start: int = 0
    """The tokens before this one are those of the earlier turns of its branch."""
    branch: int | None = None
    reward: float | None = None
    """The turn's own."""
    is_side_call: bool = False


class Seconds(NamedTuple):
    """The time that a sample has spent outside its jobs. None where that is not known."""

    held_back: float = 0.0
    """Its agent waited this long for room in the fleet before it started."""
    tools: float | None = None
    grading: float | None = None


class Rewardable(NamedTuple):
    """What gets one reward: a rollout, or an episode."""

    group: str
    number: int | None
    """None stands for a whole group that was dropped before it had any rollout or episode to show."""
    meta: Any
    made_by: set[MadeBy]
    parts: list[Generated]
    episode: str | None = None
    reward: float | None = None
    error: Failure | None = None
    truncated: str | None = None
    info: dict[str, Any] | None = None
    seconds: Seconds = Seconds()
    prompt: Any = None
    """Only a job without any parts has it here."""
    staleness: int | None = None
    """The stream sets this and the fields below, as it yields or drops the group."""
    environment: str | None = None
    dropped: str | None = None


def whole_group(id: str, item: Any, error: Failure | None) -> Rewardable:
    meta, prompt = (item.meta, readable_prompt(item)) if isinstance(item, Job) else (item, None)
    return Rewardable(id, None, meta, set(), [], error=error, prompt=prompt)


def readable_prompt(job: Job) -> Any:
    if job.request is not None:
        return job.request.body if isinstance(job.request.body, dict) else None
    prompt = plain(job.prompt)
    return prompt if isinstance(prompt, str) or (prompt and isinstance(prompt[0], dict)) else None


def flattened(numbers: Any) -> list[Any]:
    """The values of nested lists, arrays or tensors."""
    value = plain(list(numbers) if isinstance(numbers, Iterator) else numbers)
    return [one for item in value for one in flattened(item)] if isinstance(value, list) else [value]
