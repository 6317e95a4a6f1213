"""A prompt and all that followed it as one sequence: the common form of a rollout, a session and a branch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq.client.episodes.branches import Branch
from rollq_schemas.errors import RollqError
from rollq_schemas.results import Experts, Logprobs, Result, Rollout, Tokens

NOT_SAMPLED = -1

_Ranges = tuple[tuple[int, int], ...]
_Sampled = tuple[int, Rollout, bool]
"""Where a rollout begins in its sequence, the rollout, and whether a grammar constrained it."""


def rollouts_of(result: Result) -> list[Rollout]:
    """Raises unless the job is done, so that nobody trains on a part of a batch without knowing."""
    if result.status != "done":
        cause = f" ({result.error.code}: {result.error.message})" if result.error else ""
        raise RollqError(f"job {result.id!r} ended {result.status}{cause}; retry it or leave it out")
    return result.rollouts


@dataclass(frozen=True, eq=False)
class Trajectory:
    prompt_length: int
    token_ids: Tokens
    logprobs: Logprobs
    versions: NDArray[np.int64]
    """`NOT_SAMPLED` for the tokens that the caller gave."""
    experts: Experts | None = None
    """Rows for the leading positions: all that an engine has computed."""
    stale_spans: _Ranges = ()
    """The positions of the spans that were sampled over an older version's KV cache."""
    constrained_spans: _Ranges = ()

    @property
    def stale_cache(self) -> NDArray[np.bool_]:
        return self._marked(self.stale_spans)

    @property
    def constrained(self) -> NDArray[np.bool_]:
        return self._marked(self.constrained_spans)

    @classmethod
    def of(cls, token_ids: Tokens, turns: Sequence[_Sampled] = (), earlier_experts: Experts | None = None) -> Self:
        """Each turn's experts go on where those before it end."""
        logprobs, versions = np.zeros(len(token_ids), np.float32), np.full(len(token_ids), NOT_SAMPLED, np.int64)
        spans = [(at + span.start, at + span.end, span) for at, rollout, _ in turns for span in rollout.versions]
        for at, rollout, _ in turns:
            logprobs[at : at + rollout.token_count] = rollout.logprobs
        for start, end, span in spans:
            versions[start:end] = span.version
        routes = [rows for rows in (earlier_experts, *(turn[1].experts for turn in turns)) if rows is not None]
        return cls(
            turns[0][0] if turns else len(token_ids),
            token_ids,
            logprobs,
            versions,
            np.concatenate(routes) if len(routes) > 1 else next(iter(routes), None),
            tuple((start, end) for start, end, span in spans if span.stale_cache),
            tuple((at, at + rollout.token_count) for at, rollout, constrained in turns if constrained),
        )

    def with_given(self, token_ids: Tokens) -> "Trajectory":
        return self._joined(self.of(token_ids, (), self.experts))

    def with_sampled(self, rollout: Rollout, *, constrained: bool) -> "Trajectory":
        return self._joined(self.of(rollout.token_ids, [(0, rollout, constrained)], self.experts))

    def _joined(self, tail: "Trajectory") -> "Trajectory":
        def moved(ranges: _Ranges) -> _Ranges:
            return tuple((len(self.token_ids) + start, len(self.token_ids) + end) for start, end in ranges)

        return Trajectory(
            self.prompt_length,
            np.concatenate([self.token_ids, tail.token_ids]),
            np.concatenate([self.logprobs, tail.logprobs]),
            np.concatenate([self.versions, tail.versions]),
            tail.experts,
            self.stale_spans + moved(tail.stale_spans),
            self.constrained_spans + moved(tail.constrained_spans),
        )

    def _marked(self, ranges: _Ranges) -> NDArray[np.bool_]:
        marks = np.zeros(len(self.token_ids), bool)
        for start, end in ranges:
            marks[start:end] = True
        return marks


def of_branches(branches: list[Branch]) -> list[Trajectory]:
    """What a branch shares with an earlier one is given, not sampled, so a token counts in the loss once."""
    trajectories: list[Trajectory] = []
    homes: dict[str, Trajectory] = {}
    for branch in branches:
        first = branch.turns[0]
        source = homes.get(first.join.after[0]) if first.join and first.join.after else None
        earlier = None if source is None or source.experts is None else source.experts[: first.experts_start]
        trajectories.append(Trajectory.of(branch.token_ids, list(_with_new_experts(branch.turns)), earlier))
        homes |= dict.fromkeys((turn.id for turn in branch.turns), trajectories[-1])
    return trajectories


def _with_new_experts(turns: list[Result]) -> Iterator[_Sampled]:
    """The turns of a gateway's session are stored whole, so each repeats the rows of the one before."""
    covered = turns[0].experts_start
    for turn in turns:
        (rollout,) = turn.rollouts
        if (rows := rollout.experts) is not None:
            rollout = replace(rollout, experts=rows[covered - turn.experts_start :])
            covered = turn.experts_start + len(rows)
        yield len(turn.prompt_ids), rollout, turn.constrained
