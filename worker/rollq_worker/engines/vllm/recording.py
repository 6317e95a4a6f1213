"""The engine as vLLM's serving code sees it: each request gets rollq's salt and adapter, and is recorded."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rollq_schemas.results import Rollout
from rollq_worker.engines.base import Exchange, Rejected
from rollq_worker.engines.joining import Tokenizer
from rollq_worker.engines.vllm.adapters import LoraAdapters
from rollq_worker.engines.vllm.generation import read_speculation, read_timing, stop_at_the_first_match
from rollq_worker.engines.vllm.requests import as_sampling, check_list_lengths, overridden, seed_apart


class Recording:
    """A `Generation` that reads what vLLM's output processor keeps, whatever the serving code takes from it."""

    def __init__(self, state: Any, experts_start: int | None) -> None:
        self.finish_reason: str = "abort"
        self.stop_reason: int | str | None = None
        self._state = state
        self._experts_start = experts_start

    def count(self) -> int:
        return int(self._state.detokenizer.num_output_tokens())

    def peek(self, start: int) -> Rollout:
        tokens, positions = self._state.detokenizer.output_token_ids, self._state.logprobs_processor.logprobs
        logprobs = [positions[at][tokens[at]].logprob for at in range(start, len(tokens))]
        return Rollout(token_ids=np.array(tokens[start:], np.int32), logprobs=np.array(logprobs, np.float32))

    async def outcome(self) -> Rollout:
        state, sampled, experts = self._state, self.peek(0), None
        if self._experts_start is not None and state.routed_experts_chunks:
            rows = len(state.prompt_token_ids) + self.count() - 1 - self._experts_start
            experts = np.concatenate(state.routed_experts_chunks)[:rows]
        return Rollout(
            token_ids=sampled.token_ids,
            logprobs=sampled.logprobs,
            experts=experts,
            text=getattr(state.detokenizer, "output_text", None),
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            timing=read_timing(state.stats, self.count()),
            cached_tokens=state.num_cached_tokens or 0,
            speculation=read_speculation(state.spec_decode_metrics),
        )


@dataclass
class Call:
    exchange: Exchange
    records: bool
    max_tokens: int | None = None
    recordings: dict[tuple[str, int], Recording] = field(default_factory=dict)


CURRENT: ContextVar[Call | None] = ContextVar("rollq_call", default=None)


class RecordingClient:
    def __init__(
        self, llm: Any, adapters: LoraAdapters, choose_rank: Callable[[str | None], int | None], bounded_lists: bool
    ) -> None:
        self._choose_rank = choose_rank
        self.llm = llm
        self._adapters = adapters
        self._bounded_lists = bounded_lists
        self._add_request = llm.output_processor.add_request
        llm.output_processor.add_request = self._add_and_record

    def __getattr__(self, name: str) -> Any:
        return getattr(self.llm, name)

    def _add_and_record(self, request: Any, *args: Any, **kwargs: Any) -> None:
        self._add_request(request, *args, **kwargs)
        call, state = CURRENT.get(), self.llm.output_processor.request_states[request.request_id]
        if call is not None and call.records and state.detokenizer is not None and state.prompt_token_ids:
            if request.sampling_params.stop:
                stop_at_the_first_match(state.detokenizer)
            recording = Recording(state, call.exchange.experts_start if call.exchange.wants_experts else None)
            call.recordings[state.external_req_id, state.request_index] = recording
            call.exchange.record(np.array(state.prompt_token_ids, np.int32), recording)

    def _adapted(self, prompt: Any, options: dict[str, Any]) -> tuple[Call, Any]:
        call = CURRENT.get()
        assert call is not None
        exchange = call.exchange
        has_media = isinstance(prompt, dict) and prompt.get("type") == "multimodal"
        try:
            options["lora_request"] = exchange.adapter and self._adapters.request(
                exchange.adapter[1], has_media=has_media
            )
        except Rejected as error:
            # vLLM's serving code answers a ValueError with the status 400.
            raise ValueError(str(error)) from error
        options["priority"] = exchange.job.priority or options.get("priority", 0)
        if isinstance(prompt, dict) and "prompt_token_ids" in prompt:
            prompt = {**prompt, "cache_salt": exchange.cache_salt + (prompt.get("cache_salt") or "")}
        return call, prompt

    async def _as_a_turn(self, call: Call, prompt: Any, params: Any) -> tuple[Any, Any]:
        exchange, context = call.exchange, self.llm.model_config.max_model_len
        if call.recordings or "prompt_token_ids" not in prompt:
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

    async def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        call, params = CURRENT.get(), sampling_params
        assert call is not None
        if call.exchange.job.turn is not None:
            prompt, params = await self._as_a_turn(call, prompt, params)
        call, prompt = self._adapted(prompt, options)
        if self._bounded_lists:
            check_list_lengths(params, self.llm.renderer.tokenizer)
        params.routed_experts_prompt_start = call.exchange.experts_start
        seed_apart(params, self.llm.vllm_config)
        if options.get("data_parallel_rank") is None:
            job = call.exchange.job
            options["data_parallel_rank"] = self._choose_rank(job.session or (job.id if params.n > 1 else None))
        if call.max_tokens is not None:
            room = self.llm.model_config.max_model_len - len(prompt.get("prompt_token_ids") or ())
            params.max_tokens = min(room, call.max_tokens)
        if call.records and params.logprobs is None and not params.logprob_token_ids:
            params.logprobs = 0
        if call.records:
            call.exchange.note_sampling(as_sampling(params), constrained=params.structured_outputs is not None)
        async with contextlib.aclosing(self.llm.generate(prompt, params, request_id, **options)) as outputs:
            async for final in outputs:
                if not call.records:
                    call.exchange.note_progress()
                for output in final.outputs:
                    # The experts are in the rollout, and as base64 they would be most of the response.
                    output.routed_experts = None
                    if output.finish_reason and (recording := call.recordings.get((request_id, output.index))):
                        recording.finish_reason, recording.stop_reason = output.finish_reason, output.stop_reason
                yield final

    async def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        call, prompt = self._adapted(prompt, options)
        async with contextlib.aclosing(self.llm.encode(prompt, pooling_params, request_id, **options)) as outputs:
            async for pooled in outputs:
                call.exchange.note_progress()
                yield pooled
