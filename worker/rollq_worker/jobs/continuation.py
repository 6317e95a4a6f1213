"""A job that goes on from an earlier turn: made whole for the engine, and cut to what is new for Redis."""

import numpy as np
from msgspec.structs import replace

from rollq_schemas.episodes import MESSAGES_FIELD, PREAMBLE_FIELDS, checksum
from rollq_schemas.jobs import ApiRequest, Job, Turn
from rollq_schemas.queue.conversations import Conversations, LostTurn, StoredTurn
from rollq_schemas.results import NO_TOKENS, Join, Result, Tokens
from rollq_worker.engines.base import Rejected
from rollq_worker.engines.joining import Earlier, Tokenizer, join


class Continuation:
    def __init__(self, job: Job, turn: Turn, conversations: Conversations) -> None:
        self.job, self.turn = job, turn
        self._conversations = conversations
        self._join = Join(after=turn.after)
        self._earlier_ids = NO_TOKENS
        self._earlier: list[StoredTurn] = []

    @property
    def shared(self) -> int:
        """How many of the prompt's first tokens are those of the earlier turn."""
        return self._join.shared

    async def fetch(self) -> None:
        if self.turn.after is None:
            return
        needs_messages = self.job.request is not None and not self.turn.whole
        try:
            self._earlier_ids, self._earlier = await self._conversations.up_to(
                self.turn.after, with_jobs=needs_messages
            )
        except LostTurn as error:
            if not self.turn.whole:
                raise Rejected("lost_turn", str(error)) from error
            self._join = Join(rewritten="Redis no longer holds the turn before it")

    def after_earlier_tokens(self, new: Tokens) -> Tokens:
        if self.turn.whole:
            return new
        self._join = replace(self._join, shared=len(self._earlier_ids))
        return np.concatenate([self._earlier_ids, new])

    def whole_request(self) -> ApiRequest:
        request = self.job.request
        assert request is not None
        if self.turn.whole or not self._earlier:
            return request
        try:
            jobs = [self.job, *(turn.job for turn in self._earlier if turn.job)]
            bodies = [job.request.body for job in jobs if job.request and isinstance(job.request.body, dict)]
            field = MESSAGES_FIELD[request.path]
            messages = [message for body in reversed(bodies) for message in body[field]]
            first = next(body for job, body in zip(jobs, bodies, strict=True) if not _inherits_preamble(job))
        except (KeyError, TypeError, ValueError, StopIteration) as error:
            raise Rejected("invalid_job", "its `turn` names a job that is no call of the same route") from error
        preamble = {name: first[name] for name in PREAMBLE_FIELDS if name in first}
        return replace(request, body=bodies[0] | preamble | {field: messages})

    def joined(self, rendered: Tokens, tokenizer: Tokenizer | None) -> Tokens:
        """The prompt for a request that the engine has rendered. This may be much work, and may run on a thread."""
        earlier = None
        if self._earlier:
            last = self._earlier[0]
            earlier = Earlier(self._earlier_ids, last.sampled, last.join.mark, last.text, last.ends_in_a_stop_token)
        prompt, shared, mark, rewritten = join(rendered, earlier, tokenizer, echoes=self.turn.echoes)
        self._join = replace(self._join, shared=shared, mark=mark, rewritten=rewritten or self._join.rewritten)
        return prompt

    def first_new_row(self, prompt: Tokens) -> int:
        """The earlier turn has the experts of the shared tokens, except for its last token, which was never routed."""
        return 0 if self.turn.whole else max(0, min(self._join.shared, len(self._earlier_ids) - 1, len(prompt) - 1))

    def stored(self, result: Result) -> Result:
        omitted = 0 if self.turn.whole else min(self._join.shared, len(result.prompt_ids))
        of_all = checksum(np.concatenate([result.prompt_ids, *(rollout.token_ids for rollout in result.rollouts)]))
        join = replace(self._join, omitted=omitted, checksum=of_all)
        cut = replace(result, prompt_ids=result.prompt_ids[omitted:], join=join)
        if result.status == "done" and len(result.rollouts) == 1:
            job = self.job if self.job.request and not self.turn.whole else None
            self._conversations.keep((result.id, of_all), cut, job)
        if self.job.request is None and omitted and not isinstance(self.job.prompt, str | list):
            return replace(cut, prompt_ids=NO_TOKENS, join=replace(join, in_job=True))
        return cut


def _inherits_preamble(job: Job) -> bool:
    return job.turn is not None and job.turn.same_preamble
