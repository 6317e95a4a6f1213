"""Answering one call of an episode. `Episode.chat` and the gateway share this.

1. Find the earlier turn that the call follows.
2. If an earlier run of the agent made the same call after the same turn, replay its answer.
3. Otherwise run a job with the new messages. Its id is derived from the call, so a call that is repeated after a crash
   finds the job that it had begun.
4. Add the turn to the log, and only then pass the answer on. A turn that nobody waited for is never added.

A refused call is noted on the episode, which fails for it unless a later call is answered.

A request with `X-Session-ID` is a turn too, with only steps 1 and 4. It is sampled as it says and streams as usual, and
its job and result stay whole, because programs read them one by one.
"""

import contextlib
import itertools
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any, Self

from msgspec.structs import replace

from rollq.client.batch import Batch
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import MatchedCall, digest, reply_in
from rollq_schemas.codec.jobs import EncodedJob, check_name, encode_job
from rollq_schemas.episodes import BASE, MESSAGES_FIELD, UNANSWERED, EpisodeSettings, LogEntry
from rollq_schemas.errors import InvalidJob, RollqError
from rollq_schemas.jobs import ApiRequest, Job, Route, Sampling, sample_count
from rollq_schemas.queue import Queue
from rollq_schemas.results import ApiResponse, Delta, Failure, Result
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import describe, printable

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# The gateway decides how an answer is delivered, and the trainer decides the others.
_IGNORED_FIELDS = ("stream", "stream_options", "priority", "session_id", "request_id")
_UNSUPPORTED_FIELDS = (
    *("use_beam_search", "background", "truncate_prompt_tokens"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)
# vLLM has no error code for a prompt that is too long, only these wordings.
_VLLM_OVERFLOW = re.compile(r"context length|max_model_len|maximum model length")
# An SDK takes a streamed answer for complete at one of these events.
_LAST_EVENTS = (b"data: [DONE]\n", b"event: response.completed\n")


class CallRefused(RollqError):
    """`response` is vLLM's own answer, if there is one."""

    def __init__(self, failure: Failure, response: ApiResponse | None = None) -> None:
        super().__init__(f"{failure.code}: {failure.message}")
        self.failure, self.response = failure, response


def episode_over(id: str) -> CallRefused:
    message = f"episode {id!r} has ended, or its agent has been started again; make no more calls"
    return CallRefused(Failure("episode_over", message))


class Call:
    """`log` must have been refreshed just now. `size` is that of the body, so that a large one is read on a thread."""

    _match: MatchedCall

    def __init__(self, queue: Queue, log: EpisodeLog, path: Route, size: int = 0) -> None:
        self._queue, self._log, self._path, self._size = queue, log, path, size
        self._state, self._settings, self._turns = log.state, log.settings, log.turns

    async def answer(self, body: dict[str, Any], *, is_resent: bool = False) -> ApiResponse:
        """With `is_resent`, the caller has sent this call before and has had no answer."""
        if self._state.state != "open":
            raise episode_over(self._log.id)
        try:
            self._match = await self._matched(body)
            result = await self._replayed() or await self._generated(is_resent)
        except (InvalidJob, CallRefused) as error:
            refusal = error if isinstance(error, CallRefused) else CallRefused(Failure("invalid_request", str(error)))
            await self._queue.episodes.refuse(self._log.id, self._state.run, refusal.failure)
            raise refusal from None
        assert result.response is not None
        return result.response

    async def _matched(self, body: dict[str, Any]) -> MatchedCall:
        if body.get("n") not in (None, 1):
            raise InvalidJob("a call of an episode has one answer; leave out `n`, and make the call several times")
        if asked := [name for name in _UNSUPPORTED_FIELDS if body.get(name)]:
            raise InvalidJob(f"a call of an episode cannot have `{asked[0]}`; leave it out")
        if body.get("stop_token_ids") and self._settings.sampling.min_tokens:
            raise InvalidJob("under the trainer's min_tokens, `stop_token_ids` would bar those tokens; use `stop`")
        ignored = {*_IGNORED_FIELDS, *(["model"] if self._settings.has_trainer else [])}
        body, previous = {name: value for name, value in body.items() if name not in ignored}, None
        if (response_id := body.pop("previous_response_id", None)) is not None:
            entry = next((entry for entry in self._turns if entry.response == response_id), None)
            result = await self._log.result(self._queue, entry) if entry else None
            if entry is None or result is None or result.response is None:
                raise InvalidJob("`previous_response_id` names no response of this episode; send the whole input")
            previous = entry, reply_in(result.response)[0]
        try:
            return await off_loop(self._size, MatchedCall, self._path, body, self._turns, previous)
        except (UnicodeError, RecursionError, TypeError) as error:
            raise InvalidJob(f"the call cannot be written as JSON in UTF-8: {describe(error)}") from None

    async def _replayed(self) -> Result | None:
        after = self._match.base.job if self._match.base else None
        for entry in self._log.unreplayed:
            if (entry.call, entry.after) == (self._match.call, after) and self._log.reserve(entry.job):
                try:
                    result = await self._log.result(self._queue, entry)
                    if result and await self._add(replace(entry, run=self._state.run), result, departs=False):
                        return result
                finally:
                    self._log.release(entry.job)
        return None

    async def _generated(self, is_resent: bool) -> Result:
        # A call that goes on where the log ends does not depart from it. A parallel call may have more to replay.
        recorded, base = self._log.unreplayed, self._match.base
        departs = bool(recorded) and (base is None or any(entry.after == base.job for entry in recorded))
        equal_calls = [entry for entry in self._turns if entry.call == self._match.call]
        for number in itertools.count(len(equal_calls)):
            item = await off_loop(self._size, self._job, self._state.run if departs else self._state.since, number)
            if not self._log.reserve(item.job.id):
                continue
            try:
                # If the first try began no job of its own, the answer that got lost is the one in the log.
                is_answered = is_resent and equal_calls and not await self._queue.jobs.statuses([item.job.id])
                if is_answered and (lost := await self._log.result(self._queue, equal_calls[-1])):
                    return lost
                result = await self._run(item)
                entry = await off_loop(len(item.payload), self._match.entry, self._state.run, result)
                if await self._add(entry, result, departs=departs):
                    return result
            finally:
                self._log.release(item.job.id)
        raise AssertionError

    def _job(self, since: int, number: int) -> EncodedJob:
        """`since` is the run from which the log will be replayed, and `number` tells equal calls apart."""
        body, fields, turn = dict(self._match.new), self._settings.job_fields, self._match.turn(whole=False)
        if "max_staleness" in fields:
            made_by = {(version, id) for entry in self._turns for name, version, id in entry.made_by if name == BASE}
            turn = replace(turn, made_by=sorted(made_by))
        sampling, request = self._sampling(body, number), ApiRequest(self._path, body)
        job = Job(id=self._log.id, session=self._log.id, sampling=sampling, request=request, turn=turn, **fields)
        name = digest(self._state.born, since, number, encode_job(job).digest)
        return encode_job(replace(job, id=f"{self._log.id}:{name}"))

    def _sampling(self, body: dict[str, Any], number: int) -> Sampling:
        """An agent may end a turn sooner, since that changes no token's probability. Those fields leave `body`."""
        sampling = self._settings.sampling
        asked = [length for name in _LENGTH_FIELDS if (length := body.pop(name, None)) is not None]
        if not all(type(length) is int and length > 0 for length in asked):
            raise InvalidJob("a limit on the tokens of an answer must be a positive integer")
        longest = min(filter(None, [*asked, sampling.max_tokens, self._tokens_left()]), default=None)
        stops = [*_listed(sampling.stop), *_listed(body.pop("stop", None))]
        seed = None if sampling.seed is None else int(digest(sampling.seed, len(self._turns), number), 16) >> 1
        least = min(sampling.min_tokens, longest or sampling.min_tokens)
        return replace(sampling, max_tokens=longest, min_tokens=least, stop=stops or None, seed=seed)

    async def _run(self, item: EncodedJob) -> Result:
        if len(self._turns) >= self._settings.max_turns:
            raise self._past("max_turns")
        if self._tokens_left() == 0:
            raise self._past("max_tokens")
        await self._queue.episodes.refuse(self._log.id, self._state.run, UNANSWERED)
        async with Batch(self._queue, [item]).cancelling() as batch:
            try:
                while batch.pending:
                    await batch.send(retry=True)
                    results = await batch.next("an episode's turn")
            except RollqError:
                # The agent has not given the call up. Its retry may reach another gateway, and wait for the same job.
                batch.discard(batch.ids)
                raise
            # Adding a turn to the log marks it as read, which saves a round trip here.
            if (result := results[0]).status == "done":
                return result
            await batch.mark_read([result.id])
        code, message = (result.error.code, result.error.message) if result.error else (result.status, "")
        if code == "invalid_request" and _VLLM_OVERFLOW.search(message):
            code = "context_length"
        raise CallRefused(Failure(code, printable(message)), result.response if result.status == "failed" else None)

    async def _add(self, entry: LogEntry, result: Result, *, departs: bool) -> bool:
        """Returns False if another call has taken this answer."""
        outcome = await self._log.add(self._queue, self._state.born, entry, result, departs=departs)
        if outcome not in ("added", "taken"):
            raise episode_over(self._log.id) if outcome == "over" else self._past(outcome)
        return outcome == "added"

    def _tokens_left(self) -> int | None:
        limit = self._settings.max_tokens
        return limit and limit - sum(entry.tokens for entry in self._turns)

    def _past(self, limit: str) -> CallRefused:
        message = f"the agent has asked for more than the episode's {limit} of {getattr(self._settings, limit):,}"
        return CallRefused(Failure(limit, message))


class SessionTurn:
    """A request with `X-Session-ID`. The gateway runs `job` like any other, and passes its output to `recording`."""

    def __init__(self, queue: Queue, log: EpisodeLog, match: MatchedCall, job: Job) -> None:
        self._queue, self._log, self._state, self._match = queue, log, log.state, match
        self.job = replace(job, turn=match.turn(whole=True))

    @classmethod
    async def of(cls, job: Job, size: int, queue: Queue, log_of: Callable[[str], EpisodeLog]) -> Self | None:
        """None stands for a request that is no turn: one with no session, no conversation or several answers."""
        request = job.request
        if job.session is None or request is None or request.path not in MESSAGES_FIELD:
            return None
        if not isinstance(request.body, dict) or sample_count(job) > 1 or request.body.get("use_beam_search"):
            return None
        # If the request is malformed, the checks of any job, or vLLM's, will say what is wrong with it.
        with contextlib.suppress(ValueError):
            check_name("session", job.session)
            log = log_of(job.session)
            if not await log.refresh(queue) and not await log.open(queue, EpisodeSettings(is_session=True)):
                return None
            if not log.settings.is_session:
                raise CallRefused(Failure("id_in_use", "this session's name is an episode's id; use /episodes/ID/v1"))
            return cls(queue, log, await off_loop(size, MatchedCall, request.path, request.body, log.turns, None), job)
        return None

    async def recording(self, items: AsyncGenerator[Delta | Result, None]) -> AsyncGenerator[Delta | Result, None]:
        """The end of the answer waits until the turn is in the log, since the agent's next call may follow at once."""
        held: list[Delta | Result] = []
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Result):
                    await self._record(item)
                if held or isinstance(item, Result) or any(event in item.data for event in _LAST_EVENTS):
                    held.append(item)
                else:
                    yield item
        for item in held:
            yield item

    async def _record(self, result: Result) -> None:
        if result.status != "done" or result.response is None or len(result.rollouts) != 1:
            return
        entry = await off_loop(len(result.response.body), self._match.entry, self._state.run, result)
        if await self._log.add(self._queue, self._state.born, entry, result) == "max_turns":
            limit = Failure("max_turns", f"only its first {self._log.settings.max_turns:,} turns are recorded")
            await self._queue.episodes.end(self._log.id, limit, in_run=self._state.run)


def _listed(stop: Any) -> list[Any]:
    return stop if isinstance(stop, list) else [stop] if stop else []
