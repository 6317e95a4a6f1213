"""What a built engine's configuration says about the rollouts that it will make."""

import hashlib
import json
from importlib.metadata import entry_points
from typing import Any

from vllm import envs

from rollq_worker.engines.base import CacheSize
from rollq_worker.engines.vllm.rendering import operators_template

# These flags change a prompt's tokens, a request's defaults or the model itself.
_DECIDING_FLAGS = (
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
# These do either, but few workers have them and not every release does. Those that are set share one trait.
_RARE_FLAGS = (
    *("exclude_tools_when_tool_choice_none", "tool_strict_level", "tool_server", "response_role", "middleware"),
    *("reasoning_config", "reasoning_effort_map", "anthropic_disabled_thinking_effort", "cohere_format"),
    *("return_tokens_as_token_ids", "masked_token_ids", "enable_trace_replay", "io_processor_plugin"),
    *("interleave_mm_strings", "media_io_kwargs", "video_pruning_rate", "pooler_config", "convert"),
    *("hf_config_path", "model_class_overrides", "worker_cls", "quantization_config", "kv_cache_dtype_skip_layers"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "lora_dtype", "structured_outputs_config"),
)


def captures_experts(vllm_config: Any) -> bool:
    # The setting moved to another config in vLLM 0.31.
    holder = getattr(vllm_config, "aux_output_config", None) or vllm_config.model_config
    return bool(holder.enable_return_routed_experts)


def deciding_settings(vllm_config: Any, flags: Any, tokenizer: Any) -> dict[str, str]:
    """This blocks, so call it on a thread."""
    model_config, template = vllm_config.model_config, operators_template(flags.chat_template)
    ends = model_config.try_get_generation_config().get("eos_token_id")
    generation = model_config.get_diff_sampling_param() | {"eos_token_id": ends}
    dtype, cache_dtype = str(model_config.dtype).removeprefix("torch."), vllm_config.cache_config.cache_dtype
    return {
        "--dtype": dtype,
        "--quantization": model_config.quantization or "none",
        "--kv-cache-dtype": "auto" if cache_dtype == dtype else cache_dtype,
        "--runner": model_config.runner_type,
        "the tokenizer": _digest(None if tokenizer is None else tokenizer.get_vocab()),
        "the chat template": _digest(template or getattr(tokenizer, "chat_template", None)),
        "the generation config": _text(generation),
        "--reasoning-parser": vllm_config.structured_outputs_config.reasoning_parser or "null",
        "the other flags": _text({name: value for name, value in flags.rollq_given.items() if name in _RARE_FLAGS}),
        "vLLM's plugins": _text(_plugins()),
    } | {f"--{name.replace('_', '-')}": _text(getattr(flags, name)) for name in (*_DECIDING_FLAGS, *_PARSER_FLAGS)}


def _plugins() -> list[str]:
    """Those of other packages that vLLM loads by itself, and that can replace a model or change its logits."""
    general = entry_points(group="vllm.general_plugins")
    loaded = (plugin for plugin in general if envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS)
    plugins = (*loaded, *entry_points(group="vllm.logits_processors"))
    return sorted({plugin.name for plugin in plugins if not plugin.value.startswith("vllm.")})


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or None, sort_keys=True, default=str)


def _digest(value: object) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:12] if value else "none"


def cache_size(vllm_config: Any) -> CacheSize | None:
    """A KV connector keeps evicted blocks elsewhere, so the size of the cache then says little about what is reused."""
    cache = vllm_config.cache_config
    if not (cache.enable_prefix_caching and cache.kv_cache_size_tokens) or vllm_config.kv_transfer_config is not None:
        return None
    return CacheSize(cache.kv_cache_size_tokens * vllm_config.parallel_config.data_parallel_size, cache.block_size)
