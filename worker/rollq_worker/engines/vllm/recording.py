"""The engine as vLLM's serving code sees it: each request gets rollq's salt and adapter, and is recorded.

To resume a sample, its stored tokens pass through the output processor as if the engine had just made them. So the
text, the stop strings and the parsers see the whole sample, and the engine gets those tokens as part of the prompt.
"""

import asyncio
import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from vllm.exceptions import VLLMNotFoundError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists

from rollq_schemas.jobs import TOKEN_ROUTE, Sampling
from rollq_schemas.results import Rollout
from rollq_worker.engines.base import (
    NOTHING_SHOWN,
    Exchange,
    Rejected,
    Shown,
    Stored,
    Tokenizer,
    derive_seed,
    with_blocked,
)
from rollq_worker.engines.vllm import patches
from rollq_worker.engines.vllm.adapters import LoraAdapters
from rollq_worker.engines.vllm.generation import ServedGeneration
from rollq_worker.engines.vllm.images import Images, placed
from rollq_worker.engines.vllm.narrowing import Narrowing, has_a_form
from rollq_worker.engines.vllm.requests import (
    Ranks,
    as_sampling,
    check_list_lengths,
    overridden,
    seed_apart,
    thinking_budget,
)

# A replay yields to the event loop after this many outputs, so that heartbeats go on.
_OUTPUTS_AT_ONCE = 64


@dataclass
class ServedRequest:
    """An API request while vLLM's serving code answers it."""

    exchange: Exchange
    records: bool
    max_tokens: int | None = None
    samples: int = 0
    first_samples: dict[str, int] = field(default_factory=dict)
    """The index of the first sample of each of its prompts, by the prompt's request id."""
    sampling: dict[str, Sampling] = field(default_factory=dict)
    """The settings that the engine has been given for each prompt, before vLLM adds to them."""
    reply: Any = None
    """The engine's output for an episode's turn, once the sample is complete."""


CURRENT: ContextVar[ServedRequest | None] = ContextVar("rollq_call", default=None)


class RecordingClient:
    def __init__(self, llm: Any, adapters: LoraAdapters, ranks: Ranks, images: Images) -> None:
        self._ranks, self._images = ranks, images
        self.llm = llm
        self._adapters = adapters
        self._replaying = asyncio.Lock()
        self._narrowing = Narrowing(llm.vllm_config)
        patches.on_each_request(llm, self._record)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def _record(self, core_request: Any, state: Any) -> None:
        call, params = CURRENT.get(), core_request.sampling_params
        if params is not None and (has_a_form(params) or params.thinking_token_budget is not None):
            patches.mark_when_finished(state, partial(self._narrowing.marked, core_request))
        if call is None:
            return
        if call.exchange.has_stored_samples or call.exchange.is_aborted:
            patches.expect_siblings(state)
        if call.records and state.detokenizer is not None and state.prompt_token_ids:
            self._open_sample(call, core_request, state)
        if call.exchange.is_aborted and not core_request.abort_immediately:
            _abort_at_once(self.llm.output_processor, state, core_request)

    def _open_sample(self, call: ServedRequest, core_request: Any, state: Any) -> None:
        params = core_request.sampling_params
        exchange, index = call.exchange, call.first_samples[state.external_req_id] + state.request_index
        stored = exchange.open_sample(
            index,
            np.array(state.prompt_token_ids, np.int32),
            call.sampling[state.external_req_id],
            constrained=has_a_form(params),
            # The token route shows each token's rank, which a checkpoint does not hold.
            has_extras=exchange.request.path == TOKEN_ROUTE or _has_extras(core_request),
        )
        generation = ServedGeneration(state, params, stored.rollout.token_count, exchange.experts_start)
        if stored.rollout.token_count:
            _replay(self.llm.output_processor, state, core_request, stored)
        if stored.rollout.finish_reason == "abort":
            exchange.record(index, generation)

    def _adapted(self, call: ServedRequest, prompt: Any, options: dict[str, Any]) -> Any:
        """The prompt with its salt. The adapter and the priority go into `options`."""
        exchange = call.exchange
        has_media = isinstance(prompt, dict) and prompt.get("type") == "multimodal"
        if exchange.adapter is None and (named := options.get("lora_request")) is not None:
            # The base model must never answer in the name of an adapter, wherever vLLM has found that name.
            raise VLLMNotFoundError(f"The model `{named.lora_name}` does not exist; load an adapter with load_adapter.")
        # An aborted request makes no token, so its adapter need not be loaded.
        adapter = None if exchange.is_aborted else exchange.adapter
        try:
            options["lora_request"] = adapter and self._adapters.request(adapter[1], has_media=has_media)
        except Rejected as error:
            # vLLM's serving code answers a ValueError with the status 400.
            raise ValueError(str(error)) from error
        options["priority"] = exchange.job.priority or options.get("priority", 0)
        if isinstance(prompt, dict) and {"prompt_token_ids", "prompt_embeds"} & prompt.keys():
            prompt = {**prompt, "cache_salt": exchange.cache_salt + (prompt.get("cache_salt") or "")}
        return prompt

    async def _as_a_turn(self, call: ServedRequest, prompt: Any, params: Any, shown: Shown) -> tuple[Any, Any]:
        exchange, context = call.exchange, self.llm.model_config.max_model_len
        if len(call.first_samples) > 1 or "prompt_token_ids" not in prompt:
            if exchange.sampling is None:
                return prompt, params
            raise ValueError("a turn of an episode is one prompt of tokens, with no built-in tools")
        rendered, own = np.array(prompt["prompt_token_ids"], np.int32), self.llm.renderer.tokenizer
        tokenizer = Tokenizer(
            partial(own.decode, skip_special_tokens=False),
            partial(own.encode, add_special_tokens=False),
            lambda token: (
                own.decode([token], skip_special_tokens=True) != own.decode([token], skip_special_tokens=False)
            ),
        )
        # Only images can be found again among other tokens.
        tokens = await exchange.prompt_for(rendered, None if shown.other_media else tokenizer)
        if tokens is not rendered:
            prompt = placed(prompt, tokens)
        room = context - len(tokens)
        if exchange.sampling is not None:
            return prompt, overridden(params, exchange.request.body, exchange.sampling, room)
        params.max_tokens = min(room, params.max_tokens or room)
        return prompt, params

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        """Samples are numbered here, because the serving code calls this in the order of its prompts."""
        call = CURRENT.get()
        assert call is not None
        call.first_samples[request_id] = call.samples
        call.samples += sampling_params.n
        # The serving code reads its own settings again to shape the response.
        return self._generate(call, prompt, copy.copy(sampling_params), request_id, options)

    async def _generate(
        self, call: ServedRequest, prompt: Any, params: Any, request_id: str, options: dict[str, Any]
    ) -> AsyncIterator[Any]:
        # Other routes leave the experts to the rollout, since as base64 they would be most of the response.
        shown_experts = params.routed_experts_prompt_start if call.exchange.request.path == TOKEN_ROUTE else None
        budget = thinking_budget(params, call.exchange.request.body, call.exchange.sampling, self.llm.vllm_config)
        call.exchange.note_shown(shown := await self._images.shown(prompt) if call.records else NOTHING_SHOWN)
        if call.exchange.job.turn is not None:
            prompt, params = await self._as_a_turn(call, prompt, params, shown)
        prompt = self._adapted(call, prompt, options)
        params.routed_experts_prompt_start = call.exchange.experts_start or 0
        params.thinking_token_budget = budget
        seed_apart(params, self.llm.vllm_config)
        if options.get("data_parallel_rank") is None:
            job = call.exchange.job
            affinity = job.session or (job.id if params.n > 1 else None)
            options["data_parallel_rank"] = self._ranks.choose(affinity, prompt.get("prompt_token_ids") or ())
        if call.max_tokens is not None:
            room = self.llm.model_config.max_model_len - len(prompt.get("prompt_token_ids") or ())
            params.max_tokens = min(room, call.max_tokens)
        if call.records and params.logprobs is None and not params.logprob_token_ids:
            params.logprobs = 0
        if call.records:
            self._images.check(prompt.get("prompt_token_ids") or [], prompt)
            sampling = as_sampling(params, call.exchange.sampling)
            call.sampling[request_id] = with_blocked(sampling, self._images.block(params))
        check_list_lengths(params, self.llm)
        if call.exchange.has_stored_samples:
            # A dead worker's requests come all at once, and heartbeats must go on between their replays.
            async with self._replaying:
                await asyncio.sleep(0.001)
        first, streamed, passed_on = call.first_samples[request_id], Counter[int](), 0
        has_steps = call.records and params.output_kind == RequestOutputKind.DELTA and "prompt_token_ids" in prompt
        async with contextlib.aclosing(self.llm.generate(prompt, params, request_id, **options)) as outputs:
            async for final in outputs:
                if not call.records:
                    call.exchange.note_progress()
                for output in final.outputs:
                    is_shown = shown_experts is not None and output.routed_experts is not None
                    output.routed_experts = output.routed_experts[shown_experts:] if is_shown else None
                    if has_steps:
                        streamed[output.index] += len(output.token_ids)
                        call.exchange.note_step(first + output.index, streamed[output.index])
                if call.exchange.has_stored_samples:
                    final.num_cached_tokens = min(final.num_cached_tokens or 0, len(final.prompt_token_ids))
                    if (passed_on := passed_on + 1) % _OUTPUTS_AT_ONCE == 0:
                        await asyncio.sleep(0)
                if call.exchange.sampling is not None and params.output_kind == RequestOutputKind.FINAL_ONLY:
                    call.reply = final if final.outputs[0].finish_reason in ("stop", "length") else None
                yield final

    async def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        call = CURRENT.get()
        assert call is not None
        prompt = self._adapted(call, prompt, options)
        async with contextlib.aclosing(self.llm.encode(prompt, pooling_params, request_id, **options)) as outputs:
            async for pooled in outputs:
                call.exchange.note_progress()
                yield pooled


def _has_extras(core_request: Any) -> bool:
    """Whether the request needs or gives something that neither `Sampling` nor a checkpoint holds."""
    params = core_request.sampling_params
    optional = (core_request.prompt_embeds, params.prompt_logprobs)
    further = (params.repetition_detection, params.extra_args, params.logprob_token_ids)
    return params.logprobs == -1 or any(value is not None for value in optional) or any(further)


def _replay(processor: Any, state: Any, core_request: Any, stored: Stored) -> None:
    """`core_request` has its state in the output processor, and has yet to be sent to the engine."""
    rollout, count = stored.rollout, stored.rollout.token_count
    with patches.replaying(processor, state) as outputs:
        for start, end in itertools.pairwise([0, *(step for step in stored.steps if step < count), count]):
            outputs += _process(processor, core_request.request_id, rollout, start, end).request_outputs
    if rollout.finish_reason != "abort":
        patches.end_request(core_request)
        return
    params = copy.copy(core_request.sampling_params)
    params.max_tokens, params.min_tokens = params.max_tokens - count, max(0, params.min_tokens - count)
    if params.seed is not None:
        # The same seed would replay the random numbers of the sample's first tokens.
        params.seed = derive_seed(params.seed, count, "segment")
    patches.continue_request(core_request, rollout.token_ids.tolist(), params)


def _abort_at_once(processor: Any, state: Any, core_request: Any) -> None:
    """The serving code gets the output with which the engine would have aborted the request."""
    ending = EngineCoreOutput(request_id=core_request.request_id, new_token_ids=[], finish_reason=FinishReason.ABORT)
    with patches.replaying(processor, state) as outputs:
        outputs += processor.process_outputs([ending]).request_outputs
    patches.end_request(core_request)


def _process(processor: Any, request_id: str, rollout: Rollout, start: int, end: int) -> Any:
    ids, logprobs = rollout.token_ids[start:end, None], rollout.logprobs[start:end, None]
    if (top := rollout.top_logprobs) is not None:
        ids, logprobs = np.hstack([ids, top.token_ids[start:end]]), np.hstack([logprobs, top.logprobs[start:end]])
    # The routes that are continued do not show a token's rank. The detokeniser finds a stop string by itself.
    ends = end == rollout.token_count and rollout.finish_reason != "abort" and not isinstance(rollout.stop_reason, str)
    step = EngineCoreOutput(
        request_id=request_id,
        new_token_ids=rollout.token_ids[start:end].tolist(),
        finish_reason=FinishReason[rollout.finish_reason.upper()] if ends else None,
        stop_reason=rollout.stop_reason if ends else None,
    )
    ranks = np.full(end - start, ids.shape[1])
    # From 0.36, the logprobs of all the outputs of a step travel in one array beside them.
    if hasattr(EngineCoreOutput, "new_logprobs"):
        step.new_logprobs = LogprobsLists(ids, logprobs, ranks)
        processed = processor.process_outputs([step])
    else:
        processed = processor.process_outputs([step], packed_logprobs=LogprobsLists(ids, logprobs, ranks, [0]))
    return processed
