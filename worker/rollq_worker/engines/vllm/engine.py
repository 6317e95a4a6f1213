"""vLLM's `AsyncLLM` behind the engine contract, with every capability."""

import asyncio
import contextlib
import itertools
import tempfile
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase

from rollq_schemas.control import WAKE_TAGS, Publication, WakeTag
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.results import Logprobs, Tokens
from rollq_schemas.runtime.reaper import kill, with_descendants
from rollq_schemas.runtime.tasks import in_background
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
    urgent_request,
)
from rollq_worker.engines.checks import check_fit
from rollq_worker.engines.vllm.adapters import LoraAdapters
from rollq_worker.engines.vllm.fit import Reference, unrounded_trait
from rollq_worker.engines.vllm.front_end import FrontEnd
from rollq_worker.engines.vllm.generation import VllmGeneration, translated
from rollq_worker.engines.vllm.peft_files import AdapterFiles
from rollq_worker.engines.vllm.ranks import Ranks
from rollq_worker.engines.vllm.recording import RecordingClient
from rollq_worker.engines.vllm.rendering import Renderer
from rollq_worker.engines.vllm.requests import check_list_lengths, sampling_params, seed_apart
from rollq_worker.engines.vllm.traits import cache_size, captures_experts, deciding_settings

_SHUTDOWN_SECONDS = 3.0
_HEALTH_SECONDS = 60.0


@dataclass
class CacheReadings:
    usage: dict[int, float] = field(default_factory=dict)
    """The share in use, by data-parallel rank."""
    preempted_tokens: int = 0


def build_llm(args: Any, *, with_prometheus: bool) -> tuple[Any, CacheReadings]:
    """The engine, and readings of its KV cache that are kept up to date. This blocks."""
    readings = CacheReadings()

    class Meter(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._index = engine_index

        def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
            if scheduler_stats is not None:
                readings.usage[self._index] = scheduler_stats.kv_cache_usage
                lookups = scheduler_stats.prefix_cache_stats
                readings.preempted_tokens += lookups.preempted_queries - lookups.preempted_hits

        def log_engine_initialized(self) -> None:
            """vLLM requires this method, and there is nothing to log."""

    # In this context vLLM chooses batch sizes that suit the hardware, as it does for its own server.
    context = UsageContext.OPENAI_API_SERVER
    llm = AsyncLLM.from_engine_args(args, usage_context=context, stat_loggers=[Meter])
    if not with_prometheus:
        # vLLM would update its metrics at every step, with nobody to read them.
        manager = llm.logger_manager
        manager.stat_loggers[:] = [one for one in manager.stat_loggers if not isinstance(one, PrometheusStatLogger)]
    return llm, readings


class VllmEngine:
    info: EngineInfo
    _reference: Reference
    _renderer: Renderer
    _stop_file: Path

    def __init__(self, llm: Any, readings: CacheReadings, folder: Path, flags: Any, cap_max_tokens: bool) -> None:
        self.llm = llm
        self._flags = flags
        self._readings = readings
        self._config = llm.vllm_config
        self._folder = folder
        self._bounded_lists = bool(getattr(self._config, "use_v2_model_runner", True))
        self._cap_max_tokens = cap_max_tokens
        self._numbers = itertools.count(1)
        self._ranks = Ranks(len(llm.engine_core.core_engines))
        self._generations: weakref.WeakSet[VllmGeneration] = weakref.WeakSet()
        self._asleep: set[WakeTag] = set()
        self._first_rank: int | None = None
        """Where this engine's ranks begin in a trainer's group, once it has joined one."""
        self._closed = False

    async def prepare(self, name: str, slots: int, no_experts: str | None) -> None:
        """Read all that is needed from the starting folder now, because a trainer may prune it later."""
        model_config, parallel = self._config.model_config, self._config.parallel_config
        self._reference, self._renderer, _ = await asyncio.gather(
            in_background(Reference, self._folder, model_config, bool(self._flags.chat_template)),
            in_background(Renderer, self.llm.renderer, self._flags, model_config),
            self._on_all_ranks("rollq_prepare", str(self._folder)),
        )
        permutes_qk = any(await self._on_all_ranks("rollq_permutes_qk"))
        files = AdapterFiles(self._reference.layout, self._config, permutes_qk=permutes_qk)
        self._adapters = LoraAdapters(self.llm, files, self._on_all_ranks)
        client = RecordingClient(self.llm, self._adapters, self._ranks, self._bounded_lists)
        self._front_end = FrontEnd(self.llm, self._flags, client, self._cap_max_tokens)
        routing = None
        if captures_experts(self._config):
            moe_layers = sorted({layer for rank in await self._on_all_ranks("rollq_moe_layers") for layer in rank})
            shape = (
                model_config.get_total_num_hidden_layers(),
                model_config.get_num_experts_per_tok(),
                model_config.get_num_experts(),
            )
            routing = Routing(*shape, moe_layers)
        # The tasks are asked for once here, so that no later `add_request` has to wait for the engine.
        tasks = await self.llm.get_supported_tasks()
        self.info = EngineInfo(
            model=name,
            slots=slots or self._config.scheduler_config.max_num_seqs * parallel.data_parallel_size,
            vocab_size=model_config.get_vocab_size(),
            context=model_config.max_model_len,
            logprobs_mode=model_config.logprobs_mode,
            full_precision=model_config.dtype == torch.float32 and model_config.quantization is None,
            cache=cache_size(self._config),
            quantised=model_config.quantization is not None,
            routing=routing,
            no_experts=None if routing else no_experts or "vLLM has turned their capture off",
            sampling_masks=model_config.return_sampling_mask,
            generates="generate" in tasks and not model_config.is_encoder_decoder,
            fingerprint=build_system_fingerprint(self._config),
            model_names=list(self._flags.served_model_name),
            parallel={
                "tensor": parallel.tensor_parallel_size,
                "pipeline": parallel.pipeline_parallel_size,
                "data": parallel.data_parallel_size,
            },
            settings=await in_background(deciding_settings, self._config, self._flags, self.llm.renderer.tokenizer)
            | unrounded_trait(await self._on_all_ranks("rollq_unrounded"), model_config),
        )

    def failure(self) -> str | None:
        return "vLLM's engine process died; its own log above says why" if self.llm.errored else None

    def kv_usage(self) -> float | None:
        return max(self._readings.usage.values(), default=0.0)

    def preempted_tokens(self) -> int:
        return self._readings.preempted_tokens

    async def render(self, job: Job) -> Rendered:
        return await self._renderer.render(job)

    async def text_of(self, tokens: Tokens) -> str:
        return await self._renderer.text_of(tokens)

    async def serve(self, exchange: Exchange) -> None:
        await self._front_end.serve(exchange)
        if failure := self.failure():
            raise EngineDead(failure)

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        return await self._front_end.answer_at_once(path, query, body)

    async def start(self, request: Request) -> Generation:
        if request.media is None:
            prompt = tokens_input(request.prompt.tolist() + request.earlier.tolist(), cache_salt=request.cache_salt)
        else:
            prompt = {**request.media, "cache_salt": request.cache_salt, "arrival_time": time.time()}
        rank = self._ranks.choose(request.affinity, request.prompt)
        with translated(judging_a_job=True):
            params = sampling_params(request)
            seed_apart(params, self._config)
            if self._bounded_lists:
                check_list_lengths(params, self.llm.renderer.tokenizer)
            collector = await self.llm.add_request(
                str(next(self._numbers)),
                prompt,
                params,
                lora_request=self._adapters.request(request.adapter, has_media=request.media is not None),
                priority=request.priority,
                trace_headers=request.trace,
                data_parallel_rank=rank,
            )
        self._generations.add(generation := VllmGeneration(self.llm, request, params, collector, rank))
        self._ranks.track(generation)
        return generation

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
        scores = (await (await self.start(urgent_request(tokens, sampling, 1))).outcome()).prompt_logprobs
        assert scores is not None
        return scores

    def check_weights(self, folder: Path) -> None:
        self._reference.check_weights(folder)

    async def load_weights(self, folder: Path, publication: Publication) -> None:
        _raise_for(await self._on_all_ranks("rollq_load", str(folder)))
        await self._relabel(publication)

    async def receive_weights(self, publication: Publication, worker: str) -> int:
        parallel = self._config.parallel_config
        transfer = msgspec.json.encode(publication.transfer).decode()
        ranks = parallel.world_size * parallel.data_parallel_size
        with tempfile.TemporaryDirectory(prefix="rollq-transfer-") as folder:
            self._stop_file = Path(folder, "stop")
            arguments = (transfer, publication.weights_id, worker, ranks, str(self._stop_file))
            _raise_for(outcomes := await self._on_all_ranks("rollq_receive", *arguments))
        await self._relabel(publication)
        return int(outcomes[0]["bytes"])

    def call_off_transfer(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._stop_file.touch()

    async def join_trainer(self, init_info: dict[str, Any], first_rank: int) -> None:
        if self._config.weight_transfer_config is None:
            raise Refused("""start the workers with `-- --weight-transfer-config '{"backend": "nccl"}'`""")
        self._first_rank = None
        await self._transfer_step("rollq_join_trainer", msgspec.json.encode(init_info).decode())
        self._first_rank = first_rank

    async def begin_update(self) -> None:
        if self._first_rank is None:
            raise Refused("its engine has restarted and left the group; call init_weight_transfer_engine again")
        await self._transfer_step("rollq_begin_update")

    async def take_update(self, update_info: Any) -> None:
        await self._transfer_step("rollq_take_update", msgspec.json.encode(update_info).decode(), self._first_rank)

    async def end_update(self, publication: Publication, failure: str | None) -> int:
        _raise_for(outcomes := await self._on_all_ranks("rollq_end_update", failure))
        await self._relabel(publication)
        return int(outcomes[0]["bytes"])

    async def _transfer_step(self, method: str, *args: Any) -> None:
        if error := next(filter(None, await self._on_all_ranks(method, *args)), None):
            raise Refused(error)

    async def _relabel(self, publication: Publication) -> None:
        """From 0.32, vLLM reports at which token its label changed. That checks rollq's own count."""
        for generation in self._generations:
            generation.note_new_weights()
        with translated():
            await self.llm.update_weight_version(new_id())
            # No salt keeps a new request from the old weights' encodings of its images.
            if publication.keep_cache and self._config.model_config.is_multimodal_model:
                await self.llm.reset_encoder_cache()

    def check_adapter(self, folder: Path) -> None:
        self._adapters.check(folder)
        self._reference.check_adapter(folder)

    async def add_adapter(self, folder: Path, publication: Publication) -> None:
        await self._adapters.add(folder, publication.weights_id)

    async def remove_adapter(self, weights_id: str) -> None:
        await self._adapters.remove(weights_id)

    async def sleep(self, level: int) -> None:
        if not current_platform.is_cpu() and not self._config.model_config.enable_sleep_mode:
            raise Refused("this worker cannot free its memory; start it with `-- --enable-sleep-mode`")
        # Sleeping frees the adapters' buffers together with the weights, so vLLM must load them again later.
        await self._adapters.evict_all()
        with translated():
            await self.llm.sleep(level=level, mode="keep")
        self._asleep = set(WAKE_TAGS)

    async def wake(self, tag: WakeTag) -> None:
        with translated():
            await self.llm.wake_up([tag])
        self._asleep.discard(tag)

    async def reset_prefix_cache(self) -> None:
        if self._asleep:
            return  # Going to sleep has emptied the cache.
        # vLLM's own call for this raises, or kills a busy engine, while experts are captured.
        with translated():
            was_paused = await self.llm.is_paused()
        await self.freeze(clear_cache=True)
        if not was_paused:
            await self.thaw()

    async def profile(self, *, running: bool) -> None:
        if self._config.profiler_config.profiler is None:
            raise Refused("this worker has no profiler; start it with vLLM's --profiler-config")
        with translated():
            await (self.llm.start_profile() if running else self.llm.stop_profile())

    async def ping(self) -> None:
        await self._on_all_ranks("check_health")
        # From 0.35, vLLM can also try a forward pass.
        if (check_forward_pass := getattr(self.llm, "check_health_generate", None)) is not None:
            with translated():
                if not await self.llm.is_paused():
                    await check_forward_pass(_HEALTH_SECONDS)

    async def rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        return await self._on_all_ranks(method, *args, **kwargs)

    async def _on_all_ranks(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        core = self.llm.engine_core
        with translated():
            if len(core.core_engines) == 1:
                return list(await self.llm.collective_rpc(method, args=args, kwargs=kwargs))
            # With data parallelism `collective_rpc` returns only the first engine's answers.
            call = ("collective_rpc", method, None, args, kwargs)
            if (call_all := getattr(core, "call_utility_all_async", None)) is not None:
                by_engine = await call_all(*call)
            else:
                by_engine = await asyncio.gather(
                    *(core._call_utility_async(*call, engine=e) for e in core.core_engines)
                )
            return [answer for answers in by_engine for answer in answers]

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        roots = []
        for process in getattr(self.llm.engine_core.resources.engine_manager, "processes", ()):
            with contextlib.suppress(psutil.Error):
                roots.append(psutil.Process(process.pid))
        processes = with_descendants(roots)
        # vLLM's output handler is stopped first, because it would log the shutdown as a crash.
        if self.llm.output_handler is not None:
            self.llm.output_handler.cancel()
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    await in_background(self.llm.shutdown)
        finally:
            kill(processes)
            if hasattr(self, "_adapters"):
                self._adapters.close()


def _raise_for(outcomes: list[dict[str, Any]]) -> None:
    errors = [outcome["error"] for outcome in outcomes if outcome["error"]]
    if not errors:
        return
    if any(outcome.get("broken") for outcome in outcomes):
        raise EngineDead(errors[0])
    if any(outcome["touched"] for outcome in outcomes):
        raise HalfLoaded(errors[0])
    raise Refused(errors[0])
