"""Conversations of several turns, kept as token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rollq.client import Client
from rollq.client.batch import run_privately
from rollq.training.trajectory import Trajectory, rollouts_of
from rollq_schemas.codec.jobs import decode_job, encode_job
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import InvalidJob, RollqError
from rollq_schemas.jobs import After, Job, Prompt, Sampling, Turn, new_id
from rollq_schemas.results import Result, Rollout, Tokens

_SET_EACH_TURN = {"id", "sampling", "n", "experts_start", "turn"}
# A worker of the first release knows no turns, and takes such a job for a corrupt one.
_UNKNOWN_TO_THE_WORKER = "corrupt_job"
_NEEDS_THE_WHOLE = ("lost_turn", _UNKNOWN_TO_THE_WORKER)


class Session:
    """A conversation that only grows, so no sampled token is ever tokenised again. `collate` takes it.

    Other `Job` fields apply to every turn. Sessions that share a `session` name prefer one worker.
    `max_staleness` counts from the oldest token of any turn.
    """

    # These defaults are on the class, because a session that an earlier release has pickled lacks them.
    _last: After | None = None
    _last_length = 0
    _sends_what_is_new = True

    def __init__(self, prompt: Prompt, **job_fields: Any) -> None:
        if taken := sorted(_SET_EACH_TURN & job_fields.keys()):
            raise InvalidJob(f"a session sets {', '.join(taken)} for each turn; leave that out")
        try:
            first = Job(prompt=prompt, **{"session": new_id(), **job_fields})
        except TypeError as error:
            raise InvalidJob(f"{error}; a session takes the fields of Job") from None
        self._first = _checked(first)
        ids = self._first.prompt
        self._began_as_text = not isinstance(ids, np.ndarray)
        self._so_far = Trajectory.of(np.asarray(ids, np.int32)) if isinstance(ids, np.ndarray) else None
        self.turns: list[Rollout] = []
        """What the model said, oldest first."""

    @property
    def token_ids(self) -> Tokens:
        """The whole conversation."""
        return self._trajectory().token_ids

    def extend(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> None:
        """Append a tool's or a user's tokens, with the template's markers. The loss mask leaves them out."""
        so_far = self._trajectory()
        if isinstance(token_ids, str) or len(token_ids):
            ids = _checked(Job(id="extend", prompt=token_ids)).prompt
            if not isinstance(ids, np.ndarray):
                raise InvalidJob("a session is extended by token ids; encode the new text alone, and pass its ids")
            self._so_far = so_far.with_given(np.asarray(ids, np.int32))

    async def generate(
        self, client: Client, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Rollout:
        """Run the model's next turn and append it. Only what is new travels, both ways."""
        job, queue = self.next_job(sampling), await client._queue.ready()
        # A consumer group may read a turn long after the ones before it are gone, so it needs each one whole.
        if self._last and self._sends_what_is_new and not job.best_of and not await queue.results.has_groups():
            prompt, made_by = self.token_ids, job.turn.made_by if job.turn else []
            short = replace(job, prompt=prompt[self._last_length :], turn=Turn(after=self._last, made_by=made_by))
            (result,) = await run_privately(queue, [short], timeout, as_stored=True)
            if (code := result.error.code if result.error else None) not in _NEEDS_THE_WHOLE:
                return self.record(replace(result, prompt_ids=prompt))
            self._sends_what_is_new = code != _UNKNOWN_TO_THE_WORKER
            job = replace(job, id=new_id())
        if not self._sends_what_is_new:
            job = replace(job, turn=None)
        (result,) = await client._run_privately([job], timeout)
        return self.record(result)

    def next_job(self, sampling: Sampling | None = None) -> Job:
        """The model's next turn, with the whole conversation, to submit with any client. `record` takes its result."""
        sampling = Sampling() if sampling is None else sampling
        if self._began_as_text and isinstance(sampling, Sampling) and sampling.detokenize is None:
            sampling = replace(sampling, detokenize=True)
        job = replace(self._first, id=new_id(), sampling=sampling)
        if self._so_far is None:
            return job
        # Expert rows are of use only without gaps, so the first turn decides whether all turns have them.
        experts = self._so_far.experts is not None if self.turns else job.experts
        job = replace(job, prompt=self._so_far.token_ids, experts=experts, experts_start=self._expert_rows())
        # The messages have become tokens, so the fields that render them have done their part.
        job = replace(job, tools=None, chat_template=None, chat_template_kwargs=None)
        if job.max_staleness is None or not self.turns:
            return job
        made_by = {(span.version, span.weights_id) for rollout in self.turns for span in rollout.versions}
        return replace(job, turn=Turn(whole=True, made_by=sorted(made_by)))

    def record(self, result: Result) -> Rollout:
        """Append a turn. If its job is not done, this raises and the session stays as it was."""
        rollouts = rollouts_of(result)
        so_far = self._so_far or Trajectory.of(result.prompt_ids)
        continues = np.array_equal(result.prompt_ids, so_far.token_ids)
        if len(rollouts) != 1 or not continues or result.experts_start != self._expert_rows():
            raise RollqError(
                f"job {result.id!r} does not continue this session as it stands; record the result of its "
                "latest next_job(), and run one turn at a time"
            )
        self._so_far = so_far.with_sampled(rollouts[0], constrained=result.constrained)
        self._last, self._last_length = (result.id, checksum(self.token_ids)), len(self.token_ids)
        self.turns.append(rollouts[0])
        return rollouts[0]

    def _expert_rows(self) -> int:
        return 0 if self._so_far is None or self._so_far.experts is None else len(self._so_far.experts)

    def _trajectory(self) -> Trajectory:
        if self._so_far is None:
            raise RollqError("a worker tokenises this session's prompt; run a turn first, or begin with token ids")
        return self._so_far


def _checked(job: Job) -> Job:
    """The job as a worker would see it, with its token ids as an array."""
    return decode_job(encode_job(job).payload)
