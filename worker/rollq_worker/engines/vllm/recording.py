"""The engine as vLLM's serving code sees it: each request gets rollq's salt and adapter, and is recorded."""

import asyncio
import contextlib
import copy
from collections import Counter
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from vllm.exceptions import VLLMNotFoundError
from vllm.sampling_params import RequestOutputKind

from rollq_schemas.results import Rollout, TopLogprobs
from rollq_schemas.routes import TOKEN_ROUTE
from rollq_worker.engines.base import Exchange, Rejected
from rollq_worker.engines.joining import Tokenizer
from rollq_worker.engines.vllm import replaying
from rollq_worker.engines.vllm.adapters import LoraAdapters
from rollq_worker.engines.vllm.generation import read_mask, read_speculation, read_timing, stop_at_the_first_match
from rollq_worker.engines.vllm.ranks import Ranks
from rollq_worker.engines.vllm.requests import as_sampling, check_list_lengths, overridden, seed_apart

_OUTPUTS_AT_ONCE = 64


class Recording:
    """A `Generation` that reads what vLLM's output processor keeps, whatever the serving code takes from it."""

    def __init__(self, state: Any, earlier: int, top: int, experts_start: int | None) -> None:
        self._state, self._earlier, self._top, self._experts_start = state, earlier, top, experts_start
        self._ending: tuple[str, int | str | None] | None = None
        self._has_ended = asyncio.Event()
        self._mask: list[list[int]] = []
        # The serving code may learn of a sample's end only with that of its last sibling.
        make_output = state._new_completion_output

        def note_the_end(*args: Any, **kwargs: Any) -> Any:
            output = make_output(*args, **kwargs)
            if output.sampling_mask is not None:
                # A stream's outputs each hold their own rows. Otherwise the last one holds all.
                self._mask += output.sampling_mask.token_ids
            if output.finish_reason:
                self._ending = output.finish_reason, output.stop_reason
                self._has_ended.set()
                # This function refers to the state, which would otherwise wait for the cycle collector.
                del state._new_completion_output
            return output

        state._new_completion_output = note_the_end

    def count(self) -> int:
        return int(self._state.detokenizer.num_output_tokens()) - self._earlier

    def peek(self, start: int) -> Rollout:
        return self._between(start, max(start, self.count() - self._has_ended.is_set()))

    async def outcome(self) -> Rollout:
        await self._has_ended.wait()
        assert self._ending is not None
        state, experts = self._state, None
        if self._experts_start is not None and state.routed_experts_chunks:
            rows = len(state.prompt_token_ids) + self._earlier + self.count() - 1 - self._experts_start
            experts = np.concatenate(state.routed_experts_chunks)[:rows]
        return replace(
            self._between(0, self.count()),
            experts=experts,
            text=getattr(state.detokenizer, "output_text", None),
            finish_reason=self._ending[0],
            stop_reason=self._ending[1],
            timing=read_timing(state.stats, self.count()),
            cached_tokens=state.num_cached_tokens or 0,
            sampling_mask=read_mask(self._mask[: self.count()]) if self._mask else None,
            speculation=read_speculation(state.spec_decode_metrics),
        )

    def _between(self, start: int, end: int) -> Rollout:
        places = range(self._earlier + start, self._earlier + end)
        tokens = self._state.detokenizer.output_token_ids[places.start : places.stop]
        positions = [self._state.logprobs_processor.logprobs[at] for at in places]
        logprobs = [position[token].logprob for position, token in zip(positions, tokens, strict=True)]
        return Rollout(
            token_ids=np.array(tokens, np.int32),
            logprobs=np.array(logprobs, np.float32),
            top_logprobs=_likeliest(positions, self._top) if self._top > 0 else None,
        )


def _likeliest(positions: list[dict[int, Any]], k: int) -> TopLogprobs:
    """A position holds the sampled token first, and then those of the k likeliest that are others."""
    rows = [
        [*position.items()][1:] if len(position) > k else sorted(position.items(), key=lambda item: item[1].rank)
        for position in positions
    ]
    ids = np.array([[token for token, _ in row] for row in rows], np.int32)
    logprobs = np.array([[entry.logprob for _, entry in row] for row in rows], np.float32)
    return TopLogprobs(ids.reshape(-1, k), logprobs.reshape(-1, k))


@dataclass
class Call:
    exchange: Exchange
    records: bool
    max_tokens: int | None = None
    samples: int = 0
    first_samples: dict[str, int] = field(default_factory=dict)
    """The index of the first sample of each of its prompts, by the prompt's request id."""


CURRENT: ContextVar[Call | None] = ContextVar("rollq_call", default=None)


class RecordingClient:
    def __init__(self, llm: Any, adapters: LoraAdapters, ranks: Ranks, bounded_lists: bool) -> None:
        self._ranks = ranks
        self.llm = llm
        self._adapters = adapters
        self._bounded_lists = bounded_lists
        self._replaying = asyncio.Lock()
        self._add_request = llm.output_processor.add_request
        llm.output_processor.add_request = self._add_and_record

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def _add_and_record(self, core_request: Any, *args: Any, **kwargs: Any) -> None:
        self._add_request(core_request, *args, **kwargs)
        call, state = CURRENT.get(), self.llm.output_processor.request_states[core_request.request_id]
        if call is None or not call.records or state.detokenizer is None or not state.prompt_token_ids:
            return
        exchange, params = call.exchange, core_request.sampling_params
        if params.stop:
            stop_at_the_first_match(state.detokenizer)
        index = call.first_samples[state.external_req_id] + state.request_index
        # The token route shows each token's rank, which a checkpoint does not hold.
        can_continue = exchange.request.path != TOKEN_ROUTE and replaying.can_continue(
            core_request, self.llm.model_config
        )
        stored = exchange.open_sample(index, np.array(state.prompt_token_ids, np.int32), can_continue=can_continue)
        if exchange.has_stored_samples:
            replaying.expect_siblings(state)
        if earlier := stored.rollout.token_count:
            replaying.replay(self.llm, state, core_request, stored)
        if stored.rollout.finish_reason == "abort":
            top = 0 if params.logprob_token_ids else params.logprobs
            experts_start = exchange.experts_start if exchange.wants_experts else None
            exchange.record(index, Recording(state, earlier, top, experts_start))

    def _adapted(self, prompt: Any, options: dict[str, Any]) -> tuple[Call, Any]:
        call = CURRENT.get()
        assert call is not None
        exchange = call.exchange
        has_media = isinstance(prompt, dict) and prompt.get("type") == "multimodal"
        if exchange.adapter is None and (named := options.get("lora_request")) is not None:
            # The base model must never answer in the name of an adapter, wherever vLLM has found that name.
            raise VLLMNotFoundError(f"The model `{named.lora_name}` does not exist; load an adapter with load_adapter.")
        try:
            options["lora_request"] = exchange.adapter and self._adapters.request(
                exchange.adapter[1], has_media=has_media
            )
        except Rejected as error:
            # vLLM's serving code answers a ValueError with the status 400.
            raise ValueError(str(error)) from error
        options["priority"] = exchange.job.priority or options.get("priority", 0)
        if isinstance(prompt, dict) and {"prompt_token_ids", "prompt_embeds"} & prompt.keys():
            prompt = {**prompt, "cache_salt": exchange.cache_salt + (prompt.get("cache_salt") or "")}
        return call, prompt

    async def _as_a_turn(self, call: Call, prompt: Any, params: Any) -> tuple[Any, Any]:
        exchange, context = call.exchange, self.llm.model_config.max_model_len
        if len(call.first_samples) > 1 or "prompt_token_ids" not in prompt:
            if exchange.sampling is None:
                return prompt, params
            raise ValueError("a turn of an episode is one prompt of tokens, with no built-in tools")
        rendered, own = np.array(prompt["prompt_token_ids"], np.int32), self.llm.renderer.tokenizer
        tokenizer = Tokenizer(
            partial(own.decode, skip_special_tokens=False), partial(own.encode, add_special_tokens=False)
        )
        # The places of images are fixed in the rendered prompt, so its tokens must stay where they are.
        tokens = await exchange.prompt_for(rendered, None if prompt.get("type") == "multimodal" else tokenizer)
        if tokens is not rendered:
            prompt = {name: prompt[name] for name in ("type", "cache_salt", "arrival_time") if name in prompt}
            prompt["prompt_token_ids"] = tokens.tolist()
        if (room := context - len(tokens)) < 1:
            raise ValueError(f"the prompt has {len(tokens):,} tokens, and the maximum context length is {context:,}")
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
        self, call: Call, prompt: Any, params: Any, request_id: str, options: dict[str, Any]
    ) -> AsyncIterator[Any]:
        # Other routes leave the experts to the rollout, since as base64 they would be most of the response.
        shown_experts = params.routed_experts_prompt_start if call.exchange.request.path == TOKEN_ROUTE else None
        if call.exchange.job.turn is not None:
            prompt, params = await self._as_a_turn(call, prompt, params)
        call, prompt = self._adapted(prompt, options)
        if self._bounded_lists:
            check_list_lengths(params, self.llm.renderer.tokenizer)
        params.routed_experts_prompt_start = call.exchange.experts_start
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
            is_forced = params.structured_outputs is not None or params.trace_decode_token_ids is not None
            call.exchange.note_sampling(as_sampling(params), constrained=is_forced)
        if call.exchange.has_stored_samples:
            # A dead worker's requests come all at once, and heartbeats must go on between their replays.
            async with self._replaying:
                await asyncio.sleep(0.001)
        first, streamed, passed_on = call.first_samples[request_id], Counter[int](), 0
        has_steps = call.records and params.output_kind == RequestOutputKind.DELTA and "prompt_token_ids" in prompt
        async with (
            self._ranks.occupied(options["data_parallel_rank"], params.n),
            contextlib.aclosing(self.llm.generate(prompt, params, request_id, **options)) as outputs,
        ):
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
                yield final

    async def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        call, prompt = self._adapted(prompt, options)
        async with contextlib.aclosing(self.llm.encode(prompt, pooling_params, request_id, **options)) as outputs:
            async for pooled in outputs:
                call.exchange.note_progress()
                yield pooled
