"""A prompt and all that followed it as one sequence: the common form of a rollout and of a session."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollq_schemas.errors import RollqError
from rollq_schemas.results import Experts, Logprobs, Result, Rollout, Tokens

NOT_SAMPLED = -1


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
    stale_spans: tuple[tuple[int, int], ...] = ()
    """The positions of the spans that were sampled over an older version's KV cache."""

    @property
    def stale_cache(self) -> NDArray[np.bool_]:
        marks = np.zeros(len(self.token_ids), bool)
        for start, end in self.stale_spans:
            marks[start:end] = True
        return marks

    @classmethod
    def begin(cls, prompt: Tokens) -> Self:
        return cls(len(prompt), prompt, np.zeros(len(prompt), np.float32), np.full(len(prompt), NOT_SAMPLED, np.int64))

    def with_given(self, token_ids: Tokens) -> "Trajectory":
        return self._joined(self.begin(token_ids), self.experts)

    def with_sampled(self, rollout: Rollout) -> "Trajectory":
        versions = np.full(rollout.token_count, NOT_SAMPLED, np.int64)
        for span in rollout.versions:
            versions[span.start : span.end] = span.version
        experts = rollout.experts
        if self.experts is not None and experts is not None:
            experts = np.concatenate([self.experts, experts])
        stale = tuple((span.start, span.end) for span in rollout.versions if span.stale_cache)
        return self._joined(Trajectory(0, rollout.token_ids, rollout.logprobs, versions, None, stale), experts)

    def _joined(self, tail: "Trajectory", experts: Experts | None) -> "Trajectory":
        offset = len(self.token_ids)
        return Trajectory(
            self.prompt_length,
            np.concatenate([self.token_ids, tail.token_ids]),
            np.concatenate([self.logprobs, tail.logprobs]),
            np.concatenate([self.versions, tail.versions]),
            experts,
            self.stale_spans + tuple((offset + start, offset + end) for start, end in tail.stale_spans),
        )
