"""Turns that each store only what is new.

A turn names the one before it by its job's id and a checksum of its tokens. Workers and readers follow these links to
put a conversation together. A process caches the turns that it has seen, so it seldom reads one twice.

A turn's result names its images by their digests, and holds only the files that its job and the earlier turns lack.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.images import files_in, image_digest
from rollq_schemas.episodes import checksum, made_by
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import After, Job
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.results import Results
from rollq_schemas.results import NO_TOKENS, Failure, Join, Result, Tokens
from rollq_schemas.runtime.tasks import off_loop

# This holds about 60 million tokens, which is more than the KV cache of any worker.
_CACHE_BYTES = 256 * 1024 * 1024
# A cached turn's Python objects take about this much.
_OVERHEAD_BYTES = 1024
# What a request has beyond this is long strings, such as images, which take no more room once they are decoded.
_STRUCTURE_BYTES = 256 * 1024


class LostTurn(RollqError):
    def __init__(self, id: str) -> None:
        super().__init__(
            f"it goes on from job {id!r}, whose result Redis no longer holds; purge no turns of a running "
            "conversation, and raise the queue's retention and result_budget with configure"
        )


class StoredTurn(NamedTuple):
    join: Join
    token_ids: Tokens
    """The prompt after its first `join.omitted` tokens, and then the `sampled` tokens."""
    sampled: int
    text: str | None
    """The reply as the engine passed it on, without a stop string or the special tokens that it hides."""
    ends_in_a_stop_token: bool
    job: Job | None = None
    """It is there only if somebody needed the turn's messages."""
    size: int = 0
    experts_start: int = 0
    routed_by: frozenset[str] = frozenset()
    """The ids of the weights and the adapter that gave its expert rows."""
    images: tuple[str, ...] = ()
    """The digests of all the images in its prompt."""
    mm_processor_kwargs: Mapping[str, Any] = {}


def files_of_job(job: Job) -> dict[str, bytes]:
    """By digest, the images that Redis keeps in this job once it is done."""
    if job.request is not None:
        return {image_digest(file): file for file in files_in(job.request.body)}
    return {image_digest(file): file for file in job.images or ()} if job.turn and job.turn.after else {}


def lacks_images(result: Result) -> bool:
    return result.join is not None and len(result.images) < len(result.join.images)


class Conversations:
    def __init__(self, jobs: Jobs, results: Results) -> None:
        self._jobs, self._results = jobs, results
        self._cache: OrderedDict[After, StoredTurn] = OrderedDict()
        self._bytes = 0

    def keep(self, name: After, result: Result, job: Job | None = None) -> StoredTurn:
        """`result` is as it is stored."""
        (rollout,) = result.rollouts
        token_ids = np.concatenate([result.prompt_ids, rollout.token_ids])
        stopped = rollout.finish_reason == "stop" and not isinstance(rollout.stop_reason, str)
        # Decoded JSON takes about four times the room of its text.
        request_bytes = len(msgspec.json.encode(job.request)) if job else 0
        request_bytes += 3 * min(request_bytes, _STRUCTURE_BYTES)
        size = _OVERHEAD_BYTES + token_ids.nbytes + len(rollout.text or "") + request_bytes
        turn = StoredTurn(result.join or Join(), token_ids, rollout.token_count, rollout.text, stopped, job, size)
        turn = turn._replace(experts_start=result.experts_start, routed_by=frozenset(id for *_, id in made_by(result)))
        images = tuple(result.join.images if result.join else map(image_digest, result.images))
        turn = turn._replace(images=images, mm_processor_kwargs=result.mm_processor_kwargs)
        self._evict([name])
        self._cache[name], self._bytes = turn, self._bytes + size
        while self._bytes > _CACHE_BYTES:
            self._evict([next(iter(self._cache))])
        return turn

    async def up_to(self, last: After, *, with_jobs: bool = False) -> tuple[StoredTurn, list[Job]]:
        """A turn with all its tokens. `with_jobs` adds the jobs that hold its messages, newest first."""
        turns: dict[After, StoredTurn] = {}
        parts: list[Tokens] = []
        name: After | None = last
        missing = None
        while name is not None and name not in turns and (with_jobs or missing != 0):
            turn = turns[name] = await self._turn(name, with_jobs)
            start = turn.join.omitted
            parts.append(turn.token_ids if missing is None else turn.token_ids[: max(0, missing - start)])
            name, missing = turn.join.after, start if missing is None else min(missing, start)
        whole = turns[last]._replace(join=replace(turns[last].join, omitted=0), token_ids=np.concatenate(parts[::-1]))
        # Each turn inherits its first rows from the one before, back to a turn that has all of its own.
        for turn in turns.values():
            whole = whole._replace(routed_by=whole.routed_by | turn.routed_by)
            if not turn.experts_start:
                break
        if checksum(whole.token_ids) != last[1]:
            self._evict(turns)
            raise LostTurn(last[0])
        return whole, [turn.job for turn in turns.values() if with_jobs and turn.job]

    async def with_whole_prompts(self, results: list[Result]) -> list[Result]:
        files: dict[str, bytes] = {}
        return [
            await self._whole(one, one.join, files) if one.join and (one.join.omitted or lacks_images(one)) else one
            for one in results
        ]

    async def with_images(self, result: Result, files: dict[str, bytes]) -> Result:
        """`files` are those that the caller has, by digest. It gains all that are read on the way."""
        if result.join is None or not lacks_images(result):
            return result
        return replace(result, images=await self._find_images(result.join.images, result.id, files, result))

    async def images_up_to(self, last: After) -> list[bytes]:
        return await self._find_images((await self._turn(last, False)).images, last[0], {})

    async def _find_images(
        self, digests: Sequence[str], id: str, files: dict[str, bytes], result: Result | None = None
    ) -> list[bytes]:
        """Go back from the turn `id` until all have been found."""
        wanted, seen = set(digests), set[str]()
        while wanted - files.keys():
            if id in seen or (result := result or await self._results.peek(id)) is None:
                raise LostTurn(id)
            seen.add(id)
            files |= {image_digest(file): file for file in result.images} | files
            if wanted - files.keys() and (job := await self._jobs.load(id)):
                files |= await off_loop(len(wanted) * _STRUCTURE_BYTES, files_of_job, job) | files
            id, result = result.join.after[0] if result.join and result.join.after else id, None
        return [files[digest] for digest in digests]

    async def _whole(self, result: Result, join: Join, files: dict[str, bytes]) -> Result:
        try:
            result = await self.with_images(await self._with_new_tokens(result), files)
            if not join.omitted:
                return result
            earlier = (await self.up_to(join.after))[0].token_ids if join.after else NO_TOKENS
        except LostTurn as error:
            lost = Failure("lost_result", str(error))
            return replace(result, status="failed", error=lost, prompt_ids=NO_TOKENS, rollouts=[], join=None)
        prompt = np.concatenate([earlier[: join.omitted], result.prompt_ids])
        prompt.flags.writeable = False
        if result.status == "done":
            self.keep((result.id, join.checksum), result)
        return replace(result, prompt_ids=prompt, join=replace(join, omitted=0, in_job=False))

    async def _turn(self, name: After, with_job: bool) -> StoredTurn:
        if (turn := self._cache.get(name)) and (turn.job or not with_job):
            self._cache.move_to_end(name)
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

    def _evict(self, names: Iterable[After]) -> None:
        for name in names:
            if turn := self._cache.pop(name, None):
                self._bytes -= turn.size
