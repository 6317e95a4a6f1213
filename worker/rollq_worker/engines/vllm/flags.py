"""The flags of `vllm serve` that a worker refuses, most of them because a rollout could be mislabelled under them."""

import argparse
from typing import Any

from rollq_worker.settings import StartupError

_OTHER_WEIGHTS = "the engine would hold other weights than those that its rollouts name"
_NOT_SAMPLED = "the tokens would not be drawn from the distribution that their logprobs describe"
_MOVED_EXPERTS = "vLLM would move experts between ranks, and a weight update would then fill the wrong slots"
_SHARED_RANKS = (
    "workers would share one model's ranks, and update them at different times; give one worker all the ranks"
)
_FOREIGN_CACHE = "the engine could take a cache that other weights have computed"
_ADAPTERS = "no result would name the adapter; use load_adapter"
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


def refuse_unsafe(flags: argparse.Namespace) -> None:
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
