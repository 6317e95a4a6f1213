"""The flags of `vllm serve`: the defaults that rollouts need, the flags that are refused, and those that workers share.

A flag is refused if a rollout could be mislabelled under it, or if it makes no sense in a worker. vLLM is imported only
inside functions, which block, so that the import stays off the event loop.
"""

import argparse
import hashlib
import importlib
import json
import os
import random
import tempfile
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NoReturn

from rollq_schemas.text import describe, redact
from rollq_worker.engines.shards import weight_files
from rollq_worker.engines.vllm.internals import require_a_fit
from rollq_worker.settings import Settings, StartupError

# This variable tells each rank the operator's own --worker-extension-cls.
USER_EXTENSION = "ROLLQ_WORKER_EXTENSION"
TOKENIZER = "the tokenizer"
"""The label of its vocabulary's hash among the shared settings."""

_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # Python frees a dead engine's shared memory after the worker exits, and its warnings would bury the cause.
    "PYTHONWARNINGS": "ignore:::multiprocessing.resource_tracker",
}
_CPU_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# vLLM would take most of the machine's memory for the cache, which the trainer needs too.
_CPU_KV_CACHE_BYTES = 2 * 1024**3
# This is vLLM's default before 0.34. From then on it takes all, and an update needs room for tensors on their way.
_GPU_MEMORY_SHARE = 0.92
# With vLLM's defaults, tenants would take turns, and an adapter of the Tinker SDK's default rank would be refused.
_FOR_ADAPTERS = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 32}

_OTHER_WEIGHTS = "the engine would hold other weights than those that its rollouts name"
_NOT_SAMPLED = "the tokens would not be drawn from the distribution that their logprobs describe"
_MOVED_EXPERTS = "vLLM would move experts between ranks, and a weight update would then fill the wrong slots"
_SHARED_RANKS = (
    "workers would share one model's ranks, and update them at different times; give one worker all the ranks"
)
_FOREIGN_CACHE = "the engine could take a cache that other weights have computed"
_ADAPTERS = "no result would name the adapter; use load_adapter, or rollq's --adapters"
_SERVER = "a worker runs no server; use `rollq gateway`"
_QUEUE = "jobs would fail where they should wait; use rollq's --slots"

# Each is refused unless it has vLLM's default. Some exist only in later releases.
_REFUSED = {
    **dict.fromkeys(("host", "port", "uds", "api_key", "ssl_keyfile", "ssl_certfile", "root_path"), _SERVER),
    **dict.fromkeys(("lora_modules", "default_mm_loras"), _ADAPTERS),
    **dict.fromkeys(("enable_eplb", "enable_elastic_ep", "enable_fault_tolerance"), _MOVED_EXPERTS),
    "model_share_config": _OTHER_WEIGHTS,
    **dict.fromkeys(("watermark_config", "diffusion_config"), _NOT_SAMPLED),
    **dict.fromkeys(("data_parallel_rank", "data_parallel_start_rank", "data_parallel_hybrid_lb"), _SHARED_RANKS),
    **dict.fromkeys(("data_parallel_external_lb", "data_parallel_multi_port_external_lb"), _SHARED_RANKS),
    **dict.fromkeys(("max_num_queued_reqs", "max_num_queued_tokens"), _QUEUE),
    "seed": "workers with one seed would repeat each other's samples; give each job a Sampling(seed=...)",
    "ec_transfer_config": _FOREIGN_CACHE,
    "offload_group_size": "its layers share one buffer, which a weight update cannot fill; use --cpu-offload-gb",
    "checkpoint_prepare_on_startup": "the engine would wait for a call that no worker makes",
}
# These read the files that rollq has fetched and checked.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "bitsandbytes"),
)
# These keep the engine's own blocks under vLLM's hashes, which rollq salts with the id of the weights.
_KV_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")

# Workers must share these flags, which change a prompt's tokens, a request's defaults or the model itself.
_SHARED_FLAGS = (
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "hf_overrides",
    "language_model_only",
    "limit_mm_per_prompt",
    "logits_processors",
    "max_logprobs",
    "mm_processor_kwargs",
    "tokenizer_mode",
)
# These change how an answer is split into text, reasoning and tool calls.
_PARSER_FLAGS = ("tool_call_parser", "enable_auto_tool_choice")
# These do either, but few workers have them and not every release does. Those that are set share one label.
_RARE_FLAGS = (
    *("exclude_tools_when_tool_choice_none", "tool_strict_level", "tool_server", "response_role", "middleware"),
    *("reasoning_config", "reasoning_effort_map", "anthropic_disabled_thinking_effort", "cohere_format"),
    *("return_tokens_as_token_ids", "masked_token_ids", "enable_trace_replay", "io_processor_plugin"),
    *("interleave_mm_strings", "media_io_kwargs", "video_pruning_rate", "pooler_config", "convert"),
    *("hf_config_path", "model_class_overrides", "worker_cls", "quantization_config", "kv_cache_dtype_skip_layers"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "lora_dtype", "structured_outputs_config"),
)


def _import_vllm() -> None:
    require_a_fit(on_a_cpu=False)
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

    class Parser(FlexibleArgumentParser):  # type: ignore[misc]
        def error(self, message: str) -> NoReturn:
            raise StartupError(f"vLLM refuses the engine flags: {message}; see `vllm serve --help=all`")

    parser = AsyncEngineArgs.add_cli_args(Parser(allow_abbrev=False, add_help=False))
    _front_end().FrontendArgs.add_cli_args(parser)
    parser.set_defaults(
        model=None,
        seed=None,
        logprobs_mode="processed_logprobs",
        scheduling_policy="priority",
        enable_return_routed_experts=None,
        # An empty list would allow every host. This name can never resolve.
        allowed_media_domains=["none.invalid"],
        # On the device, vLLM leaves pixels unscaled if the processor's file relies on its class's defaults.
        mm_device_do_normalize=False,
    )
    if parser.get_default("gpu_memory_utilization") is None:
        parser.set_defaults(gpu_memory_utilization=_GPU_MEMORY_SHARE)
    if settings.adapters:
        parser.set_defaults(**_FOR_ADAPTERS)
    if current_platform.is_cpu():
        require_a_fit(on_a_cpu=True)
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
    _refuse_unsafe(flags)
    if settings.adapters and not flags.enable_lora:
        raise _refusal("--no-enable-lora", "it could load none of the adapters in --adapters")
    flags.served_model_name = flags.served_model_name or [redact(settings.model)]
    if flags.model is not None:
        raise StartupError("--model belongs before the lone --, with rollq's own options")
    return flags


def _refuse_unsafe(flags: argparse.Namespace) -> None:
    given = flags.rollq_given
    for name, reason in _REFUSED.items():
        if name in given:
            raise _refusal(f"--{name.replace('_', '-')}", reason)
    if flags.load_format not in _LOAD_FORMATS:
        raise _refusal(f"--load-format {flags.load_format}", _OTHER_WEIGHTS)
    if (connector := _field(flags.kv_transfer_config, "kv_connector")) not in (None, *_KV_CONNECTORS):
        raise _refusal(f"the KV connector {connector}", f"{_FOREIGN_CACHE}; use --kv-offloading-size")
    if flags.kv_offloading_backend != "native":
        raise _refusal(f"--kv-offloading-backend {flags.kv_offloading_backend}", _FOREIGN_CACHE)
    if _field(flags.speculative_config, "rejection_sample_method") == "synthetic":
        raise _refusal("the rejection_sample_method `synthetic`", _NOT_SAMPLED)
    for name in ("compact_layers", "object_key_prefix"):
        if _field(given.get("aux_output_config"), name):
            raise _refusal(f"--aux-output-config.{name}", "a rollout holds its experts itself, for every layer")
    if not flags.logprobs_mode.endswith("logprobs"):
        raise StartupError(f"--logprobs-mode {flags.logprobs_mode} gives no logprobs; choose a *_logprobs mode")


def _field(config: Any, name: str) -> Any:
    """vLLM parses some nested flags into dictionaries, and others into its own classes."""
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _refusal(what: str, reason: str) -> StartupError:
    return StartupError(f"start this worker without {what}: {reason}")


def engine_args(settings: Settings, folder: Path, *, with_experts: bool = False, **defaults: Any) -> Any:
    """`defaults` stand in for flags that were not given. vLLM passes some on only as it makes these arguments."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    flags = parse_flags(settings)
    flags.model, flags.revision = str(folder), None
    _prefer_transformers_files(flags)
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


def _prefer_transformers_files(flags: Any) -> None:
    """Some of Mistral's folders hold the model twice. vLLM would take their own format, which no trainer saves."""
    folder = Path(flags.model)
    if "mistral" in (flags.config_format, flags.load_format) or not any(folder.glob("consolidated*.safetensors")):
        return
    if (folder / "config.json").is_file() and not weight_files(folder)[0].name.startswith("consolidated"):
        flags.model, flags.tokenizer = _without_consolidated(folder).name, flags.tokenizer or flags.model


@cache
def _without_consolidated(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder of links. No flag would do, because without an index vLLM reads every safetensors file that it finds."""
    links = tempfile.TemporaryDirectory(prefix="rollq-model-")
    for file in folder.iterdir():
        if not file.name.startswith("consolidated"):
            Path(links.name, file.name).symlink_to(file.absolute())
    return links


def shared_settings(vllm_config: Any, flags: Any, tokenizer: Any) -> dict[str, str]:
    """The `flags` of the engine config. Their labels are stored in Redis, so they must stay as they are."""
    from vllm.renderers.hf import load_chat_template

    model_config, template = vllm_config.model_config, load_chat_template(flags.chat_template)
    ends = model_config.try_get_generation_config().get("eos_token_id")
    generation = model_config.get_diff_sampling_param() | {"eos_token_id": ends}
    return {
        "--runner": model_config.runner_type,
        TOKENIZER: _digest(None if tokenizer is None else tokenizer.get_vocab()),
        "the chat template": _digest(template or getattr(tokenizer, "chat_template", None)),
        "the generation config": _text(generation),
        "--reasoning-parser": vllm_config.structured_outputs_config.reasoning_parser or "null",
        "the other flags": _text({name: value for name, value in flags.rollq_given.items() if name in _RARE_FLAGS}),
        "vLLM's plugins": _text(_plugins()),
    } | {f"--{name.replace('_', '-')}": _text(getattr(flags, name)) for name in (*_SHARED_FLAGS, *_PARSER_FLAGS)}


def _plugins() -> list[str]:
    """Those of other packages that vLLM loads by itself, and that can replace a model or change its logits."""
    from vllm import envs

    general = entry_points(group="vllm.general_plugins")
    loaded = (plugin for plugin in general if envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS)
    plugins = (*loaded, *entry_points(group="vllm.logits_processors"))
    return sorted({plugin.name for plugin in plugins if not plugin.value.startswith("vllm.")})


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or None, sort_keys=True, default=str)


def _digest(value: object) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:12] if value else "none"
