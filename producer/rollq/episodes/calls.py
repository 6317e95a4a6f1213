"""Answering one call of an episode. `Episode.chat` and the gateway share this.

1. Find the earlier turn that the call follows.
2. Note the call on its episode, for `outcome.py`.
3. If an earlier run of the agent made the same call after the same turn, replay its answer. Otherwise run a job with
   the new messages. Its id is derived from the call, and it goes on if the caller leaves, so a retry finds it.
4. Add the turn to the log, and only then pass the answer on. An answer in the log is never given again in that run.
"""

import asyncio
import contextlib
import itertools
import math
import re
import time
from collections.abc import Generator
from typing import Any

from msgspec.structs import replace

from rollq.client.batch import Batch
from rollq.episodes.log import EpisodeLog
from rollq.episodes.matching import MatchedCall
from rollq.episodes.messages import digest, reply_in, unmarked
from rollq.episodes.outcome import LIMITS, POLICY, UNANSWERED, is_policys, policy_of
from rollq_schemas.codec.jobs import EncodedJob, check_name, encode_job
from rollq_schemas.episodes import BASE, COMPLETIONS_ROUTE, CallNote, LogEntry
from rollq_schemas.errors import InvalidJob, RollqError
from rollq_schemas.jobs import ANTHROPIC_ROUTE, LENGTH_FIELDS, ApiRequest, Job, Route, Sampling
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Addition
from rollq_schemas.results import ApiResponse, Failure, Result
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import printable

# The gateway decides how an answer is delivered, and the trainer decides the others.
_IGNORED_FIELDS = ("model", "stream", "stream_options", "priority", "session_id", "request_id")
_UNSUPPORTED_FIELDS = (
    *("use_beam_search", "background", "truncate_prompt_tokens", "prompt_embeds"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)
_COUNTED_FIELDS = ("messages", "system", "tools", "tool_choice", "thinking")
# The same call would fail in the same way again. Any other code of a failed job is a fault of the infrastructure.
_REFUSALS = (
    *(*LIMITS, "stale", "invalid_request", "invalid_job", "request_too_large", "not_found"),
    *("vocabulary", "no_experts", "unsupported", "unknown_adapter"),
)
# A call that waits for room asks again at least this often.
_ROOM_SECONDS = 1.0
# vLLM has no error code for a prompt that is too long, only these wordings.
_VLLM_OVERFLOW = re.compile(r"context length|max_model_len|maximum model length")


class CallRefused(RollqError):
    """`response` is vLLM's own answer, if there is one."""

    def __init__(self, failure: Failure, response: ApiResponse | None = None) -> None:
        super().__init__(f"{failure.code}: {failure.message}")
        self.failure, self.response = failure, response
        self.is_repeated = False
        """The agent has run into one of the episode's limits, and has asked again all the same."""


def episode_over(id: str) -> CallRefused:
    message = f"episode {id!r} has ended, or its agent has been started again; make no more calls"
    return CallRefused(Failure("episode_over", message))


def model_of(body: dict[str, Any]) -> str:
    try:
        check_name("`model`", model := body.get("model") or POLICY)
    except ValueError as error:
        raise InvalidJob(str(error)) from None
    return str(model)


def failure_of(result: Result) -> Failure:
    code, message = (result.error.code, result.error.message) if result.error else (result.status, "")
    is_overflow = code == "invalid_request" and _VLLM_OVERFLOW.search(message)
    return Failure("context_length" if is_overflow else code, printable(message))


class NotedCall:
    """What a call leaves in its episode's record. Make it as the call arrives, before anything is awaited."""

    _match: MatchedCall

    def __init__(self, queue: Queue, log: EpisodeLog, model: str | None = None) -> None:
        self._queue, self._log, self._model, self._mark = queue, log, model, object()
        self._key = self._job_id = "unread"
        log.unnoted[self._mark] = model

    def accept(self) -> None:
        """The log has just been refreshed, and the call belongs to its present run."""
        self._at, self._state, self._settings = self._log.run, self._log.state, self._log.settings

    def withdraw(self) -> None:
        """Redis knows of it now, or it has turned out to be no call of the present run."""
        self._log.unnoted.pop(self._mark, None)

    async def fail(self, failure: Failure) -> None:
        note = CallNote(self._model, None if failure.code in _REFUSALS else self._job_id, failure)
        if failure.code == "episode_over" or await self._queue.episodes.end_call(self._at, self._key, note) != "full":
            self.withdraw()

    async def given_up(self) -> None:
        """Its client has left, perhaps while this process stalled, and so before the call was noted.

        A retry elsewhere cannot take over such a late note. So only a stream's episode gets one, as it can run again.
        """
        if self._mark in self._log.unnoted and self._settings.task:
            await self.fail(UNANSWERED)
        self.withdraw()

    async def delivered(self) -> None:
        await self._queue.episodes.end_call(self._at, self._key)

    def _numbers(self) -> Generator[int, None, None]:
        """Equal calls are told apart by a number. A retry gets that of its first try, and so takes over its note."""
        asked = self._model, self._match.preamble, self._match.messages
        answered = {entry.number for entry in self._log.turns if (entry.model, entry.preamble, entry.messages) == asked}
        for number in itertools.count():
            key = f"{digest(*asked)}:{number}"
            if number not in answered and self._log.reserve(reserved := f"{self._at} {key}"):
                try:
                    self._key = key
                    yield number
                finally:
                    self._log.release(reserved)

    async def _begin(self, job_id: str, mends: list[str | None]) -> Addition:
        """The refusals of the models that it `mends` are forgotten, since this call's own outcome follows them."""
        self._job_id = job_id
        outcome = await self._log.begin(self._queue, self._at, self._key, CallNote(self._model, job_id), mends)
        if outcome == "added":
            self.withdraw()
        return outcome


class Call(NotedCall):
    """A call at an episode's URL, or of `Episode.chat`."""

    def __init__(self, queue: Queue, log: EpisodeLog, path: Route, model: str | None = None) -> None:
        super().__init__(queue, log, model)
        self._path = path

    async def answer(
        self,
        body: dict[str, Any],
        size: int = 0,
        *,
        is_resent: bool = False,
        response_id: str | None = None,
        stall_timeout: float = math.inf,
    ) -> ApiResponse:
        """Call `delivered` once the agent has the answer.

        `size` is that of the body, so that a large one is read on a thread. With `is_resent`, the caller says that it
        has sent this call before. `response_id` is what the agent will take for the id of the answer.
        """
        log, self._size, self._stall_timeout = self._log, size, stall_timeout
        try:
            if not self._is_current():
                raise episode_over(log.id)
            self._model = model = model_of(body)
            if self._mark in log.unnoted:
                log.unnoted[self._mark] = model
            self._is_foreign = model in self._settings.models
            self._turns = [entry for entry in log.turns if entry.model not in self._settings.models]
            self._policy = await policy_of(self._queue, log, model)
            self._is_policys = is_policys(model, self._policy)
            self._adapter = await self._named_adapter(model)
            self._match = await self._matched(body)
            with contextlib.closing(self._numbers()) as numbers:
                for number in numbers:
                    own = {"model": model, "number": number, "is_resent": is_resent}
                    if result := await self._answered(own | ({"response": response_id} if response_id else {})):
                        assert result.response is not None
                        return result.response
            raise AssertionError
        except (InvalidJob, CallRefused) as error:
            refusal = error if isinstance(error, CallRefused) else CallRefused(Failure("invalid_request", str(error)))
            if refusal.failure.code in ("max_turns", "max_tokens"):
                notes = await self._queue.episodes.notes(log.id)
                refusal.is_repeated = CallNote(self._model, None, refusal.failure) in notes.calls
            await self.fail(refusal.failure)
            raise refusal from None

    async def count_tokens(self, body: dict[str, Any], stall_timeout: float) -> ApiResponse:
        """This makes no turn, and its refusal decides nothing. But an agent that gets no answer has met a fault."""
        fields = unmarked({name: body[name] for name in _COUNTED_FIELDS if name in body})
        self._key, self._stall_timeout = digest(fields), stall_timeout
        try:
            self._model = model_of(body)
            item = encode_job(Job(request=ApiRequest(self._path, fields), priority=-1))
            self._checked(await self._begin(item.job.id, []))
            result, _ = await self._run(item)
        except (InvalidJob, CallRefused) as error:
            if isinstance(error, InvalidJob) or error.failure.code in _REFUSALS:
                self.withdraw()
                await self.delivered()
            raise
        assert result.response is not None
        return result.response

    async def _named_adapter(self, model: str) -> dict[str, str]:
        """Without a trainer to choose the adapter, the agent names it. A typing error must not get the base model."""
        if self._settings.has_trainer or model == POLICY:
            return {}
        config = (control := await self._queue.control.read()).engine_config
        if not (control.adapters or (config and config.adapters)):
            return {}
        status = (await self._queue.control.snapshot()).status
        if config and config.adapters and model not in status.adapters:
            # Only a worker can see whether its folder has this name.
            return {} if model in (self._queue.control.model_names or [status.model]) else {"adapter": model}
        if model not in status.adapters and not any(model in worker.model_names for worker in status.workers):
            raise CallRefused(Failure("unknown_adapter", f"{model!r} is neither a served model nor a loaded adapter"))
        return {"adapter": model} if model in status.adapters else {}

    async def _matched(self, body: dict[str, Any]) -> MatchedCall:
        if body.get("n") not in (None, 1):
            raise InvalidJob("a call of an episode has one answer; leave out `n`, and make the call several times")
        if asked := [name for name in _UNSUPPORTED_FIELDS if body.get(name)]:
            raise InvalidJob(f"a call of an episode cannot have `{asked[0]}`; leave it out")
        if body.get("stop_token_ids") and self._settings.sampling.min_tokens and not self._is_foreign:
            raise InvalidJob("under the trainer's min_tokens, `stop_token_ids` would bar those tokens; use `stop`")
        body, previous = {name: value for name, value in body.items() if name not in _IGNORED_FIELDS}, None
        turns = [] if self._is_foreign else self._turns
        if (response_id := body.pop("previous_response_id", None)) is not None:
            entry = next((entry for entry in turns if entry.response == response_id), None)
            result = await self._log.result(self._queue, entry) if entry else None
            if entry is None or result is None or result.response is None:
                raise InvalidJob("`previous_response_id` names no response of this policy here; send the whole input")
            previous = entry, reply_in(result.response)[0]
        return await off_loop(self._size, MatchedCall, self._path, body, turns, previous)

    async def _answered(self, own: dict[str, Any]) -> Result | None:
        """None means that an equal call in another process has taken this answer. `own` are fields for the entry."""
        match, run = self._match, self._state.run
        recorded = [entry for entry in self._log.unreplayed if entry.model in (None, self._model)]
        # A request that could not be read is taken for the policy's.
        mends = [self._model, *([None] if self._is_policys else [])]
        for entry in recorded:
            if match.repeats(entry, own["number"]) and (result := await self._log.result(self._queue, entry)):
                assert result.response is not None
                entry = replace(entry, run=run, **{"response": reply_in(result.response)[1]} | own)
                is_begun = self._checked(await self._begin(entry.job, mends))
                if (outcome := await self._add(entry, result, departs=False) if is_begun else "taken") != "lost":
                    return result if outcome == "added" else None
        item = await off_loop(self._size, self._job, own["number"])
        if not self._checked(await self._begin(item.job.id, mends)):
            return None
        await self._until_admitted()
        result, was_begun = await self._run(item)
        # A call that an earlier run had begun belongs to that run's record, though it got no answer there.
        departs = not was_begun and self._is_policys and any(map(match.departs_from, recorded))
        # A retry that has found its own job says nothing of the equal calls before it.
        own["is_resent"] &= not was_begun
        while True:
            entry = replace(await off_loop(len(item.payload), match.entry, run, result), **own)
            limit = None if self._is_foreign else self._limit(item.job, result)
            entry = replace(entry, made_by=[] if self._is_foreign else entry.made_by, limit=limit)
            if (outcome := await self._add(entry, result, departs=departs)) != "lost":
                return result if outcome == "added" else None
            # The result was read from a master that has failed since, before a replica had it.
            result, _ = await self._run(item)

    async def _until_admitted(self) -> None:
        """An episode's first call waits for room. A stream has waited before it started the agent."""
        if self._settings.task or self._log.recorded:
            return
        began, config = time.monotonic(), (await self._queue.control.read()).engine_config
        guess = config.longest_rollout_bytes if config else None
        while not await self._queue.episodes.admit(self._log.id, guess, has_stream=False):
            if (waited := time.monotonic() - began) > self._stall_timeout:
                why = (await self._queue.control.snapshot()).status.why_no_episode
                raise CallRefused(Failure("queue_full", why or "Redis is at its maxmemory, so no episode can begin"))
            await self._queue.still_waiting("room for an episode", began)
            await asyncio.sleep(min(0.05 + waited / 4, _ROOM_SECONDS))

    def _job(self, number: int) -> EncodedJob:
        body, turn = dict(self._match.new), self._match.turn(whole=self._is_foreign)
        fields: dict[str, Any] = {"session": self._log.id, "meta": {"model": self._model}}
        turns, tokens = self._room(self._log.turns)
        if turns < 1 or tokens == 0:
            raise self._past("max_turns" if turns < 1 else "max_tokens")
        if not self._is_foreign:
            fields |= self._settings.job_fields | self._adapter | {"sampling": self._sampling(body, number, tokens)}
        if "max_staleness" in fields:
            trained = (entry for entry in self._turns if self._is_policys and is_policys(entry.model, self._policy))
            made_by = {(version, id) for entry in trained for name, version, id in entry.made_by if name == BASE}
            turn = replace(turn, made_by=sorted(made_by))
        job = Job(id=self._log.id, request=ApiRequest(self._path, body), turn=turn, **fields)
        name = digest(self._state.born, self._state.since, number, encode_job(job).digest)
        return encode_job(replace(job, id=f"{self._log.id}:{name}"))

    def _sampling(self, body: dict[str, Any], number: int, tokens_left: int | None) -> Sampling:
        """An agent may end a turn sooner, since that changes no token's probability. Those fields leave `body`."""
        sampling = self._settings.sampling
        asked = [length for name in LENGTH_FIELDS if (length := body.pop(name, None)) is not None]
        if not all(type(length) is int and length > 0 for length in asked):
            raise InvalidJob("a limit on the tokens of an answer must be a positive integer")
        if self._path in (ANTHROPIC_ROUTE, COMPLETIONS_ROUTE):
            # Here vLLM needs a limit or assumes one, and refuses a prompt that leaves less room than that.
            body["max_tokens"] = 1
        longest = min(filter(None, [*asked, sampling.max_tokens, tokens_left]), default=None)
        stops = [*_listed(sampling.stop), *_listed(body.pop("stop", None)), *_listed(body.pop("stop_sequences", None))]
        position = sum(entry.model in (None, self._model) for entry in self._turns)
        seed = None if sampling.seed is None else int(digest(sampling.seed, position, number), 16) >> 1
        least = min(sampling.min_tokens, longest or sampling.min_tokens)
        return replace(sampling, max_tokens=longest, min_tokens=least, stop=stops or None, seed=seed)

    async def _run(self, item: EncodedJob) -> tuple[Result, bool]:
        """Its result, and whether the queue had the job before."""
        queue = await self._log.queue_for(self._queue, self._model).ready()
        async with Batch(queue, [item], stall_timeout=self._stall_timeout) as batch:
            batch.passes_maxmemory = True
            while batch.pending:
                await batch.send(retry=True)
                results = await batch.next(f"an answer from {self._model!r}")
            # Adding a turn to the log marks it as read in the episode's own queue, which saves a round trip here.
            if (result := results[0]).status != "done" or queue is not self._queue or item.job.turn is None:
                await batch.mark_read([result.id])
        if result.status == "done":
            return result, bool(batch.known)
        if result.status == "cancelled" and not (await self._log.refresh(self._queue) and self._is_current()):
            raise episode_over(self._log.id)
        raise CallRefused(failure_of(result), result.response if result.status == "failed" else None)

    def _is_current(self) -> bool:
        return self._log.run == self._at and self._log.state.state == "open"

    def _limit(self, job: Job, result: Result) -> str | None:
        (rollout,), (_, left) = result.rollouts, self._room(self._turns)
        if rollout.finish_reason != "length":
            return None
        if rollout.token_count == left:
            return "max_tokens"
        return None if rollout.token_count == job.sampling.max_tokens else "context_length"

    def _room(self, turns: list[LogEntry]) -> tuple[int, int | None]:
        """The policy has the episode's limits to itself, and the side calls have the same again."""
        settings, is_own = self._settings, self._is_policys
        if self._is_foreign:
            return MAX_TURNS - len(turns), None
        peers = [e for e in turns if e.model not in settings.models and is_policys(e.model, self._policy) == is_own]
        tokens = settings.max_tokens and max(0, settings.max_tokens - sum(entry.tokens for entry in peers))
        return settings.max_turns - len(peers), tokens

    async def _add(self, entry: LogEntry, result: Result, *, departs: bool) -> Addition:
        added = await self._log.add(self._queue, self._at, entry, result, room=self._room, departs=departs)
        if added != "lost":
            self._checked(added)
        return added

    def _checked(self, outcome: Addition) -> bool:
        if outcome == "over":
            raise episode_over(self._log.id)
        if outcome == "full":
            raise CallRefused(Failure("queue_full", "too many of the episode's calls are unanswered; make fewer"))
        if outcome not in ("added", "taken"):
            raise self._past(outcome)
        return outcome == "added"

    def _past(self, limit: str) -> CallRefused:
        most = MAX_TURNS if self._is_foreign else getattr(self._settings, limit)
        return CallRefused(Failure(limit, f"the agent has asked for more than the episode's {limit} of {most:,}"))


def _listed(stop: Any) -> list[Any]:
    return stop if isinstance(stop, list) else [stop] if stop else []
