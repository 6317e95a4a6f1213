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

So each sampled token counts once, after exactly the tokens that the model read before it. A turn that is not
to be trained on, such as a side call, is in no branch, and only lends its tokens to the turns that follow it.
"""

from collections.abc import Container, Iterable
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
    _scores: dict[str, tuple[int, float]] = field(default_factory=dict, repr=False)
    """Each turn's index in its episode, and its reward, by job."""
    _parent: "Branch | None" = field(default=None, repr=False)
    """It has the expert rows of this one's first tokens."""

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
    """`NOT_SAMPLED` for the tokens that this branch's turns did not sample."""
    loss_mask: NDArray[np.bool_]
    stale_cache: NDArray[np.bool_]
    constrained: NDArray[np.bool_]
    experts: Experts | None
    """Only the leading tokens have rows: those that an engine has routed."""
    turn: NDArray[np.int64]
    turn_reward: NDArray[np.float32]


def rollouts_of(result: Result) -> list[Rollout]:
    """Raises unless the job is done, so that nobody trains on a part of a batch without knowing."""
    if result.status != "done":
        cause = f" ({result.error.code}: {result.error.message})" if result.error else ""
        raise RollqError(f"job {result.id!r} ended {result.status}{cause}; retry it or leave it out")
    return result.rollouts


def branches_of(stored_turns: Iterable[Result], trained: Container[str] | None = None) -> list[Branch]:
    """Apply the rule to turns as they are stored, oldest first. The branches' turns have their whole prompts.

    A turn that is not among the `trained` gets a branch to itself, which the caller leaves out.
    """
    branch_of: dict[str | None, Branch] = {}
    for turn in stored_turns:
        branch, after = branch_of.get(_follows(turn)), _follows(turn)
        are_trained = trained is None or (turn.id in trained and after in trained)
        if branch is None or branch.turns[-1].id != after or _join(turn).rewritten or not are_trained:
            branch = Branch(_parent=branch)
        branch.turns.append(turn)
        branch_of[turn.id] = branch
    branches = list(dict.fromkeys(branch_of.values()))
    for branch in branches:
        _restore_prompts(branch, branch._parent.token_ids if branch._parent else NO_TOKENS)
    return branches


def trajectories_of(branches: Iterable[Branch]) -> list[Trajectory]:
    made: dict[Branch | None, Trajectory] = {}

    def trajectory(branch: Branch) -> Trajectory:
        line = [branch]
        while (parent := line[-1]._parent) is not None and parent not in made:
            line.append(parent)
        for one in reversed(line):
            made[one] = _trajectory(one, made[one._parent].experts if one._parent else None)
        return made[branch]

    return list(map(trajectory, branches))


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
    loss_mask, stale_cache, constrained = np.zeros((3, size), bool)
    numbers, rewards = np.full(size, NOT_SAMPLED, np.int64), np.zeros(size, np.float32)
    routed = branch.turns[0].experts_start if branch.turns else 0
    routes = [] if inherited is None else [inherited[:routed]]
    for number, turn in enumerate(branch.turns):
        (rollout,), start = turn.rollouts, len(turn.prompt_ids)
        reply = slice(start, start + rollout.token_count)
        logprobs[reply] = rollout.logprobs
        loss_mask[reply] = True if rollout.forced is None else ~rollout.forced
        constrained[reply] = False if rollout.constrained is None else rollout.constrained
        numbers[reply], rewards[reply] = branch._scores.get(turn.id, (number, 0))
        for span in rollout.versions:
            # A trainer of an adapter publishes only that, so the version of the base weights would never move.
            version = span.version if turn.adapter_version is None else turn.adapter_version
            versions[start + span.start : start + span.end] = version
            stale_cache[start + span.start : start + span.end] = span.stale_cache
        if rollout.experts is not None:
            # A turn that is stored whole repeats the rows of the turns before it.
            routes.append(rollout.experts[routed - turn.experts_start :])
            routed = turn.experts_start + len(rollout.experts)
    experts = np.concatenate(routes) if len(routes) > 1 else next(iter(routes), None)
    prompt_length = branch._prompt_length or (len(branch.turns[0].prompt_ids) if branch.turns else size)
    arrays = branch.token_ids, logprobs, versions, loss_mask, stale_cache, constrained, experts, numbers, rewards
    return Trajectory(prompt_length, *arrays)
