"""Starts vLLM, and returns the engine once it has answered a first request.

A MoE is started with the capture of experts, and once more without if vLLM rules that out. vLLM only logs why a rank
has failed, so each rank writes its first error to a file, from which the worker reports it.
"""

import contextlib
import importlib.util
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rollq_schemas.limits import release_of, untried_vllm
from rollq_schemas.runtime.reaper import Reaper
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, EngineDead
from rollq_worker.engines.checks import self_test
from rollq_worker.engines.vllm.flags import engine_args, parse_flags
from rollq_worker.settings import Settings, StartupError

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
