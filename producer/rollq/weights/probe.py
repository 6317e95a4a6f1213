"""Making a probe from a transformers model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollq.weights.wrappers import unwrap
from rollq_schemas.control import Probe

_DEFAULT_SHAPE = (4, 64)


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
