"""A claimed job and its samples, whichever driver opens them.

`HeldJob.can_resume` is the one rule for stored tokens: a sample goes on from them only if this engine would go on
exactly as the first one would have. Otherwise the sample starts again from its prompt.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rollq_schemas.codec.checkpoints import decode_checkpoint, decode_chunk, encode_checkpoint, is_chunk
from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.codec.images import image_digest
from rollq_schemas.codec.results import size_of
from rollq_schemas.control import WeightVersion, stale_failure, staleness
from rollq_schemas.episodes import checksum
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.queue.leases import Claim, ClaimFilter
from rollq_schemas.results import Experts, Failure, Rollout, Tokens
from rollq_schemas.runtime.tasks import off_loop
from rollq_worker.engines.base import NOTHING_SHOWN, EngineInfo, Generation, Rejected
from rollq_worker.engines.checks import check_experts, check_logprobs, check_placeholders
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.outbox import Unstored
from rollq_worker.jobs.response import Response
from rollq_worker.jobs.sample import NOTHING, Sample, concatenate, rows_of

# A job is prepared (decoded, tokenised and restored), waits for a slot, starts its samples, and runs. A stopping job
# is being cut short, to go on elsewhere. Redis sees a job in any of these as `running`, until it is gone from here.
State = Literal["preparing", "waiting", "starting", "running", "stopping", "gone"]

_NOT_DECODED = Job(prompt=NOTHING.token_ids)


class ServingConfig(NamedTuple):
    """The conditions under which jobs may start."""

    claim_filter: ClaimFilter
    weights: WeightVersion
    wanted: WeightVersion
    adapters: dict[str, WeightVersion | None]
    """Every published adapter. None stands for one that is paused or not loaded yet."""


class HeldJob:
    task: asyncio.Task[None]
    wanted: WeightVersion
    """The queue's weights when the job started, against which its staleness is measured."""

    def __init__(self, claim: Claim, info: EngineInfo) -> None:
        self.claim, self.job, self.info = claim, _NOT_DECODED, info
        self.state: State = "preparing"
        self.admitted: asyncio.Future[ServingConfig] = asyncio.get_running_loop().create_future()
        self.slots = self.ended_samples = self.experts_start = 0
        self.claimed_at = self.started_at = self.checkpointed_at = self.proving_since = time.monotonic()
        self.prompt: Tokens | None = None
        """An API request has none until the engine has rendered it."""
        self.samples: dict[int, Sample] = {}
        self.response: Response | None = None
        self.continuation: Continuation | None = None
        self.adapter: WeightVersion | None = None
        self.weights: list[WeightVersion] = []
        """All weights that the engine has held since the job started. The last are in force."""
        self.shown = NOTHING_SHOWN
        self.is_streamed = self.has_failed = False
        self.is_aborted = False
        """Whether it is to end with the tokens that it has."""
        self.can_go_on = True
        """Whether another engine would go on from its tokens, and not start again."""
        self.is_passed_on = False
        """It leaves because this worker is slow."""
        self.work = 0
        """The tokens that the engine has made for samples that have left it, and its steps of any other work."""
        self._stale_cache = False
        self._checked_experts: Experts | None = None

    @property
    def can_be_cut(self) -> bool:
        """Whether its samples may be aborted under it. vLLM's serving code would pass that for a whole answer."""
        return self.response is None

    @property
    def model(self) -> str | None:
        """The name that an API request asks for."""
        body = self.job.request.body if self.job.request else None
        return model if isinstance(body, dict) and isinstance(model := body.get("model"), str) else None

    @property
    def has_media(self) -> bool:
        return self.shown != NOTHING_SHOWN

    @property
    def wants_experts(self) -> bool:
        return self.info.routing is not None and self.job.experts is not False

    @property
    def waited(self) -> float:
        return self.claim.waited + self.started_at - self.claimed_at

    def open_samples(self) -> list[Sample]:
        return [sample for _, sample in sorted(self.samples.items()) if len(sample.prompt)]

    def generations(self) -> list[Generation]:
        return [sample.generation for sample in self.samples.values() if sample.generation is not None]

    def tokens_made(self) -> int:
        """What this engine has made for the job so far. Stored tokens do not count."""
        return self.work + sum(generation.count() for generation in self.generations())

    def restore(self, checkpoints: list[Buffer]) -> bool:
        """Returns whether all were whole. Those after a damaged one still count, or the job could never get past it."""
        # This may run on a thread, so the event loop gets to see the samples only when they are complete.
        samples, is_whole = {index: Sample(index) for index in self.samples}, True
        for payload in checkpoints:
            try:
                if self.response is not None and is_chunk(payload):
                    self.response.restore(*decode_chunk(payload))
                else:
                    for position, tail in decode_checkpoint(payload):
                        samples.setdefault(position.sample, Sample(position.sample)).restore(position, tail)
            except ValueError:
                is_whole = False
        for sample in samples.values():
            if not (is_whole or sample.count()) or not sample.is_sound(self.info.vocab_size):
                is_whole = False
                sample.restart()
        self.samples = samples
        return is_whole

    def take_on(self, config: ServingConfig) -> bool:
        """Choose its weights and its adapter. Returns False if they are not there yet."""
        if self.job.adapter is None and self.model in config.adapters:
            self.job = replace(self.job, adapter=self.model)
        if (name := self.job.adapter) in config.adapters:
            self.adapter = config.adapters[name]
        elif name is not None and self.adapter is None:
            remedy = "load it first with load_adapter, or start the workers with --adapters"
            remedy = "a pin has only the adapters that were loaded before it" if config.claim_filter.pin else remedy
            raise Rejected("unknown_adapter", f"the queue has no adapter {name!r}; {remedy}")
        if config.claim_filter.pin and (self.job.min_version or 0) > config.weights.version:
            raise Rejected("invalid_job", f"its pin stays at version {config.weights.version}, below its min_version")
        self.weights, self.wanted = [config.weights], config.wanted
        self.started_at = self.checkpointed_at = time.monotonic()
        has_weights = (self.job.min_version or 0) <= config.weights.version and not self.needs_newer(config)
        return (name is None or self.adapter is not None) and has_weights

    def needs_newer(self, config: ServingConfig) -> bool:
        """Whether the tokens of a worker that is behind would be too stale from the start."""
        behind = staleness([(config.weights.version, config.weights.weights_id)], config.wanted)
        return self.job.max_staleness is not None and behind > self.job.max_staleness

    def open(self, sample: Sample, prompt: Tokens, sampling: Sampling, *, has_extras: bool) -> None:
        """Give the sample its prompt, and drop its stored tokens unless it can be resumed."""
        # An image at a URL may have changed since the sample began, under the same tokens.
        sample.prompt, sample.prompt_checksum = prompt, checksum(prompt) + "".join(map(image_digest, self.shown.images))
        if self.prompt is None:
            self.prompt = prompt
        self.can_go_on &= self.is_memoryless(sampling, has_extras)
        # A job that is past its max_version keeps what it has, since it will make no other token.
        may_restart = len(sample.kept.token_ids) and not self._past_max_version(self.weights[-1])
        if may_restart and not self.can_resume(sample, sampling, has_extras=has_extras):
            sample.restart()
        self.ended_samples += sample.is_finished

    def can_resume(self, sample: Sample, sampling: Sampling, *, has_extras: bool) -> bool:
        kept, weights = sample.kept, self.weights[-1]
        # The prompt is rendered anew here, and a template may put in the date. Format 1 stores no checksum for some.
        if sample.stored_prompt not in ("", sample.prompt_checksum) or sample.adapter != self._adapter_identity():
            return False
        if kept.experts is not None and not self.wants_experts:
            return False
        if sample.is_finished:
            return not self.lacks_rows(sample)
        has_room = kept.token_count < self.max_tokens(sample.prompt, sampling)
        if not (has_room and sample.lineage == weights.lineage and self.is_memoryless(sampling, has_extras)):
            return False
        # Missing expert rows are computed again, and only the same weights on a fresh cache give the same rows.
        lacking = (span for span in kept.versions if self._rows_for(sample, span.end) > rows_of(kept))
        return all(span.weights_id == weights.weights_id and not span.stale_cache for span in lacking)

    def is_memoryless(self, sampling: Sampling, has_extras: bool) -> bool:
        """Whether sampling treats output tokens and prompt tokens alike, as a resumed sample passes both as its prompt.

        `has_extras` stands for all that `Sampling` does not show and a checkpoint does not hold, such as audio.
        """
        return not (
            has_extras
            or self.info.sampling_masks
            or sampling.structured_outputs
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.bad_words
            or sampling.prompt_logprobs is not None
        )

    def max_tokens(self, prompt: Tokens, sampling: Sampling) -> int:
        room = self.info.context - len(prompt)
        return min(room, sampling.max_tokens or room)

    def lacks_rows(self, sample: Sample) -> bool:
        return rows_of(sample.kept) < self._rows_for(sample, len(sample.kept.token_ids))

    def expiry(self, weights: WeightVersion, wanted: WeightVersion, samples: Iterable[Sample]) -> Failure | None:
        """The reason, if there is one, why these samples may make no further token under `weights`."""
        job = self.job
        if self._past_max_version(weights):
            message = f"the weights are at version {weights.version}, past its max_version of {job.max_version}"
            return Failure("max_version", message)
        if job.max_staleness is None:
            return None
        made_by = [(span.version, span.weights_id) for sample in samples for span in sample.spans()]
        made_by += job.turn.made_by if job.turn else []
        return stale_failure(made_by, staleness(made_by, wanted), job.max_staleness)

    def begin(self, sample: Sample, generation: Generation) -> None:
        sample.begin(generation, self.weights[-1], self._adapter_identity(), stale_cache=self._stale_cache)

    def can_switch_to(self, weights: WeightVersion, *, keep_cache: bool) -> bool:
        """Whether its running samples may go on under `weights` where they stand."""
        # Scores come from one pass over the row, which must not span two sets of weights.
        if self.job.scoring is not None:
            return False
        samples = self.open_samples()
        if (self.job.min_version or 0) > weights.version or self.expiry(weights, weights, samples):
            return False
        # A job that has made no token here is as good as new, and must not begin on the old weights' cache.
        if keep_cache and not self.tokens_made():
            return False
        # Expert rows that are still to be computed again would come from the wrong weights. A restored sample that is
        # not open yet may be opened while they load, and would then be judged by the old ones.
        if self.wants_experts and len(samples) < len(self.samples):
            return False
        return not any(one.generation and not one.generation.count() and self.lacks_rows(one) for one in samples)

    def switch(self, weights: WeightVersion, *, stale_cache: bool) -> None:
        # A sample that begins later may have taken the old cache salt just now, so it is marked too.
        self.weights.append(weights)
        self.wanted, self._stale_cache = weights, stale_cache
        for sample in self.samples.values():
            sample.switch(weights, stale_cache=stale_cache)

    async def collect(self, sample: Sample) -> None:
        """Wait until the sample leaves the engine. Raises `Rejected` for output that must not become data."""
        assert sample.generation is not None
        outcome = await sample.generation.outcome()
        if outcome.finish_reason == "abort" and self.state != "stopping" and not self.is_aborted:
            raise RuntimeError("the engine aborted a sample unasked")
        sample.end(await off_loop(size_of(sample.kept) + size_of(outcome), self._checked, sample, outcome))
        self.work += len(outcome.token_ids)
        self.ended_samples += 1

    def checkpoints(self) -> Iterator[Unstored]:
        """The samples' new tokens, and then the response's new bytes, which must never be ahead of the tokens."""
        samples, self.checkpointed_at = self.samples.values(), time.monotonic()
        tokens = sum(sample.count() for sample in samples)
        if self.prompt is not None and (tails := [tail for sample in samples if (tail := sample.unstored_tail())]):
            encode = partial(encode_checkpoint, tails, len(self.prompt) - self.experts_start)
            yield Unstored(encode, sum(size_of(rollout) for _, rollout in tails), tokens, self._forget_stored)
        may_stream = self.is_streamed and all(sample.is_stored_as_far_as_streamed for sample in samples)
        # The end of an aborted response may still be corrected, so it goes only with the result.
        if may_stream and not self.is_aborted and self.response and (chunk := self.response.unstored_chunk()):
            yield Unstored(partial(bytes, chunk), 0, tokens, self._forget_stored)

    def _forget_stored(self) -> None:
        if self.response is not None:
            self.response.forget_stored()
        for sample in self.samples.values():
            sample.forget_stored()

    def _checked(self, sample: Sample, outcome: Rollout) -> Rollout:
        """The whole sample. This may run on a thread, so it changes nothing that the event loop reads."""
        check_logprobs(outcome)
        if self.job.scoring is None:
            check_placeholders(outcome, self.info)
        tokens, seconds = len(outcome.token_ids), outcome.timing.total
        if tokens and self.wants_experts and self.info.routing:
            rows = self._rows_for(sample, len(sample.kept.token_ids) + tokens) - rows_of(sample.kept)
            check_experts(outcome.experts, rows, self.info.routing, self._checked_experts)
            self._checked_experts = outcome.experts
        timing = replace(
            outcome.timing, redis_queue=self.waited, tokens_per_second=tokens / seconds if seconds else None
        )
        return concatenate(sample.kept, replace(outcome, timing=timing))

    def _rows_for(self, sample: Sample, tokens: int) -> int:
        """The expert rows of a sample of that many tokens. Its last token was never routed."""
        return len(sample.prompt) + tokens - 1 - self.experts_start if tokens and self.wants_experts else 0

    def _past_max_version(self, weights: WeightVersion) -> bool:
        return self.job.max_version is not None and weights.version > self.job.max_version

    def _adapter_identity(self) -> tuple[str, int] | None:
        return None if self.adapter is None else (self.adapter.weights_id, self.adapter.version)
