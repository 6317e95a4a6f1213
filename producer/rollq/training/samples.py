"""A batch that a stream has yielded, in one form for rollouts and episodes. The metrics and the archive read it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rollq.client.episodes.episode import Episode
from rollq_schemas.codec.containers import is_missing, plain
from rollq_schemas.results import Failure, Result, Rollout
from rollq_schemas.text import printable


class Generated(NamedTuple):
    """One rollout, or one turn of an episode."""

    result: Result
    rollout: Rollout
    prompt: Any = None
    """Text or messages, where the stream has them."""
    prompt_start: int = 0
    """The tokens before this one are those of the earlier turns of its branch."""
    branch: int | None = None


class Sample(NamedTuple):
    """What gets one reward: a rollout, or an episode."""

    group: str
    number: int
    meta: Any
    staleness: int
    parts: list[Generated]
    episode: str | None = None
    reward: float | None = None
    error: Failure | None = None


def turns_of(episode: Episode, messages: dict[str, list[Any]] | None) -> list[Generated]:
    """Without `messages` the turns are only counted, so their prompts are not put together."""
    if messages is None:
        return [Generated(turn := episode._stored[entry.job], turn.rollouts[0]) for entry in episode._entries]
    found = {}
    for number, branch in enumerate(episode.branches):
        start = 0
        for turn in branch.turns:
            found[turn.id] = Generated(turn, turn.rollouts[0], messages.get(turn.id), start, number)
            start = len(turn.prompt_ids) + turn.rollouts[0].token_count
    return [found[turn.id] for turn in episode.turns]


def with_rewards(samples: list[Sample], rewards: Iterable[Any]) -> list[Sample]:
    try:
        flat = [None if one is None or is_missing(one) else float(one) for one in _flat(plain(_listed(rewards)))]
    except (TypeError, ValueError):
        raise ValueError(f"rewards must be numbers, in lists or an array, not {printable(repr(rewards), 80)}") from None
    if len(flat) != len(samples):
        kind = "episode, failed ones included" if samples[0].episode else "rollout"
        raise ValueError(f"the last batch needs {len(samples):,} rewards, one for each {kind}, and got {len(flat):,}")
    return [sample._replace(reward=reward) for sample, reward in zip(samples, flat, strict=True)]


def _listed(rewards: Iterable[Any]) -> Any:
    return list(rewards) if isinstance(rewards, Iterator) else rewards


def _flat(value: Any) -> list[Any]:
    return [one for item in value for one in _flat(item)] if isinstance(value, list) else [value]
