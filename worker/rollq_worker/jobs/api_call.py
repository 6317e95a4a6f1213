"""An API request on its way through the engine: the response so far, and the rollouts behind it."""

import asyncio
import time

import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.checkpoints import decode_checkpoint, decode_chunk, is_chunk
from rollq_schemas.codec.parts import Buffer
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.control import Publication
from rollq_schemas.episodes import checksum
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import Job, Sampling, is_streamed
from rollq_schemas.results import ApiResponse, Result, Timing, Tokens
from rollq_schemas.runtime.tasks import off_loop
from rollq_worker.engines.base import ApiServer, Engine, EngineInfo, Generation, Rejected, Stored
from rollq_worker.engines.checks import check_experts, check_logprobs
from rollq_worker.engines.joining import Tokenizer
from rollq_worker.jobs.api_response import Response
from rollq_worker.jobs.api_sample import ApiSample
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.sample import identity, timed


def _stream_broken() -> Rejected:
    why = "part of the response had been streamed when it was cut off, and this request cannot go on from there"
    return Rejected("stream_broken", f"{why}; send it again")


class ApiCall:
    """This is the `Exchange` that the engine writes to."""

    _serving: asyncio.Task[None]

    def __init__(self, job: Job, info: EngineInfo, continuation: Continuation | None) -> None:
        assert job.request is not None
        self.job, self.request = job, continuation.whole_request() if continuation else job.request
        self.sampling = job.sampling if job.turn and not job.turn.whole else None
        self.experts_start = 0
        self._continuation = continuation
        self._used: tuple[Sampling | None, bool] = None, False
        self.wants_experts = info.routing is not None and job.experts is not False
        self.cache_salt = ""
        self.adapter: tuple[str, str] | None = None
        self.samples: dict[int, ApiSample] = {}
        self.has_stored_samples = False
        self.response = Response()
        self.weights: list[Publication] = []
        self.steps = 0
        """What the engine core has done for it that no running sample shows, in tokens."""
        self._info = info
        self._stale_cache = False
        self._adapter: Publication | None = None
        self._unopened: dict[int, ApiSample] = {}
        self._collectors: list[asyncio.Task[None]] = []
        self._began, self._waited, self._timing = 0.0, 0.0, Timing()

    @property
    def model(self) -> str:
        named = self.request.body.get("model") if isinstance(self.request.body, dict) else None
        return named if isinstance(named, str) else ""

    @property
    def awaits_earlier_experts(self) -> bool:
        """Whether expert rows of stored tokens are still to be computed, which only their own weights may do."""
        running = (sample for sample in self.samples.values() if sample.generation is not None)
        is_behind = any(0 < sample.kept.token_count == sample.count() for sample in running)
        return self.wants_experts and (is_behind or bool(self._unopened))

    def restore(self, checkpoints: list[Buffer | None]) -> None:
        """None stands for a checkpoint that cannot be read. This may run on a thread, before the call begins."""
        try:
            if any(payload is None for payload in checkpoints):
                raise CorruptRecord("a checkpoint is lost")
            readable = [*filter(None, checkpoints)]
            self.response.restore([decode_chunk(payload) for payload in readable if is_chunk(payload)])
            for place, tail in (one for data in readable if not is_chunk(data) for one in decode_checkpoint(data)):
                self._unopened.setdefault(place.sample, ApiSample(place.sample)).restore(place, tail)
        except (CorruptRecord, ValueError):
            # The client may have read what this worker cannot.
            if is_streamed(self.job):
                raise _stream_broken() from None
            self._unopened.clear()
        self.has_stored_samples = bool(self._unopened)

    def begin(self, weights: Publication, adapter: Publication | None, adapter_name: str | None) -> None:
        self._began = time.monotonic()
        self.weights, self.cache_salt, self._adapter = [weights], weights.weights_id, adapter
        self.adapter = (adapter_name, adapter.weights_id) if adapter and adapter_name else None

    def switch(self, weights: Publication, *, stale_cache: bool) -> None:
        # A sample that is recorded later may have taken the old salt just now, so it is marked too.
        self.weights.append(weights)
        self.cache_salt, self._stale_cache = weights.weights_id, stale_cache

    # The engine calls the methods below.

    async def prompt_for(self, rendered: Tokens, tokenizer: Tokenizer | None) -> Tokens:
        assert self._continuation is not None
        prompt = await off_loop(rendered.nbytes, self._continuation.joined, rendered, tokenizer)
        self.experts_start = self._continuation.first_new_row(prompt)
        return prompt

    def note_sampling(self, sampling: Sampling, *, constrained: bool) -> None:
        self._used = sampling, constrained

    def respond(self, status: int, content_type: str) -> None:
        self.response.start(status, content_type)

    def write(self, data: bytes) -> None:
        self.response.write(data)
        if self._has_departed and not self._serving.cancelling():
            self._serving.cancel()

    def open_sample(self, index: int, prompt: Tokens, *, can_continue: bool) -> Stored:
        sample = self.samples[index] = self._unopened.pop(index, ApiSample(index))
        of_prompt = checksum(prompt)
        goes_on = can_continue and (
            not sample.count() or (sample.prompt_checksum == of_prompt and self._is_exact(sample))
        )
        if not goes_on and self.response.splice is not None:
            # Drawing again until the text happens to be the same would favour the likeliest samples.
            self.response.splice.has_departed = True
        if not goes_on and sample.count():
            sample.restart()
        sample.prompt, sample.prompt_checksum, sample.can_continue = prompt, of_prompt, can_continue
        return Stored(sample.kept, list(sample.steps))

    def record(self, index: int, generation: Generation) -> None:
        self.samples[index].begin(generation, self.weights[-1], self._adapter, stale_cache=self._stale_cache)
        self._collectors.append(asyncio.create_task(self._collect(self.samples[index], generation)))

    def note_step(self, index: int, count: int) -> None:
        self.samples[index].note_step(count)

    def note_progress(self) -> None:
        self.steps += 1

    # The job's own task calls the methods below.

    async def answer(self, engine: Engine, waited: float) -> None:
        """Have the engine answer, and check and label the rollouts."""
        if not isinstance(engine, ApiServer):
            raise Rejected("unsupported", "this worker's engine answers no API requests; use vLLM")
        self._waited = waited
        try:
            await self._serve(engine)
            self._timing = Timing(redis_queue=waited, total=time.monotonic() - self._began)
            failure, status, splice = self.response.failure(), self.response.status, self.response.splice
            if failure and status >= 500 and status != 501:
                raise RuntimeError(f"vLLM answered {status}: {failure.message}")
            if splice is not None and not splice.has_caught_up:
                raise _stream_broken()
            if failure:
                self.samples.clear()
            else:
                await asyncio.gather(*self._collectors)
        finally:
            for collector in self._collectors:
                if not collector.cancel() and not collector.cancelled():
                    collector.exception()

    def unstored_chunk(self) -> bytes | None:
        """Call this after storing the samples. What a client reads must never be ahead of them."""
        is_covered = all(sample.is_stored_as_far_as_streamed for sample in self.samples.values())
        return self.response.unstored_chunk() if is_streamed(self.job) and is_covered else None

    def complete(self, result: Result) -> Result:
        samples, response = [self.samples[index] for index in sorted(self.samples)], self.response
        prompt = samples[0].prompt if samples else result.prompt_ids
        earlier = [(span.version, span.weights_id) for sample in samples for span in sample.kept.versions]
        held = [(weights.version, weights.weights_id) for weights in self.weights]
        versions = [*sorted(set(earlier).difference(held)), *held]
        failure = response.failure()
        return replace(
            result,
            status="failed" if failure else "done",
            error=failure,
            prompt_ids=prompt,
            rollouts=[
                replace(sample.kept, prompt_ids=None if np.array_equal(sample.prompt, prompt) else sample.prompt)
                for sample in samples
            ],
            experts_start=self.experts_start,
            sampling=self._used[0],
            constrained=self._used[1],
            adapter_version=self._adapter.version if self._adapter else None,
            adapter_weights_id=self._adapter.weights_id if self._adapter else None,
            response=ApiResponse(response.status, response.content_type, bytes(response.body), versions, self._timing),
        )

    @property
    def _has_departed(self) -> bool:
        return self.response.splice is not None and self.response.splice.has_departed

    async def _serve(self, engine: ApiServer) -> None:
        self._serving, own = asyncio.create_task(engine.serve(self)), asyncio.current_task()
        try:
            await self._serving
        except asyncio.CancelledError:
            if not self._has_departed or (own is not None and own.cancelling()):
                raise

    def _is_exact(self, sample: ApiSample) -> bool:
        """Whether this engine goes on from the stored tokens as the first one would have."""
        kept, weights, most = sample.kept, self.weights[-1], self.job.max_staleness
        if sample.adapter != identity(self._adapter) or not sample.is_sound(self._info.vocab_size):
            return False
        if most is not None and any(
            weights.version - span.version > most or weights.undoes(span.version, span.weights_id)
            for span in kept.versions
        ):
            return False
        if sample.is_finished:
            return self.wants_experts == (kept.experts is not None)
        # Expert rows are not stored before the end, and only the weights that first computed them can do so again.
        has_same_weights = all(span.weights_id == weights.weights_id and not span.stale_cache for span in kept.versions)
        return sample.lineage == weights.lineage and (has_same_weights or not self.wants_experts)

    async def _collect(self, sample: ApiSample, generation: Generation) -> None:
        outcome = await generation.outcome()
        if outcome.finish_reason == "abort":
            raise RuntimeError("the engine aborted a sample unasked")
        check_logprobs(outcome)
        if self.wants_experts and self._info.routing:
            rows = len(sample.prompt) + sample.kept.token_count + outcome.token_count - 1 - self.experts_start
            await off_loop(size_of(outcome), check_experts, outcome.experts, rows, self._info.routing)
        sample.absorb(sample.joined(timed(outcome, self._waited)), outcome.token_count)
        self.steps += outcome.token_count
