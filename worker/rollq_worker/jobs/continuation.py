"""A job that follows an earlier turn: made whole for the engine, and cut to what is new for Redis.

A turn's prompt must contain the very tokens that the model sampled earlier. For token ids that is a concatenation.
For messages, `joining.py` puts them back into what the engine has rendered.
"""

from typing import Any

import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.images import image_digest, name_of, texts_in, with_swapped_files
from rollq_schemas.control import WeightVersion
from rollq_schemas.episodes import MESSAGES_FIELD, PREAMBLE_FIELDS, checksum
from rollq_schemas.jobs import ApiRequest, Job, Turn
from rollq_schemas.queue.conversations import Conversations, LostTurn, StoredTurn, files_of_job
from rollq_schemas.results import NO_TOKENS, Join, Result, Tokens
from rollq_worker.engines.base import Rejected, Shown, Tokenizer
from rollq_worker.jobs.joining import join


class Continuation:
    def __init__(self, job: Job, turn: Turn, conversations: Conversations) -> None:
        self.job, self.turn = job, turn
        self._conversations = conversations
        self._join = Join(after=turn.after)
        self._earlier: StoredTurn | None = None
        self._earlier_jobs: list[Job] = []
        self._earlier_images: list[bytes] = []
        self._needs_messages = job.request is not None and not turn.whole

    @property
    def shared(self) -> int:
        """How many of the prompt's first tokens are those of the earlier turn."""
        return self._join.shared

    async def fetch(self) -> None:
        if (after := self.turn.after) is None:
            return
        try:
            self._earlier, self._earlier_jobs = await self._conversations.up_to(after, with_jobs=self._needs_messages)
            if self.job.request is None and not self.turn.whole:
                self._earlier_images = await self._conversations.images_up_to(after)
        except LostTurn as error:
            if not self.turn.whole:
                raise Rejected("lost_turn", str(error)) from error
            self._join = Join(rewritten="Redis no longer holds the turn before it")

    @property
    def follows_tokens(self) -> bool:
        return not self.turn.whole and self._earlier is not None

    def after_earlier_tokens(self, new: Tokens) -> Job:
        """The job with its whole prompt, and all its images."""
        assert self._earlier is not None
        self._join = replace(self._join, shared=len(self._earlier.token_ids))
        images = [*self._earlier_images, *(self.job.images or ())]
        return replace(self.job, prompt=np.concatenate([self._earlier.token_ids, new]), images=images)

    def whole_request(self) -> ApiRequest:
        request, jobs = self.job.request, [self.job, *self._earlier_jobs]
        assert request is not None
        if not self._earlier_jobs:
            return request
        try:
            bodies: list[Any] = [job.request and job.request.body for job in jobs]
            turns, messages = [job.turn or Turn() for job in jobs], list[Any]()
            for job, body, turn in reversed(list(zip(jobs, bodies, turns, strict=True))):
                del messages[len(messages) if turn.kept is None else turn.kept :]
                messages += body[field := MESSAGES_FIELD[job.request.path if job.request else ""]]
            source = next(body for body, turn in zip(bodies, turns, strict=True) if not turn.same_preamble)
            whole = "".join(messages) if isinstance(bodies[0][field], str) else messages
        except (KeyError, TypeError, StopIteration) as error:
            raise Rejected("invalid_job", "its `turn` names a job that is no call of an episode") from error
        if texts := {name_of(text): text for text in texts_in(bodies[1:])}:
            whole = with_swapped_files(whole, lambda text: texts.get(text, text))
        preamble = {name: source[name] for name in PREAMBLE_FIELDS if name in source}
        return replace(request, body=bodies[0] | preamble | {field: whole})

    def joined(self, rendered: Tokens, tokenizer: Tokenizer | None, shown: Shown) -> Tokens:
        """The prompt for a request that the engine has rendered. This may be much work, and may run on a thread."""
        body = self.job.request.body if self.job.request else None
        if isinstance(body, dict) and isinstance(body.get("prompt"), list):
            # Token ids are the agent's own choice, so they stay as they are.
            tokenizer = None
        # Images of one size have the same tokens, so a turn with another image shares nothing with the earlier one.
        changed = self._earlier and _changed_image(self._earlier, shown)
        prompt, found = join(
            rendered, None if changed else self._earlier, tokenizer, echoes=self.turn.echoes, body=body
        )
        rewritten = changed or found.rewritten or self._join.rewritten
        self._join = replace(found, after=self._join.after, rewritten=rewritten)
        return prompt

    def needs_all_rows(self, weights: WeightVersion, adapter: WeightVersion | None) -> bool:
        """A new branch must not take the experts of its first tokens from other weights than its own."""
        ids = {one.weights_id for one in (weights, adapter) if one}
        is_new_branch = self._join.rewritten is not None or self.turn.forks
        return self._earlier is not None and is_new_branch and self._earlier.routed_by != ids

    def first_new_row(self, prompt: Tokens) -> int:
        """The earlier turn has the experts of the shared tokens, except for its last token, which was never routed."""
        if self.turn.whole or self._earlier is None:
            return 0
        return max(0, min(self.shared, len(self._earlier.token_ids) - 1, len(prompt) - 1))

    def stored(self, result: Result) -> Result:
        omitted = 0 if self.turn.whole else min(self.shared, len(result.prompt_ids))
        of_all = checksum(np.concatenate([result.prompt_ids, *(rollout.token_ids for rollout in result.rollouts)]))
        link = replace(self._join, omitted=omitted, checksum=of_all, images=list(map(image_digest, result.images)))
        elsewhere = {*files_of_job(self.job)} if result.images else set()
        elsewhere.update(self._earlier.images if self._earlier and not self.turn.whole else ())
        images = [file for file, digest in zip(result.images, link.images, strict=True) if digest not in elsewhere]
        cut = replace(result, prompt_ids=result.prompt_ids[omitted:], join=link, images=images)
        if result.status == "done" and len(result.rollouts) == 1:
            self._conversations.keep((result.id, of_all), cut, self.job if self._needs_messages else None)
        if omitted and isinstance(self.job.prompt, np.ndarray):
            return replace(cut, prompt_ids=NO_TOKENS, join=replace(link, in_job=True))
        return cut


def _changed_image(earlier: StoredTurn, shown: Shown) -> str | None:
    for number, (digest, file) in enumerate(zip(earlier.images, shown.images, strict=False), 1):
        if digest != image_digest(file) or earlier.mm_processor_kwargs != shown.mm_processor_kwargs:
            return f"image {number} is another one, or has other mm_processor_kwargs"
    return None
