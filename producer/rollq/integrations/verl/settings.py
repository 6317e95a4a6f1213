"""What a verl run asks of rollq, read from verl's config. A setting that cannot be honoured is refused at the start."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from rollq.weights.saving import location
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.status import WorkerStatus

ADAPTER = "verl"

_AS_A_FLAG = "unset it, and give the workers vLLM's flag after `--`"
# Each of these settings of a rollout config is refused if it is switched on.
_REMEDIES = {
    "engine_kwargs.vllm": _AS_A_FLAG,
    "engine_kwargs.sglang": _AS_A_FLAG,
    "engine_kwargs.trtllm": _AS_A_FLAG,
    "quantization_config_file": _AS_A_FLAG,
    "mtp.enable_rollout": _AS_A_FLAG,
    "qat.enable": "unset it, and start the workers with vLLM's --quantization",
    "over_sample_rate": "unset it, since every rollout runs to its end",
    "prometheus.enable": "unset it, and scrape the workers' --metrics-port",
    "profiler.enable": "set it to False, and profile the workers with Client.start_profile",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    rollout: Any
    """verl's rollout config, or a teacher's `inference`."""
    queue: str
    folder: str = ""
    adapter: str | None = None
    teacher: str | None = None
    """The model path of a teacher."""


def of_policy(config: Any) -> Settings:
    """`config` is verl's whole config."""
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    if _get(config, "actor_rollout_ref.hybrid_engine") is False:
        raise RollqError(
            "rollq cannot honour actor_rollout_ref.hybrid_engine=False, under which verl hands it no weights; set it "
            "to True, which takes no GPU memory, and train asynchronously with trainer.v1.trainer_mode"
        )
    if rollout.full_determinism and _get(config, "trainer.use_v1"):
        raise RollqError(
            "rollq cannot honour rollout.full_determinism under trainer.use_v1, which gives all calls one id and so "
            "would make a group's samples equal; unset one of the two"
        )
    options = _options(rollout, "queue", "folder")
    is_megatron = _get(config, "actor_rollout_ref.actor.strategy") == "megatron"
    has_lora = _get(model, "lora.rank") if is_megatron else model.lora_rank or model.lora_adapter_path
    return Settings(
        rollout=rollout,
        # The name is settled here, because Ray's other machines may lack the variable.
        queue=options.get("queue") or os.environ.get("ROLLQ_QUEUE") or "default",
        folder=location(options.get("folder") or os.path.join(config.trainer.default_local_dir, "rollq")),
        adapter=ADAPTER if has_lora and not _get(model, "lora.merge") else None,
    )


def of_teacher(inference: Any, key: str, path: str) -> Settings:
    queue = _options(inference, "queue").get("queue") or ("teacher" if key == "default" else f"teacher-{key}")
    return Settings(rollout=inference, queue=queue, teacher=path)


def check_fleet(settings: Settings, seen: Snapshot, worker: WorkerStatus) -> None:
    if mismatch := next(_mismatches(settings, seen, worker), None):
        raise RollqError(f"the workers of the queue {seen.status.queue!r} cannot honour {mismatch}")


def _mismatches(settings: Settings, seen: Snapshot, worker: WorkerStatus) -> Iterator[str]:
    rollout, engine, model = settings.rollout, worker.engine_config, seen.control.model
    assert engine is not None and model is not None
    # A teacher's response is the one token that verl never reads.
    length = rollout.prompt_length + (0 if settings.teacher else rollout.response_length)
    if engine.context < (length := min(length, rollout.max_model_len or length)):
        yield (
            f"verl's lengths: a sequence may have {length:,} tokens, and their context holds {engine.context:,}; raise "
            "their --max-model-len, or set verl's max_model_len"
        )
    # float32 is at least as exact as whatever verl asks for.
    if engine.dtype not in (None, "float32") and rollout.dtype not in ("auto", engine.dtype):
        yield f"dtype={rollout.dtype}: they run in {engine.dtype}; change that setting or their --dtype"
    if rollout.quantization not in (None, engine.quantization):
        yield f"quantization={rollout.quantization}; start them with `-- --quantization {rollout.quantization}`"
    if settings.teacher is not None:
        # Only the whole path tells two teachers apart, since all of verl's own exports end alike.
        if PurePath(settings.teacher) not in map(PurePath, worker.model_names):
            yield (
                f"the teacher {settings.teacher}: they serve {model.name}; name the teacher's queue in "
                "inference.engine_kwargs.rollq.queue or, if it is this model, start them with "
                f"`-- --served-model-name {settings.teacher}`"
            )
        return
    if model.logprobs_mode not in (mode := rollout.logprobs_mode or "raw_logprobs", "simulated"):
        yield f"logprobs_mode={mode}: they give {model.logprobs_mode}; change that setting or their --logprobs-mode"
    if rollout.enable_rollout_routing_replay and worker.no_experts:
        yield f"enable_rollout_routing_replay: {worker.no_experts}"
    if settings.adapter and not worker.has_lora:
        yield "LoRA; start them with `-- --enable-lora`, or set actor_rollout_ref.model.lora.merge=True"


def _options(rollout: Any, *known: str) -> dict[str, str]:
    """rollq's own options, once the rest of the rollout config has passed."""
    for name, remedy in _REMEDIES.items():
        value = _get(rollout, name)
        if any(one is not None for one in value.values()) if hasattr(value, "values") else value:
            raise RollqError(f"rollq cannot honour the rollout setting {name}; {remedy}")
    options = dict(_get(rollout, "engine_kwargs.rollq") or {})
    if unknown := sorted(options.keys() - set(known)):
        raise RollqError(f"engine_kwargs.rollq has no option {unknown[0]!r} here; it takes {' and '.join(known)}")
    return {name: str(value) for name, value in options.items() if value is not None}


def _get(config: Any, path: str) -> Any:
    """verl's configs are dataclasses, dicts and OmegaConf's nodes, which all have `get`."""
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config
