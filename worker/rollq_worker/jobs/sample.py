"""One sample of a job: a chain of segments, each made by one engine under one set of weights."""

import os
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq_schemas.codec.checkpoints import Place, Tail
from rollq_schemas.codec.results import check_spans
from rollq_schemas.control import Publication
from rollq_schemas.results import Rollout, Span, TopLogprobs
from rollq_worker.engines.base import Generation, Rejected
from rollq_worker.engines.checks import check_logprobs

NOTHING = Rollout(token_ids=np.empty(0, np.int32), logprobs=np.empty(0, np.float32))


def identity(adapter: Publication | None) -> tuple[str, int] | None:
    return None if adapter is None else (adapter.weights_id, adapter.version)


def timed(outcome: Rollout, waited: float) -> Rollout:
    total = outcome.timing.total
    rate = len(outcome.token_ids) / total if total else None
    return replace(outcome, timing=replace(outcome.timing, redis_queue=waited, tokens_per_second=rate))


def rows_of(rollout: Rollout) -> int:
    return 0 if rollout.experts is None else len(rollout.experts)


def _joined(head: NDArray[Any] | None, count: int, tail: NDArray[Any] | None) -> Any:
    if head is None or count == 0:
        return tail
    return head[:count] if tail is None else np.concatenate([head[:count], tail])


def _join(head: Rollout, tokens: int, rows: int, tail: Rollout) -> Rollout:
    """`tail`, after the first `tokens` tokens and `rows` expert rows of `head`."""
    if tokens == rows == 0:
        return tail
    top, tail_top = head.top_logprobs, tail.top_logprobs
    return replace(
        tail,
        token_ids=_joined(head.token_ids, tokens, tail.token_ids),
        logprobs=_joined(head.logprobs, tokens, tail.logprobs),
        experts=_joined(head.experts, rows, tail.experts),
        top_logprobs=top
        and TopLogprobs(
            _joined(top.token_ids, tokens, tail_top.token_ids if tail_top else None),
            _joined(top.logprobs, tokens, tail_top.logprobs if tail_top else None),
        ),
    )


def _rest(rollout: Rollout, tokens: int, rows: int) -> Rollout:
    top = rollout.top_logprobs
    return replace(
        rollout,
        token_ids=rollout.token_ids[tokens:],
        logprobs=rollout.logprobs[tokens:],
        experts=None if rollout.experts is None else rollout.experts[rows:],
        top_logprobs=top and TopLogprobs(top.token_ids[tokens:], top.logprobs[tokens:]),
    )


class Sample:
    def __init__(self, index: int) -> None:
        self.index = index
        self.kept = NOTHING
        """The part of the sample that is not in the engine."""
        self.lineage = ""
        self.adapter: tuple[str, int] | None = None
        self.generation: Generation | None = None
        self._chain = ""
        self._switches: list[tuple[int, Publication, bool]] = []
        """Where in the generation other weights took over, and whether they kept the cache."""
        self._stored = (0, 0, False)

    @property
    def is_finished(self) -> bool:
        return self.kept.finish_reason != "abort"

    def count(self) -> int:
        return len(self.kept.token_ids) + (self.generation.count() if self.generation else 0)

    def spans(self) -> list[Span]:
        return self._labelled(NOTHING, self.generation.count() if self.generation else 0).versions

    def restore(self, place: Place, tail: Rollout) -> None:
        """Apply a stored tail, unless a checkpoint before it never reached Redis."""
        kept, fresh = self.kept, place.token_start == 0
        if fresh or (
            place.chain == self._chain and place.token_start <= len(kept.token_ids) and place.row_start <= rows_of(kept)
        ):
            self.kept = _join(kept, place.token_start, place.row_start, tail)
            self._chain, self.lineage, self.adapter = place.chain, place.lineage, place.adapter
            self._stored = (len(self.kept.token_ids), rows_of(self.kept), self.is_finished)

    def is_sound(self, vocab_size: int) -> bool:
        """Whether what was restored could have come from an engine."""
        try:
            check_spans(self.kept)
            check_logprobs(self.kept)
        except (Rejected, ValueError):
            return False
        return bool(0 <= self.kept.token_ids.min(initial=0) <= self.kept.token_ids.max(initial=0) < vocab_size)

    def restart(self) -> None:
        self.kept = replace(NOTHING, continued=self.kept.continued, restarted=self.kept.restarted + 1)
        self._chain = ""
        self.forget_stored()

    def forget_stored(self) -> None:
        self._stored = (0, 0, False)

    def begin(
        self, generation: Generation, weights: Publication, adapter: Publication | None, *, stale_cache: bool = False
    ) -> None:
        if len(self.kept.token_ids):
            self.kept = replace(self.kept, continued=self.kept.continued + 1)
        self.generation, self._switches = generation, [(0, weights, stale_cache)]
        self.lineage, self.adapter = weights.lineage, identity(adapter)

    def switch(self, weights: Publication, *, stale_cache: bool) -> None:
        """The engine is frozen, and its next token will come from `weights`."""
        if self.generation is not None:
            self._switches.append((self.generation.count(), weights, stale_cache))

    def joined(self, outcome: Rollout) -> Rollout:
        return _join(self.kept, len(self.kept.token_ids), rows_of(self.kept), outcome)

    def absorb(self, whole: Rollout, new_tokens: int) -> None:
        self.kept = self._labelled(whole, new_tokens)
        self.generation, self._switches = None, []

    def unstored_tail(self) -> Tail | None:
        """What the next checkpoint must add. It then counts as stored."""
        tokens, rows, finished = self._stored
        kept = self.kept
        if finished or (self.count() == tokens and rows_of(kept) == rows and not self.is_finished):
            return None
        tail = _rest(kept, tokens, rows)
        if self.generation is not None:
            start = max(0, tokens - len(kept.token_ids))
            new = self.generation.peek(start)
            tail = self._labelled(_join(tail, len(tail.token_ids), rows_of(tail), new), start + len(new.token_ids))
        self._chain = self._chain or os.urandom(6).hex()
        self._stored = (tokens + len(tail.token_ids), rows + rows_of(tail), self.is_finished)
        return Place(self.index, self._chain, tokens, rows, self.lineage, self.adapter), tail

    def _labelled(self, rollout: Rollout, new_tokens: int) -> Rollout:
        """`rollout`, labelled with the spans of the kept tokens and of the generation's first `new_tokens`."""
        spans, offset = list(self.kept.versions), len(self.kept.token_ids)
        ends = [*(at for at, *_ in self._switches[1:]), new_tokens]
        for (start, weights, stale_cache), next_switch in zip(self._switches, ends, strict=False):
            first, end = offset + start, offset + min(next_switch, new_tokens)
            if end > first:
                if spans and (spans[-1].weights_id, spans[-1].stale_cache) == (weights.weights_id, stale_cache):
                    first = spans.pop().start
                spans.append(Span(weights.version, weights.weights_id, first, end, stale_cache))
        return replace(rollout, versions=spans, continued=self.kept.continued, restarted=self.kept.restarted)
