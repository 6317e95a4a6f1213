"""Putting a conversation together from its turns, each of which stores only what is new.

A process keeps the turns that it has seen, so it reads each from Redis at most once.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from rollq_schemas.episodes import checksum
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import After, Job
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.results import Results
from rollq_schemas.results import NO_TOKENS, Failure, Join, Result, Tokens

_KEPT_BYTES = 256 * 1024 * 1024
_OVERHEAD_BYTES = 1024


class LostTurn(RollqError):
    def __init__(self, id: str) -> None:
        super().__init__(
            f"it goes on from job {id!r}, whose result Redis no longer holds; purge no turns of a running "
            "conversation, and raise the queue's retention and result_budget with configure"
        )


class StoredTurn(NamedTuple):
    join: Join
    token_ids: Tokens
    """The prompt after its first `join.omitted` tokens, and then the sampled tokens."""
    sampled: int
    text: str | None
    ends_in_a_stop_token: bool
    job: Job | None
    """This is there where the messages were asked for."""
    size: int


class Conversations:
    def __init__(self, jobs: Jobs, results: Results) -> None:
        self._jobs, self._results = jobs, results
        self._kept: OrderedDict[After, StoredTurn] = OrderedDict()
        self._bytes = 0

    def keep(self, name: After, result: Result, job: Job | None = None) -> StoredTurn:
        """`result` is as it is stored."""
        (rollout,) = result.rollouts
        token_ids = np.concatenate([result.prompt_ids, rollout.token_ids])
        stopped = rollout.finish_reason == "stop" and not isinstance(rollout.stop_reason, str)
        size = _OVERHEAD_BYTES + token_ids.nbytes + len(rollout.text or "") + (_size_of(job.request) if job else 0)
        turn = StoredTurn(result.join or Join(), token_ids, rollout.token_count, rollout.text, stopped, job, size)
        self._drop([name])
        self._kept[name], self._bytes = turn, self._bytes + size
        while self._bytes > _KEPT_BYTES:
            self._drop([next(iter(self._kept))])
        return turn

    async def up_to(self, last: After, *, with_jobs: bool = False) -> tuple[Tokens, list[StoredTurn]]:
        """All tokens of a turn, and the turns that it takes them or its messages from, newest first."""
        turns: dict[After, StoredTurn] = {}
        parts: list[Tokens] = []
        name: After | None = last
        wanted = None
        while name is not None and name not in turns and (with_jobs or wanted != 0):
            turn = turns[name] = await self._turn(name, with_jobs)
            start = turn.join.omitted
            parts.append(turn.token_ids if wanted is None else turn.token_ids[: max(0, wanted - start)])
            name, wanted = turn.join.after, start if wanted is None else min(wanted, start)
        token_ids = np.concatenate(parts[::-1])
        if checksum(token_ids) != last[1]:
            self._drop(turns)
            raise LostTurn(last[0])
        return token_ids, list(turns.values())

    async def with_whole_prompts(self, results: list[Result]) -> list[Result]:
        return [await self._whole(r, r.join) if r.join and r.join.omitted else r for r in results]

    async def _whole(self, result: Result, join: Join) -> Result:
        try:
            result = await self._with_new_tokens(result)
            join = replace(join, in_job=False)
            earlier = (await self.up_to(join.after))[0] if join.after else NO_TOKENS
        except LostTurn as error:
            lost = Failure("lost_result", str(error))
            return replace(result, status="failed", error=lost, prompt_ids=NO_TOKENS, rollouts=[], join=None)
        prompt = np.concatenate([earlier[: join.omitted], result.prompt_ids])
        prompt.flags.writeable = False
        if result.status == "done":
            self.keep((result.id, join.checksum), result)
        return replace(result, prompt_ids=prompt, join=replace(join, omitted=0))

    async def _turn(self, name: After, with_job: bool) -> StoredTurn:
        if (turn := self._kept.get(name)) and (turn.job or not with_job):
            self._kept.move_to_end(name)
            return turn
        result = await self._results.peek(name[0])
        job = await self._jobs.load(name[0]) if with_job else None
        if result is None or result.status != "done" or len(result.rollouts) != 1 or (with_job and job is None):
            raise LostTurn(name[0])
        return self.keep(name, await self._with_new_tokens(result), job)

    async def _with_new_tokens(self, result: Result) -> Result:
        if not (result.join and result.join.in_job):
            return result
        if (job := await self._jobs.load(result.id)) is None or not isinstance(job.prompt, np.ndarray):
            raise LostTurn(result.id)
        return replace(result, prompt_ids=np.asarray(job.prompt, np.int32))

    def _drop(self, names: Iterable[After]) -> None:
        for name in names:
            if turn := self._kept.pop(name, None):
                self._bytes -= turn.size


def _size_of(request: Any) -> int:
    """Decoded JSON takes about this much more room than its text."""
    return 4 * len(msgspec.msgpack.encode(request))
