"""The sequences of a batch with their rewards and scores, checked as a whole before any array is built.

Every rank of a trainer runs these checks on all sequences, so a bad batch raises on all ranks and hangs none.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollq.episodes.episode import Episode, as_reward
from rollq.episodes.rows import Branch, rollouts_of
from rollq.episodes.session import Session
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import RollqError
from rollq_schemas.results import Result, Scores

Group = Result | Session | Episode | Sequence[Episode]
FILLER = -1


@dataclass(eq=False)
class Row:
    """One sequence. The defaults are those of a filler, which has no sampled token."""

    branch: Branch
    name: str = "a filler"
    index: int = FILLER
    group: int = FILLER
    episode: int = FILLER
    reward: float | None = None
    advantage: float = 0
    scores: dict[str, list[Scores]] = field(default_factory=dict)
    """The parts of each score, which together cover the sampled tokens in order."""

    @property
    def images(self) -> list[bytes]:
        return self.branch.turns[-1].images if self.branch.turns else []


@dataclass(frozen=True)
class Contents:
    """What a batch holds. All its micro-batches have the same fields, whichever rows they get."""

    rows: list[Row]
    loss_tokens: int
    has_rewards: bool
    top_k: dict[str, int]
    """For each name of a score, how many top tokens it has."""
    experts: tuple[tuple[int, ...], np.dtype[Any]] | None
    """The shape and the type of one token's experts."""
    model_type: str | None


def contents_of(groups: Iterable[Group], scores: Mapping[str, Sequence[Scores]] | None, processor: Any) -> Contents:
    rows = _rows_of(groups)
    if not rows:
        raise ValueError("there is nothing to collate; give a result, a session, or a sound episode with a turn")
    _check_all_or_none(rows, [row.reward is not None for row in rows], "reward", "finish its episode or reward it")
    for row in rows:
        _check_media(row, processor)
    _add_scores(rows, scores or {})
    turns = [turn for row in rows for turn in row.branch.turns]
    rollouts = [turn.rollouts[0] for turn in turns]
    return Contents(
        rows,
        loss_tokens=sum(one.token_count - (0 if one.forced is None else int(one.forced.sum())) for one in rollouts),
        has_rewards=rows[0].reward is not None,
        top_k={name: _top_k(rows, name) for name in sorted({name for row in rows for name in row.scores})},
        experts=_experts_of(rows),
        model_type=next((turn.model_type for turn in turns), None),
    )


def attempts_of(item: object) -> Iterator[tuple[list[Branch], Episode | None]]:
    """The branches of each rollout, session or episode in `item`."""
    if isinstance(item, Session):
        yield [item._branch()], None
    elif isinstance(item, Result):
        for rollout in rollouts_of(item):
            yield [Branch.of(item, rollout)], None
    else:
        for episode in item if isinstance(item, list | tuple) else [item]:
            if not isinstance(episode, Episode):
                raise TypeError(f"collate takes results and sessions, or episodes, not {type(item).__name__}")
            is_left_out = episode.status == "failed" and episode.reward is None
            yield [] if is_left_out else episode.branches, episode


def _rows_of(groups: Iterable[Group]) -> list[Row]:
    rows, rewards = list[Row](), defaultdict[int, list[float]](list)
    attempts = [(group, item, *attempt) for group, item in enumerate(groups) for attempt in attempts_of(item)]
    for number, (group, item, branches, episode) in enumerate(attempts):
        source, reward = "a session", None
        if episode is not None:
            source, reward = f"episode {episode.id!r}", episode.reward
        elif isinstance(item, Result):
            (rollout,) = branches[0].turns[0].rollouts
            source, reward = f"job {item.id!r}", rollout.reward
            if item.experts_start and rollout.experts is not None:
                lack = f"{source} lacks its first {item.experts_start} expert rows"
                raise RollqError(f"{lack}; collate its Session or its episode")
        if reward is not None:
            # An episode counts once toward its group's mean, however many branches it has.
            rewards[group].append(reward := as_reward(reward))
        for branch in branches:
            rows.append(
                Row(branch, f"sequence {len(rows)} ({source}, group {group})", len(rows), group, number, reward)
            )
    means = {group: statistics.mean(values) for group, values in rewards.items()}
    for row in rows:
        row.advantage = 0 if row.reward is None else row.reward - means[row.group]
    return rows


def _check_all_or_none(rows: list[Row], has_it: list[bool], what: str, remedy: str) -> None:
    if any(has_it) and not all(has_it):
        lack = f"{rows[has_it.index(False)].name} has no {what}, though {sum(has_it)} of {len(rows)} sequences do"
        raise RollqError(f"{lack}; {remedy}, or leave it out")


def _check_media(row: Row, processor: Any) -> None:
    if others := sorted({kind for turn in row.branch.turns for kind in turn.other_media}):
        raise RollqError(f"the model read {' and '.join(others)} in {row.name}, which no result holds; leave it out")
    if row.images and processor is None:
        raise RollqError(f"{row.name} has images; pass processor=AutoProcessor.from_pretrained(MODEL)")


def _add_scores(rows: list[Row], given: Mapping[str, Sequence[Scores]]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError('scores takes names, as in scores={"teacher": await client.score(groups)}')
    for row in rows:
        for turn in row.branch.turns:
            for name, part in turn.rollouts[0].scores.items():
                row.scores.setdefault(name, []).append(part)
    for name, parts in given.items():
        if len(parts) != len(rows):
            raise RollqError(f"scores[{name!r}] has {len(parts)} entries for {len(rows)} sequences; score these groups")
        for row, part in zip(rows, parts, strict=True):
            if part.checksum and part.checksum != checksum(row.branch.token_ids):
                raise RollqError(f"scores[{name!r}] is not that of {row.name}; score these groups, in this order")
            row.scores[name] = [part]


def _top_k(rows: list[Row], name: str) -> int:
    """Also checks that the score covers every sampled token."""
    _check_all_or_none(rows, [name in row.scores for row in rows], f"score {name!r}", "score it too")
    for row in rows:
        scored = sum(len(part.logprobs) for part in row.scores[name])
        if scored != (sampled := sum(turn.rollouts[0].token_count for turn in row.branch.turns)):
            raise RollqError(
                f"the score {name!r} covers {scored} tokens of {row.name}, which has {sampled} sampled ones; "
                "score the groups that you collate, in the same order"
            )
    sizes = {0 if part.top_ids is None else part.top_ids.shape[1] for row in rows for part in row.scores[name]}
    if len(sizes) > 1:
        raise RollqError(f"the score {name!r} has the top_k values {sorted(sizes)}; score all sequences with one")
    return sizes.pop()


def _experts_of(rows: list[Row]) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    firsts = [row.branch.turns[0].rollouts[0].experts if row.branch.turns else None for row in rows]
    routes = [experts for experts in firsts if experts is not None]
    if not routes:
        return None
    if len(routes) < len(rows) or len({experts.shape[1:] for experts in routes}) > 1:
        raise RollqError(
            f"{len(routes)} of {len(rows)} sequences have experts, but all need them in one shape; "
            "set Job.experts to True or False, and collate one model's rollouts at a time"
        )
    # torch can do little with uint16.
    return routes[0].shape[1:], np.dtype(np.uint8 if routes[0].dtype == np.uint8 else np.int16)
