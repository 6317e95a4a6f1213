"""vLLM's `AsyncLLM` behind the engine contract, with every capability.

An update pauses vLLM in its `keep` mode. Aborting the requests and adding them again would reset their grammars and
penalties, and the `wait` mode would leave preempted requests to run under the new weights.
"""

import asyncio
import contextlib
import itertools
import signal
import time
import weakref
from collections.abc import Sequence
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import msgspec
import psutil
from vllm.inputs import tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from rollq_schemas.control import WAKE_TAGS, CallName, WakeTag, WeightVersion
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.results import Logprobs, Tokens
from rollq_schemas.runtime.reaper import kill, with_descendants
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.weights.transfer import GroupBroken, Plan
from rollq_worker.engines.base import (
    EngineDead,
    EngineInfo,
    Exchange,
    Generation,
    HalfLoaded,
    Refused,
    Rendered,
    Request,
    urgent_request,
)
from rollq_worker.engines.checks import check_fit
from rollq_worker.engines.vllm import patches
from rollq_worker.engines.vllm.adapters import AdapterFiles, LoraAdapters
from rollq_worker.engines.vllm.configs import Configs, read_configs
from rollq_worker.engines.vllm.front_end import FrontEnd, Renderer
from rollq_worker.engines.vllm.generation import ServedGeneration, VllmGeneration, translated
from rollq_worker.engines.vllm.images import Images
from rollq_worker.engines.vllm.layout import starting_layout
from rollq_worker.engines.vllm.recording import RecordingClient
from rollq_worker.engines.vllm.requests import Ranks, check_list_lengths, sampling_params, seed_apart
from rollq_worker.engines.vllm.scoring import ScoringGeneration

# vLLM's processes are killed if they have not ended by themselves after this long.
_SHUTDOWN_SECONDS = 3.0
# The forward pass of a health check may have to wait for a long prefill.
_HEALTH_SECONDS = 60.0
# The ranks prepare deltas on threads, because a call would stop the engine. They are asked this often.
_LOOK_SECONDS = 0.03


class CacheMeter(StatLoggerBase):  # type: ignore[misc]
    """vLLM reports the KV cache of each data-parallel rank to it, at every step."""

    def __init__(self) -> None:
        self.usage: dict[int, float] = {}
        self.preempted_tokens = 0

    def record(self, scheduler_stats: Any, *args: Any, engine_idx: int = 0, **kwargs: Any) -> None:
        if scheduler_stats is not None:
            self.usage[engine_idx] = scheduler_stats.kv_cache_usage
            lookups = scheduler_stats.prefix_cache_stats
            self.preempted_tokens += lookups.preempted_queries - lookups.preempted_hits

    def log_engine_initialized(self) -> None:
        """vLLM requires this method, and there is nothing to log."""


def build_llm(args: Any, *, with_prometheus: bool) -> tuple[Any, CacheMeter]:
    """This blocks."""
    # In this context vLLM chooses batch sizes that suit the hardware, as it does for its own server.
    context, meter = UsageContext.OPENAI_API_SERVER, CacheMeter()
    # Slurm and systemd send SIGTERM to every process of a job, and the engine must outlive it for the handover.
    # vLLM's processes inherit this thread's mask. Starting the tracker would undo it, so that comes first.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        llm = AsyncLLM.from_engine_args(args, usage_context=context, stat_loggers=[lambda *_: meter])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not with_prometheus:
        patches.drop_prometheus(llm)
    return llm, meter


class VllmEngine:
    info: EngineInfo
    _renderer: Renderer

    def __init__(self, llm: Any, meter: CacheMeter) -> None:
        self.llm = llm
        self._meter = meter
        self._config = llm.vllm_config
        self._numbers = itertools.count(1)
        self._generations: weakref.WeakSet[VllmGeneration] = weakref.WeakSet()
        self._ranks = Ranks(llm.engine_core)
        self._asleep: set[WakeTag] = set()
        self._closed = False

    async def prepare(self, folder: Path, flags: Any, *, cap_max_tokens: bool) -> None:
        """Read all that is needed from the starting folder now, because a trainer may prune it later."""
        model_config = self._config.model_config
        self.images = Images(self.llm, flags)
        self._layout, self._configs, self._renderer, _ = await asyncio.gather(
            in_background(starting_layout, folder, model_config),
            in_background(partial(Configs, folder, model_config, has_own_template=bool(flags.chat_template))),
            in_background(Renderer, self.llm.renderer, flags, model_config, self.images),
            self.on_all_ranks("rollq_prepare", str(folder)),
        )
        await self.images.hide_placeholders(self.on_all_ranks)
        files = AdapterFiles(self._layout, self._config, permutes_qk=any(await self.on_all_ranks("rollq_permutes_qk")))
        self._adapters = LoraAdapters(self.llm, files, self.on_all_ranks)
        client = RecordingClient(self.llm, self._adapters, self._ranks, self.images)
        self._front_end = FrontEnd(self.llm, flags, client, cap_max_tokens)

    def failure(self) -> str | None:
        return "vLLM's engine process died; its own log above says why" if self.llm.errored else None

    def kv_usage(self) -> float | None:
        return max(self._meter.usage.values(), default=0.0)

    def preempted_tokens(self) -> int:
        return self._meter.preempted_tokens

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
        if request.scoring is not None:
            return ScoringGeneration(self.llm, self._add, request, self.info)
        with translated(judging_a_job=True):
            params = sampling_params(request)
        self.images.block(params)
        collector = await self._add(request, params)
        self._generations.add(generation := VllmGeneration(self.llm, request, params, collector))
        return generation

    async def _add(self, request: Request, params: Any) -> Any:
        """Returns the collector of the request's output."""
        prompt = tokens_input(request.prompt.tolist() + request.earlier.tolist(), cache_salt=request.cache_salt)
        if request.media is not None:
            prompt = request.media | prompt | {"type": "multimodal", "arrival_time": time.time()}
        with translated(judging_a_job=True):
            seed_apart(params, self._config)
            check_list_lengths(params, self.llm)
            return await self.llm.add_request(
                str(next(self._numbers)),
                prompt,
                params,
                lora_request=self._adapters.request(request.adapter, has_media=request.media is not None),
                priority=request.priority,
                trace_headers=request.trace,
                data_parallel_rank=self._ranks.choose(request.affinity, request.prompt),
            )

    async def abort(self, generations: Sequence[Generation]) -> None:
        ids = [generation.id for generation in generations if isinstance(generation, VllmGeneration)]
        ids += {generation.id for generation in generations if isinstance(generation, ServedGeneration)}
        ids += (id for one in generations if isinstance(one, ScoringGeneration) for id in one.stop())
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
        self._layout.check_folder(folder)
        self._configs.check(read_configs(folder))

    async def load_weights(self, folder: Path, version: WeightVersion) -> None:
        if not all(await self.on_all_ranks("rollq_sees", str(folder))):
            raise Refused(
                f"a rank on another node cannot read {folder}; give --weights-dir a folder that all nodes mount"
            )
        await self._load(version, "rollq_load", str(folder))

    async def prepare_deltas(self, files: list[Path]) -> str | None:
        try:
            answers = await self.on_all_ranks("rollq_prepare_deltas", [*map(str, files)])
            while None in answers and not any(answers):
                await asyncio.sleep(_LOOK_SECONDS)
                answers = await self.on_all_ranks("rollq_prepare_deltas", None)
        except EngineDead:
            return "it has died"
        return next(filter(None, answers), None)

    async def apply_deltas(self, version: WeightVersion) -> None:
        await self._load(version, "rollq_apply_deltas")

    async def follow_trainer(self, name: CallName, info: Any, *, is_native: bool) -> object:
        if name == "start" and not is_native:
            plan = msgspec.convert(info, Plan)
            await in_background(self._check_plan, plan)
            info = plan.aliases
        follow = partial(self._update_step, "rollq_follow_trainer", is_native)
        outcomes = await follow(name, msgspec.json.encode(info).decode())
        while any(outcome.get("is_pending") for outcome in outcomes):
            outcomes = await follow("wait")
        if name == "update":
            await follow("load")
        return [outcome["answer"] for outcome in outcomes] if name == "start" else None

    def _check_plan(self, plan: Plan) -> None:
        if plan.manifest is not None:
            self._layout.check(plan.manifest, in_memory=True)
        self._configs.check(plan.configs)

    async def end_update(self, version: WeightVersion, failure: str | None) -> int:
        assert version.transfer is not None
        return await self._load(version, "rollq_end_update", version.transfer.is_native, failure)

    async def _update_step(self, method: str, *args: Any) -> list[Any]:
        """Returns the `Outcome` of each rank, or raises the error of the worst."""
        outcomes = await self.on_all_ranks(method, *args)
        if not (failed := [outcome for outcome in outcomes if outcome["error"]]):
            return outcomes
        error = failed[0]["error"]
        if all(outcome.get("can_retry") for outcome in failed):
            raise GroupBroken(error)
        if any(outcome.get("broken") for outcome in outcomes):
            raise EngineDead(error)
        raise HalfLoaded(error) if any(outcome.get("touched") for outcome in outcomes) else Refused(error)

    async def _load(self, version: WeightVersion, method: str, *args: Any) -> int:
        received = int((await self._update_step(method, *args))[0].get("bytes", 0))
        # From 0.32, vLLM reports at which token its label of the weights changed. That checks rollq's own count.
        for generation in self._generations:
            generation.note_new_weights()
        with translated():
            await self.llm.update_weight_version(new_id())
            # No salt keeps a new request from the old weights' encodings of its images.
            if version.keep_cache and self._config.model_config.is_multimodal_model:
                await self.llm.reset_encoder_cache()
        return received

    def check_adapter(self, folder: Path) -> None:
        self._adapters.files.read(folder)
        self._configs.check_adapter(read_configs(folder))

    async def add_adapter(self, folder: Path, version: WeightVersion) -> None:
        await self._adapters.add(folder, version.weights_id)

    async def remove_adapter(self, weights_id: str) -> None:
        await self._adapters.remove(weights_id)

    async def sleep(self, level: int) -> None:
        if not self.info.can_sleep:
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
        await self.on_all_ranks("check_health")
        # From 0.35, vLLM can also try a forward pass.
        if (check_forward_pass := getattr(self.llm, "check_health_generate", None)) is not None:
            with translated():
                if not await self.llm.is_paused():
                    await check_forward_pass(_HEALTH_SECONDS)

    async def rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        return await self.on_all_ranks(method, *args, **kwargs)

    async def on_all_ranks(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """With data parallelism, vLLM's own `collective_rpc` returns only the first engine's answers."""
        core, call = self.llm.engine_core, ("collective_rpc", method, None, args, kwargs)
        with translated():
            by_engine = await asyncio.gather(*(core._call_utility_async(*call, engine=e) for e in core.core_engines))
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
        # They block SIGTERM, and take this for the same request.
        for process in roots:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGINT)
        try:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    await in_background(self.llm.shutdown)
        finally:
            kill(processes)
            if hasattr(self, "_adapters"):
                self._adapters.close()
