"""Finding the transformers model inside what a trainer holds, and making a probe from it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollq_schemas.control import Probe

# torch.compile, activation checkpointing and FSDP1 add these to names. DDP and DeepSpeed add a leading `module`.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# By default a probe has this many sequences and tokens, which a worker scores in one small batch.
_DEFAULT_SHAPE = (4, 64)


def unwrap(model: Any) -> Any:
    """The model without torch.compile, DDP or DeepSpeed around it. A peft model stays a peft model."""
    while list(children := getattr(model, "_modules", {})) in (["_orig_mod"], ["module"]):
        (model,) = children.values()
    return model


@functools.cache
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


def make_probe(
    model: Any, token_ids: Sequence[Sequence[int]] | None = None, *, tolerance: float | None = None
) -> Probe:
    """The model's logprobs for `token_ids`. Recent rollouts are the sharpest test; the default is random ids."""
    import torch

    model = unwrap(model)
    embeddings = model.get_input_embeddings().weight
    if token_ids is None:
        vocabulary = model.config.get_text_config().vocab_size
        # The seed is fixed, so that all ranks run the same passes. The top ids are left out, as often padding.
        token_ids = np.random.default_rng(0).integers(0, vocabulary * 9 // 10, _DEFAULT_SHAPE).tolist()
    sequences = [[int(token) for token in sequence] for sequence in token_ids]
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            logprobs, exact = [], embeddings.dtype == torch.float32
            for sequence in sequences:
                ids = torch.tensor([sequence], device=embeddings.device)
                logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
                exact = exact and logits.dtype == torch.float32
                logprobs.append(logits.float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist())
    finally:
        for module, training in modes:
            module.training = training
    # Mixed precision can hide behind float32 weights and logits on a GPU, or behind accelerate's `forward`.
    exact = exact and embeddings.device.type == "cpu" and not hasattr(model, "_original_forward")
    return Probe(token_ids=sequences, logprobs=logprobs, tolerance=tolerance, full_precision=exact)
