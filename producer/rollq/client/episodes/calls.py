"""Answering one call of an episode: from the record if it is there, and otherwise by a job.

A job's id follows from the call, so a call that is made again after a crash meets the job that it had begun.
"""

import asyncio
import contextlib
import itertools
import re
from typing import Any

from msgspec.structs import replace

from rollq.client.episodes.ledger import Ledger
from rollq.client.episodes.placing import Place, digest, place
from rollq.client.episodes.replies import Message, reply_in
from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.episodes import BASE, UNANSWERED, Entry
from rollq_schemas.errors import InvalidJob, RollqError
from rollq_schemas.jobs import ApiRequest, Job, Route, Sampling
from rollq_schemas.queue import Queue
from rollq_schemas.queue.tracker import Tracker
from rollq_schemas.results import ApiResponse, Failure, Result
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import describe, printable

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# How the answer is delivered is the gateway's affair, and the others are for the trainer to say.
_NOT_THE_AGENTS = ("stream", "stream_options", "priority", "session_id", "request_id")
_UNSUPPORTED = (
    *("use_beam_search", "background", "truncate_prompt_tokens"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)
_OVERFLOW = re.compile(r"context length|max_model_len|maximum model length")
_CANCEL_SECONDS = 3.0


class CallRefused(RollqError):
    """`response` is vLLM's own answer, if there is one."""

    def __init__(self, failure: Failure, response: ApiResponse | None = None) -> None:
        super().__init__(f"{failure.code}: {failure.message}")
        self.failure, self.response = failure, response


def over(id: str) -> CallRefused:
    message = f"episode {id!r} has ended, or its agent has been started again; make no more calls"
    return CallRefused(Failure("episode_over", message))


async def answer(
    queue: Queue, ledger: Ledger, path: Route, body: dict[str, Any], *, size: int = 0, is_resent: bool = False
) -> ApiResponse:
    """The ledger must be fresh. With `is_resent`, the caller has sent this call before and has had no answer."""
    run = ledger.state.run
    if ledger.state.state != "open":
        raise over(ledger.id)
    try:
        try:
            result = await _Call(queue, ledger, path).answer(body, size, is_resent)
        except InvalidJob as error:
            raise CallRefused(Failure("invalid_request", str(error))) from None
    except CallRefused as refusal:
        await queue.episodes.refuse(ledger.id, run, refusal.failure)
        raise
    assert result.response is not None
    return result.response


class _Call:
    _place: Place

    def __init__(self, queue: Queue, ledger: Ledger, path: Route) -> None:
        self._queue, self._ledger, self._path = queue, ledger, path
        self._state, self._settings, self._turns = ledger.state, ledger.settings, ledger.turns

    async def answer(self, body: dict[str, Any], size: int, is_resent: bool) -> Result:
        body, previous = self._permitted(body), await self._previous(body.get("previous_response_id"))
        try:
            self._place = await off_loop(size, place, self._path, body, self._turns, previous)
        except (UnicodeError, RecursionError, TypeError) as error:
            raise InvalidJob(f"the call cannot be written as JSON in UTF-8: {describe(error)}") from None
        return await self._replayed() or await self._generated(size, is_resent)

    def _permitted(self, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("n") not in (None, 1):
            raise InvalidJob("a call of an episode has one answer; leave out `n`, and make the call several times")
        if asked := [name for name in _UNSUPPORTED if body.get(name)]:
            raise InvalidJob(f"a call of an episode cannot have `{asked[0]}`; leave it out")
        if body.get("stop_token_ids") and self._settings.sampling.min_tokens:
            raise InvalidJob("under the trainer's min_tokens, `stop_token_ids` would bar those tokens; use `stop`")
        dropped = {*_NOT_THE_AGENTS, "previous_response_id", *(["model"] if self._settings.has_trainer else [])}
        return {name: value for name, value in body.items() if name not in dropped}

    async def _previous(self, response_id: object) -> tuple[Entry, list[Message]] | None:
        if response_id is None:
            return None
        entry = next((entry for entry in self._turns if entry.response == response_id), None)
        result = await self._ledger.result(self._queue, entry) if entry else None
        if entry is None or result is None or result.response is None:
            raise InvalidJob("`previous_response_id` names no response of this episode; send the whole input")
        return entry, reply_in(result.response)[0]

    async def _replayed(self) -> Result | None:
        after = self._place.base.job if self._place.base else None
        for entry in self._ledger.unreplayed:
            if (entry.call, entry.after) == (self._place.call, after) and self._ledger.reserve(entry.job):
                try:
                    result = await self._ledger.result(self._queue, entry)
                    if result and await self._add(replace(entry, run=self._state.run), result, departs=False):
                        return result
                finally:
                    self._ledger.release(entry.job)
        return None

    async def _generated(self, size: int, is_resent: bool) -> Result:
        # A call that goes on where the record ends is no departure, though a parallel part may have more to replay.
        recorded, base = self._ledger.unreplayed, self._place.base
        departs = bool(recorded) and (base is None or any(entry.after == base.job for entry in recorded))
        equals = [entry for entry in self._turns if entry.call == self._place.call]
        for number in itertools.count(len(equals)):
            item = await off_loop(size, self._job, self._state.run if departs else self._state.since, number)
            if not self._ledger.reserve(item.job.id):
                continue
            try:
                # If the first try has begun no job of its own, it was the answer on the record that got lost.
                is_answered = is_resent and equals and not await self._queue.jobs.statuses([item.job.id])
                if is_answered and (lost := await self._ledger.result(self._queue, equals[-1])):
                    return lost
                self._check_limits()
                await self._queue.episodes.refuse(self._ledger.id, self._state.run, UNANSWERED)
                result = _checked(await self._run(item))
                entry = await off_loop(len(item.payload), self._place.entry, self._state.run, result)
                if await self._add(entry, result, departs=departs):
                    return result
            finally:
                self._ledger.release(item.job.id)
        raise AssertionError

    def _check_limits(self) -> None:
        if len(self._turns) >= self._settings.max_turns:
            raise self._past("max_turns")
        if self._tokens_left() == 0:
            raise self._past("max_tokens")

    def _tokens_left(self) -> int | None:
        limit = self._settings.max_tokens
        return limit and limit - sum(entry.tokens for entry in self._turns)

    def _past(self, limit: str) -> CallRefused:
        message = f"the agent has asked for more than the episode's {limit} of {getattr(self._settings, limit):,}"
        return CallRefused(Failure(limit, message))

    def _job(self, era: int, number: int) -> EncodedJob:
        """`number` tells equal calls apart."""
        body, fields = dict(self._place.new), self._settings.job_fields
        made_by = {(version, id) for entry in self._turns for name, version, id in entry.made_by if name == BASE}
        job = Job(
            id=self._ledger.id,
            sampling=self._sampling(body, number),
            request=ApiRequest(self._path, body),
            session=self._ledger.id,
            turn=self._place.turn(whole=False, earlier_weights=sorted(made_by) if "max_staleness" in fields else ()),
            **fields,
        )
        name = digest(self._state.born, era, number, encode_job(job).digest)
        return encode_job(replace(job, id=f"{self._ledger.id}:{name}"))

    def _sampling(self, body: dict[str, Any], number: int) -> Sampling:
        """An agent may end a turn sooner, since that changes no token's probability. Its fields leave `body`."""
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
        tracker = Tracker(self._queue, retries_known=True, as_stored=True)
        tracker.add([item])
        try:
            with tracker:
                while not (results := await tracker.next("an episode's turn")):
                    pass
        except asyncio.CancelledError:
            with contextlib.suppress(RollqError, TimeoutError):
                async with asyncio.timeout(_CANCEL_SECONDS):
                    await self._queue.jobs.cancel([item.job.id])
                    await tracker.mark_read([item.job.id])
            raise
        if results[0].status != "done":
            await tracker.mark_read([item.job.id])
        return results[0]

    async def _add(self, entry: Entry, result: Result, *, departs: bool) -> bool:
        outcome = await self._ledger.add(self._queue, self._state, entry, result, departs=departs)
        if outcome not in ("added", "taken"):
            raise over(self._ledger.id) if outcome == "over" else self._past(outcome)
        return outcome == "added"


def _listed(stop: Any) -> list[Any]:
    return stop if isinstance(stop, list) else [stop] if stop else []


def _checked(result: Result) -> Result:
    if result.status == "done":
        return result
    code, message = (result.error.code, result.error.message) if result.error else (result.status, "")
    if code == "invalid_request" and _OVERFLOW.search(message):
        code = "context_length"
    raise CallRefused(Failure(code, printable(message)), result.response if result.status == "failed" else None)
