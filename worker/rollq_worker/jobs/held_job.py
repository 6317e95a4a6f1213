"""A claimed job: what was stored of it, what may be continued, and the result that it makes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.checkpoints import decode_checkpoint, encode_checkpoint
from rollq_schemas.codec.parts import Buffer, Payload
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.control import Publication
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import Job
from rollq_schemas.queue.leases import Claim, ClaimFilter
from rollq_schemas.results import Experts, Failure, Result, Rollout, Tokens
from rollq_schemas.runtime.tasks import off_loop
from rollq_worker.engines.base import EngineInfo, Generation, Rejected, Rendered, Request, derive_seed
from rollq_worker.engines.checks import check_experts, check_logprobs
from rollq_worker.jobs.api_call import ApiCall
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.sample import NOTHING, Sample, identity, rows_of, timed
from rollq_worker.jobs.states import TRANSITIONS, State

_NOT_DECODED = Job(prompt=NOTHING.token_ids)


class ServingConfig(NamedTuple):
    """The conditions under which jobs may start."""

    claim_filter: ClaimFilter
    weights: Publication
    wanted: Publication
    adapters: dict[str, Publication | None]
    """Every adapter of the queue. None stands for one that is paused or not loaded yet."""


class Unstored(NamedTuple):
    """A checkpoint that has yet to be encoded, which may be much work."""

    encode: Callable[[], Payload]
    size: int
    tokens: int
    on_lost: Callable[[], None]


UNDONE_WEIGHTS = Failure("stale", "some of its tokens are from weights that a rollback has undone")


def too_stale(job: Job, oldest: int | None, wanted_version: int) -> Failure | None:
    if job.max_staleness is None or oldest is None or wanted_version - oldest <= job.max_staleness:
        return None
    return Failure(
        "stale",
        f"its oldest token is from version {oldest} and the queue is at {wanted_version}, "
        f"past its max_staleness of {job.max_staleness}",
    )


class HeldJob:
    task: asyncio.Task[None]

    def __init__(self, claim: Claim, info: EngineInfo) -> None:
        self.claim, self.job = claim, _NOT_DECODED
        self.state: State = "preparing"
        self.prompt: Tokens = NOTHING.token_ids
        self.prompt_text: str | None = None
        self._samples: list[Sample] = []
        self.call: ApiCall | None = None
        """This is set for an API request, whose samples appear as vLLM's serving code starts them."""
        self.continuation: Continuation | None = None
        self._media: Any = None
        self._checked_experts: Experts | None = None
        self.adapter: Publication | None = None
        self.admitted: asyncio.Future[ServingConfig] = asyncio.get_running_loop().create_future()
        self.slots = 0
        """The number of its samples that are in the engine."""
        self.claimed_at = self.started_at = self.checkpointed_at = self.proving_since = time.monotonic()
        self._info = info

    @property
    def samples(self) -> list[Sample]:
        return self._samples if self.call is None else [*self.call.samples.values()]

    @property
    def is_gone(self) -> bool:
        return self.state not in TRANSITIONS

    @property
    def has_media(self) -> bool:
        return self._media is not None

    @property
    def wants_experts(self) -> bool:
        return self._info.routing is not None and self.job.experts is not False

    def generations(self) -> list[Generation]:
        return [sample.generation for sample in self.samples if sample.generation is not None]

    async def adopt(self, rendered: Rendered, checkpoints: list[Buffer | None]) -> None:
        """None stands for a checkpoint that cannot be read."""
        self.prompt, self._media = rendered
        samples, readable = [Sample(index) for index in range(self.claim.n)], [*filter(None, checkpoints)]
        is_sound = not readable or await off_loop(sum(map(len, readable)), self._restore, samples, readable)
        for sample in samples:
            if not is_sound or (len(readable) < len(checkpoints) and not sample.count()):
                sample.restart()
        self._samples = samples

    def _restore(self, samples: list[Sample], checkpoints: list[Buffer]) -> bool:
        try:
            for payload in checkpoints:
                for place, tail in decode_checkpoint(payload):
                    samples[place.sample].restore(place, tail)
        except (CorruptRecord, IndexError, ValueError):
            return False
        return all(sample.is_sound(self._info.vocab_size) for sample in samples)

    def take_on(self, config: ServingConfig) -> bool:
        """Choose its adapter and the stored tokens to keep. Returns False if its weights are not there yet."""
        if self.call is not None and self.job.adapter is None and self.call.model in config.adapters:
            self.job = replace(self.job, adapter=self.call.model)
        job, weights = self.job, config.weights
        if job.adapter is not None and job.adapter not in config.adapters:
            message = f"the queue has no adapter {job.adapter!r}; load it first with load_adapter"
            raise Rejected("unknown_adapter", message)
        self.adapter = None if job.adapter is None else config.adapters[job.adapter]
        if (job.adapter is not None and self.adapter is None) or (job.min_version or 0) > weights.version:
            return False
        if job.max_version is None or weights.version <= job.max_version:
            self._restart_inexact_samples(weights)
        return True

    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.is_finished]

    def _restart_inexact_samples(self, weights: Publication) -> None:
        """Drop the stored tokens from which this engine could not go on as the first one would have."""
        for sample in self.samples:
            if not len(sample.kept.token_ids):
                continue
            same_adapter = sample.adapter == identity(self.adapter)
            if sample.is_finished:
                exact = not self.wants_experts or not self.lacks_rows(sample)
            else:
                exact = self._can_continue(sample, weights)
            if not (same_adapter and exact):
                sample.restart()

    def lacks_rows(self, sample: Sample) -> bool:
        return rows_of(sample.kept) < self._rows_for(len(sample.kept.token_ids))

    def _rows_for(self, tokens: int) -> int:
        return len(self.prompt) + tokens - 1 - self.job.experts_start if tokens else 0

    def _can_continue(self, sample: Sample, weights: Publication) -> bool:
        sampling, kept = self.job.sampling, sample.kept
        # These settings tell output tokens from prompt tokens, and a continuation passes both as its prompt.
        if (
            sampling.structured_outputs
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.bad_words
            or sampling.prompt_logprobs is not None
            or self._info.sampling_masks
            or self.has_media
        ):
            return False
        if sample.lineage != weights.lineage or len(kept.token_ids) >= self._max_tokens():
            return False
        if not self.wants_experts:
            return kept.experts is None
        # A missing row can be computed again only by the weights that first computed it.
        rows = rows_of(kept)
        return all(span.weights_id == weights.weights_id for span in kept.versions if self._rows_for(span.end) > rows)

    def _max_tokens(self) -> int:
        room = self._info.context - len(self.prompt)
        return min(room, self.job.sampling.max_tokens or room)

    def expiry(self, version: int, wanted: Publication) -> Failure | None:
        """The reason, if there is one, why it may make no further token under `version`."""
        job = self.job
        if job.max_version is not None and version > job.max_version:
            return Failure(
                "max_version", f"the weights are at version {version}, past its max_version of {job.max_version}"
            )
        if job.max_staleness is None:
            return None
        made_by = [(span.version, span.weights_id) for sample in self.samples for span in sample.spans()]
        made_by += job.turn.made_by if job.turn else []
        if any(wanted.undoes(*weights) for weights in made_by):
            return UNDONE_WEIGHTS
        return too_stale(job, min(made_by)[0] if made_by else None, wanted.version)

    def can_switch_to(self, weights: Publication, *, keep_cache: bool) -> bool:
        """Whether its running samples may go on under `weights` where they stand."""
        if (self.job.min_version or 0) > weights.version or self.expiry(weights.version, weights):
            return False
        # A job that has made no token here is as good as new, and must not begin on the old weights' cache.
        if keep_cache and not any(one.count() for one in self.generations()) and not (self.call and self.call.steps):
            return False
        # Rows that are still to be computed again would come from the wrong weights.
        if self.call is not None:
            return not self.call.awaits_earlier_experts
        return not self.wants_experts or not any(
            sample.generation is not None and sample.generation.count() == 0 and self.lacks_rows(sample)
            for sample in self.samples
        )

    def request(self, sample: Sample, weights: Publication) -> Request:
        job, sampling = self.job, self.job.sampling
        text = not isinstance(job.prompt, np.ndarray) if sampling.detokenize is None else sampling.detokenize
        return Request(
            prompt=self.prompt,
            earlier=sample.kept.token_ids,
            sampling=sampling,
            max_tokens=self._max_tokens(),
            seed=None if sampling.seed is None else derive_seed(sampling.seed, sample.index, "sample"),
            text=text,
            experts_start=job.experts_start + rows_of(sample.kept) if self.wants_experts else None,
            priority=job.priority,
            cache_salt=weights.weights_id + (job.cache_salt or ""),
            adapter=self.adapter.weights_id if self.adapter else None,
            media=self._media,
            trace=job.trace,
            # The KV cache that a prefill engine holds can be fetched only once, so only one sample asks for it.
            kv_transfer_params=job.kv_transfer_params if sample.index == 0 and not self.claim.checkpoints else None,
            affinity=job.session or (job.id if self.claim.n > 1 else None),
        )

    async def absorb(self, sample: Sample, outcome: Rollout) -> None:
        """Raises `Rejected` for output that must not become data."""
        whole = await off_loop(size_of(sample.kept) + size_of(outcome), self._checked, sample, outcome)
        sample.absorb(whole, len(outcome.token_ids))

    def _checked(self, sample: Sample, outcome: Rollout) -> Rollout:
        """The whole sample. This may run on a thread, so it changes nothing that the event loop reads."""
        check_logprobs(outcome)
        if len(outcome.token_ids) and self.wants_experts:
            assert self._info.routing is not None
            rows = self._rows_for(len(sample.kept.token_ids) + len(outcome.token_ids)) - rows_of(sample.kept)
            check_experts(outcome.experts, rows, self._info.routing, self._checked_experts)
            self._checked_experts = outcome.experts
        return sample.joined(timed(outcome, self.waited))

    @property
    def waited(self) -> float:
        return self.claim.waited + self.started_at - self.claimed_at

    def switch(self, weights: Publication, *, stale_cache: bool) -> None:
        for sample in self.samples:
            sample.switch(weights, stale_cache=stale_cache)
        if self.call is not None:
            self.call.switch(weights, stale_cache=stale_cache)

    def checkpoints(self) -> Iterator[Unstored]:
        """The samples' new tokens and then, for a streamed API request, the response's new bytes."""
        self.checkpointed_at, tokens = time.monotonic(), sum(sample.count() for sample in self.samples)
        if tails := [tail for sample in self.samples if (tail := sample.unstored_tail())]:
            encode = partial(encode_checkpoint, tails, len(self.prompt) - self.job.experts_start)
            yield Unstored(encode, sum(size_of(rollout) for _, rollout in tails), tokens, self.forget_stored)
        if self.call is not None and (chunk := self.call.unstored_chunk()) is not None:
            yield Unstored(partial(bytes, chunk), 0, tokens, self.forget_stored)

    def forget_stored(self) -> None:
        if self.call is not None:
            self.call.response.forget_stored()
        for sample in self.samples:
            sample.forget_stored()

    def result(self, worker: str, expired: Failure | None = None) -> Result:
        adapter = next((sample.adapter for sample in self.samples if len(sample.kept.token_ids)), None)
        rollouts = [self._remains(sample, adapter) if expired else sample.kept for sample in self.samples]
        if self.job.best_of and not expired:
            rollouts = sorted(rollouts, key=lambda rollout: -rollout.logprob_sum)[: self.job.n]
        routing = self._info.routing
        result = Result(
            id=self.claim.id,
            status="expired" if expired else "done",
            error=expired,
            prompt_ids=self.prompt,
            prompt_text=self.prompt_text,
            rollouts=rollouts if any(len(rollout.token_ids) for rollout in rollouts) else [],
            meta=self.job.meta,
            worker=worker,
            attempts=self.claim.attempt,
            run=self.claim.run,
            model=self._info.model,
            logprobs_mode=self._info.logprobs_mode,
            moe_layers=routing.moe_layers if routing and self.wants_experts else [],
            experts_start=self.job.experts_start,
            adapter=self.job.adapter,
            adapter_version=adapter[1] if adapter else None,
            adapter_weights_id=adapter[0] if adapter else None,
            session=self.job.session,
            tag=self.job.tag,
            fingerprint=self._info.fingerprint,
            sampling=None if self.call else self.job.sampling,
            constrained=self.job.sampling.structured_outputs is not None,
        )
        if self.call is not None and not expired:
            result = self.call.complete(result)
        return self.continuation.stored(result) if self.continuation else result

    def _remains(self, sample: Sample, adapter: tuple[str, int] | None) -> Rollout:
        """What an expired job keeps of a sample. A result names one adapter, and has all expert rows or none."""
        if sample.adapter != adapter:
            return NOTHING
        return replace(sample.kept, experts=None) if self.lacks_rows(sample) else sample.kept
