"""Starts vLLM, finds out what it can do, and returns the engine once it has answered a first request.

A MoE is started with the capture of experts, and once more without if vLLM rules that out. vLLM only logs why a rank
has failed, so each rank writes its first error to a file, from which the worker reports it.
"""

import contextlib
import importlib.util
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollq_schemas.limits import release_of, untried_vllm
from rollq_schemas.runtime.reaper import Reaper
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe
from rollq_worker.engines.base import CacheSize, Engine, EngineDead, EngineInfo, Routing
from rollq_worker.engines.checks import self_test
from rollq_worker.engines.vllm.flags import TOKENIZER, engine_args, parse_flags, shared_settings
from rollq_worker.settings import Settings, StartupError

if TYPE_CHECKING:
    from rollq_worker.engines.vllm.engine import VllmEngine

log = logging.getLogger("rollq")

_ERROR_FILE = "ROLLQ_START_ERROR_FILE"
# vLLM's words where flags or a kernel rule out the capture of experts. Any other failure would only hide behind it.
_RULES_OUT_CAPTURE = re.compile(
    "return-routed-experts is incompatible|AuxOutput Connector (only supports|requires)"
    "|Routed-experts capture (is not supported|requires)|No supported MoE router"
)


class EngineStartError(Exception):
    """Its message is the cause that a rank has given, if one has."""


async def start(settings: Settings, name: str, folder: Path) -> Engine:
    _reaper().expect_new_processes(True)
    log.info("starting vLLM on %s", name)
    try:
        llm, meter, no_experts = await in_background(_build, settings, folder)
    except StartupError:
        raise
    except Exception as error:
        cause = error if isinstance(error, EngineStartError) else describe(error)
        raise StartupError(f"vLLM did not start: {cause}") from error
    from rollq_worker.engines.vllm.engine import VllmEngine

    flags = await in_background(parse_flags, settings)
    # vLLM's serving code reads the reasoning parser from the config that the engine has filled in.
    flags.model, flags.structured_outputs_config = str(folder), llm.vllm_config.structured_outputs_config
    engine = VllmEngine(llm, meter)
    try:
        await engine.prepare(folder, flags, cap_max_tokens=settings.cap_max_tokens)
        engine.info = await _describe(engine, flags, name, settings.slots, no_experts)
        problem = await self_test(engine)
    except EngineDead as error:
        problem = describe(error)
    except BaseException:
        await engine.close()
        raise
    if problem is not None:
        await engine.close()
        remedy = "without --enable-lora" if flags.enable_lora else "with another --dtype, or other flags"
        raise StartupError(f"vLLM started, but fails a first request ({problem}); try this model {remedy}")
    _reaper().expect_new_processes(False)
    return engine


def _build(settings: Settings, folder: Path) -> tuple[Any, Any, str | None]:
    """The engine, its meter, and why it reports no experts."""
    from rollq_worker.engines.vllm.engine import build_llm

    flags, args = parse_flags(settings), engine_args(settings, folder)
    asked, model_config = flags.enable_return_routed_experts, args.create_model_config()
    warn_of_an_untried_release()
    if model_config.is_diffusion:
        raise StartupError("a diffusion model has no logprobs of one token after another; use an autoregressive model")

    def build(*, with_experts: bool) -> tuple[Any, Any]:
        args = engine_args(settings, folder, with_experts=with_experts, **_cpu_defaults(model_config))
        with _with_the_cause():
            return build_llm(args, with_prometheus=bool(settings.metrics))

    if asked is False:
        return *build(with_experts=False), "the worker was started with --no-enable-return-routed-experts"
    if not model_config.is_moe:
        return *build(with_experts=False), "the model has no experts"
    if (cause := why_capture_goes_stale(model_config)) is None:
        try:
            return *build(with_experts=True), None
        except EngineStartError as error:
            # Which flags and kernels rule capture out differs between releases, so vLLM is asked.
            if not _RULES_OUT_CAPTURE.search(cause := str(error)):
                raise
    if asked:
        raise EngineStartError(cause)
    reason = f"vLLM cannot capture experts with these engine flags ({cause})"
    built = build(with_experts=False)
    log.warning("rollouts will come without experts: %s", reason)
    return *built, reason


async def _describe(engine: "VllmEngine", flags: Any, name: str, slots: int, no_experts: str | None) -> EngineInfo:
    from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint
    from vllm.platforms import current_platform

    vllm_config, routing = engine.llm.vllm_config, await _routing(engine)
    model_config, parallel, cache = vllm_config.model_config, vllm_config.parallel_config, vllm_config.cache_config
    dtype, replicas = str(model_config.dtype).removeprefix("torch."), parallel.data_parallel_size
    # Ranks hold different layers and experts. A float32 engine rounds nothing, so it has nothing to exempt.
    unrounded = await engine.on_all_ranks("rollq_unrounded")
    knows_unrounded = None not in unrounded and model_config.dtype.itemsize <= 2
    # A KV connector keeps evicted blocks elsewhere, so the size of the cache then says little about what is reused.
    knows_cache = cache.enable_prefix_caching and cache.kv_cache_size_tokens and vllm_config.kv_transfer_config is None
    # The tasks are asked for once here, so that no later `add_request` has to wait for the engine.
    tasks = await engine.llm.get_supported_tasks()
    settings = await in_background(shared_settings, vllm_config, flags, tokenizer := engine.llm.renderer.tokenizer)
    return EngineInfo(
        model=name,
        slots=slots or vllm_config.scheduler_config.max_num_seqs * replicas,
        vocab_size=model_config.get_vocab_size(),
        context=model_config.max_model_len,
        logprobs_mode=model_config.logprobs_mode,
        full_precision=dtype == "float32" and model_config.quantization is None,
        dtype=dtype,
        quantization=model_config.quantization,
        kv_cache_dtype="auto" if cache.cache_dtype == dtype else cache.cache_dtype,
        unrounded=frozenset(itertools.chain(*unrounded)) if knows_unrounded else None,
        cache=CacheSize(cache.kv_cache_size_tokens * replicas, cache.block_size) if knows_cache else None,
        can_sleep=current_platform.is_cpu() or model_config.enable_sleep_mode,
        has_lora=vllm_config.lora_config is not None,
        routing=routing,
        no_experts=None if routing else no_experts or "vLLM has turned their capture off",
        placeholders=engine.images.placeholders,
        sampling_masks=model_config.return_sampling_mask,
        generates="generate" in tasks and not model_config.is_encoder_decoder,
        fingerprint=build_system_fingerprint(vllm_config),
        model_type=model_config.hf_config.model_type,
        tokenizer=None if tokenizer is None else settings[TOKENIZER],
        model_names=list(flags.served_model_name),
        parallel={
            "tensor": parallel.tensor_parallel_size,
            "pipeline": parallel.pipeline_parallel_size,
            "data": replicas,
        },
        settings=settings,
    )


async def _routing(engine: "VllmEngine") -> Routing | None:
    model_config = engine.llm.model_config
    # From vLLM 0.31 the setting is in a config of its own.
    if not (getattr(engine.llm.vllm_config, "aux_output_config", None) or model_config).enable_return_routed_experts:
        return None
    return Routing(
        layers=model_config.get_total_num_hidden_layers(),
        top_k=model_config.get_num_experts_per_tok(),
        experts=model_config.get_num_experts(),
        moe_layers=sorted(set(itertools.chain(*await engine.on_all_ranks("rollq_moe_layers")))),
    )


def _cpu_defaults(model_config: Any) -> dict[str, object]:
    from vllm.platforms import current_platform

    if not current_platform.is_cpu() or importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") is None:
        return {}
    # Under chunked prefill a seeded request kills the V1 runner on CPU. A recurrent state is cached only in chunks.
    has_state = model_config.is_hybrid or model_config.is_attention_free
    return {"enable_chunked_prefill": False} | ({"enable_prefix_caching": False} if has_state else {})


def why_capture_goes_stale(model_config: Any) -> str | None:
    import vllm
    from vllm.platforms import current_platform

    quantisation = f"{model_config.quantization} {getattr(model_config.hf_config, 'quantization_config', '')}"
    is_fp8 = re.search("fp8|float-quantized", quantisation, re.IGNORECASE)
    if is_fp8 and release_of(vllm.__version__) < (0, 32) and current_platform.has_device_capability(100):
        return "on this GPU, an FP8 model reports stale experts after an update; upgrade vLLM to 0.32"
    return None


def warn_of_an_untried_release() -> None:
    import vllm

    if warning := untried_vllm(vllm.__version__):
        log.warning("%s", warning)


@cache
def _reaper() -> Reaper:
    """vLLM's engine core does not watch its parent, and as an orphan it would keep its GPU memory."""
    reaper = Reaper(grace=0)
    reaper.watch(os.getpid())
    return reaper


class _FirstError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Later errors only follow from the first. Once the engine has started, the file's folder is gone.
        if record.exc_info and record.exc_info[1]:
            with contextlib.suppress(OSError), open(os.environ[_ERROR_FILE], "x", errors="replace") as file:
                file.write(describe(record.exc_info[1]))


def report_the_first_error() -> None:
    """Call this in the process of each rank."""
    if _ERROR_FILE in os.environ:
        logging.getLogger("vllm").addHandler(_FirstError(logging.ERROR))


@contextlib.contextmanager
def _with_the_cause() -> Iterator[None]:
    """Put this around an engine's start."""
    with tempfile.TemporaryDirectory(prefix="rollq-start-") as folder:
        file = Path(folder, "error")
        os.environ[_ERROR_FILE] = str(file)
        try:
            yield
        except Exception as error:
            raise EngineStartError(file.read_text() if file.exists() else describe(error)) from error
