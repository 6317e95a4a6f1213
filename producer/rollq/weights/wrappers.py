"""Finds the transformers model inside what a trainer holds."""

from collections.abc import Mapping
from typing import Any

# torch.compile, activation checkpointing and FSDP1 add these to names. DDP and DeepSpeed add a leading `module`.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrap(model: Any) -> Any:
    """The model without torch.compile, DDP or DeepSpeed around it. A peft model stays a peft model."""
    while list(children := getattr(model, "_modules", {})) in (["_orig_mod"], ["module"]):
        (model,) = children.values()
    return model


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def plain_state(state: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): tensor for name, tensor in state.items()}


def without_peft(model: Any, state: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The model that peft has put its layers into, and the state under that model's names."""
    model = unwrap(model)
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            raise ValueError(f"peft's {type(config).__name__} adds virtual tokens, which vLLM cannot serve; use LoRA")
    if hasattr(model, "peft_config") and hasattr(type(model), "get_base_model"):
        # The rest is what a tuner such as VeRA shares among its layers.
        prefix = "base_model.model."
        inner = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
        return unwrap(model.get_base_model()), inner
    return model, state
