"""From a worker's settings to a running vLLM. vLLM is imported only inside functions, off the event loop."""

import argparse
import importlib.util
import logging
import os
import random
import re
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from rollq_schemas.limits import NEWEST_VLLM, OLDEST_VLLM, release_of, untried_vllm
from rollq_schemas.runtime.reaper import Reaper
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe, listing, redact
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.engines.checks import self_test
from rollq_worker.engines.vllm.flags import refuse_unsafe
from rollq_worker.engines.vllm.internals import Use, uses_of_vllm
from rollq_worker.engines.vllm.source import Source
from rollq_worker.engines.vllm.start_errors import EngineStartError, with_the_cause
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

USER_EXTENSION = "ROLLQ_WORKER_EXTENSION"

_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # Python frees a dead engine's shared memory after the worker exits, and its warnings would bury the cause.
    "PYTHONWARNINGS": "ignore:::multiprocessing.resource_tracker",
}
_CPU_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# vLLM's words where flags or a kernel rule out the capture of experts. Any other failure would only hide behind it.
_RULES_OUT_CAPTURE = re.compile(
    "return-routed-experts is incompatible|AuxOutput Connector (only supports|requires)"
    "|Routed-experts capture (is not supported|requires)|No supported MoE router"
)
_CPU_KV_CACHE_BYTES = 2 * 1024**3
_GPU_MEMORY_SHARE = 0.92


@cache
def _misfits() -> list[Use]:
    if (spec := importlib.util.find_spec("vllm")) is None or spec.origin is None:
        raise StartupError("vLLM is not installed: install rollq with its `gpu` or `cpu` extra")
    return [use for use in uses_of_vllm(Source(Path(spec.origin).parents[1])) if use.problem]


def _check_internals(*, on_a_cpu: bool) -> None:
    if misfits := [str(use) for use in _misfits() if on_a_cpu or use.file != "cpu.py"]:
        raise StartupError(
            f"this vLLM has changed what rollq relies on: {listing(misfits, 10)}. "
            f"Upgrade rollq, or install a release of vLLM from {OLDEST_VLLM} to {NEWEST_VLLM}"
        )


def _import_vllm() -> None:
    _check_internals(on_a_cpu=False)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # A fork would copy this process's threads and its Redis connections.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    try:
        importlib.import_module("vllm.v1.engine.async_llm")
    except Exception as error:
        raise StartupError(
            f"vLLM does not import ({describe(error)}); beside a CPU build of torch, run "
            "`pip uninstall -y torchvision torchaudio torchcodec`"
        ) from error


def _front_end() -> Any:
    try:
        return importlib.import_module("vllm.entrypoints.common.cli_args")
    except ModuleNotFoundError:
        return importlib.import_module("vllm.entrypoints.launchers.cli_args")


def parse_flags(settings: Settings) -> argparse.Namespace:
    """vLLM's own parser, with the defaults that rollouts need."""
    _import_vllm()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"vLLM refuses the engine flags: {message}; see `vllm serve --help=all`")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False, add_help=False))
    _front_end().FrontendArgs.add_cli_args(parser)
    parser.error = refuse
    parser.set_defaults(
        model=None,
        seed=None,
        logprobs_mode="processed_logprobs",
        scheduling_policy="priority",
        enable_return_routed_experts=None,
        # An empty list would allow every host. This name can never resolve.
        allowed_media_domains=["none.invalid"],
    )
    if parser.get_default("gpu_memory_utilization") is None:
        # From 0.34 vLLM would take all GPU memory, and an update needs room for the tensors that are on their way.
        parser.set_defaults(gpu_memory_utilization=_GPU_MEMORY_SHARE)
    if current_platform.is_cpu():
        _check_internals(on_a_cpu=True)
        for name, value in _CPU_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        parser.set_defaults(enforce_eager=True, kv_cache_memory_bytes=_CPU_KV_CACHE_BYTES)
    flags: argparse.Namespace = parser.parse_args(list(settings.engine_args))
    if current_platform.is_cpu() and flags.enforce_eager:
        # Otherwise small helpers are still compiled, which takes half a minute and a C++ compiler.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    if current_platform.is_cpu() and flags.kv_cache_memory_bytes == _CPU_KV_CACHE_BYTES and flags.max_model_len is None:
        # vLLM then takes the model's whole context, or as much of it as fits this small cache.
        flags.max_model_len = -1
    flags.rollq_given = {name: value for name, value in vars(flags).items() if value != parser.get_default(name)}
    refuse_unsafe(flags)
    flags.served_model_name = flags.served_model_name or [redact(settings.model)]
    if flags.model is not None:
        raise StartupError("--model belongs before the lone --, with rollq's own options")
    return flags


def _load_parser_plugins(flags: argparse.Namespace) -> None:
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    if flags.tool_parser_plugin:
        ToolParserManager.import_tool_parser(flags.tool_parser_plugin)
    if flags.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(flags.reasoning_parser_plugin)
    if flags.enable_auto_tool_choice and flags.tool_call_parser not in ToolParserManager.list_registered():
        known = ", ".join(ToolParserManager.list_registered())
        raise StartupError(f"--enable-auto-tool-choice needs a --tool-call-parser out of: {known}")


def engine_args(settings: Settings, folder: Path, *, with_experts: bool = False, **defaults: Any) -> Any:
    """`defaults` stand in for flags that were not given. vLLM passes some on only as it makes these arguments."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    from rollq_worker.engines.vllm.fit import prefer_transformers_files

    flags = parse_flags(settings)
    flags.model, flags.revision = str(folder), None
    prefer_transformers_files(flags)
    vars(flags).update({name: value for name, value in defaults.items() if getattr(flags, name) is None})
    flags.enable_return_routed_experts = with_experts
    _load_parser_plugins(flags)
    flags.seed = random.SystemRandom().getrandbits(31)
    if flags.speculative_config and flags.per_request_spec_decode_metrics == "none":
        flags.per_request_spec_decode_metrics = "summary"
    if flags.speculative_config and (preserved := getattr(flags, "sleep_preserve_parameter_names", None)) is not None:
        # No update holds a draft model, so a level-2 sleep would drop it for good.
        vars(flags)["sleep_preserve_parameter_names"] = sorted({*preserved, "draft.*"})
    if settings.slots and flags.max_num_seqs is None:
        flags.max_num_seqs = -(-settings.slots // flags.data_parallel_size)
    os.environ[USER_EXTENSION] = flags.worker_extension_cls or ""
    flags.worker_extension_cls = "rollq_worker.engines.vllm.extension.Extension"
    return AsyncEngineArgs.from_cli_args(flags)


def _cpu_defaults(model_config: Any) -> dict[str, object]:
    from vllm.platforms import current_platform

    if not current_platform.is_cpu() or importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") is None:
        return {}
    # Under chunked prefill a seeded request kills the V1 runner on CPU. A recurrent state is cached only in chunks.
    has_state = model_config.is_hybrid or model_config.is_attention_free
    return {"enable_chunked_prefill": False} | ({"enable_prefix_caching": False} if has_state else {})


class StaleCapture(StartupError):
    pass


def check_capture_survives_updates(model_config: Any) -> None:
    import vllm
    from vllm.platforms import current_platform

    quantisation = f"{model_config.quantization} {getattr(model_config.hf_config, 'quantization_config', '')}"
    is_fp8 = re.search("fp8|float-quantized", quantisation, re.IGNORECASE)
    if is_fp8 and release_of(vllm.__version__) < (0, 32) and current_platform.has_device_capability(100):
        raise StaleCapture("on this GPU, an FP8 model reports stale experts after an update; upgrade vLLM to 0.32")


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
        with with_the_cause():
            return build_llm(args, with_prometheus=bool(settings.metrics))

    if asked is False:
        return *build(with_experts=False), "the worker was started with --no-enable-return-routed-experts"
    if not model_config.is_moe:
        return *build(with_experts=False), "the model has no experts"
    try:
        check_capture_survives_updates(model_config)
        return *build(with_experts=True), None
    except (StaleCapture, EngineStartError) as error:
        # Which flags and kernels rule capture out differs between releases, so vLLM is asked.
        if asked or not (isinstance(error, StaleCapture) or _RULES_OUT_CAPTURE.search(str(error))):
            raise
        reason = f"vLLM cannot capture experts with these engine flags ({error})"
    built = build(with_experts=False)
    log.warning("rollouts will come without experts: %s", reason)
    return *built, reason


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
    engine = VllmEngine(llm, meter, folder, flags, settings.cap_max_tokens)
    try:
        await engine.prepare(name, settings.slots, no_experts)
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
