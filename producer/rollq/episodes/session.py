"""A conversation in token ids. Its turns are stored and merged as an episode's are, and form one branch.

It needs no log in Redis, because each of its turns follows the one before.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq.client import Client
from rollq.client.batch import run_privately
from rollq.episodes.rows import Branch, branches_of, rollouts_of
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import InvalidJob, RollqError
from rollq_schemas.jobs import After, Job, Prompt, Sampling, Turn, new_id
from rollq_schemas.results import Join, Result, Rollout, Tokens

_SET_EACH_TURN = {"id", "sampling", "n", "experts_start", "turn"}


class Session:
    """A conversation that only grows, so no sampled token is ever tokenised again. `collate` takes it.

    Other `Job` fields apply to every turn. Sessions that share a `session` name prefer one worker.
    `max_staleness` counts from the oldest token of any turn.
    """

    def __init__(self, prompt: Prompt, **job_fields: Any) -> None:
        if taken := sorted(_SET_EACH_TURN & job_fields.keys()):
            raise InvalidJob(f"a session sets {', '.join(taken)} for each turn; leave that out")
        try:
            job = Job(prompt=prompt, **{"session": new_id(), **job_fields})
        except TypeError as error:
            raise InvalidJob(f"{error}; a session takes the fields of Job") from None
        self.turns: list[Rollout] = []
        """What the model said, oldest first."""
        self._next = _checked(job)
        """The next turn's job. Its prompt is the whole conversation."""
        self._prompt_length = len(self._next.prompt) if isinstance(self._next.prompt, np.ndarray) else None
        """It is None for a session that began as text or messages."""
        self._stored: list[Result] = []
        self._last: After | None = None
        self._last_length = 0

    @property
    def token_ids(self) -> Tokens:
        """The whole conversation."""
        if not isinstance(self._next.prompt, np.ndarray):
            raise RollqError("a worker tokenises this session's prompt; run a turn first, or begin with token ids")
        return np.asarray(self._next.prompt, np.int32)

    def extend(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> None:
        """Append a tool's or a user's tokens, with the template's markers. The loss mask leaves them out."""
        so_far = self.token_ids
        if isinstance(token_ids, str) or len(token_ids):
            ids = _checked(Job(id="extend", prompt=token_ids)).prompt
            if not isinstance(ids, np.ndarray):
                raise InvalidJob("a session is extended by token ids; encode the new text alone, and pass its ids")
            self._next = replace(self._next, prompt=np.concatenate([so_far, ids]))

    async def generate(
        self, client: Client, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Rollout:
        """Run the model's next turn and append it. Only what is new travels, both ways."""
        job, queue = self.next_job(sampling), await client._queue.ready()
        # A consumer group may read a turn long after the ones before it are gone, so it needs each one whole.
        if self._last and not job.best_of and not await queue.results.has_groups():
            prompt, turn = self.token_ids, replace(job.turn or Turn(), after=self._last, whole=False)
            short = replace(job, id=new_id(), prompt=prompt[self._last_length :], images=None, turn=turn)
            (result,) = await run_privately(queue, [short], timeout)
            if result.error is None or result.error.code != "lost_turn":
                return self.record(replace(result, prompt_ids=prompt, images=job.images or []))
        (result,) = await run_privately(queue, [job], timeout)
        return self.record(result)

    def next_job(self, sampling: Sampling | None = None) -> Job:
        """The model's next turn, with the whole conversation, to submit with any client. `record` takes its result."""
        sampling = Sampling() if sampling is None else sampling
        if self._prompt_length is None and isinstance(sampling, Sampling) and sampling.detokenize is None:
            sampling = replace(sampling, detokenize=True)
        job = replace(self._next, id=new_id(), sampling=sampling)
        if job.max_staleness is None or not self.turns:
            return job
        made_by = {(span.version, span.weights_id) for rollout in self.turns for span in rollout.versions}
        return replace(job, turn=Turn(whole=True, made_by=sorted(made_by)))

    def record(self, result: Result) -> Rollout:
        """Append a turn. If its job is not done, this raises and the session stays as it was."""
        rollouts, job = rollouts_of(result), self._next
        continues = not isinstance(job.prompt, np.ndarray) or np.array_equal(result.prompt_ids, job.prompt)
        if len(rollouts) != 1 or not continues or result.experts_start != job.experts_start:
            raise RollqError(
                f"job {result.id!r} does not continue this session as it stands; record the result of its "
                "latest next_job(), and run one turn at a time"
            )
        (rollout,), join = rollouts, Join(after=self._last, omitted=self._last_length)
        # A view would keep the whole prompt of every turn in memory.
        new_ids = result.prompt_ids[join.omitted :].copy()
        self._stored.append(replace(result, prompt_ids=new_ids, prompt_text=None, join=join))
        self.turns.append(rollout)
        token_ids = np.concatenate([result.prompt_ids, rollout.token_ids])
        self._last, self._last_length = (result.id, checksum(token_ids)), len(token_ids)
        # Any messages have become tokens, so the fields that render them have done their part.
        job = replace(job, prompt=token_ids, tools=None, chat_template=None, chat_template_kwargs=None)
        job = replace(job, images=result.images or None, mm_processor_kwargs=result.mm_processor_kwargs or None)
        # Expert rows are of use only without gaps, so the first turn decides whether all turns have them.
        new_rows = 0 if rollout.experts is None else len(rollout.experts)
        self._next = replace(job, experts=rollout.experts is not None, experts_start=job.experts_start + new_rows)
        return rollout

    def _branch(self) -> Branch:
        """All that `extend` has added belongs to the response, even before the first turn or after the last."""
        turns = [turn for branch in branches_of(self._stored) for turn in branch.turns]
        return Branch(None, turns, self.token_ids, self._prompt_length)


def _checked(job: Job) -> Job:
    """The job as a worker would see it, with its token ids as an array."""
    return decode_job(encode_job(job).payload)
