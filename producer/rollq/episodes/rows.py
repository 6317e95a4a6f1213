"""The one rule that merges turns into training rows, for episodes, sessions and single rollouts.

A turn continues a branch if it follows that branch's last turn, and its prompt begins with all of that turn's tokens.
Any other turn starts a new branch. Each branch is one row, whose loss covers only the replies of its own turns.

In this example, capitals are given tokens and small letters are sampled ones:

    turn  follows  prompt     reply  branch
    1              A          a      1
    2     1        A a B      b      1
    3     1        A a C      c      2, because turn 1 is no longer the last of its branch
    4     2        A B b D    d      3, because the chat template dropped the first reply

    row   tokens       in the loss
    1     A a B b      a, b
    2     A a C c      c
    3     A B b D d    d

So each sampled token counts once, after exactly the tokens that the model read before it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq_schemas.errors import RollqError
from rollq_schemas.results import NO_TOKENS, Experts, Join, Logprobs, Result, Rollout, Tokens

NOT_SAMPLED = -1


@dataclass(eq=False)
class Branch:
    """Turns of which each continues the tokens of the one before."""

    reason: str | None = None
    """Why its first turn continues no other branch. It is None for the episode's first."""
    turns: list[Result] = field(default_factory=list, repr=False)
    token_ids: Tokens = field(default_factory=lambda: NO_TOKENS, repr=False)
    """The whole row. Each turn's `prompt_ids` is a view of it."""
    _prompt_length: int | None = field(default=None, repr=False)
    """Where `split` padding divides the row, if not at its first reply."""

    @classmethod
    def of(cls, result: Result, rollout: Rollout) -> Self:
        """One rollout, as a conversation of one turn."""
        prompt = result.prompt_ids if rollout.prompt_ids is None else rollout.prompt_ids
        turn = replace(result, prompt_ids=prompt, rollouts=[rollout])
        return cls(None, [turn], np.concatenate([prompt, rollout.token_ids]))


class Trajectory(NamedTuple):
    """A branch as arrays with one entry for each token."""

    prompt_length: int
    token_ids: Tokens
    logprobs: Logprobs
    versions: NDArray[np.int64]
    """`NOT_SAMPLED` for the tokens that are not in the loss."""
    stale_cache: NDArray[np.bool_]
    constrained: NDArray[np.bool_]
    experts: Experts | None
    """Only the leading tokens have rows: those that an engine has routed."""


def rollouts_of(result: Result) -> list[Rollout]:
    """Raises unless the job is done, so that nobody trains on a part of a batch without knowing."""
    if result.status != "done":
        cause = f" ({result.error.code}: {result.error.message})" if result.error else ""
        raise RollqError(f"job {result.id!r} ended {result.status}{cause}; retry it or leave it out")
    return result.rollouts


def branches_of(stored_turns: Iterable[Result]) -> list[Branch]:
    """Apply the rule to turns as they are stored, oldest first. The branches' turns have their whole prompts."""
    branch_of: dict[str | None, Branch] = {}
    for turn in stored_turns:
        branch = branch_of.get(_follows(turn))
        if branch is None or branch.turns[-1].id != _follows(turn) or _join(turn).rewritten:
            branch = Branch()
        branch.turns.append(turn)
        branch_of[turn.id] = branch
    branches = list(dict.fromkeys(branch_of.values()))
    for branch in branches:
        parent = branch_of.get(_follows(branch.turns[0]))
        _restore_prompts(branch, parent.token_ids if parent else NO_TOKENS)
    return branches


def trajectories_of(branches: Iterable[Branch]) -> list[Trajectory]:
    """A branch takes the expert rows of its first tokens from the earlier branch that it forked from."""
    trajectories: list[Trajectory] = []
    experts_of: dict[str | None, Experts | None] = {}
    for branch in branches:
        inherited = experts_of.get(_follows(branch.turns[0])) if branch.turns else None
        trajectories.append(_trajectory(branch, inherited))
        experts_of |= dict.fromkeys((turn.id for turn in branch.turns), trajectories[-1].experts)
    return trajectories


def _join(turn: Result) -> Join:
    return turn.join or Join()


def _follows(turn: Result) -> str | None:
    return after[0] if (after := _join(turn).after) else None


def _restore_prompts(branch: Branch, parent_tokens: Tokens) -> None:
    parts = [parent_tokens[: _join(branch.turns[0]).omitted]]
    length = len(parts[0])
    for turn in branch.turns:
        parts += (turn.prompt_ids[length - _join(turn).omitted :], turn.rollouts[0].token_ids)
        length += len(parts[-2]) + len(parts[-1])
    branch.token_ids = np.concatenate(parts)
    branch.token_ids.flags.writeable = False
    for index, turn in enumerate(branch.turns):
        prompt = branch.token_ids[: _join(turn).omitted + len(turn.prompt_ids)]
        branch.turns[index] = replace(turn, prompt_ids=prompt, join=replace(_join(turn), omitted=0))


def _trajectory(branch: Branch, inherited: Experts | None) -> Trajectory:
    size = len(branch.token_ids)
    logprobs, versions = np.zeros(size, np.float32), np.full(size, NOT_SAMPLED, np.int64)
    stale_cache, constrained = np.zeros(size, bool), np.zeros(size, bool)
    routed = branch.turns[0].experts_start if branch.turns else 0
    routes = [] if inherited is None else [inherited[:routed]]
    for turn in branch.turns:
        (rollout,), start = turn.rollouts, len(turn.prompt_ids)
        logprobs[start : start + rollout.token_count] = rollout.logprobs
        constrained[start : start + rollout.token_count] = turn.constrained
        for span in rollout.versions:
            versions[start + span.start : start + span.end] = span.version
            stale_cache[start + span.start : start + span.end] = span.stale_cache
        if rollout.experts is not None:
            # A turn that is stored whole repeats the rows of the turns before it.
            routes.append(rollout.experts[routed - turn.experts_start :])
            routed = turn.experts_start + len(rollout.experts)
    experts = np.concatenate(routes) if len(routes) > 1 else next(iter(routes), None)
    prompt_length = branch._prompt_length or len(branch.turns[0].prompt_ids)
    return Trajectory(prompt_length, branch.token_ids, logprobs, versions, stale_cache, constrained, experts)
