"""One sample of a job: a chain of segments, each made by one engine under one set of weights.

This one record labels tokens with their versions, yields checkpoints, and is restored from them after a requeue.
"""

import os
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq_schemas.codec.checkpoints import Position, Tail
from rollq_schemas.codec.results import check_spans
from rollq_schemas.control import WeightVersion
from rollq_schemas.results import Rollout, Span, Tokens, TopLogprobs
from rollq_worker.engines.base import Generation, Rejected
from rollq_worker.engines.checks import check_logprobs

NOTHING = Rollout(token_ids=np.empty(0, np.int32), logprobs=np.empty(0, np.float32))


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


def concatenate(head: Rollout, tail: Rollout) -> Rollout:
    return _join(head, head.token_count, rows_of(head), tail)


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
        self.prompt: Tokens = NOTHING.token_ids
        """This is empty until the job's driver opens the sample."""
        self.kept = NOTHING
        """The part of the sample that is not in the engine."""
        self.generation: Generation | None = None
        self.lineage = self.prompt_checksum = self.stored_prompt = ""
        self.adapter: tuple[str, int] | None = None
        self.steps: list[int] = []
        """The counts of tokens at which a streamed response passed the sample on."""
        self.takes_checkpoints = True
        self._chain = ""
        self._switches: list[tuple[int, WeightVersion, bool]] = []
        """Where in the generation other weights took over, and whether they kept the cache."""
        self.forget_stored()

    @property
    def is_finished(self) -> bool:
        return self.kept.finish_reason != "abort"

    @property
    def is_stored_as_far_as_streamed(self) -> bool:
        """The token that ends a sample is stored only with its whole outcome, which may come a moment later."""
        return not (self.takes_checkpoints and self.steps) or self.steps[-1] <= self._stored[0]

    def count(self) -> int:
        return len(self.kept.token_ids) + (self.generation.count() if self.generation else 0)

    def spans(self) -> list[Span]:
        return self._labelled(NOTHING, self.generation.count() if self.generation else 0).versions

    def note_step(self, count: int) -> None:
        if count > (self.steps[-1] if self.steps else 0):
            self.steps.append(count)

    def restore(self, at: Position, tail: Rollout) -> None:
        """Apply a stored tail, unless a checkpoint before it never reached Redis."""
        kept = self.kept
        if at.token_start == 0:
            self.steps = []
        elif at.chain != self._chain or at.token_start > kept.token_count or at.row_start > rows_of(kept):
            return
        self.kept = _join(kept, at.token_start, at.row_start, tail)
        self._chain, self.lineage, self.adapter, self.stored_prompt = at.chain, at.lineage, at.adapter, at.prompt
        for count in at.steps:
            self.note_step(count)
        self._stored = (self.kept.token_count, rows_of(self.kept), len(self.steps), self.is_finished)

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
        self._chain, self.steps = "", []
        self.forget_stored()

    def forget_stored(self) -> None:
        # These are the tokens, expert rows and steps that checkpoints hold, and whether they hold the end.
        self._stored = (0, 0, 0, False)

    def begin(
        self, generation: Generation, weights: WeightVersion, adapter: tuple[str, int] | None, *, stale_cache: bool
    ) -> None:
        if len(self.kept.token_ids):
            self.kept = replace(self.kept, continued=self.kept.continued + 1)
        self.generation, self._switches = generation, [(0, weights, stale_cache)]
        self.lineage, self.adapter = weights.lineage, adapter

    def switch(self, weights: WeightVersion, *, stale_cache: bool) -> None:
        """The engine is frozen, and its next token will come from `weights`."""
        if self.generation is not None:
            self._switches.append((self.generation.count(), weights, stale_cache))

    def end(self, whole: Rollout) -> None:
        """The generation is over, and `whole` is what was kept together with what it made."""
        self.kept = self._labelled(whole, len(whole.token_ids) - len(self.kept.token_ids))
        self.generation, self._switches = None, []

    def unstored_tail(self) -> Tail | None:
        """What the next checkpoint must add. It then counts as stored."""
        (tokens, rows, steps, has_stored_end), kept = self._stored, self.kept
        has_news = self.count() != tokens or rows_of(kept) != rows or self.is_finished
        if has_stored_end or not (has_news and self.takes_checkpoints and len(self.prompt)):
            return None
        if kept.constrained is not None:
            # Its tokens get their flags only at its end, so the earlier ones are stored again.
            tokens = rows = steps = 0
        tail = _rest(kept, tokens, rows)
        if self.generation is not None:
            start = max(0, tokens - kept.token_count)
            new = self.generation.peek(start)
            tail = self._labelled(concatenate(tail, new), start + new.token_count)
        self._chain = self._chain or os.urandom(6).hex()
        self._stored = (tokens + tail.token_count, rows + rows_of(tail), len(self.steps), self.is_finished)
        at = Position(self.index, self._chain, tokens, rows, self.lineage, self.adapter)
        return replace(at, prompt=self.prompt_checksum, steps=self.steps[steps:]), tail

    def _labelled(self, rollout: Rollout, new_tokens: int) -> Rollout:
        """`rollout`, labelled with the spans of the kept tokens and of the generation's first `new_tokens`."""
        spans, offset = list(self.kept.versions), len(self.kept.token_ids)
        ends = [switch[0] for switch in self._switches[1:]] + [new_tokens]
        for (start, weights, stale_cache), next_switch in zip(self._switches, ends, strict=False):
            first, end = offset + start, offset + min(next_switch, new_tokens)
            if end > first:
                if spans and (spans[-1].weights_id, spans[-1].stale_cache) == (weights.weights_id, stale_cache):
                    first = spans.pop().start
                spans.append(Span(weights.version, weights.weights_id, first, end, stale_cache))
        return replace(rollout, versions=spans, continued=self.kept.continued, restarted=self.kept.restarted)
