"""A job's driver opens its samples in the engine, and makes its result.

`PromptDriver` starts them from token ids. `ApiDriver` leaves that to vLLM's serving code, and records what it starts.
From then on a sample is the same under both.
"""

import asyncio
import logging
import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.jobs import Job, Sampling, is_streamed, sample_count
from rollq_schemas.results import ABORTED, NO_TOKENS, ApiResponse, Failure, Result, Rollout, Timing, Tokens
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import describe, printable
from rollq_worker.engines.base import (
    NOTHING_SHOWN,
    ContextOverflow,
    Engine,
    Generation,
    Rejected,
    Request,
    Shown,
    Stored,
    Tokenizer,
    derive_seed,
    with_blocked,
)
from rollq_worker.engines.checks import check_fit, check_token_ids
from rollq_worker.jobs import WorkerContext
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.response import Response
from rollq_worker.jobs.sample import NOTHING, Sample, rows_of

log = logging.getLogger("rollq")

# A large group yields to the event loop after starting this many samples, so that heartbeats go on.
_STARTS_AT_ONCE = 16


async def prepare(held: HeldJob, worker: WorkerContext, engine: Engine) -> "Driver":
    """Fetch, check, tokenise and restore a claimed job. Raises `Rejected` if it can never run here."""
    spec = held.claim.spec or await worker.queue.jobs.payload(held.claim.id)
    try:
        job = await off_loop(len(spec), decode_job, spec)
    except CorruptRecord as error:
        remedy = "upgrade the workers if a newer rollq wrote it, and submit it again under a new id"
        raise Rejected("corrupt_job", f"{error}; {remedy}") from error
    if job.id != held.claim.id or sample_count(job) != held.claim.n:
        raise Rejected("corrupt_job", "the stored job belongs to another id; submit it again under a new id")
    held.job, held.is_streamed, held.experts_start = job, is_streamed(job), job.experts_start
    if job.turn is not None:
        held.continuation = Continuation(job, job.turn, worker.queue.conversations)
        await held.continuation.fetch()
    driver = (PromptDriver if job.request is None else ApiDriver)(held, worker, engine)
    await driver.prepare()
    return driver


class Driver:
    def __init__(self, held: HeldJob, worker: WorkerContext, engine: Engine) -> None:
        self._held, self._worker, self._engine = held, worker, engine
        self._collectors: list[asyncio.Task[None]] = []

    async def prepare(self) -> None:
        raise NotImplementedError

    async def run(self, on_start: Callable[[], None], on_sample_end: Callable[[], None]) -> Result | None:
        """The job's result, or None if it was cut short. After `on_start`, cancelling this leaks no request."""
        self._on_start, self._on_sample_end = on_start, on_sample_end
        try:
            result = await self._generate()
        finally:
            for collector in self._collectors:
                if not collector.cancel() and not collector.cancelled():
                    collector.exception()  # Only the first error counts, and asyncio would log the others.
        continuation = self._held.continuation
        return continuation.stored(result) if result and continuation else result

    async def _generate(self) -> Result | None:
        raise NotImplementedError

    async def _collect(self, sample: Sample) -> None:
        await self._held.collect(sample)
        self._on_sample_end()

    async def _restore(self) -> bool:
        """Returns whether all checkpoints could be read."""
        held, id = self._held, self._held.claim.id

        async def resolve(payload: Buffer) -> Buffer:
            try:
                return await self._worker.store.resolve(payload)
            except RollqError as error:
                log.warning("job %s has lost a checkpoint: %s", printable(id), describe(error), extra={"job": id})
                return b""

        stored = await asyncio.gather(*map(resolve, await self._worker.queue.results.checkpoints(id)))
        return await off_loop(sum(map(len, stored)), held.restore, stored)

    def _result(self, prompt: Tokens, rollouts: list[Rollout], expired: Failure | None = None) -> Result:
        held, job, info = self._held, self._held.job, self._engine.info
        shown = held.shown if rollouts and not job.scoring else NOTHING_SHOWN
        return Result(
            id=job.id,
            status="expired" if expired else "done",
            error=expired,
            prompt_ids=prompt,
            rollouts=rollouts,
            meta=job.meta,
            worker=self._worker.id,
            attempts=held.claim.attempt,
            run=held.claim.run,
            model=info.model,
            logprobs_mode=info.logprobs_mode,
            moe_layers=info.routing.moe_layers if info.routing and held.wants_experts else [],
            experts_start=held.experts_start,
            adapter=job.adapter,
            session=job.session,
            tag=job.tag,
            fingerprint=info.fingerprint,
            model_type=info.model_type,
            tokenizer=info.tokenizer,
            constrained=any(rollout.constrained is not None for rollout in rollouts),
            images=shown.images,
            mm_processor_kwargs=shown.mm_processor_kwargs,
            other_media=shown.other_media,
        )


class PromptDriver(Driver):
    async def prepare(self) -> None:
        held, job, engine = self._held, self._held.job, self._engine
        if not engine.info.generates:
            raise Rejected("unsupported", f"{engine.info.model} does not generate from prompts; send it API requests")
        if held.continuation is not None and held.continuation.follows_tokens:
            new = job.prompt if isinstance(job.prompt, np.ndarray) else (await engine.render(job)).tokens
            job = held.continuation.after_earlier_tokens(np.asarray(new, np.int32))
        prompt, self._media, held.shown = await engine.render(job)
        check_fit(job, prompt, engine.info)
        self._prompt_text = await engine.text_of(prompt) if job.prompt_text else None
        held.samples = {index: Sample(index) for index in range(held.claim.n)}
        self._prompt = held.prompt = prompt
        if held.claim.checkpoints:
            await self._restore()
        self._samples = [held.samples[index] for index in range(held.claim.n)]

    async def _generate(self) -> Result | None:
        held = self._held
        for sample in self._samples:
            held.open(sample, self._prompt, held.job.sampling, has_extras=False)
        unfinished = [sample for sample in self._samples if not sample.is_finished]
        if unfinished and held.is_aborted:
            return await self._of_aborted_samples()
        if unfinished and (expired := held.expiry(held.weights[-1], held.wanted, self._samples)):
            return self._of_samples(expired)
        if unfinished and (limit := self._worker.settings.log_prompts):
            _log_prompt(held.job, limit)
        for count, sample in enumerate(unfinished, 1):
            if held.state == "gone":
                return None
            held.begin(sample, await self._engine.start(self._request(sample)))
            if count % _STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._on_start()
        if len(unfinished) == 1:
            # Most jobs have one sample, and a task for it would cost as much as checking it.
            await held.collect(unfinished[0])
        else:
            self._collectors = [asyncio.create_task(self._collect(sample)) for sample in unfinished]
            await asyncio.gather(*self._collectors)
        if all(sample.is_finished for sample in unfinished):
            return self._of_samples()
        return await self._of_aborted_samples() if held.is_aborted else None

    @property
    def _wants_text(self) -> bool:
        job = self._held.job
        return not isinstance(job.prompt, np.ndarray) if job.sampling.detokenize is None else job.sampling.detokenize

    def _request(self, sample: Sample) -> Request:
        held, job, sampling = self._held, self._held.job, self._held.job.sampling
        return Request(
            prompt=self._prompt,
            earlier=sample.kept.token_ids,
            sampling=sampling,
            max_tokens=held.max_tokens(self._prompt, sampling),
            seed=None if sampling.seed is None else derive_seed(sampling.seed, sample.index, "sample"),
            text=self._wants_text,
            experts_start=held.experts_start + rows_of(sample.kept) if held.wants_experts else None,
            priority=job.priority,
            cache_salt=held.weights[-1].weights_id + (job.cache_salt or ""),
            adapter=held.adapter.weights_id if held.adapter else None,
            media=self._media,
            trace=job.trace,
            # The KV cache that a prefill engine holds can be fetched only once, so only one sample asks for it.
            kv_transfer_params=job.kv_transfer_params if sample.index == 0 and not held.claim.checkpoints else None,
            affinity=job.session or (job.id if held.claim.n > 1 else None),
            scoring=job.scoring,
        )

    def _of_samples(self, expired: Failure | None = None) -> Result:
        job, with_tokens = self._held.job, [sample for sample in self._samples if len(sample.kept.token_ids)]
        adapter = with_tokens[0].adapter if with_tokens else None
        rollouts = [self._remains(sample, adapter) if expired else sample.kept for sample in self._samples]
        if job.best_of and not expired:
            rollouts = sorted(rollouts, key=lambda rollout: -rollout.logprob_sum)[: job.n]
        return replace(
            self._result(NO_TOKENS if job.scoring else self._prompt, rollouts if with_tokens else [], expired),
            prompt_text=self._prompt_text,
            adapter_version=adapter[1] if adapter else None,
            adapter_weights_id=adapter[0] if adapter else None,
            sampling=with_blocked(job.sampling, self._engine.info.placeholders.blocked_under(job.sampling)),
        )

    async def _of_aborted_samples(self) -> Result:
        """It has a rollout for each sample that was asked for, even one without tokens."""
        held = self._held
        for sample in self._samples:
            # A dead worker has stored no experts, and a trainer that replays them must not get tokens without.
            if not sample.count() or (held.lacks_rows(sample) and not held.is_streamed):
                sample.restart()
        rollouts = (result := self._of_samples(ABORTED)).rollouts[: held.job.n] or [NOTHING] * held.job.n
        for index, rollout in enumerate(rollouts):
            if self._wants_text and rollout.text is None:
                rollouts[index] = replace(rollout, text=await self._engine.text_of(rollout.token_ids))
        return replace(result, rollouts=rollouts)

    def _remains(self, sample: Sample, adapter: tuple[str, int] | None) -> Rollout:
        """What an expired job keeps of a sample. A result names one adapter, and has all expert rows or none."""
        if sample.adapter != adapter:
            return NOTHING
        sampling, kept = self._held.job.sampling, sample.kept
        if not sample.is_finished and (sampling.structured_outputs or sampling.thinking_token_budget is not None):
            # Only a finished sample knows which of its tokens were narrowed.
            kept = replace(kept, constrained=np.ones(kept.token_count, bool))
        return replace(kept, experts=None) if self._held.lacks_rows(sample) else kept


class ApiDriver(Driver):
    """This is the `Exchange` through which the engine answers."""

    async def prepare(self) -> None:
        held, job, info = self._held, self._held.job, self._engine.info
        assert job.request is not None
        if job.experts and info.routing is None:
            raise Rejected("no_experts", f"the job needs experts, but {info.no_experts}")
        if job.turn is not None:
            check_token_ids(job.sampling, info)
        self.request = held.continuation.whole_request() if held.continuation else job.request
        self.sampling = job.sampling if job.turn and not job.turn.whole else None
        self._used: Sampling | None = None
        self._overflow: Failure | None = None
        self._has_a_prompt = False
        self._response = held.response = Response()
        # The client may have read what this worker cannot.
        if held.claim.checkpoints and not await self._restore() and held.is_streamed:
            raise _stream_broken()
        self.has_stored_samples = bool(held.samples)

    async def _generate(self) -> Result:
        held, engine, response = self._held, self._engine, self._response
        if expired := held.expiry(held.weights[-1], held.wanted, ()):
            return self._result(NO_TOKENS, [], expired)
        self._on_start()
        # It is a task, so that `write` can stop a response that has departed from what the client has read.
        self._serving = asyncio.create_task(engine.serve(self))
        try:
            await self._serving
        except asyncio.CancelledError:
            if not response.has_departed or held.task.cancelling():
                raise
        timing = Timing(redis_queue=held.waited, total=time.monotonic() - held.started_at)
        if (failure := self._overflow or response.failure()) and response.status >= 500 and response.status != 501:
            raise RuntimeError(f"vLLM answered {response.status}: {failure.message}")
        if not response.has_caught_up:
            raise _stream_broken()
        if not failure:
            await asyncio.gather(*self._collectors)
        return self._of_response([] if failure else held.open_samples(), failure, timing)

    def _of_response(self, samples: list[Sample], failure: Failure | None, timing: Timing) -> Result:
        held, response, prompt = self._held, self._response, samples[0].prompt if samples else NO_TOKENS
        own = [(weights.version, weights.weights_id) for weights in held.weights]
        earlier = {(span.version, span.weights_id) for sample in samples for span in sample.kept.versions}
        versions = [*sorted(earlier.difference(own)), *own]
        rollouts = [
            replace(
                sample.kept,
                prompt_ids=None if np.array_equal(sample.prompt, prompt) else sample.prompt,
                experts=None if held.is_aborted and held.lacks_rows(sample) else sample.kept.experts,
            )
            for sample in samples
        ]
        is_cut = held.is_aborted and not (samples and all(sample.is_finished for sample in samples))
        if is_cut:
            response.mark_as_cut()
        return replace(
            self._result(prompt, rollouts),
            status="failed" if failure else "expired" if is_cut else "done",
            error=failure or (ABORTED if is_cut else None),
            sampling=self._used,
            adapter_version=held.adapter.version if held.adapter else None,
            adapter_weights_id=held.adapter.weights_id if held.adapter else None,
            response=ApiResponse(response.status, response.content_type, bytes(response.body), versions, timing),
        )

    # `Exchange`, in engines/base.py, explains the members below.

    @property
    def job(self) -> Job:
        return self._held.job

    @property
    def is_aborted(self) -> bool:
        return self._held.is_aborted

    @property
    def cache_salt(self) -> str:
        return self._held.weights[-1].weights_id

    @property
    def adapter(self) -> tuple[str, str] | None:
        adapter = self._held.adapter
        return (self.job.adapter, adapter.weights_id if adapter else "") if self.job.adapter else None

    @property
    def experts_start(self) -> int | None:
        return self._held.experts_start if self._held.wants_experts else None

    def note_shown(self, shown: Shown) -> None:
        if self._has_a_prompt and shown != self._held.shown:
            shown = Shown([], {}, ["the images of several prompts"])
        self._held.shown, self._has_a_prompt = shown, True

    async def prompt_for(self, rendered: Tokens, tokenizer: Tokenizer | None) -> Tokens:
        continuation = self._held.continuation
        assert continuation is not None
        prompt = await off_loop(rendered.nbytes, continuation.joined, rendered, tokenizer, self._held.shown)
        if len(prompt) >= (context := self._engine.info.context):
            # Agent frameworks know these words. The serving code keeps nothing else, so the code is noted here.
            message = f"the prompt has {len(prompt):,} tokens, and the maximum context length is {context:,}"
            self._overflow = Failure("context_length", message)
            raise ContextOverflow(self._overflow.code, message)
        held, kept = self._held, self._held.samples.get(0, Sample(0)).kept
        # Only a finished sample has stored rows. They keep their place, whatever the weights are by now.
        if rows_of(kept):
            has_all_rows = rows_of(kept) == len(prompt) + kept.token_count - 1
        else:
            has_all_rows = continuation.needs_all_rows(held.weights[-1], held.adapter)
        held.experts_start = 0 if has_all_rows else continuation.first_new_row(prompt)
        return prompt

    def respond(self, status: int, content_type: str) -> None:
        self._response.start(status, content_type)

    def write(self, data: bytes) -> None:
        self._response.write(data)
        if self._response.has_departed and not self._serving.cancelling():
            self._serving.cancel()

    def open_sample(
        self, index: int, prompt: Tokens, sampling: Sampling, *, constrained: bool, has_extras: bool
    ) -> Stored:
        held, sample = self._held, self._held.samples.setdefault(index, Sample(index))
        self._used, stored_tokens = sampling, sample.count()
        has_extras = has_extras or bool(held.shown.other_media)
        # The serving code cannot be given even a finished sample again if it needs more than the tokens.
        sample.takes_checkpoints = held.is_memoryless(sampling, constrained or has_extras)
        # A client is better served by a fresh answer than by the news that its first one has gone stale.
        if stored_tokens and (not sample.takes_checkpoints or held.expiry(held.weights[-1], held.wanted, [sample])):
            sample.restart()
        held.open(sample, prompt, sampling, has_extras=constrained or has_extras)
        if sample.count() < stored_tokens or not sample.takes_checkpoints:
            # Drawing again until the text happens to be the same would favour the likeliest samples.
            self._response.give_up_resuming()
        return Stored(sample.kept, list(sample.steps))

    def record(self, index: int, generation: Generation) -> None:
        self._held.begin(sample := self._held.samples[index], generation)
        self._collectors.append(asyncio.create_task(self._collect(sample)))

    def note_step(self, index: int, count: int) -> None:
        self._held.samples[index].note_step(count)

    def note_progress(self) -> None:
        self._held.work += 1


def _log_prompt(job: Job, limit: int) -> None:
    text = str(job.prompt[:limit].tolist() if isinstance(job.prompt, np.ndarray) else job.prompt)
    log.info("job %s starts with the prompt: %s", printable(job.id), printable(text, limit), extra={"job": job.id})


def _stream_broken() -> Rejected:
    why = "part of the response had been streamed when it was cut off, and this request cannot go on from there"
    return Rejected("stream_broken", f"{why}; send it again")
