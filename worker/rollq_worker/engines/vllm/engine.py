"""vLLM's `AsyncLLM` behind the engine contract."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase

from rollq_schemas.control import Publication, WakeTag
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.limits import MAX_INT32
from rollq_schemas.results import Logprobs, Tokens
from rollq_worker.batching.checks import check_fit
from rollq_worker.concurrency import in_background
from rollq_worker.engines.base import (
    EngineDead,
    EngineInfo,
    Exchange,
    Generation,
    HalfLoaded,
    Refused,
    Rendered,
    Request,
    Routing,
)
from rollq_worker.engines.vllm import guard
from rollq_worker.engines.vllm.fit import Reference
from rollq_worker.engines.vllm.front_end import FrontEnd
from rollq_worker.engines.vllm.generation import VllmGeneration, translated
from rollq_worker.engines.vllm.rendering import render
from rollq_worker.engines.vllm.requests import check_list_lengths, sampling_params

_SHUTDOWN_SECONDS = 3.0


def build_llm(args: Any, *, with_prometheus: bool) -> tuple[Any, dict[int, float]]:
    """The engine, and its KV cache use by data-parallel rank, kept up to date. Blocks."""
    usage: dict[int, float] = {}

    class Meter(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._index = engine_index

        def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
            if scheduler_stats is not None:
                usage[self._index] = scheduler_stats.kv_cache_usage

        def log_engine_initialized(self) -> None:
            """Nothing to log."""

    # As for vLLM's server, whose batch sizes follow the hardware.
    context = UsageContext.OPENAI_API_SERVER
    llm = AsyncLLM.from_engine_args(args, usage_context=context, stat_loggers=[Meter])
    if not with_prometheus:
        # vLLM would update its metrics at every step, with nobody to read them.
        manager = llm.logger_manager
        manager.stat_loggers[:] = [one for one in manager.stat_loggers if not isinstance(one, PrometheusStatLogger)]
    return llm, usage


class VllmEngine:
    info: EngineInfo

    def __init__(self, llm: Any, usage: dict[int, float], folder: Path, flags: Any, cap_max_tokens: bool) -> None:
        self.llm = llm
        self._flags = flags
        self._usage = usage
        self._config = llm.vllm_config
        self._reference = Reference(folder, self._config)
        reference = self._reference
        self._reference_json = msgspec.json.encode((reference.tensors, reference.tied, reference.layers)).decode()
        self._bounded_lists = bool(getattr(self._config, "use_v2_model_runner", True))
        self._numbers = itertools.count(1)
        self._adapters: dict[str, Any] = {}
        self._front_end = FrontEnd(llm, flags, self._adapters, cap_max_tokens, self._bounded_lists)
        self._closed = False
        self.check_weights = reference.check_weights
        self.check_adapter = reference.check_adapter

    async def describe(self, name: str, slots: int, no_experts: str | None) -> None:
        model, parallel = self._config.model_config, self._config.parallel_config
        routing = None
        if no_experts is None:
            moe_layers = sorted({layer for rank in await self._on_all_ranks("rollq_moe_layers") for layer in rank})
            shape = (
                model.get_total_num_hidden_layers(),
                model.get_num_experts_per_tok(),
                model.get_num_experts(),
            )
            routing = Routing(*shape, moe_layers)
        # Asked once here, so that no later `add_request` has to wait for the engine.
        tasks = await self.llm.get_supported_tasks()
        self.info = EngineInfo(
            model=name,
            slots=slots or self._config.scheduler_config.max_num_seqs * parallel.data_parallel_size,
            vocab_size=model.get_vocab_size(),
            context=model.max_model_len,
            logprobs_mode=model.logprobs_mode,
            full_precision=model.dtype == torch.float32 and model.quantization is None,
            routing=routing,
            no_experts=no_experts,
            sampling_masks=model.return_sampling_mask,
            generates="generate" in tasks and not model.is_encoder_decoder,
            fingerprint=build_system_fingerprint(self._config),
            model_names=list(self._flags.served_model_name),
            parallel={
                "tensor": parallel.tensor_parallel_size,
                "pipeline": parallel.pipeline_parallel_size,
                "data": parallel.data_parallel_size,
            },
        )

    def failure(self) -> str | None:
        return "vLLM's engine process died; its own log above says why" if self.llm.errored else None

    def kv_usage(self) -> float | None:
        return max(self._usage.values(), default=0.0)

    async def render(self, job: Job) -> Rendered:
        return await render(self.llm.renderer, self._flags, job)

    async def serve(self, exchange: Exchange) -> None:
        await self._front_end.serve(exchange)
        if failure := self.failure():
            raise EngineDead(failure)

    async def decline(self, job: Job) -> None:
        body = job.request.body if job.request else None
        held = body.get("kv_transfer_params") if isinstance(body, dict) else job.kv_transfer_params
        if self._config.kv_transfer_config is not None and isinstance(held, dict) and held.get("do_remote_prefill"):
            with translated():
                await self.llm.notify_kv_transfer_request_rejected(new_id(), held)

    async def start(self, request: Request) -> Generation:
        if request.media is None:
            prompt = tokens_input(request.prompt.tolist() + request.earlier.tolist(), cache_salt=request.cache_salt)
        else:
            prompt = {**request.media, "cache_salt": request.cache_salt, "arrival_time": time.time()}
        with translated(judging_a_job=True):
            params = sampling_params(request)
            if self._bounded_lists:
                check_list_lengths(params, self.llm.renderer.tokenizer)
            collector = await self.llm.add_request(
                str(next(self._numbers)),
                prompt,
                params,
                lora_request=None if request.adapter is None else self._adapters[request.adapter],
                priority=request.priority,
                trace_headers=request.trace,
            )
        return VllmGeneration(self.llm, request, params, collector)

    async def abort(self, generations: Sequence[Generation]) -> None:
        ids = [generation.id for generation in generations if isinstance(generation, VllmGeneration)]
        if ids:
            with translated():
                await self.llm.abort(ids, internal=True)

    async def freeze(self, *, clear_cache: bool) -> None:
        with translated():
            await self.llm.pause_generation(mode="keep", clear_cache=clear_cache)
            # Outputs share a socket with RPC replies, so after a round trip the last ones have arrived.
            await self.llm.is_paused()
        outputs, tokens = self.llm.engine_core.outputs_queue, -1
        while not outputs.empty() or tokens != (tokens := self._tokens_seen()):
            if failure := self.failure():
                raise EngineDead(failure)
            await asyncio.sleep(0.002)

    def _tokens_seen(self) -> int:
        states = self.llm.output_processor.request_states.values()
        return sum(state.detokenizer.num_output_tokens() + 1 if state.detokenizer else 1 for state in states)

    async def thaw(self) -> None:
        with translated():
            await self.llm.resume_generation()

    async def score(self, tokens: Tokens) -> Logprobs:
        sampling = Sampling(max_tokens=1, prompt_logprobs=0, top_k=1)
        check_fit(Job(prompt=tokens), tokens, self.info)
        request = Request(tokens, tokens[:0], sampling, 1, None, False, None, -MAX_INT32 - 1, new_id(), None)
        scores = (await (await self.start(request)).outcome()).prompt_logprobs
        assert scores is not None
        return scores

    async def load_weights(self, folder: Path, publication: Publication) -> None:
        _raise_for(await self._on_all_ranks("rollq_load", str(folder), self._reference_json))

    async def receive_weights(self, publication: Publication, worker: str) -> None:
        parallel = self._config.parallel_config
        transfer = msgspec.json.encode(publication.transfer).decode()
        ranks = parallel.world_size * parallel.data_parallel_size
        args = (transfer, publication.weights_id, worker, self._reference_json, ranks)
        _raise_for(await self._on_all_ranks("rollq_receive", *args))

    async def add_adapter(self, folder: Path, publication: Publication) -> None:
        # The prefix cache is keyed by this name, so a replaced adapter never meets its forerunner's.
        adapter = LoRARequest(lora_name=publication.weights_id, lora_int_id=next(self._numbers), lora_path=str(folder))
        with translated():
            await self.llm.add_lora(adapter)
        self._adapters[publication.weights_id] = adapter

    async def remove_adapter(self, weights_id: str) -> None:
        with translated():
            await self.llm.remove_lora(self._adapters.pop(weights_id).lora_int_id)

    async def sleep(self, level: int) -> None:
        if not current_platform.is_cpu() and not self._config.model_config.enable_sleep_mode:
            raise Refused("this worker cannot free its memory; start it with `-- --enable-sleep-mode`")
        with translated():
            # Their buffers go with the weights. vLLM loads an adapter again for the next request that names it.
            for adapter in self._adapters.values():
                await self.llm.remove_lora(adapter.lora_int_id)
            await self.llm.sleep(level=level, mode="keep")

    async def wake(self, tag: WakeTag) -> None:
        with translated():
            await self.llm.wake_up([tag])

    async def reset_prefix_cache(self) -> None:
        with translated():
            if not await self.llm.reset_prefix_cache(reset_running_requests=True):
                raise Refused("vLLM did not reset its prefix cache")

    async def profile(self, *, running: bool) -> None:
        if self._config.profiler_config.profiler is None:
            raise Refused("this worker has no profiler; start it with vLLM's --profiler-config")
        with translated():
            await (self.llm.start_profile() if running else self.llm.stop_profile())

    async def ping(self) -> None:
        await self._on_all_ranks("check_health")

    async def rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        return await self._on_all_ranks(method, *args, **kwargs)

    async def _on_all_ranks(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        core = self.llm.engine_core
        with translated():
            if len(core.core_engines) == 1:
                return list(await self.llm.collective_rpc(method, args=args, kwargs=kwargs))
            # With data parallelism `collective_rpc` returns only the first engine's answers.
            calls = (
                core._call_utility_async("collective_rpc", method, None, args, kwargs, engine=engine)
                for engine in core.core_engines
            )
            return [answer for answers in await asyncio.gather(*calls) for answer in answers]

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        roots = []
        for process in getattr(self.llm.engine_core.resources.engine_manager, "processes", ()):
            with contextlib.suppress(psutil.Error):
                roots.append(psutil.Process(process.pid))
        processes = guard.with_descendants(roots)
        # It would log the shutdown as a crash.
        if self.llm.output_handler is not None:
            self.llm.output_handler.cancel()
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    await in_background(self.llm.shutdown)
        finally:
            guard.kill(processes)


def _raise_for(outcomes: list[dict[str, Any]]) -> None:
    errors = [outcome["error"] for outcome in outcomes if outcome["error"]]
    if not errors:
        return
    if any(outcome.get("broken") for outcome in outcomes):
        raise EngineDead(errors[0])
    if any(outcome["touched"] for outcome in outcomes):
        raise HalfLoaded(errors[0])
    raise Refused(errors[0])
